"""What `loadstone runs` prints: a ranking as text, CSV or JSON, and one run's summary."""

import csv
import math
import sys
from typing import Any

from loadstone.cli.output import format_bytes, say, say_table
from loadstone.errors import printable
from loadstone.runs.reports.comparison import Comparison
from loadstone.runs.reports.entry import NotFinite
from loadstone.runs.settings.differences import flatten, show_number, show_value

_CELL_WIDTH = 40


def listing(comparison: Comparison) -> dict[str, Any]:
    return {
        "metric": str(comparison.goal),
        "mode": comparison.goal.mode,
        "settings_that_differ": list(comparison.varied),
        "runs": [
            {
                "rank": rank,
                "name": entry.name,
                "path": str(entry.path),
                "score": entry.score,
                "step": entry.step,
                "settings": entry.settings,
                "changes": entry.changes,
                "problems": entry.problems,
                "not_finite": list(map(vars, entry.not_finite)),
            }
            for rank, entry, _ in comparison.ranked()
        ],
    }


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."


def say_ranking(comparison: Comparison) -> None:
    rows: list[list[object]] = [["rank", "run", comparison.goal, "step", *comparison.varied]]
    for rank, entry, values in comparison.ranked():
        name = entry.name + (" (damaged)" if entry.problems else "")
        settings = (_short(show_value(value)) for value in values)
        rows.append([rank or "-", name, show_number(entry.score), show_number(entry.step), *settings])
    say_table(rows, right=(0, 2, 3))
    _say_remarks([f"{entry.name}: {found}" for entry in comparison.entries for found in entry.not_finite])
    _say_remarks([f"{entry.name}: {change}" for entry in comparison.entries for change in entry.late_changes])


def _say_remarks(remarks: list[str]) -> None:
    if remarks:
        say()
        say_table([remark] for remark in remarks)


def _csv_cell(value: object) -> object:
    """Numbers stay numbers. Text that a spreadsheet would evaluate gets an apostrophe in front."""
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = printable(show_value(value))
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def say_csv(comparison: Comparison) -> None:
    # Quoted, text stays in one cell even where a spreadsheet splits at semicolons.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(
        map(
            _csv_cell,
            ["rank", "run", str(comparison.goal), "step", *comparison.varied, "problems", "not_finite"],
        )
    )
    for rank, entry, values in comparison.ranked():
        known = ["" if value is None else value for value in (rank, entry.name, entry.score, entry.step)]
        remarks = " ".join(entry.problems), ", ".join(map(str, entry.not_finite))
        writer.writerow(map(_csv_cell, [*known, *values, *remarks]))


def say_summary(summary: dict[str, Any]) -> None:
    libraries = ", ".join(f"{name} {version}" for name, version in summary["libraries"].items())
    facts = {"run": summary["path"], "format": summary["format"], "created": summary["created"]}
    facts |= {"imported from": summary["imported_from"], "libraries": libraries}
    say_table((name, value) for name, value in facts.items() if value)
    settings = [
        (key, " ".join(show_value(value).split())) for key, value in flatten(summary["settings"]).items()
    ]
    changes = [(change["step"], line) for change in summary["changes"] for line in change["changed"]]
    metrics = [
        [
            f"{split}/{name}",
            *(show_number(metric[key]) for key in ("count", "last", "step", "best", "best_step")),
        ]
        for split, of_split in summary["metrics"].items()
        for name, metric in of_split.items()
    ]
    saves = [
        (save["step"], format_bytes(save["bytes"]), ", ".join(save["things"]))
        if save["sound"]
        else (save["step"], "damaged", "")
        for save in summary["saves"]
    ]
    for heading, rows, right in (
        (("setting", "value"), settings, ()),
        (("after step", "changed"), changes, (0,)),
        (("metric", "values", "last", "at step", "best", "at step"), metrics, range(1, 6)),
        (("saved step", "size", "holds"), saves, (0, 1)),
    ):
        if rows:
            say()
            say_table([heading, *rows], right=right)
    _say_remarks([str(NotFinite(**found)) for found in summary["not_finite"]])

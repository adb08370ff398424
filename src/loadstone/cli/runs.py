"""`loadstone runs`: list, show, report and import run folders."""

import csv
import math
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loadstone.cli.options import LimitOption, limits_from
from loadstone.cli.output import (
    EXIT_FINDING,
    EXIT_UNUSABLE,
    JsonFlag,
    format_bytes,
    note,
    plural,
    say,
    say_json,
    say_table,
)
from loadstone.errors import LoadstoneError, UsageError, printable
from loadstone.limits import Limits

if TYPE_CHECKING:
    from loadstone.runs.compare import Comparison

_CELL_WIDTH = 40


class Mode(StrEnum):
    min = "min"
    max = "max"


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder with runs in it, at any depth.")]
Metric = Annotated[
    str | None,
    typer.Option(
        "--metric",
        "-m",
        metavar="SPLIT/NAME",
        help="Rank by this metric's last value. By default validation/accuracy, else validation/loss.",
    ),
]
ModeOption = Annotated[
    Mode | None, typer.Option(help="Which way is better. By default min for a loss or an error, else max.")
]


def register(app: typer.Typer) -> None:
    runs = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        help="Rank, show, report and import run folders.\n\nExample: loadstone runs list runs",
    )
    runs.command("list")(list_runs)
    runs.command("show")(show)
    runs.command("report")(report)
    runs.command("import")(import_runs)
    app.add_typer(runs, name="runs")


def _compare(folder: Path, metric: str | None, mode: Mode | None, limits: Limits) -> "Comparison":
    from loadstone.runs.compare import compare

    return compare(folder, metric, None if mode is None else "min" if mode is Mode.min else "max", limits)


def _finish(problems: list[str]) -> None:
    for problem in problems:
        note(f"damaged: {problem}")
    if problems:
        raise typer.Exit(EXIT_FINDING)


def list_runs(
    folder: Folder,
    metric: Metric = None,
    mode: ModeOption = None,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of text.")] = False,
) -> None:
    """Rank runs by a metric, and show the settings that differ. Exits 1 if a folder is damaged.

    Example: loadstone runs list runs --metric validation/loss
    """
    if as_json and as_csv:
        raise UsageError("--json and --csv exclude each other. Choose one.")
    comparison = _compare(folder, metric, mode, limits_from(limit))
    if as_json:
        say_json(_listing(comparison))
    elif as_csv:
        _say_csv(comparison)
    else:
        _say_ranking(comparison)
    if comparison.percent_as_fraction:
        note("The pickled runs' accuracies are percentages, and were divided by 100 to match the others.")
    _finish([problem for entry in comparison.entries for problem in entry.problems])


def _listing(comparison: "Comparison") -> dict[str, Any]:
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
                "problems": entry.problems,
            }
            for rank, entry in zip(comparison.ranks(), comparison.entries, strict=True)
        ],
    }


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."


def _say_ranking(comparison: "Comparison") -> None:
    from loadstone.runs.compare import show_number, show_value

    rows: list[list[object]] = [["rank", "run", comparison.goal, "step", *comparison.varied]]
    for index, (rank, entry) in enumerate(zip(comparison.ranks(), comparison.entries, strict=True)):
        name = entry.name + (" (damaged)" if entry.problems else "")
        settings = (_short(show_value(values[index])) for values in comparison.varied.values())
        rows.append([rank or "-", name, show_number(entry.score), show_number(entry.step), *settings])
    say_table(rows, right=(0, 2, 3))


def _csv_cell(value: object) -> object:
    """Numbers stay numbers. Text that a spreadsheet would evaluate gets an apostrophe in front."""
    from loadstone.runs.compare import show_value

    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = printable(show_value(value))
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _say_csv(comparison: "Comparison") -> None:
    # Quoted, text stays in one cell even where a spreadsheet splits at semicolons.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(
        map(_csv_cell, ["rank", "run", str(comparison.goal), "step", *comparison.varied, "problems"])
    )
    for index, (rank, entry) in enumerate(zip(comparison.ranks(), comparison.entries, strict=True)):
        known = ["" if value is None else value for value in (rank, entry.name, entry.score, entry.step)]
        settings = [values[index] for values in comparison.varied.values()]
        writer.writerow(map(_csv_cell, [*known, *settings, " ".join(entry.problems)]))


def show(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="One run's folder, ours or pickled.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every save's checksums too.")] = False,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's settings, metrics and saves. Exits 1 if a part is damaged.

    Example: loadstone runs show runs/run-0001 --verify
    """
    show_run(run, as_json=as_json, verify=verify, limits=limits_from(limit))


def show_run(path: Path, *, as_json: bool, verify: bool = False, limits: Limits = Limits()) -> None:
    from loadstone.runs.summary import summarize

    summary = summarize(Path(path), verify=verify, limits=limits)
    if as_json:
        say_json(summary)
    else:
        _say_summary(summary)
    _finish(summary["problems"])


def _say_summary(summary: dict[str, Any]) -> None:
    from loadstone.runs.compare import flatten, show_number, show_value

    libraries = ", ".join(f"{name} {version}" for name, version in summary["libraries"].items())
    facts = {"run": summary["path"], "format": summary["format"], "created": summary["created"]}
    facts |= {"imported from": summary["imported_from"], "libraries": libraries}
    say_table((name, value) for name, value in facts.items() if value)
    settings = [
        (key, " ".join(show_value(value).split())) for key, value in flatten(summary["settings"]).items()
    ]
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
        (("metric", "values", "last", "at step", "best", "at step"), metrics, range(1, 6)),
        (("saved step", "size", "holds"), saves, (0, 1)),
    ):
        if rows:
            say()
            say_table([heading, *rows], right=right)


def report(
    folder: Folder,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    metric: Metric = None,
    mode: ModeOption = None,
    top: Annotated[int, typer.Option(min=1, help="Draw curves and matrices for this many runs.")] = 10,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained page: ranking, curves, confusion matrices and scores by setting.

    Example: loadstone runs report runs -o report.html
    """
    from loadstone.files.atomic import write_atomically
    from loadstone.runs.report import render

    if output.suffix.lower() not in (".html", ".htm") and output.exists():
        raise UsageError(
            f"{output}: it exists and is not a page, so it stays. Give a name that ends in .html."
        )
    comparison = _compare(folder, metric, mode, limits_from(limit))
    write_atomically(output, render(comparison, f"Runs in {folder.resolve().name}", top).encode())
    problems = [problem for entry in comparison.entries for problem in entry.problems]
    if as_json:
        say_json({"report": str(output), "runs": len(comparison.entries), "problems": problems})
    else:
        say(f"Wrote {output}: {plural(len(comparison.entries), 'run')}, ranked by {comparison.goal}.")
    _finish(problems)


def import_runs(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A pickled run, or a folder of them.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the new folders in here instead.")
    ] = None,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write each pickled run again as NAME-imported, beside the original. Exits 1 if a part is left out.

    Example: loadstone runs import models
    """
    from loadstone.runs.importing import find_pickled, import_run

    results, failures, limits = [], [], limits_from(limit)
    for source in find_pickled(folder):
        try:
            done = import_run(source, output / source.relative_to(folder).parent if output else None, limits)
        except LoadstoneError as error:
            failures.append({"source": str(source), "error": str(error)})
            note(f"error: {error}")
            continue
        results.append({**vars(done), "source": str(done.source), "destination": str(done.destination)})
        if not as_json:
            say(f"{done.source} -> {done.destination}{'' if done.written else ' (already there)'}")
        for problem in done.problems:
            note(f"left out: {problem}")
    if as_json:
        say_json({"imported": results, "failed": failures})
    if failures or any(result["problems"] for result in results):
        raise typer.Exit(EXIT_FINDING if results else EXIT_UNUSABLE)

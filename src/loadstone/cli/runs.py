"""`loadstone runs`: list, show, report, export and import run folders."""

import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from loadstone.cli.options import LimitOption, StorageOption, limits_from, storage_options_from
from loadstone.cli.output import EXIT_FINDING, EXIT_UNUSABLE, JsonFlag, note, plural, say, say_json
from loadstone.errors import LoadstoneError, UsageError
from loadstone.limits import Limits

if TYPE_CHECKING:
    from loadstone.io.locations import Location
    from loadstone.runs.reports.comparison import Comparison


class Mode(StrEnum):
    min = "min"
    max = "max"


Folder = Annotated[
    str, typer.Argument(metavar="DIR", help="A folder with runs in it, at any depth. Also a URI.")
]
Metric = Annotated[
    str | None,
    typer.Option(
        "--metric",
        "-m",
        metavar="SPLIT/NAME",
        help="Rank by this metric's last value. By default validation/accuracy, else validation/loss.",
    ),
]
Page = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")]
ModeOption = Annotated[
    Mode | None,
    typer.Option(
        metavar="min|max", help="Which way is better. Needed unless the name is that of a standard metric."
    ),
]


def register(app: typer.Typer) -> None:
    runs = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        help="Rank, show, report, export and import run folders.\n\nExample: loadstone runs list runs",
    )
    runs.command("list")(list_runs)
    runs.command("show")(show)
    runs.command("report")(report)
    runs.command("export")(export)
    runs.command("import")(import_runs)
    app.add_typer(runs, name="runs")


def _at(path: str, options: list[str] | None) -> "Location":
    from loadstone.io.locations import Location

    return Location.of(path if "://" in path else os.path.normpath(path), storage_options_from(options))


def _compare(folder: "Location", metric: str | None, mode: Mode | None, limits: Limits) -> "Comparison":
    from loadstone.runs.reports.comparison import compare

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
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of text.")] = False,
) -> None:
    """Rank runs by a metric, and show the settings that differ. Exits 1 if a folder is damaged.

    Example: loadstone runs list runs --metric validation/loss
    """
    from loadstone.cli.runs_output import listing, say_csv, say_ranking

    if as_json and as_csv:
        raise UsageError("--json and --csv exclude each other. Choose one.")
    comparison = _compare(_at(folder, storage_option), metric, mode, limits_from(limit))
    if as_json:
        say_json(listing(comparison))
    elif as_csv:
        say_csv(comparison)
    else:
        say_ranking(comparison)
    if comparison.goal.mode is None:
        note(f"The runs are not ranked. Say which way {comparison.goal} is better, with --mode min or max.")
    if comparison.percent_as_fraction:
        note("The pickled runs' accuracies are percentages, and were divided by 100 to match the others.")
    _finish(comparison.problems)


def show(
    run: Annotated[str, typer.Argument(metavar="RUN", help="One run's folder, ours or pickled. Also a URI.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every save's checksums too.")] = False,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's settings, metrics and saves. Exits 1 if a part is damaged.

    Example: loadstone runs show runs/run-0001 --verify
    """
    show_run(_at(run, storage_option), as_json=as_json, verify=verify, limits=limits_from(limit))


def show_run(path: "Location", *, as_json: bool, verify: bool = False, limits: Limits = Limits()) -> None:
    from loadstone.cli.runs_output import say_summary
    from loadstone.runs.reports.summary import summarize

    summary = summarize(path, verify=verify, limits=limits)
    if as_json:
        say_json(summary)
    else:
        say_summary(summary)
    _finish(summary["problems"])


def report(
    folder: Folder,
    output: Page = "report.html",
    metric: Metric = None,
    mode: ModeOption = None,
    top: Annotated[
        int, typer.Option(min=1, metavar="N", help="Draw curves and matrices for this many runs.")
    ] = 10,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained page: ranking, curves, confusion matrices and scores by setting.

    Example: loadstone runs report runs -o report.html
    """
    from loadstone.runs.reports.report import render

    page = _at(output, storage_option)
    if not page.base_name.lower().endswith((".html", ".htm")) and (page.is_file() or page.is_folder()):
        raise UsageError(f"{page}: it exists and is not a page, so it stays. Give a name that ends in .html.")
    comparison = _compare(_at(folder, storage_option), metric, mode, limits_from(limit))
    page.write(render(comparison, f"Runs in {_at(folder, storage_option).base_name}", top).encode())
    if as_json:
        say_json({"report": str(page), "runs": len(comparison.entries), "problems": comparison.problems})
    else:
        order = f"ranked by {comparison.goal}" if comparison.goal.mode else "not ranked without --mode"
        say(f"Wrote {page}: {plural(len(comparison.entries), 'run')}, {order}.")
    _finish(comparison.problems)


def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A run, or a folder with runs in it.")],
    tensorboard: Annotated[
        str, typer.Option(metavar="OUT", help="Write event files here, in a folder for each run.")
    ],
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the runs' metrics for TensorBoard, without lost work. Exits 1 if a folder is damaged.

    Example: loadstone runs export runs --tensorboard boards
    """
    from loadstone.runs.reports import tensorboard as event_files
    from loadstone.runs.reports.comparison import read_entries

    entries = read_entries(_at(folder, storage_option), limits_from(limit))
    boards = _at(tensorboard, storage_option)
    counts = {e.name: event_files.export(e, boards / e.name) for e in entries if e.folder is not None}
    problems = [problem for entry in entries for problem in entry.problems]
    if as_json:
        say_json({"tensorboard": str(boards), "values": counts, "problems": problems})
    else:
        say(f"Wrote {boards}: {plural(len(counts), 'run')}, {plural(sum(counts.values()), 'value')}.")
    _finish(problems)


def import_runs(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A pickled run, or a folder of them.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="DIR", help="Write the new folders in here instead."),
    ] = None,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write each pickled run again as NAME-imported, beside the original. Exits 1 if a part is left out.

    Example: loadstone runs import models
    """
    from loadstone.runs.importing import find_pickled, import_run

    results, failures, limits = [], [], limits_from(limit)
    for path, source in find_pickled(_at(folder, storage_option)):
        parent = _at(output, storage_option) if output else None
        try:
            done = import_run(source, (parent / path).parent if parent and path else parent, limits)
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

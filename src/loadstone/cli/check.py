"""`loadstone check`."""

import os
import re
import sys
from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loadstone.cli import chat_options as shared
from loadstone.cli.options import LimitOption, StorageOption, storage_options_from
from loadstone.cli.output import EXIT_FINDING, JsonFlag, plural, say, say_json, say_table
from loadstone.errors import UsageError, printable

if TYPE_CHECKING:
    from loadstone.chat.data import CheckReport, Problem
    from loadstone.chat.data.checking.shown_rows import Piece, ShownRow


class FailOn(StrEnum):
    PROBLEMS = "problems"
    WARNINGS = "warnings"


_BARS = 8
_BAR_WIDTH = 30


def _say_histogram(lengths: Counter[int]) -> None:
    from loadstone.chat.data.checking.report import bins

    ranges = bins(lengths, _BARS)
    most = max(count for _, _, count in ranges)
    rows = [
        (f"{first:,}", "to", f"{last:,}", f"{count:,}", "#" * -(-count * _BAR_WIDTH // most))
        for first, last, count in ranges
    ]
    say_table(rows, right=(0, 2, 3), indent="  ")


def _say_statistics(report: "CheckReport", summary: dict[str, Any]) -> None:
    from loadstone.chat.data.checking.report import describe_media, describe_waste

    lengths, tokens, waste = summary["lengths"], summary["tokens"], summary["waste"]
    points = ", ".join(f"{name} {lengths[name]:,}" for name in ("min", "median", "p90", "p99", "max"))
    say(f"Length of the good rows: {points}")
    _say_histogram(report.lengths)
    say()
    say(f"Tokens: {tokens['total']:,}, with {describe_media(summary)}")
    kinds = [kind for kind in tokens if kind != "total"]
    say_table(
        [(kind, f"{tokens[kind]:,}", f"{tokens[kind] / tokens['total']:.1%}") for kind in kinds],
        right=(1, 2),
        indent="  ",
    )
    say()
    say("Share of each batch that is wasted:")
    say_table([(way, f"{share:.1%}") for way, share in describe_waste(waste)], right=(1,), indent="  ")
    say()


def _say_report(report: "CheckReport", summary: dict[str, Any]) -> None:
    from loadstone.chat.data.problems import Problem, row_label

    say("Schema:")
    ignored = summary["ignored_keys"]
    roles = dict.fromkeys(ignored, "not used") | summary["schema"]
    columns = [*summary["schema"], *(name for name in ignored if name not in summary["schema"])]
    counts = {name: f"in {plural(count, 'row')}" for name, count in ignored.items()}
    say_table([(name, roles[name], counts.get(name, "")) for name in columns], indent="  ")
    say()
    # One error speaks for all the rows that have an unread column.
    problems = [
        each for each in summary["problems"] if not (summary["refusal"] and each["cause"] == "unread value")
    ]
    for problem in problems:
        say(str(Problem(**problem)))
    if problems:
        say()
    if summary["good_rows"]:
        _say_statistics(report, summary)
    for warning in summary["warnings"]:
        say(f"Warning: {warning['cause']}, in {plural(len(warning['rows']), 'row')}. {warning['advice']}")
        for example in warning["examples"]:
            say(f"  {row_label(example['file'], example['line'], example['row'])}: {example['message']}")
        if more := len(warning["rows"]) - len(warning["examples"]):
            say(f"  ... and {more:,} more; --json lists all")
        say()
    if summary["refusal"]:
        say(f"This dataset would not open. {summary['refusal']}")
        say()
    shortened = f" ({summary['shortened_rows']:,} shortened to fit)" if summary["shortened_rows"] else ""
    say(
        f"{plural(report.rows, 'row')}: {summary['good_rows']:,} good{shortened}, {summary['bad_rows']:,} bad"
    )
    causes = Counter(problem.cause for problem in report.problems)
    say_table([(f"{count:,}", cause) for cause, count in causes.most_common()], right=(0,), indent="  ")


def _marked(piece: "Piece", colour: bool) -> str:
    text = printable(piece.text, keep="\n")
    if piece.repeats > 1:
        run = f"{{{repr(text) if text.isspace() else text} x {piece.repeats:,}}}"
        return typer.style(run, dim=True) if colour else run
    if piece.supervised:
        return typer.style(text, fg="green", bold=True, underline=True) if colour else f"[[{text}]]"
    return text


def _row_summary(shown: "ShownRow") -> dict[str, Any]:
    plan = shown.plan
    media = ("kind", "where", "source_size", "size", "frames", "audio_seconds", "tokens")
    return {
        "where": shown.where,
        "length": plan.length,
        "supervised_tokens": plan.supervised_tokens,
        "media": [{key: getattr(medium, key) for key in media} for medium in plan.media],
        "pieces": [asdict(piece) for piece in shown.pieces],
        "written": shown.written,
        "ignored_keys": shown.ignored,
    }


def _say_row(shown: "ShownRow") -> None:
    from loadstone.chat.data.checking.shown_rows import describe_medium

    plan, colour = shown.plan, sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marks = "underlined" if colour else "in [[ ]]"
    say(f"{shown.where}: {plural(plan.length, 'token')}, {plan.supervised_tokens:,} supervised ({marks})")
    for medium in plan.media:
        say(f"  {medium.kind} at {medium.where}: {describe_medium(medium)}")
    if shown.ignored:
        say(f"  ignored: {', '.join(shown.ignored)}")
    say()
    typer.echo("".join(_marked(piece, colour) for piece in shown.pieces).rstrip("\n"))
    for name in shown.written:
        say(f"Wrote {name}")


def _rows_from(text: str) -> range:
    found = re.fullmatch(r"([-+]?[0-9]{1,18})|([0-9]{1,18})-([0-9]{1,18})", text.strip())
    rows = found and range(int(found[1] or found[2]), int(found[1] or found[3]) + 1)
    if not rows:
        raise UsageError(f"--show {text}: give a row's number, or a range such as 0-3.")
    return rows


def _show(rows: "list[ShownRow | Problem]", as_json: bool, is_range: bool) -> None:
    from loadstone.chat.data import Problem

    if as_json:
        each = [
            {"problems": [asdict(row)]} if isinstance(row, Problem) else _row_summary(row) for row in rows
        ]
        say_json({"rows": each} if is_range else each[0])
    for at, row in enumerate(() if as_json else rows):
        if at:
            say()
        if isinstance(row, Problem):
            say(str(row))
        else:
            _say_row(row)
    if any(isinstance(row, Problem) for row in rows):
        raise typer.Exit(EXIT_FINDING)


def check(
    data: shared.Data,
    model: shared.Model,
    decode: Annotated[
        bool, typer.Option("--decode", help="Also decode every image, video and recording.")
    ] = False,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="For the estimate of padding.")] = 8,
    show: Annotated[
        str | None,
        typer.Option(
            metavar="ROW",
            help="Print just this row, counted from 0, or a range such as 0-3, as the model sees it.",
        ),
    ] = None,
    save_images: Annotated[
        str | None, typer.Option(metavar="DIR", help="With --show, write the row's resized images here.")
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DATA",
            help="Warn of media and prompts that this evaluation set has too. May be repeated.",
        ),
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a page with charts and sample rows.")
    ] = None,
    fail_on: Annotated[FailOn, typer.Option(help="What gives exit code 1.")] = FailOn.PROBLEMS,
    max_length: shared.MaxLength = None,
    overflow: shared.Overflow = shared.OverflowName.ERROR,
    max_pixels: shared.MaxPixels = None,
    settings: shared.Settings = None,
    task: shared.Task = shared.TaskName.SFT,
    train: shared.Train = True,
    column: shared.Columns = None,
    keep: shared.Keep = None,
    plain_text: shared.PlainText = False,
    media_root: shared.MediaRoot = None,
    confine_media: shared.ConfineMedia = False,
    storage_option: StorageOption = None,
    workers: shared.Workers = None,
    engine: shared.EngineOption = shared.EngineName.LOCAL,
    address: shared.Address = None,
    limits: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the bad and the suspect rows of a chat dataset, and measure its tokens.

    It reads only the headers of the media, and exits 1 if a row is bad.

    Example: loadstone check train.jsonl --model Qwen/Qwen2.5-VL-3B-Instruct --max-length 4096
    """
    from loadstone.chat import data as chat_data
    from loadstone.chat.data.checking.shown_rows import show_rows
    from loadstone.chat.data.sources import DataFiles

    if save_images is not None and show is None:
        raise UsageError("--save-images writes the images of one row. Add --show ROW.")
    if show is not None and (against or html or fail_on is FailOn.WARNINGS):
        raise UsageError("--against, --html and --fail-on are for the whole dataset. Leave out --show.")
    wanted = None if show is None else _rows_from(show)
    runner = shared.load_engine(engine, address)
    processor = shared.load_processor(model, max_length, overflow, max_pixels, settings, limits)
    options: dict[str, Any] = {
        "task": task.value,
        "train": train,
        "columns": shared.columns_from(column),
        "keep": keep or (),
        "plain_text": plain_text,
        "media_root": media_root,
        "confine_media": confine_media,
        "storage_options": storage_options_from(storage_option),
    }
    if wanted:
        files = DataFiles(data, processor, **options)
        shown = show_rows(files, processor, wanted, images=save_images, decode=decode)
        _show(shown, as_json, is_range=len(shown) > 1 or "-" in str(show).strip()[1:])
        return
    report = chat_data.check(
        data,
        processor,
        decode=decode,
        against=against or None,
        html=html,
        workers=workers,
        engine=runner,
        **options,
    )
    summary = report.summary(batch_size=batch_size)
    if as_json:
        say_json(summary)
    else:
        _say_report(report, summary)
        if html:
            say(f"Wrote {html}")
    if report.problems or report.refusal or (fail_on is FailOn.WARNINGS and report.warnings):
        raise typer.Exit(EXIT_FINDING)


def register(app: typer.Typer) -> None:
    app.command()(check)

"""loadstone scan"""

from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from loadstone import __version__
from loadstone.cli.options import (
    LimitOption,
    RenameOption,
    StorageOption,
    limits_from,
    renames_from,
    storage_options_from,
)
from loadstone.cli.output import EXIT_FINDING, EXIT_UNUSABLE, JsonFlag, plural, say, say_json
from loadstone.errors import UsageError, printable
from loadstone.io.urls import scheme_of

if TYPE_CHECKING:
    from loadstone.checkpoints.security.file_scan import Report
    from loadstone.checkpoints.security.findings import Finding

_MAX_FINDINGS_SHOWN = 25
_SARIF_RULES = {
    "dangerous": (
        "error",
        "The file would run commands, evaluate code, import, or touch files or the network",
    ),
    "custom": ("warning", "The file names or holds code that is not known"),
    "unreadable": ("warning", "The file could not be read"),
}

# Viewers read square brackets as links, and braces as placeholders.
_SARIF_ESCAPES = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


class FailOn(StrEnum):
    custom = "custom"
    dangerous = "dangerous"


def register(app: typer.Typer) -> None:
    app.command()(scan)


def scan(
    paths: Annotated[list[str], typer.Argument(help="Files, or folders to search. Either may be a URI.")],
    trust: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Count a dotted name as data, or a preset: torch.nn, torch.distributed, transformers, trl, "
            "lightning or deepspeed.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave these files or folders unread, such as '*.onnx'."),
    ] = None,
    fail_on: Annotated[FailOn, typer.Option(help="The mildest verdict that exits 1.")] = FailOn.custom,
    rename: RenameOption = None,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
    sarif: Annotated[bool, typer.Option("--sarif", help="Print SARIF 2.1.0 instead of text.")] = False,
) -> None:
    """Report what checkpoints would do under an ordinary unpickler. Nothing in them is run.

    Exits 1 for a custom or dangerous file, else 2 for an unreadable one or an empty folder, else 0.

    Example: loadstone scan ~/.cache/huggingface --fail-on dangerous
    """
    from loadstone.checkpoints.security.file_scan import worst
    from loadstone.checkpoints.security.scan import Scanner
    from loadstone.io.locations import Location

    if as_json and sarif:
        raise UsageError("Give either --json or --sarif, not both.")
    names = [name.strip() for entry in trust or () for name in entry.split(",")]
    scanner = Scanner(renames_from(rename), names, limits_from(limit), exclude or ())
    reports = scanner.scan([Location.of(path, storage_options_from(storage_option)) for path in paths])
    skipped = scanner.skipped
    verdicts = Counter(report.verdict for report in reports)
    if as_json:
        files = [{key: value for key, value in asdict(each).items() if key != "excluded"} for each in reports]
        say_json(
            {"verdict": worst(verdicts), "files": files, "skipped": skipped, "excluded": scanner.excluded}
        )
    elif sarif:
        say_json(_sarif(reports, scanner.excluded))
    else:
        for report in reports:
            _show(report)
        for name in scanner.excluded:
            say(f"{'not read':<10}  {name}")
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(verdicts.items()))
        passed_over = f"; {plural(len(skipped), 'other file')} skipped" if skipped else ""
        excluded = f"; {len(scanner.excluded):,} excluded" if scanner.excluded else ""
        say(f"{plural(len(reports), 'file')} scanned{': ' if counts else ''}{counts}{passed_over}{excluded}")
    if verdicts["dangerous"] or (verdicts["custom"] and fail_on is FailOn.custom):
        raise typer.Exit(EXIT_FINDING)
    if verdicts["unreadable"]:
        raise typer.Exit(EXIT_UNUSABLE)


def _sentence(finding: "Finding") -> str:
    places = [place for place in (finding.path, finding.where) if place]
    at = f" at {'; '.join(places)}" if places else ""
    times = f" ({finding.count:,} times, first{at})" if finding.count > 1 else at
    if finding.verdict == "unreadable":
        return finding.reason
    if finding.use == "unread":
        return f"not read: {finding.reason}{times}"
    if finding.use == "held":
        return f"{finding.name} {finding.reason}{at}"
    call = f"({finding.arguments})" if finding.use == "called" else ""
    use = "only mentioned" if finding.use == "mentioned" else finding.use
    return f"{finding.name}{call} {finding.reason}; {use}{times}"


def _show(report: "Report") -> None:
    say(f"{report.verdict:<10}  {report.path}")
    for finding in report.findings[:_MAX_FINDINGS_SHOWN]:
        say(f"  {'!' if finding.verdict == 'dangerous' else '-'} {_sentence(finding)}")
    if len(report.findings) > _MAX_FINDINGS_SHOWN:
        say(f"  ... and {len(report.findings) - _MAX_FINDINGS_SHOWN:,} more; --json lists all")


def _uri(name: str) -> str:
    if scheme_of(name):
        return quote(name, safe=":/%@", errors="surrogateescape")
    path = Path(name)
    return path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")


def _sarif(reports: list["Report"], excluded: list[str]) -> dict[str, Any]:
    rules = [{"id": name, "shortDescription": {"text": text}} for name, (_, text) in _SARIF_RULES.items()]
    results = [
        {
            "ruleId": finding.verdict,
            "level": _SARIF_RULES[finding.verdict][0],
            "message": {"text": printable(_sentence(finding)).translate(_SARIF_ESCAPES)},
            # A binary file has no lines, but code scanning services want one.
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": _uri(report.path)},
                        "region": {"startLine": 1},
                    }
                }
            ],
        }
        for report in reports
        for finding in report.findings
    ]
    tool = {"driver": {"name": "loadstone", "version": __version__, "rules": rules}}
    notices = [{"level": "note", "message": {"text": f"Not read: {_uri(name)}"}} for name in excluded]
    invocations = [{"executionSuccessful": True, "toolExecutionNotifications": notices}]
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": tool, "results": results, "invocations": invocations}],
    }

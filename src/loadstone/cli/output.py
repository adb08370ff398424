"""How every command prints, with credentials masked and control characters escaped."""

import json
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from loadstone.errors import printable
from loadstone.masking import mask_credentials, mask_message

EXIT_FINDING = 1
EXIT_UNUSABLE = 2

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
MAX_ROWS = 12


def say(line: str = "") -> None:
    """Print one line of a result."""
    print(printable(mask_credentials(line)))


def note(text: str) -> None:
    """Print a warning or an error, to standard error."""
    print(printable(mask_message(text), keep="\n"), file=sys.stderr)


def _for_json(value: object) -> object:
    if isinstance(value, str):
        return mask_credentials(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    return value


def say_json(value: object) -> None:
    """Print strict JSON: NaN and the infinities become the strings "NaN", "Infinity", "-Infinity"."""
    print(json.dumps(_for_json(value), indent=2))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def say_table(rows: Iterable[Sequence[object]], *, right: Iterable[int] = (), indent: str = "") -> None:
    """Print aligned columns. `right` lists the columns that hold numbers."""
    cells = [[printable(mask_credentials(str(cell))) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    numeric = set(right)
    for row in cells:
        padded = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - _width(cell))
            padded.append(padding + cell if column in numeric else cell + padding)
        print((indent + "  ".join(padded)).rstrip())


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say_list(title: str, rows: Sequence[Sequence[str]], most: int = MAX_ROWS) -> None:
    say(title)
    say_table(rows[:most], indent="  ")
    if len(rows) > most:
        say(f"  ... and {len(rows) - most:,} more; --json lists all")

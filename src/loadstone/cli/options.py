"""Options that several commands share."""

import re
from dataclasses import fields
from typing import Annotated, Any

import typer

from loadstone.errors import UsageError
from loadstone.limits import Limits, parse_size

LimitOption = Annotated[
    list[str] | None,
    typer.Option("--limit", metavar="NAME=VALUE", help="Change a limit, such as max_tensor_bytes=8GB."),
]
RenameOption = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="OLD=NEW", help="Read the dotted name OLD as NEW. Can be repeated."),
]


def _pairs(option: str, entries: list[str] | None) -> dict[str, str]:
    pairs = {}
    for entry in entries or ():
        left, equals, right = entry.partition("=")
        if not (equals and left.strip() and right.strip()):
            raise UsageError(f"{option} {entry}: write it as two parts with = between them.")
        pairs[left.strip()] = right.strip()
    return pairs


def renames_from(entries: list[str] | None) -> dict[str, str]:
    return _pairs("--rename", entries)


def limits_from(entries: list[str] | None) -> Limits:
    names = [field.name for field in fields(Limits)]
    values: dict[str, Any] = {}
    for name, value in _pairs("--limit", entries).items():
        if name not in names:
            raise UsageError(f"--limit {name}: there is no such limit. Choose from {', '.join(names)}.")
        is_fraction = name.endswith("_seconds") and re.fullmatch(r"\d*\.\d+", value)
        values[name] = float(value) if is_fraction else parse_size(value)
    return Limits(**values)

"""Options that several commands share."""

import json
import re
from contextlib import suppress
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
WorldSizeOption = Annotated[
    int | None,
    typer.Option(
        min=1, help="How many ranks wrote the folder, for per-rank safetensors that do not show it."
    ),
]
StorageOption = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="A setting for URIs, such as endpoint_url=http://minio:9000 or anon=true. Can be repeated.",
    ),
]

_TEXT_OPTIONS = re.compile(r"(\w+\.)?(key|secret|password|username|profile|project|headers\..*)")


def storage_options_from(entries: list[str] | None) -> dict[str, Any]:
    """A dot in a key nests it. A value is JSON if it reads as JSON, unless it must be text."""
    options: dict[str, Any] = {}
    for entry in entries or ():
        key, equals, text = entry.partition("=")
        *outer, last = key.strip().split(".")
        inside: Any = options
        for name in outer:
            inside = inside.setdefault(name, {}) if isinstance(inside, dict) else None
        if not (equals and last and isinstance(inside, dict)):
            # The entry is not shown, since it may be a secret.
            raise UsageError("--storage-option: write each as NAME=VALUE, such as anon=true.")
        inside[last] = text
        if not _TEXT_OPTIONS.fullmatch(key.strip()):
            with suppress(ValueError):
                inside[last] = json.loads(text.lower() if text in ("True", "False") else text)
    return options


def _pairs(option: str, entries: list[str] | None, *, may_be_empty: bool = False) -> dict[str, str]:
    pairs = {}
    for entry in entries or ():
        left, equals, right = entry.partition("=")
        if not (equals and left.strip() and (right.strip() or may_be_empty)):
            raise UsageError(f"{option} {entry}: write it as two parts with = between them.")
        pairs[left.strip()] = right.strip()
    return pairs


def key_renames_from(entries: list[str] | None) -> dict[str, str]:
    pairs = _pairs("--rename-key", entries, may_be_empty=True)
    if len(pairs) < len(set(entries or ())):
        raise UsageError("--rename-key: one name is given two new ones. Give each name once.")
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

"""loadstone inspect"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice, repeat
from pathlib import Path
from typing import Annotated, Any

import typer

from loadstone.cli.options import (
    LimitOption,
    RenameOption,
    StorageOption,
    WorldSizeOption,
    limits_from,
    renames_from,
    storage_options_from,
)
from loadstone.cli.output import JsonFlag, format_bytes, plural, say, say_json, say_table
from loadstone.errors import UsageError
from loadstone.limits import Limits

_MAX_ROWS = 80
_MAX_ITEMS = 250  # more than a shortened display shows of any list or table
_VALUE_WIDTH = 90
_MAX_LEVELS = 24
_NUMBERED = re.compile(r"(.*?)(\d{1,9})", re.DOTALL)


def register(app: typer.Typer) -> None:
    app.command()(inspect)


def inspect(
    path: Annotated[
        str, typer.Argument(help="A checkpoint or its folder, a pickle, an IDX file or a run. Also a URI.")
    ],
    full: Annotated[bool, typer.Option("--full", help="Fold and shorten nothing.")] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the values, and find NaN, infinities and all-zero tensors.")
    ] = False,
    world_size: WorldSizeOption = None,
    rename: RenameOption = None,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a file holds, without running anything in it.

    Example: loadstone inspect model.ckpt
    """
    from loadstone.checkpoints import checkpoint
    from loadstone.checkpoints.formats.base import IdxFile
    from loadstone.checkpoints.summary import summarize
    from loadstone.io.locations import Location

    limits = limits_from(limit)
    location = Location.of(path if "://" in path else Path(path), storage_options_from(storage_option))
    if location.is_folder() and _show_if_run(location, as_json, stats):
        return
    try:
        opened = checkpoint.open(location, world_size=world_size, rename=renames_from(rename), limits=limits)
    except IdxFile:
        _refuse_stats(location, stats, "an IDX file")
        _show_idx(location, limits, as_json)
        return
    with opened:
        summary = summarize(
            opened, with_statistics=stats, max_items=math.inf if as_json or full else _MAX_ITEMS
        )
    if as_json:
        say_json(summary)
    else:
        _show_checkpoint(summary, full)


def _refuse_stats(path: object, stats: bool, what: str) -> None:
    if stats:
        raise UsageError(f"{path}: this is {what}, and --stats is for checkpoints. Leave it out.")


def _show_if_run(path: Any, as_json: bool, stats: bool) -> bool:
    from loadstone.cli.runs import show_run
    from loadstone.runs import is_run_folder

    if is_run := is_run_folder(path):
        _refuse_stats(path, stats, "a run, whose tensors are in the files under saves/")
        show_run(path, as_json=as_json)
    return is_run


def _show_idx(path: Any, limits: Limits, as_json: bool) -> None:
    from loadstone.datasets.idx import describe_idx

    info = describe_idx(path, limits=limits)
    if as_json:
        say_json({"path": str(path), "format": "idx", **asdict(info), "bytes": info.nbytes})
        return
    say(f"{path}: idx{f', compressed with {info.compression}' if info.compression else ''}")
    say(f"{info.dtype}, {' x '.join(map(str, info.shape)) or 'scalar'}, {format_bytes(info.nbytes)}")


def _show_checkpoint(summary: dict[str, Any], full: bool) -> None:
    say(f"{summary['path']}: {summary['format']}, {format_bytes(summary['file_bytes'])}")
    others = ", ".join(other or "the whole file" for other in summary["other_candidates"][:20])
    if weights := summary["weights"]:
        counts = f"{plural(weights['tensors'], 'tensor')}, {plural(weights['parameters'], 'parameter')}"
        say(f"Weights: {weights['path'] or 'the whole file'} ({counts})")
        if others:
            say(f"Also here, for --select: {others}")
    elif not summary["is_shard"]:
        say(f"Weights: choose with --select from {others}" if others else "Weights: none")
    for note in summary["notes"]:
        say(note)
    by_dtype = [
        (
            dtype,
            plural(row["tensors"], "tensor"),
            plural(row["parameters"], "value"),
            format_bytes(row["bytes"]),
        )
        for dtype, row in summary["totals"]["by_dtype"].items()
    ]
    foreign = [
        (entry["name"], f"DANGEROUS: {entry['danger']}" if entry["danger"] else "")
        for entry in summary["foreign_names"]
    ]
    _section("Tensors", tree_rows(summary["tensors"], fold=not full), full)
    _section("By dtype, with tied tensors counted once", iter(by_dtype), full, right=(1, 2, 3))
    _section("Other values", _value_rows(summary["metadata"], "", full), full)
    _section(
        "Foreign names, none of them imported or run", iter(sorted(foreign, key=lambda r: not r[1])), full
    )
    _section("Not read", ((part["where"], part["what"]) for part in summary["unread"]), full)
    if "stats" in summary:
        _show_statistics(summary["stats"], full)


def _show_statistics(stats: dict[str, dict[str, Any]], full: bool) -> None:
    """NaN and infinities come first, since all-zero biases are many and usually harmless."""
    rows = []
    for path, found in sorted(stats.items(), key=lambda item: not (item[1]["nan"] or item[1]["inf"])):
        counts = [
            f"{found[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "infinite")) if found[key]
        ]
        finding = ", ".join(counts) or "all zero" * found["all_zero"]
        if finding or full:
            shows_range = found["min"] is not None and not found["all_zero"]
            rows.append((path, finding, f"{found['min']:.6g} to {found['max']:.6g}" if shows_range else ""))
    _section("Values", iter(rows), full)
    nan, inf, zero = (sum(bool(found[key]) for found in stats.values()) for key in ("nan", "inf", "all_zero"))
    say()
    say(f"Read {plural(len(stats), 'tensor')}: {nan:,} with NaN, {inf:,} with infinities, {zero:,} all zero")


def _section(title: str, rows: Iterator[tuple[str, ...]], full: bool, right: tuple[int, ...] = ()) -> None:
    shown = list(islice(rows, None if full else _MAX_ROWS))
    if not shown:
        return
    say()
    say(title)
    say_table(shown, indent="  ", right=right)
    if hidden := sum(1 for _ in rows):
        say(f"  ... and {plural(hidden, 'more line')}; --full shows all")


def _value_rows(values: dict[str, Any], indent: str, full: bool) -> Iterator[tuple[str, str]]:
    from loadstone.checkpoints.weights.metadata import Omitted

    for key, value in values.items():
        if isinstance(value, Omitted):
            yield from repeat(("", ""), value)  # never shown, only counted
            continue
        name = indent + (key if full or len(key) <= 50 else f"{key[:47]}...")
        text = json.dumps(value, ensure_ascii=False)
        if not full and isinstance(value, dict) and value.keys() >= {"__class__", "training"}:
            yield name, f"a module, {value['__class__']}"
            continue
        # Deep or long tables would crowd out the hyperparameters.
        is_detail = isinstance(value, dict) and (len(value) > 200 or len(indent) >= 4)
        if isinstance(value, dict) and value and (full or (not is_detail and len(text) > 60)):
            yield name, ""
            yield from _value_rows(value, indent + "  ", full)
        else:
            yield name, text if full or len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."


@dataclass
class _Node:
    leaf: tuple[str, str] | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)


def tree_rows(tensors: dict[str, dict[str, Any]], *, fold: bool) -> Iterator[tuple[str, str, str]]:
    """Each line's name, dtype and shape."""
    root = _Node()
    for path, facts in tensors.items():
        node = root
        for part in path.split(".", _MAX_LEVELS):
            node = node.children.get(part) or node.children.setdefault(part, _Node())
        shape = " x ".join(map(str, facts["shape"])) or "scalar"
        node.leaf = (facts["dtype"], shape + (" (meta)" if facts["meta"] else ""))
    return _rows(root, "", fold)


def _runs(children: dict[str, _Node]) -> Iterator[tuple[str, _Node]]:
    """Join neighbours that are numbered in sequence and equal inside."""

    def run_of(item: tuple[int, tuple[str, _Node]]) -> object:
        position, (name, node) = item
        numbered = _NUMBERED.fullmatch(name) if len(name) < 200 else None
        return (numbered[1], int(numbered[2]) - position, node) if numbered else position

    for _, run in groupby(enumerate(children.items()), run_of):
        (first, node), *rest = (child for _, child in run)
        yield f"{first}..{rest[-1][0]} (x{len(rest) + 1})" if rest else first, node


def _rows(parent: _Node, indent: str, fold: bool) -> Iterator[tuple[str, str, str]]:
    for name, node in _runs(parent.children) if fold else parent.children.items():
        while node.leaf is None and len(node.children) == 1 and not name.endswith(")"):
            ((part, node),) = node.children.items()
            name = f"{name}.{part}"
        yield (indent + (name if len(name) <= 100 else f"{name[:97]}..."), *(node.leaf or ("", "")))
        yield from _rows(node, indent + "  ", fold)

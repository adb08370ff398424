"""One split of a metrics file as columns, without an object for each row or a look at other splits."""

import json
import re
from collections.abc import Iterator
from io import BytesIO
from itertools import groupby
from operator import itemgetter, methodcaller
from pathlib import Path
from typing import Any, Literal

import msgspec

from loadstone.errors import warn
from loadstone.runs.metrics.history import Column, Series
from loadstone.runs.metrics.journal import Record, is_damaged, parse_line, quoted, records_in
from loadstone.runs.metrics.scanning import blocks, lines_with

_ROW_START = b'{"split":"'
_SPLIT_NAME = re.compile(rb'\{"split":("(?:[^"\\\n]|\\.)*"),')


class _Row(msgspec.Struct, gc=False):
    split: str
    step: int
    metrics: dict[str, int | float | Literal["NaN", "Infinity", "-Infinity"]]


_decode_rows = msgspec.json.Decoder(_Row).decode_lines


def read_split(path: Path, split: str, *, labels: bool) -> Iterator[Record | Series]:
    """Marks, and the split's rows. Lines in another layout than ours come too, whatever their split."""
    spellings = (quoted(split), json.dumps(split, ensure_ascii=False).encode(errors="replace"))
    own = tuple(b'{"split":' + name + b"," for name in dict.fromkeys(spellings))
    has_damage = False
    for _, block in blocks(path):
        count = block.count(b"\n") if block.startswith(own[0]) and block.endswith(b"\n") else 0
        if block.count(b"\n" + own[0]) == count - 1 and (columns := _columns(block, count)) is not None:
            yield columns  # most blocks of a long log are all of one split
            continue
        *lines, unfinished = block.split(b"\n")
        lines = [line for line in lines if line.startswith(own) or not line.startswith(_ROW_START)]
        for is_own, group in groupby(lines, methodcaller("startswith", own)):
            together = list(group)
            if is_own and (columns := _columns(b"\n".join(together), len(together))) is not None:
                yield columns
                continue
            for line in together:
                if record := parse_line(line, labels=labels):
                    yield record
                else:
                    has_damage |= bool(line.strip())
        if record := parse_line(unfinished, labels=labels):
            yield record
        else:
            has_damage |= is_damaged(unfinished)
    if has_damage:
        warn_of_damage(path)


def _columns(text: bytes, count: int) -> Series | None:
    """None unless each of the `count` lines is a sound row of metrics."""
    try:
        rows = _decode_rows(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if len(rows) != count:
        return None
    steps = [row.step for row in rows]
    metrics: list[dict[str, Any]] = [row.metrics for row in rows]
    series = Series()
    try:
        if sum(map(len, metrics)) != len(metrics[0]) * len(rows):
            raise KeyError
        series.update(
            {name: Column(steps.copy(), list(map(itemgetter(name), metrics))) for name in metrics[0]}
        )
    except KeyError:  # the rows do not all have the same metrics
        for step, values in zip(steps, metrics, strict=True):
            series.add_row(step, values)
    if b"N" in text or b"I" in text:  # of NaN and Infinity: one byte is found many times faster
        for column in series.values():
            column.values[:] = [float(value) if type(value) is str else value for value in column.values]
    return series


def warn_of_damage(path: Path) -> None:
    lines = (line for _, block in blocks(path) for line in BytesIO(block))
    if damaged := [number for number, line in enumerate(lines, 1) if is_damaged(line)]:
        more = f" and {len(damaged) - 1} more are" if len(damaged) > 1 else " is"
        warn(f"{path}: line {damaged[0]}{more} damaged and left out. Fix or delete the damage.")


def splits_in(path: Path) -> list[str]:
    """In the order of their first rows."""
    splits: dict[str, None] = {}
    known: tuple[bytes, ...] = ()
    has_damage = False
    for _, block in blocks(path):
        for line in BytesIO(block):
            if line.startswith(known):
                continue
            has_damage |= is_damaged(line)
            if (record := parse_line(line, labels=False)) and "split" in record:
                splits[record["split"]] = None
                known += (start[0],) if (start := _SPLIT_NAME.match(line)) else ()
    if has_damage:
        warn_of_damage(path)
    return list(splits)


def splits_not_finite(path: Path) -> list[str]:
    """The splits that may have a value which is not finite."""
    rows = records_in(line for _, line in lines_with(path, b"NaN", b"Infinity"))
    return list(dict.fromkeys(row["split"] for row in rows if "split" in row))

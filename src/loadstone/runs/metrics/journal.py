"""The metrics file: one JSON object a line, only ever appended to.

A line is a row of metrics, a row of predictions, or a mark where a save or a restore happened.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loadstone.errors import file_error
from loadstone.runs.metrics.scanning import lines_backwards

Record = dict[str, Any]

_APPEND = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_LABELS = b',"labels":{'
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def to_line(record: Record) -> bytes:
    try:
        text = _encode(record)
    except ValueError:  # strict JSON has no NaN or infinity, so they are spelt as strings
        spelt = {
            name: v if -math.inf < v < math.inf else json.dumps(v) for name, v in record["metrics"].items()
        }
        text = _encode({**record, "metrics": spelt})
    return text.encode() + b"\n"


def append(path: Path, lines: bytes, *, sync: bool = False) -> None:
    """Hand whole lines to the operating system, so that they outlive the process."""
    try:
        descriptor = os.open(path, _APPEND, 0o666)
        try:
            if not _ends_a_line(descriptor):
                _fix_last_line(path, descriptor)
            while lines:
                lines = lines[os.write(descriptor, lines) :]
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise file_error(path, error, doing="write") from error


def _ends_a_line(descriptor: int) -> bool:
    try:
        os.lseek(descriptor, -1, os.SEEK_END)
    except OSError:  # an empty file has no last byte
        return True
    return os.read(descriptor, 1) == b"\n"


def _could_be_cut_off(line: bytes) -> bool:
    """A power cut may leave zeros. We never write a carriage return."""
    return line.startswith((b"{", b"\0")) and not line.endswith(b"\n") and b"\r" not in line


def _fix_last_line(path: Path, descriptor: int) -> None:
    """Drop what a kill or a full disk cut off. An editor may have dropped just the newline."""
    line = next(lines_backwards(path))
    if parse_line(line) is None and _could_be_cut_off(line):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - len(line))
    else:
        os.write(descriptor, b"\n")


def parse_line(line: bytes, *, labels: bool = True) -> Record | None:
    """The record on a line, or None if it is not a valid one."""
    if not labels and (cut := line.find(_LABELS)) > 0 and line.rstrip().endswith(b"]}}"):
        line = line[:cut] + b"}"  # the labels come last, and are most of the line
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"split": str(), "step": int(), "metrics": dict(metrics)}:
            for name, value in metrics.items():
                if value in _NOT_FINITE:
                    metrics[name] = float(value)
                elif not isinstance(value, int | float):
                    return None
        case {"split": str(), "step": int(), "correct": int(), "count": int(count)} if count >= 0:
            record.pop("metrics", None)
        case {"saved": int(), "step": int()} if len(record) == 2:
            pass
        case {"restored": int(), "step": int(), "only": list()} if len(record) == 3:
            pass
        case {"restored": int(), "step": int(), "except": list()} if len(record) == 3:
            pass
        case _:
            return None
    return record  # type: ignore[no-any-return]


def concerns(record: Record, split: str) -> bool:
    """Whether a record is a row of `split`, or a mark that holds for it."""
    if "split" in record:
        return bool(record["split"] == split)
    return split in record["only"] if "only" in record else split not in record.get("except", ())


def is_damaged(line: bytes) -> bool:
    """An unfinished last line is not damage."""
    return bool(line.strip()) and not _could_be_cut_off(line) and parse_line(line, labels=False) is None


def ends_damaged(path: Path) -> bool:
    return is_damaged(next((line for line in lines_backwards(path) if line.strip()), b""))


def quoted(name: str) -> bytes:
    return json.dumps(name).encode()


def records_in(lines: Iterable[bytes]) -> Iterator[Record]:
    """The valid records, without their labels."""
    return filter(None, (parse_line(line, labels=False) for line in lines))

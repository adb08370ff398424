"""Curves as TensorBoard's event files."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime

from loadstone.extras import require
from loadstone.io.locations import Location
from loadstone.io.temporary import Scratch
from loadstone.runs.folder import Folder
from loadstone.runs.metrics.history import history_of
from loadstone.runs.reports.entry import Entry, splits_of

EVENTS_FILE = "events.out.tfevents.0.loadstone"
_LARGEST_FLOAT32 = 3.4028235e38


def export(entry: Entry, folder: Location) -> int:
    """Write a run's curves, in place of an earlier export, and return the number of values."""
    records = require("tensorboardX.record_writer", "Exporting to TensorBoard")
    events = require("tensorboardX.proto.event_pb2", "Exporting to TensorBoard")
    created, count, scratch = 0.0, 0, Scratch()
    with suppress(ValueError):  # rows carry no time of their own
        if isinstance(entry.folder, Folder):
            created = datetime.fromisoformat(entry.folder.manifest.created).timestamp()
    with closing(records.RecordWriter(str(path := scratch.path / EVENTS_FILE))) as file:
        file.write(events.Event(wall_time=created, file_version="brain.Event:2").SerializeToString())
        for tag, steps, values in _curves(entry):
            event = events.Event(wall_time=created)
            point = event.summary.value.add(tag=tag.encode(errors="backslashreplace").decode())
            for step, value in zip(steps, values, strict=True):
                event.step, point.simple_value = (step + 2**63) % 2**64 - 2**63, _as_float32(value)
                file.write(event.SerializeToString())
            count += len(steps)
    with (folder / EVENTS_FILE).create() as target:
        target.writelines(Location.of(path).chunks())
    return count


def _curves(entry: Entry) -> Iterator[tuple[str, list[int], list[float]]]:
    for split in splits_of(entry):
        history = None
        with entry.noting_problems():
            history = history_of(entry.folder.series(split)) if entry.folder else None
        if history:
            yield from ((f"{split}/{name}", history.steps(name), values) for name, values in history.items())


def _as_float32(value: float) -> float:
    if abs(value) > _LARGEST_FLOAT32:
        return math.inf if value > 0 else -math.inf
    return float(value)

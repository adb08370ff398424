"""The score of each save by one metric, worked out from only the rows that are new since the last save.

A save's score is the value logged at its step, else the last one since the save before it.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

import msgspec
from isal.isal_zlib import crc32

from loadstone.errors import UsageError
from loadstone.runs.layout import SCORES, file_errors
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.history import Series, history_of, series_of
from loadstone.runs.metrics.journal import Record, concerns, parse_line, quoted, records_in
from loadstone.runs.metrics.scanning import lines_backwards, lines_with

SaveId = tuple[int, int]
"""A save's number and step."""

SeriesFrom = Callable[[list[Record], str], Series]

_CHECKED_BYTES = 4096
_ROWS_FOR_SPELLING = 1000


class _Cache(msgspec.Struct):
    """What is known up to the mark at `offset`. The metrics can give it again, so it is not synced."""

    version: int
    metric: str
    offset: int
    crc32: int
    """Of the bytes before the mark, which tells that the metrics were edited."""
    scores: list[tuple[int, int, str]]


class Scores:
    def __init__(self, metrics: Path, goal: Goal, saves: Set[SaveId], series_from: SeriesFrom) -> None:
        self._metrics, self._cache, self._goal, self._saves = metrics, metrics.with_name(SCORES), goal, saves
        self._series_from = series_from
        self._offset = self._offset_before = 0
        self._settled: dict[SaveId, float] = {}
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            cache = msgspec.json.decode(self._cache.read_bytes(), type=_Cache)
            if (cache.version, cache.metric, cache.crc32) == (1, str(goal), self._checksum(cache.offset)):
                self._settled = {(number, step): float(score) for number, step, score in cache.scores}
                self._offset = self._offset_before = cache.offset
        self.by_save = self._catch_up()

    def _checksum(self, offset: int) -> int:
        with file_errors(self._metrics), open(self._metrics, "rb") as file:
            start = file.seek(max(0, offset - _CHECKED_BYTES))
            return int(crc32(file.read(offset - start) + file.readline()))

    def _catch_up(self) -> dict[SaveId, float]:
        steps = {step for _, step in self._saves}
        opening: Record = {}
        for end, line in lines_with(self._metrics, b'"saved"', b'"restored"', start=self._offset):
            mark = parse_line(line, labels=False)
            if not mark or "split" in mark or not concerns(mark, self._goal.split):
                continue
            if opening.get("step") in steps:
                self._settled |= self._just_after(opening, end)
            if "saved" in mark and mark["step"] in steps and (opening or not self._offset):
                found = self._just_before(opening, mark, end)
                self._settled.pop((mark["saved"], mark["step"]), None)  # a failed save had this number
                self._settled |= found
            opening, self._offset_before, self._offset = mark, self._offset, end
        known = self._settled | (self._just_after(opening, None) if opening else {})
        return {save: score for save, score in known.items() if save in self._saves}

    def _just_after(self, mark: Record, end: int | None) -> dict[SaveId, float]:
        """What a job logs before it goes on from a save, also after a restore, is about that save."""
        found = {}
        number: int = mark.get("saved") or mark.get("restored", 0)
        lines = lines_with(self._metrics, quoted(self._goal.split), start=self._offset, end=end)
        for step, rows in self._by_step(line for _, line in lines):
            if step > mark["step"]:
                break
            if step == mark["step"] and (value := self._value(list(rows))) is not None:
                found = {(number, step): value}
        return found

    def _just_before(self, opening: Record, mark: Record, end: int) -> dict[SaveId, float]:
        save = (mark["saved"], mark["step"])
        found: dict[SaveId, float] = {}
        if (earlier := (opening.get("saved", 0), mark["step"])) in self._settled:
            return {save: self._settled[earlier]}  # saves of one step in a row share their score
        lines = lines_backwards(self._metrics, quoted(self._goal.split), start=self._offset, end=end)
        for step, rows in self._by_step(lines):
            if (value := self._value(list(rows)[::-1])) is None:
                continue
            if step == mark["step"]:
                return {save: value}
            if not found and step != opening.get("step"):
                found = {save: value}
            if found and step < mark["step"]:
                break
        return found

    def _rows(self, lines: Iterable[bytes]) -> Iterator[Record]:
        return (row for row in records_in(lines) if row.get("split") == self._goal.split)

    def _by_step(self, lines: Iterable[bytes]) -> Iterator[tuple[int, Iterator[Record]]]:
        return groupby(self._rows(lines), itemgetter("step"))

    def _value(self, rows: list[Record]) -> float | None:
        values = history_of(self._series_from(rows, self._goal.split))[self._goal.metric]
        return values[-1] if values else None

    def best(self, among: Set[SaveId]) -> SaveId | None:
        """The earliest of equals. NaN is never best, nor is a save whose step was saved and scored again."""
        newest = {save[1]: save for save in sorted(among & self.by_save.keys())}
        scored = [save for save in newest.values() if not math.isnan(self.by_save[save])]
        return min(scored, key=lambda save: self._goal.sort_key(self.by_save[save]), default=None)

    def check_spelling(self) -> None:
        """Catch a misspelt metric, once its split has rows."""
        lines = lines_backwards(self._metrics, quoted(self._goal.split), start=self._offset_before)
        rows = [] if self.by_save else list(islice(self._rows(lines), _ROWS_FOR_SPELLING))
        if (history := history_of(series_of(rows, self._goal.split))) and self._goal.metric not in history:
            raise UsageError(f"keep_best names {self._goal}, and that split has only {', '.join(history)}.")

    def store(self) -> None:
        """For the job that writes to the run."""
        scores = [(*save, repr(score)) for save, score in self._settled.items() if save in self._saves]
        cache = _Cache(1, str(self._goal), self._offset, self._checksum(self._offset), scores)
        with suppress(OSError):
            (staged := self._cache.with_suffix(".new")).write_bytes(msgspec.json.encode(cache))
            os.replace(staged, self._cache)

"""The score of each save by one metric, worked out from only the rows that are new since the last save.

A save's score is the value logged at its step, else the last one since the save before it. An evaluation that
runs beside the training may log it a few saves late.
"""

import math
import os
from collections import deque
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
_MAX_SAVES_LATE = 8


class _Cache(msgspec.Struct):
    """What is known up to the mark at `offset`. The metrics can give it again, so it is not synced."""

    version: int
    metric: str
    offset: int
    crc32: int
    """Of the bytes before the mark, which tells that the metrics were edited."""
    scores: list[tuple[int, int, str]]
    recent: list[SaveId] = []
    comes_late: bool = False


class Scores:
    def __init__(self, metrics: Path, goal: Goal, saves: Set[SaveId], series_from: SeriesFrom) -> None:
        self._metrics, self._cache, self._goal = metrics, metrics.with_name(SCORES), goal
        self._saves, self._series_from = set(saves), series_from
        self._offset = self._offset_before = 0
        self._settled: dict[SaveId, float] = {}
        self._steps = {step for _, step in saves}
        self._recent: deque[SaveId] = deque(maxlen=_MAX_SAVES_LATE)
        self._comes_late = False
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            cache = msgspec.json.decode(self._cache.read_bytes(), type=_Cache)
            if (cache.version, cache.metric, cache.crc32) == (1, str(goal), self._checksum(cache.offset)):
                self._settled = {(number, step): float(score) for number, step, score in cache.scores}
                self._offset = self._offset_before = cache.offset
                self._recent.extend(cache.recent)
                self._comes_late = cache.comes_late
        changed = self._catch_up()
        self.by_save = {save: score for save, score in (self._settled | changed).items() if save in saves}

    def add(self, save: SaveId) -> dict[SaveId, float] | None:
        """Take in one more save. Gives the scores that are new, or None if the metrics were edited."""
        if self._checksum(self._offset) != self._checksum_at_offset:
            return None
        self._saves.add(save)
        self._steps.add(save[1])
        found = self._catch_up()
        new = {each: v for each, v in found.items() if each in self._saves and self.by_save.get(each) != v}
        self.by_save |= new
        return new

    def _checksum(self, offset: int) -> int:
        with file_errors(self._metrics), open(self._metrics, "rb") as file:
            start = file.seek(max(0, offset - _CHECKED_BYTES))
            return int(crc32(file.read(offset - start) + file.readline()))

    def _catch_up(self) -> dict[SaveId, float]:
        """Gives the scores in the rows that it reads. Those after the last mark are not settled yet."""
        opening: Record = {}
        read: set[SaveId] = set()
        for end, line in lines_with(self._metrics, b'"saved"', b'"restored"', start=self._offset):
            mark = parse_line(line, labels=False)
            if not mark or "split" in mark or not concerns(mark, self._goal.split):
                continue
            late = self._late(opening, end)
            self._settled |= (found := late | self._just_after(opening, end))
            read |= found.keys()
            if "saved" in mark and (opening or not self._offset):
                found = self._just_before(opening, mark, end, {step for _, step in late})
                self._settled.pop(save := (mark["saved"], mark["step"]), None)  # a failed save had its number
                self._settled |= found
                self._recent.append(save)
                read.add(save)
            opening, self._offset_before, self._offset = mark, self._offset, end
        self._checksum_at_offset = self._checksum(self._offset)
        found = {save: self._settled[save] for save in read if save in self._settled}
        found |= self._late(opening, None) | self._just_after(opening, None)
        unscored = (save for save in self._recent if save not in self._settled and save not in found)
        self.awaited = set(unscored) if self._comes_late else set()
        """The saves whose score is likely still to come."""
        return found

    def _since_mark(self, end: int | None) -> Iterator[tuple[int, Iterator[Record]]]:
        lines = lines_with(self._metrics, quoted(self._goal.split), start=self._offset, end=end)
        return self._by_step(line for _, line in lines)

    def _late(self, mark: Record, end: int | None) -> dict[SaveId, float]:
        """Step 0 is left out, since a split that counts epochs has that too."""
        earlier = (save for save in self._recent if 0 < save[1] < mark.get("step", 0))
        unscored = {save[1]: save for save in earlier if save not in self._settled}
        found = {}
        for step, rows in self._since_mark(end) if unscored else ():
            if step > mark["step"]:
                break
            if step in unscored and (value := self._value(list(rows), step)) is not None:
                found[unscored[step]], self._comes_late = value, True
        return found

    def _just_after(self, mark: Record, end: int | None) -> dict[SaveId, float]:
        """What a job logs before it goes on from a save, also after a restore, is about that save."""
        found = {}
        number: int = mark.get("saved") or mark.get("restored", 0)
        for step, rows in self._since_mark(end) if mark else ():
            if step > mark["step"]:
                break
            if step == mark["step"] and (value := self._value(list(rows), step)) is not None:
                found = {(number, step): value}
        return found

    def _just_before(self, opening: Record, mark: Record, end: int, late: Set[int]) -> dict[SaveId, float]:
        save = (mark["saved"], mark["step"])
        found: dict[SaveId, float] = {}
        if (earlier := (opening.get("saved", 0), mark["step"])) in self._settled:
            return {save: self._settled[earlier]}  # saves of one step in a row share their score
        lines = lines_backwards(self._metrics, quoted(self._goal.split), start=self._offset, end=end)
        for step, rows in self._by_step(lines):
            if (value := self._value(list(rows)[::-1], mark["step"])) is None:
                continue
            if step == mark["step"]:
                return {save: value}
            if not found and step != opening.get("step") and step not in late:
                found = {save: value}
            if found and step < mark["step"]:
                break
        return found

    def _rows(self, lines: Iterable[bytes]) -> Iterator[Record]:
        return (row for row in records_in(lines) if row.get("split") == self._goal.split)

    def _by_step(self, lines: Iterable[bytes]) -> Iterator[tuple[int, Iterator[Record]]]:
        return groupby(self._rows(lines), itemgetter("step"))

    def _value(self, rows: list[Record], saved_step: int) -> float | None:
        """For a save that is gone, it only matters that there is one, so no other rank's file is read."""
        series_from = self._series_from if saved_step in self._steps else series_of
        values = history_of(series_from(rows, self._goal.split))[self._goal.metric]
        return values[-1] if values else None

    def best(self, among: Set[SaveId]) -> SaveId | None:
        """The earliest of equals. NaN is never best, nor is a save whose step was saved and scored again."""
        return self.first_of({save[1]: save for save in sorted(among & self.by_save.keys())}.values())

    def best_ever(self, among: Set[SaveId]) -> SaveId | None:
        """As `best`, unless a save that scored better had its step done again."""
        return self.first_of([*filter(None, [self.best(among)]), *sorted(among & self.by_save.keys())])

    def first_of(self, saves: Iterable[SaveId]) -> SaveId | None:
        scored = [save for save in saves if not math.isnan(self.by_save[save])]
        return min(scored, key=lambda save: self._goal.sort_key(self.by_save[save]), default=None)

    def check_spelling(self) -> None:
        """Catch a misspelt metric, once its split has rows."""
        lines = lines_backwards(self._metrics, quoted(self._goal.split), start=self._offset_before)
        rows = [] if self.by_save else list(islice(self._rows(lines), _ROWS_FOR_SPELLING))
        if (history := history_of(series_of(rows, self._goal.split))) and self._goal.metric not in history:
            raise UsageError(f"keep_best names {self._goal}, and that split has only {', '.join(history)}.")

    def store(self) -> None:
        """For the job that writes to the run."""
        needed = {*self._saves, *self._recent}
        scores = [(*save, repr(score)) for save, score in self._settled.items() if save in needed]
        place = self._offset, self._checksum_at_offset
        cache = _Cache(1, str(self._goal), *place, scores, list(self._recent), self._comes_late)
        with suppress(OSError):
            (staged := self._cache.with_suffix(".new")).write_bytes(msgspec.json.encode(cache))
            os.replace(staged, self._cache)

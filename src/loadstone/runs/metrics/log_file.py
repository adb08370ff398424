"""A file of lines that only grows, also in a bucket, where nothing can be appended to.

There it is a series of segments: metrics.jsonl, metrics.1.jsonl and so on. The last is written again until it
is full. Readers and the writer work on a local copy of the whole.
"""

import logging
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from loadstone.errors import LoadstoneError
from loadstone.io.locations import Location
from loadstone.io.store import ABSENT, ConflictError
from loadstone.io.temporary import Scratch
from loadstone.io.threads import each
from loadstone.io.versions import Stat
from loadstone.runs.layout import file_errors
from loadstone.runs.metrics import journal

SEND_SECONDS = 5.0
"""How long a line may wait before it is sent."""
SEGMENT_BYTES = 256 << 10


class LogFile:
    """On a disk, where each line goes straight to the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def refresh(self) -> None:
        """See what other processes have written."""

    def append(self, lines: bytes, *, claim: object = None) -> None:
        """`claim` is kept alive until the lines are stored."""
        journal.append(self.path, lines)

    def send(self) -> None:
        """Let other processes see all lines."""

    def sync(self) -> None:
        """Make all lines durable."""
        journal.append(self.path, b"", sync=True)


def _segment(file: Location, number: int) -> Location:
    return file.parent / f"{file.base_name.removesuffix('.jsonl')}.{number}.jsonl" if number else file


class _SegmentedFile(LogFile):
    def __init__(self, file: Location) -> None:
        self._file, self._scratch = file, Scratch()
        super().__init__(self._scratch.path / file.base_name)
        self._segments: list[Stat] = []
        self._is_cut_off = False
        """Whether the last segment ends in the middle of a line, which the next append drops."""
        self._has_unsent = self._has_conflict = self._is_sender_waiting = False
        self._appending, self._sending = threading.RLock(), threading.RLock()
        self.refresh()

    def refresh(self) -> None:
        with self._sending, self._appending:
            if self._has_unsent and not self._has_conflict:
                return  # this is the writer, and it knows more than the store
            listed, stats = self._file.parent.files(), list[Stat]()
            while stat := listed.get(_segment(self._file, len(stats)).base_name):
                stats.append(stat)
            pairs = zip(stats, [] if self._has_conflict else self._segments, strict=False)
            same = sum(ours == theirs for ours, theirs in pairs)
            fetched = each(self._fetch, range(same, len(stats)))
            del self._segments[same:]
            with file_errors(self.path, "write"), open(self.path, "ab") as copy:
                copy.truncate(sum(stat.size for stat in self._segments))
                for stat, content in fetched:
                    copy.write(content)
                    self._segments.append(stat)
                    self._is_cut_off = not content.endswith(b"\n")
            self._has_unsent = self._has_conflict = False

    def _fetch(self, number: int) -> tuple[Stat, bytes]:
        chunks = _segment(self._file, number).chunks()
        return chunks.stat, b"".join(chunks)

    def append(self, lines: bytes, *, claim: object = None) -> None:
        with self._appending:
            super().append(lines)
            self._has_unsent = True
            is_first, self._is_sender_waiting = not self._is_sender_waiting, True
        if not is_first:
            return
        with suppress(RuntimeError):  # at exit, no thread can start or is waited for
            if threading.main_thread().is_alive():
                threading.Thread(
                    target=self._send_soon, args=(claim,), name="loadstone-log", daemon=False
                ).start()
                return
        self._is_sender_waiting = False
        self.send()

    def _send_soon(self, claim: object) -> None:
        threading.main_thread().join(SEND_SECONDS)  # or less, if the program ends
        self._is_sender_waiting = False
        try:
            self.send()
        except LoadstoneError as error:  # the next save raises it, if it lasts
            logging.getLogger("loadstone").error("loadstone: some metrics are not stored yet: %s", error)

    def send(self) -> None:
        with self._sending:
            with self._appending, file_errors(self.path), open(self.path, "rb") as copy:
                if not self._has_unsent:
                    return
                last = self._segments[-1] if self._segments else None
                replaced = last if last and (last.size < SEGMENT_BYTES or self._is_cut_off) else None
                kept = self._segments[:-1] if replaced else self._segments
                end = copy.seek(sum(stat.size for stat in kept)) + len(content := copy.read())
            try:
                # The condition keeps a job that stalled from overwriting the one that took over.
                version = _segment(self._file, len(kept)).write(
                    content, expect=replaced.version if replaced else ABSENT
                )
            except ConflictError:
                self._has_conflict = True
                raise
            self._segments, self._is_cut_off = [*kept, Stat(len(content), version=version)], False
            with self._appending:
                self._has_unsent = self.path.stat().st_size > end

    def sync(self) -> None:
        self.send()


_copies: weakref.WeakValueDictionary[object, LogFile] = weakref.WeakValueDictionary()


def log_file(file: Location, run_id: str) -> LogFile:
    """A process has one copy of a segmented file, so that all its readers see the lines not yet sent."""
    if (path := file.local_path) and not _segment(file, 1).is_file():
        return LogFile(path)
    if found := _copies.get(key := (os.getpid(), file, run_id)):
        found.refresh()
    return found or _copies.setdefault(key, _SegmentedFile(file))

"""Which save a job goes on from. Only a save with a later one in its own history may ever be deleted."""

import os
import threading
from collections import deque
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from loadstone.errors import FileError, FormatError, MissingFileError, UsageError, warn
from loadstone.runs.saves.save import Save

_thread = threading.local()


class _OwnSave(NamedTuple):
    save: Save
    thread: bytes


class Place(NamedTuple):
    number: int | None
    """None for the next one."""
    parent: Save | None
    branch_ends: list[tuple[int, int]]
    """The saves from which no other goes on, apart from the new one."""


def _thread_id() -> bytes:
    return bytes(vars(_thread).setdefault("id", os.urandom(8)))  # the system's ids are used again


class Lineage:
    def __init__(self) -> None:
        self._parent: Save | None = None
        self._newest_seen: int | None = None
        """The number of the run's newest save when this job last restored or began one."""
        self._has_restored = False
        self.may_be_new = False
        """Whether a job that restores nothing may have begun afresh, and is not just adding to the run."""
        self._own: deque[_OwnSave] = deque(maxlen=1000)

    def restart_from(self, parent: Save | None, newest: Save | None) -> None:
        self._parent, self._newest_seen, self._has_restored = parent, newest.number if newest else 0, True
        self._own.clear()

    def place(self, saves: list[Save], step: int) -> Place:
        """Raises if a save of `step` would push out work that this job has not taken up."""
        if not saves:
            self._newest_seen = 0
            return Place(None, None, [])
        newest, ends = saves[-1], _branch_ends(saves)
        # A call that another thread's later step overtook takes its place before that one, not as the newest.
        later = [own for own in self._own if own.save.step > step]
        if any(own.thread != _thread_id() for own in later):
            return Place(min(own.save.number for own in later), newest, sorted(ends))
        parent = self._parent_of(newest, step, saves)
        self._newest_seen = newest.number
        ends -= {parent.id} if parent and parent.step <= step else set()
        return Place(None, parent, sorted(ends))

    def _parent_of(self, newest: Save, step: int, saves: list[Save]) -> Save | None:
        is_own = any(own.save == newest for own in reversed(self._own))
        if not is_own and self._newest_seen is not None and newest.number > self._newest_seen:
            # The claim does not tell of a job that came and went, or of another `Run` in this process.
            found = f"{newest.run}: another job has saved step {newest.step} in the meantime"
            if newest.step > step:
                raise FileError(f"{found}, so step {step} was not saved. Call resume() to go on from there.")
            warn(f"{found}. That save stays, and step {step} now counts as the newest.")
            return next((own.save for own in reversed(self._own) if own.save in saves), self._parent)
        if self._has_restored and not is_own:
            return self._parent
        if step < newest.step or (step == newest.step and not is_own):
            raise UsageError(
                f"{newest.run}: the run has a save of step {newest.step}, and step {step} does not go on "
                "from it. Call resume() before training, or restore() to go back. "
                "To begin afresh, use a new run."
            )
        return None if self.may_be_new and not is_own else newest

    def began(self, save: Save) -> None:
        self._own.append(_OwnSave(save, _thread_id()))


def _branch_ends(saves: list[Save]) -> set[tuple[int, int]]:
    """Each manifest lists the ends beside itself. Where an older version does not, the steps show them."""
    for save in reversed(saves):
        with suppress(FormatError, MissingFileError):
            if save.manifest.id:
                return {*save.manifest.branch_ends, save.id}
            return {save.id, *(first.id for first, second in pairwise(saves) if second.step < first.step)}
    return set()

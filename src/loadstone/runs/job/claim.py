"""One job at a time writes to a run. It holds a lock from its first write until it lets go of the run."""

import os
import threading
import weakref
from contextlib import ExitStack, suppress

from loadstone.checkpoints.saves.manifest import SAVES
from loadstone.errors import FileError
from loadstone.io.locks import LockHeld, locked
from loadstone.runs.folder import Folder

# A sweep may keep a thousand runs, and each claim is an open file. The oldest is taken again when needed.
_MAX_CLAIMS = 64


class Claim:
    """All `Run`s of one folder in a process share it, and so do the process's forks."""

    def __init__(self, folder: Folder) -> None:
        stack = ExitStack()
        try:
            self._turn = stack.enter_context(locked(folder.location / SAVES / ".lock", wait=False))
        except LockHeld as error:
            raise FileError(
                f"{folder.location}: another job is writing to this run. Wait for it to end or to call "
                "close(), or use another folder. "
                "The ranks of one job must have formed their process group first."
            ) from error
        self.process = os.getpid()
        self.is_held = True
        self._release = weakref.finalize(self, _let_go, stack)

    def check(self) -> None:
        """Raise if another job has taken the run over, as one does from a process that stalls."""
        try:
            self._turn.check()
        except LockHeld:
            self.release()
            raise

    def release(self) -> None:
        self.is_held = False
        self._release()


def _let_go(stack: ExitStack) -> None:
    with suppress(LockHeld):  # it was lost after the last write, since each write checks it
        stack.close()


_claims: weakref.WeakValueDictionary[object, Claim] = weakref.WeakValueDictionary()
_claiming = threading.RLock()


def claim(folder: Folder, *, as_new_job: bool = False) -> Claim:
    """With `as_new_job`, a claim of the process that this one was forked from does not count."""
    with _claiming:
        folder.check_still_here()
        key = (folder.location.resolved(), folder.manifest.id)
        found = _claims.get(key)
        if found is None or not found.is_held or (as_new_job and found.process != os.getpid()):
            _claims.pop(key, None)
            found = _claims[key] = Claim(folder)
            folder.log.refresh()
            for oldest in [each for each in _claims.values() if each.is_held][:-_MAX_CLAIMS]:
                oldest.release()
        return found

"""Everything that a job writes to a run, in an order that threads, signals and ranks cannot upset."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from loadstone.checkpoints.saves.manifest import RANDOM_STATE
from loadstone.distributed import Ranks
from loadstone.errors import FileError, FormatError, LoadstoneError, MissingFileError, UsageError, warn
from loadstone.runs.folder import Folder
from loadstone.runs.job.background import BackgroundSave, Snapshot, can_start_threads, let_saves_finish
from loadstone.runs.job.claim import Claim, claim
from loadstone.runs.job.settings import JobSettings
from loadstone.runs.job.signals import handlers_postponed
from loadstone.runs.metrics import journal
from loadstone.runs.metrics.journal import Record
from loadstone.runs.metrics.records import check_step
from loadstone.runs.objects.given import Objects, check_names
from loadstone.runs.objects.options import Options, defaults_of
from loadstone.runs.objects.state_tree import Packed
from loadstone.runs.saves.files import Staged, stage, write_save
from loadstone.runs.saves.random_state import RandomState
from loadstone.runs.saves.retention import Retention
from loadstone.runs.saves.save import Save, list_saves, remove_leftovers


class _Turns:
    """The process's locks. One is for all runs, since their ranks talk over one connection."""

    def __init__(self) -> None:
        self.saving = threading.RLock()
        self.is_saving = False
        self.appending = threading.RLock()


_turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Turns.__init__(_turns))


@contextmanager
def undisturbed() -> Iterator[None]:
    """No other save or restore of this process, and no signal handler, runs meanwhile."""
    with handlers_postponed(), _turns.saving:
        if _turns.is_saving:
            raise UsageError("A save or restore was started from inside another. Call it after that one.")
        _turns.is_saving = True
        try:
            let_saves_finish()
            yield
        finally:
            _turns.is_saving = False


class _OwnSave(NamedTuple):
    number: int
    step: int
    thread: threading.Thread


class Writer:
    def __init__(self, folder: Folder, retention: Retention, background: bool) -> None:
        self.folder, self.retention, self._background = folder, retention, background
        self.settings = JobSettings()
        self.options: Options = {}
        """The numbers that the job's objects were first built with."""
        self.kept_step: int | None = None
        """A step whose save is never removed."""
        self.restored: Record | None = None
        """The mark of a restore, until the next save writes it."""
        self._parent: Save | None = None
        """The save that the next one replaces as the end of its history."""
        self._newest_seen: int | None = None
        self._start_process()

    def _start_process(self) -> None:
        self._claim: Claim | None = None
        self._own: deque[_OwnSave] = deque(maxlen=1000)
        self._in_flight: BackgroundSave | None = None
        self._snapshot = Snapshot()

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: v for k, v in vars(self).items() if k not in ("_claim", "_own", "_in_flight", "_snapshot")
        } | {"_newest_seen": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_process()

    def claim(self, *, as_new_job: bool = False) -> None:
        if self._claim is None or not self._claim.is_held:
            self._claim = claim(self.folder, as_new_job=as_new_job)

    def append(self, row: Record) -> None:
        self.claim()
        with _turns.appending:
            lines = journal.to_line(row)
            self._store_settings()
            # Only this split goes back, so scoring an old save on "test" leaves the training curves whole.
            if (pending := self.restored) and journal.concerns(pending, row["split"]):
                mark = {"restored": pending["restored"], "step": pending["step"], "only": [row["split"]]}
                journal.append(self.folder.metrics, journal.to_line(mark))
                pending["except"].append(row["split"])
            journal.append(self.folder.metrics, lines)

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        self.claim()
        self.folder.replace_files(files)

    def _store_settings(self) -> None:
        self.settings.store(self.folder, self.restored["step"] if self.restored else None)

    def go_back_to(self, save: Save | None, *, is_whole: bool = True) -> None:
        """After a restore, or with None at a fresh start. A save that was not taken whole is not replaced."""
        self._parent = save if is_whole else None
        self.restored = {
            "restored": save.number if save else 0,
            "step": save.step if save else 0,
            "except": [],
        }
        self._newest_seen = max((each.number for each in list_saves(self.folder.path)), default=0)
        self._own.clear()

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def close(self) -> None:
        try:
            let_saves_finish()
            self.wait()
        finally:
            self._snapshot = Snapshot()
            if self._claim:
                self._claim.release()

    def save(self, step: int, objects: Objects, ranks: Ranks) -> None:
        def call() -> tuple[int, list[str]]:
            self.wait()
            check_names(objects.by_name)
            return check_step(step), sorted(objects.by_name)

        def copy() -> dict[str, Packed]:
            packed = objects.packed() | Objects({RANDOM_STATE: RandomState()}).packed()
            if in_background:
                self._snapshot.take(packed.values())
            return packed

        def write() -> None:
            channel = side_channel or ranks
            write_save(
                self.folder.path,
                staged,
                packed,
                channel,
                afterwards=self._prune,
                fields={"options": options, "branch_ends": staged.branch_ends},
                show_progress=not in_background,
            )

        with undisturbed():
            calls = ranks.on_each(call)
            if any(each != calls[0] for each in calls):
                listed = "; ".join(f"rank {rank} {each}" for rank, each in enumerate(calls))
                raise UsageError(
                    f"The ranks gave save() other steps or names: {listed}. "
                    "Give all the same, from one thread."
                )
            in_background = self._background and can_start_threads()
            side_channel = ranks.side_channel("saves") if self._background else None
            packed = ranks.together(copy)
            options = self.options = defaults_of(objects) | self.options
            staged = ranks.on_first(lambda: self._stage(calls[0][0]))
            self.restored = None
            if in_background:
                self._in_flight = BackgroundSave(
                    f"the save of step {staged.step} to {self.folder.path}", write
                )
            else:
                write()

    def _stage(self, step: int) -> Staged:
        self.folder.check_still_here()
        self.claim()
        saves = list_saves(self.folder.path)
        self._check_no_other_writer(saves, step)
        number, thread = (saves[-1].number if saves else 0) + 1, threading.current_thread()
        # A call that another thread's later step overtook takes its place before that one, not as the newest.
        later = [own for own in self._own if own.step > step]
        if any(own.thread is not thread for own in later):
            number = min(own.number for own in later)
        elif saves and not self.restored:
            self._check_goes_on(saves[-1], step)
        ends = self._branch_ends(saves, step)
        remove_leftovers(self.folder.path)
        self._newest_seen = saves[-1].number if saves else 0
        self._own.append(_OwnSave(number, step, thread))
        with _turns.appending:
            self._store_settings()
            if self.restored:
                journal.append(self.folder.metrics, journal.to_line(self.restored))
                self.restored = None
            return stage(self.folder.path, number, step)._replace(branch_ends=ends)

    def _check_goes_on(self, newest: Save, step: int) -> None:
        """A job that starts afresh by mistake would push the run's saves out."""
        is_own = any((own.number, own.step) == (newest.number, newest.step) for own in self._own)
        has_restored = self._newest_seen == newest.number and not is_own
        if not has_restored and (step < newest.step or (step == newest.step and not is_own)):
            raise UsageError(
                f"{self.folder.path}: the run has a save of step {newest.step}, and step {step} does not "
                "go on from it. Call resume() before training, or restore() to go back. To begin afresh, "
                "use a new run."
            )

    def _branch_ends(self, saves: list[Save], step: int) -> list[tuple[int, int]]:
        """The saves from which no other goes on, apart from the new one."""
        ends = set()
        for save in reversed(saves):
            with suppress(FormatError, MissingFileError):
                ends = {*save.manifest.branch_ends, (save.number, save.step)}
                break
        has_saved = bool(saves) and any(
            (o.number, o.step) == (saves[-1].number, saves[-1].step) for o in self._own
        )
        parent = saves[-1] if saves and (has_saved or self._newest_seen != saves[-1].number) else self._parent
        return sorted(ends - ({(parent.number, parent.step)} if parent and parent.step <= step else set()))

    def _check_no_other_writer(self, saves: list[Save], step: int) -> None:
        """The claim does not tell of a job that came and went, or of another `Run` in this process."""
        if self._newest_seen is None or not saves or (newest := saves[-1]).number <= self._newest_seen:
            return
        if any((own.number, own.step) == (newest.number, newest.step) for own in self._own):
            return
        found = f"{self.folder.path}: another job has saved step {newest.step} in the meantime"
        if newest.step > step:
            raise FileError(f"{found}, so step {step} was not saved. Call resume() to go on from there.")
        warn(f"{found}. Step {step} now counts as the newest.")

    def _prune(self) -> None:
        try:
            self.retention.prune(self.folder.path, self.folder.damaged_saves, self.kept_step)
        except LoadstoneError as error:
            warn(f"No older save was removed. {error}")

"""Everything that a job writes to a run, in an order that threads, signals and ranks cannot upset."""

import os
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import xxhash

from loadstone.checkpoints.saves.manifest import RANDOM_STATE
from loadstone.distributed import Ranks
from loadstone.errors import (
    FormatError,
    LoadstoneError,
    MismatchError,
    MissingFileError,
    UsageError,
    lines,
    warn,
)
from loadstone.io.locks import Turn
from loadstone.runs.folder import Folder
from loadstone.runs.job.background import BackgroundSave, Snapshot, can_start_threads, let_saves_finish
from loadstone.runs.job.claim import Claim, claim
from loadstone.runs.job.lineage import Lineage
from loadstone.runs.job.side_files import SideFiles
from loadstone.runs.job.signals import handlers_postponed
from loadstone.runs.metrics import journal
from loadstone.runs.metrics.journal import Record
from loadstone.runs.metrics.ranks import RankProgress
from loadstone.runs.metrics.records import check_step
from loadstone.runs.metrics.scanning import lines_with
from loadstone.runs.objects.given import Objects, check_names
from loadstone.runs.objects.options import Options, defaults_of
from loadstone.runs.objects.state_tree import Packed
from loadstone.runs.saves.catalog import Catalog
from loadstone.runs.saves.new_save import NewSave, Staged, stage
from loadstone.runs.saves.plan import Probe
from loadstone.runs.saves.random_state import RandomState
from loadstone.runs.saves.retention import Ranking, Retention
from loadstone.runs.saves.save import Save, list_saves
from loadstone.runs.saves.sharing import Sharing
from loadstone.runs.settings.differences import changed, show_change


class JobSettings:
    """Changes to the settings of a run. The first write stores them, so a refused start leaves no trace."""

    def __init__(self) -> None:
        self.changed: dict[str, tuple[Any, Any]] = {}
        """The old and the new value of each setting that differs, by its dotted name."""
        self._unstored: dict[Any, Any] | None = None

    def set_own(self, folder: Folder, given: Mapping[Any, Any]) -> None:
        """The caller's settings, beside which a trainer's stay."""
        current = folder.current_settings()
        added = {key: value for key, value in current.items() if key in folder.manifest.added_settings}
        self._compare(folder, current, added | dict(given))

    def set_trainers(self, folder: Folder, given: Mapping[str, Any], restored: Collection[str]) -> None:
        """`restored` names those whose saved value a restore brings back, whatever is given now."""
        current = self._unstored or folder.current_settings()
        shared = {k: v for k, v in given.items() if k in folder.manifest.added_settings and k in current}
        found = changed(current, current | shared)
        if (undone := [key for key in found if key in restored]) and folder.steps():
            raise MismatchError(
                lines(
                    f"{folder.location}: the save would undo these changes, so nothing was restored.",
                    *(f"  {show_change(key, found[key])}" for key in undone),
                    "Set them back, or start a new run for the new values.",
                )
            )
        self._compare(folder, current, current | shared)

    def _compare(self, folder: Folder, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        if found := changed(old, new):
            self.changed |= found
            self._unstored = new
            heading = f"{folder.location}: these settings differ from the run's. Going on records the change."
            warn(lines(heading, *(f"  {show_change(key, pair)}" for key, pair in found.items())))

    def store(self, folder: Folder, step: int | None) -> None:
        """`step` is that of the save from which the job went on, or None if it restored none."""
        if self._unstored is not None:
            folder.record_change(max(folder.steps(), default=0) if step is None else step, self._unstored)
            self._unstored = None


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
        self._restored_step: int | None = None
        self._is_started = False
        """Whether this job came from `Run.start`."""
        self._may_start_over = True
        """Until it has logged, saved or restored."""
        self._predicted: set[tuple[str, int]] = set()
        self.rank_progress = RankProgress()
        self._job = ""
        """The name of this job's files of predictions, once it has any."""
        self._lineage, self._catalog, self._sharing = Lineage(), Catalog(folder.location), Sharing()
        self._ranking, self._files = Ranking(folder.score), SideFiles(folder.location)
        self._earlier: Save | None = None
        """The save that the one in progress may share tensors with."""
        self._probes: set[Probe] | None = None
        self._claim: Claim | None = None
        self._in_flight: BackgroundSave | None = None
        self._snapshot = Snapshot()

    def __getstate__(self) -> dict[str, Any]:
        let_saves_finish()
        fresh = {"_snapshot": Snapshot(), "_ranking": Ranking(self.folder.score)}
        return vars(self) | fresh | {"_claim": None, "_in_flight": None}

    def begin_job(self) -> None:
        self._claim = claim(self.folder, as_new_job=True)
        self._is_started = self._lineage.may_be_new = True

    def claim(self) -> Claim:
        if self._claim is None or not self._claim.is_held:
            self._claim = claim(self.folder)
        return self._claim

    def append(self, row: Record) -> None:
        held = self.claim()
        with _turns.appending:
            lines = journal.to_line(row)
            if self._may_start_over and self._starts_over(row):
                self._lineage.may_be_new = True
                if self._is_started:  # its rows must not add to the curves and scores of the saves
                    self.restored = {"restored": 0, "step": 0, "except": []}
            self._may_start_over = False
            self.settings.store(self.folder, self._restored_step)
            # Only this split goes back, so scoring an old save on "test" leaves the training curves whole.
            if (pending := self.restored) and journal.concerns(pending, row["split"]):
                mark = {"restored": pending["restored"], "step": pending["step"], "only": [row["split"]]}
                self.folder.log.append(journal.to_line(mark), claim=held)
                pending["except"].append(row["split"])
            self.folder.log.append(lines, claim=held)

    def _starts_over(self, row: Record) -> bool:
        """Whether a split begins again in a run that has later saves, as when a job forgets to resume."""
        lines = (line for _, line in lines_with(self.folder.metrics, journal.quoted(row["split"])))
        steps = (each["step"] for each in journal.records_in(lines) if each.get("split") == row["split"])
        first, step = next(steps, None), row["step"]
        return first is not None and step <= first and step < max(self.folder.steps(), default=0)

    def append_predictions(self, row: Record, ranks: Ranks) -> None:
        if not row["count"] and (ranks.rank or ranks.world_size == 1):
            return
        labels, at = row.pop("labels"), (row["split"], row["step"])
        # A job that has resumed may be in the middle of a split that counts epochs, and adds to that.
        if at not in self._predicted and (ranks.rank or self._restored_step in (None, row["step"])):
            row["first"] = True
        if ranks.world_size > 1:
            self._job = self._job or ranks.job_id()
            row |= {"job": self._job, "hash": xxhash.xxh3_64_hexdigest(journal.to_line(labels))}
        if ranks.rank:
            self.folder.rank_logs.append(self._job, ranks.rank, journal.to_line(row | {"labels": labels}))
        else:
            self.append(row | {"labels": labels})
        self._predicted.add(at)
        if ranks.world_size > 1:
            if ranks.rank == 0:
                self.folder.log.send()
            self.rank_progress.count(ranks, f"{self._job}/{self.folder.manifest.id}", *at)

    def go_back_to(self, save: Save | None, *, is_whole: bool = True) -> None:
        """After a restore, or with None at a fresh start. A save taken in part is never replaced."""
        number, step = save.id if save else (0, 0)
        self.restored, self._restored_step = {"restored": number, "step": step, "except": []}, step
        saves = list_saves(self.folder.location)
        self._lineage.restart_from(save if is_whole else None, saves[-1] if saves else None)
        self._predicted.clear()
        self._may_start_over = False
        self._probes = None
        if save:
            self._sharing.trust(save)

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def close(self) -> None:
        try:
            let_saves_finish()
            self.wait()
        finally:
            self._snapshot = Snapshot()
            if self._claim and self._claim.is_held:
                try:
                    self.folder.log.send()
                finally:
                    self._claim.release()

    def save(
        self, step: int, objects: Objects, ranks: Ranks, files: Mapping[str, bytes] | None = None
    ) -> None:
        """`files` are a trainer's. Without them, the run keeps the configs of the model among `objects`."""

        def call() -> tuple[int, list[str]]:
            self.wait()
            check_names(objects.by_name)
            return check_step(step), sorted(objects.by_name)

        def pack() -> dict[str, Packed]:
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # other threads read the tensors, on other streams
            self.folder.rank_logs.sync(self._job, ranks.rank)
            return objects.packed() | Objects({RANDOM_STATE: RandomState()}).packed()

        with undisturbed():
            calls = ranks.on_each(call)
            if any(each != calls[0] for each in calls):
                listed = "; ".join(f"rank {rank} {each}" for rank, each in enumerate(calls))
                raise UsageError(
                    f"The ranks gave save() other steps or names: {listed}. "
                    "Give all the same, from one thread."
                )
            channel = ranks.side_channel("saves") if self._background else ranks
            packed = ranks.together(pack)
            self.options = defaults_of(objects) | self.options
            staged = ranks.on_first(lambda: self._stage(calls[0][0], objects, files))
            self.restored = None
            new = NewSave(
                self.folder.location,
                staged,
                packed,
                ranks,
                lambda plan: self._sharing.choose(plan, self._earlier),
                self._probes,
            )
            if not (self._background and can_start_threads()):
                return self._write(new, channel, show_progress=True)
            new.values = ranks.together(lambda: self._snapshot.take(new.values))
            description = f"the save of step {staged.step} to {self.folder.location}"
            self._in_flight = BackgroundSave(
                description, lambda: self._write(new, channel, show_progress=False)
            )

    def _stage(self, step: int, objects: Objects, files: Mapping[str, bytes] | None) -> Staged:
        self.folder.check_still_here()
        (held := self.claim()).check()
        self._catalog.refresh()
        saves = self._catalog.saves
        place, self._earlier = self._lineage.place(saves, step), None
        if files is None:
            self._files.keep_configs(objects, saves)
        else:
            self._files.keep(files, saves)
        with suppress(FormatError, MissingFileError):
            if (earlier := place.parent or next(reversed(saves), None)) and earlier.manifest:
                self._earlier = earlier
        save, id = self._catalog.begin(step, place.number)
        self._lineage.began(save)
        self._may_start_over = False
        with _turns.appending:
            self.settings.store(self.folder, self._restored_step)
            for mark in filter(None, [self.restored, {"saved": save.number, "step": step}]):
                self.folder.log.append(journal.to_line(mark), claim=held)
                self.restored = None
        return stage(save, id, self._earlier is not None, place.branch_ends)

    def _write(self, new: NewSave, ranks: Ranks, *, show_progress: bool) -> None:
        def before_commit() -> None:
            self.folder.log.sync()  # the mark is durable before the save, so every save finds its place
            self.claim().check()

        self._probes = None
        ranks.on_first(self._catalog.announce)
        new.write(ranks, Turn(before_commit), {"options": self.options}, show_progress=show_progress)
        self._probes = new.probes
        ranks.on_first(lambda: self._prune(new.save))

    def _prune(self, newest: Save) -> None:
        self._catalog.add(newest)
        try:
            self._sharing.trust(newest)
            self.retention.prune(self._catalog, self.folder.damaged_saves, self.kept_step, self._ranking)
        except LoadstoneError as error:
            self._catalog.forget()
            warn(f"No older save was removed. {error}")

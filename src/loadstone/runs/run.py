"""`Run`: settings, metrics and saves in one folder."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from loadstone.arguments import whole_number
from loadstone.checkpoints.saves.manifest import MANIFEST
from loadstone.distributed import ALONE, Ranks, current_ranks, is_later_rank
from loadstone.errors import FormatError, UsageError, warn
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location, StorageOptions
from loadstone.limits import Limits
from loadstone.runs.creation import check_name, create_folder, create_if_absent
from loadstone.runs.detection import open_folder
from loadstone.runs.folder import Folder
from loadstone.runs.job.background import let_saves_finish
from loadstone.runs.job.restore import load_only, restore
from loadstone.runs.job.signals import StopRequest, parse_signals
from loadstone.runs.job.writer import Writer
from loadstone.runs.metrics.goal import Mode
from loadstone.runs.metrics.history import Column, History, Series, history_of
from loadstone.runs.metrics.predictions import Predictions, predictions_of
from loadstone.runs.metrics.records import check_split, check_step, metrics_row, predictions_row
from loadstone.runs.objects.given import Objects, check_names
from loadstone.runs.objects.loading import load_states
from loadstone.runs.objects.options import options_of
from loadstone.runs.pickled.folder import PickledFolder
from loadstone.runs.pickled.trackers import TRACKED_METRICS
from loadstone.runs.saves.retention import Retention
from loadstone.runs.saves.save import copy_save, list_saves
from loadstone.runs.saves.states import fitted, read_state
from loadstone.runs.settings.decoding import settings_from_json
from loadstone.runs.settings.encoding import settings_to_json
from loadstone.runs.settings.typed import as_dataclass
from loadstone.tensors.frameworks import Framework, check_framework

T = TypeVar("T")


class _Models(WeakValueDictionary[str, Any]):
    """The models that a run has seen, by name. It keeps none alive, and takes none to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Models, ()


class Run:
    """A folder that holds a job's settings, metrics and saves. Get one from `start`, `create` or `open`.

    The job that writes to a run keeps other jobs out until it ends, drops the run or calls `close`.
    """

    def __init__(
        self,
        folder: Folder | PickledFolder,
        retention: Mapping[str, Any],
        distributed: bool,
        background: bool = False,
        stop_on: Iterable[int] = (),
    ) -> None:
        self._folder = folder
        kept = Retention.parse(retention, is_stored=True)
        self._writer = Writer(folder, kept, background) if isinstance(folder, Folder) else None
        self._distributed = distributed
        self._models = _Models()
        self._taken: set[str] = set()
        """The dicts that the last call of `restore` filled."""
        self._stop = StopRequest(parse_signals(stop_on))

    @classmethod
    def create(
        cls,
        root: StrPath,
        *,
        settings: object = None,
        name: str | None = None,
        keep_last: int | None = None,
        keep_best: str | None = None,
        mode: Mode | None = None,
        distributed: bool = True,
        background: bool = False,
        stop_on: Iterable[int] = (),
        storage_options: StorageOptions | None = None,
    ) -> "Run":
        """Make a new run folder.

        Args:
            root: The folder to make it in, or a URI such as "s3://bucket/runs".
            settings: A dict, a dataclass or a Namespace.
            name: By default run-0001 and so on. A name that is taken gets a number.
            keep_last: How many of the newest saves to keep. By default all, or one with `keep_best`.
            keep_best: A metric such as "validation/accuracy", whose best save is kept too.
            mode: Whether its "min" or "max" is best. Needed unless the name ends in a standard metric.
            distributed: Under torch.distributed, every rank calls this and gets the same folder. Pass False
                for a run that only this rank uses.
            background: `save` returns once the state is copied.
            stop_on: Signals that set `stop_requested` instead of ending the process.
            storage_options: Settings and credentials for a URI.

        Returns:
            The run, with no saves.

        Raises:
            UsageError: A setting is not plain data, or `keep_best` needs a `mode`.
            FileError: The folder cannot be made.
        """
        retention = {"keep_last": keep_last, "keep_best": keep_best, "mode": mode}
        Retention.parse(retention)
        signals, encoded = parse_signals(stop_on), settings_to_json(settings)
        if name is not None:
            check_name(name)
        ranks, parent = _ranks(distributed), _located(root, storage_options)
        ranks.on_each(lambda: None)  # a rank that still asks whether the folder exists must not find it
        made = ranks.on_first(lambda: create_folder(parent, name, encoded, retention=retention))
        return cls(ranks.together(lambda: Folder(parent / made)), retention, distributed, background, signals)

    @classmethod
    def start(
        cls,
        path: StrPath,
        *,
        settings: object = None,
        keep_last: int | None = None,
        keep_best: str | None = None,
        mode: Mode | None = None,
        distributed: bool = True,
        background: bool = False,
        stop_on: Iterable[int] = (),
        storage_options: StorageOptions | None = None,
    ) -> "Run":
        """Create the run at `path`, or open it to go on, and return it.

        `path` may be a URI. `settings`, `keep_last`, `keep_best`, `mode`, `distributed`, `background`,
        `stop_on` and `storage_options` are as in `create`. Warns of each setting that differs from the run's,
        and records the change with its step once the job logs or saves. Raises `FileError` if another job is
        writing to the run, and `FormatError` if `path` holds something else.
        """
        retention: dict[str, Any] = {"keep_last": keep_last, "keep_best": keep_best, "mode": mode}
        Retention.parse(retention)
        signals, encoded = parse_signals(stop_on), settings_to_json(settings)
        ranks, folder = _ranks(distributed), _located(path, storage_options)
        ranks.on_first(lambda: create_if_absent(folder, encoded, retention=retention))
        run = ranks.together(
            lambda: cls.open(
                folder, **retention, distributed=distributed, background=background, stop_on=signals
            )
        )
        writer = run._writable()
        # Trainers form their process group later, and until then each rank takes itself for the whole job.
        if ranks.world_size > 1 or not (distributed and is_later_rank()):
            ranks.on_first(writer.begin_job)
            if settings is not None:
                writer.settings.set_own(writer.folder, settings_from_json(encoded, folder))
        return run

    @classmethod
    def open(
        cls,
        path: StrPath | Location,
        *,
        rename: Mapping[str, str] | None = None,
        trust: Iterable[Any] = (),
        limits: Limits = Limits(),
        keep_last: int | None = None,
        keep_best: str | None = None,
        mode: Mode | None = None,
        distributed: bool = True,
        background: bool = False,
        stop_on: Iterable[int] = (),
        storage_options: StorageOptions | None = None,
    ) -> "Run":
        """Return the run at `path`, to read or resume, or a pickled folder to read. Opening writes nothing.

        `rename`, `trust` and `limits` apply to pickled folders, as in `loadstone.load`. `distributed`,
        `background`, `stop_on` and `storage_options` are as in `create`, and `keep_last`, `keep_best` and
        `mode` default to what was given there. Raises `MissingFileError` if there is no folder, and
        `FormatError` if it holds no run.
        """
        folder = open_folder(_located(path, storage_options), rename, trust, limits)
        retention = _stored_retention(folder) if isinstance(folder, Folder) else {}
        if keep_best not in (None, retention.get("keep_best")):
            retention.pop("mode", None)
        given = {"keep_last": keep_last, "keep_best": keep_best, "mode": mode}
        retention |= {option: value for option, value in given.items() if value is not None}
        Retention.parse(retention, is_stored=keep_best is None)
        return cls(folder, retention, distributed, background, stop_on)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path | str:
        """The run's folder as a `Path`, or its URI, without credentials, as text."""
        return self._folder.location.local_path or str(self._folder.location)

    @cached_property
    def settings(self) -> dict[Any, Any]:
        """The settings that the run began with, as plain data. Secrets and home folders are masked."""
        settings = self._folder.settings()
        if isinstance(self._folder, Folder) and (problem := self._folder.settings_problem()):
            warn(problem)
        return settings

    def settings_as(self, cls: type[T], /) -> T:
        """Return the settings as the dataclass `cls`, with nested ones, tuples, enums and paths rebuilt.

        Raises `MismatchError` if they do not fit it.
        """
        return as_dataclass(self.settings, cls)

    def log(self, split: str, step: int, /, **metrics: Any) -> None:
        """Append `metrics` to `split` at `step`: Python, NumPy or torch scalars, NaN included.

        None is passed over. A list such as `lr=scheduler.get_last_lr()` gives lr, lr_1, lr_2 and so on.
        Raises `FileError` if the row cannot be written, or another job is writing to the run.
        """
        row, writer = metrics_row(split, step, metrics), self._writable()
        if self._ranks().rank == 0:
            writer.append(row)

    def log_predictions(
        self, split: str, step: int, /, true: Any, predicted: Any, *, classes: Sequence[str] | None = None
    ) -> None:
        """Append `true` and `predicted` labels to `split` at `step`: integers, or names from `classes`.

        A job's calls with the same step add up, over batches and over ranks. Those of a later job replace
        them. Raises as `log` does.
        """
        row = predictions_row(split, step, true, predicted, classes)
        self._writable().append_predictions(row, self._ranks())

    def history(self, split: str) -> History:
        """Return each metric's values in `split`. "accuracy" comes from the predictions where not logged."""
        series = self._series(split, labels=False)
        if self._folder.from_pickles:
            series = Series({metric: Column([], []) for metric in TRACKED_METRICS} | series)
        return history_of(series)

    def predictions(self, split: str, *, step: int | None = None) -> Predictions:
        """Return the labels of `split` at `step`, by default the last. Raises `UsageError` if it has none."""
        return predictions_of(self._series(split, labels=True), step, self.path, split)

    @property
    def steps(self) -> list[int]:
        """The steps that have a save, oldest save first."""
        return self._folder.steps()

    @property
    def best_step(self) -> int | None:
        """The step of the best save by `keep_best`, or None while no save has a score."""
        if self._writer is None or (goal := self._writer.retention.goal) is None:
            raise UsageError(f"{self.path}: no metric says which save is best. Open the run with keep_best=.")
        (folder := self._writer.folder).log.refresh()
        _, best = folder.score(goal, list_saves(folder.location))
        return best.step if best else None

    @property
    def stop_requested(self) -> bool:
        """Whether a signal in `stop_on` has reached any rank. Every rank reads this at the same points."""
        return self._stop.is_agreed(self._ranks())

    def save(self, step: int, /, **objects: Any) -> None:
        """Store the `state_dict()` of `objects` and the random states as `step`: all, durably, or nothing.

        An object may also be a dict or a random generator, and None is passed over. Under torch.distributed
        every rank calls this, and writes its own share. Unchanged tensors are not stored again. In the
        background, this waits for the save before, raises its error, and returns once the state is copied.
        The run also keeps the configs of a transformers or PEFT `model`, for `convert`.

        Raises `UsageError` for a state that cannot be stored, or for a step before the run's newest unless
        the job has restored a save. Raises `FileError` if the write fails or another job is writing to the
        run. Earlier saves are then untouched.
        """
        self._writable().save(step, self._objects(objects), self._ranks())

    def wait(self) -> None:
        """Return once the last save is durable. Raises that save's error, if it failed."""
        if self._writer:
            self._writer.wait()

    def close(self) -> None:
        """Let another job write to the run, and give the signals of `stop_on` back. Raises as `wait` does."""
        try:
            if self._writer:
                self._writer.close()
        finally:
            self._stop.close()

    def restore(self, step: int | None = None, /, **objects: Any) -> int:
        """Load the save of `step` into `objects`, set the random states, and return its step.

        By default this is the newest save whose checksums hold. The history goes back to that step. Restoring
        writes nothing: other readers see that once the job logs or saves again. Every rank calls this if an
        object is sharded, or differed between the ranks.

        Raises `MismatchError` if an object does not fit the save, `FormatError` if no save is sound, and
        `UsageError` if there is none.
        """
        if step is None and isinstance(objects.get("step"), Integral):  # a number cannot be an object
            step = objects.pop("step")
        return self._restore(None if step is None else check_step(step), objects, is_resuming=False)

    def resume(self, /, **objects: Any) -> int:
        """Go on from the newest save: `restore` all of it into `objects`, and return its step.

        If there is no save yet, it starts the history again and returns 0. Besides the errors of `restore`,
        it raises `MismatchError` if a saved object is not among `objects`, if ranks that no longer exist had
        states of their own, or if the save would undo a changed option, such as a learning rate.
        """
        writer = self._writable()
        let_saves_finish()
        writer.wait()
        if writer.folder.steps():
            return self._restore(None, objects, is_resuming=True)
        writer.go_back_to(None)
        writer.options = options_of(Objects(objects))
        return 0

    def _restore(self, step: int | None, objects: Mapping[str, Any], *, is_resuming: bool) -> int:
        if isinstance(self._folder, PickledFolder):
            given = Objects(objects)
            states = {name: self._folder.state_dict(name, step, "torch") for name in given.by_name}
            load_states(given, fitted(given, states, {}, self.path), self.path)
            return self._folder.last_epoch()
        given, taken, self._taken = self._objects(objects), self._taken, set()
        step = restore(self._writable(), given, step, self._ranks(), is_resuming=is_resuming, taken=taken)
        self._taken = {name for name, obj in given.by_name.items() if type(obj) is dict and not is_resuming}
        return step

    def state_dict(
        self,
        name: str = "model",
        *,
        step: int | None = None,
        framework: Framework = "numpy",
        rank: int | None = None,
    ) -> Any:
        """Return the state of the object `name` at `step`, with whole tensors as `framework` holds them.

        By default it is that of the newest sound save. Where the ranks' states differed, `rank` says whose:
        by default this process's own. Raises `FormatError` if a checksum fails.
        """
        check_framework(framework)
        step = None if step is None else check_step(step)
        rank = None if rank is None else whole_number("rank", rank, least=0)
        if isinstance(self._folder, PickledFolder):
            return self._folder.state_dict(name, step, framework)
        let_saves_finish()
        return self._folder.read_save(
            step, lambda save: read_state(save, name, framework, rank, self._ranks())
        )

    def load(self, name: str, /) -> Any:
        """From a pickled folder, return the object in `name`.pkl. Untrusted classes stay stand-ins.

        Raises `UsageError` for a run of loadstone's own, which holds no pickles.
        """
        if isinstance(self._folder, Folder):
            raise UsageError(
                f"{self.path}: this run holds no pickled objects. Build the object, then call restore(); "
                "or use state_dict() and settings."
            )
        return self._folder.load(name)

    def _ranks(self) -> Ranks:
        return _ranks(self._distributed)

    def _writable(self) -> Writer:
        if self._writer is None:
            raise UsageError(
                f"{self.path}: a pickled folder is only read. Run `loadstone runs import` on it."
            )
        return self._writer

    def _series(self, split: str, *, labels: bool) -> Series:
        if self._writer is None:
            return self._folder.series(check_split(split), labels=labels)
        self._writer.rank_progress.wait(self._ranks(), check_split(split))
        self._writer.folder.log.refresh()
        return self._writer.folder.series(check_split(split), labels=labels, restored=self._writer.restored)

    def _objects(self, given: Mapping[str, Any]) -> Objects:
        """Models of earlier calls name the parameters of an optimizer that comes alone."""
        objects = Objects(given, dict(self._models))
        self._models.update(objects.models)
        return objects

    # What follows is for the trainers' adapters. Every rank makes these calls.

    def _record_settings(self, settings: Mapping[str, Any], restored: Collection[str] = ()) -> None:
        """Add those that the run lacks, and record those that differ. A change in `restored` is refused."""
        writer, given = self._writable(), settings_from_json(settings_to_json(settings), self.path)

        def add() -> None:
            writer.claim()
            folder = Folder(writer.folder.location)
            if more := {key: value for key, value in given.items() if key not in folder.settings()}:
                folder.add_settings(more)

        self._ranks().together(
            lambda: writer.settings.set_trainers(Folder(writer.folder.location), given, restored)
        )
        self._ranks().on_first(add)
        writer.folder.reload()
        vars(self).pop("settings", None)

    def _check_savable(self, /, **objects: Any) -> None:
        """Raise what `save` would raise for these objects, and write nothing."""
        given, writer = self._objects(objects), self._writable()
        check_names(given.by_name)
        self._ranks().together(given.packed)
        if not writer.options and not writer.folder.steps():
            writer.options = options_of(given)

    def _save_with(self, files: Mapping[str, bytes], step: int, /, **objects: Any) -> None:
        """`save`, with these as the run's side files, by relative path."""
        self._writable().save(step, self._objects(objects), self._ranks(), files)

    def _keep_step(self, step: int | None) -> None:
        self._writable().kept_step = step

    def _end_on(self, step: int | None, /, **objects: Any) -> None:
        """Fill `objects` from a save, and make it the one that is exported. None loads nothing.

        The random states and the history stay as they are.
        """
        writer, ranks = self._writable(), self._ranks()
        save = None if step is None else load_only(writer, self._objects(objects), step, ranks)

        def record() -> None:
            writer.claim()
            writer.folder.end_on(save)

        ranks.on_first(record)

    def _copy_save(self, step: int, target: Path) -> None:
        """Make the local folder `target` a run with just that save. One rank calls this alone."""
        folder = self._writable().folder
        folder.read_save(step, lambda save: copy_save(save, folder.metrics, target))


def _ranks(distributed: bool) -> Ranks:
    return current_ranks(connected=True) if distributed else ALONE


def _located(path: StrPath | Location, storage_options: StorageOptions | None) -> Location:
    """Messages name a local folder by its absolute path."""
    location = Location.of(path, storage_options)
    return Location.of(location.local_path or location)


def _stored_retention(folder: Folder) -> dict[str, Any]:
    try:
        Retention.parse(folder.manifest.retention, is_stored=True)
    except UsageError as error:
        raise FormatError(f'{folder.location / MANIFEST}: "retention" is damaged. {error}') from error
    return dict(folder.manifest.retention)

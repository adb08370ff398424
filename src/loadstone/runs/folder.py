"""A run folder in our own format, on a disk or in a bucket."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from loadstone.checkpoints.saves.manifest import (
    FINAL,
    FINAL_FORMAT,
    MANIFEST,
    RUN_FORMAT,
    Manifest,
    json_checksum,
)
from loadstone.errors import (
    FileError,
    FormatError,
    LoadstoneError,
    MissingFileError,
    ReplacedError,
    UsageError,
    lines,
    warn,
)
from loadstone.io.locations import Location
from loadstone.io.stored_formats import NewerVersionError, StoredFormat
from loadstone.masking import mask
from loadstone.runs.layout import CHANGES, METRICS, SETTINGS, json_bytes, read_json
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.history import Series, list_steps, series_of
from loadstone.runs.metrics.journal import Record
from loadstone.runs.metrics.log_file import LogFile, log_file
from loadstone.runs.metrics.ranks import RankLogs
from loadstone.runs.metrics.reading import read_split, splits_in
from loadstone.runs.metrics.scores import Scores
from loadstone.runs.saves.save import Save, list_saves
from loadstone.runs.settings.decoding import settings_from_json

T = TypeVar("T")

_REPAIR = "Restore the file."
_CHANGES_FORMAT = StoredFormat("loadstone-changes", 1, f"this is no list of changes. {_REPAIR}", _REPAIR)
_READS_OF_A_MOVING_SAVE = 3


class RunManifest(Manifest):
    settings_crc32: object = None
    earlier_settings_crc32: object = None
    """It counts too, since the manifest is written before the settings that a trainer adds."""
    retention: dict[str, Any] = msgspec.field(default_factory=dict)
    imported: dict[str, Any] | None = None
    id: str = ""
    added_settings: list[str] = msgspec.field(default_factory=list)


class _Change(msgspec.Struct):
    step: int
    settings: Any


class _Changes(msgspec.Struct):
    changes: list[_Change]


class Folder:
    """Each part is read when it is asked for, so a damaged one costs only itself."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.manifest = self._read_manifest()
        self.damaged_saves: set[Save] = set()
        self.rank_logs = RankLogs(location, self.manifest.id)
        self._log: LogFile | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_log": None, "rank_logs": RankLogs(self.location, self.manifest.id)}

    def _read_manifest(self) -> RunManifest:
        file = self.location / MANIFEST
        return RUN_FORMAT.checked(read_json(file), RunManifest, file)

    def reload(self) -> None:
        self.manifest = self._read_manifest()
        vars(self).pop("_encoded_settings", None)

    def check_still_here(self) -> None:
        """Writing on would make a folder that is no run, or mix two runs."""
        try:
            found = self._read_manifest()
        except MissingFileError:
            raise MissingFileError(
                f"{self.location}: the run's folder is gone. If it was moved, open the run at its new path."
            ) from None
        if (found.id, found.created) != (self.manifest.id, self.manifest.created):
            raise FileError(
                f"{self.location}: the run's folder is gone, and another run has its name. Open it again."
            )

    @property
    def from_pickles(self) -> bool:
        return self.manifest.imported is not None

    @cached_property
    def _encoded_settings(self) -> object:
        return read_json(self.location / SETTINGS)

    def settings(self) -> dict[Any, Any]:
        return settings_from_json(self._encoded_settings, self.location / SETTINGS)

    def settings_problem(self) -> str | None:
        checksums = (self.manifest.settings_crc32, self.manifest.earlier_settings_crc32)
        if json_checksum(self._encoded_settings) in checksums:
            return None
        return (
            f"{self.location / SETTINGS}: the settings have changed since the run was created "
            "(their checksum differs). Check them, or restore the file."
        )

    def changes(self) -> list[tuple[int, dict[Any, Any]]]:
        """Each step after which the job went on with other settings, and all settings from then on."""
        if not (file := self.location / CHANGES).is_file():
            return []
        added = {k: v for k, v in mask(self.settings()).items() if k in self.manifest.added_settings}
        listed = _CHANGES_FORMAT.checked(read_json(file), _Changes, file).changes
        return [(change.step, added | settings_from_json(change.settings, file)) for change in listed]

    def current_settings(self) -> dict[Any, Any]:
        """Masked, as those of an older run are not."""
        return changes[-1][1] if (changes := self.changes()) else dict(mask(self.settings()))

    def record_change(self, step: int, settings: Mapping[Any, Any]) -> None:
        from loadstone.runs.settings.encoding import settings_to_json  # brings NumPy

        changes = [*self.changes(), (step, settings)]
        listed = [{"step": at, "settings": settings_to_json(values)} for at, values in changes]
        (self.location / CHANGES).write(json_bytes(_CHANGES_FORMAT.stamped({"changes": listed})))

    def add_settings(self, more: dict[str, Any]) -> None:
        """For a trainer, which knows its settings only after the run was made."""
        from loadstone.runs.settings.encoding import settings_to_json  # brings NumPy

        settings = settings_to_json(self.settings() | more)
        manifest = read_json(self.location / MANIFEST) | {
            "settings_crc32": json_checksum(settings),
            "earlier_settings_crc32": json_checksum(self._encoded_settings),
            "added_settings": list(dict.fromkeys([*self.manifest.added_settings, *more])),
        }
        (self.location / MANIFEST).write(json_bytes(manifest))
        (self.location / SETTINGS).write(json_bytes(settings))

    def end_on(self, save: Save | None) -> None:
        """Make `save` the one that stands for the run, until there is a new one. None means the newest."""
        if save and save != (newest := list_saves(self.location)[-1]):
            final = FINAL_FORMAT.stamped({"save": save.name, "newest": newest.name})
            (self.location / FINAL).write(json_bytes(final))
        elif (self.location / FINAL).is_file():
            self.location.remove_all([FINAL])

    @property
    def log(self) -> LogFile:
        if self._log is None or self._log.is_inherited:
            self._log = log_file(self.location / METRICS, self.manifest.id)
        return self._log

    @property
    def metrics(self) -> Path:
        return self.log.path

    def series(self, split: str, *, labels: bool = False, restored: Record | None = None) -> Series:
        """`restored` is the mark of a restore that is not in the file yet."""
        items = read_split(self.metrics, split, labels=labels)
        return self.series_from(itertools.chain(items, [restored] if restored else []), split, labels=labels)

    def series_from(self, items: Iterable[Record | Series], split: str, *, labels: bool = False) -> Series:
        """With the predictions of all ranks."""
        return self.rank_logs.joined(series_of(items, split), split, labels=labels)

    def splits(self) -> list[str]:
        return splits_in(self.metrics)

    def steps(self) -> list[int]:
        return list(dict.fromkeys(save.step for save in reversed(list_saves(self.location))))[::-1]

    def score(self, goal: Goal, saves: list[Save]) -> tuple[Scores, Save | None]:
        """The scores of `saves`, and the best that is not known to be damaged."""
        goal.require_mode()
        by_id = {save.id: save for save in saves}
        scores = Scores(self.metrics, goal, by_id.keys(), self.series_from)
        best = scores.best(by_id.keys() - {save.id for save in self.damaged_saves})
        return scores, by_id[best] if best else None

    def read_save(self, step: int | None, read: Callable[[Save], T]) -> T:
        """Apply `read` to the newest save in which it finds no damage."""
        failures: dict[Save, LoadstoneError] = {}
        moves: Counter[Save] = Counter()
        while untried := [save for save in self._saves_at(step) if save not in failures]:
            save = untried[-1]
            try:
                result = read(save)
            except NewerVersionError:
                raise
            except ReplacedError:  # a running job has removed it, or has moved a file that it shares
                moves[save] += 1
                if moves[save] == _READS_OF_A_MOVING_SAVE:
                    raise
                continue
            except (FormatError, MissingFileError) as error:
                if save in list_saves(self.location):
                    failures[save] = error
                    self.damaged_saves.add(save)
                continue
            for skipped, cause in failures.items():
                warn(
                    f"The save of step {skipped.step} is damaged, "
                    f"so that of step {save.step} is used. {cause}"
                )
            return result
        causes = [f"  {cause}" for cause in failures.values()]
        which = "every save" if step is None else f"the save of step {step}"
        raise FormatError(lines(f"{self.location}: {which} is damaged.", *causes))

    def _saves_at(self, step: int | None) -> list[Save]:
        saves = list_saves(self.location)
        if not saves:
            raise UsageError(
                f"{self.location}: the run has no save yet. To start afresh then, call resume()."
            )
        if chosen := [save for save in saves if step in (None, save.step)]:
            return chosen
        raise UsageError(
            f"{self.location}: step {step} has no save. There is one at {list_steps(self.steps())}."
        )

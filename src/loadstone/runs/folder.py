"""A run folder in our own format."""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from loadstone.checkpoints.saves.manifest import FILES, MANIFEST, RUN_FORMAT, SAVES, Manifest, json_checksum
from loadstone.errors import (
    FileError,
    FormatError,
    LoadstoneError,
    MissingFileError,
    UsageError,
    lines,
    warn,
)
from loadstone.io.atomic import atomic_files, staging_path, sync_folder, synced_file, write_atomically
from loadstone.io.text import read_json
from loadstone.io.versioned import NewerVersionError, StoredFormat
from loadstone.masking import mask
from loadstone.runs.layout import CHANGES, METRICS, SETTINGS, file_errors, json_bytes, new_manifest
from loadstone.runs.metrics.history import Series, list_steps, series_of
from loadstone.runs.metrics.journal import Record
from loadstone.runs.metrics.reading import read_split, splits_in
from loadstone.runs.saves.save import Save, list_saves
from loadstone.runs.settings.decoding import settings_from_json

T = TypeVar("T")

_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class RunManifest(Manifest):
    settings_crc32: object = None
    retention: dict[str, Any] = msgspec.field(default_factory=dict)
    imported: dict[str, Any] | None = None
    id: str = ""
    added_settings: list[str] = msgspec.field(default_factory=list)


class _Change(msgspec.Struct):
    step: int
    settings: Any


class _Changes(msgspec.Struct):
    changes: list[_Change]


_CHANGES_FORMAT = StoredFormat(
    "loadstone-changes", 1, "this is not a list of changed settings. Restore the file.", "Restore the file."
)


def check_name(name: object) -> None:
    if not (
        isinstance(name, str)
        and re.fullmatch(r'[^./\\:*?"<>|][^/\\:*?"<>|]*(?<![ .])', name)
        and name.isprintable()
        and len(name.encode()) <= 200
        and not _RESERVED_ON_WINDOWS.fullmatch(name)
    ):
        raise UsageError(
            f"name={name!r} cannot name a folder on every system. Use up to 200 bytes, "
            'without / \\ : * ? " < > | and with no dot at either end.'
        )


def write_start(folder: Path, settings: object, **fields: object) -> None:
    """Fill a staged folder. `settings` is in its JSON form."""
    manifest = new_manifest(
        RUN_FORMAT, id=os.urandom(8).hex(), settings_crc32=json_checksum(settings), **fields
    )
    contents = {SETTINGS: json_bytes(settings), METRICS: b"", MANIFEST: json_bytes(manifest)}
    (folder / SAVES).mkdir()
    for name, content in contents.items():
        with synced_file(folder / name) as file:
            file.write(content)


def create_folder(root: Path, name: str | None, settings: object, **fields: object) -> Path:
    """A rename claims the name, and fails if another process got there first."""
    with _staged(root, settings, fields) as staged:
        return next(path for path in _candidates(root, name) if _take_name(staged, path))


def create_if_absent(path: Path, settings: object, **fields: object) -> None:
    """Make the run at `path`, unless something other than an empty folder is there."""
    path = path.resolve()
    with file_errors(path, "write to"):
        if path.exists() and (not path.is_dir() or os.listdir(path)):
            return
        if os.path.ismount(path) or path == Path.cwd():  # these cannot be replaced
            write_start(path, settings, **fields)
            sync_folder(path)
            return
        with suppress(OSError):
            path.rmdir()  # Windows renames nothing onto an empty folder
    with _staged(path.parent, settings, fields) as staged:
        _take_name(staged, path)


@contextmanager
def _staged(root: Path, settings: object, fields: dict[str, object]) -> Iterator[Path]:
    staged = staging_path(root / "run")
    try:
        with file_errors(root, "write to"):
            staged.mkdir(parents=True)
            write_start(staged, settings, **fields)
            sync_folder(staged)
            yield staged
            sync_folder(root)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _candidates(root: Path, name: str | None) -> Iterator[Path]:
    if name is not None:
        yield root / name
        yield from (root / f"{name}-{number}" for number in itertools.count(2))
    taken = (re.fullmatch(r"run-([0-9]{1,18})", entry) for entry in os.listdir(root))
    first = max((int(match[1]) for match in taken if match), default=0) + 1
    yield from (root / f"run-{number:04d}" for number in itertools.count(first))


def _take_name(staged: Path, path: Path) -> bool:
    try:
        os.rename(staged, path)
    except OSError:
        if not os.path.lexists(path):
            raise
        return False
    return True


class Folder:
    """Each part is read when it is asked for, so a damaged one costs only itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / METRICS
        self.manifest = RUN_FORMAT.checked(read_json(path / MANIFEST), RunManifest, path / MANIFEST)
        self.damaged_saves: set[Save] = set()

    def reload(self) -> None:
        self.manifest = Folder(self.path).manifest
        vars(self).pop("_encoded_settings", None)

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        folder = self.path / FILES
        for name, content in files.items():
            write_atomically(folder / name, content)
        for path in [each for each in folder.rglob("*") if each.is_file()]:
            if path.relative_to(folder).as_posix() not in files:
                path.unlink()

    @property
    def from_pickles(self) -> bool:
        return self.manifest.imported is not None

    @cached_property
    def _encoded_settings(self) -> object:
        return read_json(self.path / SETTINGS)

    def settings(self) -> dict[Any, Any]:
        return settings_from_json(self._encoded_settings, self.path / SETTINGS)

    def changes(self) -> list[tuple[int, dict[Any, Any]]]:
        """Each step after which the job went on with other settings, and all settings from then on."""
        if not (where := self.path / CHANGES).is_file():
            return []
        added = {k: v for k, v in mask(self.settings()).items() if k in self.manifest.added_settings}
        listed = _CHANGES_FORMAT.checked(read_json(where), _Changes, where).changes
        return [(each.step, added | settings_from_json(each.settings, where)) for each in listed]

    def current_settings(self) -> dict[Any, Any]:
        """Masked, as those of an older run are not."""
        return changes[-1][1] if (changes := self.changes()) else dict(mask(self.settings()))

    def record_change(self, step: int, settings: Mapping[Any, Any]) -> None:
        from loadstone.runs.settings.encoding import settings_to_json  # brings NumPy

        listed = [
            {"step": at, "settings": settings_to_json(s)} for at, s in [*self.changes(), (step, settings)]
        ]
        write_atomically(self.path / CHANGES, json_bytes(_CHANGES_FORMAT.stamped({"changes": listed})))

    def settings_problem(self) -> str | None:
        if json_checksum(self._encoded_settings) == self.manifest.settings_crc32:
            return None
        return (
            f"{self.path / SETTINGS}: the settings have changed since the run was created "
            "(their checksum differs). Check them, or restore the file."
        )

    def series(self, split: str, *, labels: bool = False, restored: Record | None = None) -> Series:
        """`restored` is the mark of a restore that is not in the file yet."""
        items = read_split(self.metrics, split, labels=labels)
        return series_of(itertools.chain(items, [restored] if restored else []), split)

    def splits(self) -> list[str]:
        return splits_in(self.metrics)

    def steps(self) -> list[int]:
        return list(dict.fromkeys(save.step for save in reversed(list_saves(self.path))))[::-1]

    def read_save(self, step: int | None, read: Callable[[Save], T]) -> T:
        """Apply `read` to the newest save in which it finds no damage."""
        failures: list[tuple[Save, LoadstoneError]] = []
        while untried := [save for save in self._saves_at(step) if save not in dict(failures)]:
            save = untried[-1]
            try:
                result = read(save)
            except NewerVersionError:
                raise
            except (FormatError, FileError) as error:
                if isinstance(error, FileError) and not isinstance(error, FileNotFoundError):
                    raise  # a save that we may not read is not a damaged one
                if save.path.exists():  # else a running job has just replaced it
                    failures.append((save, error))
                    self.damaged_saves.add(save)
                continue
            for skipped, cause in failures:
                warn(
                    f"The save of step {skipped.step} is damaged, "
                    f"so that of step {save.step} is used. {cause}"
                )
            return result
        causes = [f"  {cause}" for _, cause in failures]
        which = "every save" if step is None else f"the save of step {step}"
        raise FormatError(lines(f"{self.path}: {which} is damaged.", *causes))

    def _saves_at(self, step: int | None) -> list[Save]:
        saves = list_saves(self.path)
        if not saves:
            raise UsageError(f"{self.path}: the run has no save yet. To start afresh then, call resume().")
        if chosen := [save for save in saves if step in (None, save.step)]:
            return chosen
        raise UsageError(f"{self.path}: step {step} has no save. There is one at {list_steps(self.steps())}.")

    def check_still_here(self) -> None:
        """Writing on would make a folder that is no run, or mix two runs."""
        if not (self.path / MANIFEST).exists():
            raise MissingFileError(
                f"{self.path}: the run's folder is gone. If it was moved, open the run at its new path."
            )
        found = Folder(self.path).manifest
        if (found.id, found.created) != (self.manifest.id, self.manifest.created):
            raise FileError(
                f"{self.path}: the run's folder is gone, and another run has its name. Open it again."
            )

    def add_settings(self, more: dict[str, Any]) -> None:
        """For a trainer, which knows its settings only after the run was made."""
        from loadstone.runs.settings.encoding import settings_to_json  # brings NumPy

        settings = settings_to_json(self.settings() | more)
        manifest = read_json(self.path / MANIFEST) | {
            "settings_crc32": json_checksum(settings),
            "added_settings": [*self.manifest.added_settings, *more],
        }
        with atomic_files() as create:
            for name, content in ((SETTINGS, settings), (MANIFEST, manifest)):
                with create(self.path / name) as file:
                    file.write(json_bytes(content))

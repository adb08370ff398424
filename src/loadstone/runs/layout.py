"""The names in a run folder, its versioned manifests, and how to find such folders."""

import json
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from loadstone.checkpoints.saves.manifest import MANIFEST, RUN_FORMAT, SAVES
from loadstone.errors import FileError, MissingFileError, UsageError, file_error
from loadstone.io.atomic import STAGING_SUFFIX, StrPath
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.stored_formats import StoredFormat
from loadstone.io.text import parse_json

SETTINGS = "settings.json"
CHANGES = "changes.json"
METRICS = "metrics.jsonl"
RANK_PREDICTIONS = "predictions"
SCORES = ".scores.json"

PICKLED_PARTS = ("model", "settings", "tracker_training", "tracker_validation")
_PICKLED_FILES = {f"{part}.pkl" for part in PICKLED_PARTS}
_LIBRARIES = ("loadstone", "numpy", "torch", "torchvision", "transformers")


@contextmanager
def file_errors(path: Path, doing: str = "read") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(path, error, doing=doing) from error


def read_json(file: Location) -> Any:
    return parse_json(file.read(), file)


def is_ours(folder: Location, names: set[str]) -> bool:
    """Tell our folder even when one of its files is lost, so that the loss gets reported."""
    if len(names & {MANIFEST, SETTINGS, METRICS, SAVES}) >= 3:
        return True
    try:
        return MANIFEST in names and RUN_FORMAT.name.encode() in (folder / MANIFEST).read()
    except FileError:
        return False


def is_pickled(names: set[str]) -> bool:
    """A lone model.pkl is an ordinary checkpoint, so it does not make a run."""
    return bool({name.lower() for name in names} & _PICKLED_FILES - {"model.pkl"})


def has_pickled_part(names: set[str]) -> bool:
    return any(name.lower() in _PICKLED_FILES for name in names)


def names_in(folder: Location) -> set[str]:
    if folder.is_file():
        raise UsageError(f"{folder}: this is a file. Give the run's folder.")
    if not (names := set(folder.names())) and not folder.is_folder():
        raise MissingFileError(f"{folder}: no such file or folder. Check the path.")
    return names


def is_run_folder(path: StrPath | Location, *, storage_options: StorageOptions | None = None) -> bool:
    """Return whether `path` is a run folder, ours or pickled. It may still be damaged.

    `storage_options` are the settings and credentials for a URI.
    """
    folder = Location.of(path, storage_options)
    try:
        names = set(folder.names()) if folder.is_folder() else set()
    except (OSError, ValueError):
        return False
    return is_ours(folder, names) or is_pickled(names)


def find_runs(root: Location) -> Iterator[tuple[str, Location]]:
    """The run folders at and under `root`, with their relative paths, in order.

    Folders that cannot be read count, to be reported.
    """
    names_in(root)
    pending, seen = [("", root)], set()
    while pending:
        path, folder = pending.pop()
        if (real := folder.resolved()) in seen:
            continue
        seen.add(real)
        try:
            names = set(folder.names())
        except FileError:
            yield path, folder
            continue
        if is_ours(folder, names):
            yield path, folder
            continue
        inner = [name for name in reversed(folder.folders()) if not name.endswith(STAGING_SUFFIX)]
        # A model.pkl beside runs is a copy of one of theirs. On its own, it is what is left of a run.
        if is_pickled(names) or (
            has_pickled_part(names) and not any(is_run_folder(folder / n) for n in inner)
        ):
            yield path, folder
        pending += [(f"{path}/{name}".lstrip("/"), folder / name) for name in inner]


def new_manifest(kind: StoredFormat, **fields: object) -> dict[str, Any]:
    libraries = {"python": platform.python_version()}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            libraries[name] = str(version)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return kind.stamped({"created": created, "libraries": libraries, **fields})


def json_bytes(value: object) -> bytes:
    return (
        json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
        + b"\n"
    )

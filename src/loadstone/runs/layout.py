"""The names in a run folder, its versioned manifests, and how to find such folders."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from loadstone.checkpoints.saves.manifest import MANIFEST, RUN_FORMAT, SAVES
from loadstone.errors import UsageError, file_error
from loadstone.io.atomic import STAGING_SUFFIX, StrPath
from loadstone.io.versioned import StoredFormat

SETTINGS = "settings.json"
CHANGES = "changes.json"
METRICS = "metrics.jsonl"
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


def is_ours(folder: Path, names: set[str]) -> bool:
    """Tell our folder even when one of its files is lost, so that the loss gets reported."""
    if len(names & {MANIFEST, SETTINGS, METRICS, SAVES}) >= 3:
        return True
    try:
        return MANIFEST in names and RUN_FORMAT.name.encode() in (folder / MANIFEST).read_bytes()
    except OSError:
        return False


def is_pickled(names: set[str]) -> bool:
    """A lone model.pkl is an ordinary checkpoint, so it does not make a run."""
    return bool({name.lower() for name in names} & _PICKLED_FILES - {"model.pkl"})


def has_pickled_part(names: set[str]) -> bool:
    return any(name.lower() in _PICKLED_FILES for name in names)


def names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except NotADirectoryError:
        raise UsageError(f"{folder}: this is a file. Give the run's folder.") from None
    except OSError as error:
        raise file_error(folder, error) from error


def is_run_folder(path: StrPath) -> bool:
    """Return whether `path` is a run folder, ours or pickled. It may still be damaged."""
    try:
        names = set(os.listdir(path))
    except (OSError, ValueError):
        return False
    return is_ours(Path(path), names) or is_pickled(names)


def find_runs(root: Path) -> Iterator[Path]:
    """The run folders at and under `root`, by name. Folders that cannot be read count, to be reported."""
    names_in(root)
    pending, seen = [root], set()
    while pending:
        folder = pending.pop()
        try:
            status = folder.stat()
            if (identity := (status.st_dev, status.st_ino or folder.resolve())) in seen:
                continue
            seen.add(identity)
            names = set(os.listdir(folder))
        except OSError:
            yield folder
            continue
        if is_ours(folder, names):
            yield folder
            continue
        paths = (folder / name for name in sorted(names, reverse=True) if not name.endswith(STAGING_SUFFIX))
        inner = list(filter(os.path.isdir, paths))
        # A model.pkl beside runs is a copy of one of theirs. On its own, it is what is left of a run.
        if is_pickled(names) or (has_pickled_part(names) and not any(map(is_run_folder, inner))):
            yield folder
        pending += inner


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

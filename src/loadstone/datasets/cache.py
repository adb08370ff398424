"""Verified, unpacked copies, and the sizes and times that say whether one is still current."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from loadstone.datasets.catalogue import File
from loadstone.datasets.copies import Copy
from loadstone.datasets.hashes import check, read_checked
from loadstone.datasets.idx import map_idx
from loadstone.errors import LoadstoneError, file_error
from loadstone.io.atomic import STAGING_SUFFIX, atomic_file, write_atomically
from loadstone.io.cache import home
from loadstone.io.locks import locked
from loadstone.tensors.frameworks import Array

# The version is in the folder's name, so that releases which share a cache never read each other's stamps.
_FOLDER = "verified-v1"


@dataclass(frozen=True)
class Stamp:
    raw_sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    copy: list[int]
    """The size and modification time of our copy."""
    sources: dict[str, list[int]]
    """The same for each file that was verified, by its path."""


def cached_path(file: File) -> Path:
    return home() / _FOLDER / f"{file.digest[:32]}.idx"


def _size_and_time(path: Path) -> list[int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise file_error(path, error) from error
    return [status.st_size, status.st_mtime_ns]


def read_stamp(file: File) -> Stamp | None:
    """None also for a damaged stamp, which costs only a new verification."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(cached_path(file).with_suffix(".json").read_bytes(), type=Stamp)
    return None


def _stamp_of_intact_copy(file: File) -> Stamp | None:
    stamp = read_stamp(file)
    with suppress(OSError):
        if stamp and stamp.copy == _size_and_time(cached_path(file)):
            return stamp
    return None


def with_known_raw_hash(file: File) -> File:
    """`file` with the raw hash that an earlier verification of the published file has shown."""
    stamp = None if file.raw_sha256 else read_stamp(file)
    return replace(file, raw_sha256=stamp.raw_sha256) if stamp else file


def lookup(copy: Copy, file: File) -> Array | None:
    """The cached content, if neither `copy` nor our own copy has changed since it was verified."""
    stamp = _stamp_of_intact_copy(file)
    with suppress(LoadstoneError):
        if stamp and stamp.sources.get(os.path.realpath(copy.path)) == _size_and_time(copy.path):
            return map_idx(cached_path(file))
    return None


def store(copy: Copy, file: File) -> Array:
    """Verify `copy`, and return its content from the cache."""
    target = cached_path(file)
    with locked(target.with_suffix(".lock")):
        if (found := lookup(copy, file)) is not None:
            return found
        # Taken first, so that a change during the reading shows at the next load.
        source = {os.path.realpath(copy.path): _size_and_time(copy.path)}
        if stamp := _stamp_of_intact_copy(file):
            check(copy, file)
            kept = {path: seen for path, seen in stamp.sources.items() if os.path.exists(path)}
            stamp = replace(stamp, sources=kept | source)
        else:
            stamp = Stamp(_write_copy(copy, file, target), _size_and_time(target), source)
        write_atomically(target.with_suffix(".json"), json.dumps(asdict(stamp)).encode())
        return map_idx(target)


def _write_copy(copy: Copy, file: File, target: Path) -> str:
    for left_by_a_kill in target.parent.glob(f".{target.stem}.*{STAGING_SUFFIX}"):
        with suppress(OSError):
            left_by_a_kill.unlink()
    with read_checked(copy, file) as checked, atomic_file(target) as output:
        output.writelines(checked.chunks)
    return checked.raw_sha256


def discard(file: File) -> None:
    """Remove our copy. The next load makes a new one."""
    target = cached_path(file)
    with locked(target.with_suffix(".lock")):
        try:
            target.unlink(missing_ok=True)
        except OSError as error:
            raise file_error(target, error, doing="remove") from error

"""The one write path: temporary sibling, fsync, rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from loadstone.errors import file_error

StrPath = str | os.PathLike[str]
STAGING_SUFFIX = ".partial"
"""Ends the hidden name of anything still being written. A killed writer leaves such a name behind."""


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}{STAGING_SUFFIX}")


def sync_folder(folder: StrPath) -> None:
    """Make the renames in `folder` durable. Windows cannot open a folder, and journals them itself."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def synced_file(path: StrPath) -> Iterator[BinaryIO]:
    """Create a file that is on disk when the block ends. For use inside `atomic_folder`."""
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def publish(staged: Path, path: Path) -> None:
    """Give a finished file or folder its final name."""
    os.replace(staged, path)
    sync_folder(path.parent)


@contextmanager
def atomic_file(path: StrPath) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. Missing parent folders are made."""
    target = Path(path)
    staged = staging_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with synced_file(staged) as file:
            yield file
        publish(staged, target)
    except OSError as error:
        raise file_error(target, error, doing="write") from error
    finally:
        with suppress(OSError):
            staged.unlink()


def write_atomically(path: StrPath, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


@contextmanager
def atomic_folder(path: StrPath) -> Iterator[Path]:
    """Yield a folder to fill with `synced_file`. It becomes `path`, which must not exist yet."""
    target = Path(path)
    staged = staging_path(target)
    try:
        staged.mkdir(parents=True)
        yield staged
        sync_folder(staged)
        publish(staged, target)
    except OSError as error:
        raise file_error(target, error, doing="write") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)

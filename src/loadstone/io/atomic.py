"""The one write path: temporary sibling, fsync, rename."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from loadstone.errors import file_error

StrPath = str | os.PathLike[str]
STAGING_SUFFIX = ".partial"
"""Ends the hidden name of anything still being written. A killed writer leaves such a name behind."""


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}{STAGING_SUFFIX}")


def is_staging_name(name: str, final_name: str) -> bool:
    return bool(re.fullmatch(rf"\.{re.escape(final_name[:50])}\.[0-9a-f]{{12}}\{STAGING_SUFFIX}", name))


def sync_folder(folder: StrPath) -> None:
    """Make the renames in `folder` durable. Windows cannot open a folder, and journals them itself."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Many network file systems cannot sync a folder. Their server has made the rename already.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def synced_file(path: StrPath, *, like: StrPath | None = None) -> Iterator[BinaryIO]:
    """Create a file that is on disk when the block ends. It gets the mode of `like`, if that exists."""
    old = os.stat(like) if like and os.path.isfile(like) else None
    # Private from the start, since whoever opens a file keeps it whatever its mode becomes.
    with open(path, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
        if old:
            with suppress(OSError, AttributeError):
                os.chown(path, -1, old.st_gid)
            with suppress(OSError):  # some file systems have no modes
                os.chmod(path, old.st_mode & 0o777)
        yield file
        file.flush()
        os.fsync(file.fileno())


def publish(staged: Path, path: Path) -> None:
    """Give a finished file or folder its final name."""
    os.replace(staged, path)
    sync_folder(path.parent)


def start_writeback(descriptor: int, start: int, length: int) -> None:
    """Have the disk start on a range now, so that the last fsync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


@contextmanager
def atomic_files() -> Iterator[Callable[[StrPath], AbstractContextManager[BinaryIO]]]:
    """Yield a function that creates files. They get their names, in order, once all are on disk."""
    staged: dict[Path, Path] = {}
    target = Path()

    def create(path: StrPath) -> AbstractContextManager[BinaryIO]:
        nonlocal target
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        staged[target] = staging_path(target)
        return synced_file(staged[target], like=target)

    try:
        yield create
        for target, temporary in staged.items():
            publish(temporary, target)
    except OSError as error:
        raise file_error(target, error, doing="write") from error
    finally:
        for temporary in staged.values():
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def atomic_file(path: StrPath) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. Missing parent folders are made."""
    with atomic_files() as create, create(path) as file:
        yield file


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

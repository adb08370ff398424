"""Temporary files that last as long as their users, and that the next job clears after a kill."""

import glob
import os
import platform
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from zlib import crc32

from loadstone.errors import FileError

_in_transit: dict[Path, list["Scratch"]] = {}
"""Pickled and not yet unpickled here. The original may be gone by then, so it is kept."""


class Scratch:
    """A temporary folder. Each copy, pickle and fork holds a shared lock, and the last to go removes it.

    A pickle that is loaded where the folder is gone, as on another machine, gets a new and empty one.
    """

    def __init__(self, path: Path | None = None) -> None:
        try:
            while not (path and (lock := _hold(path))):
                # Machines may share a temporary folder without sharing its locks.
                prefix = f"loadstone-{crc32(platform.node().encode()):08x}-"
                for left in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{prefix}*")):
                    _remove_if_unused(Path(left))
                (path := Path(tempfile.mkdtemp(prefix=prefix))).joinpath(".lock").touch()
        except OSError as error:
            raise FileError(
                f"Cannot write a temporary file ({error}). Set TMPDIR to a folder that has room."
            ) from error
        self.path: Path = path
        weakref.finalize(self, _release, lock, path)
        if waiting := _in_transit.get(path):
            waiting.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        _in_transit.setdefault(self.path, []).append(self)
        return Scratch, (self.path,)


def _lock(file: IO[bytes], *, alone: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)


def _hold(path: Path) -> IO[bytes] | None:
    with suppress(FileNotFoundError):
        file = open(path / ".lock", "r+b")  # noqa: SIM115
        with suppress(OSError):  # without locks the folder is usable, and is never removed
            _lock(file, alone=False)
        if (path / ".lock").exists():
            return file
        file.close()
    return None


def _release(lock: IO[bytes], path: Path) -> None:
    lock.close()
    _remove_if_unused(path)


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError), open(path / ".lock", "r+b") as file:
        _lock(file, alone=True)
        if sys.platform == "win32":  # which refuses to delete a file that anybody has open
            file.close()
        if not path.is_symlink():
            (path / ".lock").unlink()
            shutil.rmtree(path, ignore_errors=True)

"""A lock between processes that ends with its holder, on any file system or object store."""

import errno
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from loadstone.errors import (
    FileError,
    LoadstoneError,
    MissingFileError,
    OutageError,
    ReplacedError,
    file_error,
    warn,
)
from loadstone.io.locations import Location
from loadstone.io.store import ABSENT, ConflictError
from loadstone.io.threads import in_background

LEASE_SECONDS = 10.0
"""A lease that its holder has not renewed for this long is taken over."""
_QUIET_SECONDS = 30.0
_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}
_folders_without_locks: set[Path] = set()


class LockHeld(FileError):
    """A living process holds the lock."""


def _taken(folder: object) -> LockHeld:
    return LockHeld(f"{folder}: another process is writing here. Wait for it to end.")


@dataclass(frozen=True)
class Turn:
    check: Callable[[], None] = lambda: None
    """Raises if another writer has taken over, as one does from a process that stalls."""
    label: str = ""
    is_new: bool = False
    """Whether the folder was made for this turn."""


@contextmanager
def locked(where: Path | Location, *, wait: bool = True, remove: bool = False) -> Iterator[Turn]:
    """Hold the lock file `where`. Without `wait`, a lock that is taken is a `LockHeld`.

    `remove` deletes the file afterwards, for a folder that should hold only its results.
    """
    location = Location.of(where)
    with ExitStack() as stack:
        lock = None
        if path := location.local_path:
            if lock := _system_lock(path, wait):
                stack.callback(lock.release)
            if remove:
                stack.callback(_remove, location)
            location = location.parent / f"{path.name}.lease"
        yield Turn() if lock else stack.enter_context(_lease(location, wait))


def _remove(location: Location) -> None:
    with suppress(LoadstoneError):
        location.remove()


def _system_lock(path: Path, wait: bool) -> FileLock | None:
    """None if the file system has no locks."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, fallback_to_soft=False, thread_local=False)
        try:
            lock.acquire(timeout=_QUIET_SECONDS if wait else 0)
        except Timeout:
            if not wait:
                raise _taken(path.parent) from None
            warn(f"{path.parent}: waiting for another process that is writing here.")
            lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise file_error(path, error, doing="lock") from error
        if path.parent not in _folders_without_locks:
            _folders_without_locks.add(path.parent)
            warn(f"{path.parent}: this file system has no locks, so writers take turns by a lease file.")
        return None
    return lock


def _read(location: Location) -> tuple[bytes, str]:
    """The lease, and the version to expect in order to replace it."""
    try:
        chunks = location.chunks()
        return b"".join(chunks), chunks.stat.version
    except MissingFileError:
        return b"", ABSENT
    except ReplacedError:  # its holder is renewing it, so it is unlike anything seen before
        return b"another process\n" + os.urandom(8), ""


@contextmanager
def _lease(location: Location, wait: bool) -> Iterator[Turn]:
    """A file whose holder keeps changing it. Only those changes are watched, since clocks can differ."""
    holder = f"process {os.getpid()} on {socket.gethostname()}\n{os.urandom(8).hex()}\n".encode()
    _take(location, holder, wait)
    done, renewing, process = threading.Event(), threading.Lock(), os.getpid()

    def own_version() -> str:
        content, version = _read(location)
        if not content.startswith(holder):
            raise LockHeld(
                f"{location.parent}: this process stalled, and another began to write here. "
                "Check the result, or write it again."
            )
        return version

    def renew() -> None:
        with renewing:
            try:
                if not done.is_set():
                    location.write(holder + os.urandom(8).hex().encode(), expect=own_version())
            except ConflictError:  # a write whose answer was lost conflicts with itself
                own_version()

    def keep_renewing() -> None:
        while not done.wait(LEASE_SECONDS / 5):
            with suppress(LoadstoneError):
                renew()

    in_background(keep_renewing)
    was_lost = None
    try:
        yield Turn(lambda: renew() if os.getpid() == process else None)
    finally:
        if os.getpid() == process:  # a forked child does not hold it
            done.set()
            try:
                with renewing, suppress(OutageError):
                    own_version()
                    _remove(location)
            except LockHeld as error:
                was_lost = error
    if was_lost:
        raise was_lost


def _take(location: Location, holder: bytes, wait: bool) -> None:
    seen, since = None, time.monotonic()
    while True:
        found, version = _read(location)
        if found == holder:
            return
        if version == ABSENT or (found == seen and time.monotonic() - since > LEASE_SECONDS):
            with suppress(ConflictError):
                location.write(holder, expect=version)
            if not location.store.is_conditional and (version != ABSENT or location.store.is_remote):
                time.sleep(LEASE_SECONDS / 10)  # of several that write at once, the last goes on
            continue
        if found != seen:
            if seen and not wait:
                raise _taken(location.parent)
            if seen is None:
                other = found.decode(errors="replace").partition("\n")[0][:100] or "another process"
                warn(
                    f"{location.parent}: waiting for {other}, which was writing here. "
                    f"If it has died, this takes {LEASE_SECONDS:g} s."
                )
            seen, since = found, time.monotonic()
        time.sleep(LEASE_SECONDS / 50)

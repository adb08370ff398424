"""Which version of a file was opened."""

import os
from dataclasses import dataclass, field, replace
from zlib import crc32

from loadstone.errors import ReplacedError

_SAMPLE_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Stat:
    size: int
    changed_ns: int = field(default=0, compare=False)
    version: str = ""
    """An ETag, a generation, a hash or a time. It is the same on every machine."""
    sample: tuple[object, int] | None = field(default=None, compare=False, repr=False)
    """On a disk: the inode with its time of change, and a checksum of a few bytes."""


def replaced(name: object) -> ReplacedError:
    return ReplacedError(
        f"{name}: it was replaced or removed while it was read. Open it again to read what has changed."
    )


def stat_from(status: os.stat_result) -> Stat:
    return Stat(status.st_size, status.st_mtime_ns, f"{status.st_size}-{status.st_mtime_ns}")


def _sample(descriptor: int, size: int) -> int:
    starts = (0, size // 2, max(size - _SAMPLE_BYTES, 0)) if hasattr(os, "pread") else ()
    return crc32(b"".join(os.pread(descriptor, _SAMPLE_BYTES, start) for start in starts))


def version_of(descriptor: int) -> Stat:
    status = os.fstat(descriptor)
    sample = (status.st_ino, status.st_ctime_ns), _sample(descriptor, status.st_size)
    return replace(stat_from(status), sample=sample)


def check_version(descriptor: int, pin: Stat, name: object) -> None:
    """`cp -p` can keep a file's size and time, and `chmod` touches only its inode. The sample tells which."""
    status = os.fstat(descriptor)
    if f"{status.st_size}-{status.st_mtime_ns}" != pin.version or (
        pin.sample
        and pin.sample[0] != (status.st_ino, status.st_ctime_ns)
        and pin.sample[1] != _sample(descriptor, pin.size)
    ):
        raise replaced(name)

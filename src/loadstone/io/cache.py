"""The cache of what has been read, in memory and on disk. It is bounded, and the least used goes first."""

import errno
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from loadstone.io.atomic import staging_path
from loadstone.limits import MIB

_BLOCK = MIB // 2
_SUFFIX = ".block"
_SWEEPS = 32  # for each filling of the cache


def home() -> Path:
    """The folder of our caches, which is also the default root of datasets."""
    import platformdirs

    folder = os.environ.get("LOADSTONE_HOME") or platformdirs.user_cache_dir("loadstone", False)
    return Path(folder).expanduser()


class MemoryCache:
    """For the whole process. A key names a version, so no entry is ever stale."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
            return entry and entry[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """The newest entry stays, whatever its size."""
        with self._lock:
            self._room += self._entries.pop(key, (None, 0))[1] - size
            while self._room < 0 and self._entries:
                self._room += self._entries.popitem(last=False)[1][1]
            self._entries[key] = value, size


@dataclass
class DiskCache:
    """Processes may share the folder. A key must change whenever the content does."""

    folder: Path
    max_bytes: int
    _room: int = 0
    """What this process may write before it looks at the folder again."""

    def path(self, key: str) -> Path:
        return self.folder / f"{xxh3_128_hexdigest(key.encode(errors='surrogatepass'))}{_SUFFIX}"

    def keep(self, key: str, chunks: Iterable[bytes], size: int) -> Path:
        if self._room < size or not self._room:
            self._sweep(max(self.max_bytes // _SWEEPS, size))
        staged = staging_path(self.path(key))
        try:
            with staged.open("xb") as file:
                for chunk in chunks:
                    if file.tell() + len(chunk) > self.max_bytes:
                        raise OSError(errno.ENOSPC, f"the file has over {self.max_bytes:,} bytes")
                    file.write(chunk)
                self._room -= file.tell()
            return staged.replace(self.path(key))
        finally:
            staged.unlink(missing_ok=True)

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            stored = (path := self.path(key)).read_bytes()
            os.utime(path)
            if xxh3_64_digest(memoryview(stored)[8:]) == stored[:8]:
                return stored[8:]
        return None

    def put(self, key: str, content: bytes) -> None:
        """A cache that cannot be written only slows reading. An entry has a checksum, so no fsync."""
        with suppress(OSError):
            if len(content) + 8 <= self.max_bytes:
                self.keep(key, (xxh3_64_digest(content), content), len(content) + 8)

    def _sweep(self, room: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        entries = []
        for entry in os.scandir(self.folder):
            with suppress(OSError):
                if _SUFFIX in entry.name:
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess, self._room = sum(size for _, size, _ in entries) + room - self.max_bytes, room
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            excess -= size
            with suppress(OSError):
                os.unlink(path)

    def read(
        self, fetch: Callable[[int, int], bytes], key: str, offset: int, size: int, fresh: bool
    ) -> bytes:
        """A range of a file, kept in blocks. With `fresh`, they are fetched again."""
        numbers = range(offset // _BLOCK, -(-(offset + size) // _BLOCK))
        blocks = {number: None if fresh else self.get(f"{key} {number}") for number in numbers}
        if missing := [number for number, block in blocks.items() if block is None]:
            fetched = fetch(missing[0] * _BLOCK, (missing[-1] + 1 - missing[0]) * _BLOCK)
            for number in missing:
                blocks[number] = block = fetched[(start := (number - missing[0]) * _BLOCK) : start + _BLOCK]
                self.put(f"{key} {number}", block)
        return b"".join(filter(None, blocks.values()))[offset % _BLOCK :][:size]

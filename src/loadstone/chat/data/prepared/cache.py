"""A bounded cache on the local disk for a prepared folder behind a URI. Processes may share it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from loadstone.io.atomic import staging_path
from loadstone.io.locations import Location
from loadstone.limits import MIB
from loadstone.rows.row_file import read_range

_BLOCK = MIB // 2
_SUFFIX = ".block"
_SWEEPS = 32  # for each filling of the cache


@dataclass
class BlockCache:
    """Blocks are named by what the file holds, and the least recently used go first."""

    folder: Path
    max_bytes: int
    _room: int = 0
    """What this process may write before it looks at the folder again."""

    def _path(self, key: str, block: int) -> Path:
        return self.folder / f"{xxh3_128_hexdigest(key.encode())}-{block}{_SUFFIX}"

    def _get(self, key: str, block: int) -> bytes | None:
        with suppress(OSError):
            path = self._path(key, block)
            stored = path.read_bytes()
            os.utime(path)
            if xxh3_64_digest(memoryview(stored)[8:]) == stored[:8]:
                return stored[8:]
        return None

    def _put(self, key: str, block: int, content: bytes) -> None:
        """A cache that cannot be written only slows reading. Each block has a checksum, so no fsync."""
        if len(content) + 8 > self.max_bytes:
            return
        staged = staging_path(self._path(key, block))
        try:
            if self._room < len(content) + 8:
                self._sweep(max(self.max_bytes // _SWEEPS, len(content) + 8))
            self._room -= len(content) + 8
            staged.write_bytes(xxh3_64_digest(content) + content)
            staged.replace(self._path(key, block))
        except OSError:
            with suppress(OSError):
                staged.unlink()

    def _sweep(self, room: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        blocks = []
        for entry in os.scandir(self.folder):
            with suppress(OSError):
                if _SUFFIX in entry.name:
                    blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess, self._room = sum(size for _, size, _ in blocks) + room - self.max_bytes, room
        for _, size, path in sorted(blocks):
            if excess <= 0:
                break
            excess -= size
            with suppress(OSError):
                os.unlink(path)

    def read(self, location: Location, key: str, offset: int, size: int, *, fresh: bool = False) -> bytes:
        """With `fresh`, the blocks are fetched again."""
        numbers = range(offset // _BLOCK, -(-(offset + size) // _BLOCK))
        blocks = {number: None if fresh else self._get(key, number) for number in numbers}
        if missing := [number for number, block in blocks.items() if block is None]:
            fetched = read_range(location, missing[0] * _BLOCK, (missing[-1] + 1 - missing[0]) * _BLOCK)
            for number in missing:
                blocks[number] = block = fetched[(start := (number - missing[0]) * _BLOCK) : start + _BLOCK]
                self._put(key, number, block)
        return b"".join(filter(None, blocks.values()))[offset % _BLOCK :][:size]

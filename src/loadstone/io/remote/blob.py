"""A remote file as a blob: only the bytes that are asked for, unless all of it is about to be read."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.io.blob import Blob
from loadstone.io.ranges import RangeBlob
from loadstone.io.threads import each
from loadstone.limits import MIB

Bytes = NDArray[np.uint8]

_BLOCK = 8 * MIB
_REQUESTS_AT_ONCE = 8
_CACHED_BLOCKS = 10


class RemoteBlob(RangeBlob):
    is_remote = True
    read_gap = 64 << 10

    def __init__(self, name: str, size: int, key: Hashable, fetch: Callable[[int, memoryview], None]) -> None:
        super().__init__(name, size, key)
        self.fetch_block = fetch
        self.ahead: ReadAhead | None = None

    def _fetch(self, offset: int, target: memoryview) -> None:
        if not ((ahead := self.ahead) and ahead.read_into(self, offset, target)):
            starts = range(0, len(target), _BLOCK)
            each(
                lambda at: self.fetch_block(offset + at, target[at:][:_BLOCK]),
                starts,
                at_once=_REQUESTS_AT_ONCE,
            )

    def _expects_whole(self) -> bool:
        return self.ahead is not None


@dataclass
class _Block:
    content: "Future[Bytes]"
    unused: int


class ReadAhead:
    """Fetches the blocks that follow each read, into one bounded cache for all files of a checkpoint.

    How far a file is read ahead grows with each byte that is used, and shrinks with each that was
    fetched in vain. So reads in any order fetch at most about twice their bytes.
    """

    def __init__(self, pool: ThreadPoolExecutor, blobs: list[RemoteBlob]) -> None:
        self._pool = pool
        self._credit = dict.fromkeys(blobs, 2 * _BLOCK // len(blobs) + 1)
        self._blocks: OrderedDict[tuple[RemoteBlob, int], _Block] = OrderedDict()
        self._lock = threading.Lock()

    def read_into(self, blob: RemoteBlob, offset: int, target: memoryview) -> bool:
        """Whether the read was served. If not, the caller fetches exactly what it needs."""
        with self._lock:
            credit = self._credit[blob]
            self._credit[blob] = min(credit + len(target), _REQUESTS_AT_ONCE * _BLOCK)
            if credit <= 0 and (blob, offset // _BLOCK) not in self._blocks:
                return False
        while target:
            number, inside = divmod(offset, _BLOCK)
            count = min(len(target), _BLOCK - inside)
            with self._lock:
                reach = min(len(target) + max(credit, 0), _REQUESTS_AT_ONCE * _BLOCK, blob.size - offset)
                block, *_ = [self._block(blob, n) for n in range(number, (offset + reach - 1) // _BLOCK + 1)]
                block.unused -= count
            # NumPy copies without the GIL, so the requests go on while new memory is paged in.
            np.asarray(target)[:count] = block.content.result()[inside : inside + count]
            offset, target = offset + count, target[count:]
        return True

    def _block(self, blob: RemoteBlob, number: int) -> _Block:
        key = (blob, number)
        if key not in self._blocks:
            if len(self._blocks) == _CACHED_BLOCKS:
                (owner, _), oldest = self._blocks.popitem(last=False)
                self._credit[owner] -= max(oldest.unused, 0)
            size = min(_BLOCK, blob.size - number * _BLOCK)
            # Allocated here, since the allocator would keep freed blocks apart for each worker.
            content = np.empty(size, np.uint8)
            self._blocks[key] = _Block(self._pool.submit(_fetched, blob, number * _BLOCK, content), size)
        self._blocks.move_to_end(key)
        return self._blocks[key]


def _fetched(blob: RemoteBlob, offset: int, content: Bytes) -> Bytes:
    blob.fetch_block(offset, content.data)
    return content


@contextmanager
def prefetching(blobs: Iterable[Blob]) -> Iterator[None]:
    """Within the block, most of each remote blob is expected to be read, mostly in order."""
    remote = [blob for blob in dict.fromkeys(blobs) if isinstance(blob, RemoteBlob) and not blob.ahead]
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    ahead = ReadAhead(pool, remote) if remote else None
    for blob in remote:
        blob.ahead = ahead
    try:
        yield
    finally:
        for blob in remote:
            blob.ahead = None
        pool.shutdown(cancel_futures=True)

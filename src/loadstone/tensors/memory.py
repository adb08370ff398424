"""Brings storages into memory, each once, so that tensors which shared one still do."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from loadstone.limits import MIB
from loadstone.tensors.frameworks import Array
from loadstone.tensors.storage import Storage

# Page faults cost more than the read itself. NumPy asks for huge pages on large arrays, so storages share
# slabs. A slab lives while any of its tensors does, which is why there are many and not one.
_SLAB_BYTES = 32 * MIB
_HUGE_PAGE = 2 * MIB
_ALIGNMENT = 64
_MAX_READERS = 4
_WORTH_A_THREAD = MIB // 4

Key = TypeVar("Key")
Result = TypeVar("Result")


def in_threads(
    work: Callable[[Key], Result], sizes: Mapping[Key, int], threads: int | None
) -> dict[Key, Result]:
    """`work` for each key. Those that are large enough go to `threads` threads, by default a few."""
    threads = threads or min(os.cpu_count() or 1, _MAX_READERS)
    large = [key for key, size in sizes.items() if size >= _WORTH_A_THREAD]
    if threads < 2 or len(large) < 2:
        return {key: work(key) for key in sizes}
    pool = ThreadPoolExecutor(threads)
    try:
        pending = {key: pool.submit(work, key) for key in large}
        small = {key: work(key) for key in sizes if key not in pending}
        return {key: small[key] if key in small else pending[key].result() for key in sizes}
    finally:
        pool.shutdown(cancel_futures=True)


class Memory:
    def __init__(self, *, mmap: bool = False, verify: bool = True, readers: int | None = None) -> None:
        self._readers = readers
        self._mmap = mmap
        self.verify = verify
        self._loaded: dict[Storage, Array] = {}

    def bytes_of(self, storage: Storage) -> Array:
        if storage not in self._loaded:
            self.preload([storage])
        return self._loaded[storage]

    def preload(self, storages: Iterable[Storage]) -> None:
        unread = []
        for storage in dict.fromkeys(storages):
            if self._mmap and (mapped := storage.mapped()) is not None:
                self._loaded[storage] = mapped
            else:
                unread.append(storage)
        slabs = list(_group(unread))
        sizes = {number: sum(storage.nbytes for storage in slab) for number, slab in enumerate(slabs)}
        in_threads(lambda number: self._read_slab(slabs[number]), sizes, self._readers)

    def _read_slab(self, storages: list[Storage]) -> None:
        total = sum(_padded(storage) for storage in storages)
        alignment = _HUGE_PAGE if total >= 2 * _HUGE_PAGE else _ALIGNMENT
        slab = np.empty(total + alignment, np.uint8)
        start = -slab.ctypes.data % alignment
        for storage in storages:
            target = slab[start : start + storage.nbytes]
            storage.fill(target, verify=self.verify)
            self._loaded[storage] = target
            start += _padded(storage)


def _padded(storage: Storage) -> int:
    return storage.nbytes + -storage.nbytes % _ALIGNMENT


def _group(storages: list[Storage]) -> Iterator[list[Storage]]:
    slab: list[Storage] = []
    total = 0
    for storage in storages:
        if slab and total + storage.nbytes > _SLAB_BYTES:
            yield slab
            slab, total = [], 0
        slab.append(storage)
        total += storage.nbytes
    if slab:
        yield slab

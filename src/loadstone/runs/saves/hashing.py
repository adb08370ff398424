"""Which pieces of tensors are equal: on two ranks, or in two saves."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from loadstone.checkpoints.saves.manifest import CHUNK_BYTES
from loadstone.tensors.dtypes import DType
from loadstone.tensors.frameworks import Array, to_numpy

_PROBED_VALUES = 1024


def flat(values: Any, dtype: DType) -> Array:
    """On the CPU and in C order, which takes a copy only if they are not."""
    array = values if isinstance(values, np.ndarray) else to_numpy(values)
    return np.ascontiguousarray(array, dtype.numpy).reshape(-1)


def _new_hash(values: Any, dtype: DType) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(f"{dtype.name} {tuple(values.shape)}".encode())


class Hasher:
    """A 128-bit hash of a piece's dtype, shape and bytes."""

    def __init__(self, values: Any, dtype: DType) -> None:
        self._values, self._dtype, self._state = values, dtype, _new_hash(values, dtype)

    def chunks(self) -> Iterator[Array]:
        """The values, each chunk hashed while it is in the processor's cache."""
        values, count = flat(self._values, self._dtype), CHUNK_BYTES // self._dtype.itemsize
        for start in range(0, len(values), count):
            self._state.update((chunk := values[start : start + count]).view(np.uint8).data)
            yield chunk

    def result(self) -> str:
        return self._state.hexdigest()


def hash_of(values: Any, dtype: DType) -> str:
    (state := _new_hash(values, dtype)).update(flat(values, dtype).view(np.uint8).data)
    return state.hexdigest()


def probe_of(values: Any, dtype: DType) -> int:
    """A hash of a few values. If it has changed since the last save, so has the piece."""
    if values.ndim and 0 not in values.shape:
        values = values[(*(length // 2 for length in values.shape[:-1]), slice(_PROBED_VALUES))]
    return xxhash.xxh3_64_intdigest(flat(values, dtype).view(np.uint8).data)

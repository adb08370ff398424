"""How far the values of two tensors of one shape lie apart, chunk by chunk."""

import math
import threading
from dataclasses import dataclass

import numpy as np

from loadstone.progress import Advance
from loadstone.tensors.frameworks import Array
from loadstone.tensors.tensor import Tensor, c_strides, stream

_CHUNK_BYTES = 4 << 20  # with smaller chunks, the threads queue for the GIL


class Buffers(threading.local):
    """Each thread's memory for one chunk. New memory for each tensor would cost more than comparing it."""

    def __init__(self) -> None:
        self.left, self.right, self.gaps, self.flags = (np.empty(_CHUNK_BYTES, np.uint8) for _ in range(4))


@dataclass
class Distance:
    differing: int = 0
    """The values outside the tolerance."""
    largest: float | None = 0.0
    """Infinite where only one side is NaN. None for values that are not numbers, such as packed bits."""


def distance(a: Tensor, b: Tensor, atol: float, rtol: float, buffers: Buffers, advance: Advance) -> Distance:
    """NaN equals NaN, and 0.0 equals -0.0."""
    found = Distance()
    same_dtype = a.dtype_name == b.dtype_name and a.dtype == b.dtype
    are_numbers = _holds_numbers(a) and _holds_numbers(b)
    if not (same_dtype or are_numbers):
        return Distance(a.size, None)
    # As many as fit when they are widened. A single record may not.
    values = _CHUNK_BYTES // max(4, a.dtype.itemsize, b.dtype.itemsize)
    if any(tensor._strides != c_strides(tensor.shape) for tensor in (a, b)):
        values //= 4  # such a tensor is gathered many chunks at a time
    lefts = stream(a, values or 1, reuse=buffers.left if values else None)
    rights = stream(b, values or 1, reuse=buffers.right if values else None)
    for left, right in zip(lefts, rights, strict=True):
        advance(left.nbytes)
        if same_dtype and _same_bytes(left, right, buffers):
            continue
        if are_numbers:
            with np.errstate(all="ignore"):
                differing, largest = _apart(_widened(left), _widened(right), atol, rtol, buffers)
            found = Distance(found.differing + differing, max(found.largest or 0.0, largest))
        else:
            unequal = left.view(np.uint8) != right.view(np.uint8)
            found = Distance(found.differing + int(unequal.reshape(len(left), -1).any(axis=1).sum()), None)
    return found


def _holds_numbers(tensor: Tensor) -> bool:
    is_packed = tensor.dtype.kind == "u" and tensor.dtype_name.removeprefix("q") != tensor.dtype.name
    return not is_packed and tensor.dtype_name != "record" and not tensor.dtype_name.startswith("void")


def _same_bytes(left: Array, right: Array, buffers: Buffers) -> bool:
    word = np.uint8 if left.nbytes % 8 else np.uint64
    a, b = left.view(np.uint8).view(word), right.view(np.uint8).view(word)
    return bool(a[0] == b[0] and np.equal(a, b, out=buffers.flags[: len(a)].view(bool)).all())


def _widened(values: Array) -> Array:
    """In a dtype that NumPy computes with, and that holds each value exactly."""
    if values.dtype.names:
        pairs = np.stack([values["real"], values["imag"]], axis=1).astype(np.float32)
        return pairs.view(np.complex64).reshape(-1)
    return values.astype(np.float32) if values.dtype.kind not in "biu" and values.itemsize < 4 else values


def _apart(left: Array, right: Array, atol: float, rtol: float, buffers: Buffers) -> tuple[int, float]:
    if left.dtype.kind in "biu" and right.dtype.kind in "biu":
        gaps = _integer_gaps(left, right)
    elif left.dtype == right.dtype and left.dtype.kind == "f":
        gaps = np.subtract(left, right, out=buffers.gaps[: left.nbytes].view(left.dtype))
        np.abs(gaps, out=gaps)
    else:
        gaps = np.abs(left - right)
    if not math.isfinite(largest := float(gaps.max())):
        wide = np.result_type(left, right, np.float64)
        left, right = left.astype(wide), right.astype(wide)
        gaps = np.abs(left - right)
        gaps[np.isnan(gaps)] = np.inf
        gaps[(left == right) | (np.isnan(left) & np.isnan(right))] = 0
        largest = float(gaps.max())
    if not rtol and largest <= atol:
        return 0, largest
    outside = np.greater(gaps, atol, out=buffers.flags[: len(gaps)].view(bool))
    if rtol:
        scale = np.abs(right if right.dtype.kind in "fc" else right.astype(np.float64))
        outside &= (gaps > atol + rtol * scale) | np.isinf(gaps)
    return int(np.count_nonzero(outside)), largest


def _integer_gaps(left: Array, right: Array) -> Array:
    """Exact where float64 is not: it cannot tell large seeds or counters apart."""
    if np.result_type(left, right).kind == "f":  # int64 against uint64
        left, right = left.astype(object), right.astype(object)
        return np.asarray(np.abs(left - right), np.float64)
    gaps: Array = np.maximum(left, right).astype(np.uint64) - np.minimum(left, right).astype(np.uint64)
    return gaps

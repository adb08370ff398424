"""Merged tensors, computed block by block in float32 or better, so that they are rounded only once."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from loadstone.checkpoints.transforms.precision import wide_dtype
from loadstone.tensors.boxes import Box, as_slice
from loadstone.tensors.casts import cast, cast_into
from loadstone.tensors.dtypes import DType
from loadstone.tensors.frameworks import Array
from loadstone.tensors.tensor import Tensor, computed_from, read_box, stream
from loadstone.tensors.views import reshaped, values_in

_BLOCK = 1 << 18


class Arithmetic:
    """It keeps the matrices of the latest layers only, so that memory does not grow with the adapter."""

    def __init__(self) -> None:
        self._factors = lru_cache(maxsize=3)(_factors)

    def plus_product(
        self, weight: Tensor, a: Tensor, b: Tensor, scale: float, experts: int, turned: bool
    ) -> Tensor:
        """`weight + scale * b @ a` for each of `experts`. With `turned`, the product is transposed."""
        element = wide_dtype(weight, a, b)
        flat = weight if experts > 1 or len(weight.shape) == 2 else reshaped(weight, _as_matrix(weight))

        def fill(box: Box, out: Array, checked: bool) -> None:
            left, right = self._factors(a, b, scale, experts, turned, element)
            *expert, rows, columns = map(as_slice, box)
            which = expert[0] if expert else 0
            base = np.empty(out.shape, out.dtype)
            cast_into(values_in(flat, box, checked), base)
            with np.errstate(all="ignore"):
                np.matmul(left[which, rows], right[which, :, columns], out=out)
                out += base

        merged = computed_from(flat.shape, element, fill, [flat], in_cache=True)
        return merged if flat is weight else reshaped(merged, weight.shape)


def _as_matrix(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[0], tensor.size // tensor.shape[0]


def _factors(
    a: Tensor, b: Tensor, scale: float, experts: int, turned: bool, element: DType
) -> tuple[Array, Array]:
    """(experts, rows, rank) and (experts, rank, columns), whose product is the change."""
    rank = a.shape[0] // experts
    right = cast(a, element).numpy().reshape(experts, rank, -1)
    left = cast(b, element).numpy().reshape(-1, rank, experts).transpose(2, 0, 1)
    if turned:
        left, right = right.transpose(0, 2, 1), left.transpose(0, 2, 1)
    return np.ascontiguousarray(left * scale), np.ascontiguousarray(right)


def with_lengths(weight: Tensor, lengths: Tensor, axis: int) -> Tensor:
    """DoRA: each slice of `weight` along `axis` is scaled to its length."""

    @cache
    def factors() -> Array:
        columns = _as_matrix(weight)[1]
        squares, done = np.zeros(weight.shape[axis]), 0
        for chunk in stream(weight, max(1, _BLOCK // columns) * columns):
            block = np.square(chunk.reshape(-1, columns), dtype=np.float64)
            if axis:
                squares += block.sum(0)
            else:
                squares[done : done + len(block)] = block.sum(1)
            done += len(block)
        with np.errstate(all="ignore"):
            return np.asarray(_values(lengths, weight).reshape(-1) / np.sqrt(squares).astype(weight.dtype))

    def fill(box: Box, out: Array, checked: bool) -> None:
        read_box(weight, box, out, checked)
        out *= factors()[as_slice(box[axis])].reshape(-1, *[1] * (out.ndim - axis - 1))

    return computed_from(weight.shape, weight._element, fill, [weight])


def plus_scaled(bias: Tensor, addend: Tensor, scale: float) -> Tensor:
    def change(box: Box, out: Array, like: Tensor) -> None:
        out += _values(addend, like)[as_slice(box[0])] * scale

    return _changed(bias, addend, change)


def with_rows(weight: Tensor, indices: Sequence[int], rows: Tensor) -> Tensor:
    new_rows = cache(_values)

    def change(box: Box, out: Array, like: Tensor) -> None:
        for position, index in enumerate(indices):
            if index in box[0]:
                out[box[0].index(index)] = new_rows(rows, like)[position, as_slice(box[1])]

    return _changed(weight, rows, change)


def _changed(tensor: Tensor, other: Tensor, change: Callable[[Box, Array, Tensor], None]) -> Tensor:
    wide = cast(tensor, wide_dtype(tensor, other))

    def fill(box: Box, out: Array, checked: bool) -> None:
        read_box(wide, box, out, checked)
        change(box, out, wide)

    return computed_from(wide.shape, wide._element, fill, [wide])


def _values(tensor: Tensor, like: Tensor) -> Array:
    return cast(tensor, like._element).numpy()

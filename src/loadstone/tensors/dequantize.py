"""The real values of quantized tensors, computed while they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from loadstone.tensors import casts
from loadstone.tensors.boxes import Box, as_slice
from loadstone.tensors.composite import Composite
from loadstone.tensors.dtypes import BY_NAME, DType
from loadstone.tensors.frameworks import Array
from loadstone.tensors.tensor import Tensor, computed, computed_from, verify
from loadstone.tensors.views import values_in

FLOAT32 = BY_NAME["float32"]
_WORD_BITS = 32
_LANES = 8


@dataclass(frozen=True)
class Codes:
    """Numbers stored as indices into a table. Each row of `stored` is a little-endian stream of them."""

    stored: Tensor
    width: int
    """How many a row has."""
    table: Callable[[], Array]
    """Gives the float32 value of each code."""
    bits: int = 8
    high_first: bool = False
    """Whether the first of two 4-bit codes is the high half of their byte."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-1], self.width)

    def units(self, count: int) -> int:
        """How many elements of `stored` hold `count` codes."""
        return -(-count * self.bits // (8 * self.stored._element.itemsize))


@cache
def byte_values(element: DType) -> Array:
    """What each byte stands for in a dtype of one byte."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(element.numpy).astype(np.float32)


def floats_in(tensor: Tensor, box: Box, checked: bool) -> Array:
    values = values_in(tensor, box, checked)
    if values.itemsize == 1:
        return byte_values(tensor._element).take(values.view(np.uint8))
    return values.astype(np.float32, copy=False)


def mapped(tensor: Tensor, function: Callable[[Array], Array], *others: Tensor) -> Tensor:
    """`function` of each value, in float32. It may read `others` whole."""

    def fill(box: Box, out: Array, checked: bool) -> None:
        with np.errstate(all="ignore"):
            out[...] = function(floats_in(tensor, box, checked))

    return computed_from(tensor.shape, FLOAT32, fill, [tensor, *others])


def unpacked(data: Array, bits: int, count: int, high_first: bool = False) -> Array:
    """The first `count` codes of each row of bytes, one to a byte."""
    if bits == 8:
        return data[..., :count]
    # Eight codes fill `bits` bytes, so each of the eight has the same place in every such run.
    runs = np.zeros((*data.shape[:-1], -(-count // 8) * bits + 1), np.uint16)
    runs[..., : data.shape[-1]] = data[..., : runs.shape[-1]]
    codes = np.empty((*data.shape[:-1], -(-count // 8), 8), np.uint8)
    for position in range(8):
        byte, shift = divmod((position ^ high_first) * bits, 8)
        pairs = runs[..., byte:-1:bits] | runs[..., byte + 1 :: bits] << 8
        codes[..., position] = pairs >> shift & (1 << bits) - 1
    return codes.reshape(*data.shape[:-1], -1)[..., :count]


def _grid_in(grid: Tensor, block: tuple[int, ...], box: Box, checked: bool) -> Array:
    """The numbers for a box: one for each of its rows and each block of its columns."""
    covering = tuple(range(r[0] // n, r[-1] // n + 1) for r, n in zip(box, block, strict=True))
    numbers = floats_in(grid, covering, checked)
    for axis, (indices, length) in enumerate(zip(box[:-1], block, strict=False)):
        if length > 1 or indices.step > 1:
            blocks = np.arange(indices.start, indices.stop, indices.step) // length
            numbers = numbers.take(blocks - blocks[0], axis)
    return numbers


def _scale_into(out: Array, values: Array, scales: Array, zeros: Array | None, group: int) -> None:
    def spread(numbers: Array) -> Array:
        return numbers if numbers.shape[-1] == 1 else numbers.repeat(group, -1)[..., : out.shape[-1]]

    with np.errstate(all="ignore"):
        out[...] = (values if zeros is None else values - spread(zeros)) * spread(scales)


def _decode_into(
    out: Array, codes: Codes, data: Array, scales: Array, zeros: Array | None, group: int
) -> None:
    width, bits, kind = out.shape[-1], codes.bits, casts.native_kind(out)
    if bits not in (4, 8) or kind is None or width % _LANES or group % _LANES:
        data, bits = unpacked(data, bits, width, codes.high_first), 8
    if kind is None or width % _LANES or group % _LANES:
        _scale_into(out, codes.table().take(data), scales, zeros, group)
        return
    data = np.ascontiguousarray(data[..., : width * bits // 8])
    table = np.resize(codes.table(), 1 << bits)
    zero_bytes = b"" if zeros is None else zeros
    casts.LOOPS.decode(
        data, bits, codes.high_first, table, scales, zero_bytes, width, group, casts.bytes_of(out), kind
    )


def scaled(
    values: Tensor | Codes,
    scale: Tensor,
    zero_point: Tensor | None,
    block: tuple[int, ...],
    element: DType = FLOAT32,
) -> Tensor:
    """(values - zero_point) * scale in float32, rounded once to `element`.

    Each block of the shape `block` has one scale and zero point. `values` has at least one axis.
    """
    if isinstance(values, Tensor) and values._element.itemsize == 1:
        values = Codes(values, values.shape[-1], partial(byte_values, values._element))
    stored, width = values.stored if isinstance(values, Codes) else values, values.shape[-1]
    # Reading starts at a whole block and a whole word.
    step = math.lcm(block[-1] if block[-1] < width else 1, _WORD_BITS * 2)

    def fill(box: Box, out: Array, checked: bool) -> None:
        start = box[-1].start // step * step
        columns = range(start, min(width, -(-(box[-1][-1] + 1) // step) * step))
        wide = (*box[:-1], columns)
        whole = out if columns == box[-1] else np.empty((*out.shape[:-1], len(columns)), out.dtype)
        scales = _grid_in(scale, block, wide, checked)
        zeros = _grid_in(zero_point, block, wide, checked) if zero_point else None
        group = min(block[-1], len(columns))
        if isinstance(values, Codes):
            units = range(values.units(start), values.units(columns.stop))
            data = values_in(stored, (*box[:-1], units), checked).view(np.uint8)
            _decode_into(whole, values, data, scales, zeros, group)
        else:
            _scale_into(whole, floats_in(stored, wide, checked), scales, zeros, group)
        if whole is not out:
            out[...] = whole[..., box[-1].start - start : box[-1].stop - start : box[-1].step]

    return computed_from(values.shape, element, fill, [each for each in (stored, scale, zero_point) if each])


def encoded_rows(
    layout: str, shape: tuple[int, ...], blocks: Tensor, decode_rows: Callable[[Array], Array]
) -> Composite:
    """A tensor whose last axis is encoded. `blocks` has the shape `(*shape[:-1], bytes of one row)`.

    `decode_rows` turns a uint8 matrix of whole rows into a float32 one.
    """
    return Composite(layout, shape, {"blocks": blocks}, decode=partial(_decoded, shape, decode_rows))


def _decoded(shape: tuple[int, ...], decode_rows: Callable[[Array], Array], blocks: Tensor) -> Tensor:
    def fill(box: Box, out: Array, checked: bool) -> None:
        rows = values_in(blocks, (*box[:-1], range(blocks.shape[-1])), checked)
        decoded = decode_rows(rows.reshape(-1, blocks.shape[-1])).reshape(*out.shape[:-1], shape[-1])
        out[...] = decoded[..., as_slice(box[-1])]

    return computed(shape, BY_NAME["float32"], fill, partial(verify, blocks))

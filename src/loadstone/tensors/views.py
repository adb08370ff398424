"""Tensors in another arrangement, still unread. Checksums are compared as they are for the whole."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from loadstone.tensors.boxes import Box, shape_of
from loadstone.tensors.frameworks import Array
from loadstone.tensors.pieces import Piece, assemble
from loadstone.tensors.tensor import Tensor, c_strides, computed, read_box, refuse_expansion, verify


def values_in(tensor: Tensor, box: Box, checked: bool) -> Array:
    """The values of an ascending box, in a new array. This is how a computed tensor reads its inputs."""
    values = np.empty(shape_of(box), tensor.dtype)
    read_box(tensor, box, values, checked)
    return values


def narrowed(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    def fill(box: Box, out: Array, checked: bool) -> None:
        moved = range(box[axis].start + start, box[axis].stop + start, box[axis].step)
        read_box(tensor, (*box[:axis], moved, *box[axis + 1 :]), out, checked)

    refuse_expansion(tensor)
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return computed(shape, tensor._element, fill, partial(verify, tensor))


def permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `tensor`."""

    def fill(box: Box, out: Array, checked: bool) -> None:
        own = tuple(box[axes.index(axis)] for axis in range(len(axes)))
        out[...] = values_in(tensor, own, checked).transpose(axes)

    refuse_expansion(tensor)
    shape = tuple(tensor.shape[axis] for axis in axes)
    return computed(shape, tensor._element, fill, partial(verify, tensor))


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The same values in C order. `shape` must hold as many."""
    refuse_expansion(tensor)
    in_order = computed(tensor.shape, tensor._element, partial(read_box, tensor), partial(verify, tensor))
    return Tensor(in_order._storage, tensor._element, shape, c_strides(shape), 0)


def joined(name: str, tensors: Sequence[Tensor], axis: int) -> Tensor:
    """`tensors` one after another along `axis`. Errors start with `name`."""
    *starts, total = accumulate((tensor.shape[axis] for tensor in tensors), initial=0)
    first = tensors[0].shape
    pieces = [
        Piece(tuple(start * (each == axis) for each in range(len(first))), tensor)
        for start, tensor in zip(starts, tensors, strict=True)
    ]
    return assemble(name, (*first[:axis], total, *first[axis + 1 :]), pieces)

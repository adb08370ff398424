"""A tensor as a shape that pieces fill, each a tensor of its own in any file."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from loadstone.errors import FormatError
from loadstone.tensors.boxes import Box, as_slice, box_text, positions_within
from loadstone.tensors.frameworks import Array
from loadstone.tensors.tensor import (
    Tensor,
    c_strides,
    computed,
    read_box,
    refuse_expansion,
    storage_of,
    verify,
)

_ADVICE = "Check that the files of every rank are there, and that all are from one save."


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    """Where the piece starts in the whole tensor."""
    tensor: Tensor

    @property
    def box(self) -> Box:
        return tuple(range(at, at + n) for at, n in zip(self.offsets, self.tensor.shape, strict=True))


def assemble(name: str, shape: tuple[int, ...], pieces: Iterable[Piece]) -> Tensor:
    """The tensor that `pieces` cover exactly once, still unread. Errors start with `name`.

    Pieces may be empty. Give a piece that several ranks hold only once.
    """
    given = list(pieces)
    filled = [piece for piece in given if piece.tensor.size]
    if not given:
        raise FormatError(f"{name} has no pieces. {_ADVICE}")
    if len(dtypes := {piece.tensor.dtype_name for piece in filled}) > 1:
        raise FormatError(f"{name} has pieces of different dtypes: {', '.join(sorted(dtypes))}. {_ADVICE}")
    for offsets, tensor in filled:
        refuse_expansion(tensor)
        if tensor.is_meta or tensor.quantization:
            raise FormatError(f"{name} has a meta or quantized piece, which cannot be joined to others.")
        if not len(offsets) == len(tensor.shape) == len(shape) or not all(
            0 <= at <= whole - length for at, length, whole in zip(offsets, tensor.shape, shape, strict=True)
        ):
            raise FormatError(
                f"{name} has the shape {shape}, and a piece of shape {tensor.shape} at {offsets} "
                f"lies outside it. {_ADVICE}"
            )
    if math.prod(shape):
        _CoverCheck(name, shape, len(filled)).check([piece.box for piece in filled], ())
    if len(filled) == 1 and _is_most_of_its_storage(filled[0].tensor):
        return filled[0].tensor
    joined = _Joined(filled, len(shape))
    return computed(shape, (filled or given)[0].tensor._element, joined.fill, joined.verify)


def concatenate(name: str, shape: tuple[int, ...], runs: list[Tensor]) -> Tensor:
    """The tensor whose values in C order are those of the flat `runs`, one after another."""
    starts = accumulate((run.size for run in runs), initial=0)
    pieces = [Piece((start,), run) for start, run in zip(starts, runs, strict=False)]
    flat = assemble(name, (math.prod(shape),), pieces)
    if flat.size > 1 and flat._strides != (1,):
        raise FormatError(f"{name} is not stored as a flat run of values. Save it again.")
    return Tensor(flat._storage, flat._element, shape, c_strides(shape), flat._offset)


def _is_most_of_its_storage(tensor: Tensor) -> bool:
    return 2 * tensor.nbytes >= storage_of(tensor).nbytes


class _Joined:
    def __init__(self, pieces: list[Piece], rank: int) -> None:
        self._pieces = pieces
        self._starts = np.array([piece.offsets for piece in pieces], np.int64).reshape(len(pieces), rank)
        self._stops = self._starts + np.reshape([piece.tensor.shape for piece in pieces], self._starts.shape)

    def fill(self, box: Box, out: Array, checked: bool) -> None:
        first, last = ([indices[end] for indices in box] for end in (0, -1))
        for number in np.flatnonzero(((self._starts <= last) & (self._stops > first)).all(axis=1)):
            piece = self._pieces[number]
            inside = []
            target: list[Any] = []
            for indices, held in zip(box, piece.box, strict=True):
                positions = as_slice(positions_within(indices, held.start, held.stop))
                wanted = indices[positions]
                inside.append(range(wanted.start - held.start, wanted.stop - held.start, wanted.step))
                target.append(positions)
            read_box(piece.tensor, tuple(inside), out[(*target, ...)], checked)

    def verify(self) -> None:
        # One bias must not cost a download of a rank's whole partition.
        for piece in self._pieces:
            if _is_most_of_its_storage(piece.tensor):
                verify(piece.tensor)
            else:
                storage_of(piece.tensor).verify_after_part()


class _CoverCheck:
    """Cuts the shape into slabs along each axis in turn, until a slab is in one piece, none, or several."""

    def __init__(self, name: str, shape: tuple[int, ...], pieces: int) -> None:
        self._name = name
        self._shape = shape
        # A grid visits each piece once for each axis.
        self._steps_left = 100_000 + 20 * pieces * len(shape)

    def check(self, boxes: list[Box], slab: Box) -> None:
        axis = len(slab)
        if not boxes or (axis == len(self._shape) and len(boxes) > 1):
            region = box_text((*slab, *map(range, self._shape[axis:])))
            problem = f"{len(boxes)} pieces overlap at" if boxes else "no piece holds"
            raise FormatError(f"{self._name} has the shape {self._shape}, and {problem} {region}. {_ADVICE}")
        if axis == len(self._shape):
            return
        starting = defaultdict(list)
        for box in boxes:
            starting[box[axis].start].append(box)
        edges = sorted({0, self._shape[axis], *starting, *(box[axis].stop for box in boxes)})
        inside: list[Box] = []
        for start, stop in pairwise(edges):
            inside = [box for box in inside if box[axis].stop > start] + starting[start]
            self._steps_left -= len(inside)
            if self._steps_left < 0:
                raise FormatError(f"{self._name} is cut in a way too irregular to check. Do not use it.")
            self.check(inside, (*slab, range(start, stop)))

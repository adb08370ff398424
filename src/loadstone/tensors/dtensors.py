"""Where one rank's part of a DTensor lies in the whole tensor."""

import sys
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from loadstone.tensors.boxes import Box, as_slice
from loadstone.tensors.frameworks import import_torch


def is_dtensor(value: object) -> bool:
    """Asks without importing: no object has a class from a module that the job has not imported."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_layout(
    shape: tuple[int, ...], mesh: Any, placements: Sequence[Any]
) -> tuple[tuple[int, ...], list[tuple[Box, tuple[slice, ...]]]]:
    """The local shape, and for each of this rank's boxes its place in the whole and in the local tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if mesh.get_coordinate() is None:
        return (0,), []
    if any(hasattr(how, "split_factor") for how in placements):
        axes = [_strided_runs(shape, axis, mesh, placements) for axis in range(len(shape))]
    else:  # as torch.distributed.checkpoint plans it
        lengths, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
        axes = [[(range(at, at + n), range(n))] for at, n in zip(offsets, lengths, strict=True)]
    boxes = [
        (tuple(whole for whole, _ in runs), tuple(as_slice(local) for _, local in runs))
        for runs in product(*axes)
        if all(whole for whole, _ in runs)
    ]
    return tuple(sum(len(local) for _, local in runs) for runs in axes), boxes


def _strided_runs(
    shape: tuple[int, ...], axis: int, mesh: Any, placements: Sequence[Any]
) -> list[tuple[range, range]]:
    """A strided shard is several runs of an axis. torch shows which, by cutting the indices themselves."""
    torch = import_torch()
    dtensor = torch.distributed.tensor
    along = [how if getattr(how, "dim", None) == axis else dtensor.Replicate() for how in placements]
    indices = torch.arange(shape[axis]).reshape([-1 if other == axis else 1 for other in range(len(shape))])
    own = (
        dtensor.distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().cpu().numpy()
    )
    starts = np.flatnonzero(np.diff(own, prepend=-2) != 1).tolist()
    return [
        (range(int(own[start]), int(own[start]) + stop - start), range(start, stop))
        for start, stop in zip(starts, [*starts[1:], len(own)], strict=False)
    ]

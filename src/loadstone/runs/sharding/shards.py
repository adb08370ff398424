"""One rank's parts of a tensor, and where they lie in the whole."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loadstone.errors import UsageError
from loadstone.tensors.boxes import Box
from loadstone.tensors.dtensors import is_dtensor as is_dtensor
from loadstone.tensors.dtensors import local_layout
from loadstone.tensors.dtypes import BY_NAME, DType, dtype_for
from loadstone.tensors.frameworks import import_torch


class Part(NamedTuple):
    offsets: tuple[int, ...]
    values: Any
    """A torch tensor or a NumPy array. It is not a copy, and stays on its device."""

    @property
    def box(self) -> Box:
        return tuple(range(at, at + n) for at, n in zip(self.offsets, self.values.shape, strict=True))


@dataclass(eq=False)
class Shards:
    """A tensor as this rank has it. A plain one is the case of one part and no group."""

    shape: tuple[int, ...]
    dtype: DType
    parts: list[Part]
    group: tuple[int, ...] = ()
    """The ranks whose parts make up the whole. Pipeline stages have different tensors under one key."""
    has_copies: bool = True
    """Whether another rank may hold the same values, so that comparing them can save a write."""
    memory: object = None
    """Equal for tied weights."""


class Share(NamedTuple):
    """What a rank reads of a saved tensor, and how it makes its own tensor from those parts."""

    boxes: list[Box]
    build: Callable[[list[Part], DType], Any]


class Spread(dict[int, Any]):
    """This rank's entries of a dict whose other entries are with the other ranks of `group`."""

    group: tuple[int, ...] = ()


def is_instance(value: object, module: str, name: str) -> bool:
    """Ask without importing: no object has a class from a module that the job has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def dtype_of(array: Any) -> DType:
    if isinstance(array, np.ndarray):
        return dtype_for(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    name = str(array.dtype).removeprefix("torch.")
    return BY_NAME.get(name) or DType(name, 0, None)


def ranks_of(group: Any) -> tuple[int, ...]:
    dist = import_torch().distributed
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def shards_of(tensor: Any, path: str) -> Shards | None:
    """None for a tensor that is not distributed."""
    if is_sharded_tensor(tensor):
        parts = [Part(tuple(s.metadata.shard_offsets), s.tensor.detach()) for s in tensor.local_shards()]
        return Shards(tuple(tensor.size()), dtype_of(tensor), parts, ranks_of(tensor._process_group))
    if not is_dtensor(tensor):
        return None
    mesh, local = tensor.device_mesh, tensor._local_tensor.detach()
    if any(placement.is_partial() for placement in tensor.placements):
        raise UsageError(f"{path}: this DTensor is a partial sum on each rank. Redistribute it first.")
    shape, boxes = local_layout(tuple(tensor.shape), mesh, tensor.placements)
    if boxes and shape != local.shape:
        raise UsageError(
            f"{path}: this DTensor's placements give this rank the shape {shape}, and it holds "
            f"{tuple(local.shape)}. Make it with from_local(shape=, stride=), cut as torch.chunk would."
        )
    parts = [Part(tuple(axis.start for axis in box), local[inside]) for box, inside in boxes]
    cuts = math.prod(mesh.size(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate())
    # Not the address, which is 0 for every empty shard.
    memory = (local.untyped_storage()._cdata, local.storage_offset(), local.stride())
    has_copies = cuts < import_torch().distributed.get_world_size()
    group = tuple(mesh.mesh.flatten().tolist())
    return Shards(tuple(tensor.shape), dtype_of(tensor), parts, group, has_copies, memory)


def share_like(live: Any, shape: tuple[int, ...]) -> Share | None:
    """This rank's share of a saved tensor that is to be cut as `live` is, or None for all of it."""
    if is_dtensor(live) and len(shape) == live.ndim:
        return _dtensor_share(live, shape)
    if is_sharded_tensor(live) and shape == tuple(live.size()):
        return _sharded_tensor_share(live)
    if isinstance(live, Shards):
        return Share([part.box for part in live.parts], lambda parts, dtype: Shards(shape, dtype, parts))
    return None


def _sharded_tensor_share(live: Any) -> Share:
    def build(parts: list[Part], dtype: DType) -> Any:
        pairs = zip(live.local_shards(), parts, strict=True)
        local = [type(shard)(part.values.to(shard.tensor), shard.metadata) for shard, part in pairs]
        return type(live)._init_from_local_shards_and_global_metadata(
            local, live.metadata(), live._process_group
        )

    return Share([Part(tuple(s.metadata.shard_offsets), s.tensor).box for s in live.local_shards()], build)


def _dtensor_share(live: Any, shape: tuple[int, ...]) -> Share:
    """A factored moment has length 1 where its parameter is long, and is not cut there."""
    torch, mesh = import_torch(), live.device_mesh
    placements = [
        how
        if hasattr(how, "dim") and shape[how.dim] == live.shape[how.dim]
        else torch.distributed.tensor.Replicate()
        for how in live.placements
    ]
    local_shape, boxes = local_layout(shape, mesh, placements)

    def build(parts: list[Part], dtype: DType) -> Any:
        if len(parts) == 1:
            local = parts[0].values
        else:
            local = torch.empty(local_shape, dtype=getattr(torch, dtype.name), device="cpu")
            for (_, inside), part in zip(boxes, parts, strict=True):
                local[inside] = part.values
        return dtensor_like(live, local, shape, placements)

    return Share([box for box, _ in boxes], build)


def dtensor_like(live: Any, local: Any, shape: tuple[int, ...], placements: Sequence[Any]) -> Any:
    """On the device of `live`, which is the CPU under offloading. `from_local` would move it to the GPU."""
    torch = import_torch()
    dtensor = torch.distributed.tensor.DTensor
    whole = {"shape": torch.Size(shape), "stride": torch.empty(shape, device="meta").stride()}
    empty = torch.empty(local.shape, dtype=local.dtype, device="meta")
    spec = dtensor.from_local(empty, live.device_mesh, placements, run_check=False, **whole)._spec
    return dtensor(local.to(live._local_tensor.device), spec, requires_grad=False)

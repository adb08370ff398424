"""Weights without values: of a sharded model that was not gathered, or of one on the meta device."""

import re
from collections.abc import Mapping
from typing import Any

from loadstone.checkpoints.formats.trainers.one_shard import Shard
from loadstone.errors import UsageError
from loadstone.tensors.tensor import Tensor

_FLAT_PARAMETER = re.compile(r"(.*\.)?(_flat_param|flat_param(_\d+)?)", re.DOTALL)
_ADVICE = "Pass the folder of the ranks' own files, such as global_step500, or save a full state dict"


def _empty_keys(tensors: Mapping[str, Tensor]) -> list[str]:
    """ZeRO-3 and FSDP leave the shape (0,). So do observers and markers, which have other names."""
    # A layer that was pruned to nothing leaves an empty matrix too.
    if any(len(tensor.shape) > 1 and 0 in tensor.shape for tensor in tensors.values()):
        return []
    empty = (key for key, tensor in tensors.items() if tensor.shape == (0,) and "float" in tensor.dtype_name)
    return [
        key for key in empty if re.search("weight|bias|kernel|emb", key.rpartition(".")[2], re.IGNORECASE)
    ]


def _tensors_in(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in weights.items() if type(value) is Tensor}


def find_valueless(weights: Mapping[str, Any]) -> str | None:
    """What to tell a user if any of `weights` has no values."""
    tensors = _tensors_in(weights)
    if meta := [key for key, tensor in tensors.items() if tensor.is_meta]:
        return (
            f"{len(meta):,} of its {len(tensors):,} tensors came from the meta device and have no values, "
            f"such as {meta[0]}. Save the model again with all of its weights in memory."
        )
    if empty := _empty_keys(tensors):
        return (
            f"{len(empty):,} of its {len(tensors):,} weights are empty, such as {empty[0]}, as when a "
            f"ZeRO-3 or FSDP model is saved without gathering it. {_ADVICE}."
        )
    return None


def refuse_valueless(
    name: str, weights: Mapping[str, Any], way_out: str = "--exclude leaves them out"
) -> None:
    if problem := find_valueless(weights):
        raise UsageError(f"{name}: {problem} Otherwise, {way_out}.")


def find_flat_buffer(weights: Mapping[str, Any]) -> Shard | None:
    for key, tensor in _tensors_in(weights).items():
        if len(tensor.shape) == 1 and "flat_param" in key and _FLAT_PARAMETER.fullmatch(key[-40:]):
            return Shard(
                f"{key} is FSDP's flat buffer of many parameters, and the checkpoint does not say which. "
                "Load it into the wrapped model, and save a sharded or a full state dict.",
                True,
            )
    return None

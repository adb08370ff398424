"""Tensor subclasses, such as torchao's quantized weights and moments, by torch's protocol for flattening."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone.checkpoints.saves.tree import Flattened
from loadstone.errors import UsageError
from loadstone.runs.settings.encoding import describe_type
from loadstone.runs.sharding.shards import is_dtensor
from loadstone.tensors.frameworks import import_torch, is_torch_tensor


def is_wrapper_subclass(value: Any) -> bool:
    local = value._local_tensor if is_dtensor(value) else value
    return is_torch_tensor(local) and hasattr(local, "__tensor_flatten__")


def flattened(tensor: Any, path: str, *, in_model: bool) -> Flattened:
    """A model's tensor is filled in place, so its other values need only be compared, and not rebuilt."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    attributes, context = local.__tensor_flatten__()
    inner = {name: getattr(local, name) for name in attributes}
    parts = Flattened(
        (name, flattened(each, path, in_model=in_model) if is_wrapper_subclass(each) else each)
        for name, each in inner.items()
    )
    parts.live, parts.facts = (
        tensor,
        {
            "class": describe_type(local),
            "shape": tuple(local.shape),
            "stride": tuple(local.stride()),
            "dtype": local.dtype,
            "context": _plain(context, None if in_model else f"{path}: a {describe_type(local)}"),
        },
    )
    if local is not tensor:  # blocks of quantized values cannot be cut anew, so each rank keeps its own
        dist = import_torch().distributed
        parts.facts["rank"] = (dist.get_rank(), dist.get_world_size())
    return parts


def _plain(value: Any, refuse: str | None) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item, refuse) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_plain(item, refuse) for item in value)
    if type(value) in (type(None), bool, int, float, str) or describe_type(value) == "torch.dtype":
        return value
    if refuse:
        raise UsageError(
            f"{refuse} cannot be saved outside a model, since it holds a {describe_type(value)}. "
            "Convert it to a plain tensor first."
        )
    if dataclasses.is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, None)
    return value.name if isinstance(value, enum.Enum) else type(value).__name__


def rebuilt(saved: Flattened) -> Any:
    """The class must be a tensor class that the job has defined already. Nothing is imported."""
    facts = saved.facts
    classes = (kind for kind in _subclasses(import_torch().Tensor) if hasattr(kind, "__tensor_unflatten__"))
    kind = next((k for k in classes if f"{k.__module__}.{k.__qualname__}" == facts["class"]), None)
    if kind is None:
        raise ValueError(f"it holds a {facts['class']}. Import that class first")
    inner = {name: rebuilt(each) if isinstance(each, Flattened) else each for name, each in saved.items()}
    return kind.__tensor_unflatten__(inner, facts["context"], facts["shape"], facts["stride"])


def _subclasses(base: type) -> Iterator[Any]:
    kind: type
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)

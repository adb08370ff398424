"""From indices to a batch."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.loading.order import Indices
from loadstone.tensors.dtypes import dtype_for
from loadstone.tensors.frameworks import import_torch, is_torch_tensor, to_numpy, to_torch


def fetch_samples(dataset: Any, indices: Indices) -> list[Any]:
    if getattr(dataset, "__getitems__", None):
        return list(dataset.__getitems__(indices.tolist()))
    return [dataset[index] for index in indices.tolist()]


def fetch_batch(dataset: Any, indices: Indices) -> Any:
    """The collated batch, in one call where the dataset allows that."""
    if hasattr(dataset, "get_batch"):
        return dataset.get_batch(indices)
    if isinstance(dataset, np.ndarray) and not dataset.dtype.hasobject:
        return np.asarray(dataset[indices])
    if is_torch_tensor(dataset):
        return dataset[indices]
    if _is_torchs(dataset, "TensorDataset"):
        return tuple(fetch_batch(tensor, indices) for tensor in dataset.tensors)
    if _is_torchs(dataset, "Subset"):  # what random_split() gives
        rows = [int(dataset.indices[at]) for at in indices.tolist()]
        return fetch_batch(dataset.dataset, np.array(rows, np.int64))
    return stack(fetch_samples(dataset, indices))


def _is_torchs(dataset: object, name: str) -> bool:
    """A subclass may fetch in a way of its own."""
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), name, None)


def _like(model: Sequence[Any], items: list[Any]) -> Any:
    if hasattr(model, "_fields"):
        return type(model)(*items)
    return tuple(items) if isinstance(model, tuple) else items


def _unlike(where: str, what: str) -> UsageError:
    place = f" at {where}" if where else ""
    return UsageError(
        f"The samples of a batch differ in {what}{place}, so they cannot be stacked. "
        "Pass collate= with a function that pads or joins them."
    )


def stack(samples: Sequence[Any], where: str = "") -> Any:
    """Join samples: numbers and arrays gain a first axis, dicts and tuples keep their form."""
    first = samples[0]
    if isinstance(first, Mapping):
        if any(not isinstance(sample, Mapping) or sample.keys() != first.keys() for sample in samples):
            raise _unlike(where, "their keys")
        return {key: stack([sample[key] for sample in samples], f"{where}[{key!r}]") for key in first}
    if isinstance(first, tuple | list):
        if any(not isinstance(sample, tuple | list) or len(sample) != len(first) for sample in samples):
            raise _unlike(where, "length")
        if isinstance(first, list) and all(isinstance(item, Number) for item in first):
            return _stack_arrays(samples, where)
        columns = enumerate(zip(*samples, strict=True))
        return _like(first, [stack(column, f"{where}[{at}]") for at, column in columns])
    numeric = isinstance(first, Number) or is_torch_tensor(first) or hasattr(first, "__array_interface__")
    return _stack_arrays(samples, where) if numeric and not isinstance(first, str) else list(samples)


def _stack_arrays(samples: Sequence[Any], where: str) -> Any:
    # Tensors stay tensors, so that they stay on their device.
    tensors = all(map(is_torch_tensor, samples))
    arrays = list(samples) if tensors else [np.asarray(_array_of(sample)) for sample in samples]
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise _unlike(where, f"shape ({tuple(arrays[0].shape)} and {tuple(array.shape)})")
        if not tensors and (array.dtype.kind in "OSU") != (arrays[0].dtype.kind in "OSU"):
            raise _unlike(where, f"type ({arrays[0].dtype} and {array.dtype})")
    return import_torch().stack(arrays) if tensors else np.stack(arrays)


def _array_of(value: Any) -> Any:
    return to_numpy(value) if is_torch_tensor(value) else value


def _tensor_of(value: Any) -> Any:
    numeric = isinstance(value, np.ndarray) and (
        value.dtype.kind in "biufc" or dtype_for(value.dtype).in_torch
    )
    return to_torch(value) if numeric else value


def map_values(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch of the same form: dicts, sequences, dataclasses and the likes of transformers' BatchFeature."""
    if type(batch) is dict:
        return {key: map_values(value, change) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return _like(batch, [map_values(value, change) for value in batch])
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        for key, value in batch.items():
            changed[key] = map_values(value, change)
        return changed
    if is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(record, field.name, map_values(getattr(batch, field.name), change))
        return record
    return change(batch)


def in_framework(batch: Any, framework: str) -> Any:
    """`batch` with its numeric arrays or tensors converted. Text and other objects stay as they are."""
    return map_values(batch, _tensor_of if framework == "torch" else _array_of)

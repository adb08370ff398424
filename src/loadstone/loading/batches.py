"""From indices to a batch."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.loading.order import Indices
from loadstone.tensors.dtypes import BY_NUMPY
from loadstone.tensors.frameworks import is_torch_tensor, to_numpy, to_torch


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
        return to_numpy(dataset[indices])
    if type(dataset) is getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None):
        return tuple(fetch_batch(tensor, indices) for tensor in dataset.tensors)
    return stack(fetch_samples(dataset, indices))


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
    arrays = [to_numpy(sample) if is_torch_tensor(sample) else np.asarray(sample) for sample in samples]
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise _unlike(where, f"shape ({arrays[0].shape} and {array.shape})")
        if (array.dtype.kind in "OSU") != (arrays[0].dtype.kind in "OSU"):
            raise _unlike(where, f"type ({arrays[0].dtype} and {array.dtype})")
    return np.stack(arrays)


def as_torch(batch: Any) -> Any:
    """`batch` with its numeric arrays as tensors. Arrays of text or objects stay as they are."""
    if isinstance(batch, np.ndarray):
        return to_torch(batch) if batch.dtype.kind in "biufc" or batch.dtype in BY_NUMPY else batch
    if type(batch) is dict:
        return {key: as_torch(value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return _like(batch, [as_torch(value) for value in batch])
    return batch

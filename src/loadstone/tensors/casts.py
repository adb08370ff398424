"""Casts that round as torch does, and notice a value that the new dtype cannot hold."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.tensors.boxes import Box
from loadstone.tensors.dtypes import DType
from loadstone.tensors.frameworks import Array
from loadstone.tensors.tensor import Tensor, computed_from
from loadstone.tensors.views import values_in


def _native_loops() -> Any:
    try:
        loops = import_module("loadstone.tensors._loops")
    except ImportError:  # installed without a compiler
        return None
    return loops if loops.available else None


LOOPS = _native_loops()
_KINDS = {"float32": 0, "float16": 1, "bfloat16": 2}


def native_kind(array: Array) -> int | None:
    """The number by which the native loops know the dtype, or None if they cannot take the array."""
    is_plain = LOOPS and array.flags.c_contiguous and array.dtype.isnative
    return _KINDS.get(array.dtype.type.__name__) if is_plain else None


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def cast_into(source: Array, out: Array) -> bool:
    """Fill `out`, which has the shape of `source`, with floats. Tell whether a finite value overflowed."""
    kinds = native_kind(source), native_kind(out)
    if None not in kinds and kinds[0] != kinds[1]:
        return bool(LOOPS.cast(bytes_of(source), kinds[0], bytes_of(out), kinds[1]))
    with np.errstate(all="ignore"):
        if source.dtype == out.dtype or out.itemsize > source.itemsize:
            out[...] = source
            return False
        out[...] = source.astype(np.float32, copy=False)  # torch rounds float64 twice, too
        return bool(np.count_nonzero(np.isfinite(out)) < np.count_nonzero(np.isfinite(source)))


def cast(tensor: Tensor, element: DType, *, name: str = "", in_cache: bool = False) -> Tensor:
    """`tensor` as floats of another dtype, still unread. An overflow raises `UsageError` with `name`."""
    if tensor._element is element:
        return tensor

    def fill(box: Box, out: Array, checked: bool) -> None:
        values = values_in(tensor, box, checked)
        if cast_into(values, out):
            finite = values[np.isfinite(values)].astype(np.float64)
            largest = finite[np.abs(finite).argmax()]
            example = ", such as bfloat16" if element.name == "float16" else ""
            raise UsageError(
                f"{name or tensor} holds {largest:g}, which is too large for {element.name}. "
                f"Choose a dtype with a wider range{example}."
            )

    return computed_from(tensor.shape, element, fill, [tensor], in_cache=in_cache)


def cast_exactly(tensor: Tensor, element: DType, *, name: str = "") -> Tensor:
    """As `cast`, for any dtype. A value that would change raises `UsageError`."""
    if tensor._element is element:
        return tensor

    def fill(box: Box, out: Array, checked: bool) -> None:
        values = values_in(tensor, box, checked)
        with np.errstate(all="ignore"), suppress(TypeError):
            out[...] = values
            if np.array_equal(out.astype(values.dtype), values) and np.array_equal(out < 0, values < 0):
                return
        raise UsageError(
            f"{name or tensor} holds {tensor.dtype_name} values that {element.name} would change. "
            f"Give the module's tensor the dtype {tensor.dtype_name}."
        )

    return computed_from(tensor.shape, element, fill, [tensor])

"""The weighted mean of several models, tensor by tensor."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from loadstone.checkpoints.transforms.keys import listed
from loadstone.checkpoints.transforms.precision import is_float, wide_dtype
from loadstone.checkpoints.transforms.ties import same_values
from loadstone.errors import MismatchError
from loadstone.tensors.boxes import Box
from loadstone.tensors.casts import cast_into
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import Array
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor, computed_from
from loadstone.tensors.views import values_in

_ADVICE = "Only models of one architecture can be averaged. --exclude leaves such keys out of the result."


def averaged(
    names: Sequence[str], models: Sequence[Weights], shares: Sequence[float]
) -> tuple[dict[str, Tensor], list[str]]:
    """The mean, in float32 or better, and the keys of the counters that were taken from the last model."""
    first = models[0]
    for name, model in zip(names[1:], models[1:], strict=True):
        for holder, only in ((names[0], first.keys() - model), (name, model.keys() - first)):
            if only:
                raise MismatchError(
                    f"{names[0]} and {name} differ in their keys: only {holder} has "
                    f"{listed(sorted(only))}. {_ADVICE}"
                )
        for key, tensor in model.items():
            if tensor.shape != first[key].shape or is_float(tensor) != is_float(first[key]):
                raise MismatchError(f"{key} is {first[key]} in {names[0]}, and {tensor} in {name}. {_ADVICE}")
    result, counters = {}, []
    for key in first:
        tensors = [model[key] for model in models]
        if is_float(tensors[0]) or all(tensor.dtype_name == "complex64" for tensor in tensors):
            result[key] = _mean(tensors, shares)
        elif all(same_values(tensors[0], other) for other in tensors[1:]):
            result[key] = tensors[0]
        elif tensors[0].size == 1:
            result[key] = tensors[-1]
            counters.append(key)
        else:
            raise MismatchError(
                f"{key} holds {tensors[0].dtype_name} values that differ between the models, and those have "
                "no mean. Pass --dtype if the models are quantized, or leave it out with --exclude."
            )
    return result, counters


def _mean(tensors: list[Tensor], shares: Sequence[float]) -> Tensor:
    element = wide_dtype(*tensors) if is_float(tensors[0]) else BY_NAME["complex64"]
    # With bits to spare in the sum, a tensor that is the same in every model comes out as it went in.
    is_half = all(tensor._element.itemsize < 4 for tensor in tensors)
    widest = np.promote_types(element.numpy, np.longdouble if element.name == "float64" else np.float64)
    terms = [(tensor, share / max(shares)) for tensor, share in zip(tensors, shares, strict=True) if share]

    def add(box: Box, out: Array, checked: bool, dtype: np.dtype[Any]) -> None:
        summed, term = out if out.dtype == dtype else np.empty(out.shape, dtype), np.empty(out.shape, dtype)
        for number, (tensor, share) in enumerate(terms):
            values = values_in(tensor, box, checked)
            if number and share == 1 and values.itemsize > 2:
                summed += values
                continue
            target = term if number else summed
            cast_into(values, target)
            if share != 1:
                target *= share
            if number:
                summed += term
        np.divide(summed, sum(dtype.type(share) for _, share in terms), out=out, casting="same_kind")

    def fill(box: Box, out: Array, checked: bool) -> None:
        # bfloat16 has the range of float32, and a mask holds its lowest value.
        with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return add(box, out, checked, out.dtype if is_half else widest)
        with np.errstate(all="ignore"):
            return add(box, out, checked, widest)

    return computed_from(tensors[0].shape, element, fill, [tensor for tensor, _ in terms], in_cache=True)

"""What `inspect --stats` finds in the values of tensors, reading each once and in bounded memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from loadstone.limits import MIB, past_limit
from loadstone.progress import Advance, progress
from loadstone.tensors.frameworks import Array
from loadstone.tensors.memory import in_threads
from loadstone.tensors.tensor import Tensor, identity, stored_bytes, stream

_CHUNK_BYTES = MIB // 2  # each is passed over several times, so it should stay in the processor's cache


@dataclass
class Statistics:
    nan: int = 0
    inf: int = 0
    all_zero: bool = True
    min: float | None = None
    """Of the finite values. None if there are none, or if the dtype has no order."""
    max: float | None = None


def statistics_of(
    name: str, tensors: Mapping[str, Tensor], max_extra_bytes: int, threads: int | None
) -> dict[str, Statistics]:
    """By path, for the tensors that have values. Tied ones are read once."""
    paths = {path: identity(tensor) for path, tensor in tensors.items() if tensor.nbytes}
    distinct = {same: _without_repeats(tensors[path]) for path, same in paths.items()}
    total = sum(tensor.nbytes for tensor in distinct.values())
    if (extra := total - stored_bytes(tensors.values())) > max_extra_bytes:
        raise past_limit(
            name, f"its overlapping tensors add {extra:,} bytes", "max_tensor_bytes", max_extra_bytes
        )
    sizes = {same: tensors[path].size for path, same in paths.items()}
    with progress("Reading values", total, unit="bytes") as advance:

        def measure(same: object) -> Statistics:
            return _measure(distinct[same], sizes[same] // distinct[same].size, advance)

        found = in_threads(measure, {same: tensor.nbytes for same, tensor in distinct.items()}, threads)
    return {path: found[same] for path, same in paths.items()}


def _without_repeats(tensor: Tensor) -> Tensor:
    if 0 not in tensor._strides or tensor.quantization:
        return tensor
    return tensor[tuple(slice(None) if stride else 0 for stride in tensor._strides)]


def _measure(tensor: Tensor, repeats: int, advance: Advance) -> Statistics:
    found = Statistics()
    is_narrow = "float" in tensor.dtype.name and tensor.dtype.itemsize < 4
    values = max(1, _CHUNK_BYTES // tensor.dtype.itemsize)
    for chunk in stream(tensor, values):
        advance(chunk.nbytes)
        if "complex32" in tensor.dtype_name:
            chunk = chunk["real"].astype(np.float32) + 1j * chunk["imag"].astype(np.float32)
        elif is_narrow:
            ends = _ends_of(chunk)
            chunk = ends if np.isfinite(ends).all() else chunk.astype(np.float32)
        if chunk.dtype.kind not in "biufc" or (
            chunk.dtype.kind == "u" and chunk.dtype.name != tensor.dtype_name
        ):
            found.all_zero &= not chunk.view(np.uint8).any()  # records, and packed bits
        else:
            _add(found, chunk, repeats)
    return found


def _ends_of(floats: Array) -> Array:
    """A few of the values, with the least and the largest among them, and one that is not finite if any is.

    NumPy has vector loops for integers and none for narrow floats, whose bits are a sign and a magnitude.
    """
    signed, unsigned = floats.view(f"i{floats.itemsize}"), floats.view(f"u{floats.itemsize}")
    ends = np.array([signed.max(), signed.min(), unsigned.max().view(signed.dtype)], signed.dtype)
    return ends.view(floats.dtype).astype(np.float32)


def _add(found: Statistics, values: Array, repeats: int) -> None:
    is_complex = values.dtype.kind == "c"
    with np.errstate(invalid="ignore"):
        low, high = (math.nan, math.nan) if is_complex else (values.min(), values.max())
    if math.isfinite(low) and math.isfinite(high):
        found.all_zero &= bool(low == high == 0)
    else:
        finite = values[np.isfinite(values)]
        nan = int(np.count_nonzero(np.isnan(values)))
        found.nan += nan * repeats
        found.inf += (len(values) - len(finite) - nan) * repeats
        found.all_zero &= not values.any()
        if is_complex or not len(finite):
            return
        low, high = finite.min(), finite.max()
    number = float if values.dtype.kind == "f" else int
    found.min = number(low) if found.min is None else min(found.min, number(low))
    found.max = number(high) if found.max is None else max(found.max, number(high))

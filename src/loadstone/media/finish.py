"""Normalise uint8 pixels that are already in a model's layout."""

from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.media import kernel
from loadstone.media.kernel.program import Normalization, Sink
from loadstone.media.pixels import flatten_out, pixel_dtype
from loadstone.tensors.frameworks import Array, import_torch, is_torch_tensor


def finish_pixels(
    pixels: Any,
    normalization: Normalization,
    *,
    dtype: object = "float32",
    patch: int | None = None,
    temporal: int = 1,
    out: Array | None = None,
) -> Any:
    """The floats that the kernel would have written in place of these uint8 `pixels`.

    A torch tensor stays on its device. `pixels` holds tiles of (..., 3, height, width), or with `patch`,
    rows of patches. Rows that span one frame are repeated to span `temporal`. `out` is for NumPy only.
    """
    target = pixel_dtype(dtype if out is None else out.dtype)
    if str(pixels.dtype).removeprefix("torch.") != "uint8" or target == np.uint8:
        raise UsageError(f"Pixels are finished from uint8 to floats, not from {pixels.dtype} to {target}.")
    run, copies, shape = _runs_of(tuple(pixels.shape), patch, temporal)
    if is_torch_tensor(pixels):
        return _finish_tensor(pixels.reshape(-1, 3, 1, run), normalization, target.name, copies).reshape(
            shape
        )
    if out is None:
        out = np.empty(shape, target)
    flat = flatten_out(out, shape)
    if flat.size:
        # To the kernel, each run is one row of an image whose channels lie apart.
        image = pixels.reshape(-1, 3, run).swapaxes(1, 2)
        rows = np.arange(len(image)) * (3 * copies * run)
        sink = Sink(0, flat, 1, run, rows, np.arange(1), copies * run, copies, run)
        kernel.run(image, [], [sink], normalization.constants(), 1)
    return out


def _runs_of(shape: tuple[int, ...], patch: int | None, temporal: int) -> tuple[int, int, tuple[int, ...]]:
    """How many neighbouring values share a channel, how often they repeat, and the result's shape."""
    if patch is None:
        if len(shape) < 3 or shape[-3] != 3 or not shape[-2] * shape[-1]:
            raise UsageError(f"Pixels of the shape {shape} are not tiles. Give (..., 3, height, width).")
        return shape[-2] * shape[-1], 1, shape
    frame = 3 * patch * patch
    if not shape or not shape[-1] or shape[-1] % frame:
        raise UsageError(f"Pixels of the shape {shape} are not rows of {patch}x{patch} patches. Check patch.")
    copies = temporal if shape[-1] == frame else 1
    return shape[-1] // 3, copies, (*shape[:-1], shape[-1] * copies)


def _finish_tensor(runs: Any, normalization: Normalization, dtype: str, copies: int) -> Any:
    torch = import_torch()
    offsets, divisors = torch.from_numpy(normalization.constants()).to(runs.device).reshape(2, 3, 1, 1)
    values = runs.to(torch.float32).sub_(offsets).div_(divisors).to(getattr(torch, dtype))
    return values.expand(-1, -1, copies, -1).contiguous()

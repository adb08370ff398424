"""What the kernel runs: a tree of one-axis passes, and the places where their results go."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from loadstone.errors import UsageError
from loadstone.tensors.frameworks import Array

DTYPES = ("float32", "bfloat16", "float16", "uint8")
"""What the kernel can write, in the order of `Type` in kernel.h."""
MOST_PASSES = 16
PILLOW = "pillow-bicubic"
FILTERS = {"bilinear": 1, "bicubic": 2, "lanczos": 3, PILLOW: 2}
"""The radius of each."""


@cache
def type_number(dtype: np.dtype[Any]) -> int | None:
    """Its place in `DTYPES`. Cached, because NumPy works a dtype's name out anew each time."""
    return DTYPES.index(dtype.name) if dtype.name in DTYPES and dtype.isnative else None


class Pass(NamedTuple):
    """Output i is (2^(precision-1) + the sum over k of weights[i, k] * input[starts[i] + k]) >> precision."""

    vertical: bool
    starts: Array
    """int32, never falling. Every window lies inside the input."""
    weights: Array
    """Of (outputs, taps): int16, or int32 that holds at most 24 bits."""
    precision: int
    source: int = 0
    """The stage that it reads. Stage 0 is the image, and stage k is the result of the kth pass."""

    def cropped(self, start: int, count: int) -> "Pass":
        kept = slice(start, start + count)
        return self._replace(starts=self.starts[kept], weights=self.weights[kept])

    def padded(self, start: int, count: int) -> "Pass":
        """With `count` outputs, of which its own begin at `start`. The others are black."""
        own = np.arange(count) - start
        weights = np.zeros((count, self.weights.shape[1]), self.weights.dtype)
        weights[start : start + len(self.starts)] = self.weights
        return self._replace(starts=self.starts.take(own, mode="clip"), weights=weights)


class Sink(NamedTuple):
    """Where the picture of the stage `after` goes.

    Each channel is cut into runs of `run_height` by `run_width` pixels. A run is stored row by row from
    element `band_offsets[y] + column_offsets[x] + channel * channel_stride` of `out`, and again at each
    multiple of `copy_stride` below `copies`. With `interleaved`, a run holds whole RGB pixels.
    """

    after: int
    out: Array
    """One-dimensional float32, bfloat16, float16 or uint8."""
    run_height: int
    run_width: int
    band_offsets: Array
    column_offsets: Array
    channel_stride: int
    copies: int = 1
    copy_stride: int = 0
    interleaved: bool = False

    @property
    def pixels(self) -> int:
        return len(self.band_offsets) * self.run_height * len(self.column_offsets) * self.run_width


@dataclass(frozen=True)
class Normalization:
    """Level x of a channel becomes (x - mean / rescale) / (std / rescale), in float32."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255
    do_normalize: bool = True
    """Without it, x becomes x * rescale, which rounds in another way than a division does."""

    @cached_property
    def constants(self) -> Array:
        """Three offsets, divisors and factors, rounded as transformers rounds them."""
        values = np.ones((3, 3), np.float32)
        try:
            if self.do_normalize:
                values[0], values[1] = self.mean, self.std
                values[:2] *= np.float32(1 / self.rescale)
            else:
                values[0], values[2] = 0, self.rescale
        except (TypeError, ValueError, ZeroDivisionError):
            values[:] = np.nan
        if not (np.isfinite(values).all() and values[1:].all()):
            raise UsageError(f"{self} cannot be used. Give three finite means and three non-zero stds.")
        return values


def copying_pass(vertical: bool, count: int) -> Pass:
    """One that changes nothing."""
    return Pass(vertical, np.arange(count, dtype=np.int32), np.full((count, 1), 2, np.int16), 1)

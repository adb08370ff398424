"""Take an image through its steps into a model's arrangement, or into plain RGB."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import PIL

from loadstone.errors import UsageError
from loadstone.media import kernel
from loadstone.media.arrangement import PLANES, RGB, Arrangement
from loadstone.media.kernel.program import (
    DTYPES,
    FILTERS,
    MOST_PASSES,
    PILLOW,
    Normalization,
    Pass,
    Sink,
    copying_pass,
)
from loadstone.media.placement import Placement
from loadstone.media.steps import Crop, Pad, Resize, Size, Step, View, size_after
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import Array

__all__ = ["Normalization", "empty_pixels", "pixel_dtype", "transform", "write_views"]

_CACHE_LINE = 64
# From 13 on, Pillow begins with the height where that shrinks much more than the width.
_PILLOW_PICKS_ORDER = int(PIL.__version__.partition(".")[0]) >= 13
_UNCHANGED = Normalization((0, 0, 0), (1, 1, 1), 1)


def pixel_dtype(dtype: object) -> np.dtype[Any]:
    """The NumPy dtype for a name, or for a dtype of NumPy or torch."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise UsageError(f"Pixels cannot be made as {name}. Choose one of {', '.join(DTYPES)}.")
    return BY_NAME[name].numpy


def empty_pixels(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`, but at the start of a cache line, where the kernel writes faster."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def transform(image: Array, steps: Sequence[Step], *, out: Array | None = None, threads: int = 1) -> Array:
    """The image after `steps`, as contiguous uint8 of (height, width, 3)."""
    width, height = size_after(_size_of(image), steps)
    if out is None:
        out = np.empty((max(height, 0), max(width, 0), 3), np.uint8)
    if out.dtype != np.uint8:
        raise UsageError(f"out is {out.dtype}, but an image is uint8. Give a uint8 array.")
    write_views([image], [View(tuple(steps))], [out[None]], RGB, _UNCHANGED, threads=threads)
    return out


def write_views(
    frames: Sequence[Array] | Array,
    views: Sequence[View],
    outs: Sequence[Array],
    arrangement: Arrangement,
    normalization: Normalization,
    *,
    threads: int = 1,
) -> None:
    """Fill each of `outs` with one view of every frame. uint8 is not normalised.

    An array of `outs` may be a slice of a larger one. The last frame repeats to fill its group. Views are
    made together, so that a frame is read once and the resizes that they begin with alike are done once.
    """
    frames = list(frames)
    sources = {_size_of(frame) for frame in frames}
    frames += frames[-1:] * (-len(frames) % arrangement.temporal)
    placements = [
        Placement(out, arrangement, len(frames), _one_size(sources, view), view.tile)
        for view, out in zip(views, outs, strict=True)
    ]
    constants = normalization.constants
    for _, places in groupby(range(len(frames)), lambda at: (at // arrangement.temporal, id(frames[at]))):
        first, *repeats = places
        programs: list[_Program] = []
        for view, placement in zip(views, placements, strict=True):
            image, passes = _compile(frames[first], view.steps, threads)
            if not (programs and programs[-1].has_room(image, passes)):
                programs.append(_Program(image))
            stage = programs[-1].add(passes, placement.size)
            programs[-1].sinks.append(placement.sink(stage, first, 1 + len(repeats)))
        for program in programs:
            kernel.run(program.image, program.passes, program.sinks, constants, threads)


class _Program:
    """The passes of several views of one image, as a tree."""

    def __init__(self, image: Array) -> None:
        self.image = image
        self.passes: list[Pass] = []
        self.sinks: list[Sink] = []

    def has_room(self, image: Array, passes: Sequence[Pass]) -> bool:
        return image is self.image and len(self.passes) + len(passes) < MOST_PASSES

    def add(self, passes: Sequence[Pass], size: Size) -> int:
        """Add those of a chain of passes that are new. The stage at its end is one that has no sink yet."""
        stage = 0
        for new in passes:
            stage = self._find(new, stage) or self._append(new, stage)
        if any(sink.after == stage for sink in self.sinks):
            return self._append(copying_pass(True, size[1]), stage)
        return stage

    def _find(self, new: Pass, source: int) -> int | None:
        known = enumerate(self.passes, 1)
        return next((at for at, old in known if old.source == source and old.weights is new.weights), None)

    def _append(self, new: Pass, source: int) -> int:
        self.passes.append(new._replace(source=source))
        return len(self.passes)


def _one_size(sources: set[Size], view: View) -> Size:
    for source in sources:
        for size, step in zip([source, *((s.width, s.height) for s in view.steps)], view.steps, strict=False):
            _check_step(step, size)
    sizes = {size_after(source, view.steps) for source in sources}
    if len(sizes) != 1:
        raise UsageError(f"The frames must come out at one size, not {sorted(sizes)}. Resize them.")
    return sizes.pop()


def _compile(image: Array, steps: Sequence[Step], threads: int) -> tuple[Array, list[Pass]]:
    """An image and the passes that finish `steps` on it. Padding in a colour is done here."""
    size = _size_of(image)
    passes: list[Pass] = []
    for step in steps:
        if (step.width, step.height) == size:
            continue
        if isinstance(step, Crop):
            image = _crop(image, passes, step)
        elif isinstance(step, Resize):
            passes += _resize_passes(size, step)
        elif not any(step.color):
            _pad_black(size, passes, step)
        else:
            if passes:
                image, passes = _run_to_rgb(image, passes, size, threads), []
            image = _pad(image, step, threads)
        size = step.width, step.height
    return image, passes


def _run_to_rgb(image: Array, passes: list[Pass], size: Size, threads: int) -> Array:
    planes = np.empty((3, size[1], size[0]), np.uint8)
    program = _Program(image)
    sink = Placement(planes[None], PLANES, 1, size, None).sink(program.add(passes, size), 0, 1)
    kernel.run(image, program.passes, [sink], _UNCHANGED.constants, threads)
    return planes.transpose(1, 2, 0)


def _resize_passes(size: Size, step: Resize) -> list[Pass]:
    if step.filter not in FILTERS:
        raise UsageError(f"There is no filter {step.filter!r} here. Choose one of {', '.join(FILTERS)}.")
    axes = [(False, size[0], step.width), (True, size[1], step.height)]
    if (
        step.filter == PILLOW
        and _PILLOW_PICKS_ORDER
        and size[1] - step.height > max(2 * (size[0] - step.width), 0)
    ):
        axes.reverse()
    return [kernel.resize_pass(vertical, old, new, step.filter) for vertical, old, new in axes if old != new]


def _crop(image: Array, passes: list[Pass], crop: Crop) -> Array:
    """Crop the last pass along each axis, or else the image, so that what is cut off is not computed."""
    for vertical, start, count in [(False, crop.left, crop.width), (True, crop.top, crop.height)]:
        along = [at for at, found in enumerate(passes) if found.vertical == vertical]
        if along:
            last = passes[along[-1]] = passes[along[-1]].cropped(start, count)
            if len(along) > 1:
                continue
            # Nor is what no window reaches read.
            start, count = int(last.starts[0]), int(last.starts[-1] - last.starts[0]) + last.weights.shape[1]
            passes[along[-1]] = last._replace(starts=last.starts - start)
        image = image[start : start + count] if vertical else image[:, start : start + count]
    return image


def _pad_black(size: Size, passes: list[Pass], pad: Pad) -> None:
    """Widen the last pass along each axis by outputs with no weights, so that nothing is copied."""
    for vertical, start, count in [(False, pad.left, pad.width), (True, pad.top, pad.height)]:
        along = [at for at, found in enumerate(passes) if found.vertical == vertical]
        if along:
            passes[along[-1]] = passes[along[-1]].padded(start, count)
        elif count != size[vertical]:
            passes.append(copying_pass(vertical, size[vertical]).padded(start, count))


def _pad(image: Array, pad: Pad, threads: int) -> Array:
    width, height = _size_of(image)
    padded = np.empty((pad.height, pad.width, 3), np.uint8)
    padded[:] = np.full((pad.width, 3), pad.color, np.uint8)  # By whole rows, which NumPy copies fast.
    transform(image, [], out=padded[pad.top :, pad.left :][:height, :width], threads=threads)
    return padded


def _size_of(image: Array) -> Size:
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise UsageError(
            f"An array of {image.dtype} {image.shape} is not an RGB image. Give uint8 of (height, width, 3)."
        )
    return image.shape[1], image.shape[0]


def _check_step(step: Step, size: Size) -> None:
    fits = step.width > 0 and step.height > 0
    if not isinstance(step, Resize):
        own = step.width, step.height
        inner, outer = (own, size) if isinstance(step, Crop) else (size, own)
        fits = fits and 0 <= step.left <= outer[0] - inner[0] and 0 <= step.top <= outer[1] - inner[1]
    if not fits:
        raise UsageError(f"{step} does not fit an image of {size[0]}x{size[1]}. Check the sizes.")

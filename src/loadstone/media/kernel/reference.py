"""The kernel in plain NumPy: the oracle for the C code, and the fallback where that was not built."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loadstone.media.kernel.program import Pass, Sink
from loadstone.tensors.frameworks import Array


def run(image: Array, passes: Sequence[Pass], sinks: Sequence[Sink], constants: Array) -> None:
    """Take an image of (height, width, 3) through `passes`, and fill `sinks`."""
    stages = [image]
    for step in passes:
        stages.append(_resample(stages[step.source], step))
    for sink in sinks:
        _store(stages[sink.after], sink, constants)


def _resample(image: Array, step: Pass) -> Array:
    lines = np.ascontiguousarray(image if step.vertical else image.swapaxes(0, 1))
    sums = np.full((len(step.starts), *lines.shape[1:]), 1 << (step.precision - 1), np.int32)
    for tap, weights in enumerate(step.weights.T.astype(np.int32)):
        sums += lines[step.starts + tap] * weights[:, None, None]
    sums >>= step.precision
    result = sums.clip(0, 255, out=sums).astype(np.uint8)
    return result if step.vertical else result.swapaxes(0, 1)


def _store(image: Array, sink: Sink, constants: Array) -> None:
    bands, columns = len(sink.band_offsets), len(sink.column_offsets)
    runs = image.reshape(bands, sink.run_height, columns, sink.run_width, 3).swapaxes(1, 2)
    offsets = sink.band_offsets[:, None] + sink.column_offsets
    if sink.out.dtype != np.uint8:
        levels = (np.arange(256, dtype=np.float32)[:, None] - constants[0]) / constants[1] * constants[2]
        runs = levels.astype(sink.out.dtype)[runs, np.arange(3)]
    for channel in range(1 if sink.interleaved else 3):
        values = (runs if sink.interleaved else runs[..., channel]).reshape(bands, columns, -1)
        windows = sliding_window_view(sink.out, values.shape[2], writeable=True)
        for copy in range(sink.copies):
            windows[offsets + channel * sink.channel_stride + copy * sink.copy_stride] = values


def _bilinear(x: Array) -> Array:
    return np.where(np.abs(x) < 1, 1 - np.abs(x), 0)


def _bicubic(x: Array) -> Array:
    a, x = -0.5, np.abs(x)
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _lanczos(x: Array) -> Array:
    return np.where(np.abs(x) < 3, np.sinc(x) * np.sinc(x / 3), 0)


def resize_weights(inputs: int, outputs: int, radius: int) -> tuple[Array, Array]:
    """Where the window of each output starts, and its weights as (outputs, taps), which add up to 1."""
    curve, scale = (_bilinear, _bicubic, _lanczos)[radius - 1], inputs / outputs
    stretch = max(scale, 1)
    centres = scale * (np.arange(outputs) + 0.5)
    firsts = np.maximum((centres - radius * stretch + 0.5).astype(np.int32), 0)
    ends = np.minimum((centres + radius * stretch + 0.5).astype(np.int32), inputs)
    taps = int((ends - firsts).max())
    # Windows are all as long as the longest, so those at the far edge start early, with zero weights.
    starts = np.minimum(firsts, inputs - taps)
    places = np.arange(taps)[:, None] + starts
    inside = (places >= firsts) & (places < ends)
    weights = np.where(inside, curve((places - centres + 0.5) * (1 / stretch)), 0)
    weights /= weights.cumsum(axis=0)[-1]  # sum() may add in pairs, which rounds differently.
    return starts, np.ascontiguousarray(weights.T)

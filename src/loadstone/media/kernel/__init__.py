"""The pixel kernel: resize, normalise and lay out an image in one pass."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache

import numpy as np

from loadstone.errors import UsageError, warn
from loadstone.media.kernel import reference
from loadstone.media.kernel.program import FILTERS, PILLOW, Pass, Sink, type_number
from loadstone.tensors.frameworks import Array

try:
    from loadstone.media.kernel import _native
except ImportError:
    PATHS: tuple[str, ...] = ("numpy",)
else:
    PATHS = (*_native.paths(), "numpy")

_MOST_PRECISION = 22
# Below this, waking a thread costs more than the pixels that it would take.
_PIXELS_A_THREAD = 1 << 17
# An output this large would only push other data out of the cache, so it is written past the cache.
_STREAMING_BYTES = 4 << 20


def kernel_path() -> str:
    """The code in use: "avx512", "avx2", "portable" or "numpy". LOADSTONE_KERNEL picks another."""
    path = os.environ.get("LOADSTONE_KERNEL") or PATHS[0]
    if path not in PATHS:
        raise UsageError(f"LOADSTONE_KERNEL is {path!r}, which cannot run here. Use {' or '.join(PATHS)}.")
    return path


def run(image: Array, passes: Sequence[Pass], sinks: Sequence[Sink], constants: Array, threads: int) -> None:
    """Take an image of (height, width, 3) through `passes`, and fill `sinks`."""
    if threads < 1:
        raise UsageError(f"threads must be 1 or more, not {threads}.")
    path = kernel_path()
    if path == "numpy":
        if "LOADSTONE_KERNEL" not in os.environ:
            _warn_of_fallback()
        reference.run(image, passes, sinks, constants)
        return
    pixels = max(image.size // 3, *(sink.pixels for sink in sinks))
    parts = max(min(threads, pixels // _PIXELS_A_THREAD), 1)
    arguments = path, image, tuple(map(_native_pass, passes)), tuple(map(_native_sink, sinks)), constants
    _run_parts(lambda part: _native.run(*arguments, part, parts), parts)


@lru_cache(maxsize=128)
def resize_pass(vertical: bool, inputs: int, outputs: int, filter: str) -> Pass:
    """One axis of torchvision's antialiased uint8 resize, or of Pillow's, whose weights have more bits."""
    radius = FILTERS[filter]
    if kernel_path() == "numpy":
        starts, weights = reference.resize_weights(inputs, outputs, radius)
    else:
        starts, room = np.empty(outputs, np.int32), np.empty(2 * (radius * max(inputs, outputs) + outputs))
        weights = room[: outputs * _native.weigh(inputs, radius, starts, room)].reshape(outputs, -1)
    dtype, most = (np.int32, 1 << 31) if filter == PILLOW else (np.int16, 1 << 15)
    largest, precision = float(weights.max()), _MOST_PRECISION
    while int(0.5 + largest * (1 << precision)) >= most:
        precision -= 1
    rounded = weights * (1 << precision) + np.copysign(0.5, weights)
    return Pass(vertical, starts, rounded.astype(dtype), precision)


def unfilter(rows: bytes, out: Array, step: int) -> None:
    """Undo PNG's row filters. `out` starts with the row above. The "numpy" path does not have this."""
    _native.unfilter(rows, out, out.shape[1], step)


def has_mel(fft: int) -> bool:
    """Whether `mel` is built, and takes this length: an even one with no factors but 2 and 5."""
    return kernel_path() != "numpy" and hasattr(_native, "mel") and fft % 2 == 0 and 10**14 % fft == 0


def mel(
    samples: Array,
    window: Array,
    hop: int,
    fft: int,
    filters: tuple[Array, Array],
    takes_magnitude: bool,
    out: Array,
) -> None:
    """Fill (frames, bins). `filters` has each bin's first frequency, and its weights."""
    _native.mel(samples, window, hop, fft, *filters, takes_magnitude, out)


def _native_pass(step: Pass) -> tuple[object, ...]:
    """The vector loops multiply 16 bits, so wider weights go in two parts."""
    if step.weights.dtype != np.int32:
        return (*step, None)
    high, low = (part.astype(np.int16) for part in np.divmod(step.weights, 256))
    return (*step._replace(weights=high), low)


def _native_sink(sink: Sink) -> tuple[object, ...]:
    # A small image may be one of many in a large array.
    streaming = max(sink.out.nbytes, getattr(sink.out.base, "nbytes", 0)) >= _STREAMING_BYTES
    # As bytes, because the buffer protocol has no name for bfloat16.
    return (*sink._replace(out=sink.out.view(np.uint8)), type_number(sink.out.dtype), streaming)


@cache
def _warn_of_fallback() -> None:
    warn(
        "loadstone was installed without its C kernel, so images take a much slower NumPy path. The pixels "
        "are the same. Install a C compiler and then loadstone again, or set LOADSTONE_KERNEL=numpy to "
        "keep it this way."
    )


def _run_parts(work: Callable[[int], None], parts: int) -> None:
    """Call `work` with each number below `parts`, at the same time. The caller's thread takes the first."""
    others = [_pool(os.getpid()).submit(work, part) for part in range(1, parts)]
    try:
        work(0)
    finally:
        if others:
            wait(others)
    for other in others:
        other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked DataLoader worker inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"loadstone-{process}")

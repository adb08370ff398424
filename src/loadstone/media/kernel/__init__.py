"""The pixel kernel: resize, normalise and lay out an image in one pass."""

from collections.abc import Sequence

from loadstone.media.kernel import reference
from loadstone.media.kernel.program import Pass, Sink
from loadstone.tensors.frameworks import Array

Job = tuple[Array, Sequence[Pass], Sequence[Sink]]


def kernel_path() -> str:
    """The code in use: "avx512", "avx2", "portable" or "numpy"."""
    return "numpy"


def run(image: Array, passes: Sequence[Pass], sinks: Sequence[Sink], constants: Array, threads: int) -> None:
    reference.run(image, passes, sinks, constants)

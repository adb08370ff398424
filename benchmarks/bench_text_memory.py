"""The memory of a processor over 100 million tokens of words that never come twice."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import SHARED, Row, peak_memory

CODE = """
import loadstone, numpy
proc, generator, tokens = loadstone.Processor.from_pretrained({folder!r}), numpy.random.default_rng(0), 0
while tokens < {count}:
    letters = generator.integers(ord("a"), ord("z") + 1, (2000, 8), numpy.uint8)
    letters[:, 0] = ord(" ")
    tokens += proc.plan([{{"role": "user", "content": letters.tobytes().decode()}}]).length
"""


def rows(scratch: Path) -> Iterator[Row]:
    folder = str(SHARED / "data/models/qwen3")
    early, late = (peak_memory(CODE.format(folder=folder, count=count)) for count in (2 * 10**7, 10**8))
    yield Row("Peak memory after 20 million tokens of new words, Qwen3", early, "bytes")
    yield Row("The same after 100 million", late, "bytes", at_most=1.1 * early)

"""What a histogram of sample lengths says about a dataset."""

import math
from collections.abc import Mapping

Histogram = Mapping[int, int]
"""How many rows have each length."""


def total_tokens(histogram: Histogram) -> int:
    return sum(length * count for length, count in histogram.items())


def percentile(histogram: Histogram, percent: int) -> int:
    """The least length that `percent` of the rows do not exceed."""
    wanted, seen = sum(histogram.values()) * percent / 100, 0
    for length in sorted(histogram):
        seen += histogram[length]
        if seen >= wanted:
            break
    return length


def bins(histogram: Histogram, count: int) -> list[tuple[int, int, int]]:
    """At most `count` equal ranges: the first and last length of each, and its rows."""
    low, high = min(histogram), max(histogram)
    step = (high - low) // count + 1
    rows = [0] * ((high - low) // step + 1)
    for length, number in histogram.items():
        rows[(length - low) // step] += number
    return [(low + at * step, min(low + (at + 1) * step - 1, high), number) for at, number in enumerate(rows)]


def padding_waste(histogram: Histogram, batch_size: int) -> float:
    """The expected share of padding in shuffled batches, each padded to its longest row."""
    rows = sum(histogram.values())
    drawn = min(batch_size, rows)
    all_batches = math.comb(rows, drawn)
    longest, seen, batches_below = 0.0, 0, 0
    for length in sorted(histogram):
        seen += histogram[length]
        batches = math.comb(seen, drawn)
        longest += length * ((batches - batches_below) / all_batches)
        batches_below = batches
    return max(0.0, 1 - total_tokens(histogram) / rows / longest)

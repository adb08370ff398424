"""Fill rows of a fixed capacity with samples of known lengths.

The search runs on the histogram of lengths, so its cost does not grow with the number of samples.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from loadstone.tensors.frameworks import Array

Pattern = tuple[list[int], int]
"""The lengths in a row, and how many rows have just those."""
Rule = Callable[[list[int], int], int]
"""Picks the next length for a row, from the sorted lengths still left and the room in the row."""

_FULL_ENOUGH = 0.995


def _longest(lengths: list[int], room: int) -> int:
    return lengths[bisect_right(lengths, room) - 1]


def _longest_that_leaves_room(lengths: list[int], room: int) -> int:
    """The longest that fits, unless it leaves a gap that no other samples can close."""
    longest = _longest(lengths, room)
    spare = room - (room - 1) // longest * lengths[0]
    return _longest(lengths, spare) if spare >= lengths[0] else longest


def _even_share(lengths: list[int], room: int) -> int:
    """The length nearest to an equal part of the room. It suits lengths that are much alike."""
    parts = min(round(room / lengths[len(lengths) // 2]), room // lengths[0])
    if parts <= 1:
        return _longest(lengths, room)
    at = bisect_right(lengths, room / parts)
    fitting = [n for n in lengths[at - 1 : at + 1] if n + (parts - 1) * lengths[0] <= room]
    return min(fitting, key=lambda length: abs(length * parts - room))


def _fill(histogram: Mapping[int, int], capacity: int, rule: Rule) -> list[Pattern]:
    left = dict(histogram)
    lengths = sorted(left)

    def take(length: int, count: int) -> None:
        left[length] -= count
        if not left[length]:
            del lengths[bisect_left(lengths, length)]

    patterns = []
    while lengths:
        row, room = [], capacity
        while lengths and room >= lengths[0]:
            row.append(rule(lengths, room))
            take(row[-1], 1)
            room -= row[-1]
        uses = Counter(row)
        repeats = min(left[length] // count for length, count in uses.items())
        if repeats:
            for length, count in uses.items():
                take(length, count * repeats)
        patterns.append((row, repeats + 1))
    return patterns


def count_rows(patterns: list[Pattern]) -> int:
    return sum(rows for _, rows in patterns)


def plan_patterns(histogram: Mapping[int, int], capacity: int) -> list[Pattern]:
    """Rows that hold every length of `histogram`, none of which may exceed `capacity`."""
    tokens = sum(length * count for length, count in histogram.items())
    tries = []
    for rule in (_longest, _even_share, _longest_that_leaves_room):
        tries.append(_fill(histogram, capacity, rule))
        if tokens >= _FULL_ENOUGH * capacity * count_rows(tries[-1]):
            break
    return min(tries, key=count_rows)


def plan_slots(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """The length of each slot, row after row, and where each row starts."""
    values, counts = np.unique(lengths, return_counts=True)
    patterns = plan_patterns(dict(zip(values.tolist(), counts.tolist(), strict=True)), capacity)
    slots = np.array([length for row, rows in patterns for length in row * rows])
    sizes = np.repeat([len(row) for row, _ in patterns], [rows for _, rows in patterns])
    return slots, np.concatenate([[0], np.cumsum(sizes)])


def rows_for_any_draw(lengths: Array, rows: int, capacity: int) -> int:
    """Enough rows for these samples, which take `rows` now, when a transform draws them again.

    A sample's share of a row varies between draws by no more than the shares vary between samples. The
    margin is five standard deviations of the difference between two draws, and more for the gaps.
    """
    spread = (1 / (capacity // np.maximum(lengths, 1))).std()
    return min(len(lengths), rows + math.ceil(5 * spread * math.sqrt(2 * len(lengths)) + math.sqrt(rows)))


def split_rows(starts: Array, rows: int) -> Array:
    """Cut the rows with the most samples in two, until there are `rows`."""
    while (missing := rows + 1 - len(starts)) > 0:
        counts = np.diff(starts)
        cut = np.argsort(-counts, kind="stable")[:missing]
        starts = np.union1d(starts, starts[cut] + counts[cut] // 2)
    return starts


def deal(lengths: Array, slots: Array, order: Array) -> Array:
    """The sample in each slot. Samples of one length take its slots in `order`."""
    members = np.empty(len(lengths), np.int64)
    members[np.argsort(slots, kind="stable")] = order[np.argsort(lengths[order], kind="stable")]
    return members

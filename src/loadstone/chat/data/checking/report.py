"""What `check` has found."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from loadstone.arguments import whole_number
from loadstone.chat.data.packing.binpack import count_rows, plan_patterns
from loadstone.chat.data.problems import Problem, shareable_text
from loadstone.chat.plan import Plan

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


EXAMPLES = 5
_MOST_RATES = 6
_HOUR = 3_600_000
_SAMPLES_IN_A_ROW = 8  # for the estimate of packing, when no max_length is given
_MOST_IGNORED_KEYS = 1000  # rows that are keyed by their ids would fill the memory
_PERCENTILES = {"min": 0, "p25": 25, "median": 50, "p75": 75, "p90": 90, "p99": 99, "max": 100}


@dataclass
class RowWarning:
    """The rows that are valid, and suspect for one cause."""

    cause: str
    advice: str
    rows: "array[int]" = field(default_factory=lambda: array("q"), repr=False)
    """The index of each, in order."""
    examples: list[Problem] = field(default_factory=list)
    """The first few, with their lines and what was found."""

    def as_json(self) -> dict[str, Any]:
        examples = [example.as_json() for example in self.examples]
        return {"cause": self.cause, "advice": self.advice, "rows": self.rows.tolist(), "examples": examples}


@dataclass
class CheckReport:
    """The bad rows, the suspect ones, and totals over all that are not bad."""

    rows: int = 0
    """How many were read, good or bad."""
    problems: list[Problem] = field(default_factory=list)
    """The bad ones."""
    lengths: Counter[int] = field(default_factory=Counter)
    """How many good rows have each length."""
    counts: Counter[str] = field(default_factory=Counter)
    """Of "images", "videos" and "audios", of each kind of token, and of rows "shortened" to fit."""
    max_length: int | None = None
    ignored: Counter[str] = field(default_factory=Counter, compare=False)
    """How many rows have a value under each key that is neither read nor kept."""
    warnings: list[RowWarning] = field(default_factory=list, compare=False)
    """One for each cause, in the order in which they first occur."""
    schema: dict[str, str] = field(default_factory=dict, compare=False)
    """What each column is read as, or why it is not."""
    refusal: str | None = field(default=None, compare=False)
    """The error that `ChatDataset` raises for these rows, if it would not open them."""
    milliseconds: Counter[int] = field(default_factory=Counter)
    """How much sound there is at each sampling rate of the sources."""
    folders: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Where the data and its media lie. `summary` gives paths from there."""

    def shareable(self, text: str) -> str:
        """Return `text` without credentials and absolute paths."""
        return shareable_text(text, self.folders)

    def count(self, plans: list[Plan]) -> None:
        """A pair's lengths and tokens are those of both sides, and its media count once."""
        counts = self.counts
        for plan in plans:
            self.lengths[plan.length] += 1
            counts["text"] += plan.text_tokens if plan.media else plan.length
            if plan.media:
                counts["vision"] += plan.vision_tokens
                counts["audio"] += plan.audio_tokens
            counts["supervised"] += plan.supervised_tokens
        counts["shortened"] += any(plan.cut_tokens or plan.dropped_messages or plan.shrunk for plan in plans)
        for medium in plans[0].media:
            counts[f"{medium.kind}s"] += 1
            if sound := medium._sound:
                self.milliseconds[sound.source_rate] += round(1000 * sound.seconds)

    def warn(self, cause: str, advice: str, rows: Iterable[int], examples: list[Problem]) -> None:
        warning = next((warning for warning in self.warnings if warning.cause == cause), None)
        if warning is None:
            self.warnings.append(warning := RowWarning(cause, advice))
        warning.rows.extend(rows)
        warning.examples += examples[: EXAMPLES - len(warning.examples)]

    def add(self, part: "CheckReport") -> None:
        """Take in the report on the next rows."""
        self.rows += part.rows
        self.problems += part.problems
        self.lengths.update(part.lengths)
        self.counts.update(part.counts)
        self.milliseconds.update(part.milliseconds)
        for key, count in part.ignored.items():
            is_listed = key in self.ignored or len(self.ignored) < _MOST_IGNORED_KEYS
            self.ignored[key if is_listed else "(other keys)"] += count
        for warning in part.warnings:
            self.warn(warning.cause, warning.advice, warning.rows, warning.examples)

    def summary(self, *, batch_size: int = 8) -> dict[str, Any]:
        """Return the report as JSON-ready data, without credentials and absolute paths.

        Padding is estimated for batches of `batch_size`.
        """
        warnings = [replace(each, examples=self._shared(each.examples)) for each in self.warnings]
        return self.totals(batch_size=batch_size) | {
            "schema": {self.shareable(name): role for name, role in self.schema.items()},
            "ignored_keys": {self.shareable(name): count for name, count in self.ignored.most_common()},
            "warnings": [warning.as_json() for warning in warnings],
            "problems": [problem.as_json() for problem in self._shared(self.problems)],
        }

    def _shared(self, problems: list[Problem]) -> list[Problem]:
        return [problem.shareable(self.folders) for problem in problems]

    def totals(self, *, batch_size: int = 8) -> dict[str, Any]:
        """Return `summary` without its lists. Padding is estimated for batches of `batch_size`."""
        batch_size = whole_number("batch_size", batch_size)
        good = self.rows - len(self.problems)
        kinds = ["text", "vision", *["audio"] * bool(self.counts["audio"]), "supervised"]
        return {
            "rows": self.rows,
            "good_rows": good,
            "bad_rows": len(self.problems),
            "shortened_rows": self.counts["shortened"],
            "images": self.counts["images"],
            "videos": self.counts["videos"],
            "audios": self.counts["audios"],
            "audio_hours": self.milliseconds.total() / _HOUR,
            "audio_hours_by_rate": {str(rate): own / _HOUR for rate, own in self.milliseconds.most_common()},
            "tokens": {
                "total": total_tokens(self.lengths),
                **{kind: self.counts[kind] for kind in kinds},
            },
            "lengths": self._distribution() if good else None,
            "waste": self._waste(batch_size) if good else None,
            "refusal": self.refusal and self.shareable(self.refusal),
        }

    def _distribution(self) -> dict[str, float]:
        points = {name: percentile(self.lengths, percent) for name, percent in _PERCENTILES.items()}
        return {**points, "mean": total_tokens(self.lengths) / self.lengths.total()}

    def _waste(self, batch_size: int) -> dict[str, float]:
        max_length = self.max_length or max(self.lengths)
        roomy = max(max_length, _SAMPLES_IN_A_ROW * percentile(self.lengths, 50))
        row_length = self.max_length or 1 << (roomy - 1).bit_length()
        tokens, packed = (
            total_tokens(self.lengths),
            count_rows(plan_patterns(self.lengths, row_length)),
        )
        return {
            "batch_size": batch_size,
            "max_length": max_length,
            "padded_to_longest": padding_waste(self.lengths, batch_size),
            "padded_to_max_length": 1 - tokens / (self.lengths.total() * max_length),
            "packed": 1 - tokens / (packed * row_length),
            "packed_length": row_length,
            "packed_rows": packed,
        }


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{hours * 60:.1f} minutes" if hours * 60 >= 1 else f"{hours * 3600:.1f} seconds"


def describe_media(totals: dict[str, Any]) -> str:
    counts = [(totals["images"], "image"), (totals["videos"], "video"), (totals["audios"], "recording")]
    *others, last = [f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in counts if n or noun != "recording"]
    rates = [
        f"{_duration(hours)} at {int(rate):,} Hz" for rate, hours in totals["audio_hours_by_rate"].items()
    ]
    total = f"{_duration(totals['audio_hours'])}, with " * (len(rates) > 1)
    sound = f". Sound: {total}{', '.join(rates[:_MOST_RATES])}" if rates else ""
    return f"{', '.join(others)} and {last}{sound}"


def describe_waste(waste: dict[str, Any]) -> list[tuple[str, float]]:
    """Each way to batch, and the share of tokens that it wastes."""
    rows = f"{waste['packed_rows']:,} row{'s' * (waste['packed_rows'] != 1)}"
    return [
        (f"padded to {waste['max_length']:,}", waste["padded_to_max_length"]),
        (f"padded to the longest of {waste['batch_size']:,}", waste["padded_to_longest"]),
        (f"packed into {rows} of {waste['packed_length']:,}", waste["packed"]),
    ]

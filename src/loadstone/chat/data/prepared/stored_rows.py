"""An example as one row of a shard, and back. docs/preparing.md describes each form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadstone.chat.errors import RowError
from loadstone.chat.examples import Example
from loadstone.chat.messages.rows import SAMPLE
from loadstone.chat.plan import Plan
from loadstone.chat.resized import Resized
from loadstone.chat.text.prompt import IGNORED
from loadstone.errors import UsageError
from loadstone.media.steps import Size
from loadstone.tensors.frameworks import Array

_MEDIUM_FIELDS = ("kind", "source_size", "size", "tokens", "frames")
_PLAN_FIELDS = ("cut_tokens", "dropped_messages", "shrunk")


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise RowError(
            "a kept column, the reference or a key of a turn holds a value that is no JSON data, and "
            "cannot be stored. Ignore it with columns={KEY: None} (--column KEY=)."
        ) from error


def extras_of(kept: Mapping[str, Any], reference: Any) -> dict[str, Any]:
    return ({"kept": kept} if kept else {}) | ({} if reference is None else {"reference": reference})


def joined(example: Example) -> Resized:
    """The tokens of the sides end to end, and each array of pixels once."""
    sides, extras = example.sides, extras_of(example.kept, example.reference)
    if SAMPLE in sides:
        sample = sides[SAMPLE]
        described = f"{sample.description[:-1]},{as_json(extras)[1:]}" if extras else sample.description
        return Resized(sample.input_ids, sample.labels, sample.pixels, described)
    arrays = {id(pixels): pixels for side in sides.values() for pixels in side.pixels}
    described_sides = {
        name: {
            "length": len(side.input_ids),
            "pixels": [list(arrays).index(id(pixels)) for pixels in side.pixels],
            **json.loads(side.description),
        }
        for name, side in sides.items()
    }
    return Resized(
        np.concatenate([side.input_ids for side in sides.values()]),
        np.concatenate([side.labels for side in sides.values() if side.labels is not None]),
        tuple(arrays.values()),
        as_json({"sides": described_sides, **extras}),
    )


def parted(row: Resized) -> Example:
    """The inverse of `joined`. The row may have been read without its pixels."""
    described = json.loads(row.description)
    sides, start = ({} if "sides" in described else {SAMPLE: row}), 0
    for name, side in described.get("sides", {}).items():
        tokens = slice(start, start := start + side["length"])
        pixels = tuple(row.pixels[at] for at in side["pixels"]) if row.pixels else ()
        labels = None if row.labels is None else row.labels[tokens]
        sides[name] = Resized(row.input_ids[tokens], labels, pixels, json.dumps(side))
    return Example(sides, described.get("kept", {}), described.get("reference"))


def notes_on(plans: Mapping[str, Plan]) -> bytes:
    """What a plan says that its tokens do not. Most rows of text have nothing to say."""
    if not any(p.media or p.cut_tokens or p.dropped_messages or p.shrunk for p in plans.values()):
        return b""
    notes = [
        [
            [[getattr(m, name) for name in _MEDIUM_FIELDS] for m in plan.media],
            *(getattr(plan, n) for n in _PLAN_FIELDS),
        ]
        for plan in plans.values()
    ]
    return as_json(notes).encode()


@dataclass(frozen=True)
class StoredMedium:
    kind: str
    source_size: Size
    size: Size
    tokens: int
    frames: int


class StoredPlan:
    """The attributes of a `Plan` that a prepared row keeps. It cannot be built."""

    def __init__(self, side: Resized, notes: list[Any] | None) -> None:
        self.input_ids: Array = side.input_ids
        self.labels, self.length, self._notes = side.labels, len(side.input_ids), notes
        self.supervised_tokens = 0 if side.labels is None else int(np.count_nonzero(side.labels != IGNORED))

    def _note(self, at: int) -> Any:
        if self._notes is None:
            raise UsageError(
                "This folder is from loadstone 0.1.0, and its plans have only input_ids, labels, length "
                "and supervised_tokens. Prepare it again for the rest."
            )
        return self._notes[at]

    @property
    def media(self) -> tuple[StoredMedium, ...]:
        return tuple(StoredMedium(kind, (*a,), (*b,), *rest) for kind, a, b, *rest in self._note(0))

    @property
    def vision_tokens(self) -> int:
        return sum(medium.tokens for medium in self.media)

    @property
    def text_tokens(self) -> int:
        return self.length - self.vision_tokens

    @property
    def cut_tokens(self) -> int:
        return int(self._note(1))

    @property
    def dropped_messages(self) -> int:
        return int(self._note(2))

    @property
    def shrunk(self) -> bool:
        return bool(self._note(3))


def stored_plans(example: Example, notes: bytes | None) -> dict[str, StoredPlan]:
    count = len(example.sides)
    each = [None] * count if notes is None else json.loads(notes) if notes else [[[], 0, 0, False]] * count
    return {
        name: StoredPlan(side, own) for (name, side), own in zip(example.sides.items(), each, strict=True)
    }

"""Learn how a processor joins each of its arrays into a batch, from batches that it makes itself."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadstone.chat.families.outputs import Concatenate, Join, Output, PerToken, Placement, Stack
from loadstone.errors import UsageError
from loadstone.tensors.frameworks import Array

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Example:
    """Samples, each made as a batch of one, and the processor's batch of them, padded on the left."""

    samples: Sequence[Arrays]
    batch: Arrays
    has_audio: bool = False

    @property
    def is_masked(self) -> bool:
        """Whether it has a mask or lengths for its features, so that the model passes over their padding."""
        return self.has_audio and any(re.search("mask|length|size|_lens", key) for key in self.batch)


@dataclass(frozen=True, eq=False)
class Padded:
    """A rule whose padding is not zero."""

    rule: Placement
    fill: Array

    def __call__(self, arrays: Sequence[Array | None]) -> Array:
        present = [array for array in arrays if array is not None]
        shape, indices = self.rule.place([None if array is None else array.shape for array in arrays])
        joined = np.full(shape, self.fill, present[0].dtype)
        for index, array in zip(indices, present, strict=True):
            joined[index] = array
        return joined


@dataclass(frozen=True)
class Unknown:
    """For an array that no rule joins as the processor does."""

    key: str

    def __call__(self, arrays: Sequence[Array | None]) -> Array:
        if len(arrays) > 1 or arrays[0] is None:
            raise UsageError(
                f"It is not known how this model's processor joins the {self.key} of several samples. "
                "Use a batch size of 1."
            )
        return arrays[0]


def learn_outputs(singles: Sequence[Arrays], examples: Sequence[Example]) -> dict[str, Output]:
    """`singles` are batches of one, of several lengths."""
    outputs = {}
    for key in dict.fromkeys(key for single in singles for key in single if key != "input_ids"):
        having = [single for single in singles if key in single]
        first = having[0][key]
        is_pixels = first.dtype.kind == "f" and first.ndim > 1 and ("pixel" in key or "patches" in key)
        join = _per_token(key, having, examples) or _join(key, examples)
        outputs[key] = Output(None if is_pixels and "mask" not in key else first.dtype, join)
    return outputs


def without_batch_axis(array: Array, join: Any) -> Array:
    """A sample's array, from that of a batch of one."""
    if isinstance(join, PerToken):
        return array.squeeze(join.axis)
    return array.squeeze(0) if isinstance(join.rule if isinstance(join, Padded) else join, Stack) else array


def _per_token(key: str, singles: Sequence[Arrays], examples: Sequence[Example]) -> PerToken | None:
    for axis in (0, 1):
        if all(single[key].shape[axis : axis + 2] == single["input_ids"].shape for single in singles):
            relevant = [example for example in examples if key in example.batch]
            if all(own.batch[key].shape[axis : axis + 2] == own.batch["input_ids"].shape for own in relevant):
                return PerToken(
                    next((fill for own in relevant for fill in _padding_in(own, key, axis)), 0), axis
                )
    return None


def _padding_in(example: Example, key: str, axis: int) -> Iterator[int]:
    """What the array holds where a row's ids are padded."""
    for row, sample in enumerate(example.samples):
        if sample["input_ids"].shape[1] < example.batch["input_ids"].shape[1]:
            yield int(example.batch[key].take(row, axis).flat[0])


def _join(key: str, examples: Sequence[Example]) -> Join:
    """The first rule that gives every example."""
    relevant = [example for example in examples if key in example.batch]
    for join in _candidates([example.batch[key] for example in relevant]) if relevant else ():
        if all(_gives(join, key, example) for example in relevant):
            return join
    return Unknown(key)


def _candidates(batches: Sequence[Array]) -> Iterator[Join]:
    # An entry for each sample comes first, because a sample without media must keep its place.
    padding: list[Placement] = [Stack(), Concatenate(pad=True)]
    yield from (padding[0], *map(Concatenate, range(batches[0].ndim)), padding[1])
    # Each example's first sample has the fewest media, so the end of its entry is padding.
    ends = [batch[0, -1] for batch in batches if batch.ndim > 1 and batch[0, -1].size <= 64]
    for fill in (np.array(-1), np.array(1), *ends):
        yield from (Padded(rule, fill) for rule in padding)


def _gives(join: Join, key: str, example: Example) -> bool:
    # A processor may add a mask only where it pads, which no sample can then supply.
    if example.batch.keys() - {name for own in example.samples for name in own}:
        return False
    try:
        arrays = [without_batch_axis(own[key], join) if key in own else None for own in example.samples]
        joined, expected = join(arrays), example.batch[key]
    except (ValueError, IndexError, OverflowError):
        return False
    if not (example.is_masked and joined.shape == expected.shape):
        return np.array_equal(joined, expected)
    # A processor pads a clip with silence. So where this batch has zeros, its batch has the features of
    # silence, and its mask may take in a frame or two of them.
    is_features, real = joined.ndim > 2 or joined.dtype.kind == "f", joined != 0
    agree = np.allclose(joined[real], expected[real], rtol=0, atol=1e-4)
    return bool(agree and (is_features or np.mean(joined == expected) > 0.98))

"""Several datasets or streams as one."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, overload

import numpy as np

from loadstone.arguments import whole_number
from loadstone.chat.data.stream import ChatStream
from loadstone.chat.data.views import BaseChatDataset, View
from loadstone.errors import LimitError, MismatchError, UsageError
from loadstone.loading import permutation
from loadstone.tensors.frameworks import Array

_LARGEST_MIX = 10**9

Weights = Iterable[float] | None


@overload
def mix(datasets: Iterable[BaseChatDataset], *, weights: Weights = None, seed: int = 0) -> View: ...
@overload
def mix(datasets: Iterable[ChatStream], *, weights: Weights = None, seed: int = 0) -> ChatStream: ...
def mix(datasets: Iterable[Any], *, weights: Weights = None, seed: int = 0) -> View | ChatStream:
    """Return a view of the rows of several `datasets`, shuffled by `seed`, or a stream of several streams.

    Without `weights` it has each row once. With them, each dataset has that share of the mix, which is just
    long enough to hold every row: those of the others repeat, as evenly as they can. A weight of 0 leaves a
    dataset out. Raises `MismatchError` unless all have the same processor and task.
    """
    is_one = isinstance(datasets, BaseChatDataset | ChatStream) or not isinstance(datasets, Iterable)
    parts = [] if is_one else list(datasets)
    if not parts or not any(
        all(isinstance(part, kind) for part in parts) for kind in (BaseChatDataset, ChatStream)
    ):
        raise UsageError(
            "mix takes a list of ChatDatasets, PreparedDatasets and views, or a list of ChatStreams. "
            "Pack after mixing."
        )
    for number, part in enumerate(parts):
        if len({(each.processor.fingerprint, each.task, each.train) for each in (part, parts[0])}) > 1:
            raise MismatchError(
                f"datasets[{number}] has another processor, task or train than datasets[0]. Open them alike."
            )
    seed, shares = (
        whole_number("seed", seed, least=0),
        None if weights is None else _shares(weights, len(parts)),
    )
    if isinstance(parts[0], ChatStream):
        return ChatStream.mixed(parts, None if shares is None else shares.tolist(), seed)
    sizes = np.array([len(part) for part in parts])
    counts = sizes if shares is None else _weighted_counts(sizes, shares)
    rows = []
    for number, (start, size, count) in enumerate(
        zip(np.cumsum(sizes) - sizes, sizes.tolist(), counts, strict=True)
    ):
        rows.append(start + np.resize(permutation(size, seed=seed, epoch=1 + number), count))
    joined = np.concatenate(rows).astype(np.int64)
    return View(parts, joined[permutation(len(joined), seed=seed, epoch=0)])


def _shares(weights: Iterable[float], count: int) -> Array:
    given = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, Mapping) else []
    if (
        len(given) != count
        or not all(isinstance(w, Real) and 0 <= float(w) < np.inf for w in given)
        or not any(given)
    ):
        raise UsageError(f"weights must be {count} numbers of 0 or more, not all 0, and not {weights!r:.60}.")
    return np.asarray(np.array(given, float) / sum(given))


def _weighted_counts(sizes: Array, shares: Array) -> Array:
    if len(empty := np.flatnonzero((sizes == 0) & (shares > 0))):
        raise UsageError(f"datasets[{empty[0]}] has no rows to fill its share with. Give it a weight of 0.")
    total = (sizes[shares > 0] / shares[shares > 0]).max()
    if total > _LARGEST_MIX:
        raise LimitError(
            f"With these weights, a mix that holds every row has {total:,.0f}. "
            "Raise the smallest weight, or select a part of that dataset."
        )
    counts: Array = np.rint(total * shares).astype(np.int64)
    return counts

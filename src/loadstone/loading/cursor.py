"""Where a loader or a sampler stands in its data, and how a pass moves it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from loadstone.distributed import ALONE, Ranks, chosen_ranks, current_ranks
from loadstone.errors import MismatchError, UsageError, warn
from loadstone.io.stored_formats import Count, StoredFormat
from loadstone.loading.epochs import Epochs
from loadstone.loading.fingerprint import declares_fingerprint, fingerprint_of
from loadstone.loading.order import Indices, Split, permutation

T = TypeVar("T")

_INDICES_AT_ONCE = 4096
_FORMAT = StoredFormat(
    "loadstone-loader",
    1,
    refusal="this is not a loader state. Pass the dict that state_dict() returned.",
    repair="Restore an earlier save.",
)
_WHERE = "The saved state"


@dataclass(frozen=True, kw_only=True)
class State:
    """The saved form of a position."""

    fingerprint: str | None
    length: Count
    shuffle: bool
    seed: int
    epoch: Count
    position: Count
    """How many samples of this epoch's order all ranks together have been given."""

    def as_json(self) -> dict[str, Any]:
        return _FORMAT.stamped(vars(self))


def parse_state(saved: object) -> State:
    state = _FORMAT.checked(saved, State, _WHERE)
    if state.position > state.length:
        raise _FORMAT.damaged(_WHERE, f"it is at position {state.position} of {state.length}")
    return state


@dataclass(frozen=True)
class Pass:
    """One rank's share of what is left of an epoch."""

    dataset: Any
    positions: range
    """Those past the dataset's end are padding, and start again from 0."""
    order: Indices | None
    """The sample at each position, unless that is the position itself."""
    epoch: int
    start: int
    stride: int
    """The samples that all ranks together take in one step."""
    steps: int
    restores: int
    """How many states the cursor had loaded when this pass began."""

    def batches(self, size: int) -> Iterator[Indices]:
        """The indices of the samples, made as they are needed."""
        at_once = size * max(_INDICES_AT_ONCE // size, 1)
        for first in range(0, len(self.positions), at_once):
            part = self.positions[first : first + at_once]
            indices = np.arange(part.start, part.stop, part.step, dtype=np.int64) % len(self.dataset)
            indices = indices if self.order is None else self.order[indices]
            yield from (indices[at : at + size] for at in range(0, len(indices), size))


@dataclass(kw_only=True)
class Cursor(Epochs[int]):
    arranges: bool
    """Whether samples are fetched from the dataset that `begin` gives, which can then differ by epoch."""

    def __post_init__(self) -> None:
        if not hasattr(self.dataset, "__len__") or not hasattr(self.dataset, "__getitem__"):
            raise UsageError(
                f"A {type(self.dataset).__name__} is not an indexable dataset. "
                "Pass an object with __len__ and __getitem__."
            )
        if isinstance(self.dataset, dict) and self.dataset and 0 not in self.dataset:
            raise UsageError(
                f"This {type(self.dataset).__name__} has keys such as {next(iter(self.dataset))!r:.60}, "
                "and not the numbers of samples. Pass one split of it, or a list with a dict for each sample."
            )
        # A guess is made now, before use can change what the dataset holds.
        self._fingerprint = None if declares_fingerprint(self.dataset) else fingerprint_of(self.dataset)
        self._arrangement: tuple[tuple[int, int], Any] | None = None
        self._warned_of_steps = False
        super().__post_init__()
        self._warn_of_unequal_steps(chosen_ranks(self.rank, self.world_size))

    def _move(self, epoch: int, start: int | None = None) -> None:
        super()._move(epoch, start)
        self._position = start or 0

    def _split(self, ranks: Ranks) -> Split:
        return Split(ranks.world_size, self.batch_size, self.uneven, self.drop_last)

    def _dataset_of(self, seed: int, epoch: int) -> Any:
        if self._arrangement is None or self._arrangement[0] != (seed, epoch):
            dataset = self.dataset
            if self.arranges and hasattr(dataset, "in_epoch"):
                dataset = dataset.in_epoch(epoch, seed=seed)
            if self._has_own_order:
                dataset = dataset.arranged(seed=seed, epoch=epoch, shuffle=self.shuffle)
            self._arrangement = (seed, epoch), dataset
        return self._arrangement[1]

    @property
    def _has_own_order(self) -> bool:
        return self.arranges and hasattr(self.dataset, "arranged")

    def _length(self) -> int:
        return len(self._dataset_of(self.seed, self.epoch))

    def steps_in_epoch(self, *, sharded: bool = True) -> int:
        ranks = self.ranks() if sharded else ALONE
        return self._split(ranks).steps(ranks.rank, 0, self._length())

    def _warn_of_unequal_steps(self, ranks: Ranks) -> None:
        split = self._split(ranks)
        if self._warned_of_steps or split.world_size == 1:
            return
        most, least = (
            split.steps(rank, self._start or 0, self._length()) for rank in (0, split.world_size - 1)
        )
        if most != least and current_ranks().world_size > 1:
            self._warned_of_steps = True
            unit = "samples" if self.batch_size == 1 else "steps"
            warn(
                f"The {split.world_size} ranks get unequal numbers of {unit} ({most:,} and {least:,}), and "
                'unequal steps hang distributed training. Pass uneven="pad" or uneven="drop" for training. '
                "Exact shards suit a loop that does not synchronise at each step."
            )

    def begin(self, *, sharded: bool = True) -> Pass:
        ranks = self.ranks() if sharded else ALONE
        self._begin_pass()
        start = self._start or 0
        dataset = self._dataset_of(self.seed, self.epoch)
        split, length = self._split(ranks), len(dataset)
        shuffles = self.shuffle and not self._has_own_order
        self._warn_of_unequal_steps(ranks)
        return Pass(
            dataset=dataset,
            positions=split.positions(ranks.rank, start, length),
            order=permutation(length, seed=self.seed, epoch=self.epoch) if shuffles else None,
            epoch=self.epoch,
            start=start,
            stride=split.world_size * self.batch_size,
            steps=split.steps(ranks.rank, start, length),
            restores=self._restores,
        )

    def deliver(self, run: Pass, items: Iterator[T]) -> Iterator[T]:
        """Yield one item a step, counting it only as it is handed over."""
        for step, item in enumerate(items, 1):
            self.reach(run, step, batches=step)
            yield item
        self.finish(run)

    def reach(self, run: Pass, step: int, *, batches: int) -> None:
        """The loop has received `step` steps of `run`, as that many `batches`."""
        self._check_current(run.restores)
        # All is written, because a nested pass over the same loader may have moved it.
        self.epoch, self._start = run.epoch, run.start
        self._position = min(run.start + step * run.stride, len(run.dataset))
        self._delivered_batches = batches
        self._spent = step == run.steps

    def finish(self, run: Pass) -> None:
        self._end_pass(run.epoch, run.restores)

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = fingerprint_of(self.dataset)
        return self._fingerprint

    def state_dict(self) -> dict[str, Any]:
        return State(
            fingerprint=self.fingerprint(),
            length=self._length(),
            shuffle=self.shuffle,
            seed=self.seed,
            epoch=self.epoch,
            position=self._position,
        ).as_json()

    def load_state_dict(self, saved: object) -> None:
        state = parse_state(saved)
        self._check_shuffle(state.shuffle)
        length = len(self._dataset_of(state.seed, state.epoch))
        if state.length != length:
            raise MismatchError(
                f"The state is from other data: it had {state.length:,} samples, and this dataset has "
                f"{length:,}. Load the same data, or start the loader afresh."
            )
        self._restore(state.fingerprint, state.seed, state.epoch, state.position)


class Resumable:
    """What a `Loader` and a `Sampler` share."""

    _cursor: Epochs[Any]

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one that the next pass begins."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        return self._cursor.steps_in_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position restored in that same epoch is kept."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last step handed over, as small JSON. It is equal on every rank."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the epoch in `state`, with its seed.

        The world size and the batch size may have changed. Raises `MismatchError` for a state from other
        data, or with another `shuffle`.
        """
        self._cursor.load_state_dict(state)

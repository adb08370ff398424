"""Where a loader or a sampler stands in its data, and how a pass moves it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import numpy as np

from loadstone.arguments import check_choice, whole_number
from loadstone.distributed import ALONE, Ranks, chosen_ranks, current_ranks
from loadstone.errors import MismatchError, UsageError, warn
from loadstone.loading.fingerprint import declares_fingerprint, fingerprint_of
from loadstone.loading.order import Indices, Split, Uneven, permutation
from loadstone.loading.state import State, parse_state

T = TypeVar("T")

_INDICES_AT_ONCE = 4096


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
class Cursor:
    dataset: Any
    batch_size: int
    shuffle: bool
    seed: int
    rank: int | None
    world_size: int | None
    uneven: Uneven
    drop_last: bool
    arranges: bool
    """Whether the dataset's own `arranged` method gives each epoch its order."""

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
        check_choice("uneven", self.uneven, get_args(Uneven))
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.seed = whole_number("seed", self.seed, least=-(2**63))
        # A guess is made now, before use can change what the dataset holds.
        self._fingerprint = None if declares_fingerprint(self.dataset) else fingerprint_of(self.dataset)
        self._arrangement: tuple[tuple[int, int], Any] | None = None
        self._warned_of_steps = False
        self._restores = 0
        self._has_looked = False
        self._move(0, 0)
        self._warn_of_unequal_steps(chosen_ranks(self.rank, self.world_size))

    def _move(self, epoch: int, start: int) -> None:
        self.epoch = epoch
        self._start = self._position = start
        self._spent = False
        self._delivered_batches = 0

    def ranks(self) -> Ranks:
        # Asked anew each time, because a job may join its process group after it makes its loaders.
        ranks = chosen_ranks(self.rank, self.world_size)
        if self.rank is None and self.world_size is None and ranks.world_size > 1 and _are_separate_tasks():
            raise UsageError(
                f"srun started {ranks.world_size} tasks, and no process group says that they are one job. "
                f"Pass world_size={ranks.world_size} to give each a shard, or world_size=1 to give each all "
                "the data. Or call torch.distributed.init_process_group() first."
            )
        return ranks

    def _split(self, ranks: Ranks) -> Split:
        return Split(ranks.world_size, self.batch_size, self.uneven, self.drop_last)

    def _dataset_of(self, seed: int, epoch: int) -> Any:
        if not self.arranges:
            return self.dataset
        if self._arrangement is None or self._arrangement[0] != (seed, epoch):
            arranged = self.dataset.arranged(seed=seed, epoch=epoch, shuffle=self.shuffle)
            self._arrangement = (seed, epoch), arranged
        return self._arrangement[1]

    def _length(self) -> int:
        return len(self._dataset_of(self.seed, self.epoch))

    def steps_in_epoch(self, *, sharded: bool = True) -> int:
        ranks = self.ranks() if sharded else ALONE
        return self._split(ranks).steps(ranks.rank, 0, self._length())

    def _warn_of_unequal_steps(self, ranks: Ranks) -> None:
        split = self._split(ranks)
        if self._warned_of_steps or split.world_size == 1:
            return
        most, least = (split.steps(rank, self._start, self._length()) for rank in (0, split.world_size - 1))
        if most != least and current_ranks().world_size > 1:
            self._warned_of_steps = True
            unit = "samples" if self.batch_size == 1 else "steps"
            warn(
                f"The {split.world_size} ranks get unequal numbers of {unit} ({most:,} and {least:,}), and "
                'unequal steps hang distributed training. Pass uneven="pad" or uneven="drop" for training. '
                "Exact shards suit a loop that does not synchronise at each step."
            )

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, least=0)
        # Loops call this at the top of each epoch, also of the one that was just restored.
        self._move(epoch, self._start if epoch == self.epoch and not self._spent else 0)

    def begin(self, *, sharded: bool = True) -> Pass:
        """A pass that stopped early ends its epoch, unless it was one look at a batch."""
        ranks = self.ranks() if sharded else ALONE
        if self._delivered_batches:
            # A second look in a row counts, or epochs of one batch would all be the same.
            is_look = self._delivered_batches == 1 and not self._spent
            if not is_look or self._has_looked:
                self._move(self.epoch + 1, 0)
            self._has_looked = is_look
        dataset = self._dataset_of(self.seed, self.epoch)
        split, length = self._split(ranks), len(dataset)
        shuffles = self.shuffle and not self.arranges
        self._position, self._delivered_batches = self._start, 0
        self._warn_of_unequal_steps(ranks)
        return Pass(
            dataset=dataset,
            positions=split.positions(ranks.rank, self._start, length),
            order=permutation(length, seed=self.seed, epoch=self.epoch) if shuffles else None,
            epoch=self.epoch,
            start=self._start,
            stride=split.world_size * self.batch_size,
            steps=split.steps(ranks.rank, self._start, length),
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
        self._check_current(run)
        # All is written, because a nested pass over the same loader may have moved it.
        self.epoch, self._start = run.epoch, run.start
        self._position = min(run.start + step * run.stride, len(run.dataset))
        self._delivered_batches = batches
        self._spent = step == run.steps

    def finish(self, run: Pass) -> None:
        self._check_current(run)
        self._has_looked = False
        if self.epoch == run.epoch:
            self._move(run.epoch + 1, 0)

    def _check_current(self, run: Pass) -> None:
        if run.restores != self._restores:
            raise UsageError("A state was loaded during this pass. Start a new loop to continue from it.")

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
        if state.shuffle != self.shuffle:
            raise MismatchError(
                f"The state was saved with shuffle={state.shuffle}, and this loader has "
                f"shuffle={self.shuffle}. Check that it is this loader's state."
            )
        length = len(self._dataset_of(state.seed, state.epoch))
        if state.length != length:
            raise MismatchError(
                f"The state is from other data: it had {state.length:,} samples, and this dataset has "
                f"{length:,}. Load the same data, or start the loader afresh."
            )
        if state.fingerprint not in (None, self.fingerprint()):
            raise MismatchError(
                f"The state is from other data: its fingerprint is {state.fingerprint}, and this "
                f"dataset's is {self.fingerprint()}. Load the same data. If the samples are the same, "
                'set state["fingerprint"] = None.'
            )
        self.seed = state.seed
        self._restores += 1
        self._has_looked = False
        self._move(state.epoch, state.position)


def _are_separate_tasks() -> bool:
    """srun numbers unrelated tasks, such as those of a sweep, as it numbers the ranks of one job."""
    has_launcher = "RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ
    is_connected = current_ranks(connected=True).world_size > 1
    return "SLURM_STEP_NUM_TASKS" in os.environ and not (has_launcher or is_connected)


class Resumable:
    """What a `Loader` and a `Sampler` share."""

    _cursor: Cursor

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

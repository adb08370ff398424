"""The loader's order and shards, for torch's DataLoader."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone.errors import UsageError
from loadstone.loading.consumers import Consumers, find_consumers, is_starting_a_pass, watch
from loadstone.loading.cursor import Cursor, Pass, Resumable
from loadstone.loading.order import Uneven


class Sampler(Resumable):
    """Yield the indices of `dataset` that a `Loader` would fetch.

    `shuffle`, `seed`, `rank`, `world_size` and `uneven` are as for a `Loader`. Pass it to
    `torch.utils.data.DataLoader` as `sampler=`. Its epochs and its state follow the batches that the loop has
    received, also where workers ask ahead. Where accelerate or Lightning shards the DataLoader, it gives them
    all the indices.
    """

    _cursor: Cursor

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "exact",
    ) -> None:
        self._cursor = Cursor(
            dataset=dataset,
            batch_size=1,
            shuffle=bool(shuffle),
            seed=seed,
            rank=rank,
            world_size=world_size,
            uneven=uneven,
            drop_last=False,
            arranges=False,
        )
        self._reordered_by = ""
        """What keeps the position in the pass under way from being known."""

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self._cursor.steps_in_epoch(sharded=self._shards(find_consumers()))

    def __iter__(self) -> Iterator[int]:
        consumers = find_consumers()
        run = self._cursor.begin(sharded=self._shards(consumers))
        if hasattr(run.dataset, "in_epoch"):
            run.dataset.set_epoch(run.epoch, seed=self._cursor.seed)
        indices = (int(batch[0]) for batch in run.batches(1))
        self._reordered_by = ""
        if consumers.iterator is None:
            yield from self._cursor.deliver(run, indices)
        else:
            yield from self._deliver_through(consumers, run, indices)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position restored in that same epoch is kept."""
        if not is_starting_a_pass():
            super().set_epoch(epoch)
            self._reordered_by = ""

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loop received, as small JSON.

        Raises `UsageError` in mid-epoch if something between this sampler and the loop reorders the samples.
        """
        if self._reordered_by:
            raise UsageError(
                f"{self._reordered_by} takes this Sampler's indices in an order of its own, so a position "
                "inside an epoch cannot be saved. Save between epochs, or give the DataLoader this Sampler "
                "alone: in Lightning and Fabric, pass use_distributed_sampler=False."
            )
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the epoch in `state`. Raises as a `Loader` does."""
        super().load_state_dict(state)
        self._reordered_by = ""

    def _shards(self, consumers: Consumers) -> bool:
        if consumers.sharded_by and (size := self._cursor.world_size) not in (None, 1):
            raise UsageError(
                f"{consumers.sharded_by} shards this DataLoader, and so does its Sampler with "
                f"world_size={size}. Most samples would never be seen. Give the Sampler world_size=1."
            )
        return not consumers.sharded_by

    def _deliver_through(self, consumers: Consumers, run: Pass, indices: Iterator[int]) -> Iterator[int]:
        asked: deque[tuple[int, int]] = deque()  # a batch's number, and the indices given out up to its end

        def receive(batches: int) -> None:
            step = 0
            while asked and asked[0][0] < batches:
                _, step = asked.popleft()
            if step or consumers.reordered_by:
                self._cursor.reach(run, 0 if consumers.reordered_by else step, batches=batches)
            self._reordered_by = consumers.reordered_by

        def finish() -> None:
            self._cursor.finish(run)
            self._reordered_by = ""

        batch_being_asked = watch(consumers, receive, finish)
        for step, index in enumerate(indices, 1):
            batch = batch_being_asked()
            if asked and asked[-1][0] == batch:
                asked.pop()
            asked.append((batch, step))
            if batch == 0 and not consumers.asks_ahead:  # its fetch began before the watch did
                receive(1)
            yield index
        if not run.steps:
            finish()

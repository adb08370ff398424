"""The base of streams: what a `Loader` asks of one, and how torch's DataLoader iterates over one."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

from loadstone.distributed import ALONE
from loadstone.errors import UsageError
from loadstone.loading.consumers import is_sharded_by_accelerate
from loadstone.loading.loop_epoch import LoopEpoch
from loadstone.loading.order import Uneven
from loadstone.loading.streams.cursor import StreamCursor
from loadstone.loading.streams.passes import Admitted, Unit
from loadstone.loading.streams.peers import OwnBoard
from loadstone.loading.streams.windows import Source

_LONGEST_LOOK = 1024  # samples of one worker, with those that it fetches ahead


def _confirming(samples: Iterator[Any], loop: LoopEpoch) -> Iterator[Any]:
    """A look at a batch is no epoch. One rank may take it alone, and would then deal the shards otherwise."""
    count = 0
    for count, sample in enumerate(samples, 1):
        if count == _LONGEST_LOOK:
            loop.confirm()
        yield sample
    if count:
        loop.confirm()


class Stream(ABC):
    """Samples from shards that are read as they are needed."""

    sources: Sequence[Source]
    weights: Sequence[float] | None = None
    max_length: int | None = None

    def __init__(
        self, *, shuffle: bool, seed: int, rank: int | None, world_size: int | None, uneven: Uneven
    ) -> None:
        self.board = OwnBoard()
        self.cursor = StreamCursor(
            dataset=self,
            batch_size=1,
            shuffle=bool(shuffle),
            seed=seed,
            rank=rank,
            world_size=world_size,
            uneven=uneven,
            drop_last=False,
        )
        """For a loop over the stream itself. A `Loader` has its own."""
        self._loop: LoopEpoch | None = LoopEpoch()
        """Until an epoch is set."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells these samples from others."""

    @property
    @abstractmethod
    def pipeline(self) -> str:
        """Equal on all ranks for the same stream. Unlike the fingerprint, it knows filters by name."""

    @abstractmethod
    def admit(self, source: int, value: Any, seed: int, epoch: int) -> Admitted | None: ...

    @abstractmethod
    def admitted_at_once(self, source: int) -> int: ...

    @abstractmethod
    def nothing_admitted(self) -> None:
        """Raises if a whole epoch without a row shows that something is wrong."""

    @abstractmethod
    def dataset_of(self, units: list[Unit]) -> Any:
        """The samples of one batch, as an indexable dataset."""

    def _changed(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes, cursor=copy.copy(self.cursor), _loop=copy.copy(self._loop))
        changed.cursor.dataset = changed
        return changed

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """torch's `isinstance` check asks this. torch may be imported after the stream is made."""
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Stream)
        return type(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that of `epoch`. After that, a DataLoader with workers needs it each time.

        Raises `UsageError` for an epoch under 0.
        """
        is_sharded_by_accelerate()  # its workers cannot see who iterates, so this is the time to refuse
        self.cursor.set_epoch(epoch)
        self._loop = None

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's samples, or in a DataLoader's worker that worker's."""
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        if not is_sharded_by_accelerate():
            ranks = self.cursor.ranks()
        elif self.cursor.world_size in (None, 1):
            ranks = ALONE
        else:
            raise UsageError(
                "accelerate shards this DataLoader, and so does the stream's world_size. Most samples would "
                "never be seen. Leave out rank and world_size."
            )
        loop = self._loop
        if loop and (epoch := loop.current(provisional=ranks.world_size > 1)) is not None:
            self.cursor.set_epoch(epoch)
        place = (worker.id, worker.num_workers) if worker else (0, 1)
        samples = self.cursor.run(lambda units: self.dataset_of(units)[0], 0, ranks, *place)
        return _confirming(samples, loop) if loop else samples

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "board": OwnBoard()}

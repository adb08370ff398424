"""The loader's order and shards, for torch's DataLoader."""

from collections.abc import Iterator, Mapping
from typing import Any

from loadstone.loading.cursor import Cursor
from loadstone.loading.order import Uneven


class Sampler:
    """Yield the indices that a `Loader` with the same options would fetch.

    Pass it to `torch.utils.data.DataLoader` as `sampler=`. It moves to the next epoch when a pass ends.
    """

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
        self._cursor.warn_of_unequal_steps()

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self._cursor.steps_in_epoch()

    def __iter__(self) -> Iterator[int]:
        run = self._cursor.begin()
        self._cursor.warn_of_unequal_steps()
        yield from self._cursor.deliver(run, map(int, run.indices))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position restored in that same epoch is kept."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last index handed over. A DataLoader with workers asks ahead of its loop."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch. A `Loader`'s state serves too."""
        self._cursor.load_state_dict(state)

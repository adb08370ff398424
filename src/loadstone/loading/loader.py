"""Batches of any indexable dataset, sharded over ranks and resumable at every step."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from loadstone.arguments import whole_number
from loadstone.errors import UsageError
from loadstone.loading.batches import fetch_batch, fetch_samples, in_framework
from loadstone.loading.cursor import Cursor, Resumable
from loadstone.loading.order import Indices, Uneven
from loadstone.loading.prefetch import ordered_map
from loadstone.tensors.frameworks import Framework, check_framework, import_torch


class Loader(Resumable):
    """Iterate over a dataset in batches. The order depends on the seed, the epoch and the position alone.

    The loader moves to the next epoch when a pass ends or is left early. One look at the first batch does not
    count. An error of the dataset is raised at the step that caused it.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: Samples a step, on each rank.
        shuffle: Use a new order in each epoch.
        seed: Of that order. Give every rank the same.
        rank: This process's shard. By default from `torch.distributed` or the launcher.
        world_size: The number of shards, with the same default.
        uneven: Where the samples do not divide among the ranks, "exact" gives each once, and "pad" or "drop"
            gives equal shards.
        drop_last: Leave out a last step that is not full on every rank.
        framework: "torch" turns the batch's arrays into tensors.
        collate: A function from a list of samples to a batch. By default they are stacked.
        transform: A function of the whole batch, applied last.
        threads: How many fetch batches ahead of time. The order stays the same.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "exact",
        drop_last: bool = False,
        framework: Framework = "numpy",
        collate: Callable[[list[Any]], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        threads: int = 0,
    ) -> None:
        check_framework(framework)
        if framework == "torch":
            import_torch()
        for name, function in (("collate", collate), ("transform", transform)):
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function, not {function!r}.")
        self._framework = framework
        self._collate = collate
        self._transform = transform
        self._threads = whole_number("threads", threads, least=0)
        self._cursor = Cursor(
            dataset=dataset,
            batch_size=batch_size,
            shuffle=bool(shuffle),
            seed=seed,
            rank=rank,
            world_size=world_size,
            uneven=uneven,
            drop_last=drop_last,
            arranges=hasattr(dataset, "arranged"),
        )

    @property
    def dataset(self) -> Any:
        """The dataset that was given."""
        return self._cursor.dataset

    @property
    def batch_size(self) -> int:
        """Samples a step, on each rank."""
        return self._cursor.batch_size

    @property
    def rank(self) -> int:
        """This process's shard."""
        return self._cursor.ranks().rank

    @property
    def world_size(self) -> int:
        """The number of shards."""
        return self._cursor.ranks().world_size

    def __iter__(self) -> Iterator[Any]:
        run = self._cursor.begin()
        steps = run.batches(self.batch_size)
        with closing(ordered_map(partial(self._batch, run.dataset), steps, self._threads)) as batches:
            yield from self._cursor.deliver(run, batches)

    def _batch(self, dataset: Any, indices: Indices) -> Any:
        try:
            if self._collate is None:
                batch = fetch_batch(dataset, indices)
            else:
                batch = self._collate(fetch_samples(dataset, indices))
            # Tensors that the caller's own collate made are left as tensors.
            if self._collate is None or self._framework == "torch":
                batch = in_framework(batch, self._framework)
            return batch if self._transform is None else self._transform(batch)
        except Exception as error:
            shown = ", ".join(map(str, indices[:32])) + (", ..." if len(indices) > 32 else "")
            error.add_note(f"Raised while loading the batch of samples {shown}.")
            raise

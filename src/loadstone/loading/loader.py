"""Batches of an indexable dataset or a stream, sharded over ranks and resumable at every step."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from loadstone.arguments import whole_number
from loadstone.errors import UsageError
from loadstone.loading.batches import fetch_batch, fetch_samples, in_framework, map_values
from loadstone.loading.cursor import Cursor, Resumable
from loadstone.loading.order import Indices, Uneven
from loadstone.loading.prefetch import ordered_map
from loadstone.loading.streams.cursor import StreamCursor
from loadstone.loading.streams.passes import Unit
from loadstone.loading.streams.stream import Stream
from loadstone.tensors.frameworks import Framework, check_framework, import_torch, is_torch_tensor


class _Mover:
    """Moves batches to a device, so that the copy overlaps the step before.

    `send` may run on any thread, and `receive` runs on that of the training loop.
    """

    def __init__(self, device: Any) -> None:
        torch = import_torch()
        try:
            # With its index, since a thread's own current GPU is the first.
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f'device={device!r} cannot be used ({cause:.200}). Name one such as "cuda" or "cpu".'
            ) from error
        self._cuda = torch.cuda if self.device.type == "cuda" else None
        self._copies: Any = self._cuda and self._cuda.Stream(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mover, (self.device,)

    def send(self, batch: Any, then: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Start the copy and `then`. Gives the batch, and the event that marks their end."""
        if not self._cuda:
            return then(map_values(batch, self._copy)), None
        with self._cuda.device(self.device), self._cuda.stream(self._copies):
            return then(map_values(batch, self._copy)), self._copies.record_event()

    def _copy(self, value: Any) -> Any:
        if not is_torch_tensor(value):
            return value
        is_pinnable = bool(self._cuda) and value.is_cpu and not value.is_sparse
        return (value.pin_memory() if is_pinnable else value).to(self.device, non_blocking=is_pinnable)

    def receive(self, batch: Any, event: Any) -> Any:
        if not self._cuda:
            return batch
        step = self._cuda.current_stream(self.device)
        step.wait_event(event)

        def keep(value: Any) -> Any:
            # Or the next copy could reuse its memory while the step still reads it.
            if is_torch_tensor(value) and value.is_cuda and not value.is_sparse:
                value.record_stream(step)
            return value

        map_values(batch, keep)
        return batch


class Loader(Resumable):
    """Iterate over a dataset in batches. The order depends on the seed, the epoch and the position alone.

    The loader moves to the next epoch when a pass ends or is left early. One look at the first batch does not
    count. An error of the dataset is raised at the step that caused it.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or a `ChatStream`.
        batch_size: Samples a step, on each rank.
        shuffle: Use a new order in each epoch.
        seed: Of that order. Give every rank the same.
        rank: This process's shard. By default from `torch.distributed` or the launcher.
        world_size: The number of shards, with the same default.
        uneven: Where the samples do not divide among the ranks, "exact" gives each once, and "pad" or "drop"
            gives equal shards.
        drop_last: Leave out a last step that is not full on every rank.
        framework: "torch" turns the batch's arrays into tensors.
        device: Gives tensors there, such as on "cuda". A GPU gets them from pinned memory, beside the step
            before. The uint8 pixels of chats are normalised there.
        collate: A function from a list of samples to a batch. By default they are stacked.
        transform: A function of the whole batch, applied last.
        threads: How many fetch batches ahead of time. The order stays the same.
    """

    _cursor: Cursor | StreamCursor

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
        device: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        threads: int = 0,
    ) -> None:
        check_framework(framework)
        if framework == "torch":
            import_torch()
        self._mover = None if device is None else _Mover(device)
        for name, function in (("collate", collate), ("transform", transform)):
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function, not {function!r}.")
        self._framework = framework if device is None else "torch"
        self._collate = collate
        self._transform = transform
        self._threads = whole_number("threads", threads, least=0)
        options: dict[str, Any] = {
            "shuffle": bool(shuffle),
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
            "uneven": uneven,
        }
        if isinstance(dataset, Stream):
            # What the stream was given holds where the loader has its default.
            defaults = {"shuffle": False, "seed": 0, "rank": None, "world_size": None, "uneven": "exact"}
            options |= {
                name: getattr(dataset.cursor, name) for name in defaults if options[name] == defaults[name]
            }
            self._cursor = StreamCursor(
                dataset=dataset, batch_size=batch_size, drop_last=drop_last, **options
            )
        else:
            self._cursor = Cursor(
                dataset=dataset, batch_size=batch_size, drop_last=drop_last, arranges=True, **options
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
        cursor = self._cursor
        if isinstance(cursor, StreamCursor):
            batches = cursor.run(self._streamed, self._threads, cursor.ranks())
        else:
            batches = self._indexed(cursor)
        with closing(batches):
            for batch in batches:
                yield self._mover.receive(*batch) if self._mover else batch

    def _indexed(self, cursor: Cursor) -> Generator[Any, None, None]:
        run = cursor.begin()
        steps = run.batches(self.batch_size)
        with closing(ordered_map(partial(self._named, run.dataset), steps, self._threads)) as batches:
            yield from cursor.deliver(run, batches)

    def _named(self, dataset: Any, indices: Indices) -> Any:
        try:
            return self._batch(dataset, indices)
        except Exception as error:
            shown = ", ".join(map(str, indices[:32])) + (", ..." if len(indices) > 32 else "")
            error.add_note(f"Raised while loading the batch of samples {shown}.")
            raise

    def _streamed(self, units: list[Unit]) -> Any:
        return self._batch(self.dataset.dataset_of(units), np.arange(len(units)))

    def _batch(self, dataset: Any, indices: Indices) -> Any:
        if self._collate is None:
            batch = fetch_batch(dataset, indices)
        else:
            batch = self._collate(fetch_samples(dataset, indices))
        # Tensors that the caller's own collate made are left as tensors.
        if self._collate is None or self._framework == "torch":
            batch = in_framework(batch, self._framework)
        return self._mover.send(batch, self._finished) if self._mover else self._finished(batch)

    def _finished(self, batch: Any) -> Any:
        if self._mover and hasattr(self.dataset, "finish_on_device"):
            batch = self.dataset.finish_on_device(batch)
        return batch if self._transform is None else self._transform(batch)

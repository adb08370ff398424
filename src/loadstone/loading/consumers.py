"""What stands between a `Sampler` or a stream and the training loop.

torch's sampler protocol does not tell a sampler that its indices are fetched ahead, or sharded again. The
objects that do so are the callers of its `__iter__` and `__len__`, so they are read from the call stack.
"""

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from loadstone.errors import UsageError

_TORCH = "torch.utils.data"
_ACCELERATE = "accelerate.data_loader"
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_KEEPS_ORDER = ("loadstone.loading", _TORCH, _ACCELERATE)
_DATA_CLASS = re.compile(r"\w*(Sampler|DataLoader)\w*\.\w+$")


@dataclass
class Consumers:
    iterator: "weakref.ref[Any] | None" = None
    """torch's own DataLoader iterator. A strong reference would keep its workers running."""
    has_workers: bool = False
    held_back: int = 0
    """Batches that the iterator has given and the loop has not received."""
    sharded_by: str = ""
    reordered_by: str = ""

    @property
    def asks_ahead(self) -> bool:
        return self.has_workers or self.held_back > 0


def _callers() -> Iterator[tuple[FrameType, str]]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame, frame.f_globals.get("__name__", "")
        frame = frame.f_back


def find_consumers() -> Consumers:
    found = Consumers()
    data = sys.modules.get(_TORCH)
    for frame, module in _callers() if data else ():
        name = frame.f_code.co_qualname
        if name.endswith("Fetcher.fetch"):  # the sampler belongs to a dataset, not to the loader above that
            break
        if found.iterator is None and not module.startswith(_KEEPS_ORDER):
            found.reordered_by = found.reordered_by or name.partition(".")[0]
        # Reading a frame's locals keeps them alive, so those of the training loop are not read.
        owner: Any = frame.f_locals.get("self") if _DATA_CLASS.match(name) else None
        kind = type(owner).__name__
        if type(owner).__module__ == f"{_TORCH}.dataloader" and hasattr(owner, "_num_yielded"):
            found.iterator, found.has_workers = weakref.ref(owner), owner._num_workers > 0
            if found.has_workers and not getattr(owner, "_in_order", True):
                found.reordered_by = "A DataLoader with in_order=False"
        elif data and isinstance(owner, data.DistributedSampler):
            found.sharded_by = found.reordered_by = kind
        elif module == _ACCELERATE:
            if kind == "DataLoaderDispatcher":
                found.sharded_by = found.reordered_by = kind
            elif kind == "BatchSamplerShard":
                found.sharded_by = "accelerate"
            elif kind == "DataLoaderShard":
                found.held_back = 1
    return found


def is_sharded_by_accelerate() -> bool:
    """Whether accelerate takes all of a stream on a rank, and deals it out itself."""
    for frame, module in _callers():
        kind = frame.f_code.co_qualname.partition(".")[0] if module == _ACCELERATE else ""
        if kind == "DataLoaderDispatcher":
            dispatcher = frame.f_locals["self"]
            if dispatcher.state.num_processes > 1:
                raise UsageError(
                    "accelerate would cut this stream's batches along their first axis, which parts samples "
                    "from their media. Give TrainingArguments accelerator_config="
                    '{"dispatch_batches": False}, or the Accelerator '
                    "DataLoaderConfiguration(dispatch_batches=False)."
                )
            # Even alone, it cuts every array to as many entries as the batch has rows.
            dispatcher.slice_fn = lambda batch, *_, **__: batch
        if kind in ("DataLoaderDispatcher", "IterableDatasetShard"):
            return True
    return False


def find_fetcher() -> tuple[Any, int | None]:
    """What fetches one pass of a DataLoader, and the epoch of accelerate or Lightning if they read that pass.

    A forked worker still has the frames of the process that started it.
    """
    fetcher = None
    for frame, module in _callers() if _TORCH in sys.modules else ():
        if fetcher is None:
            fetcher = frame.f_locals.get("self") if module == f"{_TORCH}._utils.fetch" else None
        elif module == _ACCELERATE and frame.f_code.co_qualname == "DataLoaderShard.__iter__":
            return fetcher, frame.f_locals["self"].iteration
        elif module in _LIGHTNING and frame.f_code.co_qualname.startswith("_FitLoop."):
            return fetcher, frame.f_locals["self"].epoch_progress.current.processed
    return fetcher, None


def is_starting_a_pass() -> bool:
    """Whether accelerate or Fabric is about to iterate.

    Both then set the epoch to their own count of passes, which starts at 0 again in a resumed job.
    """
    return any(
        frame.f_code.co_name == "__iter__" and module in (_ACCELERATE, *_FABRIC)
        for frame, module in _callers()
    )


def watch(
    consumers: Consumers, on_batch: Callable[[int], None], on_end: Callable[[], None]
) -> Callable[[], int]:
    """Report how many batches the loop has received, and the end of its pass.

    Returns a function that gives the number of the batch whose indices the iterator is asking for.
    """
    iterator: Any = consumers.iterator

    def next_data() -> Any:
        try:
            batch = type(iterator())._next_data(iterator())
        except StopIteration:
            on_end()
            raise
        on_batch(iterator()._num_yielded + 1 - consumers.held_back)
        return batch

    iterator()._next_data = next_data
    counter = "_send_idx" if consumers.has_workers else "_num_yielded"
    return lambda: getattr(iterator(), counter)

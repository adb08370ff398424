"""loadstone's data in the transformers `Trainer`, which takes only torch's `DataLoader`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from loadstone.errors import UsageError
from loadstone.loading import Loader
from loadstone.loading.streams.stream import Stream


class _Batches(IterableDataset):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


class TrainerLoader(DataLoader):  # type: ignore[misc]
    """A `Loader`, which shards by itself and counts only the batches that it has handed over."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(_Batches(loader), batch_size=None)
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def resume(self, state: Mapping[str, Any]) -> int:
        """Returns the epoch of the next batch. The Trainer would end the job at a pass that is empty."""
        self.loader.load_state_dict(state)
        if next(iter(self.loader), None) is not None:
            self.loader.load_state_dict(state)
        return self.loader.epoch


def stream_loader(trainer: Any) -> TrainerLoader:
    """Under accelerate, every rank would read all of the stream, and a resume would read it again."""
    stream: Stream = trainer.train_dataset
    args = trainer.args
    ranks_in_a_copy = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
    if ranks_in_a_copy > 1 and stream.cursor.world_size is None:
        raise UsageError(
            "Several ranks share each batch in this job. Give the ChatStream the data-parallel rank= and "
            "world_size=."
        )
    loader = Loader(
        stream,
        batch_size=trainer._train_batch_size,
        uneven="drop" if stream.cursor.uneven == "drop" else "pad",
        drop_last=args.dataloader_drop_last,
        collate=trainer._get_collator_with_removed_columns(trainer.data_collator),
        threads=args.dataloader_num_workers,
    )
    return TrainerLoader(loader)

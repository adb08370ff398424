"""Lightning's place in its data. Left alone, it begins a resumed epoch's data again."""

import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from loadstone.interop.trainers.common import Method
from loadstone.interop.trainers.data import LoaderRandomness, describe_data, length_of, set_epoch
from loadstone.loading import Loader
from loadstone.loading.streams.stream import Stream


def _has_state(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


class Batches:
    """Follows the loaders of one call of `fit`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._epoch_began: dict[str, Any] = {}
        """The random states from which this epoch's order of batches came."""
        self._described: tuple[Any, list[dict[str, Any]]] = (None, [])
        self.states_behind: list[Any] | None = None
        """Lightning fetches one batch ahead from loaders without a length. These are their states before."""

    @property
    def loaders(self) -> list[Any]:
        return _loaders_of(self._loop)

    def _randomness(self) -> LoaderRandomness:
        return LoaderRandomness(self.loaders)

    def _of_validation(self) -> LoaderRandomness:
        return LoaderRandomness(_loaders_of(self._loop.epoch_loop.val_loop))

    def data(self) -> list[dict[str, Any]]:
        if self._described[0] is not self._loop._combined_loader:
            described = [describe_data(getattr(loader, "dataset", loader)) for loader in self.loaders]
            self._described = self._loop._combined_loader, described
        return self._described[1]

    def lengths(self) -> list[int | None]:
        return [length_of(loader) for loader in self.loaders]

    def is_replayed(self) -> bool:
        return not all(map(_has_state, self.loaders))

    def advance(self, advance: Method, fetcher: Any) -> None:
        if fetcher.length is None and not self.is_replayed():
            self.states_behind = copy.deepcopy([loader.state_dict() for loader in self.loaders])
        advance(fetcher)

    def _set_epochs(self) -> None:
        for loader in self.loaders:
            if not _has_state(loader):
                set_epoch(dataset := getattr(loader, "dataset", loader), self._trainer.current_epoch)
                if isinstance(dataset, Stream) and getattr(loader, "persistent_workers", False):
                    loader._iterator = None  # its workers have copies of the stream

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch_began": self._epoch_began,
            "data": self.data(),
            "lengths": self.lengths(),
            "loaders": {
                "train": self._randomness().state_dict(),
                "validation": self._of_validation().state_dict(),
            },
        }

    def note_iterator(self, load_states: Method) -> None:
        """Making a loader may draw numbers too, so the state is taken just before its iterator is made."""
        load_states()
        self._epoch_began = {"iterator": self._randomness().state_dict()}

    def begin_epoch(self, begin: Method, fetcher: Any) -> None:
        if self._trainer.current_epoch > 0:
            self._set_epochs()
            self._epoch_began = {"iterator": self._randomness().state_dict()}
        begin(fetcher)
        self._epoch_began["first_batch"] = self._randomness().state_dict()

    def end_epoch(self) -> None:
        """A Loader's state would otherwise stand for the rest of an epoch that Lightning has cut short."""
        self.states_behind = None
        for loader in self._cut_short():
            if isinstance(loader, Loader):
                loader.set_epoch(loader.epoch + 1)

    def _cut_short(self) -> Iterator[Any]:
        if self._trainer.limit_train_batches != 1.0 or type(self._trainer.limit_train_batches) is int:
            for loader, limit in zip(self.loaders, self._loop._combined_loader.limits, strict=True):
                length = length_of(loader)
                if length is None or limit < length:
                    yield loader

    def resume(self, saved: Mapping[str, Any], random: Mapping[str, Any], *, is_between_epochs: bool) -> None:
        """Call it once Lightning has set up its loaders. `random` is the state that the run restored."""
        states = saved["checkpoint"]["loops"]["fit_loop"]["state_dict"].get("combined_loader", ())
        stateful = list(zip(filter(_has_state, self.loaders), states, strict=False))
        if is_between_epochs:
            self._turn_to_next_epoch(stateful)
        elif self._loop._combined_loader_states_to_load:  # they were set up before the restore
            self._loop._load_combined_loader_states()
            iter(self._loop._data_fetcher)
        # Earlier releases stored only the global random states.
        self._epoch_began = {
            k: v if "random" in v else {"random": v} for k, v in saved["epoch_began"].items()
        }
        randomness = self._randomness()
        if self._trainer.current_epoch > 0:
            randomness.warn_of_workers(only_persistent=True)
        loaders = saved.get("loaders", {})
        self._of_validation().load_state_dict(loaders.get("validation", {}) | {"random": random})
        randomness.set_generators(loaders.get("train", {}) | {"random": random})

    def _turn_to_next_epoch(self, stateful: list[tuple[Any, Any]]) -> None:
        """Between epochs Lightning gives loaders no state back, so they would repeat their first order."""
        cut_short = [id(loader) for loader in self._cut_short() if not isinstance(loader, Loader)]
        for loader, state in stateful:
            loader.load_state_dict(copy.deepcopy(state))
            # Some first finish the saved pass. Lightning would count that as an epoch.
            if list(islice(loader, 1)) and id(loader) not in cut_short:
                loader.load_state_dict(state)

    def find_place(self, fetcher: Any, done: int) -> None:
        """Replay the epoch's first `done` batches, unless each loader keeps a state of its own."""
        if not self.is_replayed():
            fetcher.fetched += done
            return
        randomness = self._randomness()
        now = randomness.state_dict()
        randomness.load_state_dict(self._epoch_began["iterator"])
        self._set_epochs()
        iter(fetcher)
        randomness.set_generators(self._epoch_began["first_batch"])
        for _ in range(done):
            next(fetcher)
        randomness.set_generators(now)

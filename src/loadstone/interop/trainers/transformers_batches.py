"""The transformers `Trainer`'s place in its data.

The Trainer skips the batches of a resumed epoch without the random states that their order came from, and
accelerate has fetched one batch more than it handed over. So the first batches after a resume are found here.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from accelerate import skip_first_batches

from loadstone.interop.trainers.common import Method
from loadstone.interop.trainers.data import LoaderRandomness, length_of, set_epoch
from loadstone.interop.trainers.transformers_loader import TrainerLoader
from loadstone.runs.saves.random_state import RandomState


class Batches:
    """Follows one training loader."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._loader = trainer, loader
        self._stateful = loader.loader if isinstance(loader, TrainerLoader) else None
        self._saved: Mapping[str, Any] | None = None
        self._epoch = self._done = 0
        self._has_begun = self._is_exhausted = False
        self._randomness = LoaderRandomness([loader])
        self._states: dict[str, Any] = {}
        self._resumed: Iterator[Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        evaluated = list(getattr(self._trainer, "_eval_dataloaders", ()))
        state = self._states | {"now": self._randomness.state_dict(), "evaluated": evaluated}
        if self._stateful is not None:
            state["loader"] = self._stateful.state_dict()
        if length_of(self._loader) is None:  # the Trainer would take all steps for those of one epoch
            steps = self._done // self._trainer.args.gradient_accumulation_steps
            state["place"] = (self._epoch + 1, 0) if self._is_exhausted else (self._epoch, steps)
        return state

    def go_to(self, epoch: int, done: int) -> None:
        """Training begins after `done` batches of `epoch`."""
        self._epoch, self._done = epoch, done

    def resume(self, saved: Mapping[str, Any], *, is_same_data: bool) -> None:
        """Call it once the run has set the random states."""
        self._saved = {**saved, "now": saved.get("now", {}) | {"random": RandomState().state_dict()}}
        if self._stateful is not None and "loader" in saved and is_same_data and self._done:
            self._stateful.load_state_dict(saved["loader"])

    def begin_epoch(self) -> None:
        if self._has_begun:
            self.go_to(self._epoch + 1, 0)
        self._resumed, self._has_begun, self._is_exhausted = None, True, False
        set_epoch(self._trainer.train_dataset, self._epoch)
        if self._saved and not self._done:
            saved, self._saved = self._saved, None
            if any(saved["now"].get("has_workers", ())):
                self._randomness.warn_of_workers(only_persistent=True)
            self._restore(saved)
        self._randomness = LoaderRandomness([self._loader])
        self._states["epoch_began"] = self._randomness.state_dict()

    def fetch(self, fetch: Method, iterator: Iterator[Any], count: int, *args: Any, **kwargs: Any) -> Any:
        """In the place of `get_batch_samples`, which takes the batches of one step."""
        if self._saved:
            saved, self._saved = self._saved, None
            self._resumed = self._find_place(saved)
            self._restore(saved)
        if not self._is_exhausted:  # past a stream's end, the Trainer goes on asking up to max_steps
            self._states["last_fetch"] = self._randomness.state_dict()
        batches, items = fetch(iterator if self._resumed is None else self._resumed, count, *args, **kwargs)
        self._done += len(batches)
        self._is_exhausted |= len(batches) < count
        return batches, items

    def _find_place(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        """Skip to the last step's batches and fetch those again, so the batch held ahead is the same too."""
        if self._stateful is not None:
            self._stateful.set_epoch(self._epoch)
            return iter(self._stateful)
        self._randomness.warn_of_workers(only_persistent=False)
        again = self._trainer.args.gradient_accumulation_steps
        earlier = self._done - again
        skip = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)
        loader = skip(self._loader, max(earlier - 1, 0))
        began = self._states["epoch_began"] = saved.get("epoch_began", saved["now"])
        LoaderRandomness([loader]).set_workers(began)
        self._randomness.set_generators(began)
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self._epoch)
        iterator: Iterator[Any] = iter(loader)
        if earlier:
            next(iterator, None)
            self._randomness.set_generators(saved.get("last_fetch", began))
        for _ in islice(iterator, again):
            pass
        return iterator

    def _restore(self, saved: Mapping[str, Any]) -> None:
        for name in saved.get("evaluated", ()):  # loaders whose persistent workers were running
            loader = self._trainer.get_eval_dataloader(None if name == "eval" else name)
            LoaderRandomness([loader]).set_workers({"has_workers": [True]})
        self._randomness.load_state_dict(saved["now"])

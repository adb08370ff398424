"""The training data as part of a job: which data it is, and the random states that its order comes from."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch

from loadstone.errors import MismatchError, warn
from loadstone.loading.fingerprint import declares_fingerprint, fingerprint_of
from loadstone.runs.saves.random_state import RandomState

_MAX_DEPTH = 6
_MAX_ITEMS = 64
_NOT_DATA = ("_iterator", "trainer", "_trainer")
_GENERATORS = (torch.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


def length_of(data: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # some iterables define a __len__ that raises
        return len(data)
    return None


def describe_data(dataset: Any) -> dict[str, Any]:
    """None stands for what this dataset does not tell."""
    length = length_of(dataset)
    is_known = length is not None or declares_fingerprint(dataset)
    return {"length": length, "fingerprint": fingerprint_of(dataset) if is_known else None}


def check_data(saved: Sequence[Mapping[str, Any]], found: Sequence[Mapping[str, Any]], where: str) -> None:
    if list(saved) == list(found):
        return

    def show(datasets: Sequence[Mapping[str, Any]]) -> str:
        return " and ".join(
            ("a stream" if each["length"] is None else f"{each['length']:,} samples")
            + (f" with the fingerprint {each['fingerprint']}" if each["fingerprint"] else "")
            for each in datasets
        )

    raise MismatchError(
        f"{where} was trained on other data: {show(saved)}, where this job has {show(found)}. Load the same "
        "data, or start a new run. To go on with this data, pass check_data=False to attach."
    )


def set_epoch(dataset: Any, epoch: int) -> None:
    """A stream's order and a transform's draws follow from the epoch, which trainers tell only samplers."""
    if type(dataset).__module__.startswith("loadstone.") and hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, torch.utils.data.Subset):
        set_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, torch.utils.data.ConcatDataset | torch.utils.data.ChainDataset):
        for part in dataset.datasets:
            set_epoch(part, epoch)


class LoaderRandomness:
    """All that decides which random numbers some loaders draw next."""

    def __init__(self, loaders: Iterable[Any]) -> None:
        # accelerate's loaders pass the work on to one of torch's.
        self._loaders = [getattr(loader, "base_dataloader", loader) for loader in loaders]
        self._generators = dict(_generators_in(self._loaders))

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": RandomState().state_dict(),
            "generators": {path: _state_of(each) for path, each in self._generators.items()},
            "has_workers": [getattr(loader, "_iterator", None) is not None for loader in self._loaders],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.set_workers(state)
        self.set_generators(state)

    def set_workers(self, state: Mapping[str, Any]) -> None:
        """A pass draws a seed if it starts workers, and none if persistent ones are running."""
        for loader, had_workers in zip(self._loaders, state.get("has_workers", ()), strict=False):
            if not getattr(loader, "persistent_workers", False):
                continue
            if not had_workers:
                loader._iterator = None
            elif loader._iterator is None:
                iter(loader)

    def set_generators(self, state: Mapping[str, Any]) -> None:
        for path, saved in state.get("generators", {}).items():
            if path in self._generators:
                _set_state(self._generators[path], saved)
        RandomState().load_state_dict(state["random"])

    def warn_of_workers(self, *, only_persistent: bool) -> None:
        """The random states of worker processes are in no save."""
        for loader in self._loaders:
            is_lost = getattr(loader, "persistent_workers" if only_persistent else "num_workers", 0)
            if is_lost and self._draws_numbers(loader):
                warn(
                    "The training data draws random numbers in DataLoader workers, whose states are in no "
                    "save. The job goes on with the same samples, but will not repeat the uninterrupted one "
                    "exactly. For that, seed those numbers by sample and epoch, or use no workers."
                )
                return

    def _draws_numbers(self, loader: Any) -> bool:
        if isinstance(loader.dataset, torch.utils.data.IterableDataset):
            return False  # reading from it could move it
        before = self.state_dict()
        try:
            sample = loader.dataset[0]
            loader.collate_fn(sample if loader.batch_sampler is None else [sample])
            np.testing.assert_equal(self.state_dict(), before)
        except Exception:  # other states, or a dataset that works only inside a worker
            return True
        finally:
            self.set_generators(before)
        return False


def _generators_in(loaders: list[Any]) -> Iterator[tuple[str, Any]]:
    """Those of loaders, their samplers, datasets and transforms, by the attributes that lead there."""
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), loaders)])
    seen = set()
    while queue:
        path, value = queue.popleft()
        if isinstance(value, np.random.Generator):
            value = value.bit_generator
        if id(value) in seen or isinstance(value, type | ModuleType | random.SystemRandom):
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            yield ".".join(path), value
        elif len(path) < _MAX_DEPTH:
            queue.extend(
                ((*path, str(name)), item) for name, item in _members(value) if name not in _NOT_DATA
            )


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) not in (list, tuple, dict):
        return getattr(value, "__dict__", {}).items()
    if len(value) > _MAX_ITEMS:  # the samples themselves
        return ()
    return value.items() if isinstance(value, dict) else enumerate(value)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, device="cpu"))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.state = state

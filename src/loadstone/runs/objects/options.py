"""The numbers that objects were built with, such as a learning rate, and the changes a restore undoes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from loadstone.runs.objects.given import Objects, is_module, is_optimizer
from loadstone.runs.sharding.shards import is_instance
from loadstone.tensors.frameworks import is_torch_tensor

Options = dict[str, bool | int | float]
"""By path, as in "optimizer.param_groups.0.lr"."""

_MAX_OF_A_STATE = 1000


def options_of(objects: Objects) -> Options:
    options: Options = {}
    for path, obj in objects.by_path.items():
        if is_optimizer(obj):
            for index, group in enumerate(obj.param_groups):
                # A scheduler has changed the rate, and kept the first one.
                left_out = ("params", "lr") if "initial_lr" in group else ("params",)
                own = {key: value for key, value in group.items() if key not in left_out}
                options.update(_numbers(own, f"{path}.param_groups.{index}", tensors=True))
        elif not (is_module(obj) or is_torch_tensor(obj)):
            options.update(islice(_numbers(objects.state_of(obj, path), path), _MAX_OF_A_STATE))
    return options | defaults_of(objects)


def defaults_of(objects: Objects) -> Options:
    """The arguments of each optimizer, which training does not change."""
    return {
        key: value
        for path, obj in objects.by_path.items()
        if is_optimizer(obj)
        for key, value in _numbers(getattr(obj, "defaults", {}), f"{path}.defaults", tensors=True)
    }


def _numbers(value: Any, path: str, *, tensors: bool = False) -> Iterator[tuple[str, Any]]:
    if tensors and is_torch_tensor(value) and not value.ndim:
        value = value.item()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(key, int) or (isinstance(key, str) and key.isidentifier() and key != "_last_lr"):
                yield from _numbers(item, f"{path}.{key}", tensors=tensors)
    elif isinstance(value, float) and math.isfinite(value):
        yield path, float(value)
    elif type(value) in (bool, int) and abs(value) < 1 << 53:
        yield path, value


def _is_scheduler(obj: object) -> bool:
    return is_instance(getattr(obj, "scheduler", obj), "torch.optim.lr_scheduler", "LRScheduler")


def _has_stepped(objects: Objects, optimizer: Any) -> bool:
    entries = islice(objects.view(optimizer).inner.state.values(), 1)
    return any(not isinstance(entry, Mapping) or (entry and entry.get("step", 1)) for entry in entries)


@dataclass
class OptionCheck:
    """Made before the objects are loaded, and asked afterwards."""

    objects: Objects
    built: Mapping[str, Any]
    """The options that the saved job began with, as far as they are known."""
    changed_settings: Sequence[tuple[Any, Any]]
    """The old and the new value of each setting that differs from the run's."""
    is_resuming: bool

    def __post_init__(self) -> None:
        self.before = options_of(self.objects)
        by_path = self.objects.by_path
        self._tuned = tuple(f"{p}." for p, obj in by_path.items() if is_optimizer(obj) or _is_scheduler(obj))
        epochs = (f"{path}last_epoch" for path in self._tuned)
        self.are_new = not any(
            _has_stepped(self.objects, obj) for obj in by_path.values() if is_optimizer(obj)
        ) and all(self.before.get(key, 0) <= self.built.get(key, 0) for key in epochs)
        """Whether the objects are still as they were built."""
        self._choices = self._scheduler_choices()

    def _scheduler_choices(self) -> dict[str, Any]:
        """Those that are not single numbers and never change, such as a mode or a set of milestones."""
        return {
            f"{path}.{key}": value if isinstance(value, str) else sorted(value.elements())
            for path, obj in self.objects.by_path.items()
            if _is_scheduler(obj)
            for key, value in obj.state_dict().items()
            if isinstance(value, str | Counter) and type(obj).__module__.startswith("torch.")
        }

    def undone(self) -> list[str]:
        problems = [
            f"{path}: {saved} -> {self._choices[path]}"
            for path, saved in self._scheduler_choices().items()
            if self.is_resuming and self._choices.get(path, saved) != saved
        ]
        for path, saved in options_of(self.objects).items():
            if (given := self.before.get(path, saved)) == saved:
                continue
            first, is_tuned = self._first(path, saved), path.startswith(self._tuned)
            if first is None:  # a counter starts at 0 or 1, whatever the settings say
                is_undone = is_tuned and given not in (0, 1) and self._is_setting(saved, given)
            else:
                is_switch = type(given) is bool and ".param_groups." not in path  # a scheduler's own flag
                is_option = is_tuned and self.is_resuming and self.are_new and not is_switch
                is_undone = first != given and (is_option or self._is_setting(first, given))
            if is_undone:
                problems.append(f"{path}: {saved if first is None else first} -> {given}")
        return problems

    def _first(self, path: str, saved: Any) -> Any:
        if path in self.built or path.endswith(".initial_lr"):
            return self.built.get(path, saved)
        owner, _, option = path.partition(".param_groups.")
        default = f"{owner}.defaults.{option.partition('.')[2]}"
        return self.built.get(default) if self.before.get(default) == self.before[path] else None

    def _is_setting(self, old: Any, new: Any) -> bool:
        return any(
            (type(a) is bool) == (type(old) is bool)
            and math.isclose(a, old, rel_tol=1e-6)
            and math.isclose(b, new, rel_tol=1e-6)
            for a, b in self.changed_settings
            if isinstance(a, int | float) and isinstance(b, int | float)
        )

"""What the two trainers' adapters share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from loadstone.errors import FormatError, UsageError, warn
from loadstone.runs.metrics.records import metrics_row
from loadstone.runs.run import Run
from loadstone.runs.settings.encoding import describe_type, settings_to_json

Method = Callable[..., Any]

_MAX_DEPTH = 20


@dataclass(frozen=True)
class Options:
    """Those of `attach`."""

    every_n_steps: int | None
    check_data: bool


def require(owner: Any, *names: str) -> None:
    """Refuse a trainer that lacks one of these dotted names, before a save or a resume needs it."""
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise UsageError(
                f"This {type(owner).__name__} has no {name}, so its version is not one that loadstone knows. "
                "Upgrade both."
            ) from None


def wrap(undo: ExitStack, owner: Any, method: str, wrapper: Method) -> None:
    """Until `undo` closes, `owner.method(...)` calls `wrapper(original, ...)`."""
    require(owner, method)
    if method in vars(owner):
        undo.callback(setattr, owner, method, vars(owner)[method])
    else:
        undo.callback(delattr, owner, method)
    setattr(owner, method, partial(wrapper, getattr(owner, method)))


def skip(undo: ExitStack, owner: Any, *methods: str) -> None:
    """Until `undo` closes, these methods do nothing."""
    for method in methods:
        wrap(undo, owner, method, lambda *_, **__: None)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own)


def overrides(owner: Any, base: type, method: str) -> bool:
    return method in vars(owner) or getattr(type(owner), method, None) is not getattr(base, method)


class Frozen:
    """The parameters that a job froze or unfroze as it ran. No state dict says so."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._at_start = self._flags()

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._module.named_parameters()}

    def changes(self) -> dict[str, bool]:
        return {name: flag for name, flag in self._flags().items() if flag != self._at_start.get(name, flag)}

    def apply(self, changes: Mapping[str, bool]) -> None:
        for name, parameter in self._module.named_parameters():
            if name in changes:
                parameter.requires_grad_(changes[name])


def resume(run: Run, step: int, objects: Mapping[str, Any]) -> None:
    """The trainer's own state was read first, from the save of `step`. All else must come from there too."""
    if (found := run.resume(**objects, trainer={})) != step:
        raise FormatError(
            f"{run.path}: the newest sound save was that of step {step}, and is now that of {found}. "
            "Start the job again."
        )


def as_settings(value: Any, depth: int = 0) -> Any:
    """Hyperparameters hold classes, functions and modules too. Those are recorded by their names."""
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): as_settings(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [as_settings(item, depth + 1) for item in value]
    try:
        settings_to_json({"value": value})
    except UsageError:
        return f"<{getattr(value, '__qualname__', None) or describe_type(value)}>"
    return value


def log_numbers(run: Run, split: str, step: int, metrics: Mapping[str, Any]) -> None:
    """Trainers log text and tables too, and those must not end the job."""
    numbers = {}
    for name, value in metrics.items():
        try:
            metrics_row(split, step, {name: value})
            numbers[name] = value
        except UsageError:
            warn(f"{split}/{name} is not a number, so the run does not record it.")
    if numbers:
        run.log(split, step, **numbers)

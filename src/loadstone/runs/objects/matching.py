"""Whether a saved state fits an object, asked before anything is loaded."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from loadstone.checkpoints.saves.tree import Flattened, Unread
from loadstone.errors import MismatchError, lines
from loadstone.runs.objects.given import Objects, Pair, check_loadable, is_module, is_optimizer
from loadstone.runs.objects.memory import arrays_in, conflicting_ties
from loadstone.runs.objects.modules import plain_key, take_live_keys
from loadstone.runs.objects.nested import value_at
from loadstone.runs.objects.parameter_order import take_live_order
from loadstone.runs.settings.encoding import describe_type
from loadstone.runs.sharding.fsdp import has_flat_parameters
from loadstone.runs.sharding.optimizers import OptimizerView
from loadstone.runs.sharding.shards import Shards
from loadstone.tensors.frameworks import is_torch_tensor

_SHOWN = 10
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev")


def mismatch(where: object, heading: str, problems: Sequence[str], advice: str) -> MismatchError:
    more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
    listed = [f"  {problem}" for problem in [*problems[:_SHOWN], *more]]
    return MismatchError(lines(f"{where}: {heading}, so nothing was restored.", *listed, advice))


def fit(objects: Objects, states: Mapping[str, Any], classes: Mapping[str, str], where: object) -> list[Pair]:
    """Put the saved states under the objects' keys and in their order, or raise. No value is read."""
    for name, obj in objects.by_name.items():
        check_loadable(obj, name)
    by_name = {name: list(objects.pairs(name, obj, states[name])) for name, obj in objects.by_name.items()}
    pairs = [pair for of_name in by_name.values() for pair in of_name]
    models = [pair for pair in pairs if is_module(pair.live) and isinstance(pair.saved, dict)]
    places = {plain_key(f"{pair.path}.{key}"): at for pair in models for at, key in enumerate(pair.saved)}
    if empty := [path for pair in pairs for path in _without_memory(objects, pair)]:
        advice = "Call to_empty(device=...) on the model, and build its optimizer after that."
        if unsaved := [name for pair in models for name in _unsaved_buffers(pair)]:
            more = f" and {len(unsaved) - 1} more" * (len(unsaved) > 1)
            advice += f" Then compute {unsaved[0]}{more} again, since no save holds non-persistent buffers."
        raise mismatch(where, "these are on the meta device, and can hold no values", empty, advice)
    for name, of_name in by_name.items():
        if problems := [p for pair in of_name for p in _problems(objects, pair, classes, places)]:
            _, live, current, saved = of_name[-1]
            advice = (
                f"Build {name} as it was when saved, or take what you need from run.state_dict({name!r})."
            )
            if is_module(live) and isinstance(saved, Mapping) and _is_wrapped(current) != _is_wrapped(saved):
                advice = "Save and restore the plain model, not its DistributedDataParallel wrapper."
            raise mismatch(where, f"the save does not fit {name}", problems, advice)
    return pairs


def check_ties(pairs: Iterable[Pair], where: object) -> None:
    """Once the values are read."""

    def targets() -> Iterator[tuple[str, Any, Any]]:
        for path, live, current, saved in pairs:
            if is_torch_tensor(live):
                yield path, live, saved
            elif is_module(live) and isinstance(current, Mapping):
                yield from ((f"{path}.{key}", value, saved.get(key)) for key, value in current.items())

    if ties := [", ".join(paths) for paths in conflicting_ties(targets())]:
        advice = "Untie them, as they were when saved, or choose from run.state_dict()."
        raise mismatch(where, "these share their memory, and were saved with different values", ties, advice)


def _without_memory(objects: Objects, pair: Pair) -> Iterator[str]:
    def is_meta(value: Any) -> bool:
        return any(getattr(array, "is_meta", False) for array in arrays_in(value))

    if is_optimizer(pair.live):
        if is_meta([slot.parameter for slots in objects.view(pair.live).groups for slot in slots]):
            yield f"the parameters of {pair.path}"
    elif is_torch_tensor(pair.live):
        yield from [pair.path] * is_meta(pair.live)
    elif isinstance(pair.current, Mapping) and not isinstance(pair.live, dict):
        yield from (f"{pair.path}.{key}" for key, value in pair.current.items() if is_meta(value))


def _unsaved_buffers(pair: Pair) -> list[str]:
    keys = set(map(plain_key, pair.current))
    return [f"{pair.path}.{key}" for key, _ in pair.live.named_buffers() if plain_key(key) not in keys]


def _is_wrapped(state: Mapping[Any, Any]) -> bool:
    return all(str(key).startswith("module.") for key in state)


def _problems(
    objects: Objects, pair: Pair, classes: Mapping[str, str], places: Mapping[str, int]
) -> Iterator[str]:
    name, obj, current, saved = pair
    # The caller's own classes may be renamed, but two optimizers take each other's states in silence.
    both = (objects.class_name(obj), classes.get(name, ""))
    expected, found = (full.rpartition(".")[2] for full in both)
    are_torchs = all(full.startswith("torch.optim.") for full in both)
    if expected != found and (are_torchs or (found and _has_other_options(pair))):
        yield f"{name}: expected the state of {expected}, found that of {found}"
    elif saved is None and name not in objects.by_name:
        yield f"{name}: expected {_describe(obj)}, found no such key"
    elif is_torch_tensor(obj):
        if _describe(obj) != _describe(saved) and not isinstance(saved, Flattened):
            yield f"{name}: expected {_describe(obj)}, found {_describe(saved)}"
    elif not isinstance(current, Mapping):
        return
    elif not isinstance(saved, Mapping):
        yield f"{name}: expected a dict, found {_describe(saved)}"
    elif is_optimizer(obj):
        view = objects.view(obj)
        yield from (
            list(_group_problems(name, view, saved))
            or list(take_live_order(objects, pair, places))
            or _moment_problems(name, view, saved)
        )
    elif isinstance(obj, Mapping):
        return
    elif is_module(obj):
        take_live_keys(current, saved)
        yield from _weight_problems(name, current, saved, obj)
    elif current and all(map(_is_array, current.values())):
        yield from _weight_problems(name, current, saved, None)
    elif current and saved and current.keys().isdisjoint(saved):
        yield from _key_problems(name, current, saved)


def _has_other_options(pair: Pair) -> bool:
    def options(state: Any) -> set[Any]:
        return set(value_at(state, ("param_groups", 0)) or ()) - {"param_names", "initial_lr"}

    return is_optimizer(pair.live) and bool(saved := options(pair.saved)) and saved != options(pair.current)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Unread | Shards) or is_torch_tensor(value)


def _is_unshaped(value: object) -> bool:
    """Lazy layers and observers take their shapes from the state."""
    return type(value).__name__.startswith("Uninitialized") or getattr(value, "shape", None) == (0,)


def _describe(value: Any) -> str:
    if isinstance(value, Flattened):
        facts = {**value.facts, "class": str(value.facts.get("class")).rpartition(".")[2], "stride": None}
        listed = [f"{name}={item}" for name, item in facts.items() if name != "class" and item is not None]
        listed += [f"{name}: {_describe(item)}" for name, item in value.items()]
        return f"{facts['class']}({', '.join(listed)})"
    if _is_array(value) and not _is_unshaped(value):
        dtype = (
            value.tensor.dtype_name
            if isinstance(value, Unread)
            else getattr(value.dtype, "name", value.dtype)
        )
        return f"{str(dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a value of type {describe_type(value)}"


def _key_problems(name: str, current: Mapping[Any, Any], saved: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in current.items():
        if key not in saved:
            yield f"{name}.{key}: expected {_describe(value)}, found no such key"
    for key, value in saved.items():
        if key not in current:
            yield f"{name}.{key}: expected no such key, found {_describe(value)}"


def _weight_problems(
    name: str, current: Mapping[Any, Any], saved: Mapping[Any, Any], model: Any
) -> Iterator[str]:
    takes_it = cache(partial(_takes_its_state, model, saved))
    for key, value in current.items():
        is_tensor = isinstance(value, Flattened) or (_is_array(value) and not _is_unshaped(value))
        if key in saved and is_tensor and "_extra_state" not in str(key):
            expected, found = _describe(value), _describe(saved[key])
            if expected != found and not (
                _differ_in_shape(value, saved[key]) and takes_it(_loader_of(model, key))
            ):
                yield f"{name}.{key}: expected {expected}, found {found}"
    yield from _key_problems(name, current, saved)


def _loader_of(model: Any, key: object) -> str | None:
    """The path of the nearest module above `key` that loads in a way of its own, and so may resize it."""
    parts = str(key).split(".")[:-1]
    for path in (
        (".".join(parts[:length]) for length in range(len(parts), -1, -1)) if model is not None else ()
    ):
        with suppress(AttributeError):
            module = model.get_submodule(path)
            is_stock = module._load_from_state_dict.__module__.startswith("torch.nn.")
            if module._load_state_dict_pre_hooks or not is_stock:
                return path
    return None


def _takes_its_state(model: Any, saved: Mapping[Any, Any], path: str | None) -> bool:
    """Observers and fake quantizers resize their buffers as they load. A copy shows whether this one does."""
    if path is None or has_flat_parameters(model):
        return False
    prefix = f"{path}." * bool(path)
    state = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
    state = {key: value.read() if isinstance(value, Unread) else value for key, value in state.items()}
    try:
        copy.deepcopy(model.get_submodule(path)).load_state_dict(state)
    except Exception:  # whatever the caller's module raises, the answer is no
        return False
    return True


def _group_problems(name: str, optimizer: OptimizerView, saved: Mapping[Any, Any]) -> Iterator[str]:
    if "param_groups" not in saved or "state" not in saved:
        yield f"{name}.param_groups: expected the state of an optimizer, found no such key"
        return
    groups, saved_groups = optimizer.groups, saved["param_groups"]
    if len(groups) != len(saved_groups):
        yield f"{name}.param_groups: expected {len(groups)} groups, found {len(saved_groups)}"
        return
    for index, (group, saved_group) in enumerate(zip(groups, saved_groups, strict=True)):
        if len(group) != (count := len(saved_group["params"])):
            yield f"{name}.param_groups.{index}.params: expected {len(group)} of them, found {count}"


def _moment_problems(name: str, optimizer: OptimizerView, saved: Mapping[Any, Any]) -> Iterator[str]:
    for number, slot in optimizer.numbered(saved) if _is_stock(optimizer.inner) else ():
        for key, value in saved["state"].get(number, {}).items():
            if key in _MOMENTS and _differ_in_shape(slot.whole, value):
                yield (
                    f"{name}.state.{number}.{key}: expected the shape {tuple(slot.whole.shape)}, "
                    f"found {tuple(value.shape)}"
                )


def _is_stock(optimizer: object) -> bool:
    """Other optimizers may keep factored or projected moments under the same names."""
    return describe_type(optimizer).startswith("torch.optim.")


def _differ_in_shape(parameter: Any, value: Any) -> bool:
    has_shapes = _is_array(value) and not isinstance(parameter, Flattened) and not _is_unshaped(parameter)
    return has_shapes and tuple(value.shape) != tuple(parameter.shape)

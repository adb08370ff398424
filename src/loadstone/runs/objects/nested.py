"""Live objects inside a state: a warm-up scheduler's inner one, a dict's optimizers or parameters.

Others refer to them, so a restore fills them and does not replace them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone.runs.objects.memory import is_dense
from loadstone.runs.settings.encoding import check_depth
from loadstone.runs.sharding.shards import is_dtensor
from loadstone.tensors.frameworks import import_torch, is_torch_tensor

Keys = tuple[Any, ...]


def is_stateful(value: object) -> bool:
    has_both = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    return has_both and not isinstance(value, type | Mapping | list | tuple)


def live_objects_in(state: Any, name: str, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each object with a state of its own and each trained tensor, with the keys that lead to it."""
    check_depth(name, len(keys))
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from live_objects_in(value, name, (*keys, key))
    elif keys and (state.requires_grad and state.is_leaf if is_torch_tensor(state) else is_stateful(state)):
        yield keys, state


def views_in(state: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each tensor that shows the memory of another, as those of a model's `state_dict()` do."""
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from views_in(value, (*keys, key))
    elif is_dense(state) and not (state.requires_grad or state.is_meta or state.is_inference()):
        storage = (state._local_tensor if is_dtensor(state) else state).untyped_storage()
        users = import_torch()._C._storage_Use_Count(storage._cdata) - 1  # `storage` counts too
        if users > 1 and 0 not in state.stride():
            yield keys, state


def with_defaults_of(live: Any, saved: Any) -> Any:
    """A save holds no functions, so a defaultdict gets its factory from the one that it replaces."""
    if not (isinstance(live, Mapping) and isinstance(saved, dict)):
        return saved
    factory = live.default_factory if isinstance(live, defaultdict) else None
    for key, value in saved.items():
        if isinstance(value, dict):
            saved[key] = with_defaults_of(factory() if factory and key not in live else live.get(key), value)
    return defaultdict(factory, saved) if factory else saved


def value_at(state: Any, keys: Keys) -> Any:
    """None where the keys lead nowhere."""
    for key in keys:
        if isinstance(state, list | tuple):
            state = dict(enumerate(state))
        state = state.get(key) if isinstance(state, dict) else None
    return state


def with_value(state: Any, keys: Keys, value: object) -> Any:
    if not keys:
        return value
    changed = list(state) if isinstance(state, tuple) else state
    changed[keys[0]] = with_value(state[keys[0]], keys[1:], value)
    return tuple(changed) if isinstance(state, tuple) else changed

"""A torch module's state, for modules that quantize, compile, shard, or load in a way of their own."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone.checkpoints.saves.tree import Flattened
from loadstone.errors import UsageError
from loadstone.runs.objects.memory import arrays_in, is_dense, same_values
from loadstone.runs.objects.subclasses import flattened, is_wrapper_subclass
from loadstone.runs.sharding import fsdp

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)
_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def plain_key(key: Any) -> Any:
    """The key without the parts that torch's wrappers add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS) if isinstance(key, str) else key


def module_state(model: Any, name: str) -> Any:
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise UsageError(
            f"{name}: DeepSpeed's ZeRO-3 keeps the weights outside the model's state. "
            "Give the run to its trainer with attach(), or use the engine's save_checkpoint()."
        )
    state = fsdp.model_state(model) if fsdp.has_flat_parameters(model) else model.state_dict()
    for key, value in list(state.items()) if isinstance(state, dict) else ():
        if is_wrapper_subclass(value):
            state[key] = flattened(value, f"{name}.{key}", in_model=True)
    return state


def take_live_keys(current: Mapping[Any, Any], saved: Any) -> None:
    """Put a saved state under this model's keys, wherever either of the two was compiled."""

    def rekey(live: Mapping[Any, Any], stored: dict[Any, Any]) -> None:
        live_key, items = {plain_key(key): key for key in live}, list(stored.items())
        stored.clear()
        stored.update((live_key.get(plain_key(key), key), value) for key, value in items)

    if current.keys() != saved.keys() and len(set(map(plain_key, saved))) == len(saved):
        rekey(current, saved)
        rekey(getattr(current, "_metadata", {}), getattr(saved, "_metadata", {}))


def loads_plainly(model: Any) -> bool:
    """Whether only torch's own code loads it, which copies each tensor and cannot fail once they fit."""

    def functions(module: Any) -> Iterator[Any]:
        yield from (getattr(module, method) for method in _METHODS)
        for hook in (hook for kind in _HOOKS for hook in getattr(module, kind).values()):
            hook = getattr(hook, "hook", hook)
            yield getattr(hook, "func", hook)

    return all(
        str(getattr(function, "__module__", "")).startswith("torch.")
        for module in model.modules()
        for function in functions(module)
    )


def load_module(model: Any, name: str, saved: Any) -> None:
    """Afterwards its state equals `saved`, or this raises."""
    if fsdp.has_flat_parameters(model):
        fsdp.load_model(model, saved)
        return
    if not isinstance(saved, dict):
        model.load_state_dict(saved)
        return
    current, expected = module_state(model, name), dict(saved)
    for key, value in expected.items():
        if isinstance(value, Flattened):
            _fill(current[key], value)
            saved[key] = current[key].live
    if loads_plainly(model):
        model.load_state_dict(saved)
        return
    # A module may give keys that it does not take back, as those of bitsandbytes do with their scales.
    options = {"strict": False} if "strict" in inspect.signature(model.load_state_dict).parameters else {}
    for key in getattr(model.load_state_dict(saved, **options), "unexpected_keys", ()):
        _fill(current.get(key), expected.get(key))
    found = module_state(model, name)
    if wrong := [key for key, value in expected.items() if not same_values(found.get(key), value)]:
        raise ValueError(
            f"it does not take back {wrong[0]}{f' and {len(wrong) - 1} more' * (len(wrong) > 1)}, and has "
            "other values there. Build it from the same weights, quantized in the same way."
        )


def _fill(live: Any, saved: Any) -> None:
    for target, source in zip(arrays_in(live), arrays_in(saved), strict=False):
        if is_dense(target) and target.shape == source.shape:
            target.copy_(source)

"""Which stored tensor belongs in which of a module's parameters and buffers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from loadstone.checkpoints.transforms.architectures import Config, architecture_of, matches
from loadstone.checkpoints.transforms.layout import InMemory
from loadstone.checkpoints.transforms.lora import live as peft_keys
from loadstone.checkpoints.transforms.ties import same_values
from loadstone.checkpoints.transforms.wrappers import unwrapped
from loadstone.errors import MismatchError, UsageError
from loadstone.tensors.dtensors import is_dtensor
from loadstone.tensors.frameworks import import_torch
from loadstone.tensors.tensor import Tensor, from_array

EXTRA_STATE = "_extra_state"
_BATCH_COUNT = "num_batches_tracked"
_ADVICE = 'Use module.load_state_dict(loadstone.open(...).state_dict(framework="torch"))'


@dataclass
class Match:
    tensors: dict[str, Any]
    """By the module's keys. Of those that are tied, only the first is here."""
    missing: list[str]
    unexpected: list[str]


def live_tensors(module: Any) -> dict[str, Any]:
    """The module's state dict, after checking that writing to its tensors does change the module."""
    torch = import_torch()
    own = set(map(id, chain(module.parameters(), module.buffers())))
    live = dict(module.state_dict(keep_vars=True))
    for key, tensor in live.items():
        if key.endswith(EXTRA_STATE):
            continue
        if id(tensor) not in own:
            raise UsageError(
                f"The module computes {key} for its state dict, as FSDP1 and quantized layers do, so it "
                f"cannot be filled in place. {_ADVICE}, or load_into before wrapping it."
            )
        local = tensor._local_tensor if is_dtensor(tensor) else tensor
        is_wrapper = hasattr(local, "__tensor_flatten__") or torch.nn.parameter.is_lazy(local)
        if is_wrapper or local.layout != torch.strided or local.is_quantized:
            raise UsageError(f"The module's {key} is not a dense tensor of a known shape. {_ADVICE}.")
    return live


def match(name: str, module: Any, live: Mapping[str, Any], stored: Mapping[str, Any]) -> Match:
    found = {key: stored[key] for key in live if key in stored}
    unexpected = [key for key in stored if key not in live]
    if unexpected or any(_shape_of(found[key]) != _shape_of(live[key]) for key in found):
        translated, left_over = _translated(module, live, stored)
        if not unexpected or (len(translated), -len(left_over)) > (len(found), -len(unexpected)):
            found, unexpected = translated, left_over
    tied: dict[object, list[str]] = defaultdict(list)
    for key, tensor in live.items():
        tied[key if key.endswith(EXTRA_STATE) else id(tensor)].append(key)
    result = Match({}, [], unexpected)
    for keys in tied.values():
        if present := [key for key in keys if key in found]:
            _check_fit(name, present, found, live[keys[0]])
            result.tensors[keys[0]] = found[present[0]]
        elif keys[0].rpartition(".")[2] != _BATCH_COUNT:
            result.missing += keys
        elif live[keys[0]].is_meta:  # checkpoints from before torch 0.4.1 lack it, and torch accepts that
            result.tensors[keys[0]] = from_array(np.zeros((), np.int64))
    return result


def _translated(
    module: Any, live: Mapping[str, Any], stored: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Without wrappers' prefixes on either side, and in a transformers model's layout in memory."""
    config = _config_of(module)
    plain = unwrapped(stored, config)
    architecture = architecture_of(config, plain)
    model = InMemory(plain, architecture)
    spellings = zip(live, unwrapped(live, None), strict=True)
    has_one_adapter = len(peft_keys.adapter_names(live)) == 1
    names = {}
    for key, spelling in spellings:
        options = [spelling]
        if has_one_adapter:  # it takes its base's folder, or its adapter's, which may hold trained biases
            options += [peft_keys.stored_key(spelling), peft_keys.PREFIX + spelling]
        if own := next(filter(None, map(model.find, options)), None):
            names[key] = own
    used = {key for own in names.values() for key in model.stored_keys(own)}
    ignored = architecture.ignored if architecture else []
    left_over = [
        old for old, key in zip(stored, plain, strict=True) if not (key in used or matches(ignored, key))
    ]
    return {key: model.in_shape(own, _shape_of(live[key])) for key, own in names.items()}, left_over


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))  # extra state can be any object


def _config_of(module: Any) -> Config | None:
    """That of a transformers model, which may be the only child of wrappers."""
    while not hasattr(config := vars(module).get("config"), "to_dict"):
        children = list(module.children())
        if len(children) != 1:
            return None
        module = children[0]
    return {**config.to_dict(), "architectures": [type(module).__name__]}


def _check_fit(name: str, keys: list[str], found: Mapping[str, Any], live: Any) -> None:
    """`keys` are those of one live tensor."""
    for key in keys:
        tensor = found[key]
        if type(tensor) is not Tensor or tensor.quantization or not tensor._element.in_torch:
            raise MismatchError(f"{name}: {key} is sparse, quantized or of a rare dtype. {_ADVICE}.")
        if not key.endswith(EXTRA_STATE) and tensor.shape != tuple(live.shape):
            raise MismatchError(
                f"{name}: {key} has the shape {tensor.shape}, and the module's has {tuple(live.shape)}. "
                "Build the module with the config that it was saved with."
            )
        if not (tensor.is_meta or found[keys[0]].is_meta or same_values(found[keys[0]], tensor)):
            raise MismatchError(
                f"{name}: the module ties {key} to {keys[0]}, and their stored values differ, so one would "
                "be lost. Build the module without that tie."
            )

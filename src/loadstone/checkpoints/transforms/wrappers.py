"""Takes from a model's keys what its wrappers put there: DDP, torch.compile, FSDP, a LightningModule."""

from collections.abc import Collection

from loadstone.checkpoints.transforms.architectures import (
    Config,
    architecture_of,
    first_parts,
    fit,
    has_any_module,
)
from loadstone.checkpoints.transforms.keys import without_inner_wrappers
from loadstone.tensors.sink import Weights

_MAX_DEPTH = 5


def unwrapped(weights: Weights, config: Config | None, base_keys: Collection[str] = ()) -> Weights:
    """The keys of the model that `config` describes, or that has `base_keys`, in the same order."""
    weights = without_inner_wrappers(weights)
    prefix = _outer_prefix(weights.keys(), config, base_keys)
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items()} if prefix else weights


def _outer_prefix(keys: Collection[str], config: Config | None, base_keys: Collection[str]) -> str:
    """Whatever a wrapper calls its model, every key starts with that, and the model has no such module."""
    options = {"": keys}
    prefix = ""
    while len(options) <= _MAX_DEPTH and len(first := first_parts(keys)) == 1 and all("." in k for k in keys):
        if (part := first.pop()) == "base_model":  # PEFT's own, which an adapter keeps
            return prefix
        prefix += f"{part}."
        keys = options[prefix] = [key.partition(".")[2] for key in keys]
    if len(options) == 1:
        return ""
    for prefix, keys in options.items():
        if base_keys and all(key in base_keys for key in keys):
            return prefix
    by_ddp = max((prefix for prefix in options if not prefix.replace("module.", "")), key=len)
    fits = {}
    for prefix, keys in options.items():
        architecture = architecture_of(config, keys) if len(prefix) >= len(by_ddp) else None
        if architecture and has_any_module(architecture, keys):
            fits[prefix] = fit(architecture, keys)
    best = max(fits, key=fits.__getitem__, default=by_ddp)
    # The keys of a model without its head load as they are, so only a full fit is worth a change.
    return best if by_ddp not in fits or fits[best] == 1 else by_ddp

"""The state dict of a live PEFT model, parted into the adapter's file and the base model."""

import re
from collections.abc import Collection
from typing import NamedTuple

from loadstone.checkpoints.transforms.lora.config import LoraConfig, is_named
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor

PREFIX = "base_model.model."
# PEFT keeps a table of each kind by adapter name. The adapter's own file leaves the name out.
_OF_AN_ADAPTER = re.compile(
    r"(?P<module>.+?)\.(?P<kind>lora_\w+|modules_to_save|token_adapter\.trainable_tokens_\w+)"
    r"\.(?!(?:weight|bias)$)(?P<name>[^.]+)(?P<rest>\..+)?"
)
_AROUND_THE_BASE = re.compile(r"\.(?:token_adapter\.base_layer|base_layer|original_module)(?=\.)")


class Parts(NamedTuple):
    adapter: dict[str, Tensor]
    """Under the keys of `adapter_model.safetensors`."""
    base: dict[str, Tensor]
    """Under the keys of the model without PEFT. It may be empty."""
    others: list[str]
    """The keys of other adapters."""


def is_live(keys: Collection[str]) -> bool:
    """Whether these are keys of a PEFT model of any method, and not those of an adapter's file."""
    return any(_OF_AN_ADAPTER.fullmatch(key) or ".default." in f"{key}." for key in keys if _is_peft(key))


def _is_peft(key: str) -> bool:
    return key.startswith(("base_model.", "prompt_encoder.")) or ".lora_" in key


def has_peft_keys(keys: Collection[str]) -> bool:
    return is_live(keys) or any(".base_layer." in key or ".lora_A." in key for key in keys)


def adapter_names(keys: Collection[str]) -> list[str]:
    return list(dict.fromkeys(found["name"] for key in keys if (found := _OF_AN_ADAPTER.fullmatch(key))))


def plain_key(key: str) -> str:
    """What the model without PEFT calls it."""
    return _AROUND_THE_BASE.sub("", f".{key.removeprefix(PREFIX)}")[1:]


def stored_key(key: str) -> str:
    """What an adapter's file, or else the base model's, calls a key of a live PEFT model."""
    found = _OF_AN_ADAPTER.fullmatch(key)
    if found is None:
        return plain_key(key)
    kind, rest = found["kind"], found["rest"] or ""
    inside = {"modules_to_save": rest, "lora_magnitude_vector": f".{kind}"}.get(kind, f".{kind}{rest}")
    return PREFIX + found["module"].removeprefix(PREFIX) + inside


def parted(weights: Weights, config: LoraConfig, name: str, trained: Collection[str]) -> Parts:
    """`trained` are keys of the base that the adapter must hold too."""
    parts = Parts({}, {}, [])
    frozen = {}
    wrapped, embeddings = set(), set()
    for key, tensor in weights.items():
        found = _OF_AN_ADAPTER.fullmatch(key)
        if found is None:
            frozen[key] = parts.base[plain_key(key)] = tensor
        elif found["name"] != name:
            parts.others.append(key)
        elif not _is_derived(found["module"], found["kind"], config):
            module, kind = found["module"], found["kind"]
            parts.adapter[stored_key(key)] = tensor
            wrapped |= {module} if kind.startswith("lora_") else set()
            if kind == "lora_embedding_A" or (kind == "lora_A" and is_named(module, ["lm_head"])):
                embeddings.add(f"{module}.base_layer.weight")
    for key, tensor in frozen.items():
        is_wrapped = key.removesuffix(".base_layer.bias") in wrapped
        is_bias = key.endswith("bias") and (
            config.bias == "all" or (config.bias == "lora_only" and is_wrapped)
        )
        has_moved = key.endswith((".running_mean", ".running_var"))  # these change in frozen layers too
        is_saved = (
            is_bias or has_moved or key in trained or (key in embeddings and tensor._element.itemsize > 1)
        )
        if is_saved and ".original_module." not in key:
            parts.adapter[PREFIX + key.removeprefix(PREFIX)] = tensor
    return parts


def _is_derived(module: str, kind: str, config: LoraConfig) -> bool:
    """Trainable tokens keep the rows that they started from, and a tied output layer repeats them."""
    indices = config.trainable_token_indices
    is_own = (
        is_named(module, list(indices)) if isinstance(indices, dict) else not is_named(module, ["lm_head"])
    )
    return kind.startswith("token_adapter") and not (kind.endswith("_delta") and is_own)

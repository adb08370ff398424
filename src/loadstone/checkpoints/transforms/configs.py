"""A conversion's edits to a config. transformers loads in its dtype, and quantized if it says so."""

import re
from collections.abc import Callable
from typing import Any

from loadstone.checkpoints.transforms.architectures import MAX_DEPTH, Config, nested_configs
from loadstone.checkpoints.transforms.precision import FLOATS

QUANTIZATION = ("quantization_config", "compression_config")
DTYPE = ("dtype", "torch_dtype")
# A field is taken to decide what the tensors compute, unless its name shows it to be of one of these kinds.
_OF_TRAINING = r"drop(out)?(_|$)|dropout|^mask_|init|loss|noise|jitter|checkpointing|(^|_)task(_|$)|problem"
_OF_GENERATION = r"token_id$|tokens$|cache|beam|^(min|max)_|window"
_OF_THE_LOADER = r"^(output_(attentions|hidden_states|\w*logits)|return_dict|architectures|auto_map)$|^tie_"
_BESIDE_THE_TENSORS = re.compile(f"{_OF_TRAINING}|{_OF_GENERATION}|{_OF_THE_LOADER}")


def is_quantized(config: Config | None) -> bool:
    return any(each.get(key) for each in nested_configs(config or {}) for key in QUANTIZATION)


def without_quantization(config: Config) -> dict[str, Any]:
    return _edited(config, lambda each: {k: v for k, v in each.items() if k not in QUANTIZATION})


def with_dtype(config: Config, dtype: str | None) -> dict[str, Any]:
    return _edited(
        config, lambda each: {**each, **{k: dtype for k in DTYPE if dtype and each.get(k) in FLOATS}}
    )


def vocabularies(config: Config) -> set[int]:
    texts = (config, config.get("text_config"))
    return {
        each["vocab_size"] for each in texts if isinstance(each, dict) and type(each.get("vocab_size")) is int
    }


def with_vocabulary(config: Config, old: int, new: int) -> dict[str, Any]:
    text = config.get("text_config")
    inner = {"text_config": with_vocabulary(text, old, new)} if isinstance(text, dict) else {}
    return {**config, **inner} | ({"vocab_size": new} if config.get("vocab_size") == old else {})


def changed_fields(a: Config, b: Config, depth: int = 0) -> list[str]:
    """The fields that both configs have with other values, less those that say how a model was saved."""
    changed = []
    for key, ours in a.items():
        if key not in b or key.startswith("_") or key.endswith("_version") or key in (*DTYPE, *QUANTIZATION):
            continue
        if isinstance(ours, dict) and isinstance(b[key], dict) and depth < MAX_DEPTH:
            changed += [f"{key}.{inner}" for inner in changed_fields(ours, b[key], depth + 1)]
        elif ours != b[key]:
            changed.append(key)
    return changed


def conflicting_fields(a: Config, b: Config) -> list[str]:
    """Those of `changed_fields` by which the same tensors are another function, or name other labels."""
    return [
        path
        for path in changed_fields(_with_named_labels(a), _with_named_labels(b))
        if path.startswith("label2id.") or not any(map(_BESIDE_THE_TENSORS.search, path.split(".")))
    ]


def _with_named_labels(config: Config) -> Config:
    """transformers calls a label LABEL_0 if nobody has named it."""
    labels = config.get("id2label")
    named = {k: v for k, v in labels.items() if v != f"LABEL_{k}"} if isinstance(labels, dict) else {}
    return {**config, "id2label": named}


def _edited(config: Config, edit: Callable[[Config], dict[str, Any]], depth: int = 0) -> dict[str, Any]:
    return {
        key: _edited(value, edit, depth + 1)
        if isinstance(value, dict) and key not in QUANTIZATION and depth < MAX_DEPTH
        else value
        for key, value in edit(config).items()
    }

"""A conversion's edits to a config. transformers loads in its dtype, and quantized if it says so."""

from collections.abc import Callable
from typing import Any

from loadstone.checkpoints.transforms.architectures import MAX_DEPTH, Config, nested_configs
from loadstone.checkpoints.transforms.precision import FLOATS

QUANTIZATION = ("quantization_config", "compression_config")
DTYPE = ("dtype", "torch_dtype")


def is_quantized(config: Config | None) -> bool:
    return any(each.get(key) for each in nested_configs(config or {}) for key in QUANTIZATION)


def without_quantization(config: Config) -> dict[str, Any]:
    return _edited(config, lambda each: {k: v for k, v in each.items() if k not in QUANTIZATION})


def with_dtype(config: Config, dtype: str | None) -> dict[str, Any]:
    return _edited(
        config, lambda each: {**each, **{k: dtype for k in DTYPE if dtype and each.get(k) in FLOATS}}
    )


def _edited(config: Config, edit: Callable[[Config], dict[str, Any]], depth: int = 0) -> dict[str, Any]:
    return {
        key: _edited(value, edit, depth + 1)
        if isinstance(value, dict) and key not in QUANTIZATION and depth < MAX_DEPTH
        else value
        for key, value in edit(config).items()
    }

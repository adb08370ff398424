"""An adapter's config. Only the fields that are known to leave the arithmetic as it is here are accepted."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from loadstone.errors import FormatError, UsageError

# They describe the adapter or its training, and have no part in the merged values.
_WITHOUT_EFFECT = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
        *("lora_dropout", "layers_pattern", "megatron_config", "megatron_core", "runtime_config"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
        *("qalora_group_size", "modules_to_tie", "target_modules_to_tie", "ensure_weight_tying"),
    }
)
# Any other start changes the base, or may.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_OF_THE_SCALE = re.compile("alpha|scal|rslora")
_USE_PEFT = "Merge it with PEFT's merge_and_unload, if PEFT can."


class LoraConfig(msgspec.Struct, kw_only=True):
    peft_type: str = "LORA"
    task_type: str | None = None
    r: int
    lora_alpha: float
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_dora: bool | None = False
    lora_bias: bool | None = False
    fan_in_fan_out: bool | None = False
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | str | None = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @property
    def changes_base(self) -> bool:
        start = self.init_lora_weights
        return isinstance(start, str) and start.lower() not in _PLAIN_STARTS

    def targets(self, name: str) -> bool:
        if isinstance(self.target_modules, str):
            return bool(re.fullmatch(self.target_modules, name))
        return is_named(name, self.target_modules)

    def rank_of(self, name: str) -> int:
        return int(_by_pattern(self.rank_pattern, name, self.r))

    def scale_of(self, name: str) -> float:
        rank = self.rank_of(name)
        alpha = _by_pattern(self.alpha_pattern, name, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _by_pattern(values: Mapping[str, float] | None, name: str, default: float) -> float:
    found = (value for pattern, value in (values or {}).items() if re.match(rf"(.*\.)?({pattern})$", name))
    return next(found, default)


def is_named(name: str, endings: list[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def is_lora(stored: Mapping[str, Any]) -> bool:
    return bool(stored.get("peft_type", "LORA") == "LORA")


def scale_fields(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What an adapter of any method multiplies its tensors by. No tensor shows it, as it does the rank."""
    return {name: value for name, value in stored.items() if value and _OF_THE_SCALE.search(name)}


def lora_config(stored: Mapping[str, Any], where: object) -> LoraConfig:
    if not is_lora(stored):
        raise UsageError(f"{where}: the adapter's method is {stored['peft_type']}, and not LoRA. {_USE_PEFT}")
    try:
        config = msgspec.convert(stored, LoraConfig)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            re.compile(f"({pattern})")
        if isinstance(config.target_modules, str):
            re.compile(config.target_modules)
        if min([config.r, *(config.rank_pattern or {}).values()]) < 1:
            raise ValueError("a rank is below 1")
    except (msgspec.ValidationError, re.error, ValueError) as error:
        raise FormatError(
            f"{where}: the adapter's config is not valid ({error}). Use the one that PEFT saved."
        ) from error
    return config


def refuse_unknown_fields(stored: Mapping[str, Any], where: object) -> None:
    """Each release of PEFT adds variants. One that is switched off is null, false or empty."""
    for name, value in stored.items():
        if value and name not in _WITHOUT_EFFECT and name not in LoraConfig.__struct_fields__:
            raise UsageError(
                f"{where}: the adapter's config sets {name}, which loadstone cannot merge. {_USE_PEFT}"
            )

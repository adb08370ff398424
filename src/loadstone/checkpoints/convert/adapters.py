"""A PEFT model in a conversion: its adapter is written alone, or merged into a base."""

import re
from dataclasses import dataclass, replace
from typing import Any

from loadstone.checkpoints.convert.model import Model
from loadstone.checkpoints.convert.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFiles
from loadstone.checkpoints.transforms.architectures import (
    Config,
    architecture_named,
    architecture_of,
    class_for_task,
    first_parts,
    is_custom,
    named_class,
    nested_configs,
    table,
)
from loadstone.checkpoints.transforms.configs import DTYPE, QUANTIZATION
from loadstone.checkpoints.transforms.keys import listed
from loadstone.checkpoints.transforms.layout import InMemory
from loadstone.checkpoints.transforms.lora import live
from loadstone.checkpoints.transforms.lora.adapter import Adapter, adapter_of
from loadstone.checkpoints.transforms.lora.config import is_lora, lora_config, refuse_unknown_fields
from loadstone.checkpoints.transforms.lora.merge import merged
from loadstone.checkpoints.transforms.precision import FLOATS, main_dtype
from loadstone.checkpoints.transforms.ties import same_when_rounded
from loadstone.checkpoints.weights.quantized.groups import groups_in
from loadstone.errors import MismatchError, UsageError
from loadstone.io.text import parse_json
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor, identity

_DIFFUSERS_CONFIG = "lora_adapter_metadata"
_DEFAULT_LABELS = 2


@dataclass(frozen=True)
class _Peft:
    config: dict[str, Any]
    adapter: Weights
    """Under the keys of `adapter_model.safetensors`."""
    frozen: Weights
    """The base model as it was in training, if the source holds it."""


def holds_adapter(model: Model) -> bool:
    keys = model.weights
    is_wrapped = any(key.startswith(("base_model.", "prompt_encoder.")) for key in keys)
    if ADAPTER_CONFIG in model.files.contents and ADAPTER_WEIGHTS not in model.parts:
        return is_wrapped or live.has_peft_keys(keys) or CONFIG not in model.files.contents
    # Some models with code of their own have LoRA layers for good.
    return live.has_peft_keys(keys) and (is_wrapped or not is_custom(model.config or {}))


def needs_config(model: Model) -> bool:
    """False for a lone file of LoRA matrices, as diffusers and ComfyUI load it."""
    return model.config is not None or ADAPTER_CONFIG in model.files.contents or live.is_live(model.weights)


def _parted(model: Model) -> tuple[Model, _Peft]:
    stored = model.files.parsed(ADAPTER_CONFIG)
    if stored is None:
        example = next((key for key in model.weights if re.search(r"\.(lora_|default\b)", key)), "base_layer")
        raise UsageError(
            f"{model.name}: it holds a PEFT model, with keys such as {example}, and the adapter's config is "
            f"missing. No tensor holds its alpha. Put {ADAPTER_CONFIG} beside the weights: "
            "model.peft_config['default'].save_pretrained(folder) writes it. For the tensors as they are, "
            "convert to a .safetensors file."
        )
    if (keys := model.files.run.adapter_keys) and set(keys.values()) <= model.weights.keys():
        return model, _Peft(stored, {key: model.weights[saved] for key, saved in keys.items()}, {})
    if not live.is_live(model.weights):
        return model, _Peft(stored, model.weights, {})
    names = live.adapter_names(model.weights)
    name = model.files.run.adapter or (names[0] if len(names) == 1 else "default")
    config = lora_config(stored, model.name) if is_lora(stored) else None
    parts = config and live.parted(model.weights, config, name, model.files.run.trained)
    if not (config and parts and parts.adapter) or any(name in key.split(".") for key in parts.base):
        raise UsageError(
            f"{model.name}: it holds a whole PEFT model, and loadstone can take only one named LoRA adapter "
            f"out of one. For the adapter's tensors, pass --include '*.{name}' --rename-key {name}= (with "
            "--rename-key modules_to_save= if it has those, and --include '*.bias' if it trains biases). "
            "For all the weights, convert to a .safetensors file."
        )
    adapter_of(model.name, parts.adapter, config)  # refuses a config that is not of these weights
    return model.without(dict.fromkeys(parts.others, "of another adapter")), _Peft(
        stored, parts.adapter, parts.base
    )


def as_adapter(model: Model) -> Model:
    """The folder that `PeftModel.from_pretrained` loads."""
    model, peft = _parted(model)
    weights = peft.adapter
    if is_lora(peft.config) and not any(key.startswith(live.PREFIX) for key in weights):
        weights = {live.PREFIX + key: tensor for key, tensor in weights.items()}  # PEFT skips any other key
    if peft.frozen:
        model = model.noting("This is the adapter alone. Pass --base MODEL to merge it into its base.")
    # Beside config.json, transformers would look for the base's weights in this folder.
    files = model.files.without(r"(generation_|\w*quant\w*_)?config\.json")
    return replace(
        model,
        weights=weights,
        config=None,
        files=files,
        file_name=ADAPTER_WEIGHTS,
        checked_against=f"its {ADAPTER_CONFIG}" if peft.frozen else None,
    )


def merged_into(model: Model, base: Model) -> Model:
    """What PEFT's `merge_and_unload` gives, under the keys and with the files of `base`."""
    if ADAPTER_CONFIG not in model.files.contents and _DIFFUSERS_CONFIG in model.header:
        return _merged_components(model, base)
    if ADAPTER_WEIGHTS in base.parts and base.source == model.source:
        parts = {path: part for path, part in base.parts.items() if path != ADAPTER_WEIGHTS}
        base = replace(base, parts=parts, files=base.files.without(ADAPTER_CONFIG))
    model, peft = _parted(model)
    _refuse_other_type(model, peft, base)
    config = _config_for(model, base)
    result = _merged(_adapter(model, peft, base), base, config, peft.config.get("task_type"))
    is_own = peft.frozen and base.source == model.source
    if is_own or named_class(result.config or {}) != named_class(base.config or {}):
        result = replace(result, checked_against=None)  # the base is no check of itself, or of another head
    return _reporting(model, result)


def _refuse_other_type(model: Model, peft: _Peft, base: Model) -> None:
    """Many model types share their keys and shapes. PEFT records the class of some adapters' models."""
    recorded = peft.config.get("auto_mapping")
    name = recorded.get("base_model_class") if isinstance(recorded, dict) else None
    if not (isinstance(name, str) and name in table().classes and architecture_of(base.config, base.weights)):
        return
    if table().classes[name].type not in [
        each.get("model_type") for each in nested_configs(base.config or {})
    ]:
        raise MismatchError(
            f"{model.name}: the adapter was trained on a {name}, and {base.name} is another type of model. "
            "Pass the model that it was trained on as --base."
        )


def own_base(model: Model) -> Model:
    """The base model that a run or a trainer's shards hold beside the adapter."""
    frozen = _parted(model)[1].frozen
    if not frozen:
        raise UsageError(f"{model.name}: it holds an adapter, and no base model. Pass that model as --base.")
    return replace(model, weights=frozen, files=model.files.without(ADAPTER_CONFIG))


def _reporting(source: Model, result: Model) -> Model:
    return replace(
        result,
        name=source.name,
        files=replace(source.files.without(ADAPTER_CONFIG), not_copied=source.files.not_copied).over(
            result.files
        ),
        parts={**result.parts, **{p: part for p, part in source.parts.items() if p != ADAPTER_WEIGHTS}},
        selected=source.selected,
        other_candidates=source.other_candidates,
        left_out={**source.left_out, **result.left_out},
        notes=(*source.notes, *result.notes),
    )


def _config_for(model: Model, base: Model) -> Config | None:
    """A run knows the head and vocabulary that were trained, and the base how its weights are stored."""
    if not (model.config and base.config):
        return base.config or model.config
    if model.config.get("model_type") != base.config.get("model_type"):
        return base.config
    storage = (*QUANTIZATION, *DTYPE)
    own = {key: value for key, value in model.config.items() if key not in storage}
    return own | {key: base.config[key] for key in storage if key in base.config}


def _adapter(model: Model, peft: _Peft, base: Model) -> Adapter:
    config = lora_config(peft.config, model.name)
    refuse_unknown_fields(peft.config, model.name)
    adapter = adapter_of(model.name, peft.adapter, config)
    quantized = set(model.dequantized)
    for group in groups_in(peft.frozen):
        quantized.update(map(identity, (group.values, *group.parts.values())))
    frozen = {key: tensor for key, tensor in peft.frozen.items() if identity(tensor) not in quantized}
    adapted = {f"{layer.module}.weight" for layer in adapter.layers}
    is_own = bool(peft.frozen) and base.source is not None and base.source == model.source
    if config.changes_base and not (is_own or adapted <= frozen.keys()):
        raise UsageError(
            f"{model.name}: init_lora_weights={config.init_lora_weights!r} changed the base model when the "
            "adapter was made, so the adapter does not fit the published one. Save it with PEFT's "
            "path_initial_model_for_weight_conversion, or merge it with merge_and_unload."
        )
    changed = (
        {} if is_own else _changed({k: t for k, t in frozen.items() if k not in adapter.replacements}, base)
    )
    if (others := [key for key in changed if key in adapted]) and not config.changes_base:
        raise MismatchError(
            f"{model.name}: it was trained on other weights than {base.name} has, such as {others[0]}. Pass "
            f"the model that it was trained on, or --base {model.name} for the copy that it holds. To merge "
            "into another model, first convert it without --base."
        )
    adapter.replacements |= changed
    return adapter


def _changed(frozen: Weights, base: Model) -> dict[str, Tensor]:
    """The tensors that training left otherwise than the base has them, such as batch statistics."""
    architecture = architecture_of(base.config, base.weights)
    stored = InMemory(base.weights, architecture)
    ties = architecture.tied if architecture else {}
    changed: dict[str, Tensor] = {}
    for key, tensor in frozen.items():
        name = stored.find(key) or (stored.find(ties[key]) if key in ties else None)
        if name is None or (stored[name].dtype_name not in FLOATS and tensor.dtype_name in FLOATS):
            # The base lacks a head that was never trained, or holds the tensor quantized.
            changed |= {key: tensor} if name is None and not architecture else {}
        elif not same_when_rounded(tensor, stored[name]):
            changed[key] = tensor
    return changed


def _merged(adapter: Adapter, base: Model, config: Config | None, task: str | None) -> Model:
    architecture = architecture_of(base.config, base.weights)
    result = merged(adapter, base.weights, base.config, architecture)
    if config is not None and base.config is not None and result.config is not None:
        config = {**config, **{k: v for k, v in result.config.items() if base.config.get(k) != v}}
    dtypes = base.dtypes
    usual = BY_NAME[main_dtype(base.weights) or "float32"]
    rounding = {
        key: dtypes.get(key, usual)
        for key, tensor in result.weights.items()
        if tensor is not base.weights.get(key) and tensor.dtype_name in FLOATS
    }
    model = replace(base, weights=result.weights, config=config, rounding=rounding, checked_against=base.name)
    model = model.noting(f"Merged {len(adapter.layers):,} LoRA layers into {base.name}.")
    return _with_new_head(model, result.added, task) if result.added and config else model


def _with_new_head(model: Model, head: list[str], task: str | None) -> Model:
    """A classifier that was trained on a language model is of another class, with labels of its own."""
    config = dict(model.config or {})
    name = class_for_task(config, task, first_parts(head))
    if name is None:
        raise UsageError(
            f"{model.name}: the adapter brings {listed(head)}, and loadstone does not know a class with that "
            "head. Pass a --base that was saved with the head, or merge it with PEFT's merge_and_unload."
        )
    config["architectures"] = [name]
    shapes = [model.weights[key].shape for key in head if len(model.weights[key].shape) == 2]
    # A head may have a square layer before the one that has a row for each label.
    outputs = [rows for rows, columns in shapes if rows != columns] or [rows for rows, _ in shapes]
    if outputs and len(config.get("id2label") or range(_DEFAULT_LABELS)) != min(outputs):
        labels = {str(number): f"LABEL_{number}" for number in range(min(outputs))}
        config |= {"id2label": labels, "label2id": {label: int(n) for n, label in labels.items()}}
    architecture = architecture_named(name, config)
    stored = InMemory(model.weights, architecture)
    known = architecture.modules | architecture.base_modules
    unused = [key for n in stored.names if n.partition(".")[0] not in known for key in stored.stored_keys(n)]
    model = model.without(dict.fromkeys(unused, f"{name} has no such layer"))
    return replace(model, config=config)


def _merged_components(model: Model, base: Model) -> Model:
    """diffusers keeps the configs in the header, and starts each field and key with its component."""
    stored = parse_json(model.header[_DIFFUSERS_CONFIG], model.name)
    components = [""] if "r" in stored else [f"{name}." for name in first_parts(model.weights)]
    parts = dict(base.parts)
    for start in sorted(components):
        config = {key.removeprefix(start): value for key, value in stored.items() if key.startswith(start)}
        own = {key.removeprefix(start): t for key, t in model.weights.items() if key.startswith(start)}
        path = next((path for path in parts if path.startswith(f"{start[:-1]}/")), None)
        if path is None and (len(components) > 1 or not base.weights):
            raise MismatchError(
                f"{model.name}: the adapter is for {start[:-1] or 'one model'}, and {base.name} is not "
                "that alone. Pass the model or pipeline that it was trained on as --base."
            )
        target = parts[path] if path else base
        result = _merged(_adapter(model, _Peft(config, own, {}), target), target, target.config, None)
        parts |= {path: result} if path else {}
        base = replace(base, parts=parts, checked_against=base.name) if path else result
    return _reporting(replace(model, files=ModelFiles()), base)

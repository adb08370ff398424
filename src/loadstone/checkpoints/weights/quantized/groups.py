"""In a flat state dict, only the keys beside a weight tell that it is quantized. They must stay with it."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loadstone.errors import UsageError
from loadstone.tensors.tensor import Tensor, identity

# ComfyUI takes a layer for quantized by these marks, whatever its dtype.
LAYER_MARK = "comfy_quant"
MODEL_MARK = "scaled_fp8"
HEADER_MARK = "_quantization_metadata"

_PACKED_NAMES = ("qweight", "W_q", "qdata")
_PACKED_SUFFIX = re.compile(r"_(packed|blocks)$")
_DESCRIBES = re.compile(r"(^|[._])(scales?|zeros?|zero_point|absmax|shape|idx|format|quant)([._]|$)")
_FOR_ACTIVATIONS = re.compile(r"(.*[._])?(input|output|activation|[qkv]|kv|prob)([._].*)?", re.DOTALL)


@dataclass
class Group:
    """A quantized weight, and the tensors that describe it."""

    module: str
    """What its keys start with, up to a dot."""
    name: str
    values: Tensor
    parts: dict[str, Tensor] = field(default_factory=dict)
    """What the real values depend on, by the rest of their keys."""
    activation_scales: dict[str, Tensor] = field(default_factory=dict)
    marks: dict[str, Tensor] = field(default_factory=dict)
    """By their whole keys, since one may stand for a whole model."""

    @property
    def key(self) -> str:
        return self.module + self.name

    @property
    def stem(self) -> str:
        return plain_key(self.name)


def plain_key(key: str) -> str:
    """The key of the real values."""
    return _PACKED_SUFFIX.sub("", key)


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype_name.startswith(("float8_e4", "float8_e5"))


def _is_narrow(tensor: Tensor) -> bool:
    return is_fp8(tensor) or bool(re.fullmatch(r"u?int(8|16|32)|float4_e2m1fn_x2", tensor.dtype_name))


def _split(key: str) -> tuple[str, str]:
    return key[: (at := key.rfind(".") + 1)], key[at:]


def _is_layers_weight(name: str) -> bool:
    return plain_key(name) == "weight" or name in _PACKED_NAMES


def groups_in(stored: Mapping[str, Any]) -> list[Group]:
    """By a rule and not by known names, so that a scheme which we cannot decode is still found."""
    tensors = {key: value for key, value in stored.items() if type(value) is Tensor}
    narrow = {
        element for element, tensor in {t._element: t for t in tensors.values()}.items() if _is_narrow(tensor)
    }
    if not narrow:
        return []
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module = _split(key)[0]
        # bitsandbytes keeps its parts under the key of the weight, one or two levels down.
        for _ in range(2):
            if module[:-1] in tensors or module.endswith("quant_state."):
                module = _split(module[:-1])[0]
        modules[module][key[len(module) :]] = tensor
    model_marks = {module: names[MODEL_MARK] for module, names in modules.items() if MODEL_MARK in names}
    groups: list[Group] = []
    for module, names in modules.items():
        marks = {
            f"{prefix}{MODEL_MARK}": mark for prefix, mark in model_marks.items() if module.startswith(prefix)
        }
        groups += _groups_of_module(module, names, narrow, marks)
    return groups


def _groups_of_module(
    module: str, names: dict[str, Tensor], narrow: Collection[object], marks: dict[str, Tensor]
) -> Iterator[Group]:
    names = {
        name: tensor for name, tensor in names.items() if name != MODEL_MARK and not name.endswith("bias")
    }
    groups = {
        plain_key(name): Group(module, name, tensor)
        for name, tensor in names.items()
        if tensor.shape and not tensor.quantization and "." not in name and not _DESCRIBES.search(name)
        if tensor._element in narrow or f"{name}.absmax" in names or (name == "weight" and marks)
    }
    layer = next((group for group in groups.values() if _is_layers_weight(group.name)), None)
    if layer:
        groups = {stem: each for stem, each in groups.items() if each is layer or is_fp8(each.values)}
    # A scale may not name its weight. Integers are more often a mask or indices.
    suspects = [each for each in groups.values() if is_fp8(each.values) or "weight" in each.name][:1]
    for name, tensor in names.items():
        stems = (name[: cut.start()] for cut in reversed(list(re.finditer(r"[._]|$", name[:200]))))
        owner = next((groups[stem] for stem in stems if stem in groups), layer)
        if owner is None and suspects and "scale" in name.lower():
            owner = suspects[0]
        if owner is None or owner.name == name:
            continue
        if name == LAYER_MARK:
            owner.marks[module + name] = tensor
        elif _FOR_ACTIVATIONS.fullmatch(name.removeprefix(owner.stem)[:200]):
            owner.activation_scales[name] = tensor
        elif owner is layer or _DESCRIBES.search(name) or "scale" in name.lower():
            owner.parts[name] = tensor
    for group in groups.values():
        is_packed = group.name in _PACKED_NAMES or group.name == "weight_packed"
        is_described = (
            group.parts if group.values._element in narrow else any(map(_DESCRIBES.search, group.parts))
        )
        if is_packed or is_described or is_fp8(group.values):
            group.marks |= marks
            yield group


def _layers_in(header: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    with suppress(KeyError, ValueError, RecursionError):
        match json.loads(header[HEADER_MARK]):
            case {"layers": dict(layers)} as whole:
                return dict(whole), layers
    return {}, {}


def _listed_as(group: Group, layers: Collection[str]) -> str | None:
    """The header may leave out a prefix that all of the model's keys have."""
    parts = group.module[:-1].split(".")[-100:]
    return next((name for at in range(len(parts)) if (name := ".".join(parts[at:])) in layers), None)


def marks_in_header(header: Mapping[str, str], groups: list[Group]) -> dict[str, Any]:
    """What the header says of each weight, by its key."""
    layers = _layers_in(header)[1]
    return {group.key: layers[name] for group in groups if layers and (name := _listed_as(group, layers))}


def _keys_by_identity(weights: Mapping[str, Any]) -> dict[object, list[str]]:
    found = defaultdict(list)
    for key, value in weights.items():
        if type(value) is Tensor:
            found[identity(value)].append(key)
    return found


def header_for(header: Mapping[str, Any], groups: list[Group], weights: Mapping[str, Any]) -> dict[str, Any]:
    """`header`, listing only the layers that are still quantized in `weights`, under their names there."""
    whole, layers = _layers_in(header)
    if not layers:
        return dict(header)
    keys, kept = _keys_by_identity(weights), {}
    for group in groups:
        if name := _listed_as(group, layers):
            prefix = group.module[: -len(name) - 1]
            for key in keys.get(identity(group.values), ()):
                kept[_split(key)[0][:-1].removeprefix(prefix)] = layers[name]
    others = {key: value for key, value in header.items() if key != HEADER_MARK}
    return others | {HEADER_MARK: json.dumps(whole | {"layers": kept})} if kept else others


def with_parts(
    name: str, groups: list[Group], weights: Mapping[str, Any], excluded: Mapping[str, Any]
) -> dict[str, Any]:
    """`weights` after filters and renames, with scales and marks where their weights now are.

    Those of an `excluded` weight go too. A weight that is left without one of them is refused.
    """
    keys, unwanted = _keys_by_identity(weights), _keys_by_identity(excluded)
    kept = [group for group in groups if identity(group.values) in keys]
    needed = {identity(tensor) for group in kept for tensor in _companions(group).values()}
    new_keys: dict[str, str | None] = {}
    added = {}
    for group in groups:
        own = keys.get(identity(group.values), [])
        for old_key, tensor in _companions(group).items():
            same, is_model_mark = identity(tensor), _split(old_key)[1] == MODEL_MARK
            if same not in needed and (identity(group.values) in unwanted or old_key in group.marks):
                new_keys |= dict.fromkeys(keys.get(same, ()))
            elif own and is_model_mark and same not in keys and same not in unwanted:
                added[old_key if own[0].startswith(_split(old_key)[0]) else MODEL_MARK] = tensor
            elif len(own) == len(keys.get(same, ())) == 1 and not is_model_mark:
                new_keys[keys[same][0]] = _beside(own[0], group, old_key[len(group.module) :], keys[same][0])
    moved = [(new_keys.get(key, key), value) for key, value in weights.items()]
    result = {key: value for key, value in moved if key is not None}
    if len(result) < sum(key is not None for key, _ in moved):
        raise UsageError(
            f"{name}: the scales of two quantized weights would get one name. Change the renaming."
        )
    result = added | result
    _refuse_parted(name, kept, result)
    return result


def _companions(group: Group) -> dict[str, Tensor]:
    beside = group.parts | group.activation_scales
    return {group.module + name: tensor for name, tensor in beside.items()} | group.marks


def _beside(key: str, group: Group, part: str, part_key: str) -> str:
    """The key for `part` now that its weight has `key`. A part that was given another name keeps it."""
    module, name = _split(key)
    if part.startswith(group.stem) and f".{part_key}".endswith(f".{part}"):
        return module + plain_key(name) + part.removeprefix(group.stem)
    return module + part if f".{part_key}".endswith(f".{part}") else part_key


def _refuse_parted(name: str, groups: list[Group], weights: Mapping[str, Any]) -> None:
    now: dict[object, set[object]] = defaultdict(set)
    for group in groups_in(weights) if groups else ():
        now[identity(group.values)].update(map(identity, _companions(group).values()))
    for group in groups:
        needed = {group.module + part: tensor for part, tensor in group.parts.items()} | group.marks
        for key, tensor in needed.items():
            if identity(tensor) not in now[identity(group.values)]:
                role = "a mark" if key in group.marks else "the scale" if "scale" in key else "a part"
                raise UsageError(
                    f"{name}: {key} is {role} of a quantized weight, {group.key}, which is wrong without it. "
                    "Keep both, and rename only their layer, or pass --dtype to write the real values."
                )

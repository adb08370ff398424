"""Quantized weights made into their real values, or refused where those are not known."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.folders import config_in
from loadstone.checkpoints.weights.live_keys import is_wrapper_tensor
from loadstone.checkpoints.weights.paths import TensorGraph
from loadstone.checkpoints.weights.quantized import groups, schemes
from loadstone.checkpoints.weights.quantized.groups import Group
from loadstone.errors import UsageError
from loadstone.pickles.stub import Stub, attributes, describe
from loadstone.tensors.composite import Composite
from loadstone.tensors.dequantize import scaled
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.tensor import Tensor, identity

_TORCHAO_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_CACHE_SCALE = re.compile(r"([qkv]|kv|prob)_(scale|zero_point)")
_FOR_ACTIVATIONS = "it scales activations, which dequantized weights do not need"


@dataclass
class Dequantized:
    weights: dict[str, Any] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)
    """Those of `weights` that were quantized."""
    absorbed: list[Tensor] = field(default_factory=list)
    """The stored tensors that went into them."""
    left_out: dict[str, str] = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)
    """For each of `keys`, the dtype or the layout that the file has."""


@dataclass(frozen=True)
class _Object:
    """A quantized weight that the file holds as one object, which safetensors cannot."""

    kind: str
    parts: dict[str, Tensor]
    """By what their keys add to the weight's own. The first holds the quantized values."""
    real: Tensor | None


class Quantized:
    """The quantized weights of a checkpoint, found in all of it: a selection may leave out a scale."""

    def __init__(
        self, name: str, graph: TensorGraph, stored: Mapping[str, Tensor], container: Container
    ) -> None:
        self._name = name
        self._container = container
        self._objects = {identity(next(iter(each.parts.values()))): each for each in _objects(graph)}
        self._groups = [
            each for each in groups.groups_in(stored) if identity(each.values) not in self._objects
        ]
        self._group_of = {identity(group.values): group for group in self._groups}

    @cached_property
    def _config(self) -> Mapping[str, Any]:
        """The `quantization_config` beside the weights."""
        for location in self._container.locations[:1]:
            config = config_in(location.parent)
            for each in (config, config.get("text_config")):
                match each:
                    case {"quantization_config": dict(found)} | {"compression_config": dict(found)}:
                        return found
        return {}

    @cached_property
    def _header_marks(self) -> dict[str, Any]:
        return groups.marks_in_header(self._container.header, self._groups)

    @cached_property
    def _has_plain_fp8(self) -> bool:
        """Beside scaled weights, FP8 without a scale has lost it. Only ComfyUI mixes the two."""
        if self._header_marks or any(group.marks for group in self._groups):
            return True
        return not (any(group.parts for group in self._groups) or self._config.get("quant_method"))

    def _is_plain(self, group: Group) -> bool:
        return not group.parts and groups.is_fp8(group.values) and self._has_plain_fp8

    def _real(self, group: Group) -> Tensor | None:
        own = group.marks.get(group.module + groups.LAYER_MARK)
        mark = (schemes.json_in(own) or "unknown") if own else self._header_marks.get(group.key)
        return schemes.real_values(group, self._config, mark)

    def dequantized(
        self, chosen: Mapping[str, Any], *, casts: bool, keeps_unknown: bool = False
    ) -> Dequantized:
        """`chosen`, fit for a conversion that `casts` or does not.

        A weight that cannot be dequantized raises `UsageError`, or with `keeps_unknown` stays as stored.
        """
        result = Dequantized()
        dropped: dict[object, str | None] = {}
        for key, value in chosen.items():
            if type(value) is Tensor and value.dtype_name == "void16":
                result.weights[key] = value if keeps_unknown else self._as_bfloat16(key, value, casts)
                result.absorbed.append(value)
                continue
            same = identity(next(iter(value.parts.values())) if isinstance(value, Composite) else value)
            group, whole = self._group_of.get(same) if casts else None, self._objects.get(same)
            if group and self._is_plain(group):
                dropped |= dict.fromkeys(map(identity, group.marks.values()))
                result.absorbed += group.marks.values()
                group = None
            real, new_key, parts = None, key, []
            if whole:
                real, kind, parts = whole.real if casts else None, whole.kind, [*whole.parts.values()]
                new_key = (
                    key if isinstance(value, Composite) else key.removesuffix(next(iter(whole.parts))) or key
                )
            elif group:
                real, kind, new_key = self._real(group), group.values.dtype_name, groups.plain_key(key)
                parts = [group.values, *group.parts.values(), *group.marks.values()]
            if not (whole or group) or (real is None and keeps_unknown):
                result.weights[key] = value
                continue
            if real is None or (new_key != key and new_key in chosen):
                raise self._refusal(new_key, whole, group, casts)
            result.weights[new_key], result.stored_as[new_key] = real, kind
            result.keys.append(new_key)
            result.absorbed += parts
            dropped |= dict.fromkeys(map(identity, parts))
            dropped |= dict.fromkeys(
                map(identity, group.activation_scales.values() if group else ()), _FOR_ACTIVATIONS
            )
        if dropped:
            dropped |= dict.fromkeys(self._cache_scales(chosen) if result.keys else (), _FOR_ACTIVATIONS)
            _drop(result, dropped)
        return result

    def _as_bfloat16(self, key: str, tensor: Tensor, casts: bool) -> Tensor:
        """NumPy's files have no name for bfloat16, so MLX, JAX and ml_dtypes store it as two raw bytes."""
        if not casts:
            raise UsageError(
                f"{self._name}: {key} holds raw values of two bytes, which are likely bfloat16, since "
                "NumPy's files have no name for that. Pass --dtype bfloat16 to take them so."
            )
        return Tensor(tensor._storage, BY_NAME["bfloat16"], tensor.shape, tensor._strides, tensor._offset)

    def _cache_scales(self, chosen: Mapping[str, Any]) -> Iterable[object]:
        """Some models have parameters of these names, which are vectors."""
        for key, value in chosen.items():
            module, _, name = key.rpartition(".")
            is_named_so = type(value) is Tensor and _CACHE_SCALE.fullmatch(name) and module not in chosen
            if is_named_so and (value.size == 1 or self._config.get("kv_cache_scheme")):
                yield identity(value)

    def _refusal(self, key: str, whole: _Object | None, group: Group | None, casts: bool) -> UsageError:
        if group:
            kind = f"{group.values.dtype_name} with {', '.join(group.parts)[:200] or 'no scale'}"
            method = self._config.get("quant_method")
            kind += f", by {method}" if method else ", and no config.json beside it says how"
        else:
            kind = whole.kind if whole else ""
        if whole and whole.real and not casts:
            problem = "safetensors cannot hold that"
            advice = "Pass --dtype float32 (or another) for its real values, or --all for its stored parts"
        else:
            problem = "loadstone cannot compute its real values, so the result would be another model"
            keeping = "Leave out --dtype" if group else "Use --all without --dtype"
            advice = f"{keeping} to keep it as it is stored, or dequantize it with the library that made it"
        return UsageError(f"{self._name}: {key} is quantized ({kind}), and {problem}. {advice}.")

    def parts_in(self, chosen: Mapping[str, Any]) -> list[str]:
        """The keys of `chosen` that hold quantized values, or what describes them."""
        parts = [part for each in self._objects.values() for part in each.parts.values()]
        for group in self._groups:
            parts += [group.values, *group.parts.values()] if group.parts else []
        found = set(map(identity, parts))
        return [key for key, value in chosen.items() if type(value) is Tensor and identity(value) in found]

    def with_parts(self, weights: Mapping[str, Any], excluded: Mapping[str, Any]) -> Mapping[str, Any]:
        """Call this after filters and renames, so that scales and marks go where their weights went."""
        return groups.with_parts(self._name, self._groups, weights, excluded) if self._groups else weights

    def header_for(self, header: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
        return groups.header_for(header, self._groups, weights)


def _drop(result: Dequantized, reasons: Mapping[object, str | None]) -> None:
    for key, value in list(result.weights.items()):
        if type(value) is Tensor and (same := identity(value)) in reasons:
            del result.weights[key]
            if reason := reasons[same]:
                result.left_out[key] = reason


def _objects(graph: TensorGraph) -> Iterator[_Object]:
    for node in graph.containers():
        if type(node) is Composite and node.decode:
            yield _Object(
                node.layout, {f".{key}": part for key, part in node.parts.items()}, node.dequantize()
            )
        elif is_wrapper_tensor(node) and describe(node).name.startswith(("torchao.", "optimum.quanto.")):
            parts = {f".{key}": part for key, part in graph.flatten([("", node)]).items()}
            parts = {".qdata": parts[".qdata"], **parts} if ".qdata" in parts else parts
            yield _Object(describe(node).name, parts, _torchao_values(node, parts))


def _torchao_values(stub: Stub, parts: dict[str, Tensor]) -> Tensor | None:
    """Further parts, such as the scale that AWQ puts on activations, change what the layer computes."""
    if describe(stub).name.rpartition(".")[2] not in _TORCHAO_CLASSES:
        return None
    if not {".qdata", ".scale"} <= parts.keys() <= {".qdata", ".scale", ".zero_point"}:
        return None
    values, block = parts[".qdata"], attributes(stub).get("block_size")
    if not (isinstance(block, list | tuple) and values.shape and schemes.are_numbers(*parts.values())):
        return None
    scale, *zero_point = grids = [
        schemes.grid_for(parts[key], values.shape, tuple(block))
        for key in (".scale", ".zero_point")
        if key in parts
    ]
    if scale is None or None in grids:
        return None
    return scaled(values, scale, next(iter(zero_point), None), tuple(block))

"""A state dict as a JSON tree and a flat table of tensors. `checkpoints.saves.tree` reads it back.

What JSON lacks is an object with one key that starts with "$", such as {"$tuple": [1, 2]}.
"""

import base64
import json
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from loadstone.checkpoints.saves.tree import COLLECTIONS, Flattened, OptimizerState
from loadstone.errors import UsageError
from loadstone.runs.objects.nested import is_stateful
from loadstone.runs.objects.subclasses import flattened, is_wrapper_subclass
from loadstone.runs.settings.encoding import check_depth, describe_type, mapping_node
from loadstone.runs.sharding.shards import Part, Shards, Spread, dtype_of, is_sharded_tensor, shards_of
from loadstone.tensors.frameworks import Array, import_torch, is_torch_tensor
from loadstone.tensors.safetensors import METADATA_KEY


@dataclass
class Packed:
    tree: Any = None
    tensors: dict[str, Shards] = field(default_factory=dict)
    """By their paths."""
    class_name: str = ""
    holds: list[str] = field(default_factory=list)
    """The paths of the objects inside it."""
    weights: set[str] = field(default_factory=set)
    """The keys of tensors for which one rank's cannot stand for another's. Buffers differ under DDP too."""
    frozen: set[str] = field(default_factory=set)
    """The keys of parameters that are not trained, and so are likely to be the same in the next save."""


@dataclass
class _Packing:
    tensors: dict[str, Shards]
    state_of: Callable[[Any], Any]
    numpy_tag: str
    key_of: dict[object, str] = field(default_factory=dict)


def pack(
    state: object,
    name: str,
    state_of: Callable[[Any], Any] = lambda inner: inner.state_dict(),
    *,
    as_torch: bool = False,
) -> Packed:
    """Errors give the value's path, starting at `name`. With `as_torch`, NumPy arrays restore as tensors."""
    packing = _Packing({}, state_of, "$tensor" if as_torch else "$array")
    return Packed(_pack(state, name, packing, 0), packing.tensors)


def _refuse(path: str, what: str, advice: str) -> UsageError:
    return UsageError(f"{path}: {what} cannot be saved. {advice}")


def _pack(value: Any, path: str, packing: _Packing, depth: int) -> Any:
    check_depth(path, depth)
    if value is None or type(value) in (str, bool, int, float):
        return _pack_leaf(value, path)
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        return _pack_tensor(value, path, packing)

    def inner(item: object, key: object) -> Any:
        return _pack(item, f"{path}.{key}", packing, depth + 1)

    if isinstance(value, Shards):
        return {"$tensor": _register(value, path, packing)}
    if isinstance(value, Spread):  # the plan joins the ranks' entries into an ordinary dict
        return {"$spread": [value.group, [[key, inner(item, key)] for key, item in value.items()]]}
    if is_wrapper_subclass(value):
        value = flattened(value, path, in_model=False)
    if isinstance(value, Flattened):
        return {"$subclass": [_pack_mapping(value, inner), inner(value.facts, "facts")]}
    if isinstance(value, OptimizerState):
        return {"$optimizer": [_pack_mapping(value, inner), list(value.names)]}
    if is_torch_tensor(value):
        return _pack_tensor(value, path, packing)
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        return _pack_array(value, path, packing)
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return {"$scalar": _pack_array(np.asarray(value), path, packing)}
    if isinstance(value, Mapping):
        return _pack_mapping(value, inner)
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [inner(item, index) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"$deque": [items, value.maxlen]}
        if describe_type(value) == "torch.Size":
            return {"$size": items}
        return next(({tag: items} for tag, kind in COLLECTIONS.items() if isinstance(value, kind)), items)
    if is_stateful(value):
        return _pack(packing.state_of(value), path, packing, depth + 1)
    return _pack_leaf(value, path)


def _pack_mapping(value: Mapping[Any, Any], inner: Any) -> Any:
    node = mapping_node([[inner(key, key), inner(item, key)] for key, item in value.items()])
    if isinstance(value, Counter):
        return {"$counter": node}
    if isinstance(value, OrderedDict):
        # torch keeps each layer's version in this attribute, and reads old layouts without it.
        return {"$ordered": [node, inner(getattr(value, "_metadata", None), "_metadata")]}
    return node


def _pack_leaf(value: Any, path: str) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": json.dumps(value)}
    if isinstance(value, int) and value.bit_length() > 53:  # other JSON readers would round it
        return {"$int": hex(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"$complex": repr(value)}
    if isinstance(value, PurePath):
        return {"$path": value.as_posix()}
    if (kind := describe_type(value)) in ("torch.dtype", "torch.device"):
        return {"$" + kind.removeprefix("torch."): str(value).removeprefix("torch.")}
    raise _refuse(path, f"a value of type {kind}", "Use tensors, plain values and objects with state_dict().")


def _check_plain(tensor: Any, path: str) -> None:
    if type(tensor).__torch_dispatch__ is not import_torch().Tensor.__torch_dispatch__ or tensor.is_nested:
        raise _refuse(path, f"a {describe_type(tensor)}", "Convert it to a plain tensor first.")


def _pack_tensor(tensor: Any, path: str, packing: _Packing) -> Any:
    torch = import_torch()
    if torch.nn.parameter.is_lazy(tensor) or (not is_sharded_tensor(tensor) and tensor.is_meta):
        raise _refuse(path, "a tensor that has no values yet", "Initialise the model first.")
    if shards := shards_of(tensor, path):
        for part in shards.parts:
            _check_plain(part.values, path)
        return {"$tensor": _register(shards, path, packing)}
    _check_plain(tensor, path)
    if tensor.layout == torch.sparse_coo:
        indices = _pack_tensor(tensor._indices(), f"{path}.indices", packing)
        values = _pack_tensor(tensor._values(), f"{path}.values", packing)
        return {"$sparse": [indices, values, list(tensor.shape), tensor.is_coalesced()]}
    if tensor.layout != torch.strided:
        raise _refuse(path, f"a tensor with the layout {tensor.layout}", "Make it dense or sparse COO.")
    if tensor.dtype == torch.complex128:
        return {"$pairs": _pack_tensor(torch.view_as_real(tensor.resolve_conj()), path, packing)}
    memory = (tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return {"$tensor": _register(_whole(tensor.detach(), memory), path, packing)}


def _pack_array(array: Array, path: str, packing: _Packing) -> Any:
    if array.dtype == np.complex128:
        return {"$pairs": _pack_array(np.stack([array.real, array.imag], axis=-1), path, packing)}
    return {packing.numpy_tag: _register(_whole(array, (array.ctypes.data, array.strides)), path, packing)}


def _whole(array: Any, memory: tuple[object, ...]) -> Shards:
    shape = tuple(array.shape)
    return Shards(shape, dtype_of(array), [Part((0,) * len(shape), array)], memory=(memory, array.dtype))


def _register(shards: Shards, path: str, packing: _Packing) -> str:
    """The tensor's key in the table. Tied weights, which are the same memory, get one key."""
    if shards.dtype.safetensors in (None, "F4"):
        raise _refuse(
            path, f"an array of dtype {shards.dtype.name}", "Convert it to a numeric dtype or a list."
        )
    identity = (shards.memory or shards, shards.dtype, shards.shape)
    if identity in packing.key_of and 0 not in shards.shape:
        return packing.key_of[identity]
    if shards.group and 0 in shards.shape:  # no rank has a part of it
        shards = _whole(np.empty(shards.shape, shards.dtype.numpy), ())
    key = unused_key(path.partition(".")[2].encode(errors="replace").decode() or path, packing.tensors)
    packing.tensors[key] = shards
    packing.key_of[identity] = key
    return key


def unused_key(key: str, taken: Container[str]) -> str:
    while key in taken or key == METADATA_KEY:
        key += "~"
    return key

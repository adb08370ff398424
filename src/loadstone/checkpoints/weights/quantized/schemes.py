"""The table of quantization schemes. Each gives the values of its library, or None if it does not fit."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from loadstone.checkpoints.weights.quantized.groups import Group, is_fp8
from loadstone.tensors.boxes import Box
from loadstone.tensors.dequantize import FLOAT32, Codes, mapped, scaled, unpacked
from loadstone.tensors.dtypes import BY_NAME, DType
from loadstone.tensors.frameworks import Array
from loadstone.tensors.tensor import Tensor, checked_shape, computed_from
from loadstone.tensors.views import permuted, reshaped, values_in

Settings = Mapping[str, Any]
Scheme = Callable[[Group, Settings], Tensor | None]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BFLOAT16 = BY_NAME["bfloat16"]
_FLOATS = ("float32", "float16", "bfloat16")
_MX_BLOCK = 32
_NV_BLOCK = 16
_MAX_JSON_BYTES = 1 << 16


def are_numbers(*tensors: Tensor) -> bool:
    return all(
        not (t.is_meta or t.quantization)
        and re.fullmatch(r"u?int(8|16|32|64)|b?float(8_\w+|16|32|64)", t.dtype_name)
        for t in tensors
    )


def json_in(tensor: Tensor) -> Any:
    """What a tensor of bytes spells, or None."""
    if tensor.dtype_name == "uint8" and 0 < tensor.nbytes <= _MAX_JSON_BYTES:
        with suppress(ValueError, RecursionError):
            return json.loads(tensor.numpy().tobytes())
    return None


def grid_for(numbers: Tensor, shape: tuple[int, ...], block: tuple[int, ...]) -> Tensor | None:
    """`numbers` with one for each block. Their shape may differ from that by axes of length 1."""
    if len(block) != len(shape) or not all(type(length) is int and length > 0 for length in block):
        return None
    grid = tuple(-(-whole // length) for whole, length in zip(shape, block, strict=True))
    if [length for length in numbers.shape if length != 1] != [length for length in grid if length != 1]:
        return None
    return numbers if numbers.shape == grid else reshaped(numbers, grid)


def _last_axes(shape: tuple[int, ...], *lengths: Any) -> tuple[int, ...]:
    return (1,) * (len(shape) - len(lengths)) + lengths


def _parts(group: Group, *suffixes: str) -> list[Tensor] | None:
    """The parts with these endings. Any other changes what the layer computes, as AWQ's input scale does."""
    names = [group.stem + suffix for suffix in suffixes]
    return [group.parts[name] for name in names] if group.parts.keys() == set(names) else None


def _only_scale(group: Group) -> Tensor | None:
    names = {group.stem + suffix for suffix in ("_scale", "_scale_inv", "_scales")} | {
        "scale_weight",
        "scale",
    }
    return next(iter(group.parts.values())) if len(group.parts) == 1 and group.parts.keys() <= names else None


def _powers_of_two(scale: Tensor) -> Tensor | None:
    """E8M0, which is often stored as uint8."""
    if scale.dtype_name not in ("uint8", "float8_e8m0fnu"):
        return None
    return Tensor(scale._storage, BY_NAME["float8_e8m0fnu"], scale.shape, scale._strides, scale._offset)


def _fp4(values: Tensor, scale: Tensor | None, block: int, element: DType) -> Tensor | None:
    if scale is None or values._element.itemsize != 1 or is_fp8(values):
        return None
    codes = Codes(values, 2 * values.shape[-1], lambda: _E2M1, bits=4)
    blocks = _last_axes(codes.shape, block)
    grid = grid_for(scale, codes.shape, blocks)
    return scaled(codes, grid, None, blocks, element) if grid and codes.width % block == 0 else None


def _mxfp4(group: Group, settings: Settings) -> Tensor | None:
    values, scale = group.values, _only_scale(group)
    if not group.name.endswith("_blocks"):
        return _fp4(values, scale and _powers_of_two(scale), _MX_BLOCK, _BFLOAT16)
    # gpt-oss has an axis for the blocks, and its model wants the last two axes swapped.
    if len(values.shape) != 4 or values.shape[-1] != _MX_BLOCK // 2:
        return None
    rows = reshaped(values, (*values.shape[:2], math.prod(values.shape[2:])))
    real = _fp4(rows, scale and _powers_of_two(scale), _MX_BLOCK, _BFLOAT16)
    return real and permuted(real, (0, 2, 1))


def _nvfp4(group: Group, settings: Settings) -> Tensor | None:
    """compressed-tensors divides by its second scale, and ModelOpt multiplies."""
    divided = _parts(group, "_scale", "_global_scale")
    if not (parts := divided or _parts(group, "_scale", "_scale_2")):
        return None
    scale, second = parts
    if second.size != 1 or not is_fp8(scale):
        return None
    number = cache(lambda: np.float32(second.numpy().item()))
    both = mapped(scale, lambda scales: scales / number() if divided else scales * number(), second)
    return _fp4(group.values, both, _NV_BLOCK, FLOAT32)


def _fp8(group: Group, settings: Settings) -> Tensor | None:
    """With one scale, one for each row, or a grid of them. MXFP8 has a power of two for 32 values."""
    values, scale = group.values, _only_scale(group)
    if scale is None or "float" not in values.dtype_name or not are_numbers(values):
        return None
    given = settings.get("weight_block_size")
    blocks = [_last_axes(values.shape, *given)] if isinstance(given, list) and given else []
    if powers := _powers_of_two(scale):
        blocks.append(_last_axes(values.shape, _MX_BLOCK))
    if "float" in scale.dtype_name:
        blocks.append(_block_by_shapes(values.shape, scale.shape))
    elif not powers:
        return None
    grids = ((grid_for(powers or scale, values.shape, block), block) for block in blocks)
    return next((scaled(values, grid, None, block) for grid, block in grids if grid), None)


def _block_by_shapes(shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks are a power of two long, and the last may be cut short. So at most one length fits."""
    if math.prod(scales) == 1:
        return shape
    block = tuple(
        length if count == 1 else next((1 << n for n in range(32) if -(-length >> n) == count), 0)
        for length, count in zip(shape, (*scales, *[1] * len(shape)), strict=False)
    )
    # A fused layer has a few scales for its rows, one for each part, and does not say how long those are.
    cut = [length for length, whole in zip(block[:-1], shape, strict=False) if 1 < length < whole]
    is_by_part = cut and (len(scales) < len(block) or block[-1] == shape[-1] > min(cut))
    return () if is_by_part else block


def _bitsandbytes(group: Group, settings: Settings) -> Tensor | None:
    """NF4 and FP4, whose blocks run over the flat tensor. The scales may be quantized in turn."""
    state_key = next((name for name in group.parts if ".quant_state.bitsandbytes__" in name), None)
    state = json_in(group.parts[state_key]) if state_key else None
    if not isinstance(state, dict) or (dtype := state.get("dtype")) not in _FLOATS:
        return None
    shape, block = state.get("shape"), state.get("blocksize")
    nested = (".nested_absmax", ".nested_quant_map") if "nested_offset" in state else ()
    parts = _parts(group, str(state_key).removeprefix(group.stem), ".absmax", ".quant_map", *nested)
    if not parts:
        return None
    try:
        count = math.prod(shape := checked_shape(shape))
    except ValueError:
        return None
    scale: Tensor | None = parts[1]
    if nested:
        scale = _looked_up(
            parts[1], parts[1].size, 8, parts[4], parts[3], state.get("nested_blocksize"), FLOAT32
        )
        offset = state["nested_offset"]
        scale = (
            mapped(scale, lambda values: values + np.float32(offset))
            if scale and type(offset) is float
            else None
        )
    real = scale and _looked_up(group.values, count, 4, parts[2], scale, block, BY_NAME[str(dtype)])
    return real and reshaped(real, shape)


def _looked_up(
    values: Tensor, count: int, bits: int, table: Tensor, scale: Tensor, block: Any, element: DType
) -> Tensor | None:
    lookup = cache(lambda: table.numpy().astype(np.float32))
    codes = Codes(reshaped(values, (values.size,)), count, lookup, bits, high_first=bits == 4)
    grid = grid_for(scale, (count,), (block,))
    if grid is None or table.shape != (1 << bits,) or values.size != codes.units(count):
        return None
    return scaled(codes, grid, None, (block,), element)


def _configured(
    values: Tensor | Codes, scale: Tensor, zero: Tensor | None, settings: Settings
) -> Tensor | None:
    """compressed-tensors says how long its blocks are, and computes in the dtype of the scale."""
    shape, structure = values.shape, settings.get("block_structure")
    blocks = {
        "tensor": shape,
        "channel": _last_axes(shape, shape[-1]),
        "group": _last_axes(shape, settings.get("group_size")),
        "block": _last_axes(shape, *structure) if isinstance(structure, list) and structure else (),
    }
    block = blocks.get(str(settings.get("strategy")), ())
    grid, zeros = grid_for(scale, shape, block), zero and grid_for(zero, shape, block)
    if not grid or (zero and not zeros) or scale.dtype_name not in _FLOATS:
        return None
    return (
        None
        if zero is None and settings.get("symmetric") is False
        else scaled(values, grid, zeros, block, scale._element)
    )


def _one_to_a_byte(group: Group, settings: Settings) -> Tensor | None:
    parts = _parts(group, "_scale") or _parts(group, "_scale", "_zero_point")
    fits = group.values.dtype_name == "int8" if settings.get("type") == "int" else is_fp8(group.values)
    return (
        _configured(group.values, parts[0], next(iter(parts[1:]), None), settings) if parts and fits else None
    )


def _packed_integers(group: Group, settings: Settings) -> Tensor | None:
    parts = _parts(group, "_shape", "_scale") or _parts(group, "_shape", "_scale", "_zero_point")
    values, bits = group.values, settings.get("num_bits")
    if not parts or values.dtype_name != "int32" or type(bits) is not int or not 1 <= bits <= 8:
        return None
    if parts[0].shape != (len(values.shape),) or parts[0].dtype.kind != "i":
        return None
    *rows, width = parts[0].numpy().tolist()
    table = np.arange(1 << bits, dtype=np.float32) - (1 << bits - 1)
    codes = Codes(values, width, lambda: table, bits)
    if (*rows, codes.units(width)) != values.shape:
        return None
    zero = next(iter(parts[2:]), None)
    if zero and zero.dtype_name == "int32":
        if not rows or zero.shape[:-1] != (*rows[:-1], codes.units(rows[-1])):
            return None
        zero = _packed_down_the_rows(zero, rows[-1], bits, table)
    return _configured(codes, parts[1], zero, settings)


def _packed_down_the_rows(words: Tensor, rows: int, bits: int, table: Array) -> Tensor:
    def fill(box: Box, out: Array, checked: bool) -> None:
        columns = values_in(words, (*box[:-2], range(words.shape[-2]), box[-1]), checked).swapaxes(-1, -2)
        codes = unpacked(np.ascontiguousarray(columns).view(np.uint8), bits, rows)
        out[...] = table.take(codes[..., box[-2].start : box[-2].stop : box[-2].step]).swapaxes(-1, -2)

    return computed_from((*words.shape[:-2], rows, words.shape[-1]), FLOAT32, fill, [words])


BY_METHOD: dict[object, tuple[Scheme, ...]] = {
    None: (_bitsandbytes, _fp8, _nvfp4, _mxfp4),
    "bitsandbytes": (_bitsandbytes,),
    "fp8": (_fp8, _mxfp4),
    "fbgemm_fp8": (_fp8,),
    "mxfp8": (_fp8,),
    "mxfp4": (_mxfp4,),
    "modelopt": (_fp8, _nvfp4),
    "comfy float8_e4m3fn": (_fp8,),
    "comfy float8_e5m2": (_fp8,),
    "compressed-tensors pack-quantized": (_packed_integers,),
    "compressed-tensors int-quantized": (_one_to_a_byte,),
    "compressed-tensors float-quantized": (_one_to_a_byte,),
    "compressed-tensors naive-quantized": (_one_to_a_byte,),
    "compressed-tensors nvfp4-pack-quantized": (_nvfp4,),
    "compressed-tensors mxfp4-pack-quantized": (_mxfp4,),
    "compressed-tensors mxfp8-quantized": (_fp8,),
}
"""By what the config or a mark calls the method. With neither, the keys alone must prove the scheme."""


def _methods(config: Settings, mark: Any) -> Iterator[tuple[object, Settings]]:
    method = config.get("quant_method")
    if mark is not None:
        # ComfyUI's other formats have the same keys as ModelOpt's, in another order of bytes.
        yield f"comfy {mark.get('format') if isinstance(mark, dict) else mark}", {}
    elif method != "compressed-tensors":
        yield method and str(method).lower(), config
    elif not config.get("transform_config") and isinstance(groups := config.get("config_groups"), dict):
        for each in groups.values():
            if isinstance(each, dict) and isinstance(each.get("weights"), dict):
                yield f"{method} {each.get('format') or config.get('format')}", each["weights"]


def real_values(group: Group, config: Settings, mark: Any) -> Tensor | None:
    """Of a config's several groups, a weight belongs to the one that its keys, dtypes and shapes fit."""
    if group.values.is_meta or not group.values.size or not are_numbers(*group.parts.values()):
        return None
    found = {}
    for method, settings in _methods(config, mark):
        for scheme in BY_METHOD.get(method, ()):
            if real := scheme(group, settings):
                found[scheme, settings.get("num_bits") if scheme is _packed_integers else None] = real
    return next(iter(found.values())) if len(found) == 1 else None

"""The dtype that each tensor is written in."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from loadstone.checkpoints.transforms.architectures import Architecture, Config, matches, table
from loadstone.checkpoints.transforms.layout_rules import memory_key
from loadstone.errors import UsageError
from loadstone.tensors.dtypes import BY_NAME, DType
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOAT32 = BY_NAME["float32"]
_OTHER_NAMES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
}
# A name that this many model types keep in float32 is kept so in a model of an unknown type, too.
_COMMON = 4


def float_dtype(dtype: Any) -> DType | None:
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    if (name := _OTHER_NAMES.get(name, name)) not in FLOATS:
        raise UsageError(f"Cannot convert to the dtype {dtype!r}. Choose from {', '.join(FLOATS)}.")
    return BY_NAME[name]


def is_float(tensor: Tensor) -> bool:
    """Whether it holds real numbers that a cast keeps: not packed pairs, and not bare exponents."""
    return "float" in tensor.dtype_name and tensor.dtype_name not in ("float4_e2m1fn_x2", "float8_e8m0fnu")


def wide_dtype(*tensors: Tensor) -> DType:
    """What arithmetic on them is done in."""
    return BY_NAME["float64"] if any(tensor.dtype_name == "float64" for tensor in tensors) else FLOAT32


def main_dtype(weights: Weights) -> str | None:
    """The floating-point dtype that most values have."""
    counts: Counter[str] = Counter()
    for tensor in weights.values():
        counts[tensor.dtype_name] += tensor.size
    return max((name for name in counts if name in FLOATS), key=counts.__getitem__, default=None)


def stays_float32(
    weights: Weights,
    stored: Mapping[str, DType],
    architecture: Architecture | None,
    config: Config | None,
    target: DType,
) -> set[str]:
    """The keys that the model holds in float32 when it is loaded as `target`. `stored` has their dtypes."""
    if target.itemsize >= FLOAT32.itemsize:
        return set()
    if architecture:
        patterns = architecture.float32 + (architecture.no_float16 if target.name == "float16" else [])
        names = {key: (key, memory_key(architecture.rules, key)) for key in weights if patterns}
        return {key for key, both in names.items() if any(matches(patterns, name) for name in both)}
    # A model in half precision shows which of its tensors it wants in float32.
    sizes = {key: tensor.size for key, tensor in weights.items() if stored.get(key) is FLOAT32}
    in_half = sum(t.size for k, t in weights.items() if k in stored and stored[k].name in FLOATS[:2])
    if config is not None and in_half > sum(sizes.values()):
        return set(sizes)
    vectors = [key for key in sizes if len(weights[key].shape) == 1 and not key.endswith(("weight", ".bias"))]
    return {key for key in vectors if key.rpartition(".")[2] in _common_names()}


@cache
def _common_names() -> set[str]:
    pairs = {(facts.type, pattern) for facts in table().classes.values() for pattern in facts.float32}
    counts = Counter(pattern for _, pattern in pairs if re.fullmatch(r"\w+_\w+", pattern))
    return {name for name, count in counts.items() if count >= _COMMON}

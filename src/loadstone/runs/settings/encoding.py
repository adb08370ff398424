"""The caller's settings as JSON."""

import argparse
import dataclasses
import datetime
import enum
import json
import math
import os
import types
from collections.abc import Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.masking import mask
from loadstone.runs.settings.decoding import settings_from_json
from loadstone.tensors.frameworks import is_torch_tensor

MAX_DEPTH = 100


def describe_type(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(
            f"{path[:80]}...: it holds itself, or is nested past the limit of {MAX_DEPTH}. Flatten it."
        )


def mapping_node(pairs: list[list[Any]]) -> dict[str, Any]:
    is_plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs)
    return dict(pairs) if is_plain else {"$dict": pairs}


def settings_to_json(settings: object) -> Any:
    """The JSON form of `settings` with its secrets masked, or an error that names a value without one."""
    fields = {} if settings is None else _fields(settings)
    if fields is None:
        raise UsageError(
            f"settings must be a dict, a dataclass instance or a Namespace, not {describe_type(settings)}. "
            "Try vars(settings)."
        )
    plain = settings_from_json(_encode(fields, "settings", 0), "settings")
    return _encode(mask(plain), "settings", 0)


def _fields(value: object) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    return value if isinstance(value, Mapping) else None


def _simplify(value: Any) -> Any:
    """Values that have an obvious plain form get it."""
    if isinstance(value, enum.Enum):
        return _simplify(value.value)
    if isinstance(value, np.generic | np.ndarray) or is_torch_tensor(value):
        return value.item() if value.ndim == 0 else value
    if isinstance(value, PurePath):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if describe_type(value) in ("torch.device", "torch.dtype") else value


def _encode(value: Any, path: str, depth: int) -> Any:
    check_depth(path, depth)
    value = _simplify(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": json.dumps(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if (fields := _fields(value)) is not None:
        return mapping_node(
            [[_key(k, path), _encode(v, f"{path}.{k}", depth + 1)] for k, v in fields.items()]
        )
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray | memoryview):
        items = [_encode(item, f"{path}.{index}", depth + 1) for index, item in enumerate(value)]
        return sorted(items, key=repr) if isinstance(value, Set) else items
    advice = "Use its tolist()." if hasattr(value, "tolist") else "Store a name or numbers that describe it."
    raise UsageError(f"{path}: a value of type {describe_type(value)} cannot be stored as JSON. {advice}")


def _key(key: object, path: str) -> object:
    plain = _encode(key, f"{path}.{key}", 0)
    if isinstance(plain, dict | list):
        raise UsageError(f"{path}: the key {key!r} cannot be stored. Use a string or a finite number.")
    return plain

"""Settings as JSON, and back as plain data or as the caller's dataclass."""

import argparse
import dataclasses
import datetime
import enum
import json
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence, Set
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np
from isal.isal_zlib import crc32

from loadstone.errors import FormatError, MismatchError, UsageError, warn
from loadstone.tensors.frameworks import import_torch, is_torch_tensor

T = TypeVar("T")
MAX_DEPTH = 100


def describe_type(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(
            f"{path[:80]}...: it holds itself, or is nested past the limit of {MAX_DEPTH}. Flatten it."
        )


def settings_to_json(settings: object) -> Any:
    """The JSON form of `settings`, or an error that names the first value without one."""
    fields = {} if settings is None else _fields(settings)
    if fields is None:
        raise UsageError(
            f"settings must be a dict, a dataclass instance or a Namespace, not {describe_type(settings)}. "
            "Try vars(settings)."
        )
    return _encode(fields, "settings", 0)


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
        pairs = [(_key(key, path), _encode(item, f"{path}.{key}", depth + 1)) for key, item in fields.items()]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs)
        return dict(pairs) if is_plain else {"$dict": [list(pair) for pair in pairs]}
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


def settings_checksum(encoded: object) -> str:
    """Taken over the values, so that another layout or line ending is no change."""
    return f"{crc32(json.dumps(encoded, sort_keys=True, separators=(',', ':')).encode()):08x}"


def settings_from_json(encoded: object, path: Path) -> dict[Any, Any]:
    try:
        settings = _decode(encoded)
    except (TypeError, ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise FormatError(f"{path}: it does not hold an object of settings. Mend the file or restore it.")
    return settings


def _decode(node: Any) -> Any:
    match node:
        case {"$float": text}:
            return float(text)
        case {"$dict": pairs}:
            return {key: _decode(item) for key, item in pairs}
        case dict():
            return {key: _decode(item) for key, item in node.items()}
        case list():
            return [_decode(item) for item in node]
    return node


def as_dataclass(settings: Mapping[Any, Any], cls: type[T]) -> T:
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise UsageError(f"settings_as takes a dataclass type, not {cls!r}.")
    return typing.cast(T, _build(settings, cls, "settings"))


def _build(settings: Mapping[Any, Any], cls: Any, path: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    values = {}
    for name, field in fields.items():
        if not field.init:
            continue
        if name in settings:
            values[name] = _convert(settings[name], _hint(cls, field), f"{path}.{name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise MismatchError(
                f"{path}.{name}: {cls.__name__} expects this field, and the run has only "
                f"{', '.join(map(str, settings)) or 'empty settings'}. Give the field a default."
            )
    if extra := [f"{path}.{key}" for key in settings if key not in fields and key != "__class__"]:
        warn(f"{cls.__name__} has no field for {', '.join(extra)}. Read that from run.settings.")
    return cls(**values)


def _hint(cls: type, field: "dataclasses.Field[Any]") -> Any:
    """Resolved one field at a time, so that one local name in an annotation spares the other fields."""
    owner = next(base for base in cls.__mro__ if field.name in getattr(base, "__annotations__", {}))
    holder = type("Holder", (), {"__annotations__": {"it": field.type}, "__module__": owner.__module__})
    try:
        return typing.get_type_hints(holder)["it"]
    except (NameError, TypeError, AttributeError):
        default = field.default_factory if isinstance(field.default_factory, type) else type(field.default)
        return default if dataclasses.is_dataclass(default) else Any


def _convert(value: Any, hint: Any, path: str) -> Any:
    """Undo what JSON did to a value, as far as its annotation tells."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if value is None:
        return None
    if kind in (typing.Union, types.UnionType):
        return _convert_union(value, [option for option in arguments if option is not type(None)], path)
    if not isinstance(kind, type):
        return value
    if dataclasses.is_dataclass(kind):
        return _build(_expect(value, dict, kind, path), kind, path)
    if issubclass(kind, tuple | list | set | frozenset) or (kind is Sequence and isinstance(value, list)):
        return _convert_items(_expect(value, list, kind, path), kind, arguments, path)
    if issubclass(kind, Mapping) and len(arguments) == 2:
        return {
            _convert(key, arguments[0], path): _convert(item, arguments[1], f"{path}.{key}")
            for key, item in _expect(value, dict, kind, path).items()
        }
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return kind(**_expect(value, dict, kind, path))
    try:
        return _convert_scalar(value, kind)
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise _mismatch(value, kind, path) from error


def _convert_union(value: Any, options: list[Any], path: str) -> Any:
    if type(value) in options:
        return value
    if isinstance(value, dict):  # of several dataclasses, try first the one with these very fields
        options.sort(key=lambda option: set(getattr(option, "__dataclass_fields__", ())) != set(value))
    elif isinstance(value, list):
        options.sort(key=lambda option: option in (bool, int, float, str))
    for option in options[:-1]:
        try:
            return _convert(value, option, path)
        except MismatchError:
            continue
    return _convert(value, options[-1], path)


def _convert_items(items: list[Any], kind: Any, arguments: tuple[Any, ...], path: str) -> Any:
    if kind is tuple and len(arguments) == len(items) and ... not in arguments:
        hints = list(arguments)
    else:
        hints = [arguments[0] if arguments else Any] * len(items)
    converted = [_convert(item, hints[index], f"{path}.{index}") for index, item in enumerate(items)]
    try:
        return converted if kind is Sequence else getattr(kind, "_make", kind)(converted)
    except TypeError as error:
        raise _mismatch(items, kind, path) from error


def _convert_scalar(value: Any, kind: Any) -> Any:
    if issubclass(kind, enum.Enum):
        return kind(tuple(value) if isinstance(value, list) else value)
    if issubclass(kind, datetime.date | datetime.time):
        return kind.fromisoformat(value)
    if kind.__module__ == "torch" and kind.__name__ == "dtype":
        return getattr(import_torch(), value.removeprefix("torch."))
    is_device = kind.__module__ == "torch" and kind.__name__ == "device"
    return kind(value) if is_device or issubclass(kind, PurePath) else value


def _expect(value: Any, stored_as: type, kind: type, path: str) -> Any:
    if not isinstance(value, stored_as):
        raise _mismatch(value, kind, path)
    return value


def _mismatch(value: object, kind: type, path: str) -> MismatchError:
    return MismatchError(
        f"{path}: expected {kind.__name__}, found {value!r:.80}. Change the field's type to fit."
    )

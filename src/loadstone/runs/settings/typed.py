"""Plain settings as the caller's dataclass."""

import argparse
import dataclasses
import datetime
import enum
import os
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec

from loadstone.errors import MismatchError, UsageError, warn
from loadstone.masking import MASK
from loadstone.tensors.frameworks import import_torch

T = TypeVar("T")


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
    """Undo what JSON did to a value. Loose annotations, such as `lr: int = 0.1`, are not policed."""
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if value is None:
        return None
    if isinstance(value, str) and MASK in value:
        warn(f"{path} was taken for a secret, so the run has only {value!r:.80}. Set it yourself.")
    if isinstance(value, str) and value.startswith("~") and os.path.exists(os.path.expanduser(value)):
        value = os.path.expanduser(value)  # a home folder is stored as "~"
    if kind in (typing.Union, types.UnionType):
        return _convert_union(value, [option for option in inner if option is not type(None)], path)
    if isinstance(value, dict) and dataclasses.is_dataclass(kind):
        return _build(value, kind, path)
    if isinstance(value, dict) and len(inner) == 2:
        value = {_convert(k, inner[0], path): _convert(v, inner[1], f"{path}.{k}") for k, v in value.items()}
    elif isinstance(value, list) and inner:
        hints = inner if len(inner) == len(value) and ... not in inner else [inner[0]] * len(value)
        value = [_convert(item, hints[index], f"{path}.{index}") for index, item in enumerate(value)]
    try:
        return _rebuild(value, kind) if isinstance(kind, type) else value
    except (TypeError, ValueError, AttributeError, RuntimeError, msgspec.ValidationError) as error:
        raise MismatchError(
            f"{path}: expected {kind.__name__}, found {value!r:.80}. Change the field's type to fit."
        ) from error


def _convert_union(value: Any, options: list[Any], path: str) -> Any:
    """msgspec takes no union of dataclasses. The one with these very fields goes first, and scalars last."""
    if type(value) in options:
        return value
    keys = set(value) if isinstance(value, dict) else None
    options.sort(
        key=lambda o: (set(getattr(o, "__dataclass_fields__", ())) != keys, o in (bool, int, float, str))
    )
    for option in options[:-1]:
        with suppress(MismatchError):
            return _convert(value, option, path)
    return _convert(value, options[-1], path)


def _rebuild(value: Any, kind: Any) -> Any:
    name = f"{kind.__module__}.{kind.__name__}"
    if name == "torch.dtype":
        return getattr(import_torch(), value.removeprefix("torch."))
    if name == "torch.device" or issubclass(kind, PurePath | enum.Enum):
        return kind(tuple(value) if isinstance(value, list) else value)
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return kind(**value)
    if issubclass(kind, tuple | list | set | frozenset):
        return getattr(kind, "_make", kind)(msgspec.convert(value, list))
    is_checked = dataclasses.is_dataclass(kind) or issubclass(kind, datetime.date | datetime.time)
    return msgspec.convert(value, kind) if is_checked else value

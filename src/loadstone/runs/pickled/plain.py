"""Pickled settings as plain data.

A checkpoint's `metadata()` leaves out arrays and most class names. In settings both matter: they are a
normalisation's means, and the difference between two transforms.
"""

from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from loadstone.checkpoints.weights.metadata import to_metadata
from loadstone.errors import LimitError
from loadstone.pickles.graph import key_text
from loadstone.pickles.stub import Stub, attributes, describe, is_module

MAX_VALUES = 1_000_000
_MAX_DEPTH = 50
_MAX_ARRAY_VALUES = 10_000


def attributes_of(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Stub):
        facts = describe(value)
        return {**attributes(value), **facts.items} if isinstance(facts.items, dict) else attributes(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    return value if isinstance(value, dict) else None


def to_plain(root: object, where: object) -> Any:
    """An object becomes a dict of its attributes, with its dotted name under "__class__"."""
    left = MAX_VALUES

    def convert(value: Any, parents: tuple[int, ...]) -> Any:
        nonlocal left
        left -= 1 + (len(value) // 20 if isinstance(value, str) else 0)
        if left < 0:
            raise LimitError(
                f"{where}: it expands past the limit of {MAX_VALUES:,} values for settings. "
                "Read it with loadstone.load()."
            )
        if id(value) in parents or len(parents) > _MAX_DEPTH:
            return "<cycle>" if id(value) in parents else "<nested too deeply>"
        inside = (*parents, id(value))
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            if np.prod(np.maximum(value.shape, 1), dtype=float) > _MAX_ARRAY_VALUES:
                return f"<{value.dtype} array of shape {value.shape}>"
            return convert(value.tolist(), inside)
        if value is None or isinstance(value, float | str):
            return value
        if isinstance(value, list | tuple):
            return [convert(item, inside) for item in value]
        if (fields := attributes_of(value)) is not None and _is_ordinary(value):
            named = {"__class__": describe(value).name} if isinstance(value, Stub) else {}
            return named | {
                convert(key, inside) if isinstance(key, str | int) else key_text(key, position): convert(
                    item, inside
                )
                for position, (key, item) in enumerate(fields.items())
            }
        plain = to_metadata({"value": value}).get("value")
        return convert(plain, inside) if isinstance(plain, dict | list | str) else plain

    return convert(root, ())


def _is_ordinary(value: object) -> bool:
    """Enums, layers and omegaconf nodes have better plain forms than their attributes."""
    if not isinstance(value, Stub):
        return True
    facts = describe(value)
    is_special = facts.args or facts.kwargs or is_module(value) or facts.name.startswith("omegaconf.")
    return bool(attributes_of(value)) and not is_special

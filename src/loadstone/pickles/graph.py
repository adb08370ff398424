"""The edges of a parsed object graph, and the names that paths give them."""

import itertools
import math
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from loadstone.pickles.compiled.plain import MAX_PLAIN_VALUES, is_plain, not_plain
from loadstone.pickles.preview import preview
from loadstone.pickles.stub import MODULE_TABLES, Stub, describe, is_module, state_attributes
from loadstone.tensors.composite import Composite
from loadstone.tensors.tensor import Tensor

ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
Edge = tuple[str, Any]
_MAX_BYTES_KEY = 1000
_attributes_of = attrgetter("_attributes")


def key_text(key: object, position: int) -> str:
    """A dict key as a path component. A key with no short text goes by its position."""
    if isinstance(key, str):
        return str(key)
    if isinstance(key, bytes) and len(key) <= _MAX_BYTES_KEY:
        return key.decode("utf-8", "backslashreplace")
    if isinstance(key, np.number | np.bool_):
        return str(key)
    if isinstance(key, Stub) and len(args := describe(key).args) == 1 and type(args[0]) in ATOMS:
        return key_text(args[0], position)
    if isinstance(key, Tensor | Stub | Composite | np.ndarray | bytes):
        return f"#{position}"
    return preview(key)


def children(value: Any) -> Iterable[Edge]:
    if isinstance(value, Tensor):
        return _entries(value._attributes) if value._attributes else ()
    if isinstance(value, dict):
        return _entries(value)
    if isinstance(value, list | tuple | deque | set | frozenset):
        return _elements(value)
    if isinstance(value, Stub):
        return _stub_edges(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return _entries(vars(value))
    if isinstance(value, Composite):
        return value.parts.items()
    if isinstance(value, np.ma.MaskedArray):
        return [("data", value.data), ("mask", value.mask)]
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        if value.dtype.names:
            return [(name, value[name]) for name in value.dtype.names]
        return _elements(np.asarray(value).flat)
    return ()


def is_table_of_tensors(value: Any) -> bool:
    """Whether `value` is a state dict and no more. Most of a large checkpoint is, so walks take it whole."""
    if type(value) is not dict and not (type(value) is OrderedDict and vars(value).keys() <= {"_metadata"}):
        return False
    tensors = dict.values(value)
    return (
        type(next(iter(tensors), None)) is Tensor
        and set(map(type, tensors)) == {Tensor}
        and set(map(type, dict.keys(value))) == {str}
        and not any(map(_attributes_of, tensors))
    )


def branches(value: Any) -> list[Edge]:
    """Those of `children` that are not plain, and so may lead to a tensor."""
    if not not_plain(values_in(value)):
        return []
    if type(value) is list or type(value) is tuple:
        return [(str(index), item) for index, item in enumerate(value) if not is_plain(item)]
    return [edge for edge in children(value) if not is_plain(edge[1])]


def values_in(value: Any) -> Collection[Any]:
    """What `children` gives, without the cost of naming it."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value  # type: ignore[no-any-return]
    if kind is dict:
        return [*value, *value.values()]
    if kind is OrderedDict:
        return [*dict.keys(value), *dict.values(value), *vars(value).values()]
    if kind is Stub:
        facts = describe(value)
        state = facts.state
        if type(state) is dict and not (facts.args or facts.kwargs or facts.items or "_modules" in state):
            return [*state.values(), *not_plain(state)]
    return [child for _, child in children(value)]


def walk(root: object, plain_until: float = math.inf) -> Iterator[tuple[int, Collection[Any]]]:
    """The depth and the values of each container under `root`, once each, shallowest first.

    Plain values are entered only from the depth `plain_until` on.
    """
    seen = {id(root): root}
    level = [root]
    for depth in itertools.count():
        deeper = []
        for parent in level:
            yield depth, (values := values_in(parent))
            if len(values) > MAX_PLAIN_VALUES and is_table_of_tensors(parent):
                values = [*getattr(parent, "__dict__", {}).values()]
            for child in not_plain(values) if depth < plain_until else values:
                kind = type(child)
                if not (kind in ATOMS or (kind is Tensor and not child._attributes) or id(child) in seen):
                    seen[id(child)] = child
                    deeper.append(child)
        if not (level := deeper):
            return


def _elements(values: Iterable[Any]) -> Iterator[Edge]:
    return ((str(index), item) for index, item in enumerate(values))


def _entries(mapping: dict[Any, Any]) -> Iterator[Edge]:
    for position, (key, item) in enumerate(dict.items(mapping)):
        if type(key) is str:
            yield key, item
            continue
        yield key_text(key, position), item
        if type(key) not in ATOMS:
            yield f"#key{position}", key
    if type(mapping) is OrderedDict:
        yield from ((name, item) for name, item in vars(mapping).items() if name != "_metadata")


def _stub_edges(stub: Stub) -> Iterator[Edge]:
    facts = describe(stub)
    stored = state_attributes(facts.state)
    if stored is None:
        yield "state", facts.state
    elif is_module(stub):
        # As on the live module, where `fc.weight` is really `_modules["fc"]._parameters["weight"]`.
        for table in MODULE_TABLES:
            yield from _entries(stored[table])
        yield from (edge for edge in _entries(stored) if edge[0] not in MODULE_TABLES)
    elif isinstance(items := facts.items, dict):
        # EasyDict and similar classes store each value twice, as an attribute and as an item.
        yield from (edge for edge in _entries(stored) if items.get(edge[0]) is not edge[1])
    else:
        yield from _entries(stored)
    yield from children(facts.items)
    if facts.args:
        yield "args", facts.args
    if facts.kwargs:
        yield "kwargs", facts.kwargs

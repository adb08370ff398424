"""Values as JSON, Arrow, pandas and spreadsheets hand them over."""

import json
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from loadstone.chat.errors import RowError
from loadstone.masking import mask_text

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 2100

_LONGEST_SHOWN = 70
_PLAIN = frozenset({str, int, float, list, dict})
_SIZED = (str, bytes, list, dict)

Row = dict[str, Any]

Place = Literal["column", "turn", "answer", "replaced", "unlisted", "other task", "held back"]


class Unread(NamedTuple):
    """A key of a row that nothing reads, such as "id" or "messages[].source"."""

    name: str
    value: Any
    place: Place = "column"
    """A "replaced" column has lost to a mapped one, and dataset_info.json leaves out an "unlisted" one. One
    for an "other task" is known, and of no use here. So is the answer that is "held back" from a prompt."""
    known_as: str = ""
    """The standard name that it was mapped to."""


class ClassIndex(int):
    """A value of a ClassLabel. It is a number while it is not read, and is written as its name."""

    name: str


def as_list(value: Any) -> Any:
    """A list for a tuple, and for the array of objects that pandas makes of a list. Else `value` itself."""
    is_objects = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == object
    return list(value) if is_objects or isinstance(value, tuple) else value


def without_nulls(mapping: Mapping[str, Any]) -> Row:
    return {
        key: value if type(value) in _PLAIN else as_list(value)
        for key, value in mapping.items()
        if value is not None and (type(value) in _SIZED or not _is_missing(value))
    }


def _is_missing(value: Any) -> bool:
    """pandas fills a missing cell with NaN or NA."""
    return math.isnan(value) if isinstance(value, float) else type(value).__name__ == "NAType"


def is_empty(value: Any) -> bool:
    """Unlike `not value`, it takes arrays, and 0 is a value."""
    return value is None or (isinstance(value, _SIZED) and not value)


def is_id(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and " " not in value)


def leaves_of(value: Any) -> Iterator[Any]:
    """Every value within lists and objects."""
    if isinstance(value, str) or not isinstance(value := as_list(value), Mapping | list):
        yield from [value] * (value is not None)
        return
    for item in value.values() if isinstance(value, Mapping) else value:
        yield from leaves_of(item)


def describe_value(value: object) -> str:
    """The start of a value, for a message. A secret is masked first, since a cut one would not be known."""
    if isinstance(value, str):
        value = mask_text(value[:2000])
    text = "null" if value is None else mask_text(_SHORT.repr(value))
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."


def parsed(value: Any, what: str) -> Any:
    """Columns of mixed types are often stored as JSON text."""
    if not isinstance(value, str):
        return as_list(value)
    try:
        return json.loads(value)
    except ValueError as error:
        raise RowError(f"{what} is text that is not valid JSON ({error}). Store it as JSON.") from error


def listed(value: Any, what: str) -> list[Any]:
    value = [] if is_empty(value) else parsed(value, what)
    if not isinstance(value, list):
        raise RowError(f"{what} is {describe_value(value)}, not a list. Fix the row.")
    return value


def as_number(value: Any) -> Any:
    """An export may have written 0 or false as text."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def as_written(value: Any) -> Any:
    """A float32 column hands 3.8 over as 3.799999952316284. That type keeps any six digits apart."""
    if isinstance(value, ClassIndex):
        return value.name
    if not isinstance(value, float) or value.is_integer():
        return value
    short = float(f"{value:.6g}")
    return short if float(np.float32(short)) == value else value


@lru_cache(maxsize=4096)
def words_of(key: str) -> tuple[str, ...]:
    """Those of "meta.imgPaths2" are img and path."""
    found = re.findall(r"CoT(?![a-z])|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key.rpartition(".")[2] or key)
    return tuple(re.sub(r"(?<=..[^su])s\Z", "", word.lower()) for word in found)


def value_at(row: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or of a key within one, as in "meta.source". None if there is none."""
    if name in row or "." not in name:
        return row.get(name)
    column, _, inner = name.partition(".")
    return value_at(row[column], inner) if isinstance(row.get(column), Mapping) else None


def without(row: Mapping[str, Any], name: str) -> Row:
    """A copy that lacks what `value_at` finds."""
    column, _, inner = name.partition(".")
    if name in row or not isinstance(row.get(column), Mapping):
        return {key: value for key, value in row.items() if key != name}
    return {**row, column: without(row[column], inner)}


def with_value(row: Mapping[str, Any], name: str, value: Any) -> Row:
    """A copy in which `value_at` finds this value in place of another."""
    column, _, inner = name.partition(".")
    return {**row, name: value} if name in row else {**row, column: with_value(row[column], inner, value)}


def pruned(value: Any, *, keep_under: tuple[str, ...] = ()) -> Any:
    """A copy with no null keys, at any depth, except within the keys `keep_under`."""
    value = as_list(value)
    if isinstance(value, Mapping):
        return {
            key: item if key in keep_under else pruned(item, keep_under=keep_under)
            for key, item in without_nulls(value).items()
        }
    return [pruned(item, keep_under=keep_under) for item in value] if isinstance(value, list) else value


def same(one: Any, other: Any) -> bool:
    """Equality that also takes arrays and PIL images."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if any(isinstance(each, str | bytes | list | dict | None) for each in (one, other)):
        return type(one) is type(other) and bool(one == other)
    return one is other or np.array_equal(one, other)

"""The marks by which trainers leave an answer out of the labels, or give it a weight."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from loadstone.chat.errors import RowError
from loadstone.chat.messages.row_values import Row, as_list, as_number, describe_value, words_of

_WEIGHTS = ("weight", "loss_scale", "loss_weight")
_SWITCHES = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")
_MARKS = {**dict.fromkeys((*_WEIGHTS, *_SWITCHES), 0), "masked": 1}
"""Each key, with the value that leaves an answer out."""
MARK_WORDS = frozenset(word for key in _MARKS for word in words_of(key)) - {"step", "scale"}
_PLAIN_WORDS = MARK_WORDS | {"step", "scale", "is", "on", "sample", "example", "row", "turn", "message"}


def _number(value: Any) -> float | None:
    value = as_number(value)
    return float(value) if isinstance(value, Real | np.bool_) else None


def take_marks(keys: Row, role: str) -> bool:
    """Remove the marks from a turn's keys, and give whether the turn is learned."""
    learn = True
    for key, value in list(keys.items()):
        if key not in _MARKS:
            # Functionary keeps the mark in a record of its own.
            if isinstance(value, Mapping) and value.keys() == {"masked"} and role == "assistant":
                learn &= take_marks(inner := dict(value), role)
                keys[key] = inner
            continue
        number = _number(value)
        if key in _WEIGHTS and number not in (0, 1):
            raise RowError(
                f"{key} is {describe_value(value)}, which labels cannot express. "
                "Use 0 or 1: 0 leaves an answer out of the labels."
            )
        if key == "loss_weight" and number and role != "assistant":
            raise RowError(f'a {role} turn has a "loss_weight", but only answers are learned. Make it 0.')
        if number in (0, 1):
            learn &= number != _MARKS[key]
            del keys[key]
    return learn or role != "assistant"


def _numbers(value: Any) -> list[float]:
    value = as_number(value.tolist() if hasattr(value, "tolist") else as_list(value))
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    return [] if (number := _number(value)) is None else [number]


def is_mark(key: str, value: Any, *, in_answer: bool) -> bool:
    """Whether an unread key asks for other labels than the plain ones."""
    words = frozenset(words_of(key))
    if words.isdisjoint(MARK_WORDS) or not (numbers := _numbers(value)):
        return False
    if len(numbers) == 1:
        is_switch = numbers[0] in (0, 1)
        # A number under "loss" was measured, and "molecular_weight" is none of a row.
        if not (words <= _PLAIN_WORDS or (in_answer and is_switch)) or (words == {"loss"} and not is_switch):
            return False
        if words == {"mask"}:  # Trainers differ on which value hides a turn.
            return True
    return any(number != (0 if "masked" in words else 1) for number in numbers)


def holds_mark(key: str, value: Any) -> bool:
    """Whether a key of an answer is such a mark, or has one at any depth."""
    value = as_list(value)
    if isinstance(value, Mapping):
        return any(holds_mark(str(inner), item) for inner, item in value.items())
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        return any(holds_mark(key, item) for item in value)
    return is_mark(key, value, in_answer=True)

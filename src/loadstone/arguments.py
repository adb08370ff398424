"""Checks on the values of options. Each gives the plain value, or says what `name` must be."""

import math
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real
from typing import Any

from loadstone.errors import UsageError
from loadstone.limits import Limits


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    """Accept 16.0 too, which is what a table with gaps makes of 16."""
    number = _number(value)
    if not least <= number < 2**64 or number != int(number):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r:.80}.")
    return int(number)


def positive_number(name: str, value: Any) -> float:
    number = _number(value)
    if not 0 < number <= sys.float_info.max:
        raise UsageError(f"{name} must be a positive number, not {value!r:.80}.")
    return float(number)


def seconds(name: str, value: Any, *, endless: bool = False) -> float:
    number = _number(value)
    if not (0 <= number <= sys.float_info.max or (endless and number == math.inf)):
        raise UsageError(f"{name} must be a number of seconds from 0 up, not {value!r:.80}.")
    return float(number)


def flag(name: str, value: Any) -> bool:
    plain = _plain(value)
    if not isinstance(plain, bool):
        raise UsageError(f"{name} must be True or False, not {value!r:.80}.")
    return plain


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} cannot be {value!r:.80}. {suggest(value, choices)}")


def check_limits(limits: Any) -> None:
    if not isinstance(limits, Limits):
        raise UsageError(f"limits must be a loadstone.Limits, not {limits!r:.80}.")


def suggest(name: object, known: Iterable[str]) -> str:
    """The next step after a wrong name."""
    choices = list(known)
    close = get_close_matches(str(name), choices, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."


def _plain(value: Any) -> Any:
    """The Python value of a NumPy scalar, or of an array or tensor with no axes."""
    return value.item() if getattr(value, "shape", None) == () else value


def _number(value: Any) -> Any:
    """NaN, which is within no range, for whatever is not a number."""
    plain = _plain(value)
    return plain if isinstance(plain, Real) and not isinstance(plain, bool) else math.nan

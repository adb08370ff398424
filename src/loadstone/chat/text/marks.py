"""Marks that travel through a chat template inside its text, and are taken out before it is tokenised.

A mark is made of digits and tildes, which filters such as `tojson` and `upper` leave alone. It holds a
number drawn once for each process, so that no message can contain one.
"""

import re
import secrets
from enum import IntEnum

START, ESCAPE = (f"~{digit}{secrets.randbelow(10**15):015}" for digit in "12")

PATTERN = rf"{START}(\d)(\d+)~"
ANY = re.compile(PATTERN)
_ESCAPED = re.compile(rf"{ESCAPE}(\d+)~")


class Mark(IntEnum):
    TURN = 1
    """A loop turns to a message. The number is 1 for an answer. Its end is marked as another message."""
    ANSWER = 3
    """A `{% generation %}` block starts."""
    ANSWER_END = 4
    MEDIUM = 5
    MEDIUM_END = 6
    PLACE = 7
    """Something to find again in the output."""
    CONTROL = 8
    """The control token with this id."""

    def __call__(self, number: int = 0) -> str:
        return f"{START}{self._value_}{number}~"


def escaped(character: str) -> str:
    """Stands for a character of a message that could start a control token."""
    return f"{ESCAPE}{ord(character)}~"


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])), text)

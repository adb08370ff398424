"""The names of the columns that are read, and the caller's mapping to them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from loadstone.chat.families import all_spellings
from loadstone.chat.messages.parser import REASONING_KEYS
from loadstone.chat.messages.row_values import (
    ClassIndex,
    Row,
    Unread,
    as_list,
    as_written,
    is_empty,
    value_at,
    with_value,
    without,
)
from loadstone.chat.modalities import MODALITIES
from loadstone.errors import UsageError

TURN_COLUMNS = ("messages", "conversations", "conversation", "texts")
# The names of ms-swift's ResponsePreprocessor, the likeliest first.
QUESTION_COLUMNS = ("prompt", "query", "instruction", "question", "problem", "input")
VAGUE_COLUMNS = ("text", "content")
"""These are answers beside a question, and could be anything elsewhere."""
ANSWER_COLUMNS = (
    *("response", "completion", "output", "answer", "targets", "target", "answer_key", "answers", "solution"),
    *VAGUE_COLUMNS,
)
MEDIA_COLUMNS = tuple(modality.plural for modality in MODALITIES.values())
ALIASES = {
    "messages": TURN_COLUMNS,
    "prompt": QUESTION_COLUMNS[:-1],
    "input": ("input",),
    "response": ANSWER_COLUMNS,
    "reasoning": REASONING_KEYS,
    "history": ("history",),
    "system": ("system", "system_prompt", "systemInstruction", "system_instruction"),
    "tools": ("tools", "functions"),
    **{modality.plural: (modality.plural, name) for name, modality in MODALITIES.items()},
    "objects": ("objects",),
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    **{f"rejected_{name}": (f"rejected_{name}",) for name in MEDIA_COLUMNS},
    "label": ("label", "kto_tag"),
    **{name: (name,) for name in ("chat_template_kwargs", *all_spellings().row_settings)},
}
"""The standard name of each column, and all the names that it is read under."""
STANDARD_NAME = {alias: name for name, aliases in ALIASES.items() for alias in aliases}
OPTION_COLUMNS = {
    f"{name}.{option}": (name, option)
    for name, modality in MODALITIES.items()
    for option in (*modality.options.values(), *["duration"] * ("start" in modality.options))
}
"""A column that is mapped to "video.start" sets that option of the row's videos."""
ADDED = "<input>"
"""Where a row keeps the columns that are mapped to "input", by their names."""
EVERY_COLUMN = "*"
CHOICE_COLUMN = re.compile(
    r"[A-J]|(?i:(?:.*[ _])?(?:choices|options|candidates)|(?:choice|option|op|ans)[ _]?[a-j0-9])"
)
"""The name of a column that holds the choices of a question, or one of them."""


@dataclass(frozen=True)
class Columns:
    """Each dict maps a name in the file to a known one."""

    names: dict[str, str] = field(default_factory=dict)
    turn_keys: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    only: frozenset[str] | None = None
    """If given, known names outside it are not read."""
    given: dict[str, str | None] = field(default_factory=dict)
    """The caller's `columns`, from the file's names to the standard ones."""
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of each ClassLabel of the file."""

    @cached_property
    def dismissed(self) -> frozenset[str]:
        """The keys that the caller has said to ignore, whatever they hold."""
        return frozenset(name for name, new in self.given.items() if new is None)

    @cached_property
    def changes_rows(self) -> bool:
        return bool(
            self.names or self.turn_keys or self.roles or self.only or self.dismissed or self._classes
        )

    def with_classes(self, classes: dict[str, tuple[str, ...]]) -> "Columns":
        return replace(self, classes=classes)

    @cached_property
    def _classes(self) -> dict[str, tuple[str, ...]]:
        """Those that may become text. KTO's label stays a number."""
        return {
            column: names
            for column, names in self.classes.items()
            if STANDARD_NAME.get(self.names.get(column, column)) in ("prompt", "input", "response")
        }

    def _with_class_names(self, row: Row) -> Row:
        for column, names in self._classes.items():
            if type(number := value_at(row, column)) is not int:
                continue
            if 0 <= number < len(names):
                index = ClassIndex(number)
                index.name = names[number]
                row = with_value(row, column, index)
            else:  # datasets gives -1 to a row that has no label.
                row = without(row, column)
        return row

    def changed(self, given: Mapping[str, str | None] | None) -> "Columns":
        """These, with the caller's `columns` in place of what they say of the same things."""
        if given is None:
            return self
        if not isinstance(given, Mapping) or not all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in given.items()
        ):
            raise UsageError(f'columns must be a dict such as {{"ask": "prompt"}}, not {given!r:.80}.')
        own = dict(_oriented(one, other) for one, other in given.items())
        names = {old: new for old, new in own.items() if new is not None}
        targets = list(names.values())
        if twice := [
            name for name in targets if targets.count(name) > 1 and name not in (*MEDIA_COLUMNS, "input")
        ]:
            raise UsageError(f'columns gives several columns the name "{twice[0]}". Choose one.')
        replaced = set(targets) - {"input"}
        earlier = {
            old: new
            for old, new in self.names.items()
            if STANDARD_NAME.get(new) not in replaced and old not in own
        }
        only = self.only and self.only | set(targets)
        return replace(self, names=earlier | names, only=only, given=self.given | own)

    def apply(self, written: Row, unread: list[Unread], origins: dict[str, str]) -> Row:
        """The row under known names. `origins` gets the name that each renamed column has in the file."""
        # An entry with no columns, for a file that lacks the default ones, says nothing of it.
        only = self.only if self.only and (self.names or not self.only.isdisjoint(written)) else None
        row: Row = {}
        written = self._with_class_names(written)
        for name in sorted(self.dismissed):
            if (value := value_at(written, name)) is not None:
                unread.append(Unread(name, value))
                written = without(written, name)
        rest = written
        for old, new in self.names.items():
            if (value := value_at(written, old)) is None or not (only is None or new in only):
                continue
            rest = without(rest, old)
            if new == "input":
                row.setdefault(ADDED, {})[old] = value
            else:
                row[new], origins[new] = _joined(row[new], value) if new in row else value, old
        rivals = {STANDARD_NAME.get(name) for name in row} - {None}
        rivals |= {"messages"} if "prompt" in rivals else set()
        for key, value in rest.items():
            is_unlisted = only is not None and key in STANDARD_NAME and key not in only
            if is_unlisted or key in self.names or STANDARD_NAME.get(key) in rivals:
                unread.append(Unread(key, value, "replaced" if only is None else "unlisted"))
            else:
                row[key] = value
        for column in TURN_COLUMNS if self.turn_keys or self.roles else ():
            if isinstance(row.get(column), list):
                row[column] = [self._turn(turn) if isinstance(turn, dict) else turn for turn in row[column]]
        return row

    def _turn(self, turn: Row) -> Row:
        renamed = {new: turn[old] for old, new in self.turn_keys.items() if old in turn}
        turn = {key: value for key, value in turn.items() if key not in self.turn_keys} | renamed
        return turn | {
            key: self._role(turn[key]) for key in ("role", "from") if isinstance(turn.get(key), str)
        }

    def _role(self, name: str) -> str:
        alike = (usual for given, usual in self.roles.items() if given.lower() == name.strip().lower())
        return self.roles.get(name) or next(alike, name)


def _oriented(one: str, other: str | None) -> tuple[str, str | None]:
    """The file's name, then the standard one. That is ms-swift's order. LLaMA-Factory's is the other."""
    if other is None or other in OPTION_COLUMNS:
        return one, other
    if other in ALIASES or (other in STANDARD_NAME and one not in ALIASES):
        return one, STANDARD_NAME[other]
    if one in STANDARD_NAME:
        return other, STANDARD_NAME[one]
    raise UsageError(
        f'columns maps "{one}" to "{other}", which is not read. Map it to one of {", ".join(ALIASES)}, '
        "or to an option of a medium, such as video.start."
    )


def _joined(*values: Any) -> list[Any]:
    lists = (value if isinstance(value, list) else [value] for value in values if not is_empty(value))
    return [item for items in lists for item in items]


def column_of(row: Row, name: str) -> str | None:
    """The first of a standard column's names under which the row has a value."""
    return next((key for key in ALIASES[name] if key in row and not is_empty(row[key])), None)


def take_column(row: Row, name: str) -> Any:
    return row.pop(key) if (key := column_of(row, name)) else None


def as_lines(name: str, value: Any, *, lettered: bool) -> list[str]:
    """A column that is added to a question. With `lettered`, the answer is the letter of a choice."""
    value = as_list(value)
    if isinstance(value, Mapping):
        items = [(str(key), item) for key, item in value.items() if not is_empty(item)]
        return [f"{key}{'.' if len(key) == 1 else ':'} {_as_text(item)}" for key, item in items]
    if not isinstance(value, list):
        letter = name.replace(" ", "_").rpartition("_")[2]
        is_choice = len(letter) == 1 and letter.isalpha() and (lettered or name.isupper())
        return [] if is_empty(value) else [f"{letter.upper()}. " * is_choice + _as_text(value)]
    lines = list(map(_as_text, value))
    letters = [chr(ord("A") + at) for at in range(len(lines))]
    has_letters = all(
        line.lstrip("(")[:1].upper() == letter and line.lstrip("(")[1:2] in ".):"
        for letter, line in zip(letters, lines, strict=True)
    )
    is_numbered = lettered and not has_letters and 1 < len(lines) <= 26
    return [f"{letter}. " * is_numbered + line for letter, line in zip(letters, lines, strict=True)]


def _as_text(value: Any) -> str:
    value = as_written(value)
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f'a {type(value).__name__} is mapped to "input", which takes text. Map it to a medium.'
        ) from error

"""Read one row into a conversation, and list the values that are left over."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Number
from typing import Any

from loadstone.chat.errors import PlaceholderError, RowError, UnknownFormatError
from loadstone.chat.families import all_spellings
from loadstone.chat.messages.conversation import Message, label_places
from loadstone.chat.messages.objects import has_tags_for
from loadstone.chat.messages.parser import TURN, Parser
from loadstone.chat.messages.placeholders import may_have_tag, settle_tags
from loadstone.chat.messages.row_formats.columns import (
    ALIASES,
    MEDIA_COLUMNS,
    STANDARD_NAME,
    Columns,
    column_of,
    take_column,
)
from loadstone.chat.messages.row_formats.media_columns import names_files, take_media, take_turn_media
from loadstone.chat.messages.row_formats.preferences import (
    SIDES,
    refuse_different_systems,
    spell_out_sides,
    take_sides,
)
from loadstone.chat.messages.row_formats.references import PART_REFERENCE, hold_back_answer
from loadstone.chat.messages.row_formats.service_logs import (
    join_prefill,
    lift_declarations,
    may_be_partial,
    refuse_cut_columns,
    refuse_stored_turns,
    refuse_unfinished,
    unwrap_response,
)
from loadstone.chat.messages.row_formats.table import CLEAR_ANSWERS, take_turns, unwrap_request
from loadstone.chat.messages.row_values import (
    Place,
    Row,
    Unread,
    as_number,
    describe_value,
    is_empty,
    is_id,
    leaves_of,
    parsed,
    without_nulls,
)
from loadstone.chat.messages.rows import SAMPLE, Task
from loadstone.chat.messages.tools import drop_foreign_nulls, order_results, read_tools

_PIXEL_OPTIONS = ("max_pixels", "min_pixels")
_SETTINGS = frozenset({"chat_template_kwargs", *all_spellings().row_settings})
_REJECTED = frozenset({*ALIASES["rejected"], *(f"rejected_{name}" for name in MEDIA_COLUMNS)})
_ANSWERS = frozenset({*CLEAR_ANSWERS, *ALIASES["reasoning"], *ALIASES["chosen"], "objects", PART_REFERENCE})


@dataclass(frozen=True)
class TemplateInputs:
    """What a chat template can read besides the turns and the tools."""

    variables: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()
    """The names that it looks up in any object, such as a turn."""
    values: Mapping[str, Any] | None = None
    """The processor's variables, which a row's own are added to."""


class RowReader:
    """Each step removes from `row` what it reads, so that what is left in the end is unread."""

    def __init__(self, task: Task, train: bool, plain_text: bool, template: TemplateInputs) -> None:
        self.task, self.train, self.plain_text, self.template = task, train, plain_text, template
        self.parser = Parser()
        self.unread = self.parser.unread
        self.origins: dict[str, str] = {}
        """The file's name of each column that has been given another."""
        self.roles: dict[str, str] = {}
        """What columns were read as, where their names do not say it."""
        self.sides: dict[str, list[Message]] = {}
        self.tools: list[Any] = []
        self.options: dict[str, Any] = {}
        self.reference: Any = None
        self.offered: list[tuple[str, Any]] = []
        """The values that are handed to the template as they are."""
        self.lost_place: PlaceholderError | None = None
        """It is not raised at once: an unread column that holds the missing medium is the better hint."""

    def read(self, written: Mapping[str, Any], columns: Columns) -> None:
        row = without_nulls(written)
        if columns.changes_rows:
            row = columns.apply(row, self.unread, self.origins)
        is_plain = self._take_sides(row)
        if is_plain:
            self.options["plain_text"] = True
        if self._has_more(row):
            self._take_rest(row, is_plain)
        if len(self.sides) > 1:
            refuse_different_systems(self.sides)
        for messages in self.sides.values():
            label_places(messages)
        for key, value in row.items():
            is_unused = (key in _REJECTED and self.task != "preference") or (
                not self.train and key in _ANSWERS
            )
            place: Place = "other task" if is_unused else "column"
            self.unread.append(Unread(self.origins.get(key) or str(key), value, place, str(key)))

    def _has_more(self, row: Row) -> bool:
        """Most rows of text end with their turns: no other column is known, and no text has a tag."""
        if self.unread or "<" in str(self.reference) or not self.template.variables.isdisjoint(row):
            return True
        for messages in self.sides.values():
            for message in messages:
                text = message.parts[0] if len(message.parts) == 1 else None
                if type(text) is not str or message.others or message.reasoning or may_have_tag(text):
                    return True
        return any(map(_may_be_read, row))

    def _take_rest(self, row: Row, is_plain: bool) -> None:
        if not is_plain:
            self._take_settings(row)
        self._take_objects(row)
        own_media = {name: row.pop(f"rejected_{name}", None) for name in MEDIA_COLUMNS if len(self.sides) > 1}
        shared = dict(row)
        for at, messages in enumerate(() if is_plain else self.sides.values()):
            # The second side reads the same columns as the first, apart from media of its own.
            self._complete(_with_media(shared, own_media) if at else row, messages)

    def _take_sides(self, row: Row) -> bool:
        """Whether they are plain text."""
        may_be_log = len(row) > 1 or "messages" not in row
        if may_be_log:
            unwrap_response(row, self.origins, train=self.train)
        if type(row.get("messages")) is not list:
            unwrap_request(row, self.origins)
        if may_be_log and may_be_partial(row):
            refuse_stored_turns(row)
            if self.train and self.task == "sft":
                refuse_cut_columns(row)
        if may_be_log:
            lift_declarations(row, self.origins)
        chosen = None
        if self.task != "sft":
            spell_out_sides(row, plain_text=self.plain_text)
            chosen = column_of(row, "chosen")
        found = take_turns(self.parser, row, answers=self.train and not chosen, plain_text=self.plain_text)
        turns, is_plain = found or ([], False)
        if not (turns or chosen):
            raise (
                RowError("the row has no turns. Add some, or remove the row.")
                if found
                else UnknownFormatError()
            )
        # With train=False, a started answer is left for the model to continue.
        is_started = row and turns and turns[-1].role == "assistant" and not _ANSWERS.isdisjoint(row)
        if is_started and (self.train or self.task == "prompt"):
            join_prefill(self.parser, row, turns)
        if self.task == "preference":
            is_plain = is_plain and all(isinstance(row.get(side, ""), str) for side in SIDES)
            self.sides = take_sides(row, turns, self.parser)
        elif self.task == "prompt":
            self.sides[SAMPLE], self.reference, column = hold_back_answer(row, turns, self.parser)
            self.roles[self.origins.get(column, column)] = "reference"
        elif turns[-1].role != "assistant" and column_of(row, "chosen"):
            raise UnknownFormatError
        else:
            self.sides[SAMPLE] = turns
        return is_plain

    def _take_settings(self, row: Row) -> None:
        variables: Row = {}
        if not _SETTINGS.isdisjoint(row):
            for column, names in all_spellings().row_settings.items():
                for key, value in _take_object(row, column).items():
                    if key in names:
                        self.options[names[key]] = value
                    elif value:
                        raise RowError(f'"{key:.40}" in "{column}" is not supported. Remove it.')
            variables = _take_object(row, "chat_template_kwargs")
            self._add_tools(variables.pop("tools", None))
            for key in [key for key in variables if key not in self.template.variables]:
                if key in _PIXEL_OPTIONS:  # ms-swift
                    self.options[key] = variables.pop(key)
                else:
                    self.unread.append(Unread(f"chat_template_kwargs.{key}", variables[key]))
        for key in [] if self.template.variables.isdisjoint(row) else list(row):
            # "thinking": true is a switch, and text under that name is a thought.
            is_own = key in STANDARD_NAME and not isinstance(row[key], bool)
            if key in self.template.variables and not (is_own or key in variables or is_empty(row[key])):
                value = row.pop(key)
                variables[key] = flag if isinstance(flag := as_number(value), bool) else value
                self.roles[self.origins.get(key, key)] = "template variable"
        if variables:
            self.offered += [pair for pair in variables.items() if pair[0] in self.template.variables]
            self.options["template_variables"] = {**(self.template.values or {}), **variables}

    def _take_objects(self, row: Row) -> None:
        texts = [self.reference] if isinstance(self.reference, str) else []
        for messages in self.sides.values():
            for message in messages:
                texts += message.parts if message.is_string else message.texts  # type: ignore[arg-type]
                if message.reasoning or message.others:
                    texts += message.reasoning, repr(message.tool_calls)
        if has_tags_for(row.get("objects"), texts):
            self.options["objects"] = row.pop("objects")

    def _add_tools(self, value: Any) -> None:
        for tool in read_tools(value, null_filled=self.parser.null_filled, wraps=True):
            if tool not in self.tools:
                self.tools.append(tool)

    def _complete(self, row: Row, messages: list[Message]) -> None:
        """Add what the other columns hold to the turns of one side."""
        if row:
            for key in ALIASES["tools"]:
                if key in row:
                    self._add_tools(row.pop(key))
            # As in LLaMA-Factory, a system turn wins over the column.
            if column_of(row, "system") and not any(message.role == "system" for message in messages):
                messages.insert(0, self.parser.system(take_column(row, "system")))
            if len(self.sides) == 1:
                _take_reasoning(row, messages[-1])
        try:
            for message in messages:
                if message.others:
                    take_turn_media(self.parser, message)
                    self._sort_keys(message)
            take_media(self.parser, row, messages)
            settle_tags(messages)
        except PlaceholderError as error:
            self.lost_place = self.lost_place or error
            for message in messages:
                message.set_parts(
                    [part for part in message.parts if isinstance(part, str) or part.source is not None]
                )
        if self.parser.has_tools:
            drop_foreign_nulls(messages, self.tools)
            order_results(messages)

    def _sort_keys(self, message: Message) -> None:
        if self.train and self.task == "sft" and message.role == "assistant" and message.learn:
            refuse_unfinished(dict(message.others))
        # Phi and Kimi list the tools in the system turn, where they stay only if the template looks there.
        if "tools" not in self.template.keys:
            self._add_tools(message.take("tools"))
        for key, value in message.others:
            if key in ("tool_calls", "tools") or (key == "tool_call_id" and is_id(value)):
                continue
            if key in self.template.keys and all(isinstance(leaf, str | Number) for leaf in leaves_of(value)):
                self.offered.append((f"{TURN}.{key}", value))
            else:
                self.parser.note(TURN, message.role, {key: value})


@lru_cache(maxsize=4096)
def _may_be_read(key: str) -> bool:
    return key in STANDARD_NAME or names_files(key)


def _with_media(row: Row, media: Row) -> Row:
    own = {key: value for key, value in media.items() if not is_empty(value)}
    return {key: value for key, value in row.items() if f"{key}s" not in own} | own


def _take_object(row: Row, name: str) -> Row:
    value = row.pop(name, None)
    value = {} if is_empty(value) else parsed(value, f'"{name}"')
    if not isinstance(value, Mapping):
        raise RowError(f'"{name}" is {describe_value(value)}, not an object. Fix the row.')
    return without_nulls(value)


def _take_reasoning(row: Row, last: Message) -> None:
    key = column_of(row, "reasoning")
    if key and isinstance(row[key], str) and last.role == "assistant" and not last.reasoning:
        thought = row.pop(key)
        if not any(thought.strip() in text for text in last.texts):
            last.reasoning = thought

"""The formats of rows: which columns hold a row's turns."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.parser import Parser, is_turn
from loadstone.chat.messages.parts import may_be_part
from loadstone.chat.messages.row_formats.columns import (
    ADDED,
    ANSWER_COLUMNS,
    CHOICE_COLUMN,
    MEDIA_COLUMNS,
    QUESTION_COLUMNS,
    STANDARD_NAME,
    TURN_COLUMNS,
    VAGUE_COLUMNS,
    as_lines,
)
from loadstone.chat.messages.row_values import (
    Row,
    as_list,
    as_written,
    describe_value,
    is_empty,
    listed,
    parsed,
    same,
    without_nulls,
)

# Pairs that belong together go first: those of TRL, ms-swift and Alpaca.
_PAIRS = (("prompt", "completion"), ("query", "response"), ("instruction", "output"))
CLEAR_ANSWERS = tuple(name for name in ANSWER_COLUMNS if name not in VAGUE_COLUMNS)
_REQUEST_KEYS = (*TURN_COLUMNS, "contents", "input")
_INDEX = re.compile(r"[0-9]{1,2}(?:\.0)?")
_CHOICE = re.compile(r"(?:<think>.*</think>)?\W*(?:answer|boxed)?\W*([A-J0-9])\W*(?:answer\W*)?", re.DOTALL)


def choice_in(answer: Any) -> str:
    """The letter or digit, where an answer is no more than that."""
    found = _CHOICE.fullmatch(str(answer)) if isinstance(answer, str | int) else None
    return found[1] if found else ""


def has_turns(value: Any) -> bool:
    return isinstance(value := as_list(value), list) and any(map(is_turn, value))


def _first(row: Row, names: tuple[str, ...]) -> str | None:
    """A filled column, or else an empty one."""
    present = [name for name in names if name in row]
    return next((name for name in present if not is_empty(row[name])), next(iter(present), None))


def _is_request(value: Row) -> bool:
    asks_in_text = isinstance(value.get("input"), str) and "model" in value  # OpenAI's Responses
    return asks_in_text or any(has_turns(value.get(name)) for name in _REQUEST_KEYS)


def unwrap_request(row: Row, origins: dict[str, str]) -> None:
    """Logs keep the request to a service in one column, such as the "input" of OpenAI's preference rows."""
    if not any(row.get(name) for name in TURN_COLUMNS if isinstance(row.get(name), str | list)):
        requests = [key for key, value in row.items() if isinstance(value, dict) and _is_request(value)]
        if len(requests) == 1 and (row.keys() - requests).isdisjoint(
            (*QUESTION_COLUMNS, *(inner := without_nulls(row[requests[0]])))
        ):
            del row[requests[0]]
            row |= inner
            origins |= {key: f"{requests[0]}.{key}" for key in inner}
        if has_turns(row.get("contents")) and is_empty(row.get("messages")):  # Gemini
            row["messages"], origins["messages"] = row.pop("contents"), origins.get("contents", "contents")
    if (
        "instructions" in row
        and "system" not in row
        and _first(row, (*TURN_COLUMNS, *QUESTION_COLUMNS)) == "input"
    ):
        # OpenAI's Responses
        row["system"], origins["system"] = (
            row.pop("instructions"),
            origins.get("instructions", "instructions"),
        )


def _refuse_whole_column(value: Any, column: str) -> None:
    """By default pandas saves a table as one object, with each column keyed by row numbers."""
    if isinstance(value, Mapping) and value and all(str(key).isdecimal() for key in value):
        raise RowError(f'"{column}" holds a value for each row number. Save the table with orient="records".')


def read_turns(parser: Parser, value: Any, column: str) -> list[Message]:
    if type(value) is not list:
        value = parsed(value, f'"{column}"')
        _refuse_whole_column(value, column)
        if isinstance(value, Mapping) and all(isinstance(as_list(items), list) for items in value.values()):
            # Hugging Face's Sequence feature stores a list of objects as an object of lists.
            if len({len(items) for items in value.values()}) > 1:
                raise RowError(f'the lists in "{column}" differ in length. Fix the row.')
            value = [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    return parser.messages(listed(value, f'"{column}"'), column)


def read_answer(parser: Parser, value: Any, column: str) -> list[Message]:
    if isinstance(value, Mapping) and isinstance(texts := as_list(value.get("text")), list):  # SQuAD
        parser.note(column, "assistant", {key: item for key, item in value.items() if key != "text"})
        value = texts[0] if len(texts) == 1 else texts or ""
    items = value if isinstance(value, list) else [value]
    if not items or any(map(is_turn, items)):
        return parser.messages(items, column)
    if len(items) > 1 and all(isinstance(item, str) for item in items):
        if len(set(items)) > 1:
            raise RowError(
                f'"{column}" lists {len(items)} answers. Keep the one to learn, or two for a ranked pair.'
            )
        value = items[0]
    return parser.exchange(None, _as_content(value, column))


def _as_content(value: Any, column: str) -> Any:
    """A column's value as a turn has it. A number is text, as in a CSV file."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(as_written(value))
    if isinstance(value, str) or is_empty(value):
        return value
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) or (isinstance(item, Mapping) and may_be_part(item)) for item in items):
        _refuse_whole_column(value, column)
        raise RowError(
            f'"{column}" is {describe_value(value)}, which is neither text nor parts. '
            "Store it as text, such as JSON."
        )
    return value


def _read_question(parser: Parser, row: Row, column: str) -> list[Message]:
    asked = row.pop(column)
    if isinstance(asked, list) and (column == "prompt" or has_turns(asked)):
        messages = parser.messages(asked, column)
        # TRL learns from the completion alone. The "input" of OpenAI's Responses is a whole log.
        for message in messages if column != "input" else ():
            message.learn = message.role != "assistant"
        return messages
    if isinstance(asked, list) and len(asked) > 1 and all(isinstance(item, str) for item in asked):
        raise RowError(f'"{column}" lists {len(asked)} questions. Give each a row, or join them.')
    asked = _as_content(asked, column)
    if column == "instruction" and not is_empty(given := row.pop("input", None)):
        asked = "\n".join(filter(None, (str(asked), *as_lines("input", given, lettered=False))))
    history = [as_list(pair) for pair in listed(row.pop("history", None), '"history"')]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError('"history" is not a list of [question, answer] pairs. Fix the row.')
    return [message for pair in (*history, (asked, None)) for message in parser.exchange(*pair)]


def _choices_in(inputs: Row, answer: Any) -> Iterator[list[Any]]:
    """The values that may be choices. An answer that is text is taken at its word, unless a name says so."""
    named = {key: value for key, value in inputs.items() if CHOICE_COLUMN.fullmatch(key.rpartition(".")[2])}
    yield list(named.values())
    for key, value in (named if isinstance(answer, str) else inputs).items():
        if isinstance(value := as_list(value), list):
            yield value
        elif key in named and isinstance(value, Mapping) and str(answer) not in value:
            yield list(value.values())


def _refuse_index(inputs: Row, answer: Any) -> None:
    """Datasets count choices from 0 or from 1, so an index cannot be turned into a letter."""
    if not (isinstance(answer, str | Real) and _INDEX.fullmatch(number := str(answer))):
        return
    for choices in _choices_in(inputs, answer):
        is_flat = len(choices) > 1 and all(isinstance(choice, str | Real) for choice in choices)
        if not is_flat or float(number) > len(choices) or answer in choices:
            continue
        if not any(re.match(rf"\(?{number}[.):]\s", str(choice)) for choice in choices):  # as in "2) Rome"
            raise RowError(
                f"the answer {number} looks like the index of a choice, and the choices have no numbers. "
                'Give each answer as its letter, such as "B", or store the answer itself as text.'
            )


def _add_inputs(messages: list[Message], inputs: Row, answer: Any) -> None:
    lettered = choice_in(answer).isalpha()
    text = "\n".join(
        line for name, value in inputs.items() for line in as_lines(name, value, lettered=lettered)
    )
    question = next((message for message in reversed(messages) if message.role == "user"), None)
    if question is None:
        raise RowError('a column is mapped to "input", and the row has no question to add it to. Add one.')
    *earlier, last = question.parts
    if text:
        joined = ["\n".join(filter(None, (last, text)))] if isinstance(last, str) else [last, text]
        question.parts = (*earlier, *joined)


def take_turns(
    parser: Parser, row: Row, *, answers: bool, plain_text: bool
) -> tuple[list[Message], bool] | None:
    """Remove the columns that hold the turns. Give those and whether they are plain text, or else None.

    Without `answers`, a column that holds the answer stays in the row.
    """
    inputs, is_plain = row.pop(ADDED, None), False
    column = (
        "messages" if type(row.get("messages")) is list and row["messages"] else _first(row, TURN_COLUMNS)
    )
    if column and not is_empty(row[column]):
        value = row.pop(column)
        # The other two names are also used for ids and notes, so only these two must agree.
        if column == "messages" and not (
            is_empty(twin := row.pop("conversations", None)) or same(value, twin)
        ):
            raise RowError('the row has both "messages" and "conversations", and they differ. Keep one.')
        messages = read_turns(parser, value, column)
        answer = _first(row, CLEAR_ANSWERS) if messages and messages[-1].role != "assistant" else None
    else:
        if inputs and row.keys().isdisjoint(QUESTION_COLUMNS):
            row["prompt"] = ""
        column, answer = next(
            (pair for pair in _PAIRS if pair[0] in row and pair[1] in row),
            (_first(row, QUESTION_COLUMNS), _first(row, ANSWER_COLUMNS)),
        )
        if column:
            is_plain = (
                plain_text
                and column == "prompt"
                and all(isinstance(row[name], str) for name in (column, answer) if name)
            )
            messages = _read_question(parser, row, column)
        elif "response" in row and any(
            STANDARD_NAME.get(key) in MEDIA_COLUMNS or key == "file_name" for key in row
        ):
            column, messages = "response", parser.exchange([], None)  # a caption
        elif plain_text and isinstance(row.get("text"), str):
            return parser.exchange(None, row.pop("text")), True
        else:
            return None
    said = row[answer] if answer else messages[-1].parts[-1] if messages else ""
    if inputs:
        said = as_written(said)
        if answer and answers:
            _refuse_index(inputs, said)
        _add_inputs(messages, inputs, said)
    if answer and answers and (column not in TURN_COLUMNS or not is_empty(said)):
        messages += read_answer(parser, row.pop(answer), answer)
    return messages, is_plain

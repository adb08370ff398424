"""The answer that a prompt is scored against."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.parser import PART, Parser
from loadstone.chat.messages.row_formats.columns import ANSWER_COLUMNS, column_of
from loadstone.chat.messages.row_formats.preferences import label_of, read_side, split_off_answer
from loadstone.chat.messages.row_formats.table import CLEAR_ANSWERS, has_turns, read_answer
from loadstone.chat.messages.row_values import (
    Row,
    Unread,
    as_written,
    is_empty,
    same,
    value_at,
    without,
    words_of,
)

PART_REFERENCE = f"{PART}.reference"
"""Where Tarsier's benchmarks have it."""
_ANSWER_WORDS = {words_of(name)[-1] for name in CLEAR_ANSWERS if "_" not in name}
_REFERENCE_WORDS = {"truth", "groundtruth", "gt", "reference", "gold", "ideal", "expected"}


def names_answer(key: str) -> bool:
    """The last word says what a key holds: "gold_answer" is an answer, and "answer_type" is not."""
    words = words_of(key)
    return bool(words) and (words[-1] in _ANSWER_WORDS | _REFERENCE_WORDS or "_".join(words) in CLEAR_ANSWERS)


def _named_answers(row: Row) -> Iterator[str]:
    """The row's own columns, then the keys within them, such as verl's "reward_model.ground_truth"."""
    inner = [f"{key}.{name}" for key, value in row.items() if isinstance(value, Mapping) for name in value]
    names = [
        name for name in map(str, (*row, *inner)) if names_answer(name) and not is_empty(value_at(row, name))
    ]
    # A name that says "the right one" wins over one that may hold a model's attempt or a worked solution.
    yield from [name for name in names if not _REFERENCE_WORDS.isdisjoint(words_of(name))] or names


def _take_reference(row: Row) -> tuple[str, Any]:
    name = next((key for key in CLEAR_ANSWERS if not is_empty(row.get(key))), None)
    if name is None:
        names = [*_named_answers(row)] or [
            key for key in (*ANSWER_COLUMNS, "label") if not is_empty(row.get(key))
        ][:1]
        agree = bool(names) and all(same(value_at(row, names[0]), value_at(row, each)) for each in names[1:])
        if "ground_truth" in names or agree:
            name = "ground_truth" if "ground_truth" in names else names[0]
        elif names:
            raise RowError(
                f'"{names[0]:.60}" and "{names[1]:.60}" could both be the reference. Map one to "response".'
            )
    if name is None:
        return "", None
    value, rest = value_at(row, name), without(row, name)
    row.clear()
    row.update(rest)
    return name, as_written(value)


def hold_back_answer(row: Row, turns: list[Message], parser: Parser) -> tuple[list[Message], Any, str]:
    """The prompt, the reference, and the column that it came from if it was no turn.

    The reference is the last answer's text, its turn if it calls a tool, or the value of a column.
    """
    if chosen := column_of(row, "chosen"):
        turns = read_side(parser, row, chosen, split_off_answer(turns)[0])
    prompt, answer = split_off_answer(turns)
    if not prompt:
        raise RowError("the row has an answer and no prompt. Add one, or remove the row.")
    parser.unread += [Unread("messages", [each.as_dict() for each in answer], "held back")] * bool(answer)
    if label_of(row) is False:
        return prompt, None, ""
    if answer and len(given := [each for each in parser.unread if each.name == PART_REFERENCE]) == 1:
        parser.unread[:] = [each for each in parser.unread if each is not given[0]]
        # What the answer has of text is its start, for the model to continue.
        start = replace(answer[-1], parts=tuple(filter(None, answer[-1].parts)))
        is_started = any(text.strip() for text in start.texts)
        return [*prompt, *answer[:-1], *[start] * is_started], given[0].value, PART_REFERENCE
    if answer:
        column = next((key for key in (*CLEAR_ANSWERS, "ground_truth") if not is_empty(row.get(key))), "")
        if column and not answer[-1].learn:
            raise RowError(
                f'the prompt ends with the start of an answer, which would take the place of "{column}" as '
                f'the reference. Remove that turn, or to continue it pass train=False and keep=["{column}"].'
            )
        if any(turn.tool_calls for turn in answer):
            return prompt, answer[-1].as_dict(), ""
        text = "\n".join("".join(turn.texts) for turn in answer)
        if text.strip():
            return prompt, text, ""
    column, value = _take_reference(row)
    if has_turns(value if isinstance(value, list) else [value]):
        said = read_answer(parser, value, column)
        return *hold_back_answer({}, prompt + said, parser)[:2], column
    return prompt, "" if answer and value is None else value, column

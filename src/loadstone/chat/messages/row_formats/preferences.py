"""The chosen and rejected answers of a row, as each trainer and service writes them."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.parser import Parser, is_item
from loadstone.chat.messages.row_formats.columns import column_of
from loadstone.chat.messages.row_formats.table import read_answer
from loadstone.chat.messages.row_values import Row, as_number, describe_value
from loadstone.chat.modalities import MODALITIES

SIDES = ("chosen", "rejected")
_TAG = re.compile(f"<(?:{'|'.join(MODALITIES)})>")


def label_of(row: Row) -> Any:
    """KTO's mark of an answer to learn or to avoid. A table may hold it as text or as a NumPy value."""
    label: Any = as_number(row.get(column_of(row, "label") or ""))
    return label.item() if getattr(label, "shape", None) == () else label


def spell_out_sides(row: Row, *, plain_text: bool) -> None:
    """Give the rarer forms a "chosen" and a "rejected" column."""
    turns, output = row.get("messages"), row.get("output")
    # The items of OpenAI's Responses are the pieces of one answer.
    is_pair = isinstance(output, list) and len(output) == 2 and not any(map(is_item, output))
    if isinstance(turns, list) and any("chosen" in part for turn in turns for part in _parts(turn)):
        del row["messages"]  # Tarsier has both answers in each text part
        row |= {side: [_as_side(turn, side) for turn in turns] for side in SIDES}
    elif is_pair and not column_of(row, "chosen"):
        row |= dict(zip(SIDES, row.pop("output"), strict=True))  # LLaMA-Factory's older ranking rows
    elif plain_text and "prompt" not in row and all(isinstance(row.get(side), str) for side in SIDES):
        shared = os.path.commonprefix([row[side] for side in SIDES])  # noqa: RUF071
        row["prompt"] = shared[: max(shared.rfind(" "), 0)]
        row |= {side: row[side][len(row["prompt"]) :] for side in SIDES}


def _parts(turn: Any) -> list[Row]:
    content = turn.get("content") if isinstance(turn, Mapping) else None
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("chosen") is not None]


def _as_side(turn: Any, side: str) -> Any:
    def chosen(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("chosen") is not None):
            return part
        if part.get(side) is None:
            raise RowError(f'a part has "chosen" and no "{side}". Give it both.')
        return {key: value for key, value in part.items() if key not in SIDES} | {"text": part[side]}

    return {**turn, "content": list(map(chosen, turn["content"]))} if _parts(turn) else turn


def split_off_answer(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """The prompt, and the assistant's turns that end the conversation."""
    end = len(turns)
    while end and turns[end - 1].role == "assistant":
        end -= 1
    return turns[:end], turns[end:]


def _last_question(turns: list[Message]) -> int:
    return max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)


def _questions(turns: list[Message]) -> list[str]:
    return [_TAG.sub("", "".join(turn.texts)).strip() for turn in turns if turn.role == "user"]


def read_side(parser: Parser, row: Row, column: str, prompt: list[Message]) -> list[Message]:
    """The whole conversation, of which `column` may hold only the answer."""
    turns, asked = read_answer(parser, row.pop(column), column), _questions(prompt)
    if not (turns[0].role == "system" or (turns[0].role == "user" and asked)):
        return [*prompt, *turns]
    if asked and not any(asked[-1] in question for question in _questions(turns)):
        raise RowError(f'"{column}" is a whole conversation, and lacks the question of the prompt. Keep one.')
    # The prompt is left out, so the conversation must have all that it says.
    said = "\n".join(text for turn in turns for text in turn.texts)
    has_system = turns[0].role == "system"
    for turn in prompt:
        if (turn.role != "system" or has_system) and not all(
            _TAG.sub("", text).strip() in _TAG.sub("", said) for text in turn.texts
        ):
            raise RowError(
                f'"{column}" is a whole conversation, and lacks a {turn.role} turn of the prompt. Keep one.'
            )
    return turns if has_system else [turn for turn in prompt[:1] if turn.role == "system"] + turns


def _labelling_the_last_answer(turns: list[Message], side: str) -> list[Message]:
    """A copy, since the sides share turns, and media are placed in each by itself."""
    question = _last_question(turns)
    if question < 0:
        raise RowError('the row has answers and no question. Add a "prompt", or pass plain_text=True.')
    if turns[-1].role != "assistant":
        raise RowError(f"the {side} conversation does not end with an answer. Add one.")
    return [
        replace(turn, learn=turn.role != "assistant" or (turn.learn and at > question))
        for at, turn in enumerate(turns)
    ]


def take_sides(row: Row, turns: list[Message], parser: Parser) -> dict[str, list[Message]]:
    """The whole conversation for each side that the row has. `turns` are those of its other columns."""
    chosen, rejected = (column_of(row, side) for side in SIDES)
    rejected = rejected or ("rejected" if chosen and row.get("rejected") == "" else None)
    if not (chosen or rejected):
        label = label_of(row)
        if label is None or not isinstance(label, int | float) or label not in (0, 1):
            found = "" if label is None else f' Its "label" is {describe_value(label)}.'
            raise RowError(
                f'the row has no "chosen" and "rejected" answers, and no "label" of true or false.{found} '
                "Add them, or map their columns."
            )
        del row[column_of(row, "label") or ""]
        side = SIDES[not label]
        return {side: _labelling_the_last_answer(turns, side)}
    if not rejected:
        raise RowError(f'the row has "{chosen}" and no "rejected" answer. Add one, or map its column.')
    prompt, answer = split_off_answer(turns)
    if not chosen and answer:
        # ms-swift's rejected answer stands for all that follows the last question, tool calls included.
        prompt = turns[: _last_question(turns) + 1]
    sides = {"chosen": read_side(parser, row, chosen, prompt) if chosen else turns}
    sides["rejected"] = read_side(parser, row, rejected, prompt)
    if chosen and answer and answer[-1].texts != sides["chosen"][-1].texts:
        raise RowError(f'the turns end with an answer that is not the one under "{chosen}". Keep one.')
    labelled = {side: _labelling_the_last_answer(own, side) for side, own in sides.items()}
    if _questions(sides["chosen"]) != _questions(sides["rejected"]):
        raise RowError(
            "the chosen and the rejected conversation ask different questions. Give both the same."
        )
    return labelled


def refuse_different_systems(sides: Mapping[str, list[Message]]) -> None:
    """For sides that have had the row's "system" column."""
    chosen, rejected = (
        " ".join(text for turn in sides[side] if turn.role == "system" for text in turn.texts).split()
        for side in SIDES
    )
    if chosen != rejected:
        raise RowError(
            "the chosen and the rejected conversation have different system prompts. Give both the same."
        )

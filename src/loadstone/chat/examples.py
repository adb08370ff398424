"""From a row's conversation to what its task trains on: one sample, or a chosen and a rejected one."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from loadstone.chat.errors import UnreadValueError, locate
from loadstone.chat.messages.accounting import as_words
from loadstone.chat.messages.conversation import Message, media_of
from loadstone.chat.messages.objects import TAG
from loadstone.chat.messages.row_formats.preferences import SIDES
from loadstone.chat.messages.row_values import describe_value, same, value_at
from loadstone.chat.messages.rows import SAMPLE, Conversation
from loadstone.chat.messages.schema import Schema
from loadstone.chat.plan import Plan
from loadstone.chat.resized import Resized
from loadstone.errors import LoadstoneError, UsageError

_MARK = "~answer~"

Item = dict[str, Any]


class _Processor(Protocol):
    @property
    def max_length(self) -> int | None: ...
    @property
    def overflow(self) -> str: ...
    @property
    def model_input_names(self) -> list[str]: ...
    @property
    def plan_row(self) -> Callable[..., Plan]: ...
    def decode(self, ids: Any) -> str: ...
    def resize(self, plan: Plan) -> Resized: ...


@dataclass(frozen=True)
class Example:
    """A row with its pixels in uint8."""

    sides: dict[str, Resized]
    """Under "sample", or under "chosen", "rejected" or both."""
    kept: dict[str, Any] = field(default_factory=dict)
    reference: Any = None


def plans_of(conversation: Conversation, processor: _Processor) -> dict[str, Plan]:
    """The plan of each side. Where a pair is too long, both sides lose the same of their prompt."""

    def plan(side: str, **options: Any) -> Plan:
        try:
            return processor.plan_row(
                conversation.sides[side], train=conversation.train, **conversation.keywords, **options
            )
        except LoadstoneError as error:
            if side != SAMPLE:
                locate(error, side)
            raise

    plans = {side: plan(side) for side in conversation.sides}
    if conversation.offered:
        whole_plans = (
            [plan(side, max_length=sys.maxsize) for side in plans] if processor.max_length else plans.values()
        )
        _check_offered(conversation, " ".join(processor.decode(each.input_ids) for each in whole_plans))
    if len(plans) == 1 or not any(each.shrunk or each.dropped_messages for each in plans.values()):
        return plans
    # With as much less room as it is shorter, the shorter side has to make the same cuts.
    whole = {side: plan(side, max_length=sys.maxsize).length for side in plans}
    shorter = min(whole, key=whole.__getitem__)
    room = (processor.max_length or 0) - (max(whole.values()) - whole[shorter])
    return plans | {shorter: plan(shorter, max_length=room)}


def _check_offered(conversation: Conversation, prompt: str) -> None:
    words = as_words(prompt)

    def is_written(text: str) -> bool:
        forms = text, json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)
        return any(as_words(form).strip() in words for form in forms)

    if lost := tuple(pair for pair in conversation.offered if not is_written(pair[1])):
        name, text = lost[0]
        error = UnreadValueError(
            f'the chat template does not write {describe_value(text)}, under "{name}". Put it in a turn\'s '
            f'content, or if the model is not to see it, map "{name}" to None in `columns`.'
        )
        error.lost = lost
        raise error


def reference_of(conversation: Conversation, processor: _Processor) -> Any:
    """The answer that is held back, with its boxes and points as the model would write them."""
    reference, arguments = (
        conversation.reference,
        {"messages": conversation.messages, **conversation.keywords},
    )
    if not (isinstance(reference, str) and "objects" in arguments and TAG.search(reference)):
        return reference
    # Boxes in pixels follow the size that the prompt's own plan gives each image.
    prompt = processor.plan_row(**arguments)
    whole = processor.plan_row(**arguments, max_length=sys.maxsize).length
    answer = Message("assistant", (_MARK + reference,), "the reference", is_string=True)
    arguments["messages"] = [*conversation.messages, answer]
    answered = processor.plan_row(**arguments, max_length=sys.maxsize)
    if prompt.shrunk:
        answered = processor.plan_row(**arguments, max_length=prompt.length + answered.length - whole)
    return processor.decode(answered.input_ids).rpartition(_MARK)[2]


def resize_example(conversation: Conversation, plans: Mapping[str, Plan], processor: _Processor) -> Example:
    """Media that the two sides share are decoded once."""
    (first, plan), *others = plans.items()
    sides = {first: processor.resize(plan)}
    for side, other in others:
        media = (
            [[m.source, dict(m.options)] for m in media_of(conversation.sides[name])]
            for name in (first, side)
        )
        if other.media == plan.media and same(*media):
            sides[side] = replace(sides[first], input_ids=other.input_ids, labels=other.labels)
        else:
            sides[side] = processor.resize(other)
    return Example(sides, conversation.kept, reference_of(conversation, processor))


def as_item(sides: Mapping[str, Any], kept: Mapping[str, Any]) -> Item:
    """What a dataset gives for a row: its sample, or a dict of its sides. A lone side has KTO's "label"."""
    if SAMPLE in sides:
        return {**kept, **sides[SAMPLE]}
    return {**kept, **sides, **({"label": "chosen" in sides} if len(sides) == 1 else {})}


def sides_of(item: Any) -> dict[str, Any] | None:
    """The inverse of `as_item`, or None for a row that is not processed yet."""

    def is_sample(value: Any) -> bool:
        return isinstance(value, Resized) or (
            isinstance(value, Mapping) and value.get("input_ids") is not None
        )

    if not isinstance(item, Mapping) or is_sample(item):
        return {SAMPLE: item}
    return {side: item[side] for side in SIDES if is_sample(item.get(side))} or None


def kept_lists(kept: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The kept columns of some rows, as a batch has them."""
    return {name: [row.get(name) for row in kept] for name in dict.fromkeys(n for row in kept for n in row)}


def collate_sides(rows: Sequence[Mapping[str, Any]], collate: Callable[[list[Any]], Item]) -> Item:
    """A batch of samples, or else a batch for each side. KTO's rows also give their labels, in order."""
    if all(SAMPLE in row for row in rows):
        return collate([row[SAMPLE] for row in rows])
    if any(SAMPLE in row or len(row) != len(rows[0]) for row in rows):
        raise UsageError(
            "A batch mixes pairs of answers, answers with a label, or plain samples. Give rows of one kind."
        )
    samples = {side: [row[side] for row in rows if side in row] for side in SIDES}
    batch: Item = {side: collate(own) for side, own in samples.items() if own}
    return batch | ({"label": ["chosen" in row for row in rows]} if len(rows[0]) == 1 else {})


def collate_rows(
    rows: list[Any], schema: Schema, processor: _Processor, collate: Callable[[list[Any]], Item]
) -> Item:
    """A batch with its kept columns, from rows, conversations or samples."""
    # What the Trainer leaves of a row that it has emptied goes to `collate`, which says so.
    remains = {*processor.model_input_names, "labels", "label", "label_ids"}
    items = [{"messages": row} if isinstance(row, list | tuple) else row for row in rows]
    kept = {
        name: [value_at(r, name) if isinstance(r, Mapping) else None for r in items] for name in schema.keep
    }
    sides = []
    for at, row in enumerate(items):
        try:
            given = sides_of(row) or ({SAMPLE: row} if row.keys() <= remains else None)
            if given is None:
                conversation = schema.read(row)
                given = resize_example(conversation, plans_of(conversation, processor), processor).sides
            sides.append(given)
        except LoadstoneError as error:
            locate(error, f"rows[{at}]")
            raise
    return kept | collate_sides(sides, collate)

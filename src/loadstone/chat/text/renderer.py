"""Show messages to a chat template in a form that it understands, and make sure that it drops nothing."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import count, product
from typing import Any, TypeVar, get_args

import numpy as np

from loadstone.chat.errors import locate
from loadstone.chat.messages.conversation import Medium, Message, media_of
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.text import marks
from loadstone.chat.text.forms import THINK, THINK_END, Form, ReasoningForm, with_named_ids
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.sandbox import Turn
from loadstone.chat.text.template import Template
from loadstone.chat.text.tokenizer import Tokenizer
from loadstone.chat.text.tracing import Chat, Traced, trace
from loadstone.errors import UsageError

__all__ = ["Chat", "Renderer", "remembered", "sample_chat"]

Value = TypeVar("Value")

_REMEMBERED = 4096
_PRINTED_PART = re.compile(rf"""['"](?:text|thinking)['"]: ['"](?:{THINK})?{marks.PATTERN}""")
# As Python prints a dict, as tojson prints JSON text, and JSON text inside the braces meant for an object.
_GARBLED_ARGUMENTS = re.compile(rf"""(?:'key': '|\\"key\\": \\"|{{{{"key": "){marks.PATTERN}""")


class _DroppedError(UsageError):
    """A form in which the template runs, but leaves something out."""

    def __init__(self, message: str, missing: int = 1) -> None:
        super().__init__(message)
        self.missing = missing


def remembered(memory: dict[Any, Value], key: object, compute: Callable[[], Value]) -> Value:
    """`compute()`, unless `memory` has its result. The memory stays small, and threads can share it."""
    found = memory.get(key)
    if found is None:
        if len(memory) >= _REMEMBERED:
            memory.clear()
        found = memory[key] = compute()
    return found


def sample_chat(variables: Mapping[str, Any] | None, *, calls_tool: bool = False) -> Chat:
    """A question and its answer, with or without a tool call between them, to try a template on."""
    question = Message("user", (f"Why{Mark.PLACE(1)}?",), "a question", True)
    answer = Message("assistant", (f"{Mark.PLACE(0)}So.",), "an answer", True)
    if not calls_tool:
        return Chat([question, answer], (), variables)
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
    tool = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}}
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
    calling = Message("assistant", ("",), "a call", True, others=(("tool_calls", [call]),))
    keys = (("tool_call_id", call["id"]), ("name", "f"))
    result = Message("tool", (f"{Mark.PLACE(2)}Done.",), "a result", True, others=keys)
    return Chat([question, calling, result, answer], [tool], variables)


@dataclass(frozen=True)
class Choice:
    form: Form
    notes: tuple[str, ...]
    """Warnings about what the template leaves out by design."""


@dataclass(frozen=True)
class Renderer:
    template: Template
    tokenizer: Tokenizer
    tokens: MediaTokens
    _choices: dict[object, Choice] = field(default_factory=dict)
    _reasoning_forms: dict[str, Form] = field(default_factory=dict)

    def render(self, chat: Chat, counts: Mapping[Medium, int], **switches: bool) -> str:
        """The marked prompt. `counts` has each medium's tokens, for templates that repeat them."""
        return self._render(chat, self.choice_for(chat).form, counts, switches)

    def choice_for(self, chat: Chat) -> Choice:
        return remembered(self._choices, chat.shape, lambda: self._choose(chat))

    def placeholder(self, medium: Medium, number: int) -> str:
        """What the template writes once for the medium that comes `number`th in the conversation."""
        shown_as = self._shown_as(medium)
        if shown_as == "text":
            return Mark.PLACE(number)
        return self.tokens.by_kind.get(shown_as, "")

    def _shown_as(self, medium: Medium) -> str:
        if medium.kind != "video":
            return medium.kind
        if self.tokens.videos == "image" and self.template.repeats_image_token:
            return "video"
        return self.tokens.videos or "video"

    def _render(
        self, chat: Chat, form: Form, counts: Mapping[Medium, int], switches: Mapping[str, bool]
    ) -> str:
        numbers, turns, tokens = count(), [], self.tokens
        for at, message in enumerate(with_named_ids(chat.messages) if form.names_ids else chat.messages):
            turns.append(Turn.at(at, self._keys(message, form, counts, numbers)))
        variables = {
            **({"image_token": tokens.image, "video_token": tokens.video} if tokens.image else {}),
            **self.tokenizer.vocabulary.other_named,
            **self.tokenizer.vocabulary.named,
            "documents": None,
            **(self._plain(chat.variables) if chat.variables else {}),
            "add_generation_prompt": False,
            "strip_final_eos": False,
            **switches,
            "messages": turns,
            "tools": self._plain([form.tool(tool) for tool in chat.tools]) if chat.tools else None,
        }
        text = self.template.render(variables)
        return (
            text
            if tokens.stock_image in ("", tokens.image)
            else text.replace(tokens.stock_image, tokens.image)
        )

    def _keys(
        self, message: Message, form: Form, counts: Mapping[Medium, int], numbers: Iterator[int]
    ) -> dict[str, Any]:
        keys: dict[str, Any] = {"role": message.role}
        others = dict(message.others)
        if "tool_calls" in others:
            others["tool_calls"] = [form.call(call, message.where) for call in message.tool_calls]
        reasoning, parts = form.reasoning_and_parts(message)
        is_part = bool(reasoning) and form.reasoning == "part"
        if reasoning and form.reasoning and not is_part:
            others[form.reasoning] = reasoning
        as_string = form.content == "strings" or (form.content == "as given" and message.is_string)
        texts = [part for part in parts if isinstance(part, str)]
        try:
            if as_string and not is_part and len(texts) == len(parts):
                keys["content"] = self.tokenizer.escape("".join(texts))
            else:
                keys["content"] = [self._part(part, counts, numbers) for part in parts]
            if is_part:
                keys["content"].insert(0, {"type": "thinking", "thinking": self.tokenizer.escape(reasoning)})
            for key, value in others.items():
                if str(key) in self.template.source:
                    keys[key] = self._plain(value)
        except UsageError as error:
            locate(error, message.where)
            raise
        return keys

    def _part(
        self, part: str | Medium, counts: Mapping[Medium, int], numbers: Iterator[int]
    ) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": self.tokenizer.escape(part)}
        kind, number = self._shown_as(part), next(numbers)
        if kind == "text":
            return {"type": "text", "text": Mark.PLACE(number)}
        return {"type": kind, kind: kind, "num_vision_tokens": counts.get(part, 1)}

    def _plain(self, value: Any, depth: int = 0) -> Any:
        """An escaped copy as JSON data, so that a template cannot reach the caller's objects."""
        if isinstance(value, str):
            return self.tokenizer.escape(str(value))
        if value is None or isinstance(value, int | float):
            return value
        if depth < 100:
            if isinstance(value, Mapping):
                return {self._plain(key): self._plain(item, depth + 1) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [self._plain(item, depth + 1) for item in value]
            if isinstance(value, np.generic | np.ndarray):
                return self._plain(value.tolist(), depth + 1)
            if isinstance(value, date):
                return value.isoformat()
        raise UsageError(
            f"A {type(value).__name__} cannot be given to the chat template. "
            "Tools, tool calls and variables must be JSON data, at most 100 levels deep."
        )

    def _choose(self, chat: Chat) -> Choice:
        """The first form in which the template writes all of the conversation."""
        marked, traced = trace(chat)
        start = Form()
        if any(item.kind == "reasoning" for item in traced.values()) or any(
            THINK_END in part
            for message in marked.messages
            for part in message.parts
            if isinstance(part, str)
        ):
            start = remembered(
                self._reasoning_forms, repr(chat.variables), lambda: self._reasoning_form(chat)
            )
        problems: list[UsageError] = []
        for form in start.variants(bool(chat.tools) or any(message.tool_calls for message in chat.messages)):
            try:
                return Choice(form, (*self._check(marked, traced, form), *self._unread_variables(chat)))
            except UsageError as error:
                problems.append(error)
        dropped = [error for error in problems if isinstance(error, _DroppedError)]
        if dropped:  # The attempt that left out least says best what is wrong.
            raise UsageError(str(min(dropped, key=lambda error: error.missing)))
        # Some forms fail for being the wrong form. What most of them meet is the real cause.
        raise max(problems, key=lambda error: sum(other.args == error.args for other in problems))

    def _unread_variables(self, chat: Chat) -> list[str]:
        return [
            f"The chat template of {self.template.name} does not read the variable {name!r}, which so has "
            "no effect. Check its spelling, or leave it out."
            for name in chat.variables or ()
            if not self.template.reads(name)
        ]

    def _reasoning_form(self, chat: Chat) -> Form:
        """How the template wants reasoning. Most write it only in the last answer, some only in a call."""
        source, thought = self.template.source, Mark.PLACE(3)

        def rendered(form: Form, calls_tool: bool = False, **changes: Any) -> str:
            sample = sample_chat(chat.variables, calls_tool=calls_tool)
            sample = replace(sample, messages=[sample.messages[0], replace(sample.messages[1], **changes)])
            for variant in form.variants(calls_tool):
                try:
                    text = self._render(sample, variant, {}, {})
                except UsageError:
                    continue
                if (calls_tool or Mark.PLACE(0) in text) and not _PRINTED_PART.search(text):
                    return text
            return ""

        spelled = {"part": "thinking", "inline": THINK_END}
        names = [name for name in get_args(ReasoningForm) if spelled.get(name, name) in source]
        for name, calls_tool in product(names, (False, True)):
            written = rendered(Form(reasoning=name), calls_tool, reasoning=thought)
            if thought in written and (name != "inline" or _has_one_thought(written)):
                inline = rendered(Form(), parts=(f"{THINK}{thought}{THINK_END}{Mark.PLACE(0)}",))
                knows_tags = THINK_END in source and _has_one_thought(inline)
                return Form(reasoning=name, extracts_reasoning=name != "inline" and not knows_tags)
        return Form()

    def _check(self, marked: Chat, traced: Mapping[int, Traced], form: Form) -> list[str]:
        """Raise if the template drops something in this form. Earlier reasoning only gets a warning."""
        text = self._render(marked, form, {}, {})
        written = {int(found[2]) for found in marks.ANY.finditer(text) if int(found[1]) == Mark.PLACE}
        missing = [item for number, item in traced.items() if number not in written]
        asked = [at for at, message in enumerate(marked.messages) if message.role in ("user", "assistant")]
        earlier = [
            item
            for item in missing
            if item.kind == "reasoning"
            and item.message not in asked[-1:]
            and (form.reasoning or not marked.messages[item.message or 0].reasoning)
        ]
        if lost := [item for item in missing if item not in earlier]:
            raise self._dropped(lost[0].what, missing=len(lost), is_reasoning=lost[0].kind == "reasoning")
        if _PRINTED_PART.search(text):
            raise self._dropped("the parts of a message, and print their list instead", missing=2)
        if _GARBLED_ARGUMENTS.search(text):
            raise self._dropped("the arguments of a tool call, and print something that is not their JSON")
        self._check_media(marked, form, text)
        note = (
            f"The chat template of {self.template.name} leaves out the reasoning of earlier answers, so the "
            "model neither sees nor learns it. To train on it, end a sample at each such answer, and pass "
            "last_turn_only=True."
        )
        return [note] if earlier else []

    def _check_media(self, marked: Chat, form: Form, text: str) -> None:
        media = media_of(marked.messages)
        if self._placeholders_match(text, media):
            return
        for medium in media:
            alone = replace(marked, messages=[_with_only(message, medium) for message in marked.messages])
            if not self._placeholders_match(self._render(alone, form, {}, {}), [medium]):
                role = next(message.role for message in marked.messages if medium in message.parts)
                raise self._dropped(f"the {medium.kind} of this {role} message", medium.where, missing=0)
        raise _DroppedError(
            f"The chat template of {self.template.name} does not write one placeholder for each of the "
            f"{len(media)} media. Change the messages, or pass another chat_template.",
            0,
        )

    def _placeholders_match(self, text: str, media: Sequence[Medium]) -> bool:
        wanted = [self.placeholder(medium, number) for number, medium in enumerate(media)]
        tokens = filter(None, {*self.tokens.by_kind.values(), *wanted})
        return all(text.count(token) == wanted.count(token) for token in tokens)

    def _dropped(
        self, what: str, where: str = "", missing: int = 1, is_reasoning: bool = False
    ) -> UsageError:
        advice = "Put it in the answer's text" if is_reasoning else "Change the conversation"
        return _DroppedError(
            f"{where + ': the' if where else 'The'} chat template of {self.template.name} would drop {what}. "
            f"{advice}, or pass a chat_template that writes it.",
            missing,
        )


def _has_one_thought(sample: str) -> bool:
    """Whether the template has added no tags of its own to those in the answer."""
    answer = sample.rpartition(Mark.PLACE(1))[2]
    return max(answer.count(THINK), answer.count(THINK_END)) <= 1


def _with_only(message: Message, medium: Medium) -> Message:
    parts = tuple(part if isinstance(part, str) or part is medium else "" for part in message.parts)
    return replace(message, parts=parts)

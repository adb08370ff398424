"""Show messages to a chat template in one of the forms that templates understand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

import msgspec
import numpy as np

from loadstone.chat.errors import locate
from loadstone.chat.messages.conversation import Medium, Message
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.text.forms import Form, with_named_ids
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.template import Template
from loadstone.chat.text.tokenizer import Tokenizer
from loadstone.chat.text.tracing import Chat
from loadstone.errors import UsageError

__all__ = ["Chat", "Renderer", "remembered", "tools_key"]

Value = TypeVar("Value")

_NO_COUNTS: Mapping[Medium, int] = {}


def remembered(
    memory: dict[Any, Value], key: object, compute: Callable[[], Value], most: int = 4096
) -> Value:
    """`compute()`, unless `memory` has its result. The memory stays small, and threads can share it."""
    found = memory.get(key)
    if found is None:
        if len(memory) >= most:
            memory.clear()
        found = memory[key] = compute()
    return found


def tools_key(tools: Sequence[Mapping[str, Any]]) -> object:
    """Equal for equal tools. Most rows of a dataset have the same ones, and they are long."""
    try:
        return msgspec.msgpack.encode(tools)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return object()


@dataclass(frozen=True)
class Renderer:
    template: Template
    tokenizer: Tokenizer
    tokens: MediaTokens
    _tools: dict[object, list[Any]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        # What is remembered holds marks, which mean nothing in another process.
        return Renderer, (self.template, self.tokenizer, self.tokens)

    def render(
        self, chat: Chat, form: Form, counts: Mapping[Medium, int] = _NO_COUNTS, **switches: bool
    ) -> str:
        """The marked prompt. `counts` has each medium's tokens, for templates that repeat them."""
        variables = self._variables | self._plain(chat.variables) if chat.variables else self._variables
        variables = variables | {"add_generation_prompt": False, "strip_final_eos": False} | switches
        variables["messages"] = self._turns(chat.messages, form, counts)
        variables["tools"] = self._shown_tools(chat.tools, form) if chat.tools else None
        text, tokens = self.template.render(variables), self.tokens
        return text.replace(tokens.stock_image, tokens.image) if tokens.stock_image else text

    def placeholder(self, medium: Medium, number: int) -> str:
        """What the template writes once for the medium that comes `number`th in the conversation."""
        shown_as = self._shown_as(medium)
        if shown_as == "text":
            return Mark.PLACE(number)
        return self.tokens.by_kind.get(shown_as, "")

    @cached_property
    def _variables(self) -> dict[str, Any]:
        tokens, vocabulary = self.tokens, self.tokenizer.vocabulary
        media = {"image_token": tokens.image, "video_token": tokens.video} if tokens.image else {}
        return {**media, **vocabulary.other_named, **vocabulary.named, "documents": None}

    def _shown_as(self, medium: Medium) -> str:
        if medium.kind != "video":
            return medium.kind
        if self.tokens.videos == "image" and self.template.repeats_image_token:
            return "video"
        return self.tokens.videos or "video"

    def _shown_tools(self, tools: Sequence[Mapping[str, Any]], form: Form) -> list[Any]:
        key = form.nests_functions, tools_key(tools)
        return remembered(self._tools, key, lambda: self._plain(list(map(form.tool, tools))), most=64)

    def _turns(self, messages: Sequence[Message], form: Form, counts: Mapping[Medium, int]) -> list[Any]:
        turns, numbers, escape = [], count(), self.tokenizer.escape
        keeps_strings = form.content in ("as given", "strings")
        for message in with_named_ids(messages) if form.names_ids else messages:
            try:
                may_think = message.reasoning or (form.extracts_reasoning and message.role == "assistant")
                if keeps_strings and message.is_string and not may_think:
                    turn = {"role": message.role, "content": escape(message.parts[0])}  # type: ignore[arg-type]
                else:
                    turn = self._turn(message, form, counts, numbers)
                for key, value in message.others:
                    if key == "tool_calls":
                        value = [form.call(call, message.where) for call in value]
                    if key in self.template.words or str(key) in self.template.source:
                        turn.setdefault(key, self._plain(value))
            except UsageError as error:
                if not str(error).startswith(message.where):
                    locate(error, message.where)
                raise
            turns.append(turn)
        return turns

    def _turn(
        self, message: Message, form: Form, counts: Mapping[Medium, int], numbers: Iterator[int]
    ) -> dict[str, Any]:
        escape, (reasoning, parts) = self.tokenizer.escape, form.reasoning_and_parts(message)
        turn: dict[str, Any] = {"role": message.role}
        is_part = bool(reasoning) and form.reasoning == "part"
        as_string = form.content == "strings" or (form.content == "as given" and message.is_string)
        texts = [part for part in parts if isinstance(part, str)]
        if as_string and not is_part and len(texts) == len(parts):
            turn["content"] = escape("".join(texts))
        else:
            turn["content"] = [self._part(part, counts, numbers) for part in parts]
        if is_part:
            turn["content"].insert(0, {"type": "thinking", "thinking": escape(reasoning)})
        elif reasoning and form.reasoning:
            turn[form.reasoning] = escape(reasoning)
        return turn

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
        escape = self.tokenizer.escape
        if type(value) is dict and depth < 100:
            return {
                key if type(key) is str and key.isidentifier() else self._plain(key): (
                    escape(item) if type(item) is str else self._plain(item, depth + 1)
                )
                for key, item in value.items()
            }
        if isinstance(value, str):
            return escape(str(value))
        if value is None or isinstance(value, (int, float)):
            return value
        if depth < 100:
            if isinstance(value, (list, tuple)):
                return [self._plain(item, depth + 1) for item in value]
            if isinstance(value, Mapping):
                return self._plain(dict(value), depth)
            if isinstance(value, np.generic | np.ndarray):
                return self._plain(value.tolist(), depth + 1)
            if isinstance(value, date):
                return value.isoformat()
        raise UsageError(
            f"A {type(value).__name__} cannot be given to the chat template. "
            "Tools, tool calls and variables must be JSON data, at most 100 levels deep."
        )

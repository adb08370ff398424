"""Put marks in place of what a conversation says, to see which of it a template writes, and where."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from loadstone.chat.messages.conversation import Medium, Message, media_of
from loadstone.chat.text.forms import THINK, THINK_END, function_of, has_named_id, is_nested, with_function
from loadstone.chat.text.marks import Mark

ANSWER, QUESTION, RESULT = map(Mark.PLACE, range(3))
"""The marks in the texts of `sample_chat`."""


@dataclass(slots=True)
class Chat:
    """All that a template is given."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] | None = None
    plain: bool = False
    """Whether the texts are joined with no template, and end with the end token, as TRL's plain rows do."""


class Outline:
    """What decides how a template treats a conversation, leaving out what the messages say.

    It is cut into blocks: the messages before the first answer, then each answer with those up to the next.
    Long logs have few kinds of block, so what a template does with one kind is found out once.
    """

    __slots__ = ("answers", "blocks", "chat", "setting")

    def __init__(self, chat: Chat) -> None:
        answers, blocks, block = list[int](), list[object](), list[object]()
        for at, message in enumerate(chat.messages):
            role, parts = message.role, message.parts
            is_plain = message.is_string and parts[0] and not message.others
            if role == "assistant":
                answers.append(at)
                blocks.append(tuple(block))
                block = []
                is_plain = is_plain and not message.reasoning and THINK_END not in parts[0]  # type: ignore[operator]
            block.append(role if is_plain else _shape_of(message))
        self.chat, self.answers, self.blocks = chat, answers, [*blocks, tuple(block)]
        tools = frozenset(map(is_nested, chat.tools)) if chat.tools else None
        self.setting = self.blocks[0], self._answers_are_strings, tools, repr(chat.variables)
        """What the sample of every block has in common."""

    @property
    def _answers_are_strings(self) -> bool:
        return not self.answers or self.chat.messages[self.answers[0]].is_string

    def sample(self, block: int) -> Chat:
        """A short conversation with the first block and this one, and then an answer unless it is last."""
        messages, edges = self.chat.messages, [0, *self.answers, len(self.chat.messages)]
        kept = [*messages[: edges[1]], *messages[edges[block] : edges[block + 1] if block else 0]]
        if block < len(self.answers):
            kept.append(
                Message("assistant", ("So.",), messages[edges[block + 1]].where, self._answers_are_strings)
            )
        return replace(self.chat, messages=kept)


@dataclass(frozen=True)
class Traced:
    """What one mark stands for."""

    kind: Literal["text", "reasoning", "call", "arguments", "tool"]
    message: int | None
    what: str


def sample_chat(like: Chat, *, calls_tool: bool = False) -> Chat:
    """A question and its answer, with or without a tool call between them, to try a template on.

    It has a system message and a tool where `like` does, since some templates need them.
    """
    system = [Message("system", ("Be brief.",), "a system message", True)] * (
        like.messages[0].role == "system"
    )
    question = Message("user", (f"Why{QUESTION}?",), "a question", True)
    answer = Message("assistant", (f"{ANSWER}So.",), "an answer", True)
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
    function = {"name": "f", "description": "F.", "parameters": {**parameters, "required": ["a"]}}
    tools = [{"type": "function", "function": function}] * (calls_tool or bool(like.tools))
    if not calls_tool:
        return Chat([*system, question, answer], tools, like.variables)
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
    calling = Message("assistant", ("",), "a call", True, others=(("tool_calls", [call]),))
    keys = (("tool_call_id", call["id"]), ("name", "f"))
    result = Message("tool", (f"{RESULT}Done.",), "a result", True, others=keys)
    return Chat([*system, question, calling, result, answer], tools, like.variables)


def trace(chat: Chat) -> tuple[Chat, dict[int, Traced]]:
    """A chat of the same shape that says only `Mark.PLACE` marks, and what each number stands for."""
    traced: dict[int, Traced] = {}
    first = len(media_of(chat.messages))  # Media can have marks too.

    def mark(kind: Any, at: int | None, what: str) -> str:
        traced[number := first + len(traced)] = Traced(kind, at, what)
        return f"{Mark.PLACE(number)}x"

    def reasoning(at: int) -> str:
        return mark("reasoning", at, f"the reasoning of {chat.messages[at].where}")

    def text(part: str, at: int) -> str:
        message = chat.messages[at]
        shape, what = (
            _shape_of_part(part, message.role),
            f"{message.where}, which has the role {message.role!r}",
        )
        if not isinstance(shape, tuple):
            return mark("text", at, what) if shape else ""
        opened, thinks, answers = shape
        thought = (THINK if opened else "") + (reasoning(at) if thinks else "") + THINK_END
        return thought + (mark("text", at, what) if answers else "")

    def call(given: Mapping[str, Any], at: int) -> Mapping[str, Any]:
        where, arguments = chat.messages[at].where, function_of(given).get("arguments")
        name = mark("call", at, f"the tool calls of {where}")
        given = with_function({**given, "id": f"{name}:0"} if has_named_id(given) else given, name=name)
        if arguments is None:
            return given
        marked = {"key": mark("arguments", at, f"the arguments of a tool call in {where}")}
        return with_function(given, arguments=json.dumps(marked) if isinstance(arguments, str) else marked)

    messages = []
    for at, message in enumerate(chat.messages):
        parts = tuple(text(part, at) if isinstance(part, str) else part for part in message.parts)
        calls = [call(given, at) for given in message.tool_calls]
        others = tuple((key, calls if key == "tool_calls" else value) for key, value in message.others)
        messages.append(
            replace(message, parts=parts, others=others, reasoning=message.reasoning and reasoning(at))
        )
    tools = [with_function(tool, name=mark("tool", None, "the tools")) for tool in chat.tools]
    return Chat(messages, tools, chat.variables), traced


def _shape_of(message: Message) -> object:
    others = [
        tuple(map(_shape_of_call, value)) if key == "tool_calls" else key for key, value in message.others
    ]
    parts = [_shape_of_part(part, message.role) for part in message.parts]
    return message.role, message.is_string, bool(message.reasoning), *parts, None, *others


def _shape_of_part(part: str | Medium, role: str) -> object:
    if not isinstance(part, str):
        return part.kind
    if role != "assistant" or THINK_END not in part:
        return bool(part)
    thought, _, answer = part.partition(THINK_END)
    thought = thought.strip()
    return thought.startswith(THINK), bool(thought.removeprefix(THINK)), bool(answer.strip())


def _shape_of_call(call: Mapping[str, Any]) -> object:
    return is_nested(call), has_named_id(call), type(function_of(call).get("arguments"))

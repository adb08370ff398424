"""The forms in which templates want the content, the reasoning and the tool calls of a message."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby, product
from typing import Any, Literal, NamedTuple, get_args

from loadstone.chat.messages.conversation import Medium, Message
from loadstone.errors import UsageError

ContentForm = Literal["as given", "lists", "strings", "joined lists"]
ArgumentsForm = Literal["as given", "objects", "text"]
ReasoningForm = Literal["reasoning_content", "thinking", "reasoning", "part", "inline"]
"""A key of the message, a part of the type "thinking", or <think> tags at the start of the text."""

THINK, THINK_END = "<think>", "</think>"
_INLINE_REASONING = re.compile(rf"\s*{THINK}\n*(.*?)\n*{THINK_END}\s*", re.DOTALL)


class Form(NamedTuple):
    content: ContentForm = "as given"
    arguments: ArgumentsForm = "as given"
    nests_functions: bool = False
    """Whether a tool or a call that is a bare function goes under the key "function"."""
    names_ids: bool = False
    """Whether a call's id becomes "functions.NAME:0", for a template that writes the id and not the name."""
    reasoning: ReasoningForm | None = None
    """None for a template that writes no reasoning."""
    extracts_reasoning: bool = False
    """Whether <think> tags in an answer become its reasoning, because the template would not know them."""

    def variants(self, has_tools: bool) -> Iterator["Form"]:
        """Each form to try on a conversation, the least changed first."""
        switches = ((False, False), (True, False), (True, True)) if has_tools else ((False, False),)
        kinds = get_args(ArgumentsForm) if has_tools else ("as given",)
        for (nests, names), arguments, content in product(switches, kinds, get_args(ContentForm)):
            yield self._replace(content=content, arguments=arguments, nests_functions=nests, names_ids=names)

    def reasoning_and_parts(self, message: Message) -> tuple[str, Sequence[str | Medium]]:
        reasoning, parts = message.reasoning, message.parts
        if self.extracts_reasoning and not reasoning and message.role == "assistant":
            found = _INLINE_REASONING.match(parts[0]) if isinstance(parts[0], str) else None
            if found:
                reasoning, parts = found[1], (found.string[found.end() :], *parts[1:])
        if reasoning and self.reasoning == "inline":
            reasoning, parts = "", _joined([f"{THINK}\n{reasoning}\n{THINK_END}\n\n", *parts])
        return reasoning, _joined(parts) if self.content == "joined lists" else parts

    def tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.nests_functions or is_nested(tool):
            return tool
        outer = {key: tool[key] for key in ("id",) if key in tool}
        inner = {key: value for key, value in tool.items() if key not in ("id", "type")}
        return {**outer, "type": "function", "function": inner}

    def call(self, call: Mapping[str, Any], where: str) -> Mapping[str, Any]:
        arguments = function_of(call).get("arguments")
        if self.arguments == "objects" and not isinstance(arguments, Mapping):
            call = with_function(call, arguments=_as_object(arguments, where))
        elif isinstance(arguments, str):  # The template prints this text where JSON belongs.
            _parsed(arguments, where)
            call = call if arguments.strip() else with_function(call, arguments="{}")
        elif self.arguments == "text":
            call = with_function(
                call, arguments=json.dumps(arguments or {}, ensure_ascii=False, default=_listed)
            )
        return self.tool(call)


def with_named_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """A result follows its call by the old id, or without one, by its order."""
    numbers, waiting = count(), list[tuple[Any, str]]()
    for message in messages:
        others = dict(message.others)
        if message.tool_calls:
            waiting = [
                (call.get("id"), f"functions.{function_of(call).get('name')}:{next(numbers)}")
                for call in message.tool_calls
            ]
            others["tool_calls"] = [
                {**call, "id": new} for call, (_, new) in zip(message.tool_calls, waiting, strict=True)
            ]
        elif message.role == "tool" and waiting:
            at = next((at for at, (old, _) in enumerate(waiting) if old == others.get("tool_call_id")), 0)
            others["tool_call_id"] = waiting.pop(at)[1]
        yield replace(message, others=tuple(others.items()))


def has_named_id(call: Mapping[str, Any]) -> bool:
    name, colon, _ = str(call.get("id")).rpartition(":")
    return bool(colon) and name.removeprefix("functions.") == function_of(call).get("name")


def is_nested(tool: Mapping[str, Any]) -> bool:
    return isinstance(tool.get("function"), (dict, Mapping))


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a tool or a call that has its name."""
    function: Mapping[str, Any] = tool["function"] if is_nested(tool) else tool
    return function


def with_function(tool: Mapping[str, Any], **changes: Any) -> Mapping[str, Any]:
    changed = {**function_of(tool), **changes}
    return {**tool, "function": changed} if is_nested(tool) else changed


def _parsed(arguments: str, where: str) -> Any:
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{where}: the arguments of a tool call are {arguments!r:.80}, which is not valid JSON. "
            "Give a dict, or the JSON text of one."
        ) from error


def _as_object(arguments: Any, where: str) -> Mapping[str, Any]:
    parsed = _parsed(arguments, where) if isinstance(arguments, str) else arguments or {}
    if not isinstance(parsed, dict | None):
        raise UsageError(
            f"{where}: the arguments of a tool call are {arguments!r:.80}, and the chat template wants "
            "an object. Give a dict, or the JSON text of one."
        )
    return parsed or {}


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UsageError(f"A {type(value).__name__} cannot be an argument of a tool call. Give JSON data.")
    return value.tolist()


def _joined(parts: Sequence[str | Medium]) -> tuple[str | Medium, ...]:
    joined: list[str | Medium] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["".join(map(str, run))] if is_text else run
    return tuple(joined)

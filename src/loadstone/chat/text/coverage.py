"""Check on the real text that words and tools were written. A template can drop them for what they say."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from loadstone.chat.messages.conversation import Message
from loadstone.chat.text import marks
from loadstone.chat.text.form_choice import dropped
from loadstone.chat.text.forms import THINK, THINK_END, Form, function_of, with_function
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.renderer import Renderer
from loadstone.chat.text.sandbox import to_json
from loadstone.chat.text.tokenizer import Span
from loadstone.chat.text.tracing import Chat
from loadstone.errors import UsageError

_THINK_TAG = re.compile(f"{THINK}|{THINK_END}")
_WORD = re.compile(r"\w+|[^\s\x00-\x7f]")
_GLIMPSE = 24
_VALUES = ("default", "const", "enum", "example", "examples")
"""The keys of a JSON schema under which lies data, and no schema."""
_SCHEMA_KEYS = ("properties", "$ref", "allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_DEEPEST_REFERENCE = 6


def are_written(messages: Sequence[Message], text: str) -> bool:
    """Whether the start of each message that is no answer is in `text`, in order. A quick test for losses."""
    at = 0
    for message in messages:
        part = message.parts[0]
        if message.role != "assistant" and isinstance(part, str):
            at = text.find(part[:_GLIMPSE].strip(), at)
            if at < 0:
                return False
    return True


def lost_word(message: Message, text: str, spans: Sequence[Span]) -> str:
    """The first word of an answer that the `spans` of `text` lack, or ""."""
    start, end = spans[0][0], spans[-1][1]
    part = message.parts[0]
    is_plain = message.is_string and not message.reasoning and not message.others
    if is_plain and text.find(part, start, end) >= 0:  # type: ignore[arg-type]
        return ""
    written = text[start:end] if len(spans) == 1 else "".join(text[start:end] for start, end in spans)
    if marks.ESCAPE in written:
        written = marks.unescaped(written)
    if lost := _first_lost([message.reasoning, *message.texts], written):
        return lost
    for call in message.tool_calls:
        function = function_of(call)
        arguments = function.get("arguments")
        for value in (function.get("name"), *(arguments.values() if isinstance(arguments, dict) else ())):
            is_whole = not isinstance(value, str) or value in written or to_json(value) in written
            if not is_whole and (lost := _first_lost([str(value)], written)):
                return lost
    return ""


def _first_lost(texts: Sequence[str], written: str) -> str:
    """A template may trim a text, move its think tags, or write it as JSON."""
    at = 0
    for piece in (piece for text in texts if text for piece in _THINK_TAG.split(text)):
        piece = piece.strip()
        if (found := written.find(piece, at)) >= 0:
            at = found + len(piece)
            continue
        for word in _WORD.findall(marks.ANY.sub(" ", piece)):
            for spelling in (word, json.dumps(word)[1:-1]):
                if (found := written.find(spelling, at)) >= 0:
                    at = found + len(spelling)
                    break
            else:
                return str(word)
    return ""


def rewritten_tools(renderer: Renderer, chat: Chat, form: Form, text: str) -> list[Mapping[str, Any]]:
    """Tools to show in place of those of which `text` lacks a parameter. Empty where it has them all."""
    try:
        _check_tools(renderer, chat, form, text)
    except UsageError:
        schemas = ((tool, function_of(tool).get("parameters")) for tool in chat.tools)
        tools = [
            with_function(tool, parameters=_written_out(own, own)) if own else tool for tool, own in schemas
        ]
        chat = replace(chat, tools=tools)
        _check_tools(renderer, chat, form, renderer.render(chat, form))
        return tools
    return []


def _written_out(schema: Any, root: Any, within: tuple[str, ...] = ()) -> Any:
    """An equal schema without references and unions of one type, which pydantic and MCP servers write."""
    if isinstance(schema, list):
        return [_written_out(item, root, within) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    rest = {key: value for key, value in schema.items() if key not in _DEFINITIONS or schema is not root}
    if isinstance(path := rest.get("$ref"), str):
        group, _, name = path.removeprefix("#/").partition("/")
        target = root[group].get(name) if isinstance(root.get(group), Mapping) else None
        if not isinstance(target, Mapping) or path in within or len(within) >= _DEEPEST_REFERENCE:
            raise UsageError(
                f"The chat template does not follow references, and {path!r:.80} in a tool's schema cannot "
                'be written out. List each parameter under "properties", or pass another chat_template.'
            )
        del rest["$ref"]
        return _written_out({**target, **rest}, root, (*within, path))
    for key in ("allOf", "anyOf", "oneOf"):
        listed = rest[key] if isinstance(rest.get(key), list) else []
        kinds = [kind for kind in listed if kind != {"type": "null"}]
        if len(kinds) == 1 and isinstance(kinds[0], Mapping):
            del rest[key]
            nullable = {"nullable": True} if len(listed) > 1 else {}
            return _written_out({**kinds[0], **rest, **nullable}, root, within)
    return {
        key: value if key in _VALUES else _written_out(value, root, within) for key, value in rest.items()
    }


def _check_tools(renderer: Renderer, chat: Chat, form: Form, text: str) -> None:
    """Raise unless `text`, which is `chat` rendered, declares every tool with every parameter."""
    name, text = renderer.template.name, marks.unescaped(text)
    functions = list(map(function_of, chat.tools))
    for function in functions:
        if _first_lost([str(function.get("name") or "")], text):
            raise dropped(name, f"the tool {function['name']!r}")
    schemas = [function.get("parameters") for function in functions]
    if all(not schema or _as_json(schema) in text for schema in schemas):
        return
    # Mark each parameter's name. That shows the places in a schema that the template does not visit.
    names: list[tuple[str, str]] = []

    def marked(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        def rename(parameter: str) -> str:
            names.append((parameter, str(function_of(tool).get("name"))))
            return f"{parameter}{Mark.PLACE(10**6 + len(names))}"

        schema = function_of(tool).get("parameters")
        return with_function(tool, parameters=_renamed_parameters(schema, rename)) if schema else tool

    sample = replace(chat, messages=list(_until_an_answer(chat.messages)))
    with_marks = renderer.render(replace(sample, tools=list(map(marked, chat.tools))), form)
    real, expected = renderer.render(sample, form), marks.ANY.sub("", with_marks)
    for number, (parameter, tool) in enumerate(names, 10**6 + 1):
        # The count shows one that is dropped for its name, such as "type".
        if Mark.PLACE(number) not in with_marks or marks.ANY.sub("", real).count(parameter) < expected.count(
            parameter
        ):
            advice = (
                'List each parameter under "properties", without references, nesting or a keyword as its name'
            )
            raise dropped(name, f"the parameter {parameter!r} of the tool {tool!r}", advice)


def _as_json(schema: Any) -> str:
    try:
        return to_json(schema)
    except TypeError:  # It holds arrays, which the template gets as lists.
        return repr(schema)


def _until_an_answer(messages: Sequence[Message]) -> Iterator[Message]:
    for at, message in enumerate(messages):
        if at and message.role == "assistant" and messages[at - 1].role == "user":
            return
        yield message


def _renamed_parameters(schema: Any, rename: Callable[[str], str]) -> Any:
    """Besides a JSON schema, parameters come as {name: description} and as a list of {"name": ...}."""
    if isinstance(schema, list):
        return [
            {**item, "name": rename(str(item["name"]))}
            if isinstance(item, Mapping) and "name" in item
            else item
            for item in schema
        ]
    if not isinstance(schema, Mapping):
        return schema
    if isinstance(schema.get("type"), str) or any(key in schema for key in _SCHEMA_KEYS):
        return _renamed(schema, rename)
    return _renamed({"properties": schema}, rename)["properties"]


def _renamed(schema: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(schema, list):
        return [_renamed(item, rename) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    properties = schema.get("properties")
    if not isinstance(properties, Mapping):
        return {key: value if key in _VALUES else _renamed(value, rename) for key, value in schema.items()}
    names = {name: rename(str(name)) for name, value in properties.items() if value is not None}
    changed = {**schema, **_renamed({k: v for k, v in schema.items() if k != "properties"}, rename)}
    changed["properties"] = {new: _renamed(properties[name], rename) for name, new in names.items()}
    if isinstance(schema.get("required"), list):
        changed["required"] = [names.get(name, name) for name in schema["required"] if isinstance(name, str)]
    return changed

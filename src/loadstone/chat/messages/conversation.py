"""Check the caller's messages and copy them into values of our own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np

from loadstone.chat.errors import locate
from loadstone.chat.messages.media_options import read_options, refuse_misspelling
from loadstone.chat.messages.parts import PART_KINDS, as_tarsier_means
from loadstone.chat.messages.turns import is_null_filled, respelled
from loadstone.chat.messages.values import as_list, is_empty, parsed
from loadstone.chat.modalities import Kind
from loadstone.chat.modalities import Medium as Medium
from loadstone.errors import UsageError

_ROLE = re.compile(r"[A-Za-z][\w -]*")
_ROLE_MEANT = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
}
_SOURCE_KEYS = {
    "image": ("image", "image_url", "url", "path", "base64"),
    "video": ("video", "video_url", "url", "path"),
}
# Where OpenAI, Hugging Face datasets and Tarsier keep the source when it is a dict.
_INNER_SOURCE_KEYS = ("url", "bytes", "path", "video_file", "image_file")


@dataclass(frozen=True)
class Region:
    """A box or a point, as the caller gives it."""

    label: str
    coordinates: tuple[float, ...]
    image: int
    """Which of the conversation's images, from 0."""
    relative: bool = False
    """Whether it counts from 0 to 1, and not in pixels."""


@dataclass(frozen=True)
class Objects:
    """What the tags in one message's text stand for, in their order."""

    names: tuple[str, ...]
    regions: tuple[Region, ...]


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Medium, ...]
    where: str
    is_string: bool = False
    """Whether the content came as a string and not as a list of parts."""
    learn: bool = True
    others: tuple[tuple[str, Any], ...] = ()
    """The remaining keys, such as tool_calls, which are the template's business."""
    reasoning: str = ""
    """The thought before an answer, from a key or a part. One within <think> tags stays in the text."""
    objects: Objects | None = None

    @property
    def tool_calls(self) -> Sequence[Any]:
        return next((value for key, value in self.others if key == "tool_calls"), ())

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def media(self) -> list[Medium]:
        return [part for part in self.parts if isinstance(part, Medium)]

    def as_dict(self) -> dict[str, Any]:
        """The message as a caller would write it. Parsing that gives this message again."""
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": part.kind, part.kind: part.source, **part.options}
            for part in self.parts
        ]
        return {
            "role": self.role,
            "content": self.parts[0] if self.is_string else parts,
            **({"reasoning_content": self.reasoning} if self.reasoning else {}),
            **dict(self.others),
            **({} if self.learn else {"weight": 0}),
        }


def media_of(messages: Sequence[Message]) -> list[Medium]:
    return [part for message in messages for part in message.parts if isinstance(part, Medium)]


def parse_messages(messages: Any) -> list[Message]:
    messages = as_list(messages)
    if not isinstance(messages, list) or not messages:
        found = "an empty list" if isinstance(messages, list) else f"a {type(messages).__name__}"
        raise UsageError(f'messages is {found}. Give a list such as [{{"role": "user", "content": "Hi"}}].')
    if all(isinstance(message, Message) for message in messages):
        return messages
    null_filled = is_null_filled(messages)
    return [_parse_message(message, f"messages[{at}]", null_filled) for at, message in enumerate(messages)]


def parse_tools(tools: Any) -> Sequence[Mapping[str, Any]]:
    return () if is_empty(tools) else _dicts(parsed(tools, "tools"), "tools")


def _dicts(value: Any, where: str) -> Sequence[Mapping[str, Any]]:
    value = as_list(value)
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        raise UsageError(f"{where} must be a list of dicts. Give functions as schemas.")
    return value


def _parse_message(message: Any, where: str, null_filled: bool) -> Message:
    if not isinstance(message, Mapping):
        raise UsageError(
            f"{where} is a {type(message).__name__}, not a dict with a role and content. "
            "Give one conversation to each call, and join the samples with collate."
        )
    role = _parse_role(message.get("role"), where)
    try:
        others = respelled(message, role, null_filled)
        del others["role"]
        content, weight = others.pop("content", None), others.pop("weight", None)
        reasoning = others.pop("reasoning_content", "")
        for key in others:
            refuse_misspelling(key, "message")
    except UsageError as error:
        locate(error, where)
        raise
    if "tool_calls" in others and not _dicts(others["tool_calls"], f"{where}.tool_calls"):
        del others["tool_calls"]
    if weight is not None and not (isinstance(weight, Real | np.bool_) and weight in (0, 1)):
        raise UsageError(f"{where}: weight is {weight!r}. Give 0 to leave an answer out of the labels, or 1.")
    if content is None and "tool_calls" not in others and not reasoning:
        raise UsageError(f"{where} has no content. Give a string or a list of parts.")
    parts = _parse_content(content, where)
    if others and not any(isinstance(part, Medium) for part in parts):
        _refuse_media_beside(others, where)
    is_string = not parts or isinstance(content, str)
    return Message(role, parts or ("",), where, is_string, weight != 0, tuple(others.items()), reasoning)


def _refuse_media_beside(others: Mapping[str, Any], where: str) -> None:
    """Ollama's messages have their images beside the content, where no template looks."""
    for key in ("image", "images", "video", "videos"):
        value = others.get(key, "")
        if not isinstance(value, str | list) or value:
            kind = key.removesuffix("s")
            raise UsageError(
                f"{where}: {key!r} beside the content would not reach the model. "
                f'Put {{"type": "{kind}", "{kind}": ...}} in the content.'
            )


def _parse_role(role: Any, where: str) -> str:
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise UsageError(f'{where}: the role is {role!r}. Give "system", "user", "assistant" or "tool".')
    meant = _ROLE_MEANT.get(role.strip().lower(), role)
    if meant != role:
        raise UsageError(f"{where}: chat templates do not know the role {role!r}. Write {meant!r}.")
    return role


def _parse_content(content: Any, where: str) -> tuple[str | Medium, ...]:
    if content is None:
        return ()
    if isinstance(content, str):
        return (content,)
    if not isinstance(content, list):
        raise UsageError(f"{where}: the content is a {type(content).__name__}. Give a string or a list.")
    return tuple(_parse_part(part, f"{where}.content[{at}]") for at, part in enumerate(content))


def _parse_part(part: Any, where: str) -> str | Medium:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise UsageError(f'{where} is a {type(part).__name__}. Give a dict with a "type".')
    keys = _filled_keys(part)
    kind = _kind_of(keys, where)
    # With a type, a medium's "text" is a note of the caller's. Without one, it may be the question.
    for key in ("image", "image_url", "video", "video_url", *(() if "type" in keys else ("text",))):
        if key in keys and PART_KINDS[key] != kind:
            raise UsageError(f"{where}: this {kind} part also has {key!r}. Give that a part of its own.")
    if kind != "text":
        return _parse_medium("image" if kind == "image" else "video", keys, where)
    text = keys.get("text", "")
    misplaced = "text" not in keys and any(
        key in ("content", "value") or get_close_matches(str(key).lower(), ["text"], 1, 0.7) for key in keys
    )
    if misplaced or not isinstance(text, str):
        raise UsageError(f'{where}: a text part needs a string under "text". Add one.')
    return text


def _filled_keys(part: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives every part every key, with null or an empty string where it does not apply."""
    return {k: v for k, v in part.items() if v is not None and not (isinstance(v, str) and not v)}


def _kind_of(keys: Mapping[str, Any], where: str) -> str:
    given = keys.get("type")
    if given is None:
        given = next(
            (key for key in ("image", "image_url", "video", "video_url", "text") if key in keys), None
        )
    if not isinstance(given, str) or given not in PART_KINDS:
        raise UsageError(f'{where}: the type is {given!r}. Give "text", "image" or "video".')
    return PART_KINDS[given]


def _parse_medium(kind: Kind, keys: Mapping[str, Any], where: str) -> Medium:
    key = next((key for key in _SOURCE_KEYS[kind] if key in keys), None)
    source = None if key is None else keys[key]
    if isinstance(source, Mapping):
        inner = {key: value for key, value in source.items() if value is not None}
        source = next((inner[key] for key in _INNER_SOURCE_KEYS if key in inner), None)
        keys = as_tarsier_means(kind, {**inner, **keys})
    if source is None:
        raise UsageError(f"{where}: the part has no {kind}. Put a path, bytes or an array under {kind!r}.")
    if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:image;base64,{source}"
    try:
        options = read_options(
            kind, {k: v for k, v in keys.items() if k not in ("type", *_SOURCE_KEYS[kind])}
        )
    except UsageError as error:
        locate(error, where)
        raise
    return Medium(kind, where, source, options)

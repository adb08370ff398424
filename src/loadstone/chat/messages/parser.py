"""The one parser of messages, for `proc(messages)`, the collator and the datasets.

It reads the chats of OpenAI and transformers, ShareGPT's turns, Anthropic's blocks, Gemini's contents and the
items of OpenAI's Responses.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from loadstone.chat.errors import RowError, locate
from loadstone.chat.messages.agent_logs import as_turns, mcp_content, usual_turn
from loadstone.chat.messages.conversation import Message, Part, label_places, media_of
from loadstone.chat.messages.marks import holds_mark, take_marks
from loadstone.chat.messages.media_options import refuse_misspelling
from loadstone.chat.messages.parts import filled_keys, is_part, read_part
from loadstone.chat.messages.row_values import (
    Row,
    Unread,
    as_list,
    describe_value,
    is_empty,
    is_id,
    parsed,
    pruned,
    without_nulls,
)
from loadstone.chat.messages.tools import (
    calls_in_text,
    function_of,
    is_call_key,
    one_or_more,
    order_results,
    read_call,
    read_tools,
)
from loadstone.chat.modalities import MODALITIES
from loadstone.errors import UsageError

TURN, PART = "messages[]", "messages[].content[]"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA_KEYS = frozenset(key for name, modality in MODALITIES.items() for key in (name, modality.plural))
_REASONING_PARTS = (*REASONING_KEYS, "reasoning_text", "redacted_thinking")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_ITEMS = {"function_call": "tool_call", "function_call_output": "tool", "reasoning": "assistant"}
"""The items of OpenAI's Responses that have no role, each with the one that it stands for."""
_RESULT_IDS = ("tool_call_id", "call_id", "tool_use_id")
_OPAQUE = ("signature", "thoughtSignature", "thought_signature", "encrypted_content")
_PLAIN_ROLES = ("user", "assistant", "system")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
}
_EXCHANGES = {"user": "assistant", "human": "assistant", "input": "output"}
"""The keys of a question and its answer in one record, as The Cauldron, ms-swift and XTuner write them."""
_ROLE = re.compile(r"[A-Za-z][\w -]*")


def parse_messages(messages: Any) -> list[Message]:
    """The caller's messages. Those of a row are typed already, and pass."""
    messages = as_list(messages)
    if not isinstance(messages, list) or not messages:
        found = "an empty list" if isinstance(messages, list) else f"a {type(messages).__name__}"
        raise UsageError(f'messages is {found}. Give a list such as [{{"role": "user", "content": "Hi"}}].')
    if all(isinstance(message, Message) for message in messages):
        return messages
    parser = Parser(is_row=False)
    typed = parser.messages(messages, "messages")
    if parser.has_tools:
        order_results(typed)
    label_places(typed)
    for name, value, place, _ in parser.unread:
        if place == "answer" and holds_mark(name, value):
            raise UsageError(f'{name} is a mask or weight, and only a whole turn can have one, as "weight".')
    for medium in media_of(typed):
        if medium.source is None:
            advice = f"Put a path, bytes or an array under {medium.kind!r}."
            raise UsageError(f"{medium.where}: the part has no {medium.kind}. {advice}")
    return typed


def parse_tools(tools: Any) -> Sequence[Mapping[str, Any]]:
    return () if is_empty(tools) else read_tools(tools)


def is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        any(value.get(key) is not None for key in ("role", "from", "parts")) or is_item(value)
    )


def is_item(value: Any) -> bool:
    """Whether a value is an item of OpenAI's Responses. A part of a chat may have the same type."""
    if not isinstance(value, Mapping) or not isinstance(kind := value.get("type"), str):
        return False
    own = ("role",) if kind == "message" else ("call_id", "summary", "encrypted_content") * (kind in _ITEMS)
    return any(value.get(key) is not None for key in own)


@dataclass
class _Content:
    """The parts of one turn, sorted by what they are."""

    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


class Parser:
    """Parses the turns of one row or call, and notes the keys that it leaves out.

    A row may use any trainer's names for roles. A caller's roles and bare calls are left as given.
    """

    def __init__(self, *, is_row: bool = True) -> None:
        self.is_row = is_row
        self.unread: list[Unread] = []
        self.null_filled = False
        """Whether Arrow has given each object the keys of all others. A null argument is then such a key."""
        self.has_tools = False

    def note(self, prefix: str, role: str, keys: Mapping[str, Any]) -> None:
        for key, value in keys.items():
            # A service's seal on a thought is no text, and only that service can read it.
            if not (key in _OPAQUE and is_id(value)):
                self.unread.append(
                    Unread(f"{prefix}.{key}", value, "answer" if role == "assistant" else "turn")
                )

    def messages(self, items: Sequence[Any], column: str) -> list[Message]:
        messages: list[Message] = []
        is_thought = has_looked = False
        for at, item in enumerate(items):
            if type(item) is dict and len(item) == 2 and not is_thought and (plain := self._plain_turn(item)):
                messages.append(plain)
                continue
            if not has_looked:
                has_looked = True
                self.null_filled |= _is_null_filled(items)
            usual = None if self.null_filled or is_thought else usual_turn(item)
            if usual and not (messages and messages[-1].role == usual.role == "assistant"):
                messages.append(usual)
                self.has_tools |= bool(usual.others)
                is_thought = not usual.others and _only_thinks(usual)
                continue
            try:
                for written in as_turns(self._keys_of(item)):
                    is_piece = is_thought or is_item(written) or _ROLES.get(_name_of(written)) == "tool_call"
                    was_thought, is_thought = is_thought, is_item(written) and written["type"] == "reasoning"
                    for message in self._turn(written):
                        if messages and _continues(messages[-1], message, is_piece, was_thought):
                            self._join(messages[-1], message)
                        else:
                            messages.append(message)
                    is_thought = is_thought or (bool(messages) and _only_thinks(messages[-1]))
            except UsageError as error:
                locate(error, f"{column}[{at}]")
                raise
        return messages

    def _plain_turn(self, item: Row) -> Message | None:
        """Most turns are a role and one text, and need none of the other steps."""
        role, content = item.get("role"), item.get("content")
        if role is None and self.is_row and type(speaker := item.get("from")) is str:
            role, content = _ROLES.get(speaker), item.get("value")
        if type(role) is not str or role not in _PLAIN_ROLES:
            return None
        if type(content) is str:
            return Message(role, (content,), "", True)
        match content:
            case [{"type": str("text"), "text": str(text)} as part] if text and len(part) == 2:
                return Message(role, (text,), "", False)
        return None

    def exchange(self, question: Any, answer: Any) -> list[Message]:
        messages = []
        for role, content in (("user", question), ("assistant", answer)):
            if isinstance(content, str):
                messages.append(Message(role, (content,), "", True))
            elif content is not None:
                messages += self._turn({"role": role, "content": content})
        return messages

    def system(self, content: Any) -> Message:
        if type(content) is str:
            return Message("system", (content,), "", True)
        has_parts = isinstance(content, Mapping) and "parts" in content
        [message] = self._turn({**(content if has_parts else {"content": content}), "role": "system"})
        return _as_string(message)

    def _keys_of(self, item: Any) -> Row:
        item = parsed(item, "a turn") if self.is_row else item
        if isinstance(item, Message):
            return item.as_dict()
        if not isinstance(item, Mapping):
            raise RowError(
                f"it is a {type(item).__name__}, not a dict with a role and content. Fix the row, or give "
                "one conversation to each call, and join the samples with collate."
            )
        return without_nulls(item)

    def _role(self, keys: Row) -> str:
        if is_item(keys) and (kind := keys.pop("type")) in _ITEMS:
            return _ITEMS[kind]
        if "parts" in keys and keys.get("role", "user") in ("user", "model"):
            return _ROLES[keys.pop("role", "user")]
        name = _name_of(keys)
        given = keys.pop("role") if "role" in keys else keys.pop("from", None)
        if self.is_row and name in _ROLES:
            return _ROLES[name]
        if self.is_row or not (isinstance(given, str) and _ROLE.fullmatch(given)):
            if given is not None:
                raise RowError(f'the role is {given!r:.60}. Give "system", "user", "assistant" or "tool".')
            if "type" in keys and "content" not in keys:
                raise RowError(f"an item of type {keys['type']!r:.60} has no form in a chat. Remove it.")
            raise RowError(
                f"the turn has no role (its keys: {describe_value(list(keys))}). "
                'Write it as in {"role": "user", "content": "Hi"}.'
            )
        if given != (meant := _ROLES[name] if name in (*_PLAIN_ROLES, "tool", "human", "gpt") else given):
            raise RowError(f"chat templates do not know the role {given!r}. Write {meant!r}.")
        return "tool_call" if _ROLES.get(given) == "tool_call" else given

    def _turn(self, keys: Row) -> list[Message]:
        """One message, or several where a turn holds results or is a whole exchange."""
        if self.is_row and not is_turn(keys) and (asker := next(filter(keys.__contains__, _EXCHANGES), None)):
            messages = [] if is_empty(system := keys.pop("system", None)) else [self.system(system)]
            messages += self.exchange(keys.pop(asker), keys.pop(_EXCHANGES[asker], None))
            self.note(TURN, "assistant", keys)
            return messages
        kind = keys["type"] if is_item(keys) else ""
        is_foreign = bool(kind) or "parts" in keys
        role = self._role(keys)
        if kind in _ITEMS:
            keys = _item_as_turn(kind, keys)
        holders = [key for key in ("content", "value", "parts", "refusal") if key in keys]
        holder = next((key for key in holders if not is_empty(keys[key])), next(iter(holders), None))
        if holder is None and keys.keys().isdisjoint(("tool_calls", "function_call", *REASONING_KEYS)):
            raise RowError(
                f'a turn of {role} has no content. Put a string or a list of parts under "content".'
            )
        if role == "assistant" and self.is_row and keys.get("channel") == "analysis":
            raise RowError(
                'a turn on the channel "analysis" is reasoning, and would be learned as an answer. '
                'Put its text under "thinking" in the next turn.'
            )
        written = keys.pop(holder) if holder else ""
        keys.pop("content", None)
        if role == "tool_call":
            thought, calls = (
                calls_in_text(written) if isinstance(written, str) else ("", one_or_more(written, "a call"))
            )
            role, written, content = "assistant", "", _Content([], [thought], calls)
        else:
            written = self._as_result(written) if role == "tool" else written
            content = self._content(written, role)
        message = Message(
            role, (), "", learn=take_marks(keys, role), reasoning=self._reasoning(keys, content, role)
        )
        message.set_parts(content.parts)
        if isinstance(written, str) or is_foreign or content.results or any(map(_is_block, content.calls)):
            _as_string(message)
        message.others = self._others(keys, content, message)
        if content.results and not (message.media or any(message.texts)):
            self.note(TURN, role, dict(message.others))
            return content.results
        is_blank = kind == "reasoning" and not message.reasoning
        return content.results + [message] * (not is_blank)

    def _as_result(self, content: Any) -> Any:
        """A tool's result that is neither text nor parts becomes JSON text."""
        content = mcp_content(content)
        items = content if isinstance(content, list) else [content]
        are_parts = any(map(_is_result_part, items)) and all(
            _is_result_part(i) or isinstance(i, str) for i in items
        )
        return content if are_parts or isinstance(content, str) else self._as_json(content)

    def _as_json(self, result: Any) -> str:
        try:
            result = pruned(result) if self.null_filled else result
            return json.dumps(result, ensure_ascii=False, default=lambda array: array.tolist())
        except (AttributeError, TypeError, ValueError) as error:
            raise RowError(
                f"a tool's result, {describe_value(result)}, is no JSON data. Give it as text."
            ) from error

    def _content(self, written: Any, role: str) -> _Content:
        if isinstance(written, str):
            return _Content([written])
        if not isinstance(written := as_list(written), list | Mapping):
            raise RowError(f"the content is a {type(written).__name__}, not text. Give a string or a list.")
        content = _Content()
        for at, part in enumerate(written if isinstance(written, list) else [written]):
            if isinstance(part, str):
                content.parts.append(part)
            elif not isinstance(part, Mapping):
                raise RowError(
                    f'content[{at}] is a {type(part).__name__}. Give text, or a dict with a "type".'
                )
            else:
                try:
                    self._add_part(content, filled_keys(part), role)
                except UsageError as error:
                    locate(error, f"content[{at}]")
                    raise
        return content

    def _add_part(self, content: _Content, keys: Row, role: str) -> None:
        note, kind = partial(self.note, PART, role), keys.get("type")
        call: str | None = next((key for key in ("functionCall", "function_call") if key in keys), None)
        result = next((key for key in ("functionResponse", "function_response") if key in keys), None)
        if not isinstance(kind, str | None):
            raise RowError(f"the type is {describe_value(kind)}. Give a name such as text.")
        if kind == "text" and len(keys) == 2 and isinstance(keys.get("text"), str):
            content.parts.append(keys["text"])
        elif kind in _REASONING_PARTS or keys.get("thought") is True:
            if kind == "redacted_thinking":
                keys["signature"] = keys.pop("data", "")
            content.thoughts.append(_thought_in(keys, note))
        elif call or kind in _CALL_PARTS:
            if role != "assistant":
                raise RowError(f"a {role} turn has a tool call, which belongs to an answer. Move it.")
            holder = call or next((key for key in ("value", "tool_call") if key in keys), None)
            content.calls.append(keys.pop(holder) if holder else {"arguments": {}} | keys)
            note(keys if holder else {})
        elif result or kind == "tool_result":
            content.results.append(self._result(keys.pop(result) if result else keys, is_gemini=bool(result)))
            note(keys if result else {})
        else:
            content.parts.append(read_part(keys, note))

    def _result(self, written: Any, *, is_gemini: bool) -> Message:
        if not isinstance(written, Mapping):
            raise RowError(f"a tool's result is {describe_value(written)}. Give an object.")
        keys = without_nulls(written)
        keys.pop("type", None)
        if keys.setdefault("role", "tool") != "tool":
            raise RowError(f"a tool's result has the role {describe_value(keys['role'])}. Remove that key.")
        if is_gemini:
            response = keys.pop("response", {})
            # Gemini's name for a result that is no object.
            is_wrapped = isinstance(response, Mapping) and without_nulls(response).keys() == {"output"}
            text = response["output"] if is_wrapped else response
            keys["content"] = text if isinstance(text, str) else self._as_json(text)
            if media := keys.pop("parts", None):
                keys["content"] = [keys["content"], *one_or_more(media, "a result's parts")]
            keys |= {"tool_call_id": keys.pop("id")} if "id" in keys else {}
        return _as_string(self._turn({"content": "", **keys})[-1])

    def _reasoning(self, keys: Row, content: _Content, role: str) -> str:
        # A key such as "thinking": true is a note, and no thought.
        named = [key for key in REASONING_KEYS if isinstance(keys.get(key), str | list | dict)]
        if "reasoning_content" in keys and "reasoning_content" not in named:
            named.append("reasoning_content")
        if not (named or content.thoughts):
            return ""
        note = partial(self.note, f"{TURN}.reasoning", role)
        thoughts = {
            "\n".join(filter(None, content.thoughts)),
            *(_thought_in(keys.pop(key), note) for key in named),
        } - {""}
        if len(thoughts) > 1:
            raise RowError("a turn has reasoning in two places, and they differ. Keep one.")
        if thoughts and role != "assistant":
            raise RowError(f"a {role} turn has reasoning, which belongs to an answer. Move or remove it.")
        return thoughts.pop() if thoughts else ""

    def _calls(self, keys: Row, content: _Content) -> list[Mapping[str, Any]]:
        """From the one place that has them, of the three that may."""
        read = partial(read_call, null_filled=self.null_filled)
        places = [
            [
                read(call, wraps=self.is_row)
                for call in one_or_more(keys.pop("tool_calls", None), '"tool_calls"')
            ],
            [
                read(call, wraps=True)
                for call in one_or_more(keys.pop("function_call", None), '"function_call"')
            ],
            [read(call, wraps=True) for call in content.calls],
        ]
        calls, *others = [each for each in places if each] or [[]]
        if any(list(map(function_of, other)) != list(map(function_of, calls)) for other in others):
            raise RowError(
                'a turn has calls both under "tool_calls" and elsewhere, and they differ. Keep one.'
            )
        for call in calls:
            for level in (call, function_of(call)) if "function" in call else (call,):
                if extras := {
                    key: value for key, value in level.items() if not is_call_key(key, value, level)
                }:
                    self.note(f"{TURN}.tool_calls[]", "assistant", extras)
                    # Those of a block belong to the service's protocol, and not to the call.
                    if calls is places[2] and isinstance(level, dict):
                        for key in extras:
                            del level[key]
        return calls

    def _others(self, keys: Row, content: _Content, message: Message) -> tuple[tuple[str, Any], ...]:
        if (content.calls or "tool_calls" in keys or "function_call" in keys) and (
            calls := self._calls(keys, content)
        ):
            keys["tool_calls"], self.has_tools = calls, True
        if message.role == "tool" and (key := next((key for key in _RESULT_IDS if key in keys), None)):
            keys["tool_call_id"] = keys.pop(key)
        for key, value in keys.items():
            if key in ("tool_calls", "tool_call_id"):
                continue
            refuse_misspelling(key, "message")
            if self.is_row:  # The schema knows which of them the template reads.
                continue
            self.note(TURN, message.role, {key: value})
            if key in MEDIA_KEYS and not (is_empty(value) or message.media or message.role == "assistant"):
                kind = key.removesuffix("s")
                raise RowError(
                    f"{key!r} beside the content would not reach the model. "
                    f'Put {{"type": "{kind}", "{kind}": ...}} in the content.'
                )
        return tuple(keys.items())

    def _join(self, answer: Message, piece: Message) -> None:
        if answer.learn != piece.learn:
            raise RowError(
                "it is a piece of the answer before it, and only one of the two is to be learned. An answer "
                "is learned whole or not at all, so give both the same weight."
            )
        calls = [*(answer.take("tool_calls") or ()), *(piece.take("tool_calls") or ())]
        self.note(TURN, "assistant", dict(piece.others))
        answer.others += (("tool_calls", calls),) if calls else ()
        answer.reasoning = "\n".join(filter(None, (answer.reasoning, piece.reasoning)))
        if any(piece.parts):
            answer.is_string = piece.is_string and not any(answer.parts)
            answer.parts = (*filter(None, answer.parts), *piece.parts)


def _is_null_filled(items: Sequence[Any]) -> bool:
    return any(
        item.get("tool_calls", ()) is None or item.get("function_call", ()) is None
        for item in items
        if isinstance(item, Mapping)
    )


def _name_of(keys: Row) -> str:
    return str(keys.get("role", keys.get("from"))).strip().lower()


def _is_block(call: Any) -> bool:
    return isinstance(call, Mapping) and call.get("type") == "tool_use"


def _is_result_part(value: Any) -> bool:
    return is_part(value) or (isinstance(value, Mapping) and len(value) == 1 and "inlineData" in value)


def _as_string(message: Message) -> Message:
    """Where a service always writes a list, one text is what a chat has as a string."""
    message.is_string = len(message.parts) == 1 and isinstance(message.parts[0], str)
    return message


def _item_as_turn(kind: str, keys: Row) -> Row:
    keys.pop("id", None)
    if kind == "function_call":
        call = {key: keys.pop(key) for key in ("call_id", "name", "arguments") if key in keys}
        return keys | {"content": [call]}
    if kind == "function_call_output":
        return {"content": keys.pop("output", "")} | keys
    # The summary stands in for a thought that the service has not shown.
    whole, summary = keys.pop("content", None), as_list(keys.pop("summary", []))
    parts = [{"type": "reasoning", "reasoning": each} for each in one_or_more(whole or summary, "a thought")]
    return keys | {"content": parts}


def _continues(last: Message, message: Message, is_piece: bool, after_thought: bool) -> bool:
    """ms-swift and OpenAI's Responses give an answer's thought, text and calls a turn each."""
    if last.role != "assistant" or message.role != "assistant":
        return False
    if message.tool_calls and not any(message.parts) and (is_piece or not message.reasoning):
        return True
    return is_piece and bool(last.tool_calls or (after_thought and last.reasoning and not any(last.parts)))


def _only_thinks(message: Message) -> bool:
    """Some clients log each block of an answer as a turn of its own."""
    return bool(message.reasoning) and not any(message.parts) and not message.tool_calls


def _thought_in(value: Any, note: Any) -> str:
    value = as_list(value)
    if isinstance(value, list):
        return "".join(_thought_in(item, note) for item in value)
    if isinstance(value, Mapping):
        keys = filled_keys(value)
        holder = next(
            (key for key in (*REASONING_KEYS, "text", "value", "content", "summary") if key in keys), ""
        )
        thought = keys.pop(holder, "")
        note({key: keys[key] for key in keys if key not in ("type", "thought")})
        return _thought_in(thought, note)
    if not isinstance(value, str):
        raise RowError(f"the reasoning is {describe_value(value)}, not text. Put it in quotes.")
    return value

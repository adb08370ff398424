"""Rewrite what only the logs of agents hold, so that the parser meets turns, calls and results."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.parts import filled_keys
from loadstone.chat.messages.row_values import Row, is_id, without_nulls
from loadstone.chat.messages.tools import free_text_call

_ANSWER_KEYS = frozenset({"role", "content", "reasoning_content", "tool_calls"})
_RESULT_KEYS = frozenset({"role", "content", "name", "tool_call_id"})
_CALL_KEYS, _FUNCTION_KEYS = frozenset({"id", "type", "function"}), frozenset({"name", "arguments"})
_MCP_RESULT_KEYS = frozenset({"content", "structuredContent", "isError", "_meta"})
_GEMINI_RESULTS = ("functionResponse", "function_response")


def usual_turn(item: Any) -> Message | None:
    """An answer or a result as OpenAI's chats have it, or None. A log is mostly these, so they are quick."""
    if type(item) is not dict or type(role := item.get("role")) is not str:
        return None
    text = item.get("content")
    if role == "tool":
        call_id, name = item.get("tool_call_id"), item.get("name", "")
        if not (type(text) is type(call_id) is type(name) is str and item.keys() <= _RESULT_KEYS):
            return None
        named = (("name", name),) if "name" in item else ()
        return Message(role, (text,), "", True, True, (*named, ("tool_call_id", call_id)))
    if role != "assistant" or not item.keys() <= _ANSWER_KEYS:
        return None
    thought, calls = item.get("reasoning_content", ""), item.get("tool_calls", [])
    if text is None and type(calls) is list and calls:
        text = ""
    if not (type(text) is type(thought) is str and type(calls) is list and all(map(_is_usual_call, calls))):
        return None
    calls = [{**call, "function": {**call["function"]}} for call in calls]
    return Message(role, (text,), "", True, True, (("tool_calls", calls),) if calls else (), thought)


def _is_usual_call(call: Any) -> bool:
    return (
        type(call) is dict
        and call.keys() <= _CALL_KEYS
        and call.get("type", "function") == "function"
        and is_id(call.get("id", 0))
        and type(function := call.get("function")) is dict
        and function.keys() == _FUNCTION_KEYS
        and type(function["name"]) is str
        and type(function["arguments"]) in (dict, str)
    )


def as_turns(item: Row) -> Iterator[Row]:
    """One item may hold an answer, the results that a service fetched for it, and the answer after those."""
    kind, content = item.get("type"), item.get("content")
    if kind == "custom_tool_call":
        yield without_keys(item, "input") | {"type": "function_call", **free_text_call(item)}
    elif kind == "custom_tool_call_output":
        yield item | {"type": "function_call_output"}
    elif kind == "mcp_call":
        call_id, results = item.get("id", "mcp"), [item[key] for key in ("output", "error") if key in item]
        yield without_keys(item, "output", "error") | {"type": "function_call", "call_id": call_id}
        if results:
            yield {"type": "function_call_output", "call_id": call_id, "output": results[0]}
    elif isinstance(parts := item.get("parts"), list):
        item = item | {"parts": [part for part in parts if not _is_only_signature(part)]}
        if item.get("role") != "model" and any(map(_is_result, parts)):
            item["role"] = "user"  # Gemini takes "function" and "tool" too.
        yield from _parted_at_results(item, "parts")
    elif isinstance(content, list) and any(map(_is_block_of_tool, content)):
        yield from _parted_at_results(item | {"content": list(map(_as_client_block, content))}, "content")
    else:
        yield item


def without_keys(keys: Mapping[str, Any], *names: str) -> Row:
    return {key: value for key, value in keys.items() if key not in names}


def _is_block_of_tool(block: Any) -> bool:
    kind = block.get("type") if isinstance(block, Mapping) else None
    return isinstance(kind, str) and kind.removeprefix("mcp_") in ("tool_use", "tool_result")


def _as_client_block(block: Any) -> Any:
    return {**block, "type": block["type"].removeprefix("mcp_")} if _is_block_of_tool(block) else block


def _is_only_signature(part: Any) -> bool:
    """Gemini ends a streamed answer with such a part."""
    keys = filled_keys(part).keys() if isinstance(part, Mapping) else None
    return keys in ({"thoughtSignature"}, {"thought_signature"})


def _is_result(part: Any) -> bool:
    return isinstance(part, Mapping) and (
        str(part.get("type")) == "tool_result" or any(part.get(key) is not None for key in _GEMINI_RESULTS)
    )


def _parted_at_results(turn: Row, holder: str) -> Iterator[Row]:
    if turn.get("role") not in ("assistant", "model") or not any(map(_is_result, turn[holder])):
        yield turn
        return
    for at, (are_results, parts) in enumerate(groupby(turn[holder], _is_result)):
        if are_results:
            yield {"role": "user", holder: list(parts)}
        else:
            yield (without_keys(turn, "reasoning_content") if at else turn) | {holder: list(parts)}


def mcp_content(result: Any) -> Any:
    """The parts of an MCP server's result, which are what a client shows the model. Else `result` itself."""
    keys = without_nulls(result) if isinstance(result, Mapping) else {}
    parts = keys.get("content")
    if not (keys.keys() <= _MCP_RESULT_KEYS and isinstance(parts, list)):
        return result
    if not parts:
        return keys.get("structuredContent", result)
    return parts if all(isinstance(part, Mapping) and "type" in part for part in parts) else result

"""Tools, their calls and their results, in the form of OpenAI's chats, which templates expect."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.row_values import (
    Row,
    describe_value,
    is_empty,
    is_id,
    listed,
    parsed,
    pruned,
    without_nulls,
)

TOOL_KEYS = frozenset({"type", "function", "name", "description", "parameters", "strict"})
_ARGUMENT_KEYS = ("args", "parameters", "params", "input", "kwargs")
_FREE_FORM = ("arguments", "default", "const", "enum")  # where null is a value, not a missing key
_DECLARATIONS = ("functionDeclarations", "function_declarations")
# What MCP, Anthropic and Gemini say of a tool to the client, which no chat API takes.
_CLIENT_KEYS = frozenset(
    {"title", "annotations", "icons", "_meta", "execution", "cache_control", "behavior", "defer_loading"}
)
_RESULT_SCHEMA = re.compile("out|re(?:sponse|turn|sult)", re.IGNORECASE)
_ARGUMENT_SCHEMA = re.compile("param|arg|input|schema", re.IGNORECASE)
_SCHEMA_TYPES = frozenset({"OBJECT", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "NULL"})
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def function_of(tool: Any) -> Mapping[str, Any]:
    """The part of a tool or a call that has its name."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def is_call_key(key: str, value: Any, holder: Mapping[str, Any]) -> bool:
    own = ("function",) if "function" in holder else ("name", "arguments")
    return key in own or (key in ("id", "type", "index") and is_id(value))


def one_or_more(value: Any, what: str) -> list[Any]:
    value = None if is_empty(value) else parsed(value, what)
    if isinstance(value, Mapping):
        return [value] if without_nulls(value) else []
    return listed(value, what)


def _object(value: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(value := parsed(value, what), Mapping):
        raise RowError(f"{what} is {describe_value(value)}. Give a list of dicts, and functions as schemas.")
    return value


def _wrapped(function: Mapping[str, Any]) -> Row:
    return {"type": "function", "function": {key: function[key] for key in function if key != "type"}}


def _with_arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates read a call's arguments under that name alone, and write a call without them."""
    if not is_empty(function.get("arguments")):
        return function
    named = [key for key in _ARGUMENT_KEYS if function.get(key) is not None]
    if key := next((key for key in named if not is_empty(function[key])), None):
        return {name: function[name] for name in function if name != key} | {"arguments": function[key]}
    if "arguments" in function:
        return function
    if key := next((key for key, value in function.items() if isinstance(value, Mapping) and value), None):
        raise RowError(f'a tool call has {describe_value(key)} and no "arguments". Give them that name.')
    return {k: v for k, v in function.items() if k not in named} | {"arguments": {}} if named else function


def free_text_call(call: Mapping[str, Any]) -> Row:
    """OpenAI's "custom" tools take one text. Templates know only functions, so it becomes an argument."""
    return {"name": call.get("name"), "arguments": {"input": call.get("input", "")}}


def read_call(written: Any, *, null_filled: bool, wraps: bool) -> Mapping[str, Any]:
    """Without `wraps`, a bare call stays bare, as it does in transformers."""
    call = pruned(written) if null_filled and not isinstance(written, str) else written
    call = _object(call, "a tool call")
    if isinstance(custom := call.get("custom"), Mapping):
        rest = {key: value for key, value in call.items() if key != "custom"}
        call = rest | {"type": "function", "function": free_text_call(custom)}
    if not is_empty(call.get("function")) and call.get("name") is None:
        function = _with_arguments(_object(call["function"], "a call's function"))
        if function is not call["function"]:
            call = {**call, "function": function}
        return pruned(call, keep_under=_FREE_FORM) if wraps else call  # type: ignore[no-any-return]
    function = _with_arguments({key: value for key, value in call.items() if key != "function"})
    if not wraps:
        return function
    bare = pruned(function, keep_under=_FREE_FORM)
    # In OpenAI's Responses, "id" names the item, and "call_id" the call.
    ids = [bare.pop(key) for key in ("call_id", "id") if key in bare]
    return {**({"id": ids[0]} if ids else {}), **_wrapped(bare)}


def calls_in_text(text: str) -> tuple[str, list[Any]]:
    """The reasoning and the calls of a turn that LLaMA-Factory or ms-swift give the role of a call."""
    found = _CALL_TEXT.fullmatch(text)
    thought, rest = (found[1] or "", found[2]) if found else ("", text)
    tagged = [] if _TAGGED_CALL.sub("", rest).strip() else _TAGGED_CALL.findall(rest)
    calls = [call for each in tagged or [rest] for call in one_or_more(each, "a tool call")]
    return thought.strip("\n"), calls


def _lowered(schema: Any) -> Any:
    """Gemini writes the types of a schema in capitals."""
    if isinstance(schema, Mapping):
        return {
            key: item.lower() if key == "type" and str(item) in _SCHEMA_TYPES else _lowered(item)
            for key, item in schema.items()
        }
    return list(map(_lowered, schema)) if isinstance(schema, list) else schema


def _is_schema(key: str, value: Any) -> bool:
    """Whether a key of a tool lists its parameters, by its name or by its shape."""
    if key in TOOL_KEYS or key in _CLIENT_KEYS or is_empty(value) or _RESULT_SCHEMA.match(key):
        return False
    if isinstance(value, str) and value.startswith("{") and _ARGUMENT_SCHEMA.search(key):
        return True
    return isinstance(value, Mapping) and bool("properties" in value or _ARGUMENT_SCHEMA.search(key))


def _respelled(function: Mapping[str, Any], *, is_foreign: bool) -> Mapping[str, Any]:
    """A function with its schema under "parameters". It is `function` itself where nothing changes."""
    schema = function.get("parameters")
    keys = [key for key in function if _is_schema(str(key), function[key])] if is_empty(schema) else []
    if not (keys or is_foreign):
        is_text = isinstance(schema, str)
        return {**function, "parameters": parsed(schema or "{}", "a tool's schema")} if is_text else function
    # With a schema of its shape at hand, a key such as "input_examples" is none.
    keys.sort(key=lambda key: "properties" not in function[key])
    schema = _lowered(parsed(function[keys[0]] if keys else schema or {}, "a tool's schema"))
    if isinstance(schema, Mapping) and list(schema) == ["json"]:  # Bedrock
        schema = parsed(schema["json"], "a tool's schema")
    head = {key: function[key] for key in ("name", "description") if key in function}
    rest = {
        key: value
        for key, value in function.items()
        if key not in (*head, "parameters", *keys[:1], *_CLIENT_KEYS)
        and not (isinstance(value, Mapping) and _RESULT_SCHEMA.match(str(key)))
    }
    return head | ({"parameters": schema} if keys or "parameters" in function else {}) | rest


def _is_usual(tool: Mapping[str, Any]) -> bool:
    function = tool.get("function")
    return type(function) is dict and type(schema := function.get("parameters")) is dict and bool(schema)


def read_tools(value: Any, *, null_filled: bool = False, wraps: bool = False) -> list[Mapping[str, Any]]:
    """Without `wraps`, a bare function that has "parameters" stays bare, as it does in transformers."""
    tools: list[Mapping[str, Any]] = []
    for written in one_or_more(value, '"tools"'):
        tool = _object(written, "a tool")
        if wraps:
            tool = pruned(tool, keep_under=() if null_filled else _FREE_FORM)
        if _is_usual(tool):
            tools.append(tool)
        elif "name" not in tool and isinstance(tool.get("tools"), list):  # An MCP server's whole list.
            tools += read_tools(tool["tools"], null_filled=null_filled, wraps=wraps)
        elif key := next((key for key in _DECLARATIONS if tool.get(key) is not None), None):
            declared = (_object(each, "a tool") for each in listed(tool[key], f'"{key}"'))
            tools += [_wrapped(_respelled(each, is_foreign=True)) for each in declared]
            tools += [rest] if (rest := {name: tool[name] for name in tool if name != key}) else []
        elif not is_empty(tool.get("function")):
            function = _respelled(_object(tool["function"], "a tool's function"), is_foreign=False)
            tools.append(tool if function is tool["function"] else {**tool, "function": function})
        elif tool.get("type") == "custom":
            function = _respelled(_object(tool.get("custom", tool), "a tool"), is_foreign=True)
            tools.append(_wrapped({**function, "parameters": function.get("parameters", _FREE_TEXT)}))
        elif "name" in tool and tool.get("type", "function") == "function":
            function = _respelled(tool, is_foreign=False)
            # OpenAI's Responses have a type and no wrapping.
            tools.append(_wrapped(function) if function is not tool or wraps or "type" in tool else tool)
        elif len(tool) == 1 and isinstance(inner := next(iter(tool.values())), Mapping) and "name" in inner:
            # Another service's wrapping, such as Bedrock's "toolSpec".
            tools.append(_wrapped(_respelled(inner, is_foreign=True)))
        else:
            tools.append(tool)
    return tools


def drop_foreign_nulls(messages: Sequence[Message], tools: Sequence[Any]) -> None:
    """A null argument that the tool does not take is one that Arrow has added from another call."""
    schemas = {str(each.get("name")): each.get("parameters") for each in map(function_of, reversed(tools))}
    for function in (function_of(call) for message in messages for call in message.tool_calls):
        schema, arguments = schemas.get(str(function.get("name"))), function.get("arguments")
        takes = schema.get("properties") if isinstance(schema, dict) else None
        if not (takes and isinstance(takes, dict) and isinstance(arguments, Mapping)):
            continue
        if isinstance(function, dict) and any(v is None and k not in takes for k, v in arguments.items()):
            function["arguments"] = pruned(arguments)


def _positions(calls: Sequence[Any], results: Sequence[Message], earlier: set[str]) -> list[int] | None:
    """For each result the number of its call, or None where only their order tells."""
    if len(calls) == len(results) == 1 and ("tool_call_id", calls[0].get("id")) in results[0].others:
        return None
    ids = [str(call.get("id")) for call in calls]
    keys = [dict(result.others) for result in results]
    wanted = [str(each.get("tool_call_id", "")) for each in keys]
    if wanted == ids:
        return None
    if len(set(ids)) == len(ids) and "None" not in ids and any(w in ids or w in earlier for w in wanted):
        if stray := next((each for each in wanted if each and each not in ids), None):
            raise RowError(f"the result for {stray!r:.60} does not follow its call. Put it right after that.")
        unanswered = iter([at for at, each in enumerate(ids) if each not in wanted])
        return [ids.index(each) if each else next(unanswered, len(ids) - 1) for each in wanted]
    names = [str(function_of(call).get("name")) for call in calls]
    given = [str(each.get("name")) for each in keys]
    if not Counter(given) <= Counter(names):
        return None
    waiting = {name: iter([at for at, each in enumerate(names) if each == name]) for name in set(names)}
    return [next(waiting[name]) for name in given]


def _ordered(calls: Sequence[Any], results: list[Message], positions: list[int]) -> list[Message]:
    if len(calls) > 1 and len(set(positions)) < len(positions):
        [(twice, _)] = Counter(positions).most_common(1)
        raise RowError(f"the call {_name_of(calls[twice])} has several results. Join them into one.")
    if skipped := set(range(max(positions))) - set(positions):
        raise RowError(
            f"the call {_name_of(calls[min(skipped)])} has no result, and a later one has, "
            "which would be taken for it. Add the result, or remove the call."
        )
    return [results[at] for at in sorted(range(len(results)), key=positions.__getitem__)]


def _name_of(call: Any) -> str:
    return f"{call.get('id') or function_of(call).get('name')!r:.60}"


def order_results(messages: list[Message]) -> None:
    """Most templates write no ids, so a result belongs to the call that has its position."""
    answers = list[tuple[Sequence[Any], list[int]]]()
    for at, message in enumerate(messages):
        if message.role == "assistant":
            answers.append((message.tool_calls, []))
        elif message.role == "tool" and answers:
            answers[-1][1].append(at)
    earlier = set[str]()
    for calls, places in answers:
        results = [messages[at] for at in places]
        if calls and results and (positions := _positions(calls, results, earlier)):
            for at, result in zip(places, _ordered(calls, results, positions), strict=True):
                messages[at] = result
        earlier.update([str(call["id"]) for call in calls if "id" in call])

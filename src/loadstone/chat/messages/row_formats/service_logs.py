"""Rows that log a request to a service and its response, as the service's client has them."""

from collections.abc import Mapping
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.agent_logs import without_keys
from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.parser import Parser
from loadstone.chat.messages.row_formats.columns import ANSWER_COLUMNS, TURN_COLUMNS
from loadstone.chat.messages.row_values import Row, as_list, describe_value, is_empty, without_nulls
from loadstone.chat.messages.tools import one_or_more

_CANDIDATES = {"choices": "message", "candidates": "content"}
"""Where OpenAI's chats and Gemini list the answers of a response, and where each has its turn."""
_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason")
"""The first that is there counts. Beside a finish_reason, vLLM's stop_reason is the token that it met."""
_FINISHED = frozenset(
    {"stop", "tool_calls", "function_call", "completed"}  # OpenAI, and in capitals Gemini
    | {"end_turn", "stop_sequence", "tool_use"}  # Anthropic
    | {"eos", "eos_token", "1"}  # Together, TGI, and Gemini's STOP as a number
)
_OUT_OF_TOKENS = ("length", "max_tokens")
_STORED_TURNS = frozenset({"previous_response_id", "conversation", "cachedContent", "cached_content"})
"""With these, a request has the service put turns before its own."""
_OTHER_TURNS = frozenset(TURN_COLUMNS) - _STORED_TURNS
_LOG_KEYS = _STORED_TURNS.union(_REASON_KEYS)


def may_be_partial(row: Row) -> bool:
    """Whether `refuse_stored_turns` or `refuse_cut_columns` has anything to look at."""
    return not _LOG_KEYS.isdisjoint(row) or type(row.get("output", row.get("response"))) is list


def _cut_off(key: str, reason: Any) -> RowError:
    return RowError(
        f'the answer has "{key}": {describe_value(reason)}, so the service did not finish it, and the model '
        "would learn to stop there. Remove the row."
    )


def _name_of(reason: Any) -> str:
    return str(reason).rpartition(".")[2].lower()  # Python prints an enum as "FinishReason.STOP".


def refuse_unfinished(keys: Mapping[str, Any], names: tuple[str, ...] = _REASON_KEYS) -> None:
    """`keys` are those of a service's answer."""
    key = next((name for name in names if not is_empty(keys.get(name))), None)
    if key and _name_of(keys[key]) not in _FINISHED:
        raise _cut_off(key, keys[key])


def refuse_cut_columns(row: Row) -> None:
    """A row's own column may give reasons that are no service's, so only a service's limit counts there."""
    for key in _REASON_KEYS:
        if key in row and _name_of(row[key]) in _OUT_OF_TOKENS:
            raise _cut_off(key, row[key])
    if isinstance(items := row.get("output", row.get("response")), list):  # OpenAI's Responses
        for holder in (row, *items):
            if isinstance(holder, Mapping) and _name_of(holder.get("status")) == "incomplete":
                raise _cut_off("status", holder["status"])


def refuse_stored_turns(keys: Mapping[str, Any]) -> None:
    """`keys` are those of a request, or of a response that repeats them."""
    for key in sorted(_STORED_TURNS.intersection(keys)):
        named = keys[key].get("id") if isinstance(keys[key], Mapping) else keys[key]
        has_items = "input" in keys or "output" in keys
        # Elsewhere, a "conversation" is the turns themselves, or a note beside them.
        is_request = key != "conversation" or (has_items and _OTHER_TURNS.isdisjoint(keys))
        if is_request and isinstance(named, str) and named and not named.lstrip().startswith(("[", "{")):
            raise RowError(
                f'"{key}" names earlier turns that only the service has, so the row lacks its history. '
                "Put those turns in the request and remove that key, or remove the row."
            )


def _is_anthropic(response: Any) -> bool:
    return (
        isinstance(response, dict)
        and response.get("role") == "assistant"
        and (response.get("type") == "message" or response.get("stop_reason") is not None)
    )


def join_prefill(parser: Parser, row: Row, turns: list[Message]) -> None:
    """Anthropic's response continues an answer that the request has started."""
    start = turns[-1]
    column = next((name for name in ANSWER_COLUMNS if _is_anthropic(row.get(name))), None)
    if column is None or start.tool_calls:
        return
    # Some logs have added the response to the turns already.
    [copy, *_] = Parser().messages([row[column]], column)
    if not copy.tool_calls and "".join(start.texts).endswith("".join(copy.texts)):
        if copy.reasoning in ("", start.reasoning):
            del row[column]
        return
    rest, *later = parser.messages([row.pop(column)], column)
    text = "".join((*start.texts, *rest.texts))
    start.parts, start.is_string = (text, *start.media, *rest.media), not (start.media or rest.media)
    start.others = tuple((dict(start.others) | dict(rest.others)).items())
    start.reasoning += rest.reasoning
    turns += later


def unwrap_response(row: Row, origins: dict[str, str], *, train: bool) -> None:
    """Put the answer that a log keeps inside a service's response under "response", beside its other keys."""
    for column, value in list(row.items()):
        is_own = column in _CANDIDATES
        if not (is_own or isinstance(value, dict)):
            continue
        if train and column in ANSWER_COLUMNS and _is_anthropic(value):
            refuse_unfinished(value)
        keys = {column: value} if is_own else without_nulls(value)
        has_other = any(row.get(name) is not None for name in ANSWER_COLUMNS if name != column)
        if has_other or not (found := _answer_in(keys, column, train)):
            continue
        del row[column]
        answer, rest = found
        # A response repeats these of its request, which the log may lack.
        requests = [row, *(own for own in row.values() if isinstance(own, dict))]
        for name in ("instructions", "tools"):
            if (repeated := rest.pop(name, None)) and all(own.get(name) is None for own in requests):
                row[name], origins[name] = repeated, f"{column}.{name}"
        row["response"], origins["response"] = answer, origins.get(column, column)
        row |= {name if is_own else f"{column}.{name}": item for name, item in rest.items()}
        return


def _answer_in(response: Row, column: str, train: bool) -> tuple[list[Any], Row] | None:
    for key, holder in _CANDIDATES.items():
        listed = as_list(response.get(key))
        if isinstance(listed, list) and listed and all(_has_turn(each, holder) for each in listed):
            if len(listed) > 1:
                raise RowError(f'"{column}" has {len(listed)} answers. Keep the one to learn.')
            if train:
                refuse_unfinished(listed[0])
            own = {f"{key}.{name}": item for name, item in without_nulls(listed[0]).items() if name != holder}
            return [listed[0][holder]], without_keys(response, key) | own
    if response.get("object") == "response" and isinstance(response.get("output"), list):
        refuse_stored_turns(response)
        if train:
            refuse_unfinished(response, ("status",))
        return response["output"], without_keys(response, "output", "output_text")
    return None


def _has_turn(candidate: Any, holder: str) -> bool:
    turn = candidate.get(holder) if isinstance(candidate, Mapping) else None
    return isinstance(turn, Mapping) and turn.get("role") in ("assistant", "model")


def lift_declarations(row: Row, origins: dict[str, str]) -> None:
    """Move to the row the tools and instructions that a log declares elsewhere."""
    is_gemini = origins.get("messages", "").endswith("contents")
    if is_gemini and isinstance(config := row.get("config"), dict):  # Google's client takes them there.
        names = [name for name in ("system_instruction", "systemInstruction", "tools") if name not in row]
        row |= {name: config[name] for name in names if config.get(name) is not None}
        row["config"] = without_keys(config, *names)
        origins |= {name: f"config.{name}" for name in names if name in row}
    for column in ("input", "output", "response"):
        items = row.get(column)
        if isinstance(items, list) and (lists := [item for item in items if _lists_tools(item)]):
            row[column] = [item for item in items if not _lists_tools(item)]
            given = one_or_more(row.get("tools"), '"tools"')
            own = [tool for tool in given if not (isinstance(tool, Mapping) and tool.get("type") == "mcp")]
            row["tools"] = own + [tool for item in lists for tool in item.get("tools", ())]


def _lists_tools(item: Any) -> bool:
    return isinstance(item, Mapping) and str(item.get("type")) == "mcp_list_tools"

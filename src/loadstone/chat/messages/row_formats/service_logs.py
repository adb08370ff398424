"""Rows that log a request to a service and its response, as the service's client has them."""

from collections.abc import Mapping
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.agent_logs import without_keys
from loadstone.chat.messages.row_formats.columns import ANSWER_COLUMNS
from loadstone.chat.messages.row_values import Row, as_list, without_nulls
from loadstone.chat.messages.tools import one_or_more

_CANDIDATES = {"choices": "message", "candidates": "content"}
"""Where OpenAI's chats and Gemini list the answers of a response, and where each has its turn."""


def unwrap_response(row: Row, origins: dict[str, str]) -> None:
    """Put the answer that a log keeps inside a service's response under "response", beside its other keys."""
    for column, value in list(row.items()):
        is_own = column in _CANDIDATES
        if not (is_own or isinstance(value, dict)):
            continue
        keys = {column: value} if is_own else without_nulls(value)
        has_other = any(row.get(name) is not None for name in ANSWER_COLUMNS if name != column)
        if has_other or not (found := _answer_in(keys, column)):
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


def _answer_in(response: Row, column: str) -> tuple[list[Any], Row] | None:
    for key, holder in _CANDIDATES.items():
        listed = as_list(response.get(key))
        if isinstance(listed, list) and listed and all(_has_turn(each, holder) for each in listed):
            if len(listed) > 1:
                raise RowError(f'"{column}" has {len(listed)} answers. Keep the one to learn.')
            own = {f"{key}.{name}": item for name, item in without_nulls(listed[0]).items() if name != holder}
            return [listed[0][holder]], without_keys(response, key) | own
    if response.get("object") == "response" and isinstance(response.get("output"), list):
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

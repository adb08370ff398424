"""What LLaMA-Factory's dataset_info.json says of a data file."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from loadstone.chat.messages.row_formats.columns import TURN_COLUMNS, Columns
from loadstone.errors import FormatError, LoadstoneError, OutageError, warn
from loadstone.io.locations import Location
from loadstone.io.text import parse_json

_ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_COLUMNS = {
    **_ALPACA_COLUMNS,
    **{
        name: name
        for name in ("messages", "history", "system", "tools", "images", "videos", "audios", "chosen")
    },
    "messages": "conversations",
    "kto_tag": "label",
    "rejected": "rejected",
}
_KEY_TAGS = {"role_tag": "role", "content_tag": "content"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "tool_call",
}
_REMOTE_LEVELS = 4  # each costs a request


def _inverted(given: Any, usual: dict[str, str]) -> dict[str, str]:
    given = given if isinstance(given, dict) else {}
    return {given[key]: name for key, name in usual.items() if isinstance(given.get(key), str)}


def _columns(entry: dict[str, Any]) -> Columns:
    """Only the listed columns are read, and of those only the ones of the entry's formatting."""
    names, tags = _inverted(entry.get("columns"), _COLUMNS), entry.get("tags")
    only, alpaca = set(names.values()), set(_ALPACA_COLUMNS.values())
    has_turns = entry.get("formatting", "alpaca") != "alpaca"
    if only & alpaca and "conversations" in only:
        only -= {*alpaca, "history"} if has_turns else {"conversations"}
    elif not only & {"instruction", "input", "conversations"}:
        # An entry that LLaMA-Factory could not read is taken for what it must mean.
        only |= set(TURN_COLUMNS) if has_turns else alpaca
    return Columns(names, _inverted(tags, _KEY_TAGS), _inverted(tags, _ROLE_TAGS), frozenset(only))


@dataclass
class DatasetInfos:
    """Looks for the entry of each data file, and reads no folder's dataset_info.json twice."""

    _entries: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    _broken: dict[str, tuple[str, FormatError]] = field(default_factory=dict)
    """The text of each one that does not parse, and why."""

    def _read(self, folder: Location, is_beside: bool) -> list[dict[str, Any]]:
        info = folder / "dataset_info.json"
        try:
            text = info.read() if info.is_file() else b"{}"
        except OutageError:
            raise
        except LoadstoneError:  # a server may refuse all but the file that it was asked for
            if is_beside and info.local_path:
                raise
            return []
        try:
            entries = parse_json(text, info)
        except FormatError as error:
            self._broken[folder.name] = text.decode(errors="replace").replace("\0", ""), error
            return []
        values = entries.values() if isinstance(entries, dict) else ()
        return [each for each in values if isinstance(each, dict) and "file_name" in each]

    def _entries_in(self, folder: Location, path: str) -> list[dict[str, Any]]:
        """`path` leads from the folder to the data."""
        if folder.name not in self._entries:
            self._entries[folder.name] = self._read(folder, "/" not in path)
        if folder.name in self._broken:
            text, error = self._broken[folder.name]
            names = "|".join(map(re.escape, path.split("/")[-2:]))
            if "/" not in path or re.search(rf"""["'/\\](?:{names})[/\\]*(?:["']|\s*\Z)""", text):
                raise FormatError(f"{error} It may say how {path} is read.")
        return self._entries[folder.name]

    def find(self, data: Location) -> tuple[Columns, Location]:
        """A file's columns, and the folder where its media start. An entry may name the file's folder."""
        folder, path = data.parent, data.base_name
        while True:
            entries = self._entries_in(folder, path)
            for name in (path, posixpath.dirname(path) or "."):
                found = [e for e in entries if _path_in(folder, str(e["file_name"])) == name]
                if found:
                    return _one_of(found, folder / "dataset_info.json", name), folder
            at_top = folder.parent.path in (folder.path, "")
            if at_top or (data.has_latency and path.count("/") + 1 >= _REMOTE_LEVELS):
                return Columns(), data.parent
            folder, path = folder.parent, f"{folder.base_name}/{path}"


def _path_in(folder: Location, file_name: str) -> str:
    path = posixpath.normpath(file_name.replace("\\", "/"))
    return path.removeprefix(folder.path.replace("\\", "/") + "/")


def _one_of(entries: list[dict[str, Any]], info: Location, name: str) -> Columns:
    columns = _columns(entries[0])
    if any(_columns(other) != columns for other in entries[1:]):
        raise FormatError(f"{info}: several entries describe {name}, and they differ. Keep one.")
    if all(entry.get("num_samples") is not None for entry in entries):
        warn(f"{info}: num_samples is not followed, and every row of {name} is read once.")
    return columns

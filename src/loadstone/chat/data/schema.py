"""Decide the schema of a source from its rows, and refuse once whatever would not reach the model."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from loadstone.chat.errors import RowError, UnknownFormatError, UnreadValueError
from loadstone.chat.examples import plans_of
from loadstone.chat.messages import advice
from loadstone.chat.messages.accounting import (
    COPY,
    HARMLESS,
    LISTED,
    MOST_TAGS,
    NUMBER,
    TAG,
    TEXT,
    WRAPPED,
    Verdict,
)
from loadstone.chat.messages.row_formats.columns import STANDARD_NAME
from loadstone.chat.messages.row_formats.media_columns import names_files
from loadstone.chat.messages.row_values import is_empty, words_of
from loadstone.chat.messages.schema import LOST, Decisions, Inspection, Schema, as_row, split_named
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError

_FIRST_ROWS = 300
_FIRST_OF_EACH_FILE = 2
_SPREAD = 64
"""Past the first rows, about this many are looked at each time that their number doubles."""
_MOST_COLUMNS = 200
_MOST_SHAPES = 16
_FILE_LOOKUPS = 8
_ROLES = {NUMBER: "not used: numbers", TAG: "not used: tags", LISTED: "not used: tags"} | dict.fromkeys(
    (COPY, WRAPPED), "not used: repeats the conversation"
)
_ALWAYS_READ = ("messages", "tools", "images", "videos", "audios")
_READ = float("inf")
_SIZED = (str, bytes, list, dict, msgspec.Raw)
_COLUMNS_OF = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class _Example:
    verdict: Verdict
    schema: Schema
    row: Mapping[str, Any]
    where: str


@dataclass
class _File:
    seen: int = 0
    is_known: bool = False
    unknown: list[tuple[Schema, Mapping[str, Any]]] = field(default_factory=list)


class Survey:
    """Takes rows one at a time. It needs only some of them: `Schema.parse` checks each row again."""

    def __init__(self, processor: Processor) -> None:
        self._processor, self._rows, self._added = processor, 0, 0
        self._files: dict[str, _File] = {}
        self._longest: dict[str, float] = {}
        """For each column, the size past which a value is worth a look."""
        self._shortest: dict[str, int] = {}
        self._roles: dict[str, str] = {}
        self._content: dict[tuple[str, str, str | None], _Example] = {}
        self._listed: dict[str, set[str]] = {}
        self._wrappers: dict[str, dict[str, tuple[set[int], _Example]]] = {}
        self._splits: dict[str, dict[str | None, _Example]] = {}
        self._shapes: dict[frozenset[str], Mapping[str, Any]] = {}
        """A row for each set of filled columns, to try advice on."""
        self._offers: Counter[str] = Counter()

    def wants(self, file: str, content: Any) -> bool:
        """Whether to `add` the next row, whose `content` is not parsed yet.

        It wants the first rows, a sample that thins out, and each row that has a new column, or the longest
        or shortest value so far in an unread one. The shortest may be a "test" among many a "train".
        """
        if (state := self._files.get(file)) is None:
            state = self._files[file] = _File()
        state.seen += 1
        self._rows = rows = self._rows + 1
        wanted = rows <= _FIRST_ROWS or state.seen <= _FIRST_OF_EACH_FILE or not rows % (rows // _SPREAD)
        if type(content) is not dict:
            try:
                content = _COLUMNS_OF(content) if content[:1] == b"{" else {}
            except (ValueError, TypeError, KeyError, RecursionError):
                return wanted
        longest = self._longest
        for key, value in content.items():
            most = longest.get(key, -1)
            if most == _READ or (most < 0 and len(longest) >= _MOST_COLUMNS):
                continue
            if (size := len(value) if isinstance(value, _SIZED) else int(value is not None)) > most:
                longest[key], wanted = size * 1.1, True
            if 0 < size < self._shortest.setdefault(key, size):
                self._shortest[key], wanted = size, True
        return wanted

    def among(self, count: int, notable: Iterable[int]) -> Iterator[int]:
        """Which of the next `count` rows to ask `wants` about, if only the `notable` ones stand out."""
        before, chosen, at = self._rows, {*notable, *range(min(_FIRST_OF_EACH_FILE, count))}, 0
        while at < count:
            chosen.add(at)
            step = 1 if before + at < _SPREAD else (before + at + 2) // _SPREAD * 8
            at += step - (before + at + 1) % step
        for at in sorted(chosen):
            self._rows = before + at
            yield at
        self._rows = before + count

    def add(self, schema: Schema, row: Any, file: str, where: str) -> None:
        """A bad row says nothing of the others, and is left for whoever reads it."""
        state = self._files.setdefault(file, _File())
        self._added += 1
        try:
            row = as_row(row)
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes.setdefault(frozenset(key for key in row if not is_empty(row[key])), row)
            # After a few rows, a remote store is no longer asked whether a tag names a file.
            looking = (
                schema if self._added <= _FILE_LOOKUPS else replace(schema, decisions=Decisions(self._roles))
            )
            inspection = looking.inspect(row)
        except UnknownFormatError:
            state.unknown += [(schema, row)] * (not state.unknown)
            return
        except LoadstoneError:
            state.is_known |= isinstance(row, Mapping)
            return
        state.is_known = True
        self._note_roles(schema, row, inspection)
        for verdict in inspection.verdicts:
            self._note(_Example(verdict, schema, row, where), inspection)
        if inspection.reader.offered:
            self._try_template(schema, row, where, inspection)

    def _note_roles(self, schema: Schema, row: Mapping[str, Any], inspection: Inspection) -> None:
        reader, roles = inspection.reader, {}
        unread = {each.name for each in reader.unread if each.place != "held back"}
        origins = {old: new for new, old in reader.origins.items()}
        for key in (*map(str, row), *origins, *schema.columns.names):
            if (
                key in unread
                or (key in row and is_empty(row[key]))
                or any(n.startswith(f"{key}.") for n in origins)
            ):
                continue
            name = schema.columns.names.get(key) or origins.get(key, key)
            unnamed = "media" if names_files(key) else "read"
            roles[key] = STANDARD_NAME.get(name) or (name if name != key else unnamed)
            if key in row and name in STANDARD_NAME and roles[key] in _ALWAYS_READ:
                self._longest[key] = _READ
        roles |= {name: role for name, role in reader.roles.items() if name}
        self._roles |= roles if len(self._roles) < _MOST_COLUMNS else {}
        kinds = {verdict.column: verdict.kind for verdict in inspection.verdicts}
        for name in inspection.ignored if len(self._roles) < _MOST_COLUMNS else ():
            if name not in self._roles or (kinds.get(name) == TAG and self._roles[name] in _ROLES.values()):
                self._roles[name] = _ROLES.get(kinds.get(name, ""), "ignored")
        for name in schema.keep:
            self._roles[name] = f"{roles[name]}, kept" if name in roles else "kept"

    def _note(self, example: _Example, inspection: Inspection) -> None:
        column, path, kind, value = example.verdict[:4]
        if kind not in HARMLESS:
            self._found(example, kind)
        elif kind == LISTED and len(tags := self._listed.setdefault(column, set())) <= MOST_TAGS:
            tags.add(value)
            if len(tags) > MOST_TAGS:
                self._found(example, TEXT)
        elif kind == WRAPPED and value and len(seen := self._wrappers.setdefault(path, {})) <= MOST_TAGS:
            texts = (
                text for turns in inspection.reader.sides.values() for turn in turns for text in turn.texts
            )
            seen.setdefault(value, (set(), example))[0].add(hash(tuple(texts)))
        elif kind == TAG and "[]" not in path and (path in self._splits or len(self._splits) < _MOST_COLUMNS):
            # Another tag shows that the column is no split, unless its name says so: COCO has a "restval".
            side = split_named(value)
            if side or "split" not in words_of(path):
                self._splits.setdefault(path, {}).setdefault(side, example)

    def _found(self, example: _Example, kind: str) -> None:
        verdict = example.verdict._replace(kind=kind)
        if len(self._content) < _MOST_COLUMNS:
            key = verdict.column, verdict.path if verdict.target else "", verdict.target
            self._content.setdefault(key, replace(example, verdict=verdict))

    def _try_template(
        self, schema: Schema, row: Mapping[str, Any], where: str, inspection: Inspection
    ) -> None:
        """A template may read a variable or a key, and still not write its text."""
        names = [name for name, _ in inspection.reader.offered if self._offers[name] < 2]
        try:
            if names and (offered := schema.parse(row).offered):
                self._offers.update({name for name, _ in offered})
                plans_of(schema.read(row), self._processor)
        except UnreadValueError as error:
            for name, text in error.lost:
                self._found(_Example(Verdict(name, name, TEXT, text), schema, row, where), TEXT)
        except LoadstoneError:
            return

    def check_format(self) -> None:
        """Raises if a file has no row that could be a chat."""
        for name, state in self._files.items():
            if state.unknown and not state.is_known:
                schema, row = state.unknown[0]
                rows = advice.Rows([row], list(self._shapes.values()))
                raise UnknownFormatError(f"{name}: its first row {advice.for_unknown_format(schema, rows)}")

    def check(self) -> None:
        """Raises one error for all the content that the rows so far would lose, or for a mix of splits."""
        for seen in self._wrappers.values():
            for chats, example in seen.values():
                # Words are fixed only if they stand around several conversations.
                if len(chats) < 2 or len(seen) > MOST_TAGS:
                    self._found(example, TEXT)
        source = next(iter(self._files), "") + f" and {len(self._files) - 1} more" * (len(self._files) > 1)
        # This goes first, since its fix is to make other files.
        for path, sides in self._splits.items():
            if len(sides) > 1 and None not in sides:
                names = [each.verdict.value for each in sides.values()]
                raise RowError(f"{source}: {advice.for_mixed_splits(sides['train'].schema, path, names)}")
        if examples := list(self._content.values()):
            shown = {id(each.row): each.row for each in examples if each.schema is examples[0].schema}
            rows = advice.Rows(list(shown.values()), list(self._shapes.values()))
            findings, places = [each.verdict for each in examples], [each.where for each in examples]
            message = advice.for_unread(
                replace(examples[0].schema, decisions=self.decisions), findings, rows, places
            )
            raise UnreadValueError(f"{source}: {message}")

    @property
    def decisions(self) -> Decisions:
        wrappers = {
            path: [words for words, (chats, _) in seen.items() if len(chats) > 1 and len(seen) <= MOST_TAGS]
            for path, seen in self._wrappers.items()
        }
        splits = {
            path: "train" if "train" in sides else "held out"
            for path, sides in self._splits.items()
            if None not in sides
        }
        lists = [column for column, tags in self._listed.items() if len(tags) > MOST_TAGS]
        return Decisions(self._roles | {key[0]: LOST for key in self._content}, wrappers, splits, lists)

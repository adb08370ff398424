"""How the rows of a source are read. The collator, the datasets, `check` and `prepare` all go through it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol, get_args

from loadstone.arguments import check_choice, flag
from loadstone.chat.errors import RowError, UnknownFormatError, UnreadValueError
from loadstone.chat.messages import advice
from loadstone.chat.messages.accounting import (
    HARMLESS,
    LISTED,
    TAG,
    TEXT,
    WRAPPED,
    Auditor,
    Verdict,
    is_prose,
    plain_verdict,
    texts_within,
)
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.parser import MEDIA_KEYS
from loadstone.chat.messages.row_formats.column_names import meaning_of
from loadstone.chat.messages.row_formats.columns import EVERY_COLUMN, Columns
from loadstone.chat.messages.row_formats.references import PART_REFERENCE
from loadstone.chat.messages.row_reader import RowReader, TemplateInputs
from loadstone.chat.messages.row_values import Unread, as_list, describe_value, is_empty, value_at, without
from loadstone.chat.messages.rows import Conversation, Task
from loadstone.chat.modalities import AUDIO, IMAGE, Medium
from loadstone.errors import LoadstoneError, UsageError
from loadstone.io.locations import Location
from loadstone.rows.shard_sets import splits_named

_MODEL_INPUTS = ("input_ids", "labels", "attention_mask", "position_ids", "pixel_values")
_LOOKED_UP = re.compile(r"""[\w\])](?:\.(?!get\()|\[["']|\.get\(["'])(\w+)""")
# The renderer sets these itself.
_OWN_VARIABLES = re.compile(r"messages|tools|add_generation_prompt|strip_final_eos|\w+_token")
LOST = "would be lost"
"""The role of a column for which a dataset is refused."""
_LONGEST_WRAPPER = 50


class _Processor(Protocol):
    @property
    def chat_template(self) -> str: ...
    @property
    def template_inputs(self) -> frozenset[str]: ...
    @property
    def options(self) -> dict[str, Any]: ...


@lru_cache(maxsize=256)
def _split_named(tag: str) -> str | None:
    # A year marks the folder that a picture came from, as in COCO's "val2014".
    names = () if re.search(r"[\d./]", tag) else splits_named(tag)
    return None if len(names) != 1 else "train" if "train" in names else "held out"


def split_named(tag: Any) -> str | None:
    """Whether a tag is the name of the "train" split, or of one that is "held out"."""
    return _split_named(tag) if isinstance(tag, str) else None


@dataclass(frozen=True)
class Decisions:
    """What a survey of a source has found. It is JSON data, and never changes a row's sample."""

    roles: dict[str, str] = field(default_factory=dict)
    """What each column is, in a few words."""
    wrappers: dict[str, list[str]] = field(default_factory=dict)
    """For a column that repeats the conversation, the fixed words around it."""
    splits: dict[str, str] = field(default_factory=dict)
    """For a column that names a split, the one that it names."""
    lists: list[str] = field(default_factory=list)
    """The columns whose lists hold too many different texts to be tags."""


class Inspection(NamedTuple):
    reader: RowReader
    verdicts: list[Verdict]
    ignored: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The role of each column."""

    root: MediaRoot = field(default_factory=lambda: MediaRoot(Location.of("")))
    columns: Columns = field(default_factory=Columns)
    keep: tuple[str, ...] = ()
    task: Task = "sft"
    train: bool = True
    plain_text: bool = False
    template: TemplateInputs = field(default_factory=TemplateInputs)
    decisions: Decisions | None = None
    """Without them, each row is judged by itself."""

    @staticmethod
    def of(
        processor: _Processor,
        *,
        task: Task = "sft",
        train: bool = True,
        columns: Mapping[str, str | None] | None = None,
        keep: Iterable[str] = (),
        plain_text: bool = False,
    ) -> "Schema":
        """Check the caller's options."""
        check_choice("task", task, get_args(Task))
        if task == "preference" and not train:
            raise UsageError('task="preference" labels both answers. For prompts alone, pass task="prompt".')
        template = TemplateInputs(
            frozenset(name for name in processor.template_inputs if not _OWN_VARIABLES.fullmatch(name)),
            frozenset(_LOOKED_UP.findall(processor.chat_template)),
            processor.options["template_variables"],
        )
        return Schema(
            columns=Columns().changed(columns),
            keep=_checked_keep(keep),
            task=task,
            train=bool(train) and task != "prompt",
            plain_text=flag("plain_text", plain_text),
            template=template,
        )

    def read(self, row: Any) -> Conversation:
        """The row's conversation, with its media ready for the processor."""
        conversation = self.parse(row)
        if not conversation.media:
            return conversation
        # Each once, since a remote one is fetched.
        found = {named: self.root.resolve(*named) for named in dict.fromkeys(conversation.named_media())}

        def resolved(medium: Medium) -> Any:
            if isinstance(medium.source, list):
                return [found[frame, IMAGE] if isinstance(frame, str) else frame for frame in medium.source]
            return found[medium.source, medium.modality] if isinstance(medium.source, str) else medium.source

        return conversation.with_sources(resolved) if found else conversation

    def parse(self, row: Any, *, check: bool = True) -> Conversation:
        """The row's conversation, with its media as the row names them.

        Without `check`, nobody asks what the values are that it leaves out.
        """
        if isinstance(row, Conversation):  # A view has parsed it.
            return row
        row = as_row(row)
        try:
            reader, verdicts, ignored = self.inspect(row, check=check)
        except UnknownFormatError:
            raise UnknownFormatError(
                f"the row {advice.for_unknown_format(self, advice.Rows([row]))}"
            ) from None
        if verdicts and (found := self.content_among(verdicts)):
            if self.decisions and all(self.decisions.roles.get(each.column) == LOST for each in found):
                # The survey has tried its advice already, which takes far longer than reading a row.
                raise UnreadValueError(f"{advice.listing(found)} The report's refusal has the fix.")
            raise UnreadValueError(advice.for_unread(self, found, advice.Rows([row])))
        if reader.lost_place:
            raise reader.lost_place
        kept = {name: value_at(row, name) for name in self.keep}
        offered = self._offered(reader) if reader.offered else ()
        return Conversation(
            reader.sides, self.train, reader.tools, reader.options, kept, ignored, reader.reference, offered
        )

    def inspect(self, row: Mapping[str, Any], *, check: bool = True) -> Inspection:
        """Read a row, and say what each value is that the caller has not named and nothing has read."""
        reader = RowReader(self.task, self.train, self.plain_text, self.template)
        try:
            reader.read(row, self.columns)
            return (
                Inspection(reader, *self._judged(reader))
                if check and reader.unread
                else Inspection(reader, [], ())
            )
        except RecursionError as error:
            raise RowError("the row is nested too deeply. Fix or remove it.") from error

    def _judged(self, reader: RowReader) -> tuple[list[Verdict], tuple[str, ...]]:
        verdicts: list[Verdict] = []
        ignored: dict[str, None] = {}
        auditor, dismissed = None, self.columns.dismissed
        for each in reader.unread:
            name, value, place, _ = each
            if is_empty(value) or place == "held back" or (self.keep and _is_named(name, self._kept)):
                continue
            ignored[name] = None
            is_unused = place == "other task" or (name == PART_REFERENCE and not self.train)
            if (
                is_unused
                or (place == "unlisted" and name not in MEDIA_KEYS)
                or (dismissed and _is_named(name, dismissed))
            ):
                continue
            if verdict := plain_verdict(each):
                verdicts.append(verdict)
                continue
            auditor = auditor or self._auditor(reader)
            # A request for each row would cost more than reading the rows, and the survey has looked.
            is_surveyed = self.decisions is not None and name in self.decisions.roles
            auditor.looks_for_files = not (is_surveyed and self.root.folder.has_latency)
            found = auditor.verdicts(self._without_kept(each) if self.keep else each)
            # A tag may still name a split.
            verdicts += [own for own in found if own.kind == TAG] if EVERY_COLUMN in dismissed else found
        return verdicts, tuple(ignored)

    def _auditor(self, reader: RowReader) -> Auditor:
        messages = [message for own in reader.sides.values() for message in own]
        held_back = [each.value for each in reader.unread if each.place == "held back"]
        others = [reader.tools, reader.offered, held_back]
        auditor = Auditor(messages, others, reader.reference, self.root, train=self.train)
        auditor.has_rate = any(AUDIO.options.get(each.name) == "sampling_rate" for each in reader.unread)
        auditor.has_choices = any(meaning_of(each.name).is_choice for each in reader.unread)
        return auditor

    @cached_property
    def _kept(self) -> frozenset[str]:
        return frozenset(self.keep)

    def _without_kept(self, unread: Unread) -> Unread:
        record = {unread.name: unread.value}
        for name in self.keep:
            record = without(record, name)
        return unread._replace(value=record[unread.name])

    def content_among(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        found, splits = [], self.decisions.splits if self.decisions else {}
        for verdict in verdicts:
            if verdict.kind not in HARMLESS:
                found.append(verdict)
            elif (verdict.kind == WRAPPED and not self._is_fixed(verdict)) or (
                verdict.kind == LISTED and self.decisions and verdict.column in self.decisions.lists
            ):
                found.append(verdict._replace(kind=TEXT))
            elif (split := splits.get(verdict.path)) and split_named(verdict.value) not in (None, split):
                raise RowError(advice.for_mixed_splits(self, verdict.path, (split, verdict.value)))
        return found

    def _is_fixed(self, wrapped: Verdict) -> bool:
        if not wrapped.value:
            return True
        if self.decisions is None:
            return wrapped.has_question and len(wrapped.value.split()) <= _LONGEST_WRAPPER
        return wrapped.value in self.decisions.wrappers.get(wrapped.path, ())

    def _offered(self, reader: RowReader) -> tuple[tuple[str, str], ...]:
        named = self._kept | self.columns.dismissed
        return tuple(
            (name, text)
            for name, value in reader.offered
            if not (EVERY_COLUMN in named or _is_named(name, named))
            for text in texts_within(value)
            if is_prose(text)
        )

    def findings_with(self, mapping: Mapping[str, str | None], rows: advice.Rows) -> list[Verdict] | None:
        """The content that would be left unread with these further `columns`, or None if they do not fit."""
        found: list[Verdict] = []
        is_whole = True
        for at, row in enumerate((*rows.examples, *rows.others)):
            is_example = at < len(rows.examples)
            try:
                schema = replace(self, columns=self.columns.changed(mapping))
                reader, verdicts, _ = schema.inspect(row)
                found += schema.content_among(verdicts)
            except LoadstoneError:
                if is_example:
                    return None
                continue
            has_answer = any(message.role == "assistant" for own in reader.sides.values() for message in own)
            is_whole &= not is_example or (not reader.lost_place and (has_answer or not self.train))
        return found if is_whole or found else None


def as_row(row: Any) -> Mapping[str, Any]:
    if type(row) is dict or isinstance(row, Mapping):
        return row
    if isinstance(turns := as_list(row), list):
        return {"messages": turns}
    raise RowError(f"the row is {describe_value(row)}, not a JSON object. Fix or remove it.")


def _is_named(name: str, names: frozenset[str]) -> bool:
    """Naming a column covers the keys within it."""
    return bool(names) and (name in names or ("." in name and _is_named(name.rpartition(".")[0], names)))


def _checked_keep(keep: Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) or not isinstance(keep, Iterable) else tuple(keep)
    for name in names:
        if not isinstance(name, str):
            raise UsageError(f'keep must be a list of column names, such as ["id"], not {keep!r:.60}.')
        if name in _MODEL_INPUTS:
            raise UsageError(f'keep names "{name}", which is an input of the model. Rename that column.')
    return names

"""The one reader of rows. The collator, `ChatDataset`, `check` and `prepare` all go through it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from loadstone.arguments import check_choice
from loadstone.chat.messages.conversation import Message, media_of, parse_messages
from loadstone.chat.messages.errors import PlaceholderError, RowError
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.objects import has_tags_for
from loadstone.chat.messages.parts import Part, kind_named, medium_part, note_unknown_options, take_media
from loadstone.chat.messages.placeholders import has_tags, media_in, place_media, settle_tags, texts_of
from loadstone.chat.messages.row_formats.columns import ALIASES, Columns
from loadstone.chat.messages.row_formats.ignored import Inspector
from loadstone.chat.messages.row_formats.preferences import (
    SIDES,
    column_of,
    label_of,
    spell_out_sides,
    split_off_answer,
    take_sides,
)
from loadstone.chat.messages.row_formats.table import (
    ANSWER_COLUMNS,
    FORMATS,
    RowFormat,
    read_answer,
)
from loadstone.chat.messages.row_formats.tools import take_tools
from loadstone.chat.messages.row_formats.unknown_rows import unrecognised
from loadstone.chat.messages.turns import Turn, TurnReader, is_turn
from loadstone.chat.messages.values import (
    Ignored,
    Row,
    as_number,
    describe_value,
    is_empty,
    listed,
    parsed,
    without_nulls,
)
from loadstone.chat.modalities import IMAGE, Medium, Modality
from loadstone.errors import UsageError
from loadstone.io.locations import Location

Task = Literal["sft", "preference", "prompt"]
SAMPLE = "sample"

_TURN_KEYS = frozenset({"role", "content", "weight", "tool_calls", "reasoning_content"})
_MEDIA_KEYS = frozenset({"image", "images", "video", "videos"})
_MODEL_INPUTS = ("input_ids", "labels", "attention_mask", "position_ids", "pixel_values")
_TARSIER_SETTINGS = {
    "do_crop": "crop",
    "do_padding": "pad",
    "do_resize": "stretch",
    "max_pixels": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels_per_sample": "pixel_budget",
}


@dataclass(frozen=True)
class Conversation:
    """What a row holds. Each of its keys has gone into one of these fields."""

    sides: dict[str, list[Message]]
    """The turns, under `SAMPLE`. A preference row has them under "chosen", "rejected" or both."""
    train: bool = True
    tools: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """What the row sets of the processor's call options."""
    kept: dict[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    reference: Any = None
    """The answer that task="prompt" holds back."""

    @property
    def messages(self) -> list[Message]:
        """Those of the first side."""
        return next(iter(self.sides.values()))

    @property
    def media(self) -> list[Medium]:
        """Those of every side, in order."""
        return [medium for messages in self.sides.values() for medium in media_of(messages)]

    @property
    def keywords(self) -> dict[str, Any]:
        """For `processor(messages, **keywords)`."""
        return {**({"tools": self.tools} if self.tools else {}), **self.options}

    def arguments_of(self, side: str) -> dict[str, Any]:
        """Plain data for `processor(**arguments, train=train)`."""
        return {"messages": [message.as_dict() for message in self.sides[side]], **self.keywords}

    def with_sources(self, change: Callable[[Medium], Any]) -> "Conversation":
        """A copy in which each medium has the source `change(medium)`."""

        def changed(message: Message) -> Message:
            parts = (p if isinstance(p, str) else replace(p, source=change(p)) for p in message.parts)
            return replace(message, parts=tuple(parts)) if message.media else message

        sides = {side: list(map(changed, messages)) for side, messages in self.sides.items()}
        return replace(self, sides=sides)

    def named_media(self) -> Iterator[tuple[str, Modality]]:
        """Each path or URL, and what it names."""
        for medium in self.media:
            if isinstance(medium.source, str):
                yield medium.source, medium.modality
            elif isinstance(medium.source, list):
                yield from ((frame, IMAGE) for frame in medium.source if isinstance(frame, str))


def has_labels(task: Task, train: bool) -> bool:
    """Check the two options together."""
    check_choice("task", task, get_args(Task))
    if task == "preference" and not train:
        raise UsageError('task="preference" labels both answers. For prompts alone, pass task="prompt".')
    return bool(train) and task != "prompt"


def checked_keep(keep: Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) or not isinstance(keep, Iterable) else tuple(keep)
    for name in names:
        if not isinstance(name, str):
            raise UsageError(f'keep must be a list of column names, such as ["id"], not {keep!r:.60}.')
        if name in _MODEL_INPUTS:
            raise UsageError(f'keep names "{name}", which is an input of the model. Rename that column.')
    return names


@dataclass(frozen=True, kw_only=True)
class RowReader:
    root: MediaRoot = field(default_factory=lambda: MediaRoot(Location.of("")))
    columns: Columns = field(default_factory=Columns)
    keep: tuple[str, ...] = ()
    task: Task = "sft"
    train: bool = True
    plain_text: bool = False
    template: str = ""
    """The chat template, which may read further keys of a turn."""
    template_variables: Mapping[str, Any] | None = None
    """The processor's, which a row's own are added to."""

    def read(self, written: Any) -> Conversation:
        """The row's conversation, with its media ready for the processor."""
        conversation = self.parse(written)
        # Each once, since a remote one is fetched.
        found = {named: self.root.resolve(*named) for named in dict.fromkeys(conversation.named_media())}

        def resolved(medium: Medium) -> Any:
            if isinstance(medium.source, list):
                return [found[frame, IMAGE] if isinstance(frame, str) else frame for frame in medium.source]
            return found[medium.source, medium.modality] if isinstance(medium.source, str) else medium.source

        return conversation.with_sources(resolved) if found else conversation

    def parse(self, written: Any) -> Conversation:
        """The row's conversation, with its media as the row names them."""
        if not isinstance(written, Mapping):
            raise RowError(f"the row is {describe_value(written)}, not a JSON object. Mend or remove it.")
        try:
            return self._parse(written)
        except RecursionError as error:
            raise RowError("the row is nested too deeply. Mend or remove it.") from error

    def could_read(self, names: Iterable[str]) -> bool:
        """Whether a row with these columns has a format."""
        row = self.columns.apply(dict.fromkeys(names, True), [])
        has_sides = self.task != "sft" and column_of(row, "chosen") is not None
        return has_sides or any(form.columns_in(row) for form in self._formats)

    @cached_property
    def _formats(self) -> list[RowFormat]:
        return [
            f
            for f in FORMATS
            if (self.train or not f.only_to_train) and (self.plain_text or not f.only_plain)
        ]

    def _parse(self, written: Mapping[str, Any]) -> Conversation:
        """Each step removes from `row` what it reads, so that what is left in the end is ignored."""
        ignored: Ignored = []
        set_aside: Ignored = []
        row, reader = self.columns.apply(without_nulls(written), set_aside), TurnReader(ignored)
        sides, is_plain, reference = self._take_sides(row, reader, set_aside)
        options = self._take_options(row) | ({"plain_text": True} if is_plain else {})
        texts = [text for turns in sides.values() for text in _all_texts(turns)]
        if has_tags_for(row.get("objects"), [*texts, reference if isinstance(reference, str) else ""]):
            options["objects"] = row.pop("objects")
        own_media = {
            key: row.pop(f"rejected_{key}", None) for key in ("images", "videos") if "rejected" in sides
        }
        tools: list[Any] = []
        shared, unlisted = dict(row), list(set_aside)
        for at, (side, turns) in enumerate(sides.items()):
            # The second side reads the same columns as the first, apart from media of its own.
            own, aside = (_with_media(shared, own_media), unlisted) if at else (row, set_aside)
            _refuse_unsupported(own, turns)
            if not is_plain:
                tools = take_tools(own, turns, reader, self.template) or tools
                _take_system(own, turns, reader)
                if side == SAMPLE:
                    _take_reasoning(own, turns)
                self._take_media(own, turns, aside)
            self._note_inner_keys(turns, ignored)
        if len(sides) == 1:
            ignored += [(f"rejected_{key}", value) for key, value in own_media.items()]
        all_turns = [turn for own in sides.values() for turn in own]
        names = self._account(all_turns, [*row.items(), *ignored], set_aside, reference)
        kept = {name: written.get(name) for name in self.keep}
        typed = {side: parse_messages(turns) for side, turns in sides.items()}
        return Conversation(typed, self.train, tools, options, kept, names, reference)

    def _take_sides(
        self, row: Row, reader: TurnReader, set_aside: Ignored
    ) -> tuple[dict[str, list[Turn]], bool, Any]:
        """The turns that the task takes, whether they are plain text, and the reference."""
        if self.task != "sft":
            spell_out_sides(row, plain_text=self.plain_text)
        chosen = None if self.task == "sft" else column_of(row, "chosen")
        turns, is_plain = self._take_turns(row, reader, beside_chosen=chosen is not None)
        if not (turns or chosen):
            raise unrecognised(row | dict(set_aside), self.columns)
        if self.task == "preference":
            is_plain = is_plain and all(isinstance(row.get(side, ""), str) for side in SIDES)
            return take_sides(row, turns, reader), is_plain, None
        if self.task == "sft":
            if self.train:
                _refuse_weight_of_0(row)
            _refuse_preferences(row, turns)
            return {SAMPLE: turns}, is_plain, None
        prompt, reference = _hold_back_answer(row, turns, reader)
        return {SAMPLE: prompt}, is_plain, reference

    def _take_turns(self, row: Row, reader: TurnReader, *, beside_chosen: bool) -> tuple[list[Turn], bool]:
        for form in self._formats:
            if not (beside_chosen and form.only_to_train) and (found := form.columns_in(row)):
                is_text = found[0] in ("prompt", "text") and all(isinstance(row[name], str) for name in found)
                if turns := form.read(reader, row, *found):
                    return turns, self.plain_text and is_text
                if not beside_chosen:
                    raise RowError(f'the row has no turns under "{found[0]}". Add some, or remove the row.')
        return [], False

    def _take_media(self, row: Row, turns: list[Turn], set_aside: Ignored) -> None:
        had_no_media = all(is_empty(row.get(key)) for key in _MEDIA_KEYS)
        try:
            _take_media(row, turns, set_aside)
        except PlaceholderError:
            # The medium that a placeholder lacks may lie under another key, which is the better hint.
            if had_no_media:
                self._account([turn | {"content": ""} for turn in turns], [], [*row.items(), *set_aside])
            raise

    def _take_options(self, row: Row) -> dict[str, Any]:
        options = {}
        for key, value in _take_object(row, "image_processing_config").items():
            if key in _TARSIER_SETTINGS:
                options[_TARSIER_SETTINGS[key]] = value
            elif value:
                raise RowError(f'"{key:.40}" in "image_processing_config" is not supported. Remove it.')
        variables = _take_object(row, "chat_template_kwargs")
        if "tools" in variables:
            row["tools"] = listed(row.get("tools"), '"tools"') + listed(variables.pop("tools"), '"tools"')
        if variables:
            options["template_variables"] = {**(self.template_variables or {}), **variables}
        return options

    def _note_inner_keys(self, turns: list[Turn], ignored: Ignored) -> None:
        for turn in turns:
            for key in [key for key in turn if key not in _TURN_KEYS]:
                if not any(f"{mark}{key}" in self.template for mark in ".'\""):
                    ignored.append((f"messages[].{key}", turn[key]))
        for part in media_in(turns):
            note_unknown_options(part, ignored)

    def _account(
        self, turns: list[Turn], ignored: Ignored, set_aside: Ignored, reference: Any = None
    ) -> tuple[str, ...]:
        """The names of the ignored keys. Where columns are mapped, the caller has chosen the answer."""
        names: dict[str, None] = {}
        inspector = Inspector(turns, self.root, reference) if ignored or set_aside else None
        for pairs, texts in ((ignored, self.columns.only is None), (set_aside, False)):
            for key, value in pairs:
                if inspector and key not in self.keep and not is_empty(value):
                    names[str(key)] = None
                    if key not in self.columns.dismissed:
                        inspector.refuse(str(key), value, questions=texts, answers=texts and self.train)
        return tuple(names)


def _with_media(row: Row, media: Row) -> Row:
    own = {key: value for key, value in media.items() if not is_empty(value)}
    return {key: value for key, value in row.items() if f"{key}s" not in own} | own


def _hold_back_answer(row: Row, turns: list[Turn], reader: TurnReader) -> tuple[list[Turn], Any]:
    """The prompt, and the last answer: its text, its turn if it calls a tool, or the value of its column."""
    if chosen := column_of(row, "chosen"):
        answer = read_answer(reader, row.pop(chosen), chosen)
        turns = answer if answer[0]["role"] in ("system", "user") else split_off_answer(turns)[0] + answer
    prompt, answer = split_off_answer(turns)
    if not prompt:
        raise RowError("the row has an answer and no prompt. Add one, or remove the row.")
    if label_of(row) is False:
        return prompt, None
    column = next((key for key in (*ANSWER_COLUMNS, "ground_truth") if not is_empty(row.get(key))), "")
    if column and answer and answer[-1].get("weight") == 0:
        raise RowError(
            f'the prompt ends with the start of an answer, which would take the place of "{column}" as the '
            f'reference. Remove that turn, or to continue it pass train=False and keep=["{column}"].'
        )
    if answer:
        has_calls = any("tool_calls" in turn for turn in answer)
        return prompt, answer[-1] if has_calls else "\n".join("".join(texts_of(turn)) for turn in answer)
    value = row.pop(column, None)
    if isinstance(value, list) and any(map(is_turn, value)):
        return _hold_back_answer(row, prompt + reader.turns(value, "the answer"), reader)
    return prompt, value


def _take_first(row: Row, name: str) -> Any:
    """Remove and give the first of a column's aliases that is filled."""
    return next((row.pop(key) for key in ALIASES[name] if not is_empty(row.get(key))), None)


def _take_object(row: Row, name: str) -> Row:
    value = _take_first(row, name)
    value = {} if value is None else parsed(value, f'"{name}"')
    if not isinstance(value, Mapping):
        raise RowError(f'"{name}" is {describe_value(value)}, not an object. Mend the row.')
    return without_nulls(value)


def _all_texts(turns: list[Turn]) -> Iterator[str]:
    for turn in turns:
        yield from (*texts_of(turn), turn.get("reasoning_content", ""), repr(turn.get("tool_calls")))


def _take_system(row: Row, turns: list[Turn], reader: TurnReader) -> None:
    """As in LLaMA-Factory, a system turn wins over the column."""
    if not any(turn["role"] == "system" for turn in turns) and (system := _take_first(row, "system")):
        turns.insert(0, {"role": "system", "content": reader.content(system)})


def _take_reasoning(row: Row, turns: list[Turn]) -> None:
    key, last = next((key for key in ALIASES["reasoning"] if row.get(key)), ""), turns[-1]
    if isinstance(row.get(key), str) and last["role"] == "assistant" and "reasoning_content" not in last:
        thought = row.pop(key)
        if not any(thought.strip() in text for text in texts_of(last)):
            last["reasoning_content"] = thought


def _take_media(row: Row, turns: list[Turn], set_aside: Ignored) -> None:
    for turn in turns:
        if not _MEDIA_KEYS.isdisjoint(turn):  # Ollama's turns have their own
            place_media([turn], take_media(turn, "image"), take_media(turn, "video"))
    # A column that dataset_info.json does not list is read all the same if the text has places for it.
    for key, value in list(set_aside):
        if key in _MEDIA_KEYS and _MEDIA_KEYS.isdisjoint(row) and has_tags(turns, key.removesuffix("s")):
            row[key] = value
            set_aside[:] = [pair for pair in set_aside if pair[0] != key]
    media = take_media(row, "image") + take_media(row, "video")
    if not media and not any(part["type"] in part for part in media_in(turns)):
        media = _take_file_names(row)
    place_media(turns, *([part for part in media if part["type"] == kind] for kind in ("image", "video")))
    settle_tags(turns)


def _take_file_names(row: Row) -> list[Part]:
    """The columns in which an image folder or a video folder of datasets names its files."""
    media = []
    for key in [key for key in row if str(key).endswith(("file_name", "file_names"))]:
        names = row[key] if isinstance(row[key], list) else [row[key]]
        kinds = [kind_named(name) if isinstance(name, str) else None for name in names]
        if all(kind in ("image", "video") for kind in kinds):
            media += [medium_part(str(kind), name) for kind, name in zip(kinds, names, strict=True)]
            del row[key]
    return media


def _refuse_unsupported(row: Row, turns: list[Turn]) -> None:
    if _take_first(row, "audios") is not None:
        raise RowError("the row has audio, which no supported model takes. Remove it.")


def _refuse_weight_of_0(row: Row) -> None:
    for key in ("weight", "loss", "loss_scale", "loss_weight", "sample_weight"):
        if isinstance(weight := as_number(row.get(key)), int | float) and weight == 0:
            raise RowError(
                f'the row has the "{key}" {describe_value(weight)}, and would be learned all the same. '
                "Remove the row, or if it means something else, "
                f'pass columns={{"{key}": None}} (--column {key}=).'
            )


def _refuse_preferences(row: Row, turns: list[Turn]) -> None:
    """Read as plain chats, these rows would teach the wrong answer."""
    if column_of(row, "chosen") and turns[-1]["role"] != "assistant":
        raise RowError('the answer is under "chosen". For preference data, pass task="preference".')
    if label_of(row) is False:
        key = column_of(row, "label")
        raise RowError(
            f'the row has "{key}": false, which in KTO data marks an answer to avoid. '
            'Pass task="preference", or if it means something else, '
            f'columns={{"{key}": None}} (--column {key}=).'
        )

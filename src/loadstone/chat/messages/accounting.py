"""Tell whether a value that is not read could be content, which the model would then never see.

Shape decides: prose, bytes, arrays, records of turns and paths of files are content, and numbers, ids and
short tags are not. A name only adds to that, where the reader knows it in another place.
"""

import datetime
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from numbers import Number
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from loadstone.chat.messages.conversation import Message, media_of
from loadstone.chat.messages.marks import is_mark
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.parser import is_turn
from loadstone.chat.messages.parts import kind_of_bytes, kind_of_text
from loadstone.chat.messages.row_formats.column_names import Meaning, is_spelling_of, meaning_of
from loadstone.chat.messages.row_formats.table import choice_in
from loadstone.chat.messages.row_values import (
    ClassIndex,
    Unread,
    as_list,
    as_number,
    is_empty,
    leaves_of,
    same,
)
from loadstone.chat.messages.tools import function_of
from loadstone.chat.modalities import AUDIO, MODALITIES, Medium, kind_named
from loadstone.io.urls import scheme_of

MOST_TAGS = 4
"""A list with more distinct texts than this is content."""
_FEWEST_WORDS, _LONGEST_TAG = 5, 100
_LONGEST_PATH, _LONGEST_HASH, _LARGEST_ARRAY, _LONGEST_LIST, _DEEPEST = 4096, 32, 64, 8000, 32
# Chinese, Japanese, Thai and their neighbours have no spaces.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")
_SENTENCE = re.compile(rf"(?:\S+\s+){{2,}}[a-z]+[.?!]|[{_UNSPACED}]{{3,}}[\u3002\uff1f\uff01]")
_PLACEHOLDER = re.compile(rf"<(?:{'|'.join(MODALITIES)})>")
_MARKED_ANSWER = re.compile(r"<(think|thinking|reasoning|answer)>\s*[^<\s]|\S\s*</think>|\\boxed\{[^}]")
_FILE_NAME = re.compile(r"[^\n\0]*(?:\w\.\w{1,8}|[/\\][^\n\0/\\]+)")
_VERSION = re.compile(r"[A-Za-z][A-Za-z.-]*[\d_][\w.-]*")  # of a prompt, such as "v2"
_PLAIN_TAG = re.compile(r"[\w-]{1,50}(?: [\w-]{1,15}){0,3}|[0-9a-f]{1,100}", re.ASCII)
_TIME = re.compile(r"\d+(?::\d\d)*(?:\.\d+)?")
_SMALLEST_SIDE = 64
_STARTS, _ENDS = frozenset({"start", "start_frame"}), frozenset({"end", "end_frame"})
_SPAN_OPTIONS = _STARTS | _ENDS | {"duration"}
_SCALARS = (Number, np.generic, datetime.date, datetime.time, datetime.timedelta, UUID, Enum)


class Verdict(NamedTuple):
    """What one value within an unread key is."""

    column: str
    """The key to name in `columns`."""
    path: str
    """Where the value lies, as in "documents[].text"."""
    kind: str
    """One of `HARMLESS`, or else the words for an error, such as "an image"."""
    value: Any
    target: str | None = None
    """The standard column that could read it, where its name or its type tells."""
    has_question: bool = False
    """Whether a wrapped copy holds the question. A passage often holds the answer alone."""


NUMBER, TAG, COPY, LISTED, WRAPPED = "number", "tag", "copy", "listed tag", "wrapped copy"
HARMLESS = frozenset({NUMBER, TAG, COPY, LISTED, WRAPPED})
"""The last two depend on the other rows. The value of a wrapped copy is the words around the conversation."""
TEXT, TURNS, CHOICES, MARK = "text", "turns", "choices", "a mask or weight"
SPANS = {f"a span of the {name}": name for name, each in MODALITIES.items() if "start" in each.options}
"""The kinds of a value that may choose a span and cannot be mapped as it is, each with its medium."""
_MEDIA_NOUNS = {"image": "an image", "video": "a video", "audio": "audio"}


def is_prose(text: str) -> bool:
    if len(text) > _LONGEST_TAG:
        return True
    unspaced = 0 if text.isascii() else len(_UNSPACED_LETTER.findall(text))
    spaced = _UNSPACED_LETTER.sub(" ", text) if unspaced else text
    words = (
        sum(1 for word in spaced.split() if _WORD.search(word)) if unspaced or len(text.split()) > 2 else 0
    )
    return words + unspaced / 2 >= _FEWEST_WORDS or bool(
        words + unspaced > 2 and _SENTENCE.fullmatch(text.strip())
    )


def as_words(text: str) -> str:
    """Whole words between spaces, so that the answer "B" is not found in "A bus"."""
    return f" {' '.join(_WORD.findall(_PLACEHOLDER.sub(' ', text).casefold()))} "


def _lines_of(texts: Iterable[str]) -> Iterator[str]:
    return filter(str.strip, (as_words(line) for text in texts for line in text.splitlines()))


def texts_within(value: Any) -> Iterator[str]:
    return (leaf for leaf in leaves_of(value) if isinstance(leaf, str))


@lru_cache(maxsize=4096)
def _is_text_option(key: str) -> bool:
    return any(modality.options.get(key) in ("start", "end", "sampler") for modality in MODALITIES.values())


def _seconds_in(time: str) -> float:
    return sum(float(part) * 60.0**at for at, part in enumerate(reversed(time.split(":")[-3:])))


def _lacks_end(medium: Medium) -> bool:
    return not _STARTS.isdisjoint(medium.options) and _ENDS.isdisjoint(medium.options)


def _json_in(text: str) -> Any:
    try:
        return json.loads(text) if text[0] in "[{" else None
    except (ValueError, RecursionError):
        return None


def plain_verdict(unread: Unread) -> Verdict | None:
    """For a number, an id or a tag under a name that says nothing, which needs no look at the row."""
    name, value, _, known_as = unread
    if not meaning_of((known_as or name).rpartition(".")[2]).is_plain:
        return None
    if type(value) is str:
        return Verdict(name, name, TAG, value) if _PLAIN_TAG.fullmatch(value) else None
    return Verdict(name, name, NUMBER, value) if type(value) in (int, float, bool) else None


class Auditor:
    """Compares the unread values of a row with what was read from it."""

    def __init__(
        self, messages: Sequence[Message], others: Any, reference: Any, root: MediaRoot, *, train: bool
    ) -> None:
        """`others` holds all else that the row gives the model, such as its tools."""
        self.messages, self.others, self.reference, self.root, self.train = (
            messages,
            others,
            reference,
            root,
            train,
        )
        self.media = media_of(messages)
        self.has_rate = False
        """Whether a sampling rate lies nearby, which makes sound of a list of numbers."""
        self.has_choices = False
        """Whether a column lists choices. A number is then more likely an answer's index than the answer."""
        self.looks_for_files = True

    @cached_property
    def _texts(self) -> list[str]:
        calls = (function_of(call) for each in self.messages for call in each.tool_calls)
        turns: list[Any] = [[each.reasoning, each.texts] for each in self.messages]
        turns += [[call.get("name"), call.get("arguments")] for call in calls]
        reference = str(self.reference) if isinstance(self.reference, Number) else self.reference
        return list(filter(None, texts_within([turns, self.others, reference])))

    @cached_property
    def _words(self) -> str:
        return as_words(" ".join(self._texts))

    @cached_property
    def _asked(self) -> str:
        return as_words(
            " ".join(text for each in self.messages if each.role != "assistant" for text in each.texts)
        )

    @cached_property
    def _answers(self) -> str:
        answers = (each for each in self.messages if each.role == "assistant")
        return as_words(" ".join(text for each in answers for text in (each.reasoning, *each.texts)))

    @cached_property
    def _choice(self) -> str:
        """The letter or digit that the answer is, if it is no more."""
        last = self.messages[-1]
        said = "".join(last.texts) if last.role == "assistant" and self.reference is None else self.reference
        return choice_in(said)

    def _target_of_choices(self) -> str | None:
        """Lines in the question cannot explain a number as the answer, since datasets count from 0 or 1."""
        return None if self.train and self._choice.isdigit() else "input"

    @cached_property
    def _sources(self) -> list[Any]:
        return [each for m in self.media for each in (m.source if isinstance(m.source, list) else [m.source])]

    def verdicts(self, unread: Unread) -> list[Verdict]:
        found: list[Verdict] = []
        self._unread, self._found = unread, found
        self._judge(unread.name, (unread.known_as or unread.name).rpartition(".")[2], unread.value, 0)
        listed = {each.value for each in found if each.kind == LISTED}
        if len(listed) > MOST_TAGS:
            found.append(Verdict(unread.name, unread.name, TEXT, unread.value))
        return found

    def _add(self, path: str, kind: str, value: Any, target: str | None = None) -> None:
        self._found.append(Verdict(self._unread.name, path, kind, value, target))

    def _judge(self, path: str, key: str, value: Any, depth: int) -> None:
        value, meaning = as_list(value), meaning_of(key)
        if is_empty(value):
            return
        if meaning.is_telling and (found := self._by_name(key, meaning, value, depth)):
            self._add(path, found[0], value, found[1])
        elif isinstance(value, str | os.PathLike):
            self._judge_text(path, key, meaning, os.fspath(value), depth)
        elif isinstance(value, _SCALARS):
            self._add(path, NUMBER, value)
        elif depth > _DEEPEST:
            self._add(path, "deeply nested records", None)
        elif isinstance(value, Mapping):
            self._judge_record(path, key, value, depth)
        elif isinstance(value, list):
            self._judge_list(path, key, value, depth)
        elif any(same(value, source) for source in self._sources):
            self._add(path, COPY, None)
        else:
            self._judge_object(path, value)

    def _by_name(self, key: str, meaning: Meaning, value: Any, depth: int) -> tuple[str, str | None] | None:
        """The kind and the target of a value that only its name shows to be content."""
        place = self._unread.place
        if meaning.is_mark and self.train and is_mark(key, value, in_answer=place == "answer"):
            return MARK, None
        if (
            meaning.column == "label"
            and self.train
            and not depth
            and place == "column"
            and as_number(value) is False
        ):
            return 'KTO\'s mark of an answer to avoid, which needs task="preference"', None
        if meaning.is_choice and self._lacks_choices(key, value):
            return CHOICES, self._target_of_choices()
        for medium in self.media if meaning.options else ():
            option, setting = meaning.options.get(medium.kind), as_number(value)
            is_set = setting is True if option == "audio" else setting is not False
            is_tag = isinstance(setting, str) and not (_is_text_option(key) or ":" in setting)
            is_stack = (
                str(medium.source).lower().endswith((".tif", ".tiff"))
                if isinstance(medium.source, str)
                else False
            )
            if (
                not option
                or not is_set
                or is_tag
                or isinstance(setting, Mapping)
                or ("page" in option and not is_stack)
                or (option == "duration" and not _lacks_end(medium))
            ):
                continue
            if not same(setting, medium.options.get(option)):
                if option in _SPAN_OPTIONS and not is_spelling_of(option, key, medium.modality):
                    return f"a span of the {medium.kind}", None
                # Tools differ on whether pages count from 0.
                return (
                    f"an option of the {medium.kind}",
                    None if "page" in option else f"{medium.kind}.{option}",
                )
        is_unanswered = self.train and self.messages[-1].role != "assistant"
        if meaning.column == "response" and is_unanswered and type(value) in (int, float, ClassIndex):
            return "an answer", None if self.has_choices else "response"
        return None

    def _lacks_choices(self, key: str, value: Any) -> bool:
        value = _json_in(value) or value if isinstance(value, str) else value
        items = list(value.values()) if isinstance(value, Mapping) else value
        if isinstance(items, list):
            # Settings such as {"temperature": 0} are no choices.
            is_settings = isinstance(value, Mapping) and any(len(str(name)) > 1 for name in value)
            if len(items) < 2 or (is_settings and not self._choice):
                return False
        elif not (self._choice or (len(key) == 1 and key.isupper() and isinstance(value, str))):
            return False
        texts = [*texts_within(items)] or [
            str(item) for item in (items if isinstance(items, list) else [items])
        ]
        return not all(as_words(text) in self._asked for text in texts if as_words(text).strip())

    def _judge_record(self, path: str, key: str, record: Mapping[str, Any], depth: int) -> None:
        function = function_of(record)
        is_tool = isinstance(function.get("name"), str) and any(
            meaning_of(str(name)).is_arguments and value is not None for name, value in function.items()
        )
        if is_tool and as_words(function["name"]) not in self._words:
            self._add(path, "a tool or a call of one", record, None if "arguments" in function else "tools")
            return
        if is_turn(record):
            said = texts_within([record.get(name) for name in ("content", "value")])
            if any(as_words(text) not in self._words for text in said if text.strip()):
                self._add(path, TURNS, record)
                return
            key = ""  # The column's name, such as "chosen", does not make an answer of each turn.
        had_rate = self.has_rate
        self.has_rate |= any(AUDIO.options.get(name) == "sampling_rate" for name in record)
        for name, value in record.items():
            # What these hold is named by the key above them.
            inner = (
                key if name in ("text", "content", "value", "path", "url", "bytes", "array") else str(name)
            )
            self._judge(f"{path}.{name}", inner, value, depth + 1)
        self.has_rate = had_rate

    def _judge_list(self, path: str, key: str, items: list[Any], depth: int) -> None:
        if not depth and self._is_turn_mask(items):
            self._add(path, MARK, items)
        elif all(type(item) in (int, float) for item in items):
            if len(items) == 2 and (kind := self._spanned(path, key, *items)):
                self._add(path, f"a span of the {kind}", items)
            elif (self.has_rate and len(items) > 4) or len(items) >= _LONGEST_LIST:
                self._add(path, *(("audio", items, AUDIO.plural) if self.has_rate else ("an array", items)))
            else:
                is_pixel = (
                    path.endswith("[][]") and len(items) == 3 and all(type(item) is int for item in items)
                )
                self._add(path, "an array" if is_pixel and not self.media else NUMBER, items)
        elif (
            all(isinstance(item, str) for item in items) and self._choice and self._lacks_choices(key, items)
        ):
            self._add(path, CHOICES, items, self._target_of_choices())
        else:
            before = len(self._found)
            for item in items:
                self._judge(f"{path}[]", key, item, depth + 1)
            if self._is_whole_request(items):
                self._found[before:] = [
                    each._replace(target="messages") if each.kind == TURNS else each
                    for each in self._found[before:]
                ]

    def _spanned(self, path: str, key: str, start: float, end: float) -> str | None:
        """The kind of medium that is read whole, though this pair of numbers may choose a span of it."""
        is_size = type(start) is type(end) is int and start >= _SMALLEST_SIDE
        if not 0 <= start < end or is_size or "[]" in path or meaning_of(key).is_id:
            return None
        whole = (
            medium.kind
            for medium in self.media
            if "start" in medium.modality.options and not isinstance(medium.source, list)
            if medium.options.keys().isdisjoint((*_SPAN_OPTIONS, "indices", "times"))
        )
        if not (kind := next(whole, None)):
            return None
        # A pair that the turns repeat, perhaps rounded, is what they speak of.
        texts = [*self._texts, *map(str, leaves_of(self.reference))]
        said = [_seconds_in(time) for text in texts for time in _TIME.findall(text)]
        return None if all(any(abs(time - edge) < 1 for time in said) for edge in (start, end)) else kind

    def _is_whole_request(self, items: list[Any]) -> bool:
        """Turns that end by asking the row's one question, as a log has them beside that question."""
        if not is_turn(items[-1]) or sum(each.role != "assistant" for each in self.messages) != 1:
            return False
        return self._asked in as_words(" ".join(texts_within(items[-1])))

    def _is_turn_mask(self, items: list[Any]) -> bool:
        """Zeros and ones, one for each turn or each answer, where there are several answers."""
        answers = sum(message.role == "assistant" for message in self.messages)
        has_length = self.train and answers > 1 and len(items) in (answers, len(self.messages))
        return has_length and all(isinstance(item, int | float) for item in items) and set(items) == {0, 1}

    def _judge_object(self, path: str, value: Any) -> None:
        if isinstance(value, bytes | bytearray | memoryview):
            kind = kind_of_bytes(bytes(value[:256]))
            noun = "bytes" if len(value) > _LONGEST_HASH or bytes(value[:4]) == b"%PDF" else TAG
        elif hasattr(value, "getbands") or hasattr(value, "_hf_encoded"):
            kind, noun = (
                "image"
                if hasattr(value, "getbands")
                else "audio"
                if "Audio" in type(value).__name__
                else "video",
                "",
            )
        elif hasattr(value, "shape"):
            if getattr(getattr(value, "dtype", None), "kind", "") in ("U", "O"):
                return self._judge(path, path, value.tolist(), 1)
            size, axes = int(np.prod(value.shape)), len(value.shape)
            kind = "audio" if self.has_rate and axes < 3 and size > 4 else {3: "image", 4: "video"}.get(axes)
            noun = "an array" if size > _LARGEST_ARRAY else NUMBER
        else:
            kind, noun = None, f"a {type(value).__name__}"
        return self._add(path, _MEDIA_NOUNS[kind] if kind else noun, value, kind and MODALITIES[kind].plural)

    def _judge_text(self, path: str, key: str, meaning: Meaning, text: str, depth: int) -> None:
        if isinstance(inner := _json_in(text), dict | list) and not self._has(text):
            return self._judge(path, key, inner, depth + 1)
        if kind := self._lost_file(meaning, text):
            target = MODALITIES[kind].plural if kind in MODALITIES else None
            return self._add(path, _MEDIA_NOUNS.get(kind, kind), text, target)
        is_known = bool(meaning.column) and not isinstance(as_number(text), bool)
        is_answer = is_known and meaning.column in ("response", "reasoning", "chosen")
        if is_answer and self.train and self._unread.place != "replaced":
            core = re.sub(r"\A\s*<answer>|</answer>\s*\Z", "", text)
            is_said = self.messages[-1].role == "assistant" and as_words(core) in self._answers
            if not is_said:
                noun = "reasoning" if meaning.column == "reasoning" else "an answer"
                return self._add(path, noun, text, meaning.column if meaning.column != "chosen" else None)
        is_asked = is_known and meaning.column in ("prompt", "input", "system", "history")
        is_asked = is_asked and not _VERSION.fullmatch(text)
        is_listed = "[]" in path.removeprefix(self._unread.name)
        in_table = is_listed and path.endswith("[][]")
        is_content = (
            is_prose(text)
            or in_table
            or (is_asked and self._unread.place != "replaced")
            or (self.train and bool(_MARKED_ANSWER.search(text)))
        )
        if not (is_content or is_listed):
            return self._add(path, TAG, text)
        if self._has(text) or text in [source for source in self._sources if isinstance(source, str)]:
            return self._add(path, COPY, text)
        if not is_content:
            return self._add(path, TAG if meaning.is_id else LISTED, text)
        if (around := self._words_around(text)) is not None:
            lines = (line for each in self.messages if each.role == "user" for line in _lines_of(each.texts))
            has_question = all(map(as_words(text).__contains__, lines))
            return self._found.append(Verdict(self._unread.name, path, WRAPPED, around, None, has_question))
        target = "system" if meaning.column == "system" else "input" if is_asked else None
        if is_listed:  # The name of a key within a list says nothing of the whole list.
            target = "history" if in_table and meaning.column == "history" else None
        return self._add(path, TEXT, text, target)

    def _has(self, text: str) -> bool:
        if any(text in message.parts for message in self.messages if message.is_string):
            return True
        if len(text) > 20 and any(text in own for own in self._texts):
            return True
        return not (words := as_words(text)).strip() or words in self._words

    def _words_around(self, text: str) -> str | None:
        """What is left of a text without the conversation's turns, or None if it has none of them."""
        words, start, around = as_words(text), 0, []
        turns = (text for message in self.messages for text in (message.reasoning, *message.texts))
        for line in _lines_of((*turns, *texts_within(self.reference))):
            if (at := words.find(line, start)) >= 0:
                around += [words[start:at].strip()] * (at > start)
                start = at + len(line) - 1
        rest = " ".join(filter(None, (*around, words[start:].strip())))
        # A text that only shares a word with the turns is no copy of them.
        return rest if len(words.split()) - len(rest.split()) > 1 else None

    def _lost_file(self, meaning: Meaning, text: str) -> str | None:
        """The kind of medium that a text holds or names, "a file" for any other, or None."""
        if len(text) > 20 and (kind := kind_of_text(text)):
            return None if any(same(text, source) for source in self._sources) else kind
        if text.endswith("']"):  # the last of a list, as Python prints one
            text = text[:-2].rpartition("'")[2]
        name = text.strip()
        if len(name) > _LONGEST_PATH or not (meaning.medium or _FILE_NAME.fullmatch(name) or scheme_of(name)):
            return None
        kind = kind_named(name)
        if not self.media:
            is_named = kind and (meaning.medium or not (" " in name or meaning.is_id))
            is_held = meaning.medium and " " not in name and (meaning.is_location or scheme_of(name))
            if is_named or is_held:
                return kind or meaning.medium
        # Beside a medium, a name often tells where that came from. Only another file that exists is lost.
        if (
            not self.looks_for_files
            or scheme_of(name)
            or name in [s for s in self._sources if isinstance(s, str)]
        ):
            return None
        if self.root.has_file(name):
            return None if self._is_used(name) else kind or "the name of a file"
        return meaning.medium if meaning.medium and not self.media and self.root.has_folder(name) else None

    def _is_used(self, name: str) -> bool:
        """Pairs of pictures often have one name in two folders, so the whole path counts."""
        base = os.path.basename(name)
        twins = [each for each in self._sources if isinstance(each, str) and os.path.basename(each) == base]
        return self.root.real_path(name) in map(self.root.real_path, twins)

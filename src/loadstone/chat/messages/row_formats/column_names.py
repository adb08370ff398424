"""What the name of an unread key says, by the words that it shares with the names that are read."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from loadstone.chat.messages.marks import MARK_WORDS
from loadstone.chat.messages.row_formats.columns import (
    CHOICE_COLUMN,
    QUESTION_COLUMNS,
    STANDARD_NAME,
    VAGUE_COLUMNS,
)
from loadstone.chat.messages.row_formats.references import names_answer
from loadstone.chat.messages.row_values import words_of
from loadstone.chat.modalities import MODALITIES, Modality

# Values under these are often too short to show what they are.
_REASONING_WORDS = ("reasoning", "thinking", "thought", "cot", "rationale", "explanation")
_MEDIA_WORDS = {
    **dict.fromkeys(("image", "img", "photo", "picture", "pic", "screenshot", "figure"), "image"),
    **dict.fromkeys(("video", "vid", "clip", "frame"), "video"),
    **dict.fromkeys(("audio", "speech", "sound", "wav"), "audio"),
}
_LOCATION_WORDS = ("path", "file", "filename", "url", "uri", "dir", "folder")
_ID_WORDS = ("id", "ids", "uid", "uuid", "key", "hash")
_ARGUMENTS = re.compile(r"arg(?:ument)?s|param(?:eter)?s|input_?schema", re.IGNORECASE)


class Meaning(NamedTuple):
    column: str | None
    """The standard column whose name it ends with."""
    medium: str | None
    options: Mapping[str, str]
    """For each kind of medium, the option that it would set in a part."""
    is_location: bool
    is_id: bool
    is_mark: bool
    is_choice: bool
    is_arguments: bool
    is_telling: bool
    """Whether the name alone can make content of a number."""

    @property
    def is_plain(self) -> bool:
        return not (self.is_telling or self.column or self.medium)


def _column(key: str, words: tuple[str, ...]) -> str | None:
    """The last word says what a key holds: "toy_input" is an input, and "input_language" is not."""
    last = words[-1] if words else ""
    if (known := STANDARD_NAME.get(key.lower())) and key.lower() not in VAGUE_COLUMNS:
        return known
    if words[:1] == ("system",) and last in (*QUESTION_COLUMNS, "message"):
        return "system"
    if last in _REASONING_WORDS:
        return "reasoning"
    if "rejected" not in words and names_answer(key):
        return "response"
    return STANDARD_NAME[last] if last in (*QUESTION_COLUMNS, "history") else None


def _option(modality: Modality, key: str, words: tuple[str, ...]) -> str | None:
    options = modality.options
    if option := options.get("_".join(words)) or options.get(key):
        # A row's seed and a file's own rate say where it came from.
        return None if option in ("seed", "sampling_rate") else option
    unit = "_frame" if "frame" in words else ""
    for edge, names in (("start", {"start", "begin"}), ("end", {"end", "stop"})):
        if not names.isdisjoint(words) and edge in options:
            return edge + unit if edge + unit in options else edge
    if "duration" in words and "start" in options:
        return "duration"
    if "audio" in words and "has" not in words and "audio" in options:
        return "audio"
    return next((name for name in options if name.endswith("page")), None) if words == ("page",) else None


def is_spelling_of(option: str, key: str, modality: Modality) -> bool:
    """Whether a key is one of the option's own names. Any other may count in another unit."""
    return any(modality.options.get(name, name) == option for name in (key, "_".join(words_of(key))))


@lru_cache(maxsize=4096)
def meaning_of(key: str) -> Meaning:
    words = words_of(key)
    column, last = _column(key, words), words[-1] if words else ""
    options = {
        name: option for name, modality in MODALITIES.items() if (option := _option(modality, key, words))
    }
    is_mark, is_choice = not MARK_WORDS.isdisjoint(words), bool(CHOICE_COLUMN.fullmatch(key))
    return Meaning(
        column=column,
        medium=next((_MEDIA_WORDS[word] for word in words if word in _MEDIA_WORDS), None),
        options=options,
        is_location=last in _LOCATION_WORDS,
        is_id=last in _ID_WORDS,
        is_mark=is_mark,
        is_choice=is_choice,
        is_arguments=bool(_ARGUMENTS.fullmatch(key)),
        is_telling=bool(options) or is_mark or is_choice or column in ("label", "response"),
    )

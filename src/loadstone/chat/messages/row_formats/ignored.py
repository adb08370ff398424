"""Refuse a row whose ignored keys hold what the model should have seen."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from numbers import Number
from typing import Any

from loadstone.chat.messages.errors import UnreadValueError
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.parts import is_base64_image, kind_named
from loadstone.chat.messages.placeholders import media_in, texts_of
from loadstone.chat.messages.turns import Turn
from loadstone.chat.messages.values import as_list, is_empty, same
from loadstone.io.urls import scheme_of

_DEEPEST = 6
_LONGEST_PATH = 4096
_MEDIA_WORDS = {
    **dict.fromkeys(("image", "img", "photo", "picture", "pic", "screenshot", "figure"), "image"),
    **dict.fromkeys(("video", "vid", "clip", "frame"), "video"),
}
_VAGUE_WORDS = {"media", "attachment", "visual"}
_HOLDER_WORDS = {"path", "file", "filename", "url", "uri", "dir", "folder", "byte", "base64", "b64"}
_ID_WORDS = {"id", "uid", "uuid", "key"}
_ANSWER_WORDS = {
    "answer",
    "response",
    "output",
    "completion",
    "solution",
    "reply",
    "chosen",
    "assistant",
    "gpt",
}
_REASONING_WORDS = {"reasoning", "thinking", "thought", "think", "cot", "rationale", "explanation"}
# With one of these, a key tells something about an answer, or holds one that is not to be learned.
_ABOUT_WORDS = _ID_WORDS | {
    *("type", "format", "model", "source", "language", "lang", "style", "mode", "effort", "level", "time"),
    *("category", "quality", "status", "score", "length", "token", "dir", "path", "file", "name", "version"),
    *("choice", "option"),
}
_TOOL_WORDS = {"tool", "function", "call", "kwarg"}
_QUESTION_KEYS = ("question", "input", "system_message", "system_instruction")
_PASSAGE_KEYS = ("context", "passage")  # which may also hold a topic, in a few words
_SHORTEST_PASSAGE = 25
_CHOICE_KEY = re.compile(r"choices|options|candidates|[A-J]|(?:choice|option)[ _]?[a-j0-9]|op[a-e]")
_LETTER = re.compile(r"\W*[A-J0-9]\W*")
_TAG = re.compile(r"<[^<>]*>")
_MEDIA_BYTES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM|II\*\0|MM\0\*|....ftyp|\x1a\x45\xdf\xa3|OggS|FLV|fLaC|ID3", re.DOTALL
)
_PICKLED_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG")
_WORD = re.compile(r"[a-z0-9]+|[^\W_]")
_REASONING = re.compile(r"<(think|thinking|reasoning)>\s*[^<\s]|\S\s*</think>")
_ANSWER = re.compile(r"<answer>\s*[^<\s]|\\boxed\{[^}]")


@lru_cache(maxsize=4096)
def _words(key: str) -> frozenset[str]:
    """Those of "imgPaths" are img and path."""
    words = re.findall(r"CoT(?![a-z])|[A-Z]?[a-z]+(?:64)?|[A-Z]+(?![a-z])", key.rpartition("].")[2])
    # A "model_response" is a response, and a "response_model" is not.
    words = [word for at, word in enumerate(words, 1) if word.lower() != "model" or at == len(words)]
    return frozenset(word.lower().removesuffix("s") if word != "status" else word for word in words)


def _leaves(key: str, value: Any, depth: int = 0) -> Iterator[tuple[frozenset[str], Any]]:
    """Each value within `value`, with the words of the key that it lies under."""
    value = as_list(value)
    if is_empty(value) or isinstance(value, Number) or depth > _DEEPEST or "rejected" in _words(key):
        return
    if isinstance(value, Mapping):
        speaker = value.get("role", value.get("from"))
        for inner, item in value.items():
            if inner not in ("role", "from", "type"):
                is_held = inner in ("text", "content", "value", "path", "url", "bytes")
                name = (speaker if isinstance(speaker, str) else key) if is_held else inner
                yield from _leaves(str(name), item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(key, item, depth + 1)
    else:
        yield _words(key), value
        if isinstance(value, str) and value.startswith(("{", "[{")):
            yield from _leaves(key, _json_in(value), depth + 1)


def _json_in(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _functions(value: Any, depth: int = 0) -> Iterator[Mapping[str, Any]]:
    """Each tool and each call of one within `value`."""
    value = _json_in(value) if isinstance(value, str) and value.startswith(("{", "[")) else as_list(value)
    if isinstance(value, Mapping) and isinstance(value.get("name"), str):
        if any(value.get(key) is not None for key in ("arguments", "args", "parameters", "input_schema")):
            yield value
    elif isinstance(value, Mapping | list) and depth <= _DEEPEST:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _functions(item, depth + 1)


def kind_of_medium(key: str, value: Any) -> str | None:
    """The kind of medium that a column's value looks like, if any."""
    kinds = (_embedded(leaf) or _named(words, leaf) for words, leaf in _leaves(key, value))
    return next(filter(None, kinds), None)


def _holds(words: frozenset[str], kind: set[str]) -> bool:
    """Whether a key with these words holds that kind of text, and not a note about it."""
    return bool(words & kind) and not words & _ABOUT_WORDS


def names_reasoning(key: str) -> bool:
    return _holds(_words(key), _REASONING_WORDS)


def _embedded(value: Any) -> str | None:
    if isinstance(value, bytes):
        if value.startswith(b"\x80") and _PICKLED_PICTURE.search(value, 0, 256):
            return "video"  # WebDataset pickles a list of frames.
        kind = "video" if value[4:8] == b"ftyp" or value.startswith(b"\x1a\x45") else "image"
        return kind if _MEDIA_BYTES.match(value) else None
    if isinstance(value, str):
        if len(value) > 60 and is_base64_image(value) and " " not in value:
            return "image"
        return value[5:10] if value.startswith(("data:image", "data:video", "data:audio")) else None
    if hasattr(value, "_hf_encoded"):
        return "video"
    return "image" if hasattr(value, "getbands") or getattr(value, "ndim", 0) >= 3 else None


def _name_in(value: Any) -> str:
    """A path, also where it is the last of a list that was stored as text."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or len(text) > _LONGEST_PATH or "\n" in text.strip():
        return ""
    return re.split(r"['\"]", text[:-2])[-1] if text.endswith(('"]', "']")) else text.strip()


def _named(words: frozenset[str], value: Any) -> str | None:
    name = _name_in(value)
    by_key = next((_MEDIA_WORDS[word] for word in sorted(words) if word in _MEDIA_WORDS), None)
    if "/" in name and words & _VAGUE_WORDS and words <= _VAGUE_WORDS | _HOLDER_WORDS:
        return kind_named(name) or "image"
    if not name or (not by_key and (" " in name or words & _ID_WORDS)):
        return None
    if by_key and (words & _HOLDER_WORDS or scheme_of(name) or words <= _MEDIA_WORDS.keys()):
        return kind_named(name) or (by_key if " " not in name else None)
    return kind_named(name)


class Inspector:
    """Compares ignored values with the turns that were read from the same row."""

    def __init__(self, turns: list[Turn], root: MediaRoot, reference: Any = None) -> None:
        self.turns, self.root, self.reference = turns, root, reference
        sources = (part[part["type"]] for part in media_in(turns))
        self.sources = [each for s in sources for each in (s if isinstance(s, list) else [s])]

    def refuse(self, key: str, value: Any, *, questions: bool, answers: bool) -> None:
        """Raise if `value` looks like a medium, and if asked also like a part of a question or an answer."""
        # Beside an answer in words, a number is often the index of a choice.
        if type(value) in (int, float) and self.turns[-1]["role"] != "assistant":
            value = str(value)
        for words, leaf in _leaves(key, value):
            if kind := self._lost_medium(words, leaf):
                raise _unread(key, leaf, "audio" if kind == "audio" else "a medium", kind + "s")
            if answers and isinstance(leaf, str) and (column := self._lost_text(words, leaf)):
                raise _unread(key, leaf, "an answer" if column == "response" else column, column)
            if questions and isinstance(leaf, str) and self._is_needed(key, value) and self._is_unasked(leaf):
                raise _unread(key, leaf, "a part of the question", None)
        if answers and _words(key) & _TOOL_WORDS and not all(map(self._is_called, _functions(value))):
            raise _unread(key, value, "a tool or a call of one", "tools")

    def _lost_medium(self, words: frozenset[str], value: Any) -> str | None:
        if kind := _embedded(value):
            return None if any(same(value, source) for source in self.sources) else kind
        name = _name_in(value)
        if not self.sources and (kind := _named(words, value)):
            return kind
        # Beside a medium, a name often tells where that came from. Only another file that exists is lost.
        if (kind := kind_named(name)) and not words & _ID_WORDS and not self._is_used(name):
            return kind if self.root.has_file(name) else None
        return None

    def _is_used(self, name: str) -> bool:
        """Pairs of pictures often have one name in two folders, so the whole path counts."""
        stem = os.path.basename(name)
        twins = [s for s in self.sources if isinstance(s, str) and os.path.basename(s) == stem]
        if not twins or name in twins or not self.root.has_file(name):
            return bool(twins)
        return self._real(name) in map(self._real, twins)

    def _real(self, name: str) -> str | None:
        found = self.root.locate(name)
        return os.path.realpath(found.path) if found else None

    def _is_called(self, function: Mapping[str, Any]) -> bool:
        made = _functions([turn.get("tool_calls") for turn in self.turns])
        is_call = function.get("arguments", function.get("args")) is not None
        return is_call and any(call["name"] == function["name"] for call in made)

    def _is_needed(self, key: str, value: Any) -> bool:
        """Whether the answer could not be given without this column."""
        name = key.lower()
        if _CHOICE_KEY.fullmatch(key if len(key) == 1 else name):
            answer = "".join(texts_of(self.turns[-1])) if self.reference is None else self.reference
            return isinstance(answer, str | int) and bool(_LETTER.fullmatch(str(answer)))
        return isinstance(value, str) and (
            name in _QUESTION_KEYS or (name in _PASSAGE_KEYS and len(value) >= _SHORTEST_PASSAGE)
        )

    def _is_unasked(self, text: str) -> bool:
        asked = " ".join(each for turn in self.turns for each in texts_of(turn))
        wanted = _spaced(_TAG.sub(" ", text))
        return bool(wanted.strip()) and wanted not in _spaced(_TAG.sub(" ", asked))

    def _lost_text(self, words: frozenset[str], text: str) -> str | None:
        is_prose = " " in text.strip() or not text.isascii()  # Chinese has no spaces.
        if _REASONING.search(text) or (_holds(words, _REASONING_WORDS) and is_prose):
            column = "reasoning"
        elif _ANSWER.search(text) or _holds(words, _ANSWER_WORDS) or {"ground", "truth"} <= words:
            column = "response"
        else:
            return None
        answers = (turn for turn in self.turns if turn["role"] == "assistant")
        said = (each for turn in answers for each in (*texts_of(turn), turn.get("reasoning_content", "")))
        core = re.sub(r"\A\s*<answer>|</answer>\s*\Z", "", text)
        # As whole words, or the answer "B" would be found in "A bus".
        is_said = any(_spaced(core) in _spaced(each) for each in said)
        return None if is_said and self.turns[-1]["role"] == "assistant" else column


def _spaced(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def _unread(key: str, value: Any, what: str, column: str | None) -> UnreadValueError:
    shown = f"{value!r:.50}" if isinstance(value, str) else f"<{type(value).__name__}>"
    ignore = f'columns={{"{key:.60}": None}} (--column {key:.60}=)'
    if "[]" in key or column in (None, "audios", "tools"):
        place = 'under "tools" or a turn\'s "tool_calls"' if column == "tools" else "in the turn's content"
        advice = f"Put it {place}, or ignore it with {ignore}."
    else:
        advice = (
            f'Name it "{column}", or pass columns={{"{key:.60}": "{column}"}} (--column {key:.60}={column}). '
            f'If it is not for the model, pass keep=["{key:.60}"] (--keep {key:.60}).'
        )
    return UnreadValueError(f'{shown} under "{key:.60}" looks like {what}, and would not be read. {advice}')

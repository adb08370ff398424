"""The texts and media of a message, as each tool and service spells them."""

import base64
import binascii
import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from numbers import Number
from typing import Any

import numpy as np

from loadstone.chat.errors import RowError
from loadstone.chat.families import all_spellings
from loadstone.chat.messages.conversation import Part
from loadstone.chat.messages.media_options import read_options
from loadstone.chat.messages.row_values import Row, as_list, describe_value, is_empty, is_id, without_nulls
from loadstone.chat.modalities import AUDIO, IMAGE, MODALITIES, Medium, Modality, kind_named
from loadstone.io.urls import scheme_of

Note = Callable[[Mapping[str, Any]], None]
"""Takes the keys of a part that are not read."""

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
MEDIA_TYPES = {
    spelling.format(name): modality
    for name, modality in MODALITIES.items()
    for spelling in ("{}", "{}_url", "input_{}", "{}_path", "{}_binary")
}
"""The types of a medium's part, which are also the keys that may hold its source."""
_GEMINI_MEDIA = ("inlineData", "inline_data", "fileData", "file_data")
_GEMINI_SPAN = {"startOffset": "start", "start_offset": "start", "endOffset": "end", "end_offset": "end"}
_ENCODED_KEYS = ("bytes", "binary", "base64", "data")
_BASE64_IMAGE = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")
_BASE64 = re.compile("[A-Za-z0-9+/]+")
_MAGIC = re.compile(
    rb"(?P<audio>RIFF....WAVE|fLaC|OggS|ID3|\xff[\xfb\xf3\xf2]|....ftypM4A)"
    rb"|(?P<image>\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp(?:avif|hei|mif))"
    # WebDataset pickles a list of frames.
    rb"|(?P<video>....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI|FLV|\x80.*?(?:\xff\xd8\xff|\x89PNG))",
    re.DOTALL,
)


def source_keys() -> tuple[str, ...]:
    """In order of preference: Hugging Face keeps the original "path" beside the "bytes", and so does Oumi."""
    named = (*all_spellings().source_keys, "url", "fileUri", "file_uri", "path")
    return ("bytes", "binary", "array", *named, "base64", "data")


def is_base64_image(text: str) -> bool:
    return text.startswith(_BASE64_IMAGE) and "." not in text


def kind_of_bytes(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def kind_of_text(text: str) -> str | None:
    """The kind of medium in a data URL or in base64."""
    if text.startswith("data:"):
        return text[5:10] if text[5:10] in MODALITIES else None
    if len(text) < 60 or not _BASE64.fullmatch(text, 0, 60):
        return None
    return kind_of_bytes(base64.b64decode(text[:60]))


def _from_base64(text: str) -> bytes:
    # pydantic, and so Oumi, may write the alphabet that is safe in URLs.
    try:
        return base64.b64decode(text, altchars=b"-_" if "-" in text or "_" in text else None)
    except (binascii.Error, ValueError) as error:
        raise RowError(f"an embedded medium is not valid base64 ({error}). Encode it again.") from error


def _unwrapped(modality: Modality, value: Any) -> tuple[Any, Row]:
    """A source that may lie in an object, and the object's keys, less those that only name the source."""
    # A Video or Audio column of datasets gives a decoder, which remembers what it was made of.
    value = as_list(getattr(value, "_hf_encoded", None) or value)
    if not isinstance(value, Mapping):
        return value, {}
    keys = filled_keys(value)
    holders = [*(key for key in MEDIA_TYPES if MEDIA_TYPES[key] is modality), *source_keys()]
    found = [key for key in holders if key in keys]
    if not found:
        return value, {}
    source, inner = _unwrapped(modality, keys[found[0]])
    if found[0] in _ENCODED_KEYS and isinstance(source, str) and not scheme_of(source):
        source = _from_base64(source)
    keys = all_spellings().implied(modality.name, keys)
    if is_id(keys.get("type")):
        del keys["type"]
    # A second source is where the first came from, unless it reads as a text of its own.
    spare = [key for key in found[1:] if isinstance(keys[key], str) and keys[key].count(" ") <= 3]
    return source, inner | {key: keys[key] for key in keys if key not in (found[0], *spare)}


def _are_samples(value: list[Any]) -> bool:
    """Numbers, or equally long lists of them for several channels."""
    rows = value if isinstance(value[0], list) else [value]
    is_even = all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
    return is_even and all(isinstance(sample, Number) for row in rows for sample in row)


def source_of(modality: Modality, value: Any) -> Any:
    """A path, a URL, bytes or a medium in memory, or for a video also a list of frames."""
    value = _unwrapped(modality, value)[0]
    if isinstance(value, list):
        if value and modality.has_frames:
            return [source_of(IMAGE, frame) for frame in value]
        if value and modality is AUDIO and _are_samples(value):
            return np.asarray(value)
    elif isinstance(value, str) and is_base64_image(value):
        return _from_base64(value)
    elif not (is_empty(value) or isinstance(value, Number | Mapping)):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise RowError(f"{describe_value(value)} is not a medium. Give a path, a URL or bytes.")


def read_medium(modality: Modality, value: Any, note: Note, keys: Mapping[str, Any] | None = None) -> Medium:
    """`keys` lie beside `value`. A medium of None is a slot, to be filled from the row's columns."""
    source, inner = _unwrapped(modality, value)
    given = {**inner, **(keys or {})}
    if not given and value is not None:
        return Medium(modality.name, "", source_of(modality, source), {})
    index = given.pop("index") if is_id(given.get("index")) else None
    options = read_options(modality.name, given)
    note({key: item for key, item in given.items() if key not in modality.options})
    if value is None:
        return Medium(modality.name, "", None, options | ({} if index is None else {"index": index}))
    return Medium(modality.name, "", source_of(modality, source), options)


def filled_keys(part: Mapping[str, Any]) -> Row:
    """A table gives every part every key, with null or an empty value where it does not apply."""
    return {key: value for key, value in without_nulls(part).items() if not is_empty(value)}


def is_part(value: Any) -> bool:
    """Whether a value is written as a text or a medium. A tool's result may be any other object."""
    if not isinstance(value, Mapping):
        return False
    keys = without_nulls(value)
    if "type" not in keys:
        return len(keys) == 1 and all(key in _TEXT_TYPES or key in MEDIA_TYPES for key in keys)
    if keys["type"] in _TEXT_TYPES:
        return bool(keys.keys() & {"text", "value", "content"})
    return str(keys["type"]) in MEDIA_TYPES


def may_be_part(keys: Mapping[str, Any]) -> bool:
    return "type" in keys or any(key in ("text", *_GEMINI_MEDIA) or key in MEDIA_TYPES for key in keys)


def _from_gemini(keys: Row, holder: str) -> Row:
    inner = keys.pop(holder)
    inner = filled_keys(inner) if isinstance(inner, Mapping) else {}
    mime = str(inner.pop("mimeType", inner.pop("mime_type", "")))
    kind = mime.partition("/")[0] or kind_named(str(inner.get("fileUri", inner.get("file_uri")))) or ""
    if kind not in MODALITIES:
        raise RowError(f'"{holder}" has the type {mime!r:.60}. Give an image, a video or audio.')
    span = keys.pop("videoMetadata", keys.pop("video_metadata", {}))
    for key, value in filled_keys(span).items() if isinstance(span, Mapping) else [("videoMetadata", span)]:
        is_seconds = key in _GEMINI_SPAN and str(value).removesuffix("s").replace(".", "", 1).isdecimal()
        keys[_GEMINI_SPAN.get(key, key)] = float(str(value).removesuffix("s")) if is_seconds else value
    return keys | {"type": kind, kind: inner}


def read_part(keys: Row, note: Note) -> Part:
    """`keys` are the filled ones of a part."""
    if holder := next((key for key in _GEMINI_MEDIA if key in keys), None):
        keys = _from_gemini(keys, holder)
    # On a video, "audio": True asks for its sound track.
    holders = [key for key in keys if key in MEDIA_TYPES and not isinstance(keys[key], bool | np.bool_)]
    given = keys.pop("type", None)
    name = str(given).strip().lower() if given is not None else next(iter(holders), "text" * ("text" in keys))
    if name not in _TEXT_TYPES and name not in MEDIA_TYPES:
        raise RowError(
            f"the type is {describe_value(given)}, so {describe_value(keys)} is not a part of type "
            f"text, {', '.join(MODALITIES)}. Give it one of these."
        )
    modality = MEDIA_TYPES.get(name)
    # With a type, a medium's "text" is a note of the caller's. Without one, it may be the question.
    strays = [key for key in holders if MEDIA_TYPES[key] is not modality]
    if strays := strays or ["text"] * bool(modality and given is None and "text" in keys):
        kind = modality.name if modality else "text"
        raise RowError(f"this {kind} part also has {strays[0]!r}. Give that a part of its own.")
    if modality is None:
        return _read_text(keys, note)
    if not holders and (found := [key for key in source_keys() if key in keys]):
        return read_medium(modality, {key: keys.pop(key) for key in found} | keys, note)
    # Anthropic's name for what a part holds, and LLaMA-Factory's and Oumi's.
    others = [*["source"] * isinstance(keys.get("source"), Mapping), "value", "content"]
    holder = next((key for key in (*holders, *others) if key in keys), None)
    if isinstance(value := keys.pop(holder) if holder else None, Mapping) and not filled_keys(value):
        value = None
    return read_medium(modality, value, note, keys)


def _read_text(keys: Row, note: Note) -> str:
    if is_id(keys.get("index")):
        del keys["index"]
    holder = next((key for key in ("text", "value", "content", "refusal") if key in keys), None)
    if holder is None and any(
        key in ("chosen", "rejected") or get_close_matches(str(key).lower(), ["text"], 1, 0.7) for key in keys
    ):
        raise RowError(f'a text part needs a string under "text", and has only {", ".join(map(str, keys))}.')
    text = keys.pop(holder) if holder else ""
    if not isinstance(text, str):
        raise RowError(f'a text part needs a string under "text", not {describe_value(text)}. Put one there.')
    note(keys)
    return text

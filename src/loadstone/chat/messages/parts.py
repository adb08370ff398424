"""Turn the content parts and media values of every row format into the processor's."""

import base64
import binascii
import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

from loadstone.chat.messages.errors import RowError
from loadstone.chat.messages.media_options import OPTIONS
from loadstone.chat.messages.values import (
    Ignored,
    Row,
    as_list,
    describe_value,
    is_empty,
    is_masked,
    listed,
    same,
    without_nulls,
)
from loadstone.chat.modalities import kind_named as kind_named
from loadstone.io.urls import scheme_of

Part = dict[str, Any]

PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_ROW_PART_KINDS = PART_KINDS | {"image_path": "image", "image_binary": "image", "video_path": "video"}
# In order of preference: Hugging Face keeps the original "path" beside the "bytes", and so does Oumi.
_SOURCE_KEYS = ("bytes", "binary", "video_file", "image_file", "url", "path", "base64")
_TARSIER_OPTIONS = {
    "start_time": "start",
    "end_time": "end",
    "frame_indices": "indices",
    "time_indices": "times",
    "n_frames": "num_frames",
}
_NOT_OPTIONS = {*_ROW_PART_KINDS, *_SOURCE_KEYS, "type"}
_BASE64_IMAGE = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")
_IMAGE_BYTES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*")
_PART = "messages[].content[]"


def is_base64_image(text: str) -> bool:
    return text.startswith(_BASE64_IMAGE) and "." not in text


def _from_base64(text: str) -> bytes:
    # pydantic, and so Oumi, may write the alphabet that is safe in URLs.
    try:
        return base64.b64decode(text, altchars=b"-_" if "-" in text or "_" in text else None)
    except (binascii.Error, ValueError) as error:
        raise RowError(f"an embedded medium is not valid base64 ({error}). Encode it again.") from error


def _source(value: Any, *, frames: bool = False) -> Any:
    """A path, a URL, bytes or a picture in memory, or with `frames` also a list of those."""
    # A Video column of datasets gives a decoder, which remembers what it was made of.
    value = as_list(getattr(value, "_hf_encoded", value))
    if isinstance(value, Mapping):
        key = next((key for key in _SOURCE_KEYS if not is_empty(value.get(key))), None)
        if key in ("bytes", "binary", "base64") and isinstance(value[key], str) and not scheme_of(value[key]):
            return _from_base64(value[key])
        if key and not isinstance(value[key], Mapping):
            return _source(value[key], frames=frames)
    elif isinstance(value, list):
        if value and frames:
            return [_source(frame) for frame in value]
    elif isinstance(value, str) and is_base64_image(value):
        return _from_base64(value)
    elif not (is_empty(value) or isinstance(value, Number)):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise RowError(f"{describe_value(value)} is not a medium. Give a path, a URL or bytes.")


def as_tarsier_means(kind: str, keys: Row) -> Row:
    """The keys of a medium, with the options that Tarsier's "video_file" and "image_file" imply."""
    if kind == "video":
        return keys | {"written_for": "tarsier"} if keys.keys() & {"video_file", "image_file"} else keys
    if is_empty(keys.get("video_file")) or not is_empty(keys.get("image_file")):
        return keys
    frame = as_list(keys.get("frame_indices"))
    frames = frame if isinstance(frame, list) else [frame]
    if len(frames) != 1 or frames[0] is None:
        raise RowError('an image is taken from a "video_file". Give its one frame under "frame_indices".')
    return {key: value for key, value in keys.items() if key != "frame_indices"} | {"video_frame": frames[0]}


def medium_part(kind: str, value: Any) -> Part:
    part = {"type": kind, kind: _source(value, frames=kind == "video")}
    if isinstance(value, Mapping):
        # The processor tells options from the user's own keys, and refuses a misspelt one.
        given = as_tarsier_means(kind, without_nulls(value))
        part |= {_TARSIER_OPTIONS.get(key, key): given[key] for key in given if key not in _NOT_OPTIONS}
    return part


def _is_still(value: Any) -> bool:
    source = _source(value, frames=True)
    if isinstance(source, str):
        is_named = kind_named(source) == "image" and not source.lower().endswith(".gif")
        return is_named or source.startswith("data:image")
    if isinstance(source, bytes):
        return source.startswith(_IMAGE_BYTES) or source[8:12] == b"WEBP"
    return hasattr(source, "getbands") or getattr(source, "ndim", 4) <= 3


def take_media(row: Row, kind: str) -> list[Part]:
    """Remove the "image" and "images" columns, or "video" and "videos", and give their media."""
    one, many = (_as_media_list(row.pop(key, None), key) for key in (kind, kind + "s"))
    if one and many and not same(one, many):
        raise RowError(f'the row has both "{kind}" and "{kind}s", and they differ. Keep one of them.')
    return [medium_part(kind, value) for value in one or many]


def _as_media_list(value: Any, column: str) -> list[Any]:
    if is_empty(value) or value is False:
        return []
    if isinstance(value, str) and value.startswith(('["', "[]", "[[", "[{")) and value.endswith("]"):
        value = listed(value, f'"{column}"')
    if not isinstance(value, list):
        return [value]
    # A list of pictures under "video" is the frames of one video.
    return [value] if column == "video" and value and all(map(_is_still, value)) else value


def is_part(value: Any) -> bool:
    """Whether a value is written as a content part. A tool's result may be any other object."""
    if not isinstance(value, Mapping):
        return False
    keys = without_nulls(value)
    if "type" not in keys:
        return len(keys) == 1 and keys.keys() <= PART_KINDS.keys()
    kind = _ROW_PART_KINDS.get(str(keys["type"]))
    return bool(keys.keys() & {"text", "value", "content"}) if kind == "text" else kind is not None


def _kind_of(part: Part) -> str:
    named = [part["type"]] if "type" in part else [key for key in part if key in _ROW_PART_KINDS]
    kinds = {_ROW_PART_KINDS.get(str(name).strip().lower()) for name in named}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is None:
        raise RowError(f'{describe_value(part)} is not a part of type "text", "image" or "video". Mend it.')
    return kind


def content_part(written: Any, ignored: Ignored) -> Part:
    """One part. A medium with no source is a slot, to be filled from the row's columns."""
    if isinstance(written, str):
        return {"type": "text", "text": written}
    if not isinstance(written, Mapping):
        raise RowError(f"{describe_value(written)} is not a content part. Give text or an object.")
    part = {key: value for key, value in without_nulls(written).items() if not is_empty(value)}
    kind = _kind_of(part)
    part.pop("type", None)
    if part.keys().isdisjoint((*_ROW_PART_KINDS, *_SOURCE_KEYS)):
        # LLaMA-Factory's and Oumi's names for what a part of any type holds.
        for key in [key for key in ("value", "content") if key in part][:1]:
            part[kind] = part.pop(key)
    if kind == "text":
        return _text_part(part, ignored)
    holder = next((key for key in part if _ROW_PART_KINDS.get(key) == kind), None)
    source = part.pop(holder) if holder else {key: part.pop(key) for key in _SOURCE_KEYS if key in part}
    ignored += [(f"{_PART}.{key}", part.pop(key)) for key in list(part) if key in _NOT_OPTIONS]
    # What is left are options and the user's own keys, which the processor tells apart.
    return part | ({"type": kind} if is_empty(source) else medium_part(kind, source))


def _text_part(part: Part, ignored: Ignored) -> Part:
    part.pop("index", None)
    if part and "text" not in part:
        raise RowError(f'a text part has no "text", only {", ".join(part)}. Put the words under "text".')
    if is_masked(part):
        raise RowError("a text part is marked as not to be learned, which only a whole turn can be. Mend it.")
    text = part.pop("text", "")
    if not isinstance(text, str):
        raise RowError(f"the text of a part is {describe_value(text)}, not a string. Put it in quotes.")
    for key, value in part.items():
        if _ROW_PART_KINDS.get(key, "text") != "text":
            raise RowError(f'a text part also has "{key}". Give that a part of its own.')
        ignored.append((f"{_PART}.{key}", value))
    return {"type": "text", "text": text}


def note_unknown_options(part: Part, ignored: Ignored) -> None:
    kind = part["type"]
    known = OPTIONS[kind]
    ignored += [
        (f"{_PART}.{key}", part[key]) for key in part if key not in known and key not in ("type", kind)
    ]
    part.pop("detail", None)  # OpenAI's

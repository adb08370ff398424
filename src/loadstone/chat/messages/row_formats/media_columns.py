"""The media in a row's columns, and those that Ollama's turns have beside their content."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Number
from typing import Any

from loadstone.chat.errors import RowError
from loadstone.chat.messages.conversation import Message, media_of
from loadstone.chat.messages.media_options import read_options, with_duration
from loadstone.chat.messages.parser import MEDIA_KEYS, Parser
from loadstone.chat.messages.parts import read_medium, source_of
from loadstone.chat.messages.placeholders import has_tags, place_media
from loadstone.chat.messages.row_formats.columns import OPTION_COLUMNS
from loadstone.chat.messages.row_values import Row, as_number, is_empty, listed, same
from loadstone.chat.modalities import AUDIO, MODALITIES, VIDEO, Medium, Modality, kind_named

_IMAGE_BYTES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*")
_RATE_KEYS = [key for key, option in AUDIO.options.items() if option == "sampling_rate"]
_SOUND_KEYS = [key for key, option in VIDEO.options.items() if option == "audio"]


def _is_still(value: Any) -> bool:
    source = source_of(VIDEO, value)
    if isinstance(source, str):
        is_named = kind_named(source) == "image" and not source.lower().endswith(".gif")
        return is_named or source.startswith("data:image")
    if isinstance(source, bytes):
        return source.startswith(_IMAGE_BYTES) or source[8:12] == b"WEBP"
    return hasattr(source, "getbands") or getattr(source, "ndim", 4) <= 3


def _as_media_list(value: Any, column: str) -> list[Any]:
    if is_empty(value) or value is False:
        return []
    if isinstance(value, str) and value.startswith(('["', "[]", "[[", "[{")) and value.endswith("]"):
        value = listed(value, f'"{column}"')
    if not isinstance(value, list):
        return [value]
    is_frames = column == VIDEO.name and all(map(_is_still, value))
    is_samples = column.startswith(AUDIO.name) and all(isinstance(item, Number) for item in value)
    return [value] if value and (is_frames or is_samples) else value


def _take(parser: Parser, keys: Row, modality: Modality, prefix: str = "") -> list[Medium]:
    """Remove the "image" and "images" columns, or those of another modality, and give their media."""
    names = modality.name, modality.plural
    one, many = (_as_media_list(keys.pop(name, None), name) for name in names)
    if one and many and not same(one, many):
        raise RowError(f'the row has both "{names[0]}" and "{names[1]}", and they differ. Keep one of them.')
    name = prefix + names[not one]
    return [read_medium(modality, value, lambda rest: parser.note(name, "", rest)) for value in one or many]


def names_files(key: object) -> bool:
    """Whether an image, video or audio folder of datasets would name its files in this column."""
    return str(key).endswith(("file_name", "file_names"))


def _take_file_names(row: Row) -> dict[str, list[Medium]]:
    media: dict[str, list[Medium]] = {}
    for key in [key for key in row if names_files(key)]:
        names = row[key] if isinstance(row[key], list) else [row[key]]
        kinds = [kind_named(name) if isinstance(name, str) else None for name in names]
        if all(kinds):
            for kind, name in zip(map(str, kinds), names, strict=True):
                media.setdefault(kind, []).append(Medium(MODALITIES[kind].name, "", name, {}))
            del row[key]
    return media


def take_turn_media(parser: Parser, message: Message) -> None:
    keys = dict(message.others)
    if not MEDIA_KEYS.isdisjoint(keys):
        media = {name: _take(parser, keys, modality, "messages[].") for name, modality in MODALITIES.items()}
        message.others = tuple(keys.items())
        if message.role == "assistant" and any(media.values()):
            raise RowError("an answer has a medium, which cannot be learned. Move it to the question.")
        role, message.role = message.role, "user"  # A tool's result takes them as a question does.
        place_media([message], media)
        message.role = role


def _take_options(row: Row, media: list[Medium], wants_sound: bool) -> dict[str, Row]:
    """For each modality, the options that columns set."""
    options: dict[str, Row] = {name: {} for name in MODALITIES}
    for key in [key for key in row if key in OPTION_COLUMNS and not is_empty(row[key])]:
        kind, option = OPTION_COLUMNS[key]
        options[kind][option] = as_number(row.pop(key))
    spans = [own for own in options.values() if "offset" in own and "duration" not in own]
    if spans and not is_empty(row.get("duration")):
        duration = as_number(row.pop("duration"))
        for own in spans:
            own["duration"] = duration
    if any(medium.modality is VIDEO for medium in media):
        asked = [as_number(row.pop(key)) for key in _SOUND_KEYS if not is_empty(row.get(key))]
        options[VIDEO.name] |= {"audio": True} if wants_sound or any(asked) else {}
    if any(medium.modality is AUDIO and hasattr(medium.source, "ndim") for medium in media):
        options[AUDIO.name] |= {key: as_number(row.pop(key)) for key in _RATE_KEYS if key in row}
    # A duration waits for the medium, which may have a start of its own.
    durations = {
        kind: {"duration": own.pop("duration")} for kind, own in options.items() if "duration" in own
    }
    return {
        kind: read_options(kind, own) | durations.get(kind, {})
        for kind, own in options.items()
        if own or kind in durations
    }


def _with_options(medium: Medium, options: Mapping[str, Any]) -> Medium:
    if clash := next(
        (key for key in options if not same(options[key], medium.options.get(key, options[key]))), None
    ):
        raise RowError(
            f'a column and the {medium.kind} itself both set "{clash}", and they differ. Keep one.'
        )
    joined = {**options, **medium.options}
    duration = joined.pop("duration", None)
    return replace(medium, options=joined if duration is None else with_duration(joined, duration))


def take_media(parser: Parser, row: Row, messages: list[Message]) -> None:
    """Put the media of the row's columns into its turns."""
    # A column that dataset_info.json does not list is read all the same if the text has places for it.
    for each in [each for each in parser.unread if each.place == "unlisted" and each.name in MEDIA_KEYS]:
        if MEDIA_KEYS.isdisjoint(row) and has_tags(messages, each.name.removesuffix("s")):
            row[each.name] = each.value
            parser.unread[:] = [other for other in parser.unread if other is not each]
    wants_sound = (
        isinstance(flag := as_number(row.get("audio")), bool) and row.pop("audio") is not None and flag
    )
    given = {}
    if not MEDIA_KEYS.isdisjoint(row):
        given = {name: own for name, modality in MODALITIES.items() if (own := _take(parser, row, modality))}
    present = media_of(messages)
    if row and not given and all(medium.source is None for medium in present):
        given = _take_file_names(row)
    if not (given or present):
        return
    place_media(messages, given)
    if (row or wants_sound) and (options := _take_options(row, media_of(messages), wants_sound)):
        for message in messages:
            message.parts = tuple(
                part if isinstance(part, str) else _with_options(part, options.get(part.kind, {}))
                for part in message.parts
            )

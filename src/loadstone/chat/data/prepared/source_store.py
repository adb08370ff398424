"""store="source": a row keeps its conversation, and the folder keeps each encoded medium once."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib
from PIL import Image
from xxhash import xxh3_128

from loadstone.chat.data.prepared.manifest import MEDIA, MEDIUM_NAME, REPAIR
from loadstone.chat.data.prepared.stored_rows import as_json, extras_of
from loadstone.chat.errors import RowError
from loadstone.chat.messages.parser import parse_messages
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.modalities import AUDIO, Medium
from loadstone.chat.plan import Plan
from loadstone.chat.resized import Resized
from loadstone.errors import FormatError, MismatchError
from loadstone.io.locations import Location
from loadstone.io.urls import scheme_of
from loadstone.limits import MIB, Limits
from loadstone.media.audio import as_wav, is_array
from loadstone.media.images import read_image
from loadstone.media.sources import resolve_source

_VERIFIED_BYTES = 32 * MIB  # of a larger video only a few frames are read, so only its size is checked


def medium_location(folder: Location, name: str) -> Location:
    return folder / MEDIA / name[:2] / name


def size_of_medium(name: str) -> int:
    return int(name.rpartition("-")[2])


def _has_size(location: Location, size: int) -> bool:
    return (stat := location.stat()) is not None and stat.size == size


def first_missing(folder: Location, names: Iterable[str]) -> Location | None:
    sizes = ((medium_location(folder, name), size_of_medium(name)) for name in names)
    return next((location for location, size in sizes if not _has_size(location, size)), None)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, 4 * MIB), b"")


@lru_cache(maxsize=4096)
def _name_of_file(location: Location, _stamp: object) -> str:
    digest, size = xxh3_128(), 0
    with location.open() as file, location.errors():
        for chunk in _chunks(file):
            digest.update(chunk)
            size += len(chunk)
    return f"{digest.hexdigest()}-{size}"


def _encoded(source: Any, limits: Limits) -> Location | bytes:
    """A picture in memory becomes a PNG of the pixels that the processor would take from it."""
    if isinstance(source, str) and not scheme_of(source):
        return Location.of(source)
    if isinstance(source, str | bytes | bytearray | memoryview) or hasattr(source, "read"):
        # The row has been planned, so a URL here is an allowed one.
        return resolve_source(source, allow_urls=True, limits=limits).read()
    if hasattr(source, "frames"):
        raise RowError('a Clip cannot be stored as its source. Give its file, or use store="pixels".')
    content = io.BytesIO()
    Image.fromarray(read_image(source, limits=limits)).save(content, "PNG", compress_level=1)
    return content.getvalue()


def store_medium(folder: Location, limits: Limits, source: Any, *, verify: bool) -> str:
    """Copy a medium into the folder, and give its name. `verify` also replaces a copy that is damaged."""
    encoded = _encoded(source, limits)
    if isinstance(encoded, bytes):
        name = f"{xxh3_128(encoded).hexdigest()}-{len(encoded)}"
    else:
        name = _name_of_file(encoded, encoded.stat())
    target = medium_location(folder, name)
    if first_missing(folder, [name]) or (verify and _name_of_file(target, target.stat()) != name):
        with (
            io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded.open() as file,
            target.create() as copy,
        ):
            copy.writelines(_chunks(file))
    return name


def _array_as_wav(medium: Medium) -> Any:
    if medium.modality is AUDIO and is_array(medium.source):
        return as_wav(medium.source, medium.options.get("sampling_rate"))
    return medium.source


def _with_sources(conversation: Conversation, change: Callable[[Any], Any]) -> Conversation:
    def changed(medium: Medium) -> Any:
        source = medium.source
        is_frames = medium.modality.has_frames and (
            isinstance(source, list) or getattr(source, "ndim", 0) == 4
        )
        return list(map(change, source)) if is_frames else change(source)

    return conversation.with_sources(changed)


def _checksum(plans: Mapping[str, Plan]) -> int:
    crc = 0
    for plan in plans.values():
        for tokens in (plan.input_ids, plan.labels):
            crc = isal_zlib.crc32(b"" if tokens is None else np.asarray(tokens, "<i4").data, crc)
        crc = isal_zlib.crc32(as_json([(medium.size, medium.indices) for medium in plan.media]).encode(), crc)
    return int(crc)


def store_row(
    conversation: Conversation, plans: Mapping[str, Plan], store: Callable[[Any], str]
) -> tuple[Resized, list[str]]:
    """Copy the media into the folder. Gives the row, and their names."""
    names: list[str] = []

    def stored(source: Any) -> str:
        names.append(store(source))
        return names[-1]

    own = {"tools": conversation.tools, "options": conversation.options}
    sides = _with_sources(conversation.with_sources(_array_as_wav), stored).sides
    described = {
        "turns": {side: [message.as_dict() for message in messages] for side, messages in sides.items()},
        **{key: value for key, value in own.items() if value},
        "plan": _checksum(plans),
        **extras_of(conversation.kept, conversation.reference),
    }
    return Resized(np.empty(0, np.int32), None, (), as_json(described)), names


def conversation_of(row: Resized, train: bool) -> Conversation:
    """Its media are still names."""
    described = json.loads(row.description)
    return Conversation(
        {side: parse_messages(turns) for side, turns in described["turns"].items()},
        train,
        described.get("tools", []),
        described.get("options", {}),
        described.get("kept", {}),
        reference=described.get("reference"),
    )


def with_media(
    conversation: Conversation, folder: Location, read: Callable[[Location, int], bytes]
) -> Conversation:
    """`read` gives the content of a stored file of some size."""

    @lru_cache
    def medium(name: Any) -> str | bytes:
        # A name becomes a path, so it must not be able to lead anywhere else.
        if not (isinstance(name, str) and re.fullmatch(MEDIUM_NAME, name)):
            raise FormatError(
                f"{folder}: a row names the medium {name!r:.60}, which it cannot hold. {REPAIR}"
            )
        location, size = medium_location(folder, name), size_of_medium(name)
        if location.local_path and size > _VERIFIED_BYTES and _has_size(location, size):
            return location.path
        content = read(location, size)
        if f"{xxh3_128(content).hexdigest()}-{len(content)}" != name:
            raise FormatError(f"{location}: it is damaged (the checksum differs). {REPAIR}")
        return content

    return _with_sources(conversation, medium)


def summary_of(description: str) -> object:
    """All that a stored row gives, however its turns are spelled."""
    described = json.loads(description)
    return MEDIUM_NAME.findall(description), [described.get(key) for key in ("plan", "kept", "reference")]


def check_plans(row: Resized, plans: Mapping[str, Plan], folder: Location) -> None:
    if json.loads(row.description)["plan"] != _checksum(plans):
        raise MismatchError(
            f"{folder}: a row no longer gives the tokens that it was prepared with. Prepare the data again."
        )

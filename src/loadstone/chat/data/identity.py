"""What a row or a medium is: the hashes that splits, repeats, `check` and prepared data all go by."""

import os
from array import array
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.parser import TURN
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.modalities import AUDIO, IMAGE, Medium
from loadstone.io.locations import Location
from loadstone.io.urls import scheme_of
from loadstone.limits import MIB
from loadstone.media.images import decode_image, probe_image
from loadstone.media.sources import EncodedMedia, resolve_source
from loadstone.tensors.frameworks import Array, is_torch_tensor, to_numpy

# Only a few frames of a long video are ever read, so it is known by its size and by blocks from all over it.
_LONG_VIDEO = 16 * MIB
_BLOCKS, _BLOCK = 64, MIB // 16


class RowKeys(NamedTuple):
    row: int
    """Equal for rows that say the same, with the same media."""
    prompt: int
    """Equal for rows that ask the same, under any task."""
    media: tuple[int, ...]
    """Equal for equal media, however they are given."""


class Keys(NamedTuple):
    """The `RowKeys` of many rows. Row i has the next `counts[i]` of `media`."""

    rows: Array
    prompts: Array
    counts: Array
    media: Array

    @staticmethod
    def of(keys: Iterable[RowKeys]) -> "Keys":
        rows, prompts, counts, media = array("Q"), array("Q"), array("q"), array("Q")
        for each in keys:
            rows.append(each.row)
            prompts.append(each.prompt)
            counts.append(len(each.media))
            media.extend(each.media)
        return Keys(
            np.array(rows, np.uint64),
            np.array(prompts, np.uint64),
            np.array(counts, np.int64),
            np.array(media, np.uint64),
        )

    @staticmethod
    def joined(parts: Iterable["Keys"]) -> "Keys":
        return Keys(*map(np.concatenate, zip(Keys.of([]), *parts, strict=True)))

    def at(self, rows: Array) -> "Keys":
        counts = self.counts[rows]
        shifts = (np.cumsum(self.counts) - self.counts)[rows] - (np.cumsum(counts) - counts)
        media = self.media[np.repeat(shifts, counts) + np.arange(counts.sum())]
        return Keys(self.rows[rows], self.prompts[rows], counts, media)


def key_of(value: object) -> int:
    """For bytes, text, and plain values whose `repr` is the same everywhere."""
    if not isinstance(value, bytes):
        value = (value if isinstance(value, str) else ascii(value)).encode(errors="surrogatepass")
    return xxh3_64_intdigest(value)


def spread_key(file: IO[bytes], block: int = _BLOCK) -> int:
    """Of a file's size, and of blocks from its start to its end. That is all of a small file."""
    digest = xxh3_64(seed=(size := file.seek(0, os.SEEK_END)))
    for start in sorted({max(size - block, 0) * number // (_BLOCKS - 1) for number in range(_BLOCKS)}):
        file.seek(start)
        digest.update(file.read(block))
    return digest.intdigest()


def _encoded_key(encoded: EncodedMedia, may_be_long: bool) -> int:
    with encoded.open() as file:
        if may_be_long and file.seek(0, os.SEEK_END) > _LONG_VIDEO:
            return spread_key(file)
        file.seek(0)
        digest = xxh3_64()
        for chunk in iter(partial(file.read, MIB), b""):
            digest.update(chunk)
        return digest.intdigest()


@lru_cache(maxsize=4096)
def _file_key(path: str, may_be_long: bool, _version: object) -> int:
    with Location(path, path).errors():
        return _encoded_key(EncodedMedia(path, path=path), may_be_long)


def _array_key(values: Any) -> int:
    values = np.ascontiguousarray(to_numpy(values) if is_torch_tensor(values) else values)
    return xxh3_64_intdigest(values.reshape(-1).view(np.uint8).data, seed=key_of(values.shape))


def _source_key(source: Any, medium: Medium, is_picture: bool, by_pixels: bool) -> int:
    if isinstance(source, str) and scheme_of(source) in ("http", "https"):
        return key_of(source)
    is_encoded = isinstance(source, str | bytes | bytearray | memoryview | os.PathLike | EncodedMedia)
    is_encoded = is_encoded or hasattr(source, "read")
    if is_picture and (by_pixels or not is_encoded):
        return _array_key(decode_image(probe_image(source)))
    if not is_encoded:
        return _array_key(getattr(source, "frames", source))
    encoded, may_be_long = resolve_source(source), medium.modality.has_frames and not is_picture
    if encoded.path is None:
        return _encoded_key(encoded, may_be_long)
    try:
        status = os.stat(encoded.path)
    except OSError:
        return _encoded_key(encoded, may_be_long)  # It raises the error for a missing file.
    return _file_key(encoded.path, may_be_long, (status.st_ino, status.st_size, status.st_ctime_ns))


def _medium_keys(medium: Medium, by_pixels: bool) -> list[int]:
    """One for each frame of a video that is a list of pictures, since another row may have some of them."""
    is_frames = medium.modality is not AUDIO and isinstance(medium.source, list | tuple)
    sources = medium.source if is_frames else [medium.source]
    return [_source_key(each, medium, is_frames or medium.modality is IMAGE, by_pixels) for each in sources]


def _said(message: Message) -> str:
    if message.is_string:
        return f"{message.role}\0{message.parts[0]}\0"
    parts = (part if isinstance(part, str) else f"\0{part.kind}\0" for part in message.parts)
    return f"{message.role}\0{''.join(parts)}\0"


def text_key(conversation: Conversation) -> int:
    """Of all that decides the sample, apart from the content of its media."""
    said = []
    for side, messages in conversation.sides.items():
        said.append(side)
        for message in messages:
            said.append(_said(message))
            others = message.others and sorted(
                pair for pair in message.others if f"{TURN}.{pair[0]}" not in conversation.ignored
            )
            if others or message.reasoning or message.objects or not message.learn:
                said.append(ascii((others or [], message.reasoning, message.objects, message.learn)))
            if not message.is_string:
                said += (ascii(sorted(medium.options.items())) for medium in message.media if medium.options)
    if conversation.tools or conversation.options or conversation.reference is not None:
        said.append(ascii((conversation.tools, sorted(conversation.options.items()), conversation.reference)))
    return key_of("\1".join(said))


def _prompt_key(messages: list[Message]) -> int:
    """Of the turns before the last answer, or of all where nothing is asked."""
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    is_asked = any(message.role != "system" for message in messages[:end])
    return key_of("".join(map(_said, messages[:end] if is_asked else messages)))


def keys_of(conversation: Conversation, *, by_pixels: bool = False) -> RowKeys:
    """What the model sees decides, and neither the row's format nor its ignored and kept columns.

    A medium is known by its bytes. A picture in memory has none, so beside one all go `by_pixels`.
    """
    media = tuple(key for medium in conversation.media for key in _medium_keys(medium, by_pixels))
    text = text_key(conversation)
    return RowKeys(key_of((text, media)) if media else text, _prompt_key(conversation.messages), media)


def first_with_the_same(keys: Array) -> Array:
    """For each key, the position of the first that equals it."""
    order = np.argsort(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(keys)])
    first = np.empty(len(keys), np.int64)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(keys)))
    return first


def links_of(keys: Keys) -> tuple[Array, Array]:
    """Rows, and what ties each to others: its media, or its prompt if it has none."""
    textual = np.flatnonzero(keys.counts == 0)
    owners = np.repeat(np.arange(len(keys.rows)), keys.counts)
    return np.concatenate([owners, textual]), np.concatenate([keys.media, keys.prompts[textual]])


def groups_of(keys: Keys) -> Array:
    """For each row, the first of those that a chain of shared media or equal prompts joins it to."""
    one, links = links_of(keys)
    other = one[first_with_the_same(links)]
    group = np.arange(len(keys.rows))
    while (apart := group[one] != group[other]).any():
        one, other = one[apart], other[apart]
        ends = group[one], group[other]
        np.minimum.at(group, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(roots := group[group], group):
            group = roots
    return group


def places_of(keys: Keys, seed: int) -> Array:
    """A number from 0 to 1 for each row. It follows from the seed and the content of the row's group."""
    anchors, has_media = keys.prompts.copy(), keys.counts > 0
    anchors[has_media] = keys.media[(np.cumsum(keys.counts) - keys.counts)[has_media]]
    groups, least = groups_of(keys), np.full(len(anchors), 2**64 - 1, np.uint64)
    np.minimum.at(least, groups, anchors)
    # SplitMix64's finaliser, so that being the least of a group says nothing of the place.
    mixed = least[groups] ^ np.uint64(key_of(seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(((mixed ^ mixed >> np.uint64(31)) >> np.uint64(11)) / 2**53)

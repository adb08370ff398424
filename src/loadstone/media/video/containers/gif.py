"""The blocks of a GIF: whether all are there, and a plain copy where FFmpeg would miscount them.

FFmpeg cuts a GIF into packets at its extension blocks. So it drops a picture that has none before it,
and takes a comment after the last picture for one more frame.
"""

from collections.abc import Iterator
from typing import BinaryIO

from loadstone.media.file import MediaFile

_PICTURE, _EXTENSION, _END = b",", b"!", b";"
_CONTROL = b"!\xf9"  # the delay, disposal and transparency of the next picture
_NEUTRAL_CONTROL = _CONTROL + b"\x04" + bytes(5)

Block = tuple[bytes, int, int]
"""Its kind, and its range of bytes."""


def check(file: MediaFile, raw: BinaryIO, size: int) -> tuple[int, bytes | None]:
    """Raise unless the file is whole. Gives the number of pictures, and the copy if one is needed."""
    pictures, is_plain, last_kind, last_end = 0, True, b"", 0
    for kind, start, end in _blocks(file, raw):
        is_plain &= start == last_end and not kind == last_kind == _PICTURE
        pictures += kind == _PICTURE
        last_kind, last_end = kind, end
    is_plain &= last_kind == _PICTURE and last_end + len(_END) == size
    return pictures, None if is_plain else _plain_copy(file, raw)


def _plain_copy(file: MediaFile, raw: BinaryIO) -> bytes:
    raw.seek(0)
    content, copy, control = raw.read(), bytearray(), _NEUTRAL_CONTROL
    for kind, start, end in _blocks(file, raw):
        if kind == _CONTROL:
            control = content[start:end]
        elif kind == _PICTURE:
            copy += control + content[start:end]
            control = _NEUTRAL_CONTROL
        elif start == 0:
            copy += content[:end]
    return bytes(copy + _END)


def _blocks(file: MediaFile, raw: BinaryIO) -> Iterator[Block]:
    """From the header up to the end marker."""

    def take(count: int) -> bytes:
        file.check_deadline()
        data = raw.read(count)
        if len(data) < count:
            raise file.cut_off("it ends before the GIF's end marker")
        return data

    def skip_palette(flags: int) -> None:
        take(6 << (flags & 7) if flags & 0x80 else 0)

    raw.seek(0)
    skip_palette(take(13)[10])
    yield b"GIF", 0, raw.tell()
    # Some writers end a block with two zeros. More would be a hole.
    while (kind := take(1).strip(b"\0") or take(1)) != _END:
        start = raw.tell() - 1
        if kind == _PICTURE:
            skip_palette(take(9)[8])
            take(1)  # the width of its codes
        elif kind == _EXTENSION:
            kind += take(1)
        else:
            raise file.damaged(f"there is no valid block at byte {start:,}")
        length = take(1)[0]
        while length:
            length = take(length + 1)[-1]
        yield kind, start, raw.tell()

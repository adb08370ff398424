"""Plain PCM in a WAV file, read directly. FFmpeg takes longer to open one than NumPy does to read it."""

import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from loadstone.media.file import MediaFile
from loadstone.tensors.frameworks import Array

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_DTYPES = {(_PCM, 1): "u1", (_PCM, 2): "<i2", (_PCM, 3): "<i4", (_PCM, 4): "<i4"} | {
    (_FLOAT, 4): "<f4",
    (_FLOAT, 8): "<f8",
}
# A writer that cannot seek back leaves zero or the largest size that it dares.
_UNKNOWN_SIZES = range(0x7FFF0000, 0x80000001), (0xFFFFFFFF,)


@dataclass(frozen=True)
class Pcm:
    rate: int
    channels: int
    count: int
    offset: int
    width: int
    dtype: str

    def read(self, file: MediaFile, first: int, count: int) -> Array:
        """(samples, channels)."""
        step = self.width * self.channels
        data = np.empty(count * step, np.uint8)
        with file.open() as raw:
            raw.seek(self.offset + first * step)
            if raw.readinto(data) != len(data):  # type: ignore[attr-defined]
                raise file.changed()
        if self.width == 3:
            data = np.pad(data.reshape(-1, 3), ((0, 0), (1, 0)))
        return data.view(self.dtype).reshape(count, self.channels)


def read_header(file: MediaFile, raw: BinaryIO, start: int, size: int) -> Pcm | None:
    """None for a whole file that is compressed, or whose channels FFmpeg has to tell apart."""
    raw.seek(start + 4)
    is_finished = start + 8 + int.from_bytes(raw.read(4), "little") == size
    position, chunks = start + 12, {}
    while True:
        raw.seek(position)
        if len(head := raw.read(8)) < 8:
            raise file.cut_off("it ends before its samples begin")
        kind, length, position = head[:4], int.from_bytes(head[4:], "little"), position + 8
        if kind == b"data":
            break
        if not any(kind):
            raise file.damaged(f"there is no valid chunk at byte {position - 8:,}")
        if kind in (b"fmt ", b"ds64"):
            chunks[kind] = raw.read(min(length, 40))
        position += length + length % 2
    if b"ds64" in chunks:
        length = int.from_bytes(chunks[b"ds64"][8:16], "little")
    counts_header = length in (size, size - 8)  # Some writers give the size of the whole file.
    if counts_header or not (length or is_finished) or any(length in sizes for sizes in _UNKNOWN_SIZES):
        length = min(length or size, size - position)
    if position + length > size:
        raise file.ends_early(size, "its sound", position + length)
    form = chunks.get(b"fmt ", b"")
    codec, channels, rate, _, step, bits = struct.unpack_from("<HHIIHH", form.ljust(16, b"\0"))
    if not (channels and rate):
        raise file.damaged("its header gives no rate or no channels")
    codec, width = int.from_bytes(form[24:26], "little") if codec == _EXTENSIBLE else codec, -(-bits // 8)
    if channels > 2 or (codec, width) not in _DTYPES or step != width * channels:
        return None
    return Pcm(rate, channels, length // step, position, width, _DTYPES[codec, width])


def encode(samples: Array, rate: int) -> bytes:
    """A file of int16 or float32 (samples, channels). The `wave` module cannot write floats."""
    channels, width, data = samples.shape[1], samples.itemsize, samples.tobytes()
    codec, step = _FLOAT if samples.dtype.kind == "f" else _PCM, width * channels
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, codec, channels, rate, rate * step, step, 8 * width)
    return struct.pack("<4sI4s24s4sI", b"RIFF", 36 + len(data), b"WAVE", form, b"data", len(data)) + data

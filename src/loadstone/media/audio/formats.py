"""Tell a recording's format from its bytes. As for video, FFmpeg is never left to guess."""

import io
import re
import struct
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO

from loadstone.errors import FormatError
from loadstone.io.sniff import HEAD_BYTES, explain_impostor, sniff
from loadstone.media.audio import wav
from loadstone.media.file import MediaFile
from loadstone.media.video.containers.detect import demuxer_of

_DEMUXERS = {
    "wav": rb"(RIFF|RF64)....WAVE",
    "flac": rb"fLaC",
    "aac": rb"\0*\xff[\xf0\xf1\xf8\xf9]",
    "mp3": rb"\0*\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfd]",
    "aiff": rb"FORM....AIF",
    "caf": rb"caff",
    "au": rb"\.snd",
    "amr": rb"#!AMR",
    "nistsphere": rb"NIST_1A",
}
_KILOBITS = 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320
_KILOBITS_AT_LOW_RATES = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
_OGG_SERIAL = re.compile(rb"OggS\0[\0-\7].{8}(....)", re.DOTALL)
_LONGEST_FRAME = 1441
_LONGEST_OGG_PAGE = 65_307
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _DEMUXERS.items()}


@dataclass(frozen=True)
class Format:
    demuxer: str
    is_container: bool = False
    """Whether the checks of video containers apply."""
    is_short: bool = False
    """Whether an MP3 has fewer bytes than its header says."""
    even_frames: int = 0
    """The frames of an MP3 with one bit rate, in which a time gives a place."""
    end: int = 0
    """The byte at which those end."""
    start: int = 0
    stated_frames: int = 0
    """How many frames follow an MP3's header at `start`, by that header."""


def identify(file: MediaFile) -> wav.Pcm | Format:
    with file.open() as raw:
        size, start = raw.seek(0, io.SEEK_END), 0
        raw.seek(0)
        while (head := raw.read(HEAD_BYTES)).startswith(b"ID3"):
            start += 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
            if start >= size:
                raise file.ends_early(size, "its tag", start)
            raw.seek(start)
        name = next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)
        if name == "wav":
            return wav.read_header(file, raw, start, size) or Format(name)
        if head.startswith(b"OggS") and _is_chained(raw, head, size):
            raise file.joined("it ends with another stream than it begins with")
        if name == "mp3" or (start and not name):
            return _mp3(raw, head, start, size)
    if name:
        return Format(name)
    if (name := demuxer_of(head)) and name != "gif":
        return Format(name, is_container=True)
    if not sniff(head) and _has_mp3_frames(head):
        return Format("mp3")
    raise FormatError(f"{file.name}: {_explain(head)}")


def _is_chained(raw: BinaryIO, head: bytes, size: int) -> bool:
    """Times start again in each link of an Ogg chain, so a span cannot be found in one."""
    raw.seek(max(size - _LONGEST_OGG_PAGE, 0))
    last = _OGG_SERIAL.findall(raw.read())[-1:]
    return not set(last) <= set(_OGG_SERIAL.findall(head))


def _has_mp3_frames(head: bytes) -> bool:
    """Whether frames run to the end of `head`. A recording of a broadcast begins within a frame."""
    for found in re.finditer(b"\xff", head[: len(head) // 2]):
        at, frames = _walk_frames(head, found.start(), len(head) - 3)
        if frames >= 3 and at >= len(head) - 3:
            return True
    return False


def _walk_frames(data: bytes, at: int, end: int) -> tuple[int, int]:
    """Where the run of MP3 frames from `at` ends, and how many they are."""
    frames = 0
    while at < end and data[at] == 0xFF and (size := _frame_bytes(data[at + 1 : at + 3])):
        at, frames = at + size, frames + 1
    return at, frames


def _mp3(raw: BinaryIO, head: bytes, start: int, size: int) -> Format:
    """The first frame may be a Xing header, with the counts of the file's frames and bytes."""
    found = re.search(rb"(Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{8})", head[:64], re.DOTALL)
    if not found:
        return Format("mp3")
    frames, stated = struct.unpack(">II", found[2])
    is_even = found[1] == b"Info" and 0 <= size - start - stated < 256
    end, even = start + stated, frames * is_even
    raw.seek(max(end - _LONGEST_FRAME, 0))
    is_short = size < end or not any(raw.read(_LONGEST_FRAME))  # An unfinished download can end in zeros.
    return Format("mp3", is_short=is_short, even_frames=even, end=end, start=start, stated_frames=frames)


def has_stated_frames(file: MediaFile, form: Format) -> bool:
    """Whether an MP3 is exactly the frames that its header counts. FFmpeg counts them far more slowly."""
    data = file.source.read()
    at, frames = _walk_frames(data, form.start, min(form.end, len(data) - 3))
    is_all = at == len(data) or (at + 128 == len(data) and data[at : at + 3] == b"TAG")
    return is_all and frames == 1 + form.stated_frames


@cache
def _frame_bytes(header: bytes) -> int:
    """From the second and third byte of a frame of layer III, or 0 if they are not that."""
    version, speed, rate = header[0] >> 3 & 3, header[1] >> 4, header[1] >> 2 & 3
    if header[0] & 0xE6 != 0xE2 or version == 1 or speed in (0, 15) or rate == 3:
        return 0
    samples = (44_100, 48_000, 32_000)[rate] >> (2, 0, 1, 0)[version]
    size = 144_000 * _KILOBITS[speed - 1] if version == 3 else 72_000 * _KILOBITS_AT_LOW_RATES[speed - 1]
    return size // samples + (header[1] >> 1 & 1)


def _explain(head: bytes) -> str:
    if impostor := explain_impostor(head):
        return impostor
    if kind := sniff(head):
        return f"this is {kind} data, not audio. Unpack or load it first."
    return (
        f"this is not WAV, FLAC, MP3, Ogg, Opus, AAC, M4A, AIFF or a video (it starts with {head[:12]!r}). "
        "If it plays, convert it with `ffmpeg -i FILE audio.flac`."
    )

"""Tell a file's container from its bytes, and check that it is whole, before FFmpeg sees it.

FFmpeg is then told which demuxer to use. It never guesses, so it never reaches the demuxers that
follow references to other files and to URLs.
"""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO

from loadstone.errors import FormatError
from loadstone.io.sniff import HEAD_BYTES, explain_impostor, sniff
from loadstone.media.file import MediaFile
from loadstone.media.video.containers import gif, matroska, mp4, sequential
from loadstone.media.video.containers.tracks import Track

_OTHER_CONTENT = {
    rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|file ['\"/\w]|\[playlist\]|v=0\r?\n|(<\?xml.{0,999})?<MPD)": (
        "this is a playlist, which only names other files or URLs, and those are never opened. "
        "Pass the video itself."
    ),
    rb"ID3|fLaC|RIFF....WAVE|FORM....AIF|#!AMR|\xff[\xf1-\xf3\xf9-\xfb]": (
        "this is an audio file, with no video. Pass a video."
    ),
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(avif|heic|heix|mif1)": (
        "this is an image, not a video. Read it as an image, or pass a list of images as frames."
    ),
}
_CONTAINERS: dict[str, tuple[bytes, Callable[[MediaFile, BinaryIO, int], list[Track] | None]]] = {
    "mov": (b"....(%b)" % b"|".join(sorted(mp4.TOP_LEVEL)), mp4.check),
    "matroska": (rb"\x1a\x45\xdf\xa3", matroska.check),
    "avi": (rb"RIFF....AVI ", sequential.check_avi),
    "flv": (rb"FLV\x01", sequential.check_flv),
    "asf": (rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", sequential.check_asf),
    "ogg": (rb"OggS", sequential.check_ogg),
    "mpeg": (rb"\0\0\x01\xba", sequential.check_program_stream),
    "mpegts": (rb"(G.{187}){3}|(....G.{187}){3}", sequential.check_transport_stream),
}


@dataclass(frozen=True)
class Container:
    demuxer: str
    tracks: tuple[Track, ...] = ()
    """The video tracks, where the container says more of them than PyAV passes on."""
    repaired: bytes | None = field(default=None, repr=False)
    """What FFmpeg must read in place of the file."""

    @property
    def is_broadcast(self) -> bool:
        """Whether only the packets tell what the tracks hold, and a recording may start at any of them."""
        return self.demuxer in ("mpegts", "mpeg", "flv")

    @property
    def has_times_of_showing(self) -> bool:
        """The others store only the order of decoding."""
        return self.demuxer not in ("avi", "asf")


def check_container(file: MediaFile) -> Container:
    with file.open() as raw:
        head = raw.read(HEAD_BYTES)
        size = raw.seek(0, io.SEEK_END)
        for pattern, explanation in _OTHER_CONTENT.items():
            if re.match(pattern, head, re.DOTALL):
                raise FormatError(f"{file.name}: {explanation}")
        demuxer = demuxer_of(head)
        if demuxer is None:
            raise FormatError(f"{file.name}: {_explain(head)}")
        if demuxer == "gif":
            pictures, repaired = gif.check(file, raw, size)
            return Container(demuxer, (Track(packets=pictures),), repaired)
        return Container(demuxer, tuple(_CONTAINERS[demuxer][1](file, raw, size) or ()))


def demuxer_of(head: bytes) -> str | None:
    if head.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    return next(
        (name for name, (pattern, _) in _CONTAINERS.items() if re.match(pattern, head, re.DOTALL)), None
    )


def _explain(head: bytes) -> str:
    if impostor := explain_impostor(head):
        return impostor
    if (kind := sniff(head)) in ("zip", "tar", "gzip", "bz2", "xz"):
        return f"this is a {kind} file, not a video. Unpack it first."
    return (
        "this is not an mp4, mov, mkv, WebM, GIF, AVI, MPEG, FLV, WMV or Ogg file, or its start is damaged. "
        "If it plays, repack it with `ffmpeg -i FILE -c copy video.mkv`."
    )

"""What the first bytes of a packet say, read without a decoder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_MPEG4_PICTURE = re.compile(rb"\0\0\x01\xb6(.)", re.DOTALL)
_MPEG4_AFTER_SETTINGS = re.compile(rb"\0\0\x01[\xb3\xb6]")


class BrokenPacket(Exception):
    """The lengths within a packet do not add up."""


class Picture(NamedTuple):
    is_entry: bool = True
    """Decoding can start here and give exact frames, if the container calls it a keyframe too."""
    is_reference: bool = True
    """Pictures of its own temporal layer may depend on it. Those of higher layers always may."""
    layer: int = 0
    is_hidden: bool = False
    """It gives no frame."""
    parameters: bytes = b""
    """The parameter sets that come with it, which stay in force for later pictures."""


@dataclass(frozen=True)
class NalFormat:
    """How H.264 and HEVC packets split into NAL units, each of which follows its length."""

    is_hevc: bool
    length_bytes: int

    @classmethod
    def of(cls, codec: str, extradata: bytes | None) -> "NalFormat | None":
        place = {"h264": 4, "hevc": 21}.get(codec)
        if place is None or not extradata or len(extradata) <= place or extradata[0] != 1:
            return None
        return cls(codec == "hevc", (extradata[place] & 3) + 1)

    def picture(self, packet: memoryview) -> Picture:
        return (_hevc_picture if self.is_hevc else _h264_picture)(self._units(packet))

    def slices(self, packet: memoryview) -> list[memoryview]:
        return [unit for unit in self._units(packet) if self._is_slice(unit)]

    def headers(self, packet: memoryview, *, of_slices: bool) -> bytes:
        """The packet without its pixels: each slice is cut short after its header, or left out."""
        kept = 128 if of_slices else 0
        units = (unit[:kept] if self._is_slice(unit) else unit for unit in self._units(packet))
        return b"".join(len(unit).to_bytes(self.length_bytes) + unit for unit in units if unit)

    def _units(self, packet: memoryview) -> Iterator[memoryview]:
        position = 0
        while (start := position + self.length_bytes) < len(packet):
            end = start + int.from_bytes(packet[position:start])
            if end == start and position and not any(packet[start:]):
                return  # padding
            if not start < end <= len(packet):
                raise BrokenPacket
            yield packet[start:end]
            position = end

    def _is_slice(self, unit: memoryview) -> bool:
        return unit[0] >> 1 & 63 < 32 if self.is_hevc else 1 <= unit[0] & 31 <= 5


def has_hole(codec: str, nal: NalFormat | None, packet: memoryview) -> bool:
    """Whether a stretch of the packet was never written. Decoders would make pixels of the zeros."""
    if nal:  # their encoders escape every run of zeros
        return any(bytes(64) in bytes(unit).rstrip(b"\0") for unit in nal.slices(packet))
    return codec in ("vp8", "vp9") and bytes(512) in bytes(packet).rstrip(b"\0")


def _h264_picture(units: Iterator[memoryview]) -> Picture:
    is_entry, is_reference, has_slice, parameters = False, False, False, b""
    for unit in units:
        kind = unit[0] & 31
        if 1 <= kind <= 5:
            has_slice = True
            is_entry |= kind == 5
            is_reference |= unit[0] & 0x60 != 0
        elif kind == 6:
            # A recovery point that is exact at once. With intra refresh it takes several frames.
            is_entry |= len(unit) > 3 and unit[1] == 6 and unit[3] >= 0xC0
        elif kind in (7, 8):
            parameters += unit
        elif kind in (10, 11):  # the end of a sequence
            is_reference = True
    return Picture(is_entry, is_reference or not has_slice, 0, not has_slice, parameters)


def _hevc_picture(units: Iterator[memoryview]) -> Picture:
    is_entry, is_reference, has_slice, layer, parameters = False, False, False, 0, b""
    for unit in units:
        kind = unit[0] >> 1 & 63
        if kind < 32 and len(unit) > 1:
            has_slice = True
            is_entry |= 16 <= kind <= 21
            is_reference |= kind > 14 or kind % 2 == 1
            layer = max(layer, unit[1] & 7)
        elif kind in (32, 33, 34):
            parameters += unit
        elif kind in (36, 37):  # the end of a sequence
            is_reference = True
    return Picture(is_entry, is_reference or not has_slice, layer, not has_slice, parameters)


def _vp8_picture(packet: memoryview) -> Picture:
    return Picture(is_entry=not packet[0] & 1, is_hidden=not packet[0] & 0x10)


def _vp9_picture(packet: memoryview) -> Picture:
    if packet[0] >> 6 != 2:
        raise BrokenPacket
    bits = packet[0] << 1 if packet[0] >> 4 == 0b1011 else packet[0]  # profile 3 has one more bit
    shows_earlier, is_inter, shows_own = bits & 8, bits & 4, bits & 2
    holds_several = packet[-1] >> 5 == 6
    return Picture(
        is_entry=not (shows_earlier or is_inter), is_hidden=not (shows_earlier or shows_own or holds_several)
    )


def _av1_picture(packet: memoryview) -> Picture:
    if not 0 < packet[0] >> 3 < 16:  # the type of the first unit, after a bit that must be 0
        raise BrokenPacket
    return Picture()


def mpeg4_picture(packet: memoryview) -> Picture:
    """Only a packet with one picture, which is no B-frame, counts as a reference. DivX packs two into one."""
    kinds = [first[0] >> 6 for first in _MPEG4_PICTURE.findall(packet)]
    settings = _MPEG4_AFTER_SETTINGS.split(bytes(packet), 1)[0] if kinds == [0] else b""
    return Picture(kinds[:1] == [0], len(kinds) == 1 and kinds != [2], parameters=settings)


PICTURE_READERS = {"vp8": _vp8_picture, "vp9": _vp9_picture, "av1": _av1_picture}

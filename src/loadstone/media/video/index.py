"""The table of a file's packets, and which frames they show. Made in one pass, without decoding."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np

from loadstone.errors import FormatError
from loadstone.media.orientation import turned_size
from loadstone.media.video.bitstream import BrokenPacket
from loadstone.media.video.demuxer import Demuxer, Undecodable, brings_settings
from loadstone.tensors.frameworks import Array

_COLUMNS = ("stamp", "position", "size", "duration", "is_key", "is_shown", "is_reference", "layer", "sets_up")
_ONE_FRAME_A_PACKET = frozenset({"h264", "hevc", "vp8", "vp9", "av1", "gif", "ffv1"})
_DEEPEST_USUAL_REORDERING = 4
_EMPTY_MPEG4_BYTES = 19
"""An MPEG-4 packet up to this size may be a placeholder that gives no frame."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Index:
    """Packets are numbered in the order of decoding, and frames in the order of showing."""

    packets: Array
    """A record with the fields of `_COLUMNS` for each packet."""
    packet_of_frame: Array
    can_seek: bool
    """False where a packet may hold two frames or none, so that frames are known only by counting."""
    times: Array
    duration: float
    fps: float
    size: tuple[int, int]
    """Of upright frames."""


def build_index(stream: Demuxer) -> Index:
    decoder = stream.decoder
    declared = decoder.width, decoder.height
    packets = _list_packets(stream)
    # The first keyframe's header has now told the decoder the true size, unless it was unreadable.
    size = turned_size((decoder.width, decoder.height) if decoder.width else declared, stream.orientation)
    if min(size) < 1:
        raise stream.file.damaged("its frames have no size")
    stream.file.check_size(*size)
    by_stamps = _stamps_tell_all(stream, packets)
    order = (
        _order_by_stamps(stream, packets) if by_stamps else _order_by_decoding(stream, packets, len(packets))
    )
    if not len(order):
        raise stream.file.damaged("it shows no frames")
    times, duration, fps = _timing(stream, packets[order])
    return Index(
        packets=packets,
        packet_of_frame=order,
        can_seek=by_stamps or _gives_a_frame_a_packet(stream),
        times=times,
        duration=duration,
        fps=fps,
        size=size,
    )


def _list_packets(stream: Demuxer) -> Array:
    table = array("q")
    parameters, has_size = b"", False
    for number, packet in enumerate(stream.packets()):
        try:
            picture = stream.picture(packet)
        except BrokenPacket:
            raise stream.file.damaged(f"the frame at byte {packet.pos or 0:,} is not valid") from None
        # Every picture of a GIF is painted over those before it.
        is_key = packet.is_keyframe and picture.is_entry and (number == 0 or stream.codec != "gif")
        sets_up = number == 0 or picture.parameters not in (b"", parameters)
        sets_up |= brings_settings(packet)
        parameters = picture.parameters or parameters
        if packet.is_keyframe and not has_size:
            stream.read_headers(packet, of_picture=True)
            has_size = True
        is_shown = not (packet.is_discard or picture.is_hidden)
        table.extend((stream.stamp(packet), packet.pos or 0, packet.size, packet.duration or 0))
        table.extend((is_key, is_shown, picture.is_reference, picture.layer, sets_up))
    packets = np.frombuffer(table, [(column, np.int64) for column in _COLUMNS])
    _check_complete(stream, packets)
    return packets


def _check_complete(stream: Demuxer, packets: Array) -> None:
    found, listed = len(packets), stream.listed_packets
    if stream.container.demuxer in ("mov", "avi"):
        listed = sum(entry.size > 0 for entry in stream.track.index_entries)
    if found < listed:
        raise stream.file.damaged(f"only {found:,} of its {listed:,} frames can be found")
    if not found:
        raise FormatError(f"{stream.file.name}: its video track has no frames. Record or download it again.")
    # An AVI header counts places for frames, of which the last few may be empty.
    end = int(packets["stamp"][-1]) * (1 + 1 / max(found - 1, 1))
    if stream.container.demuxer == "avi" and end + 3 < 0.9 * stream.track.frames:
        raise stream.file.damaged("its last frames cannot be found")


def _stamps_tell_all(stream: Demuxer, packets: Array) -> bool:
    """Whether each packet gives one frame, and the frames' order is that of their stamps."""
    stamps = packets["stamp"][packets["is_shown"] == 1]
    if stream.codec == "mpeg4":
        if packets["size"].min() <= _EMPTY_MPEG4_BYTES:
            return False
        if not stream.container.has_times_of_showing:  # Without B-frames, the two orders are the same.
            return bool(packets["is_reference"].all() and (np.diff(stamps) > 0).all())
    elif stream.codec == "vp9" and stream.container.demuxer == "matroska" and len(stamps) < len(packets):
        return False  # a hidden picture with a packet of its own is rare, and more often damage
    elif not _gives_a_frame_a_packet(stream) or (stream.codec in ("h264", "hevc") and not stream.nal):
        return False
    # A raw stream that was copied into a container has B-frames, but stamps in the order of decoding.
    has_b_frames = stream.decoder.has_b_frames and not (stream.nal and packets["is_reference"].all())
    if has_b_frames and (stamps[1:] > stamps[:-1]).all():
        return False
    return len(np.unique(stamps)) == len(stamps)


def _gives_a_frame_a_packet(stream: Demuxer) -> bool:
    return stream.codec in _ONE_FRAME_A_PACKET or bool(stream.decoder.codec.intra_only)


def _order_by_stamps(stream: Demuxer, packets: Array) -> Array:
    is_shown = packets["is_shown"] == 1
    doubtful = _is_leading(packets)
    doubtful[: packets["is_key"].argmax()] = True
    if (doubtful := doubtful & is_shown).any():
        decoded = _order_by_decoding(stream, packets, int(np.flatnonzero(doubtful)[-1]) + 1)
        is_shown[doubtful] = False
        is_shown[decoded] = True
    shown = np.flatnonzero(is_shown)
    return shown[packets["stamp"][shown].argsort()]


def _is_leading(packets: Array) -> Array:
    """A file that was cut at an open GOP starts with frames whose references are gone."""
    next_keys = np.flatnonzero(packets["is_key"][1:])
    is_leading: Array = packets["stamp"] < packets["stamp"][0]
    is_leading[next_keys[0] + 1 if len(next_keys) else len(packets) :] = False
    return is_leading


def _order_by_decoding(stream: Demuxer, packets: Array, count: int) -> Array:
    """The packets behind the frames that a plain decode of the first `count` packets shows."""
    order = np.array([frame.pts for frame in decode_plainly(stream, packets, count)], np.int64)
    lost = ((packets["is_shown"] == 1) & ~_is_leading(packets))[:count]
    lost[order] = False
    if lost[0] or (lost.any() and _gives_a_frame_a_packet(stream)):
        raise stream.file.damaged(f"frame {lost.argmax():,} cannot be decoded")
    return order


def decode_plainly(stream: Demuxer, packets: Array, count: int) -> Iterator[Any]:
    """Every frame that the first `count` packets show."""
    may_fail = _is_leading(packets)
    number = 0
    try:
        for frame in _decode_from_start(stream, count, may_fail):
            if frame.pts is None or (frame.is_corrupt and not may_fail[frame.pts]):
                raise Undecodable
            if not frame.is_corrupt and packets["is_shown"][frame.pts]:
                yield frame
                number += 1
    except Undecodable as error:
        raise stream.file.damaged(f"it cannot be decoded near frame {number:,}") from error


def _decode_from_start(stream: Demuxer, count: int, may_fail: Array) -> Iterator[Any]:
    stream.rewind()
    stream.expect_reordering(_DEEPEST_USUAL_REORDERING)
    for number, packet in enumerate(islice(stream.packets(), count)):
        try:
            yield from stream.decode(packet, number)
        except Undecodable:
            if not may_fail[number]:
                raise
    yield from stream.drain()


def _timing(stream: Demuxer, frames: Array) -> tuple[Array, float, float]:
    """Each frame's time from the first, the duration, and the average rate."""
    tick: Fraction = stream.track.time_base
    if stream.container.is_broadcast and (np.diff(frames["stamp"].astype(float)) < 0).any():
        raise FormatError(
            f"{stream.file.name}: its times go back, as where recordings were joined. "
            "Give it new times with `ffmpeg -i FILE -c copy video.mkv`."
        )
    ticks = np.sort(frames["stamp"]).astype(float)
    ticks -= ticks[0]
    if not tick or ticks[-1] >= 2**53 or (len(ticks) > 1 and ticks[-1] == 0):
        raise stream.file.damaged("its frames have no valid times")
    last = max(int(frames["duration"][frames["stamp"].argmax()]), 0)
    last = last or (round(ticks[-1] / (len(ticks) - 1)) if len(ticks) > 1 else 0) or 1
    duration = (int(ticks[-1]) + last) * tick
    # Matroska rounds to milliseconds. Where the header's rate agrees with that, it is the exact one.
    declared = stream.track.average_rate
    if declared and abs(len(ticks) / declared - duration) <= min(2 * tick, Fraction(1, 500), last * tick / 2):
        duration = len(ticks) / declared
    return ticks * tick.numerator / tick.denominator, float(duration), float(len(ticks) / duration)

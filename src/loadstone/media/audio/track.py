"""A compressed sound track, through PyAV: count its samples from its packets, and decode a span of it."""

import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

from loadstone.errors import FormatError, LoadstoneError
from loadstone.extras import require
from loadstone.media.audio.formats import Format, has_stated_frames
from loadstone.media.file import MediaFile
from loadstone.media.video.containers.detect import check_container

_EQUAL_FRAMES = ("aac", "mp3", "mp2", "mp1", "ac3")
_EXACT_TIMES = ("flac", "alac", "vorbis", "pcm_")
_HEADERLESS = ("mpegts", "mpeg", "flv", "aac")
_SEEKABLE = ("mov", "matroska", "ogg", "flac", "mp3", "aac", "mpegts", "flv", "avi")
_KEEPS_GAPS = ("mov", "matroska", "flv")
"""In these, a jump in the times of a video's sound is a pause. In a broadcast, it is a new clock."""
_IN_SYNC = 0.1
"""A smaller offset, in seconds, comes from the encoder's delay or from rounding, and is ignored."""
_PREROLL = 0.5
"""The seconds that a decoder needs after a seek before its output is what it would have been."""
# The samples in an Opus frame, by the top five bits of its packet: RFC 6716, section 3.1.
_OPUS_FRAMES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4


@contextmanager
def open_track(file: MediaFile, form: Format) -> Iterator["Track"]:
    av, path = require("av", f"{file.name}: reading this audio"), file.source.path
    options = {"protocol_whitelist": "file" if path else "none"}
    if form.demuxer not in _HEADERLESS:
        # Otherwise FFmpeg decodes frames of every track, also of a 4K video, to describe them.
        options |= {"codec_whitelist": "none", "probesize": "32", "max_probe_packets": "1"}
    if form.demuxer == "mov":
        options["enable_drefs"] = "0"  # A track can name another file that holds its data.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    source = f"file:{path}" if path else io.BytesIO(file.source.read())
    try:
        with av.open(source, "r", form.demuxer, container_options=options, **lenient) as container:
            yield Track(file, form, container)
    except LoadstoneError:
        raise
    except (av.FFmpegError, ValueError, OverflowError) as error:
        if form.is_container:
            check_container(file)  # It says more exactly what is wrong.
        raise file.damaged(f"FFmpeg says: {getattr(error, 'strerror', error)}") from error


class Track:
    """Positions count samples at the track's own rate, from the first one that it plays. Use it once."""

    def __init__(self, file: MediaFile, form: Format, container: Any) -> None:
        self._file, self._form, self._container = file, form, container
        if not container.streams.audio:
            raise FormatError(
                f"{file.name}: this file has no sound track. Give one that has, or ask for none."
            )
        self._stream = max(
            container.streams.audio, key=lambda own: own.disposition.default in own.disposition
        )
        early, first_frame = self._read_to_first_frame()
        self._fills_gaps = first_frame is not None and form.demuxer in _KEEPS_GAPS
        for other in container.streams:
            if other is not self._stream:
                other.discard = type(other.discard).all
        self._decoder = self._stream.codec_context
        if self._decoder is None:
            raise FormatError(f"{file.name}: PyAV has no decoder for this audio. Convert it to FLAC.")
        self._codec: str = self._decoder.codec.canonical_name
        self._decoder.thread_count = 1
        if self._codec == "flac":
            self._decoder.options = {"err_detect": "crccheck+explode"}
        # Only a decoded frame has the true rate: HE-AAC doubles that of its header.
        self._packets, self._head = self._demux(early), list[Any]()
        self._read: list[Any] = []
        for packet in self._packets:
            self._read.append(packet)
            self._head += self._decoder.decode(packet)
            if len(self._head) > 1:
                break
        if not self._head:
            raise file.cut_off("it has no samples")
        self.rate: int = self._head[0].sample_rate
        self.channels: int = self._head[0].layout.nb_channels
        self._origin: int = self._head[0].pts or 0
        self._per_tick = float(self._stream.time_base * self.rate)
        self._has_sizes = self._codec in (*_EQUAL_FRAMES, "opus") and len(self._head) > 1
        self._shift = 0
        """From the times after a seek to true positions."""
        delay = 0.0 if first_frame is None else float(self._origin * self._stream.time_base) - first_frame
        self.delay = delay if abs(delay) > _IN_SYNC else 0.0
        """The seconds from a video's first frame to its first sample."""

    def _read_to_first_frame(self) -> tuple[list[Any], float | None]:
        """The packets of sound before a video's first frame, and that frame's time. A cover is no video."""
        videos = [v for v in self._container.streams.video if v.disposition.attached_pic not in v.disposition]
        early = []
        for packet in self._container.demux(self._stream, videos[0]) if videos else ():
            if packet.stream is self._stream:
                early.append(packet)
            elif packet.size:
                # An edit list can hide the first packets.
                return early, float(max(packet.pts or 0, videos[0].start_time or 0) * packet.time_base)
        return early, None

    def count(self, first: int, stop: int) -> int:
        """The position of the track's end, or `stop` if that comes sooner. It reads on from `first`."""
        has_times = self._per_tick == 1 and self._codec.startswith(_EXACT_TIMES)
        has_times &= (self._form.demuxer, self._codec) != ("caf", "alac")  # Its last packet claims too much.
        stated = round((self._stream.duration or 0) * self._per_tick)
        is_whole_mp3 = self._form.stated_frames and self._has_sizes and not first and stop > stated
        if is_whole_mp3 and has_stated_frames(self._file, self._form):
            skipped = round(self._origin * self._per_tick)
            return min(stated, self._form.stated_frames * self._head[1].samples - skipped)
        if self._has_sizes:
            ends = self._ends_by_size(first)
        elif has_times:  # So only the last packets matter.
            ends = self._ends_by_time(max(first, min(stop, stated)))
        else:
            start, frames = self.frames(first)
            ends = accumulate((frame.samples for frame in frames), initial=start)
        # After a jump to a guessed time, FFmpeg no longer knows where the padding at the end begins.
        if self._even_frame_bytes() and stated:
            stop = min(stop, stated)
        end = 0
        for end in ends:
            if end >= stop:
                return stop
        self._check_whole(end)
        return end

    def frames(self, first: int) -> tuple[int, Iterator[Any]]:
        """The decoded frames from `first` or a little before it, and the position of the first of them."""
        seeks = self._seek(first)
        packets = chain(self._packets, [None])
        frames = chain.from_iterable(map(self._decoder.decode, packets))
        if not seeks:
            return 0, self._checked(chain(self._head, frames), 0)
        if (frame := next(frames, None)) is None:
            return first, iter(())
        start = self._position(frame.pts)
        return start, self._checked(chain([frame], frames), start)

    def _checked(self, frames: Iterator[Any], position: int) -> Iterator[Any]:
        # FFmpeg passes over an Ogg page or a FLAC frame that is damaged. In other files, times may jump.
        is_gapless = self._form.demuxer in ("ogg", "flac")
        for frame in frames:
            if frame.sample_rate != self.rate or frame.layout.nb_channels != self.channels:
                raise self._file.joined("its rate or its channels change midway")
            if (is_gapless or self._fills_gaps) and (gap := self._gap(frame.pts, position)):
                if is_gapless:
                    raise self._file.damaged(f"samples are missing at {position / self.rate:.1f} s")
                yield from (_silence(frame, min(gap - at, self.rate)) for at in range(0, gap, self.rate))
                position += gap
            position += frame.samples
            yield frame

    def _gap(self, ticks: int | None, position: int) -> int:
        """The samples that are missing between `position` and what begins at `ticks`."""
        gap = self._position(ticks) - position if ticks else 0
        return gap if gap > _IN_SYNC * self.rate else 0

    def _ends_by_time(self, first: int) -> Iterator[int]:
        packets = self._packets if self._seek(first) else chain(self._read, self._packets)
        end = None
        for packet in packets:
            if packet.pts is None or (self._form.demuxer == "flac" and end not in (None, packet.pts)):
                raise self._file.damaged(f"frames are missing at {(end or 0) / self.rate:.1f} s")
            end = packet.pts + (packet.duration or 0)
            yield end - self._origin

    def _ends_by_size(self, first: int) -> Iterator[int]:
        """As the decoder would count, with what the container tells it to leave out at either end."""
        seeks, frame, skip = self._seek(first), self._head[1].samples, 0
        end = None if seeks else 0
        for packet in self._packets if seeks else chain(self._read, self._packets):
            size, padding = _opus_samples(memoryview(packet)) if self._codec == "opus" else frame, 0
            if packet.has_sidedata("skip_samples"):
                ahead, padding = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
                skip = ahead or skip
            size, skip = max(size - skip, 0), max(skip - size, 0)
            end = self._position(packet.pts) if end is None else end
            if not packet.is_discard:
                end += self._gap(packet.pts, end) if self._fills_gaps else 0
                end += size - padding if padding <= size else size
            yield end

    def _seek(self, first: int) -> bool:
        """Whether it moved. Near the start it is quicker to read on, and in some formats safer."""
        demuxer, ahead = self._form.demuxer, first - int(_PREROLL * self.rate)
        can_seek = self._codec.startswith("pcm_") or demuxer in _SEEKABLE
        if ahead < self.rate or not can_seek or (demuxer, self._codec) == ("ogg", "flac"):
            return False
        ticks = int(ahead / self._per_tick)
        # Some demuxers refuse a time past their end. Those of MP3 and AAC only guess where that is.
        if self._stream.duration and demuxer not in ("mp3", "aac"):
            ticks = max(min(ticks, int(self._stream.duration - self.rate / self._per_tick)), 0)
        if frame_bytes := self._even_frame_bytes():
            self._container.flags |= require("av", "Reading audio").container.Flags.fast_seek.value
            ticks -= int(_PREROLL * self.rate / self._per_tick)
        self._decoder.flush_buffers()
        try:
            self._container.seek(self._origin + ticks, stream=self._stream)
            packets = self._demux()
            packet = next(packets)
        except (EOFError, StopIteration):
            self._packets = iter(())
            return True
        self._packets = chain([packet], packets)
        if self._has_sizes and (frame_bytes or self._per_tick > 1):
            # Such times are rounded or guessed, but the frames have one length.
            frame, stated = self._head[1].samples, self._position(packet.pts)
            second, anchor = self._head[0].samples, self._read[-1].pos
            frames = (packet.pos - anchor) / frame_bytes if frame_bytes else (stated - second) / frame
            shift = second + round(frames) * frame - stated
            self._shift = shift if frame_bytes or abs(shift) <= 2 * self._per_tick else 0
        return True

    def _even_frame_bytes(self) -> float:
        """The average size of an MP3's frames, if its bit rate and its header agree that all are alike."""
        if not (self._form.even_frames and self._has_sizes and self._decoder.bit_rate):
            return 0
        size = float(self._decoder.bit_rate * self._head[1].samples / 8 / self.rate)
        return size if abs((self._form.end - self._read[0].pos) / size - self._form.even_frames) < 2 else 0

    def _position(self, ticks: int | None) -> int:
        if ticks is None:
            raise FormatError(f"{self._file.name}: it has no times to find a span by. Convert it to FLAC.")
        return round((ticks - self._origin) * self._per_tick) + self._shift

    def _demux(self, early: Iterable[Any] = ()) -> Iterator[Any]:
        packets = (packet for packet in chain(early, self._container.demux(self._stream)) if packet.size)
        if self._form.demuxer != "mp3":
            for packet in packets:
                # Raw samples come in blocks of one size, and FFmpeg marks the shorter last one.
                is_short = packet.is_corrupt and not self._codec.startswith("pcm_")
                if is_short or (
                    self._form.demuxer == "aac" and packet.size < _adts_bytes(memoryview(packet))
                ):
                    raise self._file.cut_off("the data of a frame is incomplete")
                yield packet
            return
        # Tags and padding may end an MP3, or lie where two were joined. Other bytes took the place of frames.
        gap = None
        for packet in packets:
            start = bytes(memoryview(packet)[:3])
            if start[0] == 0xFF and packet.size > 4:
                if gap is not None:
                    raise self._file.damaged(f"there is no valid frame at byte {gap:,}")
                yield packet
            elif start not in (b"ID3", b"TAG", b"APE"):
                gap = packet.pos or 0

    def _check_whole(self, end: int) -> None:
        if self._form.is_container:
            check_container(self._file)
        stated = (self._stream.duration or 0) * self._per_tick
        if end < stated and (self._form.is_short or self._form.demuxer in ("flac", "aiff", "nistsphere")):
            raise self._file.cut_off(f"it has {end / self.rate:.2f} of its {stated / self.rate:.2f} seconds")


def _silence(like: Any, samples: int) -> Any:
    frame = type(like)(like.format.name, like.layout.name, samples)
    frame.sample_rate, frame.time_base = like.sample_rate, like.time_base
    level = b"\x80" if like.format.name.startswith("u8") else b"\0"
    for plane in frame.planes:
        plane.update(level * plane.buffer_size)
    return frame


def _adts_bytes(packet: memoryview) -> int:
    """The length that a frame of raw AAC states."""
    return int.from_bytes(packet[3:6]) >> 5 & 0x1FFF if len(packet) > 6 else 7


def _opus_samples(packet: memoryview) -> int:
    code = packet[0] & 3
    frames = packet[1] & 63 if code == 3 and len(packet) > 1 else min(code + 1, 2)
    return frames * _OPUS_FRAMES[packet[0] >> 3]

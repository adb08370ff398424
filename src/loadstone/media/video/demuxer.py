"""The video track of an open file: PyAV's demuxer and decoder, held to the deadline."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from loadstone.errors import FormatError
from loadstone.extras import require
from loadstone.media.file import MediaFile
from loadstone.media.video.bitstream import (
    PICTURE_READERS,
    BrokenPacket,
    NalFormat,
    Picture,
    has_hole,
    mpeg4_picture,
)
from loadstone.media.video.containers.detect import Container
from loadstone.media.video.containers.tracks import Track

_NO_STAMP = -(2**63)
_ANY_PICTURE = Picture()


class Undecodable(Exception):
    """The decoder refused a packet, concealed damage in it, or gave no frame for it."""


def brings_settings(packet: Any) -> bool:
    """Whether the container changes the codec's settings at this packet, as in a joined mov file."""
    return any(side_data.data_type in ("new_extradata", "palette") for side_data in packet.iter_sidedata())


class Demuxer:
    def __init__(self, file: MediaFile, container: Container) -> None:
        self.av = require("av", "Reading video")
        self.file, self.container = file, container
        self._open()
        try:
            self._set_up_decoder()
        except BaseException:
            self._demuxer.close()
            raise
        place = list(self._demuxer.streams.video).index(self.track)
        self.orientation, self.listed_packets = (*container.tracks[place:], Track())[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._demuxer.close()

    def packets(self) -> Iterator[Any]:
        """The packets from the present position on."""
        with self._blaming_the_file():
            for packet in self._demuxer.demux(self.track):
                self.file.check_deadline()
                self._awaits_keyframe &= not packet.is_keyframe
                if self._awaits_keyframe:
                    continue
                if packet.is_corrupt:
                    raise self.file.cut_off("the data of a frame is incomplete")
                if packet.size:
                    yield packet
        self.file.check_deadline()

    def stamp(self, packet: Any) -> int:
        """A packet's time in ticks."""
        ticks = packet.pts if self.container.has_times_of_showing else packet.dts
        return _NO_STAMP if ticks is None else int(ticks)

    def picture(self, packet: Any) -> Picture:
        if self.nal:
            return self.nal.picture(memoryview(packet))
        if self.codec == "mpeg4" and not self.container.has_times_of_showing:
            return mpeg4_picture(memoryview(packet))
        describe = PICTURE_READERS.get(self.codec)
        return describe(memoryview(packet)) if describe else _ANY_PICTURE

    def seek(self, stamp: int) -> None:
        """Try to move to the keyframe at or before `stamp`. The caller checks where that led."""
        with self._blaming_the_file(), suppress(self.av.FFmpegError):
            self._demuxer.seek(stamp, stream=self.track)

    def rewind(self) -> None:
        self._demuxer.close()
        self._open()

    def decode(self, packet: Any, number: int) -> list[Any]:
        """The frames that this packet completes. Each has the number of its own packet as its `pts`."""
        self.file.check_deadline()
        try:
            if has_hole(self.codec, self.nal, memoryview(packet)):
                raise Undecodable
            if packet.is_discard:  # FFmpeg would drop its frame, and with it any report of damage
                packet = self._with_data(packet, memoryview(packet))
            packet.pts = packet.dts = number
            return list(self.decoder.decode(packet))
        except BrokenPacket as error:
            raise Undecodable from error
        except self.av.FFmpegError as error:
            if self.nal and self.picture(packet).is_hidden:
                return []  # the decoder takes in a packet of headers alone, and then complains
            raise Undecodable from error

    def expect_reordering(self, frames: int) -> None:
        """H.264 need not say how far it reorders frames. Left to guess, FFmpeg drops the first late ones."""
        if self.codec == "h264":
            self.decoder.reorder_depth = max(self.decoder.reorder_depth, frames)

    def drain(self) -> list[Any]:
        """The frames that the decoder holds back. It is then ready for any keyframe."""
        try:
            frames = list(self.decoder.decode(None))
        except self.av.FFmpegError as error:
            raise Undecodable from error
        self.decoder.flush_buffers()
        return frames

    def read_headers(self, packet: Any, *, of_picture: bool = False) -> None:
        """Show the decoder the settings in a packet, and if asked its picture's size, but no pixels."""
        data = memoryview(packet)
        # The decoder takes in the headers, and then complains that the picture is missing.
        with suppress(self.av.FFmpegError, BrokenPacket):
            if self.nal:
                headers = self.nal.headers(data, of_slices=of_picture)
            else:
                headers = bytes(data[:128] if of_picture else data)
            # An empty packet would end the stream, and not deliver its side data.
            self.decoder.decode(self._with_data(packet, headers or bytes(4)))
        if self.decoder.is_open:
            self.decoder.flush_buffers()

    def _with_data(self, packet: Any, data: bytes | memoryview) -> Any:
        copy = self.av.Packet(len(data))  # made this way, it has the padding that decoders read into
        copy.update(data)
        for side_data in packet.iter_sidedata():
            copy.set_sidedata(side_data)
        return copy

    def _open(self) -> None:
        source, repaired = self.file.source, self.container.repaired
        path = None if repaired else source.path
        options = {"protocol_whitelist": "file" if path else "none"}
        self._awaits_keyframe = self.container.is_broadcast
        if self.container.is_broadcast:
            options["fflags"] = "+genpts"  # a program stream need not give every frame a time
        else:
            # Otherwise FFmpeg decodes several frames to guess at what the packets tell exactly.
            options |= {"codec_whitelist": "none", "probesize": "32"}
        if self.container.demuxer == "mov":
            options["enable_drefs"] = "0"  # a track can name another file that holds its data
        # Tags that are not UTF-8 stop PyAV 18 unless it is told otherwise. Later ones have no such option.
        lenient = {"metadata_errors": "replace"} if self.av.__version__.startswith("18.") else {}
        self.file.check_deadline()
        with self._blaming_the_file():
            self._demuxer = self.av.open(
                f"file:{path}" if path else io.BytesIO(repaired or source.read()),
                mode="r",
                format=self.container.demuxer,
                container_options=options,
                options=self._pixel_limit() if self.container.is_broadcast else {},
                timeout=max(self.file.seconds_left(), 0.001),
                **lenient,
            )
        self.track = self._main_track()
        for other in self._demuxer.streams:
            if other is not self.track:
                other.discard = self.av.stream.Discard.all

    def _main_track(self) -> Any:
        """The first of the default video tracks. Cover art and thumbnails are stored as video too."""
        kinds, streams = self.av.stream.Disposition, self._demuxer.streams
        stills = kinds.attached_pic | kinds.timed_thumbnails | kinds.still_image
        if tracks := [track for track in streams.video if not track.disposition & stills]:
            return max(tracks, key=lambda track: bool(track.disposition & kinds.default))
        cause = "has only audio, and no video" if streams.audio else "has no video track, or a damaged header"
        self._demuxer.close()
        raise FormatError(f"{self.file.name}: this file {cause}. Pass a video.")

    def _pixel_limit(self) -> dict[str, str]:
        # FFmpeg counts the padding of rows too. The exact limit is checked on each frame.
        return {"max_pixels": str(min(2 * self.file.limits.max_image_pixels + (1 << 20), 2**31 - 1))}

    def _set_up_decoder(self) -> None:
        self.decoder = self.track.codec_context
        if self.decoder is None:
            raise FormatError(
                f"{self.file.name}: PyAV has no decoder for this video, or its header is damaged. "
                "If it plays, convert it to H.264."
            )
        self.file.check_size(self.decoder.width, self.decoder.height)
        self.codec: str = self.decoder.codec.canonical_name
        self.nal = NalFormat.of(self.codec, self.decoder.extradata)
        # FFmpeg's own threads lose reports of damage, so each of ours has a whole stream instead.
        self.decoder.thread_count = 1
        self.decoder.options = {
            **self._pixel_limit(),
            # These two mark the frames that they conceal, and "explode" refuses sound open GOPs.
            "err_detect": "crccheck" if self.codec in ("h264", "mpeg4") else "crccheck+explode",
        }

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        # The last two come from a seek to an impossible place within bytes.
        except (self.av.FFmpegError, ValueError, OverflowError) as error:
            self.file.check_deadline()
            raise self.file.damaged(f"FFmpeg says: {getattr(error, 'strerror', error)}") from error

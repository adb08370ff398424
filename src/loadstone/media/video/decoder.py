"""Decode the planned runs of a file, and hand over each chosen frame as RGB."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loadstone.errors import FormatError
from loadstone.media.file import MediaFile
from loadstone.media.orientation import turn_upright
from loadstone.media.pixels import transform
from loadstone.media.steps import Resize
from loadstone.media.video.clip import Deliver
from loadstone.media.video.containers.detect import Container
from loadstone.media.video.demuxer import Demuxer, Undecodable
from loadstone.media.video.index import Index, decode_plainly
from loadstone.media.video.packet_runs import PacketRun, plan_runs, share_out
from loadstone.tensors.frameworks import Array

_WORTH_A_SEEK = 16
"""Fewer packets than this are read and dropped instead."""


@dataclass(frozen=True)
class FileReader:
    file: MediaFile
    container: Container
    index: Index
    seconds_left: float
    """What indexing left of the deadline. The time between indexing and decoding does not count."""

    def __call__(self, indices: Sequence[int], deliver: Deliver, threads: int) -> None:
        file = replace(self.file, deadline=time.monotonic() + self.seconds_left)
        if not self.index.can_seek:
            with Demuxer(file, self.container) as stream:
                _Decoder(stream, self.index, deliver).count_up_to(indices)
            return
        runs = plan_runs(self.index, indices)

        def work(share: list[PacketRun]) -> None:
            with Demuxer(file, self.container) as stream:
                decoder = _Decoder(stream, self.index, deliver)
                for run in share:
                    decoder.decode(run)

        workers = min(threads, len(runs))
        if workers == 1:
            work(runs)
            return
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, share_out(runs, workers)))


class _Cursor:
    """Fetches packets by rising number, and checks that they are the ones in the index."""

    def __init__(self, stream: Demuxer, index: Index) -> None:
        self._stream, self._table = stream, index.packets
        self._keys = np.flatnonzero(index.packets["is_key"])
        self._packets, self._number = stream.packets(), -1
        self._packet: Any = None
        self._seeking_works = True

    def fetch(self, number: int, *, may_seek: bool = False) -> Any:
        place = int(self._keys.searchsorted(number, "right")) - 1 if may_seek and self._seeking_works else -1
        if place >= 0 and self._keys[place] - self._number > _WORTH_A_SEEK:
            self._seek(int(self._keys[place]))
        while self._number < number:
            self._packet, self._number = next(self._packets, None), self._number + 1
            if not self._matches(self._table[self._number]):
                raise self._stream.file.changed()
        return self._packet

    def _seek(self, key: int) -> None:
        self._stream.seek(int(self._table["stamp"][key]))
        self._packets = self._stream.packets()
        self._packet = next(self._packets, None)
        landed = np.flatnonzero(self._matches(self._table[: key + 1]))
        if len(landed):
            self._number = int(landed[-1])
            return
        # The file's own index is wrong or missing. Reading packets is still far cheaper than decoding.
        self._seeking_works = False
        self._stream.rewind()
        self._packets, self._number = self._stream.packets(), -1

    def _matches(self, rows: Any) -> Any:
        packet = self._packet
        if packet is None:
            return False
        is_there = (rows["position"] == (packet.pos or 0)) & (rows["size"] == packet.size)
        return is_there & (rows["stamp"] == self._stream.stamp(packet))


class _Decoder:
    def __init__(self, stream: Demuxer, index: Index, deliver: Deliver) -> None:
        self._stream, self._index, self._deliver = stream, index, deliver
        self._cursor = _Cursor(stream, index)
        self._reformatter = stream.av.video.reformatter.VideoReformatter()
        self._setups = deque(np.flatnonzero(index.packets["sets_up"]).tolist())

    def decode(self, run: PacketRun) -> None:
        self._catch_up(run)
        stream, due = self._stream, deque(run.frames)
        try:
            for number in run.packets:
                packet = self._cursor.fetch(number, may_seek=number == run.packets[0])
                self._take(self._decode(packet, number, run), due, run)
            self._take(stream.drain(), due, run)
            if due:
                raise Undecodable
        except Undecodable as error:
            frame = due[0] if due else run.frames[-1]
            where = f"frame {frame:,} at {self._index.times[frame]:.2f} s"
            raise stream.file.damaged(f"it cannot be decoded near {where}") from error

    def count_up_to(self, indices: Sequence[int]) -> None:
        due, packets = deque(indices), self._index.packets
        for number, frame in enumerate(decode_plainly(self._stream, packets, len(packets))):
            if number == due[0]:
                self._deliver(due.popleft(), self._pixels(frame))
            if not due:
                return
        raise self._stream.file.changed()

    def _catch_up(self, run: PacketRun) -> None:
        """Give the decoder the settings that the skipped packets would have given it."""
        while self._setups and self._setups[0] <= run.packets[-1]:
            if (number := self._setups.popleft()) < run.packets[0]:
                self._stream.read_headers(self._cursor.fetch(number, may_seek=True))
        self._stream.expect_reordering(run.reordering)

    def _decode(self, packet: Any, number: int, run: PacketRun) -> list[Any]:
        try:
            return self._stream.decode(packet, number)
        except Undecodable:
            if number in run.leading:
                return []
            raise

    def _take(self, frames: list[Any], due: deque[int], run: PacketRun) -> None:
        """Every frame must be sound and come in its turn, because the chosen ones may rest on it."""
        for frame in frames:
            if frame.pts in run.leading:
                continue
            if frame.is_corrupt or frame.pts is None:
                raise Undecodable
            if due and frame.pts == self._index.packet_of_frame[due[0]]:
                if due[0] in run.wanted:
                    self._deliver(due[0], self._pixels(frame))
                due.popleft()

    def _pixels(self, frame: Any) -> Array:
        stream = self._stream
        stream.file.check_size(frame.width, frame.height)
        try:
            # The matrix and the range come from the frame.
            rgb = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        except stream.av.FFmpegError as error:
            raise FormatError(
                f"{stream.file.name}: FFmpeg cannot turn its {frame.format.name} frames into RGB "
                f"({error.strerror}). Convert it to H.264 with BT.709 colours."
            ) from error
        upright = turn_upright(rgb, stream.orientation)
        if upright.shape[1::-1] == self._index.size:
            return upright
        return transform(upright, [Resize(*self._index.size)])  # the size changes within the video

"""A video or a recording while it is being read: its bytes, its name for errors, and its deadline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from loadstone.errors import FormatError, file_error
from loadstone.limits import Limits, past_limit
from loadstone.media.sources import EncodedMedia


@dataclass(frozen=True)
class MediaFile:
    source: EncodedMedia
    limits: Limits
    deadline: float
    """On the clock of `time.monotonic`."""
    content: str = "video"
    """What is read of it, for errors."""

    @property
    def name(self) -> str:
        return self.source.name

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.source.open() as raw:
                yield raw
        except OSError as error:
            raise file_error(self.name, error) from error

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            limit = self.limits.max_video_seconds
            raise past_limit(self.name, "reading the video took too many seconds", "max_video_seconds", limit)

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.limits.max_image_pixels:
            what = f"its frames have {width}x{height} pixels"
            raise past_limit(self.name, what, "max_image_pixels", self.limits.max_image_pixels)

    def damaged(self, cause: str) -> FormatError:
        return FormatError(
            f"{self.name}: the {self.content} is damaged ({cause}). Download or copy it again."
        )

    def cut_off(self, cause: str) -> FormatError:
        return FormatError(
            f"{self.name}: the {self.content} is cut off ({cause}). Download or copy it again."
        )

    def ends_early(self, size: int, part: str, part_end: int) -> FormatError:
        return self.cut_off(f"the file has {size:,} bytes, but {part} runs to byte {part_end:,}")

    def joined(self, sign: str) -> FormatError:
        target = "audio.flac" if self.content == "audio" else "video.mp4"
        return FormatError(
            f"{self.name}: {sign}, as in files that were joined. Convert it with `ffmpeg -i FILE {target}`."
        )

    def changed(self) -> FormatError:
        return FormatError(f"{self.name}: the file changed while it was being read. Read it again.")

"""The rules for choosing frames that several families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.chat.families.layout import Sampling
from loadstone.chat.model.pretrained import Section
from loadstone.errors import UsageError
from loadstone.media.video import sample


@dataclass(frozen=True)
class FrameSettings:
    """The settings do_sample_frames, fps and num_frames, with the defaults of the model's processor."""

    samples: bool
    fps: float | None
    num_frames: int | None

    @classmethod
    def read(
        cls, video: Section, *, samples: bool = True, fps: float | None = None, num_frames: int | None = None
    ) -> "FrameSettings":
        """A null in the file turns a default off, as it does in transformers."""
        return cls(
            video.flag("do_sample_frames", samples),
            video.number("fps", None if "fps" in video.values else fps),
            video.integer("num_frames", None if "num_frames" in video.values else num_frames),
        )

    def wanted(self, sampling: Sampling) -> tuple[float | None, int | None]:
        """A rate or a count, of which the caller's rate wins. With neither, all frames are wanted."""
        if sampling.fps or not self.samples:
            return sampling.fps, None
        if self.fps and self.num_frames:
            raise UsageError(
                "the model's video settings have both fps and num_frames, which exclude each other. "
                "Set one of them to null, or put one in the video's part."
            )
        return self.fps, self.num_frames

    def choose(self, sampling: Sampling) -> Sequence[int]:
        """transformers' usual rule: the first frame of each of so many equal stretches."""
        (fps, count), total = self.wanted(sampling), len(sampling.window)
        count = max(int(sampling.seconds * fps), 1) if fps else count or total
        return stretch_starts(sampling.window, min(bounded_count(count, sampling), total))

    def describe(self) -> dict[str, Any]:
        return {"do_sample_frames": self.samples, "fps": self.fps, "num_frames": self.num_frames}


def stretch_starts(window: range, count: int) -> list[int]:
    return [window[at * len(window) // count] for at in range(count)]


def bounded_count(count: int, sampling: Sampling) -> int:
    """`count`, held within the caller's min_frames and max_frames."""
    count = max(count, min(sampling.min_frames or 1, len(sampling.window)))
    return min(count, sampling.max_frames or count)


def bounded(indices: Sequence[int], sampling: Sampling) -> Sequence[int]:
    """A family's own choice, or even steps where the caller asks for more or fewer frames."""
    count = bounded_count(len(indices), sampling)
    return indices if count == len(indices) else sample(sampling.window, count)

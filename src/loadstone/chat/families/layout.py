"""What a family is told about a medium, and what it answers. Sizes are (width, height)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loadstone.chat.families.outputs import Concatenate, Output, Placement, Shape
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO, Modality
from loadstone.media.arrangement import Arrangement
from loadstone.media.pixels import Normalization
from loadstone.media.steps import Filter, Size, View


@dataclass(frozen=True)
class Overrides:
    """What the caller sets in place of the model's own settings."""

    image_token: str | None = None
    patch_size: int | None = None
    merge_size: int | None = None
    temporal_patch_size: int | None = None
    split_images: bool | None = None
    control_tokens: Sequence[str] = ()

    def describe(self) -> dict[str, Any]:
        """The fields are arguments of `from_pretrained`, so their names do not change."""
        return vars(self) | {"control_tokens": list(self.control_tokens)}


@dataclass(frozen=True, kw_only=True)
class VisionInput:
    """How a model takes its images, or its videos."""

    token: str
    """The token that the model replaces with what it sees."""
    key: str = "pixel_values"
    arrangement: Arrangement
    """The order of the pixels. The pictures of one medium join on its `picture_axis`."""
    normalization: Normalization
    filter: Filter
    unit: int = 1
    """The side of the square of pixels that one token stands for, where sizes are multiples of it."""
    resizes: bool = True
    """The setting do_resize."""
    pad_to: Shape = ()
    """The least length of the leading axes of one medium's pixels. Zeros fill the rest."""
    join: Placement = field(default=Concatenate())
    fields: Mapping[str, Output] = field(default_factory=dict)
    """The arrays that go with the pixels. `Family.medium_fields` gives their values."""

    def describe(self) -> dict[str, Any]:
        arrangement, normalization = self.arrangement, self.normalization
        return {
            "token": self.token,
            "patches": [arrangement.patch, arrangement.merge, arrangement.temporal],
            "normalization": [normalization.mean, normalization.std, normalization.rescale],
            "filter": self.filter,
            "unit": self.unit,
            "do_resize": self.resizes,
            "pad_to": self.pad_to,
        }


@dataclass(frozen=True, kw_only=True)
class AudioInput:
    """How a model takes its audio."""

    token: str
    """The token that the model replaces with what it hears."""
    key: str = "input_features"
    fields: Mapping[str, Output]
    """The features and the arrays that go with them. `Family.audio_fields` gives their values."""
    sampling_rate: int = 16_000
    most_samples: int | None = None
    """The longest clip that the model hears whole."""
    in_video: bool = False
    """Whether a video's sound track can go between its frames."""


@dataclass(frozen=True)
class Bounds:
    """The caller's limits on the area of one image or frame. None leaves a limit to the model's settings."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    """For all time steps of a video together."""
    budget: int | None = None
    """This frame's share of the sample's pixel budget."""
    shrink_to: int | None = None
    """Set to make the sample fit in max_length. A family ignores it where it would save no tokens."""

    def ceiling(self, *, shrinking: bool = True, steps: int | None = None) -> int | None:
        """The lowest upper limit. With the number of time `steps`, `total_pixels` is among them."""
        share = max(self.total_pixels // steps, 1) if self.total_pixels and steps else None
        limits = (self.max_pixels, self.budget, self.shrink_to if shrinking else None, share)
        return min((limit for limit in limits if limit is not None), default=None)

    def within(self, low: int, high: int, *, shrinking: bool = True) -> tuple[int, int]:
        """The range of areas, given the model's own."""
        low = low if self.min_pixels is None else self.min_pixels
        high = self.max_pixels or (with_room(low, high) if self.min_pixels else high)
        high = min(high, self.ceiling(shrinking=shrinking) or high)
        return min(low, high), high

    def is_plain(self, low: int, high: int) -> bool:
        """Whether the range is one that transformers could be given, so that its rounding applies."""
        asked = low if self.min_pixels is None else self.min_pixels, self.max_pixels or high
        return self.total_pixels is None and self.within(low, high) == asked


def with_room(low: int, high: int) -> int:
    """The model's `high`, or where the caller's `low` is above it, one with room to round in."""
    return high if high >= low else 2 * low


@dataclass(frozen=True)
class MediumShape:
    """A medium after the caller's crop, padding or stretch, and with its frames chosen."""

    size: Size
    bounds: Bounds = Bounds()
    times: Sequence[float] | None = None
    """The seconds at which each frame is shown, a doubled one twice, or None for a still."""
    duration: float = 0.0
    """The seconds of the whole video."""
    number: int = 0
    """Which of the sample's images it is, or which of its videos, from 0."""
    count: int = 1
    """How many images the sample has, or how many videos."""
    fps: float = 0.0
    """The average rate of the whole video."""
    samples: int = 0
    """The length of a clip, whose `size` is (0, 0), or of the sound that goes with a video."""
    seconds: float = 0.0
    """The time that a video's frames stand for, together."""

    @property
    def modality(self) -> Modality:
        if self.times is not None:
            return VIDEO
        return AUDIO if self.samples else IMAGE


@dataclass(frozen=True)
class Layout:
    """What becomes of one medium: the views cut from it, and its part of the prompt."""

    views: tuple[View, ...]
    """In the model's order. Every frame of a video gets them all."""
    text: str
    """What replaces the placeholder, with one token of a medium for each of the `runs`."""
    runs: tuple[int, ...]
    """How often each of those tokens is repeated."""
    wrapped: bool = False
    """Whether `text` also replaces what the template writes around the placeholder."""
    main: int = 0
    """The view that shows the whole picture best. Sizes and boxes are given in its pixels."""
    notes: tuple[float, ...] = ()
    """Numbers that `medium_fields` needs and the pictures do not tell. They are stored with them."""
    audio_tokens: int = 0
    """How many of the `tokens` stand for sound."""

    @classmethod
    def of_audio(cls, text: str, tokens: int) -> "Layout":
        return cls((), text, (tokens,), audio_tokens=tokens)

    @property
    def tokens(self) -> int:
        return sum(self.runs)


class Tiles(NamedTuple):
    """Pictures of one size that follow each other."""

    number: int
    size: Size


@dataclass(frozen=True)
class ResizedShape:
    """A medium once its views are cut: all that is stored of it beside the pixels."""

    modality: Modality
    tiles: tuple[Tiles, ...]
    """The pictures of the image, or of each frame. Neighbouring views of one size count together."""
    taken: int = 1
    """How many frames were taken."""
    copies: int = 1
    """2 where the model gets each frame twice."""
    seconds: float = 0.0
    """The time that a video's frames stand for, together."""
    notes: tuple[float, ...] = ()
    samples: int = 0
    """The length of a clip, which has no `tiles`, or of a video's sound."""

    @property
    def frames(self) -> int:
        """How many frames the model gets."""
        return self.taken * self.copies

    @property
    def sizes(self) -> list[Size]:
        """The size of every picture that the model gets, in its order."""
        return [tiles.size for tiles in self.tiles for _ in range(tiles.number)] * self.frames


@dataclass(frozen=True)
class Sampling:
    """The stretch of a video to choose frames from, and the caller's wishes."""

    window: range
    source_fps: float
    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    videos: int = 1
    """How many videos the conversation has."""

    @property
    def seconds(self) -> float:
        return len(self.window) / self.source_fps

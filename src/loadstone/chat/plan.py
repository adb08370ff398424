"""What a conversation will become, known before any medium is decoded."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families.grounding import BoxFormat, required
from loadstone.chat.families.layout import Layout, ResizedShape
from loadstone.chat.modalities import Kind
from loadstone.chat.text.prompt import IGNORED
from loadstone.errors import UsageError
from loadstone.media.audio import Recording
from loadstone.media.images import ImageInfo
from loadstone.media.steps import Crop, Resize, Size, Step, size_after
from loadstone.media.video import Video, sample
from loadstone.tensors.frameworks import Array

__all__ = ["Box", "MediumPlan", "Plan"]


class Box(NamedTuple):
    """A box or a point, in the pixels of the upright source image. It may reach outside that."""

    label: str
    """Empty where it has none."""
    coordinates: tuple[float, ...]
    """(left, top, right, bottom), or (x, y)."""


@dataclass(frozen=True)
class SampledVideo:
    """A video and the frames to take of it."""

    video: Video
    indices: tuple[int, ...]
    seconds: float
    """The time that those frames stand for, together."""
    duration: float
    in_memory: bool
    """Whether the frames are arrays already, so that holding them all at once costs nothing."""
    sampled: bool = False
    """Whether the frames were spread evenly for the caller, so that others between them would do too."""
    start: float = 0.0
    """When those `seconds` begin."""
    sound: Recording | None = None
    """Its track over that time, where the model is to hear it."""

    def fewer(self, most: int) -> "SampledVideo":
        """At most so many of the frames, spread over the same time."""
        if most >= len(self.indices):
            return self
        pool = range(self.indices[0], self.indices[-1] + 1) if self.sampled else self.indices
        return replace(self, indices=tuple(pool[place] for place in sample(range(len(pool)), most)))


Probed = ImageInfo | SampledVideo | Recording


def sound_of(source: Probed) -> Recording | None:
    if isinstance(source, SampledVideo):
        return source.sound
    return source if isinstance(source, Recording) else None


@dataclass(frozen=True, kw_only=True)
class MediumPlan:
    """One image, video or clip of audio. Sizes are (width, height), and (0, 0) for audio."""

    kind: Kind
    """"image", "video" or "audio"."""
    where: str
    """Its place in the conversation, such as "messages[0].content[1]"."""
    source_size: Size
    """Upright, before any resize."""
    size: Size
    """As the model sees it. Where it is cut into tiles, that is all of them side by side."""
    tokens: int
    """How many tokens stand for it."""
    indices: tuple[int, ...] = field(default=(), repr=False)
    """The frames taken of a video."""
    times: tuple[float, ...] = field(default=(), repr=False)
    """The seconds at which those frames appear."""
    boxes: tuple[Box, ...] = field(default=(), repr=False)
    """The conversation's boxes and points in this image."""
    _box_format: BoxFormat | str = field(repr=False)
    """Or the name of a family that has none."""
    _layout: Layout = field(repr=False)
    _source: Probed = field(repr=False, compare=False)
    _shape: ResizedShape = field(repr=False)

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every resize, crop and pad that leads from `source_size` to `size`."""
        return self._layout.views[self._layout.main].steps if self._layout.views else ()

    @property
    def audio_tokens(self) -> int:
        """How many of the `tokens` stand for sound."""
        return self._layout.audio_tokens

    @property
    def audio_seconds(self) -> float:
        """The length of a clip, or of the sound that goes with a video."""
        return self._sound.seconds if self._sound else 0.0

    @property
    def _sound(self) -> Recording | None:
        return sound_of(self._source)

    @property
    def frames(self) -> int:
        """How many frames are taken, or 1 for an image. A doubled frame counts once."""
        return len(self.indices) or 1

    def to_resized(self, box: ArrayLike) -> Array:
        """Return pixel coordinates of the upright source as those of what the model sees.

        `box` is (left, top, right, bottom), a point (x, y), or an array of either. Nothing is clipped.
        """
        scale, shift = self._mapping()
        points, shape = _points_of(box)
        mapped: Array = points * scale + shift
        return mapped.reshape(shape)

    def from_resized(self, box: ArrayLike) -> Array:
        """The inverse of `to_resized`: return `box` in the pixels of the source."""
        scale, shift = self._mapping()
        points, shape = _points_of(box)
        mapped: Array = (points - shift) / scale
        return mapped.reshape(shape)

    def read_boxes(self, text: str) -> list[Box]:
        """Return the boxes and points in a `text` that the model wrote about this image, in source pixels.

        Decode with `skip_special_tokens=False`, since some models mark names and points with tokens. Nothing
        is clipped. Raises `UsageError` for a family that has no way to write boxes.
        """
        if not isinstance(text, str):
            raise UsageError(f"read_boxes takes text, not a {type(text).__name__}. Decode the ids first.")
        form = required(self._box_format)
        return [
            Box(label, tuple(self.from_resized(form.to_pixels(numbers, self.size)).tolist()))
            for label, numbers in form.read(text)
        ]

    def _mapping(self) -> tuple[Array, Array]:
        if not self._layout.views:
            raise UsageError(f"{self.where} is audio, which has no pixels. Take an image's plan.")
        scale, shift, size = np.ones(2), np.zeros(2), self.source_size
        for step in self.steps:
            if isinstance(step, Resize):
                factor = np.divide((step.width, step.height), size)
                scale, shift = scale * factor, shift * factor
            else:
                shift = shift + np.multiply((step.left, step.top), -1 if isinstance(step, Crop) else 1)
            size = size_after(size, [step])
        return scale, shift


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """The exact tokens of a sample, and the sizes of its media."""

    input_ids: Array = field(repr=False)
    """As in the sample."""
    labels: Array | None = field(repr=False)
    """-100 where nothing is learnt, or None without `train`."""
    length: int
    """The number of tokens."""
    media: tuple[MediumPlan, ...]
    """In the order of the prompt."""
    cut_tokens: int = 0
    """How many tokens overflow="truncate" took away."""
    dropped_messages: int = 0
    """How many messages overflow="drop_turns" took away."""
    shrunk: bool = False
    """Whether overflow="shrink" lowered a resolution or a frame count."""

    @property
    def vision_tokens(self) -> int:
        """How many tokens stand for images and videos."""
        return sum(medium.tokens for medium in self.media) - self.audio_tokens

    @property
    def audio_tokens(self) -> int:
        """How many stand for sound."""
        return sum(medium.audio_tokens for medium in self.media)

    @property
    def text_tokens(self) -> int:
        """How many stand for no medium."""
        return self.length - self.vision_tokens - self.audio_tokens

    @property
    def supervised_tokens(self) -> int:
        """How many have a label."""
        return 0 if self.labels is None else int(np.count_nonzero(self.labels != IGNORED))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        labels = None if self.labels is None else self.labels.tobytes()
        overflow = self.cut_tokens, self.dropped_messages, self.shrunk
        return self.input_ids.tobytes(), labels, self.media, overflow


def _points_of(box: ArrayLike) -> tuple[Array, tuple[int, ...]]:
    try:
        values = np.asarray(box, np.float64)
    except (TypeError, ValueError):
        values = np.zeros(())
    if values.shape[-1:] not in ((2,), (4,), (0,)):
        raise UsageError(
            f"{box!r:.80} is not a box. Give (left, top, right, bottom), (x, y), or rows of those."
        )
    return values.reshape(-1, 2), values.shape

"""What a family is: settings, and methods that return values. It does arithmetic, and touches no pixels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families.grounding import BoxFormat
from loadstone.chat.families.layout import (
    AudioInput,
    Bounds,
    Layout,
    MediumShape,
    Overrides,
    ResizedShape,
    Sampling,
    VisionInput,
)
from loadstone.chat.families.outputs import Output, PerToken, Shape
from loadstone.chat.families.packing import Packing
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO, Medium, Modality
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Settings
from loadstone.media.video import Video, choose_frames, frames_between
from loadstone.tensors.frameworks import Array

Sample = dict[str, Array]
Side = Literal["left", "right"]
TokenIds = Mapping[str, int]
"""The id of each token that the family names."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family subclasses this, adds its own settings as fields, and overrides what differs."""

    name: str
    placeholders: MediaTokens
    packing: Packing
    """What keeps the samples of a packed row apart."""
    image: VisionInput | None = None
    video: VisionInput | None = None
    audio: AudioInput | None = None
    audio_refusal: str = ""
    """Why a model of a kind that hears has no `audio`."""
    outputs: Mapping[str, Output] = field(default_factory=dict)
    """The arrays that `token_fields` and `sample_fields` give."""
    position_rule: PerToken = field(default=PerToken())
    training_side: Side = "right"
    """Where a batch with labels is padded, unless the caller says."""
    default_options: Mapping[str, Any] = field(default_factory=dict)
    """Options of `from_pretrained` whose default is another for this family."""
    box_format: BoxFormat | None = None
    """None where the model is not known to point at things."""
    assumed_fps: float | None = None
    """The rate of frames that come without one, or None if the model is not told any times."""

    # The views and the tokens of a medium.

    def lay_out(self, medium: MediumShape) -> Layout:
        raise NotImplementedError

    def lay_out_all(self, media: Sequence[MediumShape]) -> Iterator[Layout]:
        """For a model that sizes a sample's media together."""
        return (self.lay_out_audio(m.samples) if m.modality is AUDIO else self.lay_out(m) for m in media)

    def lay_out_audio(self, samples: int) -> Layout:
        raise NotImplementedError

    def longest_clip(self, samples: int) -> int | None:
        """The most samples that the model hears. It may be None for any clip of `samples` that fits."""
        return self.audio.most_samples if self.audio else None

    def dummy_side(self) -> int:
        """The side of the image that `dummy_image` adds."""
        return 2 * self.image.unit if self.image and not self.image.resizes else 64

    # The frames of a video.

    def part_options(self, media: Sequence[Medium]) -> Sequence[Mapping[str, Any]]:
        """The options of each of a sample's media, for a family that shares frames out among them."""
        return [medium.options for medium in media]

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        """The frames to take where the caller has not said how many."""
        raise NotImplementedError

    def frames_between(self, video: Video, start: float | None, end: float | None) -> range:
        return frames_between(video, start, end)

    def frames_at(self, video: Video, times: Sequence[float]) -> Sequence[int]:
        return choose_frames(video, times=times)

    def frame_count(self, asked: int, available: int) -> int:
        """How many frames `num_frames` gives. Frames repeat where that is more than are available."""
        return asked

    # The arrays beside ids and pixels.

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        """This medium's rows of the `fields` of its `VisionInput`."""
        return {}

    def audio_fields(self, clips: Sequence[Array]) -> Sample:
        """The `fields` of `audio`, for a sample's clips and sound tracks as mono float32."""
        raise NotImplementedError

    def sample_fields(self, media: Sequence[ResizedShape]) -> Mapping[str, ArrayLike]:
        return {}

    def token_fields(self, input_ids: Array, ids: TokenIds) -> Mapping[str, ArrayLike]:
        return {}

    def batch_flags(self, samples: Sequence[Sample], ids: TokenIds) -> dict[str, Any]:
        """The model's arguments that hold for a whole padded batch, and are no arrays."""
        return {}

    def needs_positions(self, samples: Sequence[Sample], ids: TokenIds) -> bool:
        """Whether the model would count the positions of this batch wrongly by itself."""
        return False

    def positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        """One sample's position_ids, with the tokens on the axis of `position_rule`."""
        return np.arange(len(sample["input_ids"]))

    def packed_positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        return self.positions(sample, ids)

    def row_positions(self, row: Mapping[str, Array], boundaries: Array) -> Array:
        """The position_ids of a whole packed row, for a model that they must suit together."""
        return row["position_ids"]

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        """For pixels with padding: the shape of the real part of each entry of their first axis.

        `batch` is a sample or a batch, of arrays or tensors. Stacked pixels count as if concatenated.
        """
        return None

    # What `save_pretrained` writes for transformers. Each setting must be one that its processor follows.

    def bounds_settings(self, bounds: Bounds) -> Settings:
        """The settings that come nearest to the caller's min_pixels and max_pixels."""
        return {}

    def override_settings(self) -> Mapping[str, Settings]:
        """For fields of `Overrides`, the settings that give the value which this family has."""
        return {}

    # The fingerprint.

    def settings(self) -> dict[str, Any]:
        """The subclass's own settings as plain JSON. The keys and values are a stored format."""
        return {}

    def describe(self) -> dict[str, Any]:
        shared = {str(modality.name): found.describe() for modality, found in self.vision.items()}
        return {"name": self.name, **shared, "settings": self.settings()}

    # What follows from the above.

    @cached_property
    def vision(self) -> dict[Modality, VisionInput]:
        return {modality: found for modality, found in ((IMAGE, self.image), (VIDEO, self.video)) if found}

    def input_of(self, modality: Modality) -> VisionInput:
        if modality not in self.vision:
            raise ValueError(f"the {self.name} family takes no such medium")
        return self.vision[modality]

    @cached_property
    def inputs(self) -> tuple[VisionInput, ...]:
        return tuple(self.vision.values())

    @cached_property
    def media_inputs(self) -> tuple[VisionInput | AudioInput, ...]:
        return (*self.inputs, self.audio) if self.audio else self.inputs

    @cached_property
    def all_outputs(self) -> dict[str, Output]:
        """Every array that a sample can have beside ids and labels."""
        outputs: dict[str, Output] = {}
        for found in self.inputs:
            outputs |= {found.key: Output(None, found.join), **found.fields}
        return {**self.outputs, **outputs, **(self.audio.fields if self.audio else {})}


@dataclass(frozen=True, kw_only=True)
class ConvertingFamily(Family):
    """A family that makes the arrays itself, from the uint8 pictures of its views.

    `outputs` lists them all. It needs no `image` and no `video`.
    """

    def convert(
        self,
        input_ids: Array,
        media: Sequence[ResizedShape],
        pictures: Sequence[Sequence[Array]],
        pixel_dtype: np.dtype[Any],
    ) -> Sample:
        """`pictures` has, for each medium and each of its `tiles`, (pictures, height, width, 3)."""
        raise NotImplementedError


@dataclass(frozen=True)
class Registration:
    """How a family is found and loaded."""

    name: str
    load: Callable[[Pretrained, Overrides], Family]
    model_types: tuple[str, ...]
    """As config.json has them. Without that file, the processor's class is matched against them."""
    other_names: tuple[str, ...] = ()
    models: str = ""
    takes: tuple[Modality, ...] = (IMAGE, VIDEO)
    """These two are for the manual's table."""
    processors: tuple[str, ...] = ()
    """The stems of the processor classes that it equals, beside those that are named as it is."""
    is_published_with_code: bool = False
    """Whether the publisher's folders name a processor in their own code, which the family equals."""
    overrides: tuple[str, ...] = ()
    """The fields of `Overrides` that `load` follows. The others are refused."""
    also_packs: tuple[str, ...] = ()
    """The types of other families' models that its packed rows suit too."""
    claims: Callable[[Pretrained, bool], bool] | None = None
    """Tells its models where their type does not. The flag says whether a family has that type."""
    declines: Callable[[Pretrained], bool] | None = None
    """Tells the models of its types that it cannot serve."""

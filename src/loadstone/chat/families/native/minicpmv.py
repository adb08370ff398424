"""MiniCPM-V 4.6: an overview and then slices, with every patch side by side on the last axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, settings
from loadstone.chat.families.frames import bounded
from loadstone.chat.families.layout import (
    Bounds,
    Layout,
    MediumShape,
    Overrides,
    ResizedShape,
    Sampling,
    VisionInput,
)
from loadstone.chat.families.outputs import Concatenate, Output
from loadstone.chat.families.packing import BY_KERNELS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.media.arrangement import Arrangement
from loadstone.media.steps import Resize, Size, View

_TAGS = {
    "image": ("<image>", "</image>"),
    "slice": ("<slice>", "</slice>"),
    "image_id": ("<image_id>", "</image_id>"),
}


@dataclass(frozen=True)
class Slicing:
    side: int
    """A view has about the area of a square of this side."""
    most: int
    """The most slices. 1 gives only the overview."""

    def within(self, ceiling: int | None) -> "Slicing":
        """Fewer slices, and then a smaller overview, so that their area stays under `ceiling`."""
        if ceiling is None:
            return self
        return Slicing(min(self.side, math.isqrt(ceiling)), min(self.most, max(ceiling // self.side**2, 1)))

    def grid(self, size: Size) -> Size:
        """Columns and rows: near the number of views that the area fills, and closest in aspect."""
        wanted = min(math.ceil(size[0] * size[1] / self.side**2), self.most)
        counts = [
            count for count in (wanted - 1, wanted, wanted + 1) if 1 < count <= self.most and wanted > 1
        ]
        grids = [
            (count // rows, rows) for count in counts for rows in range(1, count + 1) if not count % rows
        ]
        aspect = math.log(size[0] / size[1])
        return min(
            grids, key=lambda grid: (abs(aspect - math.log(grid[0] / grid[1])), -grid[1]), default=(1, 1)
        )

    def view_size(self, width: float, height: float, unit: int, *, enlarge: bool = True) -> Size:
        if enlarge or width * height > self.side**2:
            aspect = width / height
            height = int(self.side / math.sqrt(aspect))
            width = int(height * aspect)
        return _nearest_multiple(width, unit), _nearest_multiple(height, unit)


@dataclass(frozen=True, kw_only=True)
class MiniCpmV(Family):
    image_slicing: Slicing
    video_slicing: Slicing
    numbers_media: bool
    samples: bool
    max_frames: int
    tags: Mapping[str, tuple[str, str]]

    def lay_out(self, medium: MediumShape) -> Layout:
        vision, frames = self.input_of(medium.modality), len(medium.times or [0])
        slicing = self.video_slicing if medium.times else self.image_slicing
        slicing = slicing.within(medium.bounds.ceiling(steps=frames))
        size = geometry.grown_to(medium.size, medium.bounds.min_pixels)
        columns, rows = slicing.grid(size)
        sliced = columns * rows > 1
        overview = slicing.view_size(*size, vision.unit, enlarge=not sliced)
        views, runs = [View((Resize(*overview, vision.filter),))], [geometry.tokens_of(overview, vision)]
        text = vision.token.join(self.tags["image"])
        if sliced:
            cell = _nearest_multiple(size[0], columns) / columns, _nearest_multiple(size[1], rows) / rows
            tile = slicing.view_size(*cell, vision.unit)
            views.append(View((Resize(tile[0] * columns, tile[1] * rows, vision.filter),), tile))
            runs += [geometry.tokens_of(tile, vision)] * (columns * rows)
            text += "\n".join([vision.token.join(self.tags["slice"]) * columns] * rows)
        number = str(medium.number).join(self.tags["image_id"]) if self.numbers_media else ""
        return Layout(tuple(views), number + text * frames, tuple(runs * frames), main=len(views) - 1)

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        window, fps, most = sampling.window, sampling.fps or 1, sampling.max_frames or self.max_frames
        if not (self.samples or sampling.fps):
            return bounded(window, sampling)
        if sampling.seconds * fps > most:
            # A long video is cut into tenths of a second, of which so many are taken.
            tenths = max(int(sampling.seconds / 0.1), 1)
            times = [
                round(at * 0.1, 1) for at in np.linspace(0, tenths - 1, min(most, tenths), dtype=int).tolist()
            ]
        else:
            times = [at / fps for at in range(math.ceil(sampling.seconds * fps))]
        return bounded(
            [window[min(int(time * sampling.source_fps), len(window) - 1)] for time in times], sampling
        )

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        vision = self.input_of(medium.modality)
        patch = vision.arrangement.patch
        return {
            key: [(height // patch, width // patch) for width, height in medium.sizes]
            for key in vision.fields
        }

    def bounds_settings(self, bounds: Bounds) -> Settings:
        image, video = (own.within(bounds.max_pixels) for own in (self.image_slicing, self.video_slicing))
        return {
            section: {"scale_resolution": own.side, "max_slice_nums": own.most}
            for section, own in (("image", image), ("video", video))
        }

    def override_settings(self) -> Mapping[str, Settings]:
        return {
            "split_images": {
                section: {"slice_mode": self.image_slicing.most > 1} for section in ("image", "video")
            }
        }

    def settings(self) -> dict[str, Any]:
        return {
            "slicing": [[slicing.side, slicing.most] for slicing in (self.image_slicing, self.video_slicing)],
            "use_image_id": self.numbers_media,
            "do_sample_frames": self.samples,
            "max_num_frames": self.max_frames,
            "tags": dict(self.tags),
        }


def _nearest_multiple(length: float, unit: int) -> int:
    return max(round(length / unit), 1) * unit


def _read_input(section: Section, token: str, suffix: str) -> VisionInput:
    settings.require(section, do_resize=True)
    merges = {"16x": 4, "4x": 2}.get(section.text("downsample_mode") or "16x")
    if merges is None:
        raise section.wrong("downsample_mode", '"16x" or "4x"')
    patch = section.integer("patch_size", 14)
    return VisionInput(
        token=token,
        key=f"pixel_values{suffix}",
        arrangement=Arrangement("1 c y (n h w x)", patch),
        normalization=settings.read_normalization(section, settings.HALVES),
        filter=settings.read_filter(section, 3),
        unit=patch * merges,
        join=Concatenate(axis=-1),
        fields={f"target_sizes{suffix}": Output(np.int32, row=(2,))},
    )


def _read_slicing(section: Section, split: bool | None) -> Slicing:
    slicing = Slicing(section.integer("scale_resolution", 448), section.integer("max_slice_nums", 9))
    saved = section.flag("slice_mode", True)
    return slicing if (saved if split is None else split) else replace(slicing, most=1)


def load(model: Pretrained, overrides: Overrides) -> MiniCpmV:
    image, video = model.image, model.video
    tags = {
        name: (model.token(f"{name}_start_token") or start, model.token(f"{name}_end_token") or end)
        for name, (start, end) in _TAGS.items()
    }
    tokens = MediaTokens(
        image=model.token("image_token") or "<|image_pad|>",
        video=model.token("video_token") or "<|video_pad|>",
        videos="video",
        control=tuple(token for pair in tags.values() for token in pair),
    )
    settings.require(video, stack_frames=1)
    for section in (video, model.processor):
        settings.without_effect(section, "use_image_id")
    return MiniCpmV(
        name="minicpm-v",
        placeholders=tokens,
        packing=BY_KERNELS,
        image=_read_input(image, tokens.image, ""),
        video=_read_input(video, tokens.video, "_videos"),
        image_slicing=_read_slicing(image, overrides.split_images),
        video_slicing=_read_slicing(video, overrides.split_images),
        numbers_media=image.flag("use_image_id", True),
        samples=video.flag("do_sample_frames", True),
        max_frames=video.integer("max_num_frames", 128),
        tags=tags,
    )


FAMILIES = [
    Registration(
        "minicpm-v",
        load,
        ("minicpmv4_6",),
        overrides=("split_images",),
        models="MiniCPM-V 4.6",
        is_published_with_code=True,
    )
]

SPELLINGS = Spellings(
    tags={
        IMAGE: (r"\(<image>\./</image>\)|<image>\./</image>|<image>(?:<\|image_pad\|>)+</image>",),
        VIDEO: (r"\(<video>\./</video>\)",),
        AUDIO: (r"\(<audio>\./</audio>\)",),
    },
)

"""SmolVLM, SmolVLM2 and Idefics3: square tiles, then an overview of the whole picture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, grids, settings
from loadstone.chat.families.layout import (
    Bounds,
    Layout,
    MediumShape,
    Overrides,
    ResizedShape,
    Sampling,
    VisionInput,
)
from loadstone.chat.families.outputs import Output, Shape, Stack
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.errors import UsageError
from loadstone.media.arrangement import PLANES
from loadstone.media.steps import Resize, Size, Step, View, size_after

_MASK = "pixel_attention_mask"
_FAKE, _GLOBAL = "<fake_token_around_image>", "<global-img>"
_LONGEST_SIDE = 4096
_MOST_TILES_ACROSS = 6  # The vocabulary has row and column tokens up to this.

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_SMALL = f"{_UNITS} sixteen seventeen eighteen nineteen".split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


@dataclass(frozen=True, kw_only=True)
class SmolVLM(Family):
    tile: int
    tile_tokens: int
    split: bool
    longest_edge: int | None
    """The side that an image is first scaled to, or None to leave its size."""
    video_longest_edge: int | None
    fps: float
    max_frames: int

    def lay_out(self, medium: MediumShape) -> Layout:
        if medium.times is not None:
            return self._lay_out_video(medium, medium.times)
        image, tile, token, bounds = self.input_of(IMAGE), self.tile, self.placeholders.image, medium.bounds
        overview = f"{_FAKE}{_GLOBAL}{token}{_FAKE}"
        if not self.split:
            steps = self._to_one_tile(medium.size, self.longest_edge, image, bounds)
            return Layout((View(steps),), overview, (self.tile_tokens,))
        steps = self._to_tiles(medium.size, bounds)
        columns, rows = steps[-1].width // tile, steps[-1].height // tile
        if rows == columns == 1:
            return Layout((View(steps),), overview, (self.tile_tokens,))
        lines = [
            "".join(f"{_FAKE}<row_{row + 1}_col_{column + 1}>{token}" for column in range(columns))
            for row in range(rows)
        ]
        runs = (self.tile_tokens,) * (rows * columns + 1)
        views = View(steps, (tile, tile)), View((*steps, Resize(tile, tile, image.filter)))
        return Layout(views, "\n".join([*lines, "", overview]), runs)

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        window, fps = sampling.window, sampling.fps or self.fps
        most = sampling.max_frames or max(self.max_frames, sampling.min_frames or 0)
        count = min(max(round(fps * sampling.seconds), sampling.min_frames or 1), most)
        first, last = 0, len(window) - 1
        # A long video loses its first and last second.
        if sampling.seconds - 2 > most * fps:
            first, last = int(sampling.source_fps), min(int(len(window) - sampling.source_fps), last)
        return [window[at] for at in np.unique(np.linspace(first, last, count, dtype=int)).tolist()]

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        return {_MASK: np.ones((len(medium.sizes), self.tile, self.tile), np.bool_)}

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        """The model tells a padding tile by its zeros."""
        if _MASK not in batch:
            return None
        return [(3 if real else 0,) for real in batch[_MASK][..., 0, 0].reshape(-1).tolist()]

    def bounds_settings(self, bounds: Bounds) -> Settings:
        """Its one setting bounds the longer side. This is the side that a picture of 4:3 gets."""
        steps = self._to_tiles((4 * self.tile, 3 * self.tile), bounds)
        is_changed = self.split and self.longest_edge and steps[0].width != self.longest_edge
        return {"image": {"size": {"longest_edge": steps[0].width}}} if is_changed else {}

    def override_settings(self) -> Mapping[str, Settings]:
        tokens = {"processor": {"image_seq_len": self.tile_tokens}}
        return {
            "split_images": {"image": {"do_image_splitting": self.split}},
            "patch_size": tokens,
            "merge_size": tokens,
        }

    def settings(self) -> dict[str, Any]:
        return {
            "tile": self.tile,
            "tile_tokens": self.tile_tokens,
            "split": self.split,
            "longest_edge": self.longest_edge,
            "video_longest_edge": self.video_longest_edge,
            "fps": self.fps,
            "max_frames": self.max_frames,
        }

    def _lay_out_video(self, medium: MediumShape, times: Sequence[float]) -> Layout:
        steps = self._to_one_tile(medium.size, self.video_longest_edge, self.input_of(VIDEO), medium.bounds)
        block = f"{_FAKE}{_GLOBAL}{self.placeholders.image}{_FAKE}"
        # The model was trained on these very words.
        opening = (
            f"You are provided the following series of {in_words(len(times))} frames "
            f"from a {timedelta(seconds=int(medium.duration))} [H:MM:SS] video.\n"
        )
        frames = "".join(f"\nFrame from {int(at // 60):02d}:{int(at % 60):02d}:{block}" for at in times)
        return Layout((View(steps),), f"{opening}{frames}\n\n", (self.tile_tokens,) * len(times))

    def _to_one_tile(
        self, size: Size, edge: int | None, vision: VisionInput, bounds: Bounds
    ) -> tuple[Step, ...]:
        first = geometry.downscale(size, bounds, self.tile**2) or _scaled(size, edge, vision)
        return (*first, Resize(self.tile, self.tile, vision.filter))

    def _to_tiles(self, size: Size, bounds: Bounds) -> tuple[Step, ...]:
        """The model's own grid, or the nearest one whose tiles' area is within the bounds."""
        tile, vision = self.tile, self.input_of(IMAGE)

        def steps_for(edge: int | None) -> tuple[Step, ...]:
            scaled = _scaled(size, edge, vision)
            return (*scaled, Resize(*_whole_tiles(size_after(size, scaled), tile), vision.filter))

        steps, ceiling = steps_for(self.longest_edge), bounds.ceiling() or math.inf
        across = max(steps[-1].width, steps[-1].height) // tile
        while steps[-1].width * steps[-1].height < (bounds.min_pixels or 0) and across < _MOST_TILES_ACROSS:
            across += 1
            steps = steps_for(across * tile)
        while steps[-1].width * steps[-1].height > ceiling and across > 1:
            across -= 1
            steps = steps_for(across * tile)
        return steps


def _scaled(size: Size, edge: int | None, vision: VisionInput) -> tuple[Step, ...]:
    """Scale the longer side to `edge`, and the other to an even number."""
    if edge is None:
        return ()
    edge, ratio = min(edge, _LONGEST_SIDE), size[0] / size[1]
    other = int(edge / ratio) if ratio >= 1 else int(edge * ratio)
    other = max(other + other % 2, 1)
    return (Resize(edge, other, vision.filter) if ratio >= 1 else Resize(other, edge, vision.filter),)


def _whole_tiles(size: Size, tile: int) -> Size:
    def up(side: int) -> int:
        return max(math.ceil(side / tile), 1) * tile

    width, height = size
    if width >= height:
        return up(width), up(int(up(width) / (width / height)))
    return up(int(up(height) * (width / height))), up(height)


def in_words(number: int) -> str:
    """A number below a million in British English."""
    if number < 20:
        return _SMALL[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_SMALL[number % 10]}" if number % 10 else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    ending = "" if not rest else f"{' and' if rest < 100 else ','} {in_words(rest)}"
    return f"{in_words(count)} {name}{ending}"


def load_smolvlm(model: Pretrained, overrides: Overrides) -> SmolVLM:
    if overrides.temporal_patch_size not in (None, 1):
        raise UsageError("SmolVLM takes each frame by itself, so temporal_patch_size can only be 1.")
    image, video = model.image, model.video
    sampling = video.section("video_sampling")
    tile = image.section("max_image_size").integer("longest_edge", 364)
    fps = sampling.number("fps", video.number("fps", 1.0))
    takes_video = model.config.text("model_type") == "smolvlm" or model.processor_class == "SmolVLMProcessor"
    token = model.token("image_token") or "<image>"
    named = Section(model.tokenizer.where, model.named_tokens)
    settings.require(named, fake_image_token=_FAKE, global_image_token=_GLOBAL)
    placeholders = MediaTokens(
        image=overrides.image_token or token,
        video=overrides.image_token or token,
        stock_image=token,
        control=(_FAKE,),
        # The published template has no branch for video, and writes its text as it writes any other.
        videos="text" if takes_video else None,
    )
    splits = image.flag("do_image_splitting", True)
    if video.section("max_image_size").integer("longest_edge", tile) != tile:
        raise settings.unsupported(video, "max_image_size")
    # The processor's apply_chat_template samples in transformers, whatever do_sample_frames says.
    settings.without_effect(video, "do_sample_frames", "do_image_splitting")
    return SmolVLM(
        name="smolvlm",
        placeholders=placeholders,
        packing=BY_POSITIONS,
        image=_read_input(image, placeholders.image),
        video=_read_input(video, placeholders.image),
        assumed_fps=fps,
        tile=tile,
        tile_tokens=_read_tile_tokens(model, overrides, tile),
        split=splits if overrides.split_images is None else overrides.split_images,
        longest_edge=_read_edge(image, image.section("size")),
        video_longest_edge=_read_edge(video, video.section("size") or sampling.section("video_size")),
        fps=fps,
        max_frames=sampling.integer("max_frames", video.integer("num_frames", 64)),
    )


def _read_input(section: Section, token: str) -> VisionInput:
    settings.require(section, do_pad=True)
    settings.without_effect(section, "return_row_col_info", "video_sampling")
    return VisionInput(
        token=token,
        arrangement=PLANES,
        normalization=settings.read_normalization(section, settings.HALVES),
        filter=settings.read_filter(section, 1),
        join=Stack(),
        fields={_MASK: Output(np.bool_, Stack(), required=False)},
    )


def _read_edge(section: Section, size: Section) -> int | None:
    if size and size.get("longest_edge") is None:
        raise section.wrong("size", "an object with longest_edge")
    return size.integer("longest_edge", 4 * 364) if section.flag("do_resize", True) else None


def _read_tile_tokens(model: Pretrained, overrides: Overrides, tile: int) -> int:
    stated = model.processor.integer("image_seq_len", None)
    if stated and not (overrides.patch_size or overrides.merge_size):
        return stated
    patch = overrides.patch_size or model.vision.integer("patch_size", 14)
    merge = overrides.merge_size or model.config.integer("scale_factor", 2)
    return geometry.tokens_across(tile, patch, merge) ** 2


FAMILIES = [
    Registration(
        "smolvlm",
        load_smolvlm,
        ("smolvlm", "idefics3"),
        overrides=(*grids.PATCH_OVERRIDES, "split_images"),
        models="SmolVLM, SmolVLM2 and Idefics3",
    )
]

SPELLINGS = Spellings(
    tags={IMAGE: (r"<fake_token_around_image>(?:<global-img>)?(?:<image>)+<fake_token_around_image>",)},
    marks=("<fake_token_around_image>",),
)

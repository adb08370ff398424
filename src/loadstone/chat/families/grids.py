"""What the families share that take rows of patches with a grid: their inputs, and M-RoPE."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry
from loadstone.chat.families.layout import (
    Bounds,
    MediumShape,
    Overrides,
    ResizedShape,
    VisionInput,
    with_room,
)
from loadstone.chat.families.outputs import Output, PerToken
from loadstone.chat.families.protocol import Family, TokenIds
from loadstone.chat.families.settings import read_filter, read_normalization
from loadstone.chat.modalities import IMAGE, VIDEO, Modality
from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import UsageError
from loadstone.media.arrangement import Arrangement
from loadstone.media.pixels import Normalization
from loadstone.media.steps import Size
from loadstone.tensors.frameworks import Array

MERGE_BLOCKS = "(n h w i j) (c t y x)"
"""Qwen's order: a row for each patch, with the patches of one token together."""
PATCH_OVERRIDES = ("image_token", "patch_size", "merge_size", "temporal_patch_size")
TOKEN_TYPES = {"mm_token_type_ids": Output(np.int64, PerToken())}
GRID = Output(np.int64, row=(3,))

TokenGrid = tuple[int, int, int, np.float32]
"""Tokens in time, down and across, and the distance between the positions of two time steps."""


def read_input(
    model: Pretrained,
    overrides: Overrides,
    token: str,
    modality: Modality,
    *,
    normalization: Normalization,
    patch: int = 14,
    pattern: str = MERGE_BLOCKS,
    resample: int = 3,
) -> VisionInput:
    """`normalization`, `patch` and `resample` hold where the model's files do not say."""
    section, vision = model.video if modality is VIDEO else model.image, model.vision
    patch = section.integer("patch_size", vision.integer("patch_size", patch))
    merge = section.integer("merge_size", vision.integer("spatial_merge_size", 2))
    temporal = section.integer("temporal_patch_size", vision.integer("temporal_patch_size", 2))
    patch, merge = overrides.patch_size or patch, overrides.merge_size or merge
    temporal = overrides.temporal_patch_size or temporal
    return VisionInput(
        token=token,
        key="pixel_values_videos" if modality is VIDEO else "pixel_values",
        arrangement=Arrangement(
            pattern, patch, merge if "i" in pattern else 1, temporal if "t" in pattern else 1
        ),
        normalization=read_normalization(section, normalization),
        filter=read_filter(section, resample),
        unit=patch * merge,
        resizes=section.flag("do_resize", True),
        fields={f"{modality.name}_grid_thw": GRID},
    )


def fit_together(medium: MediumShape, vision: VisionInput, frames: int, low: int, high: int) -> Size:
    """The size of each of `frames`, where the model's `low` and `high` bound the area of all together."""
    bounds, unit, temporal = medium.bounds, vision.unit, vision.arrangement.temporal
    size, padded = geometry.at_least_one_unit(medium.size, unit), math.ceil(frames / temporal) * temporal
    if bounds == Bounds():
        return geometry.fit_area(size, unit, low, high, frames=padded)
    if bounds.min_pixels is not None:
        low = bounds.min_pixels * padded
    high = bounds.total_pixels * temporal if bounds.total_pixels else with_room(low, high)
    high = min(high, (bounds.ceiling() or high) * padded)
    return geometry.fit_under(size, unit, min(low, high), high, frames=padded)


@dataclass(frozen=True, kw_only=True)
class GridFamily(Family):
    """Each medium has one view, and a grid of its patches in time, down and across."""

    def grid_of(self, medium: ResizedShape) -> tuple[int, int, int]:
        arrangement, (width, height) = self.input_of(medium.modality).arrangement, medium.tiles[0].size
        steps = math.ceil(medium.frames / arrangement.temporal)
        return steps, height // arrangement.patch, width // arrangement.patch

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        return {next(iter(self.input_of(medium.modality).fields)): [self.grid_of(medium)]}


@dataclass(frozen=True, kw_only=True)
class MRopeFamily(GridFamily):
    """Positions have three axes: text counts up on all, and a medium's tokens by time, row and column."""

    outputs: Mapping[str, Output] = field(default_factory=TOKEN_TYPES.copy)
    position_rule: PerToken = field(default=PerToken(axis=1))

    def token_types(self, input_ids: Array, ids: TokenIds) -> Array:
        """1 on the tokens of an image, and 2 on those of a video."""
        types = np.zeros(len(input_ids), np.int64)
        types[input_ids == ids[self.input_of(VIDEO).token]] = 2
        types[input_ids == ids[self.input_of(IMAGE).token]] = 1
        return types

    def video_grids(self, sample: Mapping[str, Array]) -> Iterator[TokenGrid]:
        """Each time step has positions of its own, as an image has."""
        for steps, down, across, interval in token_grids(sample, "video_grid_thw", self.input_of(VIDEO)):
            yield from [(1, down, across, interval)] * steps

    def token_fields(self, input_ids: Array, ids: TokenIds) -> Mapping[str, ArrayLike]:
        return {key: self.token_types(input_ids, ids) for key in TOKEN_TYPES if key in self.outputs}

    def positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        types = self.token_types(sample["input_ids"], ids)
        grids = {1: token_grids(sample, "image_grid_thw", self.input_of(IMAGE)), 2: self.video_grids(sample)}
        slots, positions = np.flatnonzero(types), np.empty((3, len(types)), np.int64)
        done = used = following = 0
        while used < len(slots):
            start = int(slots[used])
            steps, down, across, interval = next(grids[int(types[start])], (0, 0, 0, np.float32(1)))
            count = steps * down * across
            if not count or np.count_nonzero(types[start : start + count] == types[start]) != count:
                raise UsageError(
                    "The sample's image tokens do not match its grids. Do not cut or edit input_ids."
                )
            positions[:, done:start] = np.arange(following, following + start - done)
            block = np.indices((steps, down, across))
            block[0] = (np.arange(steps, dtype=np.float32) * interval).astype(np.int64)[:, None, None]
            positions[:, start : start + count] = block.reshape(3, -1) + following + start - done
            done, used = start + count, used + count
            following = int(positions[:, done - 1].max()) + 1
        positions[:, done:] = np.arange(following, following + len(types) - done)
        return positions

    def packed_positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        """The three axes are no plain count, so one goes before them to show where each sample starts."""
        return np.vstack([np.arange(len(sample["input_ids"])), self.positions(sample, ids)])


def token_grids(sample: Mapping[str, Array], key: str, vision: VisionInput) -> Iterator[TokenGrid]:
    merge = vision.arrangement.merge
    for steps, down, across in sample.get(key, ()):
        yield int(steps), int(down) // merge, int(across) // merge, np.float32(1)

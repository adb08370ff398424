"""LFM2-VL: a small picture near its own size, and a large one as tiles with that view as a thumbnail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, settings, tiling
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, Overrides, ResizedShape, VisionInput
from loadstone.chat.families.outputs import Concatenate, Output, Shape
from loadstone.chat.families.packing import BY_KERNELS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.modalities import IMAGE
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Settings
from loadstone.media.arrangement import Arrangement
from loadstone.media.steps import Resize, Size, View

_MASK, _SHAPES = "pixel_attention_mask", "spatial_shapes"


@dataclass(frozen=True, kw_only=True)
class Lfm2VL(Family):
    areas: tuple[int, int]
    """The range for a picture that is not tiled, and for a thumbnail."""
    tiled_above: float
    tile: int
    tiles: tuple[int, int]
    has_thumbnail: bool
    start: str
    end: str
    thumbnail: str

    def lay_out(self, medium: MediumShape) -> Layout:
        image, tile, size = self.input_of(IMAGE), (self.tile, self.tile), self._fit(medium)
        views, text, runs = (
            [View((Resize(*size, image.filter),))],
            image.token,
            [geometry.tokens_of(size, image)],
        )
        if grid := self._grid(medium):
            places = [(row + 1, column + 1) for row in range(grid[1]) for column in range(grid[0])]
            tiled = View((Resize(grid[0] * self.tile, grid[1] * self.tile, image.filter),), tile)
            extra = int(self.has_thumbnail and len(places) > 1)
            views, runs = (
                [tiled, *views * extra],
                [geometry.tokens_of(tile, image)] * len(places) + runs * extra,
            )
            if len(places) > 1:
                text = "".join(f"<|img_row_{row}_col_{column}|>{image.token}" for row, column in places)
                text += f"{self.thumbnail}{image.token}" * extra
        return Layout(tuple(views), f"{self.start}{text}{self.end}", tuple(runs))

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        image = self.input_of(IMAGE)
        shapes = np.array(medium.sizes)[:, ::-1] // image.arrangement.patch
        patches = shapes.prod(axis=1, keepdims=True)
        return {_MASK: np.arange(max(image.pad_to[1], patches.max())) < patches, _SHAPES: shapes}

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        return [(down * across,) for down, across in batch[_SHAPES].tolist()]

    def bounds_settings(self, bounds: Bounds) -> Settings:
        area = self.input_of(IMAGE).unit ** 2
        high = min(self.areas[1], bounds.max_pixels or self.areas[1])
        low = min(self.areas[0] if bounds.min_pixels is None else bounds.min_pixels, high)
        least, most = tiling.tile_range(self.tiles, bounds, (self.tile, self.tile))
        fewest_tokens, most_tokens = max(low // area, 1), max(high // area, 1)
        image = {"min_image_tokens": fewest_tokens, "max_image_tokens": most_tokens, "min_tiles": least}
        tolerance = self.tiled_above / (most_tokens * area)
        return {"image": image | {"max_tiles": most, "max_pixels_tolerance": tolerance}}

    def override_settings(self) -> Mapping[str, Settings]:
        return {"split_images": {"image": {"do_image_splitting": self.tiles != (1, 1)}}}

    def settings(self) -> dict[str, Any]:
        return {
            "areas": self.areas,
            "tiled_above": self.tiled_above,
            "tile": self.tile,
            "tiles": self.tiles,
            "use_thumbnail": self.has_thumbnail,
            "tokens": [self.start, self.end, self.thumbnail],
        }

    def _fit(self, medium: MediumShape) -> Size:
        unit, bounds, ceiling = self.input_of(IMAGE).unit, medium.bounds, medium.bounds.ceiling()
        high = min(self.areas[1], ceiling or self.areas[1])
        low = min(self.areas[0] if bounds.min_pixels is None else bounds.min_pixels, high)
        width, height = (max(round(side / unit), 1) * unit for side in medium.size)
        size = geometry.into_range(medium.size, (width, height), unit, low, high)
        return geometry.round_down(size, unit, ceiling) if ceiling and size[0] * size[1] > ceiling else size

    def _grid(self, medium: MediumShape) -> Size | None:
        image, tile = self.input_of(IMAGE), (self.tile, self.tile)
        size = geometry.grown_to(medium.size, medium.bounds.min_pixels)
        width, height = (max(round(side / image.unit) * image.unit, image.arrangement.patch) for side in size)
        least, most = tiling.tile_range(self.tiles, medium.bounds, tile)
        if width * height <= self.tiled_above or most == 1:
            return None
        return tiling.closest_grid(medium.size, tile, _grids_of(least, most))


@cache
def _grids_of(least: int, most: int) -> list[Size]:
    """transformers takes them out of a set, whose order settles ties between grids of as many tiles."""
    added = sorted(tiling.grids_of(least, most), key=lambda grid: (max(*grid, least), grid))
    return sorted(set(added), key=lambda grid: grid[0] * grid[1])


def load_lfm2_vl(model: Pretrained, overrides: Overrides) -> Lfm2VL:
    image, token = model.image, model.token("image_token") or "<image>"
    start = model.token("image_start_token") or "<|image_start|>"
    end = model.token("image_end_token") or "<|image_end|>"
    thumbnail = model.token("image_thumbnail_token") or "<|img_thumbnail|>"
    settings.require(model.processor, use_image_special_tokens=True, image_token=token)
    settings.require(image, do_resize=True, do_pad=True)
    settings.without_effect(image, "size", "max_num_patches", "return_row_col_info")
    patch, tile = image.integer("encoder_patch_size", 16), image.integer("tile_size", 512)
    unit = patch * image.integer("downsample_factor", 2)
    low, high = (
        image.integer("min_image_tokens", 64) * unit**2,
        image.integer("max_image_tokens", 256) * unit**2,
    )
    tiles = tiling.read_tile_range(image, ("min_tiles", "max_tiles"), (2, 10))
    splits = image.flag("do_image_splitting", True)
    splits = splits if overrides.split_images is None else overrides.split_images
    if splits and tile % unit:
        raise image.wrong("tile_size", f"a multiple of encoder_patch_size times downsample_factor, {unit}")
    if low > high:
        raise image.wrong("min_image_tokens", "max_image_tokens or less")
    return Lfm2VL(
        name="lfm2-vl",
        placeholders=MediaTokens(image=token, control=(start, end, thumbnail)),
        packing=BY_KERNELS,
        image=VisionInput(
            token=token,
            arrangement=Arrangement("n (h w) (y x c)", patch),
            normalization=settings.read_normalization(image, settings.HALVES),
            filter=settings.read_filter(image, 2),
            unit=unit,
            pad_to=(0, max(high, tile**2 * splits) // patch**2),
            join=Concatenate(pad=True),  # A very narrow picture has more patches than that.
            fields={_MASK: Output(np.int32, Concatenate(pad=True)), _SHAPES: Output(np.int64, row=(2,))},
        ),
        areas=(low, high),
        tiled_above=high * image.number("max_pixels_tolerance", 2.0),
        tile=tile,
        tiles=tiles if splits else (1, 1),
        has_thumbnail=image.flag("use_thumbnail", True),
        start=start,
        end=end,
        thumbnail=thumbnail,
    )


FAMILIES = [
    Registration(
        "lfm2-vl", load_lfm2_vl, ("lfm2_vl",), overrides=("split_images",), models="LFM2-VL", takes=(IMAGE,)
    )
]

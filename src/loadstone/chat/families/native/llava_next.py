"""LLaVA-NeXT: a stretched overview, then the tiles of a canvas on which the picture is centred."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, settings, tiling
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, Overrides, ResizedShape, VisionInput
from loadstone.chat.families.outputs import Concatenate, Output, Shape
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section
from loadstone.media.arrangement import Arrangement
from loadstone.media.steps import Pad, Resize, Size, View

SIZES = "image_sizes"
ENTRY = Arrangement("1 n c h w")
"""All pictures of a medium are one entry of the batch."""

_Side = Annotated[int, msgspec.Meta(gt=0)]
_GRIDS = (2, 1), (1, 2), (2, 2), (1, 3), (3, 1)


@dataclass(frozen=True, kw_only=True)
class LlavaNext(Family):
    tile: int
    canvases: tuple[Size, ...]
    patches: int
    """Along one side of a tile."""
    overview_tokens: int

    def lay_out(self, medium: MediumShape) -> Layout:
        tile, filter = self.tile, self.input_of(IMAGE).filter
        size = self._within(medium.size, medium.bounds)
        first = () if size == medium.size else (Resize(*size, filter),)
        canvas = _best_canvas(size, self.canvases)
        width, height = _fitted(size, canvas)
        centred = Pad((canvas[0] - width) // 2, (canvas[1] - height) // 2, *canvas)
        overview = View((*first, Resize(tile, tile, filter)))
        tiles = View((*first, Resize(width, height, filter), centred), (tile, tile))
        columns, rows = self.token_grid(size, canvas)
        tokens = self.overview_tokens + (columns + 1) * rows
        return Layout((overview, tiles), self.input_of(IMAGE).token, (tokens,), main=1, notes=size)

    def token_grid(self, size: Size, canvas: Size) -> Size:
        """The canvas's patches, without the rows or columns that the model takes for padding."""
        (width, height), (columns, rows) = size, (side // self.tile * self.patches for side in canvas)
        if width / height > columns / rows:
            return columns, rows - (rows - int(round(height * (columns / width), 7))) // 2 * 2
        return columns - (columns - int(round(width * (rows / height), 7))) // 2 * 2, rows

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        return {} if medium.modality is VIDEO else {SIZES: [medium.notes[::-1]]}

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        canvases = (_best_canvas((width, height), self.canvases) for height, width in batch[SIZES].tolist())
        return [(1 + math.prod(canvas) // self.tile**2,) for canvas in canvases]

    def settings(self) -> dict[str, Any]:
        return {
            "tile": self.tile,
            "canvases": self.canvases,
            "patches": self.patches,
            "overview_tokens": self.overview_tokens,
        }

    def _within(self, size: Size, bounds: Bounds) -> Size:
        """The model finds the canvas from the size that it is told, so a bound must change that size."""
        size, ceiling = geometry.grown_to(size, bounds.min_pixels), bounds.ceiling()
        if ceiling is None or math.prod(_best_canvas(size, self.canvases)) <= ceiling:
            return size
        ceiling = max(ceiling, min(map(math.prod, self.canvases)))
        canvas = _best_canvas(size, [each for each in self.canvases if math.prod(each) <= ceiling])
        return min(size, _fitted(size, canvas), key=math.prod)


def _best_canvas(size: Size, canvases: Sequence[Size]) -> Size:
    """The first of those that keep the most pixels, and then waste the fewest."""
    width, height = size

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        return min(int(width * scale) * int(height * scale), width * height), -canvas[0] * canvas[1]

    return max(canvases, key=merit)


def _fitted(size: Size, canvas: Size) -> Size:
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], min(math.ceil(size[1] * across), canvas[1])
    return min(math.ceil(size[0] * down), canvas[0]), canvas[1]


def read_tiling(model: Pretrained, token: str, side: int, grids: Sequence[Size]) -> dict[str, Any]:
    """The fields that both families read alike. `side` and `grids` hold where the files do not say."""
    image = model.image
    size = tiling.read_size(image, "size") or model.vision.integer("image_size", side)
    tile = size if isinstance(size, int) else size[0]
    if size not in (tile, (tile, tile)):
        raise settings.unsupported(image, "size")
    if tiling.read_size(image, "crop_size") not in (None, tile, (tile, tile)):
        raise image.wrong("crop_size", "the same as size")
    settings.without_effect(image, "do_center_crop", "aspect_ratio_setting")  # A tile has that size already.
    return {
        "packing": BY_POSITIONS,
        "image": VisionInput(
            token=token,
            arrangement=ENTRY,
            normalization=settings.read_normalization(image, settings.CLIP),
            filter=settings.read_filter(image, 3),
            join=Concatenate(pad=True),
            fields={SIZES: Output(np.int64, row=(2,))},
        ),
        "tile": tile,
        "canvases": _read_canvases(image, tile) or tuple((x * tile, y * tile) for x, y in grids),
    }


def drops_class_token(model: Pretrained) -> bool:
    key = "vision_feature_select_strategy"
    return (model.processor.text(key) or model.config.text(key)) == "default"


def read_token(model: Pretrained, role: str, default: str) -> str:
    saved = model.processor.text(role)
    return model.token(role) or saved or default


def _read_canvases(image: Section, tile: int) -> tuple[Size, ...]:
    key, expected = "image_grid_pinpoints", f"a list of heights and widths that are multiples of size, {tile}"
    pairs = image.read(key, list[tuple[_Side, _Side]], expected, [])
    if any(side % tile for pair in pairs for side in pair):
        raise image.wrong(key, expected)
    return tuple((width, height) for height, width in pairs)


def load_llava_next(model: Pretrained, overrides: Overrides) -> LlavaNext:
    token, processor = read_token(model, "image_token", "<image>"), model.processor
    shared = read_tiling(model, token, 336, _GRIDS)
    # Tiles are resized whatever these say, and transformers' processor always pads.
    settings.without_effect(model.image, "do_resize", "do_pad")
    patches = shared["tile"] // processor.integer("patch_size", model.vision.integer("patch_size", 14))
    has_class_token = "siglip" not in model.vision.text("model_type")
    extra = processor.integer("num_additional_image_tokens", int(has_class_token), least=0)
    return LlavaNext(
        name="llava-next",
        placeholders=MediaTokens(image=token),
        **shared,
        patches=patches,
        overview_tokens=patches**2 + extra - drops_class_token(model),
    )


FAMILIES = [
    Registration(
        "llava-next",
        load_llava_next,
        ("llava_next",),
        other_names=("llava-1.6",),
        models="LLaVA-NeXT (1.6)",
        takes=(IMAGE,),
    )
]

"""LLaVA-1.5: one picture of a fixed size, cut from the centre."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.chat.families import geometry, grids, settings, tiling
from loadstone.chat.families.layout import Layout, MediumShape, Overrides, VisionInput
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.modalities import IMAGE
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Settings
from loadstone.errors import UsageError
from loadstone.media.arrangement import PLANES
from loadstone.media.steps import (
    Filter,
    Pad,
    Resize,
    Size,
    Step,
    View,
    center_crop,
    pad_to_square,
    size_after,
)


@dataclass(frozen=True)
class FixedSize:
    """The image processor of a CLIP-style tower."""

    filter: Filter
    resize: int | Size | None
    """The shorter side, both sides, or None for no resize."""
    size: Size
    pad_color: tuple[int, int, int] | None
    tokens: Size
    """How many tokens there are across and down."""

    def steps(self, size: Size) -> tuple[Step, ...]:
        steps: list[Step] = []
        if self.pad_color is not None:
            square = pad_to_square(*size)
            steps.append(Pad(square.left, square.top, square.width, square.height, self.pad_color))
            size = square.width, square.height
        if isinstance(self.resize, int):
            longer = int(self.resize * max(size) / min(size))
            size = (self.resize, longer) if size[0] <= size[1] else (longer, self.resize)
        else:
            size = self.resize or size
        steps.append(Resize(*size, self.filter))
        canvas = max(size[0], self.size[0]), max(size[1], self.size[1])
        if canvas != size:
            steps.append(Pad((canvas[0] - size[0]) // 2, (canvas[1] - size[1]) // 2, *canvas))
        return (*steps, center_crop(*canvas, *self.size))

    def describe(self) -> dict[str, Any]:
        return {"resize": self.resize, "size": self.size, "pad_color": self.pad_color, "tokens": self.tokens}


@dataclass(frozen=True, kw_only=True)
class Llava(Family):
    fixed: FixedSize
    tokens: int

    def lay_out(self, medium: MediumShape) -> Layout:
        first = geometry.downscale(medium.size, medium.bounds, self.fixed.size[0] * self.fixed.size[1])
        view = View((*first, *self.fixed.steps(size_after(medium.size, first))))
        return Layout((view,), self.placeholders.image, (self.tokens,))

    def override_settings(self) -> Mapping[str, Settings]:
        patch = self.fixed.size[0] // self.fixed.tokens[0]  # The processor only counts tokens with it.
        tokens = {"processor": {"patch_size": patch}}
        token = {"tokenizer": {"image_token": self.placeholders.image}}
        return {"patch_size": tokens, "merge_size": tokens, "image_token": token}

    def settings(self) -> dict[str, Any]:
        return {"fixed": self.fixed.describe(), "tokens": self.tokens}


def load_llava(model: Pretrained, overrides: Overrides) -> Llava:
    tokens, processor = read_tokens(model, overrides), model.processor
    image, fixed = read_fixed_size(model, overrides, tokens.image)
    has_class_token = "siglip" not in model.vision.text("model_type")
    extra = processor.integer("num_additional_image_tokens", int(has_class_token), least=0)
    key = "vision_feature_select_strategy"
    extra -= (processor.text(key) or model.config.text(key) or "default") == "default"
    return Llava(
        name="llava",
        placeholders=tokens,
        packing=BY_POSITIONS,
        image=image,
        fixed=fixed,
        tokens=fixed.tokens[0] * fixed.tokens[1] + extra,
    )


def read_tokens(model: Pretrained, overrides: Overrides) -> MediaTokens:
    saved = model.processor.text("image_token")
    stock = model.token("image_token") or saved or "<image>"
    return MediaTokens(image=overrides.image_token or stock, stock_image=stock)


def read_fixed_size(model: Pretrained, overrides: Overrides, token: str) -> tuple[VisionInput, FixedSize]:
    if overrides.temporal_patch_size not in (None, 1):
        raise UsageError(
            "A CLIP-style tower takes each frame by itself, so temporal_patch_size can only be 1."
        )
    image, side = model.image, model.vision.integer("image_size", 336)
    kind = image.text("image_processor_type")
    siglip = "Siglip" in kind
    normalization = settings.read_normalization(image, settings.HALVES if siglip else settings.CLIP)
    vision = VisionInput(
        token=token, arrangement=PLANES, normalization=normalization, filter=settings.read_filter(image, 3)
    )
    settings.require(image, pad_size=None)
    # Each of these counts only where another setting, or the caller, lets it.
    settings.without_effect(image, "size", "crop_size", "do_pad")
    settings.without_effect(model.processor, "patch_size", "merge_size")
    resize = (tiling.read_size(image, "size") or side) if image.flag("do_resize", True) else None
    size = (
        (tiling.read_size(image, "crop_size") or side) if image.flag("do_center_crop", not siglip) else resize
    )
    pads = kind.startswith("Llava") and image.flag("do_pad", False)
    if size is None or (isinstance(size, int) and not (pads or image.flag("do_center_crop", not siglip))):
        raise image.wrong("do_center_crop", "true, which a size with no height and width needs")
    width, height = (size, size) if isinstance(size, int) else size
    patch = overrides.patch_size or model.processor.integer(
        "patch_size", model.vision.integer("patch_size", 14)
    )
    merge = overrides.merge_size or model.processor.integer("merge_size", 1)
    red, green, blue = (int(mean * 255) for mean in normalization.mean)
    tokens = geometry.tokens_across(width, patch, merge), geometry.tokens_across(height, patch, merge)
    return vision, FixedSize(
        vision.filter, resize, (width, height), (red, green, blue) if pads else None, tokens
    )


def _has_another_tower(model: Pretrained) -> bool:
    return model.vision.text("model_type") not in ("", "clip_vision_model", "siglip_vision_model")


FAMILIES = [
    Registration(
        "llava",
        load_llava,
        ("llava",),
        other_names=("llava-1.5",),
        overrides=grids.PATCH_OVERRIDES,
        declines=_has_another_tower,
        models="LLaVA-1.5, in its transformers form",
        takes=(IMAGE,),
        processors=("CLIP", "Siglip"),
    )
]

"""The one rule that makes 8-bit RGB of decoded pixels, whatever their mode or dtype."""

import numpy as np
from PIL import Image

from loadstone.errors import UsageError
from loadstone.tensors.frameworks import Array

_WHITE = (255, 255, 255, 255)
# Resampling and arithmetic leave floats slightly outside 0 to 1.
_FLOAT_SLACK = 0.01
_FLAT = 4
"""Fewer levels than this, of 256, show nothing."""
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # in a TIFF


def rgb_of_array(array: Array, name: str) -> Array:
    """RGB from (height, width, 1 to 4 channels), on the same memory where that is possible."""
    levels = _to_8_bits(array, name)
    channels = levels.shape[2]
    if channels == 3:
        return levels
    if channels == 1:
        return np.broadcast_to(levels, (*levels.shape[:2], 3))
    return blend_on_white(np.array(levels if channels == 4 else levels[..., [0, 0, 0, 1]], order="C"), name)


def rgb_of_pillow(image: Image.Image, name: str) -> Array:
    if image.mode.startswith("I") or image.mode == "F":
        return _rgb_of_deep_gray(image, name)
    if image.has_transparency_data:
        return blend_on_white(rgba_of(image), name)
    if image.mode == "L":
        return rgb_of_array(np.asarray(image)[..., None], name)
    return array_of(image if image.mode == "RGB" else image.convert("RGB"))[..., :3]


def canvas(mode: str, size: tuple[int, int]) -> tuple[Image.Image, Array]:
    """An "L" or "RGBX" image that Pillow can write, and an RGB array on the same memory."""
    width, height = size
    memory = np.empty((height, width, len(mode)), np.uint8)
    image = Image.frombuffer(mode, size, memory, "raw", mode, 0, 1)
    return image, np.broadcast_to(memory, (height, width, 3)) if mode == "L" else memory[..., :3]


def array_of(image: Image.Image) -> Array:
    """Pillow's four bytes a pixel, in one copy. `np.asarray` repacks them and copies twice."""
    image.load()
    memory = np.empty((image.height, image.width, 4), np.uint8)
    Image.frombuffer("RGBX", image.size, memory, "raw", "RGBX", 0, 1).im.paste(image.im, (0, 0, *image.size))
    return memory


def on_white(rgba: Array) -> Array:
    """Blend in place. Few pixels of a screenshot need it."""
    words = rgba.reshape(-1).view("<u4")
    is_clear = words < 0xFF000000
    if count := np.count_nonzero(is_clear):
        places = slice(None) if count > len(words) // 2 else np.flatnonzero(is_clear)
        clear = Image.fromarray(words[places].view(np.uint8).reshape(1, -1, 4))
        blended = Image.alpha_composite(Image.new("RGBA", clear.size, _WHITE), clear)
        words[places] = array_of(blended).reshape(-1).view("<u4")
    return rgba[..., :3]


def blend_on_white(rgba: Array, name: str) -> Array:
    """As `on_white`, but refusing a picture of which nothing would be left."""
    has_content, pixels = not is_flat(rgba, 8 * _FLAT), on_white(rgba)
    if has_content and is_flat(pixels) and pixels.min() > 255 - 2 * _FLAT:
        raise UsageError(
            f"{name}: the picture is white or transparent all over, so blending it on white would erase it. "
            "Save it on a background of another colour, or without its alpha channel."
        )
    return pixels


def rgba_of(image: Image.Image) -> Array:
    if image.mode == "La":
        image = image.convert("LA")
    return array_of(image if image.mode == "RGBA" else image.convert("RGBA"))


def is_flat(pixels: Array, levels: int = _FLAT) -> bool:
    """Whether each channel spans fewer than `levels`. A few pixels show that most pictures do not."""
    parts = pixels[::32, ::32], pixels
    return all((part.max(0).max(0) - part.min(0).min(0)).max() < levels for part in parts)


def check_levels(values: Array, levels: Array, name: str) -> None:
    """Refuse a picture whose `values` use so little of their range that its 8-bit `levels` show nothing."""
    if is_flat(levels) and len(np.unique(values)) >= 2 * len(np.unique(levels)):
        raise UsageError(
            f"{name}: its {values.dtype} values run from {values.min():g} to {values.max():g}, so scaling "
            "them to 8 bits would erase the picture. Stretch them to the full range, or save them as 8 bits."
        )


def _rgb_of_deep_gray(image: Image.Image, name: str) -> Array:
    values = np.asarray(image)[..., None]
    if image.mode == "I":
        _check_range(values, 0, 65_535, name, "Scale them to 16 or 8 bits.")
        # This mode holds either depth. Read as 16 bits, an image that stays below 256 would be all black.
        values = values.astype(np.uint16 if values.max() > 255 or image.format == "PPM" else np.uint8)
    # Pillow follows these two tags only up to 8 bits.
    tags = getattr(image, "tag_v2", {})
    if tags.get(_BITS_PER_SAMPLE) == (12,):
        values = values << 4
    clear = image.info.get("transparency")
    if isinstance(clear, int) and image.mode != "F":
        values = np.where(values == clear, np.iinfo(values.dtype).max, values)
    levels = _to_8_bits(values, name)
    return rgb_of_array(255 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels, name)


def _to_8_bits(array: Array, name: str) -> Array:
    kind = array.dtype.kind
    if array.dtype == np.uint8:
        return array
    if kind == "u" and array.itemsize == 2:
        # The high byte, which is also all that Pillow keeps of a 16-bit colour file.
        high = (array >> 8).astype(np.uint8)
        check_levels(array, high, name)
        return high
    if kind == "b":
        return array.astype(np.uint8) * np.uint8(255)
    if kind in "iu":
        _check_range(array, 0, 255, name, "Give uint8, or uint16 for a 16-bit image.")
        return array.astype(np.uint8)
    if kind != "f" and array.dtype.name != "bfloat16":
        raise UsageError(f"{name}: {array.dtype} values are not pixels. Give uint8, uint16 or floats.")
    values = array.astype(np.float32)
    advice = "Give floats from 0 to 1 that are not normalised yet, or round levels up to 255 to uint8."
    _check_range(values, -_FLOAT_SLACK, 1 + _FLOAT_SLACK, name, advice)
    levels: Array = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    return levels


def _check_range(values: Array, least: float, most: float, name: str, advice: str) -> None:
    low, high = values.min(), values.max()
    if not (least <= low and high <= most):
        raise UsageError(f"{name}: its {values.dtype} values run from {low:g} to {high:g}. {advice}")

"""Probe and decode an image of any input kind, by one rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from loadstone.arguments import check_limits, whole_number
from loadstone.errors import UsageError
from loadstone.limits import Limits, past_limit
from loadstone.media import image_files
from loadstone.media.colors import rgb_of_array, rgb_of_pillow
from loadstone.media.orientation import turn_upright, turned_size
from loadstone.media.sources import EncodedMedia, resolve_source
from loadstone.media.steps import Size
from loadstone.tensors.frameworks import Array, is_torch_tensor, to_numpy


@dataclass(frozen=True)
class ImageInfo:
    """What is known of an image before it is decoded. The size is that of the upright picture."""

    width: int
    height: int
    name: str
    orientation: int
    content: Any = field(compare=False, repr=False)
    """An `EncodedMedia`, a PIL image, or an array or tensor of (height, width, channels)."""
    page: int | None = None


def read_image(image: object, *, allow_urls: bool = False, limits: Limits = Limits()) -> Array:
    """Return `image` as a new uint8 RGB array of (height, width, 3).

    It is a path, bytes, a binary file, a data URL, a PIL image, an array or a tensor, or an http(s) URL if
    `allow_urls` is set. EXIF orientation is applied, alpha is blended on white, and 16-bit values are scaled
    to 8 bits.

    Raises `FormatError` if it is damaged or no image, `UsageError` if pages or the whole picture would be
    lost, `LimitError` if it is past `limits`, and `FileError` or `DownloadError` if it cannot be read or
    fetched.
    """
    check_limits(limits)
    return np.array(decode_image(probe_image(image, allow_urls=allow_urls, limits=limits)), order="C")


def probe_image(
    image: object, *, page: int | None = None, allow_urls: bool = False, limits: Limits = Limits()
) -> ImageInfo:
    """Find an image's size from its header, and hold it to the limits."""
    info = image if isinstance(image, ImageInfo) else _describe(image, page, allow_urls, limits)
    if info.width < 1 or info.height < 1:
        raise UsageError(f"{info.name}: the image is {info.width}x{info.height}. Give one that has pixels.")
    if info.width * info.height > limits.max_image_pixels:
        what = f"the image is {info.width}x{info.height}, or {info.width * info.height:,} pixels"
        raise past_limit(info.name, what, "max_image_pixels", limits.max_image_pixels)
    return info


def decode_image(info: ImageInfo, *, at_least: Size | None = None) -> Array:
    """Upright uint8 RGB pixels with any strides, which may be the caller's own memory.

    With `at_least`, a JPEG file may be decoded at a reduced size that still has 95% of each side.
    """
    content = info.content
    if isinstance(content, EncodedMedia):
        size = turned_size((info.width, info.height), info.orientation)
        needed = turned_size(at_least, info.orientation) if at_least else None
        pixels = image_files.decode(content, size, needed, info.page)
    elif isinstance(content, Image.Image):
        with image_files.pillow_errors(info.name):
            image_files.load_shared(content, info.name)
            pixels = rgb_of_pillow(content, info.name)
    else:
        pixels = rgb_of_array(to_numpy(content) if is_torch_tensor(content) else content, info.name)
    return turn_upright(pixels, info.orientation)


def _describe(image: Any, page: int | None, allow_urls: bool, limits: Limits) -> ImageInfo:
    if page is not None:
        page = whole_number("tiff_page", page, least=0)
        if isinstance(image, np.ndarray | Image.Image) or is_torch_tensor(image):
            raise UsageError(
                "tiff_page needs the file. Give its path or bytes, or seek to the page yourself."
            )
    if isinstance(image, np.ndarray) or is_torch_tensor(image):
        return _describe_array(image)
    if isinstance(image, Image.Image):
        name = str(getattr(image, "filename", "") or f"<PIL image {image.width}x{image.height}>")
        with image_files.pillow_errors(name):
            size, orientation = image_files.probe_shared(image, name)
        return ImageInfo(*turned_size(size, orientation), name, orientation, image)
    if isinstance(image, Mapping) and ("bytes" in image or "path" in image):
        image = image.get("bytes") or image.get("path")  # How Hugging Face datasets store an image.
    source = resolve_source(image, allow_urls=allow_urls, limits=limits)
    size, orientation = image_files.probe(source, page, limits.max_image_pixels)
    return ImageInfo(*turned_size(size, orientation), source.name, orientation, source, page)


def _describe_array(array: Any) -> ImageInfo:
    is_tensor = is_torch_tensor(array)
    name = f"<{'tensor' if is_tensor else 'array'} of shape {tuple(array.shape)}>"
    if not is_tensor:
        array = np.asarray(array)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3:
        first, last = array.shape[0] in (1, 2, 3, 4), array.shape[2] in (1, 2, 3, 4)
        # Where both ends could be the channels, each library's own habit decides.
        if first and (is_tensor or not last):
            array = array.swapaxes(0, 1).swapaxes(1, 2)
    if array.ndim != 3 or array.shape[2] not in (1, 2, 3, 4):
        raise UsageError(
            f"{name}: this is not the shape of one image. "
            "Give (height, width), (height, width, channels) or (channels, height, width), "
            "with 1 to 4 channels."
        )
    return ImageInfo(array.shape[1], array.shape[0], name, 1, array)

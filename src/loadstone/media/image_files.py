"""Read encoded images with Pillow, and turn its failures into errors that name the file."""

import io
import os
import re
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

import numpy as np
from PIL import Image, ImageSequence

from loadstone.errors import FormatError, LimitError, LoadstoneError, UsageError
from loadstone.extras import require
from loadstone.io.sniff import HEAD_BYTES, explain_impostor, sniff
from loadstone.media import jpeg, png
from loadstone.media.colors import blend_on_white, check_levels, is_flat, rgb_of_array, rgb_of_pillow
from loadstone.media.orientation import TAG, checked_orientation, find_orientation, turned_size
from loadstone.media.sources import EncodedMedia
from loadstone.media.steps import Size
from loadstone.tensors.frameworks import Array

# Not all of Pillow's: it reads EPS by running Ghostscript, and icons by decoding them as it opens them.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".ppm", ".pgm", ".pnm"),
    *(".webp", ".tif", ".tiff", ".avif", ".jp2", ".heic", ".heif"),
)
_HEIF_BRANDS = (b"hei", b"hev", b"mif", b"msf")
_SUBFILE_TYPE, _NOT_A_PAGE = 254, 0b101
_DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")
_STRIPS = (273, 279), (324, 325)
"""The tags with the offsets and lengths of a TIFF's strips, and of its tiles."""
_ENDINGS = {"JPEG": jpeg.END, "MPO": jpeg.END, "JPEG2000": jpeg.END, "PNG": png.END, "GIF": b"\0;"}
_HOLE = bytes(4096)
_PNG_TAIL_BYTES = 1 << 16

# Pillow loads lazily and without a lock, and callers share one image among threads.
_locks: dict[tuple[int, int], threading.Lock] = {}


def probe(source: EncodedMedia, page: int | None, most_pixels: int) -> tuple[Size, int]:
    """The stored size and the orientation. A file that is cut off is refused already."""
    with source.open() as file, pillow_errors(source.name):
        if page is None and (header := jpeg.read_header(file)):
            _check_end(file, None)
            return header.size, header.orientation
        image = _open_page(file, source.name, page)
        found = _loaded_size(image), _orientation(image)
        if image.width * image.height <= most_pixels:  # It may decode, and the caller refuses the others.
            _check_end(file, image)
        return found


def decode(source: EncodedMedia, size: Size, at_least: Size | None, page: int | None = None) -> Array:
    """The picture as RGB, not yet turned. `size` is what `probe` found."""
    data, name = source.read(), source.name
    with pillow_errors(name):
        file = io.BytesIO(data)
        if header := jpeg.read_header(file):
            _check_unchanged(source, size, header.size)
            return jpeg.decode(data, header, at_least)
        image = _open_page(file, name, page)
        _check_unchanged(source, size, _loaded_size(image))
        tiles = getattr(image, "tile", [])
        is_deep = image.mode in ("RGB", "RGBA") and bool(_DEEP_COLOUR.search(str(tiles)))
        if image.format != "PNG":
            _check_pixels(image, data)
        elif (rows := png.read_rows(data)) is not None:
            if tiles[0].args in ("L", "RGB", "RGBA") and "transparency" not in image.info:
                pixels = rows.reshape(size[1], size[0], -1)
                return blend_on_white(pixels, name) if image.mode == "RGBA" else rgb_of_array(pixels, name)
            image = png.with_rows(image, rows)
        image.load()
        _check_unchanged(source, size, image.size)
        if is_deep and is_flat(high := np.asarray(image)[..., :3]):
            low = _low_bytes(_open_page(file, name, page))
            check_levels(high.astype(np.uint16) << 8 | low, high, name)
        return rgb_of_pillow(image, name)


def _check_pixels(image: Image.Image, data: bytes) -> None:
    if image.format == "PNG":
        png.check(data)
    elif image.format in ("JPEG", "MPO"):
        jpeg.check(data)
    elif image.format in ("WEBP", "AVIF") and _HOLE in data:
        # Their decoders make pixels of zeros. Tags and raw alpha may hold such a run, unlike coded pixels.
        if image.format == "WEBP":
            coded = [content for kind, content in _riff_chunks(data) if kind.startswith(b"VP8")]
        else:
            has_own = any(_HOLE in own for own in image.info.values() if isinstance(own, bytes))
            at = data.find(b"mdat")
            coded = [] if has_own else [data[at : at - 4 + int.from_bytes(data[at - 4 : at])]]
        if any(_HOLE in content for content in coded):
            raise ValueError("a stretch of its pixels is zeros")


def _riff_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 12
    while position + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, position)
        yield kind, data[position + 8 : position + 8 + length]
        position += 8 + length + length % 2


def _check_end(file: BinaryIO, image: Any) -> None:
    """`image` is None for an ordinary JPEG. A file that ends as it should costs one short read."""
    size, kind = file.seek(0, io.SEEK_END), image.format if image else "JPEG"
    file.seek(max(size - len(png.END), 0))
    if kind in _ENDINGS and file.read().endswith(_ENDINGS[kind]):
        return
    if kind in ("JPEG", "MPO"):
        file.seek(0)
        jpeg.split(file.read())
    elif kind == "PNG":
        png.check_end(file, size)
    elif kind in _ENDINGS or size < _least_bytes(image, file, size):
        image.load()  # The decoder tells a cut from a harmless oddity.


def _least_bytes(image: Any, file: BinaryIO, size: int) -> int:
    """Where the pixels end, in a file that says so or does not compress them."""
    if image.format == "TIFF":
        spans = (zip(*(image.tag_v2.get(tag, ()) for tag in tags), strict=False) for tags in _STRIPS)
        return int(max((start + length for own in spans for start, length in own), default=0))
    if image.format in ("AVIF", "HEIF"):
        end = 0
        while file.seek(end) < size and (length := int.from_bytes(file.read(4))) >= 8:
            end += length
        return end
    if image.format not in ("BMP", "PPM"):
        return 0
    tile = image.tile[0]
    is_padded = image.format == "BMP" and tile.codec_name == "raw"
    row = tile.args[1] if is_padded else image.width * len(image.getbands())
    return int(tile.offset + image.height * row)


def _open_page(file: BinaryIO, name: str, page: int | None) -> Image.Image:
    """A TIFF may have several pages, and beside them thumbnails and masks, which are marked."""
    image, pages = open_image(file, name), [0]
    if _has_pages(image):
        kinds = (getattr(own, "tag_v2", {}).get(_SUBFILE_TYPE, 0) for own in ImageSequence.Iterator(image))
        pages = [at for at, kind in enumerate(kinds) if not kind & _NOT_A_PAGE] or pages
    if page is None and len(pages) > 1:
        raise UsageError(
            f"{name}: this TIFF has {len(pages)} pages, and an image is one. Give a part for each, with "
            f'"tiff_page" from 0 to {len(pages) - 1}, or save each page as a file.'
        )
    if (page or 0) >= len(pages):
        raise UsageError(f"{name}: tiff_page is {page}, but its last page is {len(pages) - 1}. Count from 0.")
    if image.format == "TIFF":
        image.seek(pages[page or 0])
    return image


def _has_pages(image: Image.Image) -> bool:
    return image.format == "TIFF" and getattr(image, "is_animated", False)


def _low_bytes(image: Any) -> Array:
    """Pillow keeps the high bytes of 16-bit colour. Told the other byte order, it keeps the low ones."""

    def swapped(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    image.tile = [
        tile._replace(
            args=swapped(tile.args) if isinstance(tile.args, str) else (swapped(tile.args[0]), *tile.args[1:])
        )
        for tile in image.tile
    ]
    return np.asarray(image)[..., :3]


def _loaded_size(image: Image.Image) -> Size:
    """Pillow turns a TIFF as it loads it, but announces the turn only if the tag is not in its XMP."""
    if getattr(image, "tile", None) and TAG not in getattr(image, "tag_v2", [TAG]):
        return turned_size(image.size, checked_orientation(image.getexif().get(TAG)))
    return image.size


def probe_shared(image: Image.Image, name: str) -> tuple[Size, int]:
    """The size and orientation of a caller's PIL image, without decoding it."""
    if _has_pages(image) and not image.tell():
        raise UsageError(
            f"{name}: this TIFF has several pages, and an image is one. Give each, as "
            "[page.copy() for page in PIL.ImageSequence.Iterator(image)] does."
        )
    with _lock_of(image):
        # Only an edit through getexif() fills this cache, and such an edit overrides the stored tag.
        if getattr(image, "_exif", None) and image.format != "TIFF":
            return image.size, checked_orientation(Image.Image.getexif(image).get(TAG))
        return _loaded_size(image), _orientation(image)


def load_shared(image: Image.Image, name: str) -> None:
    with _lock_of(image):
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise UsageError(
                f"{name}: its file was closed before it was read. Give the path, or call load()."
            )
        if (
            image.format in ("PNG", "JPEG", "MPO")
            and getattr(image, "tile", None)
            and (file := getattr(image, "fp", None))
        ):
            file.seek(0)
            _check_pixels(image, file.read())
        image.load()


@contextmanager
def pillow_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (LoadstoneError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"{name}: {error} To read it, raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except Exception as error:  # Pillow's readers fail with a dozen unrelated types.
        raise FormatError(
            f"{name}: the image is damaged or cut off ({error or type(error).__name__}). "
            "Download or save it again."
        ) from error


def open_image(file: BinaryIO, name: str) -> Image.Image:
    """As `Image.open`, but under our pixel limit and not Pillow's, and keeping the cause of a failure."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    # Pillow's AVIF reader claims the general brands too, so the list of compatible ones decides.
    if head[4:8] == b"ftyp" and head[8:11] in _HEIF_BRANDS and b"avi" not in head[: int.from_bytes(head[:4])]:
        reader = require("pillow_heif", f"{name}: this HEIC image").HeifImageFile
        file.seek(0)
        return cast(Image.Image, reader(file))
    for load_readers in (Image.preinit, Image.init):
        load_readers()
        for reader, accepts in (Image.OPEN[format] for format in _FORMATS if format in Image.OPEN):
            verdict = accepts(head[:16]) if accepts else False
            if isinstance(verdict, str):
                raise FormatError(f"{name}: {verdict}. Convert it to PNG or JPEG.")
            if verdict:
                file.seek(0)
                return reader(file, "")
    raise FormatError(f"{name}: {explain_impostor(head) or _explain_unknown(head)}")


def _explain_unknown(head: bytes) -> str:
    if head[4:8] == b"ftyp" or head.startswith(b"\x1aE\xdf\xa3") or head[8:12] == b"AVI ":
        return "this is a video, not an image. Give it as a video."
    if head.startswith((b"%PDF", b"%!PS")) or b"<svg" in head:
        return "this is a PDF, PostScript or SVG drawing. Render it to PNG first."
    if kind := sniff(head):
        return f"this is {kind} data, not an image. Unpack or load it first."
    return (
        f"this is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000 or PNM image "
        f"(it starts with {head[:12]!r}). Convert it, or pass it as a PIL image."
    )


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    exif, xmp = image.info.get("exif") or b"", image.info.get("xmp") or b""
    if not exif and (text := image.info.get("Raw profile type exif")):  # As ImageMagick writes it in PNG.
        with suppress(ValueError):
            exif = bytes.fromhex(text.split("\n", 3)[-1])
    if not exif and image.format == "PNG" and (file := getattr(image, "fp", None)):
        exif = _trailing_png_exif(file)
    xmp = xmp.encode() if isinstance(xmp, str) else xmp
    # `exif_transpose` removes the tag that it has followed, and misses its twin in single quotes.
    may_be_turned = image.format is None or getattr(image, "_exif", None) is not None
    if may_be_turned and (exif or "compression" in image.info):  # the second came from a TIFF
        xmp = xmp.replace(b"Orientation='", b"")
    return find_orientation(exif, xmp)


def _trailing_png_exif(file: BinaryIO) -> bytes:
    """An EXIF chunk behind the pixels, which Pillow finds only by decoding them."""
    position = file.tell()
    file.seek(max(file.seek(0, io.SEEK_END) - _PNG_TAIL_BYTES, 0))
    tail = file.read()
    file.seek(position)
    start = tail.rfind(b"eXIf")
    if start < 4:
        return b""
    end = start + 4 + struct.unpack_from(">I", tail, start - 4)[0]
    is_chunk = tail[end : end + 4] == struct.pack(">I", zlib.crc32(tail[start:end]))
    return tail[start + 4 : end] if is_chunk else b""


def _check_unchanged(source: EncodedMedia, expected: Size, found: Size) -> None:
    if found != expected:
        raise FormatError(
            f"{source.name}: its header said {expected[0]}x{expected[1]}, but it now holds "
            f"{found[0]}x{found[1]}. Check that nothing is writing to it, or save it again."
        )


def _lock_of(image: Image.Image) -> threading.Lock:
    """One of a few, and never one that was inherited through a fork, which may be held for ever."""
    return _locks.setdefault((os.getpid(), id(image) % 61), threading.Lock())

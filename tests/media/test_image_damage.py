"""Damage that decoders pass over, and pictures that reading would lose."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, TiffImagePlugin

from loadstone.errors import FormatError, UsageError
from loadstone.media import read_image
from tests.chat.support import image, user
from tests.media.test_images import encoded, opened
from tests.media.test_png import write_png
from tests.media.video.clips import picture
from tests.support import shared

GRAIN = np.random.default_rng(0).integers(0, 24, (480, 640, 3), np.uint8)
PHOTO = Image.fromarray(picture(0, (640, 480)) // 2 + GRAIN)
JPEGS = {
    "baseline": encoded(PHOTO, "JPEG", quality=92),
    "progressive": encoded(PHOTO, "JPEG", quality=92, progressive=True),
    "restarts": encoded(PHOTO, "JPEG", quality=92, restart_marker_rows=1),
    "gray": encoded(PHOTO.convert("L"), "JPEG", quality=95),
    "cmyk": encoded(PHOTO.convert("CMYK"), "JPEG", quality=92),
}
each_jpeg = pytest.mark.parametrize("data", JPEGS.values(), ids=JPEGS)


def damaged(data):
    for at in (len(data) // 4, len(data) // 2, len(data) * 3 // 4):
        yield data[:at] + bytes(8192) + data[at + 8192 :]
        yield data[:at] + data[at + 8192 :]
        yield data[:at] + b"\xff\xd9"
        yield data[:at] + bytes(len(data) - at - 2) + b"\xff\xd9"


@each_jpeg
def test_a_jpeg_with_a_hole_or_an_early_end_is_refused(data):
    for broken in damaged(data):
        for source in (broken, opened(broken)):
            with pytest.raises(FormatError, match="damaged"):
                read_image(source)


def test_real_photos_with_a_hole_are_refused():
    for name in ("photo_1020x768.jpg", "photo_2mp_1800x1200.jpg", "photo_800x534.jpg"):
        for broken in damaged(shared(f"data/media/{name}").read_bytes()):
            with pytest.raises(FormatError, match="damaged"):
                read_image(broken)


@each_jpeg
def test_harmless_padding_passes(data):
    expected, tables = np.asarray(opened(data).convert("RGB")), data.index(b"\xff\xdb")
    for padded in [
        *(data[:-2] + filling + data[-2:] for filling in (b"\0", b"\x13\x37" * 5, bytes(3000), b"\xff" * 99)),
        *(data + filling for filling in (bytes(3000), b"\r\n", b"a trailer of the camera's maker" * 99)),
        data[:tables] + bytes(5) + data[tables:],
        data.replace(b"JFIF\0\1", b"JFIF\0\3"),
    ]:
        for source in (padded, opened(padded)):
            assert np.array_equal(read_image(source), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "PPM", "GIF", "TIFF", "JPEG2000", "AVIF"])
def test_a_plan_finds_a_cut_file(small, format):
    thumbnail = b"Exif\0\0" + encoded(PHOTO.resize((16, 12)), "JPEG")  # It has an end marker of its own.
    data = encoded(PHOTO, format, **{"exif": thumbnail} if format == "JPEG" else {})
    small.plan([user(image(data))])
    for cut in (data[: len(data) // 2], data[:-200]):
        with pytest.raises(FormatError, match="cut off"):
            small.plan([user(image(cut))])


@pytest.mark.parametrize(("format", "options"), [("WEBP", {}), ("WEBP", {"lossless": True}), ("AVIF", {})])
def test_zeros_in_place_of_coded_pixels_are_refused(format, options):
    options = options | {"method": 0, "speed": 10}
    data = encoded(PHOTO, format, **options)
    at = len(data) // 2
    for broken in (data[:at] + bytes(4096) + data[at + 4096 :], data[:at].ljust(len(data), b"\0")):
        with pytest.raises(FormatError, match="damaged"):
            read_image(broken)
    assert np.array_equal(read_image(encoded(PHOTO, format, xmp=bytes(9000), **options)), read_image(data))
    assert read_image(encoded(Image.new("RGB", (2000, 2000)), format, **options)).max() < 4


def test_pages_of_a_tiff_are_never_dropped(small):
    pages = [Image.new("RGB", (56 * number, 56), (number, 0, 0)) for number in (1, 2, 3)]
    data = encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    for source in (data, opened(data)):
        with pytest.raises(UsageError, match="pages, and an image is one"):
            read_image(source)
    with pytest.raises(UsageError, match=r'3 pages.*"tiff_page" from 0 to 2'):
        small.plan([user(image(data, page=2))])
    each = small([user(*(image(data, tiff_page=at) for at in range(3)))])
    assert np.array_equal(each["pixel_values"], small([user(*map(image, pages))])["pixel_values"])
    with pytest.raises(UsageError, match="last page is 2"):
        small.plan([user(image(data, tiff_page=3))])
    sought = opened(data)
    sought.seek(1)
    assert np.array_equal(read_image(sought), pages[1])


def test_the_thumbnail_in_a_tiff_is_not_a_page():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for page, kind in ((PHOTO, 0), (PHOTO.resize((16, 12)), 1)):
            page.save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
        data = file.getvalue()
    assert opened(data).n_frames == 2 and np.array_equal(read_image(data), PHOTO)


def lettering(color, ground, mode="RGBA"):
    sign = Image.new("RGBA", (200, 90), ground)
    ImageDraw.Draw(sign).text((5, 40), "EXIT", color)
    return sign.convert(mode)


def test_a_picture_that_blending_would_erase_is_refused():
    unused_alpha = PHOTO.convert("RGBA")
    unused_alpha.putalpha(0)
    clear = (0, 0, 0, 0), (255, 255, 255, 0)
    signs = [lettering("white", ground, mode) for ground in clear for mode in ("RGBA", "LA", "P")]
    for sign in (*signs, lettering((253, 254, 253), clear[0]), unused_alpha):
        for source in (sign, encoded(sign), *[np.asarray(sign)] * (sign.mode != "P")):
            with pytest.raises(UsageError, match="would erase"):
                read_image(source)


def test_blank_and_faint_pictures_pass():
    for color in ((0, 0, 0, 0), "white"):
        assert read_image(encoded(Image.new("RGBA", (9, 9), color))).min() == 255
    for color in ("black", "yellow", (230, 230, 230)):
        assert read_image(encoded(lettering(color, (0, 0, 0, 0)))).min() < 245
    for level in (0, 200, 65_535):
        assert np.all(read_image(np.full((9, 9), level, np.uint16)) == level >> 8)


@pytest.mark.parametrize("offset", [0, 30_000])
def test_a_picture_that_scaling_from_16_bits_would_erase_is_refused(offset):
    values = np.asarray(PHOTO).astype(np.uint16) + offset
    gray = Image.fromarray(values[..., 0])
    for source in (values, gray, encoded(gray), encoded(gray, "TIFF"), write_png(values, 2, 16)):
        with pytest.raises(UsageError, match="would erase"):
            read_image(source)
    assert np.array_equal(read_image(io.BytesIO(write_png((values - offset) * 257, 2, 16))), PHOTO)

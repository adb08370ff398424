"""The one rule for every kind of image input."""

import base64
import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile, ImageOps, PngImagePlugin, features

from loadstone import Limits, LoadstoneError
from loadstone.errors import FileError, FormatError, LimitError, MissingFileError, UsageError
from loadstone.media import read_image
from loadstone.media.images import decode_image, probe_image
from loadstone.media.pixels import transform
from loadstone.media.steps import Resize
from tests.support import shared

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (21, 34, 3), dtype=np.uint8)
PICTURE = Image.fromarray(RGB)
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"]
FORMATS += ["AVIF"] * ("avif" in features.get_supported_modules())


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def upright_by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(opened(data)).convert("RGB"))


def assert_reads_as(data, expected):
    """As bytes, as a PIL image that is not loaded yet, and as one that is."""
    loaded = opened(data)
    loaded.load()
    for image in (data, opened(data), loaded):
        info = probe_image(image)
        assert (info.height, info.width, 3) == expected.shape
        assert_array_equal(read_image(image), expected)


def test_every_kind_of_input_gives_the_same_pixels(tmp_path):
    data, path = encoded(PICTURE), tmp_path / "a b%20ü.JPG"
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    planes = RGB.transpose(2, 0, 1).copy()
    kinds = [
        *(path, str(path), path.as_uri(), f"file://{path}", {"bytes": None, "path": str(path)}),
        *(data, bytearray(data), memoryview(data), io.BytesIO(data), {"bytes": data, "path": "gone.png"}),
        f"data:image/png;base64,{text}",
        f" DATA:;BASE64,{base64.encodebytes(data).decode()}",
        f"data:image/jpeg;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        *(PICTURE, PICTURE.convert("RGBA"), PICTURE.convert("RGBX")),
        *(RGB, planes, np.asfortranarray(RGB), RGB.astype(np.int64), RGB / 255),
        *((RGB * np.uint16(257)).astype(order) for order in ("<u2", ">u2")),
        *(torch.from_numpy(planes), torch.from_numpy(RGB), (torch.from_numpy(planes) / 255).requires_grad_()),
        (torch.from_numpy(planes) / 255).half(),
    ]
    for image in kinds:
        for _ in range(2):  # A file object must survive the first reading.
            result = read_image(image)
            assert_array_equal(result, RGB, strict=True)
            assert result.flags.c_contiguous and result.flags.writeable and not np.shares_memory(result, RGB)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_decodes_as_in_pillow(format):
    data = encoded(PICTURE, format)
    assert_reads_as(data, upright_by_pillow(data))


@pytest.mark.parametrize("format", sorted({"JPEG", "PNG", "WEBP", "TIFF", "AVIF"} & set(FORMATS)))
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(format, orientation):
    data = encoded(PICTURE, format, exif=exif_of(orientation))
    expected = upright_by_pillow(data)
    assert expected.shape == ((34, 21, 3) if orientation > 4 else (21, 34, 3))
    assert_reads_as(data, expected)
    assert_array_equal(read_image(ImageOps.exif_transpose(opened(data))), expected)
    turned = opened(data)
    ImageOps.exif_transpose(turned, in_place=True)
    assert_array_equal(read_image(turned), expected)


def test_orientation_is_found_wherever_programs_put_it():
    plain, exif = encoded(PICTURE), exif_of(6)
    profile = PngImagePlugin.PngInfo()
    profile.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}\n")
    for data in (
        plain[:-12] + chunk(b"eXIf", exif[6:]) + plain[-12:],
        encoded(PICTURE, pnginfo=profile),
        encoded(PICTURE, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
    ):
        assert_reads_as(data, np.rot90(np.asarray(opened(data)), -1))


@pytest.mark.parametrize("exif", [exif_of(0), exif_of(9), exif_of(6)[:20], b"Exif\0\0junk"])
def test_damaged_exif_counts_as_upright(exif):
    assert_array_equal(read_image(encoded(PICTURE, "JPEG", exif=exif)), read_image(encoded(PICTURE, "JPEG")))


def test_real_photos_decode_as_in_pillow():
    media = shared("data/media")
    paths = [*media.glob("photo_*"), *media.glob("exif/*.jpg")]
    assert len(paths) == 13
    for path in paths:
        assert np.array_equal(read_image(path), upright_by_pillow(path.read_bytes())), path


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("L", {}),
        ("CMYK", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"subsampling": 0, "restart_marker_blocks": 2}),
        ("RGB", {"subsampling": 1, "comment": "hello", "icc_profile": bytes(70_000)}),
        ("RGB", {"keep_rgb": True}),
    ],
)
def test_kinds_of_jpeg(mode, options):
    data = encoded(PICTURE.convert(mode), "JPEG", exif=exif_of(8), **options)
    expected = upright_by_pillow(data)
    assert_reads_as(data, expected)
    assert_reads_as(data + b"a motion photo's video", expected)
    assert_reads_as(data.replace(b"\xff\xdb", b"\xff\xff\xff\xdb", 1), expected)  # Fill bytes are legal.


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP"])
def test_the_first_of_several_pictures_is_read(format):
    data = encoded(PICTURE, format, save_all=True, append_images=[ImageOps.invert(PICTURE)])
    assert opened(data).n_frames == 2
    assert_reads_as(data, upright_by_pillow(data))


def test_alpha_is_blended_on_white():
    level, alpha = np.indices((256, 256), dtype=np.uint8)
    blend = np.rint(level * (alpha / 255) + (255 - alpha)).astype(np.uint8)
    expected = np.dstack([blend] * 3)
    for array in (np.dstack([level, alpha]), np.dstack([level, level, level, alpha])):
        assert_array_equal(read_image(array), expected)
        assert_array_equal(read_image(torch.from_numpy(array).permute(2, 0, 1)), expected)
        assert_reads_as(encoded(Image.fromarray(array)), expected)


@pytest.mark.parametrize(
    ("mode", "format", "clear"),
    [("P", "PNG", 0), ("P", "GIF", 0), ("L", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_a_transparent_colour_becomes_white(mode, format, clear):
    image = Image.fromarray(np.uint8([[0, 90]])).convert(mode)
    assert_reads_as(encoded(image, format, transparency=clear), np.uint8([[[255] * 3, [90] * 3]]))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(format):
    deep = Image.fromarray(np.uint16([[0, 257, 32_768, 65_535]]))
    expected = np.dstack([np.uint8([[0, 1, 128, 255]])] * 3)
    assert_reads_as(encoded(deep, format), expected)
    assert_array_equal(read_image(deep.convert("I")), expected)


def test_gray_of_every_mode_becomes_three_equal_channels():
    gray = RGB[..., 0]
    picture = Image.fromarray(gray)
    floats = Image.fromarray(np.float32(gray / 255))
    for image in (
        gray,
        gray[None],
        gray[..., None],
        picture,
        picture.convert("I"),
        picture.convert("P"),
        floats,
    ):
        assert_array_equal(read_image(image), np.dstack([gray] * 3))
    for image in (gray > 99, Image.fromarray(gray > 99)):
        assert_array_equal(read_image(image), np.dstack([gray > 99] * 3) * 255)


def test_an_image_three_pixels_tall_follows_its_librarys_habit():
    assert_array_equal(read_image(RGB[:3]), RGB[:3])
    assert_array_equal(read_image(torch.from_numpy(RGB[:, :3]).permute(2, 0, 1)), RGB[:, :3])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB[None], "not the shape of one image"),
        (np.zeros((9, 9, 9), np.uint8), "not the shape of one image"),
        (RGB[:0], "has pixels"),
        (RGB.astype(np.float32), "from 0 to 255"),
        (RGB / 127.5 - 1, "not normalised"),
        (RGB * np.nan, "nan"),
        (RGB + np.int32(200), "uint16 for a 16-bit"),
        (RGB.astype(complex), "not pixels"),
        (None, "NoneType is not an image"),
        ("", "empty"),
        ("QUJD" * 2000, "base64"),
        ("s3://bucket/a.png", "s3:// URLs cannot be read"),
        (io.StringIO("text"), '"rb"'),
    ],
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises(UsageError, match=message):
        read_image(image)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "damaged or cut off"),
        (b"\0\0\0\x18ftypisom" + bytes(20), "a video"),
        (encoded(PICTURE, "EPS"), "PostScript"),
        (b"PK\x03\x04" + bytes(20), "zip"),
        (b"plain words", "not a JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_image_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "cat.jpg").write_bytes(content)
    with pytest.raises(FormatError, match=rf"cat\.jpg: .*{message}"):
        probe_image(tmp_path / "cat.jpg")


def test_paths_that_cannot_be_read(tmp_path):
    with pytest.raises(MissingFileError, match=r"gone\.png"):
        probe_image(tmp_path / "gone.png")
    unreadable = [tmp_path, "a\0b"]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        unreadable.append(tmp_path / "pipe")
    for path in unreadable:
        with pytest.raises(FileError):
            probe_image(path)


@pytest.mark.parametrize("url", ["data:image/png;base64", "data:;base64,a", "data:;base64,€€€€"])
def test_a_damaged_data_url(url):
    with pytest.raises(FormatError, match="URL>"):
        probe_image(url)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_cut_file_is_an_error_and_a_corrupt_one_never_leaks_another(format):
    data, rng = encoded(PICTURE, format), np.random.default_rng(0)
    for length in np.linspace(1, len(data) * 0.9, 25, dtype=int):
        with pytest.raises(FormatError):
            read_image(data[:length])
    for _ in range(60):
        corrupt = np.frombuffer(data, np.uint8).copy()
        corrupt[rng.integers(0, 200, 2)] = rng.integers(0, 256, 2)
        try:
            info = probe_image(corrupt.tobytes(), limits=Limits(max_image_pixels=100_000))
            pixels = decode_image(info)
        except LoadstoneError:
            continue
        assert pixels.shape == (info.height, info.width, 3)


def test_a_cut_jpeg_is_an_error_even_where_pillow_was_told_to_allow_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(FormatError, match="cut off"):
        read_image(encoded(PICTURE, "JPEG")[:-100])


def test_the_pixel_limit_is_judged_from_the_header():
    png, jpeg = encoded(PICTURE), encoded(PICTURE, "JPEG")
    huge_png = png[:8] + chunk(b"IHDR", struct.pack(">II", 60_000, 60_000) + png[24:29]) + png[33:]
    huge_jpeg = jpeg.replace(struct.pack(">BHH", 8, 21, 34), struct.pack(">BHH", 8, 60_000, 60_000))
    for data in (huge_png, huge_jpeg):
        with pytest.raises(LimitError, match=r"60000x60000.*max_image_pixels"):
            probe_image(data)
        assert probe_image(data, limits=Limits(max_image_pixels=4 * 10**9)).width == 60_000
    for image in (png, PICTURE, RGB):
        assert probe_image(image, limits=Limits(max_image_pixels=21 * 34)).height == 21
        with pytest.raises(LimitError):
            probe_image(image, limits=Limits(max_image_pixels=21 * 34 - 1))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_probing_decodes_nothing(format):
    data = encoded(PICTURE, format, exif=exif_of(6))
    data = data[:-200] + bytes(180) + data[-20:]
    for image in (data, opened(data)):
        assert probe_image(image).width == 21


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_file_that_changes_size_after_the_probe(tmp_path, format):
    PICTURE.save(tmp_path / "a", format)
    info = probe_image(tmp_path / "a")
    PICTURE.resize((50, 50)).save(tmp_path / "a", format)
    with pytest.raises(FormatError, match="now holds 50x50"):
        decode_image(info)


def test_a_pil_image_whose_file_was_closed(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(UsageError, match=r"a\.png: .*closed"):
        read_image(image)


def test_threads_can_share_a_pil_image_that_is_not_loaded_yet():
    pixels = RNG.integers(0, 256, (400, 400, 3), dtype=np.uint8)
    data = encoded(Image.fromarray(pixels), compress_level=1)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            assert all(np.array_equal(result, pixels) for result in pool.map(read_image, [opened(data)] * 4))


@pytest.mark.parametrize(
    ("at_least", "size"),
    [
        ((301, 401), (301, 401)),
        ((170, 100), (301, 401)),
        ((155, 205), (151, 201)),
        ((70, 9), (76, 101)),
        ((1, 1), (38, 51)),
    ],
)
def test_reduced_decode_keeps_about_the_size_that_is_needed(at_least, size):
    data = encoded(PICTURE.resize((401, 301)), "JPEG", exif=exif_of(6))
    expected = opened(data)
    expected.draft(None, (401 // round(401 / size[1]), 301 // round(301 / size[0])))
    pixels = decode_image(probe_image(data), at_least=at_least)
    assert pixels.shape[1::-1] == size
    assert_array_equal(pixels, np.rot90(np.asarray(expected), -1))


@pytest.mark.parametrize(
    ("photo", "step", "mean", "percentile", "largest"),
    [
        ("photo_12mp_3072x4080.jpg", Resize(868, 1148), 0.33, 3, 10),
        ("photo_12mp_3072x4080.jpg", Resize(1542, 2048, "lanczos"), 0.80, 9, 49),
        ("photo_2mp_1800x1200.jpg", Resize(504, 336), 0.57, 4, 13),
        ("photo_1020x768.jpg", Resize(446, 336), 1.20, 11, 33),
    ],
)
def test_the_error_of_reduced_decode_is_as_the_manual_says(photo, step, mean, percentile, largest):
    info = probe_image(shared(f"data/media/{photo}"))
    full, reduced = (
        transform(decode_image(info, at_least=size), [step]) for size in (None, (step.width, step.height))
    )
    error = np.abs(full.astype(np.int16) - reduced)
    assert error.mean() == pytest.approx(mean, abs=0.05)
    assert np.percentile(error, 99) == pytest.approx(percentile, abs=1)
    assert error.max() == pytest.approx(largest, abs=3)

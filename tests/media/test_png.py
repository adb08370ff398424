"""PNG of every colour type, depth, filter and interlacing against Pillow, whole and damaged."""

import contextlib
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from loadstone.errors import FormatError, UsageError
from loadstone.media import read_image
from tests.media.test_images import chunk, opened

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
KINDS = [(color, depth) for color, depths in DEPTHS.items() for depth in depths]
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def scanlines(values, depth):
    """The rows take the five filters in turn."""
    if depth < 8:
        bits = np.unpackbits(values.astype(np.uint8), axis=2)[..., -depth:]
        rows = np.packbits(bits.reshape(len(values), -1), axis=1)
    else:
        rows = values.astype(f">u{depth // 8}").reshape(len(values), -1).view(np.uint8)
    step = max(values.shape[2] * depth // 8, 1)
    padded = np.pad(rows.astype(int), ((1, 0), (step, 0)))
    left, up, corner = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    near = np.stack([left, up, corner])
    paeth = np.choose(np.abs(left + up - corner - near).argmin(0), near)
    filters = np.arange(len(rows))[:, None] % 5
    predicted = np.choose(filters, [0 * left, left, up, (left + up) // 2, paeth])
    return np.hstack([filters, rows - predicted]).astype(np.uint8).tobytes()


def write_png(values, color, depth, *, interlaced=False, chunks=b"", edit=lambda raw: raw):
    passes = [values[y::down, x::across] for x, y, across, down in ADAM7] if interlaced else [values]
    stream = zlib.compress(edit(b"".join(scanlines(own, depth) for own in passes if own.size)), 1)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], depth, color, 0, 0, interlaced)
    pixels = b"".join(chunk(b"IDAT", stream[at : at + 999]) for at in range(0, len(stream), 999))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunks + pixels + chunk(b"IEND", b"")


def random_png(color, depth, size=(37, 23), *, clear=False, **options):
    random = np.random.default_rng([color, depth, *size])
    values = random.integers(0, 1 << depth, (size[1], size[0], CHANNELS[color]))
    chunks = chunk(b"PLTE", random.bytes(3 << depth)) if color == 3 else b""
    if clear:
        key = random.bytes(1 << depth) if color == 3 else values[0, 0].astype(">u2").tobytes()
        chunks += chunk(b"tRNS", key)
    return write_png(values, color, depth, chunks=chunks + options.pop("chunks", b""), **options)


def by_pillow(data):
    image = opened(data)
    image.load()
    return read_image(image)


@pytest.mark.parametrize(("color", "depth"), KINDS)
def test_every_kind_equals_pillows(color, depth):
    for size in ((1, 2), (3, 9), (37, 23), (130, 11)):
        for interlaced in (False, True):
            for clear in (False, True) if color < 4 and size[0] > 3 else (False,):
                data = random_png(color, depth, size, clear=clear, interlaced=interlaced)
                assert np.array_equal(read_image(data), by_pillow(data)), (size, interlaced, clear)


def test_flat_stretches_and_several_bands():
    random = np.random.default_rng(0)
    for color in (0, 2, 4, 6):
        blocks = random.integers(0, 4, (40, 30, CHANNELS[color])) * 85
        data = write_png(blocks.repeat(11, 0).repeat(random.integers(1, 90, 30), 1), color, 8)
        assert np.array_equal(read_image(data), by_pillow(data))


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 1])
def test_alpha_is_blended_as_pillow_does_however_few_pixels_have_it(share):
    random = np.random.default_rng(0)
    values = random.integers(0, 256, (90, 131, 4))
    values[random.random((90, 131)) >= share, 3] = 255
    data = write_png(values, 6, 8)
    expected = Image.alpha_composite(Image.new("RGBA", (131, 90), "white"), opened(data)).convert("RGB")
    assert np.array_equal(read_image(data), expected)


def test_what_only_goes_with_the_pixels_changes_nothing():
    expected = read_image(plain := random_png(2, 8))
    for data in [
        random_png(2, 8, chunks=chunk(b"gAMA", struct.pack(">I", 100_000)) + chunk(b"sBIT", b"\5\6\5")),
        random_png(
            2, 8, chunks=chunk(b"iCCP", b"x\0\0" + zlib.compress(b"no profile")) + chunk(b"abCd", b"?")
        ),
        random_png(2, 8, chunks=chunk(b"PLTE", bytes(6)) + chunk(b"pHYs", bytes(9)) * 2),
        random_png(2, 8, edit=lambda raw: raw + bytes(500)),
        plain + b"trailing bytes",
        plain[:-12],
        plain[:-12] + chunk(b"tEXt", b"Comment\0late") + plain[-12:],
    ]:
        assert np.array_equal(read_image(data), expected)


@pytest.mark.parametrize(("color", "depth"), [(2, 8), (6, 8), (0, 8), (3, 8), (2, 16)])
def test_damaged_pixels_are_refused(color, depth):
    data, random = random_png(color, depth), np.random.default_rng(0)
    row, expected = 1 + 37 * CHANNELS[color] * depth // 8, read_image(data)
    for broken in [
        random_png(color, depth, edit=lambda raw: raw[: 10 * row]),
        random_png(color, depth, edit=lambda raw: raw[:-1]),
        random_png(color, depth, edit=lambda raw: raw[:row] + b"\7" + raw[row + 1 :]),
        *(data[:length] for length in range(9, len(data) - 30, 53)),
    ]:
        with pytest.raises(FormatError):
            read_image(broken)
    for at in [*range(8, 45), *random.integers(45, len(data), 100).tolist()]:
        with contextlib.suppress(FormatError, UsageError):
            assert np.array_equal(
                read_image(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]), expected
            ), at

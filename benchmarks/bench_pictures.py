"""Chats with the pictures that agent and document data hold, from messages to torch tensors, for Qwen3-VL.

The screenshots are drawn here: panels, lines of text and a small photo. Each of the small images has a size
of its own, and no round repeats those of another, so that no cache of resize weights helps. The floor is
decoding the files, and writing the output once.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

import loadstone
from benchmarks.bench_images import PHOTOS, floor_of, quiet_peers, with_loadstone, with_transformers
from benchmarks.harness import SHARED, Row, race
from loadstone.media.images import decode_image, probe_image

WARM_HEAP = True

MODEL = SHARED / "data/models/qwen3-vl"
ROUNDS = 9


def screenshot(size: tuple[int, int], photo: Image.Image) -> Image.Image:
    random, (width, height) = np.random.default_rng(0), size
    page, font = Image.new("RGB", size, (250, 250, 252)), ImageFont.load_default(height // 75)
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, width, height // 16), (36, 41, 47))
    draw.rectangle((0, height // 16, width // 6, height), (236, 238, 242))
    for top in range(height // 10, height, height // 45):
        words = random.choice(__doc__.split(), random.integers(3, 22))
        draw.text((20, top), words[0], (9, 105, 218), font)
        draw.text((width // 5, top), " ".join(words), (31, 35, 40), font)
    page.paste(photo.resize((300, 200)), (width - 340, height // 8))
    return page


def with_round_corners(page: Image.Image) -> Image.Image:
    mask = Image.new("L", page.size)
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, *page.size), 24, 255)
    page = page.convert("RGBA")
    page.putalpha(mask)
    return page


def small_images(photo: Image.Image, scratch: Path) -> Iterator[list[Path]]:
    random = np.random.default_rng(0)
    for number in range(ROUNDS + 2):
        paths = [scratch / f"{number}-{at}.jpg" for at in range(24)]
        for path in paths:
            photo.resize(random.integers(200, 360, 2).tolist(), reducing_gap=2).save(path, quality=85)
        yield paths


def chat_about(paths: list[Path]) -> list[dict]:
    parts = [{"type": "image", "image": str(path)} for path in paths]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is shown here?"}]}]


def cases(scratch: Path) -> Iterator[tuple[str, list[list[Path]], float]]:
    photo = Image.open(PHOTOS / "photo_2mp_1800x1200.jpg")
    desktop, phone = screenshot((1920, 1080), photo), screenshot((1170, 2532), photo)
    for work, name, picture, options, target in [
        ("PNG screenshot, 1920x1080", "desktop.png", desktop, {}, 4),
        ("PNG screenshot, 1170x2532", "phone.png", phone, {}, 4),
        ("PNG screenshot with alpha, all opaque", "opaque.png", desktop.convert("RGBA"), {}, 4),
        ("PNG screenshot with alpha, round corners", "corners.png", with_round_corners(desktop), {}, 4),
        ("PNG screenshot with a palette", "palette.png", desktop.quantize(), {}, 4),
        ("PNG of a gray page", "gray.png", phone.convert("L"), {}, 4),
        ("PNG photo, 2 MP", "photo.png", photo, {}, 2.5),
        ("WebP photo, 2 MP", "photo.webp", photo, {"method": 2}, 2),
        ("Progressive JPEG, 2 MP", "photo.jpg", photo, {"progressive": True, "quality": 90}, 2),
    ]:
        picture.save(scratch / name, **options)
        yield work, [[scratch / name]], target
    yield "24 small JPEGs", list(small_images(photo, scratch)), 4


def rows(scratch: Path) -> Iterator[Row]:
    quiet_peers()
    ours, theirs = (
        loadstone.Processor.from_pretrained(MODEL),
        transformers.AutoProcessor.from_pretrained(MODEL),
    )
    for work, inputs, target in cases(scratch):
        first, *others = map(chat_about, inputs)
        batch, expected = with_loadstone(ours, first), with_transformers(theirs, first)
        assert torch.equal(batch["input_ids"], expected["input_ids"])
        if "corners" not in work:  # transformers drops the alpha of a file.
            torch.testing.assert_close(batch["pixel_values"], expected["pixel_values"], rtol=0, atol=1e-5)
        write = floor_of(np.zeros((1, 1, 3), np.uint8), batch, None)
        del batch, expected
        own, peers = itertools.cycle(others or [first]), itertools.cycle(others or [first])
        files = itertools.cycle(inputs)
        seconds, peer_seconds, least = race(
            lambda chats=own: with_loadstone(ours, next(chats)),
            lambda chats=peers: with_transformers(theirs, next(chats)),
            lambda files=files, write=write: ([decode_image(probe_image(p)) for p in next(files)], write()),
            rounds=ROUNDS,
        )
        yield Row(
            work, seconds, peer_name="transformers", peer=peer_seconds, floor=least, speedup_target=target
        )

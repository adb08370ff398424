"""Resizing and the layouts, against torchvision, torch and Pillow, on every path."""

import multiprocessing
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional

from loadstone.errors import UsageError
from loadstone.media import kernel, read_image
from loadstone.media.finish import finish_pixels
from loadstone.media.images import decode_image, probe_image
from loadstone.media.pixels import Normalization, pixel_dtype, transform, write_patches, write_tiles
from loadstone.media.steps import (
    Crop,
    Pad,
    Resize,
    center_crop,
    crop_to_4_3,
    pad_to_square,
    stretch_to_square,
)
from loadstone.tensors.frameworks import to_numpy
from tests.support import shared

CLIP = Normalization((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
FLOATS = ["float32", "bfloat16", "float16"]
every_dtype = pytest.mark.parametrize("dtype", [*FLOATS, "uint8"])


@pytest.fixture(params=kernel.PATHS)
def path(request, monkeypatch):
    monkeypatch.setenv("LOADSTONE_KERNEL", request.param)
    assert kernel.kernel_path() == request.param


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def by_torchvision(image, *resizes):
    """Channels first."""
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    for step in resizes:
        tensor = functional.resize(
            tensor, [step.height, step.width], functional.InterpolationMode(step.filter)
        )
    return tensor


def normalized(tensor, dtype):
    if dtype == "uint8":
        return tensor
    mean, std = (torch.tensor(values) * 255.0 for values in (CLIP.mean, CLIP.std))
    return functional.normalize(tensor.float(), mean.tolist(), std.tolist()).to(getattr(torch, dtype))


def assert_same_bits(ours, theirs):
    theirs = to_numpy(theirs.contiguous()) if isinstance(theirs, torch.Tensor) else theirs
    assert ours.dtype == theirs.dtype
    assert_array_equal(ours.view(np.uint8), theirs.view(np.uint8))


@pytest.mark.parametrize("filter", ["bicubic", "lanczos"])
def test_resize_equals_torchvision_on_generated_sizes(path, filter):
    rng = np.random.default_rng(0)
    for seed in range(120):
        width, height, *size = np.exp(rng.uniform(0, 5.5, 4)).astype(int).tolist()
        # Black and white overshoot the most, which tests the clamping.
        image = noise(width, height, seed) if seed % 2 else noise(width, height, seed) // 128 * 255
        step = Resize(*size, filter)
        assert_array_equal(transform(image, [step]), by_torchvision(image, step).permute(1, 2, 0), str(step))


@pytest.mark.parametrize(
    ("photo", "step"),
    [
        ("photo_12mp_3072x4080.jpg", Resize(868, 1148)),
        ("photo_2mp_1800x1200.jpg", Resize(2048, 1366, "lanczos")),
        ("photo_600x400.png", Resize(608, 384)),
        *[(f"exif/Landscape_{number}.jpg", Resize(1204, 812)) for number in (3, 6, 7)],
    ],
)
def test_resize_equals_torchvision_on_real_photos(photo, step):
    photo = shared(f"data/media/{photo}")
    expected = by_torchvision(read_image(photo), step).permute(1, 2, 0)
    assert np.array_equal(transform(decode_image(probe_image(photo)), [step]), expected)


@every_dtype
@pytest.mark.parametrize(("patch", "merge", "temporal"), [(14, 2, 2), (16, 2, 2), (3, 1, 1), (20, 3, 3)])
@pytest.mark.parametrize("order", [[0], [0, 1, 2], [0, 0, 1, 1], [0, 1, 1, 2]])
def test_patches(path, dtype, patch, merge, temporal, order):
    step = Resize(3 * patch * merge, 2 * patch * merge)
    distinct = [noise(70, 50, seed) for seed in range(3)]
    padded = order + order[-1:] * (-len(order) % temporal)
    video = normalized(torch.stack([by_torchvision(distinct[at], step) for at in padded]), dtype)
    blocks = video.reshape(-1, temporal, 3, 2, merge, patch, 3, merge, patch).permute(
        0, 3, 6, 4, 7, 2, 1, 5, 8
    )
    expected = blocks.reshape(-1, 3 * temporal * patch * patch)
    batch = np.zeros((len(expected) + 2, expected.shape[1]), pixel_dtype(dtype))
    frames = [distinct[at] for at in order]
    write_patches(frames, [step], batch[1:-1], patch=patch, merge=merge, normalization=CLIP)
    assert_same_bits(batch[1:-1], expected)
    assert not batch[[0, -1]].view(np.uint8).any()


@every_dtype
def test_tiles_and_their_overview(path, dtype):
    image, steps = noise(75, 41), [Resize(128, 70, "lanczos"), Resize(128, 96, "lanczos")]
    whole = by_torchvision(image, *steps)
    tiles = whole.reshape(3, 3, 32, 4, 32).permute(1, 3, 0, 2, 4).reshape(12, 3, 32, 32)
    overview = by_torchvision(image, *steps, Resize(32, 32, "lanczos"))
    out = np.empty((13, 3, 32, 32), pixel_dtype(dtype))
    write_tiles(image, steps, out, normalization=CLIP, overview="lanczos")
    assert_same_bits(out, normalized(torch.cat([tiles, overview[None]]), dtype))


def test_the_overview_of_a_single_tile_is_that_tile(path):
    out = np.zeros((2, 3, 32, 32), np.uint8)
    write_tiles(noise(75, 41), [Resize(32, 32)], out, normalization=CLIP, overview="lanczos")
    assert_same_bits(out, by_torchvision(noise(75, 41), Resize(32, 32)).expand(2, -1, -1, -1))


def by_others(image, step):
    if isinstance(step, Crop):
        return image[step.top :, step.left :][: step.height, : step.width]
    if isinstance(step, Pad):
        canvas = Image.new("RGB", (step.width, step.height), step.color)
        canvas.paste(Image.fromarray(image), (step.left, step.top))
        return np.asarray(canvas)
    if step.filter == "pillow-bicubic":
        return np.asarray(Image.fromarray(image).resize((step.width, step.height), Image.Resampling.BICUBIC))
    return by_torchvision(image, step).permute(1, 2, 0).numpy()


def random_step(rng, width, height):
    def below(limit):
        return int(rng.integers(limit))

    left, top, kind = below(width), below(height), below(5)
    if kind == 0:
        return Crop(left, top, 1 + below(width - left), 1 + below(height - top))
    if kind == 1:
        return Pad(left, top, left + width + below(3), top + height + below(3), (9, 0, 200))
    size = [side if below(3) == 0 else 1 + below(60) for side in (width, height)]
    return Resize(*size, ["bicubic", "lanczos", "pillow-bicubic"][kind - 2])


def test_fused_steps_equal_the_same_steps_one_by_one(path):
    rng = np.random.default_rng(0)
    for seed in range(150):
        image = expected = noise(47, 38, seed)
        steps = []
        for _ in range(rng.integers(6)):
            steps.append(random_step(rng, expected.shape[1], expected.shape[0]))
            expected = by_others(expected, steps[-1])
        assert_array_equal(transform(image, steps), expected, str(steps))


@pytest.mark.parametrize("size", [(40, 30), (41, 20), (20, 41), (100, 21), (51, 22), (33, 33), (1, 9)])
def test_the_named_steps(size):
    image, (width, height), side = noise(*size), size, max(size)
    picture = Image.fromarray(image)
    kept = [min(length, min(size) * 4 / 3) for length in size]
    box = ((width - kept[0]) / 2, (height - kept[1]) / 2, (width + kept[0]) / 2, (height + kept[1]) / 2)
    left, top = (side - width) // 2, (side - height) // 2
    borders = (left, top, side - width - left, side - height - top)
    assert_array_equal(transform(image, [crop_to_4_3(*size)]), picture.crop(box))
    assert_array_equal(transform(image, [pad_to_square(*size)]), ImageOps.expand(picture, borders))
    assert_array_equal(transform(image, [stretch_to_square(*size)]), picture.resize((side, side)))
    middle = image[(height - 2) // 2 :, (width - 1) // 2 :][:2, :1]
    assert_array_equal(transform(image, [center_crop(*size, 1, 2)]), middle)


def large_outputs(threads):
    """Large enough to be shared among threads, and to be written past the cache."""
    image = noise(900, 500)
    patches, tiles = np.zeros((48 * 64, 1176), np.float32), np.zeros((13, 3, 256, 256), np.float16)
    write_patches(
        [image], [Resize(896, 672)], patches, patch=14, merge=2, normalization=CLIP, threads=threads
    )
    write_tiles(image, [Resize(1024, 768)], tiles, normalization=CLIP, overview="lanczos", threads=threads)
    return patches.tobytes() + tiles.tobytes()


def test_threads_do_not_change_the_result(monkeypatch):
    results = {large_outputs(threads) for threads in (1, 2, 5, 64)}
    monkeypatch.setenv("LOADSTONE_KERNEL", "numpy")
    assert len(results | {large_outputs(1)}) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_work_in_a_process_forked_after_they_were_used():
    expected = large_outputs(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(large_outputs, [2]).get(120) == expected


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("frames", "stored_slots"), [(1, 1), (1, 2), (4, 2)])
def test_finished_patches_equal_those_written_as_floats(path, dtype, frames, stored_slots):
    video, rows = [noise(70, 50, seed) for seed in range(frames)], 24 * -(-frames // 2)
    floats, levels = (
        np.empty((rows, 1176), pixel_dtype(dtype)),
        np.empty((rows, 588 * stored_slots), np.uint8),
    )
    for out in (floats, levels):
        write_patches(video, [Resize(84, 56)], out, patch=14, merge=2, normalization=CLIP)
    for given in (levels, torch.from_numpy(levels)):
        assert_same_bits(floats, finish_pixels(given, CLIP, dtype=dtype, patch=14, temporal=2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_finished_tiles_equal_those_written_as_floats(path, dtype):
    floats, levels = (np.empty((1, 6, 3, 20, 30), pixel_dtype(each)) for each in (dtype, "uint8"))
    for out in (floats, levels):
        write_tiles(noise(70, 50), [Resize(90, 40)], out[0], normalization=CLIP)
    for given in (levels, torch.from_numpy(levels)):
        assert_same_bits(floats, finish_pixels(given, CLIP, dtype=getattr(torch, dtype)))
        assert finish_pixels(given[:0], CLIP).shape == (0, 6, 3, 20, 30)


def test_a_tensor_is_finished_on_its_own_device():
    finished = finish_pixels(
        torch.empty((4, 588), dtype=torch.uint8, device="meta"), CLIP, patch=14, temporal=2
    )
    assert (finished.device.type, finished.shape, finished.dtype) == ("meta", (4, 1176), torch.float32)


IMAGE = noise(28, 28)


def patches_into(out, frames=(IMAGE,), patch=14, normalization=CLIP):
    write_patches(frames, [], out, patch=patch, merge=2, normalization=normalization)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transform(IMAGE / 255, []), "not an RGB image"),
        (lambda: transform(IMAGE, [Resize(0, 5)]), "does not fit"),
        (lambda: transform(IMAGE, [Crop(1, 0, 28, 28)]), "does not fit"),
        (lambda: transform(IMAGE, [Pad(0, 3, 30, 30)]), "does not fit"),
        (lambda: transform(IMAGE, [Resize(5, 5, "nearest")]), "no filter"),
        (lambda: transform(IMAGE, [], threads=0), "threads"),
        (lambda: patches_into(np.empty((5, 1176), np.float32)), r"\(4, 1176\)"),
        (lambda: patches_into(np.empty((1176, 4), np.float32).T), "contiguous"),
        (lambda: patches_into(np.empty((4, 1176))), "float64"),
        (lambda: patches_into(np.empty((4, 1176), np.float32), patch=16), "cannot be cut"),
        (lambda: patches_into(np.empty((4, 1176), np.float32), [IMAGE, noise(56, 28)]), "one size"),
        (lambda: patches_into(np.empty((4, 588), "f4"), normalization=Normalization((0,), (0,))), "non-zero"),
        (lambda: finish_pixels(np.empty((4, 588), np.float32), CLIP, patch=14), "from uint8"),
        (lambda: finish_pixels(np.empty((4, 588), np.uint8), CLIP, patch=16), "not rows"),
        (lambda: finish_pixels(IMAGE, CLIP), "not tiles"),
        (lambda: pixel_dtype("int8"), "bfloat16"),
    ],
)
def test_arguments_that_do_not_fit(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_a_path_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("LOADSTONE_KERNEL", "neon")
    with pytest.raises(UsageError, match="LOADSTONE_KERNEL is 'neon'"):
        transform(IMAGE, [])

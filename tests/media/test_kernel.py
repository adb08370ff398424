"""Every instruction-set path against the NumPy version, and the checks at the kernel's boundary.

test_kernel_builds.py runs this file again under AddressSanitizer. Arrays here are therefore allocated with
no byte to spare, so that a read or write just past one is seen.
"""

import itertools

import numpy as np
import pytest

from loadstone.media import kernel
from loadstone.media.audio.features import MelSpectrogram
from loadstone.media.kernel import reference, resize_pass
from loadstone.media.kernel.program import DTYPES, FILTERS, Normalization, Pass, Sink
from loadstone.media.pixels import empty_pixels, pixel_dtype
from tests.support import need

need(len(kernel.PATHS) > 1, "the C kernel")
from loadstone.media.kernel import _native  # noqa: E402

CONSTANTS = Normalization((0.48, 0.46, 0.41), (0.27, 0.26, 0.28)).constants
every_path = pytest.mark.parametrize("path", _native.paths())


def noise(rng, *shape):
    return rng.integers(0, 256, shape, dtype=np.uint8)


def four_bytes_a_pixel(rng, height, width):
    return np.ndarray((height, width, 3), np.uint8, noise(rng, height * width * 4 - 1), 0, (width * 4, 4, 1))


MEMORY_LAYOUTS = {
    "packed": lambda rng, h, w: noise(rng, h, w, 3),
    "rgbx": four_bytes_a_pixel,
    "planar": lambda rng, h, w: noise(rng, 3, h, w).transpose(1, 2, 0),
    "gray": lambda rng, h, w: np.broadcast_to(noise(rng, h, w, 1), (h, w, 3)),
    "sparse": lambda rng, h, w: noise(rng, 2 * h - 1, 2 * w - 1, 5)[::2, ::2, ::2],
    "flat": lambda rng, h, w: np.broadcast_to(noise(rng, 3), (h, w, 3)),
}


def view_of(rng, layout, height, width, turned, flips):
    image = MEMORY_LAYOUTS[layout](rng, *((width, height) if turned else (height, width)))
    return (image.swapaxes(0, 1) if turned else image)[tuple(slice(None, None, flip) for flip in flips)]


def random_image(rng, height, width):
    layout = rng.choice(list(MEMORY_LAYOUTS)[:5])
    return view_of(rng, layout, height, width, rng.random() < 0.3, rng.choice([1, 1, -1], 3))


def random_side(rng, most):
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def random_pass(rng, vertical, inputs, outputs):
    if rng.random() < 0.7:
        return resize_pass(vertical, inputs, outputs, rng.choice(list(FILTERS)))
    # No filter gives these, but the boundary accepts them: uneven windows, any weights, rows of zeros.
    taps = random_side(rng, inputs)
    starts = np.sort(rng.integers(0, inputs - taps + 1, outputs, dtype=np.int32))
    most, dtype = [(2**15, np.int16), (2**23, np.int32)][rng.integers(2)]
    weights = rng.integers(-most, most, (outputs, taps), dtype=dtype) * (rng.random((outputs, taps)) < 0.8)
    return Pass(vertical, starts, weights, int(rng.integers(1, 31)))


def random_divisor(rng, number):
    return int(rng.choice([each for each in range(1, number + 1) if number % each == 0]))


def random_sink(rng, after, height, width):
    dtype = pixel_dtype(DTYPES[rng.integers(4)])
    interleaved, copies = rng.random() < 0.4, int(rng.integers(1, 4))
    run_height, run_width = random_divisor(rng, height), random_divisor(rng, width)
    run, columns = run_height * run_width, width // run_width
    bands = rng.permutation(height // run_height) * columns * 3 * copies * run
    out = np.zeros(height * width * 3 * copies, dtype)
    offsets = bands, rng.permutation(columns) * 3 * copies * run
    return Sink(
        after,
        out,
        run_height,
        run_width,
        *offsets,
        copies * run,
        copies,
        (3 if interleaved else 1) * run,
        interleaved,
    )


def planes_sink(after, height, width, dtype="uint8"):
    out = np.zeros(3 * height * width, pixel_dtype(dtype))
    return Sink(after, out, 1, width, np.arange(height) * width, np.arange(1), height * width)


def run_native(path, image, passes, sinks, constants=CONSTANTS, parts=1, streaming=False):
    lowered = tuple((*kernel._native_sink(sink)[:-1], streaming) for sink in sinks)
    for part in range(parts):
        _native.run(path, image, tuple(map(kernel._native_pass, passes)), lowered, constants, part, parts)


def assert_same_as_numpy(path, image, passes, sinks, constants=CONSTANTS, **options):
    expected = [sink._replace(out=sink.out.copy()) for sink in sinks]
    reference.run(image, passes, expected, constants)
    run_native(path, image, passes, sinks, constants, **options)
    for ours, theirs in zip(sinks, expected, strict=True):
        np.testing.assert_array_equal(ours.out.view(np.uint8), theirs.out.view(np.uint8))


@every_path
@pytest.mark.parametrize("seed", range(4))
def test_random_programs_give_the_pixels_of_the_numpy_version(path, seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        sizes = [(random_side(rng, 90), random_side(rng, 300))]
        image, passes = random_image(rng, *sizes[0]), []
        for _ in range(rng.integers(6)):
            source, vertical = (
                int(rng.integers(len(sizes))) if rng.random() < 0.4 else len(passes),
                rng.random() < 0.5,
            )
            (height, width), outputs = sizes[source], random_side(rng, 90 if vertical else 300)
            passes.append(
                random_pass(rng, vertical, height if vertical else width, outputs)._replace(source=source)
            )
            sizes.append((outputs, width) if vertical else (height, outputs))
        stages = [at for at in range(len(passes)) if rng.random() < 0.3] + [len(passes)]
        sinks = [random_sink(rng, at, *sizes[at]) for at in stages]
        assert_same_as_numpy(path, image, passes, sinks, parts=int(rng.integers(1, 6)), streaming=seed % 2)


@every_path
@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
def test_every_memory_layout_is_read_in_every_direction(path, layout):
    rng = np.random.default_rng(0)
    for turned, *flips in itertools.product([False, True], *[[1, -1]] * 3):
        for height, width in [(1, 1), (5, 33), (6, 34), (47, 65), (3, 69), (3, 70), (135, 198)]:
            image = view_of(rng, layout, height, width, turned, flips)
            sink = planes_sink(0, height, width)
            run_native(path, image, [], [sink])
            np.testing.assert_array_equal(sink.out.reshape(3, height, width), image.transpose(2, 0, 1))


@every_path
@pytest.mark.parametrize("filter", FILTERS)
def test_every_strength_of_shrink(path, filter):
    """The scale decides how many outputs share a vector, so walk through all the changes."""
    image = noise(np.random.default_rng(0), 2, 700, 3)
    for outputs in [*range(1, 100), *range(100, 800, 7), 3000]:
        passes = [resize_pass(False, 700, outputs, filter)]
        assert_same_as_numpy(path, image, passes, [planes_sink(1, 2, outputs)])


@every_path
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_level_is_rounded_as_numpy_rounds(path, dtype):
    """The divisors reach float16's subnormal numbers and its infinity."""
    rng = np.random.default_rng(0)
    image = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (1, 256, 3))
    for power in range(-12, 36):
        offsets, divisors = [0, 127.5, rng.uniform(0, 255)], [2.0**power, *rng.normal(0, 2.0**power, 2)]
        constants = np.float32([offsets, divisors, [1, 1, 1 / 255]])
        with np.errstate(over="ignore"):
            assert_same_as_numpy(path, image, [], [planes_sink(0, 1, 256, dtype)], constants)


@every_path
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
def test_floats_are_the_same_wherever_they_start_in_a_cache_line(path, interleaved, streaming):
    image = noise(np.random.default_rng(0), 2, 64, 3)
    for start in range(17):
        out = empty_pixels((start + image.size,), pixel_dtype("float32"))[start:]
        sink = Sink(0, out, 1, 64, np.arange(2) * 192, np.arange(1), 64, interleaved=interleaved)
        assert_same_as_numpy(path, image, [], [sink], streaming=streaming)


IMAGE = noise(np.random.default_rng(0), 8, 12, 3)


@pytest.mark.parametrize("filter", FILTERS)
def test_the_weights_equal_those_of_numpy(filter, monkeypatch):
    sizes = [(1, 1), (1, 9), (9, 1), (5000, 3), *np.random.default_rng(0).integers(1, 900, (150, 2)).tolist()]
    native = [resize_pass.__wrapped__(False, *size, filter) for size in sizes]
    monkeypatch.setenv("LOADSTONE_KERNEL", "numpy")
    for size, found in zip(sizes, native, strict=True):
        assert all(map(np.array_equal, found, resize_pass.__wrapped__(False, *size, filter))), size
    with pytest.raises(ValueError, match="do not fit"):
        _native.weigh(100, 2, np.empty(10, np.int32), np.empty(399))


def test_undoing_png_filters_stays_within_its_arrays():
    """test_png.py compares the results with Pillow's."""
    rng = np.random.default_rng(0)
    for step, pixels in itertools.product((1, 2, 3, 4, 6, 8), (1, 2, 13, 17, 18, 49, 50, 97)):
        rows, out = noise(rng, 5, 1 + step * pixels), np.zeros((6, step * pixels), np.uint8)
        rows[:, 0] = 0, 2, 1, 3, 4
        _native.unfilter(rows, out, step * pixels, step)
        assert np.array_equal(out[2], rows[0, 1:] + rows[1, 1:])
        with pytest.raises(ValueError, match="do not fit"):
            _native.unfilter(rows, out[1:], step * pixels, step)


def test_paeth_rows_together_equal_each_alone():
    rng = np.random.default_rng(0)
    for step, pixels in itertools.product((3, 4), range(20, 90)):
        rows = noise(rng, 5, 1 + step * pixels) * (
            rng.random((5, 1 + step * pixels)) < 2 / (pixels % 7 + 1) ** 3
        )
        rows[:, 0] = 4
        together, alone = (np.zeros((6, step * pixels), np.uint8) for _ in range(2))
        _native.unfilter(rows, together, step * pixels, step)
        for at, row in enumerate(rows):
            _native.unfilter(row, alone[at:], step * pixels, step)
        assert np.array_equal(together, alone), (step, pixels)


@pytest.mark.parametrize(("window", "fft"), [(400, 400), (320, 512), (249, 250), (2, 2), (384, 384)])
@pytest.mark.parametrize("scale", ["slaney", "htk"])
def test_a_mel_spectrogram_equals_numpys(window, fft, scale, monkeypatch):
    spectrogram = MelSpectrogram(rate=16_000, window=window, hop=160, fft=fft, bins=80, scale=scale)
    for frames, order in itertools.product((0, 1, 7, 8, 27), "CF"):
        samples = np.random.default_rng(0).normal(size=window + max(frames - 1, 0) * 160).astype(np.float32)
        found, expected = (np.empty((frames, 80), np.float32, order) for _ in range(2))
        spectrogram(samples, found)
        with monkeypatch.context() as patch:
            patch.setenv("LOADSTONE_KERNEL", "numpy")
            spectrogram(samples, expected)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    if kernel.has_mel(fft):
        with pytest.raises(ValueError, match="do not fill"):
            spectrogram(samples[1:], found)


PASS = resize_pass(False, 12, 6, "bicubic")
SINK = planes_sink(1, 8, 6, "float32")
HUGE = 2**62


def call(image=IMAGE, passes=(PASS,), sinks=(SINK,), constants=CONSTANTS, path="portable", part=0, parts=1):
    passes = tuple(kernel._native_pass(each) if isinstance(each, Pass) else each for each in passes)
    _native.run(path, image, passes, tuple(map(kernel._native_sink, sinks)), constants, part, parts)


def with_pass(**fields):
    return {"passes": [PASS._replace(**fields)]}


def with_sink(**fields):
    return {"sinks": [SINK._replace(**fields)]}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"path": "sse9"}, "cannot run"),
        ({"part": 1}, "not one of the parts"),
        ({"part": -1}, "not one of the parts"),
        ({"image": IMAGE[..., :2]}, "not uint8"),
        ({"image": IMAGE[0]}, "not uint8"),
        ({"image": IMAGE.astype(np.int16)}, "not uint8"),
        ({"image": IMAGE[:0]}, "empty or too large"),
        ({"image": np.broadcast_to(IMAGE[0, 0], (8, 2**31, 3))}, "empty or too large"),
        ({"image": IMAGE[:, :11]}, "leave the image"),
        ({"image": IMAGE[:7]}, "do not cover"),
        ({"constants": CONSTANTS[:1]}, "shape"),
        ({"constants": CONSTANTS * 0}, "no number"),
        ({"constants": CONSTANTS * np.nan}, "no number"),
        ({"passes": [resize_pass(True, 8, 8, "bicubic")] * 17}, "too many"),
        ({"passes": [list(PASS)]}, "not a tuple"),
        ({"sinks": [SINK, SINK]}, "has a sink already"),
        (with_pass(starts=PASS.starts - 1), "leave the image"),
        (with_pass(starts=PASS.starts + 1), "leave the image"),
        (with_pass(starts=PASS.starts[::-1].copy()), "backwards"),
        (with_pass(starts=PASS.starts.astype(np.int64)), "wrong dtype"),
        (with_pass(starts=PASS.starts[:5]), "do not match"),
        (with_pass(weights=PASS.weights[:, :0]), "empty"),
        (with_pass(weights=PASS.weights[:, ::2]), "contiguous"),
        ({"passes": [(*PASS, PASS.weights[:, 1:].copy())]}, "low bytes"),
        (with_pass(source=1), "not before it"),
        (with_pass(source=-1), "not before it"),
        (with_pass(precision=0), "precision"),
        (with_pass(precision=31), "precision"),
        (with_sink(after=2), "follows no pass"),
        (with_sink(after=-1), "follows no pass"),
        (with_sink(out=SINK.out[:-1]), "outside"),
        (with_sink(out=np.frombuffer(SINK.out.tobytes(), np.float32)), "read-only"),
        (with_sink(run_width=7), "do not cover"),
        (with_sink(run_height=0), "do not cover"),
        (with_sink(band_offsets=SINK.band_offsets - 1), "outside"),
        (with_sink(band_offsets=SINK.band_offsets + HUGE, column_offsets=np.array([HUGE])), "outside"),
        (with_sink(column_offsets=np.array([1])), "outside"),
        (with_sink(channel_stride=-1), "outside"),
        (with_sink(channel_stride=HUGE), "outside"),
        (with_sink(copies=0), "no copies"),
        (with_sink(copies=2, copy_stride=1), "outside"),
        (with_sink(copies=5, copy_stride=HUGE), "outside"),
        (with_sink(interleaved=True, out=SINK.out[:59]), "outside"),
    ],
)
def test_the_boundary_refuses_sizes_that_do_not_fit_before_it_writes(arguments, reason):
    call()
    assert SINK.out.any()
    SINK.out[:] = 0
    with pytest.raises(ValueError, match=reason):
        call(**arguments)
    assert not SINK.out.any()

"""What is particular to the families that tile, pad or cut strips: many sizes, options and limits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from loadstone import Processor
from loadstone.chat.batching import arrays
from loadstone.chat.families import outputs
from loadstone.chat.families.layout import MediumShape, Sampling
from loadstone.errors import UsageError
from tests.chat.families import harness
from tests.chat.families.conversations import each_row, questions
from tests.chat.support import assert_same, assistant, image, noise, user, video
from tests.support import shared

pytestmark = pytest.mark.filterwarnings("ignore:.*without an end-of-turn")

BOUNDED = ("gemma4", "mistral3", "internvl", "llava-next", "llava-onevision", "lfm2-vl")


def row_of(name):
    return next(row for row in harness.all_rows() if str(row) == name)


def generated(name, **edits):
    """A folder with transformers' default settings, and these changes."""
    made = row_of(name).generated
    return harness.edited(harness.edited(made.write(harness.scratch()), made.settings), edits)


def many_sizes():
    """Random ones, and those at which grids tie."""
    sides = np.exp(np.random.default_rng(0).uniform(2, 8.5, (1500, 2))).astype(int).tolist()
    return [
        *map(tuple, sides),
        *((w * k, h * k) for w in range(1, 13) for h in range(1, 13) for k in (150, 448)),
    ]


def blank(width, height):
    return np.broadcast_to(np.uint8(0), (height, width, 3))


@pytest.mark.parametrize("name", ["gemma4", "mistral3", "internvl", "llava-next", "llava-onevision"])
def test_token_counts_equal_those_of_transformers_on_many_sizes(name):
    folder = generated(name)
    family = Processor.from_pretrained(folder)._parts.family
    sizes = [size for size in many_sizes() if max(size) < 200 * min(size)]
    counted = harness.their_processor(folder)._get_num_multimodal_tokens([size[::-1] for size in sizes])
    assert [family.lay_out(MediumShape(size)).tokens for size in sizes] == counted.num_image_tokens


@pytest.mark.parametrize("tiles", [(2, 10), (2, 2), (6, 6), (3, 12)])
def test_lfm2_vl_chooses_the_views_of_transformers_on_many_sizes(tiles):
    folder = generated("lfm2-vl", image={"min_tiles": tiles[0], "max_tiles": tiles[1]})
    family, theirs = Processor.from_pretrained(folder)._parts.family, harness.their_processor(folder)
    for width, height in many_sizes():
        layout = theirs.image_processor._get_split_layout(height, width, 2, *tiles, 64, 256, 16, 512, 2.0)
        splits, rows, columns, *whole = layout
        views = family.lay_out(MediumShape((width, height))).views
        expected = [[rows * 512, columns * 512]] * splits + [whole]
        assert [[view.steps[0].height, view.steps[0].width] for view in views] == expected


@pytest.mark.parametrize(
    ("name", "split", "call"),
    [
        ("gemma3", True, {"do_pan_and_scan": True}),
        ("internvl", False, {"crop_to_patches": False}),
        ("lfm2-vl", False, {"do_image_splitting": False}),
    ],
)
def test_split_images_is_what_transformers_takes_in_each_call(name, split, call):
    folder, row = generated(name), replace(row_of(name), call=call)
    ours, theirs = Processor.from_pretrained(folder, split_images=split), harness.their_processor(folder)
    assert ours.fingerprint != Processor.from_pretrained(folder).fingerprint
    for size in (
        (600, 501),
        (600, 500),
        (511, 300),
        (510, 300),
        (257, 1283),
        (2000, 256),
        (900, 255),
        (801, 300),
    ):
        chats = [[user(image(noise(*size)), "And", image(noise(90, 60)), "?")]]
        assert_same(ours.collate(map(ours, chats)), harness.their_batch(row, theirs, ours, chats))


@each_row(lambda row: row.family in BOUNDED)
def test_a_bound_on_the_area_holds_and_the_model_takes_the_result(row):
    proc, model = harness.small_processor(row), harness.tiny_model(row)
    for size in np.random.default_rng(0).integers(40, 900, (60, 2)).tolist():
        free, bounded = (proc.plan([user(image(blank(*size)))], max_pixels=most) for most in (None, 13_000))
        assert math.prod(bounded.media[0].size) <= 13_000
        assert math.prod(free.media[0].size) > 13_000 or bounded.media == free.media
    small = [user(image(blank(20, 20)))]
    assert proc.plan(small, min_pixels=20_000).length > proc.plan(small).length or row.family == "gemma4"
    for bounds in {"max_pixels": 13_000}, {"max_pixels": 1}, {"min_pixels": 20_000}:
        chats = [[user(image(noise(*size), **bounds)), assistant("So.")] for size in ((700, 500), (20, 50))]
        with torch.no_grad():
            assert model(
                **proc.collate([proc(c, train=True) for c in chats], framework="torch")
            ).loss.isfinite()


def test_lfm2_vl_takes_a_strip_with_more_patches_than_it_pads_to():
    row = row_of("lfm2-vl")
    proc = harness.small_processor(row)
    batch = proc.collate(
        [proc([user(image(noise(*size)))]) for size in ((300, 2), (64, 64))], framework="torch"
    )
    assert batch["pixel_attention_mask"].sum(1).tolist() == [120, 16]
    assert harness.tiny_model(row)(**batch).logits.isfinite().all()


@pytest.mark.parametrize("shift", [True, False, 2])
@pytest.mark.parametrize("asked", [{"num_frames": 8}, {"num_frames": 13}, {"fps": 2}])
def test_internvl_samples_as_transformers(shift, asked):
    from transformers import InternVLVideoProcessor
    from transformers.video_utils import VideoMetadata

    settings = {"do_sample_frames": True, "initial_shift": shift, **asked}
    family = Processor.from_pretrained(generated("internvl", video=settings))._parts.family
    theirs = InternVLVideoProcessor(**settings)
    for total in range(20, 600):
        expected = theirs.sample_frames(VideoMetadata(total_num_frames=total, fps=25), **asked).tolist()
        assert family.choose_frames(Sampling(range(total), 25)) == [at for at in expected if at < total]


def test_gemma4_takes_32_frames_or_all_of_a_shorter_video():
    folder = row_of("gemma4").generated.write(harness.scratch())
    family = Processor.from_pretrained(folder)._parts.family
    assert family.choose_frames(Sampling(range(100), 25)) == [at * 100 // 32 for at in range(32)]
    assert family.choose_frames(Sampling(range(5), 25)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["internvl", "llava-onevision", "gemma4"])
def test_images_and_videos_mix_in_one_conversation(name):
    row = row_of(name)
    ours, theirs = harness.small_processor(row), harness.their_processor(harness.small_folder_of(row))
    clips = video(harness.clip(frames=4)), video(harness.clip(frames=4, size=(40, 70)))
    chats = [[user(clips[0], image(noise(200, 90)), clips[1], "Why?")]]
    assert_same(ours.collate(map(ours, chats)), harness.their_batch(row, theirs, ours, chats))


def test_llava_onevision_refuses_videos_of_two_lengths():
    proc = Processor.from_pretrained(generated("llava-onevision"))
    short, long = (video(harness.clip(), num_frames=count) for count in (2, 3))
    with pytest.raises(UsageError, match=r"content\[1\].*3 frames and the first video has 2"):
        proc.plan([user(short, long)])
    with pytest.raises(UsageError, match=r"pixel_values_videos.*num_frames"):
        proc.collate([proc([user(short)]), proc([user(long)])])
    with pytest.raises(UsageError, match=r"pixel_values_videos.*num_frames"):
        proc.collate([proc.resize(proc.plan([user(part)])) for part in (short, long)])


def test_uint8_is_not_finished_where_images_and_frames_of_one_array_differ_in_statistics():
    proc = Processor.from_pretrained(generated("internvl", video={"image_mean": 0.1}), pixel_dtype="uint8")
    with pytest.raises(UsageError, match="image_mean"):
        proc.finish_pixels(proc([user(video(harness.clip(frames=2)))]))


@pytest.mark.parametrize("name", ["gemma3", "gemma4-bidirectional"])
def test_packed_gemma_rows_restart_only_where_transformers_then_finds_their_images(name):
    row = row_of(name)
    proc, model = harness.small_processor(row), harness.tiny_model(row)
    picture = image(noise(60, 60), max_pixels=4096)
    first, later, text = (
        proc([user(*parts)]) for parts in ([picture, "Why?"], ["A b c d e.", picture], ["Hi. " * 9])
    )
    for samples, restarts in ([first, first], True), ([text, text], True), ([first, text, later], False):
        packed = proc.pack(samples, framework="torch")
        counters = torch.cat([torch.arange(len(sample["input_ids"])) for sample in samples])[None]
        assert torch.equal(packed["position_ids"], counters) == restarts
        with torch.no_grad():
            alone = torch.cat([model(**proc.collate([s], framework="torch")).logits for s in samples], 1)
            assert (model(**packed).logits - alone).abs().max() < 1e-3
            assert (
                (model(**packed | {"position_ids": counters}).logits - alone).abs().max() < 1e-3
            ) == restarts


@pytest.mark.parametrize(
    ("name", "options"), [("gemma3", {"split_images": True}), ("llava-next", {}), ("internvl", {})]
)
def test_a_reduced_decode_serves_every_view(name, options):
    folder, messages = generated(name), [user(image(str(shared("data/media/photo_12mp_3072x4080.jpg"))))]
    exact, fast = (
        Processor.from_pretrained(folder, fast_jpeg=flag, **options)(messages) for flag in (False, True)
    )
    assert np.abs(exact.pop("pixel_values") - fast.pop("pixel_values")).mean() < 0.03
    assert_same(fast, exact)


@each_row(lambda row: row.takes)
def test_nothing_that_was_in_memory_before_stays_in_a_batch(row, monkeypatch):
    proc, results = harness.small_processor(row), []
    resized = [proc.resize(proc.plan(messages)) for messages in questions(row)]
    for junk in (0, 7):
        for module in (arrays, outputs):
            monkeypatch.setattr(
                module, "empty_pixels", lambda shape, dtype, junk=junk: np.full(shape, junk, dtype)
            )
        results.append([proc.collate(resized), proc.collate(map(proc, questions(row)))])
    for clean, dirty in zip(*results, strict=True):
        assert_same(dirty, clean)

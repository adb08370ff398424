"""Video in the processor: which frames, at what size, and with what times."""

import numpy as np
import pytest
import torch
from num2words import num2words
from PIL import Image
from transformers.video_utils import VideoMetadata

from loadstone import LoadstoneWarning, Processor
from loadstone.chat.families.layout import Sampling
from loadstone.chat.families.native.smolvlm import in_words
from loadstone.errors import FormatError, MissingFileError, UsageError
from loadstone.media.video import read_video
from tests.chat import folders
from tests.chat.support import (
    QWENS,
    SMOLVLM,
    SMOLVLM2,
    assert_identical,
    assert_same,
    assistant,
    image,
    media,
    noise,
    oracle,
    ours,
    theirs,
    tiny_model,
    user,
    video,
)
from tests.media.video.clips import plain_decode, write_clip


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """61 frames of 96x64 at 30 a second."""
    path = tmp_path_factory.mktemp("clips") / "clip.mp4"
    write_clip(path, frames=61, rate=30)
    return str(path)


@pytest.fixture(scope="module")
def frames(clip):
    return np.stack(plain_decode(clip)[0])


def qwen_reference(name, chat, videos, timing, images=None):
    """transformers' batch for frames that are already chosen, with the model's own positions."""
    cap = name != "qwen3-vl"
    batch = oracle().encode(theirs(name), chat, images, videos, timing, cap_pixels_per_frame=cap)
    batch.pop("video_metadata", None)
    return {**batch, "position_ids": oracle().positions(tiny_model(name), batch)[0]}


def our_batch(name, chat):
    proc = ours(name)
    batch = proc.collate([proc(chat, train=True)], positions=True)
    del batch["labels"]
    return batch


@pytest.mark.parametrize("name", QWENS)
@pytest.mark.parametrize("options", [{}, {"num_frames": 5}, {"fps": 7}, {"indices": [0, 15, 30, 45, 60]}])
def test_qwen_equals_transformers_on_the_same_frames(name, options, clip, frames):
    chat = [user(video(clip, **options), "What moves?"), assistant("A bird.")]
    indices = list(ours(name).plan(chat).media[0].indices)
    assert_same(our_batch(name, chat), qwen_reference(name, chat, [frames[indices]], [(30, 61, indices)]))


@pytest.mark.parametrize("name", QWENS)
def test_images_and_videos_mix(name):
    still, first, second = noise(90, 50), noise(64, 96, 3), noise(20, 50, 4)
    chat = [user(video(first, fps=0.4), image(still), "?", video(list(second), fps=8)), assistant("Noise.")]
    expected = qwen_reference(name, chat, [first, second], [(0.4, 3, range(3)), (8, 4, range(4))], [still])
    assert_same(our_batch(name, chat), expected)


@pytest.mark.parametrize("name", QWENS)
def test_a_real_clip(name):
    path = media("video_200x150.gif")
    chat = [user(video(path), "What moves?"), assistant("A bird.")]
    read = read_video(path, indices=ours(name).plan(chat).media[0].indices)
    timing = [(read.source_fps, read.source_frames, read.indices.tolist())]
    assert_same(our_batch(name, chat), qwen_reference(name, chat, [read.frames], timing))


@pytest.mark.parametrize("name", QWENS)
def test_frame_sizes_follow_transformers_for_long_videos(name, monkeypatch):
    from transformers.video_processing_utils import BaseVideoProcessor

    other = theirs(name).video_processor
    monkeypatch.setattr(
        BaseVideoProcessor, "resize", lambda self, image, size, **_: (size.width, size.height)
    )
    for count in (2, 27, 280, 768):
        for width, height in [(1280, 720), (2160, 3840), (300, 20), (64, 64)]:
            blank = np.broadcast_to(np.uint8(0), (count, height, width, 3))
            settings = {
                "factor": 2 * other.patch_size,
                "temporal_factor": 2,
                "cap_pixels_per_frame": name != "qwen3-vl",
            }
            expected = other.resize(
                torch.empty(1, count, 3, height, width, device="meta"), other.size, 3, **settings
            )
            assert ours(name).plan([user(video(blank, fps=2))]).media[0].size == expected


def test_default_sampling_follows_each_familys_own_code():
    from qwen_vl_utils.vision_process import smart_nframes

    for total in [*range(2, 70), 230, 237, 359, 1800, 2100, 20_000, 100_000]:
        for fps in (5, 24, 30000 / 1001):
            metadata = VideoMetadata(total_num_frames=total, fps=fps, duration=total / fps)
            expected = {
                "qwen2-vl": torch.linspace(
                    0, total - 1, smart_nframes({}, total, fps), dtype=torch.float64
                ).round(),
                "qwen3-vl": theirs("qwen3-vl").video_processor.sample_frames(metadata),
                SMOLVLM2: theirs(SMOLVLM2).video_processor.sample_frames(metadata),
            }
            for name, indices in expected.items():
                assert ours(name)._parts.family.choose_frames(Sampling(range(total), fps)) == indices.tolist()


def test_a_14_second_clip_stays_small():
    chat = [user(video(media("video_720p_h264_14s.mp4")))]
    found = {name: (plan.frames, plan.tokens) for name in QWENS[1:] for plan in ours(name).plan(chat).media}
    assert found == {"qwen2.5-vl": (28, 16_744), "qwen3-vl": (28, 12_012)}


def test_smolvlm2_equals_transformers(clip, frames):
    proc, chat = ours(SMOLVLM2), [user(video(clip), "What moves?")]
    indices = list(proc.plan(chat).media[0].indices)
    text = theirs(SMOLVLM2).apply_chat_template(chat, add_generation_prompt=True)
    metadata = VideoMetadata(total_num_frames=61, fps=30, duration=61 / 30, frames_indices=indices)
    expected = theirs(SMOLVLM2)(
        text=[text],
        videos=[[frames[indices]]],
        video_metadata=[metadata],
        do_sample_frames=False,
        return_tensors="pt",
    )
    assert indices == [0, 60]
    assert_same(proc.collate([proc(chat)]), expected)


def test_smolvlm2_mixes_images_and_videos_in_prompt_order():
    proc, black, white = ours(SMOLVLM2), np.zeros((8, 8, 3), np.uint8), np.full((8, 8, 3), 255, np.uint8)
    sample = proc(
        [
            user(
                video([white] * 2, times=[59, 3725]),
                image(black, max_pixels=512 * 512),
                video([white], fps=1),
            )
        ]
    )
    assert sample["pixel_values"].mean(axis=(1, 2, 3)).tolist() == [1, 1, -1, 1]
    assert "Frame from 00:59:\nFrame from 62:05:" in proc.decode(
        sample["input_ids"], skip_special_tokens=True
    )


def test_numbers_in_words():
    assert [in_words(n) for n in range(2200)] == [num2words(n) for n in range(2200)]


@pytest.mark.parametrize("name", [SMOLVLM, "llava"])
def test_a_model_without_video_refuses_it(name, clip, llava_folder):
    proc = Processor.from_pretrained(llava_folder) if name == "llava" else ours(name)
    with pytest.raises(UsageError, match=r"messages\[0\].content\[1\]: .* takes no video"):
        proc([user("See", video(clip))])


@pytest.mark.parametrize(
    ("options", "indices", "seconds"),
    [
        ({}, (0, 20, 40, 60), 61 / 60),
        ({"nframes": 2, "video_start": 1.0}, (30, 60), 31 / 30),
        ({"num_frames": 2.0, "start": 0.5, "end": 1.5}, (15, 44), 1.0),
        ({"num_frames": 2, "start_frame": 10, "end_frame": 19}, (10, 19), 1 / 3),
        ({"num_frames": 2, "start": 1, "sampler": "middle"}, (37, 53), 31 / 30),
        ({"fps": 30, "max_frames": 2}, (0, 60), 61 / 30),
        ({"indices": [3, 6, 9, 12]}, (3, 6, 9, 12), 0.2),
        ({"times": [0.5, 0.6, 0.7]}, (15, 18, 21), 0.2),
    ],
)
def test_time_steps_come_from_the_frames_that_were_used(small, clip, options, indices, seconds):
    plan = small.plan([user(video(clip, **options))])
    assert plan.media[0].indices == indices
    assert plan.media[0].times == pytest.approx([index / 30 for index in indices])
    assert small.build(plan)["second_per_grid_ts"] == pytest.approx([seconds])


def test_a_variable_rate_gives_real_timestamps(tmp_path):
    write_clip(tmp_path / "a.mkv", times=[0, 100, 200, 300, 2000, 4000])
    proc = Processor.from_pretrained(folders.write_qwen(tmp_path, "qwen3_vl"))
    ids = proc([user(video(tmp_path / "a.mkv", num_frames=6))])["input_ids"]
    assert "<0.1 seconds><0.2 seconds><3.0 seconds>" in proc.decode(ids, skip_special_tokens=True)


def test_the_random_sampler_is_seeded(small, clip):
    def chosen(seed):
        return small.plan([user(video(clip, sampler="random", seed=seed))]).media[0].indices

    assert chosen(1) == chosen(1) != chosen(2)


def test_every_form_of_the_same_frames_gives_the_same_sample(small, clip, frames, tmp_path):
    indices = [0, 15, 30, 45, 60]
    expected = small([user(video(clip, indices=indices))])
    with open(clip, "rb") as file:
        assert_identical(small([user(video(file.read(), indices=indices))]), expected)
    assert_identical(small([user(video(read_video(clip, indices=indices)))]), expected)
    for index in indices:
        Image.fromarray(frames[index]).save(tmp_path / f"{index}.png")
    expected["second_per_grid_ts"] = np.float32([1.0])
    for source in (
        frames[indices],
        torch.from_numpy(frames[indices]).permute(0, 3, 1, 2),
        [Image.fromarray(frames[index]) for index in indices],
        [tmp_path / f"{index}.png" for index in indices],
    ):
        assert_identical(small([user(video(source, fps=2))]), expected)
        assert_identical(small([user(video(source, times=[0, 0.5, 1, 1.5, 2]))]), expected)


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM2])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_given_frames_are_all_used(name, count):
    assert ours(name).plan([user(video(noise(32, 32, count), fps=30))]).media[0].indices == tuple(
        range(count)
    )


def test_frames_without_times_warn_only_where_the_model_is_told_times(small):
    chat = [user(video(noise(32, 32, 4)))]
    with pytest.warns(LoadstoneWarning, match="no times"):
        assert small(chat)["second_per_grid_ts"].tolist() == [1.0]
    assert ours("qwen2-vl")(chat)["video_grid_thw"].tolist() == [[2, 4, 4]]
    with pytest.raises(UsageError, match="need the frames' times"):
        ours("qwen2-vl")([user(video(noise(32, 32, 4), start=1))])


def test_repeated_frames(small, clip, frames):
    sample = small([user(video(clip, indices=[5, 9, 5, 5]))])
    expected = small([user(video(frames[[5, 9, 5, 5]], fps=1))])
    assert np.array_equal(sample["pixel_values_videos"], expected["pixel_values_videos"])


@pytest.mark.parametrize("name", QWENS)
def test_bounds_on_a_videos_pixels(name):
    def area(**options):
        blank = np.broadcast_to(np.uint8(0), (8, 720, 1280, 3))
        return np.prod(ours(name).plan([user(video(blank, fps=2, **options))]).media[0].size)

    assert 80_000 < area(max_pixels=100_000) <= 100_000
    assert 80_000 < area(total_pixels=400_000) <= 100_000
    assert 1_500_000 <= area(min_pixels=1_500_000) < 1_700_000


def test_planning_decodes_nothing(small, clip, monkeypatch):
    from loadstone.media.video import Video

    chat = [user(video(clip), "?")]
    length = len(small(chat)["input_ids"])
    monkeypatch.delattr(Video, "decode")
    assert small.plan(chat).length == length


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_frames": 4, "fps": 2}, "only one"),
        ({"num_frames": 0}, "num_frames must be"),
        ({"num_frames": 10**9}, "Lower num_frames"),
        ({"indices": [61]}, "no frame 61"),
        ({"start": 9}, "select nothing"),
        ({"start": "1"}, "start must be"),
        ({"start_frame": 61}, "select none"),
        ({"sampler": "best"}, "sampler cannot be"),
        ({"min_frames": 9, "max_frames": 2}, "above max_frames"),
        ({"num_frame": 4}, "Did you mean 'num_frames'"),
        ({"FPS": 4}, "Did you mean 'fps'"),
    ],
)
def test_bad_options_name_their_place(small, clip, options, message):
    with pytest.raises(UsageError, match=rf"messages\[0\].content\[0\]: .*{message}"):
        small([user(video(clip, **options))])


def test_bad_files_name_their_place(small, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"\0\0\0\x18ftypisom" + bytes(99))
    with pytest.raises(FormatError, match=r"messages\[0\].content\[0\]: .*bad.mp4"):
        small([user(video(tmp_path / "bad.mp4"))])
    with pytest.raises(MissingFileError, match=r"messages\[0\].content\[0\]: .*gone.mp4"):
        small([user(video(tmp_path / "gone.mp4"))])

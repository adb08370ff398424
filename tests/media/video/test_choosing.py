"""Which frames each option selects, and what the result holds."""

import io
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional

from loadstone.errors import LimitError, UsageError
from loadstone.media import read_video
from loadstone.media.video import Video, nearest_keyframes, probe_video, sample
from tests.media.video.clips import picture, write_clip


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, list(range(48))),
        ({"num_frames": 4}, [0, 16, 31, 47]),
        ({"num_frames": 1}, [0]),
        ({"num_frames": np.int64(4), "sampler": "middle"}, [6, 18, 30, 42]),
        ({"num_frames": 4, "sampler": "random", "seed": 1}, [1, 22, 33, 39]),
        ({"num_frames": 3, "start": 0.5, "end": 1}, [12, 18, 23]),
        ({"num_frames": 2, "start": 1}, [24, 47]),
        ({"num_frames": 2, "end": 1}, [0, 23]),
        ({"num_frames": 2, "start": 1, "end": 99}, [24, 47]),
        ({"num_frames": 5, "end": 0.1}, [0, 0, 1, 2, 2]),
        ({"start": 0.51, "end": 0.52}, [12]),
        ({"start": 1.99}, [47]),
        ({"fps": 2}, [0, 12, 24, 36]),
        ({"fps": 2, "sampler": "middle"}, [6, 18, 30, 42]),
        ({"fps": 2, "start": 0.25, "end": 1.3}, [6, 18, 30]),
        ({"fps": 0.01}, [0]),
        ({"fps": 24}, list(range(48))),
        ({"fps": 48, "end": 0.125}, [0, 0, 1, 1, 2, 2]),
        ({"indices": [40, 3, 3, -1]}, [40, 3, 3, 47]),
        ({"indices": torch.tensor([5, 1])}, [5, 1]),
        ({"indices": range(24, 27), "start": 1}, [24, 25, 26]),
        ({"times": [1.0, 0, 0.99, 2]}, [24, 0, 23, 47]),
        ({"times": [0.51], "start": 0.51}, [12]),
        ({"num_frames": 3, "keyframes": True}, [0, 24, 36]),
        ({"num_frames": 4, "keyframes": True}, [0, 12, 24, 36]),
        ({"num_frames": 5, "keyframes": True}, [0, 12, 24, 35, 47]),
        ({"num_frames": 2, "keyframes": True, "start": 0.1, "end": 1.4}, [12, 24]),
    ],
    ids=str,
)
def test_options_choose_these_frames(options, expected, clip_path, clip_frames):
    clip = read_video(clip_path, **options)
    assert clip.indices.tolist() == expected
    assert clip.times.tolist() == [index / 24 for index in expected]
    assert np.array_equal(clip.frames, [clip_frames[index] for index in expected])
    assert (clip.source_frames, clip.source_fps, clip.duration) == (48, 24, 2)


def test_a_variable_rate_is_sampled_by_what_is_on_screen(tmp_path):
    path = write_clip(tmp_path / "screen.mkv", times=[0, 100, 200, 2500, 2600, 3000])
    assert read_video(path, fps=1).times.tolist() == [0, 0.2, 0.2, 3]
    assert read_video(path, times=[2.49, 2.5]).indices.tolist() == [2, 3]


def test_times_rounded_to_milliseconds_still_name_their_frames(tmp_path):
    path = write_clip(tmp_path / "rounded.mkv", rate=30)
    assert read_video(path, times=np.arange(48) / 30).indices.tolist() == list(range(48))
    assert read_video(path, fps=30).indices.tolist() == list(range(48))


@given(st.integers(0, 50), st.integers(1, 500), st.integers(1, 80), st.integers(0, 9))
def test_samplers_give_one_frame_from_each_segment(first, size, count, seed):
    window = range(first, first + size)
    even = sample(window, count)
    assert (len(even), even[0], even[-1]) == (count, first, window[-1] if count > 1 else first)
    steps = np.diff(even)
    assert count == 1 or steps.max() - steps.min() <= 2
    for sampler in ("middle", "random"):
        chosen = sample(window, count, sampler, seed)
        assert len(chosen) == count
        assert count > size or len(set(chosen)) == count
        for segment, index in enumerate(chosen):
            assert segment * size / count - 1 < index - first < (segment + 1) * size / count


@given(st.sets(st.integers(0, 99)), st.sets(st.integers(0, 99), min_size=1, max_size=12))
def test_keyframe_mode_never_repeats_or_drops_a_frame(keys, indices):
    facts = {"name": "", "width": 1, "height": 1, "duration": 100, "fps": 1, "reader": None}
    video = Video(times=tuple(range(100)), keyframes=tuple(sorted(keys)), **facts)
    chosen = nearest_keyframes(video, sorted(indices), range(100))
    assert len(chosen) == len(indices)
    assert all(earlier < later for earlier, later in pairwise(chosen))
    assert set(chosen) <= keys if len(keys) >= len(indices) else set(chosen) == indices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_frames": 4, "fps": 2}, "only one"),
        ({"num_frames": 0}, "at least 1"),
        ({"num_frames": 2.5}, "whole number"),
        ({"num_frames": True}, "whole number"),
        ({"num_frames": 10**12}, "Lower num_frames"),
        ({"fps": 1e308}, "Lower num_frames"),
        ({"fps": float("nan")}, "positive number"),
        ({"fps": "2"}, "positive number"),
        ({"indices": [48]}, "from 0 to 47"),
        ({"indices": [0.5]}, "use times"),
        ({"indices": []}, "empty"),
        ({"indices": 3}, "list of numbers"),
        ({"indices": [3], "start": 1}, "outside start and end"),
        ({"times": [2.1]}, "runs from 0 to 2 s"),
        ({"times": [-1]}, "seconds from 0 up"),
        ({"start": 2}, "select nothing"),
        ({"start": 1, "end": 1}, "must come after"),
        ({"num_frames": 2, "sampler": "uniform"}, "even, middle, random"),
        ({"num_frames": 2, "sampler": np.arange(2)}, "even, middle, random"),
        ({"end": np.arange(2)}, "seconds from 0 up"),
        ({"keyframes": "no"}, "True or False"),
        ({"sampler": "random"}, "no effect"),
        ({"size": 224}, r"\(width, height\)"),
        ({"size": (8, 8), "max_pixels": 64}, "only one"),
        ({"threads": 0}, "threads"),
    ],
    ids=str,
)
def test_unusable_options_are_explained(options, message, clip_path):
    with pytest.raises(UsageError, match=rf"clip\.mp4: .*{message}"):
        read_video(clip_path, **options)


def test_frames_are_resized_as_torchvision_does(clip_path, clip_frames):
    clip = read_video(clip_path, indices=[7, 7], size=(40, 30), framework="torch")
    frame = torch.from_numpy(clip_frames[7]).permute(2, 0, 1)
    expected = functional.resize(frame, [30, 40], interpolation=functional.InterpolationMode.BICUBIC)
    assert (clip.frames - expected.permute(1, 2, 0).int()).abs().max() <= 1
    assert (clip.times.dtype, clip.indices.dtype) == (torch.float64, torch.int64)


@pytest.mark.parametrize(
    ("most", "shape"), [(1536, (32, 48)), (1000, (25, 38)), (1, (1, 1)), (10**9, (64, 96))]
)
def test_max_pixels_only_shrinks(most, shape, clip_path):
    assert read_video(clip_path, num_frames=1, max_pixels=most).frames.shape == (1, *shape, 3)


def test_a_result_that_cannot_fit_is_refused(clip_path):
    with pytest.raises(LimitError, match="more memory"):
        read_video(clip_path, size=(2**30, 2**30))


def test_every_kind_of_source_gives_the_same(clip_path, clip_frames, tmp_path, monkeypatch):
    data = clip_path.read_bytes()
    monkeypatch.chdir(tmp_path)
    names = ["no suffix", "wrong.GIF", "frame%03d.mp4", "vidéo 動画.mp4"]
    for name in names:
        (tmp_path / name).write_bytes(data)
    for source in (*names, clip_path, clip_path.as_uri(), data, bytearray(data), io.BytesIO(data)):
        assert np.array_equal(read_video(source, indices=[30]).frames[0], clip_frames[30])


def test_a_description_is_a_value_that_can_travel(clip_path, clip_frames):
    video = pickle.loads(pickle.dumps(probe_video(clip_path)))
    assert video == probe_video(clip_path)
    calls = []
    frames = video.decode([9, 2, 9], lambda index, frame: calls.append(index) or frame)
    assert sorted(calls) == [2, 9]
    assert np.array_equal(frames, [clip_frames[9], clip_frames[2], clip_frames[9]])


def test_lists_of_frames_keep_their_frames_and_times(tmp_path):
    frames = np.stack([picture(number) for number in range(4)])
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    files = sorted(tmp_path.glob("*.png"))
    mixed = [frames[0], Image.fromarray(frames[1]), str(files[2]), files[3].read_bytes()]
    for source in (frames, files, mixed, torch.from_numpy(frames).permute(0, 3, 1, 2)):
        clip = read_video(source, fps=2, threads=2)
        assert np.array_equal(clip.frames, frames)
        assert (clip.times.tolist(), clip.source_fps, clip.duration) == ([0, 0.5, 1, 1.5], 2, 2)
    clip = read_video(files, times=[3, 4, 8, 9], start=4, num_frames=2)
    assert clip.times.tolist() == [4, 9]
    assert np.array_equal(clip.frames, frames[[1, 3]])
    assert read_video(clip).times.tolist() == [4, 9]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([picture(0)], {}, "Pass fps or times"),
        ([], {"fps": 1}, "empty"),
        (picture(0), {"fps": 1}, "not a video"),
        ([picture(0)], {"times": [0, 1]}, "one for each frame"),
        ([picture(0)] * 2, {"times": [1, 0]}, "in order"),
        ([picture(0)], {"times": [0], "fps": 1}, "only one"),
        ([picture(0), picture(0, (32, 32))], {"fps": 1}, "frame 1 .* is 32x32"),
    ],
)
def test_unusable_lists_are_explained(source, options, message):
    with pytest.raises(UsageError, match=message):
        read_video(source, **options)

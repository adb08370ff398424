"""How little is decoded, and that the shortcuts hold where the container misleads."""

import re

import av
import numpy as np
import pytest

from loadstone.media import read_video
from loadstone.media.video import probe_video
from loadstone.media.video.demuxer import Demuxer
from tests.media.video.clips import plain_decode, write_clip
from tests.support import need, run_python, shared


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the packets that reach the decoder."""
    numbers, decode = [], Demuxer.decode
    monkeypatch.setattr(Demuxer, "decode", lambda *args: numbers.append(args[2]) or decode(*args))
    return numbers


def test_a_probe_decodes_nothing(clip_path, decoded):
    assert probe_video(clip_path).count == 48
    assert decoded == []


def test_unwanted_frames_that_nothing_rests_on_are_skipped(clip_path, decoded):
    # Shown as I B B B P B B B P, the first GOP is decoded as I P B b b P B b b, where b serves no other.
    read_video(clip_path, indices=[7])
    assert decoded == [0, 1, 2, 5, 6, 8]


def test_keyframe_mode_decodes_one_packet_a_frame(clip_path, decoded):
    read_video(clip_path, num_frames=4, keyframes=True)
    assert decoded == [0, 12, 24, 36]


def test_an_avi_without_b_frames_is_not_decoded_in_full(tmp_path, decoded):
    read_video(write_clip(tmp_path / "a.avi", codec="mpeg4", options={"g": "12"}), indices=[26])
    assert decoded == [24, 25, 26]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_far_frames_are_reached_by_seeking(suffix, tmp_path, monkeypatch):
    video = probe_video(write_clip(tmp_path / f"long.{suffix}", 240))
    seen, packets = [], Demuxer.packets
    monkeypatch.setattr(Demuxer, "packets", lambda self: (seen.append(1) or each for each in packets(self)))
    video.decode([120, 228], lambda _, frame: frame)
    assert len(seen) == 3  # and the first, which holds the encoder's settings


@pytest.mark.parametrize("error", [-10_000, 10_000])
def test_a_seek_that_lands_elsewhere_changes_nothing(error, clip_path, clip_frames, monkeypatch):
    seek = Demuxer.seek
    monkeypatch.setattr(Demuxer, "seek", lambda self, stamp: seek(self, stamp + error))
    assert np.array_equal(read_video(clip_path, indices=[26, 47]).frames, [clip_frames[26], clip_frames[47]])


def test_a_browser_recording_with_no_sizes_or_index(tmp_path):
    path = write_clip(tmp_path / "recording.webm", codec="libvpx-vp9", muxer={"live": "1"})
    frames, _ = plain_decode(path)
    data, clusters = re.subn(
        rb"(?<=\x1f\x43\xb6\x75)[\x40-\x7f].", b"\x7f\xff", path.read_bytes(), flags=re.S
    )
    assert clusters
    assert np.array_equal(read_video(data, indices=[30, 47]).frames, [frames[30], frames[47]])


def test_the_size_comes_from_the_stream_where_the_header_is_wrong(clip_path, clip_frames):
    data = bytearray(clip_path.read_bytes())
    place = data.rindex(b"avc1") + 28
    assert data[place : place + 4] == b"\0\x60\0\x40"
    data[place : place + 4] = b"\0\x20\0\x20"
    assert np.array_equal(read_video(data, indices=[5]).frames[0], clip_frames[5])


def test_the_default_track_is_read(tmp_path):
    with av.open(str(tmp_path / "two.mkv"), "w") as container:
        streams = [container.add_stream("libx264", rate=24, width=width, height=32) for width in (32, 64)]
        streams[1].disposition = av.stream.Disposition.default
        streams[1].set_display_rotation(90)
        for stream in streams:
            container.mux(stream.encode(av.VideoFrame(stream.width, 32, "yuv420p")) + stream.encode())
    assert read_video(tmp_path / "two.mkv").frames.shape == (1, 64, 32, 3)


def test_importing_loads_no_pyav():
    assert run_python("-c", "import sys, loadstone.media; sys.exit('av' in sys.modules)").returncode == 0


@pytest.mark.parametrize(
    ("name", "most"), [("video_720p_h264_14s.mp4", 0), ("video_phone_hevc10_rot90_vfr_editlist.mp4", 8)]
)
def test_frames_and_times_equal_torchcodecs(name, most):
    """Versions of FFmpeg round 10-bit colours differently."""
    try:
        from torchcodec.decoders import VideoDecoder
    except (ImportError, RuntimeError):
        need(False, "torchcodec with FFmpeg's libraries")
    path = shared(f"data/media/{name}")
    clip = read_video(path, indices=[0, 3, 9])
    decoder = VideoDecoder(path, dimension_order="NHWC")
    theirs = decoder.get_frames_at([0, 3, 9])
    assert clip.source_frames == len(decoder)
    np.testing.assert_allclose(clip.times, theirs.pts_seconds)
    assert np.abs(clip.frames - theirs.data.numpy().astype(np.int16)).max() <= most

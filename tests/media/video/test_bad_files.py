"""Damaged, cut-off and wrong files get an error that names them, and open nothing else."""

import contextlib
import os
import random
import socket
import struct
import time
import wave

import av
import pytest
from PIL import Image

from loadstone import Limits
from loadstone.errors import FileError, FormatError, LimitError, LoadstoneError, MissingFileError, UsageError
from loadstone.media import read_video
from loadstone.media.video import probe_video
from tests.media.video.clips import picture, remux, silence, write_clip

WHOLE = {
    "index_last.mp4": {},
    "index_first.mp4": {"muxer": {"movflags": "faststart"}, "audio": True},
    "fragmented.mp4": {"muxer": {"movflags": "dash+global_sidx+skip_trailer"}},
    "hevc.mov": {"codec": "libx265"},
    "clip.mkv": {"audio": True},
    "clip.webm": {"codec": "libvpx-vp9"},
    "av1.webm": {"codec": "libsvtav1"},
    "clip.gif": {"codec": "gif", "pix_fmt": "rgb8", "frames": 6},
    "clip.avi": {"codec": "mpeg4"},
}


def packet_spans(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def overwrite(path, position, data):
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_is_cut_anywhere_is_refused(name, tmp_path):
    path = write_clip(tmp_path / name, **WHOLE[name])
    data = path.read_bytes()
    fragments = [place - 4 for place in range(len(data)) if data.startswith(b"moof", place)]
    between_frames = [position for position, _ in packet_spans(path)[1:]]
    for size in [*range(0, len(data), len(data) // 60), *between_frames, *fragments, len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(FormatError, match=name + (".*cut off" if size > 100 else "")):
            probe_video(path)


@pytest.mark.parametrize("name", WHOLE)
def test_any_corruption_gives_frames_or_our_error(name, tmp_path):
    data = write_clip(tmp_path / name, **WHOLE[name]).read_bytes()
    chance = random.Random(name)
    refused = 0
    for _ in range(80):
        damaged = bytearray(data)
        # Half of the damage goes to the ends, where the headers and indexes are.
        position = chance.choice([chance.randrange(len(data)), chance.randrange(-900, 900)]) % len(data)
        length = chance.choice([1, 4, 100])
        damaged[position : position + length] = chance.choice([chance.randbytes(length), bytes(length)])
        try:
            assert len(read_video(damaged, num_frames=5, size=(8, 8)).frames) == 5
        except LoadstoneError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["index_last.mp4", "hevc.mov", "clip.mkv", "clip.webm", "av1.webm"])
def test_a_stretch_of_zeros_is_found_without_decoding(name, tmp_path):
    path = write_clip(tmp_path / name, **WHOLE[name])
    overwrite(path, packet_spans(path)[20][0], bytes(1000))
    with pytest.raises(FormatError, match=f"{name}: the video is damaged"):
        probe_video(path)


@pytest.mark.parametrize(("codec", "hole"), [("libx264", 80), ("libx265", 80), ("libvpx-vp9", 512)])
def test_a_hole_within_a_keyframe_fails_the_frames_that_rest_on_it(codec, hole, tmp_path):
    path = write_clip(tmp_path / "hole.mp4", 24, codec, (320, 240))
    position, size = packet_spans(path)[0]
    overwrite(path, position + size - hole - 50, bytes(hole))
    with pytest.raises(FormatError, match=r"hole\.mp4: the video is damaged .*near frame 0"):
        read_video(path, indices=[3])
    assert read_video(path, indices=[20]).frames.shape == (1, 240, 320, 3)


@pytest.mark.parametrize("shift", [0, 0.25])
def test_damage_that_ffmpeg_conceals_is_an_error(shift, tmp_path):
    """With a shift, the damaged frame is one that the edit list hides."""
    path = remux([write_clip(tmp_path / "whole.mp4")], tmp_path / "concealed.mp4", shift=shift)
    position, size = packet_spans(path)[0]
    overwrite(path, position + size - 300, b"\xff" * 40)
    with av.open(str(path)) as container:
        assert len(list(container.decode(video=0))) == 48 - 24 * shift
    with pytest.raises(FormatError, match="damaged"):
        read_video(path, indices=[2])


def test_a_lost_first_keyframe_does_not_shorten_the_clip(clip_path, tmp_path):
    path = remux([clip_path], tmp_path / "headless.mkv", keep=lambda number, _: number > 0)
    with pytest.raises(FormatError, match="damaged"):
        read_video(path)


@pytest.mark.parametrize(("box", "offset"), [(b"ctts", 24), (b"stts", 12), (b"stsz", 12)])
def test_tables_that_contradict_each_other(box, offset, tmp_path):
    path = write_clip(tmp_path / "tables.mp4")
    overwrite(path, path.read_bytes().rindex(box) + offset, struct.pack(">I", 2**27))
    with pytest.raises(FormatError, match=r"damaged|cut off"):
        probe_video(path)


@pytest.mark.parametrize(("box", "offset"), [(b"tfhd", 8), (b"tfhd", 0), (b"trun", 0), (b"moof", 0)])
def test_a_broken_fragment_does_not_shorten_the_clip(box, offset, tmp_path):
    path = write_clip(tmp_path / "parts.mp4", muxer={"movflags": "frag_keyframe+empty_moov"})
    overwrite(path, path.read_bytes().rindex(box) + offset, bytes(4))
    with pytest.raises(FormatError, match="damaged"):
        probe_video(path)


def test_a_live_recording_that_ends_within_a_frame(tmp_path):
    path = write_clip(tmp_path / "live.webm", codec="libvpx-vp9", muxer={"live": "1"})
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(FormatError, match="cut off"):
        probe_video(path)


def test_data_that_a_camera_appends_is_no_damage(clip_path):
    assert probe_video(clip_path.read_bytes() + b"\x00\x00\x01\x0aSEFH camera data").count == 48


def write_sound(path, cover=False):
    with av.open(str(path), "w", format="mp4") as container:
        sound = container.add_stream("aac", rate=8000, layout="mono")
        if cover:
            art = container.add_stream("mjpeg", width=96, height=64, pix_fmt="yuvj420p")
            art.disposition = av.stream.Disposition.attached_pic
            container.mux(art.encode(av.VideoFrame.from_ndarray(picture(0))) + art.encode())
        container.mux(sound.encode(silence(8000)) + sound.encode())


def write_wave(path):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (write_sound, "only audio"),
        (lambda path: write_sound(path, cover=True), "only audio"),
        (write_wave, "audio file"),
        (lambda path: Image.fromarray(picture(0)).save(path, "JPEG"), "an image"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("<!DOCTYPE html><title>Sign in</title>"), "web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(b"PK\x03\x04" + bytes(40)), "Unpack it"),
        (lambda path: path.write_bytes(bytes(range(256))), "not an mp4"),
    ],
)
def test_files_that_are_not_video(write, message, tmp_path):
    write(tmp_path / "input.mp4")
    with pytest.raises(FormatError, match=rf"input\.mp4: .*{message}"):
        read_video(tmp_path / "input.mp4")


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(MissingFileError, match=r"absent\.mp4"):
        read_video(tmp_path / "absent.mp4")
    with pytest.raises(FileError, match="folder"):
        read_video(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.mp4")
        with pytest.raises(FileError, match="pipe"):
            read_video(tmp_path / "pipe.mp4")


@pytest.fixture
def listener():
    """A loopback address, which fails the test if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/clip.mp4"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("suffix", ["m3u8", "mp4"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile {}\n",
        '<?xml version="1.0"?>\n<MPD profiles="urn:mpeg:dash:profile:full:2011"><BaseURL>{}</BaseURL></MPD>',
    ],
)
def test_playlists_are_not_followed(text, suffix, listener, tmp_path):
    write_clip(tmp_path / "other.mp4", frames=2)
    for target in ("other.mp4", listener):
        path = tmp_path / f"list.{suffix}"
        path.write_text(text.format(target))
        for source in (path, path.read_bytes()):
            with pytest.raises(FormatError, match="playlist"):
                read_video(source)


def test_a_concat_list_behind_the_signature_of_an_mp4_is_not_followed(tmp_path):
    write_clip(tmp_path / "other.mp4", frames=2)
    (tmp_path / "list.ffconcat").write_text("#   ftyp\nffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(FormatError, match=r"list\.ffconcat"):
        read_video(tmp_path / "list.ffconcat")


def test_a_path_is_never_taken_as_an_ffmpeg_protocol(clip_path, listener):
    with pytest.raises(UsageError, match="allow_urls"):
        read_video(listener)
    for name in (f"concat:{clip_path}|{clip_path}", f"cache:{clip_path}", f"async:{listener}"):
        with pytest.raises(FileError):
            read_video(name)


def test_the_deadline_ends_indexing_and_decoding(clip_path, monkeypatch):
    with pytest.raises(LimitError, match=r"clip\.mp4: .*max_video_seconds"):
        read_video(clip_path, limits=Limits(max_video_seconds=1e-9))
    video, now, seen = probe_video(clip_path), [time.monotonic() + 1000], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def take_fifty_seconds(index, frame):
        seen.append(index)
        now[0] += 50

    with pytest.raises(LimitError, match="max_video_seconds"):
        video.decode(range(48), take_fifty_seconds)
    assert seen == [0, 1, 2]


def test_large_frames_are_refused_from_the_header(clip_path):
    with pytest.raises(LimitError, match=r"96x64 .*max_image_pixels"):
        probe_video(clip_path, limits=Limits(max_image_pixels=6000))


def test_large_frames_are_refused_where_the_header_hides_them(tmp_path):
    path = write_clip(tmp_path / "large.mp4", 1, size=(1600, 1200), options={"preset": "ultrafast"})
    overwrite(path, path.read_bytes().rindex(b"avc1") + 28, b"\0\x20\0\x20")
    with pytest.raises(LimitError):
        read_video(path, limits=Limits(max_image_pixels=1_000_000))
    with pytest.raises(LoadstoneError):  # so far past the limit that the decoder refuses to look
        read_video(path, limits=Limits(max_image_pixels=2000))


def test_a_file_that_is_replaced_after_the_probe(tmp_path):
    video = probe_video(write_clip(tmp_path / "clip.mp4"))
    write_clip(tmp_path / "clip.mp4", size=(64, 64))
    with pytest.raises(FormatError, match="changed"):
        video.decode([30], lambda _, frame: frame)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_no_file_stays_open(tmp_path):
    write_sound(tmp_path / "sound.mp4")
    path = write_clip(tmp_path / "clip.mp4")
    kept = [probe_video(path), read_video(path, num_frames=4, threads=2)]
    with pytest.raises(FormatError) as error:
        read_video(tmp_path / "sound.mp4")
    assert kept and error.value
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            assert str(tmp_path) not in os.readlink(f"/proc/self/fd/{descriptor}")

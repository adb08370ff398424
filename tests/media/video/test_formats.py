"""Chosen frames equal those of a plain decode, whatever the container, codec and GOP structure."""

import random
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from PIL import Image, ImageSequence

from loadstone.media import read_video
from loadstone.media.video import probe_video
from tests.media.video.clips import picture, plain_decode, remux, write_clip
from tests.support import shared

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
UNEVEN = np.cumsum([0] + [20, 20, 100, 33, 250, 17] * 8).tolist()


def x264(params):
    return {"options": {"x264-params": f"keyint=12:min-keyint=12:scenecut=0:b-adapt=0:{params}"}}


def x265(params, **rest):
    common = "keyint=12:min-keyint=12:scenecut=0:b-adapt=0:log-level=none:pools=none"
    return {"codec": "libx265", "options": {"x265-params": f"{common}:{params}"}, **rest}


KINDS = {
    "b_frames.mp4": {},
    "b_frames.mov": {"audio": True},
    "b_frames.mkv": {"audio": True},
    "b_frames.avi": {},
    "deep_pyramid.mp4": x264("bframes=8:b-pyramid=normal:ref=8:keyint=30"),
    "no_b_frames.mp4": x264("bframes=0"),
    "open_gop.mp4": x264("bframes=3:open-gop=1:keyint=10"),
    "open_gop.mkv": x264("bframes=4:open-gop=1:keyint=14"),
    "intra_refresh.mp4": x264("bframes=0:intra-refresh=1"),
    "interlaced.mp4": x264("bframes=2:interlaced=1"),
    "slices.mp4": x264("bframes=2:slices=3:aud=1:repeat-headers=1"),
    "variable_rate.mp4": {"times": UNEVEN},
    "variable_rate.mkv": {"times": UNEVEN},
    "fragmented.mp4": {"muxer": FRAGMENTED, "audio": True},
    "no_edit_list.mp4": {"muxer": {"use_editlist": "0"}},
    "live.mkv": {"muxer": {"live": "1"}},
    "odd_size.mp4": {"size": (75, 51), "pix_fmt": "yuv444p"},
    "one_frame.mp4": {"frames": 1},
    "hevc_closed.mp4": x265("bframes=3:open-gop=0"),
    "hevc_open_gop.mp4": x265("bframes=4:open-gop=1"),
    "hevc_radl.mp4": x265("bframes=3:open-gop=0:radl=2"),
    "hevc_10_bit.mkv": x265("bframes=3", pix_fmt="yuv420p10le"),
    "hevc_layers.mp4": x265("bframes=3:temporal-layers=3:keyint=24"),
    "vp9.webm": {"codec": "libvpx-vp9"},
    "vp9.mp4": {"codec": "libvpx-vp9"},
    "vp9_no_count.webm": {"codec": "libvpx-vp9", "muxer": {"live": "1"}, "times": UNEVEN},
    "vp8.webm": {"codec": "libvpx"},
    "av1.mp4": {"codec": "libsvtav1"},
    "av1.webm": {"codec": "libsvtav1", "pix_fmt": "yuv420p10le"},
    "animation.gif": {"codec": "gif", "pix_fmt": "rgb8", "rate": 25},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}, "audio": True},
    "mpeg4_no_b_frames.avi": {"codec": "mpeg4", "options": {"g": "7"}, "audio": True},
    "mpeg2.mkv": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le", "frames": 20},
}


def assert_reads_like_a_plain_decode(path, *, timed=True):
    frames, times = plain_decode(path)
    video = probe_video(path)
    assert (video.count, video.height, video.width) == (len(frames), *frames[0].shape[:2])
    if timed:
        np.testing.assert_allclose(video.times, times, atol=1e-9)
    chance = random.Random(0)
    choices = [[index] for index in range(len(frames))]
    choices += [chance.choices(range(len(frames)), k=count) for count in (2, 3, 5, 8, 16)]
    for indices in [*choices, range(len(frames))]:
        for index, frame in zip(indices, video.decode(indices, lambda _, frame: frame), strict=True):
            assert np.array_equal(frame, frames[index]), f"frame {index} of {indices}"
    clip = read_video(path.read_bytes(), num_frames=7, threads=3)
    assert np.array_equal(clip.frames, [frames[index] for index in clip.indices])
    return video


@pytest.mark.parametrize("name", KINDS)
def test_generated_clips(name, tmp_path):
    path = write_clip(tmp_path / name, **KINDS[name])
    # AVI has no times of showing, so FFmpeg's guesses are no oracle for it.
    video = assert_reads_like_a_plain_decode(path, timed=path.suffix != ".avi")
    if "times" in KINDS[name]:
        assert video.times == pytest.approx(np.array(UNEVEN) / 1000)
    else:
        rate = KINDS[name].get("rate", 24)
        assert video.times == pytest.approx(np.arange(video.count) / rate, abs=0.0006)
        assert (video.fps, video.duration) == (rate, video.count / rate)


GIF_ENDINGS = {
    "a comment": b"!\xfe\x07made by\0;",
    "a delay with no picture": b"!\xf9\x04\0\x64\0\0\0;",
    "an application's data": b"!\xff\x0bXMP DataXMP\x04<x/>\0;",
    "a spare zero": b"\0;",
    "a line break": b";\r\n",
    "a server's footer": b";<!-- cached, in 0.3 s; thanks! -->" * 40,
    "another GIF": None,
}


@pytest.mark.parametrize("ending", GIF_ENDINGS)
@pytest.mark.parametrize("frames", [1, 5])
def test_what_follows_the_last_picture_of_a_gif_is_no_frame(ending, frames, tmp_path):
    content = write_clip(tmp_path / "clip.gif", frames=frames, **KINDS["animation.gif"]).read_bytes()
    clean, found = read_video(content), read_video(content[:-1] + (GIF_ENDINGS[ending] or b";" + content))
    assert (found.source_frames, found.duration) == (frames, clean.duration)
    assert np.array_equal(found.frames, clean.frames)


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"duration": [40, 0, 0, 70, 0, 30]}])
def test_gif_pictures_without_a_delay_are_frames_too(options, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 24, 32, 3), np.uint8)
    first, *others = map(Image.fromarray, noise)
    first.save(path := tmp_path / "clip.gif", save_all=True, append_images=others, **options)
    with Image.open(path) as image:
        expected = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
    clip = read_video(path)
    assert np.array_equal(clip.frames, expected)
    # As in browsers, no delay means a tenth of a second.
    delays = [delay or 100 for delay in options.get("duration", [0] * 6)]
    assert [*clip.times, clip.duration] == pytest.approx(np.cumsum([0, *delays]) / 1000)
    assert np.array_equal(read_video(path, indices=[4, 1]).frames, [expected[4], expected[1]])


def test_a_spare_zero_between_gif_pictures_loses_none(tmp_path):
    content = write_clip(tmp_path / "clip.gif", frames=5, **KINDS["animation.gif"]).read_bytes()
    padded = content.replace(b"\0!\xf9\x04", b"\0\0!\xf9\x04")
    assert len(padded) >= len(content) + 4
    assert np.array_equal(read_video(padded).frames, read_video(content).frames)


@pytest.mark.parametrize("kind", ["b_frames.mp4", "open_gop.mp4", "hevc_open_gop.mp4"])
def test_an_edit_list_hides_the_frames_before_the_cut(kind, tmp_path):
    whole = write_clip(tmp_path / kind, **KINDS[kind])
    path = remux([whole], tmp_path / "trimmed.mp4", shift=Fraction(17, 24))
    assert assert_reads_like_a_plain_decode(path).count == 48 - 17
    assert np.array_equal(read_video(path, indices=[0]).frames[0], plain_decode(whole)[0][17])


@pytest.mark.parametrize("kind", ["open_gop.mp4", "hevc_open_gop.mp4", "hevc_radl.mp4", "b_frames.mp4"])
def test_a_clip_cut_from_the_middle_of_another(kind, tmp_path):
    whole = write_clip(tmp_path / kind, **KINDS[kind])
    with av.open(str(whole)) as container:
        keys = [number for number, packet in enumerate(container.demux()) if packet.is_keyframe]
    path = remux([whole], tmp_path / "cut.mkv", keep=lambda number, _: number >= keys[1])
    assert assert_reads_like_a_plain_decode(path).count <= 48 - keys[1]


@pytest.mark.parametrize("kind", ["b_frames.mp4", "hevc_closed.mp4"])
def test_an_edit_list_that_joins_stretches(kind, tmp_path):
    whole = write_clip(tmp_path / kind, **KINDS[kind])
    data = bytearray(whole.read_bytes())
    place = data.rindex(b"elst") + 8
    (delay,) = struct.unpack_from(">I", data, place + 8)
    edits = [(250, 30), (500, 5), (250, 41)]  # milliseconds, and the first frame
    entries = b"".join(struct.pack(">III", length, delay + 512 * first, 1 << 16) for length, first in edits)
    data[place : place + 16] = struct.pack(">I", len(edits)) + entries
    for box in (b"moov", b"trak", b"edts", b"elst"):
        start = data.rindex(box) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + len(entries) - 12)
    (tmp_path / "edited.mp4").write_bytes(data)
    assert_reads_like_a_plain_decode(tmp_path / "edited.mp4")
    expected = np.array(plain_decode(whole)[0])[[*range(30, 36), *range(5, 17), *range(41, 47)]]
    assert np.array_equal(read_video(data).frames, expected)


def test_hevc_pictures_that_only_higher_layers_rest_on(tmp_path):
    """They may be marked as no reference. x265 does not do that, so it is done here."""
    marked = []

    def mark(number, packet):
        header = memoryview(packet)[4:6]
        if header[1] & 7 == 2:
            header[0] &= ~2
            marked.append(number)
        return True

    whole = write_clip(tmp_path / "whole.mp4", **KINDS["hevc_layers.mp4"])
    assert_reads_like_a_plain_decode(remux([whole], tmp_path / "marked.mp4", keep=mark))
    assert marked


def test_parameter_sets_that_change_in_a_skipped_packet(tmp_path):
    parts = [
        write_clip(tmp_path / f"{on}.mp4", 36, **x264(f"bframes=0:repeat-headers=1:cabac={on}"))
        for on in (0, 1)
    ]

    def keep_only_the_first_sets(number, packet):
        data, position = memoryview(packet), 0
        while number and position < len(data):
            if data[position + 4] & 31 in (7, 8):
                data[position + 4] = 12  # filler
            position += 4 + int.from_bytes(data[position : position + 4])
        return True

    path = remux(parts, tmp_path / "joined.mkv", keep=keep_only_the_first_sets)
    assert np.array_equal(read_video(path, indices=[-1]).frames[0], plain_decode(parts[1])[0][-1])


def test_settings_that_change_in_a_skipped_part(tmp_path):
    """The second half has other parameter sets, which come once, at its start."""
    parts = [write_clip(tmp_path / f"{on}.mp4", 36, **x264(f"bframes=0:cabac={on}")) for on in (0, 1)]
    with av.open(str(tmp_path / "joined.mp4"), "w") as output:
        for half, part in enumerate(parts):
            with av.open(str(part)) as container:
                track = container.streams.video[0]
                stream = output.streams[0] if half else output.add_stream_from_template(track)
                packets = list(container.demux())[:36]
                if half:
                    kind, extradata = packet_sidedata_type_from_literal("new_extradata"), track.extradata
                    settings = PacketSideData(kind, len(extradata))
                    settings.update(extradata)
                    packets[0].set_sidedata(settings)
                for packet in packets:
                    packet.pts = packet.dts = packet.pts + half * track.duration
                    packet.stream = stream
                    output.mux(packet)
    assert_reads_like_a_plain_decode(tmp_path / "joined.mp4")
    assert np.array_equal(
        read_video(tmp_path / "joined.mp4", indices=[-1]).frames[0], plain_decode(parts[1])[0][-1]
    )


def test_b_frames_whose_stamps_are_in_the_order_of_decoding(tmp_path):
    def lose_the_order(number, packet):
        packet.pts = packet.dts
        return True

    whole = write_clip(tmp_path / "whole.mp4")
    path = remux([whole], tmp_path / "raw.mp4", keep=lose_the_order, shift=-1)
    assert assert_reads_like_a_plain_decode(path, timed=False).times == pytest.approx(np.arange(48) / 24)


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_h264_that_does_not_say_how_far_it_reorders(suffix, tmp_path):
    path = write_clip(tmp_path / f"silent.{suffix}", muxer={"write_crc32": "0"} if suffix == "mkv" else {})
    data, (frames, _) = path.read_bytes(), plain_decode(path)
    # The limits on reordering are the last, optional, part of the sequence parameter set.
    (stated,) = set(re.findall(rb"(?s)(\x67\x64\x00.{15,30}?)(?:\x01\x00.|\x00\x00\x00\x01)\x68", data))
    bits = f"{int.from_bytes(stated):0{8 * len(stated)}b}"
    kept = re.fullmatch(r"(.*)1111(0001...)(?:\2)0110010110*", bits)[1]
    path.write_bytes(data.replace(stated, int(f"{kept}01".ljust(len(bits), "0"), 2).to_bytes(len(stated))))
    assert np.array_equal(read_video(path).frames, frames)
    assert np.array_equal(read_video(path, indices=[13, 38]).frames, [frames[13], frames[38]])


def test_a_file_that_calls_every_frame_a_keyframe(tmp_path):
    def lie(number, packet):
        packet.is_keyframe = True
        return True

    path = remux([write_clip(tmp_path / "whole.mp4")], tmp_path / "lies.mkv", keep=lie)
    assert assert_reads_like_a_plain_decode(path).keyframes == (0, 12, 24, 36)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_turned_and_mirrored_clips_come_upright(suffix, degrees, mirrored, tmp_path):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = write_clip(tmp_path / f"turned.{suffix}", frames=3, prepare=turn)
    assert_reads_like_a_plain_decode(path)
    expected = np.rot90(picture(0), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(read_video(path).frames[0] - expected.astype(int)).mean() < 8


@pytest.mark.parametrize(
    ("codec", "options", "suffix"),
    [("libvpx-vp9", {}, "webm"), ("libx264", x264("bframes=2:repeat-headers=1")["options"], "mkv")],
)
def test_frames_keep_the_first_size_when_it_changes(codec, options, suffix, tmp_path):
    parts = [
        write_clip(tmp_path / f"{width}.mp4", 24, codec, (width, width * 2 // 3), options=options)
        for width in (96, 192)
    ]
    clip = read_video(remux(parts, tmp_path / f"joined.{suffix}"), indices=[5, 40])
    assert np.array_equal(clip.frames[0], plain_decode(parts[0])[0][5])
    assert np.array_equal(clip.frames[1], read_video(parts[1], indices=[16], size=(96, 64)).frames[0])


@pytest.mark.parametrize(
    ("colorspace", "red", "blue"),
    [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593), (2, 0.299, 0.114)],
)
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
def test_the_colour_matrix_and_range_are_honoured(colorspace, red, blue, full_range, pix_fmt, tmp_path):
    y, u, v = 90, 100, 190
    with av.open(str(tmp_path / "flat.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=24, width=64, height=64, options={"qp": "0"})
        stream.pix_fmt, stream.colorspace, stream.color_range = pix_fmt, colorspace, 1 + full_range
        frame = av.VideoFrame(64, 64, pix_fmt)
        frame.colorspace, frame.color_range = colorspace, 1 + full_range
        for plane, level in zip(frame.planes, (y, u, v), strict=True):
            sample = bytes([level]) if pix_fmt == "yuv420p" else (4 * level).to_bytes(2, "little")
            plane.update(sample * (plane.buffer_size // len(sample)))
        container.mux(stream.encode(frame) + stream.encode())
    luma, chroma = (y, 1) if full_range else ((y - 16) * 255 / 219, 255 / 224)
    r, b = luma + 2 * (1 - red) * (v - 128) * chroma, luma + 2 * (1 - blue) * (u - 128) * chroma
    expected = r, (luma - red * r - blue * b) / (1 - red - blue), b
    assert np.abs(read_video(tmp_path / "flat.mp4").frames - np.array(expected)).max() < 3.5


REAL = {
    "video_720p_h264_14s.mp4": (280, 1280, 720),
    "video_200x150.gif": (36, 200, 150),
    "video_phone_h264_4k_rot90.mp4": (18, 2160, 3840),
    "video_phone_hevc10_rot90_vfr_editlist.mp4": (77, 1080, 1920),
}


@pytest.mark.parametrize("name", REAL)
def test_real_clips(name):
    path = shared(f"data/media/{name}")
    clip = read_video(path, num_frames=4 if "4k" in name else 12)
    frames, times = plain_decode(path, keep=set(clip.indices.tolist()))
    assert (clip.source_frames, *clip.frames.shape[2:0:-1]) == REAL[name]
    assert len(frames) == clip.source_frames
    np.testing.assert_allclose(clip.times, times[clip.indices], atol=1e-9)
    for frame, index in zip(clip.frames, clip.indices, strict=True):
        assert np.array_equal(frame, frames[index]), f"frame {index}"


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", ["clip.mp4", "clip.avi"])
def test_tags_that_are_not_utf_8_do_no_harm(name, tmp_path):
    path = write_clip(tmp_path / name, frames=4, prepare=lambda s: s.container.metadata.update(title="cafe!"))
    assert b"cafe!" in path.read_bytes()
    assert len(read_video(path.read_bytes().replace(b"cafe!", b"caf\xe9!")).frames) == 4

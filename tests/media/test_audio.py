"""Reading audio: every format against a plain decode, exact lengths, spans, arrays and damage."""

import base64
import contextlib
import io
import os
import struct

import av
import numpy as np
import pytest
import torch

from loadstone import Limits, LoadstoneError
from loadstone.errors import FormatError, LimitError, MissingFileError, UsageError
from loadstone.media import read_audio
from loadstone.media.audio import probe_audio
from tests.media.recordings import (
    add_sound,
    chirp,
    plain_decode,
    reference,
    retimed,
    with_sound,
    write_recording,
    write_wav,
)
from tests.media.video.clips import write_clip
from tests.support import run_python, shared

SECONDS = 4.37
KINDS = {
    "16-bit.wav": ("pcm_s16le", 16_000, 1),
    "stereo.wav": ("pcm_s16le", 44_100, 2),
    "8-bit.wav": ("pcm_u8", 8_000, 1),
    "24-bit.wav": ("pcm_s24le", 48_000, 2),
    "32-bit.wav": ("pcm_s32le", 11_025, 1),
    "float.wav": ("pcm_f32le", 22_050, 2),
    "double.wav": ("pcm_f64le", 16_000, 1),
    "surround.wav": ("pcm_s16le", 48_000, 6),
    "phone.wav": ("pcm_mulaw", 8_000, 1),
    "adpcm.wav": ("adpcm_ima_wav", 22_050, 1),
    "a.flac": ("flac", 44_100, 2),
    "a.mp3": ("libmp3lame", 44_100, 2),
    "mono.mp3": ("libmp3lame", 16_000, 1),
    "vorbis.ogg": ("vorbis", 44_100, 2),
    "flac.ogg": ("flac", 32_000, 1),
    "a.opus": ("libopus", 48_000, 2),
    "opus.webm": ("libopus", 48_000, 1),
    "a.m4a": ("aac", 44_100, 2),
    "lossless.m4a": ("alac", 44_100, 2),
    "lossless.caf": ("alac", 44_100, 2),
    "a.aac": ("aac", 24_000, 1),
    "a.aiff": ("pcm_s16be", 44_100, 2),
    "mp3.mka": ("libmp3lame", 44_100, 2),
    "a.wma": ("wmav2", 44_100, 2),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for name, (codec, rate, channels) in KINDS.items():
        bit_rate = 64_000 if codec == "wmav2" else None
        write_recording(folder / name, codec, SECONDS, rate, channels, bit_rate=bit_rate)
    write_clip(folder / "silent.mp4", frames=44, rate=10)
    for name in ("video.mp4", "video.mkv"):
        with_sound(folder / "silent.mp4", folder / name, SECONDS)
    return folder


each_file = pytest.mark.parametrize("name", [*KINDS, "video.mp4", "video.mkv"])


@each_file
def test_samples_and_length_equal_those_of_a_plain_decode(files, name):
    for rate in (16_000, 44_100):
        samples, expected = read_audio(files / name, sampling_rate=rate), plain_decode(files / name, rate)
        assert samples.dtype == np.float32 and samples.flags.writeable
        assert len(probe_audio(files / name, rate).span) == len(samples) == len(expected)
        assert np.abs(samples - expected).max() < 1e-6
    assert np.array_equal(read_audio((files / name).read_bytes(), sampling_rate=rate), samples)


@pytest.mark.parametrize(
    "name", ["16k_mono_3s.wav", "22k_mono_14s.ogg", "44k_stereo_11s.flac", "48k_mono_15s.mp3"]
)
def test_real_speech_equals_torchcodecs(name):
    path = shared(f"data/media/speech_{name}")
    samples, expected = read_audio(path), reference(path)
    assert samples.shape == expected.shape and np.abs(samples - expected).max() < 1e-6


@each_file
def test_a_span_is_that_stretch_of_the_whole(files, name):
    whole = read_audio(files / name)
    # These decoders draw noise from a generator whose state depends on all that came before.
    tolerance = 0.06 if name.endswith(("a.m4a", ".aac", ".mp4", ".mkv", ".opus", ".webm")) else 1e-4
    for start, end in [(0, 1), (0.3, 0.31), (1.7, 3.2), (2.9, None), (3.33, 99)]:
        span = read_audio(files / name, start=start, end=end)
        expected = whole[round(start * 16_000) : end and round(end * 16_000)]
        assert span.shape == expected.shape, (start, end)
        assert np.abs(span - expected).max() < tolerance, (start, end)
    with pytest.raises(UsageError, match="no samples from 9 s on"):
        read_audio(files / name, start=9)


def test_the_resampled_length_is_exact():
    random = np.random.default_rng(0)
    for rate in (8_000, 11_025, 22_050, 44_100, 48_000, 96_000, 16_001):
        for count in random.integers(200, 30_000, 12).tolist():
            file = io.BytesIO(write_wav_bytes(np.zeros(count), rate))
            assert len(probe_audio(file, 16_000).span) == len(plain_decode(file)), (rate, count)


def write_wav_bytes(samples, rate=16_000):
    return write_wav(io.BytesIO(), samples, rate).getvalue()


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.mp3", "libmp3lame"), ("a.m4a", "aac")])
def test_a_span_of_a_long_file_decodes_little_more_than_itself(tmp_path, monkeypatch, name, codec):
    from loadstone.media.audio.track import Track

    path, packets, demux = write_recording(tmp_path / name, codec, 90, 16_000, 1), [], Track._demux
    monkeypatch.setattr(Track, "_demux", lambda *given: (packets.append(p) or p for p in demux(*given)))
    read_audio(path)
    whole = len(packets)
    assert len(read_audio(path, start=70, end=71)) == 16_000
    assert len(packets) - whole < whole / 15


def test_every_kind_of_source_gives_the_same_samples(files):
    import datasets

    path = files / "stereo.wav"
    data, expected = path.read_bytes(), read_audio(path)
    pcm = np.frombuffer(data[data.index(b"data") + 8 :], "<i2").reshape(-1, 2)
    floats = np.float32(pcm / 32768)
    column = datasets.Dataset.from_dict({"audio": [str(path)]}).cast_column("audio", datasets.Audio())
    arrays = [pcm, pcm.astype(np.int32) << 16, floats, floats.T, floats.tolist(), torch.from_numpy(floats.T)]
    for source in [
        *(str(path), path.as_uri(), data, io.BytesIO(data), {"bytes": data, "path": "gone.wav"}),
        f"data:audio/wav;base64,{base64.b64encode(data).decode()}",
        column[0]["audio"],
        *({"array": array, "sampling_rate": 44_100} for array in arrays),
    ]:
        assert np.abs(read_audio(source) - expected).max() < 1e-6
    mono = chirp(1)[:, 0]
    result = read_audio({"array": mono, "sampling_rate": 16_000})
    assert np.array_equal(result, mono) and not np.shares_memory(result, mono)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(100), "need their rate"),
        ({"array": [0.1, 0.2]}, "need their rate"),
        ({"array": np.zeros(100), "sampling_rate": 16}, "such as 16000"),
        ({"array": np.full(100, 9000.0), "sampling_rate": 16_000}, "from -1 to 1"),
        ({"array": [0, 200, -3000], "sampling_rate": 16_000}, "from -1 to 1"),
        ({"array": np.int32([0, 200, -3000]), "sampling_rate": 16_000}, "from -1 to 1"),
        ({"array": np.full(100, np.nan), "sampling_rate": 16_000}, "nan"),
        ({"array": np.zeros((2, 2, 100)), "sampling_rate": 16_000}, "not samples"),
        ({"array": np.zeros((128, 3000)), "sampling_rate": 16_000}, "not samples"),
        ({"array": ["a"], "sampling_rate": 16_000}, "not samples"),
        ("https://example.invalid/a.wav", "allow_urls"),
    ],
)
def test_what_is_not_audio_is_refused(source, message):
    with pytest.raises(UsageError, match=message):
        read_audio(source)


def test_a_file_that_is_not_audio_is_named_with_the_cause(files, tmp_path):
    for content, message in [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS"),
        (b"#EXTM3U\nother.mp3\n", "not WAV"),
        ((files / "silent.mp4").read_bytes(), "no sound track"),
        (write_wav_bytes(np.zeros((0, 1))), "no samples"),
    ]:
        (tmp_path / "a.wav").write_bytes(content)
        with pytest.raises(FormatError, match=rf"a\.wav: .*{message}"):
            read_audio(tmp_path / "a.wav")
    with pytest.raises(MissingFileError, match=r"gone\.wav"):
        read_audio(tmp_path / "gone.wav")


@each_file
def test_a_cut_file_is_refused_before_it_is_decoded(files, name):
    data = (files / name).read_bytes()
    for share in (0.001, 0.31, 0.62, 0.93):
        with pytest.raises(FormatError):
            probe_audio(data[: int(len(data) * share)], 16_000)


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "vorbis.ogg", "a.opus", "a.m4a", "a.aac", "video.mp4"])
def test_a_hole_is_found(files, name):
    data = (files / name).read_bytes()
    middle = len(data) * 2 // 3
    for filling in (bytes(4096), b""):
        with pytest.raises(FormatError):
            read_audio(data[:middle] + filling + data[middle + 4096 :])


@each_file
def test_a_corrupt_file_gives_the_planned_length_or_our_error(files, name):
    data, random = (files / name).read_bytes(), np.random.default_rng(0)
    for reach in (60, 60, 60, 400, 400, 4000, len(data)):
        corrupt = np.frombuffer(data, np.uint8).copy()
        corrupt[random.integers(0, reach, 2)] = random.integers(0, 256, 2)
        with contextlib.suppress(LoadstoneError):
            assert len(read_audio(corrupt.tobytes())) == len(probe_audio(corrupt.tobytes(), 16_000).span)


def test_the_length_of_an_mp3_is_that_of_its_frames(tmp_path):
    for rate, seconds in zip(
        (8_000, 22_050, 32_000, 48_000, 44_100), (1.0, 1.013, 1.026, 0.7, 2.0), strict=True
    ):
        data = write_recording(tmp_path / "a.mp3", "libmp3lame", seconds, rate).read_bytes()
        count = data.index(b"Info") + 8
        frames = int.from_bytes(data[count : count + 4])
        for stated in (frames, frames + 20):
            file = io.BytesIO(data[:count] + stated.to_bytes(4) + data[count + 4 :])
            assert len(probe_audio(file, 16_000).span) == len(plain_decode(file)), (rate, stated)


def test_files_as_programs_write_them(files, tmp_path):
    wav, mp3 = (files / "16-bit.wav").read_bytes(), (files / "a.mp3").read_bytes()
    at = wav.index(b"data")
    tag = b"ID3\3\0\0\0\0\x40\0" + bytes(1 << 13)
    for data, original in [
        (wav[:4] + b"\xff" * 4 + wav[8 : at + 4] + b"\xff" * 4 + wav[at + 8 :], wav),  # written to a pipe
        (wav[:4] + bytes(4) + wav[8 : at + 4] + bytes(4) + wav[at + 8 :], wav),
        (wav[:at] + b"bext" + struct.pack("<I", 3) + b"abc\0" + wav[at:] + b"LIST\4\0\0\0INFO", wav),
        (wav[: at + 4] + struct.pack("<I", len(wav)) + wav[at + 8 :], wav),
        (tag + wav, wav),
        (tag + mp3, mp3),
        (mp3 + b"TAG" + bytes(125), mp3),
        (tag + (files / "a.flac").read_bytes(), (files / "a.flac").read_bytes()),
    ]:
        assert np.array_equal(read_audio(data), read_audio(original))
    bare = write_recording(tmp_path / "bare.mp3", "libmp3lame", 3, muxer={"write_xing": "0"})
    assert np.abs(read_audio(bare) - plain_decode(bare)).max() < 1e-6
    assert len(read_audio(bare.read_bytes() * 2)) >= 2 * 3 * 16_000
    assert 2.8 < len(read_audio(bare.read_bytes()[1001:])) / 16_000 < 3  # It begins within a frame.


@pytest.mark.parametrize(("name", "codec"), [("vorbis.ogg", "vorbis"), ("a.opus", "libopus")])
def test_the_second_of_two_joined_ogg_files_is_not_dropped(files, tmp_path, name, codec):
    first, other = (
        (files / name).read_bytes(),
        write_recording(tmp_path / name, codec, 1, 48_000).read_bytes(),
    )
    for data, span in ((first * 2, {}), (first + other, {}), (first + other, {"start": 2, "end": 3})):
        with pytest.raises(FormatError, match="files that were joined"):
            read_audio(data, **span)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_videos_sound_keeps_the_time_of_its_frames(files, tmp_path, suffix):
    def loudness(samples):
        return np.sqrt(np.square(samples[: len(samples) // 4000 * 4000].reshape(-1, 4000)).mean(1))

    whole = read_audio(files / "video.mp4")
    paused = np.where((np.arange(len(whole)) // 16_000) == 1, 0, whole)
    for at, (move, expected) in enumerate(
        [
            (lambda kind, time: time + 2 * (kind == "audio"), np.pad(whole, (32_000, 0))),
            (lambda kind, time: time + 2 * (kind == "video"), whole[32_000:]),
            (lambda kind, time: None if kind == "audio" and 1 < time < 2 else time, paused),
        ]
    ):
        path = retimed(files / "video.mp4", tmp_path / f"{at}.{suffix}", move)
        for start, end in ((0, None), (0.25, 1.5), (0.5, 2.25), (1.75, None), (2, 2.25)):
            found = read_audio(path, start=start, end=end)
            wanted = expected[round(start * 16_000) : end and round(end * 16_000)]
            assert abs(len(found) - len(wanted)) < 500
            assert loudness(found) == pytest.approx(loudness(wanted), abs=0.06), (at, start)


def test_an_mp3_that_ends_in_zeros_is_cut_off(files):
    data = (files / "a.mp3").read_bytes()
    with pytest.raises(FormatError, match="cut off"):
        read_audio(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert np.array_equal(read_audio(data + bytes(5000), end=4), read_audio(data, end=4))


def test_a_mix_that_would_erase_the_sound_is_refused(tmp_path):
    opposite = chirp(1) * np.float32([1, -1])
    with av.open(str(tmp_path / "a.flac"), "w") as container:
        add_sound(container, "flac", opposite, 16_000)()
    for source in (tmp_path / "a.flac", {"array": opposite, "sample_rate": 16_000}):
        with pytest.raises(UsageError, match="channels cancel"):
            read_audio(source)
    late = write_wav(tmp_path / "a.wav", np.pad(chirp(1, 44_100, 2), ((44_100, 0), (0, 0))), 44_100)
    assert not read_audio(late, end=0.9).any() and len(read_audio(late, end=1)) == 16_000


FORK_AFTER_READING = """
import gc, os, signal, sys
from loadstone.media import read_audio

gc.disable()
read_audio(sys.argv[1])
if not (child := os.fork()):
    signal.alarm(20)
    gc.collect()
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_collect_what_its_parent_left(files):
    assert run_python("-c", FORK_AFTER_READING, files / "video.mp4").stdout == "0\n"


def test_the_limit_is_on_the_span(files):
    limits = Limits(max_audio_seconds=2)
    for name in ("16-bit.wav", "a.mp3"):
        with pytest.raises(LimitError, match="max_audio_seconds"):
            read_audio(files / name, limits=limits)
        assert len(read_audio(files / name, start=1, end=3, limits=limits)) == 32_000

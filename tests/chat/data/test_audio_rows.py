"""Sound in rows, in `check` and on its page."""

import base64
import io
import re
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loadstone import ChatDataset, Processor
from loadstone.chat.data import check
from loadstone.errors import UsageError
from tests.chat.data.support import assert_same, turns, write_rows, write_video
from tests.chat.data.test_schema import fixes, refusal
from tests.media.recordings import chirp, with_sound, write_recording, write_wav
from tests.support import run_cli, shared

QA = {"question": "What is said?", "answer": "A van."}
ASK = {"type": "text", "text": "What is said?"}


@pytest.fixture(scope="module")
def omni():
    return Processor.from_pretrained(shared("data/models/qwen2.5-omni"))


def test_every_way_to_give_a_recording_gives_one_sample(omni, tmp_path):
    path = write_wav(tmp_path / "a.wav", chirp(1))
    data = path.read_bytes()
    samples = np.frombuffer(data[44:], "<i2") / np.float32(32768)
    parts = [
        {"type": "audio", "audio": "a.wav"},
        {"type": "audio_url", "audio_url": {"url": "a.wav"}},
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}},
        {"inlineData": {"mimeType": "audio/wav", "data": base64.b64encode(data).decode()}},
        {"type": "audio", "audio": samples, "sampling_rate": 16000},
    ]
    rows = [
        *({"messages": turns([part, ASK])} for part in parts),
        {"messages": turns("<audio>What is said?"), "audios": ["a.wav"]},
        {"messages": turns("<audio>a.wav</audio>What is said?")},
        {"messages": turns([{"type": "audio"}, ASK]), "audio": "a.wav"},
        QA | {"file_name": "a.wav"},
        QA | {"audio": {"bytes": data, "path": "elsewhere.wav"}},
        QA | {"audio": {"array": samples.tolist(), "sampling_rate": 16000, "path": None}},
        QA | {"audio": samples, "sampling_rate": 16000},
    ]
    expected = omni(turns([{"type": "audio", "audio": path}, ASK]), train=True)
    pq.write_table(pa.Table.from_pylist([rows[-3]]), tmp_path / "a.parquet")
    for sample in (*ChatDataset(rows, omni, media_root=tmp_path), *ChatDataset(tmp_path / "a.parquet", omni)):
        assert_same(sample, expected)
    for extra in (
        {"speech": rows[-2]["audio"]},
        {"waveform": samples, "sampling_rate": 16000},
        {"wav": data},
    ):
        assert_same(ChatDataset([QA | extra], omni, **fixes(refusal([QA | extra], omni))[0])[0], expected)
    with pytest.raises(UsageError, match="rate"):
        ChatDataset([QA | {"audio": samples}], omni)[0]


def test_a_videos_sound_is_heard_or_refused(omni, processor, tmp_path):
    clip = str(with_sound(write_video(tmp_path / "mute.mp4"), tmp_path / "a.mp4", 2))
    rows = [QA | {"video": clip, "use_audio_in_video": flag} for flag in (False, True)]
    assert [ChatDataset(rows, omni).plan(at).audio_tokens > 0 for at in (0, 1)] == [False, True]
    with pytest.raises(UsageError, match=r"audio|sound"):
        ChatDataset(rows, processor)[1]


@pytest.mark.parametrize("decode", [False, True])
def test_check_gives_hours_and_rates_and_finds_silence_and_clipping(decode, omni, tmp_path):
    loud = chirp(2) / np.abs(chirp(2)).max()
    sounds = [
        (loud, 16000),
        (chirp(4, 44100, 2), 44100),
        (chirp(1) / 1000, 16000),
        (np.clip(loud * 3, -1, 1), 16000),
    ]
    names = [write_wav(tmp_path / f"{at}.wav", *sound).name for at, sound in enumerate(sounds)]
    names.append(write_recording(tmp_path / "a.flac", "flac", 2).name)
    report = check(
        write_rows(tmp_path / "a.jsonl", [QA | {"audio": name} for name in names]), omni, decode=decode
    )
    summary = report.summary()
    assert {each.cause: list(each.rows) for each in report.warnings} == {
        "silent recording": [2],
        "clipped recording": [3],
    }
    assert (summary["audios"], summary["bad_rows"]) == (5, 0)
    assert summary["audio_hours_by_rate"] == pytest.approx({"16000": 5 / 3600, "44100": 6 / 3600})
    assert sum(summary["tokens"][kind] for kind in ("text", "audio")) == summary["tokens"]["total"]


def test_the_command_shows_sound_and_the_page_plays_it(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [QA | {"audio": write_wav(tmp_path / "a.wav", chirp(20)).name}])
    command = ["check", data, "-m", shared("data/models/qwen2.5-omni")]
    assert "20.0 seconds at 16,000 Hz" in run_cli(*command, "--html", tmp_path / "a.html").stdout
    assert "20.0 s of sound" in run_cli(*command, "--show", 0, "--save-images", tmp_path / "seen").stdout
    [source] = re.findall(
        r'<audio controls src="data:audio/wav;base64,(.*?)"', (tmp_path / "a.html").read_text()
    )
    with wave.open(io.BytesIO(base64.b64decode(source))) as played:
        assert played.readframes(10**9) == (tmp_path / "a.wav").read_bytes()[44:][: 15 * 32000]


@pytest.fixture
def recording(tmp_path):
    return QA | {"audio": str(write_wav(tmp_path / "a.wav", chirp(6)))}


def heard(row, processor, **options):
    """In hundredths of a second."""
    return int(ChatDataset([row], processor, **options)[0]["feature_attention_mask"].sum())


def test_a_duration_beside_a_start_is_mapped_or_ignored(omni, recording):
    row, start = recording | {"start": 2, "duration": 3}, {"start": "audio.start"}
    fix = fixes(refusal([row], omni))[0]
    assert fix == {"columns": start | {"duration": "audio.duration"}}
    assert heard(row, omni, **fix) == 300
    assert '"duration" holds' in refusal([row], omni, columns=start)
    assert heard(row, omni, columns=start | {"duration": None}) == 400
    assert heard(recording | {"duration": 3}, omni) == 600
    part = {"type": "audio", "audio": recording["audio"], "start": 2}
    assert heard(turns([part | {"duration": 3}]), omni) == 300
    assert heard(turns([part | {"duration": 6}]), omni) == 400  # the length of the file
    assert heard({"messages": turns([part]), "took": 3}, omni, columns={"took": "audio.duration"}) == 300


@pytest.mark.parametrize(
    "span",
    [
        {"start_ms": 0, "end_ms": 3000},
        {"start": 1, "end_ms": 3000},
        {"start_sample": 16000},
        {"start_frame": 16000},
        {"timestamp": [2, 5]},
        {"meta": {"segment": [70.5, 75.0]}},
    ],
)
def test_a_span_that_cannot_be_mapped_is_to_be_converted(span, omni, recording):
    message = refusal([recording | span], omni)
    assert "convert it to seconds" in message
    assert fixes(message)[0] == {"columns": dict.fromkeys(span)}


def test_a_pair_that_chooses_no_span_passes(omni, recording):
    for extra in (
        {"size": [720, 1280]},
        {"speaker_ids": [1, 2]},
        {"timestamp": [2.04, 65], "answer": "From 2.0 to 01:05."},
    ):
        assert heard(recording | extra, omni) == 600

"""Clips from every kind of data give the samples of a plain call, through every way to a batch."""

import base64
import io
import json
import shutil
import tarfile

import datasets
import numpy as np
import pytest

from loadstone import ChatDataset, ChatStream, Loader, PreparedDataset, Processor
from loadstone.chat.data import PackedDataset, check, prepare
from loadstone.errors import UsageError
from loadstone.media import read_audio
from tests.chat.data.support import write_rows
from tests.chat.families import harness
from tests.chat.families.rows.audio import ROWS
from tests.chat.support import assert_same, assistant, audio, user, video
from tests.media.recordings import chirp, with_sound, write_recording, write_wav

CLIPS = "0.wav", "1.mp3", "2.flac", "3.m4a"


def omni_folder():
    [omni] = (row.generated for row in ROWS if row.family == "qwen2.5-omni")
    return harness.edited(omni.write(harness.scratch()), omni.settings)


@pytest.fixture(scope="module")
def omni():
    return Processor.from_pretrained(omni_folder())


def write_clips(folder):
    write_wav(folder / CLIPS[0], chirp(1.1))
    for at, codec in enumerate(("mp3", "flac", "aac"), 1):
        write_recording(folder / CLIPS[at], codec, 1.1 + at / 3)
    return [folder / name for name in CLIPS]


def exchanges(parts):
    return [[user(part, f"What is {at}?"), assistant(f"It is {at}.")] for at, part in enumerate(parts)]


def columns(values):
    return [
        {"audio": own, "question": f"What is {at}?", "answer": f"It is {at}."}
        for at, own in enumerate(values)
    ]


def from_paths(folder, paths):
    return write_rows(folder / "rows.jsonl", columns(CLIPS)), exchanges(map(audio, paths))


def from_spans_and_a_video(folder, paths):
    film = str(with_sound(harness.clip(), folder / "film.mp4", 2.5))
    parts = (
        audio(str(paths[1]), end=0.7),
        audio(str(paths[1]), start=0.7),
        audio(film),
        video(film, audio=True),
    )
    return write_rows(folder / "rows.jsonl", [{"messages": own} for own in exchanges(parts)]), exchanges(
        parts
    )


def from_openai(folder, paths):
    encoded = ({"data": base64.b64encode(p.read_bytes()).decode(), "format": p.suffix[1:]} for p in paths)
    chats = exchanges({"type": "input_audio", "input_audio": own} for own in encoded)
    return write_rows(folder / "rows.jsonl", [{"messages": own} for own in chats]), exchanges(
        map(audio, paths)
    )


def audio_column(paths):
    rows = columns({"bytes": path.read_bytes(), "path": path.name} for path in paths)
    return datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio())


def from_datasets(folder, paths):
    return audio_column(paths), exchanges(map(audio, paths))


def from_parquet(folder, paths):
    audio_column(paths).to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet", exchanges(map(audio, paths))


def from_arrays(folder, paths):
    arrays = [{"array": read_audio(path, sampling_rate=22_050), "sampling_rate": 22_050} for path in paths]
    return columns(arrays), exchanges(map(audio, arrays))


def from_arrays_in_parquet(folder, paths):
    rows, chats = from_arrays(folder, paths)
    datasets.Dataset.from_list(rows).to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet", chats


def from_a_tar(folder, paths):
    with tarfile.open(folder / "rows.tar", "w") as tar:
        for at, path in enumerate(paths):
            text = json.dumps({"question": f"What is {at}?", "answer": f"It is {at}."}).encode()
            for name, content in ((path.name, path.read_bytes()), (f"{at}.json", text)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return folder / "rows.tar", exchanges(map(audio, paths))


def assert_all_same(found, expected):
    for sample, wanted in zip(found, expected, strict=True):
        assert_same(sample, wanted)


@pytest.mark.parametrize(
    "source",
    [
        *(from_paths, from_spans_and_a_video, from_openai, from_datasets, from_parquet),
        *(from_arrays, from_arrays_in_parquet, from_a_tar),
    ],
)
def test_every_way_gives_the_samples_of_a_call(source, omni, tmp_path):
    (folder := tmp_path / "data").mkdir()
    data, chats = source(folder, write_clips(folder))
    expected, dataset = [omni(chat, train=True) for chat in chats], ChatDataset(data, omni)
    assert_all_same(dataset, expected)
    assert list(dataset.lengths) == [len(sample["input_ids"]) for sample in expected]
    assert not check(data, omni, decode=True, workers=1).problems
    assert_all_same(dataset.select([3, 1]).deduplicate(), expected[3::-2])
    assert_all_same(ChatDataset(data, omni, transform=lambda chat, _: chat).by_answer(), expected)
    streamed = data.to_iterable_dataset() if isinstance(data, datasets.Dataset) else data
    for rows in [dataset] if isinstance(data, list) else [dataset, ChatStream(streamed, omni)]:
        [batch] = Loader(rows, batch_size=4, shuffle=False, framework="numpy")
        assert_same(batch, omni.collate(expected))
    for store in ("pixels", "source"):
        prepare(data, omni, tmp_path / store, store=store, workers=1)
    shutil.rmtree(folder)
    for store in ("pixels", "source"):
        assert_all_same(prepared := PreparedDataset(tmp_path / store, omni), expected)
        [packed] = Loader(PackedDataset(prepared, max_length=8192), batch_size=1, framework="numpy")
        assert packed["feature_attention_mask"].sum() == sum(
            s["feature_attention_mask"].sum() for s in expected
        )


def test_a_recording_stays_on_one_side_of_a_split_and_others_differ(omni, tmp_path):
    paths = [write_wav(tmp_path / f"{seed}.wav", chirp(0.2, seed=seed)) for seed in range(12)]
    same_text = [{"audio": str(path), "question": "What?", "answer": "A tone."} for path in paths]
    copies = [row | {"audio": path.read_bytes()} for row, path in zip(same_text, paths, strict=True)]
    assert len(ChatDataset(same_text + copies, omni).deduplicate()) == 12
    train, test = ChatDataset(
        columns([*map(str, paths), *(path.read_bytes() for path in paths)]), omni
    ).split(0.5)
    heard = [{sample["input_features"].tobytes() for sample in side} for side in (train, test)]
    assert all(heard) and not heard[0] & heard[1]


def test_an_offset_and_a_duration_choose_a_span(omni, tmp_path):
    path = str(write_wav(tmp_path / "a.wav", chirp(3)))
    [expected] = (omni(chat, train=True) for chat in exchanges([audio(path, start=0.5, end=1.5)]))
    rows = [row | {"offset": 0.5, "duration": 1} for row in columns([path])]
    with pytest.raises(UsageError, match=r'"offset": "audio\.offset"'):
        ChatDataset(rows, omni)
    assert_same(ChatDataset(rows, omni, columns={"offset": "audio.offset"})[0], expected)
    assert_same(omni(exchanges([audio(path, offset=0.5, duration=1)])[0], train=True), expected)
    assert ChatDataset([columns([path])[0] | {"duration": 3}], omni).plan(0).media[0].audio_seconds == 3


def test_stereo_samples_may_be_lists(omni):
    rows = columns(
        {"array": own, "sampling_rate": 8000} for own in (chirp(1, 8000, 2).T.tolist(), chirp(1, 8000, 2))
    )
    lists, array = ChatDataset(rows, omni)
    assert np.array_equal(lists["input_features"], array["input_features"])


def test_a_loader_moves_a_batch_with_its_flag_and_positions(omni, tmp_path):
    film = str(with_sound(harness.clip(), tmp_path / "film.mp4", 2.5))
    chats = exchanges([video(film, audio=True), video(film)])
    dataset = ChatDataset([{"messages": chat} for chat in chats], omni)
    [batch] = Loader(dataset, batch_size=2, shuffle=False, device="cpu")
    assert batch["use_audio_in_video"] is True and batch["position_ids"].shape[:2] == (3, 2)
    assert np.array_equal(batch["input_features"], dataset[0]["input_features"])

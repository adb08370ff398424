"""A chat with one clip, from a file to labelled torch tensors, against the transformers processors.

The floor of a compressed file is decoding and resampling alone: PyAV from start to end, with one call of its
resampler. transformers makes no labels, and decodes with torchcodec.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
import transformers

import loadstone
from benchmarks.bench_images import quiet_peers
from benchmarks.harness import SHARED, Row, race
from loadstone.chat.data import check
from loadstone.media import read_audio
from tests.media.recordings import add_sound, write_wav

WARM_HEAP = True

MODELS = {"qwen2-audio": 4, "qwen2.5-omni": 10, "qwen3-omni": 4, "gemma4": 4}
SPEECH = SHARED / "data/media/speech_44k_stereo_11s.flac"


def speech(seconds: int, rate: int) -> np.ndarray:
    return np.resize(0.7 * read_audio(SPEECH, sampling_rate=rate), seconds * rate)


def write_files(scratch: Path) -> Iterator[tuple[str, Path]]:
    for seconds in (10, 30):
        yield f"WAV of {seconds} s", write_wav(scratch / f"{seconds}.wav", speech(seconds, 16_000))
        mono = speech(seconds, 44_100)
        for kind in ("mp3", "flac"):
            path = scratch / f"{seconds}.{kind}"
            with av.open(str(path), "w") as container:
                add_sound(container, kind, np.stack([mono, np.roll(mono, 40)], 1), 44_100)()
            yield f"stereo {kind.upper()} of {seconds} s", path


def exchange(path: Path) -> list[dict]:
    question = [{"type": "audio", "audio": str(path)}, {"type": "text", "text": "What is said?"}]
    answer = [{"type": "text", "text": "Ask not what your country can do for you."}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def decode_alone(path: Path) -> object:
    with av.open(str(path)) as container:
        queue, resampler = av.AudioFifo(), av.AudioResampler("flt", "mono", 16_000)
        for frame in container.decode(audio=0):
            frame.pts = None
            queue.write(frame)
        return [
            frame.to_ndarray() for frame in (*resampler.resample(queue.read()), *resampler.resample(None))
        ]


def with_loadstone(processor: loadstone.Processor, messages: list[dict]) -> dict:
    return processor.collate([processor(messages, train=True)], framework="torch")


def rows(scratch: Path) -> Iterator[Row]:
    quiet_peers()
    files = list(write_files(scratch))
    for name, target in MODELS.items():
        folder = SHARED / "data/models" / name
        processor, peer = (
            loadstone.Processor.from_pretrained(folder),
            transformers.AutoProcessor.from_pretrained(folder),
        )
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        options["chat_template"] = getattr(peer, "default_chat_template", None)
        for work, path in files:
            ours = partial(with_loadstone, processor, exchange(path))
            theirs = partial(peer.apply_chat_template, exchange(path), **options)
            assert torch.equal(ours()["input_ids"], theirs()["input_ids"])
            floor = [partial(decode_alone, path)] * (path.suffix != ".wav")
            seconds, peer_seconds, *least = race(ours, theirs, *floor, rounds=5)
            yield Row(
                f"{name}, {work}",
                seconds,
                peer_name="transformers",
                peer=peer_seconds,
                floor=least[0] if least else None,
                speedup_target=1 if least else target,
            )
            if least:
                yield Row(f"{name}, {work} / floor", seconds / least[0], unit="x", at_most=1.25)
    yield check_row(processor, scratch)


def check_row(processor: loadstone.Processor, scratch: Path, count: int = 1500) -> Row:
    whole, data = speech(10, 16_000), scratch / "rows.jsonl"
    with data.open("w", encoding="utf-8") as file:
        for number in range(count):
            path = write_wav(scratch / f"row-{number}.wav", whole[: 160_000 - 50 * number])
            print(json.dumps({"messages": exchange(path)}), file=file)
    (seconds,) = race(lambda: check(data, processor, workers=1), rounds=3)
    return Row("check, WAV rows of 5 to 10 s", count / seconds, unit="a second", at_least=1500)

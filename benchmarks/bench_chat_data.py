"""Whole chat datasets: prepare, an epoch from shards, and packing."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import SHARED, Row, race
from loadstone import Loader, PreparedDataset, Processor
from loadstone.chat.data import PackedDataset, prepare

WARM_HEAP = True

MODEL = SHARED / "data/models/qwen2-vl"
MEDIA = SHARED / "data/media"
PHOTO = "photo_2mp_1800x1200.jpg"
VIDEO = "video_720p_h264_14s.mp4"
FRAMES = 16
MAPPED_ROWS = 200  # the peer writes 23 MB for each

MAP_WITH_TRANSFORMERS = """
import sys, time, datasets, torch
from benchmarks.bench_chat_data import encode_photo, peer_processor
torch.set_num_threads(1)
datasets.disable_progress_bars()
processor = peer_processor()
rows = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[2])
start = time.perf_counter()
rows.map(
    lambda row: {key: value.numpy() for key, value in encode_photo(processor, [row]).items()},
    num_proc=2, writer_batch_size=8, new_fingerprint="peer",
)
print(time.perf_counter() - start)
"""


def write_rows(path: Path, count: int, kind: str = "image") -> Path:
    medium = {"image": PHOTO} if kind == "image" else {"video": {"video_file": VIDEO, "num_frames": FRAMES}}
    with path.open("w") as file:
        for number in range(count):
            question = {"from": "human", "value": f"<{kind}>\nDescribe scene {number} in detail."}
            answer = {"from": "gpt", "value": "A van stands in a street with old houses. " * (1 + number % 5)}
            print(json.dumps({**medium, "conversations": [question, answer]}), file=file)
    return path


def peer_processor():
    import transformers

    return transformers.Qwen2VLProcessor(
        image_processor=transformers.AutoImageProcessor.from_pretrained(MODEL),
        video_processor=transformers.Qwen2VLVideoProcessor.from_pretrained(MODEL),
        tokenizer=transformers.AutoTokenizer.from_pretrained(MODEL),
        chat_template=json.loads((MODEL / "chat_template.json").read_text())["chat_template"],
    )


def peer_texts(processor, rows, kind):
    def messages(question, answer):
        words = {"type": "text", "text": question["value"].partition("\n")[2]}
        return [
            {"role": "user", "content": [{"type": kind}, words]},
            {"role": "assistant", "content": answer["value"]},
        ]

    return [processor.apply_chat_template(messages(*row["conversations"]), tokenize=False) for row in rows]


def encode_photo(processor, rows):
    images = [str(MEDIA / row["image"]) for row in rows]
    return processor(
        text=peer_texts(processor, rows, "image"), images=images, padding=True, return_tensors="pt"
    )


def encode_video(processor, rows):
    videos = [str(MEDIA / row["video"]["video_file"]) for row in rows]
    sampling = {"do_sample_frames": True, "num_frames": FRAMES, "fps": None, "cap_pixels_per_frame": True}
    texts = peer_texts(processor, rows, "video")
    return processor(text=texts, videos=videos, padding=True, return_tensors="pt", **sampling)


def mapping_row(scratch: Path, processor: Processor) -> Row:
    data, out = write_rows(scratch / "peer.jsonl", MAPPED_ROWS), scratch / "mapped"
    [ours] = race(
        lambda: prepare(data, processor, out, media_root=MEDIA, workers=2),
        rounds=3,
        before=lambda: shutil.rmtree(out, ignore_errors=True),
    )
    shutil.rmtree(out)
    done = subprocess.run(
        [sys.executable, "-c", MAP_WITH_TRANSFORMERS, data, out], stdout=subprocess.PIPE, check=True
    )
    shutil.rmtree(out)
    peer = float(done.stdout.split()[-1])
    work = f"prepare {MAPPED_ROWS} photos of 2 MP on two cores to disk, start-up included"
    return Row(work, ours, "s", "datasets.map on two, one run", peer, speedup_target=2.5)


def epoch_rows(scratch: Path, processor: Processor) -> Iterator[Row]:
    import torch

    torch.set_num_threads(1)
    peer = peer_processor()
    cases = [
        ("2 MP photos, batches of 4", "image", 16, 4, encode_photo, "pixel_values", 6),
        (
            f"720p video of {FRAMES} frames, batches of 1",
            "video",
            2,
            1,
            encode_video,
            "pixel_values_videos",
            20,
        ),
    ]
    for name, kind, count, size, encode, key, target in cases:
        data = write_rows(scratch / f"{kind}.jsonl", count, kind)
        prepare(data, processor, scratch / kind, media_root=MEDIA, workers=1)
        loader = Loader(
            PreparedDataset(scratch / kind, processor), batch_size=size, shuffle=True, framework="torch"
        )
        source = [json.loads(line) for line in data.read_text().splitlines()]
        batches = [source[at : at + size] for at in range(0, count, size)]
        shape = encode(peer, batches[0])[key].shape
        ours, theirs, floor = race(
            lambda loader=loader, key=key, shape=shape: [
                require_shape(batch[key], shape) for batch in loader
            ],
            lambda batches=batches, encode=encode: [len(encode(peer, batch)) for batch in batches],
            lambda batches=batches, shape=shape: [np.empty(shape, np.float32).fill(1) for _ in batches],
            rounds=3,
            steady=True,
        )
        work = f"an epoch from shards, for each row: {name}"
        yield Row(
            work, ours / count, "s", "transformers", theirs / count, floor / count, speedup_target=target
        )


def require_shape(pixels, shape) -> None:
    if pixels.shape != shape:
        raise SystemExit(f"The peer makes pixels of {shape}, and loadstone of {pixels.shape}.")


class Planned:
    """A dataset whose lengths are already known."""

    lengths = np.random.default_rng(0).lognormal(6, 1, 100_000).clip(10, 4096).astype(np.int64)

    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    def __len__(self) -> int:
        return len(self.lengths)


def packing_rows(processor: Processor) -> Iterator[Row]:
    def pack() -> PackedDataset:
        return PackedDataset(Planned(processor), max_length=4096).arranged(seed=0)

    yield Row("pack 100,000 samples of 10 to 4,096 tokens", race(pack, rounds=3)[0], at_most=2)
    yield Row("how full those rows are", 100 * pack().fill, "%", at_least=98)


def rows(scratch: Path) -> Iterator[Row]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    processor = Processor.from_pretrained(MODEL)
    # Only the epoch depends on the allocator, so the pass on the default one leaves out the rest.
    if "MALLOC_MMAP_MAX_" in os.environ:
        yield mapping_row(scratch, processor)
        yield from packing_rows(processor)
    yield from epoch_rows(scratch, processor)

"""Reading chat rows: the speed of `check`, and an epoch from Parquet with embedded JPEGs."""

import io
import json
import os
import random
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from timeit import timeit

import numpy as np
from PIL import Image

from benchmarks.bench_chat_data import MEDIA, MODEL, PHOTO, peer_processor, peer_texts, write_rows
from benchmarks.harness import Row, race
from loadstone import ChatDataset, Loader, Processor
from loadstone.chat.data import check, prepare

WARM_HEAP = True

CHECKED_ROWS = 4000
TEXT_ROWS = 30_000  # large enough that their lengths are cached
STORED_ROWS = 100  # one row group, as on the Hugging Face hub
BATCH_SIZE = 4


def check_row(scratch: Path, processor: Processor) -> Row:
    data = write_rows(scratch / "check.jsonl", CHECKED_ROWS)
    if check(data, processor, media_root=MEDIA, workers=1).problems:
        raise SystemExit("The rows to check are not all good.")
    [seconds] = race(lambda: check(data, processor, media_root=MEDIA, workers=1), rounds=3)
    return Row("check, one image a row, one core", CHECKED_ROWS / seconds, "rows/s", at_least=1500)


def text_rows(scratch: Path, processor: Processor) -> Iterator[Row]:
    """Each round has rows of its own, so that no cache has seen them."""
    words = sorted({word for text in topics.values() for word in text.split() if word.isalpha()})
    draw, names = random.Random(0), count()

    def new_file() -> Path:
        def turn(role: str, length: int) -> dict[str, str]:
            return {"role": role, "content": " ".join(draw.choices(words, k=length)) + "."}

        chats = ([turn("user", 20), turn("assistant", 40)] for _ in range(TEXT_ROWS))
        lines = (
            json.dumps({"id": f"r{at}", "source": "web", "messages": chat}) for at, chat in enumerate(chats)
        )
        path = scratch / f"text-{next(names)}.jsonl"
        path.write_text("\n".join(lines))
        return path

    works = {
        "check": lambda data: check(data, processor, workers=1),
        "prepare": lambda data: prepare(data, processor, data.with_suffix(""), workers=1),
        "opening and planning for packing": lambda data: ChatDataset(data, processor).lengths,
    }
    for name, work in works.items():
        seconds = min(timeit(partial(work, new_file()), number=1) for _ in range(3))
        yield Row(f"{name}, text rows of 60 words, one core", TEXT_ROWS / seconds, "rows/s", at_least=8000)


def write_parquet(path: Path) -> Path:
    """With pyarrow's defaults, Snappy and a dictionary, which are the hardest to read one image from."""
    import datasets
    import pyarrow.parquet as pq

    photo, rows = np.asarray(Image.open(MEDIA / PHOTO)), []
    for number in range(STORED_ROWS):
        encoded = io.BytesIO()
        Image.fromarray(np.roll(photo, 17 * number, axis=1)).save(encoded, "JPEG", quality=90)
        question = {"from": "human", "value": f"<image>\nDescribe scene {number} in detail."}
        answer = {"from": "gpt", "value": "A van stands in a street with old houses."}
        rows.append(
            {"image": {"bytes": encoded.getvalue(), "path": None}, "conversations": [question, answer]}
        )
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    pq.write_table(table.with_format("arrow")[:], path)
    return path


def parquet_rows(scratch: Path, processor: Processor) -> Iterator[Row]:
    import datasets
    import torch

    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    data, peer = write_parquet(scratch / "photos.parquet"), peer_processor()
    table = datasets.Dataset.from_parquet(str(data), cache_dir=str(scratch / "cache"))
    loader = Loader(ChatDataset(data, processor), batch_size=BATCH_SIZE, shuffle=True, framework="torch")

    def encode(rows):
        texts, images = peer_texts(peer, rows, "image"), [row["image"] for row in rows]
        return peer(text=texts, images=images, padding=True, return_tensors="pt")

    theirs = torch.utils.data.DataLoader(table, batch_size=BATCH_SIZE, shuffle=True, collate_fn=encode)

    def epoch(batches) -> list[tuple[int, ...]]:
        return [tuple(batch["pixel_values"].shape) for batch in batches]

    shapes = {}
    seconds = race(
        lambda: shapes.update(ours=epoch(loader)),
        lambda: shapes.update(theirs=epoch(theirs)),
        lambda: ChatDataset(data, processor),
        rounds=2,
    )
    if shapes["ours"] != shapes["theirs"]:
        raise SystemExit(f"The pixels differ in shape: {shapes}.")
    ours, others, opening = (each / STORED_ROWS for each in seconds)
    work = "a shuffled epoch from Parquet with embedded 2 MP JPEGs, one core, for each row"
    yield Row(work, ours, "s", "datasets + transformers", others, speedup_target=2.5)
    yield Row("opening that file, for each row", opening)


def rows(scratch: Path) -> Iterator[Row]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    processor = Processor.from_pretrained(MODEL)
    if "MALLOC_MMAP_MAX_" in os.environ:  # only the epoch depends on the allocator
        yield check_row(scratch, processor)
        yield from text_rows(scratch, processor)
    yield from parquet_rows(scratch, processor)

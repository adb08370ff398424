"""Streams of tars with 2 MP JPEGs, from a loopback server that waits 20 ms before each answer.

The server sends with sendfile, in a process of its own, and shares the cores with its client.
"""

import io
import json
import multiprocessing
import os
import tarfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.bench_chat_data import MEDIA, MODEL, PHOTO, peer_processor, peer_texts
from benchmarks.bench_remote import serve
from benchmarks.harness import Row, peak_memory
from loadstone import ChatStream, Loader, Processor

WARM_HEAP = True

SHARDS, ROWS_IN_A_SHARD, MANY, BATCH_SIZE = 8, 16, 10_000, 4


READ = """
import itertools, loadstone
stream = loadstone.ChatStream({names!r}, loadstone.Processor.from_pretrained({model!r}), shuffle=True)
list(itertools.islice(stream.with_items(lambda _, at: at), 1000))
"""


def write_tar(path: Path, first: int) -> None:
    photo = np.asarray(Image.open(MEDIA / PHOTO))
    with tarfile.open(path, "w") as tar:
        for number in range(first, first + ROWS_IN_A_SHARD):
            Image.fromarray(np.roll(photo, 13 * number, axis=1)).save(
                jpeg := io.BytesIO(), "JPEG", quality=90
            )
            question = {"from": "human", "value": f"<image>\nDescribe scene {number} in detail."}
            answer = {"from": "gpt", "value": "A van stands in a street with old houses."}
            text = json.dumps({"conversations": [question, answer]}).encode()
            for suffix, content in (("jpg", jpeg.getvalue()), ("json", text)):
                member = tarfile.TarInfo(f"{number:06}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def names(url: str, count: int) -> str:
    return f"{url}/{{00000..{count - 1:05}}}.tar"


def speed_rows(url: str, processor: Processor) -> Iterator[Row]:
    import datasets
    import torch
    import webdataset

    peer, urls = peer_processor(), [f"{url}/{number:05}.tar" for number in range(SHARDS)]
    torch.set_num_threads(1)

    def encode(rows):
        texts = peer_texts(peer, [row["json"] for row in rows], "image")
        return peer(text=texts, images=[row["jpg"] for row in rows], padding=True, return_tensors="pt")

    def epoch(batches) -> float:
        next(iter(batches))  # for the imports and the heap
        time.sleep(0.5)  # for what that has begun to make ahead
        start = time.perf_counter()
        if sum(len(batch["input_ids"]) for batch in batches) != SHARDS * ROWS_IN_A_SHARD:
            raise SystemExit("An epoch lacks rows.")
        return time.perf_counter() - start

    streamed = datasets.load_dataset("webdataset", data_files=urls, split="train", streaming=True)
    peers = {
        "datasets": streamed.shuffle(seed=0),
        "webdataset": webdataset.WebDataset(urls, shardshuffle=SHARDS).shuffle(1000).decode("pil"),
    }
    cores, best, name = sorted(os.sched_getaffinity(0)), float("inf"), ""
    for count in (1, 2):
        os.sched_setaffinity(0, cores[:count])
        workers = 2 * (count > 1)
        stream = ChatStream(names(url, SHARDS), processor)
        loaders = [
            Loader(stream, batch_size=BATCH_SIZE, shuffle=True, framework="torch", threads=workers),
            *(
                torch.utils.data.DataLoader(each, BATCH_SIZE, collate_fn=encode, num_workers=workers)
                for each in peers.values()
            ),
        ]
        ours, *others = map(epoch, loaders)
        # A peer's workers can be slower than none, since they pass on their large batches.
        best, name = min([(best, name), *zip(others, peers, strict=True)])
        work, rows = f"a shuffled epoch on {count} of 2 cores, for each sample", SHARDS * ROWS_IN_A_SHARD
        yield Row(work, ours / rows, "s", f"{name} + transformers", best / rows, speedup_target=3)
    os.sched_setaffinity(0, cores)


def start_rows(url: str, processor: Processor, counted) -> Iterator[Row]:
    def first_batch(state=None) -> tuple[Loader, float, int]:
        counted()
        start = time.perf_counter()
        loader = Loader(ChatStream(names(url, MANY), processor), batch_size=BATCH_SIZE, shuffle=True)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        return loader, time.perf_counter() - start, counted()[0]

    loader, seconds, requests = first_batch()
    yield Row(f"the first batch of {MANY:,} shards", seconds, at_most=2)
    yield Row("the same", requests, "requests", at_most=100)
    # Any stream of these shards has the same state, and one of row numbers gets there sooner.
    numbers = loader.dataset.with_items(lambda _, at: at)
    stopped = Loader(numbers, batch_size=BATCH_SIZE, shuffle=True, collate=list)
    list(islice(stopped, 333))
    time.sleep(1)  # for the window that it was reading ahead
    _, seconds, requests = first_batch(stopped.state_dict())
    yield Row("the first batch after a resume at step 333", seconds, at_most=2)
    yield Row("the same", requests, "requests", at_most=100)


def memory_rows(url: str) -> Iterator[Row]:
    """Of the stream alone, through several windows. Decoding takes the same for any number of shards."""
    peaks = [peak_memory(READ.format(model=str(MODEL), names=names(url, count))) for count in (100, MANY)]
    yield Row("peak memory in 1,000 rows of 100 shards", peaks[0], "bytes")
    yield Row(f"the same of {MANY:,} shards", peaks[1], "bytes", at_most=1.15 * peaks[0])


def rows(scratch: Path) -> Iterator[Row]:
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_DATASETS_CACHE": str(scratch / "cache")}
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or datasets reports each load to its makers
    for number in range(MANY):
        if number < SHARDS:
            write_tar(scratch / f"{number:05}.tar", number * ROWS_IN_A_SHARD)
        else:
            os.link(scratch / f"{number % SHARDS:05}.tar", scratch / f"{number:05}.tar")
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=(scratch, theirs), daemon=True).start()
    url, processor = ours.recv(), Processor.from_pretrained(MODEL)

    def counted() -> tuple[int, int]:
        ours.send(True)
        return ours.recv()

    yield from start_rows(url, processor, counted)
    yield from memory_rows(url)
    size = sum((scratch / f"{number:05}.tar").stat().st_size for number in range(SHARDS))
    for world_size in (4, 12):
        stream = ChatStream(names(url, SHARDS), processor).with_items(lambda _, at: at)
        counted()
        for rank in range(world_size):
            list(Loader(stream, batch_size=1, shuffle=True, rank=rank, world_size=world_size, collate=list))
        yield Row(
            f"fetched in an epoch of {SHARDS} shards by {world_size} ranks",
            counted()[1] / size,
            "x",
            at_most=1.1,
        )
    lengths = np.random.default_rng(0).lognormal(5, 1, 5000).clip(1, 3000).astype(int)
    texts = [{"question": "Why?", "answer": "word " * length} for length in lengths]
    packs = [
        sum(len(sample["input_ids"]) for sample in row)
        for row in ChatStream(texts, processor, shuffle=True).pack(4096)
    ]
    yield Row("the fill of packed rows of 4,096 tokens", 100 * np.mean(packs) / 4096, "%", at_least=97)
    yield from speed_rows(url, processor)

"""Prepared data at scale, and views over a million rows."""

import ctypes
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.bench_chat_data import MEDIA, MODEL, PHOTO
from benchmarks.harness import Row, race
from loadstone import ChatDataset, PreparedDataset, Processor
from loadstone.chat.data import mix, prepare
from loadstone.chat.data.identity import Keys
from loadstone.chat.data.index import Column, Lengths

MILLION = 1_000_000


def write_texts(path: Path, count: int) -> Path:
    with path.open("w") as file:
        for number in range(count):
            turns = [{"role": "user", "content": f"Q {number}"}, {"role": "assistant", "content": "cat"}]
            print(json.dumps({"messages": turns}), file=file)
    return path


def text_row(scratch: Path, processor: Processor) -> Row:
    data, order = (
        write_texts(scratch / "texts.jsonl", 4000),
        np.random.default_rng(0).permutation(4000)[:1000],
    )
    prepare(data, processor, scratch / "texts", workers=1)
    datasets = PreparedDataset(scratch / "texts", processor), ChatDataset(data, processor)
    ours, theirs = race(*(lambda each=each: [each[row] for row in order] for each in datasets), rounds=3)
    work = "read a prepared row of text, at random"
    return Row(work, ours / 1000, "s", "its JSON Lines", theirs / 1000, speedup_target=1)


def own_memory() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def gain_from_reading(folder: Path) -> int:
    dataset = PreparedDataset(folder, Processor.from_pretrained(MODEL))
    dataset[0]
    before = own_memory()
    for row in range(len(dataset)):
        dataset[row]
    return max(own_memory() - before, 0)


def memory_row(scratch: Path, processor: Processor) -> Row:
    rows = [
        {"image": np.zeros((224, 224, 3), np.uint8), "question": f"{n}?", "answer": "."} for n in range(3000)
    ]
    prepare(rows, processor, scratch / "small", workers=1)
    # In a new process, as a worker reads them. The heap that `prepare` leaves behind has not settled.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        gain = pool.submit(gain_from_reading, scratch / "small").result()
    return Row("memory gained by reading 3,000 prepared images", gain, "bytes", at_most=1e6)


def size_row(scratch: Path, processor: Processor) -> Row:
    photo, rows = np.asarray(Image.open(MEDIA / PHOTO)), []
    for number in range(40):
        Image.fromarray(np.roll(photo, 17 * number, axis=1)).save(path := scratch / f"{number}.jpg")
        rows.append({"image": str(path), "question": f"Describe scene {number}.", "answer": "A van."})
    prepare(rows, processor, scratch / "source", store="source", workers=1)
    stored = sum(path.stat().st_size for path in (scratch / "source").rglob("*") if path.is_file())
    ratio = stored / sum(os.path.getsize(row["image"]) for row in rows)
    return Row("--store source, over the size of its 2 MP JPEGs", ratio, "x", at_most=1.1)


def resume_row(scratch: Path, processor: Processor) -> Row:
    """Empty files stand for the receipts of 90% of the rows, which are opened only after the rest is done."""
    data, out, started = write_texts(scratch / "million.jsonl", MILLION), scratch / "resumed", []

    def engine(work, batches):
        started.append((next(iter(batches))[0], time.perf_counter()))
        raise KeyboardInterrupt
        yield

    with suppress(KeyboardInterrupt):
        prepare(data, processor, out, shard_rows=1000, engine=engine)
    for number in range(900):
        (out / "unfinished" / f"{number:06}.json").touch()
    start = time.perf_counter()
    with suppress(KeyboardInterrupt):
        prepare(data, processor, out, engine=engine)
    if started[1][0] != 900:
        raise SystemExit(f"The run went on at batch {started[1][0]}.")
    return Row("resume at row 900,000 of a million, until new work starts", started[1][1] - start, at_most=10)


def view_rows(scratch: Path, processor: Processor) -> Iterator[Row]:
    """Random lengths and keys stand for what planning would find. Two rows share an image, on average."""
    dataset, random = ChatDataset(scratch / "million.jsonl", processor), np.random.default_rng(0)
    hashes, images = (random.integers(1, 2**63, size, np.uint64) for size in (MILLION, MILLION // 2))
    media = images[random.integers(len(images), size=MILLION)]
    known = {
        "lengths": Lengths(random.integers(10, 4096, MILLION)),
        "keys": Keys(hashes, hashes, np.ones(MILLION, np.int64), media),
    }
    for name, values in known.items():
        dataset._columns[name] = column = Column(type(values), MILLION)
        column.add(range(MILLION), [0] * MILLION, values)
    views = {
        "select by length": lambda: dataset.select(dataset.lengths < 2048).lengths,
        "split": lambda: dataset.split(0.95),
        "deduplicate": dataset.deduplicate,
        "mix": lambda: mix([dataset, dataset.select(range(1000))], weights=[9, 1]).lengths,
    }
    for name, seconds in zip(views, race(*views.values(), rounds=3), strict=True):
        yield Row(f"a view of a million planned rows: {name}", seconds, at_most=1)


def rows(scratch: Path) -> Iterator[Row]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    processor = Processor.from_pretrained(MODEL)
    for row in (text_row, memory_row, size_row, resume_row):
        yield row(scratch, processor)
    yield from view_rows(scratch, processor)

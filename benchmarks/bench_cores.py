"""What a second core gains: `prepare` with two workers, and a `Loader` with two threads."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from timeit import timeit

from benchmarks.bench_chat_data import MEDIA, MODEL, write_rows
from benchmarks.harness import Row, race
from loadstone import ChatDataset, Loader, Processor
from loadstone.chat.data import prepare

WARM_HEAP = True

PREPARED_ROWS, LOADED_ROWS = 1000, 96
_ROOM = 4 << 30


def prepare_row(scratch: Path, processor: Processor) -> Row:
    """Into a RAM disk where there is one, since two cores write faster than a slow disk takes."""
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free >= _ROOM

    def seconds(count: int, workers: int) -> float:
        data = write_rows(scratch / "prepare.jsonl", count)
        with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else scratch) as out:
            return timeit(partial(prepare, data, processor, out, media_root=MEDIA, workers=workers), number=1)

    seconds(8, 1)
    two, one = (seconds(PREPARED_ROWS, workers) / PREPARED_ROWS for workers in (2, 1))
    place = "a RAM disk" if in_memory else "the disk"
    work = f"prepare {PREPARED_ROWS:,} photos of 2 MP on two cores into {place}, start-up included, for each"
    return Row(work, two, "s", "one core", one, one / 2, speedup_target=1.85)


def loader_row(scratch: Path, processor: Processor) -> Row:
    dataset = ChatDataset(write_rows(scratch / "load.jsonl", LOADED_ROWS), processor, media_root=MEDIA)

    def epoch(threads: int) -> int:
        return sum(len(batch["input_ids"]) for batch in Loader(dataset, batch_size=4, threads=threads))

    two, one = (each / LOADED_ROWS for each in race(partial(epoch, 2), partial(epoch, 0), rounds=3))
    work = "a Loader with two threads, for each photo of 2 MP"
    return Row(work, two, "s", "no threads", one, one / 2, speedup_target=1.85)


def rows(scratch: Path) -> Iterator[Row]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    processor = Processor.from_pretrained(MODEL, threads=1)
    yield loader_row(scratch, processor)
    yield prepare_row(scratch, processor)

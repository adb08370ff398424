"""Opening files of text rows, beside the plain read of the library for each format. One core."""

import csv
import json
import os
import random
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq

from benchmarks.bench_chat_data import MODEL
from benchmarks.harness import Row, race
from loadstone import ChatDataset, Processor

ROWS = 50_000


def text_rows() -> list[dict]:
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 9))) for _ in range(20_000)]
    words += [f"{word}," for word in words[:1500]] + [f'"{word}"' for word in words[:50]] + ["\n"] * 100

    def text(most: int) -> str:
        return " ".join(draw.choices(words, k=draw.randint(5, most))).strip()

    return [{"id": number, "question": text(40), "answer": text(160)} for number in range(ROWS)]


def rows(scratch: Path) -> Iterator[Row]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    processor, data = Processor.from_pretrained(MODEL), text_rows()
    with open(scratch / "a.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(data[0]))
        writer.writeheader()
        writer.writerows(data)
    pq.write_table(pa.Table.from_pylist(data), scratch / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(data), scratch / "a.arrow")
    (scratch / "a.json").write_text(json.dumps(data, indent=2))
    (scratch / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
    multiline = pyarrow.csv.ParseOptions(newlines_in_values=True)
    peers = {
        "csv": ("CSV", "pyarrow", lambda path: pyarrow.csv.read_csv(path, parse_options=multiline)),
        "parquet": ("Parquet", "pyarrow", pq.read_table),
        "arrow": ("Feather", "pyarrow", pyarrow.feather.read_table),
        "json": ("a JSON array", "msgspec", lambda path: msgspec.json.decode(path.read_bytes())),
        "jsonl": (
            "JSON Lines",
            "msgspec",
            lambda path: msgspec.json.Decoder().decode_lines(path.read_bytes()),
        ),
    }
    for suffix, (name, library, read) in peers.items():
        path = scratch / f"a.{suffix}"
        # A file that was just written is never taken from the cache of indexes.
        ours, theirs = race(
            lambda p=path: ChatDataset(p, processor), lambda p=path, r=read: r(p), before=path.touch, rounds=5
        )
        if ChatDataset(path, processor).row(ROWS - 1)["answer"] != data[-1]["answer"]:
            raise SystemExit(f"{name} gives another row.")
        yield Row(
            f"opening {ROWS:,} text rows as {name}",
            ours,
            "s",
            f"{library}'s own read",
            theirs,
            # pyarrow only copies a Feather file that does not compress.
            at_most=None if suffix == "arrow" else 3 * theirs,
        )

"""Shards in each format, whose rows are known by their "id"."""

import csv
import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from PIL import Image


def text_row(number):
    return {"id": number, "question": f"Q{number}?", "answer": "A" + "." * (number * 7 % 23)}


def picture(number, side=28):
    pixels = np.random.default_rng(number).integers(0, 256, (side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG", compress_level=0)
    return content.getvalue()


def as_tar(rows):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
        for row in rows:
            own = {key: value for key, value in row.items() if key != "image"}
            for suffix, data in (("png", row.get("image")), ("json", json.dumps(own).encode())):
                if data:
                    member = tarfile.TarInfo(f"{row['id']:06}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(text_row(0)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(rows, row_group_size=5):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO(), row_group_size=row_group_size)
    return content.getvalue()


def as_arrow(rows):
    pyarrow.feather.write_feather(pa.Table.from_pylist(rows), content := io.BytesIO(), chunksize=4)
    return content.getvalue()


FORMATS = {
    "jsonl": as_lines,
    "jsonl.gz": lambda rows: gzip.compress(as_lines(rows)),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": as_csv,
    "parquet": as_parquet,
    "arrow": as_arrow,
    "tar": as_tar,
    "tar.gz": lambda rows: gzip.compress(as_tar(rows)),
}


def write_shards(folder, counts, suffix="jsonl", *, first=0, row=text_row):
    folder.mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(counts):
        rows, first = [row(at) for at in range(first, first + count)], first + count
        (folder / f"part-{number:03}.{suffix}").write_bytes(FORMATS[suffix](rows))
    return folder


def ids_of(batches):
    return [[int(each) for each in batch["id"]] for batch in batches]


def flat(lists):
    return [each for own in lists for each in own]

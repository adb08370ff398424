"""Data files that change, break or grow, and stores that fail."""

import copy
import csv
import gc
import gzip
import io
import json
import os
import pickle
import random
import tempfile
import threading
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pyarrow import feather

from loadstone import ChatDataset, Limits, LoadstoneError, LoadstoneWarning, PreparedDataset, Processor
from loadstone.chat.data import PackedDataset, prepare
from loadstone.errors import FileError, FormatError, LimitError, MismatchError, OutageError, ReplacedError
from loadstone.io.threads import each
from loadstone.rows import spool
from tests.chat.data.support import assert_same, turns, write_image, write_rows
from tests.io.stores import no_cloud, remote_of, s3, s3_endpoint, web  # noqa: F401
from tests.io.test_archives import packed


def photo(number, side=32):
    pixels = random.Random(number).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), pixels).save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


def photo_rows(first, count=12, side=32):
    return [
        {"question": "What?", "answer": f"It is {n}.", "image": {"bytes": photo(n, side), "path": None}}
        for n in range(first, first + count)
    ]


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), compression="none")
    return buffer.getvalue()


def as_arrow(rows, batch=4):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=batch)
    return buffer.getvalue()


def as_tar(rows):
    files = {}
    for n, row in enumerate(rows):
        files[f"{n}.bmp"] = row["image"]["bytes"]
        files[f"{n}.json"] = json.dumps({"messages": turns(row["question"], row["answer"])}).encode()
    return packed("tar", files)


WRITERS = {"d.parquet": as_parquet, "d.arrow": as_arrow, "d.tar": as_tar}


def write_csv(path, answers):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("question", "answer"), *((f"Why {n}?", a) for n, a in enumerate(answers))]
        )
    return path


@pytest.mark.parametrize("kind", ["http", "s3 reads", "hf"])
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("count", [12, 5])
def test_a_replaced_file_gives_the_old_row_or_an_error(request, processor, kind, name, count):
    remote = remote_of(kind, request)

    def publish(rows):
        if name in WRITERS:
            return remote.put(name, WRITERS[name](rows))
        remote.put(name, packed(name[-3:], {f"{n}.bmp": row["image"]["bytes"] for n, row in enumerate(rows)}))
        lines = (json.dumps(row | {"image": f"{name}/{n}.bmp"}) for n, row in enumerate(rows))
        return remote.put("d.jsonl", "\n".join(lines).encode())

    dataset = ChatDataset(publish(old := photo_rows(1000)), processor, storage_options=remote.options)
    publish(photo_rows(2000, count))
    for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
        try:
            assert_same(reader[9], ChatDataset(old, processor)[9])
        except ReplacedError as error:
            assert name in str(error) or "d.jsonl" in str(error)


def test_a_packed_row_whose_image_has_grown_is_named(tmp_path, processor):
    rows = [{"question": "Q?", "answer": f"{n}", "image": str(tmp_path / f"{n}.png")} for n in range(4)]
    for n in range(4):
        write_image(tmp_path / f"{n}.png", (32, 32), seed=n)
    dataset = PackedDataset(ChatDataset(rows, processor), max_length=64)
    for n in range(4):
        write_image(tmp_path / f"{n}.png", (512, 512))
    with pytest.raises(MismatchError, match=r"Row \d"):
        dataset[0]


@pytest.mark.filterwarnings("ignore::loadstone.errors.LoadstoneWarning")
def test_of_two_jobs_that_prepare_into_one_folder_one_is_refused(s3, tmp_path, processor):  # noqa: F811
    start = threading.Barrier(2)

    def job(first):
        (path := tmp_path / f"{first}.tar").write_bytes(as_tar(photo_rows(first)))
        start.wait()
        try:
            prepare(path, processor, s3.uri("out"), shard_rows=3, workers=1, storage_options=s3.options)
        except LoadstoneError:
            return None
        return path

    (winner,) = filter(None, each(job, (1000, 2000)))
    stored = PreparedDataset(s3.uri("out"), processor, storage_options=s3.options)
    for ours, expected in zip(stored, ChatDataset(winner, processor), strict=True):
        assert_same(ours, expected)


def test_an_arrow_stream_that_ends_early(tmp_path, processor):
    rows, path = photo_rows(1000), tmp_path / "d.arrow"
    reader = pa.ipc.open_stream(source := pa.BufferReader(whole := as_arrow(rows)))
    reader.read_next_batch(), reader.read_next_batch()
    third = source.tell()
    path.write_bytes(whole[:third])
    with pytest.warns(LoadstoneWarning, match="end mark"):
        assert len(ChatDataset(path, processor)) == 8
    path.write_bytes(whole[:third] + bytes(64) + whole[third + 64 :])
    with pytest.raises(FormatError, match=r"d\.arrow"):
        ChatDataset(path, processor)


def test_zeros_in_a_csv_file_are_a_bad_row(tmp_path, processor):
    content = (path := write_csv(tmp_path / "d.csv", ["Because it is."] * 40)).read_bytes()
    path.write_bytes(content[:400] + bytes(64) + content[464:])
    with pytest.raises(LoadstoneError, match=r"d\.csv:\d+"):
        list(ChatDataset(path, processor))


@pytest.mark.parametrize("written", ["relative", "as URLs"])
@pytest.mark.parametrize("failing", [0, 7])
def test_an_outage_is_never_a_bad_row(web, tmp_path, processor, written, failing):  # noqa: F811
    for n in range(10):
        (web.root / f"{n}.bmp").write_bytes(photo(n))
    base = f"{web.url}/" * (written == "as URLs")
    rows = [{"file_name": f"{base}{n}.bmp", "messages": turns("What?", f"{n}")} for n in range(10)]
    write_rows(web.root / "metadata.jsonl", rows)
    url, options = f"{web.url}/", {"skip_bad": True}
    web.intercept = lambda handler: handler.path == f"/{failing}.bmp" and handler.answer(503)
    with pytest.raises(OutageError, match=rf"{failing}\.bmp"):
        ChatDataset(url, processor, **options)
    with pytest.raises(OutageError):
        prepare(url, processor, tmp_path / "out", workers=1, shard_rows=3, **options)
    web.intercept = lambda handler: False
    prepare(url, processor, tmp_path / "out", workers=1, shard_rows=3, **options)
    assert len(PreparedDataset(tmp_path / "out", processor)) == 10
    (web.root / f"{failing}.bmp").unlink()
    assert len(ChatDataset(url, processor, **options)) == 9


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_the_copy_of_the_rows_lasts_as_long_as_its_users(tmp_path, processor, monkeypatch, copied):
    plain = write_csv(tmp_path / "d.csv", [f"{n} " * 60 for n in range(20)])
    (path := tmp_path / "d.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    monkeypatch.setattr(spool, "_IN_MEMORY", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path / "tmp"))
    with pytest.raises(FileError, match="TMPDIR"):
        ChatDataset(path, processor)
    temporary.mkdir()
    dataset = copied(ChatDataset(path, processor))
    gc.collect()
    assert dataset.chat(3)
    del dataset
    gc.collect()
    assert not os.listdir(temporary)


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_a_table_that_unpacks_past_the_limit_is_refused(tmp_path, model, write):
    table = pa.table({"question": ["Why?"] * 16, "answer": ["a" * (1 << 20) + str(n) for n in range(16)]})
    write(
        table,
        path := tmp_path / ("d.parquet" if write is pq.write_table else "d.feather"),
        compression="zstd",
    )
    with pytest.raises(LimitError, match="max_decompressed_bytes"):
        ChatDataset(path, Processor.from_pretrained(model, limits=Limits(max_decompressed_bytes=4 << 20)))


def test_a_csv_row_is_measured_by_its_own_bytes(tmp_path, model):
    path = write_csv(tmp_path / "d.csv", ["货" * 25_000])
    assert ChatDataset(path, Processor.from_pretrained(model, limits=Limits(max_row_bytes=100_000))).chat(0)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", WRITERS)
def test_a_shuffled_epoch_fetches_a_file_about_once(web, processor, name, has_ranges):  # noqa: F811
    (path := web.root / name).write_bytes(WRITERS[name](photo_rows(1000, 100, side=64)))
    web.intercept = lambda handler: handler.path == f"/{name}" and handler.file(path, ranges=has_ranges)
    dataset = ChatDataset(f"{web.url}/{name}", processor)
    opening = sum(web.sent)
    for row in random.Random(0).sample(range(100), 100):
        dataset[row]
    assert sum(web.sent) - opening * has_ranges <= 1.2 * path.stat().st_size
    assert opening <= 2.2 * path.stat().st_size


def test_a_folder_of_frames_in_a_zip(tmp_path, processor):
    with zipfile.ZipFile(tmp_path / "v.zip", "w") as archive:
        for name in ("1/0", "1/1", "10/0", "10/1", "10/2", "10/3"):
            archive.writestr(f"{name}.bmp", photo(name))
    rows = [{"messages": turns("<video>What?"), "videos": [f"v.zip/{name}"]} for name in ("1", "10")]
    dataset = ChatDataset(write_rows(tmp_path / "d.jsonl", rows), processor)
    assert [sample["video_grid_thw"][0][0] for sample in dataset] == [1, 2]

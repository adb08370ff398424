"""Prepared data that keeps its source, lies behind a URI, is replaced, or does not fit."""

import gc
import pickle
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from loadstone import ChatDataset, PreparedDataset
from loadstone.chat.data import prepare
from loadstone.errors import FileError, FormatError, MismatchError
from tests.chat.data.support import assert_same, files_of, llava_row, turns, write_image
from tests.io.stores import no_cloud, remote, s3_endpoint, web  # noqa: F401

SAMPLES = Path(__file__).parent / "samples"


def texts(count, answer="cat"):
    return [{"messages": turns(f"Q {n}", answer)} for n in range(count)]


def assert_same_samples(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        assert_same(one, other)


def test_the_source_gives_the_same_samples_without_the_original_files(data, processor, tmp_path):
    copy = shutil.copytree(data.parent, tmp_path / "data") / data.name
    frames = np.random.default_rng(0).integers(0, 256, (2, 56, 56, 3), dtype=np.uint8)
    in_memory = [
        llava_row(Image.fromarray(frames[0]).convert("LA")),
        {"messages": turns("<video>"), "video": {"path": frames, "fps": 1}},
    ]
    prepare([copy, in_memory], processor, tmp_path / "one", store="source", shard_rows=5, workers=1)
    prepare([copy, in_memory], processor, tmp_path / "two", store="source", shard_rows=5, workers=2)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "two")
    shutil.rmtree(copy.parent)
    dataset = PreparedDataset(tmp_path / "one", processor)
    assert_same_samples(dataset, ChatDataset([data, in_memory], processor))
    for medium in (tmp_path / "one/media").glob("*/*"):
        medium.write_bytes(medium.read_bytes()[:-1] + b"?")
    with pytest.raises(FormatError, match="checksum differs"):
        dataset[1]
    prepare(texts(1), processor, tmp_path / "one", force=True)
    assert set(files_of(tmp_path / "one")) == {"manifest.json", "lengths.npy", "shards/000000.parquet"}


@pytest.mark.parametrize("store", ["pixels", "source"])
def test_the_size_is_announced_and_a_medium_is_stored_once(processor, tmp_path, store):
    photos = [write_image(tmp_path / f"{n}.jpg", (560, 420), seed=n) for n in range(10)]
    rows, announced = [*texts(10), *(llava_row(str(photos[n % 10])) for n in range(20))], []
    report = prepare(rows, processor, tmp_path / "out", store=store, announce=announced.append, workers=1)
    written = sum(map(len, files_of(tmp_path / "out").values()))
    assert [report.bytes, *announced] == pytest.approx([written] * 2, rel=0.05)
    assert store == "pixels" or written < 1.1 * sum(photo.stat().st_size for photo in photos)


def test_a_shard_does_not_depend_on_where_its_media_lay(processor, tmp_path):
    path = write_image(tmp_path / "a.png", (280, 280))
    for name, image in (("one", str(path)), ("other", path.read_bytes())):
        prepare([llava_row(image)], processor, tmp_path / name)
    assert files_of(tmp_path / "one" / "shards") == files_of(tmp_path / "other" / "shards")


def test_a_disk_that_is_too_small_stops_it_before_anything_is_lost(data, processor, tmp_path, monkeypatch):
    prepare(texts(2), processor, tmp_path)
    before = files_of(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000, total=10**9))
    with pytest.raises(FileError, match="--store source"):
        prepare(data, processor, tmp_path, force=True)
    assert files_of(tmp_path) == before


def test_a_folder_that_is_replaced_is_not_misread(processor, tmp_path):
    prepare(texts(40), processor, tmp_path / "new", shard_rows=10, workers=1)
    for folder in (tmp_path / "new", shutil.copytree(SAMPLES / "prepared-v1", tmp_path / "old")):
        dataset = PreparedDataset(folder, processor)
        dataset[0]
        prepare(texts(40, "dog"), processor, folder, shard_rows=10, workers=1, force=True)
        for read in (lambda d=dataset: d[0], lambda d=dataset: d[-1], lambda d=dataset: d.lengths):
            with pytest.raises(MismatchError, match="has been replaced"):
                read()


def test_reading_holds_nothing_and_needs_no_footer(processor, tmp_path, monkeypatch):
    prepare(texts(400), processor, tmp_path, shard_rows=8, workers=1)
    monkeypatch.delattr(pq, "ParquetFile")
    dataset = PreparedDataset(tmp_path, processor)
    dataset[0]
    tracemalloc.start()
    assert all(f"Q {n}<" in processor.decode(dataset[n]["input_ids"]) for n in range(400))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10_000


def test_a_resumed_run_starts_with_the_unfinished_batches(processor, tmp_path):
    order = []

    def engine(work, batches):
        for batch in batches:
            order.append(batch[0])
            if len(order) == 3:
                raise KeyboardInterrupt
            yield work(batch)

    with pytest.raises(KeyboardInterrupt):
        prepare(texts(8), processor, tmp_path, shard_rows=2, engine=engine)
    assert prepare(texts(8), processor, tmp_path, engine=engine).reused_rows == 4
    assert order[3:] == [2, 3, 0, 1]
    assert_same_samples(PreparedDataset(tmp_path, processor), ChatDataset(texts(8), processor))


@pytest.mark.parametrize("store", ["pixels", "source"])
def test_a_folder_behind_a_uri_is_read_through_a_bounded_cache(
    remote,  # noqa: F811
    processor,
    tmp_path,
    store,
    monkeypatch,
):
    rows = [llava_row(str(write_image(tmp_path / f"{n}.png", (420, 420), seed=n))) for n in range(4)]
    prepare(rows, processor, tmp_path / "out", store=store, shard_rows=3, workers=1)
    for name, content in files_of(tmp_path / "out").items():
        remote.put(f"p/{name}", content)
    expected = list(ChatDataset(rows, processor))
    for size, least in ((0, 0), (1_200_000, 1), (10**7, 2_000_000)):
        cache = tmp_path / f"cache-{size}"
        dataset = PreparedDataset(
            remote.uri("p"), processor, storage_options=remote.options, cache_dir=cache, cache_size=size
        )
        assert_same_samples(pickle.loads(pickle.dumps(dataset)), expected)
        assert least <= sum(block.stat().st_size for block in cache.glob("*")) <= size
    next(cache.iterdir()).write_bytes(b"damaged")
    assert_same_samples(dataset, expected)
    with monkeypatch.context() as patch:
        patch.setattr("loadstone.io.locations.Location.read_range", None)
        assert_same_samples(dataset, expected)
    assert dataset.lengths.tolist() == [len(sample["input_ids"]) for sample in expected]


def stored_pair():
    picture = (np.arange(28 * 56 * 3) % 251).astype(np.uint8).reshape(28, 56, 3)
    return [{"prompt": "What is it?", "chosen": "A van.", "rejected": "A bus.", "image": picture, "id": 7}]


@pytest.mark.parametrize("store", ["pixels", "source"])
@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_of_each_version_still_opens(processor, store, version):
    dataset = PreparedDataset(SAMPLES / f"prepared-v{version}-{store}", processor)
    expected = ChatDataset(stored_pair(), processor, task="preference")[0]
    assert dataset[0]["id"] == 7
    for side in ("chosen", "rejected"):
        assert_same(dataset[0][side], expected[side])
    assert len(dataset.select([0, 0]).deduplicate()) == 1

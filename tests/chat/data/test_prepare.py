"""`prepare` and PreparedDataset."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch

from loadstone import ChatDataset, Limits, Loader, PreparedDataset, Processor
from loadstone.chat.data import prepare
from loadstone.chat.data.engine import LocalEngine, choose_engine
from loadstone.errors import (
    FileError,
    FormatError,
    LoadstoneError,
    LoadstoneWarning,
    MismatchError,
    MissingFileError,
    UsageError,
    warn,
)
from loadstone.io.locks import locked
from tests.chat.data.support import (
    assert_same,
    files_of,
    llava_row,
    turns,
    write_dataset,
    write_image,
    write_rows,
)
from tests.support import run_cli, shared

SAMPLE = Path(__file__).parent / "samples" / "prepared-v1"


@pytest.fixture(scope="module")
def prepared(data, processor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    prepare(data, processor, folder, shard_rows=5, workers=1)
    return folder


@pytest.fixture
def copied(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "copy")


def assert_same_samples(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        assert_same(one, other)


def stop_after(count):
    """An engine that is interrupted after `count` batches."""

    def engine(work, batches):
        for number, batch in enumerate(batches):
            if number == count:
                raise KeyboardInterrupt
            yield work(batch)

    return engine


def test_it_yields_what_the_processor_would(data, processor, prepared):
    dataset, source = PreparedDataset(prepared, processor), ChatDataset(data, processor)
    for index in np.random.default_rng(0).permutation(24):
        assert_same(dataset[index], source[index])
    assert_same_samples(pickle.loads(pickle.dumps(dataset)), source)
    assert dataset.lengths.tolist() == source.lengths.tolist()
    assert all(value.flags.writeable for value in dataset[1].values())
    assert_same(dataset.get_batch([5, 2, 0]), processor.collate([source[5], source[2], source[0]]))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_real_models_and_media(name, tmp_path):
    processor = Processor.from_pretrained(shared(f"data/models/{name}"), max_pixels=200_000)
    clip = {"video_file": "video_phone_hevc10_rot90_vfr_editlist.mp4", "start_time": 0, "end_time": 0.3}
    rows = [
        llava_row(["photo_2mp_1800x1200.jpg", "photo_600x400.png"], "<image><image>Alike?"),
        {"messages": turns([{"type": "video", "video": clip, "num_frames": 3}])},
    ]
    data, root = write_rows(tmp_path / "a.jsonl", rows), shared("data/media")
    prepare(data, processor, tmp_path / "out", media_root=root, workers=1)
    assert_same_samples(
        PreparedDataset(tmp_path / "out", processor), ChatDataset(data, processor, media_root=root)
    )


def test_prompts_and_another_pixel_type(data, model, processor, tmp_path):
    prepare(data, processor, tmp_path, train=False, workers=1)
    halved = Processor.from_pretrained(model, pixel_dtype="float16")
    assert_same_samples(PreparedDataset(tmp_path, halved), ChatDataset(data, halved, train=False))


def test_both_loaders_read_it(processor, prepared):
    dataset = PreparedDataset(prepared, processor)
    ours = list(Loader(dataset, batch_size=4, framework="torch", threads=3))
    theirs = torch.utils.data.DataLoader(
        dataset, batch_size=4, collate_fn=processor.collator(), num_workers=2
    )
    assert_same_samples(ours, theirs)


def test_pyarrow_and_hugging_face_read_the_shards(data, processor, prepared, tmp_path):
    import datasets

    source = ChatDataset(data, processor)
    files = sorted(map(str, (prepared / "shards").iterdir()))
    theirs = datasets.Dataset.from_parquet(files, cache_dir=tmp_path)
    assert theirs.to_list() == pq.read_table(prepared / "shards").to_pylist()
    assert list(theirs["row"]) == list(range(24))
    row = theirs[1]
    assert (row["input_ids"], row["labels"]) == (
        source[1]["input_ids"].tolist(),
        source[1]["labels"].tolist(),
    )
    [pixels] = processor.resize(processor.plan(**source.chat(1))).pixels
    np.testing.assert_array_equal(
        np.frombuffer(row["pixels"][0], np.uint8).reshape(row["pixel_shapes"][0]), pixels
    )


def test_another_processor_is_refused(model, prepared):
    with pytest.raises(MismatchError, match="max_pixels was None and is 5000"):
        PreparedDataset(prepared, Processor.from_pretrained(model, max_pixels=5000))
    template = json.loads((model / "chat_template.json").read_text())["chat_template"]
    with pytest.raises(MismatchError, match="chat template"):
        PreparedDataset(prepared, Processor.from_pretrained(model, chat_template="Hi" + template))


def test_the_result_does_not_depend_on_the_workers(data, processor, prepared, tmp_path):
    prepare(data, processor, tmp_path / "three", shard_rows=5, workers=3)
    assert files_of(tmp_path / "three") == files_of(prepared)
    prepare(data, processor, tmp_path / "whole")
    assert (
        PreparedDataset(tmp_path / "whole", processor).fingerprint
        == PreparedDataset(prepared, processor).fingerprint
    )


@pytest.mark.parametrize("count", range(5))
def test_it_resumes_after_any_shard(data, processor, prepared, tmp_path, count):
    with pytest.raises(KeyboardInterrupt):
        prepare(data, processor, tmp_path, shard_rows=5, engine=stop_after(count))
    with pytest.raises(FormatError, match="not finished"):
        PreparedDataset(tmp_path, processor)
    assert prepare(data, processor, tmp_path, workers=1, force=count == 3).reused_rows == 5 * count
    assert files_of(tmp_path) == files_of(prepared)


def test_it_resumes_after_a_kill_and_leaves_no_worker(model, processor, tmp_path):
    data = write_dataset(tmp_path, 600)
    arguments = ["prepare", data, "-m", model, "-o", tmp_path / "out", "--shard-rows", 10, "--workers", 2]
    job = psutil.Popen([sys.executable, "-m", "loadstone", *map(str, arguments)], stderr=subprocess.DEVNULL)
    while not (tmp_path / "out/unfinished/000002.json").exists():
        assert job.poll() is None
        time.sleep(0.005)
    children = job.children(recursive=True)
    job.kill()
    job.wait()
    deadline = time.monotonic() + 60
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert 0 < prepare(data, processor, tmp_path / "out", workers=1).reused_rows < 600
    prepare(data, processor, tmp_path / "clean", shard_rows=10, workers=1)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "clean")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_forked_and_new_workers_write_the_same(model, tmp_path):
    """The job has used torch's threads, which a fork does not have. A second thread rules a fork out."""
    script = """
import sys, threading, torch, loadstone
from loadstone.chat.data import prepare
model, out = sys.argv[1:]
(torch.ones(1000, 1000) @ torch.ones(1000, 1000)).sum()
picture = torch.arange(3 * 400 * 400).reshape(400, 400, 3).to(torch.uint8).transpose(0, 1)
rows = [{"image": picture, "question": f"{n}?", "answer": "."} for n in range(4)]
processor = loadstone.Processor.from_pretrained(model)
prepare(rows, processor, f"{out}/forked", shard_rows=1, workers=2)
threading.Thread(target=threading.Event().wait, daemon=True).start()
prepare(rows, processor, f"{out}/new", shard_rows=1, workers=2)
"""
    subprocess.run([sys.executable, "-c", script, model, tmp_path], check=True, timeout=300)
    assert files_of(tmp_path / "forked") == files_of(tmp_path / "new")


def test_a_dead_worker_is_an_error():
    with pytest.raises(LoadstoneError, match="worker process died"):
        list(LocalEngine(2)(os._exit, [1, 1]))


def test_the_warnings_of_workers_reach_the_caller_once():
    with pytest.warns(LoadstoneWarning) as caught:
        list(choose_engine(None, 2)(warn, ["one", "two", "one"]))
    assert [str(each.message) for each in caught] == ["one", "two"]


def test_the_engine_reads_only_a_little_ahead():
    batches = iter(range(1000))
    results = LocalEngine(2)(abs, batches)
    assert next(results) == 0
    assert next(batches) < 10
    results.close()


def test_a_bad_row_stops_it_and_a_fixed_one_goes_on(processor, tmp_path):
    write_image(tmp_path / "a.png")
    data = write_rows(tmp_path / "a.jsonl", map(llava_row, ["a.png"] * 5 + ["b.png"]))
    with pytest.raises(FormatError, match=r"(?s)a\.jsonl:6 \(row 5\): missing file.*--skip-bad"):
        prepare(data, processor, tmp_path / "out", shard_rows=2, workers=1)
    assert sorted(os.listdir(tmp_path / "out/shards")) == ["000000.parquet", "000001.parquet"]
    write_image(tmp_path / "b.png", seed=1)
    assert prepare(data, processor, tmp_path / "out", workers=1).reused_rows == 4
    assert_same_samples(PreparedDataset(tmp_path / "out", processor), ChatDataset(data, processor))


def test_what_changed_since_the_stop_is_done_again(processor, tmp_path):
    names = [write_image(tmp_path / f"{number}.png").name for number in range(5)]
    data, out = write_rows(tmp_path / "a.jsonl", map(llava_row, names)), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        prepare(data, processor, out, shard_rows=1, engine=stop_after(4))
    write_image(tmp_path / "0.png", (56, 56))
    (out / "shards/000001.parquet").write_bytes(b"PAR1")
    write_rows(data, map(llava_row, names[:3]))
    assert prepare(data, processor, out, workers=1).reused_rows == 1
    assert_same_samples(PreparedDataset(out, processor), ChatDataset(data, processor))
    assert len(os.listdir(out / "shards")) == 3


def test_a_resumed_run_tries_its_rejects_again(model, processor, tmp_path):
    small, large = write_image(tmp_path / "a.png").name, write_image(tmp_path / "b.png", (200, 200)).name
    data = write_rows(tmp_path / "a.jsonl", map(llava_row, [small, "gone.png", small, large, small]))
    strict = Processor.from_pretrained(model, limits=Limits(max_image_pixels=10_000))
    with pytest.raises(KeyboardInterrupt):
        prepare(data, strict, tmp_path / "out", skip_bad=True, shard_rows=2, engine=stop_after(2))
    with pytest.raises(FormatError, match=r"gone\.png"):
        prepare(data, processor, shutil.copytree(tmp_path / "out", tmp_path / "other"), workers=1)
    report = prepare(data, processor, tmp_path / "out", skip_bad=True, workers=1)
    assert (report.rows, report.rejected, report.reused_rows) == (4, 1, 1)


def test_skipped_rows_are_listed_and_counted(model, processor, tmp_path):
    write_image(tmp_path / "a.png")
    data = write_rows(
        tmp_path / "a.jsonl", [llava_row("a.png"), {}, llava_row("b.png"), {}, llava_row("a.png")]
    )
    out = tmp_path / "out"
    result = run_cli("prepare", data, "-m", model, "-o", out, "--skip-bad", "--shard-rows", 2, "--workers", 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Prepared 2 rows" in result.stdout
    assert f"Skipped 3 bad rows: see {out / 'rejects.jsonl'}" in result.stdout
    rejects = [json.loads(line) for line in (out / "rejects.jsonl").read_text().splitlines()]
    assert [(each["line"], each["cause"]) for each in rejects] == [
        (2, "bad row"),
        (3, "missing file"),
        (4, "bad row"),
    ]
    assert pq.read_table(out / "shards")["row"].to_pylist() == [0, 4]
    assert_same(PreparedDataset(out, processor)[1], ChatDataset(data, processor)[4])
    with pytest.raises(MismatchError, match="leaves out the bad rows"):
        prepare(data, processor, out, workers=1)
    with pytest.raises(FormatError, match="Every row is bad"):
        prepare(write_rows(data, [{"messages": 1}]), processor, tmp_path / "none", skip_bad=True)


def test_prepared_data_is_replaced_only_on_request(data, model, processor, prepared, copied, tmp_path):
    assert prepare(data, processor, copied, workers=1).reused_rows == 24
    other = write_rows(tmp_path / "other.jsonl", [{"messages": turns("Hi")}])
    with pytest.raises(MismatchError, match=r"have changed since.*--force"):
        prepare(other, processor, copied)
    with pytest.raises(MismatchError, match="processor is another"):
        prepare(data, Processor.from_pretrained(model, max_length=999), copied)
    assert files_of(copied) == files_of(prepared)
    (copied / "notes.txt").write_text("mine")
    prepare(other, processor, copied, force=True)
    assert set(files_of(copied)) == {"notes.txt", "manifest.json", "lengths.npy", "shards/000000.parquet"}


def test_a_folder_of_others_is_left_alone(data, processor, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"other files, such as notes\.txt"):
        prepare(data, processor, tmp_path, force=True)
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FormatError, match="not written by"):
        prepare(data, processor, tmp_path, force=True)
    assert sorted(os.listdir(tmp_path)) == ["manifest.json", "notes.txt"]
    with locked(tmp_path / "busy" / ".lock"), pytest.raises(FileError, match="another process"):
        prepare(data, processor, tmp_path / "busy")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 3', '"version": 4', "Upgrade loadstone"),
        ('"rows": 24', '"rows": 25', "do not add up"),
        ('"000000.parquet"', '"../000000.parquet"', "a name that"),
        ('"train": true', '"train": null', r"got `null` - at `\$.recipe.train`"),
    ],
)
def test_a_changed_manifest_is_refused(processor, copied, old, new, cause):
    (copied / "manifest.json").write_text((copied / "manifest.json").read_text().replace(old, new))
    with pytest.raises(FormatError, match=cause):
        PreparedDataset(copied, processor)


def test_an_incomplete_copy_is_refused(processor, copied, tmp_path):
    (copied / "lengths.npy").write_bytes((copied / "lengths.npy").read_bytes()[:-4])
    with pytest.raises(FormatError, match="does not agree"):
        PreparedDataset(copied, processor).lengths.sum()
    (copied / "shards/000003.parquet").unlink()
    with pytest.raises(FormatError, match=r"000003\.parquet.*is missing"):
        PreparedDataset(copied, processor)
    with pytest.raises(MissingFileError, match=r"no manifest\.json"):
        PreparedDataset(tmp_path, processor)


def test_large_rows_are_read_without_the_parquet_decoder(processor, tmp_path, monkeypatch):
    names = [write_image(tmp_path / f"{size}.png", (size, 700)).name for size in (560, 700)]
    data = write_rows(tmp_path / "a.jsonl", [llava_row(names[0]), llava_row(names, "<image><image>")])
    prepare(data, processor, tmp_path / "out", workers=1)
    decoded, read_row_group = set(), pq.ParquetFile.read_row_group

    def spy(file, group, columns, **options):
        decoded.update(columns)
        return read_row_group(file, group, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", spy)
    assert_same_samples(PreparedDataset(tmp_path / "out", processor), ChatDataset(data, processor))
    assert "pixels" not in decoded


@pytest.mark.parametrize("rows", [1, 3])
def test_a_flipped_byte_never_gives_a_wrong_sample(processor, tmp_path, rows):
    write_image(tmp_path / "a.png")
    data, copied = write_rows(tmp_path / "a.jsonl", [llava_row("a.png")] * rows), tmp_path / "out"
    prepare(data, processor, copied)
    shard = copied / "shards/000000.parquet"
    whole, expected = shard.read_bytes(), list(ChatDataset(data, processor))
    refused = 0
    for offset in (*range(0, 700, 11), len(whole) // 2, *range(len(whole) - 2500, len(whole), 17)):
        shard.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x15]) + whole[offset + 1 :])
        try:
            assert_same_samples(PreparedDataset(copied, processor), expected)
        except FormatError:
            refused += 1
    assert refused > 50


def test_a_folder_of_version_1_still_opens(processor):
    picture = (np.arange(56 * 56 * 3) % 251).astype(np.uint8).reshape(56, 56, 3)
    question = [{"type": "image", "image": picture}, {"type": "text", "text": "What is it?"}]
    expected = [processor(turns(question), train=True), processor(turns("Hi"), train=True)]
    assert_same_samples(PreparedDataset(SAMPLE, processor), expected)

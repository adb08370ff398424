"""ChatStream: each row once, equal steps, and exact resume."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import datasets.distributed
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadstone import ChatDataset, ChatStream, Loader, Processor
from loadstone.chat.data import PackedDataset, check, mix, prepare
from loadstone.errors import FormatError, LimitError, LoadstoneError, MismatchError, UsageError
from loadstone.loading.streams import windows
from tests.chat.data import stream_job
from tests.chat.data.shards import FORMATS, flat, ids_of, picture, text_row, write_shards
from tests.chat.data.support import assert_same
from tests.io.stores import no_cloud, remote_of, s3, s3_endpoint, slow_s3, web  # noqa: F401

SAMPLES = Path(__file__).parent / "samples"
COUNTS = [23, 1, 9, 40, 7]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADSTONE_HOME", str(tmp_path / "home"))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW_ROWS", 16)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {suffix: write_shards(tmp_path_factory.mktemp("shards"), COUNTS, suffix) for suffix in FORMATS}


def loaders(stream, world_size, state=None, **options):
    options = {"batch_size": 3, "shuffle": True, "world_size": world_size} | options
    each = [Loader(stream, rank=rank, **options) for rank in range(world_size)]
    for loader in each if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return each


def photo_row(number):
    return text_row(number) | {"image": picture(number, 112)}


@pytest.mark.parametrize("suffix", FORMATS)
def test_it_gives_the_samples_of_a_dataset(folders, processor, suffix):
    stream = pickle.loads(pickle.dumps(ChatStream(folders[suffix], processor, keep=["id"])))
    for ours, expected in zip(stream, ChatDataset(folders[suffix], processor, keep=["id"]), strict=True):
        assert_same(ours, expected)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("world_size", [2, 7])
def test_each_row_comes_once_and_pad_makes_the_steps_equal(folders, processor, suffix, world_size):
    stream = ChatStream(folders[suffix], processor, keep=["id"])
    exact = [ids_of(loader) for loader in loaders(stream, world_size)]
    assert sorted(flat(flat(exact))) == list(range(sum(COUNTS)))
    for own, loader in zip(exact, loaders(stream, world_size, uneven="pad"), strict=True):
        padded = ids_of(loader)
        assert (len(padded), padded[: len(own)]) == (max(map(len, exact)), own)


def shaped(folder, processor, shape):
    stream = ChatStream(folder, processor, keep=["id"])
    if "filter" in shape:
        stream = stream.filter(lambda row: int(row["id"]) % 4)
    if "mix" in shape:
        other = ChatStream([text_row(n) for n in range(100, 111)], processor, keep=["id"])
        stream = mix([stream, other], weights=[2, 1] if "weights" in shape else None)
    return stream.pack(150) if "pack" in shape else stream


SHAPES = st.sets(st.sampled_from(["filter", "mix", "pack"]))


@settings(max_examples=25, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    suffix=st.sampled_from(list(FORMATS)),
    shape=SHAPES,
    stages=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=2, max_size=4),
    shuffle=st.booleans(),
    seed=st.integers(0, 99),
)
def test_other_world_sizes_give_exactly_the_remaining_rows(
    folders, processor, small_windows, suffix, shape, stages, shuffle, seed
):
    stream, state, seen = shaped(folders[suffix], processor, shape), None, []
    for number, (world_size, steps) in enumerate(stages, start=1):
        each = loaders(stream, world_size, state, batch_size=2, shuffle=shuffle, seed=seed)
        own = [ids_of(islice(loader, None if number == len(stages) else steps)) for loader in each]
        seen += flat(flat(own))
        if number < len(stages) and max(map(len, own)) < steps:
            break
        state = each[int(np.argmax(list(map(len, own))))].state_dict()
    assert sorted(seen) == sorted(flat(ids_of(Loader(stream, batch_size=1))))


@pytest.mark.parametrize("shape", ["", "filter pack", "mix weights", "mix weights pack"])
def test_a_resume_at_any_step_gives_the_remaining_batches(folders, processor, small_windows, shape):
    def loader_of(state=None):
        return loaders(shaped(folders["tar"], processor, shape), 2, state, batch_size=4, uneven="pad")[1]

    loader, steps = loader_of(), []
    for _ in range(2):
        steps.append([(ids_of([batch])[0], loader.state_dict()) for batch in loader])
    first, second = ([ids for ids, _ in epoch] for epoch in steps)
    assert first != second
    for done, (_, state) in enumerate(steps[0], start=1):
        assert len(json.dumps(state)) < 6000
        resumed = loader_of(state)
        assert ids_of(resumed) == first[done:]
    assert ids_of(resumed) == second
    twice = loader_of(steps[1][0][1])
    assert ids_of(islice(twice, 1)) + ids_of(loader_of(twice.state_dict())) == second[1:]


def test_a_state_of_version_1_still_resumes(folders, processor):
    saved = json.loads((SAMPLES / "stream-state-v1.json").read_text())
    [_, loader] = loaders(
        shaped(folders["jsonl"], processor, "filter mix pack"), 2, saved["state"], batch_size=1
    )
    assert ids_of(loader) == saved["rest"]


def test_the_order_for_1024_ranks(tmp_path, processor):
    stream = ChatStream(write_shards(tmp_path, [300, 5, 1200, 77, 900]), processor).with_items(
        lambda rows, at: rows.row(at)["id"]
    )
    own = [flat(loader) for loader in loaders(stream, 1024, collate=list)]
    assert sorted(flat(own)) == list(range(2482))
    assert max(map(len, own)) <= 4


def test_four_real_ranks(model, processor, tmp_path):
    folder = write_shards(tmp_path / "data", [50, 3, 70], "tar")
    command = [sys.executable, "-m", stream_job.__name__, model, folder, tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    jobs = [
        subprocess.Popen([*command, str(rank)], env=environment, cwd=Path(__file__).parents[3])
        for rank in range(4)
    ]
    try:
        assert [job.wait(300) for job in jobs] == [0] * 4
    finally:
        for job in jobs:
            job.kill()
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    wanted = {n for n in range(123) if stream_job.keeps({"id": n})}
    for loop in ("whole", "workers"):
        assert set(flat(flat(rank[loop] for rank in ranks))) == wanted
    for rank in ranks:
        assert rank["first"] + rank["rest"] == rank["whole"]
        assert rank["dropped"] == rank["whole"][: len(ranks[0]["dropped"])]
        assert rank["state"] == ranks[0]["state"]
    assert ranks[0]["shared"] == ranks[1]["shared"] != ranks[2]["shared"] == ranks[3]["shared"]
    assert set(flat(ranks[0]["shared"] + ranks[2]["shared"])) == wanted
    alone = stream_job.loader_of(folder, processor)
    alone.load_state_dict(ranks[0]["state"])
    assert sorted(flat(ids_of(alone))) == sorted(wanted - set(flat(flat(rank["first"] for rank in ranks))))


def test_the_shuffle_mixes_shards_and_follows_seed_and_epoch(tmp_path, processor):
    stream = ChatStream(write_shards(tmp_path, [20] * 12), processor, keep=["id"])
    loader = Loader(stream, batch_size=24, shuffle=True)
    first, second = ids_of(loader), ids_of(loader)
    assert len({number // 20 for number in first[0]}) >= 8
    assert first == ids_of(Loader(stream, batch_size=24, shuffle=True, threads=2)) != second
    assert ids_of(Loader(stream, batch_size=24, shuffle=True, seed=1)) not in (first, second)


def test_packed_rows_are_full_and_fit(tmp_path, processor):
    stream = ChatStream(write_shards(tmp_path, [400, 400]), processor).pack(256)
    lengths = [batch["input_ids"].shape[1] for batch in Loader(stream, batch_size=1, shuffle=True)]
    assert max(lengths) <= 256
    assert np.mean(lengths) > 0.97 * 256
    with pytest.raises(LimitError, match=r"part-000\.jsonl:\d+: it has \d+ tokens"):
        list(ChatStream(tmp_path, processor).pack(30))
    with pytest.raises(UsageError, match="packed already"):
        stream.filter(bool)


def test_a_weighted_mix_holds_every_row_in_its_share(folders, processor):
    counts = Counter(flat(ids_of(Loader(shaped(folders["jsonl"], processor, "mix weights"), batch_size=9))))
    assert [counts[n] for n in range(80)] == [1] * 80
    assert {counts[n] for n in range(100, 111)} == {3, 4}


@pytest.mark.parametrize("workers", [0, 2])
def test_torch_and_datasets(processor, workers):
    rows = datasets.Dataset.from_list([text_row(n) for n in range(31)]).to_iterable_dataset(num_shards=3)
    stream = ChatStream(rows.filter(lambda row: row["id"] != 5), processor, keep=["id"], shuffle=True)
    loader = torch.utils.data.DataLoader(
        stream, 4, collate_fn=processor.collator(keep=["id"]), num_workers=workers
    )
    first = flat(ids_of(loader))
    stream.set_epoch(1)
    assert sorted(first) == [n for n in range(31) if n != 5]
    assert flat(ids_of(loader)) != first


@pytest.mark.parametrize("workers", [0, 2])
def test_a_look_by_one_rank_loses_no_row(folders, processor, workers):
    options = {"keep": ["id"], "shuffle": True, "world_size": 2}
    streams = [ChatStream(folders["jsonl"], processor, rank=rank, **options) for rank in range(2)]
    collate = processor.collator(keep=["id"])
    each = [torch.utils.data.DataLoader(own, 2, collate_fn=collate, num_workers=workers) for own in streams]
    next(iter(each[0]))
    first, second = (flat(flat(map(ids_of, each))) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(80))
    assert first != second


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows.take(13),
        lambda rows: rows.skip(13).filter(bool),
        lambda rows: rows.map(lambda _, at: {"id": at}, with_indices=True),
        lambda rows: datasets.interleave_datasets([rows, rows.skip(9)], [0.7, 0.3], seed=0),
        lambda rows: rows.shuffle(seed=1, buffer_size=7),
    ],
)
def test_an_iterable_dataset_gives_the_rows_of_its_own_loop(processor, step):
    rows = step(datasets.Dataset.from_list([text_row(n) for n in range(40)]).to_iterable_dataset(4))
    each = loaders(ChatStream(rows, processor, keep=["id"]), 3)
    assert sorted(flat(flat(map(ids_of, each)))) == sorted(row["id"] for row in rows)
    with pytest.raises(UsageError, match="split by node already"):
        ChatStream(datasets.distributed.split_dataset_by_node(rows, 0, 2), processor)


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl.gz"])
def test_a_mix_without_weights_spreads_small_rows_among_large_ones(tmp_path, processor, suffix):
    row = text_row if suffix == "jsonl.gz" else photo_row
    others = ChatStream(write_shards(tmp_path / "a", [70, 50], suffix, row=row), processor, keep=["id"])
    texts = ChatStream(write_shards(tmp_path / "b", [120], first=1000), processor, keep=["id"])
    ids = [sample["id"] for sample in islice(mix([others, texts]), 80)]
    assert 25 < sum(number < 1000 for number in ids) < 55


def test_rows_with_remote_media_are_planned_side_by_side(web, processor):  # noqa: F811
    write_shards(web.root, [17], row=lambda n: text_row(n) | {"image": f"{n}.png"})
    for number in range(17):
        (web.root / f"{number}.png").write_bytes(picture(number))
    stream = ChatStream(f"{web.url}/part-000.jsonl", processor, keep=["id"], skip_bad=True).pack(300)
    both = threading.Barrier(2, timeout=30)
    web.intercept = lambda handler: handler.path in ("/3.png", "/4.png") and both.wait() < 0
    assert sorted(flat(ids_of(Loader(stream, batch_size=1, threads=1)))) == list(range(17))
    assert not both.broken


@pytest.mark.parametrize("kind", ["http", "hf", "gs", "s3 reads"])
def test_many_shards_share_their_connections(request, web, processor, kind):  # noqa: F811
    remote, ports = remote_of(kind, request), set()
    write_shards(remote.folder, [1] * 40)
    web.intercept = lambda handler: ports.add(handler.client_address[1])
    for data in (remote.uri("part-{000..039}.jsonl"), [remote.uri(f"part-{n:03}.jsonl") for n in range(40)]):
        stream = pickle.loads(pickle.dumps(ChatStream(data, processor, storage_options=remote.options)))
        ports.clear()
        assert len(list(stream)) == 40
        assert len(ports) < 5


def test_a_range_that_names_no_file_is_refused(folders, processor):
    with pytest.raises(UsageError, match="lower number first"):
        ChatStream([folders["jsonl"], folders["tar"] / "part-{004..000}.tar"], processor)


def test_a_stop_iteration_in_a_filter_is_no_end_of_the_data(processor):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ChatStream([text_row(0)], processor).filter(lambda _: next(iter(()))))


@pytest.mark.parametrize("made", [ChatDataset, ChatStream])
def test_a_tar_is_read_to_its_end_in_any_form(tmp_path, processor, made):
    whole, path = FORMATS["tar"]([text_row(n) for n in range(6)]), tmp_path / "d.tar"
    for content in (whole + whole, whole[:2048] + bytes(512) + whole[2560:]):
        path.write_bytes(content)
        with pytest.raises(FormatError, match="bytes follow"):
            list(made(path, processor))
    unsigned = bytearray(whole[:148] + b" " * 8 + whole[156:257] + bytes(8) + whole[265:])
    unsigned[148:155] = b"%06o\0" % sum(unsigned[:512])
    path.write_bytes(unsigned)
    assert len(list(made(path, processor))) == 6


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_shard_that_is_cut_off_is_an_error(folders, processor, tmp_path, suffix):
    shard = shutil.copytree(folders[suffix], tmp_path / "data") / f"part-003.{suffix}"
    content = shard.read_bytes()
    cut = content.index(b"Q60") + 1 if suffix == "csv" else len(content) // 2048 * 1024 or len(content) // 2
    shard.write_bytes(content[:cut])
    with pytest.raises(FormatError, match="part-003"):
        list(ChatStream(shard.parent, processor, skip_bad=suffix != "csv"))


def test_a_shard_that_is_replaced_is_an_error_and_a_copy_is_not(folders, processor, tmp_path):
    folder = shutil.copytree(folders["jsonl"], tmp_path / "data")
    stream = ChatStream(folder, processor, keep=["id"])
    [loader] = loaders(stream, 1)
    first, state = ids_of(islice(loader, 2)), loader.state_dict()
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    [resumed] = loaders(ChatStream(moved, processor, keep=["id"]), 1, state)
    assert sorted(flat(first + ids_of(resumed))) == list(range(80))
    shard = folder / "part-003.jsonl"
    shard.write_bytes(shard.read_bytes().replace(b"Q50", b"R50"))
    for again in (stream, ChatStream(folder, processor, keep=["id"])):
        with pytest.raises(MismatchError, match=r"part-003.*replaced"):
            list(loaders(again, 1, state)[0])
    with pytest.raises(MismatchError, match="other data"):
        loaders(ChatStream(folders["tar"], processor), 1, state)


def test_a_state_is_refused_once_its_filter_is_gone(folders, processor):
    stream = ChatStream(folders["jsonl"], processor, keep=["id"])
    [loader] = loaders(stream.filter(lambda row: row["id"] % 2), 1)
    first, state = ids_of(islice(loader, 2)), loader.state_dict()
    [resumed] = loaders(stream.filter(lambda row: row["id"] % 2), 1, state)
    assert sorted(flat(first + ids_of(resumed))) == list(range(1, 80, 2))
    with pytest.raises(MismatchError, match="other data"):
        loaders(stream, 1, state)


def test_bad_rows_are_errors_or_are_counted(tmp_path, processor):
    write_shards(tmp_path, [6, 6], row=lambda n: text_row(n) | {"image": "gone.png" if n == 8 else None})
    with pytest.raises(LoadstoneError, match=r"part-001\.jsonl:3: .*gone\.png"):
        list(ChatStream(tmp_path, processor))
    stream = ChatStream(tmp_path, processor, skip_bad=True)
    assert [len(list(stream)), len(list(stream)), stream.skipped, stream.problems[0].line] == [11, 11, 1, 3]
    with pytest.raises(FormatError, match="Every row is bad"):
        list(ChatStream([text_row(0) | {"image": "gone.png"}], processor, skip_bad=True))


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_remote_shards_are_fetched_once(slow_s3, processor, tmp_path, suffix):  # noqa: F811
    slow_s3.proxy.delay = 0
    folder = write_shards(tmp_path / "data", [50, 30, 40], suffix, row=photo_row)
    for shard in folder.iterdir():
        slow_s3.put(f"d/{shard.name}", shard.read_bytes())
    size, given = (
        sum(shard.stat().st_size for shard in folder.iterdir()),
        {"storage_options": slow_s3.options},
    )

    def fetched(work):
        slow_s3.proxy.forget()
        work()
        return sum(slow_s3.proxy.sent) / size

    def start():
        return PackedDataset(ChatDataset(slow_s3.uri("d"), processor, **given).split(0.9)[0], max_length=400)

    stream = ChatStream(slow_s3.uri("d"), processor, **given)
    assert 1 <= fetched(lambda: [list(loader) for loader in loaders(stream, 1)]) < 1.02
    assert fetched(lambda: [list(loader) for loader in loaders(stream, 2)]) < 1.1
    assert fetched(lambda: check(slow_s3.uri("d"), processor, workers=1, **given)) < 1.02
    assert fetched(lambda: prepare(slow_s3.uri("d"), processor, tmp_path / "out", workers=1, **given)) < 1.02
    assert fetched(start) < 1.02
    assert fetched(start) < 0.06
    local = PackedDataset(ChatDataset(folder, processor).split(0.9)[0], max_length=400)
    assert_same(start().get_batch([1]), local.get_batch([1]))
    slow_s3.put(f"d/part-001.{suffix}", FORMATS[suffix]([photo_row(999)]))
    assert len(ChatDataset(slow_s3.uri("d"), processor, **given)) == 91


def test_the_cache_tells_files_apart_by_their_query(web, processor):  # noqa: F811
    for shard in write_shards(web.root, [1, 1], row=lambda n: {"question": "?", "answer": str(n)}).iterdir():
        os.utime(shard, (1, 1))
    web.intercept = lambda h: h.path.startswith("/get?") and h.file(web.root / f"part-00{h.path[-1]}.jsonl")
    assert [ChatDataset(f"{web.url}/get?id={n}", processor).row(0)["answer"] for n in (0, 1)] == ["0", "1"]


def test_cached_lengths_follow_the_media_files(web, processor):  # noqa: F811
    write_shards(web.root, [3], row=lambda n: text_row(n) | {"image": f"{n}.png"})
    for number in range(3):
        (web.root / f"{number}.png").write_bytes(picture(number, 56))
    before = ChatDataset(f"{web.url}/part-000.jsonl", processor).lengths
    (web.root / "1.png").write_bytes(picture(1, 112))
    assert (ChatDataset(f"{web.url}/part-000.jsonl", processor).lengths - before).tolist() == [0, 12, 0]


def test_a_device_gets_any_batch_with_finished_pixels(model, processor):
    rows, raw = [photo_row(n) for n in range(4)], Processor.from_pretrained(model, pixel_dtype="uint8")
    for made in (ChatDataset, ChatStream, lambda *given: ChatStream(*given).pack(200)):
        ours = Loader(made(rows, raw), batch_size=2, device="cpu", threads=1)
        for batch, expected in zip(
            ours, Loader(made(rows, processor), batch_size=2, framework="torch"), strict=True
        ):
            assert_same(batch, expected)
    moved = next(iter(Loader(ChatStream(rows, processor).pack(200), batch_size=1, device="meta")))
    assert (moved["pixel_values"].device.type, moved["use_cache"]) == ("meta", False)
    with pytest.raises(UsageError, match="cannot be used"):
        Loader(rows, batch_size=1, device="nowhere")

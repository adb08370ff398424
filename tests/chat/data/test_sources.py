"""The same rows give the same samples, wherever they live."""

import csv
import gzip
import io
import json
import pickle
import tarfile
import tempfile
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from loadstone import ChatDataset, PreparedDataset
from loadstone.chat.data import check, prepare
from loadstone.errors import FormatError, MismatchError, MissingFileError, UsageError
from loadstone.io.locations import Location
from loadstone.rows import parquet_files, parquet_pages
from tests.chat.data.support import assert_same, llava_row, turns, write_image, write_rows, write_video
from tests.io.stores import no_cloud, remote, s3_endpoint, web  # noqa: F401

ANSWERS = ['A "van", red.', "货车;\nzwei", "007", "NA"]
ROWS = [{"question": f"What is {n}?", "answer": a, "image": f"{n}.png"} for n, a in enumerate(ANSWERS)]


@pytest.fixture
def folder(tmp_path):
    for number in range(len(ROWS)):
        write_image(tmp_path / f"{number}.png", seed=number)
    return tmp_path


@pytest.fixture
def expected(folder, processor):
    return list(ChatDataset(ROWS, processor, media_root=folder))


def embedded(folder):
    return [row | {"image": {"bytes": (folder / row["image"]).read_bytes(), "path": None}} for row in ROWS]


def as_csv(rows=ROWS, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in files:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_arrow(path, rows, new, **options):
    table = pa.Table.from_pylist(rows)
    if new is pa.ipc.new_stream and options:
        table = table.set_column(0, "question", table["question"].dictionary_encode())
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def hub_dataset(folder):
    return datasets.Dataset.from_list(embedded(folder)).cast_column("image", datasets.Image())


def saved(folder):
    hub_dataset(folder).save_to_disk(folder / "saved", num_shards=2)
    write(folder / "saved" / "cache-1.arrow", (folder / "saved" / "data-00000-of-00002.arrow").read_bytes())
    return folder / "saved"


def spread(folder):
    for at, (name, row) in enumerate(
        zip(["a/1.jsonl", "a/b/2.JSONL", "c.json", "d.ndjson"], ROWS, strict=True)
    ):
        write(folder / "data" / name, json.dumps(row | {"image": str(folder / f"{at}.png")}))
    write(folder / "data/.cache/x.jsonl", "{}")
    write(folder / "data/README.md", "# Data")
    return folder / "data"


def image_folder(folder):
    write_rows(
        folder / "metadata.jsonl",
        [{"file_name": r["image"], "messages": turns(r["question"], r["answer"])} for r in ROWS],
    )
    return folder


def shards(folder, named):
    for shard in range(2):
        files = []
        for n in (2 * shard, 2 * shard + 1):
            row = {"messages": turns(ROWS[n]["question"], ANSWERS[n])} | (
                {"images": [f"s{n}.png"]} if named else {}
            )
            files += [(f"d/._s{n}.png", b"x"), (f"d/s{n}.json", json.dumps(row).encode())]
            files.append((f"d/s{n}.png", (folder / f"{n}.png").read_bytes()))
        write_tar(folder / f"shard-0{shard}.tar", files)
    return folder / "shard-{00..01}.tar" if named else folder


def archived(folder, kind, spelled):
    files = [(f"./in/{row['image']}", (folder / row["image"]).read_bytes()) for row in ROWS]
    if kind == "tar":
        write_tar(folder / "media.tar", files)
    else:
        with zipfile.ZipFile(folder / "media.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files:
                archive.writestr(name, content)
    return write_rows(folder / "a.jsonl", [row | {"image": spelled.format(row["image"])} for row in ROWS])


def parquet(folder, **options):
    pq.write_table(pa.Table.from_pylist(embedded(folder)), folder / "a.parquet", **options)
    return folder / "a.parquet"


SOURCES = {
    "dicts of PIL images": lambda f: [row | {"image": Image.open(f / row["image"])} for row in ROWS],
    "a Dataset": hub_dataset,
    "a Dataset's view": lambda f: (
        hub_dataset(f).select([3, 2, 1, 0]).select([3, 2, 1, 0]).with_format("torch")
    ),
    "a Dataset's transform": lambda f: (
        hub_dataset(f)
        .rename_column("answer", "x")
        .with_transform(
            lambda batch: {"question": batch["question"], "answer": batch["x"], "image": batch["image"]}
        )
    ),
    "a Dataset and a list": lambda f: [hub_dataset(f).select([0, 1]), embedded(f)[2:]],
    "a DataFrame": lambda f: pa.Table.from_pylist(embedded(f)).to_pandas(),
    "save_to_disk": saved,
    "its files": lambda f: saved(f) / "data-*.arrow",
    "an Arrow file": lambda f: write_arrow(f / "a", embedded(f), pa.ipc.new_file, compression="lz4"),
    "an Arrow stream": lambda f: write_arrow(f / "a", embedded(f), pa.ipc.new_stream),
    "with a dictionary": lambda f: write_arrow(f / "a", embedded(f), pa.ipc.new_stream, compression="zstd"),
    "Parquet": lambda f: parquet(f, row_group_size=3),
    "delta Parquet": lambda f: parquet(
        f, row_group_size=3, use_dictionary=False, column_encoding={"image.bytes": "DELTA_BYTE_ARRAY"}
    ),
    "a folder": spread,
    "a recursive pattern": lambda f: spread(f) / "**" / "*.*[jJ][sS][oO][nN]*",
    "an image folder": image_folder,
    "WebDataset": lambda f: shards(f, named=False),
    "WebDataset with names": lambda f: shards(f, named=True),
    "a zip of media": lambda f: archived(f, "zip", "media.zip/in/{}"),
    "a tar of media": lambda f: archived(f, "tar", "media.tar::in/{}"),
    "a chained URL": lambda f: archived(f, "zip", "zip://in/{}::media.zip"),
    "CSV": lambda f: write(f / "a.csv", as_csv()),
    "typed CSV": lambda f: write(
        f / "a.csv",
        "question, answer, image\n"
        + "".join('{question}, "{0}", {image}\r'.format(r["answer"].replace('"', '""'), **r) for r in ROWS),
    ),
    "CSV of Excel": lambda f: write(
        f / "a.CSV", ("sep=;\r\n" + as_csv(delimiter=";") + ";;\r\n").encode("utf-8-sig")
    ),
    "Unicode text": lambda f: write(
        f / "a.txt", as_csv(delimiter="\t").replace("\n", "\r\n").replace("\r\r", "\r").encode("utf-16")
    ),
    "a title and other case": lambda f: write(
        f / "a.csv", "Export, May\n\n" + as_csv().replace("question,", " Question ,")
    ),
    "joined and gzipped": lambda f: write(
        f / "a.tsv.gz",
        gzip.compress((as_csv(ROWS[:2], delimiter="\t") + as_csv(ROWS[2:], delimiter="\t")).encode()),
    ),
    "CSV of pandas": lambda f: write(
        f / "a.csv",
        as_csv(
            [{"": 0, "messages": turns(r["question"], r["answer"]), "images": [r["image"]]} for r in ROWS]
        ),
    ),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_every_source_gives_the_same_samples(make, folder, processor, expected):
    data = make(folder)
    dataset = ChatDataset(data, processor)
    assert len(dataset) == len(expected)
    for index in (3, 0, 2, 1):
        assert_same(dataset[index], expected[index])
    report = check(data, processor, workers=1)
    assert (report.rows, report.problems) == (4, [])
    assert ChatDataset(data, processor).fingerprint == dataset.fingerprint


def test_rows_in_memory_and_in_place_reach_workers(folder, processor, expected):
    data = [
        hub_dataset(folder),
        parquet(folder),
        SOURCES["dicts of PIL images"](folder),
        shards(folder, True),
    ]
    prepare(data, processor, folder / "out", shard_rows=4, workers=2)
    for dataset in (
        PreparedDataset(folder / "out", processor),
        pickle.loads(pickle.dumps(ChatDataset(data, processor))),
    ):
        for sample, wanted in zip(dataset, expected * 4, strict=True):
            assert_same(sample, wanted)


def test_sources_behind_a_uri(remote, folder, processor, expected):  # noqa: F811
    shards(folder, named=True)
    files = [parquet(folder), SOURCES["an Arrow stream"](folder), archived(folder, "zip", "media.zip/in/{}")]
    for path in (
        *files,
        SOURCES["CSV"](folder),
        folder / "media.zip",
        *folder.glob("*.png"),
        *folder.glob("*.tar"),
    ):
        remote.put(path.name, path.read_bytes())
    names = ["a.parquet", "a", "a.jsonl", "a.csv", "shard-{00..01}.tar"]
    if not remote.base.startswith("http"):  # a web server lists no folders
        names += ["shard-*.tar", "**/*.parquet"]
    dataset = ChatDataset([remote.uri(name) for name in names], processor, storage_options=remote.options)
    for sample, wanted in zip(pickle.loads(pickle.dumps(dataset)), expected * len(names), strict=True):
        assert_same(sample, wanted)


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize(("version", "dictionary"), [("1.0", True), ("1.0", False), ("2.0", False)])
def test_one_image_of_a_row_group_is_read_alone(
    tmp_path, processor, monkeypatch, compression, version, dictionary
):
    random = np.random.default_rng(0)
    # A shared header and a run of zeros give the compressor something to copy.
    images = [b"head" * 99 + random.bytes(random.integers(100, 90_000)) + bytes(700) for _ in range(40)]
    rows = [
        {"messages": turns("What?"), "images": [{"bytes": image}] * (n % 3)} for n, image in enumerate(images)
    ]
    options = {"compression": compression, "data_page_version": version, "use_dictionary": dictionary}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a", **options)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    dataset, reads, read = ChatDataset(tmp_path / "a", processor), [], Location.read_range
    monkeypatch.setattr(Location, "read_range", lambda *where: reads.append(where[2]) or read(*where))
    monkeypatch.delattr(parquet_files, "_row_group")
    for n in random.permutation(40):
        content = dataset.chat(n)["messages"][0]["content"]
        assert [part["image"] for part in content[:-1] if n % 3] == [images[n]] * (n % 3)
    if compression in ("none", "snappy"):
        assert max(reads) < 92_000 + 2 * 65_536
        assert len(pickle.dumps(dataset)) - len(pickle.dumps(processor)) < 20_000
    assert not list((tmp_path / "tmp").iterdir())


def test_a_snappy_copy_across_blocks_leaves_no_restart():
    literal = bytes([61 << 2, 0xFF, 0xFF]) + bytes(65_536)
    copy = bytes([3 << 2 | 2, 9, 0])
    assert parquet_pages._snappy_restarts(b"\x80\x80\x08" + literal * 2, 131_072)[1] == (65_542, 65_536)
    assert len(parquet_pages._snappy_restarts(b"\x84\x80\x04" + literal + copy, 65_540)) == 2


@pytest.mark.parametrize("name", ["Parquet", "an Arrow stream", "WebDataset"])
def test_a_file_that_is_cut_or_replaced_is_not_misread(name, folder, processor):
    data = SOURCES[name](folder)
    path = data / "shard-00.tar" if data.is_dir() else data
    dataset, whole = ChatDataset(path, processor), path.read_bytes()
    with tarfile.open(path) if data.is_dir() else io.BytesIO() as tar:
        cuts = [len(whole) // 2, *(member.offset for member in list(tar)[3:])]
    for cut in cuts:
        path.write_bytes(whole[:cut])
        with pytest.raises(FormatError, match="cut off"):
            ChatDataset(path, processor)
    with pytest.raises(MismatchError, match="has changed"):
        dataset[0]


def test_a_video_column_and_a_folder_of_frames(tmp_path, processor):
    clip = write_video(tmp_path / "a.mp4")
    row = {"messages": turns("What moves?")}
    table = datasets.Dataset.from_list([row | {"video": {"bytes": clip.read_bytes(), "path": None}}])
    table = table.cast_column("video", datasets.Video())
    expected = ChatDataset([row | {"video": clip}], processor)[0]
    assert_same(ChatDataset(table, processor)[0], expected)
    assert_same(processor.collator()([table[0]]), processor.collate([expected]))

    frames = [write_image(tmp_path / "frames" / f"f{number}.png", seed=number) for number in (1, 2, 10)]
    write_tar(tmp_path / "all.tar", [(f"frames/{frame.name}", frame.read_bytes()) for frame in frames])
    expected = ChatDataset([row | {"video": {"path": frames, "fps": 1}}], processor)[0]
    for root in (tmp_path, tmp_path / "all.tar"):
        dataset = ChatDataset(
            [row | {"video": {"path": "frames", "fps": 1}}], processor, media_root=root, confine_media=True
        )
        assert_same(dataset[0], expected)
    named = ChatDataset([row | {"videos": ["frames"]}], processor, media_root=tmp_path).chat(0)
    assert named["messages"][0]["content"][0]["video"] == list(map(str, frames))


def test_a_webdataset_drops_no_file(folder, processor):
    image = (folder / "0.png").read_bytes()
    files = [
        ("a.txt", b"A van.\n"),
        ("a.png", image),
        ("b.txt", b"B"),
        ("b.png", image),
        ("b.mask.png", image[:99]),
    ]
    report = check(write_tar(folder / "a.tar", files), processor, columns={"text": "response"})
    assert [(p.line, p.cause, "mask.png" in p.message) for p in report.problems] == [
        (2, "unread value", True)
    ]
    with pytest.raises(FormatError, match="sort=name"):
        check(write_tar(folder / "a.tar", [*files[1:], files[0]]), processor)
    packed = write(folder / "a.tgz", gzip.compress(write_tar(folder / "a.tar", files[:4]).read_bytes()))
    assert len(ChatDataset(packed, processor, columns={"text": "response"})) == 2


def test_bad_csv_rows_are_named_by_line(folder, processor):
    lines = [
        b"question,answer,image",
        b'"Two\nlines",A,0.png',
        b"One, two,B,0.png",
        b"Caf\xe9,C,0.png",
        b"Cut,D",
    ]
    problems = check(write(folder / "a.csv", b"\n".join(lines)), processor).problems
    assert [(p.line, p.message[:19]) for p in problems] == [
        (4, "the row has 4 cells"),
        (5, "the row is not UTF-"),
        (6, "the row has 2 cells"),
    ]
    for content, cause in [
        ('question,answer\nA,"open\nB,C\n', "a.csv:2: the quotes"),
        ("question,answer,Answer\n", "two columns"),
    ]:
        with pytest.raises(FormatError, match=cause):
            check(write(folder / "a.csv", content), processor)


def test_what_is_not_one_dataset_is_refused(folder, processor):
    table = hub_dataset(folder)
    for data, cause in [
        (datasets.DatasetDict(train=table), "Choose one split"),
        (table.to_iterable_dataset(), "not streamed"),
    ]:
        with pytest.raises(UsageError, match=cause):
            ChatDataset(data, processor)
    with pytest.raises(MissingFileError, match=r"needs a metadata\.jsonl"):
        ChatDataset(folder, processor)
    for name in ("train-0.jsonl", "test-0.jsonl"):
        write_rows(folder / name, ROWS)
    with pytest.raises(UsageError, match="several splits"):
        ChatDataset(folder, processor)
    archived(folder, "zip", "")
    [problem] = check([llava_row("media.zip/gone.png")], processor, media_root=folder).problems
    assert (problem.cause, "such as in/0.png" in problem.message) == ("missing file", True)

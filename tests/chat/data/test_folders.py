"""Which files of a folder are rows, and files whose rows are easy to misread."""

import csv
import io
import json

import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadstone import ChatDataset, ChatStream, Limits
from loadstone.errors import FormatError, LoadstoneError, MissingFileError, UsageError
from loadstone.io.locations import Location
from loadstone.rows import scanning
from loadstone.rows.formats import open_file
from loadstone.rows.row_file import Hints
from loadstone.rows.spool import Spool
from tests.chat.data.shards import FORMATS, as_lines, text_row
from tests.chat.data.support import turns


def write(folder, names):
    """Two rows in each file."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        encode = next(
            (FORMATS[suffix] for suffix in FORMATS if name.endswith(f".{suffix}")), lambda rows: b""
        )
        (folder / name).write_bytes(encode([text_row(2 * number), text_row(2 * number + 1)]))
    return folder


@pytest.mark.parametrize("opened", [ChatDataset, ChatStream])
@pytest.mark.parametrize(
    "names",
    [
        "data.jsonl test.jsonl",
        "train.csv holdout.csv",
        "a/TrainSet.json a/held-out.json",
        "split=train/0.parquet split=valid/0.parquet",
    ],
)
def test_a_folder_of_several_splits_is_refused(processor, tmp_path, opened, names):
    with pytest.raises(UsageError, match="several splits"):
        opened(write(tmp_path / "d", names.split()), processor)
    assert len(list(opened([tmp_path / "d" / name for name in names.split()], processor))) == 4


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("train-00000-of-00003.parquet train-00002-of-00003.parquet", "train-00001-of-00003"),
        ("x-00000-of-00003.jsonl x-00001-of-00003.jsonl", "x-00002-of-00003"),
        ("000.tar 001.tar 003.tar", "002.tar"),
    ],
)
def test_a_missing_shard_is_named(processor, tmp_path, names, missing):
    folder = write(tmp_path / "d", names.split())
    for data in (folder, folder / "*"):
        with pytest.raises(MissingFileError, match=missing):
            ChatDataset(data, processor)
    assert len(ChatDataset([folder / name for name in names.split()[:2]], processor)) == 4


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("part-0.parquet _temporary/0/part-0.parquet _SUCCESS", 2),
        ("0.tar 1.tar.gz", 4),
        ("2019.jsonl 2021.jsonl contest.jsonl latest.jsonl", 8),
    ],
)
def test_an_ordinary_folder_gives_its_rows(processor, tmp_path, names, rows):
    assert len(ChatDataset(write(tmp_path / "d", names.split()), processor)) == rows


def test_a_delta_table_gives_the_files_that_its_log_counts(processor, tmp_path):
    (write(tmp_path, ["old.parquet", "new.parquet"]) / "_delta_log").mkdir()
    logs = [
        [{"add": {"path": "old.parquet"}}],
        [{"remove": {"path": "old.parquet"}}, {"add": {"path": "new.parquet"}}],
    ]
    for number, entries in enumerate(logs):
        (tmp_path / "_delta_log" / f"{number:020}.json").write_bytes(as_lines(entries))
    assert [sample["id"] for sample in ChatDataset(tmp_path, processor, keep=["id"])] == [2, 3]


def test_a_csv_row_is_never_taken_for_the_header(processor, tmp_path):
    (path := tmp_path / "a.csv").write_text("word,opposite\nup,down\nleft,right\ninput,output\nhot,cold\n")
    with pytest.raises(LoadstoneError, match="word"):
        ChatDataset(path, processor)
    assert len(ChatDataset(path, processor, columns={"word": "prompt", "opposite": "response"})) == 4


def test_lists_of_turns_and_zstd(processor, tmp_path):
    chats = [turns(f"Q{n}?") for n in range(3)]
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(as_lines(chats)))
    (tmp_path / "b.json").write_text(json.dumps(chats, indent=1))
    for data in (tmp_path / "a.jsonl.zst", tmp_path / "b.json", chats):
        dataset = ChatDataset(data, processor)
        assert [dataset.chat(at)["messages"] for at in range(len(dataset))] == chats
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(as_lines(chats))[:-4])
    with pytest.raises(FormatError):
        ChatDataset(tmp_path / "a.jsonl.zst", processor)


CELLS = st.text('ab1 ,"\n\r\u3000é', max_size=5) | st.sampled_from(["question", "Answer", ""])


def outcome(work):
    try:
        return work()
    except FormatError as error:
        return str(error)


@settings(max_examples=150, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=9),
    kind=st.sampled_from(["csv", "unquoted", "json", "indented", "jsonl"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    block=st.sampled_from([40, 100, 10_000]),
)
def test_an_index_has_the_rows_that_are_read_in_order(tmp_path, monkeypatch, rows, kind, newline, block):
    monkeypatch.setattr(scanning, "_BLOCK", block)
    text, table = io.StringIO(), [["question", "answer"], *rows]
    if kind == "csv":
        csv.writer(text, lineterminator=newline).writerows(table)
    elif kind == "unquoted":
        text.write(newline.join(map(",".join, table)))
    elif kind == "jsonl":
        text.write(newline.join(json.dumps({"a": one}) + other.strip('ab1",é') for one, other in rows))
    else:
        nested = [{"a": one, "b": [{"a": other}] * len(one)} for one, other in rows]
        text.write(json.dumps(nested, indent=1 if kind == "indented" else None).replace("\n", newline))
    (path := tmp_path / f"a.{'json' if kind in ('json', 'indented', 'jsonl') else 'csv'}").write_bytes(
        text.getvalue().encode()
    )
    file, spool = (
        open_file(Location.of(path), Limits(), Hints(frozenset(table[0]), frozenset(), str)),
        Spool(),
    )

    def indexed():
        entries = (entry for run in file.index(spool) for entry in run.entries)
        return [
            (line, at, file.load(line, (int(offset), int(size)), spool)) for line, at, offset, size in entries
        ]

    assert outcome(indexed) == outcome(lambda: [span[:3] for span in file.spans()])


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_one_passage_among_many_rows_is_found_at_the_start(processor, tmp_path, suffix):
    rows = [
        text_row(n) | {"id": "the ferry leaves the north pier at nine" if n == 4321 else "x"}
        for n in range(5000)
    ]
    (tmp_path / "a").write_bytes(FORMATS[suffix](rows))
    with pytest.raises(LoadstoneError, match="the ferry"):
        ChatDataset(tmp_path / "a", processor)
    dataset = ChatDataset(tmp_path / "a", processor, keep=["id"])
    assert [dataset.row(at) for at in (0, 2047, 4321, 4999)] == [rows[at] for at in (0, 2047, 4321, 4999)]

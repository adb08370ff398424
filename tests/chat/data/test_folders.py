"""Which files of a folder are rows, and files whose rows are easy to misread."""

import json

import pytest
import zstandard

from loadstone import ChatDataset, ChatStream
from loadstone.errors import FormatError, LoadstoneError, MissingFileError, UsageError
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
    for given in (folder, folder / "*"):
        with pytest.raises(MissingFileError, match=missing):
            ChatDataset(given, processor)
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

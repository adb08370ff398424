"""Data files as people save them, and where their media are found."""

import codecs
import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone import ChatDataset, Limits, Processor
from loadstone.chat.data import check
from loadstone.errors import FormatError, LimitError, MissingFileError, UsageError
from loadstone.rows.json_files import split_rows
from tests.chat.data.support import assert_same, llava_row, turns, write_image, write_rows

ROWS = [llava_row("pictures/a.png", answer=answer) for answer in ('Un "café" ]}.', "货车\u2028🚐", "C:\\")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def parquet_of(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue().to_pybytes()


SAVED = {
    "no final newline": LINES.rstrip().encode(),
    "bom": LINES.encode("utf-8-sig"),
    "joined with boms": b"".join(codecs.BOM_UTF8 + line for line in LINES.encode().splitlines(keepends=True)),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + LINES.replace("\n", "\n\t\n\n")).encode(),
    "commas after rows": LINES.replace("\n", ",\n").encode(),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": LINES.encode("utf-16-be"),
    "gzip": gzip.compress(LINES.encode()),
    "windows paths": LINES.replace("pictures/", "pictures\\\\").encode(),
    "array": ARRAY.encode(),
    "array on one line": json.dumps(ROWS).encode(),
    "array with a bom and crlf": ARRAY.replace("\n", "\r\n").encode("utf-8-sig"),
    "array in utf-16": ARRAY.encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "null and extra keys": json.dumps(
        [{"id": 1, "video": None, "messages": None, **r} for r in ROWS]
    ).encode(),
    "parquet": parquet_of([{**row, "id": 1} for row in ROWS], row_group_size=2),
}


@pytest.fixture
def folder(tmp_path):
    write_image(tmp_path / "pictures" / "a.png")
    return tmp_path


def chats_of(data, processor, **options):
    dataset = ChatDataset(data, processor, **options)
    return [dataset.chat(index) for index in range(len(dataset))]


def problems_of(data, processor, **options):
    return [(problem.line, problem.cause) for problem in check(data, processor, **options).problems]


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_saved_equals_the_clean_one(folder, processor, content):
    (folder / "saved.TXT").write_bytes(content)
    clean = write_rows(folder / "clean.jsonl", ROWS)
    assert chats_of(folder / "saved.TXT", processor) == chats_of(clean, processor)
    assert check(folder / "saved.TXT", processor) == check(clean, processor)


def test_a_pattern_skips_hidden_files(folder, processor):
    for name in ("a.jsonl", ".old.jsonl"):
        write_rows(folder / name, ROWS)
    assert len(ChatDataset(folder / "*.jsonl", processor)) == len(ROWS)


def test_renamed_roles_in_another_case_and_a_renamed_kto_column(folder, processor):
    entry = {
        "file_name": "a",
        "columns": {"messages": "talk", "kto_tag": "good"},
        "tags": {"user_tag": "asker"},
    }
    (folder / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    talk = [{"from": "Asker", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (folder / "a").write_bytes(parquet_of([{"talk": talk, "good": good} for good in (True, False)]))
    assert problems_of(folder / "a", processor) == [(2, "unread value")]


JSON = st.recursive(
    st.none() | st.integers() | st.text('"\\[]{},é \n', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\]}', max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=4), st.integers(1, 9), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_rows_and_lines_do_not_depend_on_the_chunks(values, size, newline, as_array):
    rows = values if as_array else [{"k": value} for value in values]
    text = json.dumps(rows, indent=1) if as_array else "\n\n".join(map(json.dumps, rows))
    content = codecs.BOM_UTF8 + text.replace("\n", newline).encode()
    chunks = (content[at : at + size] for at in range(0, len(content), size))
    spans = list(split_rows(chunks, "arrays" if as_array else "lines", "x", 10_000))
    assert [json.loads(span.content) for span in spans] == rows
    for span in spans:
        assert content[span.offset :].startswith(span.content)
        assert span.line == content[: span.offset].count(b"\n") + 1


def test_a_bad_row_spoils_no_other(folder, processor):
    good = json.dumps(ROWS[0]).encode()
    deep = b"[" * 100_000 + b"]" * 100_000
    (folder / "a.jsonl").write_bytes(
        b"\n".join([b"oops", good, b"", b'{"a": "\xe9"}', deep, good, good[:20]])
    )
    assert problems_of(folder / "a.jsonl", processor) == [(line, "bad row") for line in (1, 4, 5, 7)]
    (folder / "a.json").write_bytes(b"[\n" + b",\n".join([good, b"null", b'{"a": 1,}', good]) + b"\n]")
    assert problems_of(folder / "a.json", processor) == [(3, "bad row"), (4, "bad row")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n\n", "no rows"),
        (b"[]", "no rows"),
        (ARRAY.encode()[:-30], "cut off"),
        (ARRAY.encode()[:-1], "cut off"),
        (LINES.encode("utf-16")[:-1], "cut off"),
        (gzip.compress(LINES.encode())[:-20], "cut off"),
        (parquet_of(ROWS)[:-20], "cut off"),
        (parquet_of([{"caption": "x"}]), "its keys: caption"),
        (parquet_of([{"image": "a.png", "ask": "x"}]), "its keys: image, ask.*NAME=prompt"),
        (b"picture,ask\na.png,What?\n", "its keys: picture, ask.*NAME=prompt"),
        (b"Once upon a time\n", "starts with 'Once upon"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "zip file"),
    ],
)
def test_an_unusable_file_names_its_cause(tmp_path, processor, content, cause):
    (tmp_path / "train.json").write_bytes(content)
    for use in (check, ChatDataset):
        with pytest.raises(FormatError, match=rf"train\.json.*{cause}"):
            use(tmp_path / "train.json", processor)


@pytest.mark.parametrize(
    "content", [LINES.encode(), ARRAY.encode(), parquet_of(ROWS)], ids=["lines", "array", "parquet"]
)
def test_a_row_past_the_limit_is_refused(tmp_path, model, content):
    (tmp_path / "big").write_bytes(content)
    with pytest.raises(LimitError, match="max_row_bytes"):
        ChatDataset(tmp_path / "big", Processor.from_pretrained(model, limits=Limits(max_row_bytes=50)))


def test_several_files_and_patterns(folder, processor):
    write_rows(folder / "part-0.data", ROWS[:1])
    (folder / "part-1.data").write_bytes(parquet_of(ROWS[1:]))
    expected = chats_of(write_rows(folder / "all.jsonl", ROWS), processor)
    assert chats_of([folder / "part-0.data", folder / "part-1.data"], processor) == expected
    assert chats_of(folder / "part-*.data", processor) == expected
    assert chats_of((folder / "all.jsonl").as_uri(), processor) == expected
    assert chats_of(folder, processor) == expected  # the parts have no suffix of a data file
    with pytest.raises(MissingFileError, match="no such file"):
        ChatDataset(folder / "gone.jsonl", processor)
    with pytest.raises(UsageError, match=r"^nothing://host/a: pyarrow cannot") as refusal:
        ChatDataset("nothing://me:secret@host/a?key=secret", processor)
    assert "secret" not in str(refusal.value)


def test_parquet_from_hugging_face_with_embedded_images(folder, processor):
    import datasets

    path = folder / "pictures" / "a.png"
    question = {"type": "text", "text": "What is it?"}
    expected = processor(turns([{"type": "image", "image": path}, question]), train=True)
    row = {"messages": turns([{"type": "image"}, question], [{"type": "text", "text": "A van."}])}
    table = datasets.Dataset.from_list(
        [{**row, "images": [{"bytes": path.read_bytes(), "path": "gone.png"}]}]
    )
    table.cast_column("images", datasets.List(datasets.Image())).to_parquet(folder / "hub.parquet")
    assert_same(ChatDataset(folder / "hub.parquet", processor)[0], expected)


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="this pyarrow has no JSON type")
def test_parquet_with_turns_of_the_json_type(folder, processor):
    column = pa.array([json.dumps(turn) for turn in turns("Hi")], pa.json_())
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], column)}), folder / "a.parquet")
    assert chats_of(folder / "a.parquet", processor) == [{"messages": turns("Hi")}]


def test_llama_factory_maps_columns_and_roles(folder, processor):
    entry = {
        "file_name": "own.json",
        "formatting": "sharegpt",
        "columns": {"messages": "dialog", "images": "photos"},
        "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"},
    }
    (folder / "dataset_info.json").write_text(json.dumps({"own": entry, "other": {"hf_hub_url": "x"}}))
    dialog = [{"who": "me", "said": "<image>What is it?"}, {"who": "it", "said": "A van."}]
    write_rows(folder / "own.json", [{"dialog": dialog, "photos": ["pictures/a.png"]}])
    clean = write_rows(folder / "clean.jsonl", [llava_row("pictures/a.png")])
    assert chats_of(folder / "own.json", processor) == chats_of(clean, processor)


def test_media_root_replaces_the_folder_of_the_file(folder, processor):
    data = write_rows(folder / "a.jsonl", [llava_row("a.png")])
    assert problems_of(data, processor) == [(1, "missing file")]
    assert problems_of(data, processor, media_root=folder / "pictures") == []
    with pytest.raises(MissingFileError, match="media root"):
        check(data, processor, media_root=folder / "gone")


@pytest.mark.skipif(os.name == "nt", reason="making a link needs a privilege")
def test_media_can_be_confined(folder, processor):
    root, outside = folder / "pictures", write_image(folder / "pictures-2" / "b.png")
    (root / "link.png").symlink_to(outside)
    ways_out = ["../pictures-2/b.png", "..\\pictures-2\\b.png", str(outside), outside.as_uri(), "link.png"]
    frames = {"messages": turns("<video>"), "videos": [["a.png", "link.png"]]}
    data = write_rows(root / "a.jsonl", [*map(llava_row, ["a.png", str(root / "a.png"), *ways_out]), frames])
    assert problems_of(data, processor) == []
    assert problems_of(data, processor, confine_media=True) == [
        (n, "outside the media root") for n in range(3, 9)
    ]


def test_a_row_cannot_choose_a_server_or_an_impossible_name(folder, processor):
    names = ["http://127.0.0.1:1/a.png", "nothing://127.0.0.1/a.png", "a\0.png", "\ud800.png"]
    (folder / "a.json").write_text(json.dumps([llava_row(name) for name in names]))
    causes = [cause for _, cause in problems_of(folder / "a.json", processor, confine_media=True)]
    assert causes == ["outside the media root"] * 2 + ["bad row"] * 2

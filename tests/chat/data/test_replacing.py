"""Prepared data that is replaced, or that older rules made."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loadstone import ChatDataset, PreparedDataset
from loadstone.chat.data import prepare
from loadstone.errors import FormatError, MismatchError
from loadstone.io.locations import Location
from tests.chat.data.shards import picture, text_row
from tests.chat.data.support import assert_same, files_of, turns, write_rows
from tests.released.cases import SAMPLES, processor_of


def answers(folder, processor):
    return [processor.decode(sample["labels"]) for sample in PreparedDataset(folder, processor)]


def rows(answer, count):
    return [text_row(n) | {"answer": answer, "image": picture(n + count)} for n in range(count)]


@pytest.mark.parametrize("store", ["pixels", "source"])
def test_the_folder_is_whole_wherever_a_replacement_stops(processor, tmp_path, monkeypatch, store):
    options, left = {"store": store, "shard_rows": 2, "workers": 1}, [0]
    for name, count in (("old", 5), ("new", 3)):
        prepare(rows(name, count), processor, tmp_path / name, **options)
    whole = [answers(tmp_path / name, processor) for name in ("old", "new")]

    def stopping(method):
        def call(*arguments, **keywords):
            left[0] -= 1
            if not left[0]:
                raise KeyboardInterrupt
            return method(*arguments, **keywords)

        return call

    for name in ("write", "create", "move", "remove_all"):
        monkeypatch.setattr(Location, name, stopping(getattr(Location, name)))
    for step in range(1, 99):
        folder, left[0] = shutil.copytree(tmp_path / "old", tmp_path / f"{step}"), step
        try:
            prepare(rows("new", 3), processor, folder, force=True, **options)
            break
        except KeyboardInterrupt:
            assert answers(folder, processor) in whole
        prepare(rows("new", 3), processor, folder, force=True, **options)
        assert files_of(folder) == files_of(tmp_path / "new")
    assert 10 < step < 98


def test_a_bad_first_row_leaves_the_old_result(processor, tmp_path):
    prepare(rows("old", 2), processor, tmp_path)
    before = answers(tmp_path, processor)
    with pytest.raises(FormatError, match="gone"):
        prepare([text_row(0) | {"image": "gone.png"}], processor, tmp_path, force=True)
    assert answers(tmp_path, processor) == before
    assert prepare(rows("old", 2), processor, tmp_path).reused_rows == 2


def test_a_folder_of_older_rules_is_redone_from_the_same_rows(processor, tmp_path):
    chat = [*turns("Sum?", "Five."), *turns("Sure?", "Four.")]
    prepare([{"messages": chat}], processor, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["recipe"]["rules"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 1}))
    with pytest.raises(MismatchError, match="--force"):
        prepare([{"messages": chat[:2]}], processor, tmp_path)
    assert "Five." in answers(tmp_path, processor)[0]
    chat[1]["train"] = False  # as if the older rules had not heeded it
    assert prepare([{"messages": chat}], processor, tmp_path).reused_rows == 0
    assert_same(PreparedDataset(tmp_path, processor)[0], ChatDataset([{"messages": chat}], processor)[0])


def test_a_folder_that_shows_wrongly_chosen_frames_is_refused(tmp_path):
    folder = shutil.copytree(SAMPLES / "prepared" / "tarsier", tmp_path / "old")
    table = pq.read_table(shard := folder / "shards" / "000000.parquet")
    sampled = [text.replace("[true,3,", "[true,16,") for text in table["description"].to_pylist()]
    pq.write_table(table.set_column(5, "description", pa.array(sampled)), shard)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["shards"][0]["bytes"] = shard.stat().st_size
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(MismatchError, match="other frames"):
        PreparedDataset(folder, processor_of("tarsier"))


def test_a_change_in_any_column_that_is_read_is_noticed(processor, tmp_path):
    def write(answer):
        empty = dict.fromkeys(("messages", "question", "answer"))
        table = [empty | {"messages": turns("Hi")}, empty | {"question": "Which?", "answer": answer}]
        pq.write_table(pa.Table.from_pylist(table), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    prepare(write("old"), processor, tmp_path / "out")
    before = ChatDataset(write("old"), processor).fingerprint
    assert ChatDataset(write("new"), processor).fingerprint != before
    with pytest.raises(MismatchError, match="have changed since"):
        prepare(write("new"), processor, tmp_path / "out")


def test_rejects_hold_no_credentials_or_folders(processor, tmp_path):
    signed = "https://example.invalid/a.png?X-Amz-Signature=abcdef0123456789abcdef"
    data = write_rows(
        tmp_path / "a.jsonl", [text_row(0) | {"image": name} for name in (None, "gone.png", signed)]
    )
    prepare(data, processor, tmp_path / "out", skip_bad=True)
    text = (tmp_path / "out" / "rejects.jsonl").read_text()
    assert [json.loads(line)["file"] for line in text.splitlines()] == ["a.jsonl"] * 2
    assert ("gone.png" in text, str(tmp_path) in text, "abcdef" in text) == (True, False, False)

"""ChatDataset gives the processor's samples, to loadstone's Loader and to torch's."""

import gzip
import pickle
import shutil

import pytest
import torch

from loadstone import ChatDataset, Loader, Processor
from loadstone.errors import MismatchError, MissingFileError, UsageError
from tests.chat.data.support import assert_same, llava_row, turns, write_rows


def test_a_row_is_what_the_processor_makes_of_it(data, processor):
    dataset = ChatDataset(data, processor)
    question = [
        {"type": "image", "image": data.parent / "images/1.png"},
        {"type": "text", "text": "What is it?"},
    ]
    assert_same(dataset[1], processor(turns(question, "Answer 1." + " More." * 7), train=True))
    assert_same(dataset[-1], dataset[23])
    assert dataset.lengths.tolist() == [len(sample["input_ids"]) for sample in dataset]
    assert "labels" not in ChatDataset(data, processor, train=False)[1]


def test_wrong_arguments(data, processor):
    with pytest.raises(IndexError, match="from 0 to 23"):
        ChatDataset(data, processor)[24]
    with pytest.raises(UsageError, match="one whole number"):
        ChatDataset(data, processor)[:2]
    with pytest.raises(UsageError, match=r"Expected a loadstone\.Processor"):
        ChatDataset(data, "a/model")


def test_an_error_names_the_row(tmp_path, processor):
    data = write_rows(tmp_path / "a.jsonl", [{"messages": turns("Hi")}, llava_row("gone.png")])
    with pytest.raises(MissingFileError, match=r"a\.jsonl:2 \(row 1\): messages\[0\].*gone\.png"):
        ChatDataset(data, processor)[1]


def test_a_file_that_changes_is_not_misread(tmp_path, processor):
    dataset = ChatDataset(write_rows(tmp_path / "a.jsonl", [{"messages": turns("Hi")}]), processor)
    write_rows(tmp_path / "a.jsonl", [{"messages": turns("Hello")}])
    with pytest.raises(MismatchError, match="has changed"):
        dataset[0]


def test_both_loaders_give_the_same_batches(data, processor, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(data.read_bytes()))
    dataset = ChatDataset(tmp_path / "a.gz", processor, media_root=data.parent)
    ours = Loader(pickle.loads(pickle.dumps(dataset)), batch_size=5, framework="torch", threads=2)
    theirs = torch.utils.data.DataLoader(
        dataset, batch_size=5, collate_fn=processor.collator(), num_workers=2
    )
    for one, other in zip(ours, theirs, strict=True):
        assert_same(one, other)


def test_a_saved_position_follows_the_rows_and_the_processor(data, model, processor, tmp_path):
    state = Loader(ChatDataset(data, processor), batch_size=4).state_dict()
    moved = shutil.copy(data, tmp_path / "moved.jsonl")
    Loader(ChatDataset(moved, processor), batch_size=4).load_state_dict(state)
    edited = tmp_path / "edited.jsonl"
    edited.write_text(data.read_text().replace("Answer 7", "Answer 8"))
    for other in (
        ChatDataset(edited, processor),
        ChatDataset(data, Processor.from_pretrained(model, pad=True)),
    ):
        with pytest.raises(MismatchError):
            Loader(other, batch_size=4).load_state_dict(state)

"""Splits, repeats and leaks all go by what a row is."""

import base64
import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from loadstone import ChatDataset, PreparedDataset
from loadstone.chat.data import check, mix, prepare
from tests.chat.data.shards import picture
from tests.chat.data.support import turns


def asked(count, first=0):
    return [{"id": n, "question": f"Q{n}?", "answer": f"A{n}."} for n in range(first, first + count)]


def ids(view):
    return {view.row(at)["id"] for at in range(len(view))}


def ways(content, path):
    path.write_bytes(content)
    decoded = Image.open(io.BytesIO(content))
    return [
        str(path),
        content,
        f"data:image/png;base64,{base64.b64encode(content).decode()}",
        decoded,
        np.array(decoded),
    ]


@settings(max_examples=15, deadline=None)
@given(seed=st.integers(0, 999), extra=st.integers(0, 9), unanswered=st.sets(st.integers(0, 99), max_size=9))
def test_a_side_follows_from_the_row_and_the_seed(processor, seed, extra, unanswered):
    rows = [row | {"answer": None} if row["id"] in unanswered else row for row in asked(100)]
    trained = ChatDataset(rows, processor, skip_bad=True).split(0.8, seed=seed)[0]
    others = random.Random(seed).sample(rows + asked(extra, 100), 100 + extra)
    for task in ("prompt", "sft"):
        first, held_out = ChatDataset(others, processor, task=task).split(0.8, seed=seed)
        assert ids(trained) == ids(first) - unanswered - set(range(100, 110))
    assert 5 < len(held_out) < 40


def test_a_held_out_view_gives_its_own_prompts(processor):
    held_out = ChatDataset(asked(30), processor).split(0.7)[1]
    prompts = held_out.prompts()
    assert [prompts.reference(at) for at in range(len(prompts))] == [f"A{n}." for n in sorted(ids(held_out))]
    assert "labels" in held_out[0]
    assert processor.decode(prompts[0]["input_ids"]).endswith("assistant\n")


@pytest.mark.parametrize("store", [None, "pixels", "source"])
def test_equal_prompts_and_shared_pictures_stay_on_one_side(processor, tmp_path, store):
    rows = [{"id": n, "messages": turns(f"Q{n}?", f"A{k}.")} for n in range(20) for k in range(3)]
    for n in range(20, 32):
        given = enumerate(ways(picture(n), tmp_path / f"{n}.png"))
        rows += [{"id": n, "question": f"Q{k}?", "answer": "A.", "image": image} for k, image in given]
    dataset = ChatDataset(rows, processor, keep=["id"])
    expected = list(map(ids, dataset.split(0.6)))
    if store:
        prepare(rows, processor, tmp_path / "out", keep=["id"], store=store, workers=1)
        assert list(map(ids, PreparedDataset(tmp_path / "out", processor).split(0.6))) == expected
    assert expected[0].isdisjoint(expected[1])
    halves = [ChatDataset(rows[at::5], processor, keep=["id"]) for at in range(5)]
    assert list(map(ids, mix(halves).split(0.6))) == expected


@pytest.mark.parametrize("count", [3, 5])
def test_check_reports_the_rows_that_deduplicate_drops(processor, tmp_path, count):
    images = [*ways(picture(0), tmp_path / "a.png")[:count], picture(1)]
    rows = [{"id": n, "question": "Q?", "answer": "A.", "image": image} for n, image in enumerate(images)]
    rows += [*asked(1, 10), {"id": 11, "messages": turns([{"type": "text", "text": "Q10?"}], "A10.")}]
    [warning] = [each for each in check(rows, processor, workers=1).warnings if each.cause == "duplicate row"]
    dropped = {row["id"] for row in rows} - ids(ChatDataset(rows, processor).deduplicate())
    assert {rows[at]["id"] for at in warning.rows} == dropped == {*range(1, count), 11}


def test_pictures_from_one_file_differ_once_they_are_drawn_on(processor, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    images = [Image.open(tmp_path / "a.png") for _ in range(3)]
    for at, image in enumerate(images):
        ImageDraw.Draw(image).point((at, at), "red")
    assert (
        len(ChatDataset([asked(1)[0] | {"image": image} for image in images], processor).deduplicate()) == 3
    )


def test_check_finds_prompts_and_pictures_of_the_evaluation_set(processor, tmp_path):
    path, *_, decoded, _ = ways(picture(0), tmp_path / "a.png")
    rows = [*asked(3), asked(1)[0] | {"image": path}, asked(1)[0] | {"image": picture(1)}]
    against = [{"question": "Q1?", "answer": "Another."}, {"question": "Other?", "image": decoded}]
    warnings = check(rows, processor, against=against, workers=1).warnings
    assert {each.cause: list(each.rows) for each in warnings if "evaluation" in each.cause} == {
        "prompt in the evaluation set": [1],
        "image in the evaluation set": [3],
    }


def test_the_ids_of_turns_do_not_hide_a_repeat(processor):
    rows = [{"messages": [turn | {"id": f"m{n}"} for turn in turns("Q?")]} for n in range(3)]
    assert len(ChatDataset([*rows, {"messages": turns("Q?")}], processor).deduplicate()) == 1


def test_small_datasets_split_near_their_fraction_and_leave_no_side_empty(processor):
    for count in (2, 5, 48):
        dataset = ChatDataset(asked(count), processor)
        held_out = [len(dataset.split(0.75, seed=seed)[1]) for seed in range(40)]
        assert 0 < min(held_out) <= max(held_out) < count
    assert np.mean(held_out) == pytest.approx(12, abs=1.5)

"""Views choose among the rows of source files and of prepared folders alike."""

import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from loadstone import ChatDataset, Loader, PreparedDataset, Processor
from loadstone.chat.batching import builder
from loadstone.chat.data import PackedDataset, mix, prepare
from loadstone.chat.data.identity import Keys, RowKeys, groups_of
from loadstone.errors import FormatError, MismatchError, MissingFileError, UsageError
from tests.chat.data.support import assert_same, llava_row, turns, write_image, write_rows


@pytest.fixture(params=["files", "pixels", "source"])
def opened(request, processor, tmp_path):
    """Gives a dataset of some rows, each of which keeps its number as "id"."""

    def dataset(rows, name="a"):
        data = write_rows(tmp_path / f"{name}.jsonl", [{"id": at} | row for at, row in enumerate(rows)])
        if request.param == "files":
            return ChatDataset(data, processor, keep=["id"])
        prepare(data, processor, tmp_path / name, keep=["id"], store=request.param, shard_rows=7, workers=1)
        return PreparedDataset(tmp_path / name, processor)

    return dataset


def ids(dataset):
    return [dataset.row(index)["id"] for index in range(len(dataset))]


def texts(count, first=0):
    return [{"id": first + n, "messages": turns(f"Row {first + n}?" + "." * (n % 7))} for n in range(count)]


def test_select_and_filter_compose_and_decode_nothing(opened, tmp_path, monkeypatch):
    write_image(tmp_path / "a.png")
    dataset = opened(
        [llava_row("a.png", answer=f"{n}") if n % 3 == 0 else row for n, row in enumerate(texts(12))]
    )
    with monkeypatch.context() as patch:
        patch.delattr(builder, "decode_image")
        view = (
            dataset.select(range(11, -1, -1))
            .filter(lambda row: row["id"] > 0)
            .filter(lambda _, plan: plan.media)
        )
        assert ids(view) == [9, 6, 3]
        assert view.plan(0).media[0].source_size == (84, 56)
        assert view.lengths.tolist() == dataset.lengths[[9, 6, 3]].tolist()
    assert_same(pickle.loads(pickle.dumps(view))[-1], dataset[3])
    for chosen, expected in [
        ([-1, 0, 0], [11, 0, 0]),
        (slice(9, None), [9, 10, 11]),
        (np.arange(12) < 2, [0, 1]),
        ([], []),
        (iter([2]), [2]),
    ]:
        assert ids(dataset.select(chosen)) == expected
    for wrong in ([12], [0.5], [True], 3):
        with pytest.raises(UsageError):
            dataset.select(wrong)


def test_a_split_keeps_shared_media_on_one_side(opened, tmp_path):
    for number in range(12):
        shutil.copy(write_image(tmp_path / f"{number}.png", seed=number), tmp_path / f"copy-{number}.png")
    rows = [llava_row(f"{'copy-' * (n // 12)}{n % 12}.png", answer=f"{n}") for n in range(24)]
    rows += [llava_row(["0.png", "1.png"], "<image><image>"), *texts(14, 25), texts(1, 25)[0] | {"id": 39}]
    dataset, seen = opened(rows), set()
    for seed in range(8):
        first, rest = map(ids, dataset.split(0.75, seed=seed))
        assert sorted(first + rest) == list(range(40))
        assert first == sorted(first)
        assert 20 < len(first) < 39
        for together in (*({n, n + 12} for n in range(12)), {0, 1, 24}, {25, 39}):
            assert together <= set(first) or together <= set(rest)
        assert ids(dataset.split(0.75, seed=seed)[1]) == rest
        seen.add(tuple(rest))
    assert len(seen) == 8
    with pytest.raises(UsageError, match="cannot be split"):
        dataset.select([0, 12, 24]).split(0.5)


@given(st.lists(st.lists(st.integers(0, 12), max_size=2), max_size=14))
def test_groups_are_the_connected_rows(media):
    expected = list(range(len(media)))
    for _ in media:
        for a, own in enumerate(media):
            expected[a] = min(
                [expected[a], *(expected[b] for b, other in enumerate(media) if set(own) & set(other))]
            )
    assert (
        groups_of(Keys.of(RowKeys(0, 100 + at, tuple(own)) for at, own in enumerate(media))).tolist()
        == expected
    )


def test_duplicates_are_found_by_content(opened, tmp_path):
    pixels = np.zeros((200, 200, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.bmp")
    pixels[100] = 255  # the two ends of the file stay as they are
    Image.fromarray(pixels).save(tmp_path / "b.bmp")
    shutil.copy(tmp_path / "a.bmp", tmp_path / "copy.bmp")
    respelled = {"question": "What is it?", "answer": "A van.", "image": "a.bmp"}
    rows = [*map(llava_row, ["a.bmp", "b.bmp", "copy.bmp"]), respelled, llava_row("a.bmp", answer="No.")]
    assert ids(opened([*rows, *[{"messages": turns("Hi")}] * 2]).deduplicate()) == [0, 1, 4, 5]


def test_a_mix_holds_every_row_in_its_share(opened, processor):
    large, small = opened(texts(30)), ChatDataset(texts(4, 100), processor, keep=["id"])
    assert sorted(ids(mix([large, small]))) == [*range(30), *range(100, 104)]
    mixed = mix([large, small, large], weights=[3, 1, 0], seed=1)
    counts = Counter(ids(mixed))
    assert [counts[n] for n in range(30)] == [1] * 30
    assert sorted(counts[n] for n in range(100, 104)) == [2, 2, 3, 3]
    assert (
        ids(mixed)
        == ids(mix([large, small], weights=[0.75, 0.25], seed=1))
        != ids(mix([large, small], weights=[3, 1]))
    )
    assert mixed.lengths.tolist() == [len(sample["input_ids"]) for sample in mixed]
    assert sorted(ids(mixed.deduplicate())) == sorted(counts)
    assert set(ids(mixed.split(0.5)[0])).isdisjoint(ids(mixed.split(0.5)[1]))


def test_what_cannot_be_mixed(model, processor):
    dataset = ChatDataset(texts(2), processor)
    for other in (
        ChatDataset(texts(2), processor, task="prompt"),
        ChatDataset(texts(2), Processor.from_pretrained(model, pad=True)),
    ):
        with pytest.raises(MismatchError, match=r"datasets\[1\]"):
            mix([dataset, other])
    for weights in ([1], [0, 0], [1, -1], [1, float("nan")], ["1", "1"]):
        with pytest.raises(UsageError, match="weights must be"):
            mix([dataset, dataset], weights=weights)


@pytest.mark.parametrize("packed", [False, True])
def test_a_view_resumes_exactly(opened, processor, packed):
    source, other = opened(texts(30)), ChatDataset(texts(5, 100), processor, keep=["id"])

    def loader(seed=0):
        view = mix([source.split(0.8, seed=seed)[0], other], weights=[2, 1])
        return Loader(PackedDataset(view, max_length=128) if packed else view, batch_size=3, shuffle=True)

    whole, stopped = list(loader()), loader()
    batches = iter(stopped)
    next(batches), next(batches)
    resumed = loader()
    resumed.load_state_dict(stopped.state_dict())
    for one, expected in zip(resumed, whole[2:], strict=True):
        assert_same(one, expected)
    with pytest.raises(MismatchError):
        loader(seed=1).load_state_dict(stopped.state_dict())


def test_bad_rows_are_skipped_and_counted_or_left_outside_a_view(tmp_path, processor):
    whole = write_image(tmp_path / "a.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2] + whole[-2:])
    data = write_rows(
        tmp_path / "a.jsonl", [llava_row("gone.png"), llava_row("a.jpg"), {}, llava_row("cut.jpg"), *texts(1)]
    )
    plain, skipping = ChatDataset(data, processor), ChatDataset(data, processor, skip_bad=True)
    assert (len(skipping), skipping.skipped, [problem.row for problem in skipping.problems]) == (3, 2, [0, 2])
    assert_same(skipping[0], plain[1])
    assert skipping.lengths.tolist() == plain.select([1, 3, 4]).lengths.tolist()
    assert skipping.fingerprint != plain.fingerprint
    assert sum(map(len, plain.split(0.5))) == 5
    with pytest.raises(MissingFileError, match="row 0"):
        plain.lengths.sum()
    with pytest.raises(FormatError, match="row 3"):
        skipping[1]
    assert len(list(ChatDataset(data, processor, skip_bad="decode"))) == 2
    with pytest.raises(FormatError, match="Every row is bad"):
        ChatDataset([{"messages": 1}], processor, skip_bad=True)


def test_views_of_a_folder_of_the_first_release(processor):
    dataset = PreparedDataset(Path(__file__).parent / "samples" / "prepared-v1", processor)
    assert len(dataset.select([0, 1, 0, 1]).deduplicate()) == 2
    assert [len(part) for part in dataset.split(0.5)] == [1, 1]
    assert len(dataset.filter(lambda _, plan: plan.length == dataset.lengths[1])) == 1
    with pytest.raises(UsageError, match="Prepare it again"):
        dataset.filter(lambda _, plan: plan.media)

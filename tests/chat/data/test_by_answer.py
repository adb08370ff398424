"""The view with a sample for each answer."""

import pickle

import numpy as np
import pytest

import loadstone
from loadstone import ChatDataset, Processor
from loadstone.chat.data import PackedDataset, PreparedDataset, prepare
from loadstone.errors import LoadstoneWarning, MismatchError, UsageError
from tests.chat import folders
from tests.chat.support import assert_identical, assistant, image, learnt, noise, ours, user

# As thinking models do, it shows only the last answer's reasoning.
FORGETFUL = folders.CHATML.replace(
    "{% if m.content is string %}",
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}",
)


@pytest.fixture(scope="module")
def proc(small_folder):
    return Processor.from_pretrained(small_folder, chat_template=FORGETFUL)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    from PIL import Image

    folder, found = tmp_path_factory.mktemp("answers"), []
    for row in range(6):
        Image.fromarray(noise(56, 56, seed=row)).save(folder / f"{row}.png")
        picture = [image(str(folder / f"{row}.png"))] * (row % 2)
        turns = [
            (
                user(*picture * (at == 1), f"Q{row}{at}?"),
                assistant(f"A{row}{at}.", reasoning_content=f"R{row}{at}"),
            )
            for at in range(1 + row % 3)
        ]
        found.append({"messages": [turn for pair in turns for turn in pair], "tag": row})
    return found


def test_each_answer_is_learnt_once_as_the_model_saw_it(proc, rows):
    dataset = ChatDataset(rows, proc, keep=["tag"])
    with pytest.warns(LoadstoneWarning, match=r"by_answer\(\)"):
        assert learnt(proc, dataset[2]) == ["<think>R22</think>A22.<|im_end|>"]
    view = pickle.loads(pickle.dumps(dataset.by_answer()))
    places = [(row, at) for row in range(6) for at in range(1 + row % 3)]
    assert len(view) == len(places) and view.fingerprint != dataset.fingerprint
    for index, (row, at) in enumerate(places):
        sample, prompt = view[index], proc(rows[row]["messages"][: 2 * at + 1])
        assert learnt(proc, sample) == [f"<think>R{row}{at}</think>A{row}{at}.<|im_end|>"]
        assert np.array_equal(sample["input_ids"][: np.argmax(sample["labels"] != -100)], prompt["input_ids"])
        assert ("pixel_values" in sample, sample.pop("tag")) == ("pixel_values" in prompt, row)
        assert view.lengths[index] == len(sample["input_ids"]) and view.row(index) == rows[row]
        assert_identical(proc(**view.chat(index), train=True), sample)


def test_it_splits_by_row_and_finds_repeated_answers(proc, rows):
    view = ChatDataset(rows, proc, keep=["tag"]).by_answer()
    first, second = ({side.row(at)["tag"] for at in range(len(side))} for side in view.split(0.5))
    assert first | second == set(range(6)) and not first & second
    shorter = {"messages": rows[2]["messages"][:4]}
    assert len(ChatDataset([rows[2], shorter], proc).by_answer().deduplicate()) == 3
    assert len(ChatDataset(rows, proc).select([2, 1]).by_answer()) == 5


def test_it_packs_and_resumes(proc, rows):
    view = ChatDataset(rows, proc).by_answer()
    packed = PackedDataset(view, max_length=200)
    whole = list(loadstone.Loader(packed, batch_size=1, shuffle=True))
    labels = "".join(proc.decode(np.asarray(batch["labels"])[0]) for batch in whole)
    assert labels.count("<think>") == len(view) > len(whole) > 1
    loader = loadstone.Loader(packed, batch_size=1, shuffle=True)
    next(iter(loader))
    again = loadstone.Loader(
        PackedDataset(ChatDataset(rows, proc).by_answer(), max_length=200), batch_size=1, shuffle=True
    )
    again.load_state_dict(loader.state_dict())
    assert [batch["input_ids"].tolist() for batch in again] == [
        batch["input_ids"].tolist() for batch in whole[1:]
    ]


@pytest.mark.filterwarnings("ignore:.*reasoning of earlier answers")
@pytest.mark.parametrize("store", ["pixels", "source"])
def test_it_is_prepared(proc, rows, tmp_path, store):
    view = ChatDataset(rows, proc).by_answer()
    assert prepare(view, proc, tmp_path / "view", store=store, workers=1).rows == len(view)
    assert prepare(view, proc, tmp_path / "view", store=store, workers=1).reused_rows == len(view)
    prepare(rows, proc, tmp_path / "rows", store=store, workers=1)
    found, whole = [PreparedDataset(tmp_path / "view", proc)], PreparedDataset(tmp_path / "rows", proc)
    if store == "source":
        found.append(whole.by_answer())
    else:
        with pytest.raises(UsageError, match=r"prepare\(dataset.by_answer"):
            whole.by_answer()
    for prepared in found:
        for index in range(len(view)):
            assert_identical(prepared[index], view[index])
    with pytest.raises(MismatchError, match="task='sft'"):
        prepare(view, proc, tmp_path / "prompts", task="prompt")


def test_weights_and_boxes_stay_with_their_answers():
    pictures = [image(noise(56, 56, seed=seed)) for seed in range(2)]
    messages = [user(pictures[0], "A?"), assistant("<bbox>"), user("B?"), assistant("No.", weight=0)]
    messages += [user(pictures[1], "C?"), assistant("<bbox>")]
    objects = {"bbox": [[1, 2, 30, 40], [5, 6, 20, 21]], "image_id": [0, 1]}
    boxed = ours("qwen2-vl")
    dataset = ChatDataset([{"messages": messages, "objects": objects}], boxed)
    view = dataset.by_answer()
    assert [learnt(boxed, view[at])[0] for at in range(len(view))] == learnt(boxed, dataset[0])


def test_what_it_cannot_follow_is_refused(proc, rows):
    with pytest.raises(UsageError, match="needs answers to learn"):
        ChatDataset(rows, proc, task="prompt").by_answer()

    def shortened(chat, generator):
        return chat | {"messages": chat["messages"][: 2 * generator.integers(1, 4)]}

    view = ChatDataset(rows[2::3] * 4, proc, transform=shortened).by_answer()
    assert len(view.lengths) == len(view)
    with pytest.raises(UsageError, match="keeps their number"):
        view.in_epoch(1).lengths  # noqa: B018


def test_skip_bad_leaves_out_an_answer_that_its_reasoning_makes_too_long(small_folder):
    proc = Processor.from_pretrained(small_folder, chat_template=FORGETFUL, max_length=200)
    row = [user("A?"), assistant("One.", reasoning_content="Hm. " * 200), user("B?"), assistant("Two.")]
    with pytest.warns(LoadstoneWarning) as caught:
        view = ChatDataset([row[:2], row, row[2:]], proc, skip_bad=True).select([0, 1]).by_answer()
    assert "1 of 3 answers. The first is too long" in str(caught[-1].message)
    assert [learnt(proc, sample) for sample in view] == [["Two.<|im_end|>"]] * 2
    assert view.lengths.tolist() == [len(sample["input_ids"]) for sample in view]
    assert [view.origin(at)[1] for at in range(2)] == [0, 1]

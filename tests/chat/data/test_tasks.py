"""Preference, KTO and prompt rows, in the dataset, the collator, `check` and `prepare`."""

import json
import re

import numpy as np
import pytest

from loadstone import ChatDataset, Loader, PreparedDataset, Processor
from loadstone.chat.batching import builder
from loadstone.chat.data import GroupedDataset, PackedDataset, check, prepare
from loadstone.errors import MismatchError, UsageError
from tests.chat.data.support import assert_same, turns, write_image, write_rows
from tests.support import run_cli, shared

ASKED = [*turns("<image>One?", "Before."), turns("Two?")[0]]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Good.", "Bad, and longer."))
SHAREGPT = [
    {"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in (*ASKED, GOOD, BAD)
]
HISTORY = {"history": [["<image>One?", "Before."]]}
PAIRS = {
    "trl": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "trl with an implicit prompt": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "ultrafeedback": {
        "prompt": "Two?",
        "messages": [*ASKED, GOOD],
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
    },
    "sharegpt": {"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": SHAREGPT[4]},
    "alpaca": {"instruction": "Two?", **HISTORY, "chosen": GOOD["content"], "rejected": BAD["content"]},
    "old alpaca": {"instruction": "Two?", **HISTORY, "output": [GOOD["content"], BAD["content"]]},
    "llama-factory v1": {"chosen_messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
    "swift": {"messages": [*ASKED, GOOD], "rejected_response": BAD["content"]},
    "swift messages": {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
    "swift query": {
        "query": "Two?",
        **HISTORY,
        "response": GOOD["content"],
        "rejected_response": BAD["content"],
    },
    "tarsier": {
        "messages": [
            *ASKED,
            GOOD | {"content": [{"type": "text", "chosen": "Good.", "rejected": BAD["content"]}]},
        ]
    },
}


@pytest.fixture
def image(tmp_path):
    return str(write_image(tmp_path / "a.png", (280, 280)))


def expected_side(processor, image, answer):
    first = {"role": "user", "content": [{"type": "image", "image": image}, "One?"]}
    return processor([first, *ASKED[1:], answer], train=True, last_turn_only=True)


def assert_same_items(one, other):
    assert one.keys() == other.keys()
    for key, value in other.items():
        assert_same(*((one[key], value) if isinstance(value, dict) else ({key: one[key]}, {key: value})))


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_every_spelling_gives_the_same_pair(row, image, processor, monkeypatch):
    expected = {
        "chosen": expected_side(processor, image, GOOD),
        "rejected": expected_side(processor, image, BAD),
    }
    decoded, decode = [], builder.decode_image
    monkeypatch.setattr(builder, "decode_image", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    assert_same_items(ChatDataset([row | {"images": [image]}], processor, task="preference")[0], expected)
    assert len(decoded) == 1
    assert processor.decode(expected["rejected"]["labels"]) == "Bad, and longer.<|im_end|>"
    prompts = ChatDataset([row | {"images": [image]}], processor, task="prompt")
    assert prompts.reference(0) == "Good."
    assert processor.decode(prompts[0]["input_ids"]).endswith("Two?<|im_end|>\n<|im_start|>assistant\n")


def test_the_rejected_side_may_have_its_own_image(image, processor, tmp_path):
    other = str(write_image(tmp_path / "b.png", (280, 280), seed=1))
    row = {
        "messages": [*ASKED, GOOD],
        "rejected_response": "Good.",
        "image": image,
        "rejected_images": [other],
    }
    prepare([row], processor, tmp_path / "out", task="preference")
    for dataset in (
        ChatDataset([row], processor, task="preference"),
        PreparedDataset(tmp_path / "out", processor),
    ):
        for side, source in (("chosen", image), ("rejected", other)):
            assert_same(dataset[0][side], expected_side(processor, source, GOOD))


@pytest.mark.parametrize("overflow", ["shrink", "drop_turns", "truncate"])
def test_both_sides_are_cut_to_the_same_prompt(overflow, image, model):
    asked = [*turns("Old? " * 4, "Old."), *turns("Older?", "Yes."), turns("<image>Two?")[0]]
    rows = [
        {"prompt": asked, "chosen": a, "rejected": b, "image": image}
        for a, b in [("A.", "B. " * 20), ("A. " * 20, "B.")]
    ]
    shortened = 0
    for max_length in range(212, 260, 4):
        processor = Processor.from_pretrained(model, max_length=max_length, overflow=overflow)
        dataset = ChatDataset(rows, processor, task="preference")
        for index in range(2):
            plans = dataset.plan(index).values()
            assert len({plan.input_ids[: np.argmax(plan.labels != -100)].tobytes() for plan in plans}) == 1
            assert max(plan.length for plan in plans) == dataset.lengths[index] <= max_length
            shortened += any(plan.shrunk or plan.dropped_messages or plan.cut_tokens for plan in plans)
    assert shortened >= 10


def test_kto_rows(image, processor):
    rows = [
        {"messages": [*ASKED, GOOD], "label": True, "images": [image]},
        {"prompt": ASKED, "completion": [BAD], "label": 0, "images": [image]},
        {"messages": [*ASKED, BAD], "label": "FALSE", "images": [image]},
    ]
    dataset = ChatDataset(rows, processor, task="preference")
    assert_same_items(dataset[0], {"chosen": expected_side(processor, image, GOOD), "label": True})
    assert_same_items(dataset[1], {"rejected": expected_side(processor, image, BAD), "label": False})
    batch = dataset.get_batch([1, 0, 2])
    assert (batch["label"], len(batch["rejected"]["input_ids"])) == ([False, True, False], 2)
    with pytest.raises(UsageError, match="mixes pairs"):
        processor.collator(task="preference")([rows[0], PAIRS["trl"] | {"image": image}])


def test_plain_text_pairs(processor):
    rows = [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    ]
    for item in ChatDataset(rows, processor, task="preference", plain_text=True):
        assert processor.decode(item["chosen"]["input_ids"]) == "The sky is blue.<|im_end|>"
        assert processor.decode(item["rejected"]["labels"]) == " black.<|im_end|>"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": turns("Q?")}, 'no "chosen" and "rejected"'),
        ({"messages": turns("Q?"), "label": "cat"}, "\"label\" is 'cat'"),
        ({"prompt": "Q?", "chosen": "A."}, 'no "rejected"'),
        ({"prompt": "Q?", "rejected": "A."}, "chosen conversation does not end"),
        ({"chosen": "A.", "rejected": "B."}, "no question"),
        ({"messages": turns("Q?", "C."), "chosen": "A.", "rejected": "B."}, "not the one under"),
        ({"prompt": "Q?", "chosen": turns("Other?"), "rejected": turns("Other?")}, "lacks the question"),
        ({"messages": turns("Q?"), "rejected_response": ["A.", "B."]}, "lists 2 answers"),
        ({"prompt": "Q?", "chosen": "A.", "rejected": "B.", "photo": "a.png"}, "holds an image"),
    ],
)
def test_a_doubtful_preference_row_is_reported(row, cause, processor):
    [problem] = check([row], processor, task="preference").problems
    assert cause in problem.message


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"messages": turns("Q?", "A.")}, "A."),
        ({"messages": turns("Q?")[:1], "solution": "<answer>4</answer>"}, "<answer>4</answer>"),
        ({"question": "Q?", "answer": 4}, 4),
        ({"question": "Q?", "answers": ["a", "b"]}, ["a", "b"]),
        ({"prompt": turns("Q?")[:1], "completion": turns("", "A.")[1:]}, "A."),
        ({"instruction": "Q?", "output": "A."}, "A."),
        ({"prompt": "Q?"}, None),
        ({"messages": turns("Q?"), "label": False}, None),
    ],
)
def test_the_last_answer_is_held_back(row, reference, processor):
    dataset = ChatDataset([row], processor, task="prompt")
    assert_same(dataset[0], processor(turns("Q?")[:1]))
    assert dataset.reference(0) == reference
    assert not check([row], processor, task="prompt").warnings


@pytest.mark.parametrize("store", ["pixels", "source"])
@pytest.mark.parametrize("task", ["preference", "prompt"])
def test_the_collator_the_loader_and_prepared_data_agree(task, store, image, processor, tmp_path):
    rows = [row | {"image": image, "id": name} for name, row in list(PAIRS.items())[:4]]
    options = {"task": task, "keep": ["id"]}
    dataset = ChatDataset(rows, processor, **options)
    prepare(rows, processor, tmp_path / "out", store=store, shard_rows=3, workers=1, **options)
    prepared, collate = PreparedDataset(tmp_path / "out", processor), processor.collator(**options)
    expected = collate(rows)
    assert expected["id"] == list(PAIRS)[:4]
    for data in (dataset, prepared):
        assert_same_items(next(iter(Loader(data, batch_size=4, framework="torch"))), expected)
        assert_same_items(collate(list(data)), expected)
        assert_same_items(GroupedDataset(data, group_size=4).get_batch(np.arange(4)), expected)
    assert prepared.lengths.tolist() == dataset.lengths.tolist()
    if task == "prompt":
        assert prepared.reference(3) == "Good."
    else:
        assert prepared.plan(0)["rejected"].vision_tokens == dataset.plan(0)["rejected"].vision_tokens == 100
    with pytest.raises(MismatchError, match=f'task "{task}"'):
        prepare([{"messages": turns("Other?")}], processor, tmp_path / "out")


def test_a_reference_has_its_boxes_in_the_models_own_form(image, tmp_path):
    processor = Processor.from_pretrained(shared("data/models/qwen2.5-vl"), max_length=90, overflow="shrink")
    objects = {"ref": ["van"], "bbox": [[0, 0, 280, 140]]}
    rows = [
        {"messages": turns("<image>Find <ref-object>.", "At <bbox>."), "image": image, "objects": objects}
    ]
    dataset = ChatDataset(rows, processor, task="prompt")
    side = dataset.plan(0).media[0].size[0]
    assert side < 280
    assert re.findall(r"\d+", dataset.reference(0)) == ["0", "0", str(side), str(side // 2)]
    prepare(rows, processor, tmp_path / "out", task="prompt", store="source")
    assert PreparedDataset(tmp_path / "out", processor).reference(0) == dataset.reference(0)


def test_wrong_uses(processor):
    pair = {"prompt": "Q?", "chosen": "A.", "rejected": "B."}
    for call, advice in [
        (lambda: ChatDataset([pair], processor)[0], 'pass task="preference"'),
        (lambda: ChatDataset([pair], processor, task="dpo"), "task"),
        (lambda: ChatDataset([pair], processor, task="preference", train=False), 'task="prompt"'),
        (lambda: ChatDataset([pair], processor, task="preference").reference(0), 'task="prompt"'),
        (
            lambda: PackedDataset(ChatDataset([pair], processor, task="preference"), max_length=99),
            "GroupedDataset",
        ),
    ]:
        with pytest.raises(UsageError, match=advice):
            call()


def test_the_command_checks_and_shows_pairs(image, model, tmp_path):
    command = [
        "check",
        write_rows(tmp_path / "a.jsonl", [PAIRS["trl"] | {"image": image}]),
        "-m",
        model,
        "--task",
        "preference",
    ]
    summary = json.loads(run_cli(*command, "--json", "--decode", "--html", tmp_path / "a.html").stdout)
    assert (summary["good_rows"], summary["images"], summary["tokens"]["vision"]) == (1, 1, 200)
    shown = run_cli(*command, "--show", 0).stdout
    assert (
        shown.index("(row 0), chosen")
        < shown.index("[[Good.")
        < shown.index("(row 0), rejected")
        < shown.index("[[Bad")
    )

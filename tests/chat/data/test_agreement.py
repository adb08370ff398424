"""The collator, `ChatDataset`, `check` and `prepare` agree on every row."""

import json

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import ChatDataset, LoadstoneError, PreparedDataset, Processor
from loadstone.chat.data import check, prepare
from tests.chat.data.support import assert_same, turns, write_image, write_rows
from tests.support import shared

one_of = st.sampled_from
CALL = {"name": "f", "arguments": {"a": 1}}
QUESTIONS = one_of(
    [
        *["What?"] * 4,
        *("<image>What?", "<image><image>", "<IMG_CONTEXT>\nWhat?"),
        [{"type": "image"}, "What?"],
        [{"type": "image", "index": 1}, {"type": "image", "index": 0}],
        [{"type": "image_path", "content": "1.png"}, {"type": "text", "content": "What?"}],
    ]
)
ANSWER_KEYS = one_of(
    [
        *[{}] * 6,
        *({"loss": False}, {"weight": 0}, {"loss_scale": 2}, {"thinking": "Hm."}, {"note": "x"}),
        *({"function_call": CALL}, {"tool_calls": json.dumps([CALL])}),
    ]
)
EXCHANGES = st.builds(
    lambda q, a, keys: [turns(q)[0], turns(q, a)[1] | keys], QUESTIONS, one_of(["A.", "Be."]), ANSWER_KEYS
)
TURNS = st.lists(EXCHANGES, min_size=1, max_size=2).map(
    lambda pairs: [turn for pair in pairs for turn in pair]
)
CHATS = st.one_of(
    st.builds(lambda key, given: {key: given}, one_of(["messages", "conversations"]), TURNS),
    TURNS.map(lambda given: {"prompt": given[:-1], "completion": given[-1:]}),
    st.builds(
        lambda q, a, asked: {q: asked, a: "A."},
        one_of(["query", "question", "ask"]),
        one_of(["response", "answer"]),
        QUESTIONS,
    ),
)
EXTRAS = st.lists(
    one_of(
        [
            *(
                {"images": ["0.png"]},
                {"images": ["0.png", "1.png"]},
                {"image": "in\\2.png"},
                {"file_name": "0.png"},
            ),
            *(
                {"system": "Be brief."},
                {"id": 7},
                {"label": False},
                {"photo": "0.png"},
                {"image": "gone.png"},
            ),
            *({"tools": json.dumps([{"name": "f"}])}, {"image_processing_config": {"do_padding": True}}),
        ]
    ),
    max_size=2,
)
ROWS = st.builds(
    lambda chat, extras: chat | {k: v for extra in extras for k, v in extra.items()}, CHATS, EXTRAS
)
GOOD = {"messages": turns("What?")}


def outcome(make):
    try:
        return make()
    except LoadstoneError as error:
        return error


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(ROWS, min_size=10, max_size=10),
    st.booleans(),
    one_of([{"*": None}, {"*": None, "ask": "prompt"}]),
)
def test_all_four_agree(tmp_path_factory, processor, rows, train, columns):
    folder, rows = tmp_path_factory.mktemp("rows"), [*rows, GOOD]
    for number, name in enumerate(("0.png", "1.png", "in/2.png")):
        write_image(folder / name, (56 + 28 * number, 56), seed=number)
    data, options = write_rows(folder / "a.jsonl", rows), {"train": train, "columns": columns}
    dataset, report = ChatDataset(data, processor, **options), check(data, processor, workers=1, **options)
    prepare(data, processor, folder / "out", skip_bad=True, workers=1, **options)
    prepared, problems = iter(PreparedDataset(folder / "out", processor)), {p.row: p for p in report.problems}
    collate, before, lengths = processor.collator(media_root=folder, **options), json.dumps(rows), []
    for at, row in enumerate(rows):
        sample, batch = outcome(lambda at=at: dataset[at]), outcome(lambda row=row: collate([row]))
        if at in problems:
            assert type(sample) is type(batch)
            assert str(sample).endswith(problems[at].message) and str(batch).endswith(problems[at].message)
        else:
            assert_same(batch, processor.collate([sample]))
            assert_same(next(prepared), sample)
            lengths.append(len(sample["input_ids"]))
    assert next(prepared, None) is None
    assert sorted(report.lengths.elements()) == sorted(lengths)
    assert json.dumps(rows) == before


def test_rows_that_arrow_filled_with_nulls_agree_with_the_rows_as_written(tmp_path, processor):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        schema = {
            "name": "f",
            "parameters": {"properties": {name: {"type": "integer"} for name in arguments}},
        }
        return {"messages": [turns("Go.")[0], turns("", "")[1] | {"tool_calls": [call]}], "tools": [schema]}

    rows = [row(a=1), row(b=2)]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "a.jsonl")
    for at, sample in enumerate(ChatDataset(rows, processor)):
        assert_same(processor.collator()([table[at]]), processor.collate([sample]))
        for data in (table, tmp_path / "a.parquet", tmp_path / "a.jsonl"):
            assert_same(ChatDataset(data, processor)[at], sample)


def test_a_direct_call_takes_the_same_marks_and_tools_as_text(processor):
    question, answer = turns("What?")
    row = {
        "messages": [question, answer | {"loss": False}, question, answer],
        "tools": '[{"type": "function", "function": {"name": "f"}}]',
    }
    assert_same(processor(**row, train=True), ChatDataset([row], processor)[0])


@pytest.fixture(scope="module")
def qwen3():
    return Processor.from_pretrained(shared("data/models/qwen3-vl"))


@pytest.mark.parametrize(
    ("name", "media", "prompt", "learned"),
    [
        ("vision-path.jsonl", 1, "colour. <|vision_start|><|image_pad|>", "Red."),
        ("metadata.jsonl", 1, "<|vision_end|>Name", "Red."),
        ("context-tags.jsonl", 1, "<|vision_end|>Name", "Red."),
        ("functions.jsonl", 0, "<tools>", '"first": "red"'),
        ("template-kwargs.jsonl", 1, "Picture 1: ", "Red."),
        ("cauldron.jsonl", 2, "<|vision_end|>Name the first", "Blue."),
        ("oumi.jsonl", 1, "<|vision_end|>Name", "Red."),
        ("tool-result-object.jsonl", 0, '{"colour": "purple"}', "Purple."),
        ("null-arguments.parquet", 0, '"second": "blue"}', "mix"),
        ("video-column.parquet", 1, "<|video_pad|>", "."),
        ("info/columns.jsonl", 0, "user\nWhat do red and blue make?<|im_end|>", "Purple."),
        ("info/shards/0.jsonl", 0, "system\nAnswer in one word.", "Purple."),
        ("info/part/nested.jsonl", 1, "system\nAnswer in one word.", "Red."),
        ("rows.csv", 1, "<|vision_end|>Name the colour, briefly.", "Red."),
        ("saved", 1, "<|vision_end|>Name", "Red."),
    ],
)
def test_files_that_were_misread_or_refused(qwen3, name, media, prompt, learned):
    dataset = ChatDataset(shared("faults/chats") / name, qwen3)
    plan = qwen3.plan(**dataset.chat(0), train=True)
    assert len(plan.media) == media
    assert prompt in qwen3.decode(plan.input_ids)
    assert learned in qwen3.decode(plan.labels)
    assert np.array_equal(dataset[0]["labels"], plan.labels)

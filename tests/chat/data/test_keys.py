"""What the columns of a row are read as, and how the caller maps and keeps them."""

import json
import re

import pytest

from loadstone import ChatDataset, Loader, LoadstoneWarning, PreparedDataset, Processor
from loadstone.chat.data import check, prepare
from loadstone.chat.errors import PlaceholderError, RowError, UnreadValueError
from loadstone.chat.messages.row_formats.columns import Columns
from loadstone.chat.messages.row_reader import TemplateInputs
from loadstone.chat.messages.schema import Schema
from loadstone.errors import FormatError, MismatchError, UsageError
from tests.chat.data.support import llava_row, turns, write_image, write_rows
from tests.support import run_cli

PLAIN = {"messages": turns("What is it?")}
PASSAGE = "It stood in the street all night, and had four wheels."
PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)


def read(row, columns=None, **options):
    return Schema(columns=Columns().changed(columns), **options).parse(row)


def test_a_passage_joins_its_question_as_the_input():
    row = {"question": "What is it?", "context": PASSAGE, "answer": "A van."}
    messages = read(row, {"question": "prompt", "context": "input"}).arguments_of("sample")["messages"]
    assert messages == turns(f"What is it?\n{PASSAGE}")


@pytest.mark.parametrize("options", [{}, {"task": "prompt", "train": False}], ids=["sft", "prompt"])
@pytest.mark.parametrize(
    "extra",
    [
        {"choices": ["cat", "dog"]},
        {"A": "cat", "B": "dog"},
        {"option_a": "cat", "option_b": "dog"},
        {"context": PASSAGE},
        {"input": "cat or dog"},
        {"system_message": "Say one letter."},
    ],
)
def test_a_question_is_never_asked_in_part(extra, options):
    with pytest.raises(UnreadValueError, match="would not reach the model"):
        read({"question": "Which?", "answer": "B"} | extra, **options)
    whole = f"Which? cat or dog. Say one letter. {PASSAGE}"
    assert set(read({"question": whole, "answer": "B"} | extra, **options).ignored) == set(extra)


def test_the_start_of_an_answer_is_not_taken_for_the_reference():
    with pytest.raises(RowError, match="start of an answer"):
        read({"prompt": turns("2 + 2?", "Let me see."), "answer": "4"}, task="prompt", train=False)


def test_the_suggested_mapping_follows_the_names():
    row = {"Question": "What?", "Complex_CoT": "It has wheels, and stands in a street.", "Response": "A van."}
    with pytest.raises(RowError) as caught:
        read(row)
    question, answer = turns("What?")
    suggested = json.loads(re.search("columns=({.*})", str(caught.value))[1])
    assert read(row, suggested).arguments_of("sample")["messages"] == [
        question,
        answer | {"reasoning_content": row["Complex_CoT"]},
    ]


def test_an_analysis_channel_is_not_learned_as_an_answer():
    question, answer = turns("What?")
    with pytest.raises(RowError, match="is reasoning"):
        read({"messages": [question, answer | {"channel": "analysis"}, answer | {"channel": "final"}]})


@pytest.mark.parametrize(
    "question",
    [
        "<IMG_CONTEXT>\nWhat?",
        "See <|image_1|>.",
        "<start_of_image> What?",
        "What is <image 1>?",
        "<|vision_start|>",
    ],
)
def test_a_placeholder_with_no_medium_is_reported(question):
    for content in (question, [{"type": "text", "text": question}]):
        with pytest.raises(PlaceholderError, match="placeholder"):
            read({"messages": turns(content)})


def test_a_placeholder_that_is_spoken_of_stays_text():
    for row in (turns("What is `<IMG_CONTEXT>`?", "Like <|image_pad|>."), turns("[IMG]x[/IMG]")):
        assert read({"messages": row}).arguments_of("sample")["messages"] == row


def test_numbered_placeholders_choose_their_images():
    [first, _, second] = read(llava_row(["a", "b"], "<|image_2|> after <|image_1|>")).arguments_of("sample")[
        "messages"
    ][0]["content"]
    assert (first["image"], second["image"]) == ("b", "a")


def test_images_with_no_tag_open_the_first_turn():
    pairs = [{"user": "One?", "assistant": "Red."}, {"user": "Two?", "assistant": "Blue."}]
    messages = read({"texts": pairs, "images": ["a", "b"]}).arguments_of("sample")["messages"]
    assert [part.get("image") for part in messages[0]["content"]] == ["a", "b", None]
    assert messages[2]["content"] == "Two?"


@pytest.mark.parametrize(
    "row",
    [
        *(
            {"messages": [turns("Why?")[0], {"role": "assistant", "content": "So.", key: "Hm, well."}]}
            for key in ("reasoning_content", "thinking", "reasoning")
        ),
        *(
            {"messages": turns("Why?", [part, "So."])}
            for part in (
                {"type": "thinking", "thinking": "Hm, well."},
                {"type": "reasoning", "value": "Hm, well."},
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm, well."}]},
            )
        ),
        {"question": "Why?", "reasoning": "Hm, well.", "answer": "So."},
    ],
)
def test_reasoning_is_learned_or_refused(row, model, processor):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.thinking %}({{ m.thinking }}){% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    thinker = Processor.from_pretrained(model, chat_template=template)
    assert thinker.decode(ChatDataset([row], thinker)[0]["labels"]) == "(Hm, well.)So.<|im_end|>"
    with pytest.raises(UsageError, match="reasoning"):
        ChatDataset([row], processor)[0]


def test_the_older_functions_are_tools():
    tool, call = {"name": "mix", "parameters": {}}, {"name": "mix", "arguments": '{"a": null}'}
    asked = turns("Mix.")[0]
    old = [asked, {"role": "assistant", "content": None, "function_call": call}]
    conversation = read(
        {"functions": [tool], "messages": [*old, {"role": "function", "content": {"é": [1]}}]}
    )
    assert conversation.tools == [{"type": "function", "function": tool}]
    assert conversation.arguments_of("sample")["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": '{"é": [1]}'},
    ]


@pytest.mark.parametrize(
    "result", [{"text": "a", "score": 1}, [{"a": 1}], ["a", "b"], [], 3, False, {"type": "car"}]
)
def test_any_result_of_a_tool_is_json_text(result):
    assert (
        json.loads(
            read({"messages": [{"role": "tool", "content": result}]}).arguments_of("sample")["messages"][0][
                "content"
            ]
        )
        == result
    )


def test_tools_in_the_system_turn_or_among_the_template_variables():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    system = {"role": "system", "content": "Be brief.", "tools": json.dumps(tools)}
    for row in ({"messages": [system, *turns("Go.")]}, PLAIN | {"chat_template_kwargs": {"tools": tools}}):
        assert read(
            row,
        ).arguments_of("sample").keys() == {
            "messages",
            "tools",
        }
        assert read(row).tools == tools
    assert read({"messages": [system]}, template=TemplateInputs(keys=frozenset({"tools"}))).arguments_of(
        "sample"
    )["messages"] == [system]


@pytest.mark.parametrize(
    "extra",
    [
        {"kto_tag": False},
        {"weight": 0},
        {"loss": "false"},
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_reported(extra):
    key = next(iter(extra))
    with pytest.raises(RowError, match=f'"{key}"'):
        read(PLAIN | extra)
    assert read(PLAIN | extra, {key: None}).ignored == (key,)


def test_null_arguments_go_only_where_arrow_added_them():
    def arguments(question, **row):
        call = {"name": "f", "arguments": {"a": 1, "b": None}}
        messages = read(
            {"messages": [question, {"role": "assistant", "tool_calls": [call]}], **row}
        ).arguments_of("sample")["messages"]
        return messages[1]["tool_calls"][0]["function"]["arguments"]

    question = turns("Go.")[0]
    assert arguments(question) == {"a": 1, "b": None}
    assert arguments(question | {"tool_calls": None}) == {"a": 1}
    assert arguments(question, tools=[{"name": "f", "parameters": {"properties": {"a": {}}}}]) == {"a": 1}


def test_a_rows_template_variables_are_added_to_the_processors(model):
    template = "{{ a }}{{ b }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    processor = Processor.from_pretrained(model, chat_template=template, template_variables={"a": 1, "b": 2})
    rows = [PLAIN | {"chat_template_kwargs": given} for given in ({"b": 3, "a": None}, '{"a": 4}', None)]
    assert [processor.decode(sample["input_ids"])[:2] for sample in ChatDataset(rows, processor)] == [
        "13",
        "42",
        "12",
    ]


def test_plain_text_rows_take_no_template(processor):
    rows = [{"prompt": "Red and blue make", "completion": " purple."}, {"text": "A <image> tag."}, PLAIN]
    samples = list(ChatDataset(rows, processor, plain_text=True))
    assert [[processor.decode(sample[key]) for key in ("input_ids", "labels")] for sample in samples[:2]] == [
        ["Red and blue make purple.<|im_end|>", " purple.<|im_end|>"],
        ["A <image> tag.<|im_end|>"] * 2,
    ]
    for sample in (samples[2], ChatDataset(rows, processor)[0]):
        assert processor.decode(sample["input_ids"]).startswith("<|im_start|>user")
    with pytest.raises(RowError, match="plain_text=True"):
        ChatDataset(rows, processor)[1]
    assert check([rows[0] | {"image": "a.png"}], processor, plain_text=True).problems


def test_tarsiers_settings_are_followed_or_reported(tmp_path, processor):
    row = llava_row(str(write_image(tmp_path / "a.png", (112, 56))))
    padded = ChatDataset(
        [row | {"image_processing_config": {"do_padding": True, "has_coordinates": False}}], processor
    )
    assert processor.plan(**padded.chat(0)).media[0].size == (112, 112)
    masked = {"video": {"video_file": "a.mp4", "mask_boxes": [[[0, 0]]]}, "messages": turns("<video>")}
    rows = [row | {"image_processing_config": {"has_coordinates": True}}, masked]
    for problem, key in zip(check(rows, processor).problems, ("has_coordinates", "mask_boxes"), strict=True):
        assert key in problem.message


def test_mapped_columns_win_over_known_ones():
    row = {
        "q": "What?",
        "c": "Be exact.",
        "a": "A van.",
        "answer": "B",
        "one": "1.png",
        "two": "2.png",
        "messages": turns("What?"),
    }
    columns = {"q": "prompt", "c": "input", "a": "response", "one": "images", "two": "images"}
    conversation = read(row, columns)
    assert [
        part.get("image", part.get("text"))
        for part in conversation.arguments_of("sample")["messages"][0]["content"]
    ] == [*("1.png", "2.png", "What?\nBe exact.")]
    assert (conversation.arguments_of("sample")["messages"][1]["content"], conversation.ignored) == (
        "A van.",
        ("answer", "messages"),
    )
    for wrong in ({"a": "b"}, {"a": "prompt", "b": "prompt"}, ["a"]):
        with pytest.raises(UsageError, match="columns"):
            read(row, wrong)


def test_the_reference_beside_a_prompt_stays_out_of_it():
    conversation = read({"prompt": turns("What?")[:1], "solution": "<answer>4</answer>"}, train=False)
    assert (conversation.arguments_of("sample")["messages"], conversation.ignored) == (
        turns("What?")[:1],
        ("solution",),
    )


def test_kept_columns_reach_the_sample_and_the_batch(processor):
    rows = [PLAIN | {"id": "a"}, PLAIN]
    dataset = ChatDataset(rows, processor, keep=["id"])
    assert dataset[0]["id"] == "a"
    collate = processor.collator(keep=["id"])
    for batch in (next(iter(Loader(dataset, batch_size=2))), collate(rows), collate(list(dataset))):
        assert batch["id"] == ["a", None]
    assert "id" not in processor.collator()(list(dataset))
    with pytest.raises(UsageError, match="input of the model"):
        ChatDataset(rows, processor, keep=["labels"])


def test_kept_columns_are_stored_by_prepare(processor, tmp_path):
    rows = [PLAIN | {"id": {"é": [1]}}, PLAIN, PLAIN | {"id": b"bytes"}]
    assert prepare(rows, processor, tmp_path, keep=["id"], skip_bad=True, workers=1).rejected == 1
    dataset = PreparedDataset(tmp_path, processor)
    assert dataset[0]["id"] == {"é": [1]}
    assert dataset.get_batch([1, 0])["id"] == [None, {"é": [1]}]
    with pytest.raises(MismatchError):
        prepare(rows, processor, tmp_path, skip_bad=True, workers=1)


@pytest.mark.parametrize("accident", ["first", "last", "shard"])
def test_prepare_writes_no_manifest_with_rows_missing(processor, tmp_path, accident):
    def engine(work, batches):
        lost = {"first": 0, "last": 2}.get(accident)
        yield from (work(batch) for at, batch in enumerate(batches) if at != lost)
        if accident == "shard":
            (tmp_path / "shards" / "000001.parquet").unlink()

    with pytest.raises((MismatchError, FormatError), match="Run this again"):
        prepare([PLAIN] * 6, processor, tmp_path, shard_rows=2, engine=engine)
    assert not (tmp_path / "manifest.json").exists()
    prepare([PLAIN] * 6, processor, tmp_path, shard_rows=2, workers=1)
    assert len(list(PreparedDataset(tmp_path, processor))) == 6


def test_another_mapping_is_another_dataset(processor):
    rows = [{"q": "What?", "a": "A van.", "b": "A bus."}]
    one, other = (ChatDataset(rows, processor, columns={"q": "prompt", key: "response"}) for key in "ab")
    assert one.fingerprint != other.fingerprint


INFO = {
    "pairs": {"file_name": "pairs.jsonl", "columns": {"prompt": "q", "response": "a"}},
    "bare": {"file_name": "bare.jsonl"},
    "nested": {
        "file_name": "./part/a.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "images": "shots"},
    },
    "folder": {
        "file_name": "shards/",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "system": "rules"},
    },
}


def test_dataset_info_means_what_it_means_in_llama_factory(tmp_path, processor):
    (tmp_path / "dataset_info.json").write_text(json.dumps(INFO))
    image = str(write_image(tmp_path / "a.png"))

    def dataset(name, row):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        return ChatDataset(write_rows(tmp_path / name, [row]), processor)

    drafts = {
        "input": "Note.",
        "history": [["a", "b"]],
        "system": "Old.",
        "messages": turns("Draft?", "Draft."),
    }
    assert dataset("pairs.jsonl", {"q": "What is it?", "a": "A van.", **drafts}).chat(0) == PLAIN
    assert set(check(tmp_path / "pairs.jsonl", processor).ignored) == set(drafts)
    assert (
        dataset("bare.jsonl", {"instruction": "What is it?", "output": "A van.", "system": "x"}).chat(0)
        == PLAIN
    )
    assert dataset("bare.jsonl", PLAIN).chat(0) == PLAIN
    nested = dataset("part/a.jsonl", {"talk": turns("<image>What?"), "shots": ["a.png"]})
    assert nested.chat(0)["messages"][0]["content"][0]["image"] == image
    assert (
        dataset("shards/0.jsonl", PLAIN | {"rules": "Be brief."}).chat(0)["messages"][0]["content"]
        == "Be brief."
    )
    with pytest.raises(UnreadValueError, match=r'"images\[\]" holds an image'):
        dataset("pairs.jsonl", {"q": "What is it?", "a": "A van.", "images": ["a.png"]})[0]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"a": INFO["bare"] | {"num_samples": 1}}))
    with pytest.warns(LoadstoneWarning, match="num_samples"):
        dataset("bare.jsonl", PLAIN)


@pytest.mark.parametrize("dropped", [0, 1, 2])
def test_check_refuses_a_report_with_rows_missing(processor, dropped):
    def engine(work, batches):
        yield from (work(batch) for at, batch in enumerate(batches) if at != dropped)

    with pytest.raises(MismatchError, match="the engine"):
        check([PLAIN] * 1100, processor, engine=engine)


def test_check_refuses_a_file_that_shrinks(tmp_path, processor):
    def engine(work, batches):
        write_rows(tmp_path / "a.jsonl", [PLAIN])
        yield from map(work, batches)

    with pytest.raises(MismatchError, match="has changed"):
        check(write_rows(tmp_path / "a.jsonl", [PLAIN] * 100), processor, engine=engine)


def test_the_command_maps_keeps_lists_and_warns(tmp_path, model):
    rows = [{"talk": turns(f"Row {n}?"), "id": n, "from\x1b": "web", "mask": "m.png"} for n in range(5)]
    command = [
        "check",
        write_rows(tmp_path / "a.jsonl", rows),
        "-m",
        model,
        "--column",
        "talk=messages",
        "--keep",
        "mask",
    ]
    result = run_cli(*command, "--no-train")
    assert result.returncode == 0
    assert re.match(
        r"Schema:\n  talk +messages\n  id +not used: numbers +in 5 rows\n"
        r"  from\\x1b +not used: tags +in 5 rows\n"
        r"  mask +kept\n\n",
        result.stdout,
    )
    assert "(row 4): the model would continue the answer" in result.stdout
    assert 'task="prompt"' in result.stdout
    shown = json.loads(run_cli(*command, "--show", "0-3", "--json").stdout)["rows"]
    assert [row["where"][-7:] for row in shown] == [f"(row {n})" for n in range(4)]
    assert run_cli(*command, "--show", "3-0").returncode == 2


def test_the_collator_keeps_a_key_inside_a_column(processor):
    rows = [{"question": "Sum?", "answer": "Four.", "meta": {"id": number}} for number in (3, 5)]
    assert processor.collator(keep=["meta.id"])(rows)["meta.id"] == [3, 5]

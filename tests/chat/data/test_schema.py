"""Every value of a row is read, named by the caller, or no content. Otherwise opening fails, with a fix."""

import ast
import base64
import gzip
import io
import json
import pickle
import random
import re
import shlex
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from loadstone import ChatDataset, ChatStream, LoadstoneError, Processor
from loadstone.chat.data import check
from loadstone.chat.messages.row_formats.columns import STANDARD_NAME
from loadstone.errors import FormatError, UsageError
from tests.chat.data.support import TEMPLATE, llava_row, turns, write_image, write_rows, write_video
from tests.io.stores import no_cloud, web  # noqa: F401
from tests.support import run_cli

QUESTION, ANSWER = turns("What is it?")
PLAIN = {"messages": [QUESTION, ANSWER]}
QA = {"question": "What is it?", "answer": "A van."}
PASSAGE = "It stood in the street all night, and had four wheels."
PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)
CALL = {"name": "f", "arguments": {"a": 1}}
ALPACA = "Below is an instruction. Write a response to it.\n\n### Instruction:\n{}\n\n### Response:\n{}"


def refusal(data, processor, **options):
    with pytest.raises(UsageError) as caught:
        ChatDataset(data, processor, **options)
    return str(caught.value)


def fixes(message):
    """Each piece of advice, as the options that a user would paste."""
    found = re.findall(r"(columns)=(\{.*?\})(?= \(--|\.)|(keep)=(\[.*?\])\.", message)
    return [{a or c: ast.literal_eval(b or d)} for a, b, c, d in found]


def text_of(dataset, key="input_ids", at=0):
    return dataset.processor.decode(dataset[at][key])


CONTENT = {
    "a passage under any name": {"zorp": PASSAGE},
    "Chinese": {"zorp": "它整夜停在街上而且有四个轮子"},
    "a long word": {"zorp": "x" * 101},
    "a short sentence": {"hint": "It has wheels."},
    "a list of passages": {"context": [PASSAGE]},
    "records": {"documents": [{"text": PASSAGE}]},
    "JSON text": {"meta": json.dumps({"note": PASSAGE})},
    "pairs": {"chat_history": [["Hi", "Hello"]]},
    "a table": {"table": {"header": ["city"], "rows": [["Oslo", 3]]}},
    "five texts in a list": {"zorp": list("bcdef")},
    "turns": {"zorp": turns("And", "Bus")},
    "a prompt beside the turns": {"prompt": "And its colour"},
    "a second system prompt": {"system_message": "Be brief"},
    "a short answer": {"final_answer": "Bus"},
    "a number as the answer": {"gold_answer": "40.0"},
    "a marked answer": {"zorp": "<answer>B</answer>"},
    "short reasoning": {"Complex_CoT": "它有轮子"},
    "choices": {"options": ["red", "blue"]},
    "choices as a record": {"Options": {"A": "red", "B": "blue"}},
    "a tool": {"available_tools": '[{"name": "f", "parameters": {}}]'},
    "a call": {"tool_calls": [CALL]},
    "a path": {"zorp": "clips/a.mp4"},
    "a path with spaces": {"photo": "My Holiday.JPG"},
    "a URL": {"zorp": "https://example.com/a.jpeg?size=2"},
    "a URL with no suffix": {"photo_url": "https://example.com/17"},
    "a folder of frames": {"frame_dir": "frames/17"},
    "an id of a picture": {"image_id": "COCO_17.jpg"},
    "a path deep down": {"meta": {"files": [{"path": "a.webp"}]}},
    "bytes": {"zorp": {"bytes": PNG, "path": None}},
    "a PDF's bytes": {"zorp": b"%PDF-1.4"},
    "pickled frames": {"jpgs": pickle.dumps([b"\xff\xd8\xff\xe0"])},
    "base64": {"zorp": base64.b64encode(PNG).decode()},
    "a data URL": {"zorp": "data:image/png;base64,AAAAAAAA"},
    "a picture": {"zorp": Image.new("RGB", (2, 2))},
    "pixels": {"zorp": np.zeros((2, 2, 3))},
    "samples": {"speech": {"array": [0.1] * 9, "sampling_rate": 16000}},
    "a waveform": {"waveform": np.zeros(16000, "f4")},
    "a mask": {"loss_mask": [0, 0]},
    "weights": {"weights": [0, 0.5]},
    "a weight": {"weight": -1},
    "half a weight": {"sample_weight": "0.5"},
    "KTO's label": {"kto_tag": False},
}


@pytest.mark.parametrize("extra", CONTENT.values(), ids=CONTENT)
def test_content_is_refused_until_it_is_named(extra, processor):
    [key], rows = extra, [PLAIN, PLAIN | extra]
    message = refusal(rows, processor)
    assert f'"{key}' in message
    with pytest.raises(UsageError, match=f'"{key}'):
        processor.collator()(rows)
    assert {"keep": [key]} in fixes(message)
    assert {"columns": {key: None}} in fixes(message)
    for options in ({"keep": [key]}, {"columns": {key: None}}, {"columns": {"*": None}}):
        assert ChatDataset(rows, processor, **options).chat(1) == PLAIN


def test_numbers_ids_tags_and_copies_pass(processor):
    notes = {
        "id": "17.jpg",
        "image_id": 17,
        "note": "Cropped from a.png",
        "url": "https://example.com/wiki/Van",
        "context": "street scenes",
        "answer_type": "free text",
        "answer": "a van",
        "output_split": "train",
        "clip": "ViT-B/32",
        "figure": "3b",
        "prompt": "v2",
        "operating_system": "Linux",
        "question": "<image>\nwhat is it",
        "response_model": "gpt 4",
        "reasoning_effort": "very high",
        "molecular_weight": 18.02,
        "loss": 1.7,
        "embedding": [0.5] * 1536,
        "bbox": np.array([1, 2, 3, 4]),
        "tags": ["machine learning", "street scenes"],
        "source_ids": list("abcdef"),
        "options": {"temperature": 0, "top_p": 1},
        "metadata": '{"num_turns": 2}',
        "md5": bytes(16),
    }
    question = {"role": "user", "content": [{"type": "text", "text": "What is it?", "lang": "en"}], "at": 3}
    report = check([{"messages": [question, ANSWER], "empty": "", **notes}], processor)
    assert not report.problems
    assert set(report.ignored) == {*notes, "messages[].at", "messages[].content[].lang"}


@pytest.mark.parametrize(
    ("messages", "name"),
    [
        ([QUESTION | {"context": PASSAGE}, ANSWER], "messages[].context"),
        ([QUESTION | {"image_path": "a.png"}, ANSWER], "messages[].image_path"),
        (turns([{"type": "text", "text": "What is it?", "gloss": PASSAGE}]), "messages[].content[].gloss"),
        ([QUESTION, ANSWER | {"additional_kwargs": {"tool_calls": [CALL]}}], "messages[].additional_kwargs"),
        (
            [QUESTION, ANSWER | {"train_detail": [{"end_offset": 4, "train": False}]}],
            "messages[].train_detail",
        ),
        (turns("What?", [{"type": "text", "text": "No.", "train": False}]), "messages[].content[].train"),
    ],
)
def test_the_same_holds_inside_turns_and_parts(messages, name, processor):
    assert fixes(refusal([{"messages": messages}], processor)) == [{"columns": {name: None}}]
    assert ChatDataset([{"messages": messages}], processor, columns={name: None})[0]["labels"].max() > 0


def test_one_error_names_every_column_wherever_its_rows_lie(tmp_path, processor):
    rows = [PLAIN | {"id": number, "hint": ""} for number in range(3000)]
    rows[1501] |= {"hint": PASSAGE}
    rows[2999] |= {"late": PASSAGE}
    message = refusal(write_rows(tmp_path / "a.jsonl", rows), processor)
    assert re.search(r'2 columns .*"hint" holds text.*row 1501.*"late" holds text.*row 2999', message)
    assert len(ChatDataset(tmp_path / "a.jsonl", processor, **fixes(message)[0])) == 3000


def test_a_list_is_content_once_the_file_has_five_texts_in_it(processor):
    rows = [PLAIN | {"zorp": ["red", colour]} for colour in ("blue", "green", "pink", "gray")]
    assert len(ChatDataset(rows[:3], processor)) == 3
    assert '"zorp[]" holds text' in refusal(rows, processor)
    assert len(check(rows, processor).problems) == 4


def test_a_column_that_repeats_the_conversation_inside_fixed_words_passes(processor):
    pairs = [(f"What is {number} and one?", f"It is {number + 1}.") for number in range(4)]
    rows = [{"instruction": q, "output": a, "text": ALPACA.format(q, a)} for q, a in pairs]
    assert "Below" not in text_of(ChatDataset(rows, processor))
    assert len(processor.collator()(rows[:1])["input_ids"]) == 1
    rows[2]["text"] += PASSAGE
    assert '"text" holds text' in refusal(rows, processor)


@pytest.mark.parametrize("held_out", ["test", "val", "Validation", "dev", "testA"])
def test_a_column_that_mixes_splits_is_refused(held_out, processor):
    rows = [PLAIN | {"meta": {"part": name}} for name in ("train", "train", held_out)]
    message = refusal(rows, processor)
    assert f"mixes the splits 'train' and '{held_out}'" in message
    assert "mixes" in refusal(rows, processor, columns={"*": None})
    assert len(ChatDataset(rows, processor, **fixes(message)[0])) == 3
    assert len(ChatDataset([*rows, PLAIN | {"meta": {"part": "bus"}}], processor)) == 4


def test_one_held_out_row_is_found_at_the_start_or_else_when_it_is_read(tmp_path, processor):
    def data(name):
        rows = [PLAIN | {"split": name if number == 901 else "train"} for number in range(1000)]
        return write_rows(tmp_path / f"{len(name)}.jsonl", rows)

    assert "mixes the splits" in refusal(data("test"), processor)
    with pytest.raises(UsageError, match="mixes the splits"):
        ChatDataset(data("valid"), processor)[901]


def test_a_file_that_exists_is_content_unless_the_row_uses_it(tmp_path, processor):
    for name in ("before/a.png", "after/a.png"):
        write_image(tmp_path / name)
    (tmp_path / "doc.pdf").write_bytes(b"%PDF-1.4")
    others = (
        "./before/a.png",
        str(tmp_path / "before/a.png"),
        "old/a.png",
        "gone.pdf",
        "after/a.png",
        "doc.pdf",
    )
    rows = [llava_row("before/a.png") | {"other": name} for name in others]
    report = check(write_rows(tmp_path / "a.jsonl", rows), processor)
    assert [(problem.row, problem.cause) for problem in report.problems] == [
        (4, "unread value"),
        (5, "unread value"),
    ]


WHOLE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
ADVISED = {
    "a picture": (QA | {"photo": "a.png"}, "<image>What is it?", "A van."),
    "a picture in a record": (
        QA | {"meta": {"shot": {"path": "a.png"}, "n": 1}},
        "<image>What is it?",
        "A van.",
    ),
    "a second picture": (QA | {"image": "a.png", "other": "b.png"}, "<image><image>What is it?", "A van."),
    "a numbered picture": (
        {"messages": turns("What?<image 1>")[:1], "image_1": "a.png", "answer": "Dog"},
        "What?<image>",
        "Dog",
    ),
    "choices": (
        {"problem": "Which?", "options": ["A. red", "B. blue"], "solution": "<answer>A</answer>"},
        "Which?\nA. red\nB. blue",
        "<answer>A</answer>",
    ),
    "choices with no letters": (
        {"question": "Which?", "zorp": ["red", "blue"], "answer": "B"},
        "Which?\nA. red\nB. blue",
        "B",
    ),
    "a column for each choice": (
        {"question": "Which?", "A": "1", "B": "2", "answer": "B"},
        "Which?\nA. 1\nB. 2",
        "B",
    ),
    "an input": (QA | {"input": "van or bus"}, "What is it?\nvan or bus", "A van."),
    "an answer": ({"question": "What?", "model_response": "A van."}, "What?", "A van."),
    "names with a prefix": ({"toy_input": "What?", "toy_output": "A van."}, "What?", "A van."),
    "names in capitals": (
        {"Question ID": 1, "Question": "Which?", "Options": {"A": "red", "B": "blue"}, "Answer": "A"},
        "Which?\nA. red\nB. blue",
        "A",
    ),
    "names that end in text": ({"input_text": "What?", "output_text": "A van."}, "What?", "A van."),
    "a request beside its question": (
        QA | {"request": {"input": [{"role": "user", "content": "Think first. What is it?"}]}},
        "Think first. What is it?",
        "A van.",
    ),
    "ARC": (
        {"question": "Which?", "choices": {"text": ["dry", "wet"], "label": ["A", "B"]}, "answerKey": "A"},
        "Which?\nA. dry\nB. wet",
        "A",
    ),
    "turns": ({"talk": turns("<image>What?"), "pic": "a.png"}, "<image>What?", "A van."),
}


@pytest.mark.parametrize(("row", "question", "answer"), ADVISED.values(), ids=ADVISED)
def test_every_piece_of_advice_works_and_the_first_loses_nothing(row, question, answer, tmp_path, processor):
    for seed, name in enumerate(("a.png", "b.png")):
        write_image(tmp_path / name, seed=seed)
    data = write_rows(tmp_path / "a.jsonl", [row])
    first, *others = [text_of(ChatDataset(data, processor, **fix)) for fix in fixes(refusal(data, processor))]
    assert re.sub(r"<\|vision_start.*?vision_end\|>", "<image>", first) == WHOLE.format(question, answer)
    assert all(text.endswith(f"{answer}<|im_end|>\n") for text in others)


def test_advice_keeps_the_callers_columns_and_works_on_the_command_line(tmp_path, model, processor):
    data = write_rows(tmp_path / "a.jsonl", [{"ask": "What?", "answer": "A van.", "my 'note": PASSAGE}])
    message = refusal(data, processor, columns={"ask": "prompt"})
    assert fixes(message)[1] == {"columns": {"ask": "prompt", "my 'note": None}}
    flags = shlex.split(re.search(r"\((--column .*?)\)\.", message)[1])
    assert run_cli("check", data, "-m", model, "--column", "ask=prompt", *flags).returncode == 0


@pytest.mark.parametrize(
    "row",
    [
        {"expression": "the left cup", "split": "val", "bbox": [1, 2, 3, 4]},
        {"video": "a.mp4", "timestamp": [1, 4], "sentence": "A purple hanger turns on a wall."},
        {"query": "Which?", "choices": ["red", "blue"], "gold": 0},
        {"query": "Which, red or blue?", "choices": ["red", "blue"], "gold": 0},
        QUESTION,
    ],
)
def test_advice_never_guesses(row, processor):
    assert not fixes(refusal([row], processor))


def test_columns_that_are_mapped_to_input_join_the_question(processor):
    rows = [PLAIN | {"hint": "Look down.", "docs": [PASSAGE]}]
    dataset = ChatDataset(rows, processor, columns={"hint": "input", "docs": "input"})
    assert dataset.chat(0)["messages"] == turns(f"What is it?\nLook down.\n{PASSAGE}")


def test_options_beside_a_video_are_followed_or_refused(tmp_path, processor):
    write_video(tmp_path / "a.mp4")
    rows = [
        QA | {"path": "a.mp4", "start": start, "end": end, "duration": 2}
        for start, end in ((None, None), (1, 1.5))
    ]
    data = write_rows(tmp_path / "a.jsonl", rows)
    fix = fixes(refusal(data, processor))[0]
    assert fix == {"columns": {"path": "videos", "start": "video.start", "end": "video.end"}}
    part = ChatDataset(data, processor, **fix).chat(1)["messages"][0]["content"][0]
    assert (part["start"], part["end"]) == (1, 1.5)
    video = QA | {"video": "a.mp4"}
    for extra in ({"frame_indices": [1, 2]}, {"start_time": 1}, {"fps": 2}, {"use_audio": True}):
        assert "an option of the video" in refusal([video | extra], processor)
    assert "a span of the video" in refusal([video | {"clip_start_sec": 1}], processor)
    for extra in ({"use_audio_in_video": True}, {"audio": True}):
        assert ChatDataset([video | extra], processor).chat(0)["messages"][0]["content"][0]["audio"] is True
    assert len(ChatDataset([video | {"has_audio": True, "seed": 3, "use_audio": False}], processor)) == 1
    verl = {"prompt": turns("<video>What?")[:1], "videos": [{"video": "a.mp4", "fps": 2}]}
    assert ChatDataset([verl], processor, task="prompt").chat(0)["messages"][0]["content"][0]["fps"] == 2


def test_an_offset_and_a_duration_choose_the_span_of_a_video(tmp_path, processor):
    video, span = str(write_video(tmp_path / "a.mp4")), {"offset": 0.5, "duration": 0.5}

    def frames(row, **options):
        return ChatDataset([row], processor, **options).plan(0).media[0].indices

    def in_part(keys):
        return frames({"messages": turns([{"type": "video", "video": video} | keys])})

    assert in_part(span) == in_part({"start": 0.5, "end": 1}) != in_part({"duration": 0.5}) == in_part({})
    row = QA | {"video": video} | span
    assert frames(row, **fixes(refusal([row], processor))[0]) == in_part(span)


def test_a_column_that_the_template_reads_sets_its_variable(model):
    template = (
        "{% if enable_thinking %}THINK{% endif %}{% for d in documents or [] %}{{ d.text }}{% endfor %}"
        "{% for m in messages %}{{ m.plan }}{% endfor %}"
    )
    processor = Processor.from_pretrained(model, chat_template=template + TEMPLATE)
    row = {"messages": [QUESTION | {"plan": "First look at it, then say."}, ANSWER]}
    row |= {"enable_thinking": True, "documents": [{"text": PASSAGE}]}
    assert text_of(ChatDataset([row], processor)).startswith(f"THINK{PASSAGE}First look")
    unwritten = [PLAIN | {"documents": [{"body": PASSAGE}]}]
    assert text_of(ChatDataset(unwritten, processor, **fixes(refusal(unwritten, processor))[0])).startswith(
        "<|im"
    )


def test_ms_swifts_pixel_options_are_followed(tmp_path, processor):
    row = llava_row(str(write_image(tmp_path / "a.png", (280, 280)))) | {
        "chat_template_kwargs": {"max_pixels": 3136}
    }
    assert ChatDataset([row], processor).plan(0).media[0].size == (56, 56)


@pytest.mark.parametrize(
    "extra",
    [
        {"reward_model": {"style": "rule", "ground_truth": "42"}, "extra_info": {"answer": "6 * 7 = 42"}},
        *(
            {name: "42"}
            for name in ("answer", "ground_truth", "expected_answer", "reference", "label", "ideal", "gt")
        ),
        {"verifier_metadata": {"gold": "42"}},
        {"expected_output": "42", "original": {"expected_output": "42"}},
    ],
)
def test_the_reference_is_found_under_other_trainers_names(extra, processor):
    assert ChatDataset([{"prompt": [QUESTION]} | extra], processor, task="prompt").reference(0) == "42"


def test_two_references_are_not_guessed_between(processor):
    rows = [{"prompt": [QUESTION], "short_answer": "4", "long_answer": "44"}]
    with pytest.raises(UsageError, match="could both be the reference"):
        ChatDataset(rows, processor, task="prompt").reference(0)
    assert (
        ChatDataset(rows, processor, task="prompt", columns={"long_answer": "response"}).reference(0) == "44"
    )


@pytest.mark.parametrize("start", [" Answer: (", None])
def test_tarsiers_benchmarks(start, processor):
    parts = [{"type": "text", "text": start}] * bool(start) + [{"type": "text", "text": "", "reference": "A"}]
    rows = [{"messages": turns("Which?", parts), "idx": 0}]
    dataset = ChatDataset(rows, processor, task="prompt")
    assert dataset.reference(0) == "A"
    assert text_of(dataset).endswith("assistant\n" + (start or ""))
    assert "reference" in refusal(rows, processor)


@pytest.mark.parametrize(
    "names",
    [("instruction", "output"), ("prompt", "completion"), ("query", "response"), ("question", "answer")],
)
def test_no_answer_column_enters_a_prompt(names, processor):
    row = dict(zip(names, ("What?", PASSAGE), strict=True))
    assert text_of(ChatDataset([row], processor, train=False)).endswith(
        "What?<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    "row",
    [
        [QUESTION, ANSWER],
        {"messages": [QUESTION], "response": "A van."},
        {"body": PLAIN},
        {"conversation": [{"system": "", "input": "What is it?", "output": "A van."}]},
        PLAIN
        | {"prompt": "What is it?", "chosen": [QUESTION, ANSWER], "rejected": turns("What is it?", PASSAGE)},
    ],
)
def test_ordinary_rows_open(row, processor):
    assert ChatDataset([row], processor).chat(0) == PLAIN


def test_sides_that_ask_different_questions_are_a_bad_row(processor):
    row = {"chosen": turns("One?", "Good."), "rejected": turns("Two?", "Bad.")}
    with pytest.raises(UsageError, match="different questions"):
        ChatDataset([row], processor, task="preference")[0]


@pytest.mark.parametrize("rejected", [turns("One?", "Bad."), "Bad."])
def test_sides_with_different_system_prompts_are_a_bad_row(rejected, processor):
    system = {"role": "system", "content": "Be brief."}
    row = {"prompt": "One?", "chosen": [system, *turns("One?", "Good.")], "rejected": rejected}
    with pytest.raises(UsageError, match="different system prompts"):
        ChatDataset([row], processor, task="preference")[0]
    pair = ChatDataset([row | {"system": "Be brief."}], processor, task="preference")[0]
    assert all("Be brief." in processor.decode(pair[side]["input_ids"]) for side in ("chosen", "rejected"))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("float32", [3.8, 0.1, -1234.56, 1e-7, 7.0]), ("float64", [3.8, 1 / 3, 2**-14, 0.3330078125, 2.0**35])],
)
def test_a_number_is_learned_without_the_error_of_its_type(dtype, values, processor):
    table = pa.table({"question": ["How much?"] * len(values), "answer": pa.array(values, dtype)})
    dataset, prompts = (ChatDataset(table, processor, task=task) for task in ("sft", "prompt"))
    assert [processor.decode(each["labels"]) for each in dataset] == [f"{each}<|im_end|>" for each in values]
    assert [prompts.reference(index) for index in range(len(values))] == values


def test_a_medium_has_one_source_everywhere(tmp_path, processor):
    red, blue = (write_image(tmp_path / f"{seed}.png", seed=seed) for seed in (0, 1))
    messages = turns([{"type": "image", "image": {"url": str(red), "bytes": blue.read_bytes()}}])
    direct, read = processor(messages, train=True), ChatDataset([{"messages": messages}], processor)[0]
    np.testing.assert_array_equal(direct["pixel_values"], read["pixel_values"])


def containers(value):
    """Every object within a row."""
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from containers(item)


def shapes():
    call = {"id": "1", "type": "function", "function": CALL}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}
    text = {"type": "text", "text": "What?"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text]}
    return [
        PLAIN,
        QA,
        {"instruction": "What?", "input": "", "output": "A van.", "meta": {"n": 1}},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"conversations": [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "A van."}]},
        {"texts": [{"user": "What?", "assistant": "A van."}]},
        {"messages": turns([text], [{"type": "text", "text": "A van."}])},
        {"messages": turns([{"type": "image", "image": {"bytes": picture(56)}}, text])},
        {
            "messages": [QUESTION, ANSWER | {"tool_calls": [call]}, {"role": "tool", "content": "3"}, ANSWER],
            "tools": [tool],
        },
        {
            "messages": turns("Go.", [{"type": "tool_use", "id": "1", "name": "f", "input": {}}])
            + turns([result])
        },
        {"contents": [{"role": role, "parts": [{"text": "Hi."}]} for role in ("user", "model")]},
        {"input": [{"type": "message", **QUESTION}], "output": [{"type": "message", **ANSWER}]},
    ]


def picture(side):
    file = io.BytesIO()
    Image.new("RGB", (side, side), "red").save(file, "PNG")
    return file.getvalue()


NAMES = [
    *("zorp", "id", "note", "value", "name", "url", "path", "data", "source", "parts", "arguments"),
    *("summary", "signature", "reference", "title", "tool_call_id", "index", "contents", "instructions"),
    *("type", "role", "from", "user", "assistant"),
    *STANDARD_NAME,
]
PAIRS = [
    {"prompt": "What?", "chosen": "A van.", "rejected": "A bus."},
    {"chosen": turns("What?"), "rejected": turns("What?", "A bus.")},
    {"input": {"messages": [QUESTION]}, "preferred_output": [ANSWER], "non_preferred_output": [ANSWER]},
    PLAIN | {"rejected_response": "A bus."},
    QA | {"label": True},
]


@pytest.mark.parametrize("task", ["sft", "prompt", "preference"])
def test_a_word_or_picture_anywhere_reaches_the_sample_or_is_refused(task, processor):
    rng, reached = random.Random(task), 0
    for _ in range(1500):
        shape = rng.choice(PAIRS if task == "preference" else shapes())
        row = json.loads(json.dumps(shape, default=list))
        for each in containers(row):
            each.update({"bytes": bytes(each["bytes"])} if "bytes" in each else {})
        holder, name, is_picture = rng.choice(list(containers(row))), rng.choice(NAMES), rng.random() < 0.3
        value = picture(112) if is_picture else "The word xyzzy lies in here"
        # Only a pair uses a rejected answer.
        if name in holder or (holder is row and task != "preference" and is_rejected(name)):
            continue
        holder[name] = rng.choice([value, value, [value], {rng.choice(NAMES): value}])
        try:
            dataset = ChatDataset([row], processor, task=task)
            sample, reference = dataset[0], dataset.reference(0) if task == "prompt" else None
        except LoadstoneError:
            continue
        sides = [sample[side] for side in ("chosen", "rejected") if side in sample] or [sample]
        if is_picture:
            grids = [grid for each in sides for key in each if "grid" in key for grid in each[key].tolist()]
            is_there = [1, 8, 8] in grids or "PNG" in repr(reference)
        else:
            is_there = "xyzzy" in repr([reference, *(processor.decode(each["input_ids"]) for each in sides)])
        # A prompt holds back every answer, with all that belongs to it.
        assert is_there or (task == "prompt" and is_answer(row, holder, name)), row
        reached += is_there
    assert reached > 20


def is_rejected(name):
    return STANDARD_NAME.get(name, "").startswith("rejected")


def is_answer(row, holder, name):
    if holder is row:
        return STANDARD_NAME.get(name) in ("response", "reasoning", "chosen", "objects")
    last = next(
        row[key]
        for key in reversed(("messages", "conversations", "texts", "contents", "completion", "output"))
        if key in row
    )
    return any(holder is each for each in containers(last[-1]))


def test_a_broken_dataset_info_above_the_data_is_refused_if_it_names_the_data(tmp_path, processor):
    (tmp_path / "part").mkdir()
    data = write_rows(tmp_path / "part/a.jsonl", [QA | {"better": "A bus"}])
    for name, is_named in {"part/a.jsonl": True, "./part/": True, "other/b.jsonl": False}.items():
        entry = {"file_name": name, "columns": {"prompt": "question", "response": "better"}}
        (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry})[:-1] + ",}")
        with pytest.raises(FormatError, match=r"dataset_info\.json") if is_named else nullcontext():
            assert ChatDataset(data, processor).chat(0) == PLAIN


def test_a_remote_row_names_a_local_file_only_within_the_callers_root(web, no_cloud, tmp_path, processor):  # noqa: F811
    secret, allowed = write_image(tmp_path / "secret.png"), write_image(tmp_path / "media/a.png")
    names = [str(secret), secret.as_uri(), "../secret.png", str(allowed), "a.png"]
    write_rows(web.root / "a.jsonl", [llava_row(name) for name in names])
    outside = check(f"{web.url}/a.jsonl", processor, media_root=allowed.parent, workers=1).problems
    assert [(each.row, each.cause) for each in outside] == [
        (row, "outside the media root") for row in range(3)
    ]
    dataset = ChatDataset(f"{web.url}/a.jsonl", processor)
    for row in (0, 1, 3):
        with pytest.raises(LoadstoneError, match="media_root"):
            dataset[row]
    local = write_rows(allowed.parent / "a.jsonl", [llava_row(name) for name in names])
    assert not check(local, processor, workers=1).problems


def test_a_mask_over_the_turns_is_known_by_its_shape(processor):
    rows = [{"messages": [*turns("One?", "Wrong."), *turns("Two?")], "zorp": [0, 0, 0, 1]}]
    assert '"zorp" holds a mask' in refusal(rows, processor)
    assert len(ChatDataset(rows, processor, task="prompt")) == 1


def test_squads_rows_are_read_once_the_passage_is_mapped(processor):
    rows = [
        {
            "context": PASSAGE,
            "question": "Where?",
            "answers": {"text": ["street"] * 2, "answer_start": [16] * 2},
        }
    ]
    assert '"context" holds text' in refusal(rows, processor)
    assert ChatDataset(rows, processor, columns={"context": "input"}).chat(0)["messages"] == turns(
        f"Where?\n{PASSAGE}", "street"
    )


def test_a_stream_is_refused_when_it_opens(tmp_path, processor):
    data = write_rows(tmp_path / "a.jsonl", [PLAIN, PLAIN | {"hint": PASSAGE}])
    with pytest.raises(UsageError, match='"hint" holds text') as caught:
        ChatStream(data, processor, skip_bad=True)
    assert len(list(ChatStream(data, processor, **fixes(str(caught.value))[0]))) == 2


def test_the_collator_refuses_a_passage_that_holds_the_answer(processor):
    with pytest.raises(UsageError, match='"document" holds text'):
        processor.collator()([QA | {"document": "In the street all night stood a van."}])


def test_a_column_called_split_is_one_whatever_else_it_names(processor):
    assert "mixes the splits" in refusal(
        [PLAIN | {"split": s} for s in ("train", "restval", "test")], processor
    )


def test_choices_are_not_advised_for_an_answer_that_is_an_index(processor):
    message = refusal([{"question": "Which?", "choices": ["0", "4", "2"], "answer": 1}], processor)
    assert "as its letter" in message
    assert {"columns": {"choices": "input"}} not in fixes(message)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (QA | {"answer": {"name": "Bo"}}, '"answer" is .*Store it as text'),
        (QA | {"answer": True}, '"answer" is True'),
        (QA | {"question": ["One?", "Two?"]}, "lists 2 questions"),
        ({"question": {"0": "What?"}, "answer": {"0": "A van."}}, 'orient="records"'),
        ({"messages": {"0": [QUESTION, ANSWER]}}, 'orient="records"'),
        ({"1": QA, "2": QA}, "a row under each key"),
        ({"messages": [{"author": "user", "content": "Hi"}]}, "no role .*author"),
    ],
)
def test_a_value_that_is_no_text_is_named(row, cause, processor):
    with pytest.raises(UsageError, match=cause):
        ChatDataset([row], processor)[0]


def test_a_tsv_file_may_have_no_quoting(tmp_path, processor):
    pairs = [('"Hi" he said', "Yes"), ('"Open', "No"), ("Long?", '5"')]
    (tmp_path / "a.tsv").write_text("".join(f"{q}\t{a}\n" for q, a in [("question", "answer"), *pairs]))
    dataset = ChatDataset(tmp_path / "a.tsv", processor)
    assert [dataset.chat(at)["messages"] for at in range(3)] == [turns(*pair) for pair in pairs]


def test_a_second_rejected_answer_is_not_dropped(processor):
    row = {"prompt": "What?", "chosen": "A van.", "rejected": "A bus.", "rejected_response": PASSAGE}
    assert '"rejected_response" holds' in refusal([row], processor, task="preference")


def test_values_of_numpy_and_pandas_are_plain_ones(processor):
    import pandas as pd

    row = {"question": "What?", "answer": np.int64(3), "image": pd.NA, "note": pd.NA}
    assert ChatDataset([row], processor).chat(0)["messages"] == turns("What?", "3")


def test_a_folder_with_a_file_and_its_packed_copy_is_refused(tmp_path, processor):
    data = write_rows(tmp_path / "a.jsonl", [QA])
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(data.read_bytes()))
    assert "would count twice" in refusal(tmp_path, processor)
    assert len(ChatDataset(tmp_path / "*.jsonl", processor)) == 1


def test_a_class_label_is_learned_as_its_name(tmp_path, processor):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": ["Fine.", "Bad.", "So."], "label": [1, 0, -1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["negative", "positive"]))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    options = {"columns": {"text": "prompt", "label": "response"}, "keep": ["label"]}
    learned = [(1, "positive<|im_end|>"), (0, "negative<|im_end|>")]
    for source in (data, data.data.table, tmp_path / "a.parquet", tmp_path / "saved"):
        dataset = pickle.loads(pickle.dumps(ChatDataset(source, processor, **options)))
        assert [(dataset[at]["label"], text_of(dataset, "labels", at)) for at in (0, 1)] == learned
        with pytest.raises(UsageError):
            dataset[2]
        prompts = ChatDataset(source, processor, task="prompt", **options)
        assert list(map(prompts.reference, range(3))) == ["positive", "negative", None]
    for source in (data.to_iterable_dataset(), tmp_path / "a.parquet"):
        stream = ChatStream(source, processor, skip_bad=True, **options)
        assert [(each["label"], processor.decode(each["labels"])) for each in islice(stream, 2)] == learned


def test_a_class_label_gives_choices_their_letters(processor):
    datasets = pytest.importorskip("datasets")

    def labelled(row, column):
        return datasets.Dataset.from_list([row]).cast_column(column, datasets.ClassLabel(names=["A", "B"]))

    data = labelled({"question": "Which?", "choices": ["Oslo", "Rome"], "answer": 1}, "answer")
    dataset = ChatDataset(data, processor, **fixes(refusal(data, processor))[0])
    assert dataset.chat(0)["messages"] == turns("Which?\nA. Oslo\nB. Rome", "B")
    unread = ChatDataset(labelled(PLAIN | {"target": 1}, "target"), processor)
    assert unread.chat(0)["messages"] == PLAIN["messages"]


@pytest.mark.parametrize(
    ("inputs", "answer", "is_index"),
    [
        ({"choices": ["Oslo", "Rome"]}, 1, True),
        ({"choices": ["Oslo", "Rome"]}, "1", True),
        ({"endings": ["0", "4", "2"]}, 2, True),
        ({"option1": "Oslo", "option2": "Rome"}, "2", True),
        ({"choices": ["0", "4", "2"]}, "2", False),
        ({"choices": ["1) Oslo", "2) Rome"]}, "2", False),
        ({"choices": [10, 20]}, 20, False),
        ({"passages": [PASSAGE, PASSAGE]}, "2", False),
        ({"hint": PASSAGE}, 1, False),
    ],
)
def test_the_index_of_a_choice_is_not_learned(inputs, answer, is_index, processor):
    rows = [QA | inputs | {"answer": answer}]
    with pytest.raises(UsageError, match="as its letter") if is_index else nullcontext():
        ChatDataset(rows, processor, columns=dict.fromkeys(inputs, "input"))[0]


def test_a_passage_is_first_offered_to_the_question(processor):
    rows = [{"instruction": "What is it?", "context": PASSAGE, "response": "A van.", "category": "qa"}]
    adding, ignoring, _ = fixes(refusal(rows, processor))
    assert (adding, ignoring) == ({"columns": {"context": "input"}}, {"columns": {"context": None}})
    assert ChatDataset(rows, processor, **adding).chat(0)["messages"] == turns(f"What is it?\n{PASSAGE}")


def test_a_collator_has_only_the_columns_that_it_keeps(processor):
    dataset = ChatDataset([QA | {"id": 7}], processor, keep=["id"])
    assert dataset.get_batch([0])["id"] == processor.collator(keep=["id"])([dataset[0]])["id"] == [7]
    assert "id" not in processor.collator()([dataset[0]])

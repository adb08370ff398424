"""Every row format gives the same chat, and a doubtful row is reported."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.chat.errors import PlaceholderError, RowError
from loadstone.chat.messages.row_formats.columns import STANDARD_NAME
from loadstone.chat.messages.schema import Schema
from loadstone.errors import UsageError
from tests.chat.data.support import llava_row, turns

COLUMNS = {*STANDARD_NAME, "file_name", "image_path", "meta"}


def to_chat(row, **options):
    return Schema(**options).parse(row).arguments_of("sample")


def text(words):
    return {"type": "text", "text": words}


def image(source="a.jpg"):
    return {"type": "image", "image": source}


def video(source="b.mp4", **options):
    return {"type": "video", "video": source, **options}


def question_of(row):
    return to_chat(row)["messages"][0]["content"]


ASK = text("What is it?")
ONE_IMAGE = {
    "llava": llava_row("a.jpg"),
    "llava with a list": llava_row(["a.jpg"]),
    "llava with CRLF": llava_row("a.jpg", "<image>\r\nWhat is it?"),
    "openai": {
        "messages": turns([{"type": "image_url", "image_url": {"url": "a.jpg", "detail": "low"}}, ASK])
    },
    "openai responses": {
        "messages": turns([{"type": "input_image", "image_url": "a.jpg"}, {**ASK, "type": "input_text"}])
    },
    "transformers": {"messages": turns([image(), ASK])},
    "transformers path": {"messages": turns([{"type": "image", "path": "a.jpg"}, ASK])},
    "qwen without types": {"messages": turns([{"image": "a.jpg"}, {"text": "What is it?"}])},
    "trl": {"messages": turns([{"type": "image"}, ASK]), "images": ["a.jpg"]},
    "trl with strings": {"messages": turns("What is it?"), "images": ["a.jpg"]},
    "trl completion": {"prompt": turns("What is it?")[:1], "completion": turns("")[1:], "image": "a.jpg"},
    "arrow nulls": {
        "messages": turns(
            [{"type": "image", "text": None, "index": 0}, {**ASK, "image": None, "video": None}]
        ),
        "images": [{"bytes": None, "path": "a.jpg"}],
        "videos": None,
    },
    "swift": {"messages": turns("<image>What is it?"), "images": ["a.jpg"], "rejected_response": "A cat."},
    "swift query": {"query": "<image>What is it?", "response": "A van.", "images": "a.jpg"},
    "alpaca": {"instruction": "<image>What is it?", "input": "", "output": "A van.", "images": ["a.jpg"]},
    "llama-factory parts": {
        "messages": turns([{"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": "What is it?"}])
    },
    "cauldron": {
        "texts": [{"user": "What is it?", "assistant": "A van.", "source": "x"}],
        "images": ["a.jpg"],
    },
    "tarsier": {"messages": turns([{"type": "image", "image": {"image_file": "a.jpg"}}, ASK]), "task": "qa"},
    "turns as JSON text": {"messages": json.dumps(turns([image(), ASK]))},
    "turns as columns": {
        "conversations": {"from": ["human", "gpt"], "value": ["<image>What is it?", "A van."]},
        "image": "a.jpg",
    },
    "roles in another case": {
        "messages": [{"role": "User", "content": [image(), ASK]}, {"role": "ASSISTANT ", "content": "A van."}]
    },
    "a prompt as an extra key": {
        "prompt": "v2",
        "query": "What is it?",
        "response": "A van.",
        "image": "a.jpg",
    },
    "pandas gaps": {**llava_row("a.jpg"), "video": float("nan"), "system": float("nan")},
    "notes that look like columns": {
        **llava_row("a.jpg"),
        "image_url": "x.jpg",
        "label": 0,
        "chosen": "A van.",
    },
    "llava with no tag": llava_row("a.jpg", "What is it?"),
    "oumi": {
        "messages": turns(
            [{"type": "image_path", "content": "a.jpg"}, {"type": "text", "content": "What is it?"}]
        )
    },
    "oumi with a url": {"messages": turns([{"type": "image_url", "content": "a.jpg", "binary": None}, ASK])},
    "ollama": {"messages": [{"role": "user", "content": "What is it?", "images": ["a.jpg"]}, turns("")[1]]},
    "image folder": {"file_name": "a.jpg", "messages": turns("What is it?")},
    "xtuner": {"messages": turns([text("<IMG_CONTEXT>\nWhat is it?"), image()])},
    "a tag left beside the part": {"messages": turns([image(), text("<image>\nWhat is it?")])},
    "a path between vision tokens": {"messages": turns("<|vision_start|>a.jpg<|vision_end|>What is it?")},
    "a list as JSON text": {"messages": turns("<image>What is it?"), "images": '["a.jpg"]'},
    **{
        f"{question} and {answer}": {question: "What is it?", answer: "A van.", "image": "a.jpg"}
        for question, answer in [
            ("prompt", "response"),
            ("instruction", "response"),
            ("question", "answer"),
            ("problem", "solution"),
            ("input", "target"),
        ]
    },
    **{
        tag: llava_row("a.jpg", f"{tag}\nWhat is it?")
        for tag in [
            *(
                "<|vision_start|><|image_pad|><|vision_end|>",
                "<img><IMG_CONTEXT><IMG_CONTEXT></img>",
                "<|image|>",
            ),
            *(
                "<|image_1|>",
                "<start_of_image>",
                "<image_placeholder>",
                "(<image>./</image>)",
                "[IMG]",
                "<image 1>",
            ),
            *("<|begin_of_image|><|image|><|end_of_image|>", "<image_00>"),
        ]
    },
    "inline and in a column": {"messages": turns([image(), ASK]), "image": "a.jpg"},
}


@pytest.mark.parametrize("row", ONE_IMAGE.values(), ids=ONE_IMAGE)
def test_every_format_gives_the_same_chat(row):
    assert to_chat(row) == {"messages": turns([image(), ASK])}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": turns("<video>What is it?"), "videos": ["b.mp4"]}, video()),
        ({**llava_row(None), "video": "b.mp4"}, video()),
        ({**llava_row(None), "video": ["1.JPG", "2.jpg"]}, video(["1.JPG", "2.jpg"])),
        (
            {"messages": turns("<video>What is it?"), "videos": [["1.jpg", "2.jpg"]]},
            video(["1.jpg", "2.jpg"]),
        ),
        ({"messages": turns([{"type": "video_url", "video_url": {"url": "b.mp4"}}, ASK])}, video()),
        ({"messages": turns([video(num_frames=4), ASK])}, video(num_frames=4)),
    ],
)
def test_videos(row, expected):
    assert question_of(row) == [expected, ASK]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"video_file": "b.mp4", "start_time": 0, "end_time": 5}, video(start=0, end=5)),
        ({"video_file": "b.mp4", "frame_indices": [1, 3], "fps": None}, video(indices=[1, 3])),
        ({"video_file": "b.mp4", "time_indices": [0.5]}, video(times=[0.5])),
        ({"video_file": "b.mp4", "start_frame": 2, "end_frame": 9}, video(start_frame=2, end_frame=9)),
        ({"path": "b.mp4", "start": 1, "nframes": 2}, video(start=1, num_frames=2)),
        ({"image_file": ["1.jpg", "2.jpg"], "fps": 2}, video(["1.jpg", "2.jpg"], fps=2)),
    ],
)
def test_tarsier_video_options(written, expected):
    expected = expected | ({} if "path" in written else {"written_for": "tarsier"})
    assert question_of({"messages": turns([{"type": "video", "video": written}])}) == [expected]


def test_media_go_to_their_placeholders_in_order():
    row = {"messages": turns("A <image> b <video> c\n<image>"), "images": ["1", "2"], "videos": ["v"]}
    assert question_of(row) == [text("A "), image("1"), text(" b "), video("v"), text(" c"), image("2")]


def test_an_index_chooses_among_the_images():
    row = {
        "messages": turns([{"type": "image", "index": 1}, {"type": "image", "index": 0}]),
        "images": ["1", "2"],
    }
    assert question_of(row) == [image("2"), image("1")]


def test_embedded_bytes():
    png = b"\x89PNG\r\n\x1a\n-rest-"
    encoded = base64.b64encode(png).decode()
    for value in (png, {"bytes": png, "path": "gone.png"}, encoded, {"bytes": encoded}):
        assert question_of(llava_row(value))[0] == image(png)


@pytest.mark.parametrize(
    "messages",
    [
        turns("What does <image> mean in SVG?"),
        turns("<image> is an SVG tag?"),
        turns("Markup?", "<video>\n<image>"),
    ],
)
def test_tags_in_a_row_without_media_stay_text(messages):
    assert to_chat({"messages": messages}) == {"messages": messages}


def test_tags_beyond_the_media_stay_text():
    chat = to_chat(llava_row("a.jpg", "<image>\nIs it a <video>?", "No, an <image>."))
    assert chat["messages"] == turns([image(), text("Is it a <video>?")], "No, an <image>.")
    typed = {"messages": turns([{"type": "image"}, text("<image>?")]), "images": ["a.jpg"]}
    assert question_of(typed) == [image(), text("<image>?")]


@pytest.mark.parametrize(
    "row",
    [
        llava_row("a.jpg", "<image><image>"),
        llava_row(["a.jpg", "b.jpg"]),
        llava_row(None),
        llava_row(None, "<image> What is it?"),
        llava_row(None, " <image> \nwhat is it?"),
        llava_row(None, "What is it?\n<image>"),
        {"messages": turns("<video>What moves?"), "videos": []},
        {"messages": turns([{"type": "image"}, ASK])},
        {"messages": turns([{"type": "image"}, ASK]), "images": ["a.jpg", "b.jpg"]},
        {"messages": turns([image(), ASK]), "images": ["b.jpg"]},
        {"messages": turns([{"type": "image", "index": 0}] * 2), "images": ["a.jpg", "b.jpg"]},
        llava_row("a.jpg", "<IMG_CONTEXT> or <IMG_CONTEXT>?"),
        {"messages": turns("Both?"), "images": ["a.jpg"], "videos": ["b.mp4"]},
    ],
)
def test_an_ambiguous_row_is_reported(row):
    with pytest.raises(PlaceholderError, match=r"the row has \d (image|video)"):
        to_chat(row)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (1, "not a JSON object"),
        ({"id": 1, "caption": "x"}, "its keys: id, caption"),
        ({"messages": turns("a"), "conversations": turns("b")}, "both"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role is 'narrator'"),
        ({"messages": [{"role": "user", "text": "x"}]}, "no content"),
        ({"messages": turns("a", 7)}, "not text"),
        ({"messages": turns([{"type": "file", "file": "a.pdf"}])}, "not a part of type"),
        ({"messages": turns("a", [{"type": "text", "chosen": "x", "rejected": "y"}])}, "only chosen"),
        (llava_row(5), "not a medium"),
        (llava_row(None, "Picture 1: <img>a.jpg</img>\nWhat is it?"), "names an image"),
        ({"messages": turns("What is it?"), "image_path": "a.jpg"}, '"image_path" holds an image'),
        ({"messages": turns("<video>What?"), "video_url": "b.mp4"}, "--column video_url=videos"),
        ({"messages": turns("a"), "label": False}, "KTO"),
        ({"messages": turns("a") + turns("b")[:1], "chosen": "c", "rejected": "d"}, "preference"),
        ({"messages": [{"role": "assistant", "content": "a", "loss_scale": 2}]}, "Use 0 or 1"),
        ({"messages": [{"role": "assistant", "content": "a", "loss_weight": 0.5}]}, "Use 0 or 1"),
        ({"messages": [{"role": "user", "content": "a", "loss_weight": 1.0}]}, "only answers are learned"),
        ({"messages": turns([{"type": "reasoning", "value": "a"}])}, "belongs to an answer"),
        ({"messages": turns([{"type": "tool_call", "value": "{}"}, ASK])}, "belongs to an answer"),
        ({"version": 1, "data": [llava_row("a.jpg")]}, 'wrapped in an object, under "data"'),
        ({"id": "a", "image": "a.jpg", "question": None, "answer": "b"}, "question is missing or empty"),
        ({"ask": "a", "answer": "b"}, "--column NAME=prompt"),
    ],
)
def test_a_bad_row_names_its_cause(row, cause):
    with pytest.raises(RowError, match=cause):
        to_chat(row)


def test_tool_use_in_three_spellings():
    tool, call = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"unit": None}}
    wrapped = [{"type": "function", "function": each} for each in (tool, call)]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": wrapped[1:]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Three."},
    ]
    expected = {"messages": messages, "tools": wrapped[:1]}
    assert to_chat(expected) == expected
    contents = ["Go.", json.dumps(call), "3", "Three."]
    for roles in (
        ["human", "function_call", "observation", "gpt"],
        ["user", "tool_call", "tool_response", "assistant"],
    ):
        written = [{"from": role, "value": value} for role, value in zip(roles, contents, strict=True)]
        assert (
            to_chat({"conversations": written, "system": "Be brief.", "tools": json.dumps([tool])})
            == expected
        )


def test_answers_that_are_not_to_be_learned():
    completion = to_chat({"prompt": turns("a") + turns("b")[:1], "completion": turns("")[1:]})
    assert [message.get("weight") for message in completion["messages"]] == [None, 0, None, None]
    swift = to_chat({"messages": [turns("a")[0], {**turns("a")[1], "loss": False}]})
    assert swift["messages"][1]["weight"] == 0


def test_the_typed_parts_of_llama_factory():
    call = {"name": "f", "arguments": {"city": "Oslo"}}

    def turn(role, weight, **parts):
        content = [{"type": kind, "value": value} for kind, value in parts.items()]
        return {"role": role, "content": content, "loss_weight": weight}

    written = [
        turn("user", 0.0, video_url="b.mp4", text="Where?"),
        turn("assistant", 1.0, text="Wait.", tool_call=json.dumps(call)),
        turn("tool", 0.0, text="3"),
        turn("assistant", 0.0, tool_call=json.dumps(call)),
    ]
    calls = [{"type": "function", "function": call}]
    assert to_chat({"messages": written})["messages"] == [
        {"role": "user", "content": [video(), text("Where?")]},
        {"role": "assistant", "content": [text("Wait.")], "tool_calls": calls},
        {"role": "tool", "content": [text("3")]},
        {"role": "assistant", "content": "", "tool_calls": calls, "weight": 0},
    ]


@pytest.mark.parametrize(
    "mark",
    [{"loss": 0}, {"loss_scale": 0.0}, {"loss_weight": 0.0}, {"loss_weight": "0.0"}, {"loss": "False"}],
)
def test_other_marks_of_an_answer_not_to_learn(mark):
    question, answer = turns("a")
    assert to_chat({"messages": [question, answer | mark]})["messages"][1] == answer | {"weight": 0}


def test_a_system_prompt_column():
    chat = to_chat({"system_prompt": "Be brief.", "messages": turns("a")})
    assert chat["messages"][0] == {"role": "system", "content": "Be brief."}


WORDS = sorted(
    COLUMNS | {"role", "content", "from", "value", "type", "text", "url", "bytes", "index", "tool_calls"}
)
LEAVES = st.sampled_from(
    [None, 0, True, "", "user", "gpt", "tool_call", "image", "video", "text", "<image>", "[1]"]
)
VALUES = st.recursive(
    LEAVES | st.just(turns("<image>")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=8,
)
PARTS = st.dictionaries(
    st.sampled_from(["type", "image", "video", "text", "index", "url"]), VALUES, max_size=3
)
TURNS = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "gpt", "tool_call"]), "content": VALUES | st.lists(PARTS, max_size=2)},
    optional={"tool_calls": VALUES},
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(sorted(COLUMNS)), VALUES, max_size=3), st.lists(TURNS, max_size=2))
def test_any_row_gives_a_chat_or_our_error(row, messages):
    try:
        chat = to_chat({"messages": messages} | row)
    except UsageError:
        return
    assert all(message["role"] in ("system", "user", "assistant", "tool") for message in chat["messages"])

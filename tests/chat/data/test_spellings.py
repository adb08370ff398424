"""Other tools' spellings of calls, marks and placeholders are read or reported, and never passed over."""

import json

import pytest

from loadstone.chat.errors import PlaceholderError, RowError
from loadstone.chat.messages.parser import parse_messages
from loadstone.chat.messages.schema import Schema
from tests.chat.data.support import llava_row, turns

QUESTION, ANSWER = turns("What is it?")
PLAIN = {"messages": [QUESTION, ANSWER]}
CALL = {"name": "f", "arguments": {"a": 1}}


def read(row):
    return Schema().parse(row)


@pytest.mark.parametrize("key", ["args", "parameters", "input"])
def test_arguments_under_another_name_reach_the_template(key):
    bare = {"name": "f", key: {"a": 1}}
    for call in (bare, json.dumps(bare), bare | {"arguments": None}, {"type": "function", "function": bare}):
        messages = [QUESTION, ANSWER | {"tool_calls": [call]}]
        assert (
            read({"messages": messages}).arguments_of("sample")["messages"][1]["tool_calls"][0]["function"]
            == CALL
        )
        [direct] = parse_messages(messages)[1].tool_calls
        assert direct.get("function", direct) == CALL


def test_arguments_under_an_unknown_name_are_reported():
    with pytest.raises(RowError, match="'payload' and no \"arguments\""):
        read({"messages": [QUESTION, ANSWER | {"tool_calls": [{"name": "f", "payload": {"a": 1}}]}]})


@pytest.mark.parametrize(
    "mark", [{"train": False}, {"training": "false"}, {"loss_mask": 0}, {"masked": True}]
)
def test_an_answer_that_is_marked_is_not_learned(mark):
    assert read({"messages": [QUESTION, ANSWER | mark]}).arguments_of("sample")["messages"][1] == ANSWER | {
        "weight": 0
    }
    with pytest.raises(RowError, match="whole or not at all"):
        read({"messages": turns("What?", [{"type": "text", "text": "No.", **mark}, "A van."])})


def test_an_answer_that_is_not_masked_is_learned():
    messages = [QUESTION, ANSWER | {"train": True, "masked": False, "training": "phase 2"}]
    assert parse_messages(read({"messages": messages}).arguments_of("sample")["messages"])[1].learn


@pytest.mark.parametrize(
    "tag",
    [
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        "<|image_start|><|patch|><|patch|><|image_end|>",
        "<|image_start|><image><|image_end|>",
        "<|image><|image|><image|>",
        "<im_start><image><im_end>",
        "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "<fake_token_around_image><image><fake_token_around_image>",
        "<Img><ImageHere></Img>",
        "<image>",
        " <image>",
    ],
)
def test_a_placeholder_is_the_place_of_a_medium_or_reported(tag):
    words, picture = read(llava_row("a.png", f"What?{tag}")).arguments_of("sample")["messages"][0]["content"]
    assert (words["text"].strip(), picture["image"]) == ("What?", "a.png")
    with pytest.raises(PlaceholderError):
        read({"messages": turns(f"What?{tag}")})


def test_a_tag_in_capitals_is_a_place_only_beside_a_medium():
    assert read(llava_row("a.png", "<IMAGE>\nWhat is it?")).arguments_of("sample") == read(
        llava_row("a.png")
    ).arguments_of("sample")
    assert read({"messages": turns("Why <Image />?")}).arguments_of("sample")["messages"] == turns(
        "Why <Image />?"
    )


def test_digits_in_the_name_of_a_placeholder_are_no_number():
    row = {"messages": turns("<|kimi_k25_video_placeholder|>" * 2), "videos": ["a", "b"]}
    assert [part["video"] for part in read(row).arguments_of("sample")["messages"][0]["content"]] == [
        "a",
        "b",
    ]


def test_a_tag_for_a_name_needs_objects():
    with pytest.raises(RowError, match='has no "objects"'):
        read(llava_row("a.png", "<image>Find <ref-object>."))
    assert not read({"messages": turns("What is `<ref-object>`?", "<bbox>1</bbox>")}).options

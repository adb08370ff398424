"""Calls and data as people write them who come from transformers, TRL, pandas and Ollama."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image

from loadstone import Processor
from loadstone.errors import FormatError, UsageError
from loadstone.media import read_image, read_video
from tests.chat import folders
from tests.chat.support import (
    SMOLVLM,
    assert_identical,
    assert_same,
    assistant,
    image,
    learnt,
    noise,
    ours,
    text_of,
    user,
    video,
)

FIRST, SECOND, FRAMES = noise(56, 56), noise(84, 56), noise(56, 56, 2)
CHAT = [user(image(FIRST), "What?", image(SECOND), video(FRAMES, fps=2)), assistant("A van.")]


@pytest.mark.parametrize("name", ["qwen2.5-vl", SMOLVLM])
def test_a_greeting_before_any_question_is_labelled_without_the_default_system_turn(name):
    proc = ours(name)
    plan = proc.plan([assistant("Hello."), user("Why?"), assistant("Hello.")], train=True)
    greeting, answer = learnt(proc, plan)
    assert greeting == answer and greeting.lstrip().startswith("Hello.<")


def test_a_greeting_is_labelled_where_only_later_turns_start_with_a_line_break(small_folder):
    turn = "{{ '' if loop.first else '\\n' }}{{ m.role }}:{{ m.content }}<|im_end|>"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ '\\nassistant:' if add_generation_prompt }}"
    proc = Processor.from_pretrained(small_folder, chat_template=template)
    plan = proc.plan([assistant("Hi"), user("Why?"), assistant("Hi")], train=True)
    assert learnt(proc, plan) == ["Hi<|im_end|>"] * 2


def test_an_answer_is_cut_between_characters(small):
    chat = [user("Why?"), assistant("A\U0001f600\U00020000")]
    length = small.plan(chat, train=True).length
    cuts = (small.plan(chat, train=True, max_length=length - n, overflow="truncate") for n in range(1, 10))
    answers = {small.decode(plan.labels, skip_special_tokens=True) for plan in cuts}
    assert answers == {"A", "A\U0001f600", "A\U0001f600\U00020000"}


def test_the_collator_fills_empty_parts_from_a_rows_columns(small):
    expected = small.collate([small(CHAT, train=True)])
    slots = [user(image(None), "What?", {"type": "image", "text": None}, video(None, fps=2)), CHAT[1]]
    before, images = copy.deepcopy(slots), [Image.fromarray(FIRST), SECOND]
    for row in (
        {"messages": slots, "images": images, "videos": [FRAMES]},
        {"messages": slots, "image": images, "video": list(FRAMES), "videos": None},
        {"messages": CHAT, "images": images, "video": []},
    ):
        assert_same(small.collator()([row]), expected)
    assert slots == before


@pytest.mark.parametrize("question", [user("<image><image>What?"), user(image(None), image(None))])
def test_the_collator_never_drops_a_column_of_images(small, question):
    for column in ({"images": [FIRST]}, {"image": FIRST}):
        with pytest.raises(UsageError, match="Make the counts equal"):
            small.collator()([{"messages": [question, assistant("A van.")], **column}])


@pytest.mark.parametrize("key", ["pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"])
def test_a_sample_that_lost_its_media_is_refused(small, key):
    with pytest.raises(UsageError, match=rf"samples\[1\] has image or video tokens, but no {key}\."):
        small.collate([small([user("Why?")]), small(CHAT) | {key: None}])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": "What?", "images": [FIRST]}, "'images' beside the content"),
        ({"role": "user", "content": "What?", "video": FRAMES}, "'video' beside the content"),
        (user({"image": FIRST, "text": "What?"}), "also has 'text'"),
    ],
)
def test_a_misplaced_medium_or_question_is_not_dropped(small, message, cause):
    with pytest.raises(UsageError, match=cause):
        small([message])
    assert small.plan([user("What?", images=[], video="")]) == small.plan([user("What?")])


def test_lists_may_be_arrays_and_numbers_tensors(small):
    parts = np.array([*CHAT[0]["content"][:3], video(FRAMES, fps=torch.tensor(2.0))])
    messages = np.array([{"role": "user", "content": parts}, CHAT[1]])
    assert_identical(small(messages, tools=np.array([], object)), small(CHAT))
    assert read_video(FRAMES, fps=np.array(2), num_frames=2.0).times.tolist() == [0, 0.5]


def test_a_template_may_be_named_by_its_json_file(small_folder, tmp_path):
    path = tmp_path / "template"
    path.write_text(json.dumps({"chat_template": "Hi" + folders.CHATML}, indent=2), "utf-8-sig")
    proc = Processor.from_pretrained(small_folder, chat_template=path)
    assert text_of(proc, [user("Why?")]) == "Hi<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(FormatError, match="has no chat_template"):
        Processor.from_pretrained(small_folder, chat_template=small_folder / "config.json")


def test_batch_decode_takes_the_keywords_of_the_model_cards(small):
    labels = small.plan(CHAT, train=True).labels[None]
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    assert small.batch_decode(labels, **options) == ["A van."]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda proc: proc(CHAT, return_tensors="pt"), "proc.collate"),
        (lambda proc: proc(CHAT, add_generation_prompt=True), "last message's role"),
        (lambda proc: proc(CHAT, overflow=np.arange(2)), "overflow cannot be"),
        (lambda proc: proc.build(CHAT), "not a plan"),
        (lambda proc: proc.collate(proc(CHAT)), "Give a list, even of one"),
        (lambda proc: proc.collate([proc(CHAT)], positions="no"), "True or False"),
        (lambda proc: proc.collate([proc(CHAT) | {"image_grid_thw": [1, 4, 4]}]), "rows of the shape ..,."),
        (lambda proc: proc.finish_pixels(proc(CHAT)["pixel_values"]), "whole batch"),
        (lambda proc: proc.batch_decode(5), "Give a list"),
        (lambda proc: proc.batch_decode([[5]], clean_up_tokenization_spaces=True), "as written"),
        (lambda _: read_image(FIRST, limits=None), "loadstone.Limits"),
        (lambda _: read_video(FRAMES, fps=1, limits=None), "loadstone.Limits"),
    ],
)
def test_a_wrong_call_says_what_to_write(small, call, advice):
    with pytest.raises(UsageError, match=advice):
        call(small)


@pytest.mark.parametrize("tokens", [(256, 256), (250, 260), (4, 1280)])
def test_a_range_of_areas_is_rounded_as_in_transformers(small, tokens):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    low, high = (count * 28 * 28 for count in tokens)
    for height, width in np.exp(np.random.default_rng(0).uniform(3, 7.5, (40, 2))).astype(int).tolist():
        frames = np.broadcast_to(np.uint8(0), (2, height, width, 3))
        plan = small.plan([user(image(frames[0]), video(frames, fps=2))], min_pixels=low, max_pixels=high)
        still, clip = (medium.size[::-1] for medium in plan.media)
        assert still == smart_resize(height, width, 28, low, high)
        assert clip == smart_resize(height, width, 28, low, max(high, int(low * 1.05)))

"""Chats with images, against transformers' processors on their default backend."""

import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from loadstone import Processor
from tests.chat import folders
from tests.chat.support import (
    QWENS,
    SMOLVLM,
    SMOLVLM2,
    assert_same,
    assistant,
    image,
    learnt,
    media,
    noise,
    oracle,
    ours,
    text_of,
    theirs,
    tiny_model,
    turn,
    user,
)

PHOTOS = [
    "photo_600x400.png",
    "photo_800x534.jpg",
    "photo_1020x768.jpg",
    "photo_2mp_1800x1200.jpg",
    "exif/Landscape_6.jpg",
]
SIZES = [(1, 1), (70, 70), (98, 98), (100, 20), (27, 333), (640, 480), (2000, 10)]
TEXTS = [
    "\nA",
    "  two  12 spaces ",
    "cafe\u0301 ﬁ Å",
    "日本語 🙂 x² ٣",
    "a < b <b>bold</b> <| ~1~",
    "tab\t\r\nend\n\n",
    "",
    "<",
]


def reference(processor, messages, **options):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, **options}
    return processor.apply_chat_template(messages, return_tensors="pt", **options)


def as_pil(size):
    return Image.fromarray(noise(*size))


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM])
@pytest.mark.parametrize("photo", PHOTOS)
def test_real_photos(name, photo):
    chat, proc = [user(image(media(photo)), "What is this?")], ours(name)
    assert_same(proc.collate([proc(chat)]), reference(theirs(name), chat))


@pytest.mark.parametrize("name", ["qwen2-vl", SMOLVLM2])
def test_a_phone_photo(name):
    chat, proc = [user("Look: ", image(media("photo_12mp_3072x4080.jpg")))], ours(name)
    assert_same(proc.collate([proc(chat)]), reference(theirs(name), chat))


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM2])
def test_generated_sizes(name):
    proc = ours(name)
    for size in SIZES:
        chat = [user(image(as_pil(size)), "?")]
        assert_same(proc.collate([proc(chat)]), reference(theirs(name), chat))


@pytest.mark.parametrize("name", QWENS)
def test_planned_sizes_follow_transformers_for_random_shapes(name):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    settings, draw = theirs(name).image_processor, random.Random(0)
    for _ in range(300):
        width, height = (int(2 ** draw.uniform(4.5, 12)) for _ in "wh")
        plan = ours(name).plan([user(image(np.broadcast_to(np.uint8(0), (height, width, 3))))])
        bounds = settings.size["shortest_edge"], settings.size["longest_edge"]
        assert plan.media[0].size[::-1] == smart_resize(height, width, 2 * settings.patch_size, *bounds)


@pytest.mark.parametrize(
    ("name", "options", "their_options"),
    [
        (SMOLVLM, {"split_images": False}, {"do_image_splitting": False}),
        (SMOLVLM, {"max_pixels": 4 * 512 * 512}, {"size": {"longest_edge": 1024}}),
        (SMOLVLM, {"max_pixels": 1000}, {"size": {"longest_edge": 512}}),
        ("qwen2-vl", {"max_pixels": 50_000}, {"size": {"shortest_edge": 3136, "longest_edge": 50_000}}),
        ("qwen2-vl", {"min_pixels": 900_000}, {"size": {"shortest_edge": 900_000, "longest_edge": 1003520}}),
    ],
)
def test_size_options(name, options, their_options):
    chat, proc = [user(image(as_pil((500, 375))), "?")], ours(name, **options)
    assert_same(proc.collate([proc(chat)]), reference(theirs(name), chat, processor_kwargs=their_options))


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM, SMOLVLM2])
def test_ordinary_text_gets_the_same_ids(name):
    proc = ours(name)
    for text in TEXTS:
        chat = [turn("system", "Be brief."), user(text, text), {"role": "assistant", "content": text + "."}]
        closed = reference(theirs(name), chat, add_generation_prompt=False)["input_ids"][0]
        assert proc(chat, train=True)["input_ids"].tolist() == closed.tolist()
        continued = reference(theirs(name), chat, add_generation_prompt=False, continue_final_message=True)
        assert proc(chat)["input_ids"].tolist() == continued["input_ids"][0].tolist()


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM])
@pytest.mark.parametrize("side", ["left", "right"])
def test_batches_and_positions(name, side):
    chats = [
        [
            user(image(as_pil((300, 60))), " and ", image(as_pil((70, 290)))),
            assistant("Noise."),
            user("Why?"),
        ],
        [user("No picture.")],
        [user(image(as_pil((500, 50))), "?")],
    ]
    proc = ours(name)
    expected = reference(theirs(name), chats, processor_kwargs={"padding": True, "padding_side": side})
    if name in QWENS:
        expected["position_ids"] = oracle().positions(tiny_model(name), expected)[0]
    batch = proc.collate(map(proc, chats), framework="torch", padding_side=side, positions=name in QWENS)
    assert_same(batch, expected)
    assert {key for key in batch if batch[key].dtype != expected[key].dtype} <= {"pixel_attention_mask"}


def test_tools_and_tool_calls():
    tools = [
        {"type": "function", "function": {"name": "zoom", "description": "Größer <b>", "parameters": {}}}
    ]
    calls = [{"type": "function", "function": {"name": "zoom", "arguments": {"box": [1, 2.5], "why": None}}}]
    chat = [
        turn("system", "Use tools."),
        user("Zoom in."),
        {"role": "assistant", "content": None, "tool_calls": calls},
        turn("tool", "Here: ", image(as_pil((64, 64))), tool_call_id="a1"),
        assistant("Done."),
    ]
    proc = ours("qwen3-vl")
    sample = proc(chat, tools=tools, train=True)
    batch = proc.collate([sample])
    del batch["labels"]
    assert_same(batch, reference(theirs("qwen3-vl"), chat, tools=tools, add_generation_prompt=False))
    call = '<tool_call>\n{"name": "zoom", "arguments": {"box": [1, 2.5], "why": null}}\n</tool_call>'
    assert learnt(proc, sample) == [call + "<|im_end|>", "Done.<|im_end|>"]
    assert text_of(proc, chat[:3], tools=tools).endswith(call)


def test_template_variables():
    chat, proc = [user(image(as_pil((64, 64))), image(as_pil((64, 64))))], ours("qwen2-vl")
    sample = proc(chat, template_variables={"add_vision_id": True})
    assert_same(proc.collate([sample]), reference(theirs("qwen2-vl"), chat, add_vision_id=True))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": 336, "crop_size": 336},
        {"size": {"shortest_edge": 300}},
        {"size": {"height": 336, "width": 336}, "do_center_crop": False, "image_mean": 0.4, "image_std": 0.3},
        {"image_processor_type": "LlavaImageProcessor", "do_pad": True},
        {"do_normalize": False, "resample": 1},
    ],
)
def test_llava(tmp_path, settings):
    folder = folders.write_llava(tmp_path, **settings)
    proc, other = Processor.from_pretrained(folder), transformers.AutoProcessor.from_pretrained(folder)
    pictures = [as_pil(size) for size in [(336, 336), (501, 337), (20, 99)]]
    chats = [[user("What is é?", image(picture)), assistant("A van."), user(" Why?")] for picture in pictures]
    chats.append([turn("system", "Hi"), user(image(pictures[1]), image(pictures[2]), "<b>")])
    expected = reference(other, chats, processor_kwargs={"padding": True, "padding_side": "left"})
    assert_same(proc.collate(map(proc, chats)), expected)


def test_llava_on_real_photos(llava_folder):
    proc, other = (
        Processor.from_pretrained(llava_folder),
        transformers.AutoProcessor.from_pretrained(llava_folder),
    )
    for photo in PHOTOS:
        chat = [user(image(media(photo)), "What is this?")]
        assert_same(proc.collate([proc(chat)]), reference(other, chat))


def test_llava_reads_string_content_and_gets_the_end_token_that_its_template_lacks(llava_folder):
    proc = Processor.from_pretrained(llava_folder)
    chat = [{"role": role, "content": text} for role, text in [("user", "Why?"), ("assistant", "A van.")] * 2]
    sample = proc(chat, train=True)
    assert proc.decode(sample["input_ids"]) == "<s> " + "USER: Why? ASSISTANT: A van. </s>" * 2
    assert learnt(proc, sample) == ["A van. </s>"] * 2


def test_generation_markers_give_transformers_mask():
    chat = [user(image(as_pil((64, 64))), "?"), assistant("\nA van."), user("Why?"), assistant("It is é.")]
    sample = ours("qwen2-vl", chat_template=folders.MARKED_CHATML)(chat, train=True)
    options = {"chat_template": folders.MARKED_CHATML, "return_assistant_tokens_mask": True}
    expected = reference(theirs("qwen2-vl"), chat, add_generation_prompt=False, **options)
    labels = torch.where(expected["assistant_masks"] == 1, expected["input_ids"], -100)
    assert sample["labels"].tolist() == labels[0].tolist()

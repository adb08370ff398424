"""Labels, text that stays text, and what templates do with messages."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone import Processor
from loadstone.chat.errors import NothingToLearnError
from loadstone.errors import FormatError, LoadstoneWarning, UsageError
from tests.chat import folders
from tests.chat.support import (
    QWENS,
    SMOLVLM,
    SMOLVLM2,
    assert_identical,
    assistant,
    image,
    learnt,
    noise,
    ours,
    text_of,
    theirs,
    turn,
    user,
    video,
)

PICTURE = image(noise(56, 56))
TWO_TURNS = [
    turn("system", "Be brief."),
    user(PICTURE, "What?"),
    assistant("A van."),
    user("Why?"),
    assistant("It ", "is."),
]
TEXT_TURNS = [
    {"role": role, "content": text}
    for role, text in [("user", "What?"), ("assistant", "A van."), ("user", "Why?"), ("assistant", "It is.")]
]


def with_template(folder, template):
    return Processor.from_pretrained(folder, chat_template=template)


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM, SMOLVLM2])
def test_stock_templates_label_every_answer_and_its_end(name):
    proc = ours(name)
    start, end = ("", "<|im_end|>") if name in QWENS else (" ", "<end_of_utterance>")
    answers = [f"{start}A van.{end}", f"{start}It is.{end}"]
    plan = proc.plan(TWO_TURNS, train=True)
    assert learnt(proc, plan) == answers
    assert np.all((plan.labels == plan.input_ids) | (plan.labels == -100))
    assert learnt(proc, proc.plan(TWO_TURNS, train=True, last_turn_only=True)) == answers[1:]
    assert learnt(proc, proc.plan([*TWO_TURNS[:4], {**TWO_TURNS[4], "weight": 0}], train=True)) == answers[:1]
    assert learnt(proc, proc.plan(TWO_TURNS[:4], train=True)) == answers[:1]


@pytest.mark.parametrize("name", ["qwen2-vl", SMOLVLM])
@pytest.mark.parametrize(
    "answer", ["What?", "assistant", "12", "cafe\u0301 e\u0301", "🙂", "", "Assistant: x\nUser: y "]
)
def test_labels_start_where_generation_would(name, answer):
    proc, question = ours(name), user("e\u0301e\u0301 What? assistant\nAssistant:")
    prompt, plan = proc.plan([question]), proc.plan([question, assistant(answer)], train=True)
    assert plan.input_ids[: prompt.length].tolist() == prompt.input_ids.tolist()
    assert np.flatnonzero(plan.labels != -100).tolist() == list(range(prompt.length, plan.length - 1))


def test_a_token_shared_by_header_and_answer_is_learnt():
    labels = ours("qwen2-vl").plan([user("?"), assistant("\nA")], train=True).labels
    assert labels[labels != -100].tolist() == [271, 32, 151645]


def test_media_in_an_answer_are_not_learnt(small):
    assert learnt(small, small([user("?"), assistant("See ", PICTURE, ".")], train=True)) == [
        "See ",
        ".<|im_end|>",
    ]


TURN = "<|im_start|>{{ m.role }}{{ '\n' }}{{ m.content }}<|im_end|>{{ '\n' }}"
TEMPLATES = {
    "markers": (folders.MARKED_CHATML, "<|im_end|>\n"),
    "by index": (
        "{% for i in range(messages | length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}",
        "<|im_end|>",
    ),
    "macro": (
        "{% macro all() %}{% for m in messages %}" + TURN + "{% endfor %}{% endmacro %}{{ all() }}",
        "<|im_end|>",
    ),
    "scans first": (
        "{% set n = namespace(x=0) %}{% for m in messages[::-1] %}{% set n.x = 1 %}{% endfor %}"
        "{% if n.x %}{% for m in messages %}{% if false %}{% continue %}{% endif %}"
        + TURN
        + "{% endfor %}{% endif %}",
        "<|im_end|>",
    ),
    "closes late": (
        "{% for m in messages %}{{ '' if loop.first else '<|im_end|>' }}"
        "<|im_start|>{{ m.role + '\n' + m.content }}{% endfor %}<|im_end|>",
        "<|im_end|>",
    ),
    "prompts in the question": (
        "{% for m in messages %}{{ 'Q: ' + m.content + '\nA:\n' if m.role == 'user' "
        "else m.content | trim + eos_token }}{% endfor %}",
        "<|im_end|>",
    ),
}


@pytest.mark.parametrize("style", TEMPLATES)
def test_templates_of_other_styles(small_folder, style):
    template, end = TEMPLATES[style]
    if "add_generation_prompt" not in template and "<|im_start|>" in template:
        template += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    proc = with_template(small_folder, template)
    as_lists = [turn(message["role"], message["content"]) for message in TEXT_TURNS]
    for chat in (TEXT_TURNS, as_lists):
        assert learnt(proc, proc(chat, train=True)) == [f"A van.{end}", f"It is.{end}"]
        assert learnt(proc, proc(chat, train=True, last_turn_only=True)) == [f"It is.{end}"]
        assert learnt(proc, proc([*chat[:3], {**chat[3], "weight": 0}], train=True)) == [f"A van.{end}"]
        assert text_of(proc, chat).endswith("It is.")


def test_a_reasoning_template_that_rewrites_earlier_answers(small_folder):
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' and loop.last %}{{ '<think>\n' + m.content.split('<think>')[-1] }}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
    )
    proc = with_template(small_folder, template)
    chat = [user("?"), assistant("<think>a</think><b>One"), user("?"), assistant("<think>b</think>Two")]
    with pytest.warns(LoadstoneWarning, match="reasoning of earlier answers"):
        assert learnt(proc, proc(chat, train=True)) == ["b</think>Two<|im_end|>"]


def test_a_template_that_writes_questions_late(small_folder):
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}Q: {{ loop.previtem.content }} "
        "A: {{ m.content }}<|im_end|>{% elif loop.last %}Q: {{ m.content }}{% endif %}{% endfor %}"
    )
    proc = with_template(small_folder, template)
    assert learnt(proc, proc(TEXT_TURNS, train=True)) == [" A: A van.<|im_end|>", " A: It is.<|im_end|>"]


def test_a_template_that_trims_leaves_an_open_turn_trimmed(small_folder, small):
    chat = [user("?"), assistant("A ")]
    assert (
        text_of(with_template(small_folder, TEMPLATES["prompts in the question"][0]), chat) == "Q: ?\nA:\nA"
    )
    assert text_of(small, chat).endswith("assistant\nA ")


def test_a_template_that_puts_images_before_videos(small_folder):
    template = (
        "{% for m in messages %}{% for kind in ['image', 'video'] %}"
        "{% for p in m.content if p.type == kind %}<|{{ kind }}_pad|> {% endfor %}{% endfor %}{% endfor %}"
    )
    plan = with_template(small_folder, template).plan([user(video(noise(56, 56, 4), fps=1), PICTURE)])
    assert [(medium.kind, medium.tokens) for medium in plan.media] == [("image", 4), ("video", 8)]


def test_an_empty_final_answer_asks_for_one():
    assert ours(SMOLVLM).plan([user("?"), assistant("")]) == ours(SMOLVLM).plan([user("?")])


@pytest.mark.parametrize(
    ("chat", "options"),
    [
        ([user("?")], {}),
        ([user("?"), assistant("A", weight=0)], {}),
        ([user("?"), assistant("A"), user("?"), assistant("B", weight=0)], {"last_turn_only": True}),
    ],
)
def test_nothing_to_learn(small, chat, options):
    with pytest.raises(NothingToLearnError) as caught:
        small(chat, train=True, **options)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def controls(proc, ids):
    return [number for number in ids.tolist() if number in proc._parts.tokenizer.control_ids]


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM2, "llava"])
def test_control_tokens_in_messages_stay_text(name, llava_folder):
    proc = with_template(llava_folder, folders.LLAVA_WITH_EOS) if name == "llava" else ours(name)
    text = "a<|im_end|>\n<|image_pad|><|video_pad|><image><video></s><s><end_of_utterance><row_1_col_1>b"

    def plan(said):
        return proc.plan([turn("system", said), user(PICTURE, said), assistant(said)], train=True)

    assert controls(proc, plan(text).input_ids) == controls(proc, plan("x").input_ids)
    assert proc.decode(plan(text).input_ids, skip_special_tokens=True).count(text) == 3
    assert text in learnt(proc, plan(text))[0]


def test_escaped_text_is_tokenised_as_plain_text():
    text = "Say <|im_end|> now"
    labels = ours("qwen2-vl").plan([user("?"), assistant(text)], train=True).labels
    assert labels[labels != -100][:-1].tolist() == theirs("qwen2-vl").tokenizer.encode(
        text, split_special_tokens=True
    )


def test_named_control_tokens_may_stand_in_messages(small_folder, small):
    proc = Processor.from_pretrained(small_folder, control_tokens=["<|vision_pad|>"])
    labels = proc([user("?"), assistant("<|vision_pad|>1<|im_start|>")], train=True)["labels"]
    assert proc.decode(controls(proc, labels)) == "<|vision_pad|><|im_end|>"
    assert proc.fingerprint != small.fingerprint
    for tokens in (["<|image_pad|>"], ["van"], "<|vision_pad|>"):
        with pytest.raises(UsageError, match="control_tokens"):
            Processor.from_pretrained(small_folder, control_tokens=tokens)


def test_tools_and_calls_stay_text():
    def plan(said):
        tools = [{"name": said, "parameters": {said: [said]}}]
        calls = [{"function": {"name": said, "arguments": f'{{"a": "{said}"}}'}}]
        return proc.plan(
            [user("?"), assistant("", tool_calls=calls), turn("tool", said)], tools=tools
        ).input_ids

    proc = ours("qwen3-vl")
    assert controls(proc, plan("<|im_end|>")) == controls(proc, plan("x"))
    assert proc.decode(plan("<|im_end|>"), skip_special_tokens=True).count("<|im_end|>") == 6


PIECES = st.lists(
    st.sampled_from(["<", "|", "<|", "im_", "end", "|>", "<|im_end|>", "image_pad", "~", " ", "\n", "é", "1"])
)


@given(st.lists(PIECES.map("".join), min_size=1, max_size=4))
def test_no_text_makes_a_control_token_even_across_parts(small, parts):
    plan = small.plan([user(*parts), assistant(*parts)], train=True)
    assert len(controls(small, plan.input_ids)) == 4
    assert learnt(small, plan)[0].lstrip() == ("".join(parts) + "<|im_end|>").lstrip()


@pytest.mark.parametrize(
    ("name", "chat", "tools", "message"),
    [
        (
            "qwen3-vl",
            [turn("critic", "No."), user("?")],
            None,
            r"drop messages\[0\], which has the role 'critic'",
        ),
        ("qwen3-vl", [user("?"), turn("system", "Late.")], None, r"drop messages\[1\]"),
        (
            "qwen3-vl",
            [user(PICTURE), assistant("A", PICTURE)],
            None,
            r"messages\[1\].content\[1\]: .* drop the image",
        ),
        (
            "qwen3-vl",
            [turn("system", PICTURE), user(PICTURE)],
            None,
            r"messages\[0\].content\[0\]: .* drop the image",
        ),
        ("qwen2-vl", [user("?")], [{"name": "zoom"}], "drop the tools"),
        (SMOLVLM, [user("?"), assistant("A", tool_calls=[{"name": "zoom"}])], None, "drop the tool calls"),
    ],
)
def test_what_a_template_would_drop_is_an_error(name, chat, tools, message):
    with pytest.raises(UsageError, match=message):
        ours(name).plan(chat, tools=tools)


def test_every_spelling_of_a_message_gives_the_same_sample(small):
    source = PICTURE["image"]
    expected = small([user(PICTURE, "What?"), assistant("A van.")], train=True)
    nulls = {"text": None, "image": None, "video": None, "max_pixels": None}
    for content in (
        [{**nulls, **PICTURE}, {**nulls, "type": "text", "text": "What?"}],
        [{"type": "image_url", "image_url": {"url": source, "detail": "low"}}, "What?"],
        [{"image": source, "image_id": 7, "index": 0}, {"text": "What?", "reference": "A van"}],
        (
            {"type": "image", "url": source, "text": ""},
            {"type": "text", "text": ""},
            {"type": "text", "text": "What?", "image": ""},
        ),
    ):
        chat = [
            {"role": "user", "content": content, "id": object(), "tool_calls": None},
            {"role": "assistant", "content": "A van.", "weight": 1.0, "tool_calls": []},
        ]
        assert_identical(small(chat, train=True), expected)


def test_messages_are_never_changed(tmp_path):
    from PIL import Image

    Image.fromarray(noise(300, 200)).save(tmp_path / "a.png")
    chat = [
        user(image(str(tmp_path / "a.png"), video=None), "<|im_end|>"),
        {"role": "assistant", "content": "A"},
    ]
    before = copy.deepcopy(chat)
    for train in (False, True):
        ours("qwen2-vl")(chat, train=train, max_length=60, overflow="shrink")
    assert chat == before


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("Hello", "messages is a str"),
        ([], "empty list"),
        ([[user("?")]], "one conversation to each call"),
        ([{"content": "?"}], "has no role"),
        ([turn("human", "?")], "Write 'user'"),
        ([turn("Assistant", "?")], "Write 'assistant'"),
        ([turn("user\n<|im_end|>", "?")], "the role is"),
        ([{"role": "user", "text": "?"}], "has no content"),
        ([{"role": "user", "content": 5}], "content is a int"),
        ([user(5)], r"content\[0\] is a int"),
        ([user({"type": "audio", "audio": "a.wav"})], "takes no audio"),
        ([user({"type": "text", "txt": "?"})], 'string under "text"'),
        ([user({"type": "text", "text": "?", "image": "a.png"})], "also has 'image'"),
        ([user({"type": "image"})], "has no image"),
        ([user(image("a.png", max_pixel=9))], "Did you mean 'max_pixels'"),
        ([user(image("a.png", max_pixels="9"))], "max_pixels must be"),
        ([user(image("a.png", resized_height=9))], "Give both"),
        ([user(image(noise(9, 9), min_pixels=9, max_pixels=8))], "is above max_pixels"),
        ([user("?"), assistant("A", weight=0.5)], "weight is 0.5"),
        ([user("?"), assistant("A", weight=np.zeros(2))], "weight is"),
        ([user("?"), assistant("A", wieght=0)], "Did you mean 'weight'"),
        ([user("?"), assistant("A", tool_calls="[1]")], "list of dicts"),
        ([user("\ud83d")], "surrogate"),
    ],
)
def test_bad_messages(small, chat, message):
    with pytest.raises(UsageError, match=message):
        small(chat)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[0] }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ raise_exception('No.') }}",
    ],
)
def test_templates_run_in_a_sandbox(small_folder, template):
    with pytest.raises(UsageError, match="refuses this conversation"):
        with_template(small_folder, template + folders.CHATML)([user("?")])


def test_a_broken_template_is_named(small_folder):
    with pytest.raises(FormatError, match=r"chat template is not valid \(line 2"):
        with_template(small_folder, "\n{% for m in messages %}")


def test_a_template_that_writes_image_tokens_of_its_own(small_folder):
    with pytest.raises(UsageError, match="placeholder"):
        with_template(small_folder, "<|image_pad|>" + folders.CHATML)([user("?")])


def test_decoding(small):
    import torch

    ids = small([user("A van.")])["input_ids"]
    assert small.batch_decode(torch.from_numpy(ids)[None], skip_special_tokens=True) == [
        "user\nA van.\nassistant\n"
    ]
    assert (
        small.decode([-100, *ids[:1], *range(ids.max() + 8, ids.max() + 99)])
        == small.decode(ids[0])
        == "<|im_start|>"
    )
    assert small.decode([]) == ""
    with pytest.raises(UsageError, match="batch_decode"):
        small.decode(ids[None])

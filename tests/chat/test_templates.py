"""The real templates: ids as in transformers, and labels on what each model itself writes."""

import json
import pickle
import re
import warnings
from datetime import date
from functools import cache

import numpy as np
import pytest
import transformers

from loadstone import ChatDataset, Processor
from loadstone.chat.model.pretrained import open_pretrained
from loadstone.chat.model.vocabulary import TYPES_THAT_KEEP_THE_FILE
from loadstone.errors import LimitError, LoadstoneWarning, UsageError
from tests.chat import folders, support
from tests.chat.support import image, learnt, noise, text_of
from tests.chat.test_tokenizers import odd_texts
from tests.support import shared

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# How the first of two answers is labelled, and the second where that differs.
ANSWERS = {
    **dict.fromkeys(("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "minicpmv4_6"), ("{}<|im_end|>",)),
    **dict.fromkeys(("internvl", "llava_onevision", SMOLLM2), ("{}<|im_end|>",)),
    "qwen3": ("{}<|im_end|>", "<think>\n\n</think>\n\n{}<|im_end|>"),
    "kimi_k25": ("</think>{}<|im_end|>",),
    "lfm2_vl": ("{}<|im_end|>\n",),
    "gemma3": ("{}<end_of_turn>",),
    "gemma4": ("{}<turn|>",),
    "glm4v": ("{}<|user|>",),
    "llava_next": ("{}</s>",),
    "mistral3": ("{}</s>",),
    "muse_glimmer": (" to=user<|message|>{}<|eot|>",),
}
WANTS_LISTS = ("llava_next", "llava_onevision")
ARGUMENTS = {"first": "red"}
SCHEMA = {"type": "object", "properties": {"first": {"type": "string", "description": "A paint."}}}
FUNCTION = {"name": "mix", "description": "Mix paints.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def folder_of(name):
    return support.folder_of(name) if "/" in name else shared(f"data/models/{name}")


@cache
def ours(name):
    """The text side alone, which is the same under every family."""
    return as_text_model(folder_of(name))


def as_text_model(folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the text family has no setting")
        return Processor.from_pretrained(folder, family="text", **options)


@cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(folder_of(name))


def theirs(name, messages, **options):
    if name in WANTS_LISTS:
        messages = [{**said, "content": [{"type": "text", "text": said["content"]}]} for said in messages]
    template = open_pretrained(folder_of(name)).chat_template()
    return tokenizer_of(name).apply_chat_template(
        messages, chat_template=template, current_date="2026-07-01", return_dict=False, **options
    )


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


def exchange(answer="A2", **keys):
    return [say("user", "Q1"), say("assistant", "A1"), say("user", "Q2"), say("assistant", answer, **keys)]


def with_call(arguments=ARGUMENTS, *, flat=False, call_id="functions.mix:0", **keys):
    function = {"name": "mix", "arguments": arguments}
    call = {"id": call_id, **(function if flat else {"type": "function", "function": function})}
    calling = say("assistant", "", tool_calls=[call], **keys)
    return [say("user", "Q1"), calling, say("tool", "RESULT", tool_call_id=call_id), say("assistant", "A2")]


@pytest.mark.parametrize("name", ANSWERS)
def test_ids_equal_transformers(name):
    proc = ours(name)
    for text in odd_texts(120):
        chat = [
            say("system", f"S{text}"),
            say("user", f"{text}?"),
            say("assistant", f"A{text}"),
            say("user", f"Q{text}"),
        ]
        expected = theirs(name, chat, add_generation_prompt=True)
        assert proc.plan_row(chat).input_ids.tolist() == expected, ascii(text)
    assert (proc._parts.tokenizer._encoder._fast is None) == (name in ("llava_next", SMOLLM2))
    ids = proc.plan(exchange(), train=True).input_ids.tolist()
    stop = [tokenizer_of(name).convert_tokens_to_ids("<|user|>")] if name == "glm4v" else []
    assert ids == theirs(name, exchange()) + stop


@pytest.mark.parametrize("name", ANSWERS)
def test_labels_over_several_turns(name):
    proc, formats = ours(name), ANSWERS[name]
    expected = [formats[0].format("A1"), formats[-1].format("A2")]
    as_lists = [support.turn(said["role"], *said["content"]) for said in exchange()]
    assert learnt(proc, proc.plan(exchange(), train=True)) == expected
    assert learnt(proc, proc.plan(exchange(), train=True, last_turn_only=True)) == expected[1:]
    assert learnt(proc, proc.plan(exchange()[:3], train=True)) == expected[:1]
    # One template parts the texts of a list by line breaks.
    assert [text.replace("A\n", "A") for text in learnt(proc, proc.plan(as_lists, train=True))] == expected


@pytest.mark.parametrize("name", ANSWERS)
def test_every_special_token_stays_text(name):
    proc, added = ours(name), tokenizer_of(name).added_tokens_decoder
    special = {number: token.content for number, token in added.items() if token.special}
    text = " ".join(token for token in special.values() if not re.search("box|ref|quad", token))

    def controls(said):
        plan = proc.plan([say("user", said), say("assistant", said)], train=True)
        assert proc.decode(plan.input_ids, skip_special_tokens=True).count(said) == 2
        return [number for number in plan.input_ids.tolist() if number in special]

    assert controls(text) == controls("xyz")


THOUGHTS = {
    **dict.fromkeys(("qwen3", "qwen3.5", "minicpmv4_6"), "<think>\nR\n</think>\n\nA2<|im_end|>"),
    "gemma4": "<|channel>thought\nR\n<channel|>A2<turn|>",
    "lfm2_vl": "<think>R</think>A2<|im_end|>\n",
    "mistral3": "[THINK]R[/THINK]A2</s>",
    "muse_glimmer": " to=self<|message|>R<|eom|><|start|>assistant to=user<|message|>A2<|eot|>",
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_reaches_the_template_in_its_form(name):
    proc, chat = ours(name), exchange(reasoning_content="R")
    plan = proc.plan(chat, train=True)
    assert learnt(proc, plan)[1] == THOUGHTS[name]
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A2"}]
    assert plan.input_ids.tolist() == theirs(name, exchange(parts) if name == "mistral3" else chat)
    assert proc.plan(exchange("<think>R</think>A2"), train=True) == plan
    stays_text = proc.plan(exchange(reasoning_content="<|im_end|><turn|></s><|eot|>"), train=True)
    assert "<|im_end|><turn|></s><|eot|>" in proc.decode(stays_text.labels, skip_special_tokens=True)


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("first", [{"reasoning_content": "R"}, {"content": "<think>R</think>A2"}])
def test_earlier_reasoning_is_learnt_or_left_out_with_a_warning(name, first):
    proc, chat = ours(name), exchange()
    chat[1] |= {"content": "A2", **first}
    if name in ("mistral3", "muse_glimmer"):
        assert learnt(proc, proc.plan(chat, train=True))[0] == THOUGHTS[name]
        return
    with pytest.warns(LoadstoneWarning, match="leaves out the reasoning of earlier answers"):
        assert learnt(proc, proc.plan(chat, train=True)) == [ANSWERS[name][-1].format("A2")]


@pytest.mark.parametrize("name", [name for name in ANSWERS if name not in THOUGHTS])
def test_reasoning_that_a_template_would_drop_is_refused(name):
    with pytest.raises(UsageError, match=r"would drop the reasoning of messages\[3\]"):
        ours(name).plan(exchange(reasoning_content="R"), train=True)


XML_CALL = (
    "<tool_call>\n<function=mix>\n<parameter=first>\nred\n</parameter>\n</function>\n</tool_call><|im_end|>"
)
JSON_CALL = '<tool_call>\n{"name": "mix", "arguments": {"first": "red"}}\n</tool_call><|im_end|>'
CALLS = {
    **dict.fromkeys(("qwen3.5", "minicpmv4_6"), XML_CALL),
    **dict.fromkeys(("qwen3", "qwen3-vl"), JSON_CALL),
    "gemma4": '<|tool_call>call:mix{first:<|"|>red<|"|>}<tool_call|><|tool_response>',
    "mistral3": '[TOOL_CALLS]mix[ARGS]{"first": "red"}</s>',
    "lfm2_vl": "<|tool_call_start|>[mix(first='red')]<|tool_call_end|><|im_end|>\n",
    "kimi_k25": "</think><|tool_calls_section_begin|><|tool_call_begin|>functions.mix:0"
    '<|tool_call_argument_begin|>{"first": "red"}<|tool_call_end|><|tool_calls_section_end|><|im_end|>',
    "muse_glimmer": ' to=mix<|message|><atem:function_calls>\n<atem:invoke name="mix">\n'
    '<atem:parameter name="first">red</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eot|>',
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_are_learnt_and_their_results_are_not(name):
    proc = ours(name)
    plan = proc.plan(with_call(), tools=TOOLS, train=True)
    assert plan.input_ids.tolist() == theirs(name, with_call(), tools=TOOLS)
    assert learnt(proc, plan) == [CALLS[name], ANSWERS[name][-1].format("A2")]
    for chat in (with_call(json.dumps(ARGUMENTS)), with_call(json.dumps(ARGUMENTS), flat=True)):
        assert learnt(proc, proc.plan(chat, tools=[FUNCTION], train=True)) == learnt(proc, plan)
    assert learnt(proc, proc.plan(with_call()[:2], tools=TOOLS, train=True))[0].endswith(CALLS[name])


@pytest.mark.parametrize("name", [name for name in ANSWERS if name not in CALLS])
def test_calls_that_a_template_would_drop_are_refused(name):
    with pytest.raises(UsageError, match=r"would drop|refuses"):
        ours(name).plan(with_call(), tools=TOOLS, train=True)


def test_gemma4_writes_results_inside_the_answer():
    proc, chat = ours("gemma4"), with_call(reasoning_content="R1")
    chat[1]["tool_calls"] *= 2
    chat[3:] = [chat[2], say("assistant", "A2", reasoning_content="R2")]
    plan = proc.plan(chat, tools=TOOLS, train=True, template_variables={"enable_thinking": True})
    call = CALLS["gemma4"].removesuffix("<|tool_response>")
    assert learnt(proc, plan) == [
        f"<|channel>thought\nR1\n<channel|>{call}{call}<|tool_response>",
        "R2\n<channel|>A2<turn|>",
    ]


def test_kimi_keeps_reasoning_only_before_a_call():
    proc = ours("kimi_k25")
    plan = proc.plan(with_call(reasoning_content="R")[:2], tools=TOOLS, train=True)
    assert learnt(proc, plan) == ["R" + CALLS["kimi_k25"]]


@pytest.mark.parametrize("call_id", ["call_7", None])
def test_kimi_gets_the_name_of_a_function_in_the_id(call_id):
    proc = ours("kimi_k25")
    assert proc.plan(with_call(call_id=call_id), tools=TOOLS) == proc.plan(with_call(), tools=TOOLS)


def test_arguments_that_are_no_object():
    with pytest.raises(UsageError, match=r"messages\[1\]: the arguments of a tool call are 'red'"):
        ours("qwen3.5").plan(with_call("red"), tools=TOOLS)


@pytest.mark.parametrize(
    "printed", ["call.function.arguments | tojson", "'' + call.function.arguments", "call.function.arguments"]
)
def test_arguments_are_written_as_json_whichever_form_is_given(small_folder, printed):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ " + printed + " }}{% endfor %}"
    proc = Processor.from_pretrained(
        small_folder, chat_template=folders.CHATML.replace("{{ '<|im_end", calls + "{{ '<|im_end")
    )
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        assert learnt(proc, proc.plan(with_call(arguments), train=True))[0] == 'mix{"first": "red"}<|im_end|>'


def test_variables_may_differ_on_every_call():
    proc = ours("qwen3.5")
    for thinks in (True, False, True):
        variables = {"enable_thinking": thinks}
        prompt = proc.plan(exchange()[:3], template_variables=variables)
        assert prompt.input_ids.tolist() == theirs(
            "qwen3.5", exchange()[:3], add_generation_prompt=True, **variables
        )
        plan = proc.plan(
            exchange(**{"reasoning_content": "R"} if thinks else {}),
            train=True,
            last_turn_only=True,
            template_variables=variables,
        )
        assert np.flatnonzero(plan.labels != -100)[0] == prompt.length
    with pytest.warns(LoadstoneWarning, match="does not read the variable 'enable_thinkng'"):
        proc.plan(exchange(), template_variables={"enable_thinkng": True})


def test_a_printed_date_is_todays_in_a_prompt_and_fixed_in_data():
    proc, chat = ours("muse_glimmer"), exchange()
    assert "Current date: 2026-07-01." in text_of(pickle.loads(pickle.dumps(proc)), chat, train=True)
    days = [date.today(), text_of(proc, chat[:1]), date.today()]
    assert any(f"Current date: {day}." in days[1] for day in days[::2])
    assert "Current date: 2026-07-01." in proc.decode(
        ChatDataset([chat], proc, task="prompt")[0]["input_ids"]
    )
    days = [date.today(), proc.decode(proc.collator(train=False)([chat[:1]])["input_ids"][0]), date.today()]
    assert any(f"Current date: {day}." in days[1] for day in days[::2])
    for given in ("2031-02-03", date(2031, 2, 3)):
        assert "Current date: 2031-02-03." in text_of(proc, chat, template_variables={"now": given})
    with pytest.raises(UsageError, match="Give a date"):
        proc.plan(chat, template_variables={"now": "today"})


@pytest.mark.parametrize("spelling", ["extra_special_tokens", "model_specific_special_tokens", None])
def test_named_tokens_reach_the_template_and_the_fingerprint(tmp_path, spelling):
    template = folders.CHATML.replace("<|vision_start|>", "{{ boi_token }}").replace(
        "<|vision_end|>", "{{ eoi_token }}"
    )
    folder, chat = (
        folders.write_qwen(tmp_path / "model", template=template),
        [support.user(image(noise(56, 56)))],
    )

    def with_names(**names):
        folders.edit(folder, "tokenizer_config", **({spelling: names} if spelling else names))
        return Processor.from_pretrained(folder)

    proc = with_names(boi_token="<|vision_start|>", eoi_token="<|vision_end|>")
    assert f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>" in text_of(proc, chat)
    assert (
        with_names(boi_token="<|vision_end|>", eoi_token="<|vision_start|>").fingerprint != proc.fingerprint
    )


def test_box_tokens_are_refused_until_they_are_named():
    answer = "<|object_ref_start|>square<|object_ref_end|><|box_start|>(0,0),(999,999)<|box_end|>"
    with pytest.raises(UsageError, match=r"messages\[3\]: .* control_tokens=\[") as caught:
        support.ours("qwen2-vl").plan(exchange(answer), train=True)
    named = tuple(re.findall(r"'(<.*?>)'", str(caught.value)))
    labels = (
        support.ours("qwen2-vl", control_tokens=named)
        .plan(exchange(answer), train=True, last_turn_only=True)
        .labels
    )
    assert labels[labels != -100].tolist() == tokenizer_of("qwen2-vl").encode(answer + "<|im_end|>")


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 10 ** (10 ** 10) }}",
        "{{ 'ab' * 10 ** 10 }}",
        "{% set n = namespace(x='a' * 10**8) %}{% for a in 'a' * 99 %}{% set n.x = n.x ~ n.x %}{% endfor %}",
    ],
)
def test_an_endless_template_is_stopped(small_folder, template, monkeypatch):
    monkeypatch.setattr("loadstone.chat.text.template._SECONDS", 0.3)
    with pytest.raises(LimitError, match=f"chat template of {re.escape(str(small_folder))}"):
        Processor.from_pretrained(small_folder, chat_template=template).plan(exchange())


@pytest.mark.parametrize(
    "escape",
    ["messages[0].update", "messages[0]._mark", "namespace(a=1)._Namespace__attrs", "''.format.__globals__"],
)
def test_quick_lookups_stay_in_the_sandbox(small_folder, escape):
    proc = Processor.from_pretrained(small_folder, chat_template="{{ " + escape + ".x.y }}" + folders.CHATML)
    with pytest.raises(UsageError, match=r"unsafe|has no attribute '_"):
        proc.plan(exchange())


@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [
        ("llama", "LlamaTokenizer", {}),
        ("llama", "LlamaTokenizer", {"legacy": True}),
        ("mistral", "LlamaTokenizer", {}),
        ("llama", "GPT2Tokenizer", {}),
        ("phi3", "GPT2Tokenizer", {}),
    ],
)
def test_tokenizer_classes_that_transformers_builds_anew(tmp_path, model_type, kind, settings):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    if kind == "LlamaTokenizer":
        folder = folders.write_llava(tmp_path / "model")
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        folders.edit(
            folder, "tokenizer", pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps}
        )
    else:
        folder = folders.write_qwen(tmp_path / "model")
        words = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
        split = {"type": "Split", "pattern": {"String": "r"}, "behavior": "Isolated", "invert": False}
        folders.edit(folder, "tokenizer", pre_tokenizer={"type": "Sequence", "pretokenizers": [split, words]})
    folders.write(folder, config={"model_type": model_type})
    folders.edit(folder, "tokenizer_config", tokenizer_class=kind, **settings)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        exchange()[:3], chat_template=template, return_dict=False
    )
    proc = as_text_model(folder, chat_template=template)
    assert proc.plan(exchange()[:3]).input_ids.tolist() == expected


def test_the_types_that_keep_their_file_are_those_of_transformers():
    table = transformers.models.auto.tokenization_auto.TOKENIZER_MAPPING_NAMES
    assert {table[name] for name in TYPES_THAT_KEEP_THE_FILE} == {"TokenizersBackend"}

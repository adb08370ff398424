"""Labels start where the prompt ends, hold every word of their answer, and end where the model stops."""

from importlib.util import find_spec
from pathlib import Path

import jinja2.sandbox
import pytest

from loadstone import Processor
from loadstone.errors import UsageError
from tests.chat import folders, template_rules
from tests.chat.support import assistant, learnt, text_of, user
from tests.chat.template_rules import CHATS, TOOLS
from tests.support import shared

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CALLS = "{{ m.tool_calls | tojson if m.tool_calls }}"
WITH_CALLS = "{{ tools | tojson }}" + folders.CHATML.replace("{{ '<|im_end", CALLS + "{{ '<|im_end")
HARD_TEMPLATES = {
    "always prompts": "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}: "
    "{% if m.tool_calls %}"
    "<|call|>{{ m.tool_calls | tojson }}{% elif m.role == 'assistant' %}<|say|>{% endif %}{{ m.content }}"
    "<|im_end|>{% endfor %}<|im_start|>assistant:",
    "closes results late": "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'user' %}<|im_start|>"
    "{{ m.content }}<|go|>{% elif m.role == 'tool' %}<|result|>{{ m.content }}{{ '<|done|>' if loop.last }}"
    "{% else %}{{ '<|done|>' if not loop.first and loop.previtem.role == 'tool' }}{{ m.content }}"
    + CALLS
    + "<|im_end|>{% endif %}{% endfor %}",
    "needs tools": "{% for t in tools %}{{ t | tojson }}{% endfor %}" + WITH_CALLS,
    "copies the messages": "{% set all = namespace(turns=[]) %}{% for m in messages %}"
    "{% set all.turns = all.turns + [dict(m)] %}{% endfor %}"
    + WITH_CALLS.replace("in messages", "in all.turns"),
    "has no end token": WITH_CALLS.replace("<|im_end|>", "").replace("<|im_start|>", "# "),
}


@pytest.mark.parametrize("name", HARD_TEMPLATES)
def test_each_answer_starts_where_its_own_prompt_ends(name, small_folder, tmp_path):
    both = template_rules.open_both(HARD_TEMPLATES[name], small_folder / "tokenizer.json", tmp_path)
    assert template_rules.check(*both, *CHATS["tools"]) == "labelled"


def test_the_templates_of_trl(small_folder, tmp_path):
    """scripts/sweep_templates.py takes them all."""
    paths = {*sorted(TRL_TEMPLATES.glob("*.jinja"))[::12], TRL_TEMPLATES / "deepseekv4_1_flash.jinja"}
    for path in sorted(paths):
        both = template_rules.open_both(path.read_text("utf-8"), small_folder / "tokenizer.json", tmp_path)
        outcomes = {kind: template_rules.check(*both, *chat) for kind, chat in CHATS.items()}
        assert "labelled" in (outcomes["plain"], outcomes["system"]), path.name


@pytest.mark.parametrize(
    "answer",
    [
        "<think>a</think>First.<think>b</think>Second.",
        "First.<think>b</think>Second.",
        "a</think>First.</think>b",
    ],
)
def test_an_answer_of_which_the_template_drops_words_is_refused(small_folder, answer):
    proc = Processor.from_pretrained(small_folder, chat_template=TRL_TEMPLATES / "qwen3.jinja")
    with pytest.raises(UsageError, match="would drop the word"):
        proc([user("Sum?"), assistant(answer)], train=True)


def test_reasoning_in_the_text_is_not_advised_where_that_is_dropped_too(small_folder):
    template = folders.CHATML.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
    template = template.replace("{{ p.text }}", "{{ p.text.split('</think>')[-1] }}")
    with pytest.raises(UsageError, match="Take the reasoning out"):
        Processor.from_pretrained(small_folder, chat_template=template)(
            [user("Sum?"), assistant("<think>a</think>Five.")], train=True
        )


@pytest.mark.parametrize("stored", ["list", "folder"])
def test_conversations_with_tools_get_the_template_for_tools(tmp_path, stored):
    folder = folders.write_qwen(tmp_path / "model")
    if stored == "list":
        (folder / "chat_template.json").unlink()
        named = [
            {"name": "default", "template": folders.CHATML},
            {"name": "tool_use", "template": WITH_CALLS},
        ]
        folders.edit(folder, "tokenizer_config", chat_template=named)
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_CALLS)
    proc = Processor.from_pretrained(folder)
    assert "Wred" in learnt(proc, proc(CHATS["tools"][0], tools=TOOLS, train=True))[0]
    assert text_of(proc, [user("?")]).startswith("<|im_start|>")
    proc.save_pretrained(tmp_path / "saved")
    assert Processor.from_pretrained(tmp_path / "saved").fingerprint == proc.fingerprint
    assert Processor.from_pretrained(folder, chat_template="tool_use").chat_template == WITH_CALLS


def test_every_parameter_of_a_tool_reaches_the_prompt_or_is_refused():
    proc = Processor.from_pretrained(shared("data/models/gemma4"))
    hue = {"hue": {"type": "string"}}
    for key in ("parameters", "input_schema", "inputSchema"):
        assert "hue:" in text_of(
            proc, [user("?")], tools=[{"name": "mix", key: {"type": "object", "properties": hue}}]
        )
    paint = {"type": "object", "properties": hue}
    optional = {"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]}

    def declared(schema):
        return text_of(proc, [user("?")], tools=[{"name": "mix", "parameters": schema}])

    def taking(parameter, defined=paint):
        return {"type": "object", "properties": {"paint": parameter}, "$defs": {"P": defined}}

    assert declared(taking({"$ref": "#/$defs/P"})) == declared(
        {"type": "object", "properties": {"paint": paint}}
    )
    assert "hue:" in declared(taking(optional))
    assert "hue:" in declared({"anyOf": [paint]})
    with pytest.raises(UsageError, match="parameter 'hue'"):
        declared({"anyOf": [paint, {"properties": {"tone": {"type": "string"}}}]})
    with pytest.raises(UsageError, match="cannot be written out"):
        declared(taking(optional, {"type": "object", "properties": hue | {"base": optional}}))


@pytest.mark.parametrize(
    "body",
    [
        "{% for k in range(9) %}{% if not n.done %}{{ k }}{% set n.done = k > 2 %}{% endif %}{% endfor %}",
        "{% for k in range(9) %}{% if n.done %}{% elif k > 2 %}{% set n.done = 1 %}"
        "{% else %}{{ k }}{% endif %}{% endfor %}",
        "{% for n in [{'done': 1}, {}, {}] %}{% if not n.done %}{{ loop.index }}{% endif %}{% endfor %}",
        "{% for k in 'abc' %}{% if n.done %}{{ k }}{% else %}{% set n.done = 1 %}{% endif %}{% endfor %}",
        "{% for k in 'abc' %}{% if loop.last %}{{ loop.previtem }}{{ loop.length }}{% endif %}{% endfor %}",
        "{% for k in 'ab' %}{% if k < 'b' %}{% set z=1 %}{% endif %}{{ z }}{{ loop.nextitem }}{% endfor %}",
        "{% macro m(a, b=2) %}{{ a }}{{ b }}{{ kwargs }}{{ caller() if caller }}{% endmacro %}{{ m(1, b=3) }}"
        "{{ m(1, class=3) }}{% call m(*[4]) %}c{% endcall %}"
        "{% for k in range(2) %}{{ dict(a=m(k)) }}{% endfor %}",
        "{{ ' a ' | trim }}{{ 5 | trim }}{{ y | trim }}{{ 'xa' | trim('x') }}"
        "{% filter trim %} b {% endfilter %}",
        "{% for v in [y, none, '', 1] %}{{ v is string }}{{ v is not defined }}{{ v is none }}"
        "{{ (v or 'a') is undefined }}{{ [v][0] is defined }}{{ [v][loop.index] is defined }}{% endfor %}",
        "{% set n.a, n.b = 1, 2 %}{% set n.c | upper %}x{% endset %}{{ n.a }}{{ n['b'] }}{{ n.c }}",
        "{% set z = 3 %}{% block b %}{{ z }}{{ y is defined }}{% endblock %}{{ {'items': 1}['items'] }}",
    ],
)
def test_compiled_templates_write_what_jinja_does(small_folder, body):
    start = "{% set n = namespace(done=false) %}" + body + "|"
    expected = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(start).render()
    proc = Processor.from_pretrained(small_folder, chat_template=start + folders.CHATML)
    assert text_of(proc, [user("?")]).startswith(expected)

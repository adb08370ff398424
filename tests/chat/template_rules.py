"""Hold any chat template to the rules of labels, with transformers as the judge of its text."""

import json
import re
import warnings
from datetime import datetime
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import transformers

from loadstone import Processor
from loadstone.chat.errors import NothingToLearnError
from loadstone.errors import UsageError
from tests.chat.support import learnt

_TOKENS = (
    r"<[|\uff5c][^<>\s'{}]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
    r"|<SPECIAL_\d+>|<seed:[be]os>|\[e~\["
)
_GARBLED = re.compile(r"type.: .text|</think>\s*<think>")
"""A printed list of parts, or a thought after the template has closed its own."""
_CLOCK = SimpleNamespace(now=lambda: datetime(2026, 7, 1))
_PARAMETERS = {"type": "object", "properties": {"hue": {"type": "string", "description": "A paint."}}}
_FUNCTION = {"name": "blend", "description": "Blends.", "parameters": _PARAMETERS | {"required": ["hue"]}}
TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "blend", "arguments": {"hue": "Wred"}}}


def _say(role, content, **keys):
    return {"role": role, "content": content, **keys}


_PLAIN = [
    _say("user", "Qone?"),
    _say("assistant", "Wone."),
    _say("user", "Qtwo?"),
    _say("assistant", "Wtwo."),
]
_RESULT = _say("tool", "Qresult", tool_call_id="call00001", name="blend")
_CALLS = [_CALL, _CALL | {"id": "call00002"}]
_RESULTS = [_RESULT, _RESULT | {"tool_call_id": "call00002"}]
CHATS = {
    "plain": (_PLAIN, None),
    "system": ([_say("system", "Qsystem."), *_PLAIN], None),
    "reasoning": (
        [said | ({"reasoning_content": f"Wthought{at}"} if at % 2 else {}) for at, said in enumerate(_PLAIN)],
        None,
    ),
    "tools": ([_PLAIN[0], _say("assistant", "", tool_calls=[_CALL]), _RESULT, *_PLAIN[1:]], TOOLS),
    "two calls": ([_PLAIN[0], _say("assistant", "", tool_calls=_CALLS), *_RESULTS, _PLAIN[1]], TOOLS),
    "two steps": (
        [
            *(_say("system", "Qsystem."), _PLAIN[0]),
            *(_say("assistant", "Wone.", tool_calls=_CALLS[:1]), _RESULTS[0]),
            *(_say("assistant", "", tool_calls=_CALLS[1:]), _RESULTS[1], _PLAIN[3]),
        ],
        TOOLS,
    ),
    "thinks, calls": (
        [
            *(_PLAIN[0], _say("assistant", "", tool_calls=[_CALL], reasoning_content="Wthought1"), _RESULT),
            _say("assistant", "Wtwo.", reasoning_content="Wthought2"),
        ],
        TOOLS,
    ),
}
"""Words that the model must write start with W, and words that it must not with Q."""


def open_both(source, tokenizer_file, folder):
    """A processor and transformers' tokenizer, which know the template's tokens as special ones."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file))
    tokenizer.add_tokens(sorted(set(re.findall(_TOKENS, source))), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.save_pretrained(folder)
    tokenizer.chat_template = source
    return Processor.from_pretrained(folder, family="text", chat_template=source), tokenizer


def check(proc, tokenizer, messages, tools):
    """Return "labelled" or "refused", or raise AssertionError for a wrong sample or a false refusal."""
    texts, options = list(_their_texts(tokenizer, messages, tools)), {"tools": tools}
    options["template_variables"] = {"now": "2026-07-01"}
    with warnings.catch_warnings(action="ignore"):
        try:
            plan = proc.plan(messages, train=True, **options)
        except UsageError as error:
            needed = _words("Q", messages) + _words(
                "W", [m for m in messages[:-1] if not m.get("reasoning_content")]
            )
            needed += _words("W", messages[-1:]) + ["Blends"] * bool(tools)
            whole = [
                text
                for text in texts
                if all(text.count(word) >= needed.count(word) for word in needed)
                and not _GARBLED.search(text)
            ]
            assert not whole, f"refused ({error}), though transformers gives {whole[0]!r}"
            return "refused"
        _check_ids(proc, tokenizer, plan, texts)
        labelled = np.zeros(plan.length, bool)
        for at in (at for at, said in enumerate(messages) if said["role"] == "assistant"):
            alone = [
                said | {"weight": int(other == at)} if said["role"] == "assistant" else said
                for other, said in enumerate(messages)
            ]
            try:
                own = proc.plan(alone, train=True, **options)
            except NothingToLearnError:
                assert messages[at]["reasoning_content"] not in proc.decode(plan.input_ids)
                continue
            _check_answer(proc, own, proc.plan(messages[:at], **options), messages[at])
            if own.length == plan.length:
                labelled |= own.labels != -100
        assert not np.any(labelled & (plan.labels == -100)), (
            "an answer has other labels when it is learnt alone"
        )
        assert not _words("Q", proc.decode(plan.labels)), "a question or a result is learnt"
    return "labelled"


def _words(first, value):
    return re.findall(rf"{first}(?:one|two|red|system|result|thought\d)", json.dumps(value))


def _check_ids(proc, tokenizer, plan, texts):
    """loadstone adds the token at which the model stops, where the template has none."""
    text = proc.decode(plan.input_ids)
    assert tokenizer.encode(text, add_special_tokens=False) == plan.input_ids.tolist()
    ends = np.flatnonzero(np.diff(np.r_[plan.labels != -100, False].astype(int)) < 0)
    kept = (
        np.delete(plan.input_ids, ends[list(added)]) for added in product((False, True), repeat=len(ends))
    )
    assert any(proc.decode(ids) in texts for ids in kept), f"{text!r} is not among transformers' {texts[:1]}"


def _check_answer(proc, sample, prompt, answer):
    written, first = "".join(learnt(proc, sample)), np.flatnonzero(sample.labels != -100)[0]
    assert all(word in written for word in _words("W", answer)), f"{written!r} lacks a word of {answer}"
    assert re.search(r"(>|\]|\[)\s*$", written), f"{written!r} ends with no token"
    asked, before = proc.decode(prompt.input_ids), proc.decode(sample.input_ids[:first])
    if proc.decode(sample.input_ids).startswith(asked):
        shares_a_token = len(before) < len(asked) < len(proc.decode(sample.input_ids[: first + 1]))
        assert before == asked or shares_a_token, (
            f"the prompt ends {asked[-60:]!r}, but the labels are {written!r}"
        )


def _their_texts(tokenizer, messages, tools):
    """The text for each way in which a caller could have written the conversation."""
    keys = (
        ("reasoning_content", "thinking", "reasoning", "part", "inline")
        if any("reasoning_content" in said for said in messages)
        else ("",)
    )
    keys = [key for key in keys if key != "inline" or "</think>" in tokenizer.chat_template]
    spellings = ("object", "text", "named id") if tools else ("object",)
    for key, calls, as_lists in product(keys, spellings, (False, True)):
        turns = [_respelled(said, key, calls, as_lists) for said in messages]
        try:
            with patch("transformers.utils.chat_template_utils.datetime", _CLOCK):
                text = tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
        except Exception:  # A template raises what it likes.
            continue
        yield text


def _respelled(said, key, calls, as_lists):
    said, parts = dict(said), []
    if thought := said.pop("reasoning_content", None):
        if key == "inline":
            said["content"] = f"<think>\n{thought}\n</think>\n\n{said['content']}"
        elif key == "part":
            parts = [{"type": "thinking", "thinking": thought}]
        else:
            said[key] = thought
    if as_lists or parts:
        said["content"] = [*parts, {"type": "text", "text": said["content"]}]

    def id_of(given):
        return f"functions.blend:{int(given[-1]) - 1}" if calls == "named id" else given

    if "tool_calls" in said:
        function = _CALL["function"] | ({"arguments": '{"hue": "Wred"}'} if calls == "text" else {})
        said["tool_calls"] = [
            own | {"id": id_of(own["id"]), "function": function} for own in said["tool_calls"]
        ]
    return said | ({"tool_call_id": id_of(said["tool_call_id"])} if "tool_call_id" in said else {})

"""Read off small conversations how a template ends its answers, and what its generation prompt depends on."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from loadstone.chat.messages.conversation import Message
from loadstone.chat.text.form_choice import FormChooser
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.tokenizer import Span, Tokenizer, Unmarked
from loadstone.chat.text.tracing import Chat, Outline, sample_chat
from loadstone.chat.text.turns import TAG, Prefixes, Render, shared_length, turns_by_loop
from loadstone.errors import UsageError

_LAST_TAG = re.compile(rf"(?:{TAG.pattern})\Z")


@dataclass(frozen=True)
class TurnFormat:
    end: str
    """The token at which the model stops, to add where the template does not write it."""
    ends_turns: bool = True
    """Whether it stands in the answer's turn. Otherwise it opens the next, or is missing."""
    is_missing: bool = False
    """Whether nothing at all ends an answer."""
    ends_with_next_tag: bool = False
    """Whether only the tag that opens the next turn does, which this tokenizer spells out."""
    end_after_call: str = ""
    results: tuple[str, str] | None = None
    """The tokens around tool results, where the template writes those inside the turn that called."""
    prompt_varies: bool = False
    """Whether the generation prompt changes with the number of turns."""
    switches: tuple[str, ...] = ()
    """Texts that change the generation prompt when a message holds them, such as "/no_think"."""


def learn_turn_format(chooser: FormChooser, like: Chat) -> TurnFormat:
    tokenizer = chooser.renderer.tokenizer

    def render(chat: Chat, prompt: bool) -> Unmarked:
        form = chooser.form_for(Outline(chat))
        return tokenizer.unmark(chooser.renderer.render(chat, form, add_generation_prompt=prompt))

    found = TurnFormat(tokenizer.vocabulary.named.get("eos_token", ""))
    with suppress(UsageError):  # Some templates take one exchange, or no tools.
        found = _with_ending(found, tokenizer, sample_chat(like), render)
    with suppress(UsageError):
        found = _with_results(found, tokenizer, sample_chat(like, calls_tool=True), render)
    return _with_prompts(found, chooser.renderer.template.searched_texts, sample_chat(like), render)


def _first_turn(sample: Chat, render: Render) -> tuple[Unmarked, Span]:
    whole, answers = render(sample, False), Outline(sample).answers
    turns = turns_by_loop(whole)
    return whole, turns[0] if len(turns) == len(answers) else Prefixes(sample, whole, render).turn(answers[0])


def _place(whole: Unmarked, number: int) -> int:
    return next((at for kind, own, at in whole.marks if (kind, own) == (Mark.PLACE, number)), -1)


def _with_ending(found: TurnFormat, tokenizer: Tokenizer, sample: Chat, render: Render) -> TurnFormat:
    sample = replace(sample, messages=[*sample.messages, *sample.messages[-2:]])
    whole, (_, end) = _first_turn(sample, render)
    closing, following = whole.text[_place(whole, 0) : end].rstrip(), whole.text[end:].lstrip()
    if found.end and (found.end in closing or following.startswith(found.end)):
        return found
    last_tag = _LAST_TAG.search(closing)
    if token := tokenizer.final_token(closing):
        return replace(found, end=token)
    if last_tag and tokenizer.id_of(last_tag[0]) is not None:
        return replace(found, end=last_tag[0])
    if next_token := tokenizer.control.match(following):
        return replace(found, end=next_token[0], ends_turns=False)
    # A tag that this tokenizer spells out still parts the turns.
    by_next = not last_tag and bool(TAG.match(following))
    return replace(found, ends_turns=False, is_missing=not (last_tag or by_next), ends_with_next_tag=by_next)


def _with_results(found: TurnFormat, tokenizer: Tokenizer, sample: Chat, render: Render) -> TurnFormat:
    whole, (start, end) = _first_turn(sample, render)
    if not start <= _place(whole, 2) < end:
        token = None if found.ends_turns else tokenizer.control.match(whole.text[end:].lstrip())
        return replace(found, end_after_call=token[0] if token else "")
    waiting = render(replace(sample, messages=sample.messages[:-2]), False).text
    opening, closing = (_final_tag(tokenizer, text) for text in (waiting, whole.text[:end]))
    return replace(found, results=(opening, closing)) if opening and closing else found


def _final_tag(tokenizer: Tokenizer, text: str) -> str:
    tag = _LAST_TAG.search(text.rstrip()[-64:])
    return tokenizer.final_token(text) or (tag[0] if tag else "")


def _with_prompts(found: TurnFormat, searched: list[str], sample: Chat, render: Render) -> TurnFormat:
    *start, question, answer = sample.messages

    def prompt_after(*messages: Message) -> str | None:
        with suppress(UsageError):
            closed, opened = (
                render(replace(sample, messages=messages), prompt).text for prompt in (False, True)
            )
            return opened[shared_length(closed, opened, 0) :]
        return None

    usual, second, third = (prompt_after(*start, *(question, answer) * n, question) for n in range(3))

    def is_switch(text: str) -> bool:
        texts = (text, f"{text} Go.", f"Go. {text}")
        said = (Message(role, (own,), "a switch", True) for role, own in product(("system", "user"), texts))
        chats = ([own, question] if own.role == "system" else [*start, own] for own in said)
        return any(prompt_after(*messages) not in (None, usual) for messages in chats)

    varies = second != third or second not in (None, usual)
    return replace(found, prompt_varies=varies, switches=tuple(filter(is_switch, searched)))

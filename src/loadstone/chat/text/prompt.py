"""Turn a conversation, whose media are laid out, into ids and labels."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from loadstone.chat.errors import NothingToLearnError
from loadstone.chat.messages.conversation import Medium, Message, media_of
from loadstone.chat.modalities.tokens import MediumText
from loadstone.chat.text import coverage
from loadstone.chat.text.answers import AnswerFinder
from loadstone.chat.text.form_choice import FormChooser, dropped, has_reasoning, last_spoken
from loadstone.chat.text.forms import Form
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.renderer import Chat, Renderer, remembered, tools_key
from loadstone.chat.text.template import NOW, Template
from loadstone.chat.text.tokenizer import Span, Unmarked
from loadstone.chat.text.tracing import Outline
from loadstone.errors import UsageError, warn
from loadstone.tensors.frameworks import Array

IGNORED = -100
_REMEMBERED_LAYOUTS = 128
_BY_ANSWER = "The view dataset.by_answer() gives a sample for each answer, with its reasoning."

Layouts = Mapping[Medium, MediumText]
"""Of all the media in a conversation."""


class Prompt(NamedTuple):
    ids: Array
    labels: Array | None
    media: dict[Medium, Span]
    """The tokens of each medium, with those that frame it, in the order of the prompt."""
    answers: list[Span]
    """The tokens of each answer that is learnt."""


@dataclass(frozen=True)
class Prompter:
    renderer: Renderer
    for_tools: "Prompter | None" = None
    """Where the model has a template of its own for conversations with tools."""
    _rewritten_tools: dict[object, list[Mapping[str, Any]]] = field(default_factory=dict)
    _condensed_layouts: dict[str, tuple[str, Array, Array]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prompter, (self.renderer, self.for_tools)

    @property
    def templates(self) -> list[Template]:
        """The default, then any that serves for tools."""
        return [self.renderer.template, *(self.for_tools.templates if self.for_tools else ())]

    @cached_property
    def prints_date(self) -> bool:
        return any(template.prints_date for template in self.templates)

    @cached_property
    def _chooser(self) -> FormChooser:
        return FormChooser(self.renderer)

    @cached_property
    def _finder(self) -> AnswerFinder:
        return AnswerFinder(self._chooser)

    def render(self, chat: Chat, **switches: bool) -> str:
        """The marked text, with a placeholder for each medium."""
        return self.renderer.render(chat, self._chooser.form_for(Outline(chat)), {}, **switches)

    def for_generation(self, chat: Chat, layouts: Layouts) -> Prompt:
        """End with the generation prompt, or inside a final assistant turn."""
        if chat.tools and self.for_tools:
            return self.for_tools.for_generation(chat, layouts)
        if chat.plain:
            return self._encode(chat, self._compose_plain(chat)[0], layouts, None)
        *earlier, last = chat.messages
        is_empty = not any(last.parts) and not last.tool_calls and not last.reasoning
        if last.role != "assistant" or (earlier and is_empty):
            chat = replace(chat, messages=earlier) if last.role == "assistant" else chat
            text = self._checked(Outline(chat), layouts, add_generation_prompt=True)[1]
        elif self.renderer.template.leaves_turn_open:
            text = self._checked(Outline(chat), layouts, strip_final_eos=True)[1]
        else:
            text = self._compose_open(Outline(chat), layouts)
        return self._encode(chat, text, layouts, None)

    def for_training(self, chat: Chat, layouts: Layouts, last_turn_only: bool) -> Prompt:
        if chat.tools and self.for_tools:
            return self.for_tools.for_training(chat, layouts, last_turn_only)
        learnt = learnt_messages(chat.messages, last_turn_only)
        if chat.plain:
            text, texts = self._compose_plain(chat, ended=True)
            spans = [texts[index] for index in learnt]
        else:
            text, spans = self._answers(Outline(chat), layouts, learnt)
        prompt = self._encode(chat, text, layouts, spans)
        if not any(start < end for start, end in prompt.answers):
            raise NothingToLearnError(
                "There is nothing to learn: the answers have no tokens. Give one some text."
            )
        return prompt

    def _checked(self, outline: Outline, layouts: Layouts, **switches: bool) -> tuple[Form, Unmarked]:
        """The text of the conversation in a form in which the template drops nothing, and that form.

        Tools that have to be rewritten for that are put into `outline`.
        """
        chat, template, form = outline.chat, self.renderer.template, self._chooser.form_for(outline)
        text = self._compose(chat, form, layouts, **switches)
        is_whole = coverage.are_written(chat.messages, text.text)
        if not is_whole and (other := self._chooser.form_for_whole(outline)) != form:
            form, text = other, self._compose(chat, other, layouts, **switches)
        if chat.tools:
            key = form, outline.setting, tools_key(chat.tools)
            rewrite = partial(coverage.rewritten_tools, self.renderer, chat, form, text.text)
            if tools := remembered(self._rewritten_tools, key, rewrite, most=64):
                outline.chat = chat = replace(chat, tools=tools)
                text = self._compose(chat, form, layouts, **switches)
        for name in chat.variables or ():
            if name != NOW and not template.reads(name):
                warn(
                    f"The chat template of {template.name} does not read the variable {name!r}, which so has "
                    "no effect. Check its spelling, or leave it out."
                )
        return form, text

    def _compose(self, chat: Chat, form: Form, layouts: Layouts, **switches: bool) -> Unmarked:
        """Render the chat, and write each medium's own text in place of its placeholder."""
        renderer, media = self.renderer, media_of(chat.messages) if layouts else []
        if not media:
            return renderer.tokenizer.unmark(renderer.render(chat, form, {}, **switches))
        counts = {medium: sum(layouts[medium].runs) for medium in media}
        text = renderer.render(chat, form, counts, **switches)
        places, searched = [], dict[str, int]()
        for number, medium in enumerate(media):
            token, layout = renderer.placeholder(medium, number), layouts[medium]
            repeated = renderer.template.repeats_image_token and token != Mark.PLACE(number)
            placeholder = token * counts[medium] if repeated else token
            start = text.find(placeholder, searched.get(token, 0))
            if start < 0:
                raise UsageError(
                    f"{medium.where}: the chat template does not write the tokens of this {medium.kind}. "
                    "Pass a chat_template that does."
                )
            end = searched[token] = start + len(placeholder)
            own = self._condensed(layout.text)[0]
            opening, closing = renderer.tokens.wrapper_of(token)
            if (opening or closing) and text.endswith(opening, 0, start) and text.startswith(closing, end):
                start, end = start - len(opening), end + len(closing)
                own = own if layout.wrapped else opening + own + closing
            places.append((start, end, Mark.MEDIUM(number) + own + Mark.MEDIUM_END(number)))
        pieces, done = list[str](), 0
        for start, end, own in sorted(places):
            pieces += text[done:start], own
            done = end
        return renderer.tokenizer.unmark("".join(pieces) + text[done:])

    def _compose_open(self, outline: Outline, layouts: Layouts) -> Unmarked:
        form, closed = self._checked(outline, layouts)
        chat = outline.chat
        *earlier, last = chat.messages
        *parts, final = last.parts
        if last.tool_calls or not isinstance(final, str):
            token = self.renderer.tokenizer.final_token(closed.text)
            end = closed.text.rfind(token)
            media_end = max((at for kind, _, at in closed.marks if kind == Mark.MEDIUM_END), default=0)
            return closed if not token or end < media_end else closed._replace(text=closed.text[:end])
        # The space after the mark shows whether the template trims what the message ends with.
        mark = len(layouts)
        last = replace(last, parts=(*parts, final + Mark.PLACE(mark) + " "))
        marked = self._compose(replace(chat, messages=[*earlier, last]), form, layouts)
        ends = [at for kind, number, at in marked.marks if (kind, number) == (Mark.PLACE, mark)]
        if not ends:
            raise UsageError(f"{last.where}: the chat template drops the end of this message. Rewrite it.")
        text = marked.text[: ends[-1]]
        return marked._replace(text=text if marked.text.startswith(" ", ends[-1]) else text.rstrip())

    def _compose_plain(self, chat: Chat, ended: bool = False) -> tuple[Unmarked, list[Span]]:
        """The texts of the messages one after the other, and where each lies."""
        tokenizer, texts = self.renderer.tokenizer, []
        for message in chat.messages:
            if media_of([message]) or message.tool_calls or message.reasoning or chat.tools:
                raise UsageError(
                    f"{message.where}: plain text has no place for media, tools or reasoning. "
                    "Give the row as a conversation."
                )
            texts.append("".join(map(str, message.parts)))
        if ended:
            eos = tokenizer.vocabulary.named.get("eos_token")
            if not eos:
                raise UsageError(f"{self.renderer.template.name}: plain text needs an eos_token. Name one.")
            texts[-1] = texts[-1].removesuffix(eos)  # TRL adds the token only where it is missing.
        texts = [tokenizer.unmark(tokenizer.escape(text)).text for text in texts]
        if ended:
            texts[-1] += eos or ""
        return Unmarked("".join(texts), []), list(pairwise(accumulate(map(len, texts), initial=0)))

    def _answers(
        self, outline: Outline, layouts: Layouts, learnt: Sequence[int]
    ) -> tuple[Unmarked, list[Span]]:
        """The text with any end tokens that it lacks, and the stretches of it that are learnt."""
        messages, name = outline.chat.messages, self.renderer.template.name
        form, text = self._checked(outline, layouts)

        def render(chat: Chat, prompt: bool) -> Unmarked:
            return self._compose(chat, form, layouts, add_generation_prompt=prompt)

        is_all = len(learnt) == len(outline.answers)
        wanted = range(len(learnt)) if is_all else [bisect_left(outline.answers, index) for index in learnt]
        spans, insertions, added, left_out = list[Span](), list[tuple[int, str]](), 0, ""
        for index, own, token in zip(
            learnt, *self._finder.find(outline, form, text, render, wanted), strict=True
        ):
            message = messages[index]
            if word := coverage.lost_word(message, text.text, own):
                if index == last_spoken(messages) or not has_reasoning(message):
                    what = f"the word {word!r:.80} of {message.where}, which is an answer"
                    advice = (
                        "Give it one thought at its start" if has_reasoning(message) else "Change its text"
                    )
                    raise dropped(name, what, advice)
                left_out = f"The chat template of {name} leaves out the reasoning of earlier answers"
                continue
            spans += [(start + added, end + added) for start, end in own] if added else own
            if token:
                insertions.append((own[-1][1], token))
                added += len(token)
                spans[-1] = spans[-1][0], own[-1][1] + added
        if left_out and not spans:
            raise NothingToLearnError(f"There is nothing to learn. {left_out}. {_BY_ANSWER}")
        if left_out:
            warn(f"{left_out}, so those answers are not learnt. {_BY_ANSWER}")
        return _with_insertions(text, insertions) if insertions else text, spans

    @cached_property
    def _slot_ids(self) -> list[int]:
        numbers = map(self.renderer.tokenizer.id_of, self.renderer.tokens.repeated)
        return list({number for number in numbers if number is not None})

    def _slots_in(self, ids: Array) -> Array:
        return np.flatnonzero(np.logical_or.reduce([ids == number for number in self._slot_ids]))

    def _condensed(self, text: str) -> tuple[str, Array, Array]:
        """A layout's text with one slot token in place of all from its first to its last.

        That stretch lies between control tokens, so its ids do not depend on the text around it. They
        come second, and the places of the slot tokens among them third.
        """
        found = self._condensed_layouts.get(text)
        if found is None:
            tokenizer = self.renderer.tokenizer
            slots = list(re.finditer("|".join(map(re.escape, self.renderer.tokens.repeated)), text))
            start, end = slots[0].start(), slots[-1].end()
            ids = tokenizer.encode(tokenizer.unmark(text[start:end]).text)[0]
            if len(self._condensed_layouts) >= _REMEMBERED_LAYOUTS:
                self._condensed_layouts.clear()
            found = text[:start] + slots[0][0] + text[end:], ids, self._slots_in(ids)
            self._condensed_layouts[text] = found
        return found

    def _expanded(self, layout: MediumText) -> Array:
        """The ids for which the one token of a condensed layout stands."""
        _, ids, slots = self._condensed(layout.text)
        repeats = np.ones(len(ids), np.int64)
        repeats[slots] = layout.runs
        return ids.repeat(repeats)

    def _added_around(self, chat: Chat, text: str, train: bool) -> tuple[list[int], list[int]]:
        """A processor lets its tokenizer add tokens. A text model's apply_chat_template does not."""
        tokenizer = self.renderer.tokenizer
        if not self.renderer.tokens.by_kind and not chat.plain:
            return [], []
        bos = tokenizer.vocabulary.named.get("bos_token")
        return [] if bos and text.startswith(bos) else tokenizer.prefix, tokenizer.suffix if train else []

    def _encode(self, chat: Chat, text: Unmarked, layouts: Layouts, spans: list[Span] | None) -> Prompt:
        """Tokenise with one token for each medium, then put its own ids in that token's place."""
        covered: dict[Medium, Span] = {}
        if layouts:
            media, kinds = media_of(chat.messages), (Mark.MEDIUM, Mark.MEDIUM_END)
            edges = [(media[n], at) for kind, n, at in text.marks if kind in kinds]
            covered = {medium: (a, b) for (medium, a), (_, b) in zip(edges[::2], edges[1::2], strict=True)}
        ids, ranges = self.renderer.tokenizer.encode(text.text, [*covered.values(), *(spans or ())])
        has_slots = covered or any(token in text.text for token in self.renderer.tokens.repeated)
        slots = self._slots_in(ids).tolist() if has_slots else []
        if len(slots) != len(covered):
            raise UsageError(
                f"The chat template of {self.renderer.template.name} writes image or video tokens that do "
                "not match the media of this conversation. Pass another chat_template."
            )
        prefix, suffix = self._added_around(chat, text.text, spans is not None)
        if covered or prefix or suffix:
            blocks = [self._expanded(layouts[medium]) for medium in covered]
            texts = [ids[start + 1 : end] for start, end in pairwise([-1, *slots, len(ids)])]
            pieces = [prefix, texts[0], *chain(*zip(blocks, texts[1:], strict=True)), suffix]
            ids = np.concatenate([np.asarray(piece, np.int64) for piece in pieces])
            gained = list(accumulate((len(block) - 1 for block in blocks), initial=len(prefix)))
            ranges = [
                (a + gained[bisect_left(slots, a)], b + gained[bisect_left(slots, b)]) for a, b in ranges
            ]
        if not len(ids):
            raise UsageError(f"{chat.messages[0].where}: the prompt has no tokens. Give it some text.")
        placed, learnt = dict(zip(covered, ranges, strict=False)), ranges[len(covered) :]
        if spans is None:
            return Prompt(ids, None, placed, [])
        labels = np.empty_like(ids)
        labels.fill(IGNORED)
        for start, end in learnt:
            labels[start:end] = ids[start:end]
        for start, end in placed.values():
            labels[start:end] = IGNORED
        return Prompt(ids, labels, placed, learnt)


def _with_insertions(text: Unmarked, insertions: list[tuple[int, str]]) -> Unmarked:
    places, tokens = [at for at, _ in insertions], [token for _, token in insertions]
    pieces = [text.text[start:end] for start, end in pairwise([0, *places, None])]
    added = list(accumulate(map(len, tokens), initial=0))
    # A medium that starts at such a place follows the token, and one that ends there precedes it.
    moved = [
        (kind, number, at + added[(bisect_left if kind == Mark.MEDIUM_END else bisect_right)(places, at)])
        for kind, number, at in text.marks
    ]
    return Unmarked("".join(chain(*zip(pieces, [*tokens, ""], strict=True))), moved)


def learnt_messages(messages: Sequence[Message], last_turn_only: bool) -> list[int]:
    """The indices of the answers to learn. There is at least one."""
    indices = [at for at, message in enumerate(messages) if message.role == "assistant"]
    if not indices:
        raise NothingToLearnError(
            "There is nothing to learn: no message is the assistant's. Add an answer, or pass "
            "train=False (--no-train)."
        )
    learnt = [at for at in indices[-1 if last_turn_only else 0 :] if messages[at].learn]
    if not learnt:
        which = "the last answer" if last_turn_only else "every answer"
        raise NothingToLearnError(
            f"There is nothing to learn: {which} has a weight of 0. Give it a weight of 1."
        )
    return learnt

"""Turn a conversation, whose media are laid out, into ids and labels."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from loadstone.chat.errors import NothingToLearnError
from loadstone.chat.messages.conversation import Medium, Message, media_of
from loadstone.chat.modalities.tokens import MediumText
from loadstone.chat.text import answers
from loadstone.chat.text.answers import TurnFormat
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.renderer import Chat, Renderer, remembered
from loadstone.chat.text.tokenizer import Span, Unmarked
from loadstone.chat.text.tracing import trace
from loadstone.errors import UsageError, warn
from loadstone.tensors.frameworks import Array

IGNORED = -100
_REMEMBERED_LAYOUTS = 128

Layouts = Mapping[Medium, MediumText]


@dataclass(frozen=True)
class Prompt:
    ids: Array
    labels: Array | None
    media: dict[Medium, Span]
    """The tokens of each medium, with those that frame it, in the order of the prompt."""
    answers: list[Span]
    """The tokens of each answer that is learnt."""


@dataclass(frozen=True)
class Prompter:
    renderer: Renderer
    _turn_formats: dict[str, TurnFormat] = field(default_factory=dict)
    _checked_shapes: dict[object, bool] = field(default_factory=dict)
    _condensed_layouts: dict[str, tuple[str, Array, Array]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        # The turn formats hold marks, which mean nothing in another process.
        return Prompter, (self.renderer,)

    def for_generation(self, chat: Chat, layouts: Layouts) -> Prompt:
        """End with the generation prompt, or inside a final assistant turn."""
        if chat.plain:
            return self._encode(chat, self._compose_plain(chat)[0], layouts, None)
        *earlier, last = chat.messages
        if last.role != "assistant":
            text = self._compose(chat, layouts, add_generation_prompt=True)
        elif earlier and not any(last.parts) and not last.tool_calls and not last.reasoning:
            chat = replace(chat, messages=earlier)
            text = self._compose(chat, layouts, add_generation_prompt=True)
        elif self.renderer.template.leaves_turn_open:
            text = self._compose(chat, layouts, strip_final_eos=True)
        else:
            text = self._compose_open(chat, layouts)
        return self._encode(chat, text, layouts, None)

    def for_training(self, chat: Chat, layouts: Layouts, last_turn_only: bool) -> Prompt:
        learnt = learnt_messages(chat.messages, last_turn_only)
        if chat.plain:
            text, texts = self._compose_plain(chat, ended=True)
            spans = [texts[index] for index in learnt]
        else:
            text, spans = self._answers(chat, layouts, learnt)
        if spans and not answers.final_token(text.text[slice(*spans[-1])]):
            warn(
                f"The chat template of {self.renderer.template.name} ends an answer without an end-of-turn "
                "token, so the model will not learn to stop. Pass a chat_template that writes one."
            )
        prompt = self._encode(chat, text, layouts, spans)
        if prompt.labels is None or prompt.labels.max() == IGNORED:
            raise NothingToLearnError(
                "There is nothing to learn: the chat template marks no token of the answers. Check the "
                "assistant messages, and the template's generation markers."
            )
        return prompt

    def _compose(self, chat: Chat, layouts: Layouts, **switches: bool) -> Unmarked:
        """Render the chat, and write each medium's own text in place of its placeholder."""
        renderer, media = self.renderer, media_of(chat.messages)
        counts = {medium: sum(layouts[medium].runs) for medium in media}
        text = renderer.render(chat, counts, **switches)
        for note in renderer.choice_for(chat).notes:
            warn(note)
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

    def _compose_open(self, chat: Chat, layouts: Layouts) -> Unmarked:
        *earlier, last = chat.messages
        *parts, final = last.parts
        if last.tool_calls or not isinstance(final, str):
            closed = self._compose(chat, layouts)
            token = answers.final_token(closed.text)
            end = closed.text.rfind(token)
            media_end = max((at for kind, _, at in closed.marks if kind == Mark.MEDIUM_END), default=0)
            return closed if not token or end < media_end else replace(closed, text=closed.text[:end])
        # The space after the mark shows whether the template trims what the message ends with.
        mark = len(layouts)
        last = replace(last, parts=(*parts, final + Mark.PLACE(mark) + " "))
        marked = self._compose(replace(chat, messages=[*earlier, last]), layouts)
        ends = [at for kind, number, at in marked.marks if (kind, number) == (Mark.PLACE, mark)]
        if not ends:
            raise UsageError(f"{last.where}: the chat template drops the end of this message. Rewrite it.")
        text = marked.text[: ends[-1]]
        return replace(marked, text=text if marked.text.startswith(" ", ends[-1]) else text.rstrip())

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
            texts[-1] += tokenizer.unmark(eos or "").text
        return Unmarked("".join(texts), []), list(pairwise(accumulate(map(len, texts), initial=0)))

    def _answers(self, chat: Chat, layouts: Layouts, learnt: Sequence[int]) -> tuple[Unmarked, list[Span]]:
        def text_of_first(count: int) -> str:
            return self._compose(replace(chat, messages=chat.messages[:count]), layouts).text

        text = self._compose(chat, layouts)
        if not self.renderer.template.marks_answers:
            remembered(self._checked_shapes, chat.shape, lambda: self._check_answers(chat))
            turns, turn_format = (
                answers.turn_spans(text, chat.messages, text_of_first),
                self._turn_format(chat),
            )
            last = len(chat.messages) - 1
            if last in turns and turn_format.stop and not text.text[turns[last][1] :].strip():
                text = replace(text, text=text.text + turn_format.stop_for(chat.messages[last]))
            spans = (turn_format.answer_in(text.text, turns[index], chat.messages[index]) for index in learnt)
            return text, list(chain.from_iterable(spans))
        marked = answers.marked_spans(text)
        if len(learnt) == sum(message.role == "assistant" for message in chat.messages):
            return text, marked
        turns = answers.turn_spans(text, chat.messages, text_of_first)
        starts, indices, chosen = [start for start, _ in turns.values()], list(turns), set(learnt)
        return text, [span for span in marked if indices[max(bisect_right(starts, span[0]) - 1, 0)] in chosen]

    def _check_answers(self, chat: Chat) -> bool:
        """Make sure that, in conversations of this shape, labels cover each answer and no other message."""
        marked, traced = trace(chat)
        turn_format, (whole, turns) = self._turn_format(chat), answers.rendered_turns(self.renderer, marked)
        spans = sorted(
            (*span, index)
            for index, turn in turns.items()
            for span in turn_format.answer_in(whole.text, turn, chat.messages[index])
        )
        learnt_in: dict[int, set[int]] = {}
        for kind, number, at in whole.marks:
            if kind == Mark.PLACE and number in traced:
                before = bisect_right(spans, at, key=lambda span: span[0])
                owners = learnt_in.setdefault(number, set())
                owners.update(index for _, end, index in spans[before - 1 : before] if at < end)
        for number, owners in learnt_in.items():
            index = traced[number].message
            if owners != ({index} if index in turns else set()):
                raise answers.hidden_answer(chat.messages[min(owners, default=index or 0)].where)
        return True

    def _turn_format(self, chat: Chat) -> TurnFormat:
        key = repr(chat.variables)
        return remembered(self._turn_formats, key, lambda: answers.learn_turn_format(self.renderer, chat))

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
            ids = tokenizer.encode(tokenizer.unmark(text[start:end]).text).ids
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
        bos = tokenizer.name_of(tokenizer.vocabulary.named.get("bos_token", ""))
        return [] if bos and text.startswith(bos) else tokenizer.prefix, tokenizer.suffix if train else []

    def _encode(self, chat: Chat, text: Unmarked, layouts: Layouts, spans: list[Span] | None) -> Prompt:
        """Tokenise with one token for each medium, then put its own ids in that token's place."""
        encoded, media = self.renderer.tokenizer.encode(text.text), media_of(chat.messages)
        ids, kinds = encoded.ids, (Mark.MEDIUM, Mark.MEDIUM_END)
        edges = [(media[n], at) for kind, n, at in text.marks if kind in kinds] if media else []
        covered = {medium: (a, b) for (medium, a), (_, b) in zip(edges[::2], edges[1::2], strict=True)}
        slots = self._slots_in(ids).tolist() if self._slot_ids else []
        if len(slots) != len(covered):
            raise UsageError(
                f"The chat template of {self.renderer.template.name} writes image or video tokens that do "
                "not match the media of this conversation. Pass another chat_template."
            )
        prefix, suffix = self._added_around(chat, text.text, spans is not None)
        blocks = [self._expanded(layouts[medium]) for medium in covered]
        if blocks or prefix or suffix:
            texts = [ids[start + 1 : end] for start, end in pairwise([-1, *slots, len(ids)])]
            pieces = [prefix, texts[0], *chain(*zip(blocks, texts[1:], strict=True)), suffix]
            ids = np.concatenate([np.asarray(piece, np.int64) for piece in pieces])
        if not len(ids):
            raise UsageError(f"{chat.messages[0].where}: the prompt has no tokens. Give it some text.")
        gained = list(accumulate((len(block) - 1 for block in blocks), initial=len(prefix)))

        def tokens_of(span: Span) -> Span:
            first, last = encoded.tokens_over(span)
            return first + gained[bisect_left(slots, first)], last + gained[bisect_left(slots, last)]

        placed = {medium: tokens_of(span) for medium, span in covered.items()}
        if spans is None:
            return Prompt(ids, None, placed, [])
        learnt = [tokens_of(span) for span in spans]
        labels = np.full(len(ids), IGNORED, np.int64)
        for start, end in learnt:
            labels[start:end] = ids[start:end]
        for start, end in placed.values():
            labels[start:end] = IGNORED
        return Prompt(ids, labels, placed, learnt)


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

"""Find what the model itself writes of a rendered conversation, as ranges of characters.

An answer starts where the generation prompt for it ends, and runs through the token at which the model stops.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from loadstone.chat.messages.conversation import Message
from loadstone.chat.text.form_choice import FormChooser
from loadstone.chat.text.forms import Form
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.renderer import remembered
from loadstone.chat.text.tokenizer import Span, Unmarked
from loadstone.chat.text.tracing import Chat, Outline, Traced, trace
from loadstone.chat.text.turn_format import TurnFormat, learn_turn_format
from loadstone.chat.text.turns import TAG, Prefixes, Render, shared_length, turns_by_loop
from loadstone.errors import UsageError


class Block(NamedTuple):
    """What a template does with one kind of block, and how it opens the answer after it."""

    is_in_loop: bool
    """Whether each pass of the template's loop for an answer writes that answer, and no other message."""
    prompt: str | None = None
    """How the generation prompt ends, if the text of the earlier messages stays as it was in that."""
    early: str = ""
    """The start of `prompt`'s place that lies before the answer's turn."""
    header: str = ""
    """What stands before an earlier answer that has only text."""


@dataclass
class _Known:
    """For conversations that start alike, and have the same variables and form."""

    turn_format: TurnFormat
    blocks: dict[object, Block] = field(default_factory=dict)
    last_blocks: dict[object, Block] = field(default_factory=dict)


@dataclass(frozen=True)
class AnswerFinder:
    chooser: FormChooser
    _turn_formats: dict[object, TurnFormat] = field(default_factory=dict)
    _known: dict[object, _Known] = field(default_factory=dict)

    def find(
        self, outline: Outline, form: Form, whole: Unmarked, render: Render, wanted: Sequence[int]
    ) -> tuple[list[list[Span]], list[str]]:
        """The spans of the `wanted` answers, counted from 0, and for each a token to add after it, or ""."""
        messages, text, key = outline.chat.messages, whole.text, (outline.setting, form)
        known = self._known.get(key) or remembered(self._known, key, partial(self._learn, outline), most=256)
        blocks = [known.blocks.get(shape) for shape in outline.blocks[:-1]]
        blocks.append(known.last_blocks.get(outline.blocks[-1]))
        found = [block or self._block(known, outline, form, at) for at, block in enumerate(blocks)]
        turn_format, turns = known.turn_format, turns_by_loop(whole)
        is_in_loop = len(turns) == len(outline.answers) and all(block.is_in_loop for block in found)
        is_usual = not turn_format.prompt_varies and not (
            turn_format.switches and _has_any(messages, turn_format.switches)
        )
        prefixes = None if is_in_loop and is_usual else Prefixes(outline.chat, whole, render)
        marked = _marked_spans(whole) if self.chooser.renderer.template.marks_answers else []
        spans, added = [], []
        for number in wanted:
            index, block = outline.answers[number], found[number]
            turn = turns[number] if is_in_loop or not prefixes else prefixes.turn(index)
            if prefixes and index:
                start = _after_prompt(text, *prefixes.tail(index, True))
            elif block.prompt is not None and text.endswith(block.early, 0, turn[0]):
                start = _after_prompt(text, turn[0] - len(block.early), block.prompt)
            else:
                start = None
            own = marked[bisect_left(marked, turn[:1]) : bisect_left(marked, turn[1:])] if marked else ()
            if start is None or start > turn[1]:
                start = turn[0] + shared_length(block.header, text, turn[0])
            end, token = self._end(turn_format, text, start, turn[1], messages, index)
            if own and not token and text[end : own[-1][1]].isspace():
                end = own[-1][1]
            spans.append(
                _without_results(turn_format, text, start, end) if turn_format.results else [(start, end)]
            )
            added.append(token)
        return spans, added

    def _end(
        self,
        turn_format: TurnFormat,
        text: str,
        start: int,
        end: int,
        messages: Sequence[Message],
        index: int,
    ) -> tuple[int, str]:
        """Where the model stops, and the token that is missing there."""
        tokenizer, stop, following = self.chooser.renderer.tokenizer, turn_format.end, end
        eos = tokenizer.vocabulary.named.get("eos_token")
        while text[following : following + 1].isspace():
            following += 1
        # Some templates write the token only when they reach the next message, or the end.
        if eos and (last := text.rfind(eos, start, following + len(eos))) >= 0:
            return last + len(eos), ""
        written = end
        while written > start and text[written - 1].isspace():
            written -= 1
        may_be_closed = turn_format.ends_turns and written > start
        if may_be_closed and (text.endswith(stop, 0, written) or tokenizer.final_token(text, written)):
            return written, ""
        if messages[index].tool_calls:
            stop = turn_format.end_after_call or stop
        if index + 1 == len(messages):
            if not stop:
                raise UsageError(
                    f"{self.chooser.renderer.template.name}: the chat template ends no answer with a token, "
                    "and the tokenizer has no eos_token, so the model could not learn to stop. Name one."
                )
            if text.startswith(stop, following):
                return following + len(stop), ""
            return len(text) if following == len(text) else end, stop
        if messages[index + 1].role != "assistant" and (token := tokenizer.control.match(text, following)):
            return token.end(), ""
        if turn_format.is_missing:
            return end, stop
        tag = TAG.match(text, following) if turn_format.ends_with_next_tag else None
        return tag.end() if tag else written, ""

    def _learn(self, outline: Outline) -> _Known:
        chat = outline.chat
        key = repr(chat.variables), bool(chat.tools), chat.messages[0].role == "system"
        return _Known(remembered(self._turn_formats, key, lambda: learn_turn_format(self.chooser, chat)))

    def _block(self, known: _Known, outline: Outline, form: Form, at: int) -> Block:
        is_last = at == len(outline.answers)
        return remembered(
            known.last_blocks if is_last else known.blocks,
            outline.blocks[at],
            lambda: self._try_block(outline.sample(at), form, known.turn_format, is_last),
        )

    def _try_block(self, sample: Chat, form: Form, turn_format: TurnFormat, is_last: bool) -> Block:
        renderer = self.chooser.renderer

        def render(chat: Chat, prompt: bool) -> Unmarked:
            return renderer.tokenizer.unmark(renderer.render(chat, form, add_generation_prompt=prompt))

        found = Block(is_in_loop=False)
        with suppress(UsageError):  # The real conversation then decides, by its prefixes.
            sample, traced = trace(sample)
            whole, last = render(sample, False), len(sample.messages) - 1
            found = Block(_is_in_loop(sample, traced, whole, turn_format))
            if is_last:
                return found
            prefixes = Prefixes(sample, whole, render)
            start = (turns_by_loop(whole)[-1] if found.is_in_loop else prefixes.turn(last))[0]
            found = found._replace(header=_header(sample, traced, whole, start, render))
            if last:
                at, tail = prefixes.tail(last, True)
                # White space alone does not part a prompt from what follows.
                shared = shared_length(tail, whole.text, at)
                if at + shared >= start or not tail[shared:].strip():
                    place = min(at + shared, start)
                    found = found._replace(prompt=tail[place - at :], early=whole.text[place:start])
                    return found if at <= start else Block(False, header=found.header)
        return found


def _after_prompt(text: str, at: int, prompt: str) -> int | None:
    if text.startswith(prompt, at):
        return at + len(prompt)
    return at + len(prompt.rstrip()) if text.startswith(prompt.rstrip(), at) else None


def _has_any(messages: Sequence[Message], texts: Sequence[str]) -> bool:
    said = (text for message in messages if message.role != "assistant" for text in message.texts)
    return any(wanted in text for text in said for wanted in texts)


def _without_results(turn_format: TurnFormat, text: str, start: int, end: int) -> list[Span]:
    opening, closing = turn_format.results or ("", "")
    opened, closed = text.find(opening, start, end), text.rfind(closing, start, end)
    if not opening or not 0 <= opened < closed:
        return [(start, end)]
    spans = [(start, opened + len(opening)), (closed + len(closing), end)]
    return [span for span in spans if span[0] < span[1]]


def _marked_spans(whole: Unmarked) -> list[Span]:
    """What lies between the template's generation markers."""
    edges = [(kind, at) for kind, _, at in whole.marks if kind in (Mark.ANSWER, Mark.ANSWER_END)]
    return [(start, end) for (kind, start), (_, end) in pairwise(edges) if kind == Mark.ANSWER]


def _is_in_loop(sample: Chat, traced: dict[int, Traced], whole: Unmarked, turn_format: TurnFormat) -> bool:
    answers, turns = Outline(sample).answers, turns_by_loop(whole)
    if len(turns) != len(answers):
        return False
    spans = [
        (*span, index)
        for index, turn in zip(answers, turns, strict=True)
        for span in _without_results(turn_format, whole.text, *turn)
    ]
    owners: dict[int, set[int]] = {}
    for kind, number, at in whole.marks:
        if kind == Mark.PLACE and number in traced:
            before = bisect_right(spans, at, key=lambda span: span[0])
            owners.setdefault(number, set()).update(
                own for _, end, own in spans[before - 1 : before] if at < end
            )
    return all(found == {traced[number].message} & set(answers) for number, found in owners.items())


def _header(sample: Chat, traced: dict[int, Traced], whole: Unmarked, start: int, render: Render) -> str:
    """What stands between `start` and the sample's last answer, once more turns follow that."""
    *earlier, answer = sample.messages
    number = next(number for number, item in traced.items() if item.message == len(earlier))
    more = [replace(answer, role="user", parts=("Why?",)), replace(answer, parts=("So.",))]
    with suppress(UsageError):
        longer = render(replace(sample, messages=[*sample.messages, *more]), False)
        turns, own = turns_by_loop(longer), turns_by_loop(whole)
        if len(turns) > 1 and own and own[-1][0] == start:
            whole, start = longer, turns[-2][0]
        elif longer.text.startswith(whole.text[:start]):
            whole = longer
    at = next((at for kind, own, at in whole.marks if (kind, own) == (Mark.PLACE, number)), start)
    return whole.text[start:at].rstrip(" ")  # A space before an answer joins its first token.

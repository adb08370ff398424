"""Choose the form in which a template writes all of a conversation, or say what it would drop."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, get_args

from loadstone.chat.messages.conversation import Medium, Message, media_of
from loadstone.chat.text import marks
from loadstone.chat.text.forms import THINK, THINK_END, Form, ReasoningForm
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.renderer import Renderer, remembered
from loadstone.chat.text.tracing import ANSWER, QUESTION, Chat, Outline, Traced, sample_chat, trace
from loadstone.errors import UsageError

_PRINTED_PART = re.compile(rf"""['"](?:text|thinking)['"]: ['"](?:{THINK})?{marks.PATTERN}""")
# As Python prints a dict, as tojson prints JSON text, and JSON text inside the braces meant for an object.
_GARBLED_ARGUMENTS = re.compile(rf"""(?:'key': '|\\"key\\": \\"|{{{{"key": "){marks.PATTERN}""")


class _DroppedError(UsageError):
    """A form in which the template runs, but leaves something out."""

    def __init__(self, message: str, missing: int = 1) -> None:
        super().__init__(message)
        self.missing = missing


def dropped(name: str, what: str, advice: str = "Change the conversation", missing: int = 1) -> UsageError:
    return _DroppedError(
        f"The chat template of {name} would drop {what}. {advice}, or pass a chat_template that writes it.",
        missing,
    )


@dataclass(frozen=True)
class FormChooser:
    renderer: Renderer
    _by_blocks: dict[object, Form | tuple[()]] = field(default_factory=dict)
    _by_outline: dict[object, Form] = field(default_factory=dict)
    _checked_blocks: dict[object, bool] = field(default_factory=dict)
    _reasoning_forms: dict[object, Form] = field(default_factory=dict)

    def form_for(self, outline: Outline) -> Form:
        """The first form that serves for each kind of block in the conversation."""
        blocks = outline.blocks
        key = outline.setting, frozenset(blocks[:-1]), blocks[-1]
        form = self._by_blocks.get(key) or remembered(
            self._by_blocks, key, partial(self._for_blocks, outline)
        )
        return form or self.form_for_whole(outline)

    def form_for_whole(self, outline: Outline) -> Form:
        """The same from the whole conversation, which also shows what is dropped for its place in that."""
        key = outline.setting, *outline.blocks
        return remembered(self._by_outline, key, lambda: self._for_whole(outline.chat), most=256)

    def _for_blocks(self, outline: Outline) -> Form | tuple[()]:
        last = len(outline.answers)
        kinds = {(block, at == last, at == 0): at for at, block in enumerate(outline.blocks)}

        def serves(form: Form, block: int) -> bool:
            try:
                self._check(*trace(outline.sample(block)), form)
            except UsageError:
                return False
            return True

        for form in self._variants(outline.chat):
            if all(
                remembered(self._checked_blocks, (outline.setting, form, kind), partial(serves, form, at))
                for kind, at in kinds.items()
            ):
                return form
        return ()

    def _for_whole(self, chat: Chat) -> Form:
        marked, traced = trace(chat)
        problems: list[UsageError] = []
        for form in self._variants(chat):
            try:
                self._check(marked, traced, form)
            except UsageError as error:
                problems.append(error)
            else:
                return form
        if losses := [error for error in problems if isinstance(error, _DroppedError)]:
            # The attempt that left out least says best what is wrong.
            raise UsageError(str(min(losses, key=lambda error: error.missing)))
        # Some forms fail for being the wrong form. What most of them meet is the real cause.
        raise max(problems, key=lambda error: sum(other.args == error.args for other in problems))

    def _variants(self, chat: Chat) -> list[Form]:
        start = Form()
        if any(map(has_reasoning, chat.messages)):
            key = repr(chat.variables), bool(chat.tools), chat.messages[0].role == "system"
            start = remembered(self._reasoning_forms, key, lambda: self._reasoning_form(chat))
        return list(start.variants(bool(chat.tools) or any(message.tool_calls for message in chat.messages)))

    def _reasoning_form(self, chat: Chat) -> Form:
        """How the template wants reasoning. Most write it only in the last answer, some only in a call."""
        source, thought = self.renderer.template.source, Mark.PLACE(3)

        def rendered(form: Form, calls_tool: bool = False, **changes: Any) -> str:
            sample = sample_chat(chat, calls_tool=calls_tool)
            *earlier, answer = sample.messages[: -2 if calls_tool else None]
            sample = replace(sample, messages=[*earlier, replace(answer, **changes)])
            for variant in form.variants(calls_tool):
                try:
                    text = self.renderer.render(sample, variant)
                except UsageError:
                    continue
                if (calls_tool or ANSWER in text) and not _PRINTED_PART.search(text):
                    return text
            return ""

        spelled = {"part": "thinking", "inline": THINK_END}
        names = [name for name in get_args(ReasoningForm) if spelled.get(name, name) in source]
        for name, calls_tool in product(names, (False, True)):
            written = rendered(Form(reasoning=name), calls_tool, reasoning=thought)
            if thought in written and (name != "inline" or _has_one_thought(written)):
                inline = rendered(Form(), parts=(f"{THINK}{thought}{THINK_END}{ANSWER}",))
                knows_tags = THINK_END in source and _has_one_thought(inline)
                return Form(reasoning=name, extracts_reasoning=name != "inline" and not knows_tags)
        return Form()

    def _check(self, marked: Chat, traced: Mapping[int, Traced], form: Form) -> None:
        """Raise if the template drops something in this form, apart from the reasoning of earlier answers."""
        name, text = self.renderer.template.name, self.renderer.render(marked, form)
        written = {int(found[2]) for found in marks.ANY.finditer(text) if int(found[1]) == Mark.PLACE}
        last = last_spoken(marked.messages)

        def is_by_design(item: Traced) -> bool:
            is_earlier_thought = item.kind == "reasoning" and item.message != last
            return is_earlier_thought and bool(
                form.reasoning or not marked.messages[item.message or 0].reasoning
            )

        lost = [item for number, item in traced.items() if number not in written and not is_by_design(item)]
        if lost and lost[0].kind == "reasoning":
            raise dropped(name, lost[0].what, self._advice_on_reasoning(marked, lost[0], form), len(lost))
        if lost:
            raise dropped(name, lost[0].what, missing=len(lost))
        if _PRINTED_PART.search(text):
            raise dropped(name, "the parts of a message, and print their list instead", missing=2)
        if _GARBLED_ARGUMENTS.search(text):
            raise dropped(name, "the arguments of a tool call, and print something that is not their JSON")
        self._check_media(marked, form, text)

    def _advice_on_reasoning(self, marked: Chat, lost: Traced, form: Form) -> str:
        """Moving it into the text is advised only where the template keeps it there."""
        at = lost.message or 0
        answer, thought = marked.messages[at], Mark.PLACE(10**6)
        moved = replace(answer, reasoning="", parts=(f"{THINK}{thought}{THINK_END}So.",), is_string=True)
        sample = replace(marked, messages=[*marked.messages[:at], moved, *marked.messages[at + 1 :]])
        if answer.reasoning and thought in self.renderer.render(sample, form):
            return f"Put it in the answer's text, between {THINK} and {THINK_END}"
        return "Take the reasoning out"

    def _check_media(self, marked: Chat, form: Form, text: str) -> None:
        media, name = media_of(marked.messages), self.renderer.template.name
        if self._placeholders_match(text, media):
            return
        for medium in media:
            alone = replace(marked, messages=[_with_only(message, medium) for message in marked.messages])
            if not self._placeholders_match(self.renderer.render(alone, form), [medium]):
                role = next(message.role for message in marked.messages if medium in message.parts)
                cause = str(dropped(name, f"the {medium.kind} of this {role} message"))
                raise _DroppedError(f"{medium.where}: t{cause[1:]}", 0)
        raise _DroppedError(
            f"The chat template of {name} does not write one placeholder for each of the "
            f"{len(media)} media. Change the messages, or pass another chat_template.",
            0,
        )

    def _placeholders_match(self, text: str, media: Sequence[Medium]) -> bool:
        wanted = [self.renderer.placeholder(medium, number) for number, medium in enumerate(media)]
        tokens = filter(None, {*self.renderer.tokens.by_kind.values(), *wanted})
        return all(text.count(token) == wanted.count(token) for token in tokens)


def has_reasoning(message: Message) -> bool:
    return message.role == "assistant" and (
        bool(message.reasoning) or any(THINK_END in text for text in message.texts)
    )


def last_spoken(messages: Sequence[Message]) -> int:
    """The index of the last question or answer. Templates may drop the reasoning of answers before it."""
    return next(
        (at for at in reversed(range(len(messages))) if messages[at].role in ("user", "assistant")), -1
    )


def _has_one_thought(sample: str) -> bool:
    """Whether the template has added no tags of its own to those in the answer."""
    answer = sample.rpartition(QUESTION)[2]
    return max(answer.count(THINK), answer.count(THINK_END)) <= 1


def _with_only(message: Message, medium: Medium) -> Message:
    parts = tuple(part if isinstance(part, str) or part is medium else "" for part in message.parts)
    return replace(message, parts=parts)

"""Find where each answer's turn lies in a rendered conversation, with its header and its ending."""

import re
from collections.abc import Callable
from dataclasses import replace
from os.path import commonprefix

from loadstone.chat.messages.conversation import Message
from loadstone.chat.text.forms import function_of, has_named_id, with_function
from loadstone.chat.text.marks import Mark
from loadstone.chat.text.tokenizer import Span, Unmarked
from loadstone.chat.text.tracing import Chat
from loadstone.errors import UsageError

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
"""What templates write as tokens, whether or not this tokenizer knows them."""
_TURN = Mark.TURN.value
_FIRST_ANCHOR = 10**7
"""Above the numbers of all other places."""

Render = Callable[[Chat, bool], Unmarked]
"""A conversation, with or without the generation prompt."""


def turns_by_loop(whole: Unmarked) -> list[Span]:
    """The passes of the template's loops that wrote something for an answer."""
    turns, start = [], -1
    for kind, is_answer, at in whole.marks:
        if kind == _TURN:
            if 0 <= start < at:
                turns.append((start, at))
            start = at if is_answer else -1
    return turns


def shared_length(expected: str, text: str, at: int) -> int:
    """How much of `expected` stands at that place in `text`. Half a tag does not count."""
    if text.startswith(expected, at):
        return len(expected)
    length = len(commonprefix([expected, text[at : at + len(expected)]]))  # noqa: RUF071 (these are no paths)
    tags = TAG.finditer(expected, max(length - 64, 0), length + 64)
    return next((tag.start() for tag in tags if tag.start() < length < tag.end()), length)


def hidden_answer(where: str) -> UsageError:
    return UsageError(
        f"{where}: the chat template does not show where an answer lies. "
        "Pass a chat_template that writes each message in a loop over the messages."
    )


class Prefixes:
    """Finds where the text of a conversation's first messages ends, in the text of all of them.

    A template may write the same messages otherwise once more follow, as when it drops reasoning. So each
    message gets an anchor at its end, and only what follows the last anchor is compared. This takes a render
    for each answer, and serves where the loop and the remembered prompts do not.
    """

    def __init__(self, chat: Chat, whole: Unmarked, render: Render) -> None:
        self._chat, self._text, self._render = chat, whole.text, render
        self._anchors: dict[int, int] = {}
        anchored = replace(
            chat, messages=[_anchored(message, at) for at, message in enumerate(chat.messages)]
        )
        try:
            marked = render(anchored, False)
        except UsageError:
            return
        if marked.text == whole.text:  # Else the template has noticed them.
            self._chat, self._anchors = anchored, _anchors_in(marked)

    def tail(self, count: int, prompt: bool) -> tuple[int, str]:
        """What the first `count` messages end with, and where in the whole text that would start."""
        part = self._render(replace(self._chat, messages=self._chat.messages[:count]), prompt)
        own = _anchors_in(part)
        last = max(own.keys() & self._anchors.keys(), key=own.__getitem__, default=None)
        return (0, part.text) if last is None else (self._anchors[last], part.text[own[last] :])

    def turn(self, index: int) -> Span:
        start, end = self._end_of(index), self._end_of(index + 1)
        others = (at for number, at in self._anchors.items() if number != index)
        own = self._anchors.get(index, end)
        if not start <= own <= end or any(start < at < own for at in others):
            raise hidden_answer(self._chat.messages[index].where)
        return start, end

    def _end_of(self, count: int) -> int:
        if not count:
            return 0
        at, tail = self.tail(count, False)
        length = shared_length(tail, self._text, at)
        if length < len(tail) and not self._anchors:
            raise hidden_answer(self._chat.messages[count - 1].where)
        return at + length


def _anchors_in(text: Unmarked) -> dict[int, int]:
    places = ((number, at) for kind, number, at in text.marks if kind == Mark.PLACE)
    return {number - _FIRST_ANCHOR: at for number, at in places if number >= _FIRST_ANCHOR}


def _anchored(message: Message, index: int) -> Message:
    """The anchor follows the last word of the text, and the name of the last call."""
    anchor, parts = Mark.PLACE(_FIRST_ANCHOR + index), list(message.parts)
    for at, part in reversed(list(enumerate(parts))):
        if isinstance(part, str) and (words := list(re.finditer(r"\w(?![^<>\s]*>)", part[-200:]))):
            end = max(len(part) - 200, 0) + words[-1].end()
            parts[at] = part[:end] + anchor + part[end:]
            break
    calls = list(message.tool_calls)
    if calls:
        name = f"{function_of(calls[-1]).get('name')}{anchor}"
        renamed = {"id": calls[-1]["id"].replace(":", f"{anchor}:")} if has_named_id(calls[-1]) else {}
        calls[-1] = with_function({**calls[-1], **renamed}, name=name)
    others = tuple((key, calls if key == "tool_calls" else value) for key, value in message.others)
    return replace(message, parts=tuple(parts), others=others)

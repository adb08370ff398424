"""A tokenizer that makes control tokens only of what the chat template wrote.

`escape` breaks up whatever looks like a control token in a message, before the template runs. The tokens
that are still whole in its output are the template's own.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from loadstone.chat.model.vocabulary import Vocabulary
from loadstone.chat.text import marks
from loadstone.chat.text.encoders import Encoder
from loadstone.chat.text.marks import Mark
from loadstone.errors import UsageError
from loadstone.tensors.frameworks import Array

Span = tuple[int, int]

_CONTROL = Mark.CONTROL.value
_LONGEST_HEAD, _MOST_HEADS = 64, 1024


class Unmarked(NamedTuple):
    """Text that is ready to be tokenised. Its escapes are still in it."""

    text: str
    marks: list[tuple[int, int, int]]
    """The kind, number and position of each mark that was taken out."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._texts = {token.id: token.content for token in vocabulary.added if token.special}
        self._ids = {text: number for number, text in self._texts.items()}
        self.control_ids = frozenset(self._texts)
        self.prefix, self.suffix = vocabulary.around
        self.control = re.compile(_any_of(self._ids))
        """Matches a control token."""
        self._guarded = re.compile(_any_of(set(self._ids) - set(vocabulary.allowed)))
        self._firsts = [first for first, _ in Counter(text[0] for text in self._ids).most_common()]
        self._beginnings = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._longest = max(map(len, self._ids), default=0)
        self._takes_space = {token.content for token in vocabulary.added if token.lstrip or token.single_word}
        self._encoder = Encoder(vocabulary, self.control)
        self._heads: dict[str, bytes] = {}
        """The uint32 ids of the short stretches before borders, which are a few headers and endings."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.vocabulary,)

    @property
    def pad_id(self) -> int | None:
        """The first that the model has of a padding, an end and an unknown token."""
        named = (self.vocabulary.named.get(f"{role}_token", "") for role in ("pad", "eos", "unk"))
        return next((number for number in map(self.id_of, filter(None, named)) if number is not None), None)

    def load(self) -> None:
        self._encoder.encoder_for("")("")

    def id_of(self, token: str) -> int | None:
        return self.vocabulary.id_of(token)

    def name_of(self, token: str) -> str | None:
        """How a message can hold a control token that `escape` leaves whole."""
        return Mark.CONTROL(self._ids[token]) if token in self._ids else None

    def spelled_tokens(self, text: str) -> list[str]:
        """The control tokens in `text` that `escape` would break."""
        return self._guarded.findall(text)

    def final_token(self, text: str, end: int | None = None) -> str:
        """The control token that `text[:end]` ends with, white space aside, or ""."""
        end = len(text) if end is None else end
        while end and text[end - 1].isspace():
            end -= 1
        found = self.control.findall(text, max(end - self._longest, 0), end)
        return str(found[-1]) if found and text.endswith(found[-1], 0, end) else ""

    def escape(self, text: str) -> str:
        """Break each control token in `text`, and a last piece that the next part could complete."""
        for first in self._firsts:
            if first in text:
                break
        else:
            return text
        end = len(text.rstrip())
        starts = []
        for first in self._firsts:
            at = text.find(first, max(end - self._longest, 0), end)
            while at >= 0:
                if text[at:end] in self._beginnings:
                    starts.append(at)
                at = text.find(first, at + 1, end)
        token = self._guarded.search(text)
        while token:
            if token[0] in self.vocabulary.markup:
                raise self._markup_in(text, token[0])
            starts.append(token.start())
            token = self._guarded.search(text, token.start() + 1)
        pieces, done = list[str](), 0
        for at in sorted(set(starts)):
            pieces += text[done:at], marks.escaped(text[at])
            done = at + 1
        return "".join(pieces) + text[done:]

    def unmark(self, rendered: str) -> Unmarked:
        pieces = rendered.split(marks.START)
        found, length = [], len(pieces[0])
        for at in range(1, len(pieces)):
            name, _, piece = pieces[at].partition("~")
            kind, number = _COMMON_MARKS.get(name) or (int(name[0]), int(name[1:]))
            if kind == _CONTROL:
                piece = self._texts[number] + piece
            else:
                found.append((kind, number, length))
            pieces[at] = piece
            length += len(piece)
        return Unmarked("".join(pieces), found)

    def encode(self, text: str, spans: Sequence[Span] = ()) -> tuple[Array, list[Span]]:
        """The ids of unmarked text, and for each span the tokens that hold any of its characters.

        A next word that took a span's last space is not the span's.

        Text is cut before control tokens, which changes no id. The tokens before a border are then those of
        the short stretch since the last cut, so no tokenizer need give offsets.
        """
        encode, heads = self._encoder.encoder_for(text), self._heads
        borders = sorted({border for span in spans for border in span})
        cuts = self._cuts_before(text, borders)
        pieces, places = [], {}
        piece, start, before = None, 0, 0
        for at, (border, cut) in enumerate(zip(borders, cuts, strict=True)):
            if piece is None or cut != start:
                if piece is not None:
                    before += len(piece)
                elif cut:
                    pieces.append(encode(text[:cut]))
                    before = len(pieces[0])
                while at < len(cuts) and cuts[at] == cut:
                    at += 1
                start, piece = cut, encode(text[cut : cuts[at] if at < len(cuts) else None])
                pieces.append(piece)
            head = heads.get(stretch := text[cut:border])
            if head is None:
                head = encode(stretch).tobytes()
                if len(stretch) <= _LONGEST_HEAD and len(heads) < _MOST_HEADS:
                    heads[stretch] = head
            if piece.tobytes().startswith(head):
                places[border] = (before + len(head) // 4,) * 2
            else:
                whole, touched = self._tokens_within(piece, np.frombuffer(head, np.uint32))
                places[border] = before + whole, before + touched
        ids = np.concatenate(pieces, dtype=np.int64) if pieces else encode(text).astype(np.int64)
        self._encoder.count(len(ids))
        return ids, [(places[start][0], places[end][start < end]) for start, end in spans]

    def _cuts_before(self, text: str, borders: list[int]) -> list[int]:
        """For each of the rising borders, the start of a control token not far before it, or 0."""
        first, match = self._firsts[0] if self._firsts else "<", self.control.match
        cuts, cut, searched = [], 0, 0
        for border in borders:
            at = text.rfind(first, searched, border)
            while at >= 0:
                token = match(text, at)
                if token and token.end() <= border and token[0] not in self._takes_space:
                    cut = at
                    break
                at = text.rfind(first, searched, at)
            cuts.append(cut)
            searched = border
        return cuts

    def _tokens_within(self, piece: Array, head: Array) -> Span:
        """How many tokens of `piece` lie wholly in the text of `head`, and how many reach into it."""
        size = min(len(piece), len(head))
        differing = np.flatnonzero(piece[:size] != head[:size])
        whole = int(differing[0]) if len(differing) else size
        start, decode = max(whole - 4, 0), self._encoder.bytes_of
        wanted = decode(head[start:])
        while whole < len(piece) and len(decode(piece[start : whole + 1])) <= len(wanted):
            whole += 1
        inside = wanted[len(decode(piece[start:whole])) :]
        beyond = decode(piece[start : whole + 1])[len(wanted) :]
        took_space = inside.isspace() and not beyond.isspace()
        return whole, whole + (bool(inside) and not took_space and whole < len(piece))

    def _markup_in(self, text: str, token: str) -> UsageError:
        found = [other for other in self._ids if other in self.vocabulary.markup and other in text]
        return UsageError(
            f"{token} is one of this model's tokens for pointing at things, and would be spelled out. "
            f"Pass control_tokens={[*self.vocabulary.allowed, *found]!r:.400} to keep such tokens whole."
        )

    def decode(self, ids: Array, skip_special_tokens: bool) -> str:
        """Negative ids, as in labels, and ids outside the vocabulary give no text."""
        return self._encoder.decode(ids[ids >= 0].astype(np.int64).tolist(), skip_special_tokens)


_COMMON_MARKS = {
    f"{kind.value}{number}": (kind.value, number)
    for kind in (Mark.TURN, Mark.ANSWER, Mark.ANSWER_END)
    for number in (0, 1)
}


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest of `tokens`. As a tree it stays quick for thousands."""

    def tree(rests: list[str]) -> str:
        if len(rests) == 1:
            return re.escape(rests[0])
        firsts: dict[str, str] = {}
        for first, group in groupby(filter(None, rests), itemgetter(0)):
            rest = tree([text[1:] for text in group])
            firsts[rest] = firsts.get(rest, "") + re.escape(first)
        branches = "|".join(f"[{first}]{rest}" for rest, first in firsts.items())
        return f"(?:{branches}){'' if rests[0] else '?'}"

    ordered = sorted(tokens)
    return tree(ordered) if ordered else "(?!)"

"""`transform=`: the caller's change to a conversation, with draws that follow from seed, epoch and row."""

import copy
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import numpy as np

from loadstone.arguments import whole_number
from loadstone.chat.data.identity import key_of
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.messages.parser import parse_messages
from loadstone.chat.messages.rows import SAMPLE, Conversation
from loadstone.errors import UsageError
from loadstone.loading.consumers import is_starting_a_pass
from loadstone.loading.loop_epoch import LoopEpoch
from loadstone.rows.tables import mapped

TransformFunction = Callable[[Any, np.random.Generator], Any]


def chat_of(conversation: Conversation) -> Any:
    """The processor's arguments, or for a preference row those of each side."""
    sides = {side: conversation.arguments_of(side) for side in conversation.sides}
    return sides.get(SAMPLE, sides)


def _own_copy(value: Any) -> Any:
    """So that drawing on a picture in memory does not add up over the epochs."""
    if hasattr(value, "getbands") or isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value


def _with_chat(conversation: Conversation, chat: Any) -> Conversation:
    sides = {SAMPLE: chat} if SAMPLE in conversation.sides else chat
    if not (
        isinstance(sides, Mapping)
        and sides.keys() == conversation.sides.keys()
        and all(isinstance(side, Mapping) and "messages" in side for side in sides.values())
    ):
        raise UsageError(
            f"The transform returned {chat!r:.60}. Return the dict that it is given, or one of the same form."
        )
    options, *others = ({key: side[key] for key in side if key != "messages"} for side in sides.values())
    if any(other != options for other in others):
        raise UsageError("The transform gave the two sides other tools or options. Give both the same.")
    messages = {name: parse_messages(sides[name]["messages"]) for name in conversation.sides}
    return replace(conversation, sides=messages, tools=options.pop("tools", None) or [], options=options)


class Transform:
    def __init__(self, function: TransformFunction, draws: Sequence[int] = (0, 0, False)) -> None:
        if not callable(function):
            raise UsageError(f"transform must be a function of a chat and a generator, not {function!r:.60}.")
        self._function = function
        # In shared memory, since a DataLoader starts its workers before its sampler says which epoch it is.
        self._draws: Any = multiprocessing.RawArray("Q", list(draws))
        """The seed, the epoch, and whether that was set."""
        self._loop = LoopEpoch()

    @property
    def draws(self) -> tuple[int, ...]:
        """The seed and the epoch."""
        seed, epoch, is_set = self._draws
        return seed, epoch if is_set else self._loop.current() or 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen():
            return super().__reduce_ex__(protocol)
        return Transform, (self._function, tuple(self._draws))

    def set_epoch(self, epoch: int, seed: int | None) -> None:
        self._draws[1:] = whole_number("epoch", epoch, least=0), True
        if seed is not None:
            self._draws[0] = whole_number("seed", seed, least=-(2**63)) % 2**64

    def in_epoch(self, epoch: int, seed: int) -> Self:
        other = type(self)(self._function)
        other.set_epoch(epoch, seed)
        return other

    def __call__(
        self, conversation: Conversation, row: tuple[int, int], draws: Sequence[int] | None = None
    ) -> Conversation:
        """`row` is the number of its file and its id there, which a dataset and a stream agree on."""
        seed, epoch = draws or self.draws
        generator = np.random.default_rng(key_of((seed % 2**64, epoch, *row)))
        return _with_chat(conversation, self._function(mapped(chat_of(conversation), _own_copy), generator))


class Transformable(BaseChatDataset):
    """A dataset that has conversations to give to a transform."""

    _transform: Transform | None

    @property
    def draws(self) -> object:
        return self._transform and self._transform.draws

    def in_epoch(self, epoch: int, *, seed: int = 0) -> Self:
        if not self._transform:
            return self
        other = copy.copy(self)
        other._transform = self._transform.in_epoch(epoch, seed)
        return other

    def set_epoch(self, epoch: int, *, seed: int | None = None) -> None:
        # accelerate's own count is 0 at each evaluation, whose rows may be a view of this dataset.
        if self._transform and (seed is not None or not is_starting_a_pass()):
            self._transform.set_epoch(epoch, seed)

"""How far the other ranks have come.

A rank's batches follow from the data and the options alone, so any rank can work out another's by reading
its share. Ranks of one process group spare each other that, by posting their progress in the group's store.
No call is collective, so a rank that looks at a batch or saves a state by itself blocks nobody.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec

from loadstone.loading.streams.passes import Epoch
from loadstone.loading.streams.state import Progress

T = TypeVar("T")

_STEPS_KEPT = 64
_PATIENCE = 30.0  # seconds, after which a rank reads the other's share while it waits


class Board(Protocol):
    @property
    def is_shared(self) -> bool: ...
    def get(self, key: str) -> bytes | None: ...
    def set(self, key: str, value: bytes) -> None: ...
    def remove(self, key: str) -> None: ...


@dataclass
class OwnBoard:
    """For ranks with no process group."""

    is_shared: bool = False
    _posts: dict[str, bytes] = field(default_factory=dict)

    def get(self, key: str) -> bytes | None:
        return self._posts.get(key)

    def set(self, key: str, value: bytes) -> None:
        self._posts[key] = value

    def remove(self, key: str) -> None:
        self._posts.pop(key, None)


class GroupBoard:
    """The store of torch's process group. It goes with the first rank to exit, and is then done without."""

    is_shared = True

    def __init__(self) -> None:
        # A connection of its own, since a forked worker would share the parent's.
        self._store = sys.modules["torch.distributed"].group.WORLD.get_group_store().clone()

    def _ask(self, method: str, key: str, *values: bytes) -> Any:
        if self.is_shared:
            with suppress(RuntimeError):
                return getattr(self._store, method)(key, *values)
        self.is_shared = False
        return None

    def get(self, key: str) -> bytes | None:
        # Unlike `get`, this does not wait for a key that is missing, or that is deleted in between.
        found = self._ask("compare_set", key, b"?", b"?")
        return None if found in (None, b"?") else bytes(found)

    def set(self, key: str, value: bytes) -> None:
        self._ask("set", key, value)

    def remove(self, key: str) -> None:
        self._ask("delete_key", key)


@dataclass
class Peers:
    """The ranks in one pass. Steps count from its start, and only those with a rank's own rows are posted."""

    epoch: Epoch
    starts: Sequence[Progress]
    board: Board
    name: str
    """Equal for passes with the same batches."""
    _counts: dict[int, tuple[int, bool]] = field(default_factory=dict)
    """The steps that a rank is known to have, and whether those are all."""
    _latest: dict[int, tuple[int, Progress]] = field(default_factory=dict)
    _silent: set[int] = field(default_factory=set)
    """The ranks that were waited for and have posted nothing. They are not waited for again."""

    def post(self, rank: int, step: int, progress: Progress) -> None:
        self._counts[rank], self._latest[rank] = (step, False), (step, progress)
        self.board.set(f"{self.name}/{rank}/{step}", msgspec.json.encode(progress))
        self.board.set(f"{self.name}/{rank}", b"%d" % step)
        if step > _STEPS_KEPT:
            self.board.remove(f"{self.name}/{rank}/{step - _STEPS_KEPT}")

    def post_end(self, rank: int, steps: int) -> None:
        self._counts[rank] = steps, True
        self.board.set(f"{self.name}/{rank}", b"%d." % steps)

    def _has(self, rank: int, step: int) -> bool | None:
        """Whether the rank has a batch of its own at this step, if that is known."""
        steps, is_all = self._counts.get(rank, (0, self.starts[rank].padded is not None))
        if steps < step and not is_all and (post := self.board.get(f"{self.name}/{rank}")):
            steps, is_all = int(post.rstrip(b".")), post.endswith(b".")
        self._counts[rank] = steps, is_all
        return True if steps >= step else False if is_all else None

    def _replay(self, rank: int, step: int) -> Iterator[None]:
        """Go through the rank's share from the last step that is known, pausing after each."""
        done, progress = self._latest.get(rank, (0, self.starts[rank]))
        if done >= step:
            done, progress = 0, self.starts[rank]
        for done, (_, progress) in enumerate(self.epoch.batches(rank, progress), done + 1):  # noqa: B020
            self._latest[rank] = done, progress
            self._counts[rank] = max(done, self._counts[rank][0]), self._counts[rank][1]
            yield
        self._counts[rank] = done, True
        if not self.board.is_shared:
            self.post_end(rank, done)

    def _posts(self, rank: int) -> bool:
        if rank in self._silent and self.board.get(f"{self.name}/{rank}"):
            self._silent.remove(rank)
        return self.board.is_shared and rank not in self._silent

    def _learn(self, rank: int, step: int, known: Callable[[], T | None]) -> T:
        replay, began = self._replay(rank, step), time.monotonic()
        while (answer := known()) is None:
            waited = time.monotonic() - began
            if waited > _PATIENCE and not self.board.get(f"{self.name}/{rank}"):
                self._silent.add(rank)
            if self._posts(rank) and waited < _PATIENCE and self._has(rank, step) is None:
                time.sleep(min(waited / 10, 0.05))
            else:
                next(replay, None)
        return answer

    def has_step(self, rank: int, step: int) -> bool:
        if not self._posts(rank) and self._has(rank, step) is None:
            # To its end, since it would be asked again at every step.
            for _ in self._replay(rank, step):
                pass
        return self._learn(rank, step, lambda: self._has(rank, step))

    def progress(self, rank: int, step: int) -> Progress:
        """Where the rank stands after this step."""

        def known() -> Progress | None:
            if self._has(rank, step) is False:
                return Progress(padded=(self.starts[rank].padded or 0) + step - self._counts[rank][0])
            if self._latest.get(rank, (0,))[0] == step:
                return self._latest[rank][1]
            post = self.board.get(f"{self.name}/{rank}/{step}")
            return msgspec.json.decode(post, type=Progress) if post else None

        return self._learn(rank, step, known)

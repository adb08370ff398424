"""One rank's batches in an epoch, before they are built: filtered, mixed, packed and counted."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from loadstone.errors import UsageError
from loadstone.io.threads import each
from loadstone.loading.order import permutation
from loadstone.loading.streams.shares import Shares
from loadstone.loading.streams.state import Position, Progress, Stage
from loadstone.loading.streams.windows import WINDOW_BYTES, Row, Source, Window, Windows

_PACKED_FROM = 256  # rows: enough to fill nearly every pack to the token


class Admitted(NamedTuple):
    value: Any
    """What to build the row from."""
    length: int
    """Its tokens, if it is packed."""
    size: int
    """The bytes that it holds, where that is more than it has in its shard."""


class Rows(Protocol):
    """What a pass needs to know of a stream."""

    @property
    def sources(self) -> Sequence[Source]: ...
    @property
    def weights(self) -> Sequence[float] | None: ...
    @property
    def max_length(self) -> int | None:
        """The tokens in a pack, if it is packed."""

    def admit(self, source: int, value: Any, seed: int, epoch: int) -> Admitted | None:
        """None leaves the row out."""

    def admitted_at_once(self, source: int) -> int:
        """How many rows to admit side by side, which is worth it where that waits for requests."""


@dataclass(eq=False, slots=True)
class Item:
    """A row on its way to a batch."""

    value: Any
    length: int
    size: int
    name: tuple[int, int, int]
    """Its cycle, shard and id."""
    window: Window
    key: int | None
    is_done: bool = False


Unit = list[Item]
"""One row, or the rows of one pack."""


@dataclass(frozen=True)
class Epoch:
    """All that decides the batches of every rank."""

    stream: Rows
    seed: int
    number: int
    shuffle: bool
    earlier: list[Stage]
    world_size: int
    batch_size: int
    drop_last: bool

    @cached_property
    def shares(self) -> list[Shares]:
        seed = self.seed if self.shuffle else None
        return [
            Shares(source.sizes, at, self.earlier, self.world_size, seed=seed, epoch=self.number)
            for at, source in enumerate(self.stream.sources)
        ]

    def hash_of(self, *numbers: int) -> int:
        return xxh3_64_intdigest(repr((self.seed, self.number, *numbers)).encode())

    def batches(self, rank: int, start: Progress) -> Iterator[tuple[list[Unit], Progress]]:
        """The rank's own batches, each with the progress after it."""
        if start.padded is not None:
            return
        lanes = self._lanes(rank, start.positions, is_padding=False)
        units = self._units(lanes)
        while len(batch := list(islice(units, self.batch_size))) >= (
            self.batch_size if self.drop_last else 1
        ):
            yield batch, Progress(tuple(lane.position() for lane in lanes))

    def padding(self, rank: int) -> Iterator[list[Unit]]:
        """Batches without end: the rank's own rows again, and then those of the next ranks."""

        def units() -> Iterator[Unit]:
            while True:
                is_empty = True
                for lap in range(self.world_size):
                    lanes = self._lanes((rank + lap) % self.world_size, (), is_padding=True)
                    for unit in self._units(lanes):
                        is_empty = False
                        yield unit
                if is_empty:
                    raise UsageError(
                        "The filter passes other rows each time. Make it depend on the row alone."
                    )

        repeats = units()
        while True:
            yield list(islice(repeats, self.batch_size))

    def _lanes(self, rank: int, positions: Sequence[Position], *, is_padding: bool) -> list["_Lane"]:
        starts = positions or [Position()] * len(self.shares)
        return [_Lane(self, source, rank, start, is_padding) for source, start in enumerate(starts)]

    def _units(self, lanes: list["_Lane"]) -> Iterator[Unit]:
        items = (item for item in self._mixed(lanes) if not item.is_done)
        room = self.stream.max_length
        for unit in ([item] for item in items) if room is None else _packed(items, room):
            for item in unit:
                item.is_done = True
            for lane in lanes:
                lane.settle()
            yield unit

    def _mixed(self, lanes: list["_Lane"]) -> Iterator[Item]:
        """Row n of a source is due at about n over its weight. The earliest comes first."""
        if len(lanes) == 1:
            yield from (item for _, item in lanes[0].items(repeat=False))
            return
        given = self.stream.weights
        weights = given or [source.expected_rows for source in self.stream.sources]

        def due(source: int, number: int) -> float:
            return (number + self.hash_of(source, number) / 2**64) / weights[source]

        def timed(source: int) -> Iterator[tuple[float, Item]]:
            return ((due(source, number), item) for number, item in lanes[source].items(repeat=bool(given)))

        for time, item in heapq.merge(*map(timed, range(len(lanes))), key=lambda pair: pair[0]):
            # The repeats end with the last row that has not been given yet.
            counts = [lane.share_rows for lane in lanes]
            if item.name[0] and all(
                n is not None and (not n or time > due(at, n - 1)) for at, n in enumerate(counts)
            ):
                return
            yield item


@dataclass
class _Lane:
    """One rank's way through one source."""

    epoch: Epoch
    source: int
    rank: int
    start: Position
    is_padding: bool
    _pending: deque[Item] = field(default_factory=deque)
    """The rows that have been handed on, from the first that is not done."""
    _last: Item | None = None
    """The row before those."""

    def __post_init__(self) -> None:
        self.share_rows, self._rows = self.start.share_rows, self.start.rows
        self._ahead = set(self.start.ahead)

    def _windows(self, start: Position) -> Iterator[tuple[Window, int | None, int, Row]]:
        epoch, shares = self.epoch, self.epoch.shares[self.source]
        is_first = not (start.cycle or self.is_padding)
        # Repeats go round the ranks, since a small source leaves some of them without a row.
        share = (
            shares.left(self.rank) if is_first else shares.whole((self.rank + start.cycle) % epoch.world_size)
        )
        seed = epoch.hash_of(self.source, start.cycle, -1) if epoch.shuffle else None
        if start.cycle and seed is not None:
            share = [share[at] for at in permutation(len(share), seed=seed, epoch=0)]
        for window, key, shard, row in Windows(epoch.stream.sources[self.source], share, start, seed):
            if not (is_first and (shard, row.id) in shares.taken):
                yield window, key, shard, row

    def _admitted(self, start: Position) -> Iterator[Item]:
        epoch, rows = self.epoch, self._windows(start)

        def admit(found: tuple[Window, int | None, int, Row]) -> Item | None:
            window, key, shard, row = found
            if (name := (start.cycle, shard, row.id)) in self._ahead:
                return Item(None, 0, row.size, name, window, key, is_done=True)
            if admitted := epoch.stream.admit(self.source, row.value, epoch.seed, epoch.number):
                return Item(admitted.value, admitted.length, max(admitted.size, row.size), name, window, key)
            return None

        while found := list(islice(rows, epoch.stream.admitted_at_once(self.source))):
            yield from filter(None, each(admit, found) if len(found) > 1 else [admit(found[0])])

    def items(self, *, repeat: bool) -> Iterator[tuple[int, Item]]:
        """Each row with its number. Those that were done ahead of their turn still take that turn."""
        epoch, number, start = self.epoch, self.start.rows, self.start
        with_rows = start.cycle
        for cycle in count(start.cycle):
            for item in self._admitted(start):
                self._ahead.discard(item.name)
                self._pending.append(item)
                yield number, item
                number, with_rows = number + 1, cycle
            if not cycle:
                self.share_rows = number
            if not repeat or cycle - with_rows >= epoch.world_size:
                return
            start = Position(cycle + 1)

    def settle(self) -> None:
        while self._pending and self._pending[0].is_done:
            self._last = self._pending.popleft()
            self._rows += 1

    def position(self) -> Position:
        ahead = sorted([*self._ahead, *(item.name for item in self._pending if item.is_done)])
        reached = self._last.window.position(self._last.key) if self._last else self.start
        return replace(reached, rows=self._rows, share_rows=self.share_rows, ahead=tuple(ahead))


def _packed(items: Iterator[Item], room: int) -> Iterator[Unit]:
    """Each pack has the oldest waiting row, so it follows from the rows that are left, and needs no state."""
    waiting: list[Item] = []
    tokens = size = 0
    while True:
        while size < WINDOW_BYTES and (len(waiting) < _PACKED_FROM or tokens < 2 * room):
            if (item := next(items, None)) is None:
                break
            waiting.append(item)
            tokens, size = tokens + item.length, size + item.size
        if not waiting:
            return
        chosen = _fullest([item.length for item in waiting], room)
        pack = [item for at, item in enumerate(waiting) if at in chosen]
        waiting = [item for at, item in enumerate(waiting) if at not in chosen]
        tokens, size = tokens - sum(item.length for item in pack), size - sum(item.size for item in pack)
        yield pack


def _fullest(lengths: list[int], room: int) -> set[int]:
    """The first, and those of the others that fill the room best. Earlier ones are preferred."""
    # Bit n of an entry says that the rows up to there can make n tokens.
    sums, within = [1 << lengths[0]], (2 << room) - 1
    for length in lengths[1:]:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << length) & within)
    chosen, tokens = {0}, sums[-1].bit_length() - 1
    for at in range(len(sums) - 1, 0, -1):
        if not sums[at - 1] >> tokens & 1:
            chosen.add(at)
            tokens -= lengths[at]
    return chosen

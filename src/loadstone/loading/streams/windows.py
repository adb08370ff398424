"""One rank's rows of one source, read and shuffled a window at a time.

A window is the next stretch of several pieces. Its rows come in the order of their keys, which follow from
the seed and their ids. So the start of a window and one key say exactly which rows are done, to any rank.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from loadstone.errors import MismatchError
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.loading.prefetch import in_background
from loadstone.loading.streams.shares import MIXED
from loadstone.loading.streams.state import Piece, Position

# Saved states depend on these, since they decide the order.
WINDOW_BYTES = 64 * MIB
_WINDOW_ROWS = 16_384
_WINDOW_PIECES = 16
_KEY_BITS = 52  # any reader of JSON keeps such a number exact


class Row(NamedTuple):
    id: int
    """It grows through the shard, and is the same whoever reads the row."""
    place: int
    """0 where the pieces of the shard do not follow each other."""
    size: int
    value: Any


class Shard(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str: ...
    def snap(self, place: int) -> int:
        """The first place from there on at which reading can begin."""

    def rows(self, start: int, stop: int, first: int) -> Iterator[Row]:
        """Those with a place from `start` up to `stop`, and an id of at least `first`."""


class Source(Protocol):
    @property
    def sizes(self) -> Sequence[int]:
        """The bytes of each shard, or a guess that is the same on every rank."""

    @property
    def expected_rows(self) -> int:
        """A guess of at least 1, which is the same on every rank."""

    def open(self, shard: int, *, whole: bool) -> Shard:
        """`whole` says that all of it will be read."""


@dataclass
class Window:
    cycle: int
    begun: int
    pieces: list[Piece]
    """As they were before it."""
    last_ids: list[int]
    """Of the pieces that it has read."""
    after: list[Piece]
    rows: list[tuple[int, int, Row]]
    """The key and the shard of each. It is emptied as they are handed on."""

    def position(self, key: int | None) -> Position:
        """After the row with this key, or after the last."""
        if key is None:
            return Position(self.cycle, self.begun, tuple(self.after))
        marked = (
            replace(piece, done=(*((i, k) for i, k in piece.done if i > last or k > key), (last, key)))
            if last >= 0
            else piece
            for piece, last in zip(self.pieces, self.last_ids, strict=False)
        )
        return Position(self.cycle, self.begun, (*marked, *self.pieces[len(self.last_ids) :]))


@dataclass
class _Reader:
    """An open piece. It has read one row ahead, to know whether it goes on."""

    source: Source
    piece: Piece
    _rows: Iterator[Row] | None = field(default=None, init=False)
    _next: Row | None = field(default=None, init=False)

    def _open(self) -> Iterator[Row]:
        piece = self.piece
        shard = self.source.open(piece.shard, whole=piece == Piece(piece.shard))
        if piece.version not in ("", shard.version):
            raise MismatchError(
                f"{shard.name}: it has been replaced since the state was saved. "
                "Put the same file back, or start the loader afresh."
            )
        start, stop = piece.start, piece.stop
        if piece.section:
            low, high = map(shard.snap, piece.section)
            start, stop = max(start, low), min(stop, high)
        self.piece = replace(piece, start=start, stop=stop, section=None, version=shard.version)
        rows = shard.rows(start, stop, piece.first) if start < stop else iter(())
        self._next = next(rows, None)
        return rows

    def take(self, most_rows: int) -> list[Row]:
        self._rows = self._rows or self._open()
        rows: list[Row] = []
        size = 0
        while self._next and size < WINDOW_BYTES // MIXED and len(rows) < most_rows:
            rows.append(self._next)
            size += self._next.size
            self._next = next(self._rows, None)
        return rows

    def advance(self) -> bool:
        """Move the piece past what was taken, and say whether any of it is left."""
        if row := self._next:
            done = tuple(mark for mark in self.piece.done if mark[0] >= row.id)
            self.piece = replace(self.piece, first=row.id, reached=row.place, done=done)
        return row is not None


@dataclass
class Windows:
    source: Source
    share: Sequence[Piece]
    start: Position
    seed: int | None
    """Of the keys. Without one, rows keep their order."""

    def __post_init__(self) -> None:
        self._readers = [_Reader(self.source, piece) for piece in self.start.open]
        self._begun = self.start.begun

    def _key(self, shard: int) -> Callable[[int], int]:
        if self.seed is None:
            return int
        seed = xxh3_64_intdigest(b"%d %d" % (self.seed, shard))
        return lambda at: xxh3_64_intdigest(at.to_bytes(8, "little"), seed) >> 64 - _KEY_BITS

    def _width(self) -> int:
        """How many pieces the next window reads. Those that are new to it are opened."""
        width, size = 0, 0.0
        while width < (1 if self.seed is None else _WINDOW_PIECES) and size < WINDOW_BYTES:
            if width == len(self._readers):
                if self._begun >= len(self.share):
                    break
                self._readers.append(_Reader(self.source, self.share[self._begun]))
                self._begun += 1
            # From the whole shard, since a piece's own bounds change when it is opened.
            size += min(self.source.sizes[self._readers[width].piece.shard], WINDOW_BYTES // MIXED)
            width += 1
        return width

    def _read(self) -> Window | None:
        if not (width := self._width()):
            return None
        readers, waiting = self._readers[:width], self._readers[width:]
        taken = each(lambda reader: reader.take(_WINDOW_ROWS // max(width, 4)), readers)
        pieces, rows = [reader.piece for reader in self._readers], []
        for piece, own in zip(pieces, taken, strict=False):
            key_of = self._key(piece.shard)
            keyed = [(key_of(row.id), piece.shard, row) for row in own]
            for last, most in piece.done:
                keyed = [each for each in keyed if each[2].id > last or each[0] > most]
            rows += keyed
        rows.sort(key=lambda each: each[0], reverse=True)
        self._readers = [reader for reader in readers if reader.advance()] + waiting
        last_ids = [own[-1].id if own else -1 for own in taken]
        after = [reader.piece for reader in self._readers]
        return Window(self.start.cycle, self._begun, pieces, last_ids, after, rows)

    def __iter__(self) -> Generator[tuple[Window, int | None, int, Row], None, None]:
        """Each row after its window, its key (None for the window's last) and its shard."""
        coming: Future[Window | None] | None = None
        while window := coming.result() if coming else self._read():
            # Not at once, so that the first batch waits for one window only.
            coming, rows, read_on_at = None, window.rows, len(window.rows) * 3 // 4
            while rows:
                if coming is None and len(rows) <= read_on_at:
                    coming = in_background(self._read)
                key, shard, row = rows.pop()
                yield window, key if rows else None, shard, row

"""Each rank's share of the shards in an epoch. Nothing is read for this, and nothing here has state."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from loadstone.limits import MIB
from loadstone.loading.order import permutation
from loadstone.loading.streams.state import WHOLE, Piece, Position, Stage

MIXED = 8
"""How many large pieces a shuffle reads side by side."""
_LEAST_SECTION = 8 * MIB
_SLACK = 0.02  # of a share: a cut this near the end of a shard moves there, so that one rank reads the shard

Taken = frozenset[tuple[int, int]]
"""The shard and id of single rows that are done."""


def _bounds(piece: Piece) -> tuple[int, int]:
    low, high = piece.section or (0, WHOLE)
    return max(piece.start, piece.reached, low), min(piece.stop, high)


def bytes_left(piece: Piece, sizes: Sequence[int]) -> float:
    start, stop = _bounds(piece)
    return max(stop - start, 1) / WHOLE * max(sizes[piece.shard], 1)


def _deal(pieces: Sequence[Piece], sizes: Sequence[int], world_size: int) -> list[list[Piece]]:
    """Lay the pieces end to end, and cut the line into equal numbers of bytes."""
    weights = [bytes_left(piece, sizes) for piece in pieces]
    share = sum(weights) / world_size
    shares: list[list[Piece]] = [[] for _ in range(world_size)]
    rank, before = 0, 0.0
    for piece, weight in zip(pieces, weights, strict=True):
        start, stop = _bounds(piece)
        while rank < world_size - 1 and (inside := (rank + 1) * share - before) < weight - _SLACK * share:
            cut = start + int((stop - start) * inside / weight)
            if inside > _SLACK * share and piece.start < cut < piece.stop:
                shares[rank].append(replace(piece, stop=cut))
                piece = replace(piece, start=cut)
            rank += 1
        shares[rank].append(piece)
        before += weight
    return shares


def _in_sections(share: list[Piece], sizes: Sequence[int]) -> list[Piece]:
    """A rank with few shards reads each at several places, since files are often sorted."""
    if 2 * len(share) >= MIXED:
        return share
    pieces = []
    for piece in share:
        count = min(MIXED // len(share), int(bytes_left(piece, sizes) // _LEAST_SECTION))
        if count < 2 or piece.section:
            pieces.append(piece)
            continue
        start, stop = _bounds(piece)
        cuts = [0, *(start + (stop - start) * number // count for number in range(1, count)), WHOLE]
        pieces += [replace(piece, section=section) for section in pairwise(cuts)]
    return pieces


class Shares:
    """The pieces of one source for each rank, after the `earlier` stages of the epoch have taken theirs."""

    def __init__(
        self,
        sizes: Sequence[int],
        source: int,
        earlier: Sequence[Stage],
        world_size: int,
        *,
        seed: int | None,
        epoch: int,
    ) -> None:
        """Without a `seed`, the shards stay in their order."""
        self._sizes, self._seed = sizes, seed
        # Negative, so that it is no order that a dataset with an index gets.
        order = range(len(sizes)) if seed is None else permutation(len(sizes), seed=seed, epoch=-1 - epoch)
        self._all = pieces = [Piece(int(shard)) for shard in order]
        self._world_size, taken = world_size, set[tuple[int, int]]()
        for stage in earlier:
            shares, pieces = self._dealt(pieces, len(stage)), []
            for share, progress in zip(shares, stage, strict=True):
                position = progress.positions[source] if progress.positions else Position()
                if progress.padded is None and not position.cycle:
                    pieces += [*position.open, *share[position.begun :]]
                    taken.update((shard, at) for cycle, shard, at in position.ahead if not cycle)
        self.taken: Taken = frozenset(taken)
        self._left = self._dealt(pieces, world_size)
        self._whole = None if earlier else self._left

    def _dealt(self, pieces: Sequence[Piece], world_size: int) -> list[list[Piece]]:
        shares = _deal(pieces, self._sizes, world_size)
        return shares if self._seed is None else [_in_sections(share, self._sizes) for share in shares]

    def left(self, rank: int) -> list[Piece]:
        return self._left[rank]

    def whole(self, rank: int) -> list[Piece]:
        """Its share if the epoch had begun at this world size. Repeats come from there."""
        self._whole = self._whole or self._dealt(self._all, self._world_size)
        return self._whole[rank]

"""The saved form of a position in a stream. It holds places in files, and never a row."""

from typing import Annotated, Any

import msgspec
from msgspec import Struct

from loadstone.io.stored_formats import Count, Positive, StoredFormat

WHOLE = 1 << 40
"""A place in a shard is a share of this, so that a shard can be divided before its size is known."""

Place = Annotated[int, msgspec.Meta(ge=0, le=WHOLE)]

FORMAT = StoredFormat(
    "loadstone-stream",
    1,
    refusal="this is not the state of a loader over a stream. Pass the dict that its state_dict() returned.",
    repair="Restore an earlier save.",
)
WHERE = "The saved state"


class Piece(Struct, frozen=True, omit_defaults=True):
    """The rows of a shard whose places lie from `start` up to `stop`."""

    shard: Count
    start: Place = 0
    stop: Place = WHOLE
    section: tuple[Place, Place] | None = None
    """Narrows the piece once the shard is open, to the nearest places where reading can begin."""
    first: Count = 0
    """Rows with a lower id are done."""
    reached: Place = 0
    """About the place of that row. It serves only to share out what is left."""
    done: tuple[tuple[Count, Count], ...] = ()
    """Pairs of an id and a key: rows that are past neither are done."""
    version: str = ""
    """Of the shard, once it has been opened."""


class Position(Struct, frozen=True, omit_defaults=True):
    """Where one rank stands in its share of one source."""

    cycle: Count = 0
    """How often it has been through the share. Only a weighted mix goes round again."""
    begun: Count = 0
    """How many pieces of the share it has opened."""
    open: tuple[Piece, ...] = ()
    rows: Count = 0
    """How many it has given, apart from those in `ahead`."""
    share_rows: Count | None = None
    """The rows in one cycle, once that is known."""
    ahead: tuple[tuple[Count, Count, Count], ...] = ()
    """The cycle, shard and id of each row that packing has taken before its turn."""


class Progress(Struct, frozen=True, omit_defaults=True):
    """Where one rank stands."""

    positions: tuple[Position, ...] = ()
    """One for each source. There are none at the start."""
    padded: Count | None = None
    """Once its own rows have run out, the steps that it has filled with repeats."""


Stage = Annotated[list[Progress], msgspec.Meta(min_length=1)]
"""Every rank of one world size."""


class State(Struct, frozen=True):
    fingerprint: str | None
    sources: Positive
    shuffle: bool
    seed: int
    epoch: Count
    stages: list[Stage]
    """One for each world size in this epoch. Each shares out what the one before has left."""

    def as_json(self) -> dict[str, Any]:
        return FORMAT.stamped(msgspec.json.decode(msgspec.json.encode(self)))


def parse_state(saved: object) -> State:
    state = FORMAT.checked(saved, State, WHERE)
    if any(len(each.positions) not in (0, state.sources) for stage in state.stages for each in stage):
        raise FORMAT.damaged(WHERE, "a rank lacks its position in a source")
    return state

"""Where a loader stands in a stream, and how a pass moves it."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_128_hexdigest

from loadstone.distributed import Ranks, current_ranks
from loadstone.errors import MismatchError, UsageError, warn
from loadstone.loading.epochs import Epochs
from loadstone.loading.prefetch import ahead, ordered_map
from loadstone.loading.streams.passes import Epoch, Unit
from loadstone.loading.streams.peers import Board, GroupBoard, Peers
from loadstone.loading.streams.state import Progress, Stage, State, parse_state

T = TypeVar("T")


class NoLengthError(UsageError, TypeError):
    """`list` and trainers take a TypeError from `len` to mean that there is no length."""


@dataclass(kw_only=True)
class StreamCursor(Epochs[list[Stage]]):
    def _move(self, epoch: int, start: list[Stage] | None = None) -> None:
        super()._move(epoch, start)
        self._peers: Peers | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_start": self._stages() or None, "_peers": None, "_delivered_batches": 0}

    def steps_in_epoch(self) -> int:
        raise NoLengthError("A stream has no length until it has been read. Count steps, as with max_steps.")

    def fingerprint(self) -> str:
        return str(self.dataset.fingerprint)

    def _board(self, ranks: Ranks) -> Board:
        # The group is larger where several of its processes share a rank, as under tensor parallelism.
        is_group = 1 < ranks.world_size <= current_ranks(connected=True).world_size
        return GroupBoard() if is_group else self.dataset.board

    def _meet(self, ranks: Ranks, workers: int) -> Peers:
        """At the world size of the last stage, that goes on. At another, what it has left is dealt anew."""
        stages, world_size = self._start or [], ranks.world_size * workers
        goes_on = bool(stages) and len(stages[-1]) == world_size
        earlier, starts = (stages[:-1], stages[-1]) if goes_on else (stages, [Progress()] * world_size)
        options = self.seed, self.epoch, self.shuffle, earlier, world_size, self.batch_size, self.drop_last
        name = xxh3_128_hexdigest(msgspec.json.encode([self.dataset.pipeline, options, starts]))
        return Peers(Epoch(self.dataset, *options), starts, self._board(ranks), f"loadstone-stream/{name}")

    def run(
        self, build: Callable[[list[Unit]], T], threads: int, ranks: Ranks, worker: int = 0, workers: int = 1
    ) -> Generator[T, None, None]:
        """One pass. Each of a rank's `workers` has a share of its own, and keeps step with its like."""
        self._begin_pass()
        peers, start, restores = self._meet(ranks, workers), self._start, self._restores
        if self.uneven == "exact" and peers.board.is_shared and not worker:
            warn(
                f"The {ranks.world_size} ranks get unequal numbers of steps from a stream, and unequal steps "
                'hang distributed training. Pass uneven="pad" or uneven="drop" for training. '
                "Exact shards suit a loop that does not synchronise at each step."
            )
        own = ranks.rank * workers + worker
        others = [rank * workers + worker for rank in range(ranks.world_size) if rank != ranks.rank]
        with closing(self._steps(peers, own, others, build, threads)) as steps:
            for step, batch in enumerate(steps, 1):
                self._check_current(restores)
                # All is written, because a nested pass over the same loader may have moved it.
                self.epoch, self._start = peers.epoch.number, start
                self._peers, self._delivered_batches = peers, step
                yield batch
        if not (start or self._delivered_batches or self.drop_last) and peers.epoch.world_size == 1:
            self.dataset.nothing_admitted()
        self._end_pass(peers.epoch.number, restores)

    def _steps(
        self, peers: Peers, own: int, others: Sequence[int], build: Callable[[list[Unit]], T], threads: int
    ) -> Generator[T, None, None]:
        step, start = 0, peers.starts[own]
        batches = peers.epoch.batches(own, start)
        batches = ahead(batches) if threads else batches
        with closing(ordered_map(lambda pair: (build(pair[0]), pair[1]), batches, threads)) as built:
            for step, (batch, progress) in enumerate(built, 1):
                peers.post(own, step, progress)
                if self.uneven == "drop" and not all(peers.has_step(rank, step) for rank in others):
                    return
                yield batch
        peers.post_end(own, step)
        if self.uneven != "pad":
            return
        repeats = islice(peers.epoch.padding(own), start.padded or 0, None)
        with closing(ordered_map(build, repeats, threads)) as padding:
            for rank in others:
                while peers.has_step(rank, step + 1):
                    step += 1
                    yield next(padding)

    def _stages(self) -> list[Stage]:
        if (peers := self._peers) is None:
            return self._start or []
        ranks = range(peers.epoch.world_size)
        return [*peers.epoch.earlier, [peers.progress(rank, self._delivered_batches) for rank in ranks]]

    def state_dict(self) -> dict[str, Any]:
        sources = len(self.dataset.sources)
        return State(
            self.fingerprint(), sources, self.shuffle, self.seed, self.epoch, self._stages()
        ).as_json()

    def load_state_dict(self, saved: object) -> None:
        state, sources = parse_state(saved), self.dataset.sources
        self._check_shuffle(state.shuffle)
        positions = (zip(each.positions, sources, strict=False) for each in chain(*state.stages))
        if state.sources != len(sources) or any(
            piece.shard >= len(source.sizes)
            for position, source in chain(*positions)
            for piece in position.open
        ):
            raise MismatchError("The state is from other data: it has other shards. Load the same data.")
        self._restore(state.fingerprint, state.seed, state.epoch, state.stages)

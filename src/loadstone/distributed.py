"""Which process of a distributed job this is, and work that succeeds or fails on all ranks together."""

import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from loadstone.arguments import whole_number
from loadstone.errors import LoadstoneError, UsageError, lines

T = TypeVar("T")

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),  # torchrun, accelerate, DeepSpeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    # Not SLURM_NTASKS: a batch script has that too, and there a lone process would skip most of the data.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    group: Any = field(default=None, compare=False, repr=False)
    """What `side_channel` made, or None for the channel that all other calls share."""

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all do, so that none waits for ever."""
        if self.world_size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            kind = type(error) if isinstance(error, LoadstoneError) else LoadstoneError
            failure = kind(lines(*f"On rank {self.rank}: {error}".split("\n")))
            if isinstance(failure, OSError):
                failure.__dict__["errno"] = getattr(error, "errno", None)  # pickling keeps only these
            self._gather((None, failure))
            raise
        outcomes = self._gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets the result."""
        result: Any = self.on_each(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    def together(self, work: Callable[[], T]) -> T:
        """This rank's own result, once the work has succeeded on all."""
        own: list[T] = []
        self.on_each(lambda: own.append(work()))
        return own[0]

    def side_channel(self, purpose: str) -> "Ranks":
        """The same ranks on a CPU connection of their own, which every rank must ask for at the same point.

        Its messages cannot cross the training's, wait for no GPU, and outlive `destroy_process_group`.
        """
        if self.world_size == 1:
            return self
        dist = sys.modules["torch.distributed"]
        world, channel = _channels.get(purpose, (lambda: None, self))
        if world() is not dist.group.WORLD:
            with _lost_ranks():
                channel = replace(self, group=self._connect(dist))
            _channels[purpose] = weakref.ref(dist.group.WORLD), channel
        return channel

    def _connect(self, dist: Any) -> Any:
        timeout = dist.default_pg_timeout  # longer than NCCL's, since a save may wait for a slow disk
        with suppress(AttributeError, RuntimeError):  # the job's own for CPUs, where it has one
            timeout = dist.group.WORLD._get_backend(sys.modules["torch"].device("cpu")).options._timeout
        # The store outlives an elastic restart, so its keys get a prefix that is new each time.
        prefix, meeting = (
            [f"loadstone-{os.urandom(8).hex()}"],
            dist.new_group(backend="gloo", timeout=timeout),
        )
        with sys.modules["torch"].device("cpu"):
            dist.broadcast_object_list(prefix, 0, meeting)
            store = dist.PrefixStore(prefix[0], dist.distributed_c10d._get_default_store())
            group = dist.ProcessGroupGloo(store, self.rank, self.world_size, timeout)
        dist.destroy_process_group(meeting)
        return group

    def _gather(self, value: object) -> list[Any]:
        torch, group = sys.modules["torch"], self.group or self.side_channel("calls").group

        def exchange(own: Any) -> list[Any]:
            each = [torch.empty_like(own) for _ in range(self.world_size)]
            group.allgather([each], [own]).wait()
            return each

        with _lost_ranks():
            message = bytearray(pickle.dumps(value))
            longest = max(map(int, exchange(torch.tensor([len(message)], device="cpu"))))
            messages = exchange(torch.frombuffer(message.ljust(longest), dtype=torch.uint8))
        return [pickle.loads(each.numpy()) for each in messages]

    def add_to(self, counter: str, amount: int) -> int:
        """The new value of a counter that all ranks share, or 0 once the job is ending. No rank waits."""
        with suppress(RuntimeError):  # the store ends with rank 0
            store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
            return int(store.add(f"loadstone-count-{counter}", amount))
        return 0

    def job_id(self) -> str:
        """Random, and the same on every rank of this job. No rank waits for another to ask."""
        store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        key = f"loadstone-job-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"  # the store outlives a restart
        return str(store.compare_set(key, "", os.urandom(8).hex()).decode())


ALONE = Ranks()
_channels: dict[str, tuple[Callable[[], object], Ranks]] = {}


class RankLost(LoadstoneError, RuntimeError):
    """Another rank died, or did not answer within the process group's timeout."""


@contextmanager
def _lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(
            f"Another rank has died or does not answer ({error}). Every rank must make this call. "
            "Finished saves are safe: start the job again."
        ) from error


def is_later_rank() -> bool:
    """Whether a launcher started this process as other than the first, even if no group is formed yet."""
    names = ("LOCAL_RANK", "NODE_RANK", *(rank for rank, _ in _LAUNCHERS))
    return any(os.environ.get(name, "").strip() not in ("", "0", "-1") for name in names)


def current_ranks(*, connected: bool = False) -> Ranks:
    """From torch's process group, or else from a launcher's variables.

    With `connected`, only ranks that can talk to each other count, as `on_each` needs.
    """
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return Ranks(group.get_rank(), group.get_world_size())
    for names in () if connected else _LAUNCHERS:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if not (rank and size) or (rank, size) == ("-1", "1"):
            continue
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise UsageError(
                f"{names[0]}={rank} and {names[1]}={size} name no process of a job. "
                "Correct these variables, or pass rank= and world_size=."
            )
        return Ranks(int(rank), int(size))
    return ALONE


def chosen_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """The caller's two options, with the job's value for each that was not given."""
    size = current_ranks().world_size if world_size is None else whole_number("world_size", world_size)
    if rank is None and size > 1:
        job = current_ranks()
        if job.world_size != size:
            raise UsageError(
                f"world_size is {size}, but this job has {job.world_size} process(es). Pass rank= too."
            )
        return job
    rank = whole_number("rank", rank or 0, least=0)
    if rank >= size:
        raise UsageError(f"rank {rank} is outside a world of size {size}. Pass a larger world_size=.")
    return Ranks(rank, size)

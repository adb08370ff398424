"""What every loader keeps, whether its data has an index or not: its options, its ranks and its epoch."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args

from loadstone.arguments import check_choice, whole_number
from loadstone.distributed import Ranks, chosen_ranks, current_ranks
from loadstone.errors import MismatchError, UsageError
from loadstone.loading.order import Uneven

Start = TypeVar("Start")


@dataclass(kw_only=True)
class Epochs(ABC, Generic[Start]):
    dataset: Any
    batch_size: int
    shuffle: bool
    seed: int
    rank: int | None
    world_size: int | None
    uneven: Uneven
    drop_last: bool

    def __post_init__(self) -> None:
        check_choice("uneven", self.uneven, get_args(Uneven))
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.seed = whole_number("seed", self.seed, least=-(2**63))
        self._restores = 0
        self._has_looked = False
        self._move(0)

    @abstractmethod
    def steps_in_epoch(self) -> int: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, saved: object) -> None: ...

    def _move(self, epoch: int, start: Start | None = None) -> None:
        self.epoch = epoch
        self._start = start
        """Where a pass begins, unless that is the start of the epoch."""
        self._spent = False
        self._delivered_batches = 0

    def ranks(self) -> Ranks:
        # Asked anew each time, because a job may join its process group after it makes its loaders.
        ranks = chosen_ranks(self.rank, self.world_size)
        if self.rank is None and self.world_size is None and ranks.world_size > 1 and _are_separate_tasks():
            raise UsageError(
                f"srun started {ranks.world_size} tasks, and no process group says that they are one job. "
                f"Pass world_size={ranks.world_size} to give each a shard, or world_size=1 to give each all "
                "the data. Or call torch.distributed.init_process_group() first."
            )
        return ranks

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, least=0)
        # Loops call this at the top of each epoch, also of the one that was just restored.
        self._move(epoch, self._start if epoch == self.epoch and not self._spent else None)

    def _begin_pass(self) -> None:
        """A pass that stopped early ends its epoch, unless it was one look at a batch."""
        if self._delivered_batches:
            # A second look in a row counts, or epochs of one batch would all be the same.
            is_look = self._delivered_batches == 1 and not self._spent
            self._move(
                *((self.epoch, self._start) if is_look and not self._has_looked else (self.epoch + 1, None))
            )
            self._has_looked = is_look

    def _end_pass(self, epoch: int, restores: int) -> None:
        self._check_current(restores)
        self._has_looked = False
        if self.epoch == epoch:
            self._move(epoch + 1)

    def _check_current(self, restores: int) -> None:
        if restores != self._restores:
            raise UsageError("A state was loaded during this pass. Start a new loop to continue from it.")

    def _check_shuffle(self, shuffle: bool) -> None:
        if shuffle != self.shuffle:
            raise MismatchError(
                f"The state was saved with shuffle={shuffle}, and this loader has "
                f"shuffle={self.shuffle}. Check that it is this loader's state."
            )

    def _restore(self, fingerprint: str | None, seed: int, epoch: int, start: Start) -> None:
        if fingerprint not in (None, self.fingerprint()):
            raise MismatchError(
                f"The state is from other data: its fingerprint is {fingerprint}, and this "
                f"dataset's is {self.fingerprint()}. Load the same data. If the samples are the same, "
                'set state["fingerprint"] = None.'
            )
        self.seed = seed
        self._restores += 1
        self._has_looked = False
        self._move(epoch, start)


def _are_separate_tasks() -> bool:
    """srun numbers unrelated tasks, such as those of a sweep, as it numbers the ranks of one job."""
    has_launcher = "RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ
    is_connected = current_ranks(connected=True).world_size > 1
    return "SLURM_STEP_NUM_TASKS" in os.environ and not (has_launcher or is_connected)

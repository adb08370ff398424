"""The ranks of a torch.distributed job, which act as one writer."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from loadstone.errors import LoadstoneError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all do, so that none waits for ever."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        gather = sys.modules["torch.distributed"].all_gather_object
        try:
            result = work()
        except Exception as error:
            kind = type(error) if isinstance(error, LoadstoneError) else LoadstoneError
            gather(outcomes, (None, kind(f"On rank {self.rank}: {error}")))
            raise
        gather(outcomes, (result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets the result."""
        result: Any = self.on_each(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]


ALONE = Ranks()


def current_ranks() -> Ranks:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return ALONE
    return Ranks(distributed.get_rank(), distributed.get_world_size())

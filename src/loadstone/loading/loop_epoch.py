"""The epoch of a dataset that is read through torch's DataLoader, and that nobody calls `set_epoch` on.

Lightning, and the Trainer on several ranks, tell the epoch only to samplers. A plain loop tells it to nobody.
"""

import multiprocessing
import os
import sys
from multiprocessing.context import get_spawning_popen
from typing import Any

from loadstone.loading.consumers import find_fetcher


class LoopEpoch:
    """The trainer's own epoch where that can be seen, and else the number of earlier passes."""

    def __init__(self) -> None:
        # The newest pass's mark, the count of passes, and a bit for a provisional pass. In one word, so that
        # workers need no lock to write it.
        self._newest: Any = multiprocessing.RawValue("Q", 0)
        self._passes_in_worker = 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (LoopEpoch, ())

    def current(self, *, provisional: bool = False) -> int | None:
        """None outside a DataLoader. The next pass has the epoch of a `provisional` one, until `confirm`."""
        fetcher, of_trainer = find_fetcher()
        if fetcher is None:
            return None
        known: dict[LoopEpoch, int] = vars(fetcher).setdefault("loadstone_epochs", {})  # one fetcher a pass
        if self not in known:
            known[self] = self._begin_pass(of_trainer, provisional)
        return known[self]

    def confirm(self) -> None:
        self._newest.value &= ~1

    def _begin_pass(self, of_trainer: int | None, provisional: bool) -> int:
        worker, earlier = sys.modules["torch.utils.data"].get_worker_info(), self._passes_in_worker
        self._passes_in_worker += worker is not None
        if of_trainer is not None:  # a persistent worker sees the trainer as it was at the fork
            return of_trainer + earlier
        mark = (worker.seed - worker.id + earlier if worker else int.from_bytes(os.urandom(4))) % 2**32
        newest, rest = divmod(int(self._newest.value), 2**32)
        count, was_provisional = divmod(rest, 2)
        if mark != newest or not count:
            count += not was_provisional
            self._newest.value = mark * 2**32 + count * 2 + provisional
        return count - 1

"""Work ahead on threads, and keep the order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

_AHEAD_A_THREAD = 2


def ordered_map(work: Callable[[A], B], inputs: Iterable[A], threads: int) -> Generator[B, None, None]:
    """Yield `work(x)` for each input in turn. An error is raised in the turn of the input that caused it."""
    if not threads:
        # Not map(), which would take a StopIteration from `work` for the end of the epoch.
        for item in inputs:
            yield work(item)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="loadstone-loader")
    pending: deque[Future[B]] = deque()
    try:
        for item in inputs:
            pending.append(pool.submit(work, item))
            if len(pending) > threads * _AHEAD_A_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may close this generator on one of the pool's own threads.
        pool.shutdown(wait=False, cancel_futures=True)

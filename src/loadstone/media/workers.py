"""Threads for work that releases the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache


def run_parts(work: Callable[[int], None], parts: int) -> None:
    """Call `work` with each number below `parts`, at the same time. The caller's thread takes the first."""
    others = [_pool(os.getpid()).submit(work, part) for part in range(1, parts)]
    try:
        work(0)
    finally:
        if others:
            wait(others)
    for other in others:
        other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked DataLoader worker inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"loadstone-{process}")

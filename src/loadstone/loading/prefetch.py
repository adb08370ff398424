"""Work ahead on threads, and keep the order."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")

_AHEAD_A_THREAD = 2

_unfinished: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)  # the threads stay with the parent


def ordered_map(work: Callable[[A], B], inputs: Iterable[A], threads: int) -> Generator[B, None, None]:
    """Yield `work(x)` for each input in turn. An error is raised in the turn of the input that caused it."""
    if not threads:
        # Not map(), which would take a StopIteration from `work` for the end of the epoch.
        for item in inputs:
            yield work(item)
        return
    # Not a ThreadPoolExecutor, which takes no work once the main thread has ended.
    tasks: SimpleQueue[tuple[A, Future[B]] | None] = SimpleQueue()
    for _ in range(threads):
        threading.Thread(target=_serve, args=(work, tasks), name="loadstone-loader", daemon=True).start()
    pending: deque[Future[B]] = deque()
    try:
        for item in inputs:
            pending.append(Future())
            _unfinished.add(pending[-1])
            tasks.put((item, pending[-1]))
            if len(pending) > threads * _AHEAD_A_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may close this generator on one of these very threads.
        for future in pending:
            future.cancel()
        for _ in range(threads):
            tasks.put(None)


def ahead(items: Iterator[B]) -> Iterator[B]:
    """The same items, each of which is made on another thread while the one before is in use."""
    coming = in_background(lambda: list(islice(items, 1)))
    while made := coming.result():
        coming = in_background(lambda: list(islice(items, 1)))
        yield made[0]


def in_background(work: Callable[[], B]) -> Future[B]:
    future: Future[B] = Future()
    _unfinished.add(future)
    tasks: SimpleQueue[tuple[None, Future[B]] | None] = SimpleQueue()
    tasks.put((None, future))
    tasks.put(None)
    threading.Thread(
        target=_serve, args=(lambda _: work(), tasks), name="loadstone-reader", daemon=True
    ).start()
    return future


def _serve(work: Callable[[A], B], tasks: SimpleQueue[tuple[A, Future[B]] | None]) -> None:
    while task := tasks.get():
        item, future = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(item))
            except BaseException as error:
                future.set_exception(error)
        del task, item, future  # or an idle thread would keep a whole batch alive


@atexit.register
def _finish() -> None:
    """Python ends a daemon thread wherever it is, which inside torch or FFmpeg aborts the process."""
    wait([future for future in list(_unfinished) if not future.cancel()])

"""Requests side by side. `ThreadPoolExecutor` refuses work at exit, when a last save is still uploading."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread at exit
        run()
    return future


def each(function: Callable[[Any], T], items: Iterable[Any], *, at_once: int = 16) -> list[T]:
    """`function` of each item, in order. After an error, no further item is begun."""
    waiting, results = deque(enumerate(items)), {}

    def work() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            waiting.clear()

    helpers = [in_background(work) for _ in range(min(at_once, len(waiting)) - 1)]
    try:
        work()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(results))]

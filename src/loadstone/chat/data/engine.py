"""Run one function over batches of rows, on the cores of this machine."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from loadstone.arguments import whole_number
from loadstone.errors import LoadstoneError, LoadstoneWarning, UsageError, warn
from loadstone.extras import require
from loadstone.io.atomic import write_atomically

Work = Callable[[Any], Any]
Engine = Callable[[Work, Iterable[Any]], Generator[Any, None, None]]
"""Yields `work(batch)` for each batch, in order. It may run a batch twice, after a crash."""

_BATCHES_AHEAD = 3  # for each worker: enough that one slow batch idles nobody
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

_work: Work
"""In a worker: what it runs. It holds the tokenizer, so it is sent once and not with each batch."""


def _end_with(parent: int, folder: str) -> None:
    """A worker that outlived a killed job would go on writing beside the job's next run."""
    while os.getppid() == parent:
        time.sleep(0.1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _start_worker(parent: int, folder: str, inherited: Work | None) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # on Windows a process keeps its parent's id for good
        threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    os.environ.update(_ONE_THREAD)
    if torch := sys.modules.get("torch"):  # its threads have stayed with the parent
        torch.set_num_threads(1)
    _work = inherited or pickle.loads(Path(folder, "work").read_bytes())


def _can_fork() -> bool:
    """A fork starts at once, with the tokenizer loaded. Another thread might hold a lock that it needs."""
    return sys.platform == "linux" and threading.active_count() == 1


@contextmanager
def _pool(work: Work, workers: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="loadstone-work-", ignore_cleanup_errors=True) as folder:
        if forks := _can_fork():
            starting: dict[str, Any] = {"context": multiprocessing.get_context("fork")}
        else:
            # Through a file, because on a pipe each worker would have to load it before the next could start.
            write_atomically(os.path.join(folder, "work"), pickle.dumps(work))
            starting = {"env": _ONE_THREAD}
        given = os.getpid(), folder, work if forks else None
        pool = _loky().ProcessPoolExecutor(workers, initializer=_start_worker, initargs=given, **starting)
        try:
            yield pool
        except BrokenExecutor as error:
            raise LoadstoneError(
                "A worker process died, most often for lack of memory. Run this again with fewer workers."
            ) from error
        finally:
            pool.shutdown(kill_workers=True)


def _loky() -> Any:
    return require("loky", "Using several cores")


def _run(batch: Any) -> Any:
    return _work(batch)


@dataclass(frozen=True)
class LocalEngine:
    workers: int | None = None

    def __call__(self, work: Work, batches: Iterable[Any]) -> Generator[Any, None, None]:
        batches = iter(batches)
        first = list(islice(batches, self.workers or _loky().cpu_count()))
        workers, batches = len(first), chain(first, batches)
        if workers <= 1:
            yield from map(work, batches)
            return
        running: deque[Future[Any]] = deque()
        with _pool(work, workers) as pool:
            for batch in batches:
                running.append(pool.submit(_run, batch))
                if len(running) >= _BATCHES_AHEAD * workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def _noting_warnings(work: Work, batch: Any) -> tuple[Any, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LoadstoneWarning)
        return work(batch), [str(each.message) for each in caught if each.category is LoadstoneWarning]


def _relaying_warnings(engine: Engine, work: Work, batches: Iterable[Any]) -> Generator[Any, None, None]:
    """Give each warning once, in the caller's process. A worker's own would be repeated, or never seen."""
    given: set[str] = set()
    with closing(engine(partial(_noting_warnings, work), batches)) as results:
        for result, messages in results:
            for message in messages:
                if message not in given:
                    given.add(message)
                    warn(message)
            yield result


def choose_engine(engine: Engine | None, workers: int | None) -> Engine:
    if engine is None:
        engine = LocalEngine(None if workers is None else whole_number("workers", workers))
    elif not callable(engine):
        raise UsageError(f"engine must be one such as loadstone.interop.ray.RayEngine(), not {engine!r}.")
    elif workers is not None:
        raise UsageError("workers is for the local engine, and Ray sizes its own pool. Give one of the two.")
    return partial(_relaying_warnings, engine)

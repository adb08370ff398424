"""Run `check` and `prepare` on Ray Data."""

import logging
import os
import pickle
import socket
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from loadstone.chat.data.engine import Work
from loadstone.errors import LoadstoneError, UsageError
from loadstone.extras import require
from loadstone.limits import MIB

__all__ = ["RayEngine"]

# The driver reads the rows and hands them over a window at a time, which bounds its memory.
_WINDOW_BATCHES = 4096
_WINDOW_BYTES = 512 * MIB
_CONNECT_SECONDS = 10


def _ray(module: str = "ray") -> Any:
    return require(module, "The Ray engine")


@lru_cache(maxsize=1)
def _fetch_work(reference: Any) -> Any:
    """The work holds the tokenizer, so a worker unpacks it once and not for each batch."""
    return _ray().get(reference)


def _run_block(block: Any, work: list[Any]) -> dict[str, list[bytes]]:
    results = []
    for batch in block["batch"]:
        try:
            result = _fetch_work(work[0])(pickle.loads(batch.as_buffer()))
        except LoadstoneError as error:
            result = error  # as a value, since Ray would bury the message in its own traceback
        results.append(pickle.dumps(result))
    return require("pyarrow", "The Ray engine").table({"result": results})  # type: ignore[no-any-return]


def _windows(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Arrow blocks of one batch each, so that each batch is a task."""
    arrow = require("pyarrow", "The Ray engine")
    window, size = [], 0
    for batch in batches:
        window.append(arrow.table({"batch": arrow.array([pickle.dumps(batch)], arrow.large_binary())}))
        size += window[-1].nbytes
        if len(window) == _WINDOW_BATCHES or size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _check_reachable(address: str) -> None:
    """Ray itself tries a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address:
        raise UsageError(
            f"{address}: Ray Data does not run through Ray Client or the dashboard. Run this on a node of "
            "the cluster, or with `ray job submit`, and give the head's host:port or auto."
        )
    if host and port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise UsageError(
                f"{address}: no Ray cluster answers here ({error}). Check the address."
            ) from error


def _connect(address: str | None) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address in (None, "local"):
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # This keeps Ray on loopback on Linux too, which a node address of 127.0.0.1 does not.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        options["include_dashboard"] = False
    try:
        _ray().init(address=address or "local", **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{address or 'Ray'}: cannot join the cluster ({error}). Check the address."
        ) from error


@contextmanager
def _connected(address: str | None) -> Iterator[None]:
    if "ray" in sys.modules and _ray().is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    if address:
        _check_reachable(address)
    _connect(address)
    try:
        yield
    finally:
        _ray().shutdown()


@contextmanager
def _quiet() -> Iterator[None]:
    """Ray Data logs its plan and progress, and the caller has a progress bar of its own."""
    _ray("ray.data")  # importing it sets the level
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _run_window(window: list[Any], work: Any) -> Iterator[Any]:
    blocks = _ray("ray.data").from_blocks(window)
    blocks.context.execution_options.preserve_order = True
    blocks.context.enable_progress_bars = False
    # In a list, Ray passes the reference itself instead of unpacking it for every task.
    mapped = blocks.map_batches(_run_block, batch_size=None, batch_format="pyarrow", fn_args=([work],))
    for block in mapped.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in map(pickle.loads, block["result"].to_pylist()):
            if isinstance(result, LoadstoneError):
                raise result
            yield result


@dataclass(frozen=True)
class RayEngine:
    """The `engine` for `check` and `prepare` that runs each batch of rows as a Ray Data task.

    It uses the caller's Ray session if there is one. Otherwise it joins `address` or `RAY_ADDRESS`, or
    starts Ray on this machine, and leaves when the work is done.
    """

    address: str | None = None

    def __call__(self, work: Work, batches: Iterable[Any]) -> Generator[Any, None, None]:
        with _connected(self.address), _quiet():
            ray = _ray()
            reference = ray.put(work)
            try:
                for window in _windows(batches):
                    yield from _run_window(window, reference)
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise LoadstoneError(
                    f"Ray could not finish the work ({cause}). Check that every node has the same loadstone "
                    "and enough memory, then run this again."
                ) from error

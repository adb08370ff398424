"""A save that goes on while the job does: a copy of the state, a thread, and a failure that is not lost."""

import atexit
import logging
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np

from loadstone.runs.objects.state_tree import Packed
from loadstone.runs.sharding.shards import Part
from loadstone.tensors.dtypes import DType
from loadstone.tensors.frameworks import import_torch, is_torch_tensor, to_torch

_Layout = list[tuple[tuple[int, ...], DType, bool]]
"""Each part's shape and dtype, and whether it is torch's."""

_ALIGNMENT = 64
_unreported: list["BackgroundSave"] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)


class Snapshot:
    """Host memory for copies of the state. It is used again, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self._layout: _Layout = []
        self._copies: list[Any] = []

    def take(self, objects: Iterable[Packed]) -> None:
        """Replace every tensor's parts by copies. The last copies are overwritten."""
        tensors = [each for packed in objects for each in packed.tensors.values()]
        parts = [(part.values, each.dtype) for each in tensors for part in each.parts]
        layout = [(values.shape, dtype, is_torch_tensor(values)) for values, dtype in parts]
        if layout != self._layout:
            self._layout, self._copies = [], []  # freed first
            self._copies, self._layout = _allocate(layout), layout
        for copy, (values, _) in zip(self._copies, parts, strict=True):
            if isinstance(copy, np.ndarray):
                copy[...] = values
            else:
                copy.copy_(values)
        copies = iter(self._copies)
        for each in tensors:
            each.parts = [Part(part.offsets, next(copies)) for part in each.parts]


def _allocate(layout: _Layout) -> list[Any]:
    """As one block, for which NumPy asks for huge pages."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype, _ in layout]
    block = np.empty(sum(sizes) + _ALIGNMENT * (len(sizes) + 1), np.uint8)
    start, arrays = 0, []
    for size, (shape, dtype, as_torch) in zip(sizes, layout, strict=True):
        start += -(block.ctypes.data + start) % _ALIGNMENT
        array = block[start : start + size].view(dtype.numpy).reshape(shape)
        # A tensor that was made in inference mode could not be filled outside it.
        with import_torch().inference_mode(False) if as_torch else nullcontext():
            arrays.append(to_torch(array) if as_torch else array)
        start += size
    return arrays


class BackgroundSave:
    def __init__(self, description: str, work: Callable[[], None]) -> None:
        self._description = description
        self._error: BaseException | None = None
        self._done = threading.Event()  # Thread.join is not safe against a signal handler that joins too
        _report_at_exit()
        _unreported.append(self)
        try:
            threading.Thread(target=self._run, args=(work,), name="loadstone-save", daemon=False).start()
        except RuntimeError:  # the interpreter is shutting down
            self._run(work)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            _unreported.remove(self)
        except BaseException as error:
            error.add_note(f"This is the failure of {self._description}, which ran in the background.")
            self._error = error
            # Said at once too, since the job may be killed before it asks.
            logging.getLogger("loadstone").error("loadstone: %s failed: %s", self._description, error)
        finally:
            self._done.set()

    def result(self) -> None:
        """Wait, and raise the failure if nobody has been told of it."""
        if self in _unreported:
            self._done.wait()
        if self._error is not None and self in _unreported:
            _unreported.remove(self)
            raise self._error


def let_saves_finish() -> None:
    """Those of every run, since they share the connection between the ranks."""
    for save in _unreported.copy():
        save._done.wait()


def can_start_threads() -> bool:
    """Not in an exit handler, after which nothing would wait for the thread."""
    return threading.main_thread().is_alive()


class _FailingFlush:
    """An exit handler cannot set the exit status. A standard stream that cannot be flushed makes it 120."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        raise OSError("a background save failed")


def _raise_unreported() -> None:
    for save in _unreported.copy():
        try:
            save.result()
        except BaseException:
            traceback.print_exc()
            sys.stderr = _FailingFlush(sys.stderr)


@cache
def _report_at_exit() -> None:
    atexit.register(_raise_unreported)
    if can_start_threads():
        with suppress(RuntimeError):  # multiprocessing's children run these, and not those of atexit
            threading._register_atexit(_raise_unreported)  # type: ignore[attr-defined]

"""A save that goes on while the job does: a copy of the state, a thread, and a failure that is not lost."""

import gc
import io
import logging
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

import numpy as np

from loadstone.runs.saves.new_save import Values
from loadstone.tensors.frameworks import Array, import_torch, is_torch_tensor, to_torch

_ALIGNMENT = 64
_unreported: list["BackgroundSave"] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)


class Snapshot:
    """Host memory for the pieces that a rank writes. It is used again, since new pages cost the most."""

    def __init__(self) -> None:
        self._block: Array = np.empty(0, np.uint8)

    def take(self, pieces: Values) -> Values:
        """The last copies are overwritten."""
        sizes = [values.nbytes + -values.nbytes % _ALIGNMENT for values, _ in pieces.values()]
        on_gpus = {values.device for values, _ in pieces.values() if getattr(values, "is_cuda", False)}
        if not (size := sum(sizes) + _ALIGNMENT) <= len(self._block) <= 2 * size:
            self._block = np.empty(0, np.uint8)  # freed first
            self._block = _pinned(size) if on_gpus else np.empty(size, np.uint8)
        starts, copies = accumulate(sizes, initial=-self._block.ctypes.data % _ALIGNMENT), {}
        for start, (id, (values, dtype)) in zip(starts, pieces.items(), strict=False):
            copy = self._block[start : start + values.nbytes].view(dtype.numpy).reshape(values.shape)
            if is_torch_tensor(values):
                to_torch(copy).copy_(values, non_blocking=values.is_cuda)
            else:
                copy[...] = values
            copies[id] = copy, dtype
        for device in on_gpus:
            import_torch().cuda.current_stream(device).synchronize()
        return copies


def _pinned(size: int) -> Array:
    """A GPU copies to it at full speed. torch's own allocator would round the size up to 2**n."""
    block, cuda = np.empty(size, np.uint8), import_torch().cuda.cudart()
    if not int(cuda.cudaHostRegister(block.ctypes.data, size, 0)):
        weakref.finalize(block, cuda.cudaHostUnregister, block.ctypes.data).atexit = False
    return block


class BackgroundSave:
    def __init__(self, description: str, work: Callable[[], None]) -> None:
        self._description = description
        self._error: BaseException | None = None
        self._done = threading.Event()  # Thread.join is not safe against a signal handler that joins too
        _unreported.append(self)
        try:
            threading.Thread(
                target=self._run_until_reported, args=(work,), name="loadstone-save", daemon=False
            ).start()
        except RuntimeError:  # the interpreter is shutting down
            self._run(work)

    def _run_until_reported(self, work: Callable[[], None]) -> None:
        self._run(work)
        while self._error is not None and self in _unreported:
            if not threading.main_thread().is_alive():
                _fail_process(self._error)
            threading.main_thread().join(1)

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


def _fail_process(error: BaseException) -> None:
    """The program has ended as if all were well. Only `os._exit` can still change its status."""
    traceback.print_exception(error)
    for file in gc.get_objects():  # as the interpreter would have
        with suppress(OSError, ValueError):
            if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                file.flush()
    os._exit(1)

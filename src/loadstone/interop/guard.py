"""Sends torch.load through loadstone, for code that calls it itself."""

import importlib
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from loadstone.checkpoints.formats.base import EmptyFile
from loadstone.checkpoints.load import build
from loadstone.checkpoints.reader import CheckpointReader
from loadstone.checkpoints.security.policy import Policy, Resolver, Trust, qualified_name
from loadstone.errors import UsageError, file_error
from loadstone.io.blob import FileBlob
from loadstone.io.locations import local_path
from loadstone.limits import Limits
from loadstone.pickles.renames import Renames
from loadstone.tensors.frameworks import import_torch
from loadstone.tensors.memory import Memory
from loadstone.tensors.storage import Storage
from loadstone.tensors.torch_factory import DeviceFactory, StoragePlacer, TorchFactory

_lock = threading.RLock()
_installed: list["guard"] = []
_entered: list["guard"] = []  # by any thread
_entered_here: ContextVar[tuple["guard", ...]] = ContextVar("loadstone_guards", default=())
_originals: dict[Any, Any] = {}  # the function that each patched module had


class _EndOfFile(EmptyFile, EOFError):
    """What a loop over the checkpoints in one stream catches at its end."""


class guard:
    """While it is active, `torch.load` runs no code from files, whatever `weights_only` says.

    Use it in a `with` block, or call `install()` for the whole process. `rename`, `trust`, `resolve`,
    `strict` and `limits` are as in `loadstone.load`, except that `strict` is on: `torch.load` then raises
    `UntrustedError` for a file with untrusted names. What `torch.serialization.safe_globals` lists is trusted
    too.
    """

    def __init__(
        self,
        *,
        rename: Mapping[str, str] | None = None,
        trust: Trust = (),
        resolve: Resolver | None = None,
        strict: bool = True,
        limits: Limits = Limits(),
    ) -> None:
        self._renames = Renames(rename)
        self._policy = Policy(trust)
        self._resolve = resolve
        self._strict = strict
        self._limits = limits

    def install(self) -> Self:
        """Guard every thread, until `uninstall`. Returns the guard."""
        with _lock:
            _patch()
            if self not in _installed:
                _installed.append(self)
        return self

    def uninstall(self) -> None:
        """End this guard. The last one to end puts torch's own function back."""
        with _lock:
            if self in _installed:
                _installed.remove(self)
            _restore_if_idle()

    def __enter__(self) -> Self:
        with _lock:
            _patch()
            _entered.append(self)
        _entered_here.set((*_entered_here.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered_here.set(_without_last(_entered_here.get(), self))
        with _lock:
            _entered[:] = _without_last(tuple(_entered), self)
            _restore_if_idle()

    @staticmethod
    def unsafe_torch_load(*args: Any, **kwargs: Any) -> Any:
        """Return what torch's own `load` gives for `args` and `kwargs`. It can run any code in the file."""
        torch = import_torch()
        return _originals.get(torch, torch.load)(*args, **kwargs)

    def _load(self, source: Any, map_location: Any, mmap: bool | None, encoding: str) -> Any:
        if encoding == "bytes":
            raise UsageError('The guard has no encoding="bytes". Leave it out: binary strings stay bytes.')
        path = local_path(source, "What torch.load reads") if isinstance(source, str | os.PathLike) else None
        policy = self._policy.adding(_safe_globals())
        try:
            reader = CheckpointReader(source, self._renames, self._limits, encoding)
        except EmptyFile as error:
            raise _EndOfFile(*error.args) from None
        factory: Callable[[], TorchFactory]
        if isinstance(map_location, str | import_torch().device) and str(map_location) == "meta":
            factory = partial(DeviceFactory, Memory(), "meta")
        else:
            factory = partial(TorchFactory, _memory_for(path, mmap), _place(map_location))
        return build(reader, factory, policy, self._resolve, strict=self._strict, framework="torch")


def _safe_globals() -> dict[str, Any]:
    """What the program has declared safe to torch, by the names that torch gives it."""
    declared: list[Any] = getattr(import_torch().serialization, "get_safe_globals", list)()  # since torch 2.4
    pairs = (entry if isinstance(entry, tuple) else (entry, qualified_name(entry)) for entry in declared)
    return {name: value for value, name in pairs if name}


def _without_last(guards: tuple[guard, ...], leaving: guard) -> tuple[guard, ...]:
    last = max((index for index, each in enumerate(guards) if each is leaving), default=len(guards))
    return guards[:last] + guards[last + 1 :]


def _guarded_load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """torch.load, under loadstone.guard."""
    with _lock:
        own = [each for each in _entered_here.get() if each in _entered]
        # Libraries load shards on threads of their own, so another thread's block counts too, but last.
        # A reference to this function that outlives every guard stays safe.
        active = (own or _installed or _entered or [guard()])[-1]
    encoding = pickle_load_args.get("encoding", "utf-8")
    return active._load(f, map_location, mmap, "utf-8" if encoding == "ASCII" else encoding)


def _patch() -> None:
    torch = import_torch()
    for module in (torch, torch.serialization):
        if module not in _originals:
            _originals[module] = module.load
            module.load = _guarded_load


def _restore_if_idle() -> None:
    while _originals and not (_installed or _entered):
        module, original = _originals.popitem()
        module.load = original


def _move_storage(storage: Any, device: Any) -> Any:
    torch = import_torch()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device).untyped_storage()


def _place(map_location: Any) -> StoragePlacer:
    torch = import_torch()

    def saved_device(storage: Any, location: str) -> Any:
        kind, _, index = location.partition(":")
        backend = getattr(torch, kind, None) if kind in ("cuda", "xpu", "mps") else None
        is_present = backend and backend.is_available() and int(index or 0) < backend.device_count()
        return _move_storage(storage, location) if is_present else storage

    def chosen_device(storage: Any, location: str) -> Any:
        if callable(map_location):
            moved = map_location(storage, location)
            return saved_device(storage, location) if moved is None else moved
        target = map_location.get(location) if isinstance(map_location, Mapping) else map_location
        return saved_device(storage, location) if target is None else _move_storage(storage, target)

    def place(storage: Any, location: str) -> Any:
        try:
            return chosen_device(storage, location)
        except Exception as error:
            raise UsageError(f"map_location={map_location!r} failed for {location!r}: {error}") from error

    return place


def _memory_for(path: Path | None, use_mmap: bool | None) -> Memory:
    if use_mmap is None:
        with suppress(ImportError):  # before torch 2.7 there is no such setting
            use_mmap = importlib.import_module("torch.utils.serialization").config.load.mmap
    flags = getattr(import_torch().serialization, "get_default_mmap_options", lambda: None)()
    if not use_mmap or flags is None or flags != getattr(mmap, "MAP_SHARED", None):
        return Memory(mmap=bool(use_mmap))
    if path is None:
        raise UsageError("A shared map (MAP_SHARED) needs the path of the file. Pass that to torch.load.")
    return _SharedMemory(path)


class _SharedMemory(Memory):
    """Writes to the tensors reach the file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        try:
            with path.open("r+b") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE)
        except OSError as error:
            raise file_error(path, error, doing="write") from error

    def preload(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            source, offset = storage.locate()
            place = source.location if type(source) is FileBlob and not source.stored_size else None
            if place is None or not self._path.samefile(place.path) or storage.swap > 1:
                raise UsageError(
                    f"{self._path}: its tensors are compressed, converted or in other files, so writes to "
                    "them could not reach it. Load it without MAP_SHARED."
                )
            self._loaded[storage] = np.frombuffer(self._map, np.uint8, storage.nbytes, offset)

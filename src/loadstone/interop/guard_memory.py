"""Where the guard puts a file's bytes, as torch's own settings ask: read, mapped or shared."""

import importlib
import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from loadstone.errors import UsageError, file_error
from loadstone.io.blob import FileBlob
from loadstone.tensors.frameworks import import_torch
from loadstone.tensors.memory import Memory
from loadstone.tensors.storage import Storage


def memory_for(path: Path | None, use_mmap: bool | None) -> Memory:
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

"""Reading a save and comparing its checksums in the same pass, so that no byte is fetched twice."""

import mmap
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from isal.isal_zlib import crc32

from loadstone.checkpoints.saves.contents import Contents
from loadstone.checkpoints.saves.manifest import CHUNK_BYTES, Checksum, check_content, check_size, object_of
from loadstone.distributed import ALONE, Ranks
from loadstone.io.blob import Blob
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.runs.saves.save import Save
from loadstone.tensors.storage import Storage, bad_checksum

_REQUEST_BYTES = 8 * MIB


class _BatchedFile(Blob):
    """For a file of which each read is a request: small tensors that follow each other come in one."""

    prefers_order = True

    def __init__(self, file: Blob) -> None:
        self.name, self.size, self.read_gap, self._file = file.name, file.size, file.read_gap, file
        self._local = threading.local()

    def read(self, offset: int, count: int) -> bytes:
        return self._file.read(offset, count)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check(offset, len(target))
        start, kept = getattr(self._local, "window", (0, b""))
        if start <= offset:
            known = kept[offset - start :][: len(target)]
            target[: len(known)] = known
            offset, target = offset + len(known), target[len(known) :]
        if len(target) >= _REQUEST_BYTES // 4:
            self._file.read_into(offset, target)
        elif target:
            # Each request that follows on the last is twice as large, so little is fetched in vain.
            size = min(2 * len(kept), _REQUEST_BYTES) if offset == start + len(kept) else MIB // 4
            kept = np.empty(min(max(size, len(target)), self.size - offset), np.uint8).data
            self._file.read_into(offset, kept)
            target[:], self._local.window = kept[: len(target)], (offset, kept)

    def close(self) -> None:
        self._file.close()


class _SummedFile(Blob):
    """Adds whatever is read to the file's checksum. `verify` reads the rest."""

    def __init__(self, file: Blob, checksum: int) -> None:
        self.name, self.size, self.read_gap, self._file = file.name, file.size, file.read_gap, file
        self._whole = Storage(file.size, lambda: (file, 0), checksum, "the file")
        self._chunk = _REQUEST_BYTES if file.prefers_order else CHUNK_BYTES
        self._checksum = checksum
        self._map: mmap.mmap | None = None
        self.is_read = False

    def private_map(self) -> mmap.mmap | None:
        self._map = self._file.private_map()
        self.is_read |= self._map is not None
        return self._map

    def verify(self) -> None:
        if self._map is None:
            self._whole.verify()
        elif (found := crc32(self._map)) != self._checksum:
            raise bad_checksum(self.name, "the file", self._checksum, found)

    def read(self, offset: int, count: int) -> bytes:
        return self._file.read(offset, count)

    def read_into(self, offset: int, target: memoryview) -> None:
        array, self.is_read = np.frombuffer(target, np.uint8), True
        for start in range(0, len(array), self._chunk):
            self._whole.read_part(offset + start, array[start : start + self._chunk], True)

    def close(self) -> None:
        self._file.close()


def contents_of(save: Save) -> Contents:
    """For a look at a part. Each file is checked before it is used."""
    return Contents(save.location, save.manifest, save.open, verify=True)


@contextmanager
def checked_contents(save: Save, only: str | None = None, ranks: Ranks = ALONE) -> Iterator[Contents]:
    """What is read in the block can be trusted once the block has ended without an error on all `ranks`.

    Each rank answers for the files that it would write, which are those that it mostly reads.
    With `only`, the files of other objects may be damaged.
    """
    files = {name: entry for name, entry in save.manifest.files.items() if only in (None, object_of(name))}
    own = [name for at, name in enumerate(files) if _writer(name, at) % ranks.world_size == ranks.rank]

    def open_file(name: str) -> Blob:
        file, expected = stack.enter_context(closing(save.open(name))), files[name]
        check_size(file.name, file.size, expected)
        if name.endswith(".json"):
            check_content(text := Blob(file.name, file.read(0, file.size)), expected)
            return text
        file = _BatchedFile(file) if file.prefers_order else file
        if name in own and not _number(expected):
            check_content(file, expected)
        return _SummedFile(file, _number(expected)) if name in own else file

    def verify(name: str) -> None:
        if isinstance(file := opened[name], _SummedFile):
            file.verify() if file.is_read else save.check_file(name)

    with ExitStack() as stack:
        opened = dict(zip(files, each(open_file, files), strict=True))
        try:
            yield Contents(save.location, save.manifest, opened.__getitem__, verify=False)
        except Exception:
            each(verify, own, at_once=4)  # damage explains any other error
            raise
        each(verify, own, at_once=4)


def _writer(file: str, otherwise: int) -> int:
    return int(match[1]) if (match := re.search(r"\.rank([0-9]+)\.", file)) else otherwise


def _number(checksum: Checksum) -> int:
    """0, which a storage takes for no checksum, also stands for text that is none."""
    return int(checksum.crc32, 16) if re.fullmatch("[0-9a-f]{8}", checksum.crc32) else 0

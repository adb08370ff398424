"""Reading a save and comparing its checksums in the same pass, so that no byte is fetched twice."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from loadstone.checkpoints.saves.contents import Contents
from loadstone.checkpoints.saves.manifest import CHUNK_BYTES, Checksum, check_content, check_size
from loadstone.distributed import ALONE, Ranks
from loadstone.io.blob import Blob
from loadstone.io.sources import open_source
from loadstone.runs.saves.save import Save
from loadstone.tensors.storage import Storage


class _SummedFile(Blob):
    """Adds whatever is read to the file's checksum. `verify` reads the rest."""

    def __init__(self, file: Blob, checksum: int) -> None:
        self.name, self.size, self._file = file.name, file.size, file
        self._whole = Storage(file.size, lambda: (file, 0), checksum, "the file")
        self.verify = self._whole.verify

    def read(self, offset: int, count: int) -> bytes:
        return self._file.read(offset, count)

    def read_into(self, offset: int, target: memoryview) -> None:
        array = np.frombuffer(target, np.uint8)
        for start in range(0, len(array), CHUNK_BYTES):
            self._whole.read_part(offset + start, array[start : start + CHUNK_BYTES], True)

    def close(self) -> None:
        self._file.close()


@contextmanager
def checked_contents(save: Save, only: str | None = None, ranks: Ranks = ALONE) -> Iterator[Contents]:
    """What is read in the block can be trusted once the block has ended without an error on all `ranks`.

    Each rank answers for the files that it would write, which are those that it mostly reads.
    With `only`, the files of other objects may be damaged.
    """
    files = {
        name: entry for name, entry in save.manifest.files.items() if only in (None, name.partition(".")[0])
    }
    own = {name for index, name in enumerate(files) if _writer(name, index) % ranks.world_size == ranks.rank}
    summed: dict[str, _SummedFile] = {}

    def open_file(name: str) -> Blob:
        file, expected = open_source(save.path / name), files[name]
        check_size(file.name, file.size, expected)
        if name.endswith(".json") or (name in own and not _number(expected)):
            check_content(file, expected)
            own.discard(name)
        return summed.setdefault(name, _SummedFile(file, _number(expected))) if name in own else file

    def verify() -> None:
        for name in sorted(own):
            if name in summed:
                summed[name].verify()
            else:
                with closing(open_source(save.path / name)) as file:
                    check_content(file, files[name])

    with closing(Contents(save.path, save.manifest, open_file, verify=False)) as contents:
        try:
            yield contents
        except Exception:
            verify()  # damage explains any other error
            raise
        verify()


def contents_of(save: Save) -> Contents:
    """For a look at a part. Each file is checked before it is used."""
    return Contents(save.path, save.manifest, lambda name: open_source(save.path / name), verify=True)


def _writer(file: str, otherwise: int) -> int:
    return int(match[1]) if (match := re.search(r"\.rank([0-9]+)\.", file)) else otherwise


def _number(checksum: Checksum) -> int:
    """0, which a storage takes for no checksum, also stands for text that is none."""
    return int(checksum.crc32, 16) if re.fullmatch("[0-9a-f]{8}", checksum.crc32) else 0

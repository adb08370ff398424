"""A folder that a zip checkpoint was unpacked into."""

from collections.abc import Iterator
from functools import partial

from loadstone.checkpoints.formats.base import Container, Unread
from loadstone.checkpoints.formats.folders import file_inside
from loadstone.checkpoints.formats.opener import Folder, Opener
from loadstone.checkpoints.formats.torch_zip import TorchZip
from loadstone.errors import UsageError
from loadstone.io.blob import Blob
from loadstone.io.locations import Location
from loadstone.io.sources import open_source
from loadstone.tensors.storage import Storage


class UnpackedArchive:
    """With the interface of `ZipArchive`."""

    def __init__(self, folder: Location) -> None:
        self.name = folder.name
        self._folder = folder
        self.rest: list[Unread] = []
        self._sizes = {name: stat.size for name, stat in folder.files(recursive=True).items()}
        self.names = self._sizes.keys()
        self.size = sum(self._sizes.values())

    def duplicates(self) -> Iterator[tuple[str, "partial[Blob]"]]:
        return iter(())

    def storage(self, name: str) -> Storage:
        file = file_inside(self._folder, name, self.name)
        size = self._sizes.get(name, 0)

        # Opened for each read, since there may be more storages than a process can have files open.
        def locate() -> tuple[Blob, int]:
            blob = open_source(file)
            blob.check(0, size)
            return blob, 0

        return Storage(size, locate, 0, name)

    def blob(self, name: str) -> Blob:
        return open_source(file_inside(self._folder, name, self.name))

    file = blob

    def head(self, name: str, count: int) -> bytes:
        return self.blob(name).head(count)


class UnpackedZip(TorchZip):
    def __init__(self, folder: Location) -> None:
        archive = UnpackedArchive(folder)
        super().__init__(archive, "", [])
        self._size = archive.size
        self._files = [folder / name for name in archive.names]

    @property
    def size(self) -> int:
        return self._size

    @property
    def locations(self) -> list[Location]:
        return self._files


def is_checkpoint(folder: Folder) -> bool:
    return "data.pkl" in folder.names and any(
        mark in folder.names for mark in ("version", ".data", "byteorder")
    )


def open_folder(folder: Folder, opener: Opener) -> Container | None:
    has_storages = "data.pkl" in folder.names and "data" in folder.subfolders
    return UnpackedZip(folder.location) if is_checkpoint(folder) or has_storages else None


def open_only_subfolder(folder: Folder, opener: Opener) -> Container | None:
    """Unpacking a checkpoint makes its top folder inside the one that the user chose."""
    found = [name for name in folder.subfolders if (folder.location / name / "data.pkl").is_file()]
    found = [name for name in found if is_checkpoint(Folder(folder.location / name))]
    if len(found) > 1:
        raise UsageError(
            f"{folder.location}: this folder has more than one unpacked checkpoint. It holds "
            f"{', '.join(found[:8])}. Give the path of the one to open."
        )
    return UnpackedZip(folder.location / found[0]) if found else None

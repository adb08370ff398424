"""Where a dataset's files may lie, in the usual folder layouts."""

import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from loadstone.datasets.catalogue import Entry, File, spelling
from loadstone.errors import FormatError, UsageError, file_error
from loadstone.io.atomic import StrPath
from loadstone.io.cache import home
from loadstone.io.locations import Location, local_path
from loadstone.io.sniff import HEAD_BYTES, explain_impostor

_PACKED_SUFFIX = re.compile(r"\.(gz|gzip|xz|bz2)$", re.IGNORECASE)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


def resolve_root(root: StrPath | None) -> Path:
    folder = home() if root is None else local_path(root, "A dataset's root")
    if os.path.isfile(folder):
        raise UsageError(f"{folder}: this is a file. Pass the folder that holds the dataset as the root.")
    return folder


def download_folder(root: Path, entry: Entry) -> Path:
    return root / entry.folder / "raw"


def unpacked_name(name: str) -> str:
    return _PACKED_SUFFIX.sub("", name)


def _key(name: str) -> str:
    return spelling(unpacked_name(name))


@dataclass(frozen=True)
class Copy:
    """A file that may be the wanted one, or a zip that may hold it."""

    path: Path
    member: str | None = None
    """For a zip, the base name of the wanted member."""
    in_own_folder: bool = False
    """Whether it lies in a folder that is named after the dataset."""

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @property
    def looks_unpacked(self) -> bool:
        return not self.member and unpacked_name(self.path.name) == self.path.name

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], int]]:
        """Yield a seekable stream and its size."""
        try:
            with Location.of(self.path).open() as file:
                if self.member is None:
                    yield file, os.fstat(file.fileno()).st_size
                else:
                    with self._open_member(file, self.member) as opened:
                        yield opened
        except OSError as error:
            raise file_error(self.path, error) from error

    @contextmanager
    def _open_member(self, file: IO[bytes], name: str) -> Iterator[tuple[IO[bytes], int]]:
        if cause := explain_impostor(file.read(HEAD_BYTES)):
            raise FormatError(f"{self.path}: {cause}")
        try:
            with zipfile.ZipFile(file) as archive:
                member = _find_member(archive, name)
                if member is None:
                    raise FormatError(f"{self.path}: this zip does not hold {name}. Download it again.")
                with archive.open(member) as stream:
                    yield stream, member.file_size
        except _ZIP_ERRORS as error:
            raise FormatError(
                f"{self.path}: the zip is cut off or damaged ({error}). Download it again."
            ) from error


def _find_member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo | None:
    for member in archive.infolist():
        base = re.split(r"[/\\]", member.filename)[-1]
        if not base.startswith(".") and _key(base) == _key(name):
            return member
    return None


def _children(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            # Hidden names are unfinished writes, locks, and the ._ files of macOS.
            return sorted((child for child in found if not child.name.startswith(".")), key=lambda c: c.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise file_error(folder, error) from error


def _walk(
    folder: Path, own: set[str], inner: set[str], owned: bool, depth: int
) -> Iterator[tuple[Path, bool]]:
    """The files in `folder` and in its subfolders with expected names, those of the dataset's own first."""
    children = _children(folder)
    for names, owns in ((own, True), (inner - own, owned)) if depth else ():
        for child in children:
            if _key(child.name) in names and os.path.isdir(child):
                yield from _walk(Path(child), own, inner, owns, depth - 1)
    yield from ((Path(child), owned) for child in children if os.path.isfile(child))


def find_copies(root: Path, entry: Entry, file: File) -> list[Copy]:
    """Everything under `root` that goes by the name of `file`, in any spelling."""
    own = {spelling(name) for name in (entry.folder, entry.name, *entry.aliases)}
    zips = {spelling(archive.file.name) for archive in entry.archives}
    # Archive tools unpack x.zip, and some also x.gz, into a folder x.
    inner = {"raw", _key(file.name), *(name.removesuffix("zip") for name in zips)}
    copies = []
    for path, owned in _walk(root, own, inner, owned=False, depth=4):
        if _key(path.name) == _key(file.name):
            copies.append(Copy(path, None, owned))
        elif spelling(path.name) in zips:
            copies.append(Copy(path, file.name, owned))
    return copies

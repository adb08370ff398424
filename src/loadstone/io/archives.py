"""Files inside a zip or an uncompressed tar, read where they lie."""

import io
import lzma
import posixpath
import re
import struct
import sys
import tarfile
import zipfile
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, Any, cast

from loadstone.errors import FormatError, MissingFileError
from loadstone.io.cache import MemoryCache
from loadstone.io.locations import Location
from loadstone.io.sniff import COMPRESSIONS, HEAD_BYTES, sniff
from loadstone.io.store import FOLDER, LINKED_FOLDER
from loadstone.limits import MIB, past_limit

_ARCHIVE_END = re.compile(r"\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz))(?=[/\\]|::)", re.IGNORECASE)
_ENTRY = struct.Struct("<QQQIh")
"""The offset, size, stored size, CRC and method of a member."""
_IN_TAR, _ENCRYPTED = -1, -2
_ZIP_HEADER = struct.Struct("<4s22xHH")
# A file or an extended header: its name, size, checksum and type, and no prefix for the name.
_PLAIN_HEADER = re.compile(rb"(.{100}).{24}([0-7]{11}).{13}([0-7]{6}\0 )([0x]).{188}\0.{166}", re.DOTALL)
_MOST_SIBLINGS_ASKED = 256
_directories = MemoryCache(512 * MIB)  # about eight million members


def refuse_compressed_tar(name: object, kind: str) -> FormatError:
    return FormatError(
        f"{name}: a tar that is compressed with {kind} cannot be read in place. Make it a plain .tar."
    )


class TarHeader(tarfile.TarInfo):
    """Of a plain header, only the fields that are used. Parsing the others is most of a listing's time."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        if found := _PLAIN_HEADER.fullmatch(buf):
            name, size, checksum, kind = found.groups()
            if int(checksum[:6], 8) == sum(buf.replace(b"\0", b"")) - sum(checksum) + 8 * ord(" "):
                header = cls(name.partition(b"\0")[0].decode(encoding, errors))
                header.size, header.type = int(size, 8), kind
                return header
        return super().frombuf(buf, encoding, errors)


def tar_members(file: IO[bytes], name: object) -> Iterator[tarfile.TarInfo]:
    """The headers of a tar, in flat memory. Unlike tarfile, it notices a file that is cut between members."""
    try:
        with tarfile.open(fileobj=file, mode="r:", tarinfo=TarHeader) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                yield member
            file.seek(tar.offset)
    except tarfile.TarError as error:
        raise FormatError(f"{name}: the tar is damaged or cut off ({error}). Copy it again.") from error
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise FormatError(f"{name}: the tar is damaged or cut off (it has no end mark). Copy it again.")
    while padding := file.read(MIB):
        if padding.strip(b"\0"):
            raise FormatError(
                f"{name}: bytes follow the tar's end mark, so it is damaged, or it holds several tars. "
                "Copy it again, or pack it as one plain tar."
            )


def _clean(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _entries(archive: Location) -> dict[str, bytes]:
    """Links and devices are not files."""
    entries = {}
    with archive.open() as file, archive.errors():
        if (kind := sniff(file.read(HEAD_BYTES))) and kind in COMPRESSIONS:
            raise refuse_compressed_tar(archive, kind)
        file.seek(0)
        try:
            for i in zipfile.ZipFile(file).infolist() if kind == "zip" else ():
                method = _ENCRYPTED if i.flag_bits & 1 else i.compress_type
                if not i.is_dir():
                    entry = _ENTRY.pack(i.header_offset, i.file_size, i.compress_size, i.CRC, method)
                    entries[_clean(i.filename)] = entry
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise FormatError(
                f"{archive}: the zip is damaged or cut off ({error}). Copy it again."
            ) from error
        for member in tar_members(file, archive) if kind != "zip" else ():
            if member.isreg() and not member.issparse():
                entries[_clean(member.name)] = _ENTRY.pack(
                    member.offset_data, member.size, member.size, 0, _IN_TAR
                )
            elif member.islnk() and _clean(member.linkname) in entries:  # how tar stores a second name
                entries[_clean(member.name)] = entries[_clean(member.linkname)]
    return entries


class _Directory:
    """The sorted names of an archive, packed so that those of thousands of archives fit in memory."""

    def __init__(self, entries: dict[str, bytes]) -> None:
        names = sorted(entries)
        self._names, self._starts = "".join(names), array("Q", accumulate(map(len, names), initial=0))
        self._entries = b"".join(entries[name] for name in names)
        self.nbytes = sys.getsizeof(self._names) + (8 + _ENTRY.size) * len(names) + 1000

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        return self._names[self._starts[index] : self._starts[index + 1]]

    def entry(self, name: str) -> tuple[int, ...] | None:
        found = (index := bisect_left(self, name)) < len(self) and self[index] == name
        return _ENTRY.unpack_from(self._entries, index * _ENTRY.size) if found else None

    def names_in(self, folder: str) -> list[str]:
        start, end = (bisect_left(self, folder + c) for c in "/0") if folder else (0, len(self))
        inside = (self[index][len(folder) :].lstrip("/") for index in range(start, end))
        return [name for name in inside if "/" not in name]


def folder_of_archive(path: str) -> str | None:
    """For a path that seems to lead through an archive, the folder in which that lies."""
    return posixpath.dirname(path[: end.start()]) if (end := _ARCHIVE_END.search(f"{path}/")) else None


@dataclass(frozen=True)
class Member:
    """A file or folder inside an archive, which is held to the version that its store first saw."""

    archive: Location
    name: str

    @staticmethod
    def at(location: Location) -> "Member | None":
        """What a path such as photos.zip/a/b.jpg names, if it leads through an archive."""
        seen = location.store.first_seen
        for end in _ARCHIVE_END.finditer(location.path):
            archive, inner = location, location.path[end.end() :]
            while len(archive.path) > end.end() and archive.parent.path != archive.path:
                archive = archive.parent
            if inner.startswith("::"):
                archive /= location.path[len(archive.path) : end.end()].lstrip("/\\")
            if archive.path in seen or archive.is_file():
                archive = archive.pinned(seen.get(archive.path))
                seen.setdefault(archive.path, archive.version)
                return Member(archive, _clean(inner.removeprefix("::")))
        return None

    def pin_siblings(self) -> None:
        """Hold the other archives in its folder to their present versions too."""
        folder = self.archive.parent
        listing = folder.listing()
        names = [name for name in listing if _ARCHIVE_END.search(f"{name}/")]
        unknown = [name for name in names if not listing[name]]
        # A web server takes a request for each. The rest are held from their first read.
        unknown = unknown[:_MOST_SIBLINGS_ASKED] if folder.has_latency else unknown
        listing |= folder.stats_of(unknown)
        for name in names:
            if (stat := listing[name]) and stat not in (FOLDER, LINKED_FOLDER):
                folder.store.first_seen.setdefault((folder / name).path, stat)

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}"

    def __truediv__(self, child: str) -> "Member":
        return Member(self.archive, posixpath.join(self.name, child))

    @property
    def _directory(self) -> _Directory:
        key = (self.archive.store.address, self.archive.path, self.archive.pin, self.archive.version.sample)
        if (directory := _directories.get(key)) is None:
            _directories.put(key, directory := _Directory(_entries(self.archive)), directory.nbytes)
        return cast(_Directory, directory)

    def is_file(self) -> bool:
        return self._directory.entry(self.name) is not None

    def is_folder(self) -> bool:
        return not self.is_file() and bool(self.names())

    def names(self) -> list[str]:
        return self._directory.names_in(self.name)

    def read(self, max_bytes: int) -> bytes:
        if not (entry := (directory := self._directory).entry(self.name)):
            some = f", such as {directory[0]}" if directory else ""
            raise MissingFileError(f"{self}: no such file in the archive. Name one that it holds{some}.")
        offset, size, stored, crc, method = entry
        if max(size, stored - stored // 100 - 1024) > max_bytes:
            raise past_limit(self, f"it has {size:,} bytes", "max_fetch_bytes", max_bytes)
        if method == _IN_TAR:
            return self.archive.read_range(offset, size)
        # Only its own header says where a member starts. With room for a usual one, one request does.
        packed = self.archive.read_range(offset, _ZIP_HEADER.size + len(self.name) + 256 + stored)
        info = zipfile.ZipInfo(self.name)
        info.file_size, info.compress_size, info.CRC, info.compress_type = size, stored, crc, method
        mark, *lengths = _ZIP_HEADER.unpack_from(packed.ljust(_ZIP_HEADER.size))
        if len(packed := packed[(start := _ZIP_HEADER.size + sum(lengths)) :]) < stored:
            packed = self.archive.read_range(offset + start, stored)
        try:
            if mark != b"PK\x03\x04" or method == _ENCRYPTED:
                raise zipfile.BadZipFile("it is encrypted, or its header is damaged")
            return zipfile.ZipExtFile(io.BytesIO(packed), "r", info).read(size + 1)  # which checks the CRC
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, EOFError, RuntimeError) as error:
            raise FormatError(f"{self}: it cannot be unpacked ({error}). Pack it again.") from error

"""The one way to open what a caller gives: a path, a URI, bytes, or a file that is already open."""

import io
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from loadstone.errors import UsageError, file_error
from loadstone.io.atomic import StrPath
from loadstone.io.blob import Blob, FileBlob
from loadstone.io.local import open_file
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.urls import scheme_of, without_secrets
from loadstone.limits import MIB

Source = StrPath | Location | bytes | bytearray | memoryview | IO[bytes]

_SMALL_STREAM = MIB


def name_of(source: Source) -> str:
    """What messages call it."""
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        return without_secrets(text) if scheme_of(text) not in (None, "data", "file") else text
    name = getattr(source, "name", None)
    return name_of(name) if isinstance(name, str) else f"<{type(source).__name__}>"


def as_source(source: Source, storage_options: StorageOptions | None = None) -> Source:
    """A path or URI as a `Location`, which keeps the options. Anything else stays as it is."""
    return Location.of(source, storage_options) if isinstance(source, str | os.PathLike) else source


def refuse_overwrite(
    output: StrPath | Location, inputs: Iterable[object], storage_options: StorageOptions | None = None
) -> None:
    """Raise if writing `output` would replace one of the files `inputs`, under any name or link.

    Inputs that are no path, URI or open file, such as rows in memory, are passed over.
    """
    target = Location.of(output, storage_options)
    for given in inputs:
        named = given if isinstance(given, str | os.PathLike | Location) else getattr(given, "name", None)
        is_named = isinstance(named, str | os.PathLike | Location)
        if (
            is_named
            and Location.of(cast(StrPath, named), storage_options).is_same(target)
            and target.is_file()
        ):
            raise UsageError(f"{target}: this is the source, and would be lost. Write to another path.")


def open_source(source: Source) -> Blob:
    """The content of `source`. That of an open file starts at its present position."""
    if isinstance(source, bytes | bytearray | memoryview):
        return Blob(name_of(source), bytes(source))
    found = as_source(source)
    try:
        if not isinstance(found, Location):
            return _read_open_file(found, name_of(found))
        blob = found.blob() if found.store.is_remote else _open_local(found, pooled=found is source)
    except OSError as error:
        raise file_error(name_of(found), error) from error
    blob.location = found
    return blob


@contextmanager
def reading_ahead(blobs: Iterable[Blob]) -> Iterator[None]:
    """Within the block, most of each blob is expected to be read. Remote ones then fetch ahead."""
    if not (remote := [blob.whole for blob in blobs if blob.is_remote]):
        yield
        return
    from loadstone.io.remote.blob import prefetching

    with prefetching(remote):
        yield


def _open_local(location: Location, *, pooled: bool) -> Blob:
    """A pipe has no random access, so it is read whole."""
    file = open_file(location.path, location.name, location.pin) if location.pin else io.FileIO(location.path)
    mode = os.fstat(file.fileno()).st_mode
    if stat.S_ISREG(mode):
        return FileBlob(location.name, file, Path(location.path), pooled=pooled, pin=location.pin)
    with file:
        if not stat.S_ISFIFO(mode):
            raise UsageError(f"{location}: this is a device, not a file. Give the path of a file.")
        return Blob(location.name, file.readall())


def _read_open_file(file: Any, name: str) -> Blob:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        found = f"{name}, which is open as text" if hasattr(file, "read") else name
        raise UsageError(f'A source must be a path, bytes or a binary file opened with "rb", not {found}.')
    try:
        # Only a plain file may be read through its descriptor: GzipFile has one too.
        if type(getattr(file, "raw", file)) is io.FileIO and file.seekable() and file.tell() == 0:
            file.flush()
            return FileBlob(name, io.FileIO(os.dup(file.fileno())), None)
        if type(file) is not io.BytesIO and (span := _span_of(file)):
            from loadstone.io.ranges import StreamBlob

            return StreamBlob(name, file, *span)
        return Blob(name, bytes(file.read()))
    except (TypeError, ValueError, EOFError) as error:
        raise UsageError(
            f"{name}: cannot read it ({error}). Give a binary file that is open for reading."
        ) from error


def _span_of(file: Any) -> tuple[int, int] | None:
    """The position and remaining size of a file that can seek, and is too large to just read."""
    # GzipFile claims that it can seek even when the pipe under it cannot.
    with suppress(AttributeError, OSError):
        under = getattr(file, "fileobj", file)
        if file.seekable() and under.seekable() and isinstance(file.read(0), bytes):
            start = file.tell()
            file.seek(0, os.SEEK_END)
            size = file.tell() - start
            file.seek(start)
            return (start, size) if size > _SMALL_STREAM else None
    return None

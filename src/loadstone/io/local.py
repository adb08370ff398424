"""The files of this machine, and of the file systems that it has mounted."""

import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from loadstone.errors import OUTAGE_ERRNOS, FileError, file_error
from loadstone.io.atomic import atomic_file, publish, staging_path, sync_folder, synced_file
from loadstone.io.blob import FileBlob
from loadstone.io.store import ABSENT, FOLDER, LINKED_FOLDER, Listing, Reading, Store
from loadstone.io.versions import Stat, check_version, replaced, stat_from
from loadstone.limits import MIB


def open_file(path: str, name: str, pin: Stat | None = None) -> io.FileIO:
    try:
        # Opening a named pipe would wait for ever.
        if not S_ISREG(os.stat(path).st_mode):
            raise FileError(f"{name}: this is a folder, pipe or device. Give the path of a file.")
        return io.FileIO(path)
    except OSError as error:
        if pin and isinstance(error, FileNotFoundError):
            raise replaced(name) from None
        raise file_error(name, error) from error
    except ValueError as error:
        raise FileError(f"{name}: no file can have this name ({error}). Check the path.") from error


class LocalStore(Store):
    paths = os.path
    is_remote = False

    @contextmanager
    def errors(self, name: str, doing: str = "read") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise file_error(name, error, doing=doing) from error

    def stat(self, path: str) -> Stat | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in OUTAGE_ERRNOS:
                raise
            return None
        return stat_from(status) if S_ISREG(status.st_mode) else None

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def list(self, path: str) -> Listing:
        def kind(entry: os.DirEntry[str]) -> Stat | None:
            if entry.is_symlink():
                return LINKED_FOLDER if os.path.isdir(entry) else None
            return FOLDER if entry.is_dir() else None

        return {entry.name: kind(entry) for entry in os.scandir(path)} if os.path.lexists(path) else {}

    def read(self, path: str, name: str, offset: int, count: int | None, pin: Stat | None) -> Reading:
        with open_file(path, name, pin) as file:
            yield (pin := pin or stat_from(os.fstat(file.fileno())))
            left = pin.size - offset if count is None else min(count, pin.size - offset)
            file.seek(offset)
            while left > 0 and (chunk := file.read(min(left, 4 * MIB))):
                check_version(file.fileno(), pin, name)
                left -= len(chunk)
                yield chunk
            if left > 0:
                raise replaced(name)

    def open(self, path: str, name: str, pin: Stat | None) -> FileBlob:
        return FileBlob(name, open_file(path, name, pin), Path(path), pin=pin)

    def create(self, path: str, size: int | None) -> AbstractContextManager[BinaryIO]:
        return atomic_file(path)

    def put(self, path: str, content: bytes, expect: str) -> str:
        if expect != ABSENT:
            return super().put(path, content, expect)
        staged = staging_path(Path(path))
        staged.parent.mkdir(parents=True, exist_ok=True)
        try:
            with synced_file(staged) as file:
                file.write(content)
            try:
                os.link(staged, path)
            except OSError:  # it exists, or the file system has no links
                with synced_file(path) as file:
                    file.write(content)
        finally:
            staged.unlink(missing_ok=True)
        sync_folder(staged.parent)
        return (self.stat(path) or Stat(0)).version

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)

    def delete_tree(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        self.delete([path])  # which says why, if something is left

    def move(self, path: str, name: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        publish(Path(path), Path(target))

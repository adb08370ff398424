"""Replaces several files of a folder so that a reader finds the old set or the new one, never a mix."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from loadstone.io.atomic import is_staging_name, staging_path, sync_folder, synced_file
from loadstone.io.locations import Location
from loadstone.io.locks import locked

Writer = Callable[[BinaryIO], object]

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


class Publisher:
    """Holds `folder` for one writer of the result called `label`. Get one from `publishing`."""

    def __init__(self, folder: Location, label: str, is_new: bool) -> None:
        self.folder = folder
        self._label = label
        self._is_new = is_new

    def publish(self, files: Mapping[str, Writer], markers: Sequence[str], stale: Collection[str]) -> None:
        """Write `files`, by relative path. The last makes the result visible, as an index does.

        `markers` are the files that make the old result visible, the least preferred first. `stale` ones
        belong to it, and must not be seen with the new. If nothing else of the old result is overwritten,
        one rename changes over. Otherwise a local folder is swapped whole. Where that cannot be, as on an
        object store, the markers go first, so that for a moment there is no result.
        """
        *others, last = files
        present = self._present([*others, *stale])
        withdrawn = markers if present else ()
        if self.folder.is_local:
            with self.folder.errors("write"):
                self._publish_local(files, markers, withdrawn, stale, present)
        else:
            for name in others:
                if name not in present:
                    self._upload(name, files[name])

            def write_last(file: BinaryIO) -> None:
                files[last](file)
                self.remove([*withdrawn, *stale])
                for name in others:
                    if name in present:
                        self._upload(name, files[name])

            self._upload(last, write_last)
        self.remove([name for name in markers if name not in files])

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            (self.folder / name).remove()

    def _present(self, names: list[str]) -> list[str]:
        folders = {name.rpartition("/")[0] for name in names}
        listed = {each: set((self.folder / each if each else self.folder).names()) for each in folders}
        return [name for name in names if name.rpartition("/")[2] in listed[name.rpartition("/")[0]]]

    def _upload(self, name: str, write: Writer) -> None:
        with (self.folder / name).create() as file:
            write(file)

    def _publish_local(
        self,
        files: Mapping[str, Writer],
        markers: Sequence[str],
        withdrawn: Sequence[str],
        stale: Collection[str],
        present: list[str],
    ) -> None:
        folder = Path(os.path.realpath(self.folder.path))
        work = staging_path(folder / self._label)
        new, old = work / "new", work / "old"
        try:
            for name, write in files.items():
                if (folder / name).is_dir():
                    raise IsADirectoryError(f"{name} is a folder")
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                # A new shard is as private as the result that it replaces.
                like = next((folder / each for each in (name, *markers) if (folder / each).is_file()), None)
                with synced_file(new / name, like=like) as file:
                    write(file)
            wants_swap = withdrawn or (self._is_new and len(files) > 1)
            if not (wants_swap and _swap(folder, new, files, {work.name, *withdrawn, *stale})):
                leaving = dict.fromkeys([*withdrawn, *present])
                out = [(folder / name, old / name) for name in leaving]
                _move_all([*out, *((new / name, folder / name) for name in files)])
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename in order, each step durable before the last. An error before that one undoes them."""
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            if (source, target) == moves[-1]:
                for folder in {each.parent for _, each in moves[:-1]}:
                    sync_folder(folder)
            os.replace(source, target)
    except BaseException:
        if os.path.lexists(moves[-1][0]):
            for source, target in reversed(moves[:-1]):
                if not os.path.lexists(source):
                    os.rename(target, source)
        raise
    sync_folder(moves[-1][1].parent)


def _swap(folder: Path, new: Path, files: Collection[str], dropped: set[str]) -> bool:
    """Give `new` the files that stay, and put it in place of `folder`. False if that cannot be done."""
    ours = {parent for name in files for parent in (folder / name).parents}
    sibling = staging_path(folder)
    try:
        # A process in the folder, or one that writes in a subfolder, would be left in the old one.
        if Path.cwd().is_relative_to(folder):
            return False
        kept = [
            path
            for each in ours
            if each.is_relative_to(folder) and each.is_dir()
            for path in each.iterdir()
            if (name := path.relative_to(folder).as_posix()) not in dropped and name not in files
        ]
        if any(path.is_dir() and (path.is_symlink() or path not in ours) for path in kept):
            return False
        for path in set(kept) - ours:
            os.link(path, new / path.relative_to(folder), follow_symlinks=False)
        shutil.copymode(folder, new)
        for each, _, _ in os.walk(new):
            sync_folder(each)
        os.rename(new, sibling)
    except (OSError, NotImplementedError):
        return False
    try:
        if not _exchange(sibling, folder):
            os.rename(sibling, new)
            return False
        sync_folder(folder.parent)
    finally:
        shutil.rmtree(sibling, ignore_errors=True)
    return True


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, which `os` has no call for. Not every file system can."""
    if os.name != "posix":
        return False
    library, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(library.renamex_np(a, b, _SWAP) == 0)
    return hasattr(library, "renameat2") and library.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _SWAP) == 0


def _clear_leftovers(folder: Location, label: str) -> None:
    """What a killed writer of `label` left in `folder`."""
    for name in folder.names():
        if is_staging_name(name, label):
            if folder.is_local:
                shutil.rmtree((folder / name).path, ignore_errors=True)
            (folder / name).remove()


@contextmanager
def publishing(folder: Location, label: str) -> Iterator[Publisher]:
    """Raises `LockHeld` if another process is writing the result called `label` there."""
    is_new = folder.is_local and not os.path.lexists(folder.path)
    try:
        with locked(folder / f".{label[:200]}.lock", wait=False, remove=True):
            _clear_leftovers(folder, label)
            if folder.is_local:
                real = Location.of(os.path.realpath(folder.path))
                with suppress(OSError):
                    _clear_leftovers(real.parent, real.base_name)
            yield Publisher(folder, label, is_new)
    except BaseException:
        with suppress(OSError):
            if is_new:
                os.rmdir(folder.path)
        raise

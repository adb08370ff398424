"""The one way to make several files visible: renames on a disk, and the marker last elsewhere."""

import ctypes
import io
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from loadstone.io.atomic import (
    STAGING_SUFFIX,
    is_staging_name,
    publish,
    staging_path,
    sync_folder,
    synced_file,
)
from loadstone.io.locations import Location
from loadstone.io.locks import Turn, locked
from loadstone.io.store import ABSENT
from loadstone.io.threads import each

Writer = Callable[[BinaryIO], object]
Files = Mapping[str, Writer | bytes]

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def writing(folder: Location, label: str) -> Iterator[Turn]:
    """Take the turn to write the result called `label`, or raise `LockHeld`. Clears leftovers."""
    is_new = bool(folder.local_path) and not os.path.lexists(folder.path)
    try:
        with locked(folder / f".{label[:200]}.lock", wait=False, remove=True) as turn:
            if folder.local_path:
                _clear(folder, label)
                with suppress(OSError):
                    _clear(folder.resolved().parent, folder.resolved().base_name)
            yield replace(turn, label=label, is_new=is_new)
    except BaseException:
        with suppress(OSError):
            if is_new:
                os.rmdir(folder.path)
        raise


def _clear(folder: Location, label: str) -> None:
    for name in folder.names():
        if is_staging_name(name, label):
            (folder / name).remove_tree()


def staging(folder: Location) -> Location:
    """Where any process may write the files of the new `folder`, ahead of `commit`."""
    return folder.parent / staging_path(path).name if (path := folder.local_path) else folder


def committed(parent: Location, *, marker: str) -> tuple[list[str], list[str]]:
    """The names in `parent` that readers may use, and those that are still staged or half withdrawn."""
    if parent.local_path:
        names = parent.names()
        whole = {name for name in names if not name.endswith(STAGING_SUFFIX)}
    else:
        paths = [path.partition("/") for path in parent.files(recursive=True)]
        names = list(dict.fromkeys(name for name, _, _ in paths))
        whole = {name for name, _, inside in paths if inside in (marker, "")}
    return [name for name in names if name in whole], [name for name in names if name not in whole]


def discard(staged: Location, *, marker: str) -> None:
    """Delete what `staging` gave, unless it has been committed."""
    if staged.local_path or not (staged / marker).is_file():
        staged.remove_tree()


def withdraw(folder: Location, *, marker: str) -> None:
    """Delete a committed folder, so that no reader takes what is left of it for the whole."""
    if (hidden := staging(folder)) == folder:
        (folder / marker).remove()
    elif os.path.lexists(folder.path):
        folder.move(hidden)
    hidden.remove_tree()


def commit(
    folder: Location,
    files: Files,
    *,
    marker: str,
    old_markers: Sequence[str] = (),
    stale: Collection[str] = (),
    staged: Location | None = None,
    turn: Turn | None = None,
    size: int | None = None,
) -> None:
    """Write `files`, by relative path. `marker` is the one that makes them visible, as an index does.

    A reader finds the old result or the new one, never a mix. `old_markers` are other names that make the
    old one visible, the least preferred first. `stale` files belong to it, and must not be seen with the new.
    If only the marker is overwritten, one step changes over. Otherwise a local folder is swapped whole. Where
    that cannot be, the markers go once the new bytes are stored, so that for a moment there is no result.

    With `staged`, the folder is a new one, and its other files are there already. `size` bounds any one file.
    """
    turn = turn or Turn()
    others = {name: content for name, content in files.items() if name != marker}
    if staged:
        _upload(staged, others, size)
        return _commit_staged(folder, staged, marker, files[marker], turn)
    markers = list(dict.fromkeys([*old_markers, marker]))
    paths = [*markers, *others, *stale]
    listed = {
        f"{inside}/{name}".lstrip("/")
        for inside in {path.rpartition("/")[0] for path in paths}
        for name in (folder / inside if inside else folder).names()
    }
    present = [name for name in (*others, *stale) if name in listed]
    markers = [name for name in markers if name in listed]
    withdrawn = markers if present else []
    if folder.local_path:
        with folder.errors("write"):
            _commit_local(folder, {**others, marker: files[marker]}, markers, present, stale, turn)
    else:
        _upload(folder, {name: others[name] for name in others if name not in listed}, size)
        with ExitStack() as uploads:  # which end in reverse order, and are all dropped after an error
            for name in (marker, *(name for name in others if name in listed)):
                _fill(files[name], file := uploads.enter_context((folder / name).create(size=size)))
                file.flush()
            turn.check()
            for name in withdrawn:
                (folder / name).remove()
            folder.remove_all(name for name in present if name not in files)
    folder.remove_all(name for name in markers if name not in files)


def _fill(content: Writer | bytes, file: BinaryIO) -> None:
    content(file) if callable(content) else file.write(content)


def _upload(folder: Location, files: Files, size: int | None) -> None:
    """Writers take turns, since they may read one source in order."""

    def upload(name: str) -> None:
        with (folder / name).create(size=size) as file:
            _fill(files[name], file)

    each(upload, [name for name in files if not callable(files[name])])
    each(upload, [name for name in files if callable(files[name])], at_once=1)


def _commit_staged(
    folder: Location, staged: Location, marker: str, content: Writer | bytes, turn: Turn
) -> None:
    _fill(content, buffer := io.BytesIO())
    turn.check()
    (staged / marker).write(buffer.getvalue(), expect=ABSENT)
    if staged != folder:
        with folder.errors("write"):
            publish(Path(staged.path), Path(folder.path))


def _commit_local(
    location: Location,
    files: Files,
    markers: list[str],
    present: list[str],
    stale: Collection[str],
    turn: Turn,
) -> None:
    folder = Path(location.resolved().path)
    work = staging_path(folder / (turn.label or "commit"))
    new, old, withdrawn = work / "new", work / "old", markers if present else []
    try:
        for name, content in files.items():
            if (folder / name).is_dir():
                raise IsADirectoryError(f"{name} is a folder")
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            # A new shard is as private as the result that it replaces.
            like = next((folder / path for path in (name, *markers) if (folder / path).is_file()), None)
            with synced_file(new / name, like=like) as file:
                _fill(content, file)
        turn.check()
        wants_swap = withdrawn or (turn.is_new and len(files) > 1)
        if not (wants_swap and _swap(folder, new, files, {work.name, *withdrawn, *stale})):
            out = [(folder / name, old / name) for name in dict.fromkeys([*withdrawn, *present])]
            _move_all([*out, *((new / name, folder / name) for name in files)])
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename in order, each step durable before the last. An error before that one undoes them."""
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            if (source, target) == moves[-1]:
                for folder in {path.parent for _, path in moves[:-1]}:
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
            for inside in ours
            if inside.is_relative_to(folder) and inside.is_dir()
            for path in inside.iterdir()
            if (name := path.relative_to(folder).as_posix()) not in dropped and name not in files
        ]
        if any(path.is_dir() and (path.is_symlink() or path not in ours) for path in kept):
            return False
        for path in set(kept) - ours:
            os.link(path, new / path.relative_to(folder), follow_symlinks=False)
        shutil.copymode(folder, new)
        for inside, _, _ in os.walk(new):
            sync_folder(inside)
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

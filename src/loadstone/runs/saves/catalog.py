"""The saves of a run as its writer knows them, so that a save costs the same however many there are."""

import os
from bisect import insort
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from loadstone.checkpoints.saves.manifest import MANIFEST, SAVE_NAME, SAVES, SHARED, saves_in, shared_name
from loadstone.errors import FileError, FormatError, MissingFileError
from loadstone.io.atomic import STAGING_SUFFIX
from loadstone.io.commit import withdraw
from loadstone.io.locations import Location
from loadstone.runs.saves.save import Save


class _Attempt(msgspec.Struct, frozen=True):
    """The last save that any job began. While it is this job's, no other has changed the folder."""

    number: int = 0
    """The highest so far. None is used twice, so a stalled job never writes into another's save."""
    name: str = ""
    id: str = ""


class Catalog:
    """Only the job that holds the run's claim may use it."""

    def __init__(self, run: Location) -> None:
        self.saves: list[Save] = []
        self._run, self._attempts = run, run / SAVES / ".last.json"
        self._own_attempt: _Attempt | None = None
        self._begun, self._highest = _Attempt(), 0

    def refresh(self) -> None:
        """List the saves again unless they are known, and free the space of any that were killed."""
        last = _Attempt()
        with suppress(MissingFileError, msgspec.MsgspecError):
            last = msgspec.json.decode(self._attempts.read(), type=_Attempt)
        if last == self._own_attempt and self.saves and self.saves[-1].exists():
            return
        finished, unfinished = saves_in(self._run)
        self.saves = [Save(*found, self._run) for found in finished]
        self._highest = max(last.number, self.saves[-1].number if self.saves else 0)
        leftovers = {
            name for name in unfinished if SAVE_NAME.fullmatch(name) or name.endswith(STAGING_SUFFIX)
        }
        if SAVE_NAME.fullmatch(last.name) and last.name not in {save.name for save in self.saves}:
            leftovers.add(last.name)  # the parts of an upload are in no listing
        for name in leftovers:
            with suppress(FileError):
                (self._run / SAVES / name).remove_tree()
        self._free([*(self._run / SHARED).files(recursive=True), *[f"{last.id}/"] * last.id.isalnum()])

    def forget(self) -> None:
        self._own_attempt = None

    def begin(self, step: int, number: int | None) -> tuple[Save, str]:
        """A new save and its id. It gets the next number, unless it has one."""
        self._highest += number is None
        save = Save.new(self._run, number or self._highest, step)
        self._begun = _Attempt(self._highest, save.name, os.urandom(8).hex())
        self.forget()
        return save, self._begun.id

    def announce(self) -> None:
        """Before any file of the new save is written."""
        self._attempts.write(msgspec.json.encode(self._begun))

    def add(self, save: Save) -> None:
        """The save that was begun is durable."""
        insort(self.saves, save)
        self._own_attempt = self._begun

    def remove(self, doomed: Iterable[Save]) -> None:
        shared: set[str] = set()
        for save in doomed:
            with suppress(FormatError, MissingFileError):
                shared |= _shared_names(save)
            # Windows refuses while a reader has a file open. The next save lists the folder and tries again.
            try:
                withdraw(save.location, marker=MANIFEST)
            except FileError:
                self.forget()
            else:
                self.saves.remove(save)
        ids = set((self._run / SHARED).names()) if shared else set()
        self._free(name for name in shared if name.partition("/")[0] in ids)

    def _free(self, names: Iterable[str]) -> None:
        """Delete those of the shared files that no save needs. A name that ends in "/" is a folder."""
        unused, used_folders = set(names), set()
        for save in reversed(self.saves):
            if not unused:
                return
            try:
                needed = _shared_names(save)
            except (FormatError, MissingFileError):
                if save.location.is_folder():
                    return  # nobody knows what it needs, and it may be repaired
                continue
            used_folders |= {name.partition("/")[0] for name in needed}
            unused -= needed | {name.partition("/")[0] + "/" for name in needed}
        with suppress(FileError):
            for folder in {name.partition("/")[0] for name in unused} - used_folders:
                if len(folder) == 16 and folder.isalnum():
                    (self._run / SHARED / folder).remove_tree()
            (self._run / SHARED).remove_all(name for name in unused if name.partition("/")[0] in used_folders)


def _shared_names(save: Save) -> set[str]:
    manifest = save.manifest
    return {
        shared_name(manifest, file)
        for file in manifest.files
        if manifest.id and file.endswith(".safetensors")
    }

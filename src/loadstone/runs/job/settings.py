"""The settings that a job was started with, held against those of its run."""

from collections.abc import Collection, Mapping
from typing import Any

from loadstone.errors import MismatchError, lines, warn
from loadstone.runs.folder import Folder
from loadstone.runs.settings.differences import changed, show_change


class JobSettings:
    """Changes are stored at the job's first write, so a start that is then refused leaves no trace."""

    def __init__(self) -> None:
        self.changed: dict[str, tuple[Any, Any]] = {}
        """The old and the new value of each setting that differs, by its dotted name."""
        self._unstored: dict[Any, Any] | None = None

    def set_own(self, folder: Folder, given: Mapping[Any, Any]) -> None:
        """The caller's settings, beside which a trainer's stay."""
        current = folder.current_settings()
        added = {key: value for key, value in current.items() if key in folder.manifest.added_settings}
        self._compare(folder, current, added | dict(given))

    def set_trainers(self, folder: Folder, given: Mapping[str, Any], restored: Collection[str]) -> None:
        """`restored` names those whose saved value a restore brings back, whatever is given now."""
        current = self._unstored or folder.current_settings()
        shared = {k: v for k, v in given.items() if k in folder.manifest.added_settings and k in current}
        found = changed(current, current | shared)
        if (undone := [key for key in found if key in restored]) and folder.steps():
            raise MismatchError(
                lines(
                    f"{folder.location}: the save would undo these changes, so nothing was restored.",
                    *(f"  {show_change(key, found[key])}" for key in undone),
                    "Set them back, or start a new run for the new values.",
                )
            )
        self._compare(folder, current, current | shared)

    def _compare(self, folder: Folder, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        if found := changed(old, new):
            self.changed |= found
            self._unstored = new
            heading = f"{folder.location}: these settings differ from the run's. Going on records the change."
            warn(lines(heading, *(f"  {show_change(key, pair)}" for key, pair in found.items())))

    def store(self, folder: Folder, step: int | None) -> None:
        """`step` is that of the save from which the job went on, or None if it restored none."""
        if self._unstored is not None:
            folder.record_change(max(folder.steps(), default=0) if step is None else step, self._unstored)
            self._unstored = None

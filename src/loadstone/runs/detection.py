"""Telling our folders from pickled ones."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from loadstone.checkpoints.saves.manifest import MANIFEST
from loadstone.errors import FormatError
from loadstone.io.locations import Location
from loadstone.limits import Limits
from loadstone.runs.folder import Folder
from loadstone.runs.layout import has_pickled_part, is_ours, is_run_folder, names_in

if TYPE_CHECKING:
    from loadstone.runs.pickled.folder import PickledFolder


def open_folder(
    path: Location,
    rename: Mapping[str, str] | None = None,
    trust: Iterable[Any] = (),
    limits: Limits = Limits(),
) -> "Folder | PickledFolder":
    names = names_in(path)
    if is_ours(path, names):
        return Folder(path)
    if has_pickled_part(names):
        # It brings NumPy, which listing our own runs spares.
        from loadstone.runs.pickled.folder import PickledFolder

        return PickledFolder(path, names, rename, trust, limits)
    inner = next((name for name in sorted(names, reverse=True) if is_run_folder(path / name)), None)
    advice = f"Give one of the runs in it, such as {path / inner}." if inner else "Check the path."
    raise FormatError(f"{path}: not a run folder, as it has no {MANIFEST} of ours and no pickles. {advice}")

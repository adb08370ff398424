"""Writing a pickled folder again in our own format, beside the original."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoints.saves.manifest import MANIFEST
from loadstone.distributed import ALONE
from loadstone.errors import FormatError, UsageError, lines
from loadstone.io.commit import commit, discard, staging
from loadstone.io.locations import Location
from loadstone.io.locks import Turn
from loadstone.limits import Limits
from loadstone.masking import mask
from loadstone.runs.creation import first_files
from loadstone.runs.detection import open_folder
from loadstone.runs.folder import Folder
from loadstone.runs.layout import METRICS, find_runs, has_pickled_part, is_ours, names_in
from loadstone.runs.metrics import journal
from loadstone.runs.objects.state_tree import pack
from loadstone.runs.pickled.folder import TRACKER_OF, PickledFolder
from loadstone.runs.reports.entry import Entry
from loadstone.runs.saves.new_save import NewSave, stage
from loadstone.runs.saves.save import Save
from loadstone.runs.saves.sharing import Reuse
from loadstone.runs.settings.encoding import settings_to_json

SUFFIX = "-imported"


@dataclass(frozen=True)
class Imported:
    source: Location
    destination: Location
    problems: list[str]
    """Why a part was left out."""
    written: bool
    """False if an earlier import of the same files was there."""


def find_pickled(root: Location) -> list[tuple[str, Location]]:
    """Each with its path relative to `root`."""
    found = [(path, folder) for path, folder in find_runs(root) if _is_pickled(folder)]
    if not found:
        raise UsageError(f"{root}: there is no pickled run folder in it, so nothing to import.")
    return found


def _is_pickled(folder: Location) -> bool:
    names = names_in(folder)
    return has_pickled_part(names) and not is_ours(folder, names)


def import_run(source: Location, parent: Location | None, limits: Limits = Limits()) -> Imported:
    destination = (parent or source.parent) / (source.base_name + SUFFIX)
    inner = destination.resolved()
    while inner.parent != inner:
        if (inner := inner.parent) == source.resolved():
            raise UsageError(
                f"{destination}: this is inside the original, which stays as it is. Choose another."
            )
    pickled = PickledFolder(source, names_in(source), limits=limits)
    origin: dict[str, Any] = {"folder": source.base_name, "sha256": pickled.digests()}
    if destination.is_file() or destination.is_folder():
        return Imported(source, destination, _earlier_problems(destination, origin), written=False)
    entry = Entry(source.base_name, source)
    settings, records, objects = None, [], {}
    with entry.noting_problems():
        settings = settings_to_json(pickled.settings())
    for split in TRACKER_OF:
        with entry.noting_problems():
            records += pickled.records(split, labels=True)
            origin.setdefault("times", {})[split] = pickled.times(split)
    with entry.noting_problems():
        attributes = pickled.model_attributes()
        objects["model"] = pack(pickled.state_dict("model", None, "numpy"), "model", as_torch=True)
        origin["model"] = mask(attributes)
    if settings is None and not records and not objects:
        raise FormatError(lines(f"{source}: no part of it can be read.", *(f"  {p}" for p in entry.problems)))
    files = first_files(settings or {}, imported=origin | {"left_out": mask(entry.problems)})
    marks = [{"saved": 1, "step": pickled.last_epoch()}] * bool(objects)
    files[METRICS] = b"".join(map(journal.to_line, records + marks))
    staged = staging(destination)
    try:
        if objects:
            begun = stage(Save.new(staged, 1, pickled.last_epoch()), os.urandom(8).hex())
            NewSave(staged, begun, objects, ALONE, lambda _: Reuse()).write(
                ALONE, Turn(), {}, show_progress=True
            )
        commit(destination, files, marker=MANIFEST, staged=staged)
    finally:
        discard(staged, marker=MANIFEST)
    return Imported(source, destination, entry.problems, written=True)


def _earlier_problems(destination: Location, origin: Mapping[str, Any]) -> list[str]:
    try:
        earlier = open_folder(destination)
    except (FormatError, UsageError):
        earlier = None
    imported = (earlier.manifest.imported if isinstance(earlier, Folder) else None) or {}
    if imported.get("sha256") != origin["sha256"]:
        raise UsageError(
            f"{destination}: it exists, and is not an import of these files. Move it, or give -o."
        )
    return list(map(str, imported.get("left_out") or ()))

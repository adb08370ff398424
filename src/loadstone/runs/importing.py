"""Writing a pickled folder again in our own format, beside the original."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadstone.distributed import ALONE
from loadstone.errors import FormatError, UsageError, lines
from loadstone.io.atomic import atomic_folder
from loadstone.limits import Limits
from loadstone.masking import mask
from loadstone.runs.folder import Folder, write_start
from loadstone.runs.layout import METRICS, find_runs, has_pickled_part, is_ours, names_in
from loadstone.runs.metrics import journal
from loadstone.runs.objects.state_tree import pack
from loadstone.runs.opening import open_folder
from loadstone.runs.pickled.folder import TRACKER_OF, PickledFolder
from loadstone.runs.reports.entry import Entry
from loadstone.runs.saves.files import stage, write_save
from loadstone.runs.settings.encoding import settings_to_json

SUFFIX = "-imported"


@dataclass(frozen=True)
class Imported:
    source: Path
    destination: Path
    problems: list[str]
    """Why a part was left out."""
    written: bool
    """False if an earlier import of the same files was there."""


def find_pickled(root: Path) -> list[Path]:
    found = [path for path in find_runs(root) if _is_pickled(path)]
    if not found:
        raise UsageError(f"{root}: there is no pickled run folder in it, so nothing to import.")
    return found


def _is_pickled(path: Path) -> bool:
    names = names_in(path)
    return has_pickled_part(names) and not is_ours(path, names)


def import_run(source: Path, parent: Path | None, limits: Limits = Limits()) -> Imported:
    source = source.resolve() if source.name in ("", "..") else source
    destination = (parent or source.parent) / (source.name + SUFFIX)
    if destination.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"{destination}: this is inside the original, which stays as it is. Choose another.")
    pickled = PickledFolder(source, names_in(source), limits=limits)
    origin: dict[str, Any] = {"folder": source.name, "sha256": pickled.digests()}
    if destination.exists():
        return Imported(source, destination, _earlier_problems(destination, origin), written=False)
    entry = Entry(source.name, source)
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
    with atomic_folder(destination) as staged:
        write_start(staged, settings or {}, imported=origin | {"left_out": mask(entry.problems)})
        journal.append(staged / METRICS, b"".join(map(journal.to_line, records)), sync=True)
        if objects:
            write_save(staged, stage(staged, 1, pickled.last_epoch()), objects, ALONE)
    return Imported(source, destination, entry.problems, written=True)


def _earlier_problems(destination: Path, origin: Mapping[str, Any]) -> list[str]:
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

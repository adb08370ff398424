"""One run, described as plain data without loading a tensor."""

from typing import Any

from loadstone.io.locations import Location
from loadstone.limits import Limits
from loadstone.runs.detection import open_folder
from loadstone.runs.folder import Folder
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.history import History, history_of
from loadstone.runs.reports.entry import Entry, read_entry, splits_of
from loadstone.runs.saves.save import Save, list_saves


def summarize(path: Location, *, verify: bool, limits: Limits) -> dict[str, Any]:
    """With `verify`, every save's checksums are checked and not just its sizes."""
    folder = open_folder(path, limits=limits)
    entry = read_entry(path, path.base_name, limits)
    manifest = folder.manifest if isinstance(folder, Folder) else None
    metrics = {}
    for split in splits_of(entry):
        with entry.noting_problems():
            history = history_of(folder.series(split))
            metrics[split] = {metric: _metric(history, metric) for metric in history}
    saves = []
    if isinstance(folder, Folder):
        with entry.noting_problems():
            saves = [_save(entry, save, verify) for save in list_saves(path)]
    else:
        with entry.noting_problems():
            size = folder.size_of("model")
            folder.check_whole("model")
            if verify:
                folder.model_attributes()
            saves = [{"step": folder.last_epoch(), "things": ["model"], "bytes": size, "sound": True}]
    return {
        "name": entry.name,
        "path": str(path),
        "format": f"loadstone-run {manifest.version}" if manifest else "pickled",
        "created": manifest.created if manifest else None,
        "libraries": manifest.libraries if manifest else {},
        "imported_from": manifest.imported.get("folder") if manifest and manifest.imported else None,
        "settings": entry.settings,
        "changes": entry.changes,
        "metrics": metrics,
        "saves": saves,
        "problems": entry.problems,
        "not_finite": list(map(vars, entry.not_finite)),
    }


def _metric(history: History, metric: str) -> dict[str, Any]:
    values, steps, goal = history[metric], history.steps(metric), Goal.parse(f"_/{metric}", None)
    best = min(range(len(values)), key=lambda index: goal.sort_key(values[index]))
    return {
        "count": len(values),
        "last": values[-1],
        "step": steps[-1],
        "best": values[best] if goal.mode else None,
        "best_step": steps[best] if goal.mode else None,
    }


def _save(entry: Entry, save: Save, verify: bool) -> dict[str, Any]:
    described: dict[str, Any] = {"step": save.step, "things": [], "bytes": None, "sound": False}
    with entry.noting_problems():
        described |= {"things": save.names, "bytes": save.nbytes}
        if verify:
            save.check_contents()
        described["sound"] = True
    return described

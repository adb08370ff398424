"""A run of one save on the local disk, for tools that upload or read a checkpoint folder."""

import shutil
from pathlib import Path

from loadstone.checkpoints.saves.manifest import FILES, MANIFEST, SAVES, SHARED
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.runs.layout import CHANGES, METRICS, RANK_PREDICTIONS, SETTINGS, file_errors
from loadstone.runs.saves.save import Save


def copy_save(save: Save, metrics: Path, target: Path) -> None:
    """The save's files never change, so they are linked where they can be."""
    run, own = save.run, Path(SAVES, save.name)
    linked = {
        Path(SHARED, file) if "/" in file else own / file: save.find(file) for file in save.manifest.files
    }
    linked[own / MANIFEST] = save.location / MANIFEST
    names = [name for name in (MANIFEST, SETTINGS, CHANGES) if (run / name).is_file()]
    names += [
        f"{top}/{name}" for top in (FILES, RANK_PREDICTIONS) for name in (run / top).files(recursive=True)
    ]
    sources = linked | {Path(name): run / name for name in names}

    def copy(path: Path) -> None:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        if not (path in linked and sources[path].link(Location.of(target / path))):
            with open(target / path, "xb") as file:
                file.writelines(sources[path].chunks())

    with file_errors(target, "write"):
        each(copy, sources)
        shutil.copyfile(metrics, target / METRICS)

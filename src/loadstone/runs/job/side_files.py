"""A run's `files/` folder. When the files change, the earlier saves keep those that were theirs."""

import re
import sys
from collections.abc import Mapping

from loadstone.checkpoints.saves.manifest import EARLIER_FILES, FILES
from loadstone.errors import warn
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.runs.objects.given import Objects, is_module
from loadstone.runs.objects.model_files import TrainedModel
from loadstone.runs.saves.save import Save

_EARLIER = f"{EARLIER_FILES}save-"
_CONFIG = re.compile(r"(generation_|(.+/)?adapter_)?config\.json|loadstone\.json")


class SideFiles:
    """One rank keeps them, just before a save. Nothing is read or written while they stay the same."""

    def __init__(self, run: Location) -> None:
        self._folder = run / FILES
        self._kept: object = None
        """The files that this job stored last, or the fingerprint of their model."""

    def __reduce__(self) -> tuple[object, ...]:
        return SideFiles, (self._folder.parent,)

    def keep(self, files: Mapping[str, bytes], saves: list[Save]) -> None:
        if files != self._kept:
            self._replace(files, saves, only_configs=False)
        self._kept = files

    def keep_configs(self, objects: Objects, saves: list[Save]) -> None:
        """Those of the object that an export takes. A tokenizer that is there already stays."""
        modules = [name for name, obj in objects.by_name.items() if is_module(obj)]
        name = "model" if "model" in objects.by_name or len(modules) != 1 else modules[0]
        if name not in modules or "transformers" not in sys.modules:
            return
        fingerprint: object = "failed"
        try:
            model = TrainedModel(objects.by_name[name], saved_as=name)
            if (fingerprint := model.fingerprint()) == self._kept:
                return
            files = model.files()
        except Exception as error:  # the libraries' code may raise anything, which must not cost the save
            if fingerprint == self._kept:
                return
            files = {}
            warn(f"The config of {name} cannot be stored, so an export needs one from elsewhere: {error}")
        self._replace(files, saves, only_configs=True)
        self._kept = fingerprint

    def _replace(self, files: Mapping[str, bytes], saves: list[Save], *, only_configs: bool) -> None:
        folder = self._folder
        names = folder.files(recursive=True)
        stored = {name: (folder / name).read() for name in names if not name.startswith(EARLIER_FILES)}
        if only_configs:
            files = {name: stored[name] for name in stored if not _CONFIG.fullmatch(name)} | dict(files)
        if stored == files:
            return
        # If that folder is there, a job has changed the files before, and ended without a save.
        if saves and f"{_EARLIER}{saves[-1].number}" not in {name.partition("/")[0] for name in names}:
            earlier = folder / f"{_EARLIER}{saves[-1].number}"
            each(lambda name: (earlier / name).write(stored[name]), stored)
        each(lambda name: (folder / name).write(files[name]), files)
        oldest = saves[0].number if saves else sys.maxsize
        unused = [n for n in names if (end := re.match(rf"{_EARLIER}(\d+)/", n)) and int(end[1]) < oldest]
        folder.remove_all([*unused, *stored.keys() - files.keys()])

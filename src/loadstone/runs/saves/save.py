"""One save of a run: a folder that appears whole, and leaves whole."""

import shutil
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from loadstone.checkpoints.saves.manifest import (
    FILES,
    MANIFEST,
    RANDOM_STATE,
    SAVE_FORMAT,
    SAVES,
    SHARED,
    SaveManifest,
    check_content,
    check_size,
    missing,
    open_file,
    places_of,
    save_manifest,
    saves_in,
)
from loadstone.errors import MismatchError
from loadstone.io.blob import Blob
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.runs.layout import CHANGES, METRICS, RANK_PREDICTIONS, SETTINGS, file_errors, read_json


@dataclass(frozen=True, order=True)
class Save:
    number: int
    """Counts up through the life of a run, also when a restore makes the steps go back."""
    step: int
    name: str = field(compare=False)
    run: Location = field(compare=False)

    @staticmethod
    def new(run: Location, number: int, step: int) -> "Save":
        return Save(number, step, f"{number:06d}-step-{step}", run)

    @property
    def id(self) -> tuple[int, int]:
        return self.number, self.step

    @property
    def location(self) -> Location:
        return self.run / SAVES / self.name

    def exists(self) -> bool:
        return (self.location / MANIFEST).is_file()

    @cached_property
    def manifest(self) -> SaveManifest:
        file = self.location / MANIFEST
        manifest = save_manifest(read_json(file), file)
        if manifest.step != self.step:
            raise SAVE_FORMAT.damaged(file, "it does not describe this save")
        return manifest

    @property
    def names(self) -> list[str]:
        return [name for name in self.manifest.objects if name != RANDOM_STATE]

    @property
    def nbytes(self) -> int:
        """With the files that it shares."""
        self.check_sizes()
        return sum(entry.bytes for entry in self.manifest.files.values())

    def open(self, file: str) -> Blob:
        return open_file(self.location, self.manifest, file)

    def find(self, file: str) -> Location:
        """Where the file lies now, pinned to its version."""
        for place in places_of(self.location, self.manifest, file):
            if stat := place.stat():
                return place.pinned(stat)
        raise missing(self.location, self.manifest, file)

    def check_sizes(self) -> None:
        listed = self.location.files()
        for file, entry in self.manifest.files.items():
            check_size(self.location / file, (listed.get(file) or self.find(file).version).size, entry)

    def check_file(self, file: str) -> None:
        with closing(self.open(file)) as blob:
            check_content(blob, self.manifest.files[file])

    def check_contents(self) -> None:
        each(self.check_file, self.manifest.files, at_once=4)

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.manifest.objects:
                raise MismatchError(
                    f"{self.location}: expected something saved as {name!r}, found "
                    f"{', '.join(map(repr, self.names)) or 'nothing'}. Use the names given to save()."
                )


def list_saves(run: Location) -> list[Save]:
    """Oldest first."""
    return [Save(*found, run) for found in saves_in(run)[0]]


def copy_save(save: Save, metrics: Path, target: Path) -> None:
    """A local run of this one save, for tools that want a folder. Files are linked if they can be."""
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

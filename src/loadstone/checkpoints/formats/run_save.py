"""A save of a run, or the one that a run ended on, as a checkpoint with an entry for each saved object."""

from functools import partial
from typing import Any

import numpy as np

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.opener import Folder, Opener
from loadstone.checkpoints.saves.contents import Contents
from loadstone.checkpoints.saves.manifest import (
    MANIFEST,
    RANDOM_STATE,
    RUN_FORMAT,
    SAVE_FORMAT,
    SAVES,
    Manifest,
    final_save,
    open_file,
    save_manifest,
    saves_in,
)
from loadstone.checkpoints.saves.tree import Unread, joined, replace_leaves
from loadstone.errors import UsageError
from loadstone.io.text import parse_json
from loadstone.pickles.context import Context
from loadstone.tensors.tensor import from_array, storage_of


def open_folder(folder: Folder, opener: Opener) -> Container | None:
    if MANIFEST not in folder.names:
        return None
    if f"{RANDOM_STATE}.state.json" in folder.names or "model.state.json" in folder.names:
        return RunSave(folder)
    if not {SAVES, "metrics.jsonl"} & set(folder.names):
        return None
    where = folder.file(MANIFEST)
    if RUN_FORMAT.name.encode() not in (content := where.read()):
        return None
    RUN_FORMAT.checked(parse_json(content, where), Manifest, where)
    saves, _ = saves_in(folder.location)
    if not saves:
        raise UsageError(f"{folder.location}: the run has no save yet, and so no tensors.")
    _, step, name = final_save(folder.location, saves)
    container = RunSave(Folder(folder.location / SAVES / name))
    which = f"the run's newest save, of step {step}"
    if name != saves[-1][2]:
        which = f"the save of step {step}, which the job ended on, and not the newest, of step {saves[-1][1]}"
    container.notes.append(f"This is {which}. The others are in {folder.location / SAVES}.")
    return container


class RunSave(Container):
    format = SAVE_FORMAT.name

    def __init__(self, folder: Folder) -> None:
        super().__init__([])
        where = folder.file(MANIFEST)
        manifest = save_manifest(parse_json(where.read(), where), where)
        self._contents = Contents(
            folder.location, manifest, partial(open_file, folder.location, manifest), verify=True
        )
        self._trees: dict[str, Any] = {}
        self.metadata = {"step": manifest.step}
        try:
            for name in manifest.objects:
                if name != RANDOM_STATE:
                    self._trees[name] = self._whole_tree(name, manifest.objects[name].weights)
                    self._contents.state(name, self._trees[name], "numpy")  # opens its files
        except BaseException:
            self._contents.close()
            raise
        self.blobs = list(self._contents.blobs.values())

    def _whole_tree(self, name: str, is_weights: bool) -> Any:
        trees = self._contents.trees(name)
        whole = trees[0] if len(trees) == 1 else joined(trees) if is_weights else None
        if whole is not None or len(trees) == 1:
            self.weights_path = name if name == "model" else self.weights_path
            return whole
        if name == "model" and not is_weights:  # only buffers differ, such as batch statistics
            self.weights_path = "model.rank0"
        self.notes.append(
            f"{name} differs between the ranks: see {name}.rank0 to {name}.rank{len(trees) - 1}."
        )
        return {f"rank{rank}": tree for rank, tree in enumerate(trees)}

    def read(self, context: Context) -> Any:
        made: dict[object, Any] = {}

        def make(value: Any) -> Any:
            context.spend(1)
            if not isinstance(value, Unread):
                return context.make_tensor(from_array(value))
            if value.tensor not in made:
                made[value.tensor] = context.make_tensor(value.tensor)
                self.storages[id(value.tensor)] = storage_of(value.tensor)
            return made[value.tensor]

        states = {name: self._contents.state(name, tree, "numpy") for name, tree in self._trees.items()}
        return replace_leaves(states, Unread | np.ndarray, make)

"""What belongs to a model's folder beside its main weights: an adapter, further modules, further models."""

from contextlib import suppress
from typing import Any, NamedTuple

from loadstone.checkpoints.checkpoint import Checkpoint
from loadstone.checkpoints.convert.model_files import folder_with_config
from loadstone.checkpoints.formats.folders import config_in, path_inside
from loadstone.checkpoints.formats.sharded import OTHER_MODEL, USUAL_WEIGHTS
from loadstone.checkpoints.transforms.lora.config import scale_fields
from loadstone.errors import FormatError
from loadstone.io.locations import Location
from loadstone.io.text import parse_json

_ADAPTER_CONFIG = "adapter_config.json"
_NOT_THE_MODEL = ("dtype", "torch_dtype", "transformers_version")


class Further(NamedTuple):
    location: Location
    is_loaded: bool
    """Whether loading the folder loads it too, so that a folder without it is another model."""


def further_weights(folder: Location, opened: Checkpoint) -> dict[str, Further]:
    """By a name that does not depend on their format."""
    files, subfolders = folder.contents()
    read = [location.path for location in opened._reader.container.locations]
    taken = {path.rpartition("/")[2].partition(".")[0] for path in read}
    found = {
        stem: Further(folder / name, stem == "adapter_model")
        for name in sorted(files)
        if OTHER_MODEL.fullmatch(name) and (stem := name.partition(".")[0]) not in taken
    }
    modules = _modules(folder)
    for name in subfolders:
        inner = folder / name
        if not any(path.startswith(f"{inner.path}/") for path in read):
            names = set(inner.names())
            is_earlier_save = "trainer_state.json" in names
            if names.intersection(USUAL_WEIGHTS) and not is_earlier_save:
                found[name] = Further(inner, name in modules)
    return found


def _modules(folder: Location) -> list[str]:
    """The folders of a sentence-transformers model's later modules, such as its pooling."""
    with suppress(FormatError):
        listed = parse_json(file.read(), file) if (file := folder / "modules.json").is_file() else []
        paths = (
            [each.get("path") for each in listed if isinstance(each, dict)] if type(listed) is list else []
        )
        return [path for path in paths if path and isinstance(path, str)]
    return []


def changed_settings(a: Location, b: Location) -> list[str]:
    """The files that make equal tensors another model, and that differ or are in one folder only."""
    ours, theirs = _settings(a), _settings(b)
    changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    # An adapter's weights may well be compared without its config.
    return [name for name in changed if name != _ADAPTER_CONFIG or (name in ours and name in theirs)]


def _settings(folder: Location) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if adapter := config_in(folder_with_config(folder), _ADAPTER_CONFIG):
        found[_ADAPTER_CONFIG] = scale_fields(adapter)
    for name in _modules(folder):
        config = config_in(path_inside(folder, name, folder))
        found[f"{name}/config.json"] = {
            key: value for key, value in config.items() if key not in _NOT_THE_MODEL
        }
    return found

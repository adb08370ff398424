"""A checkpoint split over several files, with a JSON index from each key to its file."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from loadstone.checkpoints.formats.base import Container, NotACheckpoint
from loadstone.checkpoints.formats.folders import file_inside, path_inside
from loadstone.checkpoints.formats.opener import File, Folder, Opener
from loadstone.errors import FormatError, UsageError
from loadstone.io.blob import Blob
from loadstone.io.locations import Location
from loadstone.io.text import parse_json
from loadstone.limits import MIB
from loadstone.pickles.context import Context

_MAX_INDEX_BYTES = 100 * MIB
# In the order in which transformers and diffusers prefer them.
USUAL_WEIGHTS = [
    f"{stem}{suffix}"
    for stem in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "adapter_model.bin",
        "pytorch_model_fsdp.bin",
        "flax_model.msgpack",
        "diffusion_flax_model.msgpack",
    )
    for suffix in ("", ".index.json")
]
NUMBERED_SHARD = re.compile(r".+-\d{5}-of-(?!00001)(\d{5})\.(?:safetensors|bin)")
# accelerate numbers a job's further models. The same model in another format does not match.
OTHER_MODEL = re.compile(r"adapter_model\.(safetensors|bin)|(pytorch_)?model(_fsdp)?_\d+\.(safetensors|bin)")


class Sharded(Container):
    format = "sharded"

    def __init__(self, index: Blob, weight_map: Any, open_shard: Callable[[Location], Container]) -> None:
        super().__init__([index])
        self._name = index.name
        if (location := index.location) is None:
            raise UsageError(f"{index.name}: this is an index of shards. Open it by its path, beside them.")
        if not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
            raise FormatError(f"{index.name}: weight_map must map keys to file names. Download it again.")
        self._weight_map: dict[str, str] = weight_map
        paths = {n: file_inside(location.parent, n, index.name) for n in dict.fromkeys(weight_map.values())}
        # Several spellings of one name must not open its file several times.
        opened = {path: open_shard(path) for path in dict.fromkeys(paths.values())}
        self._shards = {name: opened[path] for name, path in paths.items()}
        for shard in opened.values():
            self.blobs += shard.blobs
            self.header |= shard.header
        count = max((int(found[1]) for name in paths if (found := NUMBERED_SHARD.fullmatch(name))), default=0)
        if count > len(opened):
            self.incomplete = (
                f"the shards are numbered up to {count}, and the index lists only {len(opened)}, so keys are "
                "missing. Download the index and the shards from the same revision."
            )

    def read(self, context: Context) -> Any:
        contents = {name: self._read_shard(context, name) for name in self._shards}
        merged = {}
        for key, name in self._weight_map.items():
            if key not in contents[name]:
                raise FormatError(
                    f"{self._name}: the index puts {key} in {name}, which does not hold it. "
                    "Download the index and the shards from the same revision."
                )
            merged[key] = contents[name][key]
        for content in contents.values():
            merged.update({key: value for key, value in dict.items(content) if key not in merged})
        return merged

    def _read_shard(self, context: Context, name: str) -> dict[Any, Any]:
        content = self.read_part(context, name, self._shards[name])
        if not isinstance(content, dict):
            raise FormatError(f"{self._name}: the shard {name} does not hold a dict. Download it again.")
        return content


def open_index(file: File, opener: Opener) -> Container | None:
    blob = file.blob
    text = file.head.decode(json.detect_encoding(file.head), "ignore")
    if not text.lstrip().startswith("{") or blob.size > _MAX_INDEX_BYTES:
        return None
    try:
        index = parse_json(blob.read(0, blob.size), blob.name)
    except FormatError as error:
        raise NotACheckpoint(*error.args) from error
    if opener.depth or "weight_map" not in index:
        raise NotACheckpoint(f"{blob.name}: this is a JSON file, not a checkpoint. Open the weights instead.")
    return Sharded(blob, index["weight_map"], opener.shard)


def has_only_some_shards(index: Blob, location: Location) -> bool:
    """An index with none is common: a download takes every JSON file, and the weights in one format."""
    if not location.base_name.lower().endswith(".index.json") or index.size > _MAX_INDEX_BYTES:
        return False
    match parse_json(index.read(0, index.size), index.name):
        case {"weight_map": dict(weight_map)}:
            names = {name for name in weight_map.values() if isinstance(name, str)}
            return len({path_inside(location.parent, name, index.name).is_file() for name in names}) > 1
    return False


def open_usual_weights(folder: Folder, opener: Opener) -> Container | None:
    name = next(filter(folder.has, USUAL_WEIGHTS), None)
    if name is None:
        return None
    container = opener.file(folder.location / name)
    container.other_copies = {
        other: partial(opener.file, folder.location / other)
        for other in USUAL_WEIGHTS
        if other != name
        and other in folder.names
        and not other.startswith("adapter_")
        and "flax" not in other
    }
    stem = name.partition(".")[0]
    if f"{name}.index.json" in folder.names:
        container.notes.append(passed_over(name, [f"{name}.index.json"]))
    if others := [n for n in folder.names if OTHER_MODEL.fullmatch(n) and not n.startswith(f"{stem}.")]:
        container.notes.append(passed_over(name, others))
    return container


def passed_over(taken: str, others: list[str]) -> str:
    """The note for a folder that holds several sets of weights."""
    more = f" and {len(others) - 8:,} more" if others[8:] else ""
    return f"This is {taken}. The folder also holds {', '.join(others[:8])}{more}: pass that path to get it."


def open_only_index(folder: Folder, opener: Opener) -> Container | None:
    indexes = [name for name in folder.names if name.lower().endswith(".index.json")]
    if len(indexes) > 1:
        raise UsageError(
            f"{folder.location}: this folder has more than one shard index. It holds "
            f"{', '.join(indexes[:8])}. Give the path of the file to open."
        )
    if not indexes and (shard := next(filter(NUMBERED_SHARD.fullmatch, folder.names), None)):
        raise UsageError(
            f"{folder.location}: it holds shards such as {shard}, and their *.index.json is missing. "
            "Download that too."
        )
    return opener.file(folder.location / indexes[0]) if indexes else None

"""Where a conversion goes, what it may replace there, and the order that keeps old and new apart."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from loadstone.checkpoints.convert.model_files import CONFIG, MODEL_FILE, PIPELINE_INDEX
from loadstone.checkpoints.convert.shard_writer import WeightFiles, new_tag
from loadstone.errors import FileError, FormatError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.commit import Writer, commit, writing
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.text import parse_json
from loadstone.io.urls import scheme_of
from loadstone.progress import progress

_SAFETENSORS = (".safetensors", ".safetensor", ".sft", ".st")
# The ends of "Qwen2.5-VL", "model.v2" and "model.bf16" name no format.
_SUFFIX = re.compile(r"\.(?!(v|bf|fp)\d+$)[a-z][a-z0-9]{0,11}$")


@dataclass(frozen=True)
class Destination:
    folder: Location
    name: str | None
    """That of the one file, or None if the destination is the folder."""
    is_model: bool
    """Whether `from_pretrained` will load it: a folder, or model.safetensors beside a config."""

    @staticmethod
    def of(
        given: StrPath, storage_options: StorageOptions | None, *, from_folder: Callable[[], bool]
    ) -> "Destination":
        """A new name is a folder if it ends in a slash, or has no suffix and the source is a folder."""
        location, text = Location.of(given, storage_options), os.fspath(given)
        has_slash = (text.partition("?")[0] if scheme_of(text) else text).endswith(("/", os.sep))
        if has_slash and location.is_file():
            raise UsageError(f"{location}: this is a file, not a folder. Give another name.")
        if has_slash or location.is_folder():
            return Destination(location, None, True)
        name = location.base_name
        suffix = _SUFFIX.search(name.lower())
        if suffix and suffix[0] not in _SAFETENSORS:
            raise UsageError(
                f"{location}: loadstone writes safetensors, and {suffix[0]} names another format. Call it "
                f"{name[: suffix.start()]}.safetensors, or end the name of a folder with a slash."
            )
        if not suffix and from_folder() and not location.is_file():
            return Destination(location, None, True)
        is_model = name == "model.safetensors" and (location.parent / CONFIG).is_file()
        return Destination(location.parent, name, is_model)


def write_result(
    folder: Location,
    weights: list[WeightFiles],
    others: Mapping[str, bytes],
    *,
    force: bool,
    sources: Collection[Location],
) -> list[str]:
    """Write `weights` and the model's `others` files under `folder`. The model's own weights come last."""
    label = PIPELINE_INDEX if PIPELINE_INDEX in others else weights[-1].path
    with writing(folder, label) as turn:
        present = _listed(folder, [*others, *(each.path for each in weights)])
        old_shards = [path for each in weights for path in each.shards_among(present)]
        # A single file comes last: beside an index, it is the one that transformers loads.
        old_starts = [path for each in weights for path in (each.index_path, each.path) if path in present]
        _refuse_too_little_space(folder, sum(each.nbytes for each in weights))
        changed = {p: new for p, new in others.items() if p not in present or not _holds(folder / p, new)}
        replaces_a_model = old_starts and any(path.endswith("config.json") for path in others)
        stale = [p for p in present if replaces_a_model and p not in others and MODEL_FILE.fullmatch(p)]
        replaced = [
            *reversed(old_starts),
            *old_shards,
            *(path for path in changed if path in present),
            *stale,
        ]
        _refuse_loss(folder, replaced, force, sources)
        collides = not present.isdisjoint(path for each in weights for path in each.shard_paths())
        tag = new_tag() if collides else ""
        with progress(f"Writing {label}", sum(each.nbytes for each in weights), unit="bytes") as advance:
            files: dict[str, Writer | bytes] = dict(changed)
            for each in weights:
                files |= each.writers(tag, advance)
            markers = old_starts
            if label == PIPELINE_INDEX:
                # Readers start from the pipeline's index, so it goes last, and the components are its parts.
                files.pop(label, None)
                files[label] = others[label]
                markers = [label] if label in present else []
                stale += [path for path in old_starts if path not in files]
            try:
                size = max(each.nbytes for each in weights) + (1 << 30)  # with room for the header
                commit(
                    folder, files, marker=[*files][-1], old_markers=markers, stale=stale, turn=turn, size=size
                )
            except BaseException:
                _remove_unlisted_shards(folder, weights, tag)
                raise
        folder.remove_all(old_shards)
        written: list[str] = []
        for each in weights:
            own_tag = "" if tag and _drop_tag(folder, each, tag) else tag
            shards = each.shard_paths(own_tag)
            written += [*shards, each.index_path] if shards else [each.path]
    return [*written, *others]


def _holds(file: Location, content: bytes) -> bool:
    """Whether the file has this content, in whatever layout of its JSON."""
    there = file.read()
    if there != content and file.base_name.endswith(".json"):
        with suppress(FormatError):
            return bool(parse_json(there, file) == parse_json(content, file))
    return there == content


def _listed(folder: Location, paths: list[str]) -> set[str]:
    """Everything in the subfolders that `paths` lie in."""
    subfolders = {"", *map(posixpath.dirname, paths)}
    return {
        posixpath.join(each, name)
        for each in subfolders
        for name in (folder / each if each else folder).names()
    }


def _refuse_loss(folder: Location, replaced: list[str], force: bool, sources: Collection[Location]) -> None:
    if replaced and not force:
        raise UsageError(
            f"{folder / replaced[0]}: the file already exists. Pass --force (force=True) to replace it."
        )
    read = {source.resolved() for source in sources} if replaced else set()
    for path in replaced:
        if (folder / path).resolved() in read:
            raise UsageError(f"{folder / path}: this is the source. Write the result somewhere else.")


def _refuse_too_little_space(folder: Location, nbytes: int) -> None:
    if (free := folder.free_bytes()) is not None and nbytes > free:
        raise FileError(
            f"{folder}: the result needs {nbytes:,} bytes, and {free:,} are free. "
            "Make room, or write it somewhere else."
        )


def _remove_unlisted_shards(folder: Location, weights: list[WeightFiles], tag: str) -> None:
    """After a failure: an object store keeps the shards that were uploaded, though no index lists them."""
    with suppress(Exception):
        for each in weights:
            index = folder / each.index_path
            if each.shard_paths(tag) and not (index.is_file() and index.read() == each.index(tag)):
                folder.remove_all(each.shard_paths(tag))


def _drop_tag(folder: Location, weights: WeightFiles, tag: str) -> bool:
    """Give new shards the usual names, now that the old ones are gone. That takes hard links."""
    tagged, usual = ([folder / path for path in weights.shard_paths(each)] for each in (tag, ""))
    if not (tagged and all(source.link(target) for source, target in zip(tagged, usual, strict=True))):
        for location in usual:
            location.remove()
        return False
    (folder / weights.index_path).write(weights.index())
    for location in tagged:
        location.remove()
    return True

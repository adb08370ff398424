"""Where a conversion goes, what it may replace there, and the order that keeps old and new apart."""

import os
import posixpath
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from loadstone.checkpoints.convert.model_files import MODEL_FILE, PIPELINE_INDEX
from loadstone.checkpoints.convert.shard_writer import WeightFiles, new_tag
from loadstone.errors import FileError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.commit import Writer, commit, writing
from loadstone.io.locations import Location
from loadstone.io.urls import scheme_of
from loadstone.progress import progress

_FILE_NAME = re.compile(r".*\.(safetensors?|sft|st|bin|pt|pth|ckpt)", re.IGNORECASE | re.DOTALL)


@dataclass
class Written:
    files: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Files of the model that were there already, with other content, and were not replaced."""


def is_folder(given: StrPath, location: Location, from_folder: bool) -> bool:
    """A new name is a folder if it ends in a slash, or has no file's suffix and the source is one."""
    text = os.fspath(given)
    if (text.partition("?")[0] if scheme_of(text) else text).endswith(("/", os.sep)):
        if location.is_file():
            raise UsageError(f"{location}: this is a file, not a folder. Give another name.")
        return True
    if location.is_folder():
        return True
    return from_folder and not _FILE_NAME.fullmatch(location.base_name) and not location.is_file()


def write_result(
    folder: Location,
    weights: list[WeightFiles],
    others: Mapping[str, bytes],
    *,
    force: bool,
    sources: Collection[Location],
) -> Written:
    """Write `weights` and the model's `others` files under `folder`."""
    label = PIPELINE_INDEX if PIPELINE_INDEX in others else weights[0].path
    with writing(folder, label) as turn:
        present = _listed(folder, [*others, *(each.path for each in weights)])
        old_shards = [path for each in weights for path in each.shards_among(present)]
        # A single file comes last: beside an index, it is the one that transformers loads.
        old_starts = [path for each in weights for path in (each.index_path, each.path) if path in present]
        _refuse_loss(folder, [*reversed(old_starts), *old_shards], force, sources)
        _refuse_too_little_space(folder, sum(each.nbytes for each in weights))
        changed = {p: new for p, new in others.items() if p not in present or (folder / p).read() != new}
        written = Written(kept=[] if force else [path for path in changed if path in present])
        replaces_a_model = old_starts and any(path.endswith("config.json") for path in others)
        stale = [p for p in present if replaces_a_model and p not in others and MODEL_FILE.fullmatch(p)]
        collides = not present.isdisjoint(path for each in weights for path in each.shard_paths())
        tag = new_tag() if collides else ""
        with progress(f"Writing {label}", sum(each.nbytes for each in weights), unit="bytes") as advance:
            files: dict[str, Writer] = {
                path: partial(_write, content)
                for path, content in changed.items()
                if path not in written.kept
            }
            for each in weights:
                files |= each.writers(tag, advance)
            markers = old_starts
            if label == PIPELINE_INDEX:
                # Readers start from the pipeline's index, so it goes last, and the components are its parts.
                files.pop(label, None)
                files[label] = partial(
                    _write, (folder / label).read() if label in written.kept else others[label]
                )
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
        for each in weights:
            own_tag = "" if tag and _drop_tag(folder, each, tag) else tag
            shards = each.shard_paths(own_tag)
            written.files += [*shards, each.index_path] if shards else [each.path]
    written.files += [path for path in others if path not in written.kept]
    return written


def _write(content: bytes, file: BinaryIO) -> None:
    file.write(content)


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
    read = set(map(real_place, sources))
    for path in replaced:
        if real_place(folder / path) in read:
            raise UsageError(f"{folder / path}: this is the source. Write the result somewhere else.")


def real_place(location: Location) -> object:
    """Equal for two names of one file."""
    return location.resolved()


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

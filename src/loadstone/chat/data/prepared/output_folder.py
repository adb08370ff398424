"""Take a folder for prepared data, and put a result in place there. Other files are never touched."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from loadstone.chat.data.prepared import manifest
from loadstone.chat.data.prepared.manifest import (
    LENGTHS,
    MANIFEST,
    MEDIA,
    MEDIUM_NAME,
    REJECTS,
    SHARD_NAME,
    SHARDS,
    UNFINISHED,
    Manifest,
)
from loadstone.errors import UsageError
from loadstone.io.atomic import STAGING_SUFFIX
from loadstone.io.locations import Location
from loadstone.io.locks import Turn, locked
from loadstone.io.threads import each

CONFIG = "recipe.json"
_RECEIPT_NAME = re.compile(r"\d{6,}\.json")


def _is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(STAGING_SUFFIX)


def _refuse_foreign(folder: Location) -> None:
    if folder.is_file():
        raise UsageError(f"{folder}: this is a file. Give a new or empty folder for the output.")
    if (folder / MANIFEST).is_file():
        manifest.read_stored(folder / MANIFEST, object)
    elif not (folder / UNFINISHED / CONFIG).is_file():
        inside = [*(name for name in folder.names() if name != UNFINISHED), *(folder / UNFINISHED).names()]
        if foreign := [name for name in inside if not name.startswith(".")]:
            raise UsageError(
                f"{folder}: this folder holds other files, such as {foreign[0]}. Give a new or empty one."
            )


@contextmanager
def claimed(folder: Location) -> Iterator[Turn]:
    """Hold a folder that is empty or ours."""
    _refuse_foreign(folder)
    with locked(folder / ".lock", wait=False, remove=True) as turn:
        yield turn


def _remove_shards(results: Location, keep: Collection[str] = ()) -> None:
    """Also what killed writers left half done."""
    names = (results / SHARDS).names()
    (results / SHARDS).remove_all(
        n for n in names if _is_partial(n) or (SHARD_NAME.fullmatch(n) and n not in keep)
    )
    results.remove_all(filter(_is_partial, results.names()))


def remove_receipts(folder: Location) -> None:
    unfinished = folder / UNFINISHED
    unfinished.remove_all(filter(_RECEIPT_NAME.fullmatch, unfinished.names()))


def remove_unfinished(folder: Location) -> None:
    unfinished = folder / UNFINISHED
    remove_receipts(folder)
    _remove_shards(unfinished)
    unfinished.remove_all([LENGTHS, REJECTS, CONFIG])
    for emptied in (unfinished / SHARDS, unfinished):
        if not emptied.names():
            emptied.remove()


def settle(folder: Location, done: Manifest) -> None:
    """Move the staged files of a written manifest into place, and delete what it does not list."""
    names = {shard.name for shard in done.shards}
    if done.staged:
        paths = [LENGTHS, *[REJECTS] * bool(done.rejected), *(f"{SHARDS}/{name}" for name in names)]
        staged = (folder / UNFINISHED).files(recursive=True)
        each(
            lambda path: (folder / UNFINISHED / path).move(folder / path), filter(staged.__contains__, paths)
        )
        manifest.write_stored(folder / MANIFEST, replace(done, staged=False))
    if not done.rejected:
        (folder / REJECTS).remove()
    _remove_shards(folder, names)
    remove_unfinished(folder)


def media_sizes(folder: Location) -> dict[str, int]:
    return {
        path.rpartition("/")[2]: stat.size for path, stat in (folder / MEDIA).files(recursive=True).items()
    }


def remove_other_media(folder: Location, wanted: Collection[str]) -> None:
    names = ((path, path.rpartition("/")[2]) for path in (folder / MEDIA).files(recursive=True))
    (folder / MEDIA).remove_all(
        path
        for path, name in names
        if name not in wanted and (_is_partial(name) or MEDIUM_NAME.fullmatch(name))
    )

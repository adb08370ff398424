"""From a name that the caller gives to the data files that it means."""

import os
import re
from collections.abc import Iterator, Mapping

from loadstone.errors import FormatError, MissingFileError, UsageError
from loadstone.extras import require
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.text import parse_json
from loadstone.io.versions import Stat
from loadstone.limits import Limits
from loadstone.rows.shard_sets import (
    DELTA_LOG,
    refuse_compressed_copies,
    refuse_missing_shards,
    refuse_several_splits,
    stale_in_delta_table,
)
from loadstone.rows.webdataset import holds_rows

_DATA_FILE = re.compile(
    r"\.(?:(?:jsonl?|ndjson|csv|tsv|tar)(?:\.(?:gz|bz2|xz|lz4|zstd?))?|parquet|pq|arrow|feather|tgz)\Z",
    re.IGNORECASE,
)
_TAR = re.compile(r"\.(?:tar(?:\.\w+)?|tgz)\Z", re.IGNORECASE)
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_WILDCARD = re.compile(r"[*?[]")
_RANGE = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}")
# An editor's backup, macOS's "._train.jsonl", or a folder such as Spark's "_temporary".
_HIDDEN = re.compile(r"(?:\A|/)(?:\.|_[^/=]*/)")


def _saved_files(folder: Location) -> list[str]:
    """The files of `save_to_disk`, beside which `map` leaves its caches."""
    state = parse_json((folder / "state.json").read(), folder / "state.json")
    try:
        return [os.path.basename(file["filename"]) for file in state["_data_files"]]
    except (KeyError, TypeError) as error:
        raise FormatError(
            f"{folder / 'state.json'}: it lists no data files. Save the dataset again."
        ) from error


def _leftovers(folder: Location, names: Mapping[str, Stat]) -> set[str]:
    """Files that look like data, and that their own writer says are not."""
    stale = {name for name in names if name.rpartition("/")[2] in _DESCRIPTIONS}
    for prefix in {name.partition(DELTA_LOG)[0] for name in names if f"/{DELTA_LOG}" in f"/{name}"}:
        own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        stale |= {
            prefix + name for name in stale_in_delta_table(folder / prefix[:-1] if prefix else folder, own)
        }
    return stale


def _media_only(folder: Location, paths: list[str], limits: Limits) -> set[str]:
    """Tars of media beside the rows. Those whose names differ only in digits are taken to be alike."""
    kinds: dict[str, bool] = {}
    tars = {path: re.sub(r"\d+", "", path) for path in paths if _TAR.search(path)}
    for path, kind in tars.items():
        kinds[kind] = kinds.get(kind) or holds_rows(folder / path, limits)
    return {path for path, kind in tars.items() if not kinds[kind]}


def _folder_files(folder: Location, limits: Limits) -> list[Location]:
    names = folder.files(recursive=True)
    stale = _leftovers(folder, names)
    paths = [
        path for path in names if _DATA_FILE.search(path) and not _HIDDEN.search(path) and path not in stale
    ]
    saved = [path.removesuffix("state.json") for path in paths if f"/{path}".endswith("/state.json")]
    saved = [prefix for prefix in saved if f"{prefix}dataset_info.json" in names]
    paths = [path for path in paths if not path.startswith(tuple(saved))]
    media = _media_only(folder, paths, limits)
    paths = [
        *(
            prefix + name
            for prefix in saved
            for name in _saved_files(folder / prefix[:-1] if prefix else folder)
        ),
        *(path for path in paths if path not in media),
    ]
    if not paths:
        raise MissingFileError(
            f"{folder}: this folder has no JSON, CSV, Parquet, Arrow or WebDataset file. "
            "Name the data file. A folder of images needs a metadata.jsonl."
        )
    refuse_several_splits(folder, paths, is_chosen=False)
    refuse_compressed_copies(folder, paths)
    refuse_missing_shards(folder, paths, lambda _: True, has_gaps=_is_sparks(names))
    return [(folder / path).pinned(names.get(path)) for path in paths]


def _is_sparks(names: Mapping[str, Stat]) -> bool:
    return any(name.endswith("_SUCCESS") for name in names)


def _matcher(pattern: list[str]) -> "re.Pattern[str]":
    """For relative paths of files that match, or that lie in a folder that does."""
    parts = ["**/*" if pattern[-1] == "**" else pattern[-1]]
    translate = require("fsspec.utils", "A pattern").glob_translate
    try:
        matching = translate("/".join([*pattern[:-1], *parts])).removesuffix(r"\Z").removesuffix(r"\z")
    except ValueError as error:
        raise UsageError(f"{'/'.join(pattern)}: {error}. Write it as in data/**/*.jsonl.") from error
    return re.compile(rf"({matching})(/.*)?", re.DOTALL)


def _listed(folder: Location, pattern: list[str]) -> dict[str, Stat]:
    """The files that the pattern could match. A folder is entered only if it matches."""
    if "**" in pattern[0]:
        return folder.files(recursive=True)
    files, folders = folder.contents()
    first = _matcher(pattern[:1])
    for name in folders:
        if name == pattern[0] or first.fullmatch(name):
            files |= {
                f"{name}/{path}": stat for path, stat in _listed(folder / name, pattern[1:] or ["**"]).items()
            }
        elif f"{name}/" == DELTA_LOG:
            files |= {DELTA_LOG + path: stat for path, stat in (folder / name).files().items()}
    return files


def _glob(location: Location, limits: Limits) -> list[Location]:
    folder, pattern = location, list[str]()
    while _WILDCARD.search(folder.path) and not (pattern and folder.is_folder()):
        folder, pattern = folder.parent, [folder.base_name, *pattern]
    names, matcher = _listed(folder, pattern), _matcher(pattern)
    stale, shows_hidden = _leftovers(folder, names), any(part.startswith((".", "_")) for part in pattern)
    found = {}
    for path in sorted(names, key=lambda path: path if "**" in pattern else path.split("/")):
        if (
            (match := matcher.fullmatch(path))
            and path not in stale
            and (shows_hidden or not _HIDDEN.search(path))
        ):
            found[match[1]] = bool(match[2])
    if pattern[-1] in ("*", "**"):
        found = {
            path: is_folder for path, is_folder in found.items() if is_folder or _DATA_FILE.search(path)
        } or found
    if not found:
        raise MissingFileError(f"{location}: no file matches. Check the path.")
    refuse_several_splits(location, found, is_chosen=True)
    refuse_missing_shards(
        folder, found, lambda path: bool(matcher.fullmatch(path)), has_gaps=_is_sparks(names)
    )
    return [
        file
        for path, is_folder in found.items()
        for file in (
            _folder_files(folder / path, limits) if is_folder else [(folder / path).pinned(names[path])]
        )
    ]


def _numbered(text: str) -> Iterator[str]:
    if not (numbers := _RANGE.search(text)):
        yield text
        return
    if int(numbers[1]) > int(numbers[2]):
        raise UsageError(f"The range {numbers[0]} names no file. Write the lower number first.")
    for number in range(int(numbers[1]), int(numbers[2]) + 1):
        yield from _numbered(text.replace(numbers[0], f"{number:0{len(numbers[1])}}", 1))


def _in_range(text: str, storage_options: StorageOptions | None) -> Iterator[Location]:
    """Files of one folder share its store, and so on the Hub come from one commit."""
    if _DATA_FILE.search(text.partition("?")[0]) and not _RANGE.search(text.rpartition("/")[0]):
        whole = Location.of(text, storage_options)
        if _RANGE.findall(whole.base_name) == _RANGE.findall(text):
            return map(whole.parent.__truediv__, _numbered(whole.base_name))
    return (Location.of(name, storage_options) for name in _numbered(text))


def find_files(
    given: StrPath | Location,
    storage_options: StorageOptions | None,
    limits: Limits,
    *,
    is_shard: bool = False,
) -> list[Location]:
    """A file, the data files under a folder, or what a pattern or a range such as {000..127} names.

    Those that a listing gave are pinned. `is_shard` spares the request that tells a file from a folder.
    """
    text = "" if isinstance(given, Location) else os.fspath(given)
    if _RANGE.search(text) and not os.path.exists(text):
        is_shard = bool(_DATA_FILE.search(text.partition("?")[0]))
        shards = _in_range(text, storage_options)
        return [f for shard in shards for f in find_files(shard, None, limits, is_shard=is_shard)]
    location = Location.of(given, storage_options)
    if _WILDCARD.search(location.path) and not (location.is_file() or location.is_folder()):
        return _glob(location, limits)
    path = location.local_path
    if (path or not is_shard) and location.is_folder():
        return _folder_files(location, limits)
    if path and path.exists() and not path.is_file():
        raise UsageError(
            f"{location}: this is a pipe or a device, and can be read only once. Save it to a file."
        )
    return [location]

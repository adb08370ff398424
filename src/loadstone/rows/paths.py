"""From a name that the caller gives to the data files that it means."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from loadstone.errors import FormatError, MissingFileError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.text import parse_json
from loadstone.rows.webdataset import holds_rows

_DATA_FILE = re.compile(
    r"\.(?:(?:jsonl?|ndjson|csv|tsv)(?:\.(?:gz|bz2|xz|lz4|zst))?|parquet|pq|arrow|feather|tar)\Z",
    re.IGNORECASE,
)
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
_WILDCARD = re.compile(r"[*?[]")
_RANGE = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}")


def _is_hidden(path: str) -> bool:
    """As in a shell: an editor's backup or macOS's "._train.jsonl" is no part of the data."""
    return any(name.startswith((".", "__MACOSX")) for name in path.split("/"))


def _fits(names: list[str], pattern: list[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return _fits(names, pattern[1:]) or (
            not _is_hidden(names[0]) and (pattern == ["**"] or _fits(names[1:], pattern))
        )
    is_shown = pattern[0].startswith(".") or not _is_hidden(names[0])
    return (
        is_shown
        and (names[0] == pattern[0] or fnmatchcase(names[0], pattern[0]))
        and _fits(names[1:], pattern[1:])
    )


def _matches(folder: Location, pattern: list[str]) -> Iterator[Location]:
    if not pattern:
        yield folder
    elif not folder.is_folder():
        return
    elif pattern[0] == "**":
        yield from (folder / path for path in folder.walk() if _fits(path.split("/"), pattern))
    else:
        for name in folder.names():
            if _fits([name], pattern[:1]):
                yield from _matches(folder / name, pattern[1:])


def _glob(location: Location) -> list[Location]:
    folder, pattern = location, list[str]()
    while _WILDCARD.search(folder.path) and not folder.is_folder():
        folder, pattern = folder.parent, [folder.base_name, *pattern]
    found = list(_matches(folder, pattern))
    if pattern[-1] in ("*", "**"):
        found = [each for each in found if _DATA_FILE.search(each.base_name) or each.is_folder()] or found
    if not (found := [each for each in found if each.base_name not in _DESCRIPTIONS]):
        raise MissingFileError(f"{location}: no file matches. Check the path.")
    return [
        file for each in found for file in ([each] if _DATA_FILE.search(each.base_name) else _files_at(each))
    ]


def _saved_files(folder: Location) -> list[Location]:
    """The files of `save_to_disk`, beside which `map` leaves its caches."""
    state = parse_json((folder / "state.json").read(), folder / "state.json")
    try:
        return [folder / os.path.basename(file["filename"]) for file in state["_data_files"]]
    except (KeyError, TypeError) as error:
        raise FormatError(
            f"{folder / 'state.json'}: it lists no data files. Save the dataset again."
        ) from error


def _refuse_several_splits(folder: Location, paths: list[str]) -> None:
    examples: dict[str, str] = {}
    for path in paths:
        splits = {_SPLITS[word] for word in re.findall("[a-z]+", path.lower()) if word in _SPLITS}
        if len(splits) == 1:
            examples.setdefault(splits.pop(), path)
    if len(examples) > 1:
        raise UsageError(
            f"{folder}: it holds several splits ({', '.join(examples.values())}). "
            "Name the folder of one, or its files with a pattern such as **/train*."
        )


def _folder_files(folder: Location) -> list[Location]:
    paths = [path for path in folder.walk() if _DATA_FILE.search(path) and not _is_hidden(path)]
    saved = [path.removesuffix("state.json") for path in paths if f"/{path}".endswith("/state.json")]
    saved = [prefix for prefix in saved if f"{prefix}dataset_info.json" in paths]
    paths = [
        path
        for path in paths
        if not path.startswith(tuple(saved))
        and path.rpartition("/")[2] not in _DESCRIPTIONS
        and (not path.lower().endswith(".tar") or holds_rows(folder / path))
    ]
    _refuse_several_splits(folder, [*saved, *paths])
    files = [file for prefix in saved for file in _saved_files(folder / prefix[:-1] if prefix else folder)]
    if not (files or paths):
        raise MissingFileError(
            f"{folder}: this folder has no JSON, CSV, Parquet, Arrow or WebDataset file. "
            "Name the data file. A folder of images needs a metadata.jsonl."
        )
    return files + [folder / path for path in paths]


def _files_at(location: Location) -> list[Location]:
    if location.is_folder():
        return _folder_files(location)
    if location.is_local and os.path.exists(location.path) and not location.is_file():
        raise UsageError(
            f"{location}: this is a pipe or a device, and can be read only once. Save it to a file."
        )
    return [location]


def find_files(given: StrPath | Location, storage_options: StorageOptions | None) -> list[Location]:
    """A file, the data files under a folder, or what a pattern or a range such as {000..127} names."""
    text = "" if isinstance(given, Location) else os.fspath(given)
    if (numbers := _RANGE.search(text)) and not os.path.exists(text):
        each = (f"{number:0{len(numbers[1])}}" for number in range(int(numbers[1]), int(numbers[2]) + 1))
        return [file for n in each for file in find_files(text.replace(numbers[0], n, 1), storage_options)]
    location = Location.of(given, storage_options)
    if not _WILDCARD.search(location.path) or location.is_file() or location.is_folder():
        return _files_at(location)
    return _glob(location)

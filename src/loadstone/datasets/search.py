"""From a dataset's files to arrays: use a good copy under the root, or else download one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from loadstone.datasets import cache
from loadstone.datasets.catalogue import Entry, File
from loadstone.datasets.copies import Copy, download_folder, find_copies
from loadstone.datasets.downloads import download_file
from loadstone.datasets.hashes import OtherFileError, read_checked
from loadstone.datasets.idx import gather, unpack
from loadstone.errors import (
    FileError,
    FormatError,
    LoadstoneError,
    MismatchError,
    MissingFileError,
    file_error,
    lines,
    warn,
)
from loadstone.io.atomic import publish
from loadstone.io.locks import locked
from loadstone.limits import Limits
from loadstone.tensors.frameworks import Array


@dataclass(frozen=True)
class Found:
    copy: Copy
    array: Array


@dataclass
class Search:
    file: File
    found: Found | None = None
    errors: dict[Copy, LoadstoneError] = field(default_factory=dict)


def _read_unchecked(copy: Copy) -> Array:
    with copy.open() as (stream, size):
        return gather(*unpack(stream, size, copy, Limits()))


def _read_verified(copy: Copy, file: File) -> Array:
    try:
        return cache.store(copy, file)
    except FileError as error:
        # If the trouble is with the source and not with the cache, this raises it again.
        with read_checked(copy, file) as checked:
            array = gather(checked.info, checked.chunks)
        warn(f"{error} Without its cache, loadstone verifies at every load. Set LOADSTONE_HOME to move it.")
        return array


def _search(root: Path, entry: Entry, file: File, verify: bool) -> Search:
    search = Search(file)
    # Packed copies can always be verified. Without verification, an unpacked one wins, as in torchvision.
    copies = sorted(
        find_copies(root, entry, file),
        key=lambda copy: (not copy.in_own_folder, copy.looks_unpacked == verify),
    )
    for copy in copies if verify else copies[:1]:
        if (array := cache.lookup(copy, file)) is not None:
            return Search(file, Found(copy, array))
    known = cache.with_known_raw_hash(file)
    for copy in copies:
        try:
            return Search(file, Found(copy, _read_verified(copy, known) if verify else _read_unchecked(copy)))
        except LoadstoneError as error:
            search.errors[copy] = error
    return search


def _refuse_mixed_folder(searches: Sequence[Search]) -> None:
    """Another dataset's file among this one's is a mix-up, which a download would only hide."""
    used = {search.found.copy.path.parent for search in searches if search.found}
    for search in searches:
        for copy, error in search.errors.items():
            if isinstance(error, OtherFileError) and (copy.in_own_folder or copy.path.parent in used):
                raise MismatchError(str(error))


def _advice(root: Path, entry: Entry, missing: Sequence[Search]) -> list[str]:
    advice = [
        f"Put {'these files' if len(missing) > 1 else 'this file'} into {download_folder(root, entry)}:"
    ]
    advice += [f"  {each.file.name} ({each.file.algorithm} {each.file.digest})" for each in missing]
    if zips := dict.fromkeys(archive.file for archive in entry.archives):
        advice += ["or put one of these zips there:"]
        advice += [f"  {file.name} ({file.algorithm} {file.digest})" for file in zips]
    return advice


def _errors(missing: Sequence[Search]) -> list[str]:
    return list(dict.fromkeys(str(error) for search in missing for error in search.errors.values()))


def _unavailable(root: Path, entry: Entry, missing: Sequence[Search]) -> LoadstoneError:
    advice = [*_advice(root, entry, missing), "Or pass download=True, or run `loadstone datasets fetch`."]
    first = next((error for search in missing for error in search.errors.values()), None)
    if first is None:
        return MissingFileError(lines(f"{root}: {entry.name} is not here. {advice[0]}", *advice[1:]))
    if isinstance(first, MismatchError):
        unchecked = "To use the files as they are, pass verify=False."
        return MismatchError(lines(*_errors(missing), *advice, unchecked))
    return type(first)(lines(*_errors(missing), *advice))


def _set_aside(path: Path, cause: object) -> None:
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    aside = next(name for name in names if not os.path.lexists(name))
    outcome = f"This one is now {aside.name}."
    try:
        path.rename(aside)
    except OSError as error:
        outcome = f"This one could not be renamed ({error.strerror})."
    warn(lines(f"{path}: a good copy was downloaded. {outcome} Reading it had given:", cause))


def _fetch_into_place(root: Path, entry: Entry, search: Search, advice: str) -> None:
    """Download the file. Only then is anything moved, so that a failure leaves the folder as it was."""
    partial, target = download_file(entry, search.file, download_folder(root, entry), advice)
    for copy, error in search.errors.items():
        # Outside the dataset's own folder, a valid file with other content may well be another dataset's.
        damaged = isinstance(error, FormatError) or (copy.in_own_folder and type(error) is MismatchError)
        if damaged:
            _set_aside(copy.path, error)
    if os.path.lexists(target):
        _set_aside(target, "It is not a usable file.")
    publish(partial, target)


def _download(root: Path, entry: Entry, missing: Sequence[Search], verify: bool) -> Search:
    """Get the first of the missing files."""
    folder, file = download_folder(root, entry), missing[0].file
    advice = [*_errors(missing), *_advice(root, entry, missing)]
    advice.append("Or name a mirror that has it, with mirrors=, --mirror or LOADSTONE_MIRRORS.")
    try:
        with locked(folder / ".download.lock"):
            # Another process may have fetched it while this one waited.
            search = _search(root, entry, file, verify)
            if search.found:
                return search
            _fetch_into_place(root, entry, search, lines(*advice))
    except OSError as error:
        cause = f"{entry.name}: could not download {file.name}. {file_error(folder, error, doing='write')}"
        raise FileError(lines(cause, *_errors(missing))) from error
    return _search(root, entry, file, verify)


def find_or_download(
    root: Path, entry: Entry, files: Sequence[File], *, download: bool, verify: bool
) -> list[Found]:
    """The content of each file, as it is stored."""
    searches = [_search(root, entry, file, verify) for file in files]
    _refuse_mixed_folder(searches)
    for at, search in enumerate(searches):
        if download and not search.found:
            searches[at] = _download(root, entry, [each for each in searches[at:] if not each.found], verify)
    if missing := [search for search in searches if not search.found]:
        raise _unavailable(root, entry, missing)
    return [search.found for search in searches if search.found]

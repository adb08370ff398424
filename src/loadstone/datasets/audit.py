"""Reports on the files under a root, for the command line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from loadstone.datasets import cache
from loadstone.datasets.catalogue import Entry, File, entries, find_entry
from loadstone.datasets.copies import Copy, find_copies
from loadstone.datasets.hashes import OtherFileError, UnverifiableError, check, hash_stream
from loadstone.errors import LoadstoneError, UsageError

Status = Literal["ok", "unverified", "missing", "bad"]


@dataclass(frozen=True)
class Finding:
    dataset: str
    file: str
    path: str | None
    status: Status
    cause: str | None = None


def present_splits(root: Path, entry: Entry) -> list[str]:
    """The splits whose files are there. Names that several datasets share are settled by content."""
    return [
        name for name in entry.splits if all(_is_present(root, entry, file) for file in entry.files(name))
    ]


def _is_present(root: Path, entry: Entry, file: File) -> bool:
    return any(
        copy.in_own_folder or not _is_other_dataset(copy, file) for copy in find_copies(root, entry, file)
    )


def _is_other_dataset(copy: Copy, file: File) -> bool:
    if copy.member or cache.lookup(copy, file) is not None:
        return False
    try:
        check(copy, file)
    except LoadstoneError as error:
        return isinstance(error, OtherFileError)
    return False


def _files_of_present_splits(root: Path, entry: Entry) -> list[File]:
    """Both files of each split of which at least one is there."""
    pairs = [split.files for split in entry.splits.values()]
    present = [pair for pair in pairs if any(_is_present(root, entry, file) for file in pair)]
    return list(dict.fromkeys(file for pair in present for file in pair))


def audit_root(root: Path, name: str | None, split: str | None) -> list[Finding]:
    """Hash every copy of each file anew, whatever the stamps say. Nothing under the root is changed."""
    if name is not None:
        entry = find_entry(name)
        files = entry.files(split) if split else _files_of_present_splits(root, entry) or entry.files()
        return list(_audit(root, entry, files))
    if split is not None:
        raise UsageError("A split belongs to a dataset. Name the dataset too.")
    return [
        each
        for entry in entries().values()
        for each in _audit(root, entry, _files_of_present_splits(root, entry))
    ]


def _audit(root: Path, entry: Entry, files: Sequence[File]) -> Iterator[Finding]:
    for file in files:
        copies = sorted(find_copies(root, entry, file), key=lambda copy: copy.looks_unpacked)
        checked = list(_check_each(copies, cache.with_known_raw_hash(file)))
        if any(error is None for _, error in checked):
            # Next to a good copy, another dataset in the same root is not an error in this one.
            checked = [(c, f) for c, f in checked if c.in_own_folder or not isinstance(f, OtherFileError)]
        for copy, error in checked:
            status: Status = (
                "unverified" if isinstance(error, UnverifiableError) else "bad" if error else "ok"
            )
            cause = str(error).removeprefix(f"{copy}: ") if error else None
            yield Finding(entry.name, file.name, str(copy), status, cause)
        if not copies:
            yield Finding(entry.name, file.name, None, "missing")
        yield from _audit_cached(entry, file)


def _check_each(copies: Sequence[Copy], file: File) -> Iterator[tuple[Copy, LoadstoneError | None]]:
    for copy in copies:
        try:
            # A good packed copy gives the hash for the unpacked one beside it.
            file = replace(file, raw_sha256=check(copy, file).raw_sha256)
        except LoadstoneError as error:
            yield copy, error
        else:
            yield copy, None


def _audit_cached(entry: Entry, file: File) -> Iterator[Finding]:
    path, stamp = cache.cached_path(file), cache.read_stamp(file)
    if stamp is None or not path.exists():
        return
    with Copy(path).open() as (stream, _):
        intact = hash_stream(stream) == stamp.raw_sha256
    if not intact:
        cache.discard(file)
        cause = "the cached copy was damaged, and has been removed. The next load makes a new one."
        yield Finding(entry.name, file.name, str(path), "bad", cause)

"""Making a run's folder, so that two jobs never both make one."""

import itertools
import os
import re
from collections.abc import Iterator

from loadstone.checkpoints.saves.manifest import MANIFEST, RUN_FORMAT, json_checksum
from loadstone.errors import UsageError
from loadstone.io.commit import commit
from loadstone.io.locations import Location
from loadstone.io.locks import locked
from loadstone.runs.layout import METRICS, SETTINGS, json_bytes, new_manifest

_LOCK = ".new.lock"
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def check_name(name: object) -> None:
    if not (
        isinstance(name, str)
        and re.fullmatch(r'[^./\\:*?"<>|][^/\\:*?"<>|]*(?<![ .])', name)
        and name.isprintable()
        and len(name.encode()) <= 200
        and not _RESERVED_ON_WINDOWS.fullmatch(name)
    ):
        raise UsageError(
            f"name={name!r} cannot name a folder on every system. Use up to 200 bytes, "
            'without / \\ : * ? " < > | and with no dot at either end.'
        )


def first_files(settings: object, **fields: object) -> dict[str, bytes]:
    """Those of a new run. `settings` is in its JSON form."""
    manifest = new_manifest(
        RUN_FORMAT, id=os.urandom(8).hex(), settings_crc32=json_checksum(settings), **fields
    )
    return {SETTINGS: json_bytes(settings), METRICS: b"", MANIFEST: json_bytes(manifest)}


def create_folder(root: Location, name: str | None, settings: object, **fields: object) -> str:
    """Make a run under the first free name, and give that."""
    return next(each for each in _names(root, name) if create_if_absent(root / each, settings, **fields))


def create_if_absent(folder: Location, settings: object, **fields: object) -> bool:
    """Make the run, unless something other than an empty folder is there."""
    if folder.is_file() or not _is_free(folder.names()):
        return False
    with locked(folder / _LOCK, remove=True) as turn:
        if is_free := _is_free(folder.names()):
            commit(folder, first_files(settings, **fields), marker=MANIFEST, turn=turn)
        return is_free


def _is_free(names: list[str]) -> bool:
    """Files beside the lock, and no manifest, are those of a job that is making the run or was killed."""
    if _LOCK in names:
        return all(name.startswith(".") or name in (SETTINGS, METRICS) for name in names)
    return not names


def _names(root: Location, name: str | None) -> Iterator[str]:
    if name is not None:
        yield name
        yield from (f"{name}-{number}" for number in itertools.count(2))
    taken = (re.fullmatch(r"run-([0-9]{1,18})", entry) for entry in root.names())
    first = max((int(match[1]) for match in taken if match), default=0) + 1
    yield from (f"run-{number:04d}" for number in itertools.count(first))

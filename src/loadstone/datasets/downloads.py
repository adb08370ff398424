"""Download a file from the first mirror whose copy has the right hash."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, prod
from pathlib import Path
from urllib.parse import quote

from loadstone.datasets.catalogue import Entry, File
from loadstone.datasets.copies import Copy
from loadstone.datasets.hashes import check, hash_stream, wrong_hash
from loadstone.errors import DownloadError, FormatError, LimitError, MismatchError, UsageError, lines
from loadstone.io.atomic import STAGING_SUFFIX
from loadstone.io.http import TransferError, download
from loadstone.io.sniff import HEAD_BYTES, explain_impostor
from loadstone.io.urls import without_secrets
from loadstone.limits import MIB

_DEFAULT_TIMEOUT = 20.0
_ARCHIVE_CAP = 1024 * MIB
_UNKNOWN_SIZE_CAP = 4096 * MIB
_BAD_CONTENT = (FormatError, LimitError, MismatchError)


@dataclass(frozen=True)
class Download:
    url: str
    file: File
    """What the address must give: the wanted file, or a zip that holds it."""
    is_archive: bool = False

    @property
    def max_bytes(self) -> int:
        if self.is_archive:
            return _ARCHIVE_CAP
        if self.file.shape is None:
            return _UNKNOWN_SIZE_CAP
        # Eight bytes a value, and room for an error page, so that the message can say what came.
        return 8 * prod(self.file.shape) + MIB


def with_mirrors(entry: Entry, mirrors: str | Sequence[str] | None) -> Entry:
    """`entry` with the user's mirrors, from the argument or LOADSTONE_MIRRORS, in place of its own."""
    if mirrors is None:
        mirrors = os.environ.get("LOADSTONE_MIRRORS", "").replace(",", " ").split()
        if not mirrors:
            return entry
    folders = [mirrors] if isinstance(mirrors, str) else list(mirrors)
    for folder in folders:
        if not (isinstance(folder, str) and folder.lower().startswith(("http://", "https://"))):
            raise UsageError(
                f"The mirror {without_secrets(str(folder))!r} is not an http or https address. "
                "Pass a folder on disk as the root instead."
            )
    archives = [
        replace(archive, url=_address(folder, entry, archive.file))
        for folder in folders
        for archive in entry.archives
    ]
    return replace(entry, mirrors=folders, archives=archives)


def _address(mirror: str, entry: Entry, file: File) -> str:
    folder, mark, query = mirror.replace("{dataset}", quote(entry.folder)).partition("?")
    return f"{folder.rstrip('/')}/{quote(file.name)}{mark}{query}"


def downloads_of(entry: Entry, file: File) -> list[Download]:
    loose = [Download(_address(mirror, entry, file), file) for mirror in entry.mirrors]
    return loose + [Download(archive.url, archive.file, is_archive=True) for archive in entry.archives]


def _timeout() -> float:
    text = os.environ.get("LOADSTONE_DOWNLOAD_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if 0 < float(text) < inf:
            return float(text)
    raise UsageError(f"LOADSTONE_DOWNLOAD_TIMEOUT must be a positive number of seconds, not {text!r}.")


def _check_download(partial: Path, source: Download) -> None:
    name = without_secrets(source.url)
    if not source.is_archive:
        check(Copy(partial), source.file, name=name)
        return
    with Copy(partial).open() as (stream, _):
        found = hash_stream(stream, source.file.algorithm)
        if cause := explain_impostor(stream.read(HEAD_BYTES)):
            raise FormatError(f"{name}: {cause}")
    if found != source.file.digest:
        raise wrong_hash(name, source.file, found)


def _transfer(source: Download, partial: Path) -> None:
    """Leave a verified file at `partial`, or raise. Wrong content is never kept."""
    resumed = partial.exists() and partial.stat().st_size > 0
    try:
        download(source.url, partial, max_bytes=source.max_bytes, timeout=_timeout(), label=source.file.name)
        _check_download(partial, source)
    except TransferError:
        if not partial.stat().st_size:
            partial.unlink()
        raise
    except _BAD_CONTENT:
        partial.unlink()
        if not resumed:
            raise
        # The damage may be in the bytes that an earlier source left.
        _transfer(source, partial)


def download_file(entry: Entry, file: File, folder: Path, advice: str) -> tuple[Path, Path]:
    """Return a verified temporary file in `folder`, and its final name. Hold the folder's lock."""
    attempts = []
    for source in downloads_of(entry, file):
        # The name is the same for every process and mirror, so that any can continue what another began.
        partial = folder / f".{source.file.digest[:16]}{STAGING_SUFFIX}"
        try:
            _transfer(source, partial)
        except TransferError as error:
            attempts.append(f"  {without_secrets(source.url)}: {error}")
        except _BAD_CONTENT as error:
            attempts.append(f"  {error}")
        else:
            return partial, folder / source.file.name
    tried = "Tried:" if attempts else "It has no mirrors."
    raise DownloadError(lines(f"{entry.name}: could not download {file.name}. {tried}", *attempts, advice))

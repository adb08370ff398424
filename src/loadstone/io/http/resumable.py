"""A large file onto disk, with resume and bounded retries."""

import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from loadstone.errors import file_error
from loadstone.io.http.request import check_status, declared_length, get
from loadstone.io.retries import TransferError, retrying
from loadstone.progress import progress

if TYPE_CHECKING:
    import httpx

_MAX_TRIES = 20
_MIN_BYTES_A_TIMEOUT = 1024
"""A server that sends less than this in one timeout has stalled, even if it is never silent."""


def download(url: str, partial: Path, *, max_bytes: int, timeout: float, label: str) -> None:
    """Complete the file `partial` from `url`. The caller verifies it and gives it its final name.

    What has arrived stays in the file after a failure, and the next call continues from there.
    """
    try:
        with open(partial, "ab") as file:
            _retry(url, file, max_bytes, timeout, label)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise file_error(partial, error, doing="write") from error


def _retry(url: str, file: BinaryIO, max_bytes: int, timeout: float, label: str) -> None:
    furthest, tries = file.tell(), 0

    def finishes() -> bool:
        nonlocal furthest, tries
        tries += 1
        try:
            _transfer(url, file, max_bytes, timeout, label)
        except TransferError as error:
            # A try that got further costs no retry, so a large file finishes on a poor connection.
            error.passing &= error.retry_after <= timeout and tries < _MAX_TRIES
            if not (error.passing and file.tell() > furthest):
                raise
            furthest = file.tell()
            return False
        return True

    try:
        while not retrying(finishes, tries=3):
            pass
    except TransferError as error:
        raise TransferError(f"{error}{f' ({tries} tries)' if tries > 1 else ''}") from error


def _empty(file: BinaryIO) -> None:
    file.seek(0)
    file.truncate()


def _transfer(url: str, file: BinaryIO, max_bytes: int, timeout: float, label: str) -> None:
    have = file.tell()
    with get(url, timeout=timeout, headers={"Range": f"bytes={have}-"} if have else None) as response:
        span = response.headers.get("content-range", "")
        if response.status_code == 416 and have and span == f"bytes */{have}":
            return
        check_status(response, *((200, 206, 416) if have else (200,)))
        if response.status_code == 200:
            _empty(file)
            total = declared_length(response)
        elif continues := re.fullmatch(rf"bytes {have}-[0-9]+/([0-9]{{1,20}})", span):
            total = int(continues[1])
        else:
            _empty(file)
            raise TransferError("the server did not resume at the right byte", passing=True)
        if total is not None and total > max_bytes:
            raise TransferError(f"the server offers {total:,} bytes, past the cap of {max_bytes:,}")
        _receive(response, file, total, max_bytes, timeout, label)


def _receive(
    response: "httpx.Response", file: BinaryIO, total: int | None, max_bytes: int, timeout: float, label: str
) -> None:
    checked_at, checked_size = time.monotonic(), file.tell()
    with progress(label, total, unit="bytes") as advance:
        advance(file.tell())
        for chunk in response.iter_raw():
            if file.tell() + len(chunk) > max_bytes:
                _empty(file)
                raise TransferError(f"the server sends more than the cap of {max_bytes:,} bytes")
            file.write(chunk)
            file.flush()
            advance(len(chunk))
            if time.monotonic() - checked_at > timeout:
                if file.tell() - checked_size < _MIN_BYTES_A_TIMEOUT:
                    raise TransferError(f"timed out: the server sent almost nothing for {timeout:g} s")
                checked_at, checked_size = time.monotonic(), file.tell()
    if total is not None and file.tell() < total:
        raise TransferError(f"the transfer was cut off at byte {file.tell():,} of {total:,}", passing=True)

"""A small resource as bytes, within a size and a time."""

import io
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from loadstone.errors import DownloadError, FormatError, LimitError
from loadstone.io.compression import decompress
from loadstone.io.http.request import check_status, declared_length, get
from loadstone.io.retries import TransferError, retrying
from loadstone.io.urls import without_secrets
from loadstone.limits import Limits, past_limit

_LONGEST_WAIT = 1e6  # timers and sockets refuse an infinite one


def fetch_bytes(url: str, *, limits: Limits = Limits()) -> bytes:
    """The body at an http or https `url`. Passing failures are tried again while there is time.

    Raises LimitError past `max_fetch_bytes` or `max_fetch_seconds`, and DownloadError otherwise.
    """
    deadline = time.monotonic() + min(limits.max_fetch_seconds, _LONGEST_WAIT)
    name = without_secrets(url)
    try:
        return retrying(lambda: _fetch_once(url, limits, deadline), tries=3, deadline=deadline)
    except TransferError as error:
        if time.monotonic() >= deadline:
            seconds = limits.max_fetch_seconds
            raise past_limit(name, "the transfer takes too long", "max_fetch_seconds", seconds) from error
        advice = "Check the address, or download the file and pass its path."
        raise DownloadError(f"{name}: {error}. {advice}") from error


@contextmanager
def _hanging_up_after(seconds: float) -> Iterator[Callable[[socket.socket], None]]:
    """Yield a function that takes sockets to shut in time. A read timeout never ends a slow trickle."""
    watched: list[socket.socket] = []
    late = threading.Event()

    def hang_up() -> None:
        late.set()
        for connection in watched:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def watch(connection: socket.socket) -> None:
        watched.append(connection.dup())  # TLS detaches the original
        if late.is_set():
            hang_up()

    timer = threading.Timer(seconds, hang_up)
    timer.start()
    try:
        yield watch
    finally:
        timer.cancel()
        timer.join()
        for connection in watched:
            connection.close()
    if late.is_set():
        # A body with no declared length looks complete after a hang-up.
        raise TransferError("timed out")


def _too_large(url: str, limits: Limits) -> LimitError:
    return past_limit(
        without_secrets(url), "the body has too many bytes", "max_fetch_bytes", limits.max_fetch_bytes
    )


def _fetch_once(url: str, limits: Limits, deadline: float) -> bytes:
    left = max(deadline - time.monotonic(), 0) + 0.02  # so that a wait ends after the deadline, not before
    body = bytearray()
    with _hanging_up_after(left) as watch, get(url, timeout=left, on_connect=watch) as response:
        check_status(response, 200, 203)
        if (declared_length(response) or 0) > limits.max_fetch_bytes:
            raise _too_large(url, limits)
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > limits.max_fetch_bytes:
                raise _too_large(url, limits)
    # Object stores send what they hold, even compressed when that was not asked for.
    if response.headers.get("content-encoding", "").lower() not in ("gzip", "x-gzip", "deflate"):
        return bytes(body)
    kind = "gzip" if body.startswith(b"\x1f") else "zlib"
    try:
        return bytes(decompress(io.BytesIO(body), kind, name="its body", max_bytes=limits.max_fetch_bytes))
    except LimitError:
        raise _too_large(url, limits) from None
    except FormatError as error:
        raise TransferError(f"the {kind} body is damaged or cut off", passing=True) from error

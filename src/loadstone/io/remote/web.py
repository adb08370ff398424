"""Files on an HTTP server, read by byte range."""

import errno
import html
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from loadstone.errors import UsageError
from loadstone.io.cache import MemoryCache
from loadstone.io.http.request import check_status, declared_length, get, new_client, same_origin
from loadstone.io.remote.store import LARGE_COPY, UNKNOWN, Answer, RemoteStore, byte_range, served
from loadstone.io.retries import TransferError, retrying
from loadstone.io.store import FOLDER, Listing
from loadstone.io.versions import Stat
from loadstone.limits import MIB

if TYPE_CHECKING:
    from httpx import Response

_TIMEOUT = 60.0
_MAX_PAGE_BYTES = 64 * MIB
_LINK = re.compile(r"""<a\s[^<>]*?href=["']([^"'?#<>]+)["']""", re.IGNORECASE)
_redirects = MemoryCache(8 * MIB)


def _described(response: "Response") -> tuple[Stat, int | None]:
    """The file as the server at the end of the redirects has it, and the offset of the body."""
    span, modified = response.headers.get("content-range", ""), response.headers.get("last-modified", "")
    start, size = None, declared_length(response)
    if response.status_code == 206:
        start, size = served(span)
    elif response.status_code == 416:  # even the first byte of an empty file is out of range
        start, size = 0, int(found[1]) if (found := re.search(r"/(\d{1,20})$", span)) else 0
    changed = 0
    with suppress(ValueError):
        changed = int(parsedate_to_datetime(modified).timestamp()) * 10**9
    version = response.headers.get("etag", "").removeprefix("W/").strip('"') or modified
    return Stat(UNKNOWN if size is None else size, changed, version), start


class WebStore(RemoteStore):
    """A URL that ends in "/" is a folder. Its files are the links on its index page, if it has one."""

    option_names: tuple[str, ...] = ("headers", "timeout")
    access_advice = (
        "If the link is signed, it may have expired. A token goes in the storage option headers, as in "
        "--storage-option 'headers.Authorization=Bearer TOKEN'."
    )

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        super().__init__(uri, options)
        self._parts = urlsplit(self._uri)
        if unknown := sorted(options.keys() - set(self.option_names)):
            raise UsageError(
                f"{self._parts.scheme}:// has no storage option {unknown[0]}. "
                f"Choose from {', '.join(self.option_names)}, "
                "or put another service's under its name, as in s3.anon=true."
            )
        self.address = (self._parts.scheme, self._parts.netloc, options.get("endpoint"))
        self.query, self._has_ranges = self._parts.query, True

    def _connect(self) -> Any:
        client = new_client(float(self._options.get("timeout", _TIMEOUT)))
        process = os.getpid()
        weakref.finalize(self._clients, lambda: client.close() if os.getpid() == process else None)
        return client

    def given_path(self) -> str:
        return unquote(self._parts.path).rstrip("/")

    def _url(self, path: str) -> str:
        """A signature covers the path as it was spelled. Neighbours get the query too: it may be a token."""
        spelled, given = self._parts.path.rstrip("/"), self.given_path()
        if not (path + "/").startswith(given + "/"):
            spelled, given = "", ""
        return self._parts._replace(path=spelled + quote(path[len(given) :]), fragment="").geturl()

    def _headers(self) -> dict[str, str]:
        return dict(self._options.get("headers", {}))

    @contextmanager
    def _ask(self, url: str, origin: str, span: str = "", method: str = "GET") -> Iterator["Response"]:
        private = self._headers() if url == origin or same_origin(url, origin) else {}
        headers = {"Range": span} if span else {}
        with get(
            url, method=method, client=self.client, headers=headers, private_headers=private
        ) as response:
            self._check(response)
            yield response

    def _check(self, response: "Response") -> None:
        answer = f"the server answered {response.status_code} {response.reason_phrase[:60]}"
        if response.status_code in (404, 410):
            raise FileNotFoundError(errno.ENOENT, answer)
        if response.status_code in (401, 403):
            raise PermissionError(errno.EACCES, answer)
        check_status(response, 200, 206, 416)

    def _stat_of(self, path: str, response: "Response", stat: Stat) -> Stat:
        if response.url.path == f"{path}/":
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        return stat

    @contextmanager
    def _get(self, path: str, offset: int, end: float, pin: Stat | None) -> Iterator[Answer]:
        url, span = self._url(path), byte_range(offset, end)
        if known := pin and _redirects.get((self._id, path, pin)):
            with ExitStack() as stack:
                response = None
                # A redirect often leads to a signed address, which expires. The first then gives a new one.
                with suppress(PermissionError, FileNotFoundError):
                    response = stack.enter_context(self._ask(known[0], url, span))
                if pin and response and (found := _described(response))[0] == known[1]:
                    yield Answer(pin, found[1], response.iter_raw())
                    return
        for asked in (span, ""):  # ranges are of no use without the size
            with self._ask(url, url, asked) as response:
                there, start = _described(response)
                if there.size != UNKNOWN or start is None or not asked:
                    stat = self._stat_of(path, response, there)
                    if response.history:
                        _redirects.put((self._id, path, stat), (str(response.url), there), 2000)
                    yield Answer(
                        stat, start, iter(()) if response.status_code == 416 else response.iter_raw()
                    )
                    return

    def stat(self, path: str) -> Stat | None:
        with suppress(FileNotFoundError, IsADirectoryError):
            return None if self._is_given_folder(path) else retrying(partial(self._stat_once, path))
        return None

    def _stat_once(self, path: str) -> Stat:
        if not self._has_ranges:
            url = self._url(path)
            with suppress(PermissionError, TransferError), self._ask(url, url, method="HEAD") as response:
                if (stat := _described(response)[0]).size != UNKNOWN:
                    return self._stat_of(path, response, stat)
        # Not HEAD if it can be helped: a signed URL is good for one method only.
        with self._get(path, 0, 1, None) as answer:
            if answer.start is not None or 0 <= answer.stat.size <= 1:
                list(islice(answer.chunks, 2))  # a body that is read to its end keeps the connection open
                return answer.stat
            self._has_ranges = False
            if answer.stat.size > LARGE_COPY:
                return answer.stat
            with self.copy(path, path, answer) as file:
                return replace(answer.stat, size=os.fstat(file.fileno()).st_size)

    def _is_given_folder(self, path: str) -> bool:
        return path == self.given_path() and self._parts.path.endswith("/")

    def is_folder(self, path: str) -> bool:
        try:
            with suppress(FileNotFoundError):
                return self._is_given_folder(path) or not retrying(partial(self._stat_once, path))
        except IsADirectoryError:
            return True
        return False

    def _page(self, url: str, origin: str, kind: str) -> tuple[bytes, "Response"]:
        page = bytearray()
        with self._ask(url, origin) as response:
            for chunk in response.iter_raw() if kind in response.headers.get("content-type", "") else ():
                page += chunk
                if len(page) > _MAX_PAGE_BYTES:
                    raise TransferError(f"its index page has more than {_MAX_PAGE_BYTES:,} bytes")
        return bytes(page), response

    def list(self, path: str) -> Listing:
        found: Listing = {}
        with suppress(FileNotFoundError, PermissionError):
            page = retrying(partial(self._page, url := self._url(f"{path}/"), url, "html"))[0]
            for link in map(html.unescape, _LINK.findall(page.decode("utf-8", "replace"))):
                target = urlsplit(urljoin(quote(f"{path}/"), link))
                folder, _, name = unquote(target.path).rstrip("/").rpartition("/")
                if folder == path and name not in ("", ".", "..") and not (target.scheme or target.netloc):
                    found[name] = FOLDER if link.endswith("/") else None
        return found

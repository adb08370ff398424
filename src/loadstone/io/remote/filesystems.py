"""Cloud Storage, and any other scheme that fsspec or pyarrow knows, through fsspec's interface."""

import errno
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.io.atomic import staging_path
from loadstone.io.remote.store import Answer, RemoteStore, byte_range
from loadstone.io.retries import refusal, retrying
from loadstone.io.store import ABSENT, ANY, FOLDER, Listing, Store
from loadstone.io.threads import each
from loadstone.io.urls import without_secrets
from loadstone.io.versions import Stat, replaced
from loadstone.limits import MIB

_UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}
_BLOCK = 16 * MIB


def _stat(info: Mapping[str, Any]) -> Stat:
    if info.get("type") == "directory":
        return FOLDER
    time = info.get("updated") or info.get("mtime") or info.get("last_modified") or info.get("created") or 0
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    changed = round((time.timestamp() if isinstance(time, datetime) else time) * 1e6) * 1000
    return Stat(int(info["size"]), changed, str(info.get("generation") or info.get("etag") or changed))


class FsspecStore(RemoteStore):
    def __init__(self, uri: str, options: Mapping[str, Any], *, by_pyarrow: bool = False) -> None:
        super().__init__(uri, options)
        self._by_pyarrow, self._path = by_pyarrow, ""
        self.address = (*without_secrets(self._uri).split("/")[:3], options.get("endpoint_url"))

    def _connect(self) -> Any:
        name = without_secrets(self._uri).rstrip("/")
        if not self._by_pyarrow:
            fsspec = require("fsspec", f"Using {name}")
            client, self._path = fsspec.url_to_fs(self._uri, **self._options | _UNCACHED)
            return client
        try:
            driver, self._path = require("pyarrow.fs", f"Using {name}").FileSystem.from_uri(self._uri)
        except (ValueError, OSError, NotImplementedError) as error:
            raise UsageError(
                f"{name}: pyarrow cannot open this location ({str(error).replace(self._uri, name)}). "
                "Give a local path, or a URI such as s3://bucket/folder."
            ) from None
        return require("fsspec.implementations.arrow", f"Using {name}").ArrowFSWrapper(driver, **_UNCACHED)

    def connect_as(self, other: Store) -> None:
        """Its client follows from the whole URI, which may hold settings."""

    def given_path(self) -> str:
        return str(self.client and self._path).rstrip("/")

    def _info(self, path: str) -> Stat | None:
        # Not fsspec's isfile, which takes a refused request for a missing file.
        with suppress(FileNotFoundError):
            return _stat(self.client.info(path))
        return None

    def stat(self, path: str) -> Stat | None:
        return None if (found := self._info(path)) is FOLDER else found

    def is_folder(self, path: str) -> bool:
        return self._info(path) is FOLDER

    def list(self, path: str) -> Listing:
        with suppress(FileNotFoundError):
            found = {info["name"].rstrip("/"): info for info in self.client.ls(path, detail=True)}
            return {posixpath.basename(name): _stat(info) for name, info in found.items() if name != path}
        return {}

    @contextmanager
    def _get(self, path: str, offset: int, end: float, pin: Stat | None) -> Iterator[Answer]:
        if not (stat := pin or self.stat(path)):
            raise FileNotFoundError(errno.ENOENT, "there is no such file")
        end = int(min(end, stat.size, offset + _BLOCK))
        yield Answer(stat, offset, iter([self._fetch(path, offset, end, stat)] if offset < end else []))

    def _fetch(self, path: str, offset: int, end: int, stat: Stat) -> bytes:
        """The read cannot name a version, so that is asked for afterwards."""
        content = self.client.cat_file(path, offset, end)
        if self.stat(path) != stat:
            raise replaced(path)
        return bytes(content)

    @contextmanager
    def create(self, path: str, size: int | None) -> Iterator[Any]:
        folder, name = posixpath.split(path)
        staged = posixpath.join(folder, staging_path(Path(name)).name)
        self.client.makedirs(folder, exist_ok=True)
        try:
            with self.client.open(staged, "wb") as stream:
                yield stream
            self.client.mv(staged, path)
        except BaseException:
            with suppress(OSError):
                self.client.rm_file(staged)
            raise

    def delete(self, paths: Sequence[str]) -> None:
        each(self._delete, paths)

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            (self.client.rmdir if self.is_folder(path) else self.client.rm_file)(path)


class GcsStore(FsspecStore):
    """A generation names a version in reads and writes. An upload is invisible until its last request."""

    is_conditional = True
    access_advice = (
        "Check your Google credentials: GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default "
        "login`, or the storage option token."
    )

    def _connect(self) -> Any:
        # The class at the package's top level also asks a second service, over gRPC, about each bucket.
        return require("gcsfs.core", "Using gs://").GCSFileSystem(**self._options | _UNCACHED)

    connect_as = RemoteStore.connect_as

    def given_path(self) -> str:
        return self._uri.partition("://")[2].rstrip("/")

    def _call(self, *arguments: Any, **options: Any) -> Any:
        """gcsfs tries again after 500 to 504 only."""

        def once() -> Any:
            try:
                return self.client.call(*arguments, **options)
            except require("gcsfs.retry", "Using gs://").HttpError as error:
                raise refusal(error.code, "", {}) if (error.code or 0) > 504 else error from None

        return retrying(once)

    def stat(self, path: str) -> Stat | None:
        """In one request, where gcsfs's `info` also lists the folder of that name."""
        with suppress(FileNotFoundError):
            if "/" in path:
                return _stat(self._call("GET", "b/{}/o/{}", *path.split("/", 1), json_out=True))
        return None

    def is_folder(self, path: str) -> bool:
        return not self.stat(path) and super().is_folder(path)

    def walk(self, path: str, depth: int = 0) -> Listing:
        found = self.client.find(path, detail=True).items()
        return {name[len(path) + 1 :]: _stat(info) for name, info in found if name.startswith(f"{path}/")}

    def _fetch(self, path: str, offset: int, end: int, stat: Stat) -> bytes:
        url = f"{self.client.url(path)}&generation={stat.version}"
        return bytes(self._call("GET", url, headers={"Range": byte_range(offset, end)})[1])

    def put(self, path: str, content: bytes, expect: str) -> str:
        if expect == ANY:
            return super().put(path, content, expect)
        bucket, key = path.split("/", 1)
        url = f"{self.client.base.removesuffix('/storage/v1/')}/upload/storage/v1/b/{bucket}/o"
        where = {"uploadType": "media", "name": key, "ifGenerationMatch": "0" if expect == ABSENT else expect}
        # gcsfs raises FileExistsError for a condition that fails.
        return _stat(self._call("POST", url, data=content, json_out=True, **where)).version

    @contextmanager
    def create(self, path: str, size: int | None) -> Iterator[Any]:
        file = self.client.open(path, "wb", block_size=_BLOCK)
        try:
            yield file
            file.close()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # or its finalizer would publish what was written so far
            raise

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.client.rm_file(path)

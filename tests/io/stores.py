"""Each kind of remote location, served on loopback."""

import atexit
import os
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from urllib.parse import quote

import pytest

from loadstone.io import locks, retries
from loadstone.io.locations import Location
from tests.io.file_server import FileServer
from tests.io.s3_server import MINIO, SECRET, Proxy, S3Server, new_bucket, s3_options
from tests.support import need

KINDS = ["http", "hf", "gs", "s3", "s3 with settings"]


@dataclass
class Remote:
    """A folder behind a URI, with its files under `folder` unless a real S3 server holds them."""

    base: str
    options: dict
    folder: Path | None = None
    query: str = ""
    proxy: Proxy | None = None

    def uri(self, name=""):
        return f"{self.base}/{name}{self.query}"

    def at(self, name=""):
        return Location.of(self.uri(quote(name) if self.query else name), self.options)

    def put(self, name, content):
        if self.folder is None:
            self.at(name).write(content)
        else:
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            before = path.stat().st_mtime_ns if path.exists() else 0
            path.write_bytes(content)
            os.utime(path, ns=(0, max(time.time_ns(), before + 10**9)))
        return self.uri(name)


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    """No client looks for this machine's credentials, and retries and leases are quick."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)


@pytest.fixture
def web(tmp_path):
    (tmp_path / "served").mkdir()
    with FileServer(tmp_path / "served") as server:
        yield server


@cache
def _minio(folder):
    """One for the process. Each module that imports a session fixture would start its own."""
    atexit.register((server := S3Server(folder / "minio")).__exit__)
    return server


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """MinIO, or the server at LOADSTONE_TEST_S3, which must accept `s3_options`."""
    if endpoint := os.environ.get("LOADSTONE_TEST_S3"):
        return endpoint
    need(MINIO, "the minio program (conda-forge's minio-server)")
    return _minio(tmp_path_factory.getbasetemp()).url


def remote_of(kind, request):
    if kind in ("s3", "s3 with settings"):
        bucket = new_bucket(endpoint := request.getfixturevalue("s3_endpoint"))
        if kind == "s3":
            return Remote(f"s3://{bucket}/top", s3_options(endpoint))
        query = f"?endpoint_override={endpoint.removeprefix('http://')}&scheme=http&region=us-east-1"
        return Remote(f"s3://testing:{SECRET}@{bucket}/top", {}, query=query)
    web = request.getfixturevalue("web")
    folder = web.root / "owner" / "top"
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "http": Remote(f"{web.url}/owner/top", {}, folder, f"?token={SECRET}"),
        "hf": Remote("hf://owner/top", {"endpoint": web.url, "token": SECRET}, folder),
        "gs": Remote("gs://owner/top", {"endpoint_url": web.url, "token": "anon"}, folder),
        "s3 reads": Remote("s3://owner/top", s3_options(web.url), folder),
    }[kind]


@pytest.fixture(params=KINDS)
def remote(request):
    return remote_of(request.param, request)


@pytest.fixture(params=["s3", "s3 with settings"])
def bucket(request):
    return remote_of(request.param, request)


@pytest.fixture(params=["disk", "s3", "gs"])
def folder(request, tmp_path):
    """An empty folder, as a `Location`, in each kind of store that can be written."""
    return (
        Location.of(tmp_path / "top") if request.param == "disk" else remote_of(request.param, request).at()
    )


@pytest.fixture
def s3(request):
    """A folder in a new bucket."""
    return remote_of("s3", request)


@pytest.fixture
def slow_s3(request):
    """The same behind its `proxy`, which waits 20 ms before each request, and counts."""
    direct = remote_of("s3", request)
    with Proxy(direct.options["endpoint_url"], 0.02) as proxy:
        yield replace(direct, options=s3_options(proxy.url), proxy=proxy)

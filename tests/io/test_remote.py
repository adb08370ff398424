"""Locations and blobs behind each kind of URI."""

import multiprocessing
import pickle
import random
import time
import traceback
from pathlib import Path

import pytest

from loadstone.cli.options import storage_options_from
from loadstone.errors import DownloadError, FileError, LoadstoneWarning, MissingFileError, UsageError
from loadstone.io.http import fetch_bytes
from loadstone.io.locations import Location, local_path
from loadstone.io.remote import blob as remote_blob
from loadstone.io.remote import store as remote_store
from loadstone.io.sources import open_source, reading_ahead
from loadstone.io.urls import without_secrets
from loadstone.limits import Limits
from tests.io.file_server import COMMIT, FileServer
from tests.io.stores import SECRET, remote_of, s3_options

CONTENT = random.Random(0).randbytes(400_000)


def exactly(blob, offset, count):
    target = bytearray(count)
    blob.read_into(offset, memoryview(target))
    return target


def sizes_in(folder):
    return {name: stat.size for name, stat in folder.files(recursive=True).items()}


@pytest.fixture
def file(web):
    (web.root / "a").write_bytes(CONTENT)
    return web.root / "a"


def test_files_and_folders(remote):
    for name, content in {"a": CONTENT, "empty": b"", "sub/deep/é +b.bin": b"12"}.items():
        remote.put(name, content)
    top = remote.at()
    assert top.is_folder() and not top.is_file() and not top.local_path and SECRET not in f"{top!r} {top}"
    assert top.names() == ["a", "empty", "sub"]
    assert sizes_in(top) == {"a": len(CONTENT), "empty": 0, "sub/deep/é +b.bin": 2}
    assert remote.at("sub").is_folder() and remote.at("a").is_file() and not remote.at("a").is_folder()
    assert [(top / name).read() for name in sizes_in(top)] == [CONTENT, b"", b"12"]
    assert remote.at("a").parent == top and {top / "a"} == {remote.at("a")}
    assert (top / "a").stat() == remote.at("a").stat() and (top / "a").stat().changed_ns
    assert pickle.loads(pickle.dumps(top / "a")).read() == CONTENT
    with (top / "a").open() as opened:
        opened.seek(300_000)
        assert opened.read(5) == CONTENT[300_000:300_005]
    assert not (top / "gone").is_file() and not (top / "gone").is_folder() and (top / "gone").names() == []
    with pytest.raises(MissingFileError, match="gone: no such file"):
        (top / "gone").read()


def test_a_file_that_changes_is_noticed(remote):
    remote.put("a", CONTENT)
    blob = open_source(remote.at("a"))
    assert exactly(blob, 100_000, 10) == CONTENT[100_000:100_010]
    remote.put("a", CONTENT[::-1])
    with pytest.raises(DownloadError, match="a: it was replaced or removed while it was read") as caught:
        exactly(blob, 200_000, 10)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    (remote.folder / "a").unlink() if remote.folder else remote.at("a").remove()
    with pytest.raises(DownloadError, match="replaced or removed"):
        exactly(blob, 200_000, 10)


def test_writes_appear_whole_or_not_at_all(bucket):
    target = bucket.at("sub/a")
    target.write(b"old")
    with pytest.raises(KeyboardInterrupt), target.create() as stream:
        stream.write(bytes(17 << 20))
        raise KeyboardInterrupt
    del stream
    assert (target.read(), target.parent.names()) == (b"old", ["a"])
    bucket.at("b").write(b"new")
    target.remove()
    assert sizes_in(bucket.at()) == {"b": 3}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_connects_for_itself(request):
    remote = remote_of("s3 reads", request)
    remote.put("a", CONTENT)
    blob = open_source(remote.at("a"))

    def read():
        assert exactly(blob, 200_000, 9) == CONTENT[200_000:200_009]

    worker = multiprocessing.get_context("fork").Process(target=read)
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0
    read()


@pytest.mark.parametrize("order", ["forward", "backward", "random"])
def test_reading_ahead_in_any_order_is_right_and_wastes_little(web, file, monkeypatch, order):
    monkeypatch.setattr(remote_blob, "_BLOCK", 4096)
    offsets = list(range(70_000, len(CONTENT), 1000))
    offsets = {"forward": offsets, "backward": offsets[::-1], "random": random.Random(1).sample(offsets, 330)}
    blob = open_source(f"{web.url}/a")
    web.forget()
    with reading_ahead([blob]):
        assert all(exactly(blob, at, 1000) == CONTENT[at : at + 1000] for at in offsets[order])
    assert sum(web.sent) < 330_000 * (1.02 if order == "forward" else 2.5)
    assert order != "forward" or len(web.requests) <= 82
    web.forget()
    assert exactly(blob, 99_999, 50_001) == CONTENT[99_999:150_000] and sum(web.sent) == 50_001


@pytest.mark.parametrize("kind", ["http", "s3 reads"])
def test_passing_failures_are_retried(request, web, kind):
    remote = remote_of(kind, request)
    remote.put("a", CONTENT)
    blob = open_source(remote.at("a"))
    faults = [lambda h: h.answer(503), lambda h: h.file(remote.folder / "a", cut=True)]
    web.intercept = lambda handler: faults and faults.pop()(handler)
    assert exactly(blob, 100_000, 200_000) == CONTENT[100_000:300_000] and not faults


def test_a_lasting_failure_is_an_error(web, file, refusing_url):
    web.intercept = lambda handler: handler.answer(500)
    with pytest.raises(DownloadError, match="a: cannot read it: the server answered 500"):
        open_source(f"{web.url}/a")
    assert len(web.requests) == 6
    with pytest.raises(DownloadError, match="no connection"):
        open_source(f"{refusing_url}/a")


@pytest.mark.parametrize("asked", [{"Retry-After": "3"}, {"RateLimit": '"resolvers";r=0;t=3'}])
@pytest.mark.parametrize("read", [fetch_bytes, lambda url: Location.of(url).read()])
def test_a_server_that_asks_to_wait_is_heeded(web, file, monkeypatch, asked, read):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    web.intercept = lambda handler: len(web.requests) == 1 and handler.answer(429, **asked)
    assert read(f"{web.url}/a") == CONTENT and max(pauses) == 3


def test_a_wait_past_the_limit_is_refused_at_once(web, file):
    web.intercept = lambda handler: handler.answer(429, **{"Retry-After": "3600"})
    for read in (open_source, lambda url: fetch_bytes(url, limits=Limits(max_fetch_seconds=30))):
        with pytest.raises(DownloadError, match="asked to wait 3600 s"):
            read(f"{web.url}/a")
    assert len(web.requests) == 2


def test_servers_with_short_ranges_or_none(web, file, monkeypatch):
    blob = open_source(f"{web.url}/a")
    for habit in ({"most": 30_000}, {"ranges": False}):
        web.intercept = lambda handler, habit=habit: handler.file(file, **habit)
        assert exactly(blob, 100_001, 200_000) == CONTENT[100_001:300_001]
        assert Location.of(f"{web.url}/a").read() == CONTENT
    monkeypatch.setattr(remote_store, "LARGE_COPY", 1000)
    with pytest.warns(LoadstoneWarning, match="has no byte ranges"):
        open_source(f"{web.url}/a")


def test_a_wrong_range_is_never_taken_for_the_right_one(web, file):
    blob = open_source(f"{web.url}/a")
    wrong = {"Content-Range": f"bytes 300000-300009/{len(CONTENT)}", "ETag": f'"{file.stat().st_mtime_ns}"'}
    web.intercept = lambda handler: handler.answer(206, CONTENT[300_000:300_010], **wrong)
    with pytest.raises(DownloadError, match="did not send the byte range"):
        exactly(blob, 100_000, 10)


def test_tokens_stay_with_their_server_and_expired_redirects_are_renewed(web, file):
    with FileServer(web.root) as other:
        web.intercept = lambda handler: handler.answer(302, Location=f"{other.url}/a?n={len(web.requests)}")
        headers = {"Authorization": f"Bearer {SECRET}", "X-Api-Key": SECRET}
        blob = open_source(Location.of(f"{web.url}/a", {"headers": headers}))
        assert exactly(blob, 100_000, 5) == CONTENT[100_000:100_005] and len(web.requests) == 1
        other.intercept = lambda handler: handler.query["n"] == ["1"] and handler.answer(403)
        assert exactly(blob, 200_000, 5) == CONTENT[200_000:200_005] and len(web.requests) == 2
    assert all(sent["X-Api-Key"] == SECRET for _, sent in web.requests)
    assert not any(SECRET in str(sent) for _, sent in other.requests)


def test_the_hub_gets_the_token_and_is_held_to_one_commit(request, web):
    remote = remote_of("hf", request)
    remote.put("a", CONTENT)
    remote.put("b", b"b")
    with FileServer(web.root) as downloads:
        web.downloads_from = downloads.url
        top = Location.of("hf://owner/top@refs/pr/1", remote.options)
        assert ((top / "a").read(), (top / "b").read()) == (CONTENT, b"b")
    paths = [path for path, _ in web.requests]
    assert paths == ["/owner/top/resolve/refs%2Fpr%2F1/a", f"/owner/top/resolve/{COMMIT}/b"]
    assert all(sent["Authorization"] == f"Bearer {SECRET}" for _, sent in web.requests)
    assert not any("Authorization" in sent for _, sent in downloads.requests)
    with pytest.raises(FileError, match=r"no such repository.*HF_TOKEN"):
        Location.of("hf://owner/other", remote.options).names()
    with pytest.raises(UsageError, match="can only be read"):
        (top / "c").write(b"")


@pytest.mark.parametrize("kind", ["http", "hf", "gs", "s3 reads"])
def test_a_refusal_names_the_next_step_and_no_secret(request, web, kind):
    remote = remote_of(kind, request)
    web.intercept = lambda handler: handler.answer(403)
    with pytest.raises(FileError, match=r"a: cannot read it.*(credentials|token|HF_TOKEN)") as caught:
        remote.at("a").read()
    assert not isinstance(caught.value, MissingFileError)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_public_bucket_needs_no_credentials(web, file, monkeypatch, tmp_path):
    (web.root / "b").mkdir()
    file.rename(web.root / "b" / "a")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    assert Location.of("s3://b/a").read() == CONTENT
    assert not any("Authorization" in sent for _, sent in web.requests)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a?region=x", "s3://bucket/a"),
        ("https://me:p@ss@host:8080/a@b#c", "https://host:8080/a@b"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("hf://owner/name@main/a", "hf://owner/name@main/a"),
    ],
)
def test_urls_in_messages(url, shown):
    assert without_secrets(url) == shown


def test_a_uri_is_never_a_local_folder(refusing_url):
    for given in ("s3://bucket/run", Path("s3://bucket/run")):
        with pytest.raises(UsageError, match=r"^s3://bucket/run: a run must be on a local"):
            local_path(given, "A run")
        assert not Location.of(given, s3_options(refusing_url)).local_path
    assert local_path("runs/s3:/a", "A run") == Path("runs/s3:/a")
    with pytest.raises(UsageError, match="no storage option anon"):
        Location.of(refusing_url, {"anon": True})


def test_storage_options_on_the_command_line():
    given = ["anon=true", "secret=12345", "client_kwargs.verify=False", "timeout=5", "headers.X-Id=a=1"]
    assert storage_options_from(given) == {
        "anon": True,
        "secret": "12345",
        "client_kwargs": {"verify": False},
        "timeout": 5,
        "headers": {"X-Id": "a=1"},
    }
    with pytest.raises(UsageError, match="NAME=VALUE") as caught:
        storage_options_from([SECRET])
    assert SECRET not in str(caught.value)

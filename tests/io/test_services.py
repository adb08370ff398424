"""The rules that S3, its relatives and the Hub document, on local servers that follow them."""

import pickle
import threading

import pytest

import loadstone
from loadstone.errors import MissingFileError, OutageError
from loadstone.io.commit import writing
from loadstone.io.locations import Location
from loadstone.io.remote import s3 as s3_store
from loadstone.io.store import ABSENT, ConflictError
from loadstone.limits import MIB
from tests.io.file_server import COMMIT
from tests.io.s3_server import KEY, SECRET
from tests.io.stores import remote_of


@pytest.fixture
def proxied(slow_s3):
    slow_s3.proxy.delay = 0
    return slow_s3


def once(fault, wanted):
    faults = [fault]
    return lambda request: faults and wanted(request) and faults.pop()


def is_conditional(request):
    return "If-None-Match" in request.headers or "If-Match" in request.headers


def test_a_store_without_conditional_writes_can_be_written(proxied):
    proxied.proxy.intercept = lambda request: is_conditional(request) and 501
    with writing(folder := proxied.at(), "a") as turn:
        turn.check()
        (folder / "a").write(b"1", expect=ABSENT)
        with pytest.raises(ConflictError):
            (folder / "a").write(b"2", expect=ABSENT)
    assert folder.names() == ["a"] and (folder / "a").read() == b"1"


@pytest.mark.parametrize("fault", [409, 503, "lose the answer"])
def test_a_conditional_write_is_tried_again(proxied, fault):
    proxied.proxy.intercept = once(fault, is_conditional)
    assert proxied.at("a").write(b"1", expect=ABSENT) == proxied.at("a").stat().version
    assert sum(map(is_conditional, proxied.proxy.requests)) == 2


def test_the_parts_of_an_upload_are_equal_and_its_last_answer_may_be_lost(proxied, monkeypatch):
    monkeypatch.setattr(s3_store, "_PART_BYTES", 5 * MIB)
    proxied.proxy.intercept = once("lose the answer", lambda r: r.method == "POST" and "uploadId" in r.path)
    with proxied.at("a").create() as file:
        file.writelines(bytes([size]) * size * MIB for size in (1, 7, 3))
    parts = [request.size for request in proxied.proxy.requests if "partNumber" in request.path]
    assert sorted(parts) == [MIB, 5 * MIB, 5 * MIB]
    assert proxied.at("a").read_range(8 * MIB - 1, 2) == b"\7\3"


@pytest.mark.parametrize("kind", ["http", "hf", "gs", "s3 reads"])
def test_every_5xx_is_tried_again_and_is_then_an_outage(request, web, kind):
    remote = remote_of(kind, request)
    remote.put("a", b"1")
    faults = [509, 520, 522]
    web.intercept = lambda handler: faults and handler.answer(faults.pop())
    assert remote.at("a").read() == b"1" and not faults
    web.intercept = lambda handler: handler.answer(520)
    for ask in (Location.read, Location.is_file):
        with pytest.raises(OutageError, match="520"):
            ask(remote.at("a"))


@pytest.mark.parametrize("kind", ["http", "hf", "s3 reads"])
def test_the_timeout_holds_for_a_listing(request, web, kind):
    remote, ended = remote_of(kind, request), threading.Event()
    web.intercept = lambda handler: ended.wait(60)
    with pytest.raises(OutageError, match=r"(?i)timed out|timeout"):
        Location.of(remote.uri(), {**remote.options, "timeout": 0.05}).names()
    ended.set()


def test_a_profile_and_requester_pays(proxied, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
        f"endpoint_url={proxied.proxy.url}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxied.proxy.url)
    top = Location.of(proxied.uri(), {"profile": "lab", "requester_pays": True})
    (top / "a").write(b"1", expect=ABSENT)
    assert top.names() == ["a"] and (top / "a").is_file() and (top / "a").read() == b"1"
    assert {request.headers["x-amz-request-payer"] for request in proxied.proxy.requests} == {"requester"}
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert Location.of(proxied.uri("a")).read() == b"1"


@pytest.mark.parametrize("path", ["", "/model.safetensors", "/sub"])
def test_a_missing_revision_is_named(request, web, path):
    options = remote_of("hf", request).options
    web.intercept = lambda handler: handler.answer(404, **{"X-Error-Code": "RevisionNotFound"})
    with pytest.raises(MissingFileError, match="hf://owner/top: it has no revision v9"):
        loadstone.open(f"hf://owner/top@v9{path}", storage_options=options)


@pytest.mark.parametrize("first", [Location.names, lambda top: (top / "a").read()])
def test_a_copy_keeps_the_hubs_commit(request, web, first):
    remote = remote_of("hf", request)
    remote.put("a", b"1")
    first(top := remote.at())
    web.forget()
    copied = pickle.loads(pickle.dumps(top))
    assert copied.names() == ["a"] and (copied / "a").read() == b"1"
    assert all(COMMIT in path for path, _ in web.requests if "Signature" not in path)


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(MissingFileError, match="s3://absent: there is no such bucket"):
        Location.of("s3://absent/folder/file", s3.options).write(b"")


def test_a_hub_listing_is_whole_or_an_error(request, web):
    remote, later = remote_of("hf", request), [404]

    def paged(handler):
        if handler.path == "/next":
            return handler.answer(later[0], b'[{"type": "file", "path": "b", "size": 1, "oid": "2"}]')
        page = b'[{"type": "file", "path": "a", "size": 1, "oid": "1"}]'
        return "/tree/" in handler.path and handler.answer(200, page, Link=f'<{web.url}/next>; rel="next"')

    web.intercept = paged
    with pytest.raises(OutageError):
        remote.at().names()
    later[0] = 200
    assert remote.at().names() == ["a", "b"]


def test_a_server_without_ranges_sends_a_file_once(web):
    (web.root / "a").write_bytes(content := bytes(range(250)) * 2000)
    web.intercept = lambda handler: handler.file(web.root / "a", ranges=False)
    file = Location.of(f"{web.url}/a").pinned()
    for reader in (file, pickle.loads(pickle.dumps(file))):
        assert all(reader.read_range(at, 9) == content[at : at + 9] for at in range(0, 500_000, 49_999))
    assert web.sent == [len(content)]

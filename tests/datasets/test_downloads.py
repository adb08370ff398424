import gzip
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from loadstone import LoadstoneWarning, datasets
from loadstone.datasets.catalogue import entries
from loadstone.datasets.downloads import downloads_of
from loadstone.errors import DownloadError, FileError
from loadstone.io.cache import home
from tests.datasets.files import IMAGES, LABELS, generate, publish_at, put, sha256, snapshot
from tests.io.server import body, silence, status, trickle

PAGE = b"<!DOCTYPE html><html><title>Sorry. We have moved</title></html>"


def altered(packed):
    return gzip.compress(gzip.decompress(packed)[:-9] + bytes(9))


FAULTS = {
    "403": (lambda good: status(403), "answered 403", 1),
    "503": (lambda good: status(503), "answered 503 Service Unavailable (3 tries)", 3),
    "page": (lambda good: body(PAGE), 'web page (HTML) titled "Sorry. We have moved"', 1),
    "silence": (lambda good: silence, "sent nothing", 3),
    "stall": (lambda good: body(good, ranges=False, cut=900, stall=True), "sent nothing", 4),
    "trickle": (lambda good: trickle(b"HTTP/1.0 200 OK\r\n\r\n"), "timed out", None),
    "cut": (lambda good: body(good, ranges=False, cut=900), "cut off", 4),
    "cut with no length": (lambda good: body(good, length=False, cut=900), "cut off", 1),
    "hash": (lambda good: body(altered(good)), "wrong hash", 1),
    "huge": (lambda good: body(bytes(2 << 20)), "past the cap", 1),
    "endless": (lambda good: body(bytes(2 << 20), length=False), "more than the cap", 1),
}
CHILD = """
import sys
from loadstone import datasets
root, images, images_hash, labels, labels_hash = sys.argv[1:]
pair = datasets.File(images, sha256=images_hash), datasets.File(labels, sha256=labels_hash)
datasets.register("MNIST-like", splits={"train": pair})
print("ready", flush=True)
print(datasets.load("MNIST-like", root=root).images.sum())
"""


@pytest.fixture
def mnist(monkeypatch):
    return generate(monkeypatch, "mnist")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def loads_rightly(made, root, **options):
    return np.array_equal(datasets.load("mnist", root=root, **options).images, made.arrays[IMAGES])


def test_a_download_goes_under_the_root_once(tmp_path, server, mnist, monkeypatch, refusing_url):
    publish_at(
        monkeypatch, "mnist", mirrors=[refusing_url, mnist.serve(server), mnist.serve(server, "/later")]
    )
    assert loads_rightly(mnist, tmp_path) and loads_rightly(mnist, tmp_path)
    assert [path for path, _ in server.requests] == [f"/good/{IMAGES}", f"/good/{LABELS}"]
    assert names_in(tmp_path / "MNIST" / "raw") == [IMAGES, LABELS]


def test_unpacked_files_that_cannot_be_verified_are_passed_over(tmp_path, server, monkeypatch):
    kmnist = generate(monkeypatch, "kmnist", raw_hashes=False)
    raw = kmnist.write(tmp_path / "KMNIST" / "raw", packed=False, unpacked=True)
    zeros = kmnist.raw(IMAGES)[:16].ljust(len(kmnist.raw(IMAGES)), b"\0")
    put(raw / IMAGES.removesuffix(".gz"), zeros)
    loaded = datasets.load("kmnist", root=tmp_path, mirrors=[kmnist.serve(server)])
    assert np.array_equal(loaded.images, kmnist.arrays[IMAGES])


def test_mirrors_from_the_environment(tmp_path, server, mnist, monkeypatch):
    mnist.serve(server, "/data/MNIST/raw")
    monkeypatch.setenv("LOADSTONE_MIRRORS", f"{server.url}/absent, {server.url}/data/{{dataset}}/raw/")
    assert loads_rightly(mnist, tmp_path)


def test_every_published_file_has_a_source():
    for entry in entries().values():
        for file in entry.files():
            assert downloads_of(entry, file) and all(
                source.file.sha256 for source in downloads_of(entry, file)
            )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_mirror_is_named_and_the_next_is_used(tmp_path, server, mnist, monkeypatch, fault):
    answer, cause, tries = FAULTS[fault]
    bad = server.route(f"/bad/{IMAGES}", answer(mnist.packed[IMAGES]))
    with monkeypatch.context() as patch, pytest.raises(DownloadError) as caught:
        if fault in ("silence", "stall", "trickle"):
            patch.setenv("LOADSTONE_DOWNLOAD_TIMEOUT", "0.2")
            tries = None  # a busy machine may time out before the server has counted a request
        datasets.load("mnist", root=tmp_path, mirrors=[f"{server.url}/bad", f"{server.url}/absent"])
    lines = str(caught.value).splitlines()
    assert bad in lines[1] and (cause in lines[1] or (tries is None and "timed out" in lines[1]))
    assert "/absent/" in lines[2] and "404" in lines[2]
    assert str(tmp_path / "MNIST" / "raw") in lines[3] and sha256(mnist.packed[IMAGES]) in lines[4]
    assert tries in (None, len(server.ranges(f"/bad/{IMAGES}")))
    assert not list(tmp_path.rglob("*.gz")) and not list(home().rglob("*.idx"))
    mirrors = [f"{server.url}/bad"] * (tries is not None) + [mnist.serve(server)]
    assert loads_rightly(mnist, tmp_path, mirrors=mirrors)
    assert names_in(tmp_path / "MNIST" / "raw") == [IMAGES, LABELS]


def test_a_cut_transfer_resumes_for_as_long_as_it_gains(tmp_path, server, mnist):
    mirror = mnist.serve(server)
    server.route(f"/good/{IMAGES}", status(503), body(mnist.packed[IMAGES], cut=12_000))
    assert loads_rightly(mnist, tmp_path, mirrors=[mirror])
    assert server.ranges(f"/good/{IMAGES}") == [None, None, *(f"bytes={n * 12_000}-" for n in range(1, 5))]


@pytest.mark.parametrize("second", ["ignores ranges", "resumes elsewhere"])
def test_a_server_that_cannot_resume(tmp_path, server, mnist, second):
    mirror, good = mnist.serve(server), mnist.packed[IMAGES]
    wrong = [status(206, **{"Content-Range": "bytes 5-9/10"})] * (second == "resumes elsewhere")
    server.route(f"/good/{IMAGES}", body(good, cut=900), *wrong, body(good, ranges=False))
    assert loads_rightly(mnist, tmp_path, mirrors=[mirror])
    assert server.ranges(f"/good/{IMAGES}") == [None, "bytes=900-", *[None] * len(wrong)]


@pytest.mark.parametrize("left", ["junk", "too much", "all"])
def test_whatever_an_earlier_run_left(tmp_path, server, mnist, left):
    good = mnist.packed[IMAGES]
    content = {"junk": b"junk", "too much": good + b"junk", "all": good}[left]
    put(tmp_path / "MNIST" / "raw" / f".{sha256(good)[:16]}.partial", content)
    assert loads_rightly(mnist, tmp_path, mirrors=[mnist.serve(server)])
    assert server.ranges(f"/good/{IMAGES}") == [f"bytes={len(content)}-", *[None] * (left != "all")]


def test_a_recompressed_mirror_that_calls_it_an_encoding(tmp_path, server, mnist):
    mirror = mnist.serve(server)
    server.route(
        f"/good/{IMAGES}", body(gzip.compress(mnist.raw(IMAGES)), headers={"Content-Encoding": "gzip"})
    )
    assert loads_rightly(mnist, tmp_path, mirrors=[mirror])


@pytest.mark.parametrize("damage", [lambda good: good[:900], altered, lambda good: PAGE])
def test_a_damaged_file_is_set_aside_once_a_good_one_has_come(tmp_path, server, mnist, damage):
    raw = mnist.write(tmp_path / "MNIST" / "raw")
    damaged = put(raw / IMAGES, damage(mnist.packed[IMAGES])).read_bytes()
    with pytest.raises(DownloadError):
        datasets.load("mnist", root=tmp_path, mirrors=[server.url])
    assert (raw / IMAGES).read_bytes() == damaged
    with pytest.warns(LoadstoneWarning, match=f"now {IMAGES}.damaged"):
        assert loads_rightly(mnist, tmp_path, mirrors=[mnist.serve(server)])
    assert (raw / f"{IMAGES}.damaged").read_bytes() == damaged
    assert not server.ranges(f"/good/{LABELS}")


def test_a_root_that_cannot_be_written_says_why_a_download_was_needed(tmp_path, mnist):
    put(mnist.write(tmp_path) / IMAGES, PAGE)
    put(tmp_path / "MNIST", b"a file where the folder would go")
    with pytest.raises(FileError, match=r"(?s)could not download.*web page"):
        datasets.load("mnist", root=tmp_path)


def test_another_dataset_in_a_flat_root_is_left_alone(tmp_path, server, mnist, monkeypatch):
    before = snapshot(generate(monkeypatch, "fashion-mnist").write(tmp_path))
    assert loads_rightly(mnist, tmp_path, mirrors=[mnist.serve(server)])
    assert before.items() <= snapshot(tmp_path).items()


def test_each_zip_has_its_own_hash_and_is_fetched_once(tmp_path, server, monkeypatch):
    made = generate(monkeypatch, "emnist/letters", raw_hashes=False)
    first, second = made.zipped(), made.zipped("other")
    urls = server.route("/a/gzip.zip", body(second)), server.route("/b/emnist-gzip.zip", body(second))
    publish_at(monkeypatch, "emnist/letters", archives=dict(zip(urls, (first, second), strict=True)))
    for split in ("train", "test"):
        assert len(datasets.load("letters", split=split, root=tmp_path)) == 64
    assert names_in(tmp_path / "EMNIST" / "raw") == ["emnist-gzip.zip"] and len(server.requests) == 2
    put(tmp_path / "EMNIST" / "raw" / "emnist-gzip.zip", second[:999])
    with pytest.warns(LoadstoneWarning, match="zip is cut off"):
        assert len(datasets.load("letters", root=tmp_path, mirrors=[f"{server.url}/b"])) == 64


@pytest.fixture
def start_child(tmp_path, server, mnist):
    environment = {
        **os.environ,
        "LOADSTONE_MIRRORS": mnist.serve(server),
        "LOADSTONE_DOWNLOAD_TIMEOUT": "600",
    }
    hashes = [word for name in (IMAGES, LABELS) for word in (name, sha256(mnist.packed[name]))]
    children = []

    def start():
        command = [sys.executable, "-c", CHILD, tmp_path, *hashes]
        children.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


def test_a_killed_process_leaves_no_lock_and_its_transfer_is_continued(tmp_path, server, mnist, start_child):
    good = mnist.packed[IMAGES]
    server.route(f"/good/{IMAGES}", body(good, cut=20_000, stall=True), body(good))
    victim = start_child()
    while [path.stat().st_size for path in tmp_path.rglob("*.partial")] != [20_000]:
        assert victim.poll() is None
        time.sleep(0.02)
    victim.kill()
    victim.wait()
    assert not list(tmp_path.rglob("*.gz"))
    assert start_child().stdout.read().split() == ["ready", str(mnist.arrays[IMAGES].sum())]
    assert server.ranges(f"/good/{IMAGES}") == [None, "bytes=20000-"]


def test_eight_processes_share_one_transfer(server, mnist, start_child):
    all_started = threading.Event()

    def once_all_have_started(handler):
        all_started.wait()
        body(mnist.packed[IMAGES])(handler)

    server.route(f"/good/{IMAGES}", once_all_have_started)
    children = [start_child() for _ in range(8)]
    greetings = [child.stdout.readline() for child in children]
    all_started.set()
    assert greetings == ["ready\n"] * 8
    assert [child.stdout.read() for child in children] == [f"{mnist.arrays[IMAGES].sum()}\n"] * 8
    assert [path for path, _ in server.requests] == [f"/good/{IMAGES}", f"/good/{LABELS}"]

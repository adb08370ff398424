"""Layouts under a root, verification, and the cache."""

import gzip
import json
import lzma
import os
from pathlib import Path

import numpy as np
import platformdirs
import pytest

from loadstone import LoadstoneWarning, datasets
from loadstone.datasets import cache, hashes
from loadstone.datasets import copies as places
from loadstone.datasets.catalogue import entries
from loadstone.errors import FormatError, MismatchError, MissingFileError, UsageError
from loadstone.io.cache import home
from tests.datasets.files import IMAGES, LABELS, generate, put, snapshot


@pytest.fixture
def fashion(monkeypatch):
    return generate(monkeypatch, "fashion-mnist")


def load(root, name="fashion-mnist", **options):
    return datasets.load(name, root=root, download=False, **options)


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def cached_copies():
    return list(home().rglob("*.idx"))


@pytest.mark.parametrize(
    "folder", ["", "FashionMNIST/raw", "FashionMNIST", "fashion_mnist", "fashion", "raw"]
)
@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (lambda name: name, lambda raw: gzip.compress(raw, 1, mtime=0)),
        (lambda name: name, lambda raw: gzip.compress(raw, 9, mtime=5)),
        (lambda name: name, bytes),
        (lambda name: name[:-3], bytes),
        (lambda name: name[:-3].replace("-idx", ".idx"), bytes),
        (lambda name: f"{name[:-3]}/{name[:-3]}", bytes),
        (lambda name: name[:-3].upper() + ".XZ", lambda raw: lzma.compress(raw, preset=0)),
    ],
    ids=["published", "recompressed", "unpacked by a browser", "unpacked", "dotted", "nested", "xz"],
)
def test_one_split_is_used_in_place_and_unchanged(tmp_path, fashion, folder, rename, pack):
    for name in (IMAGES, LABELS):
        put(tmp_path / folder / rename(name), pack(fashion.raw(name)))
    before = snapshot(tmp_path)
    dataset = datasets.load("fashion-mnist", root=tmp_path)
    assert np.array_equal(dataset.images, fashion.arrays[IMAGES])
    assert np.array_equal(dataset.labels, fashion.arrays[LABELS]) and dataset.labels.dtype == np.int64
    assert snapshot(tmp_path) == before


def test_the_default_root(fashion, monkeypatch):
    fashion.write(Path(os.environ["LOADSTONE_HOME"], "FashionMNIST", "raw"))
    assert len(load(None)) == 64
    monkeypatch.delenv("LOADSTONE_HOME")
    assert home() == platformdirs.user_cache_path("loadstone", False)


def test_missing_files_are_listed_with_their_place(tmp_path, fashion):
    with pytest.raises(MissingFileError) as caught:
        load(tmp_path / "new")
    for part in (
        tmp_path / "new" / "FashionMNIST" / "raw",
        IMAGES,
        entries()["fashion-mnist"].files()[1].sha256,
    ):
        assert str(part) in str(caught.value)
    assert not (tmp_path / "new").exists()
    with pytest.raises(UsageError, match="this is a file"):
        load(put(tmp_path / IMAGES, b""))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_one_changed_bit_is_caught_and_never_cached(tmp_path, fashion, pack):
    put(fashion.write(tmp_path) / IMAGES, pack(flipped(fashion.raw(IMAGES))))
    assert load(tmp_path, verify=False).images[-1, -1, -1] == fashion.arrays[IMAGES][-1, -1, -1] ^ 1
    assert not cached_copies()
    with pytest.raises(MismatchError, match=f"{IMAGES}: wrong hash"):
        load(tmp_path)
    assert [path.read_bytes() for path in cached_copies()] == [fashion.raw(LABELS)]


def test_a_good_copy_wins_over_a_cut_one_beside_it(tmp_path, fashion):
    put(fashion.write(tmp_path) / IMAGES[:-3], fashion.raw(IMAGES)[:100])
    assert np.array_equal(load(tmp_path).images, fashion.arrays[IMAGES])
    (tmp_path / IMAGES).unlink()
    with pytest.raises(FormatError, match="cut off"):
        load(tmp_path)


def test_a_second_load_maps_and_hashes_nothing(tmp_path, fashion, monkeypatch):
    load(fashion.write(tmp_path)).images[:] = 0
    monkeypatch.setattr(hashes, "hashlib", None)
    monkeypatch.setattr(places.Copy, "open", None)
    again = load(tmp_path)
    assert np.array_equal(again.images, fashion.arrays[IMAGES])
    assert again.images.flags.writeable and not again.images.flags.owndata


def test_a_changed_source_is_verified_again(tmp_path, fashion):
    load(fashion.write(tmp_path, packed=False, unpacked=True))
    os.utime(put(tmp_path / IMAGES[:-3], flipped(fashion.raw(IMAGES))), (1e9, 1e9))
    with pytest.raises(MismatchError):
        load(tmp_path)


def test_the_cache_does_not_vouch_for_another_root(tmp_path, fashion):
    load(fashion.write(tmp_path / "a"))
    load(fashion.write(tmp_path / "b"))
    assert len(cached_copies()) == 2
    put(fashion.write(tmp_path / "c") / IMAGES, gzip.compress(flipped(fashion.raw(IMAGES))))
    with pytest.raises(MismatchError):
        load(tmp_path / "c")


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [(".idx", flipped), (".idx", lambda _: b""), (".json", lambda _: b"{"), (".json", lambda _: b"[1]")],
)
def test_a_damaged_cache_is_rebuilt(tmp_path, fashion, suffix, damage):
    load(fashion.write(tmp_path))
    for path in list(home().rglob(f"*{suffix}")):
        os.utime(put(path, damage(path.read_bytes())), (1e9, 1e9))
    assert np.array_equal(load(tmp_path).images, fashion.arrays[IMAGES])


def test_a_version_1_stamp_is_read(tmp_path, fashion):
    file, source = entries()["fashion-mnist"].files()[1], put(tmp_path / LABELS, b"not opened")
    copy = put(home() / "verified-v1" / f"{file.sha256[:32]}.idx", fashion.raw(LABELS))
    stamp = {
        "raw_sha256": file.raw_sha256,
        "copy": [72, 10**18],
        "sources": {str(source.resolve()): [10, 10**18]},
    }
    copy.with_suffix(".json").write_text(json.dumps(stamp))
    for path in (source, copy):
        os.utime(path, ns=(10**18, 10**18))
    assert np.array_equal(cache.lookup(places.Copy(source), file), fashion.arrays[LABELS])


def test_an_unusable_cache_costs_only_time(tmp_path, fashion, monkeypatch):
    monkeypatch.setenv("LOADSTONE_HOME", str(put(tmp_path / "file", b"") / "home"))
    with pytest.warns(LoadstoneWarning, match="verifies at every load"):
        assert np.array_equal(load(fashion.write(tmp_path)).images, fashion.arrays[IMAGES])


def test_an_unpacked_file_with_no_known_hash_is_refused_until_its_source_was_seen(tmp_path, monkeypatch):
    kmnist = generate(monkeypatch, "kmnist", raw_hashes=False)
    root = kmnist.write(tmp_path / "unpacked", packed=False, unpacked=True)
    with pytest.raises(MismatchError, match=r"(?s)only its shape could be checked.*verify=False"):
        load(root, "kmnist")
    assert np.array_equal(load(root, "kmnist", verify=False).images, kmnist.arrays[IMAGES])
    assert not cached_copies()
    load(kmnist.write(tmp_path / "both", unpacked=True), "kmnist")
    assert np.array_equal(load(root, "kmnist").images, kmnist.arrays[IMAGES])


def test_with_no_known_raw_hash_other_content_is_still_refused(tmp_path, monkeypatch, fashion):
    kmnist = generate(monkeypatch, "kmnist", raw_hashes=False)
    with pytest.raises(MismatchError, match="this is fashion-mnist's"):
        load(fashion.write(tmp_path / "a", packed=False, unpacked=True), "kmnist")
    older = flipped(kmnist.raw(IMAGES))
    put(kmnist.write(tmp_path / "b") / IMAGES, gzip.compress(older))
    put(tmp_path / "b" / IMAGES[:-3], older)
    with pytest.raises(MismatchError, match="another release"):
        load(tmp_path / "b", "kmnist")

import json
import shutil

import numpy as np
import pytest

from loadstone import datasets, read_idx
from loadstone.datasets.catalogue import entries, owners
from loadstone.errors import MismatchError
from tests.datasets.files import LABELS, debian, idx_bytes, put, sha256
from tests.support import shared


@pytest.fixture(scope="module")
def facts():
    return json.loads(shared("data/idx/facts.json").read_text())


def test_every_real_file_has_its_facts_and_is_in_the_catalogue(facts):
    described = {name: fact for name, fact in facts.items() if "shape" in fact}
    assert len(described) == 15
    for name, fact in described.items():
        folder, base = name.split("/")
        array = read_idx(debian() / base if folder.startswith("debian") else shared(f"data/idx/{name}"))
        assert (list(array.shape), array.dtype.name) == (fact["shape"], fact["dtype"])
        assert sha256(idx_bytes(array)) == fact["raw_sha256"]
        if "first_row" in fact:
            assert array[0].tolist() == fact["first_row"] and array.max(axis=0).tolist() == fact["col_max"]
        if base != "qmnist-test-labels-idx1-ubyte.gz":  # a variant that nothing loads
            ((_, file),) = owners(fact["raw_sha256"])
            assert (file.name, file.shape) == (base, array.shape)
            assert (file.sha256 == fact["sha256"]) == fact["matches_torchvision_md5"]


@pytest.mark.parametrize(
    ("name", "split", "prefix"),
    [
        ("fashion-mnist", "train", "debian:dataset-fashion-mnist/train"),
        ("fashion-mnist", "test", "debian:dataset-fashion-mnist/t10k"),
        ("mnist", "test", "mnist/t10k"),
    ],
)
def test_real_splits_load_in_place(facts, name, split, prefix):
    root = shared("data/idx") if name == "mnist" else debian()
    images, labels = facts[f"{prefix}-images-idx3-ubyte.gz"], facts[f"{prefix}-labels-idx1-ubyte.gz"]
    for _ in ("from the source", "from the cache"):
        dataset = datasets.load(name, split=split, root=root, download=False)
        assert dataset.images.sum() == images["pixel_sum"]
        assert dataset[0]["image"].sum() == images["first_image_sum"]
        assert dataset.labels[:10].tolist() == labels["first10"]
        assert dataset.class_counts() == list(labels["histogram"].values())


@pytest.mark.parametrize("download", [False, True])
def test_mnist_labels_beside_fashion_images_are_an_error(tmp_path, download):
    shutil.copy(debian() / "t10k-images-idx3-ubyte.gz", tmp_path)
    shutil.copy(shared("data/idx/mnist/t10k-labels-idx1-ubyte.gz"), tmp_path)
    with pytest.raises(MismatchError, match="this is mnist's t10k-labels"):
        datasets.load("fashion-mnist", split="test", root=tmp_path, download=download)
    assert datasets.load("fashion-mnist", split="test", root=tmp_path, verify=False).labels[0] == 7


def test_training_labels_under_the_test_name_are_an_error(tmp_path):
    shutil.copy(debian() / "t10k-images-idx3-ubyte.gz", tmp_path)
    shutil.copy(debian() / LABELS, tmp_path / "t10k-labels-idx1-ubyte.gz")
    with pytest.raises(MismatchError, match=r"shape \(60000,\)"):
        datasets.load("fashion-mnist", split="test", root=tmp_path, download=False)
    with pytest.raises(MismatchError, match=r"10,000 images.*60,000 labels"):
        datasets.load("fashion-mnist", split="test", root=tmp_path, download=False, verify=False)


def beside_blank_images(folder, labels, images_name):
    shutil.copy(labels, folder)
    put(folder / images_name, idx_bytes(np.zeros((len(read_idx(labels)), 1, 1), np.uint8)))


def test_real_qmnist_labels_by_split_and_column(tmp_path, facts):
    beside_blank_images(
        tmp_path, shared("data/idx/qmnist/qmnist-test-labels-idx2-int.gz"), "qmnist-test-images-idx3-ubyte"
    )
    beside_blank_images(
        tmp_path, shared("data/idx/qmnist/xnist-labels-idx2-int.xz"), "xnist-images-idx3-ubyte"
    )
    whole, first, rest, nist = (
        datasets.load("QMNIST", split=split, root=tmp_path, download=False, verify=False)
        for split in ("test", "test10k", "test50k", "nist")
    )
    assert [len(each) for each in (whole, first, rest, nist)] == [60_000, 10_000, 50_000, 402_953]
    assert np.array_equal(first.labels, read_idx(shared("data/idx/mnist/t10k-labels-idx1-ubyte.gz")))
    assert np.array_equal(rest.annotations["writer"], whole.annotations["writer"][10_000:])
    assert {name: column[0] for name, column in whole.annotations.items()} == {
        "digit": 7,
        "hsf_series": 4,
        "writer": 2578,
        "writer_index": 69,
        "class_code": 37,
        "nist_index": 279260,
        "duplicate_of": 0,
        "unused": 0,
    }
    assert np.flatnonzero(nist.annotations["duplicate_of"]).tolist() == [95988, 158235, 223125]


def test_real_letters_are_named_rightly(tmp_path):
    labels = shared("data/idx/emnist/emnist-letters-train-labels-idx1-ubyte.gz")
    beside_blank_images(tmp_path, labels, "emnist-letters-train-images-idx3-ubyte")
    for common in (False, True):
        letters = datasets.load("letters", root=tmp_path, download=False, verify=False, common_labels=common)
        assert "".join(letters.classes[label] for label in letters.labels[:10]) == "WGPOWQMKVX"


def test_emnist_classes_and_hashes_are_the_published_ones():
    members = [
        line.split("\t") for line in shared("data/idx/emnist-members.tsv").read_text().splitlines()[1:]
    ]
    sets = {name.removeprefix("emnist/"): entry for name, entry in entries().items() if "emnist/" in name}
    assert {file.name: file.sha256 for entry in sets.values() for file in entry.files()} == {
        row[0]: row[1] for row in members
    }
    for name, entry in sets.items():
        rows = [
            line.split()
            for line in shared(f"data/idx/emnist/emnist-{name}-mapping.txt").read_text().splitlines()
        ]
        assert dict(enumerate(entry.classes, entry.first_label)) == {
            int(row[0]): chr(int(row[1])) for row in rows
        }

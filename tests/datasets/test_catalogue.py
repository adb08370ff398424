"""Names, EMNIST's conventions, datasets of one's own, and the samples that a dataset gives."""

import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms import functional

from loadstone import Loader, datasets, write_idx
from loadstone.datasets.catalogue import entries, find_entry
from loadstone.errors import FormatError, MismatchError, UsageError
from loadstone.loading import Sampler
from tests.datasets.files import generate, idx_bytes, put, sha256, snapshot

SETS = {"byclass": 62, "bymerge": 47, "balanced": 47, "letters": 26, "digits": 10, "mnist": 10}
PIXELS = (np.arange(6 * 64) % 256).astype(np.uint8).reshape(6, 8, 8)
NUMBERS = np.array([2, 0, 1, 2, 2, 0], np.uint8)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("mnist", ["MNIST"]),
        ("fashion-mnist", ["FashionMNIST", "fashion_mnist", "Fashion MNIST"]),
        ("kmnist", ["Kuzushiji-MNIST"]),
        ("emnist/bymerge", ["By_Merge", "bymerge", "EMNIST/By_Merge", "emnist-bymerge"]),
        ("emnist/mnist", ["EMNIST/MNIST"]),
    ],
)
def test_names_in_any_spelling(name, spellings):
    assert {find_entry(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("name", "options", "hint"),
    [
        ("emnist", {}, "several sets.*emnist/letters"),
        ("fasion-mnist", {}, "Did you mean fashion-mnist"),
        ("qmnist", {"split": "val"}, "train, test, nist, test10k, test50k"),
        ("kmnist", {"common_labels": True}, "not among"),
        ("mnist", {"mirrors": ["/some/folder"]}, "not an http"),
    ],
)
def test_unusable_arguments(name, options, hint):
    with pytest.raises(UsageError, match=hint):
        datasets.load(name, download=False, **options)


@pytest.mark.parametrize("name", SETS)
def test_each_emnist_set_is_read_from_the_zip(tmp_path, monkeypatch, name):
    made = generate(monkeypatch, f"emnist/{name}", raw_hashes=False)
    put(tmp_path / "EMNIST" / "raw" / "gzip.zip", made.zipped())
    before = snapshot(tmp_path)
    upright, stored, common = (
        datasets.load(f"emnist/{name}", split="test", root=tmp_path, download=False, **options)
        for options in ({}, {"upright": False}, {"common_labels": True})
    )
    images = made.arrays[f"emnist-{name}-test-images-idx3-ubyte.gz"]
    assert np.array_equal(stored.images, images)
    assert np.array_equal(upright.images, images.transpose(0, 2, 1))
    assert len(upright.classes) == SETS[name] and set(upright.labels) == set(range(SETS[name]))
    assert len(common.classes) == 62
    assert [common.classes[at] for at in common.labels] == [upright.classes[at] for at in upright.labels]
    assert common.labels.max() == {62: 61, 47: 55, 26: 35, 10: 9}[SETS[name]]
    for view in (upright, upright.normalized(std=1 / 255)):
        batch = next(iter(Loader(view, batch_size=3)))["image"]
        assert batch.flags.c_contiguous and np.allclose(batch.squeeze(), upright.images[:3])
    assert snapshot(tmp_path) == before


def test_emnist_from_the_other_zip_an_unzipped_folder_and_a_cut_zip(tmp_path, monkeypatch):
    made = generate(monkeypatch, "emnist/digits")
    put(tmp_path / "a" / "emnist-gzip.zip", made.zipped("any/folder"))
    made.write(tmp_path / "b" / "gzip")
    for root in "ab":
        assert len(datasets.load("digits", root=tmp_path / root, download=False)) == 64
    put(tmp_path / "c" / "gzip.zip", made.zipped()[:5000])
    with pytest.raises(FormatError, match="zip is cut off"):
        datasets.load("digits", root=tmp_path / "c", download=False)


@pytest.fixture
def open_pair(tmp_path):
    def open_(images=PIXELS, labels=NUMBERS, **options):
        write_idx(tmp_path / "x.gz", images)
        write_idx(tmp_path / "y", labels)
        return datasets.open_idx(tmp_path / "x.gz", tmp_path / "y", **options)

    return open_


def test_any_pair_of_files(open_pair):
    dataset = open_pair()
    assert dataset.classes == ("0", "1", "2") and dataset.class_counts() == [2, 1, 3]
    assert type(dataset[-1]["label"]) is int and dataset[1:3]["label"].tolist() == [0, 1]
    dataset[0]["image"][:] = 0
    assert np.array_equal(dataset.images, PIXELS)
    for labels in (NUMBERS / 2, np.eye(6, dtype=np.uint8), NUMBERS.astype(np.int8) - 1):
        other = open_pair(labels=labels)
        assert np.array_equal(other.labels, labels) and other.classes == ()


def test_pairs_that_do_not_fit(open_pair):
    with pytest.raises(MismatchError, match="swapped"):
        open_pair(NUMBERS, PIXELS)
    with pytest.raises(MismatchError, match=r"6 images.*5 labels"):
        open_pair(labels=NUMBERS[:5])
    with pytest.raises(MismatchError, match="row 0 has the label 2"):
        open_pair(classes=["a", "b"])


def test_a_registered_dataset_is_verified_like_ours(tmp_path, monkeypatch):
    monkeypatch.setitem(entries(), "my/shapes", entries()["mnist"])
    del entries()["my/shapes"]  # monkeypatch still removes it afterwards
    contents = {"x.idx": idx_bytes(PIXELS), "y.idx": idx_bytes(NUMBERS)}
    pair = tuple(datasets.File(name, sha256=sha256(content).upper()) for name, content in contents.items())
    for _ in ("a notebook cell", "runs twice"):
        datasets.register("my/shapes", splits={"train": pair}, classes=["dot", "line", "ring"])
    for name, content in contents.items():
        put(tmp_path / name, content)
    assert datasets.load("My_Shapes", root=tmp_path).classes[2] == "ring"
    put(tmp_path / "changed" / "x.idx", idx_bytes(PIXELS[::-1]))
    with pytest.raises(MismatchError, match="wrong hash"):
        datasets.load("my/shapes", root=tmp_path / "changed", download=False)
    for name in ("Fashion_MNIST", "../up"):
        with pytest.raises(UsageError):
            datasets.register(name, splits={"train": pair})
    for name, digest in (("../x", "0" * 64), ("x", "abc"), ("x", None)):
        with pytest.raises(UsageError):
            datasets.File(name, sha256=digest)


def test_normalised_batches_equal_torchvision_bit_for_bit(open_pair):
    view = open_pair().normalized(mean=(0.1307,), std=0.3081)
    expected = torch.stack(
        [functional.normalize(functional.to_tensor(each), 0.1307, 0.3081) for each in PIXELS]
    )
    (batch,) = Loader(view, batch_size=6, framework="torch")
    assert torch.equal(batch["image"], expected) and batch["image"].dtype == torch.float32
    assert batch["label"].dtype == torch.int64 and np.array_equal(view[4]["image"], expected[4])
    for options in ({"std": 0}, {"mean": (0.5, 0.5, 0.5)}, {"mean": None}):
        with pytest.raises(UsageError):
            open_pair().normalized(**options)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_dataloader_gives_the_loaders_batches(tmp_path, monkeypatch, workers):
    root = generate(monkeypatch, "mnist").write(tmp_path)
    view = pickle.loads(pickle.dumps(datasets.load("mnist", root=root).normalized(mean=0.5, std=0.5)))
    options = {"shuffle": True, "seed": 3, "rank": 1, "world_size": 3}
    theirs = torch.utils.data.DataLoader(view, 5, sampler=Sampler(view, **options), num_workers=workers)
    ours = Loader(view, batch_size=5, framework="torch", **options)
    assert len(ours) == len(theirs)
    for _ in range(2):
        torch.testing.assert_close(list(theirs), list(ours), rtol=0, atol=0)


def test_a_state_from_another_split_of_the_same_size_is_refused(tmp_path, monkeypatch):
    made = generate(monkeypatch, "mnist")
    train, moved, test = (
        Loader(datasets.load("mnist", root=made.write(tmp_path / folder), split=split), batch_size=4)
        for folder, split in (("a", "train"), ("b", "train"), ("a", "test"))
    )
    moved.load_state_dict(train.state_dict())
    with pytest.raises(MismatchError, match="other data"):
        test.load_state_dict(train.state_dict())

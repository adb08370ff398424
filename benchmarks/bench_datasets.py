"""An epoch of Fashion-MNIST and a second load, beside torchvision. Needs Debian's dataset-fashion-mnist."""

import gzip
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
import torchvision
from torchvision import transforms

import loadstone
from benchmarks.harness import Row, race
from loadstone.interop.torchvision import FashionMNIST

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
MEAN, STD, BATCH = 0.286, 0.353, 128


def torchvision_layout(root: Path) -> Path:
    raw = root / "FashionMNIST" / "raw"
    shutil.copytree(DEBIAN, raw)
    for packed in list(raw.glob("*.gz")):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return root


def drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def rows(scratch: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    root = torchvision_layout(scratch / "data")

    def load() -> loadstone.datasets.Dataset:
        return loadstone.datasets.load("fashion-mnist", root=root, download=False)

    dataset = load()
    loader = loadstone.Loader(
        dataset.normalized(mean=MEAN, std=STD), batch_size=BATCH, shuffle=True, framework="torch"
    )
    normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    theirs = torch.utils.data.DataLoader(
        torchvision.datasets.FashionMNIST(root, transform=normalise), batch_size=BATCH, shuffle=True
    )

    def index_only() -> None:
        order = np.random.default_rng(0).permutation(len(dataset))
        drain(dataset.images[order[at : at + BATCH]] for at in range(0, len(order), BATCH))

    ours, peer, floor = race(lambda: drain(loader), lambda: drain(theirs), index_only, rounds=3)
    work = "Fashion-MNIST: a shuffled, normalised epoch as torch batches of 128"
    yield Row(work, ours, peer_name="torchvision's DataLoader", peer=peer, floor=floor, speedup_target=80)

    def load_afresh() -> object:
        shutil.rmtree(scratch / "home")
        return load()

    ours, drop_in, peer = race(
        load, lambda: FashionMNIST(root), lambda: torchvision.datasets.FashionMNIST(root)
    )
    constructor = "torchvision's constructor"
    yield Row("Fashion-MNIST: a second `load`", ours, peer_name=constructor, peer=peer, speedup_target=1)
    yield Row("Fashion-MNIST: the drop-in class, a second time", drop_in, peer_name=constructor, peer=peer)
    yield Row("Fashion-MNIST: a first `load`, which unpacks and verifies", *race(load_afresh, rounds=3))

import shutil

from loadstone import datasets
from tests.datasets.files import debian


def prepare(folder):
    shutil.copytree(debian(), folder / "data" / "FashionMNIST" / "raw")
    # If these files did not verify, the page would download. Fail here instead.
    for split in ("train", "test"):
        datasets.load("fashion-mnist", split=split, root=folder / "data", download=False)

"""The MNIST family with torchvision's arguments, items and attributes, from verified files."""

import os
import string
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from loadstone.datasets import File, write_idx
from loadstone.datasets.catalogue import Archive, Entry, Split, entries
from loadstone.datasets.copies import download_folder, resolve_root, unpacked_name
from loadstone.datasets.downloads import with_mirrors
from loadstone.datasets.search import Found, find_or_download
from loadstone.datasets.splits import stored_split
from loadstone.errors import DownloadError, FormatError, LoadstoneError, MissingFileError, UsageError, warn
from loadstone.extras import require
from loadstone.io.atomic import StrPath
from loadstone.tensors.frameworks import to_torch

__all__ = ["EMNIST", "KMNIST", "MNIST", "QMNIST", "FashionMNIST"]

_TorchDataset: Any = require("torch.utils.data", "loadstone.interop.torchvision").Dataset
Transform = Callable[[Any], Any]

_DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_CLASSES = [f"{digit} - {word}" for digit, word in enumerate(_DIGIT_WORDS)]


# Code written for torchvision catches RuntimeError for both.
class _NotFoundError(MissingFileError, RuntimeError):
    pass


class _FailedDownloadError(DownloadError, RuntimeError):
    pass


def _resources(name: str, split: str | None = None, prefix: str = "") -> list[tuple[str, str | None]]:
    return [(prefix + file.name, file.md5) for file in entries()[name].files(split)]


def _classes(name: str) -> list[str]:
    return list(entries()[name].classes or ())


def _choice(argument: str, value: object, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise UsageError(
            f"Unknown value {value!r} for argument {argument}. Pick one of {', '.join(allowed)}."
        )
    return value


def _renamed(old: str, new: str) -> Any:
    def read(self: object) -> Any:
        warnings.warn(f"{old} has been renamed {new}", stacklevel=2)
        return getattr(self, new)

    return property(read)


def _with_resources(split: Split, resources: Iterable[tuple[str, str | None]]) -> Split:
    """`split` with the names and md5 sums that a subclass has put in place of the catalogue's."""
    files = []
    for file, (address, md5) in zip(split.files, resources, strict=True):
        name = address.rpartition("/")[2]
        files.append(replace(file, name=name) if md5 in (None, file.md5) else File(name, md5=md5))
    return replace(split, images=files[0], labels=files[1])


class MNIST(_TorchDataset):  # type: ignore[misc]
    """torchvision's MNIST, from verified files.

    `root`, `train`, `transform`, `target_transform` and `download` are as in torchvision. `verify=False`
    accepts files whose content is not the published one. Raises a `LoadstoneError` that is also a
    `RuntimeError` if the dataset is missing or its download fails.
    """

    _name = "mnist"
    mirrors: ClassVar[Any] = list(entries()[_name].mirrors)
    resources: ClassVar[Any] = _resources(_name)
    classes = _DIGIT_CLASSES
    training_file = "training.pt"
    test_file = "test.pt"

    train_labels = _renamed("train_labels", "targets")
    test_labels = _renamed("test_labels", "targets")
    train_data = _renamed("train_data", "data")
    test_data = _renamed("test_data", "data")

    def __init__(
        self,
        root: StrPath,
        train: bool = True,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        download: bool = False,
        *,
        verify: bool = True,
    ) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.train = train
        self.transform = transform
        self.target_transform = target_transform
        self.transforms = (
            _PairTransform(transform, target_transform) if transform or target_transform else None
        )
        self._verify = verify
        if self._has_legacy_files():
            self.data, self.targets = self._load_legacy_data()
            return
        if download:
            self.download()
        self.data, self.targets = self._load_data()

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, target = Image.fromarray(self.data[index].numpy()), self._target(index)
        return _PairTransform(self.transform, self.target_transform)(image, target)

    def __repr__(self) -> str:
        lines = [f"Number of datapoints: {len(self)}", f"Root location: {self.root}"]
        lines += self.extra_repr().splitlines()
        if self.transforms is not None:
            lines.append(repr(self.transforms))
        return "\n    ".join([f"Dataset {type(self).__name__}", *lines])

    def extra_repr(self) -> str:
        return f"Split: {'Train' if self.train else 'Test'}"

    @property
    def raw_folder(self) -> str:
        return os.path.join(self.root, type(self).__name__, "raw")

    @property
    def processed_folder(self) -> str:
        return os.path.join(self.root, type(self).__name__, "processed")

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def images_file(self) -> str:
        return os.path.join(self.raw_folder, unpacked_name(self._entry().splits[self._split].images.name))

    @property
    def labels_file(self) -> str:
        return os.path.join(self.raw_folder, unpacked_name(self._entry().splits[self._split].labels.name))

    def download(self) -> None:
        """Fetch what is missing or damaged. New files are unpacked too, so that torchvision can read them."""
        root, entry = self._location()
        folder = download_folder(root, entry)
        before = set(folder.glob("[!.]*"))
        ready: dict[File, Found] = {}
        for split in (self._split, *self._companion_splits()):
            files = entry.files(split)
            try:
                found = find_or_download(root, entry, files, download=True, verify=self._verify)
            except LoadstoneError as error:
                if ready:
                    warn(f"The {self._split} split is ready, but the {split} split is not. {error}")
                    continue
                if isinstance(error, DownloadError):
                    raise _FailedDownloadError(str(error)) from error
                raise
            ready.update(zip(files, found, strict=True))
        if set(folder.glob("[!.]*")) != before:
            for file, each in ready.items():
                if not (unpacked := folder / unpacked_name(file.name)).exists():
                    write_idx(unpacked, each.array)

    def _companion_splits(self) -> list[str]:
        # Scripts often pass download=True for one split only, and then open the other.
        return ["test" if self.train else "train"]

    @property
    def _split(self) -> str:
        return "train" if self.train else "test"

    def _target(self, index: int) -> Any:
        return int(self.targets[index])

    def _entry(self) -> Entry:
        """The catalogue's entry, changed as the class attributes have been."""
        entry = entries()[self._name]
        if len(self.resources) != 4:
            raise UsageError(
                "resources must list the train images and labels, then the test images and labels."
            )
        ordered = sorted(self.resources, key=lambda pair: ("train" not in pair[0], "label" in pair[0]))
        pairs = {"train": ordered[:2], "test": ordered[2:]}
        splits = {name: _with_resources(entry.splits[name], pair) for name, pair in pairs.items()}
        changed = list(self.mirrors) != list(entry.mirrors)
        return with_mirrors(replace(entry, splits=splits), self.mirrors if changed else None)

    def _location(self) -> tuple[Path, Entry]:
        """The root, and an entry that looks in `raw_folder` and also in the base class's folder."""
        entry, raw = self._entry(), Path(self.raw_folder)
        root, folder = (raw.parent.parent, raw.parent.name) if raw.name == "raw" else (raw, entry.folder)
        mirrors = [mirror.replace("{dataset}", entry.folder) for mirror in entry.mirrors]
        aliases = [*entry.aliases, entry.folder]
        return resolve_root(root), replace(entry, folder=folder, aliases=aliases, mirrors=mirrors)

    def _load_data(self) -> tuple[Any, Any]:
        root, entry = self._location()
        try:
            images, labels, _ = stored_split(entry, self._split, root, download=False, verify=self._verify)
        except MissingFileError as error:
            raise _NotFoundError(f"Dataset not found. {error}") from error
        if images.ndim != 3 or images.dtype != "uint8" or labels.ndim != (2 if entry.columns else 1):
            raise FormatError(
                f"{root}: the files hold {images.dtype} images of shape {images.shape} and labels of shape "
                f"{labels.shape}, which {type(self).__name__} cannot use. Try loadstone.datasets.open_idx()."
            )
        return to_torch(images), to_torch(labels).long()

    def _has_legacy_files(self) -> bool:
        return all(
            Path(self.processed_folder, name).is_file() for name in (self.training_file, self.test_file)
        )

    def _load_legacy_data(self) -> tuple[Any, Any]:
        from loadstone.checkpoints.load import load

        path = Path(self.processed_folder, self.training_file if self.train else self.test_file)
        pair = load(path, framework="torch", strict=True)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise FormatError(f"{path}: it does not hold images and labels. Remove it, to use the raw files.")
        return pair[0], pair[1]


class FashionMNIST(MNIST):
    """torchvision's FashionMNIST."""

    _name = "fashion-mnist"
    mirrors: ClassVar[Any] = list(entries()[_name].mirrors)
    resources = _resources(_name)
    classes = _classes(_name)


class KMNIST(MNIST):
    """torchvision's KMNIST."""

    _name = "kmnist"
    mirrors: ClassVar[Any] = list(entries()[_name].mirrors)
    resources = _resources(_name)
    classes = _classes(_name)


class EMNIST(MNIST):
    """torchvision's EMNIST: `split` names the set, images are transposed, and letters run from 1 to 26.

    `root` and `kwargs` are the arguments of `MNIST`, and it raises as that does.
    """

    splits = tuple(name.removeprefix("emnist/") for name in entries() if name.startswith("emnist/"))
    classes_split_dict: ClassVar[dict[str, list[str]]] = {
        **{name: _classes(f"emnist/{name}") for name in splits},
        "letters": ["N/A", *string.ascii_lowercase],
    }
    url = entries()["emnist/letters"].archives[0].url
    md5 = entries()["emnist/letters"].archives[0].md5

    def __init__(self, root: StrPath, split: str, **kwargs: Any) -> None:
        self.split = _choice("split", split, self.splits)
        self.training_file, self.test_file = f"training_{split}.pt", f"test_{split}.pt"
        self.classes = self.classes_split_dict[split]
        super().__init__(root, **kwargs)

    def _entry(self) -> Entry:
        entry = entries()[f"emnist/{self.split}"]
        if (self.url, self.md5) == (entry.archives[0].url, entry.archives[0].md5):
            return with_mirrors(entry, None)
        return replace(entry, archives=[Archive(url=self.url, md5=self.md5 or entry.archives[0].md5)])


class QMNIST(MNIST):
    """torchvision's QMNIST. With `compat=False`, a target is all eight label columns.

    `what` names the split, in place of `train`. `root` and `kwargs` are the arguments of `MNIST`, and it
    raises as that does.
    """

    subsets: ClassVar[dict[str, str]] = {
        "train": "train",
        "test": "test",
        "test10k": "test",
        "test50k": "test",
        "nist": "nist",
    }
    resources: ClassVar[Any] = {
        name: _resources("qmnist", name, entries()["qmnist"].mirrors[0]) for name in ("train", "test", "nist")
    }

    def __init__(
        self, root: StrPath, what: str | None = None, compat: bool = True, train: bool = True, **kwargs: Any
    ) -> None:
        self.what = _choice("what", ("train" if train else "test") if what is None else what, self.subsets)
        self.compat = compat
        self.data_file = self.training_file = self.test_file = f"{self.what}.pt"
        super().__init__(root, train, **kwargs)

    def extra_repr(self) -> str:
        return f"Split: {self.what}"

    @property
    def _split(self) -> str:
        return self.what

    def _companion_splits(self) -> list[str]:
        return []

    def _target(self, index: int) -> Any:
        return int(self.targets[index][0]) if self.compat else self.targets[index]

    def _entry(self) -> Entry:
        entry, resources = entries()["qmnist"], self.resources[self.subsets[self.what]]
        mirrors = list(dict.fromkeys(f"{address.rpartition('/')[0]}/" for address, _ in resources))
        splits = {self.what: _with_resources(entry.splits[self.what], resources)}
        return with_mirrors(
            replace(entry, splits=splits), mirrors if mirrors != list(entry.mirrors) else None
        )


class _PairTransform:
    """What torchvision's datasets offer as `transforms`."""

    def __init__(self, transform: Transform | None, target_transform: Transform | None) -> None:
        self.transform = transform
        self.target_transform = target_transform

    def __call__(self, image: Any, target: Any) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )

    def __repr__(self) -> str:
        lines = ["StandardTransform"]
        for title, function in (
            ("Transform: ", self.transform),
            ("Target transform: ", self.target_transform),
        ):
            if function is not None:
                lines.append(title + repr(function).replace("\n", "\n" + " " * len(title)))
        return "\n".join(lines)

"""A split as a `Dataset`: by the dataset's name, or from any pair of IDX files."""

from collections.abc import Sequence

import numpy as np

from loadstone.datasets.catalogue import Entry, entries, find_entry
from loadstone.datasets.copies import resolve_root
from loadstone.datasets.dataset import Dataset
from loadstone.datasets.downloads import with_mirrors
from loadstone.datasets.idx import read_idx
from loadstone.datasets.search import find_or_download
from loadstone.errors import MismatchError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.limits import Limits
from loadstone.tensors.frameworks import Array

_COMMON_NUMBERING = "emnist/byclass"
_MAX_UNNAMED_CLASSES = 100_000


def load(
    name: str,
    *,
    split: str = "train",
    root: StrPath | None = None,
    download: bool = True,
    verify: bool = True,
    mirrors: Sequence[str] | None = None,
    upright: bool = True,
    common_labels: bool = False,
) -> Dataset:
    """Open a split of a known dataset, from verified files.

    Args:
        name: Such as "fashion-mnist" or "emnist/letters".
        split: One of the dataset's splits.
        root: Where files are looked for, and where downloads go. By default the cache folder.
        download: Fetch what is missing or damaged.
        verify: Hash the files that are already there. Downloads are always verified.
        mirrors: Addresses of folders to use in place of the public hosts.
        upright: False keeps EMNIST's stored, transposed images.
        common_labels: Number EMNIST's labels as in its 62-class set.

    Returns:
        The images and labels.

    Raises:
        DownloadError: Every source failed.
        MissingFileError: A file is missing, and `download` is off.
        MismatchError: A file is damaged and was not replaced, or belongs to another dataset.
    """
    entry = with_mirrors(find_entry(name), mirrors)
    split = entry.split_name(split)
    common = _common_numbers(entry) if common_labels else None
    images, labels, where = stored_split(entry, split, root, download=download, verify=verify)
    if entry.transposed and upright and images.ndim == 3:
        images = images.swapaxes(1, 2)
    dataset = _assemble(entry.name, split, images, labels, entry.classes, entry.first_label, where)
    if common is not None:
        dataset.labels = common[dataset.labels]
        dataset.classes = tuple(entries()[_COMMON_NUMBERING].classes or ())
    return dataset


def open_idx(
    images: StrPath, labels: StrPath, *, classes: Sequence[str] | None = None, limits: Limits = Limits()
) -> Dataset:
    """Return the IDX files `images` and `labels` as a dataset, with no hashes, within `limits`.

    Without `classes`, a class is named by its number. Raises as `read_idx` does, and `MismatchError` if the
    two do not belong together.
    """
    pixels, stored = read_idx(images, limits=limits), read_idx(labels, limits=limits)
    _check_pair(pixels, stored, images, labels)
    return _assemble(str(images), None, pixels, stored, classes, 0, labels)


def stored_split(
    entry: Entry, split: str, root: StrPath | None, *, download: bool, verify: bool
) -> tuple[Array, Array, object]:
    """A split's images and labels as they are stored, and where the labels came from."""
    part = entry.splits[split]
    images, labels = find_or_download(resolve_root(root), entry, part.files, download=download, verify=verify)
    _check_pair(images.array, labels.array, images.copy, labels.copy)
    rows = slice(part.start, part.stop)
    return images.array[rows], labels.array[rows], labels.copy


def _check_pair(images: Array, labels: Array, images_name: object, labels_name: object) -> None:
    if images.ndim < 2 or not 1 <= labels.ndim <= images.ndim:
        raise MismatchError(
            f"{images_name} has the shape {images.shape} and {labels_name} has {labels.shape}, which are not "
            "images and their labels. Check that the files are not swapped."
        )
    if len(images) != len(labels):
        raise MismatchError(
            f"{images_name} holds {len(images):,} images, and {labels_name} holds {len(labels):,} labels. "
            "Check that both are of the same split."
        )


def _common_numbers(entry: Entry) -> Array:
    common = entries()[_COMMON_NUMBERING].classes or ()
    if not entry.classes or not set(entry.classes) <= set(common):
        raise UsageError(f"The classes of {entry.name} are not among EMNIST's 62. Leave out common_labels.")
    return np.array([common.index(name) for name in entry.classes], np.int64)


def _columns(stored: Array) -> dict[str, Array]:
    """The named columns of a wide label file, which is told by its type and width."""
    for entry in entries().values():
        if stored.dtype == np.int32 and entry.columns and stored.shape[1:] == (len(entry.columns),):
            return dict(zip(entry.columns, stored.T.astype(np.int64, order="C"), strict=True))
    return {}


def _assemble(
    name: str,
    split: str | None,
    images: Array,
    stored: Array,
    classes: Sequence[str] | None,
    first_label: int,
    where: object,
) -> Dataset:
    annotations = _columns(stored)
    labels = stored[:, 0] if annotations or stored.shape[1:] == (1,) else stored
    if labels.dtype.kind != "f":
        labels = labels.astype(np.int64) - first_label
    names = (
        _numbered_classes(labels)
        if classes is None
        else _checked_classes(labels, classes, first_label, where)
    )
    return Dataset(
        name=name, split=split, images=images, labels=labels, classes=names, annotations=annotations
    )


def _numbered_classes(labels: Array) -> tuple[str, ...]:
    """A name for each number, or none where the labels are not class numbers."""
    if labels.ndim != 1 or labels.dtype.kind == "f" or labels.min(initial=0) < 0:
        return ()
    count = int(labels.max(initial=-1)) + 1
    return tuple(map(str, range(count))) if count <= _MAX_UNNAMED_CLASSES else ()


def _checked_classes(
    labels: Array, classes: Sequence[str], first_label: int, where: object
) -> tuple[str, ...]:
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise MismatchError(
            f"{where}: it holds {labels.dtype} values of shape {labels.shape}, not class numbers. "
            "Check that it is the label file."
        )
    outside = np.flatnonzero((labels < 0) | (labels >= len(classes)))
    if len(outside):
        raise MismatchError(
            f"{where}: row {outside[0]} has the label {labels[outside[0]] + first_label}, "
            f"and the classes run from {first_label} to {first_label + len(classes) - 1}. "
            "Check that the labels are this dataset's."
        )
    return tuple(map(str, classes))

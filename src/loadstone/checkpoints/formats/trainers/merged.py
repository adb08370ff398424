"""What the trainers' formats share: finding every rank's file, and giving a tree of whole tensors."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.opener import Folder, Opener
from loadstone.errors import FormatError, MissingFileError, StubError
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.pickles.context import Context
from loadstone.pickles.stub import Stub, describe
from loadstone.tensors.tensor import Tensor, storage_of

Opened = TypeVar("Opened")

_MAX_NAMES_SHOWN = 8
_OPENERS = 16


class Merged(Container):
    """A folder whose files are parsed once, inertly. Both passes then give the tree that `merge` made."""

    def __init__(self, folder: Folder, opener: Opener, names: Iterable[str]) -> None:
        self.name = folder.location.name
        self.files = open_each(folder, names, opener.shard)
        super().__init__(blob for file in self.files.values() for blob in file.blobs)
        self._tree: Any = None

    def merge(self, context: Context) -> Any:
        raise NotImplementedError

    def read_file(self, context: Context, name: str) -> Any:
        return self.read_part(context, name, self.files[name])

    def read(self, context: Context) -> Any:
        with layout_errors(self.name, self.format):
            if self._tree is None:
                self._tree = self.merge(context)
                self.storages = {}  # only what the tree views is loaded, not all that the files hold
            made: dict[int, Any] = {}
            return map_leaves(context, self._tree, lambda _, leaf: self._make(context, leaf, made))

    def _make(self, context: Context, leaf: Any, made: dict[int, Any]) -> Any:
        if type(leaf) is not Tensor:
            return self.make_value(context, leaf)
        if id(leaf) not in made:
            made[id(leaf)] = context.make_tensor(leaf)
            if not leaf.is_meta:
                self.storages[id(leaf)] = storage_of(leaf)
        return made[id(leaf)]

    def make_value(self, context: Context, leaf: Any) -> Any:
        return leaf


def open_each(
    folder: Folder, names: Iterable[str], opener: Callable[[Location], Opened]
) -> dict[str, Opened]:
    locations = {name: folder.file(name) for name in names}
    opened = each(opener, locations.values(), at_once=_OPENERS if folder.location.has_latency else 1)
    return dict(zip(locations, opened, strict=True))


@contextmanager
def layout_errors(name: str, layout: str) -> Iterator[None]:
    """A file can hold any value where its layout wants a certain one."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = "an object lacks a field" if isinstance(error, StubError) else f"{error!r:.200}"
        raise FormatError(
            f"{name}: its files are not laid out as {layout} has them ({detail}). "
            "Check that they are whole, and all from one save."
        ) from error


Path = tuple[Any, ...]


def map_leaves(context: Context, node: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to all else."""
    context.spend(1 + len(path))
    if type(node) in (list, tuple):
        return type(node)(map_leaves(context, item, change, (*path, at)) for at, item in enumerate(node))
    if type(node) not in (dict, OrderedDict):
        return change(path, node)
    copy = type(node)(
        (key, map_leaves(context, item, change, (*path, key))) for key, item in dict.items(node)
    )
    if hasattr(node, "_metadata"):
        copy._metadata = node._metadata
    return copy


def class_name(value: object) -> str:
    """The last part of a stand-in's name. torch moves these classes between modules."""
    return describe(value).name.rpartition(".")[2] if type(value) is Stub else ""


def checked(value: Any, kind: type) -> Any:
    if type(value) is not kind and not (kind is dict and type(value) is OrderedDict):
        raise TypeError(f"a {kind.__name__} was expected, not a {type(value).__name__}")
    return value


def listed(names: Iterable[object], count: int) -> str:
    shown = ", ".join(map(str, islice(names, _MAX_NAMES_SHOWN)))
    return shown if count <= _MAX_NAMES_SHOWN else f"{shown} and {count - _MAX_NAMES_SHOWN:,} more"


def require_ranks(where: object, found: Collection[int], ranks: range, name_of: Callable[[int], str]) -> None:
    """Refuse unless `found` are exactly `ranks`."""
    if extra := [rank for rank in found if rank not in ranks]:
        raise FormatError(
            f"{where}: it was saved by {len(ranks):,} ranks, but also holds "
            f"{listed(map(name_of, extra), len(extra))}, perhaps from an earlier save. Move those away."
        )
    if count := len(ranks) - len(found):
        raise missing_files(where, (name_of(rank) for rank in ranks if rank not in found), count)


def missing_files(where: object, names: Iterable[str], count: int) -> MissingFileError:
    return MissingFileError(
        f"{where}: {listed(names, count)} {'is' if count == 1 else 'are'} missing, so the tensors cannot be "
        "made whole. Each rank writes its own files: copy those of every machine into this folder."
    )


def require_one_step(where: object, steps: Mapping[str, object], what: str) -> None:
    """Refuse files, by name, that were saved at different steps."""
    first = {step: name for name, step in reversed(list(steps.items())) if type(step) in (int, float)}
    if len(first) > 1:
        found = (f"{step:.15g} in {name}" for step, name in sorted(first.items(), key=lambda item: item[1]))
        raise mixed_steps(where, f"{what} is {listed(found, len(first))}")


def mixed_steps(where: object, evidence: str) -> FormatError:
    return FormatError(
        f"{where}: its files are from different steps: {evidence}. Copy all of them again from one save."
    )


def number_in(value: object) -> float | None:
    """A step count, which optimizers keep as a number or as a tensor."""
    if type(value) is Tensor and value.size == 1 and not value.is_meta:
        return float(value.numpy().reshape(()))
    return float(value) if isinstance(value, int | float) else None


def are_copies(first: Tensor, second: Tensor) -> bool:
    """Whether two ranks hold the same values. Zip checksums mostly tell without a read."""
    if (first.shape, first.dtype_name, first.is_meta) != (second.shape, second.dtype_name, second.is_meta):
        return False
    if not first.nbytes:
        return True
    one, other = storage_of(first), storage_of(second)
    same_view = (first._offset, first._strides) == (second._offset, second._strides)
    has_no_padding = first.nbytes == one.nbytes == other.nbytes
    if one.crc and other.crc and same_view and (one.crc == other.crc or has_no_padding):
        return one.crc == other.crc
    # A training step changes nearly every value, so the first rows show it.
    rows = np.s_[: max(1, MIB * first.shape[0] // first.nbytes)] if first.shape else ()
    return first[rows].numpy().tobytes() == second[rows].numpy().tobytes()

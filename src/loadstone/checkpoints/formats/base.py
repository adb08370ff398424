"""What every container offers."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from loadstone.errors import FormatError
from loadstone.io.blob import Blob
from loadstone.io.locations import Location
from loadstone.pickles.builders.torch_tensors import STORAGE_DTYPES
from loadstone.pickles.context import Context
from loadstone.tensors.dtypes import DType
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Tensor

CHECKPOINT_NAME = re.compile(
    r"\.(pt|pth|ptl|pt2|ckpt|bin|pkl|pickle|joblib|dill|safetensors|npy|npz|jit|gguf|msgpack|nemo|distcp|pdparams)"
    r"(\.(tar|zip|gz|bz2|xz|lzma|lz4|z|zst))*$",
    re.IGNORECASE,
)
"""The suffixes that promise a checkpoint. The format is still told from the content."""

# Models that have no signature to know them by. Some can hold code.
_OTHER_MODELS = {
    ".onnx": "ONNX", ".ort": "ONNX Runtime", ".pb": "TensorFlow", ".tflite": "TensorFlow Lite", ".h5": "HDF5",
    ".hdf5": "HDF5", ".keras": "Keras", ".mlmodel": "Core ML", ".engine": "TensorRT", ".plan": "TensorRT",
    ".pte": "ExecuTorch", ".pdmodel": "Paddle", ".caffemodel": "Caffe", ".t7": "Lua Torch", ".ggml": "GGML",
    ".llamafile": "llamafile",
}  # fmt: skip


class NotACheckpoint(FormatError):
    """The content is of some other kind, as opposed to a damaged checkpoint."""


class EmptyFile(NotACheckpoint):
    """Or a stream that is at its end."""


class OtherFormat(NotACheckpoint):
    """A format that we do not read, and that may hold a model."""


def other_format(name: str, kind: str) -> OtherFormat:
    return OtherFormat(
        f"{name}: loadstone does not read {kind} files. Open or check it with its own library."
    )


def not_a_checkpoint(name: str, cause: str) -> NotACheckpoint:
    """The error for content that no format knows. A suffix may still tell what it is."""
    kind = _OTHER_MODELS.get(posixpath.splitext(name)[1].lower())
    return other_format(name, kind) if kind else NotACheckpoint(f"{name}: {cause}")


def other_model_among(names: Iterable[str]) -> str | None:
    return next(
        filter(None, (_OTHER_MODELS.get(posixpath.splitext(name)[1].lower()) for name in names)), None
    )


class IdxFile(NotACheckpoint):
    """A dataset file, which `inspect` describes in its own way."""


@dataclass(frozen=True)
class Unread:
    """A part of a file that loading does not read."""

    what: str
    where: str
    content: Callable[[], tuple[Blob, int]] | None = None
    """Gives the part and its start, so that a scan can look inside."""


@dataclass(frozen=True)
class Code:
    """Code that a file holds or names outside any pickle, and that its usual loader would run."""

    name: str
    what: str
    where: str
    is_harmful: bool = False


class Archive(Protocol):
    """Members by name: a zip file, a tar file, or the folder that one was unpacked into."""

    name: str
    rest: list[Unread]

    @property
    def names(self) -> Set[str]: ...
    def duplicates(self) -> Iterator[tuple[str, Callable[[], Blob]]]: ...
    def storage(self, name: str) -> Storage: ...
    def blob(self, name: str) -> Blob: ...
    def file(self, name: str) -> Blob: ...
    def head(self, name: str, count: int) -> bytes: ...


class Container:
    """A file's layout. `read` runs once to describe the file, and once more to build it."""

    format = ""
    is_flat = False
    """Whether it can only hold a dict from names to plain tensors, which needs no walk."""
    weights_path: str | None = None
    """Where the weights are, if the format itself says so."""
    constants_path = "constants"
    """The path that the tensors of `constants` are listed under."""
    incomplete: str | None = None
    """What it lacks and what to do about that, if it says itself that it is only a part of a checkpoint."""

    def __init__(self, blobs: Iterable[Blob]) -> None:
        self.blobs = list(blobs)
        self.unread: list[Unread] = []
        self.storages: dict[Any, Storage] = {}
        """Made in the first pass, and used again in the second."""
        self.constants: Any = ()
        """Values that the file holds beside its main object."""
        self.header: dict[str, str] = {}
        self.metadata: dict[str, Any] = {}
        """Plain values that the format keeps apart from its object graph."""
        self.parts: dict[str, Container] = {}
        """The files inside or beside this one that have been read as a part of it."""
        self.notes: list[str] = []
        """What `inspect` and `convert` should say about it."""
        self.other_copies: dict[str, Callable[[], Container]] = {}
        """Opens each file beside it that a library might load in its place."""
        self.unpacked_bytes = 0
        """What decompressing it makes."""
        self.end: int | None = None
        """Where the checkpoint ends, if more may follow it in the same file."""

    @property
    def size(self) -> int:
        return sum(blob.stored_size or blob.size for blob in self.blobs)

    @property
    def locations(self) -> list[Location]:
        return [blob.location for blob in self.blobs if blob.location]

    def read(self, context: Context) -> Any:
        raise NotImplementedError

    def read_part(self, context: Context, name: str, part: "Container") -> Any:
        """Read a file that this one consists of, and take over its storages and what it leaves unread."""
        outer = context.part
        context.part = f"{outer}: {name}" if outer else name
        try:
            value = part.read(context)
        finally:
            context.part = outer
            if name not in self.parts:
                self.parts[name] = part
                self.unread += [replace(each, where=f"{name}: {each.where}") for each in part.unread]
        self.storages.update({(name, key): storage for key, storage in part.storages.items()})
        return value

    def read_deferred(self, context: Context) -> None:
        """Parse the pickles that `read` leaves until a tensor is asked for. A scan must see them all."""
        for part in self.parts.values():
            part.read_deferred(context)

    def code(self) -> Iterator[Code]:
        """Only a scan asks for this, after `read`."""
        for part in self.parts.values():
            yield from part.code()

    def check_world_size(self, given: int | None) -> None:
        """For files of several ranks that do not record how many there were."""

    def script_weights(self) -> dict[str, list[str]]:
        """The parameters and buffers that each TorchScript class declares."""
        return {}

    def close(self) -> None:
        for blob in self.blobs:
            blob.close()

    def note_rest(self, blob: Blob, end: int) -> None:
        self.end = end
        self.unread = rest_after(blob, end) or self.unread


def rest_after(blob: Blob, end: int) -> list[Unread]:
    """What follows the checkpoint, unless it is a little padding."""
    left = blob.size - end
    if left <= 4096 and not blob.read(end, left).strip(b"\0\r\n \t\x1a"):
        return []
    return [
        Unread(f"{left:,} more bytes follow the end of the checkpoint", f"byte {end}", lambda: (blob, end))
    ]


def unread_members(archive: Archive, names: Iterable[str]) -> list[Unread]:
    duplicates = list(archive.duplicates())
    skipped = {name for name, _ in duplicates}
    others = [(name, partial(archive.file, name)) for name in names if name not in skipped]
    return archive.rest + [
        Unread(what, name, partial(lambda read: (read(), 0), read))
        for what, members in (("a duplicate member", duplicates), ("a member that is not used", others))
        for name, read in members
        if not name.endswith("/")
    ]


def storage_dtype(context: Context, cls: object) -> DType:
    name = context.name_of(cls)
    if name not in STORAGE_DTYPES:
        raise ValueError(f"{name} is not a storage class")
    return STORAGE_DTYPES[name]


def flat_view(storage: Storage, element: DType, count: object, offset: object = 0) -> Tensor:
    itemsize = element.itemsize
    if type(count) is not int or type(offset) is not int or count < 0 or offset < 0:
        raise ValueError("a storage has no valid size")
    if (offset + count) * itemsize > storage.nbytes:
        raise ValueError(f"the storage {storage.label} holds only {storage.nbytes:,} bytes, which is too few")
    return Tensor(storage, element, (count,), (1,), offset * itemsize)

"""Files that start with a pickle: plain pickles, joblib files and torch's format before 1.6."""

from functools import partial
from typing import Any

from loadstone.checkpoints.formats.base import Container, flat_view, not_a_checkpoint, storage_dtype
from loadstone.errors import FormatError
from loadstone.io.blob import Blob
from loadstone.pickles.context import Context, Declined
from loadstone.pickles.machine import Machine, WindowsLineEndings
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001


class PickleStream(Container):
    format = "pickle"

    def __init__(self, blob: Blob, start: int = 0, *, member: str = "", lazy_storages: bool = False) -> None:
        super().__init__([blob])
        self._blob = blob
        self._start = start
        self._member = member
        self._lazy_storages = lazy_storages
        self._itemsizes: dict[str, int] = {}
        """Of the storages whose stored count has yet to be checked."""
        self._offsets: dict[str, int] = {}

    def read(self, context: Context) -> Any:
        machine = Machine(context, self._blob, self._start, member=self._member)
        machine.persistent = partial(self._without_storages, context)
        try:
            value = machine.load()
        except FormatError as error:
            if self._looks_like_a_pickle(machine, error):
                raise
            raise not_a_checkpoint(
                self._blob.name,
                "this is not a checkpoint or a pickle. It starts with "
                f"{self._blob.read(self._start, min(16, self._blob.size - self._start))!r}. "
                "Check that it is the file you meant.",
            ) from error
        if type(value) is int and value == _LEGACY_MAGIC:
            self.format = "torch-legacy"
            value = self._read_legacy(context, machine)
        elif any("joblib." in name for name in context.names_built()):
            self.format = "joblib"
        self.note_rest(self._blob, machine.position)
        return value

    def _looks_like_a_pickle(self, machine: Machine, error: FormatError) -> bool:
        """Protocols 0 and 1 have no signature, and the first letters of any text are opcodes."""
        head = self._blob.read(self._start, min(4, self._blob.size - self._start))
        openings = (b"(dp", b"(lp", b"]q", b"}q", b"ccop")
        if head.startswith(openings) or (head[:1] == b"\x80" and head[1:2] <= b"\x05"):
            return True
        if isinstance(error, WindowsLineEndings):
            return self._blob.read(self._blob.size - 1, 1) == b"." or b"\r\np" in self._blob.head(200)
        return machine.memo_size > 1

    def _without_storages(self, context: Context, identifier: Any) -> Any:
        kind = identifier[0] if type(identifier) is tuple and identifier else None
        if type(kind) is str and kind == "storage":
            raise FormatError(
                f"{self._blob.name}: this is only the data.pkl of a torch checkpoint that was unpacked, and "
                "its tensors are in other files. Open the original file, or the whole unpacked folder."
            )
        return context.unknown_persistent_id(identifier)

    def _read_legacy(self, context: Context, machine: Machine) -> Any:
        version = machine.load()
        if type(version) is not int or version != _LEGACY_VERSION:
            raise self._damaged("its format version is unknown")
        machine.load()  # the system that wrote it; the data is little-endian on all of them
        machine.persistent = partial(self._persistent, context)
        value = machine.load()
        keys = machine.load()
        if type(keys) is not list or not all(type(key) is str for key in keys):
            raise self._damaged("its list of storages is not a list of names")
        if sorted(keys) != sorted(self.storages):
            raise self._damaged("its list of storages does not match its tensors")
        for key in keys:
            self._offsets[key] = machine.take(8 + self.storages[key].nbytes) + 8
            if not self._blob.whole.prefers_order:  # else each check is slow, so it waits for a read
                self._locate(key)
        return value

    def _persistent(self, context: Context, identifier: Any) -> Any:
        if type(identifier) is not tuple or len(identifier) < 2 or type(identifier[0]) is not str:
            return context.unknown_persistent_id(identifier)
        if identifier[0] == "module":
            return identifier[1]  # the rest is its source code, as text
        _, cls, key, location, count, window = (*identifier, None)[:6]
        element = storage_dtype(context, cls)
        if type(key) is not str or type(count) is not int or not 0 <= count < 1 << 62:
            raise ValueError("a storage has no valid key and size")
        if key not in self.storages:
            storage = Storage(count * element.itemsize, partial(self._locate, key), 0, key[:50])
            storage.location = location if type(location) is str else "cpu"
            self.storages[key] = storage
            self._itemsizes[key] = element.itemsize
        offset, count = (0, count) if window is None else window[1:]
        flat = flat_view(self.storages[key], element, count, offset)
        return flat if self._lazy_storages else context.make_storage(flat)

    def _locate(self, key: str) -> tuple[Blob, int]:
        if key not in self._offsets:
            raise self._damaged("a tensor's bytes hold more than its storage")
        offset = self._offsets[key]
        if (itemsize := self._itemsizes.get(key)) is not None:
            if (
                int.from_bytes(self._blob.read(offset - 8, 8), "little") * itemsize
                != self.storages[key].nbytes
            ):
                raise self._damaged(f"the storage {key[:50]} has another size than its tensors expect")
            self._itemsizes.pop(key, None)
        return self._blob, offset

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self._blob.name}: the file is damaged: {cause}. Download or save it again.")


def storage_from_bytes(context: Context, content: Any) -> Any:
    """`torch.storage._load_from_bytes`, whose argument is a whole legacy file. torch trusts it blindly."""
    if not isinstance(content, bytes | str):
        raise Declined
    blob = Blob(context.machine.blob.name, context.raw_bytes(content))
    inner = PickleStream(blob, member=f"the payload at {context.machine.where}", lazy_storages=True)
    value = inner.read(context)
    if inner.unread or inner.format != "torch-legacy":
        context.uses.declined.setdefault("torch.storage._load_from_bytes", context.machine.where)
    return context.make_storage(value) if type(value) is Tensor else value

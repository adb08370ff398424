""".npy and .npz files."""

import ast
import copy
import math
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from loadstone.checkpoints.formats.base import Container, Unread, unread_members
from loadstone.checkpoints.formats.zip_archive import ZipArchive
from loadstone.errors import FormatError
from loadstone.io.blob import Blob, cut_off
from loadstone.io.sniff import sniff
from loadstone.pickles.context import Context
from loadstone.pickles.machine import Machine
from loadstone.tensors.dtypes import dtype_for, number_width
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Tensor, c_strides, checked_shape, holds_numbers

MAX_HEADER_BYTES = 1 << 16


@dataclass(frozen=True)
class ArrayLayout:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    header_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def over(self, storage: Storage) -> Tensor:
        dtype = self.dtype
        if not dtype.isnative and dtype.kind in "iufc" and number_width(dtype) <= 8:
            storage.swap = number_width(dtype)
            dtype = dtype.newbyteorder("=")
        strides = c_strides(self.shape[::-1])[::-1] if self.fortran else c_strides(self.shape)
        return Tensor(storage, dtype_for(dtype), self.shape, strides, 0)


def make_array(context: Context, tensor: Tensor, *, as_tensor: bool) -> Any:
    """Text and dates are metadata, so they are read at once."""
    if not holds_numbers(tensor.dtype):
        context.spend(0 if tensor.dtype.itemsize else tensor.size)
        context.spend_bytes(tensor.nbytes)
        return tensor.numpy() if tensor.nbytes else np.empty(tensor.shape, tensor.dtype)
    context.tensors.append(tensor)
    return context.factory.dense(tensor) if as_tensor else context.factory.array(tensor)


def read_npy_header(head: bytes, name: str) -> ArrayLayout:
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    if len(head) < end <= MAX_HEADER_BYTES:
        raise cut_off(name, "the .npy header is incomplete")
    try:
        if end > len(head) or head[6] not in (1, 2, 3):
            raise ValueError("its version is unknown, or it is too long")
        dtype, shape, fortran = _parsed(head[start:end].decode("utf-8" if head[6] == 3 else "latin-1"))
        # The names of a record's fields can be changed in place, so no two arrays share its dtype.
        return ArrayLayout(copy.deepcopy(dtype) if dtype.names else dtype, shape, fortran, end)
    except Exception as error:  # literal_eval alone has six kinds
        raise FormatError(f"{name}: the .npy header is damaged ({error}). Save the array again.") from error


@lru_cache(256)
def _parsed(header: str) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """Layers repeat their shapes, and loading reads each header twice."""
    with warnings.catch_warnings(action="ignore"):
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", header))  # Python 2 wrote 3L
        dtype = np.lib.format.descr_to_dtype(fields["descr"])
    if dtype.subdtype:
        raise ValueError("its dtype has a shape")
    return dtype, checked_shape(fields["shape"]), bool(fields["fortran_order"])


class Npy(Container):
    format = "npy"

    def __init__(self, blob: Blob, *, as_tensor: bool = True) -> None:
        super().__init__([blob])
        self._blob = blob
        self._as_tensor = as_tensor
        self._layout = read_npy_header(blob.head(MAX_HEADER_BYTES), blob.name)

    def read(self, context: Context) -> Any:
        layout = self._layout
        machine = Machine(context, self._blob, layout.header_bytes)
        if layout.dtype.hasobject:
            value = machine.load()
        else:
            storage = Storage.at(self._blob, machine.take(layout.nbytes), layout.nbytes)
            tensor = layout.over(self.storages.setdefault("", storage))
            value = make_array(context, tensor, as_tensor=self._as_tensor)
        self.note_rest(self._blob, machine.position)
        return value


class Npz(Container):
    format = "npz"

    def __init__(self, archive: ZipArchive) -> None:
        super().__init__([])
        self._archive = archive
        for name in archive.names:
            if not name.endswith(".npy"):
                archive.check_header(name)
        self._arrays = [name for name in archive.names if name.endswith(".npy")]
        self._other_members = unread_members(archive, [n for n in archive.names if not n.endswith(".npy")])
        self.unread = self._other_members

    def read(self, context: Context) -> Any:
        self.unread = [*self._other_members]
        return {name.removesuffix(".npy"): self._read_member(context, name) for name in self._arrays}

    def _read_member(self, context: Context, name: str) -> Any:
        archive = self._archive
        head = archive.head(name, MAX_HEADER_BYTES)
        if sniff(head) != "npy":
            self.unread += unread_members(archive, [name])
            raise FormatError(f"{archive.name}: its member {name} is not an array. Save the file again.")
        layout = read_npy_header(head, f"{archive.name}: {name}")
        if layout.dtype.hasobject:
            blob = archive.blob(name)
            machine = Machine(context, blob, layout.header_bytes, member=name)
            value = machine.load()
            if machine.position < blob.size:
                self.unread.append(
                    Unread("more data follows the array", name, lambda: (blob, machine.position))
                )
            return value
        if name not in self.storages:
            self.storages[name] = self._data_of(name, layout, head)
        return make_array(context, layout.over(self.storages[name]), as_tensor=True)

    def _data_of(self, name: str, layout: ArrayLayout, head: bytes) -> Storage:
        member = self._archive.storage(name)
        if member.nbytes != layout.header_bytes + layout.nbytes:
            raise FormatError(
                f"{self._archive.name}: the size of {name} does not fit its shape. Save it again."
            )

        def locate() -> tuple[Any, int]:
            source, offset = member.locate()
            return source, offset + layout.header_bytes

        storage = Storage(layout.nbytes, locate, member.crc, name)
        storage.crc_before = crc32(head[: layout.header_bytes])
        return storage

"""GGUF 2 and 3, as llama.cpp reads them. Quantized blocks are decoded only on request."""

import math
import re
from functools import partial
from typing import Any

import numpy as np

from loadstone.checkpoints.formats.base import Container, rest_after
from loadstone.checkpoints.formats.folders import file_inside
from loadstone.checkpoints.formats.opener import File, Opener
from loadstone.errors import FormatError, LoadstoneError
from loadstone.extras import require
from loadstone.io.blob import Blob
from loadstone.pickles.context import Context
from loadstone.pickles.cursor import Cursor
from loadstone.tensors.dequantize import encoded_rows
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import Array
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import MAX_RANK, Tensor, c_strides, checked_shape

_NUMBER_LAYOUTS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ARRAY_DEPTH = 8
_PLAIN_TYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64"} | {
    28: "float64",
    30: "bfloat16",
}
# Listed here, so that opening and scanning need no other package.
BLOCK_TYPES = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56), 34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip
"""The name of each quantized type, and the values and bytes in one of its blocks."""

_SPLIT_NAME = re.compile(r"(.*-)\d{5}(-of-\d{5}\.gguf)", re.IGNORECASE)


class Gguf(Container):
    format = "gguf"
    is_part = False
    """Whether another split of the model has opened this one."""

    def __init__(self, blob: Blob, opener: Opener) -> None:
        super().__init__([blob])
        self._blob = blob
        self._opener = opener
        self._cursor = Cursor(blob)
        self._entries: dict[str, tuple[int, tuple[int, ...], Tensor]] | None = None
        """The type, shape and stored bytes of each tensor."""
        self._splits: dict[str, Container] = {}

    def read(self, context: Context) -> Any:
        if self._entries is None:
            try:
                self._entries = self._read_header(context)
            except LoadstoneError:
                raise
            except ValueError as error:
                raise self._damaged(error) from error
            self._open_other_splits()
        tensors = {name: self._made(context, *entry) for name, entry in self._entries.items()}
        for name, split in self._splits.items():
            more = self.read_part(context, name, split)
            if tensors.keys() & more.keys():
                raise self._damaged(f"{name} is not another split of the same model")
            tensors |= more
        if self._splits:
            self._check_splits(len(tensors))
        return tensors

    def _read_header(self, context: Context) -> dict[str, tuple[int, tuple[int, ...], Tensor]]:
        cursor = self._cursor
        cursor.take(4)
        if (version := cursor.number("<I")) not in (2, 3):
            kind = "a big-endian GGUF file" if version and not version & 0xFFFF else f"GGUF version {version}"
            raise FormatError(
                f"{self._blob.name}: this is {kind}, and only little-endian versions 2 and 3 are read. "
                "Convert it with llama.cpp's tools."
            )
        tensor_count, pair_count = cursor.number("<Q"), cursor.number("<Q")
        self._blob.check(cursor.position, 24 * tensor_count + 13 * pair_count)
        context.spend(8 * tensor_count + 2 * pair_count)
        for _ in range(pair_count):
            if (key := self._text()) in self.metadata:
                raise ValueError(f"the key {key[:100]} occurs twice")
            self.metadata[key] = self._value(context, cursor.number("<I"), 0)
        listed = [self._listed_tensor() for _ in range(tensor_count)]
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
            raise ValueError("its alignment is not a power of two")
        start = cursor.position + -cursor.position % alignment
        entries = {
            name: (kind, shape, self._stored(name, kind, shape, start + at))
            for name, shape, kind, at in listed
        }
        if len(entries) != len(listed):
            raise ValueError("a tensor's name occurs twice")
        end = start
        for offset, nbytes in sorted((start + at, entries[name][2].nbytes) for name, _, _, at in listed):
            if offset != end + -end % alignment:
                raise ValueError("its tensors overlap, leave a gap or are not aligned")
            end = offset + nbytes
        # A wrong count of tensors or keys moves the start of the data, and shows only here.
        if (end := end + -end % alignment) < self._blob.size:
            self.unread += rest_after(self._blob, end)
            raise ValueError(f"its tensors and their padding leave {self._blob.size - end:,} bytes unused")
        return entries

    def _text(self) -> str:
        return self._cursor.read(self._cursor.number("<Q")).decode("utf-8", "backslashreplace")

    def _value(self, context: Context, kind: int, depth: int) -> Any:
        cursor = self._cursor
        if kind in _NUMBER_LAYOUTS:
            return cursor.number(f"<{_NUMBER_LAYOUTS[kind]}")
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY or depth > _MAX_ARRAY_DEPTH:
            raise ValueError(f"the value before byte {cursor.position} has no valid type")
        kind, count = cursor.number("<I"), cursor.number("<Q")
        self._blob.check(cursor.position, count)
        context.spend(count)
        if kind not in _NUMBER_LAYOUTS:
            return [self._value(context, kind, depth + 1) for _ in range(count)]
        dtype = np.dtype(f"<{_NUMBER_LAYOUTS[kind]}")
        return np.frombuffer(cursor.read(count * dtype.itemsize), dtype).tolist()

    def _listed_tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        cursor = self._cursor
        name = self._text()
        if (rank := cursor.number("<I")) > MAX_RANK:
            raise ValueError(f"{name[:100]} has {rank} dimensions")
        innermost_first = [cursor.number("<Q") for _ in range(rank)]
        return name, checked_shape(innermost_first[::-1]), cursor.number("<I"), cursor.number("<Q")

    def _stored(self, name: str, kind: int, shape: tuple[int, ...], offset: int) -> Tensor:
        if kind in BLOCK_TYPES:
            type_name, block_values, block_bytes = BLOCK_TYPES[kind]
            if not shape or shape[-1] % block_values:
                raise ValueError(f"the rows of {name[:100]} are not whole blocks of {type_name}")
            shape = (*shape[:-1], shape[-1] // block_values * block_bytes)
        elif kind not in _PLAIN_TYPES:
            raise FormatError(
                f"{self._blob.name}: the tensor {name[:100]} has the GGML type {kind}, which this version "
                "does not know. Upgrade loadstone, or quantize the model to another type."
            )
        element = BY_NAME[_PLAIN_TYPES.get(kind, "uint8")]
        nbytes = math.prod(shape) * element.itemsize
        self._blob.check(offset, nbytes)
        self.storages[name] = Storage.at(self._blob, offset, nbytes)
        return Tensor(self.storages[name], element, shape, c_strides(shape), 0)

    def _made(self, context: Context, kind: int, shape: tuple[int, ...], stored: Tensor) -> Any:
        if kind in _PLAIN_TYPES:
            return context.make_tensor(stored)
        decode = partial(_dequantized, self._blob.name, kind)
        return context.factory.composite(encoded_rows(f"gguf {BLOCK_TYPES[kind][0]}", shape, stored, decode))

    def _open_other_splits(self) -> None:
        """llama.cpp cuts a large model into files named `-00001-of-00003.gguf` and so on."""
        count, location = self.metadata.get("split.count"), self._blob.location
        if type(count) is not int or count < 2 or self.is_part:
            return
        named = _SPLIT_NAME.fullmatch(location.base_name) if location else None
        if not location or not named:
            raise FormatError(
                f"{self._blob.name}: this is only one of the {count} splits of a model. Open it by its path, "
                "beside the others and under the name that llama.cpp gave it."
            )
        for number in range(1, count + 1):
            if (name := f"{named[1]}{number:05d}{named[2]}") != location.base_name:
                split = self._opener.shard(file_inside(location.parent, name, self._blob.name))
                if not isinstance(split, Gguf):
                    raise self._damaged(f"{name} is not a GGUF file")
                split.is_part = True
                self._splits[name] = split
                self.blobs += split.blobs

    def _check_splits(self, found: int) -> None:
        for split in self._splits.values():
            self.metadata = split.metadata | self.metadata  # only the first split has the model's own
        if (declared := self.metadata.get("split.tensors.count", found)) != found:
            raise self._damaged(f"its splits hold {found} tensors, and it declares {declared!r:.50}")

    def _damaged(self, cause: object) -> FormatError:
        return FormatError(f"{self._blob.name}: the GGUF file is damaged: {cause}. Download it again.")


def _dequantized(where: str, kind: int, rows: Array) -> Array:
    type_name = BLOCK_TYPES[kind][0]
    gguf = require("gguf", f"Dequantizing {type_name}")
    try:
        with np.errstate(all="ignore"):
            values: Array = gguf.dequantize(rows, gguf.GGMLQuantizationType(kind))
    except (NotImplementedError, ValueError) as error:
        raise FormatError(
            f"{where}: the installed gguf package cannot dequantize {type_name}. Upgrade that package."
        ) from error
    return values


def open_file(file: File, opener: Opener) -> Container | None:
    return Gguf(file.blob, opener) if file.head.startswith(b"GGUF") else None

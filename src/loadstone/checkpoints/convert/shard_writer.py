"""Streams tensors into one safetensors file, or into shards with the index that transformers reads."""

import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO

from loadstone.io.atomic import start_writeback
from loadstone.io.commit import Writer
from loadstone.limits import MIB
from loadstone.progress import Advance
from loadstone.tensors.dtypes import BY_NAME, DType
from loadstone.tensors.safetensors import Entry, file_parts, write_overlapped
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor, stream

_WRITEBACK_BYTES = 32 * MIB
Reading = Callable[[], AbstractContextManager[None]]
"""Goes around the pass over each file's tensors."""


def stored_dtype(tensor: Tensor) -> DType:
    """A tensor that torch quantized is written as its integers."""
    return BY_NAME[tensor.dtype.name] if tensor.quantization else tensor._element


class WeightFiles:
    """One set of weights at the relative `path`: that file, or shards and an index named after it."""

    def __init__(
        self, path: str, weights: Weights, header: Mapping[str, str], max_bytes: int | None, reading: Reading
    ) -> None:
        self.path = path
        self.index_path = f"{path}.index.json"
        self.nbytes = sum(tensor.nbytes for tensor in weights.values())
        self._header = header
        self._reading = reading
        self._shards = _split(weights, max_bytes)
        self._stem, self._suffix = posixpath.splitext(path)

    def shard_paths(self, tag: str = "") -> list[str]:
        """A `tag` keeps them apart from the shards of an earlier result."""
        count = len(self._shards)
        numbers = range(1, count + 1) if count > 1 else ()
        return [f"{self._stem}{tag}-{number:05d}-of-{count:05d}{self._suffix}" for number in numbers]

    def shards_among(self, paths: Iterable[str]) -> list[str]:
        """Those that a conversion to this path may have written, whatever their tag and count."""
        stem, suffix = re.escape(self._stem), re.escape(self._suffix)
        return list(
            filter(re.compile(rf"{stem}(-[0-9a-f]{{8}})?-\d{{5}}-of-\d{{5}}{suffix}").fullmatch, paths)
        )

    def writers(self, tag: str, advance: Advance) -> dict[str, Writer]:
        """The file that a reader starts from comes last."""
        writers: dict[str, Writer] = {}
        for path, shard in zip(self.shard_paths(tag) or [self.path], self._shards, strict=True):
            header = {"format": self._header["format"]} if writers else self._header
            writers[path] = partial(
                _write, weights=shard, header=header, advance=advance, reading=self._reading
            )
        if len(writers) > 1:
            writers[self.index_path] = lambda file: file.write(self.index(tag))
        return writers

    def index(self, tag: str = "") -> bytes:
        shards = zip(self.shard_paths(tag), self._shards, strict=True)
        weight_map = {key: posixpath.basename(path) for path, shard in shards for key in shard}
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        return json.dumps(index, indent=2).encode() + b"\n"


def new_tag() -> str:
    return f"-{os.urandom(4).hex()}"


def _split(weights: Weights, max_bytes: int | None) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, tensor in weights.items():
        if max_bytes is not None and shards[-1] and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    return shards


def _write(
    file: BinaryIO, weights: Weights, header: Mapping[str, str], advance: Advance, reading: Reading
) -> None:
    entries = {
        key: Entry(stored_dtype(tensor), tensor.shape, partial(stream, tensor, buffers=2))
        for key, tensor in weights.items()
    }
    flushed = 0

    def write(part: memoryview) -> None:
        nonlocal flushed
        advance(file.write(part))
        if isinstance(file, io.BufferedWriter) and (written := file.tell()) - flushed >= _WRITEBACK_BYTES:
            start_writeback(file.fileno(), flushed, written - flushed)
            flushed = written

    with reading():
        write_overlapped(file_parts(entries, header), write)

"""The states in one save, with each tensor whole, however many ranks wrote its pieces."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from loadstone.checkpoints.saves.manifest import (
    Index,
    SaveManifest,
    check_content,
    check_size,
    index_file,
    parse_index,
)
from loadstone.checkpoints.saves.old import v1, v2
from loadstone.checkpoints.saves.tree import unpack
from loadstone.errors import FormatError, LoadstoneError
from loadstone.io.blob import Blob
from loadstone.io.text import parse_json
from loadstone.tensors.pieces import Piece, assemble
from loadstone.tensors.safetensors import read_header
from loadstone.tensors.storage import FileChecksum, Storage
from loadstone.tensors.tensor import Tensor, checked_shape


class Contents:
    """With `verify`, a file's checksum is compared when the first value in it is read."""

    def __init__(
        self, where: object, manifest: SaveManifest, open_file: Callable[[str], Blob], *, verify: bool
    ) -> None:
        self.blobs: dict[str, Blob] = {}
        self._where, self._manifest, self._open_file = where, manifest, open_file
        self._verify = verify
        self._headers: dict[str, dict[str, Tensor]] = {}
        self._indexes: dict[str, Index] = {}
        self._tensors: dict[tuple[str, str], tuple[Tensor, list[Piece]]] = {}

    def trees(self, name: str) -> list[Any]:
        """One for each rank if their states differed, else just one."""
        tree = self._json(f"{name}.state.json")
        with self._as_damage(name):
            return [tree[0], *tree[1:]] if self._manifest.objects[name].per_rank else [tree]

    def state(self, name: str, tree: Any, framework: str | None) -> Any:
        with self._as_damage(name):
            return unpack(tree, partial(self._tensor, name), framework)

    def index(self, name: str) -> Index:
        if name not in self._indexes:
            with self._as_damage(name):
                self._indexes[name] = self._read_index(name)
        return self._indexes[name]

    def close(self) -> None:
        for blob in self.blobs.values():
            blob.close()

    @contextmanager
    def _as_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except LoadstoneError:
            raise
        except (
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            RuntimeError,
            msgspec.MsgspecError,
        ) as error:
            raise FormatError(
                f"{self._where}: {name} has no valid state ({error!r:.200}). Use another save."
            ) from error

    def _blob(self, file: str) -> Blob:
        if file not in self.blobs:
            expected = self._manifest.files[file]
            blob = self.blobs[file] = self._open_file(file)
            check_size(blob.name, blob.size, expected)
        return self.blobs[file]

    def _json(self, file: str) -> Any:
        blob = self._blob(file)
        if self._verify:
            check_content(blob, self._manifest.files[file])
        return parse_json(blob.read(0, blob.size), blob.name)

    def _header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            blob, expected = self._blob(file), self._manifest.files[file]
            if self._verify and re.fullmatch("(?!0{8})[0-9a-f]{8}", expected.crc32):
                content = Storage(blob.size, lambda: (blob, 0), int(expected.crc32, 16), "the file")
                blob.file_checksum = FileChecksum(blob, content)
            elif self._verify:  # a storage takes 0 for no checksum
                check_content(blob, expected)
            self._headers[file] = read_header(blob).tensors
        return self._headers[file]

    def _read_index(self, name: str) -> Index:
        if self._manifest.version == 1:
            return v1.read_index(name, self._header)
        stored = self._json(index_file(name))
        return v2.read_index(name, stored) if self._manifest.version == 2 else parse_index(stored)

    def _tensor(self, name: str, key: str) -> tuple[Tensor, list[Piece]]:
        """Tied weights have one key, and so are one tensor."""
        if (name, key) not in self._tensors:
            stored = self.index(name)[key]
            pieces = [Piece(each.offsets, self._header(each.file)[each.key]) for each in stored.pieces]
            if len(pieces) == 1 and pieces[0].tensor.shape == stored.shape:
                whole = pieces[0].tensor
            else:
                whole = assemble(f"{self._where}: {name}.{key}", checked_shape(stored.shape), pieces)
            self._tensors[name, key] = whole, pieces
        return self._tensors[name, key]

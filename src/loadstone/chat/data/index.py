"""Any row of a dataset by its number, and what is known of each. Both are kept in the cache."""

import hashlib
import io
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from xxhash import xxh3_128

from loadstone.chat.data.identity import Keys
from loadstone.chat.data.indexing import position_of
from loadstone.chat.data.records import Record
from loadstone.chat.data.schema import Survey
from loadstone.chat.data.sources import DataFiles, show
from loadstone.chat.messages.schema import Decisions
from loadstone.io.cache import DiskCache, home
from loadstone.limits import MIB
from loadstone.rows.spool import Spool
from loadstone.tensors.frameworks import Array

_CACHE_BYTES = 10_000 * MIB
_HASH_BYTES = 16


class SourceCache:
    """What was learned of one version of a source. Without a `key`, nothing is kept."""

    def __init__(self, key: str | None) -> None:
        self.key, self._files = key, DiskCache(home().absolute() / "indexes", _CACHE_BYTES)

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """The first rank on a machine does the work, and the others wait and find it done."""
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                if self.key:
                    self._files.folder.mkdir(parents=True, exist_ok=True)
                    path = self._files.path(f"{self.key} {name}").with_suffix(".lock")
                    stack.enter_context(FileLock(path, fallback_to_soft=False))
            yield

    def read(self, name: str) -> tuple[Any, list[Array], Spool] | None:
        """Plain data, arrays and a spool, as they were written."""
        if not self.key:
            return None
        with suppress(OSError, ValueError, EOFError, msgspec.DecodeError):
            path = self._files.path(f"{self.key} {name}")
            with path.open("rb") as file:
                digest, left = xxh3_128(), path.stat().st_size - _HASH_BYTES
                while left > 0 and (chunk := file.read(min(left, MIB))):
                    digest.update(chunk)
                    left -= len(chunk)
                if file.read() != digest.digest():
                    return None
                end, spool = file.tell() - _HASH_BYTES, Spool()
                file.seek(0)
                plain, count = msgspec.json.decode(file.readline())
                arrays = [np.load(file, allow_pickle=False) for _ in range(count)]
                spool.fill(iter(lambda: file.read(min(end - file.tell(), MIB)), b""))
            path.touch()
            return plain, arrays, spool
        return None

    def write(self, name: str, plain: Any, arrays: Iterable[Array], spool: Spool | None = None) -> None:
        if not self.key or (spool and spool.size > _CACHE_BYTES // 4):
            return
        arrays, head, digest = list(arrays), io.BytesIO(), xxh3_128()
        head.write(msgspec.json.encode([plain, len(arrays)]) + b"\n")
        for each in arrays:
            np.save(head, each, allow_pickle=False)

        def chunks() -> Iterator[bytes]:
            for chunk in chain([head.getvalue()], spool.chunks() if spool else ()):
                digest.update(chunk)
                yield chunk
            yield digest.digest()

        with suppress(OSError):  # a cache that cannot be written only slows the next start
            self._files.keep(f"{self.key} {name}", chunks(), head.tell() + (spool.size if spool else 0))


class RowIndex:
    """It takes 40 bytes for each row. Making it reads every row once, and shows large ones to `look_at`."""

    def __init__(self, data: DataFiles, cache: SourceCache, look_at: Callable[[Record], None]) -> None:
        self._data, self._cache, self._files = data, cache, data.files
        self._digest: str | None
        if found := cache.read("index"):
            (self._digest, decisions), [self._entries], self._spool = found
            data.adopt(Decisions(**decisions))
            return
        self._spool, entries, digest = Spool(), array("q"), hashlib.sha256()
        survey, reader, is_hashed = Survey(data.processor), data.reader, True
        try:
            for number, run in (
                (at, run) for at, file in enumerate(data.files) for run in file.index(self._spool)
            ):
                own, first = np.asarray(run.entries, np.int64), len(entries) // 5
                entries.frombytes(np.column_stack([np.full(len(own), number), own]).tobytes())
                is_hashed &= run.notable is None
                places = own[:, :2].tolist() if run.notable is None else own[:, :2]
                for at in range(len(own)) if run.notable is None else survey.among(len(own), run.notable):
                    line, id_ = places[at]
                    record = Record(first + at, number, int(line), int(id_), run.content(at))
                    show(survey, reader, record, parse=run.notable is not None)
                    if is_hashed:
                        digest.update(reader.identity(record))
                    if data.has_latency:
                        look_at(record)
        finally:
            self._spool.finish()
        if not entries:
            raise data.no_rows()
        data.decide(survey)
        self._entries = np.frombuffer(entries, np.int64).reshape(-1, 5)
        self._digest = self._finished(digest) if is_hashed else None
        # Local rows that were spooled a batch at a time are spooled again as fast as a copy is read.
        if is_hashed or not self._spool.size:
            cache.write("index", [self._digest, data.decisions], [self._entries], self._spool)

    def _finished(self, digest: Any) -> str:
        digest.update(self._data.choices.encode())
        return str(digest.hexdigest())

    @property
    def digest(self) -> str:
        """Of every row. Where they were found without being parsed, this reads them again, once."""
        if self._digest is None:
            with self._cache.turn("digest"):
                if found := self._cache.read("digest"):
                    self._digest = str(found[0])
                else:
                    digest = hashlib.sha256()
                    for record in self._data.records():
                        digest.update(self._data.reader.identity(record))
                    self._digest = self._finished(digest)
                    self._cache.write("digest", self._digest, [])
        return self._digest

    def __len__(self) -> int:
        return len(self._entries)

    def records(self, rows: list[int]) -> Iterator[Record]:
        """`rows` ascend. All the rows of local files are quicker to read in one pass."""
        is_whole = len(rows) == len(self) and not self._data.has_latency
        return self._data.records() if is_whole and not self._spool.size else map(self.__getitem__, rows)

    def __getitem__(self, index: int) -> Record:
        row = position_of(index, len(self))
        number, line, at, offset, size = self._entries[row].tolist()
        return Record(row, number, line, at, self._files[number].load(line, (offset, size), self._spool))


class Lengths(NamedTuple):
    values: Array

    @staticmethod
    def of(lengths: Iterable[int]) -> "Lengths":
        return Lengths(np.fromiter(lengths, np.int32))

    @staticmethod
    def joined(parts: Iterable["Lengths"]) -> "Lengths":
        return Lengths(np.concatenate([part.values for part in parts]))

    def at(self, rows: Array) -> "Lengths":
        return Lengths(self.values[rows])


C = TypeVar("C", Lengths, Keys)


class Column(Generic[C]):
    """A value for each of the rows that have been looked at, so that none is looked at twice."""

    def __init__(self, kind: type[C], count: int) -> None:
        self.kind: type[C] = kind
        self._values: C = kind.of([])
        self._positions, self._stamps = np.full(count, -1), np.zeros(0, np.uint64)

    def add(self, rows: Iterable[int], stamps: Iterable[int], values: C) -> None:
        """A row's stamp is 0 if it names no file, and else a hash of the versions of those that it does."""
        numbers = np.fromiter(rows, np.int64)
        self._positions[numbers] = len(self._stamps) + np.arange(len(numbers))
        self._stamps = np.concatenate([self._stamps, np.fromiter(stamps, np.uint64)])
        self._values = self.kind.joined([self._values, values])

    def missing(self, rows: Array) -> Array:
        return np.unique(rows[self._positions[rows] < 0])

    def at(self, rows: Array) -> C:
        return self._values.at(self._positions[rows])

    def save(self, cache: SourceCache, name: str) -> None:
        rows = np.flatnonzero(self._positions >= 0)
        values: tuple[Array, ...] = self.at(rows)
        cache.write(name, None, [rows, self._stamps[self._positions[rows]], *values])

    def load(self, cache: SourceCache, name: str, stamps_of: Callable[[list[int]], list[int]]) -> None:
        """Take from the cache the rows whose media files are unchanged."""
        if found := cache.read(name):
            arrays: list[Array] = found[1]
            rows, stamps, values = arrays[0], arrays[1], arrays[2:]
            is_new = self._positions[rows] < 0
            named = np.flatnonzero(is_new & (stamps != 0))
            is_new[named] = stamps[named] == np.array(stamps_of(rows[named].tolist()), np.uint64)
            self.add(rows[is_new], stamps[is_new], self.kind(*values).at(np.flatnonzero(is_new)))

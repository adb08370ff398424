"""The members of a zip file, as byte ranges.

`zipfile` gives no data offsets, and takes longer to list a large checkpoint than we may take to open it.
"""

import struct
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

from isal.isal_zlib import crc32

from loadstone.checkpoints.formats.base import Unread, rest_after
from loadstone.errors import FormatError, LimitError
from loadstone.io.blob import Blob, Window, collect, cut_off
from loadstone.io.compression import decompress_chunks
from loadstone.limits import MIB, Limits, past_limit
from loadstone.tensors.storage import FileChecksum, Storage, bad_checksum

_END = struct.Struct("<4s6xHIIH")
_END64_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_MEMBERS_AT_ONCE = 8
_MAX_RESTARTS = 2
_METHODS = {8: "deflate", 12: "bz2"}

# name, flags, method, CRC, stored size, size, offset of the local header
Entry = tuple[str, int, int, int, int, int, int]


class _Compressed:
    """A compressed member, unpacked as it is read. If it is read out of order, a copy is kept."""

    def __init__(
        self, blob: Blob, size: int, chunks: Callable[[], Iterator[bytes]], recent: "deque[_Compressed]"
    ) -> None:
        self.name = blob.name
        self.whole = blob.whole
        self._size = size
        self._chunks = chunks
        self._recent = recent
        """The archive's members that hold a decompressor or a copy. Only the last few may."""
        self._lock = threading.Lock()
        self._state: tuple[Iterator[bytes], int, memoryview] | Blob | None = None
        """The chunks to come, with the offset and content of the last one. Or else the copy."""
        self._restarts = -1

    def read_into(self, offset: int, target: memoryview) -> None:
        with self._lock:
            state = self._state
            if state is None or (isinstance(state, tuple) and offset < state[1]):
                state = self._start()
            if isinstance(state, Blob):
                return state.read_into(offset, target)
            self._state = None
            chunks, start, chunk = state
            while target:
                while offset >= start + len(chunk):
                    start, chunk = start + len(chunk), memoryview(next(chunks))
                part = chunk[offset - start :][: len(target)]
                target[: len(part)] = part
                offset, target = offset + len(part), target[len(part) :]
            if offset < self._size:
                self._state = (chunks, start, chunk)
            else:
                next(chunks, None)  # which checks that nothing follows

    def _start(self) -> tuple[Iterator[bytes], int, memoryview] | Blob:
        self._restarts += 1
        if self not in tuple(self._recent):
            self._recent.append(self)
            if len(self._recent) > _MEMBERS_AT_ONCE:
                self._recent.popleft()._state = None
        if self._restarts < _MAX_RESTARTS:
            return self._chunks(), 0, memoryview(b"")
        self._state = copy = collect(self.name, self._chunks(), 8 * MIB)
        return copy

    def private_map(self) -> None:
        return None


class _Stored(Storage):
    """An uncompressed member. Its own header is read only when its bytes are."""

    def __init__(self, archive: "ZipArchive", entry: Entry) -> None:
        self.label, _, _, self.crc, _, self.nbytes, _ = entry
        self._archive = archive
        self._entry = entry

    def locate(self) -> tuple[Blob, int]:
        return self._archive.locate(self._entry)


class ZipArchive:
    def __init__(self, blob: Blob, limits: Limits) -> None:
        self.name = blob.name
        self._blob = blob
        blob.file_checksum = None  # its members have checksums of their own
        self._unpacking: deque[_Compressed] = deque()
        self._in_memory: set[Entry] = set()
        self._memory_left = self._memory_limit = limits.decompressed_bytes_for(blob.size)
        self.rest: list[Unread] = []
        try:
            entries = self._directory()
        except struct.error:
            raise self._damaged("its directory is incomplete") from None
        self._entries = {entry[0]: entry for entry in entries}
        self.names = self._entries.keys()
        self._repeated: list[Entry] = []
        # torch ignores letter case when it looks for a member.
        folded = self.names if "".join(self.names).islower() else {name.lower() for name in self.names}
        if len(folded) != len(entries):
            counts = Counter(entry[0].lower() for entry in entries)
            self._repeated = [entry for entry in entries if counts[entry[0].lower()] > 1]
        self._ambiguous = {entry[0] for entry in self._repeated}
        if sum(map(itemgetter(4), entries)) > blob.size:
            raise self._damaged("its members overlap, or reach past its end")
        limit = limits.array_bytes_for(blob.size)
        self.unpacked_bytes = sum([entry[5] for entry in entries if entry[2]])
        if self.unpacked_bytes > limit:
            raise self._too_large(limit)

    def duplicates(self) -> Iterator[tuple[str, "partial[Blob]"]]:
        return ((entry[0], partial(self._content, entry)) for entry in self._repeated)

    def storage(self, name: str) -> Storage:
        entry = self._entries.get(name)
        if entry is None or self._ambiguous:
            entry = self._entry(name)
        if not entry[2]:
            return _Stored(self, entry)
        member = _Compressed(self._blob, entry[5], partial(self._chunks, entry), self._unpacking)
        return Storage(entry[5], lambda: (member, 0), entry[3], name)

    def check_header(self, name: str) -> None:
        """A name is stored twice, and only that shows damage to the one in the directory."""
        for entry in [each for each in self._repeated if each[0] == name] or [self._entries[name]]:
            self._data_offset(entry)

    def blob(self, name: str) -> Blob:
        return self._content(self._entry(name))

    def file(self, name: str) -> Blob:
        """A member that may be large. A stored one is read in place, and checked with its first tensor."""
        entry = self._entry(name)
        if entry[2]:
            return collect(self.name, self._checked_chunks(entry))
        section = self._blob.section(self._data_offset(entry), entry[5])
        section.file_checksum = FileChecksum(section, _Stored(self, entry))
        return section

    def head(self, name: str, count: int) -> bytes:
        entry = self._entry(name)
        if entry[2]:
            return next(self._chunks(entry), b"")[:count]
        return self._blob.read(self._data_offset(entry), min(count, entry[5]))

    def _entry(self, name: str) -> Entry:
        if name in self._ambiguous:
            raise self._damaged(f"it has duplicate members named {name}, and readers differ on which counts")
        if name not in self._entries:
            raise self._damaged(f"its member {name} is missing")
        return self._entries[name]

    def _content(self, entry: Entry) -> Blob:
        return Blob(self.name, b"".join(self._checked_chunks(entry)))

    def locate(self, entry: Entry) -> tuple[Blob, int]:
        return self._blob, self._data_offset(entry)

    def _chunks(self, entry: Entry) -> Iterator[bytes]:
        name, _, method, _, stored_size, size, _ = entry
        if method not in _METHODS:
            raise FormatError(
                f"{self.name}: {name} uses zip compression method {method}, which is not supported. "
                "Unpack the file and open the folder."
            )
        window = Window(self._blob, self._data_offset(entry), stored_size)
        produced = 0
        for chunk in decompress_chunks(window, _METHODS[method], name=self.name, max_bytes=1 << 63):
            if (produced := produced + len(chunk)) > size:
                break
            yield chunk
        if produced != size:
            raise self._damaged(f"{name} does not unpack to the {size:,} bytes that it declares")

    def _checked_chunks(self, entry: Entry) -> Iterator[bytes]:
        # Unlike a storage, this is unpacked at once and whole, so it gets the stricter limit.
        if entry[2] and entry not in self._in_memory:
            self._in_memory.add(entry)
            self._memory_left -= entry[5]
        if entry[2] and self._memory_left < 0:
            raise self._too_large(self._memory_limit)
        found = 0
        for chunk in (
            self._chunks(entry) if entry[2] else [self._blob.read(self._data_offset(entry), entry[5])]
        ):
            found = crc32(chunk, found)
            yield chunk
        # With checksums turned off, torch writes 0.
        if entry[3] and found != entry[3]:
            raise bad_checksum(self.name, entry[0], entry[3], found)

    def _data_offset(self, entry: Entry) -> int:
        name, flags, method, _, stored_size, size, header = entry
        if flags & 1:
            raise FormatError(f"{self.name}: {name} is encrypted. Unpack the file and open the folder.")
        expected = name.encode("utf-8", "surrogateescape")
        local = self._blob.read(header, _LOCAL.size + len(expected))
        signature, name_length, extra_length = _LOCAL.unpack_from(local)
        same_name = name_length == len(expected) and local[_LOCAL.size :].replace(b"\\", b"/") == expected
        if signature != b"PK\x03\x04" or not same_name or (not method and stored_size != size):
            raise self._damaged(f"the header of {name} does not match the directory")
        offset: int = header + _LOCAL.size + name_length + extra_length
        self._blob.check(offset, stored_size)
        return offset

    def _directory(self) -> list[Entry]:
        count, size, offset = self._directory_range()
        if offset + size > self._blob.size:
            raise self._damaged("its directory lies outside the file")
        data = self._blob.read(offset, size)
        entries: list[Entry] = []
        position = 0
        unpack = _CENTRAL.unpack_from
        while position < size:
            mark, flags, method, crc, stored, full, name_size, extra, comment, header = unpack(data, position)
            if mark != b"PK\x01\x02":
                raise self._damaged("its directory is corrupt")
            name_end = position + 46 + name_size
            name = data[position + 46 : name_end].decode("utf-8", "surrogateescape").replace("\\", "/")
            position = name_end + extra + comment
            if extra and _IN_ZIP64 in (full, stored, header):
                full, stored, header = _widened(data[name_end : name_end + extra], [full, stored, header])
            entries.append((name, flags, method, crc, stored, full, header))
        if len(entries) % 0x10000 != count % 0x10000 and count != 0xFFFF:
            raise self._damaged(f"its directory lists {len(entries):,} members and declares {count:,}")
        return entries

    def _directory_range(self) -> tuple[int, int, int]:
        tail_size = min(self._blob.size, 0xFFFF + _END.size + _END64_LOCATOR.size)
        tail_start = self._blob.size - tail_size
        tail = self._blob.read(tail_start, tail_size)
        at = tail.rfind(b"PK\x05\x06", 0, max(0, len(tail) - _END.size + 4))
        if at < 0:
            raise cut_off(self.name, "the zip directory at its end is missing")
        _, count, size, offset, comment_size = _END.unpack_from(tail, at)
        end = tail_start + at
        self.rest = rest_after(self._blob, min(end + _END.size + comment_size, self._blob.size))
        if at >= _END64_LOCATOR.size:
            signature, end64 = _END64_LOCATOR.unpack_from(tail, at - _END64_LOCATOR.size)
            if signature == b"PK\x06\x07":
                # Not at `end64`: if archives follow each other, that may be the record of an earlier one.
                end -= _END64_LOCATOR.size + _END64.size
                signature, count, size, offset = _END64.unpack(self._blob.read(max(end, 0), _END64.size))
                if signature != b"PK\x06\x06" or end64 != offset + size:
                    raise self._damaged("its zip64 record is corrupt")
        # Readers differ on a directory that is not where it says, as in an archive inside a cut-off file.
        if offset + size != end:
            raise self._misplaced(end - offset - size)
        return count, size, offset

    def _misplaced(self, start: int) -> FormatError:
        if start >= _END.size and self._blob.read(start - _END.size, 4) == b"PK\x05\x06":
            return FormatError(
                f"{self.name}: it holds several zip archives in a row, and the last starts at byte {start}. "
                "Split it, or if it is a shard of torch.distributed.checkpoint, pass its folder."
            )
        return cut_off(self.name, "the zip directory is not where its record says")

    def _too_large(self, limit: int) -> LimitError:
        return past_limit(self.name, "it unpacks to too many bytes", "max_decompressed_bytes", limit)

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.name}: the zip file is damaged: {cause}. Download or copy it again.")


def _widened(extra: bytes, values: list[int]) -> list[int]:
    """Replace each value that did not fit in 32 bits with its entry in the zip64 field."""
    position = 0
    while position < len(extra):
        kind, length = struct.unpack_from("<HH", extra, position)
        position += 4
        if kind == 1:
            for index, value in enumerate(values):
                if value == _IN_ZIP64:
                    (values[index],) = struct.unpack_from("<Q", extra, position)
                    position += 8
            break
        position += length
    return values

"""WebDataset tars: the files that share a name up to its first dot are one row."""

import io
import posixpath
import re
import tarfile
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from loadstone.errors import FormatError
from loadstone.io.archives import TarHeader, tar_members
from loadstone.io.blob import Window
from loadstone.io.locations import Location
from loadstone.io.sniff import HEAD_BYTES
from loadstone.io.text import decode_text
from loadstone.limits import Limits
from loadstone.rows.json_files import parse_json
from loadstone.rows.row_file import BLOCK, ByteRows, Content, Decoder, Hints, RowError, Span

# As in "jpg", "0.jpg" and "image_1.png". Others, such as "mask.png", are columns of their own.
_MEDIUM_FIELD = re.compile(r"(?:(?:image|img|video|audio)?[_-]?(\d{0,9})\.)?\w+")
_MEDIA_KEYS = re.compile(r"(?:image|video|audio)(?:s|_url)?")
_USTAR, _USTAR_AT = re.compile(b"ustar"), 257
_SOURCE_KEYS = ("url", "path", "image_file", "video_file")


def _key_and_field(member: tarfile.TarInfo) -> tuple[str, str]:
    """Both are empty for a folder, a hidden file such as macOS adds, or a README."""
    folder, name = posixpath.split(member.name)
    stem, _, field = name.partition(".")
    return (
        (posixpath.join(folder, stem), field.lower()) if stem and field and not member.isdir() else ("", "")
    )


class _Ahead:
    """A file over chunks. It keeps what lies after the last place that was taken."""

    def __init__(self, chunks: Iterator[bytes], start: int) -> None:
        self._chunks, self._base, self._at, self._data = chunks, start, start, bytearray()

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int) -> None:
        self._at = offset

    def read(self, size: int) -> bytes:
        start = self._at - self._base
        while len(self._data) < start + size and (chunk := next(self._chunks, None)) is not None:
            self._data += chunk
        with memoryview(self._data) as view:
            data = bytes(view[start : start + size])
        self._at += len(data)
        return data

    def take(self, start: int, stop: int) -> bytes:
        at, self._at = self._at, start
        data, self._at = self.read(stop - start), at
        del self._data[: stop - self._base]
        self._base = stop
        return data


def _end_of(member: tarfile.TarInfo) -> int:
    return member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE


def _is_header(block: bytes) -> bool:
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    return False


def holds_rows(location: Location, limits: Limits) -> bool:
    """Whether a tar starts with a sample that has text. One that does not holds media only."""
    content = Content.of(location, limits, head_bytes=HEAD_BYTES, is_streamed=True)
    with location.open() as plain:
        file: Any = _Ahead(content.unpacked(briefly=True), 0) if content.compression else plain
        members = (member for member in tar_members(file, location) if _key_and_field(member)[0])
        _, first = next(groupby(members, lambda member: _key_and_field(member)[0]), ("", ()))
        return any(member.name.lower().endswith((".json", ".txt")) for member in first)


def _with_media(value: Any, media: dict[str, bytes], used: set[bytes], is_named: bool = False) -> Any:
    """`value` with the sample's files in place of their names."""
    if isinstance(value, dict):
        sources = _SOURCE_KEYS if is_named or "type" in value else ()
        return {
            key: _with_media(item, media, used, key in sources or bool(_MEDIA_KEYS.fullmatch(key)))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_media(item, media, used, is_named) for item in value]
    if is_named and isinstance(value, str) and (content := media.get(posixpath.basename(value).lower())):
        used.add(content)
        return content
    return value


def _add_field(row: dict[str, Any], field: str, content: bytes) -> None:
    name, _, suffix = field.rpartition(".")
    if suffix == "json":
        value = parse_json(decode_text(content, field).encode())
        row |= value if isinstance(value, dict) and not name else {name or "messages": value}
    elif suffix in ("txt", "cls"):
        row[name or ("text" if suffix == "txt" else suffix)] = (
            decode_text(content, field).rstrip("\r\n") if content else ""
        )
    else:
        row[field] = content


def _parse_sample(hints: Hints, content: bytes) -> dict[str, Any]:
    kind_named = hints.kind_named
    row: dict[str, Any] = {}
    media: dict[str, bytes] = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:", tarinfo=TarHeader) as tar:
        for member in tar:
            key, field = _key_and_field(member)
            if key and (not member.isreg() or member.issparse()):
                raise RowError(
                    f"{member.name} is a link. Pack the tar with --dereference --hard-dereference."
                )
            if key:
                stem, data = (
                    posixpath.basename(key).lower(),
                    content[member.offset_data : member.offset_data + member.size],
                )
                if kind_named(f".{field}"):
                    media[field] = data
                else:
                    _add_field(row, field, data)
    used: set[bytes] = set()
    row = dict(_with_media(row, media | {f"{stem}.{field}": data for field, data in media.items()}, used))
    numbered = {field: found for field in media if not used and (found := _MEDIUM_FIELD.fullmatch(field))}
    for kind in ("image", "video", "audio"):
        fields = [field for field in numbered if kind_named(f".{field}") == kind]
        fields.sort(key=lambda field: int(numbered[field][1] or 0))
        if fields:
            # A name that is none of the sample's files tells where they came from.
            named = [row.pop(column) for column in (kind, f"{kind}s") if row.get(column)]
            if named and len(fields) != (len(named[0]) if isinstance(named[0], list) else 1):
                raise RowError(
                    f"the sample has {len(fields)} {kind} files, and its JSON names others. Fix it."
                )
            row[f"{kind}s"] = [media[field] for field in fields]
    return row | {field: data for field, data in media.items() if field not in numbered and data not in used}


class TarRows(ByteRows):
    """A row's content is its stretch of the tar, headers included."""

    def __init__(self, content: Content, hints: Hints) -> None:
        super().__init__(content)
        self.decoder, self.in_place = Decoder(partial(_parse_sample, hints)), not content.compression

    def _samples(self, chunks: Iterator[bytes], start: int) -> Iterator[Span]:
        file: Any = _Ahead(chunks, start)
        seen, key, line, first, end = set[str](), "", 0, start, start
        for member in tar_members(file, self.name):
            own = _key_and_field(member)[0]
            if own and own != key:
                if key:
                    yield Span(line, first, file.take(first, end), first)
                if own in seen:
                    raise FormatError(
                        f"{self.name}: the files of the sample {own} do not lie side by side. "
                        "Pack it with `tar --sort=name`."
                    )
                seen.add(key := own)
                line, first = line + (not start), member.offset
            end = _end_of(member) if own else end
            self.check_size(line, end - first if own else member.size)
        if key:
            yield Span(line, first, file.take(first, end), first)

    def spans(self) -> Iterator[Span]:
        return self._samples(self.content.unpacked(), 0)

    def snap(self, place: float) -> float:
        return place if self.in_place else super().snap(place)

    def _search(self, offset: int) -> tuple[int, list[bytes]]:
        """The start of a sample soon after `offset`, which the shares on both sides find alike.

        Also gives what it has read from `offset` on, which the share before need not fetch again.
        """
        read, start = list[bytes](), offset
        if not offset:
            return 0, read
        for chunk in self.content.growing_chunks(start):
            read += [chunk] if start - offset < BLOCK else []
            for found in _USTAR.finditer(chunk):
                at = found.start() - _USTAR_AT
                if at % tarfile.BLOCKSIZE == 0 and _is_header(chunk[at : at + tarfile.BLOCKSIZE]):
                    return self._sample_after(start + at), read
            start += len(chunk)
        return self.content.size, read

    def _sample_after(self, header: int) -> int:
        # With a small buffer, since all that lies between the headers is passed over.
        with closing(self.location.blob()) as blob:
            (file := io.BufferedReader(Window(blob, 0, blob.size), HEAD_BYTES)).seek(header)
            # The first may have had its real name in a header before it.
            keys = ((_key_and_field(m)[0], m.offset) for m in islice(tar_members(file, self.name), 1, None))
            samples = groupby((pair for pair in keys if pair[0]), key=itemgetter(0))
            return next((next(members)[1] for _, members in islice(samples, 1, None)), self.content.size)

    def share(self, start: float, stop: float, first: int) -> Iterator[tuple[Span, float]]:
        if not self.in_place:
            yield from super().share(start, stop, first)
            return
        size = self.content.size
        low, high = (min(at + -at % tarfile.BLOCKSIZE, size) for at in (int(start * size), int(stop * size)))
        begin = first if first > low else self._search(low)[0]

        def chunks() -> Iterator[bytes]:
            yield from self.content.chunks(begin, high)
            end, read = self._search(high)
            yield (known := b"".join(read))[max(begin - high, 0) : end - high]
            yield from self.content.chunks(max(begin, high + len(known)), end)
            if end < size:
                yield bytes(2 * tarfile.BLOCKSIZE)

        if begin < high or begin < self._search(high)[0]:
            yield from ((span, (span.id + 1) / size) for span in self._samples(chunks(), begin))

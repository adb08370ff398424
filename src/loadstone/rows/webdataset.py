"""WebDataset tars: the files that share a name up to its first dot are one row."""

import io
import posixpath
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import IO, Any

from loadstone.errors import FormatError
from loadstone.io.archives import tar_members
from loadstone.io.locations import Location
from loadstone.io.text import decode_text
from loadstone.limits import Limits
from loadstone.rows.json_files import parse_row
from loadstone.rows.row_file import ByteRows, Decoder, Hints, RowError, Span

# As in "jpg", "0.jpg" and "image_1.png". Others, such as "mask.png", are columns of their own.
_MEDIUM_FIELD = re.compile(r"(?:(?:image|img|video)?[_-]?(\d{0,9})\.)?\w+")
_MEDIA_KEYS = re.compile(r"(?:image|video)(?:s|_url)?")
_SOURCE_KEYS = ("url", "path", "image_file", "video_file")


def _key_and_field(member: tarfile.TarInfo) -> tuple[str, str]:
    """Both are empty for a folder, a hidden file such as macOS adds, or a README."""
    folder, name = posixpath.split(member.name)
    stem, _, field = name.partition(".")
    return (
        (posixpath.join(folder, stem), field.lower()) if stem and field and not member.isdir() else ("", "")
    )


def _samples(file: IO[bytes], name: object) -> Iterator[list[tarfile.TarInfo]]:
    seen: set[str] = set()
    members = (member for member in tar_members(file, name) if _key_and_field(member)[0])
    for key, group in groupby(members, lambda member: _key_and_field(member)[0]):
        if key in seen:
            raise FormatError(
                f"{name}: the files of the sample {key} do not lie side by side. "
                "Pack it with `tar --sort=name`."
            )
        seen.add(key)
        yield list(group)


def holds_rows(location: Location) -> bool:
    """Whether a tar starts with a sample that has text. One that does not holds media only."""
    with location.open() as file, location.errors():
        first = next(_samples(file, location), [])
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
        value = parse_row(decode_text(content, field).encode())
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
    with tarfile.open(fileobj=io.BytesIO(content + bytes(2 * tarfile.BLOCKSIZE)), mode="r:") as tar:
        for member in tar:
            key, field = _key_and_field(member)
            if key and (not member.isreg() or member.issparse()):
                raise RowError(
                    f"{member.name} is a link. Pack the tar with --dereference --hard-dereference."
                )
            if key:
                stem, data = posixpath.basename(key).lower(), content[member.offset_data :][: member.size]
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
                    f"the sample has {len(fields)} {kind} files, and its JSON names others. Mend it."
                )
            row[f"{kind}s"] = [media[field] for field in fields]
    return row | {field: data for field, data in media.items() if field not in numbered and data not in used}


class TarRows(ByteRows):
    """A row's content is its stretch of the tar, headers included."""

    in_place = True

    def __init__(self, location: Location, limits: Limits, hints: Hints) -> None:
        super().__init__(location, limits)
        self.decoder = Decoder(partial(_parse_sample, hints))

    def count(self) -> int:
        with self.location.open() as file, self.location.errors():
            return sum(1 for _ in _samples(file, self.name))

    def spans(self) -> Iterator[Span]:
        with self.location.open() as headers, self.location.open() as file, self.location.errors():
            for line, members in enumerate(_samples(headers, self.name), start=1):
                start, last = members[0].offset, members[-1]
                size = last.offset_data + last.size + -last.size % tarfile.BLOCKSIZE - start
                self.check_size(line, size)
                file.seek(start)
                yield Span(line, start, file.read(size))

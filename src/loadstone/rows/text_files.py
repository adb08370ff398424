"""JSON, CSV and TSV files, in any of the encodings and compressions that they are saved in."""

import codecs
import json
from collections.abc import Iterator
from itertools import chain

from loadstone.errors import FormatError
from loadstone.io.sniff import HEAD_BYTES, explain_impostor, sniff
from loadstone.io.text import is_utf8
from loadstone.limits import MIB
from loadstone.rows import csv_files, json_files, scanning
from loadstone.rows.row_file import ByteRows, Content, Decoder, Hints, Run, Span

_FORMATS = "Give JSON, CSV, Parquet, Arrow or a WebDataset tar."
_LOOKED_AT = MIB // 4


class _TextRows(ByteRows):
    def __init__(self, content: Content, encoding: str) -> None:
        super().__init__(content)
        self._encoding, self._is_plain = encoding, not content.compression and is_utf8(content.head)
        self.in_place = self._is_plain and not self.has_latency

    def utf8_chunks(self) -> Iterator[bytes]:
        if self._encoding.startswith("utf-8"):
            yield from self.content.unpacked()
            return
        try:
            yield from (text.encode() for text in codecs.iterdecode(self.content.unpacked(), self._encoding))
        except UnicodeError as error:
            raise FormatError(
                f"{self.name}: the {self._encoding} text is damaged or cut off. Save it as UTF-8."
            ) from error


class JsonRows(_TextRows):
    decoder = Decoder(json_files.parse_row)

    def __init__(self, content: Content, encoding: str, start: str) -> None:
        super().__init__(content, encoding)
        self._layout = json_files.layout_of(start)
        self._is_divisible = self._is_plain and self._layout == "lines"

    def _regular_runs(self) -> Iterator[Run | None]:
        scan = {"arrays": scanning.array_runs, "lines": scanning.line_runs}.get(self._layout)
        read, most = self.location.read_range, self.limits.max_row_bytes
        return scan(read, self.content.size, most) if scan else super()._regular_runs()

    def spans(self) -> Iterator[Span]:
        return json_files.split_rows(self.utf8_chunks(), self._layout, self.name, self.limits.max_row_bytes)

    def snap(self, place: float) -> float:
        return place if self._is_divisible else super().snap(place)

    def share(self, start: float, stop: float, first: int) -> Iterator[tuple[Span, float]]:
        rows = (
            self._lines_between(start, stop, first)
            if self._is_divisible
            else super().share(start, stop, first)
        )
        last = None
        for last, place in rows:
            yield last, place
        # With skip_bad, half a row at the end would pass for one bad row, and hide all that is missing.
        if last and not last.content.endswith((b"}", b"]", b",")) and self._ends_with(last):
            raise FormatError(f"{self.name}: it is cut off inside its last row. Download or copy it again.")

    def _ends_with(self, span: Span) -> bool:
        return self._is_divisible and span.offset + len(span.content) == self.content.size

    def _lines_between(self, start: float, stop: float, first: int) -> Iterator[tuple[Span, float]]:
        """A line belongs to the share in which it starts."""
        size = self.content.size
        low, high = max(int(start * size), first), int(stop * size)
        # From the byte before, which tells whether a line starts at `low`.
        begin = low if low == first else low - 1
        chunks = chain(self.content.chunks(begin, high), self.content.growing_chunks(max(begin, high)))
        for span in json_files.split_lines(chunks, self.name, self.limits.max_row_bytes, begin, high):
            if span.id >= low:
                yield span, (span.id + 1) / size


class CsvRows(_TextRows):
    def __init__(self, content: Content, encoding: str, header: csv_files.Header) -> None:
        super().__init__(content, encoding)
        self.header, self.column_names = header, [name for name in header.names if name]
        self.decoder = Decoder(header.parse_row, header.identify)

    def _regular_runs(self) -> Iterator[Run | None]:
        return scanning.csv_runs(
            self.location.read_range, self.content.size, self.header, self.limits.max_row_bytes
        )

    def spans(self) -> Iterator[Span]:
        return csv_files.split_rows(self.utf8_chunks(), self.header, self.name, self.limits.max_row_bytes)


def open_text(content: Content, hints: Hints) -> ByteRows:
    location, start = content.location, content.start(HEAD_BYTES)
    if cause := explain_impostor(start):
        raise FormatError(f"{location}: {cause}")
    if kind := sniff(start):
        advice = " Unpack it, or save a workbook as CSV. A zip of media is read in place as the media root."
        raise FormatError(f"{location}: this is a {kind} file. {_FORMATS}{advice if kind == 'zip' else ''}")
    encoding = json.detect_encoding(start)
    text = start.decode(encoding, "replace").lstrip("\ufeff")
    if not text.lstrip().startswith("{"):
        text = content.start(_LOOKED_AT).decode(encoding, "replace").lstrip("\ufeff")
    if text.lstrip("\ufeff \t\r\n")[:1] in ("{", "[", ""):
        return JsonRows(content, encoding, text)
    is_named = not {"csv", "tsv", "tab"}.isdisjoint(location.base_name.lower().split(".")[1:])
    header = csv_files.find_header(text, hints, location)
    # A damaged first line is only a bad row, so any line that opens a row will do.
    has_json = any(line.lstrip()[:1] in ("{", "[") for line in text.splitlines())
    if header and (is_named or (header.known >= 2 if has_json else len(header.names) > 1)):
        return CsvRows(content, encoding, header)
    if has_json:
        return JsonRows(content, encoding, text)
    raise FormatError(f"{location}: this is a file that starts with {text.lstrip()[:40]!r}. {_FORMATS}")

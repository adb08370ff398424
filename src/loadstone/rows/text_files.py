"""JSON, CSV and TSV files, in any of the encodings and compressions that they are saved in."""

import codecs
import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain

from loadstone.errors import FormatError
from loadstone.io.archives import refuse_compressed_tar
from loadstone.io.compression import decompress_chunks
from loadstone.io.locations import Location
from loadstone.io.sniff import COMPRESSIONS, HEAD_BYTES, explain_impostor, sniff
from loadstone.io.text import is_utf8
from loadstone.limits import MIB, Limits
from loadstone.rows import csv_files, json_files
from loadstone.rows.row_file import ByteRows, Decoder, Hints, Span


def _utf8_chunks(location: Location, limits: Limits) -> Generator[bytes, None, None]:
    with location.open() as file, location.errors():
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        kind = sniff(file.read(HEAD_BYTES))
        file.seek(0)
        chunks: Iterator[bytes] = iter(partial(file.read, MIB // 4), b"")
        if kind and kind in COMPRESSIONS:
            chunks = decompress_chunks(
                file, kind, name=location, max_bytes=limits.decompressed_bytes_for(size)
            )
        head = next(chunks, b"")
        if cause := explain_impostor(head[:HEAD_BYTES]):
            raise FormatError(f"{location}: {cause}")
        if inner := sniff(head):
            raise (
                refuse_compressed_tar(location, str(kind)) if inner == "tar" else _no_rows_in(location, inner)
            )
        chunks, encoding = chain([head], chunks), json.detect_encoding(head)
        if is_utf8(head):
            yield from chunks
            return
        try:
            yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
        except UnicodeError as error:
            raise FormatError(
                f"{location}: the {encoding} text is damaged or cut off. Save it as UTF-8."
            ) from error


def _no_rows_in(location: Location, kind: str) -> FormatError:
    advice = " Unpack it, or save a workbook as CSV. A zip of media is read in place as the media root."
    return FormatError(
        f"{location}: this is a {kind} file. Give JSON, CSV, Parquet, Arrow or a WebDataset tar."
        + (advice if kind == "zip" else "")
    )


class JsonRows(ByteRows):
    decoder = Decoder(json_files.parse_row)

    def __init__(self, location: Location, limits: Limits, is_plain: bool) -> None:
        super().__init__(location, limits)
        self.in_place = is_plain and location.is_local

    def spans(self) -> Iterator[Span]:
        with closing(_utf8_chunks(self.location, self.limits)) as chunks:
            yield from json_files.split_rows(chunks, self.name, self.limits.max_row_bytes)


class CsvRows(ByteRows):
    in_place = False

    def __init__(self, location: Location, limits: Limits, header: csv_files.Header) -> None:
        super().__init__(location, limits)
        self.header, self.column_names = header, [name for name in header.names if name]
        self.decoder = Decoder(header.parse_row, header.identify)

    def spans(self) -> Iterator[Span]:
        with closing(_utf8_chunks(self.location, self.limits)) as chunks:
            for span in csv_files.split_rows(chunks, self.header, self.name, self.limits.max_row_bytes):
                self.check_size(span.line, len(span.content))
                yield span


def open_text(location: Location, head: bytes, limits: Limits, hints: Hints) -> ByteRows:
    with closing(_utf8_chunks(location, limits)) as chunks:
        text = next(chunks, b"").decode("utf-8-sig", "replace")
    is_plain = sniff(head) is None and is_utf8(head)
    if text.lstrip("\ufeff \t\r\n")[:1] in ("{", "[", ""):
        return JsonRows(location, limits, is_plain)
    is_named = not {"csv", "tsv", "tab"}.isdisjoint(location.base_name.lower().split(".")[1:])
    header = csv_files.find_header(text, hints, location)
    # A damaged first line is only a bad row, so any line that opens a row will do.
    has_json = any(line.lstrip()[:1] in ("{", "[") for line in text.splitlines())
    if header and (is_named or (header.known >= 2 if has_json else len(header.names) > 1)):
        return CsvRows(location, limits, header)
    if has_json:
        return JsonRows(location, limits, is_plain)
    raise FormatError(
        f"{location}: this is a file that starts with {text.lstrip()[:40]!r}. "
        "Give JSON, CSV, Parquet, Arrow or a WebDataset tar."
    )

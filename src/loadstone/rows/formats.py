"""Tell the format of a data file from its first bytes."""

from loadstone.io.locations import Location
from loadstone.io.sniff import HEAD_BYTES, sniff
from loadstone.limits import Limits
from loadstone.rows.arrow_files import ArrowRows
from loadstone.rows.parquet_files import ParquetRows
from loadstone.rows.row_file import BLOCK, Content, Hints, RowFile
from loadstone.rows.text_files import open_text
from loadstone.rows.webdataset import TarRows

_ARROW_STARTS = (b"ARROW1", b"\xff\xff\xff\xff")


def open_file(
    location: Location, limits: Limits, hints: Hints, *, is_streamed: bool = False, whole: bool = False
) -> RowFile:
    """`whole` says that all rows will be read next, so that one request does for a small file."""
    content = Content.of(location, limits, head_bytes=BLOCK if whole else HEAD_BYTES, is_streamed=is_streamed)
    start = content.start(HEAD_BYTES)
    if sniff(start) == "tar":
        return TarRows(content, hints)
    if not content.compression and sniff(start) == "parquet":
        return ParquetRows(content)
    if not content.compression and start.startswith(_ARROW_STARTS):
        return ArrowRows(content)
    file = open_text(content, hints)
    content.head = content.head if whole else content.head[:HEAD_BYTES]
    return file

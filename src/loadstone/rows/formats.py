"""Tell the format of a data file from its first bytes."""

from loadstone.io.locations import Location
from loadstone.io.sniff import HEAD_BYTES, sniff
from loadstone.limits import Limits
from loadstone.rows.row_file import Hints, RowFile
from loadstone.rows.tables import ArrowRows, ParquetRows
from loadstone.rows.text_files import open_text
from loadstone.rows.webdataset import TarRows

_ARROW_STARTS = (b"ARROW1", b"\xff\xff\xff\xff")


def open_file(location: Location, limits: Limits, hints: Hints) -> RowFile:
    with location.open() as file, location.errors():
        head = file.read(HEAD_BYTES)
    if sniff(head) == "parquet":
        return ParquetRows(location, limits)
    if head.startswith(_ARROW_STARTS):
        return ArrowRows(location, limits)
    if sniff(head) == "tar":
        return TarRows(location, limits, hints)
    return open_text(location, head, limits, hints)

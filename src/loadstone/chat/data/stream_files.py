"""A chat dataset's files as the shards of a stream. None is opened before its rows are due."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from loadstone.chat.data.identity import key_of, spread_key
from loadstone.chat.data.indexing import digest_of
from loadstone.chat.data.records import Record, RecordReader
from loadstone.chat.data.sources import DataFiles, first_rows
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.loading.streams.state import WHOLE
from loadstone.loading.streams.windows import Row
from loadstone.rows.memory import IterableRows
from loadstone.rows.row_file import RowFile, Span, StoredRows
from loadstone.rows.tables import size_of
from loadstone.rows.webdataset import TarRows

_MOST_ASKED = 32  # shards whose size no listing gave. More are taken to be as large as these
_ROW_BYTES = 1024  # a guess, for rows in memory
_TEXT_SHRINKS = 4  # a guess, for compressed files
_ROWS_HASHED = 64
_FEWEST_SURVEYED = 16


@dataclass
class _Shard:
    files: "StreamedFiles"
    number: int
    file: RowFile

    @property
    def name(self) -> str:
        return self.file.name

    @cached_property
    def version(self) -> str:
        if not isinstance(self.file, StoredRows) or self.file.has_latency:
            return self.file.version
        # Not its time, which is another after a job has copied its data to a new machine.
        with self.file.location.open() as file:
            return f"{spread_key(file, MIB // 64):016x}"

    def snap(self, place: int) -> int:
        return round(self.file.snap(place / WHOLE) * WHOLE)

    def _record(self, span: Span) -> Record:
        return Record(-1, self.number, span.line, span.id, span.content)

    def _reader(self) -> RecordReader:
        return RecordReader({self.number: self.files.data.origin(self.number, self.file)})

    def rows(self, start: int, stop: int, first: int) -> Iterator[Row]:
        data, spans = self.files.data, self.file.share(start / WHOLE, stop / WHOLE, first)
        if data.decisions is None:
            first_spans = list(first_rows(spans, lambda pair: pair[0].content))
            spans = chain(first_spans, spans)
            # The end of a share, where a job resumes, may be too short to show what the columns hold.
            if first_spans and (
                len(first_spans) >= _FEWEST_SURVEYED or (start, stop, first) == (0, WHOLE, 0)
            ):
                deque(
                    data.deciding((self._record(span) for span, _ in first_spans), self._reader()), maxlen=0
                )
        reader = self._reader()
        for span, place in spans:
            yield Row(
                span.id, min(int(place * WHOLE), WHOLE), size_of(span.content), (reader, self._record(span))
            )


class StreamedFiles:
    def __init__(self, data: DataFiles, *, decide_now: bool) -> None:
        """With `decide_now`, the first shard decides the schema, so that all ranks refuse the same rows.

        Otherwise that is left to whichever remote shard is read first, which saves a request.
        """
        self.data = data
        self.fetches_media = False
        """Whether planning a row has been seen to need its media from a remote store."""
        sources = data.sources
        unknown = [at for at, source in enumerate(sources) if isinstance(source, Location) and not source.pin]
        asked = [at for n, at in enumerate(unknown) if n < _MOST_ASKED or not data.has_latency]
        for at, pinned in zip(asked, each(lambda at: sources[at].pinned(), asked), strict=True):
            sources[at] = pinned
        sizes = [_size_of(source) for source in sources]
        usual = sum(sizes[at] or 0 for at in asked) // len(asked) if asked else 64 * MIB
        self.sizes = [usual if size is None else size for size in sizes]
        self.fingerprint = digest_of(list(map(_described, sources)), data.choices)
        if (decide_now or not data.has_latency) and not any(
            next(self.open(at).rows(0, WHOLE, 0), None) for at in range(len(sizes))
        ):
            raise data.no_rows()

    @cached_property
    def expected_rows(self) -> int:
        """From the first rows of the first shard that has any."""
        for at, size in enumerate(self.sizes):
            shard = self.open(at)
            rows = shard.rows(0, WHOLE, 0)
            if not (first := list(first_rows(rows, lambda row: row.value[1].content))):
                continue
            if next(rows, None) is None:
                covered = float(size)
            elif first[-1].place:
                covered = size * first[-1].place / WHOLE
            else:
                is_packed = isinstance(shard.file, StoredRows) and shard.file.content.compression
                is_text = is_packed and not isinstance(shard.file, TarRows)
                covered = sum(row.size for row in first) / (_TEXT_SHRINKS if is_text else 1)
            return max(round(len(first) * sum(self.sizes) / max(covered, 1)), 1)
        return 1

    def open(self, shard: int, *, whole: bool = False) -> _Shard:
        file = self.data.open(shard, whole=whole)
        if isinstance(file, StoredRows):  # so that a later epoch, too, reads this version or raises
            self.data.sources[shard] = file.location
        return _Shard(self, shard, file)


def _size_of(source: Location | RowFile) -> int | None:
    if isinstance(source, Location):
        return source.pin.size if source.pin else None
    return None if isinstance(source, IterableRows) else source.count() * _ROW_BYTES


def _described(source: Location | RowFile) -> object:
    if isinstance(source, Location):
        return source.base_name, source.pin and (
            source.pin.size,
            "" if source.local_path else source.pin.version,
        )
    if isinstance(source, IterableRows):
        spans = list(islice(source.spans(), 0 if source.shard else 1))
    else:
        shares = (source.share(n / _ROWS_HASHED, 1, 0) for n in range(_ROWS_HASHED))
        spans = [span for share in shares for span, _ in islice(share, 1)]
    return _size_of(source), [key_of(source.decoder.identify(span.content)) for span in spans]

"""Chats from any number of shards, read as they are needed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, cast

from loadstone.arguments import check_choice, flag
from loadstone.chat.data.identity import Keys
from loadstone.chat.data.indexing import Sample, digest_of
from loadstone.chat.data.packing.rows import packed_batch, packed_collator, packed_length, past_max_length
from loadstone.chat.data.parsed import ParsedDataset, Plans
from loadstone.chat.data.problems import Problem
from loadstone.chat.data.records import Record, RecordReader
from loadstone.chat.data.sources import Data, DataFiles
from loadstone.chat.data.stream_files import StreamedFiles
from loadstone.chat.data.transforms import Transform, TransformFunction
from loadstone.chat.data.views import BaseChatDataset, checked_predicate, finished, one_or_both
from loadstone.chat.errors import RowError
from loadstone.chat.examples import plans_of, resize_example
from loadstone.chat.messages.rows import Conversation, Task
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.loading.order import Uneven
from loadstone.loading.streams.passes import Admitted, Unit
from loadstone.loading.streams.stream import Stream
from loadstone.rows.tables import size_of
from loadstone.tensors.frameworks import Array, Framework, check_framework

Predicate = tuple[Callable[..., object], bool]
ItemFunction = Callable[[BaseChatDataset, int], Any]

_FETCHED_AT_ONCE = 16
_filters_made = Counter[str]()


class _Row(NamedTuple):
    reader: RecordReader
    record: Record
    transform: Callable[[Conversation], Conversation] | None
    planned: tuple[Conversation, Plans] | None = None

    def conversation(self) -> Conversation:
        conversation = self.reader.conversation(self.record)
        return self.transform(conversation) if self.transform else conversation


@dataclass(frozen=True)
class _Part:
    """One of the streams in a mix, with what is its own."""

    files: StreamedFiles
    transform: Transform | None
    skip_bad: bool | str
    predicates: tuple[Predicate, ...] = ()
    names: tuple[str, ...] = ()
    """What the other ranks know its transform and filters by."""
    problems: dict[tuple[int, int], Problem] = field(default_factory=dict)


class _Batch(ParsedDataset):
    """The rows of one step."""

    def __init__(self, stream: "ChatStream", rows: Sequence[_Row]) -> None:
        self.processor, self.task, self.train, self._rows = stream.processor, stream.task, stream.train, rows

    def __len__(self) -> int:
        return len(self._rows)

    def _record(self, index: int) -> tuple[RecordReader, Record]:
        return self._rows[index][:2]

    def _parsed(self, index: int, record: Record) -> tuple[Conversation, Plans | None]:
        return self._rows[index].planned or (self._rows[index].conversation(), None)

    @property
    def fingerprint(self) -> str:
        raise _no_index()

    def lengths_at(self, rows: Array) -> Array:
        raise _no_index()

    def keys_at(self, rows: Array, *, by_pixels: bool) -> Keys:
        raise _no_index()


def _no_index() -> UsageError:
    return UsageError("This needs every row at once, which a stream does not have. Use a ChatDataset.")


@dataclass(frozen=True)
class _Items:
    """The items of one step, each of which is a row or a pack of rows."""

    stream: "ChatStream"
    rows: _Batch
    members: list[range]

    def __getitem__(self, index: int) -> Any:
        items = [self.stream._item(self.rows, member) for member in self.members[index]]
        return items[0] if self.stream.max_length is None else items

    def get_batch(self, indices: Iterable[int]) -> dict[str, Any]:
        members = [member for index in indices for member in self.members[index]]
        if self.stream.max_length is None:
            return self.rows.get_batch(members)
        return packed_batch(
            list(map(self.rows.example, members)), self.rows.processor, self.stream.dummy_image
        )


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _sample(dataset: BaseChatDataset, index: int) -> Sample:
    return dataset[index]


class ChatStream(Stream):
    """The samples of a `ChatDataset`, with no index: shards are read as they are needed.

    Give it to a `Loader`, which can save and resume its position, or iterate over it, also through torch's
    `DataLoader`. Every row comes once an epoch over all ranks and workers. `data` may also be a
    `datasets.IterableDataset`. `data`, `processor`, `task`, `train`, `columns`, `keep`, `skip_bad`,
    `transform`, `plain_text`, `media_root`, `confine_media` and `storage_options` are as for `ChatDataset`.
    `shuffle`, `seed`, `rank`, `world_size` and `uneven` are as for a `Loader`, which takes
    each from the stream where it has its own default.

    Raises:
        LoadstoneError: When it reaches a bad row, or a shard that is missing, cut off or replaced.
    """

    def __init__(
        self,
        data: Data,
        processor: Processor,
        *,
        task: Task = "sft",
        train: bool = True,
        columns: Mapping[str, str | None] | None = None,
        keep: Iterable[str] = (),
        skip_bad: bool | Literal["decode"] = False,
        transform: TransformFunction | None = None,
        plain_text: bool = False,
        media_root: StrPath | None = None,
        confine_media: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "exact",
    ) -> None:
        if not isinstance(skip_bad, bool):
            check_choice("skip_bad", skip_bad, ("decode",))
        super().__init__(shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, uneven=uneven)
        files = DataFiles(
            data,
            processor,
            is_streamed=True,
            task=task,
            train=train,
            columns=columns,
            keep=keep,
            plain_text=plain_text,
            media_root=media_root,
            confine_media=confine_media,
            storage_options=storage_options,
        )
        self.processor, self.task, self.train = processor, files.task, files.train
        self.dummy_image = False
        streamed = StreamedFiles(files, decide_now=bool(skip_bad))
        changing = None if transform is None else Transform(transform)
        self._parts = [_Part(streamed, changing, skip_bad, names=(_name_of(transform),))]
        self._item: ItemFunction = _sample

    @property
    def sources(self) -> Sequence[StreamedFiles]:  # type: ignore[override]
        return [part.files for part in self._parts]

    @property
    def fingerprint(self) -> str:
        """Tells these samples from others, by the names, sizes and versions of the shards."""
        own = [part.files.fingerprint + " filtered" * len(part.predicates) for part in self._parts]
        return digest_of("stream", own, self.weights, self.processor.fingerprint, self.train, self.max_length)

    @property
    def pipeline(self) -> str:
        return digest_of(self.fingerprint, [(part.names, part.skip_bad) for part in self._parts])

    @property
    def problems(self) -> list[Problem]:
        """The rows that `skip_bad` has left out so far in this process, each with its cause."""
        return [problem for part in self._parts for problem in list(part.problems.values())]

    @property
    def skipped(self) -> int:
        """How many those are."""
        return len(self.problems)

    def filter(self, predicate: Callable[..., object]) -> Self:
        """Return a stream of the rows for which `predicate` is true.

        It gets the row, and its plan if it has a second argument. It must depend on those alone. Raises
        `UsageError` on a packed stream.
        """
        self._refuse_packed("Filter")
        checked, name = checked_predicate(predicate), _name_of(predicate)
        _filters_made[name] += 1
        name = f"{name} {_filters_made[name]}"
        parts = [replace(p, predicates=(*p.predicates, checked), names=(*p.names, name)) for p in self._parts]
        return self._changed(_parts=parts)

    def pack(self, max_length: int | None = None, *, dummy_image: bool = False) -> Self:
        """Return a stream of rows of at most `max_length` tokens, each a list of whole samples.

        `max_length` and `dummy_image` are as for `PackedDataset`. Raises `UsageError` for a model that cannot
        be packed.
        """
        self._refuse_packed("Pack only once, and pack")
        length = packed_length(self.processor, self.task, max_length)
        return self._changed(max_length=length, dummy_image=flag("dummy_image", dummy_image))

    def _refuse_packed(self, doing: str) -> None:
        if self.max_length is not None:
            raise UsageError(f"This stream is packed already. {doing} before that.")

    @staticmethod
    def mixed(streams: Sequence["ChatStream"], shares: Sequence[float] | None, seed: int) -> "ChatStream":
        """Use `mix`."""
        for stream in streams:
            stream._refuse_packed("Mix")
            if stream.weights or (shares and len(stream._parts) > 1):
                raise UsageError("A mix with weights cannot be part of another. Give all streams to one mix.")
        given = zip(streams, shares or [1.0] * len(streams), strict=True)
        parts = [part for stream, share in given if share for part in stream._parts]
        mixed = streams[0]._changed(_parts=parts, weights=shares and [share for share in shares if share])
        mixed.cursor.shuffle = any(stream.cursor.shuffle for stream in streams)
        mixed.cursor.seed = seed or mixed.cursor.seed
        return mixed

    def with_items(self, function: ItemFunction) -> Self:
        """The same stream, with `function(rows, i)` for each sample. `rows` is a dataset of one batch."""
        return self._changed(_item=function)

    def collator(
        self, *, framework: Framework = "torch", dummy_image: bool | None = None
    ) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """Return a picklable function from a packed stream's rows to a batch, as `PackedDataset` does.

        `framework` is "torch" or "numpy". `dummy_image` is the stream's unless given. Raises `UsageError`
        unless the stream is packed.
        """
        if self.max_length is None:
            raise UsageError("This stream is not packed. Collate its samples with processor.collator().")
        check_framework(framework)
        dummy = self.dummy_image if dummy_image is None else flag("dummy_image", dummy_image)
        return packed_collator(self.processor, framework=framework, dummy_image=dummy)

    def finish_on_device(self, batch: Any) -> Any:
        return finished(batch, self.processor)

    def admit(self, source: int, value: Any, seed: int, epoch: int) -> Admitted | None:
        part, (reader, record) = self._parts[source], value
        row = _Row(reader, record, None)
        if part.transform:
            row = _Row(
                reader, record, partial(part.transform, row=(record.file, record.id), draws=(seed, epoch))
            )
        if not (part.predicates or part.skip_bad or self.max_length):
            return Admitted(row, 0, 0)
        with reader.located(record):
            try:
                return self._examined(part, row)
            except LoadstoneError as error:
                if not part.skip_bad:
                    raise
                part.problems[record.file, record.id] = reader.problem(record, error)
                return None

    def admitted_at_once(self, source: int) -> int:
        return _FETCHED_AT_ONCE if self._parts[source].files.fetches_media else 1

    def _examined(self, part: _Part, row: _Row) -> Admitted | None:
        def planned() -> tuple[Conversation, Plans]:
            nonlocal row
            if row.planned is None:
                conversation = row.conversation()
                row = row._replace(planned=(conversation, plans_of(conversation, self.processor)))
                if conversation.media and row.reader.origins[row.record.file].schema.root.folder.has_latency:
                    part.files.fetches_media = True
            return cast(tuple[Conversation, Plans], row.planned)

        for predicate, wants_plan in part.predicates:
            if not predicate(
                row.reader.row(row.record), *([one_or_both(planned()[1])] if wants_plan else [])
            ):
                return None
        if part.skip_bad == "decode":
            resize_example(*planned(), self.processor)
        if not (part.skip_bad or self.max_length):
            return Admitted(row, 0, 0)
        conversation, plans = planned()
        length = max(plan.length for plan in plans.values())
        if self.max_length and length > self.max_length:
            raise past_max_length("it", length, self.max_length)
        # Media that were fetched or transformed wait with the row until its pack is due.
        return Admitted(row, length, size_of([medium.source for medium in conversation.media]))

    def nothing_admitted(self) -> None:
        if problems := self.problems:
            raise RowError(f"Every row is bad. The first is {problems[0]}")

    def dataset_of(self, units: list[Unit]) -> _Items:
        members, start = [], 0
        for unit in units:
            members.append(range(start, start := start + len(unit)))
        return _Items(self, _Batch(self, [item.value for unit in units for item in unit]), members)

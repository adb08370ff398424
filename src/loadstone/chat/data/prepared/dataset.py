"""Random access to a folder that `prepare` wrote."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from loadstone.chat.data.identity import Keys, keys_of
from loadstone.chat.data.indexing import check_processor, digest_of, position_of
from loadstone.chat.data.prepared import index, source_store
from loadstone.chat.data.prepared.manifest import (
    LENGTHS,
    MANIFEST,
    REPAIR,
    SHARDS,
    UNFINISHED,
    Manifest,
    Shard,
    check_shards,
    find,
    read_manifest,
)
from loadstone.chat.data.prepared.old.version_1 import UnindexedShards, refuse_wrong_frames
from loadstone.chat.data.prepared.old.version_2 import keys_from
from loadstone.chat.data.prepared.stored_rows import parted, stored_plans
from loadstone.chat.data.transforms import Transform, Transformable, TransformFunction
from loadstone.chat.data.views import one_or_both
from loadstone.chat.examples import Example, plans_of, resize_example
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.plan import Plan
from loadstone.chat.processor import Processor
from loadstone.chat.resized import Resized
from loadstone.errors import FormatError, LoadstoneError, MismatchError, MissingFileError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.cache import DiskCache, home
from loadstone.io.locations import Location, local_path
from loadstone.limits import parse_size
from loadstone.tensors.frameworks import Array

T = TypeVar("T")


def _open_manifest(folder: Location) -> Manifest:
    if (folder / MANIFEST).is_file():
        return read_manifest(folder)
    if (folder / UNFINISHED).is_folder():
        raise FormatError(
            f"{folder}: it is not finished. Run the same `loadstone prepare` again to complete it."
        )
    raise MissingFileError(
        f"{folder}: there is no {MANIFEST} here. Give the folder that `loadstone prepare` wrote."
    )


def _read_into_array(file: Any, offset: int, size: int) -> Any:
    """Pixels are read where they will stay, with no copy after it."""
    file.seek(offset)
    if size < 1 << 16:
        return file.read(size)
    content = np.empty(size, np.uint8)
    return content[: file.readinto(content)].data


class PreparedDataset(Transformable):
    """The samples in a prepared folder, each exactly as the processor makes it from the source row.

    Args:
        folder: What `prepare` wrote, or its URI.
        processor: One with the same model files and options as there.
        transform: As for `ChatDataset`. It needs a folder with store="source".
        storage_options: The settings and credentials for a URI.
        cache_dir: Keeps what is read from a URI. By default it is under LOADSTONE_HOME.
        cache_size: The most that it keeps, such as "50GB". 0 keeps nothing.

    Raises:
        MismatchError: The processor is another, or the folder is replaced while it is open.
        FormatError: The folder is unfinished or damaged.
    """

    def __init__(
        self,
        folder: StrPath,
        processor: Processor,
        *,
        transform: TransformFunction | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: StrPath | None = None,
        cache_size: int | str = "10GB",
    ) -> None:
        check_processor(processor)
        self.processor = processor
        self._folder = Location.of(folder, storage_options)
        self._stat = (self._folder / MANIFEST).stat()
        self._manifest = _open_manifest(self._folder)
        config = self._manifest.config
        if difference := config.difference(processor):
            raise MismatchError(
                f"{self._folder}: it was prepared with another processor ({difference}). "
                "Load the processor as it was then, or prepare the data again."
            )
        if transform and not self._keeps_source:
            raise UsageError(
                f"{self._folder}: it holds tokens and pixels, which a transform cannot change. "
                'Prepare the data with --store source (store="source").'
            )
        check_shards(self._folder, self._manifest)
        refuse_wrong_frames(self._folder, self._manifest)
        self.task, self.train = config.task, config.train
        self._transform = transform and Transform(transform)
        self._starts = np.cumsum([0, *(shard.rows for shard in self._manifest.shards)])
        self._unindexed = UnindexedShards(config.fingerprint)
        blocks = home() / "prepared" if cache_dir is None else local_path(cache_dir, "A cache")
        self._cache = DiskCache(blocks.absolute(), 0 if cache_size in (0, "0") else parse_size(cache_size))

    def __len__(self) -> int:
        return self._manifest.rows

    def _check_not_replaced(self) -> None:
        if (stat := (self._folder / MANIFEST).stat()) == self._stat:
            return
        if stat is None or read_manifest(self._folder).content != self._manifest.content:
            raise MismatchError(f"{self._folder}: it has been replaced since it was opened. Open it again.")
        self._stat = stat

    @contextmanager
    def _same_folder(self) -> Iterator[None]:
        """What looks like damage may be another dataset, written in this one's place."""
        try:
            yield
        except LoadstoneError:
            self._check_not_replaced()
            raise

    def _from_index(self, shard: Shard, what: str, take: Callable[[index.Read], T]) -> T:
        location = find(self._folder, self._manifest, f"{SHARDS}/{shard.name}")
        cached = partial(location.read_cached, self._cache, f"{self._manifest.content} {shard}")
        with self._same_folder():
            try:
                if location.local_path:
                    with location.open() as file, location.errors():
                        return take(partial(_read_into_array, file))
                try:
                    return take(cached)
                except index.DamageError:  # the copy at the URI may have been repaired since
                    return take(partial(cached, fresh=True))
            except index.DamageError:
                raise FormatError(f"{location}: {what} is damaged (the checksum differs). {REPAIR}") from None

    def _stored(self, row: int, *, pixels: bool) -> tuple[Resized, bytes | None]:
        """The row, and its notes if the shard has any."""
        row = position_of(row, len(self))
        number = int(self._starts.searchsorted(row, side="right")) - 1
        shard, at = self._manifest.shards[number], row - int(self._starts[number])
        if shard.index:
            return self._from_index(
                shard, f"its row {at}", lambda read: index.read_row(read, shard, at, pixels=pixels)
            )
        with self._same_folder():
            stored = self._unindexed.read(self._folder / SHARDS / shard.name, shard.rows, at)
        # Nothing in such a shard ties it to the manifest.
        self._check_not_replaced()
        return stored, None

    def _medium(self, location: Location, size: int) -> bytes:
        return location.read_cached(self._cache, location.base_name, 0, size)

    def _source(self, row: int) -> tuple[Resized, Conversation]:
        stored, _ = self._stored(row, pixels=False)
        with self._same_folder():
            conversation = source_store.conversation_of(stored, self.train)
            return stored, source_store.with_media(conversation, self._folder, self._medium)

    @contextmanager
    def conversation(self, index: int) -> Iterator[Conversation]:
        if not self._keeps_source:
            raise UsageError(
                f"{self._folder}: it holds tokens, and no conversations. Give the view to prepare, "
                'as in prepare(dataset.by_answer(), ...), or prepare the data with store="source".'
            )
        conversation, row = self._source(index)[1], (0, position_of(index, len(self)))
        yield self._transform(conversation, row) if self._transform else conversation

    def _planned(self, row: int) -> tuple[Conversation, dict[str, Plan]]:
        stored, conversation = self._source(row)
        if self._transform:
            conversation = self._transform(conversation, (0, position_of(row, len(self))))
        plans = plans_of(conversation, self.processor)
        if not self._transform:
            source_store.check_plans(stored, plans, self._folder)
        return conversation, plans

    @property
    def _keeps_source(self) -> bool:
        return self._manifest.config.store == "source"

    def example(self, index: int) -> Example:
        if self._keeps_source:
            return resize_example(*self._planned(index), self.processor)
        return parted(self._stored(index, pixels=True)[0])

    def row(self, index: int) -> Any:
        return parted(self._stored(index, pixels=False)[0]).kept

    def plan(self, index: int) -> Any:
        if self._keeps_source:
            return one_or_both(self._planned(index)[1])
        stored, notes = self._stored(index, pixels=False)
        return one_or_both(stored_plans(parted(stored), notes))

    def reference(self, index: int) -> Any:
        if self.task != "prompt":
            raise UsageError('No answer is held back. Prepare the data with task="prompt".')
        return parted(self._stored(index, pixels=False)[0]).reference

    @cached_property
    def _stored_lengths(self) -> Array:
        location = find(self._folder, self._manifest, LENGTHS)
        with self._same_folder():
            # The values end the file, and the manifest has their count and sum, so no header is needed.
            tail = location.read()[-4 * len(self) :]
            lengths = np.frombuffer(tail, "<i4", len(tail) // 4)
            if len(lengths) != len(self) or lengths.sum(dtype=np.int64) != self._manifest.tokens:
                raise FormatError(f"{location}: it does not agree with the manifest. Copy the folder again.")
        self._check_not_replaced()
        return lengths

    def lengths_at(self, rows: Array) -> Array:
        if self._transform:
            return np.array(
                [max(each.length for each in self._planned(row)[1].values()) for row in rows], np.int64
            )
        return np.asarray(self._stored_lengths[rows], np.int64)

    def _shard_keys(self, shard: Shard) -> Keys:
        return self._from_index(shard, "its index", lambda read: index.read_keys(read, shard))

    def keys_at(self, rows: Array, *, by_pixels: bool) -> Keys:
        is_current = self._manifest.config.rules > 0
        if self._keeps_source and (by_pixels or not is_current):
            return Keys.of(keys_of(self._source(row)[1], by_pixels=by_pixels) for row in rows)
        if not is_current:
            return Keys.of(keys_from(self.example(row)) for row in rows)
        return Keys.joined(map(self._shard_keys, self._manifest.shards)).at(rows)

    @property
    def fingerprint(self) -> str:
        return digest_of(self._manifest.content, self._manifest.config.fingerprint)

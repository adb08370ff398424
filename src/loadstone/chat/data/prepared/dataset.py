"""Random access to a folder that `prepare` wrote."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from loadstone.chat.data.identity import Keys, RowKeys, key_of
from loadstone.chat.data.indexing import check_processor, digest_of, position_of
from loadstone.chat.data.prepared import index, source_store
from loadstone.chat.data.prepared.cache import BlockCache
from loadstone.chat.data.prepared.manifest import (
    LENGTHS,
    MANIFEST,
    REPAIR,
    SHARDS,
    UNFINISHED,
    Manifest,
    Shard,
    check_shards,
    read_manifest,
)
from loadstone.chat.data.prepared.shards import UnindexedShards
from loadstone.chat.data.prepared.stored_rows import parted, stored_plans
from loadstone.chat.data.views import Examples, one_or_both
from loadstone.chat.examples import Example, plans_of, resize_example
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.plan import Plan
from loadstone.chat.processor import Processor
from loadstone.chat.resized import Resized
from loadstone.datasets.copies import home
from loadstone.errors import FormatError, LoadstoneError, MismatchError, MissingFileError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location, local_path
from loadstone.limits import parse_size
from loadstone.rows.row_file import read_range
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


class PreparedDataset(Examples):
    """The samples in a prepared folder, each exactly as the processor makes it from the source row.

    Args:
        folder: What `prepare` wrote, or its URI.
        processor: One with the same model files and options as there.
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
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: StrPath | None = None,
        cache_size: int | str = "10GB",
    ) -> None:
        check_processor(processor)
        self.processor = processor
        self._folder = Location.of(folder, storage_options)
        self._stamp = (self._folder / MANIFEST).stamp()
        self._manifest = _open_manifest(self._folder)
        if difference := self._manifest.recipe.difference(processor):
            raise MismatchError(
                f"{self._folder}: it was prepared with another processor ({difference}). "
                "Load the processor as it was then, or prepare the data again."
            )
        check_shards(self._folder, self._manifest)
        self.task, self.train = self._manifest.recipe.task, self._manifest.recipe.train
        self._starts = np.cumsum([0, *(shard.rows for shard in self._manifest.shards)])
        self._unindexed = UnindexedShards(self._manifest.recipe.fingerprint)
        size = 0 if cache_size in (0, "0") else parse_size(cache_size)
        blocks = home() / "prepared" if cache_dir is None else local_path(cache_dir, "A cache")
        self._cache = BlockCache(blocks.absolute(), size) if size and not self._folder.is_local else None

    def __len__(self) -> int:
        return self._manifest.rows

    def _check_not_replaced(self) -> None:
        location = self._folder / MANIFEST
        if (stamp := location.stamp()) == self._stamp and self._folder.is_local:
            return
        if stamp is None or read_manifest(self._folder) != self._manifest:
            raise MismatchError(f"{self._folder}: it has been replaced since it was opened. Open it again.")
        self._stamp = stamp

    @contextmanager
    def _same_folder(self) -> Iterator[None]:
        """What looks like damage may be another dataset, written in this one's place."""
        try:
            yield
        except LoadstoneError:
            self._check_not_replaced()
            raise

    def _from_index(self, shard: Shard, what: str, take: Callable[[index.Read], T]) -> T:
        location = self._folder / SHARDS / shard.name
        with self._same_folder():
            try:
                if location.is_local:
                    with location.open() as file, location.errors():
                        return take(partial(_read_into_array, file))
                if self._cache is None:
                    return take(partial(read_range, location))
                key = f"{self._manifest.content} {shard}"
                try:
                    return take(partial(self._cache.read, location, key))
                except index.DamageError:  # the copy at the URI may have been mended since
                    return take(partial(self._cache.read, location, key, fresh=True))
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
        if self._cache is None:
            return location.read()
        return self._cache.read(location, location.base_name, 0, size)

    def _planned(self, row: int) -> tuple[Conversation, dict[str, Plan]]:
        stored, _ = self._stored(row, pixels=False)
        with self._same_folder():
            conversation = source_store.conversation_of(stored, self.train)
            conversation = source_store.with_media(conversation, self._folder, self._medium)
        plans = plans_of(conversation, self.processor)
        source_store.check_plans(stored, plans, self._folder)
        return conversation, plans

    @property
    def _keeps_source(self) -> bool:
        return self._manifest.recipe.store == "source"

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
    def _lengths(self) -> Array:
        location = self._folder / LENGTHS
        with self._same_folder():
            # The values end the file, and the manifest has their count and sum, so no header is needed.
            tail = location.read()[-4 * len(self) :]
            lengths = np.frombuffer(tail, "<i4", len(tail) // 4)
            if len(lengths) != len(self) or lengths.sum(dtype=np.int64) != self._manifest.tokens:
                raise FormatError(f"{location}: it does not agree with the manifest. Copy the folder again.")
        self._check_not_replaced()
        return lengths

    def lengths_at(self, rows: Array) -> Array:
        return np.asarray(self._lengths[rows], np.int64)

    def _shard_keys(self, number: int) -> Keys:
        shard = self._manifest.shards[number]
        if shard.index:
            return self._from_index(shard, "its index", lambda read: index.read_keys(read, shard))
        stored = (self._stored(row, pixels=True)[0] for row in range(*self._starts[number : number + 2]))
        return Keys.of(map(_keys_from_pixels, stored))

    def keys_at(self, rows: Array) -> Keys:
        return Keys.joined(map(self._shard_keys, range(len(self._manifest.shards)))).at(rows)

    @property
    def fingerprint(self) -> str:
        return digest_of(self._manifest.content, self._manifest.recipe.fingerprint)


def _keys_from_pixels(row: Resized) -> RowKeys:
    media = tuple(key_of(pixels.tobytes()) for pixels in row.pixels)
    return RowKeys(key_of((key_of(row.input_ids.tobytes()), index.token_checksum(row), media)), 0, media)

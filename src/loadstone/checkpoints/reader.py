"""The one parse that opening, loading, scanning and converting share."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from loadstone.arguments import check_limits
from loadstone.checkpoints.formats import joblib
from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.detect import container_at, container_of
from loadstone.checkpoints.formats.other_copies import refuse_differing_copies
from loadstone.checkpoints.formats.pickle_stream import storage_from_bytes
from loadstone.errors import UsageError, warn
from loadstone.io.locations import Location
from loadstone.io.sources import Source, as_source, name_of, open_source, reading_ahead
from loadstone.limits import MIB, Limits
from loadstone.pickles import builders
from loadstone.pickles.context import Builder, Context, Trusted
from loadstone.pickles.nesting import check_graph
from loadstone.pickles.renames import Renames
from loadstone.tensors.factory import TensorFactory
from loadstone.tensors.tensor import Tensor

_FILES_KEPT_OPEN = 8
_FEW_TENSORS = 64
_FEW_BYTES = 64 * MIB

BUILDERS = {
    **builders.BUILDERS,
    **joblib.BUILDERS,
    "torch.storage._load_from_bytes": Builder(storage_from_bytes),
}


@contextmanager
def collector_paused() -> Iterator[None]:
    """A parse makes many objects and no garbage, so each collection would walk them all for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CheckpointReader:
    """One open source. `describe` is the inert pass, and `build` repeats it with real values."""

    def __init__(
        self,
        source: Source,
        rename: Mapping[str, str] | Renames | None,
        limits: Limits,
        python2_encoding: str = "utf-8",
        *,
        container: Container | None = None,
    ) -> None:
        check_limits(limits)
        source = as_source(source)
        self.name = name_of(source)
        self.limits = limits
        self.renames = rename if isinstance(rename, Renames) else Renames(rename)
        self._python2_encoding = python2_encoding
        self._stream: tuple[Any, int] | None = None
        self.container: Container
        with collector_paused():
            if container is not None:
                self.container = container
            elif isinstance(source, Location):
                self.container = container_at(source, limits)
            else:
                with suppress(AttributeError, OSError, ValueError):
                    self._stream = (source, source.tell())  # type: ignore[union-attr]
                self.container = container_of(open_source(source), limits)
        if len(self.container.blobs) <= _FILES_KEPT_OPEN:
            for blob in self.container.blobs:
                blob.keep_open()
        self.context = self._new_context(TensorFactory(), None)

    def _new_context(self, factory: TensorFactory, trusted: Trusted | None) -> Context:
        return Context(
            BUILDERS,
            name=self.name,
            input_bytes=self.container.size,
            limits=self.limits,
            renames=self.renames,
            factory=factory,
            trusted=trusted,
            python2_encoding=self._python2_encoding,
        )

    def read(self, container: Container, context: Context) -> Any:
        with collector_paused():
            try:
                tree = container.read(context)
                context.fragile.check(self.name)
            except BaseException:
                context.fragile.empty()
                raise
        return tree

    def describe(self) -> Any:
        tree = self.read(self.container, self.context)
        max_edges = self.limits.objects_for(self.container.size)
        with collector_paused():
            for root in () if self.container.is_flat else (tree, self.container.constants):
                check_graph(root, self.limits.max_depth, max_edges, self.name)
        return tree

    def build(self, factory: TensorFactory, trusted: Trusted | None) -> Any:
        return self.read(self.container, self._new_context(factory, trusted))

    @property
    def parallel_reads(self) -> int | None:
        """How many threads should read tensors: 1 where reads are fast only in order, else any number."""
        return 1 if any(blob.whole.prefers_order for blob in self.container.blobs) else None

    def read_ahead(self, tensors: Iterable[Tensor] | None = None) -> AbstractContextManager[None]:
        """Put this around a pass over `tensors`, or over all. Remote files are then fetched ahead of it."""
        blobs = [blob for blob in self.container.blobs if blob.whole.prefers_order]
        if blobs and tensors is not None:
            sizes = [tensor.nbytes for tensor in tensors]
            # A few small tensors of a large file cost less to fetch one by one.
            if len(sizes) < _FEW_TENSORS and sum(sizes) < min(_FEW_BYTES, self.container.size // 2):
                blobs = []
        return reading_ahead(blobs)

    def check_files(self, world_size: int | None) -> None:
        """Refuse a folder that may lack a rank, or that holds two different sets of the same weights."""
        if world_size is not None and (type(world_size) is not int or world_size < 1):
            raise UsageError(f"world_size must be the number of ranks, not {world_size!r}.")
        self.container.check_world_size(world_size)
        refuse_differing_copies(self.container, self._describe_apart)

    def _describe_apart(self, container: Container) -> Any:
        context = Context(
            BUILDERS,
            name=self.name,
            input_bytes=container.size,
            limits=self.limits,
            renames=Renames(None),
            factory=TensorFactory(),
        )
        return self.read(container, context)

    def use_checksums(self, verify: bool) -> None:
        """Call this after `describe`, whose samples of a few values must not cost a read of everything."""
        for blob in self.container.blobs:
            blob.checksums = "never" if not verify else "whole" if blob.has_latency else "slices"

    @contextmanager
    def checksums_deferred(self, *, may_skip: bool = False) -> Iterator[None]:
        """Put this around a pass whose values are used only after it. Files' checksums then cost no reads.

        With `may_skip`, a remote file of which little was read is not fetched for its checksum.
        """
        blobs = [*self.container.blobs, *(b for part in self.container.parts.values() for b in part.blobs)]
        checksums = {blob.file_checksum: blob.whole for blob in blobs if blob.file_checksum}
        try:
            for checksum in checksums:
                checksum.is_deferred, checksum.bytes_read = True, 0
            for blob in self.container.blobs:
                blob.defers_checksums = True
            yield
        finally:
            for blob in self.container.blobs:
                blob.defers_checksums = False
            for checksum in checksums:
                checksum.is_deferred = False
        for part in self.container.parts.values():
            for storage in part.storages.values():
                storage.verify_after_part()
        for checksum, blob in checksums.items():
            least = checksum.content.nbytes // 2 if may_skip and blob.has_latency else 0
            if checksum.bytes_read > least:
                checksum.content.verify()

    def finish(self) -> None:
        """Tell the caller what was passed over, and leave an open file where `pickle.load` would."""
        self.renames.warn_of_unused(self.name)
        container = self.container
        more_follows = container.end is not None and bool(container.unread)
        if self._stream and not any(blob.stored_size for blob in container.blobs):
            stream, start = self._stream
            with suppress(OSError):
                stream.seek(start + (container.end or container.size))
        elif more_follows:
            warn(
                f"{self.name}: {container.unread[0].what}, and were not read. If it holds several pickles, "
                "open it with 'rb' and load from that file once for each."
            )

"""An open checkpoint: its structure is read, and its tensors are not."""

import json
import math
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self, cast

from loadstone.checkpoints.reader import CheckpointReader, collector_paused
from loadstone.checkpoints.weights.metadata import to_metadata
from loadstone.checkpoints.weights.paths import TensorGraph
from loadstone.checkpoints.weights.placeholders import refuse_valueless
from loadstone.checkpoints.weights.selection import ALLOW_PARTIAL, Weights
from loadstone.errors import FormatError, LoadstoneError
from loadstone.io.locations import StorageOptions
from loadstone.io.sources import Source, as_source
from loadstone.limits import Limits
from loadstone.pickles.graph import Edge
from loadstone.tensors.composite import Composite
from loadstone.tensors.frameworks import Framework, check_framework, torch_device
from loadstone.tensors.memory import Memory
from loadstone.tensors.tensor import Tensor
from loadstone.tensors.torch_factory import factory_for

CONVERTED_METADATA = "loadstone.metadata"
"""The safetensors header entry in which `convert` keeps a checkpoint's other values."""


class Checkpoint:
    """What `loadstone.open` gives. Use it in a `with` block, or call `close`."""

    format: str
    """The container, such as "torch-zip", "torch-legacy", "pickle" or "safetensors"."""
    tree: Any
    """The object graph, with unread `Tensor`s and `Stub` stand-ins."""

    def __init__(
        self, reader: CheckpointReader, *, verify: bool = True, world_size: int | None = None
    ) -> None:
        self._reader = reader
        try:
            self.tree = reader.describe()
            reader.check_files(world_size)
            reader.use_checksums(verify)
            reader.finish()
        except BaseException:
            self.close()
            raise
        self.format = reader.container.format

    @cached_property
    def _graph(self) -> TensorGraph:
        with collector_paused():
            return TensorGraph(self._reader.name, self.tree, self._reader.container.constants)

    @property
    def _starts(self) -> list[Edge]:
        return list(zip(("", self._reader.container.constants_path), self._graph.roots, strict=True))

    @cached_property
    def _weights(self) -> Weights:
        return Weights(self._graph, self._starts, self._reader.container, self._reader.context)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Every tensor and numeric array in the file, by path. A sparse tensor appears as its parts."""
        if self._reader.container.is_flat and "" not in self.tree:
            return MappingProxyType(dict(self.tree))
        with collector_paused():
            return MappingProxyType(self._graph.flatten(self._starts))

    def state_dict(
        self,
        select: str | None = None,
        *,
        framework: Framework = "numpy",
        device: Any = None,
        allow_partial: bool = False,
    ) -> dict[str, Any]:
        """Return the weights by key, or the tensors under the path `select`.

        Args:
            select: The path of the weights within the checkpoint. By default they are found.
            framework: "numpy" or "torch", for the tensors.
            device: Where torch tensors go. They pass through a small buffer, with no whole copy on the host.
            allow_partial: Also take one shard of a checkpoint, and weights that are empty or meta.

        Raises:
            UsageError: The file has no weights, has several sets, or holds only a part of a model.
            FormatError: The values are damaged.
        """
        check_framework(framework)
        target = torch_device(device, framework)
        chosen = self._weights.select(select, marked_shards=True, allow_partial=allow_partial)
        if not allow_partial:
            refuse_valueless(self._reader.name, chosen, ALLOW_PARTIAL)
        factory = factory_for(framework, Memory(readers=self._reader.parallel_reads), target)
        dense = [value for value in chosen.values() if isinstance(value, Tensor)]
        with self._reader.checksums_deferred(), self._reader.read_ahead(dense):
            factory.preload(tensor._storage for tensor in dense if tensor._storage)
        made: dict[int, Any] = {}
        for key, value in chosen.items():
            try:
                if id(value) not in made:
                    made[id(value)] = (
                        factory.composite(value) if type(value) is Composite else factory.dense(value)
                    )
            except LoadstoneError:
                raise
            except (RuntimeError, ValueError, TypeError) as error:
                raise FormatError(
                    f"{self._reader.name}: the tensor {key} is not valid ({error}). Save the file again."
                ) from error
        weights: Any = {key: made[id(value)] for key, value in chosen.items()}
        if versions := self._weights.module_versions(select):
            weights = OrderedDict(weights)
            weights._metadata = versions  # load_state_dict migrates old layers by it
        return cast(dict[str, Any], weights)

    def metadata(self) -> dict[str, Any]:
        """Return everything that is not a tensor, as JSON-ready data."""
        return self._metadata(math.inf)

    def _metadata(self, max_items: float) -> dict[str, Any]:
        container = self._reader.container
        with collector_paused():
            with suppress(KeyError, ValueError, RecursionError):
                return to_metadata(json.loads(container.header[CONVERTED_METADATA]), max_items)
            return (
                container.header
                | to_metadata(container.metadata, max_items)
                | to_metadata(self.tree, max_items)
            )

    def close(self) -> None:
        """Release the files. Values that were read stay valid."""
        self._reader.container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self._reader.name!r}, {self.format}>"


def open(
    source: Source,
    *,
    verify: bool = True,
    world_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> Checkpoint:
    """Read the structure of a checkpoint or pickle, without running anything that it names.

    Args:
        source: A file, a model's or a trainer's folder, a URI, bytes, or a binary file.
        verify: Compare checksums as tensors are read. The first slice of a local one then reads all of it.
        world_size: How many ranks wrote the folder, for per-rank safetensors files that do not show it.
        rename: Old dotted names of modules or classes, and their new ones.
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        A checkpoint whose tensors are still unread. Close it, or use it in a `with` block.

    Raises:
        FormatError: The content is damaged, cut off or not a checkpoint.
        LimitError: It goes past `limits`.
        FileError: It is missing or cannot be read.
        DownloadError: A transfer failed, or the remote file changed.
    """
    reader = CheckpointReader(as_source(source, storage_options), rename, limits)
    return Checkpoint(reader, verify=verify, world_size=world_size)

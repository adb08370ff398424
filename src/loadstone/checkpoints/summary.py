"""What `loadstone inspect` reports about a checkpoint."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from loadstone.checkpoints.checkpoint import Checkpoint
from loadstone.checkpoints.security.danger import harm_of
from loadstone.checkpoints.weights.statistics import statistics_of
from loadstone.errors import UsageError
from loadstone.masking import mask
from loadstone.tensors.composite import Composite
from loadstone.tensors.tensor import Tensor, identity


def _described(tensor: Tensor | Composite) -> tuple[str, Tensor, int]:
    """The name of the dtype, a tensor of the real values, and the bytes in the file."""
    if isinstance(tensor, Tensor):
        return tensor.dtype_name, tensor, tensor.nbytes
    return tensor.layout, tensor.dequantize(), sum(part.nbytes for part in tensor.parts.values())


def _whole_or_parts(tensors: Iterable[Tensor | Composite]) -> Iterator[Tensor | Composite]:
    for tensor in tensors:
        yield from tensor.parts.values() if isinstance(tensor, Composite) and not tensor.decode else (tensor,)


def totals(tensors: Iterable[Tensor | Composite]) -> dict[str, Any]:
    """Counts by dtype. Tied tensors count once."""
    by_dtype: dict[str, dict[str, int]] = {}
    for tensor in {identity(t) if isinstance(t, Tensor) else t: t for t in _whole_or_parts(tensors)}.values():
        dtype, values, nbytes = _described(tensor)
        row = by_dtype.setdefault(dtype, {"tensors": 0, "parameters": 0, "bytes": 0})
        row["tensors"] += 1
        row["parameters"] += values.size
        row["bytes"] += nbytes
    sums = {key: sum(row[key] for row in by_dtype.values()) for key in ("tensors", "parameters", "bytes")}
    return {**sums, "by_dtype": dict(sorted(by_dtype.items(), key=lambda item: -item[1]["bytes"]))}


def _listed(checkpoint: Checkpoint) -> dict[str, Tensor | Composite]:
    """`checkpoint.tensors`, with each block-quantized tensor in the place of its encoded bytes."""
    encoded: dict[int, tuple[str, Tensor | Composite]] = {
        id(part): (f".{name}", node)
        for node in checkpoint._graph.containers()
        if isinstance(node, Composite) and node.decode
        for name, part in node.parts.items()
    }
    listed = {}
    for path, tensor in checkpoint.tensors.items():
        suffix, whole = encoded.get(id(tensor), ("", tensor))
        listed[path.removesuffix(suffix)] = whole
    return listed


def summarize(
    checkpoint: Checkpoint, *, with_statistics: bool = False, max_items: float = math.inf
) -> dict[str, Any]:
    reader = checkpoint._reader
    choice = checkpoint._weights.choose()
    try:
        weights = totals(checkpoint._weights.select(None).values())
    except UsageError:
        weights = None
    listed = _listed(checkpoint)
    described = {path: _described(tensor) for path, tensor in listed.items()}
    shard = checkpoint._weights.shard
    summary = {
        "path": reader.name,
        "format": checkpoint.format,
        "file_bytes": reader.container.size,
        "weights": weights and {"path": choice.path, **weights},
        "other_candidates": choice.others,
        "is_shard": bool(shard and shard.has_partial_tensors),
        "notes": checkpoint._weights.notes + checkpoint._weights.problems,
        "totals": totals(listed.values()),
        "tensors": {
            path: {"dtype": dtype, "shape": values.shape, "bytes": nbytes, "meta": values.is_meta}
            for path, (dtype, values, nbytes) in described.items()
        },
        "metadata": mask(checkpoint._metadata(max_items)),
        "foreign_names": [
            {"name": name, "danger": harm_of(*mention.as_stored) or harm_of(mention.module, mention.name)}
            for name, mention in sorted(reader.context.uses.mentions.items())
        ],
        "unread": [{"what": part.what, "where": part.where} for part in reader.container.unread],
    }
    if with_statistics:
        tensors = {path: values for path, (_, values, _) in described.items()}
        with reader.read_ahead():
            most = reader.limits.tensor_bytes_for(reader.container.size)
            found = statistics_of(reader.name, tensors, most, reader.parallel_reads)
        summary["stats"] = {path: asdict(statistics) for path, statistics in found.items()}
    return summary

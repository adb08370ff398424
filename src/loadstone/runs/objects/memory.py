"""The memory behind a state: comparing it, and finding the keys that share it."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from loadstone.checkpoints.saves.tree import leaves
from loadstone.runs.sharding.shards import Shards, is_dtensor, is_sharded_tensor
from loadstone.tensors.frameworks import import_torch, is_torch_tensor


def arrays_in(state: Any) -> Iterator[Any]:
    """The tensors and NumPy arrays that this rank holds of a state. They are not copies."""
    for leaf in leaves(state):
        if isinstance(leaf, Shards):
            yield from (part.values for part in leaf.parts)
        elif is_sharded_tensor(leaf):
            yield from (shard.tensor for shard in leaf.local_shards())
        elif is_dtensor(leaf):
            yield leaf._local_tensor.detach()
        elif isinstance(leaf, np.ndarray):
            yield leaf
        elif is_torch_tensor(leaf) and not import_torch().nn.parameter.is_lazy(leaf):
            yield leaf.detach()


def is_dense(array: Any) -> bool:
    is_tensor = is_torch_tensor(array) and not is_sharded_tensor(array)
    return is_tensor and array.layout == import_torch().strided and not array.is_quantized


def _bytes(array: Any) -> Any:
    torch = import_torch()
    tensor = array if is_torch_tensor(array) else torch.as_tensor(array, device="cpu")
    dense = tensor.cpu().to_dense().resolve_conj().resolve_neg()
    return dense.contiguous().flatten().unsqueeze(-1).view(torch.uint8)


def same_values(first: Any, second: Any) -> bool:
    """Whether two states have the same bits in their tensors, so that NaN equals NaN."""
    ours, theirs = list(arrays_in(first)), list(arrays_in(second))
    return len(ours) == len(theirs) and all(
        a is b or (a.shape == b.shape and (0 in a.shape or _bytes(a).equal(_bytes(b))))
        for a, b in zip(ours, theirs, strict=True)
    )


def conflicting_ties(targets: Iterable[tuple[str, Any, Any]]) -> Iterator[list[str]]:
    """Of paths with their live and saved values, those that share memory and would overwrite each other."""
    by_storage: dict[int, list[tuple[str, Any, Any]]] = {}
    for path, live, saved in targets:
        for target, source in zip(arrays_in(live), arrays_in(saved), strict=False):
            if is_dense(target) and is_dense(source) and target.numel() and target.shape == source.shape:
                by_storage.setdefault(target.untyped_storage()._cdata, []).append((path, target, source))
    for group in by_storage.values():
        distinct = {(_view(target), source.data_ptr()): (target, source) for _, target, source in group}
        spans = sorted(_span(target) for target, _ in distinct.values())
        if any(start < stop for (_, stop), (start, _) in pairwise(spans)) and not _agree(distinct.values()):
            yield list(dict.fromkeys(path for path, _, _ in group))


def _view(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _span(tensor: Any) -> tuple[int, int]:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last + 1) * tensor.itemsize


def _agree(pairs: Iterable[tuple[Any, Any]]) -> bool:
    """Load them into scratch memory of the same layout, and see whether each is still there."""
    torch, given = import_torch(), list(pairs)
    scratch = torch.UntypedStorage(max(_span(target)[1] for target, _ in given), device="cpu")
    views = [
        torch.empty(0, dtype=t.dtype, device="cpu").set_(scratch, t.storage_offset(), t.shape, t.stride())
        for t, _ in given
    ]
    for view, (_, source) in zip(views, given, strict=True):
        view.copy_(source)
    return all(same_values(view, source) for view, (_, source) in zip(views, given, strict=True))

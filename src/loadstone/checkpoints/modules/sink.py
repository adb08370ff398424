"""Writes tensors into a live module. Whatever can be refused is read before the first change."""

import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np

from loadstone.checkpoints.reader import CheckpointReader
from loadstone.errors import MismatchError, UsageError, file_error
from loadstone.limits import MIB
from loadstone.tensors.boxes import as_slice, boxes_between
from loadstone.tensors.casts import cast, cast_exactly
from loadstone.tensors.dtensors import is_dtensor, local_layout
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import import_torch, to_numpy, to_torch
from loadstone.tensors.memory import in_threads
from loadstone.tensors.sink import Weights
from loadstone.tensors.storage import Storage
from loadstone.tensors.tensor import Tensor, c_strides, read_into, storage_of, stream, verify
from loadstone.tensors.views import values_in

_TRANSFER_BYTES = 16 * MIB
_STAGED_IN_MEMORY = 32 * MIB
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(eq=False)
class _Transfer:
    source: Tensor
    out: Any
    """A torch tensor of the same shape and dtype."""
    may_fail: bool
    """Whether the values themselves can be refused: by a checksum, or by a cast."""

    def run(self) -> None:
        source, out = self.source, self.out
        if out.device.type == "cpu" and out.is_contiguous():
            read_into(source, to_numpy(out))
            return
        step = _TRANSFER_BYTES // source.dtype.itemsize
        for start in range(0, source.size, step):
            for box in boxes_between(source.shape, start, min(start + step, source.size)):
                values = to_torch(values_in(source, box, True)).view(out.dtype)
                with import_torch().inference_mode(out.is_inference()):
                    out[tuple(map(as_slice, box))].copy_(values)
        verify(source)


class _Stage:
    """Values that have been read and checked, in memory if they are few and else in a temporary file."""

    name = "the temporary copy"

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_STAGED_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()

    def keep(self, tensor: Tensor, offset: int) -> Tensor:
        kept = Tensor(
            Storage.at(self, offset, tensor.nbytes), tensor._element, tensor.shape, c_strides(tensor.shape), 0
        )
        for chunk in stream(tensor):
            try:
                with self._lock:
                    self._file.seek(offset)
                    offset += self._file.write(chunk.view(np.uint8).data)
            except OSError as error:
                raise file_error(tempfile.gettempdir(), error, doing="write") from error
        return kept

    def read_into(self, offset: int, target: memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(target)

    def private_map(self) -> None:
        return None

    def close(self) -> None:
        self._file.close()


class ModuleSink:
    def __init__(
        self,
        module: Any,
        live: Mapping[str, Any],
        buffers: list[tuple[Any, Any]],
        device: Any,
        reader: CheckpointReader,
    ) -> None:
        """`buffers` are meta ones, each with its values. Without a `device`, real tensors do not move."""
        self._torch = import_torch()
        self._module, self._live, self._buffers, self._reader = module, live, buffers, reader
        self._moves = device is not None
        self._is_sharded = any(map(is_dtensor, live.values()))
        self._device = device or self._default_device()

    def _default_device(self) -> Any:
        meshes = (tensor.device_mesh.device_type for tensor in self._live.values() if is_dtensor(tensor))
        default = self._torch.empty(0, device=next(meshes, None)).device
        return self._torch.device("cpu") if default.type == "meta" else default

    def write(self, weights: Weights) -> None:
        fresh = {id(old): (old, values.to(self._device, old.dtype)) for old, values in self._buffers}
        into_fresh, in_place = [], []
        for key, tensor in weights.items():
            live = self._live[key]
            if live.is_meta or self._must_move(live):
                fresh[id(live)] = (live, self._torch.empty_like(live.detach(), device=self._device))
                into_fresh += self._transfers(key, tensor, fresh[id(live)][1])
            else:
                in_place += self._transfers(key, tensor, live)
        for live in chain(self._module.parameters(), self._module.buffers()):
            if id(live) not in fresh and not live.is_meta and self._must_move(live):
                fresh[id(live)] = (live, live.detach().to(self._device))
        if any(weakref.getweakrefs(old) for old, _ in fresh.values()):
            raise UsageError(
                "Something holds weak references to the module's tensors. Call to_empty() first."
            )
        with closing(_Stage()) as stage:
            with ExitStack() as reading:
                reading.enter_context(self._reader.checksums_deferred(may_skip=self._is_sharded))
                if not self._is_sharded:
                    reading.enter_context(self._reader.read_ahead(weights.values()))
                self._run(into_fresh)
                self._check(in_place, stage)
            self._run(in_place)
        for transfer in in_place:
            self._torch.autograd.graph.increment_version(transfer.out)
        self._swap(list(fresh.values()))

    def _must_move(self, live: Any) -> bool:
        return self._moves and live.device != self._device

    def _transfers(self, key: str, tensor: Tensor, live: Any) -> list[_Transfer]:
        where = f"{self._reader.name}: {key}"
        element = BY_NAME[str(live.dtype).removeprefix("torch.")]
        is_rounded = (
            element.name in _FLOATS and "float" in tensor.dtype_name and "float4" not in tensor.dtype_name
        )
        is_widened = is_rounded and element.itemsize > tensor.dtype.itemsize
        may_fail = storage_of(tensor).may_be_refused or not (is_widened or element is tensor._element)
        tensor = (cast if is_rounded else cast_exactly)(tensor, element, name=where)
        if not is_dtensor(live):
            return [_Transfer(tensor, live.detach(), may_fail)] if tensor.size else []
        local = live._local_tensor.detach()
        shape, boxes = local_layout(tensor.shape, live.device_mesh, live.placements)
        if any(placement.is_partial() for placement in live.placements) or (boxes and shape != local.shape):
            raise MismatchError(
                f"{where}: the module's DTensor is a partial sum, or is not cut as torch cuts."
            )
        return [
            _Transfer(
                tensor if shape == tensor.shape else tensor[tuple(map(as_slice, box))],
                local[inside],
                may_fail,
            )
            for box, inside in boxes
        ]

    def _run(self, transfers: list[_Transfer]) -> None:
        sizes = {transfer: transfer.source.nbytes for transfer in transfers}
        in_threads(_Transfer.run, sizes, self._reader.parallel_reads)

    def _check(self, transfers: list[_Transfer], stage: _Stage) -> None:
        """Reads what could fail. It is kept unless that takes more memory than a second read is worth."""
        is_cheap = not any(blob.has_latency for blob in self._reader.container.blobs)
        sizes = {each: each.source.nbytes for each in transfers if not is_cheap or each.may_fail}
        is_kept = not is_cheap or sum(sizes.values()) <= _STAGED_IN_MEMORY
        offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))

        def check(transfer: _Transfer) -> None:
            if is_kept:
                transfer.source = stage.keep(transfer.source, offsets[transfer])
            else:
                deque(stream(transfer.source), 0)

        in_threads(check, sizes, self._reader.parallel_reads)

    def _swap(self, pairs: list[tuple[Any, Any]]) -> None:
        """Each tensor stays the same object, so ties and optimizers that were made before still hold."""
        for old, new in pairs:
            if is_dtensor(old):
                new.requires_grad_(old.requires_grad)
            else:
                new = self._torch.Tensor._make_subclass(type(old), new, old.requires_grad)
            vars(new).update(vars(old))
            self._torch.utils.swap_tensors(old, new)
        if any(is_dtensor(old) for old, _ in pairs):
            self._module._apply(lambda tensor: tensor)  # FSDP2 takes up new shards here, as after to_empty()

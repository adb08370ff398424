"""An optimizer's state as a plain optimizer of the plain model has it, whatever its own form."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.errors import UsageError
from loadstone.runs.sharding.fsdp import FlatSlice, copy_parts
from loadstone.runs.sharding.shards import Share, Spread, is_dtensor, is_instance, ranks_of, share_like
from loadstone.tensors.frameworks import import_torch, is_torch_tensor

_IMPLEMENTATION = ("foreach", "fused", "capturable")
"""How torch computes a step depends on the machine, so these stay as the job has built them."""


@dataclass(eq=False)
class Slot:
    """A parameter of the plain model."""

    parameter: Any
    """What the optimizer holds for it."""
    flat: FlatSlice | None = None
    is_here: bool = True
    """Whether this rank keeps any state for it."""

    @property
    def whole(self) -> Any:
        """Something with its shape."""
        return self.flat or self.parameter

    def run_of(self, moment: Any) -> Any:
        is_joined = self.flat is not None and self.parameter is self.flat.handle.flat_param
        return moment[self.flat.in_shard] if self.flat and is_joined else moment


class OptimizerView:
    def __init__(self, optimizer: Any, slices: Mapping[int, list[FlatSlice]]) -> None:
        self.outer = optimizer
        while is_instance(getattr(optimizer, "optimizer", None), "torch.optim", "Optimizer"):
            optimizer = optimizer.optimizer  # as accelerate and Lightning wrap it
        self._optimizer = optimizer
        self._is_zero = is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
        if self._is_zero and optimizer._overlap_with_ddp:
            raise UsageError(
                "ZeroRedundancyOptimizer has no state to save with overlap_with_ddp. Turn that off."
            )
        self.inner = optimizer.optim if self._is_zero else optimizer
        """The optimizer that takes this rank's steps."""
        local = {id(p) for group in self.inner.param_groups for p in group["params"]}
        self.groups = [_slots(group["params"], slices, local) for group in optimizer.param_groups]
        self._is_rearranged = self._is_zero or any(slot.flat for slot in self._slots())

    def _slots(self) -> Iterator[Slot]:
        return (slot for group in self.groups for slot in group)

    @property
    def is_sharded(self) -> bool:
        return self._is_rearranged or any(is_dtensor(slot.parameter) for slot in self._slots())

    def state(self) -> Any:
        if not self._is_rearranged:
            return self.outer.state_dict()
        entries = Spread()
        for number, slot in enumerate(self._slots()):
            if slot.is_here and (entry := self.inner.state.get(slot.parameter)):
                entries[number] = {key: self._cut(slot, key, value) for key, value in entry.items()}
        ranks = {rank for slot in self._slots() if slot.flat for rank in slot.flat.group}
        entries.group = ranks_of(self._optimizer.process_group) if self._is_zero else tuple(sorted(ranks))
        numbers = iter(range(sum(map(len, self.groups))))
        groups = [
            _options(group) | {"params": [next(numbers) for _ in slots]}
            for group, slots in zip(self._optimizer.param_groups, self.groups, strict=True)
        ]
        return {"state": entries, "param_groups": groups}

    def _cut(self, slot: Slot, key: object, value: Any) -> Any:
        if slot.flat is None or isinstance(value, int | float | None):
            return value
        if is_torch_tensor(value) and not value.ndim:
            return value.clone()  # or the parameters of a plain optimizer would all count on one step
        local = getattr(slot.parameter, "_local_shard", slot.parameter)
        size = local.numel() if slot.parameter is slot.flat.handle.flat_param else slot.flat.count
        if not is_torch_tensor(value) or value.shape != (size,):
            raise UsageError(
                f"{type(self.inner).__name__} keeps {key!r} for each rank's flat parameter, and not for each "
                "weight, so it cannot be saved under FullyShardedDataParallel. Use fully_shard."
            )
        return slot.flat.shards(slot.run_of(value))

    def numbered(self, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Slot]]:
        """Each parameter's key in a saved state that fits."""
        for slots, group in zip(self.groups, saved["param_groups"], strict=True):
            yield from zip(group["params"], slots, strict=True)

    def share(self, slot: Slot, key: object, shape: tuple[int, ...]) -> Share | None:
        if key == "step":
            return None
        if slot.flat:
            return share_like(slot.flat.weights(), shape) if shape == slot.flat.shape else None
        live = self.inner.state.get(slot.parameter, {}).get(key)
        return share_like(live if is_torch_tensor(live) else slot.parameter, shape)

    def load(self, saved: Any) -> None:
        saved_groups = saved.get("param_groups", ()) if isinstance(saved, Mapping) else ()
        for group, live in zip(saved_groups, self.inner.param_groups, strict=False):
            group.update({key: live[key] for key in _IMPLEMENTATION if key in live and key in group})
        if not self._is_rearranged:
            has_slots = "state" in saved and "param_groups" in saved
            entries = (
                [(s.parameter, saved["state"].get(n)) for n, s in self.numbered(saved)] if has_slots else []
            )
            self.outer.load_state_dict(saved)
            self._undo_casts(entries)
            return
        own = [p for group in self.inner.param_groups for p in group["params"]]
        number_of = {id(parameter): number for number, parameter in enumerate(own)}
        state: dict[int, Any] = {}
        for number, slot in self.numbered(saved):
            if slot.is_here and number in saved["state"]:
                self._join(slot, saved["state"][number], state.setdefault(number_of[id(slot.parameter)], {}))
        groups = [
            _options(options) | {"params": [number_of[id(parameter)] for parameter in group["params"]]}
            for options, group in zip(saved["param_groups"], self.inner.param_groups, strict=True)
        ]
        self.inner.load_state_dict({"state": state, "param_groups": groups})
        self._undo_casts([(own[number], entry) for number, entry in state.items()])
        for options, group in zip(saved["param_groups"], self._optimizer.param_groups, strict=True):
            group.update(_options(options) if self._is_zero else {})

    def _undo_casts(self, entries: list[tuple[Any, Any]]) -> None:
        """torch casts state to its parameter's dtype, which rounds float32 masters and counters."""
        for parameter, saved in entries:
            if parameter in self.inner.state:
                entry = self.inner.state[parameter] = _uncast(self.inner.state[parameter], saved)
                if isinstance(entry, dict):
                    entry.update({key: _laid_out_as(parameter, value) for key, value in entry.items()})

    def _join(self, slot: Slot, saved: Mapping[Any, Any], entry: dict[Any, Any]) -> None:
        torch = import_torch()
        for key, value in saved.items():
            if slot.flat is None or key == "step" or getattr(value, "shape", None) != slot.flat.shape:
                is_scalar = not getattr(value, "shape", None)
                if slot.flat and not (is_scalar and entry.get(key, value) == value):
                    raise ValueError(f"{key} cannot be joined into one value for FSDP's flat parameter")
                entry[key] = value
                continue
            if key not in entry:
                is_joined = slot.parameter is slot.flat.handle.flat_param
                size = slot.parameter._sharded_size if is_joined else (slot.flat.count,)
                entry[key] = torch.zeros(size, dtype=getattr(torch, value.dtype.name), device="cpu")
            copy_parts(value, slot.flat.shards(slot.run_of(entry[key])))


def _uncast(loaded: Any, saved: Any) -> Any:
    if is_torch_tensor(loaded) and is_torch_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({key: _uncast(loaded[key], saved[key]) for key in loaded.keys() & saved.keys()})
    elif (
        isinstance(saved, list | tuple | deque) and type(loaded) is type(saved) and len(loaded) == len(saved)
    ):
        items: Any = map(_uncast, loaded, saved)
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return saved if isinstance(saved, str) else loaded  # torch takes text for a sequence, and garbles it


def _laid_out_as(parameter: Any, moment: Any) -> Any:
    """Fused kernels pair the two by their places in memory, which differ under `channels_last`."""
    torch = import_torch()
    are_plain = type(moment) is torch.Tensor and moment.layout == parameter.layout == torch.strided
    if not are_plain or moment.shape != parameter.shape or parameter.is_contiguous():
        return moment
    return torch.empty_like(parameter, dtype=moment.dtype, device=moment.device).copy_(moment)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _slots(parameters: list[Any], slices: Mapping[int, list[FlatSlice]], local: set[int]) -> list[Slot]:
    slots, joined = [], []
    for parameter in parameters:
        is_flat = is_instance(parameter, "torch.distributed.fsdp", "FlatParameter")
        if (is_flat or getattr(parameter, "_fsdp_flattened", False)) and id(parameter) not in slices:
            raise UsageError(
                "Only the model knows what an optimizer's parameters are under FullyShardedDataParallel. "
                "Pass the model in the same call."
            )
        found = slices.get(id(parameter), [])
        if is_flat:
            joined += [Slot(parameter, each) for each in found]
        else:
            flat = found[0] if found else None
            slots.append(Slot(parameter, flat, id(parameter) in local and (not flat or flat.count > 0)))
    # The models in the optimizer's order, and each one's parameters in its own.
    models = list(dict.fromkeys(slot.flat.order[0] for slot in joined if slot.flat))
    joined.sort(key=lambda slot: (models.index(slot.flat.order[0]), slot.flat.order[1]) if slot.flat else ())
    return joined + slots

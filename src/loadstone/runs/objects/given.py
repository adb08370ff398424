"""The objects of one call to save or restore, and their states."""

import random
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loadstone.checkpoints.saves.tree import OptimizerState, leaves
from loadstone.errors import UsageError
from loadstone.runs.objects.modules import load_module, module_state, plain_key
from loadstone.runs.objects.nested import live_objects_in, value_at
from loadstone.runs.objects.state_tree import Packed, pack
from loadstone.runs.settings.encoding import describe_type
from loadstone.runs.sharding import fsdp
from loadstone.runs.sharding.optimizers import OptimizerView, Slot
from loadstone.runs.sharding.shards import Shards, is_dtensor, is_instance, is_sharded_tensor
from loadstone.tensors.frameworks import is_torch_tensor


def is_module(obj: object) -> bool:
    return is_instance(obj, "torch.nn", "Module")


def is_optimizer(obj: object) -> bool:
    return is_instance(obj, "torch.optim", "Optimizer")


def is_generator(obj: object) -> bool:
    return isinstance(obj, np.random.Generator | random.Random) or is_instance(obj, "torch", "Generator")


class Pair(NamedTuple):
    """An object or a trained tensor, with its state as it is now and as it was saved."""

    path: str
    live: Any
    current: Any
    saved: Any


class Objects:
    """They go together, since only a model knows the names and the shards of an optimizer's parameters."""

    def __init__(self, given: Mapping[str, Any], earlier_models: Mapping[str, Any] | None = None) -> None:
        # A job that may have no scheduler passes scheduler=None.
        self.by_name = {name: obj for name, obj in given.items() if obj is not None}
        self._earlier_models = dict(earlier_models or {})

    @cached_property
    def by_path(self) -> dict[str, Any]:
        """The objects, and the objects and trained tensors in the dicts among them."""
        found = {}
        for name, obj in self.by_name.items():
            found[name] = obj
            found |= {_path(name, keys): inner for keys, inner in live_objects_in(obj, name)}
        return found

    @cached_property
    def models(self) -> dict[str, Any]:
        return self._earlier_models | {path: obj for path, obj in self.by_path.items() if is_module(obj)}

    @cached_property
    def _flat_slices(self) -> dict[int, list[fsdp.FlatSlice]]:
        return fsdp.slices_by_parameter({path: obj for path, obj in self.by_path.items() if is_module(obj)})

    @cached_property
    def _parameter_names(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for path, model in self.models.items():
            for module in model.modules():  # a unit that stayed gathered shows other parameters
                if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
                    module.reshard()
            for key, parameter in model.named_parameters(remove_duplicate=False):
                names.setdefault(id(parameter), []).append(f"{path}.{plain_key(key)}")
        for path, obj in self.by_path.items():
            if is_torch_tensor(obj):
                names.setdefault(id(obj), []).append(path)
        return names

    def names_of(self, slot: Slot) -> list[str]:
        """What the models call a parameter. A tied one has several names."""
        if slot.flat:
            return list(map(plain_key, slot.flat.names))
        return self._parameter_names.get(id(slot.parameter), [])

    def view(self, optimizer: Any) -> OptimizerView:
        return OptimizerView(optimizer, self._flat_slices)

    def class_name(self, obj: object) -> str:
        return describe_type(self.view(obj).inner if is_optimizer(obj) else obj)

    def are_sharded(self) -> bool:
        def is_sharded(obj: Any) -> bool:
            if is_module(obj):
                return fsdp.has_flat_parameters(obj) or any(map(is_dtensor, obj.parameters()))
            if is_optimizer(obj):
                return self.view(obj).is_sharded
            return any(isinstance(x, Shards) or is_dtensor(x) or is_sharded_tensor(x) for x in leaves(obj))

        return any(map(is_sharded, self.by_path.values()))

    def packed(self) -> dict[str, Packed]:
        packed = {}
        for name, obj in self.by_name.items():
            each = packed[name] = pack(self.state_of(obj, name), name, self.state_of)
            each.class_name = self.class_name(obj)
            inner = {path: live for path, live in self.by_path.items() if path.partition(".")[0] == name}
            each.holds = [path for path in inner if path != name]
            buffers, frozen = set(), set()
            for path, model in ((path, live) for path, live in inner.items() if is_module(live)):
                buffers |= {plain_key(f"{path}.{k}") for k, _ in model.named_buffers(remove_duplicate=False)}
                parameters = model.named_parameters(remove_duplicate=False)
                frozen |= {plain_key(f"{path}.{key}") for key, p in parameters if not p.requires_grad}
            for key, tensor in each.tensors.items():
                path = plain_key(f"{name}.{key}")
                # What lies under a frozen weight's key, such as its scales, is frozen too.
                if frozen and any(path.rsplit(".", depth)[0] in frozen for depth in range(4)):
                    each.frozen.add(key)
                is_weight = (
                    is_module(obj) or is_optimizer(obj) or (tensor.shape and "float" in tensor.dtype.name)
                )
                if is_weight and path not in buffers:
                    each.weights.add(key)
        return packed

    def state_of(self, obj: Any, name: str = "") -> Any:
        if is_optimizer(obj):
            view = self.view(obj)
            if not isinstance(state := view.state(), dict):
                return state
            named = OptimizerState(state)
            named.names = [next(iter(self.names_of(slot)), None) for slots in view.groups for slot in slots]
            return named
        if is_module(obj):
            return module_state(obj, name)
        if callable(getattr(obj, "state_dict", None)) and not isinstance(obj, type):
            return obj.state_dict()
        if isinstance(obj, Mapping):
            return obj
        if isinstance(obj, np.random.Generator):
            return obj.bit_generator.state
        if is_generator(obj):
            return obj.getstate() if isinstance(obj, random.Random) else obj.get_state()
        advice = f"Put plain values in a dict, as in progress={{{name!r}: ...}}."
        if is_instance(obj, "torch.utils.data", "DataLoader"):
            advice = "Give it a loadstone.loading.Sampler and save that, or use a loadstone.Loader."
        raise UsageError(f"{name}: a value of type {describe_type(obj)} has no state_dict(). {advice}")

    def set_state(self, obj: Any, name: str, state: Any) -> None:
        if is_optimizer(obj):
            self.view(obj).load(dict(state) if isinstance(state, OptimizerState) else state)
        elif is_module(obj):
            load_module(obj, name, state)
        elif hasattr(obj, "load_state_dict"):
            obj.load_state_dict(state)
        elif isinstance(obj, dict):
            obj.clear()
            obj.update(state)
        elif isinstance(obj, np.random.Generator):
            obj.bit_generator.state = state
        elif isinstance(obj, random.Random):
            obj.setstate(state)
        else:
            obj.set_state(state)

    def pairs(self, path: str, live: Any, saved: Any) -> Iterator[Pair]:
        """The objects inside `live`, and then itself. `saved` is None for one that the save lacks."""
        current = live if is_torch_tensor(live) else self.state_of(live, path)
        if not (is_module(live) or is_optimizer(live)):
            for keys, inner in live_objects_in(current, path):
                yield from self.pairs(_path(path, keys), inner, value_at(saved, keys))
        yield Pair(path, live, current, saved)


def _path(name: str, keys: tuple[Any, ...]) -> str:
    return ".".join(map(str, (name, *keys)))


def check_names(objects: Mapping[str, object]) -> None:
    for name in objects:
        if not (name.isidentifier() and name.isascii() and len(name) <= 100):
            raise UsageError(f"{name!r} becomes a file's name. Use up to 100 ASCII letters, digits and _.")
    if len({name.lower() for name in objects}) < len(objects):
        raise UsageError("Two names differ only in letter case, which some disks ignore. Rename one.")


def check_loadable(obj: object, name: str) -> None:
    if isinstance(obj, dict) and hasattr(obj, "_metadata") and not hasattr(obj, "load_state_dict"):
        raise UsageError(
            f"{name}: filling a model's state_dict() would not change the model. Pass the model."
        )
    if type(obj) is dict and obj.keys() == {"state", "param_groups"} and not obj["state"]:
        raise UsageError(
            f"{name}: filling an optimizer's state_dict() would not change the optimizer. Pass the optimizer."
        )
    if not (hasattr(obj, "load_state_dict") or isinstance(obj, dict) or is_generator(obj)):
        raise UsageError(
            f"{name}: a value of type {describe_type(obj)} has no load_state_dict(). "
            f"Read it with run.state_dict({name!r})."
        )

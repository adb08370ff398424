"""FullyShardedDataParallel, which joins parameters into flat ones and gives each rank a run of those.

Its own state dicts gather each unit, and a model that is one unit whole. So the runs are read where they lie.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from loadstone.errors import UsageError
from loadstone.runs.sharding.shards import Part, Shards, dtype_of, is_instance, ranks_of
from loadstone.tensors.boxes import boxes_between, shape_of
from loadstone.tensors.frameworks import import_torch, is_torch_tensor


def _is_wrapper(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def has_flat_parameters(model: Any) -> bool:
    return any(map(_is_wrapper, model.modules()))


@dataclass(eq=False)
class FlatSlice:
    """What this rank has of one original parameter."""

    handle: Any
    index: int
    order: tuple[int, int] = (0, 0)
    """Which model it is of, and its place among that plain model's parameters."""
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        flat = self.handle.flat_param
        self.shape: tuple[int, ...] = tuple(flat._shapes[self.index])
        info = flat._shard_param_infos[self.index]
        self.count: int = info.numel_in_shard or 0
        self._first: int = info.intra_param_start_idx or 0
        self.in_shard = slice(info.offset_in_shard or 0, (info.offset_in_shard or 0) + self.count)
        is_cut = self.handle.uses_sharded_strategy
        self.group = (
            ranks_of(self.handle.process_group) if is_cut else (import_torch().distributed.get_rank(),)
        )

    def shards(self, run: Any) -> Shards:
        """`run` is this rank's flat values of the parameter, or of one of its moments."""
        flat, axes = self.handle.flat_param, list(range(len(self.shape)))
        if not getattr(flat, "_contiguities", {self.index: True})[self.index]:  # flattened in memory order
            axes.sort(key=lambda axis: -flat._strides[self.index][axis])
        back = [axes.index(axis) for axis in range(len(axes))]
        parts, done = [], 0
        stored = tuple(self.shape[axis] for axis in axes)
        for box in boxes_between(stored, self._first, self._first + self.count) if self.count else ():
            size = math.prod(shape_of(box))
            values = run.detach()[done : done + size].view(shape_of(box)).permute(back)
            parts.append(Part(tuple(box[axis].start for axis in back), values))
            done += size
        has_copies = len(self.group) < import_torch().distributed.get_world_size()
        return Shards(self.shape, dtype_of(run), parts, self.group, has_copies)

    def weights(self) -> Shards:
        flat = self.handle.flat_param
        return self.shards(getattr(flat, "_local_shard", flat)[self.in_shard])


@contextmanager
def _unwrapped(model: Any) -> Iterator[tuple[Any, dict[int, FlatSlice]]]:
    """The model as it was before FSDP, with a meta tensor for each flattened parameter, and their slices."""
    torch, slices = import_torch(), {}
    modules = list(model.modules())
    with ExitStack() as undo:
        for module in modules:
            undo.callback(vars(module).update, _modules=module._modules, _parameters=module._parameters)
            vars(module).update(
                _modules={name: _inner(child) for name, child in module._modules.items()},
                _parameters={name: p for name, p in module._parameters.items() if name != "_flat_param"},
            )
        for wrapper in (module for module in modules if _is_wrapper(module) and module._handle):
            if getattr(wrapper, "_fsdp_extension", None) and any(
                wrapper._handle.flat_param._param_extensions
            ):
                raise UsageError(
                    "FullyShardedDataParallel around tensor parallelism cannot be saved. Use fully_shard."
                )
            flat = wrapper._handle.flat_param
            for index, (name, owner, _) in enumerate(flat._param_infos):
                meta = torch.nn.Parameter(
                    torch.empty(flat._shapes[index], device="meta"), requires_grad=False
                )
                owner._parameters[name] = meta
                slices[_storage(meta)] = FlatSlice(wrapper._handle, index)
            for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
                owner._parameters[name] = first_owner._parameters[first_name]
        yield _inner(model), slices


def _inner(module: Any) -> Any:
    while _is_wrapper(module):
        module = module._modules["_fsdp_wrapped_module"]
    return module


def _storage(value: Any) -> int:
    return value.untyped_storage()._cdata if is_torch_tensor(value) and value.is_meta else 0


def model_state(model: Any) -> Any:
    with _unwrapped(model) as (plain, slices):
        state = plain.state_dict()
        shards = {storage: each.weights() for storage, each in slices.items()}
        state.update(
            {key: shards[_storage(value)] for key, value in state.items() if _storage(value) in shards}
        )
    # Mixed precision casts the buffers at the first step, and a new model has them as they were.
    for key, dtype in getattr(model, "_buffer_name_to_orig_dtype", {}).items():
        if key in state:
            state[key] = state[key].to(dtype)
    return state


def load_model(model: Any, state: Any) -> None:
    for handle in (module._handle for module in model.modules() if _is_wrapper(module) and module._handle):
        # A unit may stay gathered after a forward pass, and that copy would be used again.
        if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)
    with _unwrapped(model) as (plain, slices):
        for key, value in plain.state_dict().items():
            if each := slices.get(_storage(value)):
                copy_parts(state[key], each.weights())
                state[key] = value
        plain.load_state_dict(state)


def copy_parts(source: Any, target: Shards) -> None:
    """`source` is the same parts, or the whole tensor."""
    for index, part in enumerate(target.parts):
        inside = tuple(slice(axis.start, axis.stop) for axis in part.box)
        part.values.copy_(source.parts[index].values if isinstance(source, Shards) else source[inside])


def slices_by_parameter(models: Mapping[str, Any]) -> dict[int, list[FlatSlice]]:
    """What each parameter that an optimizer may hold stands for, by its id."""
    found: dict[int, list[FlatSlice]] = {}
    for number, (path, model) in enumerate(models.items()):
        if not has_flat_parameters(model):
            continue
        with _unwrapped(model) as (plain, slices):
            for name, parameter in plain.named_parameters(remove_duplicate=False):
                if each := slices.get(_storage(parameter)):
                    each.names = [*each.names, f"{path}.{name}"]
            in_order = [slices[key] for key in map(_storage, plain.parameters()) if key in slices]
        of_model: dict[int, list[FlatSlice]] = {}
        for place, each in enumerate(in_order):
            each.order, flat = (number, place), each.handle.flat_param
            if flat._params is None:
                of_model.setdefault(id(flat), []).append(each)
            else:  # use_orig_params
                of_model[id(flat._params[each.index])] = [each] if each.handle.uses_sharded_strategy else []
        found = of_model | found
    return found

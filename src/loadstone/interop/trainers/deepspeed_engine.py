"""A DeepSpeed engine as a model and an optimizer that a run can save, with no pickle."""

import enum
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from loadstone.errors import MismatchError, UsageError
from loadstone.interop.trainers.common import require
from loadstone.runs.sharding.shards import Part, Shards, dtype_of, ranks_of
from loadstone.tensors.boxes import boxes_between, shape_of

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# The first is a setting, and the second serves DeepSpeed's own converters.
_NOT_STATE = ("clip_grad", "param_slice_mappings")


class Engine:
    """Make it before the first step or a restore, while the optimizer is as it was built."""

    def __init__(self, engine: Any) -> None:
        require(engine, *_COUNTERS, "has_moe_layers", "_get_zero_param_shapes", "zero_nvme_offload_optimizer")
        self._engine = engine
        weights = (p.ds_tensor for p in engine.module.parameters() if hasattr(p, "ds_tensor"))
        unsupported = {
            "offloading to NVMe": engine.zero_nvme_offload_optimizer()
            or any(each.final_location == "nvme" for each in weights),
            "expert parallelism": engine.has_moe_layers,
            "tensor or pipeline parallelism": engine.mp_world_size > 1 or engine.pipeline_parallelism,
            "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
        }
        if used := [name for name, is_used in unsupported.items() if is_used]:
            raise UsageError(
                f"A run cannot hold a DeepSpeed job with {used[0]}. Turn that off, or keep DeepSpeed's own "
                "checkpoints, which loadstone.load() reads."
            )
        shapes = engine._get_zero_param_shapes() if engine.zero_optimization() else []
        self.layout = {
            "ZeRO stage": int(engine.zero_optimization_stage()),
            "number of ranks": engine.dp_world_size,
            "order or shapes of parameters": [[[k, list(v)] for k, v in each.items()] for each in shapes],
            "optimizer": type(engine.basic_optimizer).__name__,
            "optimizer options": [_options(group) for group in engine.optimizer.param_groups],
        }

    def check_layout(self, saved: Mapping[str, Any], where: str) -> None:
        """ZeRO keeps the optimizer's state in flat runs, which fit only a job that is cut in the same way."""
        for name, value in self.layout.items():
            if saved[name] != value:
                change = "" if "parameters" in name else f" ({saved[name]}, and now {value})"
                raise MismatchError(
                    f"{where} was saved by a DeepSpeed job with another {name}{change}, so nothing was "
                    "restored. Build the job as it was, or start a new run from its exported model."
                )

    @property
    def model(self) -> Any:
        engine = self._engine
        return _PartitionedModel(engine) if engine.zero_optimization_partition_weights() else engine.module

    @property
    def optimizer(self) -> "_Optimizer":
        return _Optimizer(self._engine)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    plain = {k: list(v) if isinstance(v, tuple) else v for k, v in group.items() if k != "params"}
    return {k: v for k, v in plain.items() if isinstance(v, int | float | list)}


class _PartitionedModel:
    """Under ZeRO-3 a module's parameters are empty, and each rank holds a flat run of every one."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = self._engine.module.state_dict(keep_vars=True)
        shards = {id(value): _shards_of(value) for value in state.values() if hasattr(value, "ds_tensor")}
        return {key: shards.get(id(value), value) for key, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        optimizer = self._engine.optimizer
        optimizer.checkpoint_event_prologue()  # drops gathered copies, which would outlast the new values
        for key, live in self.state_dict().items():
            if isinstance(live, Shards):
                for own, saved in zip(live.parts, state[key].parts, strict=True):
                    own.values.copy_(saved.values)
        rest = {key: value for key, value in state.items() if not isinstance(value, Shards)}
        self._engine.module.load_state_dict(rest, strict=False)
        optimizer.checkpoint_event_epilogue()


def _shards_of(parameter: Any) -> Shards:
    shape, run, group = tuple(parameter.ds_shape), parameter.ds_tensor.detach(), parameter.ds_process_group
    first = torch.distributed.get_rank(group) * run.numel()
    last = min(first + run.numel(), math.prod(shape))  # the last runs are padded
    parts, done = [], 0
    for box in boxes_between(shape, first, last) if first < last else ():
        size = math.prod(shape_of(box))
        parts.append(Part(tuple(axis.start for axis in box), run[done : done + size].view(shape_of(box))))
        done += size
    return Shards(shape, dtype_of(run), parts, ranks_of(group), has_copies=False)


class _Optimizer:
    """This rank's master weights and moments, as DeepSpeed's optimizer gives and takes them."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = {k: v for k, v in self._engine.optimizer.state_dict().items() if k not in _NOT_STATE}
        if scaler := state.get("loss_scaler"):
            state["loss_scaler"] = {name: getattr(scaler, name) for name in _SCALER if hasattr(scaler, name)}
        return {"state": _plain(state), "engine": {name: getattr(self._engine, name) for name in _COUNTERS}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        engine, optimizer, state = self._engine, self._engine.optimizer, dict(saved["state"])
        live = optimizer.state_dict()
        state |= {key: live[key] for key in _NOT_STATE if key in live}
        if "loss_scaler" in state:
            vars(live["loss_scaler"]).update(state["loss_scaler"])
            state["loss_scaler"] = live["loss_scaler"]
        if is_partitioned := engine.zero_optimization_partition_weights():
            optimizer.checkpoint_event_prologue()
        if "state_dict_list" in inspect.signature(optimizer.load_state_dict).parameters:
            # It takes a list with the states of all ranks, and reads its own.
            optimizer.load_state_dict([state] * engine.dp_world_size, load_from_fp32_weights=True)
        else:
            optimizer.load_state_dict(state)
        if is_partitioned:
            optimizer.checkpoint_event_epilogue()
        vars(engine).update(saved["engine"])


def _plain(value: Any) -> Any:
    """Master weights require gradients, which would make a restore fill them before its checks are done."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return value.detach() if isinstance(value, torch.Tensor) else value

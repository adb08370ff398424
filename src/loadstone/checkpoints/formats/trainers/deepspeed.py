"""DeepSpeed ZeRO: the float32 master weights, which lie flat and cut by rank in the optimizer's files."""

import re
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Any

import numpy as np

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.folders import path_inside
from loadstone.checkpoints.formats.opener import Folder, Opener
from loadstone.checkpoints.formats.sharded import passed_over
from loadstone.checkpoints.formats.trainers.merged import (
    Merged,
    checked,
    listed,
    missing_files,
    mixed_steps,
    number_in,
    require_one_step,
    require_ranks,
)
from loadstone.checkpoints.formats.trainers.zero_partitions import (
    FlatReader,
    Join,
    Shapes,
    gathered,
    is_cut_alike,
    join_stage_2,
    join_stage_3,
)
from loadstone.errors import FormatError, MissingFileError
from loadstone.pickles.context import Context
from loadstone.tensors.tensor import Tensor, checked_shape, identity

FILE = re.compile(r".*_(model|optim)_states\.pt|layer_\d+-model_(\d+-model_)?states\.pt")
_RANK = r"zero_pp_rank_(0|[1-9]\d{0,8})_mp_rank_00"
_OPTIMIZER_FILE = re.compile(rf"(?:bf16_)?{_RANK}_optim_states\.pt")
_STAGE_3_MODEL_FILE = re.compile(rf"{_RANK}_model_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"
_TAG_FILE = "latest"
# The default tags, and those that accelerate gives a job's models.
_STEP_FOLDER = re.compile(r"global_step\d+|pytorch_model(_\d+)?")
PARTITIONS = "single_partition_of_fp32_groups"
STAGE_3_PARTITIONS = "fp32_flat_groups"
# The rest of a model file is the trainer's own state, which is shown as metadata.
_LAYOUT_KEYS = {
    *("module", "buffer_names", "param_shapes", "shared_params", "optimizer"),
    *("frozen_param_shapes", "frozen_param_fragments"),
}
_SAMPLES = 8


def open_folder(folder: Folder, opener: Opener) -> Container | None:
    notes = []
    if not any(map(FILE.fullmatch, folder.names)):
        tagged = _tag_folder(folder)
        if tagged is None:
            return None
        saves = [name for name in folder.subfolders if _STEP_FOLDER.fullmatch(name)]
        if others := [name for name in saves if name != tagged.location.base_name]:
            notes.append(passed_over(f"{tagged.location.base_name}, which `latest` names", others))
        folder = tagged
    names = [name for name in folder.names if FILE.fullmatch(name)]
    optimizers = {name: int(found[1]) for name in names if (found := _OPTIMIZER_FILE.fullmatch(name))}
    models = {name: int(found[1]) for name in names if (found := _STAGE_3_MODEL_FILE.fullmatch(name))}
    if others := sorted(set(names) - {_MODEL_FILE, *optimizers, *models}):
        raise FormatError(
            f"{folder.location}: {others[0]} shows tensor, pipeline or expert parallelism, and only the "
            "model's own code knows how those parts join. Use DeepSpeed's ds_to_universal.py."
        )
    if len(set(optimizers.values())) < len(optimizers) or (models and _MODEL_FILE in names):
        raise FormatError(f"{folder.location}: it mixes the files of two saves. Keep those of one.")
    if not models and _MODEL_FILE not in names:
        raise missing_files(folder.location, [f"{_MODEL_FILE} (or each rank's, for stage 3)"], 1)
    merged = Zero(folder, opener, models or {_MODEL_FILE: 0}, optimizers)
    merged.notes += notes
    return merged


def _tag_folder(folder: Folder) -> Folder | None:
    """The folder that the file `latest` names."""
    if _TAG_FILE not in folder.names or _TAG_FILE in folder.subfolders:
        return None
    if not (stat := (folder.location / _TAG_FILE).stat()) or stat.size > 1000:
        return None
    latest = folder.file(_TAG_FILE)
    tag = latest.read().decode("utf-8-sig", "replace").strip()
    tagged = Folder(path_inside(folder.location, tag, latest))
    if not tagged.names:
        raise MissingFileError(
            f"{latest}: it names the save {tag!r}, which is missing. Pass the folder of another step."
        )
    return tagged if any(map(FILE.fullmatch, tagged.names)) else None


class Zero(Merged):
    format = "deepspeed-zero"
    constants_path = ""

    def __init__(
        self, folder: Folder, opener: Opener, models: dict[str, int], optimizers: dict[str, int]
    ) -> None:
        self._models, self._optimizers = (
            dict(sorted(ranks.items(), key=lambda item: item[1])) for ranks in (models, optimizers)
        )
        super().__init__(folder, opener, [*self._models, *self._optimizers])
        self._is_stage_3 = _MODEL_FILE not in models

    def merge(self, context: Context) -> Any:
        models = {name: checked(self.read_file(context, name), dict) for name in self._models}
        states = {name: self.read_file(context, name)["optimizer_state_dict"] for name in self._optimizers}
        model = next(iter(models.values()))
        self.metadata = {key: value for key, value in model.items() if key not in _LAYOUT_KEYS}
        # A client's state may hold tensors, such as an average of the weights.
        self.constants = {**self.metadata, "optimizer": model.get("optimizer")}
        module = checked(model["module"], dict)
        if not (states or self._is_stage_3 or _stage_in(model)):
            return module
        self._check_ranks(model, list(states.values()))
        require_one_step(
            self.name, {name: each.get("global_steps") for name, each in models.items()}, "the step"
        )
        steps = {name: _optimizer_step(checked(state, dict)) for name, state in states.items()}
        require_one_step(self.name, steps, "the optimizer's step")
        stored = model["param_shapes"]
        groups = [_shapes(context, group) for group in (stored if type(stored) is list else [stored])]
        if self._is_stage_3:
            join = partial(join_stage_3, context, self.name, groups)
        else:
            paddings = next(iter(states.values())).get("param_alignment_paddings")
            join = partial(join_stage_2, self.name, groups, paddings)
        where = STAGE_3_PARTITIONS if self._is_stage_3 else PARTITIONS
        masters = [checked(state[where], list) for state in states.values()]
        weights = join(masters) | (self._frozen(context, list(models.values())) if self._is_stage_3 else {})
        step = next(iter(steps.values()))
        if step is None or step != model.get("global_steps", 0) - model.get("skipped_steps", 0):
            self._check_model_file(weights, module, step)
        self.notes.append("These are the optimizer's float32 master weights.")
        if _stage_in(model) in (2, 3) and model.get("frozen_param_shapes", {}) is None:
            self.notes.append("It was saved with exclude_frozen_parameters, so it lacks any frozen weights.")
        self._join_moments(list(states.values()), masters, join)
        return self._with_the_rest(weights, model)

    def _check_ranks(self, model: dict[str, Any], states: list[Any]) -> None:
        counts: set[int] = set()
        for state in states:
            stored = state["partition_count"]
            counts.update(
                checked_shape((count,))[0] for count in (stored if type(stored) is list else [stored])
            )
        if len(counts) > 1 or model.get("mp_world_size", 1) != 1 or model.get("ds_autoep_layers"):
            raise FormatError(
                f"{self.name}: its ranks are not one data-parallel group, as after model or expert "
                "parallelism, or when saves of different world sizes are mixed. Use one save's files, or "
                "DeepSpeed's ds_to_universal.py."
            )
        if not (states or self._is_stage_3):
            raise MissingFileError(
                f"{self.name}: every *_optim_states.pt is missing, and those hold the float32 weights. "
                f"Copy them too, or pass {_MODEL_FILE} for the weights as they were rounded for training."
            )
        ranks = range(counts.pop() if counts else checked_shape((model["dp_world_size"],))[0])
        prefix = "bf16_" * any(name.startswith("bf16_") for name in self._optimizers)
        name_of = f"{prefix}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt".format
        require_ranks(self.name, set(self._optimizers.values()), ranks, name_of)
        if self._is_stage_3:
            name_of = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
            require_ranks(self.name, set(self._models.values()), ranks, name_of)

    def _frozen(self, context: Context, models: list[Any]) -> dict[str, Tensor]:
        """Stage 3 keeps each rank's part of a frozen parameter in its model file."""
        frozen: dict[str, Tensor] = {}
        for key, shape in _shapes(context, models[0].get("frozen_param_shapes") or {}).items():
            fragments = [FlatReader([model["frozen_param_fragments"][key]]) for model in models]
            frozen[key] = gathered(context, f"{self.name}: {key}", shape, fragments)
        return frozen

    def _join_moments(self, states: list[Any], masters: list[list[Any]], join: Join) -> None:
        """An optimizer's moments are cut as the masters are. They go by their parameters' keys."""
        entries = [_optimizer_entries(state) for state in states]
        names = {name for own in entries for entry in own for name in entry if type(name) is str} - {"step"}
        by_key: dict[str, dict[str, Tensor]] = defaultdict(dict)
        left_out = []
        for name in sorted(names):
            partitions = [[entry.get(name) for entry in own] for own in entries]
            if all(map(partial(is_cut_alike, ranks=len(states)), partitions, masters)):
                for key, tensor in join(partitions).items():
                    by_key[key][name] = tensor
            else:
                left_out.append(name)
        self.constants["optimizer"] = {"state": dict(by_key)}
        if left_out:
            self.notes.append(
                f"The optimizer's {listed(left_out, len(left_out))} is not cut as the weights are, "
                "and is left out."
            )

    def _check_model_file(self, weights: dict[str, Tensor], module: Any, step: float | None) -> None:
        """The step counts do not show that model and optimizer files are from one save, but values may."""
        if self._is_stage_3 and step is not None:
            self.notes.append(
                f"The optimizer has taken {step:.0f} steps, which is not what the model files say. "
                "Unless it was reset, the buffers and frozen weights are from another save."
            )
        for key, master in () if self._is_stage_3 else weights.items():
            rounded = module.get(key)
            if type(rounded) is Tensor and rounded.shape == master.shape and master.size:
                sample = tuple(slice(None, None, -(-n // _SAMPLES)) for n in master.shape[:1])
                sample += (slice(1),) * (len(master.shape) - 1)
                with np.errstate(all="ignore"):
                    expected = master[sample].numpy().astype(rounded.dtype)
                if not np.array_equal(expected, rounded[sample].numpy(), equal_nan=True):
                    raise mixed_steps(self.name, f"{key} differs in {_MODEL_FILE} and the optimizer's files")

    def _with_the_rest(self, weights: dict[str, Tensor], model: dict[str, Any]) -> Any:
        """Adds tied weights, buffers and what was frozen, in the order of the model's own state dict."""
        module = model["module"]
        stored = {key: value for key, value in dict.items(module) if type(value) is Tensor}
        shared = dict(model.get("shared_params") or ())
        if not self._is_stage_3:
            # Old releases record no ties, and new ones take all empty parameters for tied.
            owners = {identity(stored[key]): key for key in weights if key in stored}
            shared = {key: source for key, source in shared.items() if key not in stored or stored[key].size}
            shared |= {key: owners[same] for key in stored if (same := identity(stored[key])) in owners}
        merged = {key: weights[source] for key, source in shared.items() if source in weights} | weights
        if self._is_stage_3:
            kept = {*merged, *checked(model["buffer_names"], list)}
            empty = (key for key, tensor in stored.items() if tensor.shape == (0,) and key not in kept)
            if lost := [key for key in empty if not checked(key, str).endswith("_extra_state")]:
                raise FormatError(
                    f"{self.name}: no file holds the values of {listed(lost, len(lost))}. Stage 3 saves only "
                    "the parameters that are in the optimizer or frozen. Use a 16-bit save of the model."
                )
        whole: Any = OrderedDict({**module, **merged})
        if hasattr(module, "_metadata"):
            whole._metadata = module._metadata
        return whole


def _shapes(context: Context, stored: Any) -> Shapes:
    context.spend(len(checked(stored, dict)))
    return {checked(key, str): checked_shape(shape) for key, shape in dict.items(stored)}


def _stage_in(model: dict[str, Any]) -> Any:
    config = model.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    return zero.get("stage") if isinstance(zero, dict) else zero


def _inner_optimizer(state: dict[str, Any]) -> Any:
    return state.get("optimizer_state_dict") or state.get("base_optimizer_state")


def _optimizer_entries(state: dict[str, Any]) -> list[dict[Any, Any]]:
    """The optimizer's state for each flat tensor. An elastic checkpoint has just this list."""
    inner = _inner_optimizer(state)
    if isinstance(inner, dict):
        # A state dict has them in the order in which they were first stepped.
        by_number = checked(inner.get("state", {}), dict)
        inner = [by_number[number] for number in sorted(by_number)]
    return [entry for entry in inner if isinstance(entry, dict)] if type(inner) is list else []


def _optimizer_step(state: dict[str, Any]) -> float | None:
    """torch's optimizers count steps for each parameter, and fused ones for each group."""
    inner = _inner_optimizer(state)
    groups = inner.get("param_groups", ()) if isinstance(inner, dict) else ()
    counts = [entry.get("step") for entry in (*_optimizer_entries(state), *groups) if isinstance(entry, dict)]
    found = map(number_in, (*counts, state.get("base_optimizer_state_step")))
    return next((count for count in found if count is not None), None)

"""What a transformers `Trainer` and its subclasses remember, beside the model, the optimizer and the data."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from loadstone.distributed import Ranks
from loadstone.interop.trainers.checkpoint_folders import STATE
from loadstone.interop.trainers.common import skip
from loadstone.runs.objects.model_files import read_folder

_OF_THIS_PROCESS = ("is_local_process_zero", "is_world_process_zero")
# What the stock `_save_checkpoint` calls to write or publish the things that a run holds.
STOCK_WRITERS = (
    "save_model",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
    "_push_from_checkpoint",
    "create_model_card",
)


def progress_of(trainer: Any, ranks: Ranks) -> dict[str, Any]:
    state = trainer.state
    trainer.store_flos()
    _export_callbacks(trainer)
    fields = {k: v for k, v in dataclasses.asdict(state).items() if k not in _OF_THIS_PROCESS}
    return {
        "state": json.dumps(fields),
        "loss_since_logged": trainer._tr_loss.item(),
        "step_last_logged": trainer._globalstep_last_logged,
        "trl": _trl_state(trainer),
        "files": _subclass_files(trainer, ranks),
    }


def write_folder(progress: Mapping[str, Any], folder: str) -> None:
    """All that the Trainer and its subclass read from a checkpoint's folder, where the run has the rest."""
    Path(folder, STATE).write_text(progress["state"], encoding="utf-8")
    for name, content in progress.get("files", {}).items():
        if (path := Path(folder, name).resolve()).is_relative_to(Path(folder).resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.tobytes())


def load_subclass_files(trainer: Any, folder: str) -> None:
    """The stock method finds no file of its own in `folder`. Under DeepSpeed it would insist on one."""
    with ExitStack() as undo:
        undo.callback(setattr, trainer, "is_deepspeed_enabled", trainer.is_deepspeed_enabled)
        trainer.is_deepspeed_enabled = False
        trainer._load_optimizer_and_scheduler(folder)


def take_up(trainer: Any, progress: Mapping[str, Any]) -> None:
    """So that the next logged values are the means of the same steps."""
    trainer._tr_loss += progress["loss_since_logged"]
    trainer._globalstep_last_logged = progress["step_last_logged"]
    for name, value in progress.get("trl", {}).items():
        if name == "_metrics":
            trainer._metrics["train"].update(value)
        else:
            setattr(trainer, name, send_to_device(value, trainer.args.device))
    restore_callbacks(trainer)  # again, since some reset themselves when training begins


def restore_callbacks(trainer: Any) -> None:
    """Their counters, and not their arguments, so that patience goes on running out and can be raised."""
    for name, callbacks in _exportable(trainer.callback_handler.callbacks).items():
        saved = trainer.state.stateful_callbacks.get(name, [])
        for callback, state in zip(callbacks, saved if isinstance(saved, list) else [saved], strict=False):
            vars(callback).update(state.get("attributes", {}))


def _exportable(callbacks: list[Any]) -> dict[str, list[Any]]:
    by_class: dict[str, list[Any]] = {}
    for each in callbacks:
        if isinstance(each, ExportableState):
            by_class.setdefault(type(each).__name__, []).append(each)
    return by_class


def _export_callbacks(trainer: Any) -> None:
    by_class = _exportable([*trainer.callback_handler.callbacks, trainer.control])
    states = {name: [each.state() for each in callbacks] for name, callbacks in by_class.items()}
    trainer.state.stateful_callbacks = {k: each[0] if len(each) == 1 else each for k, each in states.items()}


def _trl_state(trainer: Any) -> dict[str, Any]:
    """TRL's own checkpoints lose the sums behind its curves, and completions that later steps reuse."""
    state = {}
    if isinstance(metrics := getattr(trainer, "_metrics", None), dict) and "train" in metrics:
        state["_metrics"] = dict(metrics["train"])
    if hasattr(trainer, "_total_train_tokens"):
        state["_total_train_tokens"] = trainer._total_train_tokens
    has_completions = getattr(trainer, "_buffered_inputs", None) and hasattr(trainer, "num_iterations")
    if has_completions and trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations):
        state |= {"_buffered_inputs": trainer._buffered_inputs, "_step": trainer._step}
    return state


def _subclass_files(trainer: Any, ranks: Ranks) -> dict[str, Any]:
    """What a subclass adds to a checkpoint's folder, from all ranks, such as GRPO's entropy coefficient."""
    save = type(trainer)._save_checkpoint
    if save is Trainer._save_checkpoint:
        return {}
    args, state = trainer.args, trainer.state
    with ExitStack() as undo:
        output = undo.enter_context(tempfile.TemporaryDirectory(prefix="loadstone-"))
        undo.callback(setattr, args, "output_dir", args.output_dir)
        undo.callback(setattr, state, "best_model_checkpoint", state.best_model_checkpoint)
        skip(undo, trainer, *STOCK_WRITERS)
        args.output_dir = output
        (folder := Path(output, f"checkpoint-{state.global_step}")).mkdir()
        save(trainer, trainer.model_wrapped, None)
        (folder / STATE).unlink(missing_ok=True)
        of_ranks = ranks.on_each(lambda: read_folder(folder))
    return {name: np.frombuffer(content, np.uint8) for each in of_ranks for name, content in each.items()}

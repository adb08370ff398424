"""The transformers `Trainer` with a run in place of its checkpoint folders.

A callback can neither replace a checkpoint nor start a resume, so those methods are wrapped on the instance.
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from loadstone.errors import UsageError, warn
from loadstone.interop.trainers.common import NO_DEEPSPEED, as_settings, log_numbers, wrap
from loadstone.runs.run import Run
from loadstone.runs.saves.random_state import RandomState
from loadstone.runs.saves.retention import Retention

Method = Callable[..., Any]

# They differ between ranks or starts, or are secrets.
_NOT_SETTINGS = ("local_rank", "logging_dir", "resume_from_checkpoint", "hub_token", "push_to_hub_token")
_OF_THIS_PROCESS = ("is_local_process_zero", "is_world_process_zero")


def attach(trainer: Any, run: Run, interval: int | None) -> None:
    if trainer.is_deepspeed_enabled:
        raise UsageError(NO_DEEPSPEED)
    if any(isinstance(callback, _RunCallback) for callback in trainer.callback_handler.callbacks):
        raise UsageError("This trainer has a run already. Make a new trainer for another run.")
    args, writer = trainer.args, run._writable()
    if args.push_to_hub and args.hub_strategy != "end":
        warn("Saves in a run are not pushed to the Hub. Call trainer.push_to_hub() after training.")
    if writer.retention == Retention() and args.save_total_limit:
        retention = {"keep_last": args.save_total_limit}
        if metric := args.metric_for_best_model:
            retention["keep_best"] = f"validation/{metric.removeprefix('eval_')}"
            retention["mode"] = "max" if args.greater_is_better else "min"
        writer.retention = Retention.parse(retention)
    callback = _RunCallback(trainer, run, interval)
    wrap(ExitStack(), trainer, "train", callback.train)
    wrap(ExitStack(), trainer, "_save_checkpoint", lambda *_, **__: callback.save())
    trainer.add_callback(callback)


class _RunCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, run: Run, interval: int | None) -> None:
        self._trainer, self._run, self._interval = trainer, run, interval
        self._progress: dict[str, Any] = {}
        self._saved_step: int | None = None
        self._is_stopping = False

    def _objects(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }

    def train(self, train: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint folder that is named is where a run without saves begins."""
        trainer, run = self._trainer, self._run
        settings = {k: v for k, v in trainer.args.to_dict().items() if k not in _NOT_SETTINGS}
        config: Any = getattr(trainer.model, "config", None)
        described = {"class": type(trainer.model).__name__} | (
            config.to_diff_dict() if hasattr(config, "to_diff_dict") else {}
        )
        described.pop("transformers_version", None)
        run._record_settings(as_settings({"trainer": settings, "model": described}))
        self._progress, self._saved_step, self._is_stopping = {}, None, False
        step = run.restore(trainer=self._progress) if run.steps else run.resume()
        with ExitStack() as undo:
            if self._progress:
                if resume_from_checkpoint not in (None, True, False):
                    warn(f"The run goes on from its save of step {step}, not from {resume_from_checkpoint}.")
                self._saved_step = step
                resume_from_checkpoint = self._prepare_resume(step, undo)
            elif resume_from_checkpoint is True:
                resume_from_checkpoint = None
            result = train(resume_from_checkpoint, *args, **kwargs)
        run.wait()
        return result

    def _prepare_resume(self, step: int, undo: ExitStack) -> str:
        """The Trainer finds its place in the data from a folder with its state. The run has the rest."""
        trainer, random_state = self._trainer, {}
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="loadstone-"))
        Path(folder, "trainer_state.json").write_text(self._progress["state"], encoding="utf-8")

        def restore(*_: Any) -> None:
            self._run.restore(step, **self._objects())
            random_state.update(RandomState().state_dict())

        def place(find: Method, *args: Any, **kwargs: Any) -> tuple[int, int]:
            epochs, batches = find(*args, **kwargs)
            is_finished = trainer.state.global_step >= trainer.state.max_steps  # else it takes one step more
            return (trainer.state.num_train_epochs, 0) if is_finished else (epochs, batches)

        wrap(undo, trainer, "_load_from_checkpoint", lambda *_, **__: None)
        wrap(undo, trainer, "_load_optimizer_and_scheduler", restore)
        wrap(undo, trainer, "_load_rng_state", lambda *_: RandomState().load_state_dict(random_state))
        wrap(undo, trainer, "_init_training_state", place)
        return folder

    def save(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        trainer.store_flos()
        exported: dict[str, list[Any]] = {}
        for each in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(each, ExportableState):
                exported.setdefault(type(each).__name__, []).append(each.state())
        state.stateful_callbacks = {
            name: each[0] if len(each) == 1 else each for name, each in exported.items()
        }
        fields = {k: v for k, v in dataclasses.asdict(state).items() if k not in _OF_THIS_PROCESS}
        progress = {
            "state": json.dumps(fields),
            "loss_since_logged": trainer._tr_loss.item(),
            "step_last_logged": trainer._globalstep_last_logged,
        }
        self._run.save(state.global_step, **self._objects(), trainer=progress)
        self._saved_step = state.global_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._progress:  # so that the next logged loss is the mean of the same steps
            self._trainer._tr_loss += self._progress["loss_since_logged"]
            self._trainer._globalstep_last_logged = self._progress["step_last_logged"]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_stopping = self._run.stop_requested and not control.should_training_stop
        control.should_training_stop |= self._is_stopping
        control.should_save |= bool(self._interval and state.global_step % self._interval == 0)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_stopping and not float(state.epoch).is_integer():  # the epoch has not really ended
            control.should_log = control.should_evaluate = control.should_save = False

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_wanted = self._is_stopping or self._interval or args.save_strategy not in ("no", "best")
        if is_wanted and self._saved_step != state.global_step:
            self.save()
        self._run.wait()
        if args.load_best_model_at_end and state.best_global_step and not self._is_stopping:
            if state.best_global_step in self._run.steps:
                # Through another Run, so that this one's history does not go back.
                Run.open(self._run.path).restore(state.best_global_step, model=self._trainer.model)
            else:
                warn(
                    f"The best model was that of step {state.best_global_step}, whose save is gone, so the "
                    "last one stays loaded. Give the run keep_best=."
                )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:  # these describe one start of the job, not the run
            log_numbers(self._run, "summary", state.global_step, logs)
            return
        prefix = next((p for p in ("eval_", "test_") if any(name.startswith(p) for name in logs)), "")
        split = {"eval_": "validation", "test_": "test", "": "train"}[prefix]
        log_numbers(self._run, split, state.global_step, {k.removeprefix(prefix): v for k, v in logs.items()})

"""The transformers `Trainer` with a run in place of its checkpoint folders.

A callback can neither replace a checkpoint nor start a resume, so those methods are wrapped on the instance.
"""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from loadstone.errors import MismatchError, UsageError, warn
from loadstone.interop.trainers import transformers_state
from loadstone.interop.trainers.checkpoint_folders import RUN, CheckpointFolders
from loadstone.interop.trainers.common import (
    Frozen,
    Method,
    Options,
    as_settings,
    log_numbers,
    replaced,
    require,
    resume,
    skip,
    wrap,
)
from loadstone.interop.trainers.data import check_data, describe_data
from loadstone.interop.trainers.deepspeed_engine import Engine
from loadstone.interop.trainers.transformers_batches import Batches
from loadstone.interop.trainers.transformers_loader import TrainerLoader, stream_loader
from loadstone.loading import Loader
from loadstone.loading.streams.stream import Stream
from loadstone.runs.objects.model_files import TrainedModel, processor_of
from loadstone.runs.run import Run
from loadstone.runs.saves.retention import Retention

# They differ between ranks or starts, or are secrets.
_NOT_SETTINGS = ("local_rank", "logging_dir", "resume_from_checkpoint", "hub_token", "push_to_hub_token")
# A restore brings back the saved values of these, whatever the arguments say now.
_RESTORED = (
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "optim_args",
    "seed",
)
# With another of these, the same step is another place in the data.
_ORDER = ("data_seed", "train_sampling_strategy", "dataloader_drop_last")
_METHODS = (
    "_init_training_state",
    "_prepare_for_training",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_get_collator_with_removed_columns",
    "_finish_current_push",
    "_train_batch_size",
    "get_batch_samples",
    "get_total_train_batch_size",
    *transformers_state.STOCK_WRITERS,
)


def attach(trainer: Any, run: Run, options: Options) -> None:
    require(trainer, *_METHODS, "_save_checkpoint", "state.best_global_step", "state.compute_steps")
    if any(isinstance(callback, _RunCallback) for callback in trainer.callback_handler.callbacks):
        raise UsageError("This trainer has a run already. Make a new trainer for another run.")
    args, writer = trainer.args, run._writable()
    if writer.retention == Retention() and args.save_total_limit:
        retention = {"keep_last": args.save_total_limit}
        if metric := args.metric_for_best_model:
            retention["keep_best"] = f"validation/{metric.removeprefix('eval_')}"
            retention["mode"] = "max" if args.greater_is_better else "min"
        writer.retention = Retention.parse(retention)
    callback = _RunCallback(trainer, run, options)
    wrap(ExitStack(), trainer, "train", callback.train)
    wrap(ExitStack(), trainer, "_save_checkpoint", lambda *_, **__: callback.save())
    wrap(ExitStack(), trainer, "_save", callback.save_model)
    trainer.add_callback(callback)


def _settings_of(trainer: Any) -> Any:
    arguments = {k: v for k, v in trainer.args.to_dict().items() if k not in _NOT_SETTINGS}
    config: Any = getattr(trainer.model, "config", None)
    model = {"class": type(trainer.model).__name__}
    model |= config.to_diff_dict() if hasattr(config, "to_diff_dict") else {}
    model.pop("transformers_version", None)
    return as_settings(
        {"trainer": arguments, "model": model} | TrainedModel(trainer.model).adapter_settings()
    )


class _RunCallback(TrainerCallback):  # type: ignore[misc]
    _batches: Batches
    _files: dict[str, bytes]
    _frozen: Frozen
    _engine: Engine | None
    _data: list[dict[str, Any]]

    def __init__(self, trainer: Any, run: Run, options: Options) -> None:
        self._trainer, self._run, self._options = trainer, run, options
        self._reset()

    def _reset(self) -> None:
        self._source = self._run
        """Where the job resumes from."""
        self._progress: dict[str, Any] = {}
        self._place: tuple[int, int] = (0, 0)
        """The epochs that are done, and the batches of the next."""
        self._saved_step: int | None = None
        self._best_step: int | None = None
        """The best step that has a save."""
        self._loaded_step: int | None = None
        """That of the best model, once it is loaded."""
        self._is_stopping = self._has_stepped = False
        self._saves_after_epoch = self._saves_after_step = self._is_mid_step = False

    def _objects(self) -> dict[str, Any]:
        trainer, engine = self._trainer, self._engine
        return {
            "reference": trainer.ref_model if getattr(trainer.args, "sync_ref_model", False) else None,
            "model": engine.model if engine else trainer.model,
            "optimizer": engine.optimizer if engine else trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }

    def train(self, train: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint folder that is named is where a run without saves begins."""
        trainer, run = self._trainer, self._run
        if kwargs.get("trial", args[0] if args else None) is not None:
            raise UsageError(
                "Each trial of a search would resume the one before. Search without attach, or make a "
                "trainer and a run for each trial."
            )
        self._reset()
        self._settings = _settings_of(trainer)
        folder = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
        run.wait()
        if run.steps:
            self._saved_step = run.restore(trainer=self._progress)
            if folder and not Path(folder, RUN).is_dir():
                warn(f"The run goes on from its save of step {self._saved_step}, not from {folder}.")
        else:
            run.resume()
            if resume_from_checkpoint is True and Path(trainer.args.output_dir).is_dir():
                folder = get_last_checkpoint(trainer.args.output_dir)
            if folder and Path(folder, RUN).is_dir():  # what a callback uploaded
                self._source = Run.open(Path(folder, RUN))
                self._source.restore(trainer=self._progress)
        with ExitStack() as undo:
            if self._progress:
                folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="loadstone-"))
                transformers_state.write_folder(self._progress, folder)
                skip(undo, trainer, "_load_from_checkpoint", "_load_rng_state")
            wrap(undo, trainer, "get_train_dataloader", self._get_loader)
            wrap(undo, trainer, "_init_training_state", self._find_place)
            uploads = CheckpointFolders(trainer, run)
            undo.callback(uploads.remove)
            wrap(undo, trainer.callback_handler, "on_save", uploads.on_save)
            wrap(undo, trainer, "_prepare_for_training", self._prepare)
            wrap(
                undo, trainer, "get_batch_samples", lambda *given, **more: self._batches.fetch(*given, **more)
            )
            result = train(folder, *args, **kwargs)
        run.wait()
        return result

    def _get_loader(self, get: Method) -> Any:
        trainer = self._trainer
        is_stock = type(trainer).get_train_dataloader is Trainer.get_train_dataloader
        loader = stream_loader(trainer) if is_stock and isinstance(trainer.train_dataset, Stream) else get()
        return TrainerLoader(loader) if isinstance(loader, Loader) else loader

    def _find_place(self, find: Method, *given: Any, **more: Any) -> tuple[int, int]:
        epoch, done = find(*given, **more)
        self._place = epoch, done
        args, state = self._trainer.args, self._trainer.state
        if not self._progress:
            return self._place
        if place := self._progress.get("batches", {}).get("place"):
            self._place = (
                place[0],
                0 if args.ignore_data_skip else place[1] * args.gradient_accumulation_steps,
            )
        state.compute_steps(args, state.max_steps)  # or the saved intervals would come back
        is_finished = state.global_step >= state.max_steps or self._has_stopped_early()
        return (state.num_train_epochs, 0) if is_finished else self._place  # else it takes one step more

    def _has_stopped_early(self) -> bool:
        transformers_state.restore_callbacks(self._trainer)
        return any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in self._trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )

    def _prepare(self, prepare: Method, max_steps: int, loader: Any, folder: str | None) -> tuple[Any, Any]:
        """The optimizer and the wrapped model exist after this. Nothing is restored until all checks pass."""
        trainer, run, progress = self._trainer, self._run, self._progress
        model, loader = prepare(max_steps, loader, None if progress else folder)
        dataset = trainer.train_dataset
        if dataset is None:
            dataset = (
                loader.loader.dataset
                if isinstance(loader, TrainerLoader)
                else getattr(loader, "dataset", loader)
            )
        self._data = [describe_data(dataset)]
        self._engine = Engine(model) if trainer.is_deepspeed_enabled else None
        self._batches = Batches(trainer, loader)
        self._batches.go_to(*self._place)
        run._ranks().together(self._check_job)
        run._record_settings(self._settings, restored={f"trainer.{name}" for name in _RESTORED})
        self._frozen = Frozen(trainer.model)
        if progress and folder:
            objects = self._objects() | ({} if progress.get("has_reference") else {"reference": None})
            resume(self._source, trainer.state.global_step, objects)
            transformers_state.load_subclass_files(trainer, folder)
            self._batches.resume(progress.get("batches", {}), is_same_data=progress.get("data") == self._data)
            self._best_step = progress.get("best_step", trainer.state.best_global_step)
        run._check_savable(**self._objects())
        owners = trainer, trainer.data_collator, dataset
        self._files = run._ranks().on_first(lambda: TrainedModel(trainer.model).files(*owners))
        return model, loader

    def _check_job(self) -> None:
        where = str(self._source.path)
        if self._options.check_data and "data" in self._progress:
            check_data(self._progress["data"], self._data, where)
            saved, found = self._progress["batch_size"], self._batch_size()
            if saved != found and not self._trainer.args.auto_find_batch_size:
                raise MismatchError(
                    f"{where} was trained with {saved} samples a step, and this job takes {found}. The "
                    "Trainer finds its place by the step, so samples would be repeated or skipped. Keep the "
                    "product of per_device_train_batch_size, gradient_accumulation_steps and the ranks, or "
                    "pass check_data=False to attach."
                )
            for name, value in self._progress.get("order", {}).items():
                if value != self._order()[name] and self._place[1]:
                    raise MismatchError(
                        f"{where} stopped within an epoch that had {name}={value!r}, so samples would be "
                        "repeated or skipped. Set that back, or pass check_data=False to attach."
                    )
        if self._engine and getattr(self._trainer.args, "sync_ref_model", False):
            raise UsageError("A run cannot hold DeepSpeed's reference model. Leave out sync_ref_model.")
        if self._engine and self._progress.get("deepspeed"):
            self._engine.check_layout(self._progress["deepspeed"], where)

    def _batch_size(self) -> int:
        return int(self._trainer.get_total_train_batch_size(self._trainer.args))

    def _order(self) -> dict[str, Any]:
        return {name: getattr(self._trainer.args, name, None) for name in _ORDER}

    def save_model(self, save: Method, *given: Any, **options: Any) -> None:
        """The final folder gets the processor that the run has."""
        trainer = self._trainer
        with replaced(
            trainer, "processing_class", processor_of(trainer, trainer.data_collator, trainer.train_dataset)
        ):
            save(*given, **options)

    def save(self) -> None:
        run, state = self._run, self._trainer.state
        if state.best_global_step == state.global_step:
            self._best_step = state.global_step
        progress = transformers_state.progress_of(self._trainer, run._ranks()) | {
            "data": self._data,
            "batch_size": self._batch_size(),
            "order": self._order(),
            "requires_grad": self._frozen.changes(),
            "has_reference": self._objects()["reference"] is not None,
            "batches": self._batches.state_dict(),
            "best_step": self._best_step,
            "deepspeed": self._engine and self._engine.layout,
        }
        run.wait()  # a save in the background still prunes by the earlier best
        run._keep_step(self._best_step)
        run._save_with(self._files, state.global_step, **self._objects(), trainer=progress)
        self._saved_step = state.global_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        require(self._trainer, "_tr_loss", "_globalstep_last_logged")
        if self._progress:
            transformers_state.take_up(self._trainer, self._progress)
            self._frozen.apply(self._progress.get("requires_grad", {}))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batches.begin_epoch()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._has_stepped:  # an optimizer has no state until now
            self._run._check_savable(**self._objects())
        self._has_stepped = True

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_mid_step = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        interval = self._options.every_n_steps
        self._is_stopping = self._run.stop_requested and not control.should_training_stop
        control.should_training_stop |= self._is_stopping
        control.should_save |= self._is_stopping  # now, since the closing log empties TRL's sums
        control.should_save |= self._saves_after_step or bool(interval and state.global_step % interval == 0)
        self._saves_after_step = self._is_mid_step = False
        # A job that resumed from this save would never do what comes at the end of the epoch.
        if float(state.epoch).is_integer() and "epoch" in (args.eval_strategy, args.logging_strategy):
            self._saves_after_epoch, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._saves_after_epoch
        self._saves_after_epoch = False
        if self._is_mid_step:  # a stream ended, and half-summed gradients are in no state
            self._saves_after_step, control.should_save = control.should_save, False
        if self._is_stopping and not float(state.epoch).is_integer():  # the epoch has not really ended
            control.should_log = control.should_evaluate = control.should_save = False

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_wanted = (
            self._is_stopping or self._options.every_n_steps or args.save_strategy not in ("no", "best")
        )
        if is_wanted and self._saved_step != state.global_step:
            self.save()
        self._run.wait()
        if args.load_best_model_at_end and self._best_step and not self._is_stopping:
            if self._best_step in self._run.steps:
                self._loaded_step = self._best_step
            else:
                warn(
                    f"The save of the best step, {self._best_step}, is gone, so the last model stays loaded."
                )
        self._run._end_on(self._loaded_step, model=self._objects()["model"])

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:  # these describe one start of the job, not the run
            log_numbers(self._run, "summary", state.global_step, logs)
            return
        prefix = next((p for p in ("eval_", "test_") if any(name.startswith(p) for name in logs)), "")
        split = {"eval_": "validation", "test_": "test", "": "train"}[prefix]
        step = self._loaded_step or state.global_step
        metrics = {name.removeprefix(prefix): value for name, value in logs.items()}
        is_scheduled = self._has_stepped and self._trainer.is_in_train
        if split != "validation" or is_scheduled or not self._has_scores(step, metrics):
            log_numbers(self._run, split, step, metrics)
        elif step and not self._trainer.is_in_train:  # perhaps of other data, so it must not choose the best
            log_numbers(self._run, "summary", step, logs)

    def _has_scores(self, step: int, names: Iterable[str]) -> bool:
        history = self._run.history("validation")
        return all(name in history and step in history.steps(name) for name in names if name != "epoch")

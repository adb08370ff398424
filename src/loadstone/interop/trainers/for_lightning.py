"""Lightning's `Trainer` with a run as a logger, as the home of its checkpoints, and as where it resumes.

Its callbacks run in the middle of a step or an epoch, before plateau schedulers step and metrics are logged.
So saves are made after the loops' own last method, which is wrapped on the instance while `fit` runs.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from loadstone.errors import MismatchError, UsageError, warn
from loadstone.interop.trainers.common import (
    Frozen,
    Method,
    Options,
    as_settings,
    overrides,
    require,
    resume,
    skip,
    wrap,
)
from loadstone.interop.trainers.data import check_data
from loadstone.interop.trainers.deepspeed_engine import Engine
from loadstone.interop.trainers.lightning_batches import Batches
from loadstone.interop.trainers.lightning_logger import RunLogger, pl
from loadstone.runs.objects.model_files import TrainedModel
from loadstone.runs.run import Run
from loadstone.runs.saves.random_state import RandomState
from loadstone.runs.sharding.shards import is_instance
from loadstone.tensors.frameworks import is_torch_tensor

_TRAINER_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")
# Those that are wrapped are checked as they are.
_PRIVATE = (
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.dump_checkpoint",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._restarting",
    "fit_loop._resuming_from_checkpoint",
    "fit_loop.epoch_loop._is_training_done",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.val_loop._combined_loader",
)


def attach(trainer: Any, run: Run, options: Options) -> None:
    require(trainer, *_PRIVATE)
    if any(isinstance(callback, _RunCallback) for callback in trainer.callbacks):
        raise UsageError("This trainer has a run already. Make a new trainer for another run.")
    if trainer.fast_dev_run:  # which turns off loggers and checkpoints
        return
    trainer.callbacks.append(_RunCallback(run, options))
    trainer.loggers = [*trainer.loggers, RunLogger(trainer, run)]
    if getattr(trainer.strategy, "_start_method", "") == "spawn":
        run.close()  # the processes that `fit` starts are the ones to write


class _State:
    """A state dict that Lightning itself takes from or gives to the live object."""

    def __init__(self, state: Any = None) -> None:
        self.state = OrderedDict() if state is None else state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(objects)}


def _versions(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {key: (id(each), each._version if is_torch_tensor(each) else 0) for key, each in weights.items()}


class _RunCallback(pl.Callback):  # type: ignore[misc]
    def __init__(self, run: Run, options: Options) -> None:
        self._run, self._options = run, options
        self._undo: ExitStack | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """In the process that trains, once the ranks are connected."""
        finders = (pl.callbacks.LearningRateFinder, pl.callbacks.BatchSizeFinder)
        if finder := next((each for each in trainer.callbacks if isinstance(each, finders)), None):
            if stage == "fit" and not finder._early_exit:
                raise UsageError(
                    f"The trial steps of {type(finder).__name__} would be saved as the job's. Search with "
                    "Lightning's Tuner before you call fit."
                )
        elif stage == "fit":
            if any(isinstance(each, pl.callbacks.StochasticWeightAveraging) for each in trainer.callbacks):
                raise UsageError(
                    "StochasticWeightAveraging makes its scheduler anew at a resume, so the job would not "
                    "go on as it was saved. Use Lightning's WeightAveraging."
                )
            self._undo = ExitStack()
            _Fit(trainer, self._run, self._options).take_part(self._undo)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's own SIGTERM handler would leave without a save.
        self._run._stop.listen(again=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave()
        self._run.wait()

    def _leave(self) -> None:
        if self._undo:
            self._undo.close()
        self._undo = None


class _Fit:
    """One call of `fit`."""

    _files: dict[str, bytes]
    _frozen: Frozen

    def __init__(self, trainer: Any, run: Run, options: Options) -> None:
        self._trainer, self._run, self._options = trainer, run, options
        # The sharded strategies leave loading to their checkpoint reader, after they have wrapped the model.
        self._is_sharded = not trainer.strategy.lightning_restore_optimizer
        self._batches = Batches(trainer)
        self._engine: Engine | None = None
        self._resumed: dict[str, Any] = {}
        """What the save holds beside the model and the optimizers, until the first batch."""
        self._saved_step = -1
        self._has_stepped = False

    def take_part(self, undo: ExitStack) -> None:
        connector, loop = self._trainer._checkpoint_connector, self._trainer.fit_loop
        wrap(undo, connector, "resume_start", self._read_checkpoint)
        wrap(undo, connector, "restore_optimizers", lambda load: self._resumed or load())
        wrap(undo, self._trainer.strategy, "load_model_state_dict", self._load_weights)
        wrap(undo, loop, "run", self._fit)
        wrap(undo, loop, "_load_combined_loader_states", self._batches.note_iterator)
        wrap(undo, loop, "on_run_start", self._begin_fit)
        wrap(undo, loop, "on_advance_end", self._end_epoch)
        wrap(undo, loop.epoch_loop, "reset", self._reset_epoch)
        wrap(undo, loop.epoch_loop, "on_run_start", self._begin_epoch)
        wrap(undo, loop.epoch_loop, "advance", self._batches.advance)
        wrap(undo, loop.epoch_loop, "on_advance_end", self._end_batch)

    def _objects(self) -> dict[str, Any]:
        trainer, engine = self._trainer, self._engine
        model = trainer.strategy.model if self._is_sharded else trainer.lightning_module
        return {
            "model": engine.model if engine else model,
            **_numbered("optimizer", [engine.optimizer] if engine else trainer.optimizers),
            **_numbered("scheduler", [each.scheduler for each in trainer.lr_scheduler_configs]),
        }

    def _read_checkpoint(self, load: Method, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """A `ckpt_path` is where a run without saves begins."""
        trainer, run = self._trainer, self._run
        run.wait()
        if not run.steps:
            run.resume()
            load(path, *args, **kwargs)
            return
        self._saved_step = step = run.restore(trainer=self._resumed)
        if path:
            warn(f"The run goes on from its save of step {step}, not from {path}.")
        # Earlier releases stored the weights as hooks had left them, and the schedulers in the checkpoint.
        self._resumed.setdefault("live_model", "model" if self._is_sharded else None)
        checkpoint, module = self._resumed["checkpoint"], trainer.lightning_module
        has_hooks = overrides(module, pl.LightningModule, "on_load_checkpoint") or any(
            overrides(each, pl.Callback, "on_load_checkpoint") for each in trainer.callbacks
        )
        if not self._is_sharded and (has_hooks or self._resumed["live_model"] != "model"):
            run.restore(step, model=(weights := _State()))
            checkpoint["state_dict"] = weights.state
        checkpoint["hyper_parameters"] = dict(module.hparams)
        trainer._checkpoint_connector._loaded_checkpoint = checkpoint

    def _load_weights(self, load: Method, *args: Any, **kwargs: Any) -> None:
        """The run fills the model later, with the optimizers, whose state it matches by name."""
        if not self._resumed.get("live_model"):
            load(*args, **kwargs)

    def _fit(self, fit: Method) -> None:
        """The loaders, the optimizers and the wrapped model exist by now."""
        trainer, run = self._trainer, self._run
        trainer.fit_loop.setup_data()
        if hasattr(trainer.strategy, "deepspeed_engine"):
            self._engine = Engine(trainer.strategy.deepspeed_engine)
        self._batches.data()  # before use can change what a dataset holds
        self._frozen = Frozen(trainer.lightning_module)
        if self._resumed:
            run._ranks().together(self._check_job)
            self._restore()
            self._frozen.apply(self._resumed.get("requires_grad", {}))
        model = TrainedModel(trainer.lightning_module)
        settings = {"trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}}
        for name, owner in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
            if owner is not None:
                settings[name] = {"class": type(owner).__name__.removeprefix("FSDP"), **owner.hparams}
        run._record_settings(as_settings(settings | model.adapter_settings()))
        contents = self._objects()
        with suppress(Exception):  # a hook may need something that only training makes
            contents = self._contents()
        run._check_savable(**contents)
        parts = (
            getattr(each, name, None) for each in self._batches.loaders for name in ("collate_fn", "dataset")
        )
        owners = *parts, trainer.lightning_module, trainer.datamodule
        self._files = run._ranks().on_first(lambda: model.files(*owners))
        for callback in trainer.early_stopping_callbacks if self._resumed else ():
            trainer.should_stop |= bool(callback.stopped_epoch)
        is_finished = bool(self._resumed) and trainer.fit_loop.done
        fit()
        for callback in trainer.callbacks if is_finished else ():
            if is_instance(callback, pl.callbacks.__name__, "WeightAveraging"):
                callback.on_train_end(trainer, trainer.lightning_module)  # which Lightning now skips

    def _is_between_epochs(self) -> bool:
        progress = self._trainer.fit_loop.epoch_progress.total
        return bool(progress.started == progress.completed)

    def _check_job(self) -> None:
        where = str(self._run.path)
        may_differ = self._trainer.reload_dataloaders_every_n_epochs and self._is_between_epochs()
        if self._options.check_data and "data" in self._resumed and not may_differ:
            check_data(self._resumed["data"], self._batches.data(), where)
            saved, found = self._resumed["lengths"], self._batches.lengths()
            if saved != found and self._batches.is_replayed() and not self._is_between_epochs():
                raise MismatchError(
                    f"{where} stopped within an epoch of {saved[0]} batches, and this job's has {found[0]}, "
                    "so samples would be repeated or skipped. Keep the product of the batch size and the "
                    "ranks, or pass check_data=False to attach."
                )
        if self._engine and self._resumed.get("deepspeed"):
            self._engine.check_layout(self._resumed["deepspeed"], where)

    def _restore(self) -> None:
        objects, name = self._objects(), self._resumed["live_model"]
        if name != "model":
            live, objects["model"] = objects["model"], _State()
            objects |= {name: live} if name else {}
        if self._resumed["checkpoint"]["lr_schedulers"]:
            objects = {name: each for name, each in objects.items() if not name.startswith("scheduler")}
        resume(self._run, self._saved_step, objects)
        self._resumed["random"] = RandomState().state_dict()

    def _contents(self) -> dict[str, Any]:
        trainer, objects, versions = self._trainer, self._objects(), {}
        given: Any = None  # kept alive, so that no other tensor gets one of its ids

        def weights(take: Method) -> Any:
            nonlocal given
            versions.update(_versions(given := {} if self._is_sharded else take()))
            return copy.copy(given)

        with ExitStack() as undo:  # Lightning would gather sharded states on rank 0
            skip(undo, trainer.strategy, "optimizer_state")
            wrap(undo, trainer.strategy, "lightning_module_state_dict", weights)
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        if self._batches.states_behind is not None:
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = self._batches.states_behind
        edited, live_model = checkpoint.pop("state_dict", {}), "model"
        if not self._is_sharded and _versions(edited) != versions:  # as by weight averaging
            live_model, objects = "module", objects | {"model": _State(edited), "module": objects["model"]}
        # Hyperparameters are among the settings, and may hold anything.
        kept = {k: v for k, v in checkpoint.items() if not ("hyper_parameters" in k or "hparams" in k)}
        return objects | {
            "trainer": {
                "checkpoint": kept | {"lr_schedulers": []},
                "live_model": live_model,
                "requires_grad": self._frozen.changes(),
                "monitored": dict(trainer.callback_metrics),
                "deepspeed": self._engine and self._engine.layout,
                **self._batches.state_dict(),
            }
        }

    def _save(self) -> None:
        self._run._save_with(self._files, self._trainer.global_step, **self._contents())
        self._saved_step = self._trainer.global_step

    def _begin_fit(self, begin: Method) -> None:
        begin()
        if self._resumed:
            loop = self._trainer.fit_loop
            if is_between_epochs := self._is_between_epochs():  # the next begins as any other
                loop._restarting = loop.epoch_loop.restarting = False
            self._trainer.callback_metrics.update(self._resumed["monitored"])
            self._batches.resume(self._resumed, self._resumed["random"], is_between_epochs=is_between_epochs)

    def _reset_epoch(self, reset: Method) -> None:
        """Lightning warns that a resumed epoch's data will begin again, which `find_place` prevents."""
        with warnings.catch_warnings(action="ignore") if self._resumed else nullcontext():
            reset()

    def _begin_epoch(self, begin: Method, fetcher: Any) -> None:
        loop = self._trainer.fit_loop
        is_resumed, self._resumed = bool(self._resumed), {}
        done = loop.epoch_loop.batch_progress.current.ready
        if is_resumed:
            # The save is of a moment between two batches, so nothing is left for Lightning to catch up on.
            loop._restarting = loop._resuming_from_checkpoint = loop.epoch_loop.restarting = False
        if is_resumed and done:
            self._batches.find_place(fetcher, done)
            fetcher.fetched -= done  # which `begin` adds
            loop._resuming_from_checkpoint = True  # so that it makes no new iterator
            begin(fetcher)
        else:
            self._batches.begin_epoch(begin, fetcher)

    def _end_batch(self, end: Method, fetcher: Any) -> None:
        end(fetcher)
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        if not self._has_stepped and not loop._should_accumulate():  # an optimizer has no state until now
            self._has_stepped = True
            self._run._check_savable(**self._objects())
        if not (loop.done or loop._should_accumulate()):  # half-summed gradients are in no state
            step, interval = trainer.global_step, self._options.every_n_steps
            is_due = interval and step // interval > max(self._saved_step, 0) // interval
            self._save_and_stop(bool(is_due))
        elif loop._is_training_done and not loop._num_ready_batches_reached():
            self._save()  # at max_steps, before Lightning ends the epoch, so that more steps can follow

    def _end_epoch(self, end: Method) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        is_cut_short = loop._is_training_done and not loop._num_ready_batches_reached()
        end()
        if not is_cut_short:
            self._batches.end_epoch()
            self._save_and_stop(True)

    def _save_and_stop(self, is_due: bool) -> None:
        is_stopping = self._run.stop_requested
        if is_due or is_stopping:
            self._save()
        if is_stopping and not self._trainer.fit_loop.done:
            self._run.wait()
            raise pl.utilities.exceptions.SIGTERMException  # a SystemExit, as at Lightning's own SIGTERM

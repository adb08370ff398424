"""Lightning's `Trainer` with a run as a logger, as the home of its checkpoints, and as where it resumes.

Its callbacks run in the middle of a step or an epoch, before plateau schedulers step and metrics are logged.
So saves are made after the loops' own last method, which is wrapped on the instance while `fit` runs.
"""

import copy
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from itertools import islice
from typing import Any

if "lightning.pytorch" in sys.modules:
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

from loadstone.errors import UsageError, warn
from loadstone.interop.trainers.common import NO_DEEPSPEED, as_settings, log_numbers, wrap
from loadstone.runs.run import Run
from loadstone.runs.saves.random_state import RandomState

Method = Callable[..., Any]

_PREFIX = re.compile(r"(train|training|val|valid|validation|test)[_/](?=.)")
_SPLITS = {"tra": "train", "val": "validation", "tes": "test"}
_TRAINER_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


def attach(trainer: Any, run: Run, interval: int | None) -> None:
    if "DeepSpeed" in type(trainer.strategy).__name__:
        raise UsageError(NO_DEEPSPEED)
    if any(isinstance(callback, _RunCallback) for callback in trainer.callbacks):
        raise UsageError("This trainer has a run already. Make a new trainer for another run.")
    if trainer.fast_dev_run:  # which turns off loggers and checkpoints
        return
    trainer.callbacks.append(_RunCallback(run, interval))
    trainer.loggers = [*trainer.loggers, _RunLogger(trainer, run)]
    if getattr(trainer.strategy, "_start_method", "") == "spawn":
        run.close()  # the processes that `fit` starts are the ones to write


class _RunLogger(pl.loggers.Logger):  # type: ignore[misc]
    name = "loadstone"

    def __init__(self, trainer: Any, run: Run) -> None:
        super().__init__()
        self._trainer, self._run = trainer, run

    @property
    def version(self) -> str:
        return self._run._folder.location.base_name

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The callback records them, on every rank and before the first save."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """At the trainer's global step, which is that of the saves."""
        trainer = self._trainer
        stage = "test" if trainer.testing else "validation" if trainer.validating else "train"
        by_split: dict[str, dict[str, Any]] = {}
        for name, value in metrics.items():
            prefix = _PREFIX.match(name)
            split, short = (_SPLITS[name[:3]], name[prefix.end() :]) if prefix else (stage, name)
            is_taken = short != name and split == stage and short in metrics
            by_split.setdefault(split, {})[name if is_taken else short] = value
        for split, values in by_split.items():
            if values.keys() != {"epoch"} or len(by_split) == 1:
                log_numbers(self._run, split, trainer.global_step, values)


class _State:
    """A state dict that Lightning itself takes from or gives to the live object."""

    def __init__(self, state: Any = None) -> None:
        self.state = OrderedDict() if state is None else state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


def _has_state(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _optimizer_name(index: int) -> str:
    return f"optimizer_{index}" if index else "optimizer"


class _RunCallback(pl.Callback):  # type: ignore[misc]
    def __init__(self, run: Run, interval: int | None) -> None:
        self._run, self._interval = run, interval
        self._undo: ExitStack | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """In the process that trains, once the ranks are connected."""
        if stage == "fit":
            self._undo = ExitStack()
            _Fit(trainer, self._run, self._interval).take_part(self._undo)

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

    def __init__(self, trainer: Any, run: Run, interval: int | None) -> None:
        self._trainer, self._run, self._interval = trainer, run, interval
        # The sharded strategies leave loading to their checkpoint reader, after they have wrapped the model.
        self._is_sharded = not trainer.strategy.lightning_restore_optimizer
        self._epoch_began: dict[str, Any] = {}
        """The random states from which this epoch's order of batches came."""
        self._resumed: dict[str, Any] = {}
        """What the save holds beside Lightning's checkpoint, until the first batch."""
        self._saved_step = -1

    def take_part(self, undo: ExitStack) -> None:
        trainer = self._trainer
        settings = {"trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}}
        for name, owner in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
            if owner is not None:
                settings[name] = {"class": type(owner).__name__, **owner.hparams}
        self._run._record_settings(as_settings(settings))
        loop = trainer.fit_loop
        wrap(undo, trainer._checkpoint_connector, "resume_start", self._resume)
        wrap(undo, loop, "setup_data", self._setup_data)
        wrap(undo, loop, "on_run_start", self._begin_fit)
        wrap(undo, loop, "on_advance_end", self._end_epoch)
        wrap(undo, loop.epoch_loop, "reset", self._reset_epoch)
        wrap(undo, loop.epoch_loop, "on_run_start", self._begin_epoch)
        wrap(undo, loop.epoch_loop, "on_advance_end", self._end_batch)

    def _resume(self, load: Method, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """A `ckpt_path` is where a run without saves begins."""
        trainer, run = self._trainer, self._run
        progress: dict[str, Any] = {}
        step = run.restore(trainer=progress) if run.steps else run.resume()
        if not progress:
            load(path, *args, **kwargs)
            return
        if path:
            warn(f"The run goes on from its save of step {step}, not from {path}.")
        checkpoint, self._epoch_began, self._saved_step = (
            progress["checkpoint"],
            progress["epoch_began"],
            step,
        )
        names = [_optimizer_name(index) for index in range(len(checkpoint["optimizer_states"]))]
        if self._is_sharded:
            run.restore(
                step, model=trainer.strategy.model, **dict(zip(names, trainer.optimizers, strict=True))
            )
        else:
            states = {name: _State() for name in ("model", *names)}
            run.restore(step, **states)
            checkpoint["state_dict"], *checkpoint["optimizer_states"] = (
                each.state for each in states.values()
            )
        checkpoint["hyper_parameters"] = dict(trainer.lightning_module.hparams)
        trainer._checkpoint_connector._loaded_checkpoint = checkpoint
        self._resumed = progress | {"random": RandomState().state_dict()}

    def _save(self) -> None:
        trainer = self._trainer
        with ExitStack() as undo:  # Lightning would gather these on rank 0
            wrap(undo, trainer.strategy, "optimizer_state", lambda *_: {})
            if self._is_sharded:
                wrap(undo, trainer.strategy, "lightning_module_state_dict", lambda *_: {})
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        weights = checkpoint.pop("state_dict")  # as the hooks have left them
        # They are among the settings, and may hold anything.
        kept = {k: v for k, v in checkpoint.items() if not ("hyper_parameters" in k or "hparams" in k)}
        self._run.save(
            trainer.global_step,
            model=trainer.strategy.model if self._is_sharded else _State(weights),
            **{_optimizer_name(index): each for index, each in enumerate(trainer.optimizers)},
            trainer={
                "checkpoint": kept,
                "epoch_began": self._epoch_began,
                "monitored": dict(trainer.callback_metrics),
            },
        )
        self._saved_step = trainer.global_step

    def _setup_data(self, setup: Method) -> None:
        loop = self._trainer.fit_loop
        if not self._resumed and (loop._combined_loader is None or loop._should_reload_train_dl):
            # Making the loader may draw numbers too, so the state is taken where its iterator is made.
            with ExitStack() as undo:
                wrap(undo, loop, "_load_combined_loader_states", self._note_iterator)
                setup()
        else:
            setup()

    def _note_iterator(self, load: Method) -> None:
        load()
        self._epoch_began = {"iterator": RandomState().state_dict()}

    def _begin_fit(self, begin: Method) -> None:
        begin()
        if self._resumed:
            progress = self._trainer.fit_loop.epoch_progress.total
            if progress.started == progress.completed:  # between two epochs, the next begins as any other
                self._trainer.fit_loop._restarting = self._trainer.fit_loop.epoch_loop.restarting = False
                self._turn_to_next_epoch()
            self._trainer.callback_metrics.update(self._resumed["monitored"])
            RandomState().load_state_dict(self._resumed["random"])

    def _turn_to_next_epoch(self) -> None:
        """Between epochs Lightning gives loaders no state back, so they would repeat their first order."""
        states = self._resumed["checkpoint"]["loops"]["fit_loop"]["state_dict"].get("combined_loader", ())
        loaders = self._trainer.fit_loop._combined_loader.flattened
        for loader, state in zip(filter(_has_state, loaders), states, strict=False):
            loader.load_state_dict(copy.deepcopy(state))
            # Some first finish the saved pass, which is empty. Lightning would count that as an epoch.
            if list(islice(loader, 1)):
                loader.load_state_dict(state)

    def _reset_epoch(self, reset: Method) -> None:
        """Lightning warns that a resumed epoch's data will begin again, which `_find_place` prevents."""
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
            self._find_place(fetcher, done)
            fetcher.fetched -= done  # which `begin` adds
            loop._resuming_from_checkpoint = True  # so that it makes no new iterator
            begin(fetcher)
            return
        if self._trainer.current_epoch > 0:
            self._epoch_began = {"iterator": RandomState().state_dict()}
        begin(fetcher)
        self._epoch_began["first_batch"] = RandomState().state_dict()

    def _find_place(self, fetcher: Any, done: int) -> None:
        """Lightning would begin the epoch's data again, unless each loader keeps a state of its own."""
        if all(map(_has_state, fetcher.combined_loader.flattened)):
            fetcher.fetched += done
            return
        now = RandomState().state_dict()
        RandomState().load_state_dict(self._epoch_began["iterator"])
        iter(fetcher)
        RandomState().load_state_dict(self._epoch_began["first_batch"])
        for _ in range(done):
            next(fetcher)
        RandomState().load_state_dict(now)

    def _end_batch(self, end: Method, fetcher: Any) -> None:
        end(fetcher)
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        if not (loop.done or loop._should_accumulate()):  # half-summed gradients are in no state
            step = trainer.global_step
            is_due = self._interval and step // self._interval > max(self._saved_step, 0) // self._interval
            self._save_and_stop(bool(is_due))
        elif loop._is_training_done and not loop._num_ready_batches_reached():
            self._save()  # at max_steps, before Lightning ends the epoch, so that more steps can follow

    def _end_epoch(self, end: Method) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        is_cut_short = loop._is_training_done and not loop._num_ready_batches_reached()
        end()
        if not is_cut_short:
            self._save_and_stop(True)

    def _save_and_stop(self, is_due: bool) -> None:
        is_stopping = self._run.stop_requested
        if is_due or is_stopping:
            self._save()
        if is_stopping and not self._trainer.fit_loop.done:
            self._run.wait()
            raise pl.utilities.exceptions.SIGTERMException  # a SystemExit, as at Lightning's own SIGTERM

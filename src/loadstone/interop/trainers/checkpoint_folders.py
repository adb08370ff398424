"""The `checkpoint-N` folders that transformers' `on_save` callbacks, such as W&B's and MLflow's, look for.

One has the model as `from_pretrained` loads it, and in `run/` a run with that one save. It is made only for a
callback that may read it, and goes at the next save, since the run has all that is in it.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from loadstone import convert
from loadstone.errors import LoadstoneError, warn
from loadstone.interop.trainers.common import Method, overrides
from loadstone.runs.run import Run

RUN = "run"
STATE = "trainer_state.json"


class CheckpointFolders:
    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._folder: Path | None = None
        self._written: dict[Path, int] = {}
        """When each file was written. What a callback adds or changes is its own, and stays."""

    def on_save(self, call: Method, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self.remove()
        if not args.should_save:
            return call(args, state, control, **kwargs)
        if args.push_to_hub and args.hub_strategy != "end":
            self._trainer._push_from_checkpoint(str(self._make()))
        callbacks = self._trainer.callback_handler.callbacks
        listening = (each for each in callbacks if overrides(each, TrainerCallback, "on_save"))
        if any(not type(each).__module__.startswith("transformers.") for each in listening):
            self._make()
            return call(args, state, control, **kwargs)
        # transformers' own callbacks ask for the output folder only if they were told to upload.
        return call(_Arguments(args, self._make), state, control, **kwargs)

    def _make(self) -> Path:
        if self._folder:
            return self._folder
        state, output = self._trainer.state, Path(self._trainer.args.output_dir)
        self._folder = folder = output / f"checkpoint-{state.global_step}"
        output.mkdir(parents=True, exist_ok=True)
        if (folder / STATE).exists() and not (folder / RUN).exists():
            aside = tempfile.mkdtemp(prefix=f"earlier-{folder.name}-", dir=output)
            folder.replace(aside)
            warn(f"{folder} held a checkpoint that the run did not write. It is now {aside}.")
        shutil.rmtree(folder / RUN, ignore_errors=True)  # a killed job's
        self._run.wait()
        with tempfile.TemporaryDirectory(prefix=".loadstone-", dir=output) as temporary:
            run, staged = Path(temporary, RUN), Path(temporary, "model")
            self._run._copy_save(state.global_step, run)
            try:
                convert(run, staged)
            except LoadstoneError as error:
                warn(f"{folder} holds only the save, since the model cannot be exported. {error}")
            staged.mkdir(exist_ok=True)
            run.rename(staged / RUN)
            state.save_to_json(staged / STATE)
            for path in [each for each in staged.rglob("*") if each.is_file()]:
                target = folder / path.relative_to(staged)
                target.parent.mkdir(parents=True, exist_ok=True)
                self._written[target] = path.replace(target).stat().st_mtime_ns
        return folder

    def remove(self) -> None:
        if self._folder and self._trainer.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            self._trainer._finish_current_push()  # it reads the folder in the background
        for path, written in self._written.items():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime_ns == written:
                    path.unlink()
        for parent, _, _ in os.walk(self._folder, topdown=False) if self._folder else ():
            with suppress(OSError):  # it is not empty
                os.rmdir(parent)
        self._folder, self._written = None, {}


class _Arguments:
    """The trainer's arguments, which call `prepare` before they give the output folder."""

    def __init__(self, args: Any, prepare: Method) -> None:
        self._args, self._prepare = args, prepare

    def __getattr__(self, name: str) -> Any:
        if name == "output_dir":
            self._prepare()
        return getattr(self._args, name)

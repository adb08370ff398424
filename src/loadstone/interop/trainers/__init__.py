"""A `Run` for the transformers `Trainer` and for Lightning's: metrics, settings, saves and resuming.
Each library is imported only when its trainer is given."""

from typing import Any

from loadstone.arguments import whole_number
from loadstone.errors import UsageError
from loadstone.interop.trainers.common import Options
from loadstone.runs.run import Run

__all__ = ["attach"]


def attach(trainer: Any, run: Run, *, every_n_steps: int | None = None, check_data: bool = True) -> Run:
    """Have `trainer` log and save to `run`, and go on from the run's newest save. Returns `run`.

    `trainer` is a transformers `Trainer` or a subclass such as TRL's, which saves as its arguments say, or a
    Lightning `Trainer`, which saves after each epoch. `every_n_steps` adds saves at that interval. With
    `check_data=False`, the job goes on even if its training data is not that of the save.

    Raises `UsageError` for another object. Training raises `UsageError` before its first step if the job
    cannot be saved, and `MismatchError` if it is not the job of the newest save.
    """
    if not isinstance(run, Run):
        raise UsageError(f"attach takes a Run, such as Run.start(path), not {run!r:.60}.")
    interval = None if every_n_steps is None else whole_number("every_n_steps", every_n_steps)
    options = Options(interval, bool(check_data))
    packages = {
        base.__module__.partition(".")[0] for base in type(trainer).__mro__ if base.__name__ == "Trainer"
    }
    if "transformers" in packages:
        from loadstone.interop.trainers import for_transformers

        for_transformers.attach(trainer, run, options)
    elif packages & {"lightning", "pytorch_lightning"}:
        from loadstone.interop.trainers import for_lightning

        for_lightning.attach(trainer, run, options)
    else:
        raise UsageError(
            f"attach takes the Trainer of transformers or Lightning, not {type(trainer).__name__}. "
            "In a loop of your own, call run.resume(), run.log() and run.save()."
        )
    return run

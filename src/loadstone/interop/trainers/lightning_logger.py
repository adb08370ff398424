"""A run as one of Lightning's loggers."""

import re
import sys
from collections.abc import Mapping
from typing import Any

if "lightning.pytorch" in sys.modules:
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

from loadstone.interop.trainers.common import log_numbers
from loadstone.runs.run import Run

__all__ = ["RunLogger", "pl"]

_PREFIX = re.compile(r"(train|training|val|valid|validation|test)[_/](?=.)")
_SPLITS = {"tra": "train", "val": "validation", "tes": "test"}


class RunLogger(pl.loggers.Logger):  # type: ignore[misc]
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

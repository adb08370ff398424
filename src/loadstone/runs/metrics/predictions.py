"""True and predicted labels, with their accuracy and confusion matrix."""

from dataclasses import dataclass

import numpy as np

from loadstone.errors import FormatError, LimitError, UsageError
from loadstone.runs.metrics.history import Series, list_steps
from loadstone.runs.metrics.records import check_labels
from loadstone.tensors.frameworks import Array

MAX_MATRIX_CLASSES = 10_000


@dataclass(frozen=True, eq=False)
class Predictions:
    """The labels that were logged for one split at one step."""

    step: int
    """The step at which they were logged."""
    true: Array
    """The true class of each sample, as an index into `classes`."""
    predicted: Array
    """The predicted one."""
    classes: list[str]
    """The name of each class."""

    @property
    def accuracy(self) -> float:
        """The share of right predictions, from 0 to 1."""
        return float((self.true == self.predicted).mean())

    def confusion_matrix(self, *, normalize: bool = False) -> Array:
        """Return counts with a row for each true class. With `normalize`, a row with samples sums to 1.

        Raises `LimitError` if there are too many classes for a matrix.
        """
        size = len(self.classes)
        if size > MAX_MATRIX_CLASSES:
            raise LimitError(
                f"A confusion matrix of {size:,} classes is past the limit of {MAX_MATRIX_CLASSES:,}. "
                "Work from .true and .predicted."
            )
        counts = np.bincount(self.true * size + self.predicted, minlength=size * size).reshape(size, size)
        return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) if normalize else counts


def predictions_of(series: Series, step: int | None, where: object, split: str) -> Predictions:
    """The rows of one step, the newest by default, as one set of predictions."""
    points = list(zip(*series.get(None, ()), strict=True))
    steps = list(dict.fromkeys(at for at, _ in points))
    if not steps or step not in (None, *steps):
        found = f"It has them at {list_steps(steps)}" if steps else "Log them with log_predictions()"
        wanted = "" if step is None else f" at step {step}"
        raise UsageError(f"{where}: the split {split!r} has no predictions{wanted}. {found}.")
    step = points[-1][0] if step is None else step
    try:
        rows = [row["labels"] for at, row in points if at == step]
        named = (labels.get("classes") for labels in [*rows, *(row["labels"] for _, row in reversed(points))])
        names: list[str] = next(filter(None, named), [])
        true, predicted = (
            np.concatenate([check_labels(side, row[side], None) for row in rows])
            for side in ("true", "predicted")
        )
        size = int(np.maximum(true, predicted).max()) + 1
        return Predictions(step, true, predicted, [*map(str, names), *map(str, range(len(names), size))])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(
            f"{where}: the predictions of step {step} are damaged. Try another step."
        ) from error

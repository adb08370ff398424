"""A pickled epoch tracker as rows of a metrics file. The step is the epoch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loadstone.errors import FormatError, warn
from loadstone.runs.metrics.journal import Record
from loadstone.runs.metrics.records import metrics_row, predictions_row
from loadstone.runs.pickled.plain import attributes_of

TRACKED_METRICS = {"loss": "loss", "accuracy": "accuracies", "learning_rate": "learning_rate"}
"""Our name for each of a tracker's lists."""

_FAULTS = (TypeError, ValueError, LookupError)
_ADVICE = "See what it holds with `loadstone inspect`."


def tracker_rows(split: str, tracker: Mapping[Any, Any], file: object, *, labels: bool) -> list[Record]:
    """Predictions that cannot be read cost only themselves."""
    try:
        epochs = _metric_rows(split, tracker)
    except _FAULTS as error:
        raise FormatError(
            f"{file}: this is not an epoch tracker as we know them ({error}). {_ADVICE}"
        ) from error
    if not labels and all("accuracy" in row["metrics"] for row in epochs):
        return epochs
    try:
        batches = _prediction_rows(tracker, epochs)
    except _FAULTS as error:
        warn(f"{file}: its predictions cannot be read ({error}). {_ADVICE}")
        return epochs
    rows = []
    for row, of_epoch in zip(epochs, batches, strict=True):
        if count := sum(batch["count"] for batch in of_epoch):
            # In percent like the tracker's own. The history would derive a fraction.
            row["metrics"].setdefault("accuracy", 100 * sum(batch["correct"] for batch in of_epoch) / count)
        rows += [*of_epoch, row]
    return rows


def _column(tracker: Mapping[Any, Any], name: str) -> list[Any]:
    return [] if tracker.get(name) is None else list(tracker[name])


def _metric_rows(split: str, tracker: Mapping[Any, Any]) -> list[Record]:
    if not any(name in tracker for name in TRACKED_METRICS.values()):
        raise ValueError(f"it has none of {', '.join(TRACKED_METRICS.values())}")
    columns = {metric: _column(tracker, name) for metric, name in TRACKED_METRICS.items()}
    epochs = _column(tracker, "epochs")
    rows = []
    for index in range(max(map(len, columns.values()))):
        epoch = epochs[index] if index < len(epochs) else index + 1
        if isinstance(epoch, float | np.floating) and float(epoch).is_integer():
            epoch = int(epoch)
        metrics = {metric: column[index] for metric, column in columns.items() if index < len(column)}
        rows.append(metrics_row(split, epoch, metrics))
    return rows


def _prediction_rows(tracker: Mapping[Any, Any], epochs: list[Record]) -> list[list[Record]]:
    """The batches of each epoch. One that never ended has no metrics, and is left out."""
    stored, classes = _column(tracker, "predictions"), _class_names(tracker.get("labels"))
    batches = []
    for index, epoch in enumerate(epochs):
        pairs = stored[index] if index < len(stored) else ()
        # Named afterwards, since a model may have more outputs than the tracker has names.
        rows = [predictions_row(epoch["split"], epoch["step"], true, given, None) for true, given in pairs]
        for row in rows:
            row["labels"]["classes"] = classes
        batches.append([row for row in rows if row["count"]])
    return batches


def _class_names(labels: object) -> list[str] | None:
    names = (attributes_of(labels) or {}).get("class_labels", labels)
    return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else None

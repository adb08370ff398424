"""From the records of a run to its curves, with restores taken into account."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from loadstone.runs.metrics.journal import Record, concerns

Point = tuple[int, Any]


class Column(NamedTuple):
    steps: list[int]
    values: list[Any]


class Series(dict[str | None, Column]):
    """The steps and values of each metric. Under None are the predictions, whose values are whole rows."""

    def __missing__(self, metric: str | None) -> Column:
        return self.setdefault(metric, Column([], []))

    def add_row(self, step: int, values: Mapping[Any, Any]) -> None:
        for metric, value in values.items():
            self[metric].steps.append(step)
            self[metric].values.append(value)

    def extend(self, metric: str | None, more: Column) -> None:
        if metric not in self:
            self[metric] = more
        else:
            self[metric].steps.extend(more.steps)
            self[metric].values.extend(more.values)

    def up_to(self, step: int) -> "Series":
        kept = Series()
        for metric, column in self.items():
            if points := [point for point in zip(*column, strict=True) if point[0] <= step]:
                kept[metric] = Column(*map(list, zip(*points, strict=True)))
        return kept


class History(dict[str, list[float]]):
    """The values of each metric of one split, in the order logged. One never logged has an empty list."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        super().__init__({metric: column.values for metric, column in columns.items()})
        self._steps = {metric: column.steps for metric, column in columns.items()}

    def __missing__(self, metric: str) -> Sequence[float]:
        return self.steps() if metric == "step" else []

    def steps(self, metric: str | None = None) -> list[int]:
        """Return the step of each value of `metric`. Without one, the steps at which anything was logged."""
        if metric is not None:
            return list(self._steps.get(metric, ()))
        columns = [steps for steps in self._steps.values() if steps]
        if columns and all(steps == columns[0] for steps in columns):
            return list(columns[0])
        return sorted(set().union(*columns))


def _between_marks(items: Iterable[Record | Series], split: str) -> list[Record | Series]:
    """The marks that hold for `split`, with its rows between each two as one Series."""
    rows = Series()
    joined: list[Record | Series] = [rows]
    for item in items:
        if isinstance(item, Series):
            for metric, column in item.items():
                rows.extend(metric, column)
        elif not concerns(item, split):
            continue
        elif "split" in item:
            rows.add_row(item["step"], item.get("metrics", {None: item}))
        else:
            joined += [item, rows := Series()]
    return joined


def _live_rows(items: Sequence[Record | Series]) -> Iterator[tuple[Series, int | None]]:
    """The rows that led to the present state, newest first, each with the restore that may repeat them.

    A restore goes back to its save's mark. Rows that follow that mark and have a later step belong to
    work that was lost. The others that follow it, such as a validation right after the save or a split that
    counts epochs, stay until the job logs them again.
    """
    restores: dict[int, tuple[int, int]] = {}
    saved_at: dict[tuple[int, int], int] = {}
    starts = [0]
    for index, mark in enumerate(items):
        if isinstance(mark, Series):
            continue
        if "saved" in mark:
            saved_at[mark["saved"], mark["step"]] = index
        else:
            restores[index] = saved_at.get((mark["restored"], mark["step"]), starts[-1] - 1), mark["step"]
            starts.append(index + 1)
    stretches = list(zip(starts, [*starts[1:], len(items) + 1], strict=True))
    start = starts[-1]
    yield from ((rows, None) for rows in reversed(items[start:]) if isinstance(rows, Series))
    while start:
        restore = start - 1
        saved, step = restores[restore]
        start, end = next((s for s in stretches if s[0] <= saved + 1 < s[1]), stretches[0])
        for index in reversed(range(start, end - 1)):
            if isinstance(rows := items[index], Series):
                yield (rows, None) if index <= saved else (rows.up_to(step), restore)


def series_of(items: Iterable[Record | Series], split: str) -> Series:
    series = Series()
    doubts: dict[str | None, tuple[int, int]] = {}  # the restore and the start of a column's doubtful end
    live = list(_live_rows(_between_marks(items, split)))
    while live:
        rows, restore = live.pop()
        for metric, more in rows.items():
            steps, values = series.get(metric, ([], []))
            if metric in doubts and doubts[metric][0] != restore:
                _, certain = doubts.pop(metric)
                while len(steps) > certain and steps[-1] >= more.steps[0]:
                    del steps[-1], values[-1]
            if restore is not None:
                doubts.setdefault(metric, (restore, len(steps)))
            series.extend(metric, more)
    return series


def history_of(series: Series) -> History:
    """Predictions give an accuracy at each step where none was logged."""
    columns = {metric: column for metric, column in series.items() if metric is not None}
    totals: dict[int, tuple[int, int]] = {}
    for step, row in zip(*series.get(None, ()), strict=True):
        correct, count = totals.get(step, (0, 0))
        totals[step] = (correct + row["correct"], count + row["count"])
    logged: list[Point] = list(zip(*columns.get("accuracy", ()), strict=True)) if totals else []
    for step, _ in logged:
        totals.pop(step, None)
    if totals := {step: total for step, total in totals.items() if total[1]}:
        derived = [(step, correct / count) for step, (correct, count) in totals.items()]
        points = sorted(logged + derived, key=lambda point: point[0]) if logged else derived
        columns["accuracy"] = Column([step for step, _ in points], [value for _, value in points])
    return History(columns)


def list_steps(steps: Sequence[int]) -> str:
    shown = [*steps[:3], "...", *steps[-5:]] if len(steps) > 8 else steps
    return ("step " if len(steps) == 1 else "steps ") + ", ".join(map(str, shown))

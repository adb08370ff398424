"""A comparison as one HTML page. `report.html` lays out what is gathered here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from loadstone import pages
from loadstone.runs.metrics.goal import direction_of
from loadstone.runs.metrics.history import History, Series, history_of
from loadstone.runs.metrics.predictions import Predictions, predictions_of
from loadstone.runs.reports import ranking
from loadstone.runs.reports.charts import Curve, draw, fitted_range, outside
from loadstone.runs.reports.comparison import Comparison
from loadstone.runs.reports.entry import Entry, splits_of
from loadstone.runs.settings.differences import show_number, show_value

MAX_MATRIX_SHOWN = 50
_MAX_CHARTS = 30
_FIRST_METRICS = ("loss", "accuracy", "learning_rate", "lr")
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b"]
_COLOURS += ["#444", "#aa0"]


@dataclass
class _Shown:
    """A run that gets curves and matrices."""

    entry: Entry
    colour: str
    histories: dict[str, History] = field(default_factory=dict)
    predictions: dict[str, Predictions] = field(default_factory=dict)


_Curves = list[tuple[_Shown, Curve]]


@dataclass
class _Chart:
    title: str
    svg: str
    remarks: list[tuple[_Shown, str]]


def render(comparison: Comparison, title: str, top: int) -> str:
    """Every run is ranked, and the first `top` are drawn."""
    readable = [entry for entry in comparison.entries if entry.folder is not None]
    shown = [_read(entry, _COLOURS[index % len(_COLOURS)]) for index, entry in enumerate(readable[:top])]
    curves = _curves(shown, comparison.percent_as_fraction)
    single = {key: runs for key, runs in curves.items() if all(len(curve.steps) == 1 for _, curve in runs)}
    drawn = [key for key, runs in curves.items() if key not in single and not _is_counter(key[0], runs)]
    comparison = replace(comparison, varied=ranking.folded(comparison))
    usual = ranking.usual_values(comparison.varied)
    return pages.render(
        Path(__file__).with_name("report.html"),
        title=title,
        comparison=comparison,
        usual=usual,
        unusual=None
        if ranking.fits_in_columns(comparison.varied)
        else ranking.unusual(comparison.varied, usual),
        longest_value=ranking.MAX_VALUE_CHARACTERS,
        shown=shown,
        are_all_shown=len(shown) == len(readable),
        charts=[_chart(*key, curves[key], f"chart{index}") for index, key in enumerate(drawn[:_MAX_CHARTS])],
        undrawn=max(len(drawn) - _MAX_CHARTS, 0),
        single={
            f"{split}/{metric}": {run.entry.name: curve.values[0] for run, curve in runs}
            for (metric, split), runs in single.items()
        },
        most_classes=MAX_MATRIX_SHOWN,
        number=show_number,
        setting=show_value,
    )


def _read(entry: Entry, colour: str) -> _Shown:
    shown = _Shown(entry, colour)
    for split in splits_of(entry):
        with entry.noting_problems():
            series = entry.folder.series(split, labels=True) if entry.folder else Series()
            shown.histories[split] = history_of(series)
            if None in series:
                shown.predictions[split] = predictions_of(series, None, entry.path, split)
    return shown


def _curves(shown: Sequence[_Shown], percent_as_fraction: bool) -> dict[tuple[str, str], _Curves]:
    """By metric and split, with the usual metrics first, and then the other scores."""
    curves: dict[tuple[str, str], _Curves] = {}
    for run in shown:
        for split, history in run.histories.items():
            for metric, values in history.items():
                if percent_as_fraction and metric == "accuracy" and run.entry.from_pickles:
                    values = [value / 100 for value in values]
                curves.setdefault((metric, split), []).append(
                    (run, Curve(history.steps(metric), values, run.colour))
                )
    order = sorted(
        curves, key=lambda key: ((*_FIRST_METRICS, key[0]).index(key[0]), not direction_of(key[0]), key)
    )
    return {key: curves[key] for key in order}


def _is_counter(metric: str, runs: _Curves) -> bool:
    """A counter, such as the epoch or the tokens seen, only repeats the step axis.

    It grows and never falls, and either counts in whole numbers or grows evenly with the step.
    """

    def counts(steps: Sequence[int], values: Sequence[float]) -> bool:
        if not all(a <= b for a, b in pairwise(values)) or values[0] == values[-1] or not steps[-1]:
            return False
        origin = (steps[0], values[0]) if len(steps) >= 10 and steps[0] != steps[-1] else (0, 0)
        slope = (values[-1] - origin[1]) / (steps[-1] - origin[0])
        follows_steps = all(
            abs(v - origin[1] - slope * (s - origin[0])) <= abs(slope) + 0.01 * (v - origin[1])
            for s, v in zip(steps, values, strict=True)
        )
        return follows_steps or all(value % 1 == 0 for value in values)

    if metric in _FIRST_METRICS or direction_of(metric):  # a warm-up or a score may rise as steadily
        return False
    return all(counts(curve.steps, curve.values) for _, curve in runs if len(curve.steps) > 1)


def _chart(metric: str, split: str, runs: _Curves, name: str) -> _Chart:
    curves = [curve for _, curve in runs]
    limits = fitted_range(curves, is_cost=direction_of(metric) == "min")
    remarks = []
    for run, curve in runs:
        gaps = (found for found in run.entry.not_finite if found.metric == f"{split}/{metric}")
        said = [f"not finite from step {found.step} (\u00d7)" for found in gaps]
        if limits and (beyond := outside(curve, limits)):
            said.insert(0, f"cut off from step {beyond[0]}, reaches {show_number(beyond[1])}")
        remarks += [(run, "; ".join(said))] * bool(said)
    return _Chart(f"{split} {metric}", draw(curves, limits, name=name), remarks)

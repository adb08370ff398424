"""Curves as inline SVG. No text from a run goes into them: names stay in the page's own legend."""

import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loadstone.extras import require
from loadstone.tensors.frameworks import Array

_MAX_POINTS = 400
_LARGEST = 1e300  # matplotlib's axis arithmetic overflows beyond
# A curve that grows to this many times its first value says nothing of what is usual.
_COST_GROWTH, _OTHER_GROWTH = 100, 1e12
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "loadstone",
    "font.size": 9,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}


@dataclass(frozen=True)
class Curve:
    steps: Sequence[int]
    values: Sequence[float]
    colour: str


def thinned(curve: Curve) -> tuple[Array, Array]:
    """Each stretch's lowest and highest point, so that spikes and NaN gaps survive."""
    steps, values = np.array(curve.steps, float), np.array(curve.values, float)
    values[~(np.abs(values) < _LARGEST)] = np.nan
    if len(values) <= 2 * _MAX_POINTS:
        return steps, values
    stretches = np.array_split(np.arange(len(values)), _MAX_POINTS)
    extremes = [part[pick(values[part])] for part in stretches for pick in (np.argmin, np.argmax)]
    kept = np.unique([0, *extremes, len(values) - 1])
    return steps[kept], values[kept]


def _finite(curve: Curve) -> Array:
    values = np.array(curve.values, float)
    finite: Array = values[np.isfinite(values)]
    return finite


def fitted_range(curves: Sequence[Curve], *, is_cost: bool) -> tuple[float, float] | None:
    """The range of the sound curves, if others are so far outside it that they would flatten them.

    A cost that is ten times the usual one is of no interest. Other metrics, such as a learning rate in a
    sweep or the accuracy of the one run that learnt, may well be, so they get more room.
    """
    finite = [values for values in map(_finite, curves) if values.any()]
    if not finite:
        return None
    peaks = [float(np.abs(values).max()) for values in finite]
    starts = [float(abs(values[values != 0][0])) for values in finite]
    growth = _COST_GROWTH if is_cost else _OTHER_GROWTH
    steady = [peak for peak, start in zip(peaks, starts, strict=True) if peak <= growth * start]
    usual = statistics.median_low(steady or starts)
    if is_cost:
        limit = 10 * usual
    else:  # counters and warm-ups grow without bound, and that is no divergence
        limit = 100 * max(1, usual if steady else min(statistics.median_low(peaks), growth * usual))
    if max(peaks) <= limit:
        return None
    sound = [values for values, peak in zip(finite, peaks, strict=True) if peak <= limit]
    inside = np.concatenate(sound or [values[np.abs(values) <= limit] for values in finite])
    # Where a diverged curve starts is still worth seeing.
    shown = [inside.min(), inside.max(), *(values[0] for values in finite if abs(values[0]) <= limit)]
    low, high = float(min(shown)), float(max(shown))
    margin = 0.06 * (high - low or abs(high) or 1)
    return low - margin, high + margin


def outside(curve: Curve, limits: tuple[float, float]) -> tuple[int, float] | None:
    """The first step at which a finite value is off the chart, and the farthest such value."""
    values = np.array(curve.values, float)
    off = np.flatnonzero(np.isfinite(values) & ((values < limits[0]) | (values > limits[1])))
    return (curve.steps[off[0]], float(values[off[np.abs(values[off]).argmax()]])) if len(off) else None


def draw(curves: Sequence[Curve], limits: tuple[float, float] | None, *, name: str) -> str:
    """The first curve lies on top. `name` keeps the ids of one page's charts apart."""
    matplotlib = require("matplotlib", "The report")
    with matplotlib.rc_context(_STYLE):
        figure = require("matplotlib.figure", "The report").Figure(figsize=(4.6, 2.9), layout="constrained")
        axes = figure.subplots()
        for curve in reversed(curves):
            steps, values = thinned(curve)
            marker = "o" if np.isfinite(values).sum() <= 30 else None
            if limits:  # a line to a point far off the chart would not be drawn at all
                room = 1000 * (limits[1] - limits[0])
                values = values.clip(limits[0] - room, limits[1] + room)
            axes.plot(steps, values, color=curve.colour, linewidth=1.3, marker=marker, markersize=3.5)
            for index in np.flatnonzero(~np.isfinite(np.array(curve.values, float)))[:1]:
                at_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                axes.plot(curve.steps[index], 1, "x", color=curve.colour, markeredgewidth=2, **at_top)
        if limits:
            axes.set_ylim(limits)
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6, min_n_ticks=1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    svg = re.sub(r'<style.*?</style>| xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r'( id="|href="#|url\(#)', rf"\1{name}-", svg)

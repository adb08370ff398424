"""A comparison as one HTML page, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from loadstone.errors import printable
from loadstone.runs.metrics.goal import Goal
from loadstone.runs.metrics.history import History, Series, history_of
from loadstone.runs.metrics.predictions import Predictions, predictions_of
from loadstone.runs.reports.charts import Curve, draw, fitted_range, outside
from loadstone.runs.reports.comparison import Comparison
from loadstone.runs.reports.entry import Entry, splits_of
from loadstone.runs.settings.differences import show_number, show_value

MAX_MATRIX_SHOWN = 50
_MAX_CHARTS = 30
_FIRST_METRICS = ("loss", "accuracy", "learning_rate", "lr")
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b"]
_COLOURS += ["#444", "#aa0"]
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; margin: 2em auto;
  max-width: 1320px; padding: 0 1.2em; overflow-wrap: break-word }
h1 { margin-bottom: 0 } h2 { margin: 1.8em 0 .3em; border-bottom: 1px solid #ddd }
p { color: #555; margin: .3em 0 .8em }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: left; vertical-align: top; border-bottom: 1px solid #eee }
td span { display: block; max-width: 22em; width: max-content; max-height: 4.4em; overflow: auto }
.number { text-align: right; white-space: nowrap } .name { white-space: nowrap }
.wide { overflow: auto; max-height: 36em } .wide th { position: sticky; top: 0; background: #fff }
.row { display: flex; flex-wrap: wrap; gap: 1.2em 2em; align-items: start }
figure { margin: 0; max-width: 100%; overflow-x: auto } figcaption { font-weight: 600; margin-bottom: .3em }
figcaption small { display: block; font-weight: 400; color: #555 }
svg { width: 410px; max-width: 100%; height: auto; stroke-linejoin: round }
.chart { width: 410px } .chart p { font-size: 13px; margin: 0; color: #a12000 }
.legend { display: flex; flex-wrap: wrap; gap: .2em 1.4em; margin-bottom: 1em }
i { display: inline-block; width: .8em; height: .8em; border-radius: 50%; margin-right: .4em }
.matrix { font-size: 12px } .matrix td { text-align: center; border: 1px solid #fff; padding: .45em .35em }
.matrix th { font-weight: 400; border: 0; text-align: right; vertical-align: middle; padding: .2em .4em;
  white-space: nowrap }
.matrix thead th { vertical-align: bottom; text-align: center }
.matrix thead span { writing-mode: vertical-rl; transform: rotate(180deg) }
li { color: #a12000 }
"""


@dataclass
class _Shown:
    """A run that gets curves and matrices."""

    entry: Entry
    colour: str
    histories: dict[str, History] = field(default_factory=dict)
    predictions: dict[str, Predictions] = field(default_factory=dict)


def _text(value: object) -> str:
    return html.escape(printable(str(value), keep="\n"))


def render(comparison: Comparison, title: str, top: int) -> str:
    """Every run is ranked, and the first `top` are drawn."""
    readable = [entry for entry in comparison.entries if entry.folder is not None]
    shown = [_read(entry, _COLOURS[index % len(_COLOURS)]) for index, entry in enumerate(readable[:top])]
    better = "higher" if comparison.goal.mode == "max" else "lower"
    count = len(comparison.entries)
    scope = f"The first {len(shown)} of {count:,} runs." if len(shown) < len(readable) else ""
    not_finite = [f"{entry.name}: {found}" for entry in comparison.entries for found in entry.not_finite]
    body = [
        f"<h1>{_text(title)}</h1>",
        f"<p>{count:,} run{'s' * (count != 1)}, ranked by the last value of <b>{_text(comparison.goal)}</b>; "
        f"{better} is better.",
        "Percentages from pickled runs are divided by 100.</p>" if comparison.percent_as_fraction else "</p>",
        _ranking(comparison),
        _section("Values that were not finite", "", _problems(not_finite)),
        _section("Damaged folders", "", _problems(comparison.problems)),
        _section("Curves", scope, _curves(shown, comparison.percent_as_fraction)),
        _section(
            "Confusion matrices",
            f"Rows are true classes and columns are predicted ones. Each row sums to 1. {scope}",
            _row(_matrix(run, split) for run in shown for split in run.predictions),
        ),
        _section(
            "Mean score by setting",
            "Each value's mean over the runs that have it and a finite score.",
            _row(_setting(comparison, setting) for setting in comparison.varied),
        ),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{_text(title)}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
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


def _section(heading: str, remark: str, content: str) -> str:
    return f"<h2>{heading}</h2>\n{f'<p>{remark}</p>' * bool(remark)}\n{content}" if content else ""


def _row(figures: Iterable[str]) -> str:
    content = "\n".join(figures)
    return f'<div class="row">{content}</div>' if content else ""


def _table(headings: Sequence[object], kinds: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(tag: str, kind: str, value: object) -> str:
        if kind:
            return f'<{tag} class="{kind}">{_text(value)}</{tag}>'
        return f"<{tag}><span>{_text(value)}</span></{tag}>"

    def line(tag: str, values: Sequence[object]) -> str:
        return f"<tr>{''.join(cell(tag, *pair) for pair in zip(kinds, values, strict=True))}</tr>\n"

    return f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"


def _flagged(entry: Entry) -> str:
    return entry.name + " (not finite)" * bool(entry.not_finite)


def _ranking(comparison: Comparison) -> str:
    rows = (
        [
            rank or "",
            _flagged(entry),
            show_number(entry.score),
            show_number(entry.step),
            *map(show_value, values),
        ]
        for rank, entry, values in comparison.ranked()
    )
    kinds = ["number", "name", "number", "number", *[""] * len(comparison.varied)]
    table = _table(["rank", "run", comparison.goal, "step", *comparison.varied], kinds, rows)
    return _section("Ranking", "", f'<div class="wide">{table}</div>')


def _problems(problems: Sequence[str]) -> str:
    items = [f"<li>{_text(problem)}</li>" for problem in problems]
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _dot(run: _Shown) -> str:
    return f'<i style="background:{run.colour}"></i>{_text(run.entry.name)}'


def _curves(shown: Sequence[_Shown], percent_as_fraction: bool) -> str:
    charts: dict[tuple[str, str], list[tuple[_Shown, Curve]]] = {}
    for run in shown:
        for split, history in run.histories.items():
            for metric, values in history.items():
                rescale = percent_as_fraction and metric == "accuracy" and run.entry.from_pickles
                curve = Curve(
                    history.steps(metric), [v / 100 for v in values] if rescale else values, run.colour
                )
                charts.setdefault((metric, split), []).append((run, curve))
    order = sorted(charts, key=lambda key: ((*_FIRST_METRICS, key[0]).index(key[0]), key))
    figures = [_chart(*key, charts[key], f"chart{index}") for index, key in enumerate(order[:_MAX_CHARTS])]
    legend = "".join(f"<span>{_dot(run)}</span>" for run in shown)
    rest = f"<p>{len(order) - _MAX_CHARTS} more metrics are not drawn.</p>" * (len(order) > _MAX_CHARTS)
    return f'<div class="legend">{legend}</div>{_row(figures)}{rest}' if figures else ""


def _chart(metric: str, split: str, runs: Sequence[tuple[_Shown, Curve]], name: str) -> str:
    curves = [curve for _, curve in runs]
    limits = fitted_range(curves, is_cost=Goal.parse(f"_/{metric}", None).mode == "min")
    remarks = []
    for run, curve in runs:
        said = [
            f"not finite from step {f.step} (\u00d7)"
            for f in run.entry.not_finite
            if f.metric == f"{split}/{metric}"
        ]
        if limits and (beyond := outside(curve, limits)):
            said.insert(0, f"cut off from step {beyond[0]}, reaches {show_number(beyond[1])}")
        remarks += [f"<p>{_dot(run)}: {'; '.join(said)}</p>"] * bool(said)
    caption = f"<figcaption>{_text(split)} {_text(metric)}</figcaption>"
    return f'<figure class="chart">{caption}{draw(curves, limits, name=name)}{"".join(remarks)}</figure>'


def _matrix(run: _Shown, split: str) -> str:
    predictions = run.predictions[split]
    caption = (
        f"<figcaption>{_dot(run)}<small>{_text(split)}, step {predictions.step}: "
        f"{predictions.accuracy:.1%} of {len(predictions.true):,}</small></figcaption>"
    )
    if len(predictions.classes) > MAX_MATRIX_SHOWN:
        return f"<figure>{caption}<p>{len(predictions.classes):,} classes are too many to draw.</p></figure>"
    names = [_text(name) for name in predictions.classes]
    head = "".join(f"<th><span>{name}</span></th>" for name in names)
    rows = "".join(
        f"<tr><th>{name}</th>{''.join(_matrix_cells(counts.tolist()))}</tr>\n"
        for name, counts in zip(names, predictions.confusion_matrix(), strict=True)
    )
    table = f'<table class="matrix"><thead><tr><th></th>{head}</tr></thead>{rows}</table>'
    return f"<figure>{caption}{table}</figure>"


def _matrix_cells(counts: list[int]) -> Iterator[str]:
    total = sum(counts)
    for count in counts:
        share = count / max(total, 1)
        ink = "#fff" if share > 0.6 else "#000" if share >= 0.005 else "#999"
        style = f"background:rgba(0,84,150,{0.04 + 0.96 * share:.2f});color:{ink}"
        yield f'<td style="{style}" title="{count:,} of {total:,}">{f"{share:.2f}" if total else "-"}</td>'


def _setting(comparison: Comparison, setting: str) -> str:
    rows = [(score.value, show_number(score.mean), score.runs) for score in comparison.value_scores(setting)]
    table = _table(["value", "mean", "runs"], ["", "number", "number"], rows)
    return (
        f'<figure><figcaption>{_text(setting)}</figcaption><div class="wide">{table}</div></figure>'
        * bool(rows)
    )

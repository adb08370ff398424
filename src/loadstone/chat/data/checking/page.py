"""A report as one HTML page, with no script and nothing to fetch. Every part has a bound, so the page has."""

import base64
import html
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from loadstone.chat.data.checking.lengths import bins
from loadstone.chat.data.checking.previews import Preview, previews_of
from loadstone.chat.data.checking.report import CheckReport
from loadstone.chat.data.checking.showing import Piece, ShownRow, show_row
from loadstone.chat.data.problems import Problem, row_label
from loadstone.chat.data.sources import DataFiles
from loadstone.chat.plan import MediumPlan
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError, printable
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.media.video import sample

_SAMPLE_ROWS = 12
_SAMPLE_BYTES = 8_000_000
_MOST_LISTED = 20
_MOST_MEDIA = 6
_MOST_BOXES = 100
_MOST_PIECES = 200
_LONGEST_TEXT = 4000
_LONGEST_MESSAGE = 600
_BARS = 24
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; margin: 2em auto;
  max-width: 1100px; padding: 0 1.2em; overflow-wrap: anywhere }
h1 { margin-bottom: 0; font-size: 1.6em } h2 { margin: 1.6em 0 .5em; border-bottom: 1px solid #ddd }
h3 { font-size: 1em; margin: 0 0 .4em } p, small, figcaption { color: #555 } p { margin: .3em 0 .8em }
.row { display: flex; flex-wrap: wrap; gap: 1em 3em; align-items: start } .row > div { flex: 1 1 300px }
.columns { display: flex; align-items: end; gap: 2px; height: 130px; border-bottom: 1px solid #999 }
.columns i { flex: 1; background: #0072b2 } .axis { display: flex; justify-content: space-between }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td { padding: .15em .8em .15em 0; white-space: nowrap } td:nth-child(2) { text-align: right }
td:last-child { width: 100% } td i { display: block; height: .8em; background: #0072b2 }
details { margin: .4em 0 } summary { cursor: pointer } ul { margin: .3em 0 .8em; font-size: 14px }
.bad b { color: #b3261e } .suspect b { color: #9a5b00 }
article { border: 1px solid #ddd; border-radius: 6px; padding: .8em 1em; margin: 1em 0 }
.media { display: flex; flex-wrap: wrap; gap: .8em } figure { margin: 0; font-size: 13px }
.frame { position: relative; display: inline-block; vertical-align: top; margin: 0 3px 3px 0;
  overflow: hidden; outline: 1px solid #ccc }
.frame img { display: block; max-width: 100% }
.frame span { position: absolute; font: 11px sans-serif; color: #fff;
  text-shadow: 0 0 3px #000, 0 0 2px #000 }
.box { box-sizing: border-box; border: 2px solid #ff2d55; min-width: 6px; min-height: 6px;
  white-space: nowrap }
.time { left: 0; bottom: 0; padding: 1px 3px; background: #000b }
pre { white-space: pre-wrap; font-size: 13px; background: #f7f7f7; padding: .7em; margin: .6em 0 0 }
mark { background: #c9f2cf; border-bottom: 2px solid #1a7f37 } pre i { color: #777; font-style: normal }
"""


def _text(value: object, most: int = _LONGEST_MESSAGE) -> str:
    text = str(value)
    if len(text) > most:
        text = f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[-(most // 2) :]}"
    return html.escape(printable(text, keep="\n"))


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _bars(title: str, rows: Iterable[tuple[str, str, float]]) -> str:
    """Each row is a name, a figure, and the bar's share of the width."""
    cells = "".join(
        f'<tr><td>{_text(name, 60)}<td>{figure}<td><i style="width:{share:.1%}"></i>'
        for name, figure, share in rows
    )
    return f"<h3>{title}</h3><table>{cells}</table><br>"


def _charts(report: CheckReport) -> str:
    summary = report.summary()
    if not summary["good_rows"]:
        return ""
    points, tokens, waste = summary["lengths"], summary["tokens"], summary["waste"]
    ranges = bins(report.lengths, _BARS)
    most = max(count for _, _, count in ranges)
    columns = "".join(
        f'<i style="height:{max(count / most, 0.015) if count else 0:.1%}" '
        f'title="{first:,} to {last:,}: {count:,}"></i>'
        for first, last, count in ranges
    )
    kinds = [
        (kind, f"{tokens[kind]:,}", tokens[kind] / tokens["total"])
        for kind in ("text", "vision", "supervised")
    ]
    spread = ", ".join(f"{name} {points[name]:,}" for name in ("min", "median", "p90", "p99", "max"))
    ways = {
        "padded_to_max_length": f"padded to {waste['max_length']:,}",
        "padded_to_longest": f"padded to the longest of {waste['batch_size']}",
        "packed": f"packed to {waste['packed_length']:,}",
    }
    return (
        f'<h2>Tokens</h2><div class="row"><div><h3>Samples by length</h3>'
        f"<small>The highest bar has {most:,}.</small>"
        f'<div class="columns">{columns}</div>'
        f'<small class="axis"><span>{ranges[0][0]:,}</span><span>tokens</span>'
        f"<span>{ranges[-1][1]:,}</span></small>"
        f"<p>{spread}</p></div><div>"
        + _bars(f"{tokens['total']:,} tokens", kinds)
        + _bars("Wasted in a batch", ((way, f"{waste[key]:.1%}", waste[key]) for key, way in ways.items()))
        + "</div></div>"
    )


def _cause(kind: str, cause: str, count: int, advice: str, examples: list[Problem]) -> str:
    shown = examples[:_MOST_LISTED]
    items = [
        f"<li>{_text(row_label(each.file, each.line, each.row))}: {_text(each.message)}" for each in shown
    ]
    items += [f"<li>and {count - len(shown):,} more"] if count > len(shown) else []
    return (
        f'<details open class="{kind}"><summary><b>{_text(cause)}</b>, in {_rows(count)}. '
        f"{_text(advice)}</summary>"
        f"<ul>{''.join(items)}</ul></details>"
    )


def _findings(report: CheckReport) -> Iterator[str]:
    by_cause = defaultdict(list)
    for problem in report.problems:
        by_cause[problem.cause].append(problem)
    yield "<h2>Problems</h2>" + ("" if by_cause else "<p>No row is bad.</p>")
    for cause, problems in sorted(by_cause.items(), key=lambda pair: -len(pair[1])):
        yield _cause("bad", cause, len(problems), "", problems)
    yield "<h2>Warnings</h2>" + ("" if report.warnings else "<p>No row is suspect.</p>")
    for warning in report.warnings:
        yield _cause("suspect", warning.cause, len(warning.rows), warning.advice, warning.examples)
    if report.ignored:
        keys = (
            (key, f"{count:,}", count / report.rows)
            for key, count in report.ignored.most_common(_MOST_LISTED)
        )
        yield "<h2>Ignored keys</h2>" + _bars("Rows that have them", keys)


def _boxes(medium: MediumPlan) -> str:
    marks = []
    for label, coordinates in medium.boxes[:_MOST_BOXES]:
        corners = medium.to_resized(coordinates).reshape(-1, 2) / medium.size
        (left, top), (width, height) = corners.min(0), corners.max(0) - corners.min(0)
        place = f"left:{left:.2%};top:{top:.2%};width:{width:.2%};height:{height:.2%}"
        marks.append(f'<span class="box" style="{place}">{_text(label, 40)}</span>')
    return "".join(marks)


def _picture(preview: Preview, medium: MediumPlan) -> str:
    marks = (
        _boxes(medium) if preview.seconds is None else f'<span class="time">{preview.seconds:.1f} s</span>'
    )
    source = f"data:image/jpeg;base64,{base64.b64encode(preview.jpeg).decode()}"
    return f'<div class="frame"><img alt="{medium.kind}" src="{source}">{marks}</div>'


def _medium(medium: MediumPlan) -> str:
    sizes = " &rarr; ".join(f"{width}x{height}" for width, height in (medium.source_size, medium.size))
    frames = f", {medium.frames:,} frames" if medium.kind == "video" else ""
    try:
        pictures = "".join(_picture(preview, medium) for preview in previews_of(medium))
    except LoadstoneError as error:  # only headers may have been read so far
        pictures = f'<p class="bad"><b>{_text(error)}</b></p>'
    return f"<figure>{pictures}<figcaption>{sizes}{frames}, {medium.tokens:,} tokens</figcaption></figure>"


def _piece(piece: Piece) -> str:
    text = _text(piece.text, _LONGEST_TEXT)
    if piece.repeats > 1:
        return f"<i>{{{text} x {piece.repeats:,}}}</i>"
    return f"<mark>{text}</mark>" if piece.supervised else text


def _sample(shown: ShownRow, causes: list[str]) -> str:
    plan, pieces = shown.plan, shown.pieces
    if len(pieces) > _MOST_PIECES:
        pieces = [*pieces[: _MOST_PIECES // 2], Piece(" [...] ", False), *pieces[-_MOST_PIECES // 2 :]]
    more = len(plan.media) - _MOST_MEDIA
    return (
        f'<article><h3 class="suspect">{_text(shown.where)} <small>{plan.length:,} tokens, '
        f"{plan.supervised_tokens:,} learned</small> <b>{_text(', '.join(causes))}</b></h3>"
        f'<div class="media">{"".join(map(_medium, plan.media[:_MOST_MEDIA]))}'
        f"{f'<small>and {more:,} more</small>' if more > 0 else ''}</div>"
        f"<pre>{''.join(map(_piece, pieces))}</pre></article>"
    )


def _samples(report: CheckReport, files: DataFiles, processor: Processor) -> Iterator[str]:
    """The first row of each warning, and a spread of the good ones."""
    bad = sorted(problem.row for problem in report.problems)
    good = report.rows - len(bad)
    wanted = {warning.rows[0] for warning in report.warnings}
    for row in sample(range(good), min(good, _SAMPLE_ROWS)) if good else ():
        for skipped in bad:
            row += skipped <= row
        wanted.add(row)
    if not wanted:
        return
    yield "<h2>Sample rows</h2><p>As the model sees them. It learns the <mark>marked</mark> tokens.</p>"
    room = _SAMPLE_BYTES
    for record in (record for record in islice(files.records(), max(wanted) + 1) if record.row in wanted):
        sides = show_row(files.reader, record, processor, None, False)
        causes = [warning.cause for warning in report.warnings if record.row in warning.rows]
        article = "".join(
            f"<p>{_text(shown)}</p>" if isinstance(shown, Problem) else _sample(shown, causes)
            for shown in sides
        )
        if len(article.encode()) > room:
            article = f"<p>{_text(files.reader.where(record))} is left out, to keep this page small.</p>"
        room -= len(article.encode())
        yield article


def write_page(
    path: StrPath,
    report: CheckReport,
    files: DataFiles,
    processor: Processor,
    *,
    storage_options: Mapping[str, Any] | None,
) -> None:
    bad, suspect = len(report.problems), len({row for warning in report.warnings for row in warning.rows})
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{_text(files)}</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><style>{_STYLE}</style>',
        f"<h1>{_text(files)}</h1><p>{_rows(report.rows)} for {_text(processor.family)}: "
        f"{report.rows - bad:,} good "
        f"({suspect:,} of them suspect) and {bad:,} bad. Images: {report.counts['images']:,}. "
        f"Videos: {report.counts['videos']:,}.</p>",
        _charts(report),
        *_findings(report),
        *_samples(report, files, processor),
        "</html>",
    ]
    Location.of(path, storage_options).write("\n".join(parts).encode())

"""A report as one HTML page. Every part has a bound, so the page has."""

import base64
import html
import io
import wave
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from loadstone.chat.data.checking.report import CheckReport, bins, describe_media, describe_waste
from loadstone.chat.data.checking.shown_rows import Piece, ShownRow, describe_medium, show_row
from loadstone.chat.data.problems import Problem, row_label
from loadstone.chat.data.sources import DataFiles
from loadstone.chat.plan import MediumPlan, SampledVideo
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError
from loadstone.io.locations import Location
from loadstone.masking import mask_text
from loadstone.media.audio import Recording, as_float, decode_audio
from loadstone.media.images import decode_image
from loadstone.media.pixels import transform
from loadstone.media.video import sample
from loadstone.pages import render
from loadstone.tensors.frameworks import Array

_HEARD_SECONDS = 15
_IMAGE_SIDE, _FRAME_SIDE = 448, 224
_MOST_FRAMES = 8
_SAMPLE_ROWS = 12
_SAMPLE_BYTES = 8_000_000
_MOST_LISTED = 20
_MOST_MEDIA = 6
_MOST_BOXES = 100
_MOST_PIECES = 200
_LONGEST_TEXT = 4000
_LONGEST_MESSAGE = 600
_BARS = 24


class _Picture(NamedTuple):
    base64: str
    """A JPEG."""
    seconds: float | None = None


def _pictures_of(medium: MediumPlan) -> list[_Picture]:
    """The image, or a spread of the frames, after every resize, crop and pad, and shrunk to fit a page."""

    def encoded(pixels: Array, side: int) -> str:
        picture, file = Image.fromarray(transform(pixels, medium.steps)), io.BytesIO()
        picture.thumbnail((side, side))
        picture.save(file, "JPEG", quality=85)
        return base64.b64encode(file.getvalue()).decode()

    source = medium._source
    if isinstance(source, Recording):
        return []
    if not isinstance(source, SampledVideo):
        return [_Picture(encoded(decode_image(source), _IMAGE_SIDE))]
    shown = [source.indices[at] for at in sample(range(medium.frames), min(medium.frames, _MOST_FRAMES))]
    return source.video.decode(
        shown, lambda at, frame: _Picture(encoded(frame, _FRAME_SIDE), source.video.times[at])
    )


def _sound_of(medium: MediumPlan) -> str:
    """The start of the medium's sound, as a WAV file in base64, or "" if the model hears none."""
    if (recording := medium._sound) is None:
        return ""
    samples = as_float(
        decode_audio(replace(recording, span=recording.span[: _HEARD_SECONDS * recording.rate]))
    )
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, recording.rate, 0, "NONE", ""))
        writer.writeframes(np.clip(samples * 32768, -32768, 32767).astype("<i2").tobytes())
    return base64.b64encode(file.getvalue()).decode()


class _Cause(NamedTuple):
    cause: str
    rows: int
    advice: str
    examples: list[str]


class _Medium(NamedTuple):
    kind: str
    caption: str
    pictures: list[_Picture]
    boxes: list[tuple[str, str]]
    """Each has a label, and its place in CSS."""
    sound: str
    error: str


class _Sample(NamedTuple):
    where: str
    causes: list[str]
    length: int
    learned: int
    media: list[_Medium]
    more_media: int
    pieces: list[Piece]

    @property
    def size(self) -> int:
        """About its bytes on the page."""
        media = sum(len(each.sound) + sum(len(own.base64) for own in each.pictures) for each in self.media)
        return media + sum(len(html.escape(piece.text).encode()) for piece in self.pieces)


def _cut(text: str, most: int = _LONGEST_MESSAGE) -> str:
    if len(text) <= most:
        return text
    text = mask_text(text)  # first, since half a secret would not be known for one
    return f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[-(most // 2) :]}"


def _cause(report: CheckReport, cause: str, rows: int, advice: str, examples: list[Problem]) -> _Cause:
    lines = (
        f"{row_label(each.file, each.line, each.row)}: {each.message}" for each in examples[:_MOST_LISTED]
    )
    return _Cause(cause, rows, advice, [_cut(report.shareable(line)) for line in lines])


def _boxes(medium: MediumPlan) -> Iterator[tuple[str, str]]:
    for label, coordinates in medium.boxes[:_MOST_BOXES]:
        corners = medium.to_resized(coordinates).reshape(-1, 2) / medium.size
        (left, top), (width, height) = corners.min(0), corners.max(0) - corners.min(0)
        yield _cut(label, 40), f"left:{left:.2%};top:{top:.2%};width:{width:.2%};height:{height:.2%}"


def _medium(report: CheckReport, medium: MediumPlan) -> _Medium:
    caption = describe_medium(medium).replace("->", "\N{RIGHTWARDS ARROW}")
    caption += f". The player has the first {_HEARD_SECONDS} s" * (medium.audio_seconds > _HEARD_SECONDS)
    try:
        return _Medium(
            medium.kind, caption, _pictures_of(medium), list(_boxes(medium)), _sound_of(medium), ""
        )
    except LoadstoneError as error:  # only headers may have been read so far
        return _Medium(medium.kind, caption, [], [], "", _cut(report.shareable(str(error))))


def _sample(report: CheckReport, shown: ShownRow, causes: list[str]) -> _Sample:
    plan, pieces = shown.plan, shown.pieces
    if len(pieces) > _MOST_PIECES:
        pieces = [*pieces[: _MOST_PIECES // 2], Piece(" [...] ", False), *pieces[-_MOST_PIECES // 2 :]]
    return _Sample(
        _cut(report.shareable(shown.where)),
        causes,
        plan.length,
        plan.supervised_tokens,
        [_medium(report, medium) for medium in plan.media[:_MOST_MEDIA]],
        max(len(plan.media) - _MOST_MEDIA, 0),
        [replace(piece, text=_cut(piece.text, _LONGEST_TEXT)) for piece in pieces],
    )


def _samples(report: CheckReport, files: DataFiles, processor: Processor) -> Iterator[_Sample | str]:
    """The first row of each warning, and a spread of the good ones. A text stands for any other."""
    bad = sorted(problem.row for problem in report.problems)
    good = report.rows - len(bad)
    wanted = {warning.rows[0] for warning in report.warnings}
    for row in sample(range(good), min(good, _SAMPLE_ROWS)) if good else ():
        for skipped in bad:
            row += skipped <= row
        wanted.add(row)
    room = _SAMPLE_BYTES
    for record in islice(files.records(), max(wanted, default=-1) + 1):
        for shown in show_row(files.reader, record, processor, None, False) if record.row in wanted else ():
            if isinstance(shown, Problem):
                yield _cut(report.shareable(str(shown)))
                continue
            each = _sample(report, shown, [own.cause for own in report.warnings if record.row in own.rows])
            if each.size > room:
                yield f"{each.where} is left out, to keep this page small."
            else:
                room -= each.size
                yield each


def write_page(page: Location, report: CheckReport, files: DataFiles, processor: Processor) -> None:
    by_cause = defaultdict(list)
    for problem in report.problems:
        by_cause[problem.cause].append(problem)
    commonest = sorted(by_cause.items(), key=lambda pair: -len(pair[1]))
    summary = report.totals()
    text = render(
        Path(__file__).with_name("page.html"),
        title=_cut(report.shareable(str(files))),
        family=processor.family,
        summary=summary,
        media=describe_media(summary),
        suspect=len({row for warning in report.warnings for row in warning.rows}),
        schema=[(_cut(name, 60), role) for name, role in islice(report.schema.items(), 2 * _MOST_LISTED)],
        ranges=bins(report.lengths, _BARS) if report.lengths else [],
        ways=describe_waste(summary["waste"]) if report.lengths else [],
        problems=[_cause(report, cause, len(own), "", own) for cause, own in commonest],
        warnings=[_cause(report, w.cause, len(w.rows), w.advice, w.examples) for w in report.warnings],
        samples=list(_samples(report, files, processor)),
    )
    page.write(text.encode())

"""One row as the model will see it."""

import io
from dataclasses import dataclass
from itertools import groupby, islice

from loadstone.chat.data.indexing import position_of
from loadstone.chat.data.problems import Problem, shareable_text
from loadstone.chat.data.records import Record, RecordReader
from loadstone.chat.data.sources import DataFiles
from loadstone.chat.examples import plans_of, resize_example
from loadstone.chat.messages.rows import SAMPLE
from loadstone.chat.plan import MediumPlan, Plan
from loadstone.chat.processor import Processor
from loadstone.chat.resized import read_media
from loadstone.chat.text.prompt import IGNORED
from loadstone.errors import LoadstoneError
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.tensors.frameworks import Array

_LONG_RUN = 4


@dataclass(frozen=True)
class Piece:
    """A stretch of the sample. A long run of one token, as a medium takes, is that token and a count."""

    text: str
    supervised: bool
    repeats: int = 1


@dataclass(frozen=True)
class ShownRow:
    where: str
    plan: Plan
    pieces: list[Piece]
    written: list[str]
    ignored: tuple[str, ...]


def describe_medium(medium: MediumPlan) -> str:
    facts = [" -> ".join(f"{w}x{h}" for w, h in (medium.source_size, medium.size))] * any(medium.size)
    facts += [f"{medium.frames:,} frame{'s' * (medium.frames != 1)}"] * (medium.kind == "video")
    if sound := medium._sound:
        facts.append(f"{sound.seconds:.1f} s of sound at {sound.source_rate:,} Hz")
    return ", ".join([*facts, f"{medium.tokens:,} token{'s' * (medium.tokens != 1)}"])


def _pieces(processor: Processor, plan: Plan) -> list[Piece]:
    learned = [False] * plan.length if plan.labels is None else (plan.labels != IGNORED).tolist()
    tokens = zip(plan.input_ids.tolist(), learned, strict=True)
    runs = [(token, supervised, len(list(run))) for (token, supervised), run in groupby(tokens)]
    pieces = []
    for (supervised, is_long), stretch in groupby(
        runs, lambda run: (run[1], not run[1] and run[2] >= _LONG_RUN)
    ):
        if is_long:
            pieces += [Piece(processor.decode([token]), False, count) for token, _, count in stretch]
        else:
            ids = [token for token, _, count in stretch for _ in range(count)]
            pieces.append(Piece(processor.decode(ids), supervised))
    return pieces


def _write_frames(frames: list[Array], folder: Location, stem: str) -> list[str]:
    from PIL import Image

    names = []
    for number, frame in enumerate(frames):
        encoded = io.BytesIO()
        Image.fromarray(frame).save(encoded, "PNG", compress_level=1)
        location = folder / (f"{stem}-{number:03}.png" if len(frames) > 1 else f"{stem}.png")
        location.write(encoded.getvalue())
        names.append(location.name)
    return names


def show_rows(
    files: DataFiles, processor: Processor, rows: range, *, images: StrPath | None, decode: bool
) -> list[ShownRow | Problem]:
    """With `images`, also write each resized image, tile and frame there as a PNG."""
    first = position_of(rows[0], sum(file.count() for file in files.files)) if rows[0] < 0 else rows[0]
    records = list(islice(files.records(), first, first + len(rows)))
    if len(records) < len(rows):
        position_of(rows[-1], sum(file.count() for file in files.files))
    return [
        shown for record in records for shown in show_row(files.reader, record, processor, images, decode)
    ]


def show_row(
    reader: RecordReader,
    record: Record,
    processor: Processor,
    images: StrPath | None,
    decode: bool,
) -> list[ShownRow | Problem]:
    """One for each side of the row."""
    try:
        conversation = reader.conversation(record)
        plans = plans_of(conversation, processor)
        sides = resize_example(conversation, plans, processor).sides if decode or images else {}
    except LoadstoneError as error:
        return [reader.shareable(reader.problem(record, error))]
    shown: list[ShownRow | Problem] = []
    for side, plan in plans.items():
        written, stem = [], f"row{record.row}" + ("" if side == SAMPLE else f"-{side}")
        if images:
            for number, (medium, sizes) in enumerate(
                zip(plan.media, read_media(sides[side])[1], strict=True)
            ):
                frames = [picture for own in sizes if own.ndim > 1 for picture in own]
                written += _write_frames(frames, Location.of(images), f"{stem}-{medium.kind}{number}")
        where = shareable_text(reader.where(record), reader.folders) + ("" if side == SAMPLE else f", {side}")
        shown.append(ShownRow(where, plan, _pieces(processor, plan), written, conversation.ignored))
    return shown

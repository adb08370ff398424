"""Find the bad rows of a dataset before training does."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from loadstone.chat.data.checking.page import write_page
from loadstone.chat.data.checking.report import EXAMPLES, CheckReport
from loadstone.chat.data.checking.rules import RULES, TEXT_RULES, PlannedRow
from loadstone.chat.data.engine import Engine, choose_engine
from loadstone.chat.data.identity import RowKeys, keys_of
from loadstone.chat.data.problems import Problem
from loadstone.chat.data.records import Record, RecordReader
from loadstone.chat.data.sources import Data, DataFiles, ReadOptions
from loadstone.chat.examples import plans_of, resize_example
from loadstone.chat.messages.rows import Conversation, Task
from loadstone.chat.plan import Plan
from loadstone.chat.processor import Processor
from loadstone.chat.resized import read_media
from loadstone.errors import LoadstoneError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.io.sources import refuse_overwrite
from loadstone.progress import progress
from loadstone.tensors.frameworks import Array

_BLOCK = 1 << 16
_SHARE_BITS = 4
_PLANNED_AT_ONCE = 512
_DECODED_AT_ONCE = 32
_IN_A_RUN = 64
_REPEATED = "duplicate row", "It would count twice. Drop these with dataset.deduplicate()."
_LEAKED_MEDIUM, _LEAKED_PROMPT = "image in the evaluation set", "prompt in the evaluation set"
_LEAKED = "The model would be scored on what it has seen. Remove it from one set."


@dataclass(frozen=True)
class _CheckJob:
    reader: RecordReader
    processor: Processor
    decode: bool
    by_pixels: bool
    evaluation: dict[int, str]
    """The key of each medium and text prompt of the evaluation set, and a row there that has it."""

    def __call__(self, batch: list[Record]) -> tuple[int, CheckReport, "array[int]"]:
        """The number of the batch's first row, its report, and each row's digest."""
        report, digests = CheckReport(rows=len(batch)), dict[int, int]()

        def step(work: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
            """Each row, which starts with its record, and what `work` makes of it."""
            for row in rows:
                try:
                    yield *row, work(*row)
                except LoadstoneError as error:
                    report.problems.append(self.reader.problem(row[0], error))

        # One step for many rows, then the next, keeps its code in the CPU's caches: a quarter faster.
        for run in _runs(step(self.reader.conversation, zip(batch))):
            report.ignored.update(key for _, conversation in run for key in conversation.ignored)
            planned = list(step(lambda _, conversation: plans_of(conversation, self.processor), run))
            digests |= {row[0].row: row[-1] for row in step(partial(self._check, report), planned)}
        report.problems.sort(key=lambda problem: problem.row)
        return batch[0].row, report, array("Q", (digests.get(record.row, 0) for record in batch))

    def _check(
        self, report: CheckReport, record: Record, conversation: Conversation, plans: dict[str, Plan]
    ) -> int:
        sides = resize_example(conversation, plans, self.processor).sides if self.decode else {}
        samples = [
            PlannedRow(
                self.processor, conversation.sides[side], plan, read_media(sides[side])[1] if sides else None
            )
            for side, plan in plans.items()
        ]
        keys = keys_of(conversation, by_pixels=self.by_pixels)
        report.count(list(plans.values()))
        for rule in RULES if keys.media else TEXT_RULES:
            for found in chain.from_iterable(map(rule.find, samples)):
                report.warn(
                    rule.cause, rule.advice, [record.row], [_noted(self.reader, record, rule.cause, found)]
                )
                break
        if self.evaluation and (other := next(filter(None, map(self.evaluation.get, _links(keys))), None)):
            cause = _LEAKED_MEDIUM if keys.media else _LEAKED_PROMPT
            report.warn(
                cause, _LEAKED, [record.row], [_noted(self.reader, record, cause, f"{other} has it too")]
            )
        return keys.row


def _runs(rows: Iterable[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """Rows end a run where their media are, or will be, held in memory."""
    run = []
    for record, conversation in rows:
        run.append((record, conversation))
        sources = (medium.source if medium.kind == "image" else None for medium in conversation.media)
        if len(run) == _IN_A_RUN or not all(isinstance(s, str) and "://" not in s[:8] for s in sources):
            yield run
            run = []
    yield run


def _noted(reader: RecordReader, record: Record, cause: str, message: str) -> Problem:
    return Problem(reader.origins[record.file].name, record.line, record.row, cause, message)


def _repeated_values(digests: Array) -> Array:
    """In order. One share of the digests is sorted at a time, since a copy of all would double the memory."""
    blocks = np.split(digests, range(_BLOCK, len(digests), _BLOCK))
    found = []
    for share in range(1 << _SHARE_BITS):
        ordered = np.concatenate([block[block >> (64 - _SHARE_BITS) == share] for block in blocks])
        ordered.sort()
        found.append(np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)]))
    return np.concatenate(found)


def repeated_rows(digests: Array) -> Iterator[tuple[int, int]]:
    """Each row that repeats an earlier one, with the first of its kind. A digest of 0 marks a bad row."""
    repeated = _repeated_values(digests)
    firsts = np.full(len(repeated), -1)
    for start in range(0, len(digests) if len(repeated) else 0, _BLOCK):
        part = digests[start : start + _BLOCK]
        kinds = repeated.searchsorted(part) % len(repeated)
        for at in np.flatnonzero(repeated[kinds] == part).tolist():
            if firsts[kinds[at]] < 0:
                firsts[kinds[at]] = start + at
            else:
                yield start + at, int(firsts[kinds[at]])


def _links(keys: RowKeys) -> tuple[int, ...]:
    """What a row must not share with the evaluation set: a medium, or without one, its prompt."""
    return keys.media or (keys.prompt,)


def _links_of_rows(reader: RecordReader, by_pixels: bool, batch: list[Record]) -> dict[int, str]:
    """The first row that has each link. A row that cannot be read raises, since it could hide a leak."""
    found: dict[int, str] = {}
    for record in batch:
        try:
            for link in _links(keys_of(reader.conversation(record), by_pixels=by_pixels)):
                found.setdefault(link, reader.where(record))
        except LoadstoneError as error:
            raise type(error)(
                f"The evaluation set cannot be compared: {reader.problem(record, error)}"
            ) from error
    return found


def _evaluation_links(files: DataFiles, run: Engine, by_pixels: bool) -> dict[int, str]:
    found: dict[int, str] = {}
    files.survey(is_lenient=True)
    with closing(
        run(partial(_links_of_rows, files.reader, by_pixels), files.batches(_PLANNED_AT_ONCE))
    ) as parts:
        for part in parts:
            found.update({link: where for link, where in part.items() if link not in found})
    return found


def _warn_of_repeats(report: CheckReport, files: DataFiles, keys: "array[int]", places: "_Places") -> None:
    repeats = repeated_rows(np.frombuffer(keys, np.uint64))
    if firsts := dict(islice(repeats, EXAMPLES)):
        examples = [
            _noted(files.reader, places.of(row), _REPEATED[0], f"it repeats row {first}")
            for row, first in firsts.items()
        ]
        report.warn(*_REPEATED, firsts, examples)
        report.warn(*_REPEATED, (row for row, _ in repeats), [])


class _Places:
    """The file and line of each row, without reading it again. Only a change in their steps is kept."""

    def __init__(self) -> None:
        self._rows, self._files, self._lines, self._steps = (array("q") for _ in range(4))

    def noted(self, batches: Iterable[list[Record]]) -> Iterator[list[Record]]:
        file = line = -1
        for batch in batches:
            for record in batch:
                if record.file != file or record.line - line != self._steps[-1]:
                    self._steps.append(record.line - line if record.file == file else 1)
                    self._rows.append(record.row)
                    self._files.append(record.file)
                    self._lines.append(record.line)
                file, line = record.file, record.line
            yield batch

    def of(self, row: int) -> Record:
        at = bisect_right(self._rows, row) - 1
        return Record(
            row, self._files[at], self._lines[at] + (row - self._rows[at]) * self._steps[at], 0, None
        )


def _refuse_overwrite(page: Location, inputs: list[Any]) -> None:
    """Rows can name any file as a medium, so a page replaces nothing but an empty file or another page."""
    refuse_overwrite(page, inputs)
    if (
        (stat := page.stat())
        and stat.size
        and not page.read_range(0, min(stat.size, 64)).lstrip().startswith(b"<")
    ):
        raise UsageError(f"{page}: this file is no HTML page, and would be lost. Write to another path.")


def check(
    data: Data,
    processor: Processor,
    *,
    decode: bool = False,
    against: Data = None,
    html: StrPath | None = None,
    task: Task = "sft",
    train: bool = True,
    columns: Mapping[str, str | None] | None = None,
    keep: Iterable[str] = (),
    plain_text: bool = False,
    media_root: StrPath | None = None,
    confine_media: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    engine: Engine | None = None,
) -> CheckReport:
    """Find the bad and the suspect rows of a dataset, by planning each from headers alone.

    `data`, `processor`, `task`, `train`, `columns`, `keep`, `plain_text`, `media_root`, `confine_media` and
    `storage_options` are as for `ChatDataset`.

    Args:
        decode: Also decode the media, which finds damage past the header.
        against: An evaluation set, read in the same way. Rows that have one of its media, or one of its
            prompts without media, get a warning.
        html: A file to write the report to, as a page with sample rows.
        workers: How many processes to use. By default one for each core.
        engine: What runs the work in their place, such as a `RayEngine`.

    Returns:
        The schema, the problems, the warnings and the totals.

    Raises:
        LoadstoneError: A whole file cannot be read. A bad row only goes into the report, and so
            does a column for which `ChatDataset` would refuse the data.
    """
    run = choose_engine(engine, workers)
    reading = ReadOptions(
        task=task,
        train=train,
        columns=columns,
        keep=keep,
        plain_text=plain_text,
        media_root=media_root,
        confine_media=confine_media,
        storage_options=storage_options,
    )
    files = DataFiles(data, processor, **reading)
    held_out = None if against is None else DataFiles(against, processor, **reading | {"task": "prompt"})
    page = None if html is None else Location.of(html, storage_options)
    if page is not None:
        _refuse_overwrite(page, [*files.sources, *(held_out.sources if held_out else ())])
    files.survey(is_lenient=True)
    by_pixels = files.holds_pixels or bool(held_out and held_out.holds_pixels)
    evaluation = _evaluation_links(held_out, run, by_pixels) if held_out else {}
    report, places = CheckReport(max_length=processor.max_length), _Places()
    keys = array("Q", [0]) * (files.count or 0)  # at once, since growing it leaves its old copies in the heap
    job = _CheckJob(files.reader, processor, decode, by_pixels, evaluation)
    batches = places.noted(files.batches(_DECODED_AT_ONCE if decode else _PLANNED_AT_ONCE))
    with progress("Checking", files.count) as advance, closing(run(job, batches)) as parts:
        for first_row, part, part_keys in parts:
            if first_row != report.rows:
                raise files.out_of_order(report.rows, first_row)
            report.add(part)
            keys[first_row : report.rows] = part_keys
            advance(part.rows)
    files.check_all_done(report.rows)
    _warn_of_repeats(report, files, keys, places)
    report.schema, report.folders = files.decisions.roles if files.decisions else {}, files.reader.folders
    report.folders += held_out.reader.folders if held_out else ()
    report.refusal = str(files.refusal) if files.refusal else None
    if page is not None:
        write_page(page, report, files, processor)
    return report

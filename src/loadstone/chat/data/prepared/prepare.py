"""Decode and resize a dataset once, into shards that are nearly free to read."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, TypeVar, get_args

import numpy as np

from loadstone.arguments import check_choice, whole_number
from loadstone.chat.data.engine import Engine, choose_engine
from loadstone.chat.data.indexing import digest_of
from loadstone.chat.data.prepared import estimate, manifest, output_folder
from loadstone.chat.data.prepared.index import shard_checksum
from loadstone.chat.data.prepared.manifest import (
    LENGTHS,
    MANIFEST,
    REJECTS,
    SHARDS,
    UNFINISHED,
    Manifest,
    Recipe,
    Shard,
    Store,
)
from loadstone.chat.data.prepared.output_folder import RECIPE
from loadstone.chat.data.prepared.shard_job import NumberedBatch, Receipt, ShardJob, receipt_name, stamp_of
from loadstone.chat.data.prepared.source_store import medium_location, size_of_medium
from loadstone.chat.data.problems import Problem
from loadstone.chat.data.sources import Data, DataFiles
from loadstone.chat.messages.errors import RowError
from loadstone.chat.messages.rows import Task
from loadstone.chat.processor import Processor
from loadstone.errors import FormatError, MismatchError, lines
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.progress import progress
from loadstone.tensors.frameworks import Array

T = TypeVar("T")
Announce = Callable[[int], object] | None


@dataclass(frozen=True)
class PrepareReport:
    """What `prepare` wrote."""

    rows: int
    """How many the folder holds."""
    rejected: int
    """How many `skip_bad` left out."""
    tokens: int
    """In all rows."""
    shards: int
    """The number of files with rows."""
    bytes: int
    """Their size."""
    reused_rows: int
    """Rows that an earlier run had already written."""
    rejects_file: str | None
    """Where the rejected rows are listed, if there are any."""


@dataclass
class _Tally:
    """The receipts so far, in a few bytes for each row. They may come in any order."""

    stamps: dict[int, str] = field(default_factory=dict)
    lengths: dict[int, Array] = field(default_factory=dict)
    checksums: dict[int, Array] = field(default_factory=dict)
    shards: dict[int, Shard] = field(default_factory=dict)
    media: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    rows: int = 0
    reused_rows: int = 0

    def add(self, number: int, receipt: Receipt) -> None:
        if rows := len(receipt.lengths):
            seal = shard_checksum(receipt.checksums) if receipt.index else 0
            self.shards[number] = Shard(manifest.shard_name(number), rows, receipt.bytes, receipt.index, seal)
        self.stamps[number] = receipt.stamp
        self.lengths[number] = np.array(receipt.lengths, "<i4")
        self.checksums[number] = np.array(receipt.checksums, np.uint32)
        self.media.update(receipt.media)
        self.problems += receipt.problems
        self.rows += rows
        self.reused_rows += rows if receipt.reused else 0

    def content(self) -> str:
        """Row by row, so that the digest does not depend on where the shards are cut."""
        return reduce(digest_of, (crc for crcs in _in_order(self.checksums) for crc in crcs.tolist()), "")


def _in_order(by_number: dict[int, T]) -> list[T]:
    return [by_number[number] for number in sorted(by_number)]


def _refusal(folder: Location, why: str) -> MismatchError:
    return MismatchError(
        f"{folder}: it holds prepared data, and {why}. "
        "Choose another folder, or replace it with --force (force=True)."
    )


def _check_recipe(job: ShardJob, recipe: Recipe, shard_rows: int | None) -> None:
    if difference := recipe.difference(job.processor):
        raise _refusal(job.folder, f"the processor is another ({difference})")
    for name in ("task", "store"):
        if getattr(recipe, name) != getattr(job, name):
            raise _refusal(job.folder, f'that has the {name} "{getattr(recipe, name)}"')
    if recipe.train != job.train:
        raise _refusal(job.folder, f"that has {'' if recipe.train else 'no '}labels")
    if shard_rows not in (None, recipe.shard_rows):
        raise _refusal(job.folder, f"that has {recipe.shard_rows} rows in a shard")


def _check_finished(job: ShardJob, files: DataFiles, run: Engine, done: Manifest) -> None:
    """A job script may run again after it has succeeded. That is no error if nothing has changed."""
    stamps = list(run(partial(stamp_of, job.reader), files.batches(done.recipe.shard_rows)))
    if digest_of(stamps) != done.source:
        raise _refusal(job.folder, "the rows or their media files have changed since")
    if done.rejected and not job.skip_bad:
        raise _refusal(job.folder, f"that leaves out the bad rows listed in {REJECTS}")
    manifest.check_shards(job.folder, done)


def _recipe_to_resume(job: ShardJob, shard_rows: int | None, force: bool) -> Recipe | None:
    """A run with `force` resumes too, since a job script repeats its arguments after a kill."""
    location = job.folder / UNFINISHED / RECIPE
    if not location.is_file():
        return None
    try:
        recipe = manifest.read_stored(location, Recipe)
        _check_recipe(job, recipe, shard_rows)
    except (FormatError, MismatchError):
        if force:
            return None
        raise
    return recipe


def _begin(
    job: ShardJob, files: DataFiles, total: int, shard_rows: int | None, force: bool, announce: Announce
) -> Recipe:
    """Nothing of an earlier run is removed before the new one is known to fit."""
    recipe = _recipe_to_resume(job, shard_rows, force)
    expected = estimate.expected_bytes(job, files, total)
    estimate.check_room(job.folder, expected)
    if announce:
        announce(expected)
    if recipe is None:
        recipe = job.recipe(shard_rows or estimate.choose_shard_rows(job, files, total))
        output_folder.remove_receipts(job.folder)
        manifest.write_stored(job.folder / UNFINISHED / RECIPE, recipe)
    output_folder.remove_results(job.folder)
    return recipe


def _new_batches_first(job: ShardJob, files: DataFiles, recipe: Recipe) -> Iterator[NumberedBatch]:
    """Comparing finished batches with their source can take minutes, so a resumed run leaves it for last."""
    receipts = set((job.folder / UNFINISHED).names()) - {RECIPE}
    for is_finished in (False, True) if receipts else (False,):
        for number, batch in enumerate(files.batches(recipe.shard_rows)):
            if (receipt_name(number) in receipts) == is_finished:
                yield number, batch


def _write_shards(job: ShardJob, files: DataFiles, run: Engine, recipe: Recipe, total: int) -> _Tally:
    tally, numbers = _Tally(), dict[int, int]()

    def batches() -> Iterator[NumberedBatch]:
        for number, batch in _new_batches_first(job, files, recipe):
            numbers[batch[0].row] = number
            yield number, batch

    with progress("Preparing", total) as advance, closing(run(job, batches())) as receipts:
        for receipt in receipts:
            if receipt.problems and not job.skip_bad:
                raise RowError(
                    lines(
                        receipt.problems[0],
                        "Mend the row and run this again to go on from here. `loadstone check` lists all bad "
                        "rows, and --skip-bad (skip_bad=True) leaves them out.",
                    )
                )
            # An engine may run a batch twice, and then it counts once.
            if (number := numbers.pop(receipt.first_row, None)) is not None:
                tally.add(number, receipt)
                advance(len(receipt.lengths) + len(receipt.problems))
    files.check_all_done(total, tally.rows + len(tally.problems))
    tally.problems.sort(key=lambda problem: problem.row)
    return tally


def _finish(folder: Location, recipe: Recipe, tally: _Tally) -> Manifest:
    if tally.problems:
        with (folder / REJECTS).create() as file:
            for problem in tally.problems:
                file.write(json.dumps(problem.as_json()).encode() + b"\n")
    if not tally.shards:
        raise RowError(lines(tally.problems[0], f"Every row is bad. {folder / REJECTS} has the reasons."))
    lengths, shards = np.concatenate(_in_order(tally.lengths)), _in_order(tally.shards)
    np.save(content := io.BytesIO(), lengths)
    (folder / LENGTHS).write(content.getvalue())
    output_folder.remove_strays(folder, {shard.name for shard in shards})
    sizes, media = (folder / SHARDS).sizes(), output_folder.sweep_media(folder, tally.media)
    lost = [folder / SHARDS / shard.name for shard in shards if sizes.get(shard.name) != shard.bytes]
    lost += [medium_location(folder, name) for name in tally.media if media.get(name) != size_of_medium(name)]
    if lost:
        raise FormatError(
            f"{lost[0]}: it was written, and is now missing or of another size. "
            "Run this again to write it anew. On several machines, give a folder that all of them share."
        )
    done = Manifest(
        recipe=recipe,
        source=digest_of(_in_order(tally.stamps)),
        content=tally.content(),
        rows=tally.rows,
        rejected=len(tally.problems),
        tokens=int(lengths.sum(dtype=np.int64)),
        shards=shards,
        media_bytes=sum(media.values()),
    )
    manifest.write_stored(folder / MANIFEST, done)
    return done


def prepare(
    data: Data,
    processor: Processor,
    output: StrPath,
    *,
    skip_bad: bool = False,
    force: bool = False,
    shard_rows: int | None = None,
    store: Store = "pixels",
    announce: Announce = None,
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
) -> PrepareReport:
    """Write the ids, labels and resized pixels of every row. A stopped call goes on when it is repeated.

    `data`, `processor`, `task`, `train`, `columns`, `keep`, `plain_text`, `media_root`, `confine_media` and
    `storage_options` are as for `ChatDataset`.

    Args:
        output: The folder or URI to write.
        skip_bad: List bad rows in rejects.jsonl, and go on.
        force: Replace other prepared data.
        shard_rows: The rows in each file. By default that follows from their size.
        store: "pixels", or "source" to keep the encoded media, each once, and decode them when read.
        announce: Called with the expected size in bytes, before anything is written.
        workers: How many processes to use. By default one for each core.
        engine: What runs the work in their place, such as a `RayEngine`.

    Returns:
        What was written.

    Raises:
        FileError: A local disk has too little room, or a write fails.
        LoadstoneError: A row is bad, a file cannot be read, or `output` holds something else.
    """
    check_choice("store", store, get_args(Store))
    run = choose_engine(engine, workers)
    shard_rows = None if shard_rows is None else whole_number("shard_rows", shard_rows)
    files = DataFiles(
        data,
        processor,
        task=task,
        train=train,
        columns=columns,
        keep=keep,
        plain_text=plain_text,
        media_root=media_root,
        confine_media=confine_media,
        storage_options=storage_options,
    )
    folder = Location.of(output, storage_options)
    job = ShardJob(files.reader, processor, folder, files.train, skip_bad, task, store)
    total = files.count()
    with output_folder.claimed(folder):
        if (folder / MANIFEST).is_file() and not force:
            done = manifest.read_manifest(folder)
            _check_recipe(job, done.recipe, shard_rows)
            _check_finished(job, files, run, done)
            reused = done.rows
        else:
            recipe = _begin(job, files, total, shard_rows, force, announce)
            tally = _write_shards(job, files, run, recipe, total)
            done, reused = _finish(folder, recipe, tally), tally.reused_rows
        output_folder.remove_unfinished(folder)
    size = sum(shard.bytes for shard in done.shards) + done.media_bytes
    rejects = (folder / REJECTS).name if done.rejected else None
    return PrepareReport(done.rows, done.rejected, done.tokens, len(done.shards), size, reused, rejects)

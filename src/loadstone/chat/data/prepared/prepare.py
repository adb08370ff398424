"""Decode and resize a dataset once, into shards that are nearly free to read."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, TypeVar, get_args

import msgspec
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
    RULES,
    SHARDS,
    UNFINISHED,
    Config,
    Manifest,
    Shard,
    Store,
)
from loadstone.chat.data.prepared.output_folder import CONFIG
from loadstone.chat.data.prepared.shard_job import NumberedBatch, Receipt, ShardJob, receipt_name, stamp_of
from loadstone.chat.data.prepared.shards import read_column
from loadstone.chat.data.prepared.source_store import medium_location, size_of_medium, summary_of
from loadstone.chat.data.problems import Problem
from loadstone.chat.data.sources import Data, DataFiles
from loadstone.chat.errors import RowError
from loadstone.chat.messages.rows import Task
from loadstone.chat.processor import Processor
from loadstone.errors import FormatError, MismatchError, MissingFileError, lines
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.io.locks import Turn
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
        """Row by row, so that the hash does not depend on where the shards are cut."""
        return reduce(digest_of, (crc for crcs in _in_order(self.checksums) for crc in crcs.tolist()), "")


def _in_order(by_number: dict[int, T]) -> list[T]:
    return [by_number[number] for number in sorted(by_number)]


def _refusal(folder: Location, why: str) -> MismatchError:
    return MismatchError(
        f"{folder}: it holds prepared data, and {why}. "
        "Choose another folder, or replace it with --force (force=True)."
    )


def _check_config(folder: Location, stored: Config, wanted: Config, processor: Processor) -> None:
    if difference := stored.difference(processor):
        raise _refusal(folder, f"the processor is another ({difference})")
    for name in ("task", "store"):
        if getattr(stored, name) != getattr(wanted, name):
            raise _refusal(folder, f'that has the {name} "{getattr(stored, name)}"')
    if stored.train != wanted.train:
        raise _refusal(folder, f"that has {'' if stored.train else 'no '}labels")
    if wanted.shard_rows not in (0, stored.shard_rows):
        raise _refusal(folder, f"that has {stored.shard_rows} rows in a shard")


def _check_finished(job: ShardJob, files: DataFiles, run: Engine, done: Manifest) -> None:
    """A job script may run again after it has succeeded. That is no error if nothing has changed."""
    stamps = list(run(partial(stamp_of, job.reader), files.batches(done.config.shard_rows)))
    if digest_of(stamps) != done.source:
        raise _refusal(job.folder, "the rows or their media files have changed since")
    manifest.check_shards(job.folder, done)


def _config_to_resume(job: ShardJob, wanted: Config, force: bool) -> Config | None:
    """A run with `force` resumes too, since a job script repeats its arguments after a kill."""
    location = job.folder / UNFINISHED / CONFIG
    if not location.is_file():
        return None
    try:
        stored = manifest.read_stored(location, Config)
        _check_config(job.folder, stored, wanted, job.processor)
    except (FormatError, MismatchError):
        if force or job.is_replacing:
            return None
        raise
    return stored


def _begin(job: ShardJob, files: DataFiles, wanted: Config, force: bool, announce: Announce) -> Config:
    stored, rows = _config_to_resume(job, wanted, force), files.sample()
    expected = estimate.expected_bytes(job, rows)
    estimate.check_room(job, expected)
    if announce:
        announce(expected)
    if stored is None:
        output_folder.remove_receipts(job.folder)
    config = replace(
        wanted, shard_rows=(stored or wanted).shard_rows or estimate.choose_shard_rows(job, rows)
    )
    manifest.write_stored(job.folder / UNFINISHED / CONFIG, config)
    return config


def _new_batches_first(job: ShardJob, files: DataFiles, config: Config) -> Iterator[NumberedBatch]:
    """Comparing finished batches with their source can take minutes, so a resumed run leaves it for last.

    That reads the rows twice, and is not worth it where they are remote.
    """
    receipts = set[str]() if files.has_latency else set((job.folder / UNFINISHED).names()) - {CONFIG}
    for is_finished in (False, True) if receipts else (False,):
        for number, batch in enumerate(files.batches(config.shard_rows)):
            if (receipt_name(number) in receipts) == is_finished:
                yield number, batch


def _write_shards(job: ShardJob, files: DataFiles, run: Engine, config: Config, turn: Turn) -> _Tally:
    tally, numbers = _Tally(), dict[int, int]()

    def batches() -> Iterator[NumberedBatch]:
        for number, batch in _new_batches_first(job, files, config):
            numbers[batch[0].row] = number
            yield number, batch

    with progress("Preparing", files.count) as advance, closing(run(job, batches())) as receipts:
        for receipt in receipts:
            if receipt.problems and not job.skip_bad:
                raise RowError(
                    lines(
                        receipt.problems[0],
                        "Fix the row and run this again to go on from here. `loadstone check` lists all bad "
                        "rows, and --skip-bad (skip_bad=True) leaves them out.",
                    )
                )
            # An engine may run a batch twice, and then it counts once.
            if (number := numbers.pop(receipt.first_row, None)) is not None:
                tally.add(number, receipt)
                advance(len(receipt.lengths) + len(receipt.problems))
    turn.check()
    files.check_all_done(tally.rows + len(tally.problems))
    tally.problems.sort(key=lambda problem: problem.row)
    return tally


def _finish(job: ShardJob, config: Config, tally: _Tally) -> Manifest:
    """Write all but the manifest, and give that."""
    results, rejects = job.results, map(job.reader.shareable, tally.problems)
    if tally.problems:
        with (results / REJECTS).create() as file:
            file.writelines(json.dumps(problem.as_json()).encode() + b"\n" for problem in rejects)
    if not tally.shards:
        raise RowError(lines(tally.problems[0], f"Every row is bad. {results / REJECTS} has the reasons."))
    lengths, shards = np.concatenate(_in_order(tally.lengths)), _in_order(tally.shards)
    np.save(content := io.BytesIO(), lengths)
    (results / LENGTHS).write(content.getvalue())
    sizes, media = manifest.shard_sizes(results), output_folder.media_sizes(job.folder)
    lost = [results / SHARDS / shard.name for shard in shards if sizes.get(shard.name) != shard.bytes]
    lost += [
        medium_location(job.folder, name) for name in tally.media if media.get(name) != size_of_medium(name)
    ]
    if lost:
        raise FormatError(
            f"{lost[0]}: it was written, and is now missing or of another size. "
            "Run this again to write it anew. On several machines, give a folder that all of them share."
        )
    return Manifest(
        config=config,
        source=digest_of(_in_order(tally.stamps)),
        content=tally.content(),
        rows=tally.rows,
        rejected=len(tally.problems),
        tokens=int(lengths.sum(dtype=np.int64)),
        shards=shards,
        media_bytes=sum(map(size_of_medium, tally.media)),
        staged=job.is_replacing,
    )


def _inputs(results: Location, done: Manifest) -> Iterator[object]:
    """What each row gives the model, apart from labels and pixels that are stored."""
    for location in (results / SHARDS / shard.name for shard in done.shards):
        if done.config.store == "pixels":
            yield from read_column(location, "input_ids")
        else:
            yield from map(summary_of, read_column(location, "description"))


def _redone(job: ShardJob, old: Manifest, new: Manifest) -> Manifest:
    """A result of older rules is replaced unasked only by the same rows, since the source may be another."""
    pairs = zip_longest(_inputs(job.folder, old), _inputs(job.results, new))
    if old.content != new.content and any(one != other for one, other in pairs):
        raise _refusal(job.folder, "the rows have changed since, or an older loadstone read them otherwise")
    # The same samples in other words keep their hash, which loader states hold.
    return msgspec.structs.replace(new, content=old.content) if job.store == "source" else new


def _found(folder: Location, force: bool) -> Manifest | None:
    """The folder's result. If a job was killed while it put that in place, this completes it."""
    try:
        done = manifest.read_manifest(folder)
    except MissingFileError:
        return None
    except FormatError:
        if force:
            return None
        raise
    if done.staged:
        output_folder.settle(folder, done)
    return done


def _prepare(
    job: ShardJob, files: DataFiles, run: Engine, wanted: Config, force: bool, announce: Announce, turn: Turn
) -> tuple[Manifest, int]:
    """The result, and how many of its rows an earlier run had written."""
    old = _found(job.folder, force)
    if old and not force:
        _check_config(job.folder, old.config, wanted, job.processor)
        if old.rejected and not job.skip_bad:
            raise _refusal(job.folder, f"that leaves out the bad rows listed in {REJECTS}")
        if old.config.rules >= RULES:
            _check_finished(job, files, run, old)
            output_folder.remove_unfinished(job.folder)
            return old, old.rows
        if files.count not in (None, old.rows + old.rejected):
            raise _refusal(job.folder, "the rows or their media files have changed since")
        wanted = replace(wanted, shard_rows=old.config.shard_rows)
    job = replace(job, is_replacing=(job.folder / MANIFEST).is_file())
    config = _begin(job, files, wanted, force, announce)
    tally = _write_shards(job, files, run, config, turn)
    done = _finish(job, config, tally)
    if old and not force:
        done = _redone(job, old, done)
    turn.check()
    manifest.write_stored(job.folder / MANIFEST, done)
    output_folder.settle(job.folder, done)
    output_folder.remove_other_media(job.folder, tally.media)
    return done, done.rows if old and not force and old.content == done.content else tally.reused_rows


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
        force: Replace other prepared data. That stays whole until the new result is.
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
    files.survey()
    job = ShardJob(files.reader, processor, folder, skip_bad, store, files.holds_pixels)
    wanted = Config.of(processor, files.train, shard_rows or 0, task, store)
    with output_folder.claimed(folder) as turn:
        done, reused = _prepare(job, files, run, wanted, force, announce, turn)
    size = sum(shard.bytes for shard in done.shards) + done.media_bytes
    rejects = (folder / REJECTS).name if done.rejected else None
    return PrepareReport(done.rows, done.rejected, done.tokens, len(done.shards), size, reused, rejects)

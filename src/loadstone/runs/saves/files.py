"""Writing a save: each rank its own files in one hidden folder, which one rename makes visible."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from isal.isal_zlib import crc32

from loadstone.checkpoints.saves.contents import StoredPiece, StoredTensor, tensor_file
from loadstone.checkpoints.saves.manifest import CHUNK_BYTES, MANIFEST, SAVE_FORMAT, SAVES, json_checksum
from loadstone.distributed import Ranks
from loadstone.io.atomic import publish, staging_path, start_writeback, sync_folder, synced_file
from loadstone.limits import MIB
from loadstone.progress import Advance, progress
from loadstone.runs.layout import METRICS, file_errors, json_bytes, new_manifest
from loadstone.runs.metrics import journal
from loadstone.runs.objects.state_tree import Packed
from loadstone.runs.saves.plan import PlannedObject, PlannedPiece, as_numpy, make_plan, offer
from loadstone.tensors.boxes import shape_of
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.safetensors import Entry, file_parts

_WRITE_BACK_BYTES = 16 * MIB


class Staged(NamedTuple):
    """A save that has its place in the metrics, and an empty folder."""

    step: int
    folder: str
    final: str
    branch_ends: Sequence[tuple[int, int]] = ()


def stage(run: Path, number: int, step: int) -> Staged:
    final = run / SAVES / f"{number:06d}-step-{step}"
    journal.append(run / METRICS, journal.to_line({"saved": number, "step": step}))
    with file_errors(final, "write"):
        final.parent.mkdir(exist_ok=True)  # git and some archivers drop empty folders
        (folder := staging_path(final)).mkdir()
    return Staged(step, folder.name, final.name)


def write_save(
    run: Path,
    staged: Staged,
    objects: Mapping[str, Packed],
    ranks: Ranks,
    *,
    afterwards: Callable[[], None] = lambda: None,
    show_progress: bool = True,
    fields: Mapping[str, Any] = {},
) -> None:
    """Every rank calls this. Rank 0 calls `afterwards` once the save is durable."""
    folder, final = run / SAVES / staged.folder, run / SAVES / staged.final

    def values_of(name: str, piece: PlannedPiece) -> Any:
        if ranks.rank not in piece.holders:
            return received[name, piece.key]
        key, index = piece.holders[ranks.rank]
        return objects[name].tensors[key].parts[index].values

    def for_rank_0() -> dict[tuple[str, str], Any]:
        pieces = ((name, piece) for name, planned in plan.items() for piece in planned.pieces)
        return {
            (name, p.key): as_numpy(values_of(name, p))
            for name, p in pieces
            if 0 < min(p.holders) == ranks.rank
        }

    def write() -> dict[str, Any]:
        if ranks.rank == 0:  # the mark is durable before the save, so every save finds its place
            journal.append(run / METRICS, b"", sync=True)
        files: dict[str, Iterable[Any]] = {}
        total = 0
        for name, planned in plan.items():
            files |= _descriptions(name, planned, version) if ranks.rank == 0 else {}
            if own := [piece for piece in planned.pieces if piece.writer == ranks.rank]:
                entries = {piece.key: _entry(piece, values_of(name, piece)) for piece in own}
                files[tensor_file(name, None if version == 1 else ranks.rank)] = file_parts(
                    entries, {"format": "pt"}
                )
                total += sum(piece.nbytes for piece in own)
        is_shown = show_progress and ranks.rank == 0
        bar = (
            progress(f"Saving step {staged.step}", total, unit="bytes")
            if is_shown
            else nullcontext(lambda _: None)
        )
        with file_errors(final, "write"), bar as advance:
            return {file: _write_checked(folder / file, parts, advance) for file, parts in files.items()}

    def commit() -> None:
        described = {
            name: {"class": objects[name].class_name, "per_rank": planned.per_rank}
            | ({"holds": objects[name].holds} if objects[name].holds else {})
            | ({"weights": planned.weights} if planned.per_rank else {})
            for name, planned in plan.items()
        }
        files = {file: checksum for of_rank in written for file, checksum in of_rank.items()}
        manifest = new_manifest(
            SAVE_FORMAT, version=version, step=staged.step, things=described, files=files, **fields
        )
        if version > 1:
            manifest["crc32"] = json_checksum(manifest | {"crc32": ""})
        with file_errors(final, "write"):
            with synced_file(folder / MANIFEST) as file:
                file.write(json_bytes(manifest))
            sync_folder(folder)
            publish(folder, final)
        afterwards()

    try:
        describe = partial(offer, compare=ranks.world_size > 1)
        plan, version = make_plan(ranks.on_each(lambda: {name: describe(objects[name]) for name in objects}))
        received = (
            {k: v for sent in ranks.on_each(for_rank_0) for k, v in sent.items()} if version == 1 else {}
        )
        written = ranks.on_each(write)
        ranks.on_first(commit)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


def _entry(piece: PlannedPiece, values: Any) -> Entry:
    """At most one tensor at a time is copied, as from a GPU."""
    return Entry(BY_NAME[piece.dtype], shape_of(piece.box), lambda: [as_numpy(values)])


def _descriptions(name: str, planned: PlannedObject, version: int) -> dict[str, Iterable[Any]]:
    tree = json.dumps(planned.tree, separators=(",", ":"), allow_nan=False).encode()
    files: dict[str, Iterable[Any]] = {f"{name}.state.json": [tree]}
    if version > 1 and planned.tensors:
        index = {
            key: StoredTensor(
                shape, [StoredPiece(p.writer, p.key, tuple(a.start for a in p.box)) for p in pieces]
            )
            for key, (shape, pieces) in planned.tensors.items()
        }
        files[f"{name}.pieces.json"] = [msgspec.json.encode(index)]
    return files


def _write_checked(path: Path, parts: Iterable[Any], advance: Advance) -> dict[str, Any]:
    """Write and sync a new file, and return its entry for the manifest."""
    checksum = size = handed_over = 0
    with synced_file(path) as file:
        for part in parts:
            for start in range(0, len(part), CHUNK_BYTES):
                chunk = memoryview(part)[start : start + CHUNK_BYTES]
                checksum = crc32(chunk, checksum)
                size += file.write(chunk)
                advance(len(chunk))
                if size - handed_over >= _WRITE_BACK_BYTES:
                    start_writeback(file.fileno(), handed_over, size - handed_over)
                    handed_over = size
    return {"bytes": size, "crc32": f"{checksum:08x}"}

"""Writing a save: each rank its own files, and then rank 0 the manifest, which makes it count."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import msgspec
from isal.isal_zlib import crc32

from loadstone.checkpoints.saves.manifest import (
    MANIFEST,
    SAVE_FORMAT,
    SAVES,
    SHARED,
    StoredPiece,
    StoredTensor,
    index_file,
    json_checksum,
    save_manifest,
)
from loadstone.distributed import Ranks
from loadstone.errors import LoadstoneError
from loadstone.io.atomic import start_writeback
from loadstone.io.commit import commit, discard, staging
from loadstone.io.locations import Location
from loadstone.io.locks import Turn
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.progress import Advance, progress
from loadstone.runs.layout import json_bytes, new_manifest
from loadstone.runs.objects.state_tree import Packed
from loadstone.runs.saves.hashing import Hasher
from loadstone.runs.saves.plan import Plan, PlannedPiece, Probe, make_plan, offer, share_out
from loadstone.runs.saves.save import Save
from loadstone.runs.saves.sharing import PieceId, Reuse
from loadstone.tensors.boxes import shape_of
from loadstone.tensors.dtypes import BY_NAME, DType
from loadstone.tensors.safetensors import Entry, file_parts

_WRITE_BACK_BYTES = 16 * MIB
_FILES_AT_ONCE = 4

Values = dict[PieceId, tuple[Any, DType]]


class Staged(NamedTuple):
    """What rank 0 tells the others of a save that it has begun."""

    number: int
    step: int
    id: str
    folder: str
    has_earlier: bool
    branch_ends: Sequence[tuple[int, int]]


def stage(save: Save, id: str, has_earlier: bool = False, ends: Sequence[tuple[int, int]] = ()) -> Staged:
    return Staged(save.number, save.step, id, staging(save.location).base_name, has_earlier, ends)


class NewSave:
    """Every rank makes one, and makes the same calls."""

    def __init__(
        self,
        run: Location,
        staged: Staged,
        objects: Mapping[str, Packed],
        ranks: Ranks,
        choose_reuse: Callable[[Plan], Reuse],
        earlier_probes: Set[Probe] | None = None,
    ) -> None:
        """Agree on who writes what."""
        self.save = Save.new(run, staged.number, staged.step)
        self.probes: set[Probe] = set()
        self.values: Values = {}
        """The pieces that this rank writes."""
        self._staged, self._folder = staged, run / SAVES / staged.folder
        earlier, compare = earlier_probes if staged.has_earlier else set(), ranks.world_size > 1
        offers = ranks.on_each(
            lambda: {
                name: offer(name, objects[name], earlier, self.probes, compare=compare) for name in objects
            }
        )
        self._plan = make_plan(offers)
        self._reuse = ranks.on_first(lambda: choose_reuse(self._plan))
        self._pieces = {(name, p.key): p for name, planned in self._plan.items() for p in planned.pieces}
        share_out((p for id, p in self._pieces.items() if id not in self._reuse.stored), ranks.world_size)
        for id, piece in self._pieces.items():
            piece.file = self._reuse.stored.get(id) or self._file_for(id, piece, ranks)
            if piece.writer == ranks.rank:
                key, index = piece.holders[ranks.rank]
                self.values[id] = objects[id[0]].tensors[key].parts[index].values, BY_NAME[piece.dtype]
        self._described = {name: self._describe(name, packed) for name, packed in objects.items()}

    def _file_for(self, id: PieceId, piece: PlannedPiece, ranks: Ranks) -> str:
        stem = f"{id[0]}.rank{piece.writer}" if ranks.world_size > 1 else id[0]
        return (
            f"{self._staged.id}/{stem}.fixed.safetensors"
            if id in self._reuse.fixed
            else f"{stem}.safetensors"
        )

    def _describe(self, name: str, packed: Packed) -> dict[str, Any]:
        planned = self._plan[name]
        described = {"class": packed.class_name, "per_rank": planned.per_rank, "weights": planned.weights}
        return described | ({"holds": packed.holds} if packed.holds else {})

    def write(self, ranks: Ranks, turn: Turn, fields: Mapping[str, Any], *, show_progress: bool) -> None:
        """When this returns on rank 0, the save is durable."""
        try:
            written = ranks.on_each(lambda: self._write_tensors(show_progress and ranks.rank == 0))
            ranks.on_first(lambda: self._commit(written, turn, fields))
        except BaseException:
            with suppress(LoadstoneError):  # the next save clears what is left
                if ranks.rank == 0:
                    discard(self._folder, marker=MANIFEST)
            raise

    def _write_tensors(self, is_shown: bool) -> tuple[dict[str, Any], dict[PieceId, str]]:
        """Gives the files' entries for the manifest, and the hashes of their pieces."""
        entries: dict[str, dict[str, Entry]] = defaultdict(dict)
        hashers = {}
        for id, (values, dtype) in self.values.items():
            piece, hasher = self._pieces[id], Hasher(values, dtype)
            entries[piece.file][piece.key] = Entry(dtype, shape_of(piece.box), hasher.chunks)
            hashers[id] = hasher
        total = sum(self._pieces[id].nbytes for id in self.values)
        bar = (
            progress(f"Saving step {self.save.step}", total, unit="bytes") if is_shown else nullcontext(None)
        )
        with bar as advance:

            def write(file: str) -> dict[str, Any]:
                place = (self.save.run / SHARED if "/" in file else self._folder) / file
                return _write_checked(
                    place, file_parts(entries[file], {"format": "pt"}), total + 100 * MIB, advance
                )

            files = dict(zip(entries, each(write, entries, at_once=_FILES_AT_ONCE), strict=True))
        self.values = {}
        return files, {id: hasher.result() for id, hasher in hashers.items()}

    def _commit(
        self, written: list[tuple[dict[str, Any], dict[PieceId, str]]], turn: Turn, fields: Mapping[str, Any]
    ) -> None:
        files = msgspec.to_builtins(self._reuse.files)
        for of_rank, hashes in written:
            files |= of_rank
            for id, hashed in hashes.items():
                self._pieces[id].hash = hashed
        texts = dict(self._descriptions())
        files |= {file: _entry(len(text), crc32(text)) for file, text in texts.items()}
        manifest = new_manifest(
            SAVE_FORMAT,
            step=self.save.step,
            id=self._staged.id,
            things=self._described,
            files=files,
            branch_ends=self._staged.branch_ends,
            **fields,
        )
        manifest["crc32"] = json_checksum(manifest | {"crc32": ""})
        texts[MANIFEST] = json_bytes(manifest)
        commit(self.save.location, texts, marker=MANIFEST, staged=self._folder, turn=turn)
        vars(self.save)["manifest"] = save_manifest(manifest, self.save.location)  # spares reading it back

    def _descriptions(self) -> Iterable[tuple[str, bytes]]:
        for name, planned in self._plan.items():
            yield (
                f"{name}.state.json",
                json.dumps(planned.tree, separators=(",", ":"), allow_nan=False).encode(),
            )
            index = {
                key: StoredTensor(t.shape, list(map(_stored, t.pieces))) for key, t in planned.tensors.items()
            }
            if index:
                yield index_file(name), msgspec.json.encode(index)


def _stored(piece: PlannedPiece) -> StoredPiece:
    return StoredPiece(piece.file, piece.key, tuple(axis.start for axis in piece.box), piece.hash)


def _entry(size: int, checksum: int) -> dict[str, Any]:
    return {"bytes": size, "crc32": f"{checksum:08x}"}


def _write_checked(
    place: Location, chunks: Iterable[memoryview], most_bytes: int, advance: Advance | None
) -> dict[str, Any]:
    """Write a file durably, and return its entry for the manifest."""
    checksum = size = handed_over = 0
    with place.create(size=most_bytes) as file:
        for chunk in chunks:
            checksum = crc32(chunk, checksum)
            file.write(chunk)
            size += len(chunk)
            if advance:
                advance(len(chunk))
            if size - handed_over >= _WRITE_BACK_BYTES and place.local_path:
                start_writeback(file.fileno(), handed_over, size - handed_over)
                handed_over = size
    return _entry(size, checksum)

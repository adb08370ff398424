"""Tensors that did not change are stored once, in files under shared/ that several saves name.

Frozen weights go there from the start. Any other file goes there when the next save finds most of it
unchanged. So no save needs the folder of another, and deleting one by hand costs only that one.
"""

from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field

from loadstone.checkpoints.saves.manifest import RANDOM_STATE, SHARED, Checksum, index_file, shared_name
from loadstone.errors import FormatError, MissingFileError, warn
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.runs.saves.checksums import contents_of
from loadstone.runs.saves.plan import Plan, PlannedPiece
from loadstone.runs.saves.save import Save

LEAST_SHARED_BYTES = 16 << 10
"""Less is stored again, which keeps small saves independent of each other."""

PieceId = tuple[str, str]
"""An object's name, and a piece's key."""


@dataclass
class Reuse:
    """What rank 0 has decided for a new save."""

    stored: dict[PieceId, str] = field(default_factory=dict)
    """The shared file of each piece that need not be written."""
    files: dict[str, Checksum] = field(default_factory=dict)
    fixed: set[PieceId] = field(default_factory=set)
    """Pieces that have to be written, and are expected to stay as they are."""


class Sharing:
    """A file is used again only in a version that this job has written or checked."""

    def __init__(self) -> None:
        self._sound: dict[str, Location] = {}

    def trust(self, save: Save) -> None:
        """This job has just written the save, or compared all its checksums."""
        manifest = save.manifest
        large = [file for file, entry in manifest.files.items() if entry.bytes >= LEAST_SHARED_BYTES]
        files = [file for file in large if manifest.id and file.endswith(".safetensors")]
        with suppress(MissingFileError):
            places = each(save.find, files)
            self._sound = {
                shared_name(manifest, file): place for file, place in zip(files, places, strict=True)
            }

    def choose(self, plan: Plan, earlier: Save | None) -> Reuse:
        reuse = Reuse()
        for name in (name for name in plan if name != RANDOM_STATE):
            pieces = plan[name].pieces
            unchanged = _unchanged(name, pieces, earlier) if earlier else None
            fixed = [piece for piece in pieces if piece.is_frozen] if unchanged is None else []
            for file, found in (unchanged or {}).items():
                if earlier and self._share(earlier, file, sum(piece.nbytes for piece in found)):
                    shared = shared_name(earlier.manifest, file)
                    reuse.files[shared] = earlier.manifest.files[file]
                    reuse.stored |= {(name, piece.key): shared for piece in found}
                else:
                    fixed += found
            if sum(piece.nbytes for piece in fixed) >= LEAST_SHARED_BYTES:
                reuse.fixed |= {(name, piece.key) for piece in fixed}
        return reuse

    def _share(self, save: Save, file: str, needed_bytes: int) -> bool:
        """Put a file under shared/, if it is sound and most of it is needed."""
        is_small = needed_bytes < LEAST_SHARED_BYTES and "/" not in file
        if is_small or 2 * needed_bytes < save.manifest.files[file].bytes:
            return False
        name = shared_name(save.manifest, file)
        try:
            if (place := save.find(file)) != self._sound.get(name):
                save.check_file(file)
        except (FormatError, MissingFileError) as error:
            warn(
                f"The save of step {save.step} is damaged, so its unchanged tensors are stored again. {error}"
            )
            return False
        if place.path != (target := save.run / SHARED / name).path:
            place.move(target)
        return True


def _unchanged(name: str, pieces: list[PlannedPiece], save: Save) -> dict[str, list[PlannedPiece]] | None:
    """The pieces that `save` has too, by its files. None if it cannot tell."""
    if not any(piece.hash for piece in pieces):
        return {} if name in save.manifest.objects else None
    if not save.manifest.id or index_file(name) not in save.manifest.files:
        return None
    try:
        with closing(contents_of(save)) as contents:
            index = contents.index(name)
    except (FormatError, MissingFileError):
        return None
    # By key too, since two equal tensors must come back as two.
    file_of = {(piece.key, piece.hash): piece.file for tensor in index.values() for piece in tensor.pieces}
    by_file = defaultdict(list)
    for piece in pieces:
        if (file := file_of.get((piece.key, piece.hash))) in save.manifest.files:
            by_file[str(file)].append(piece)
    return by_file

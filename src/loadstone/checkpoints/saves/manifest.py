"""What a save says of itself: its files, their checksums, and the pieces in them. It needs no NumPy."""

import json
import re
from typing import Annotated, Any

import msgspec
from isal.isal_zlib import crc32

from loadstone.errors import FormatError, MissingFileError
from loadstone.io.blob import Blob
from loadstone.io.commit import committed
from loadstone.io.locations import Location
from loadstone.io.sources import open_source
from loadstone.io.stored_formats import Count, StoredFormat
from loadstone.io.text import parse_json
from loadstone.limits import MIB

MANIFEST = "manifest.json"
SAVES = "saves"
SHARED = "shared"
"""The folder of the tensor files that several saves of a run use."""
FILES = "files"
"""The folder of a run's side files, such as the model's config and its tokenizer."""
EARLIER_FILES = ".until-"
"""With "save-" and a number, a folder among a run's files that has those of the saves up to there."""
FINAL = "final.json"
"""Names the save that a job ended on, where that is not the newest."""
SAVE_NAME = re.compile(r"([0-9]+)-step-(-?[0-9]+)")
RANDOM_STATE = "random-state"
"""Stored like an object, under a name that no keyword argument has."""
CHUNK_BYTES = MIB  # stays in the processor's cache between the checksum and the read or write

_REPAIR = "Restore the file."
RUN_FORMAT = StoredFormat("loadstone-run", 1, f"this is not a run's manifest. {_REPAIR}", _REPAIR)
SAVE_FORMAT = StoredFormat("loadstone-save", 3, f"this is not a save's manifest. {_REPAIR}", _REPAIR)
FINAL_FORMAT = StoredFormat("loadstone-final-save", 1, f"this names no save. {_REPAIR}", _REPAIR)

_FILE_NAME = r"[\w-]+\.(state\.json|pieces\.json|(rank[0-9]+\.)?(fixed\.)?safetensors)"
_FileName = Annotated[str, msgspec.Meta(pattern=rf"\A([0-9a-f]+/)?{_FILE_NAME}\Z")]
"""A name with a folder lies under `SHARED`."""


class Manifest(msgspec.Struct, kw_only=True):
    """The fields that the manifests of runs and of saves share."""

    version: int
    created: str
    libraries: dict[str, Any]


class Checksum(msgspec.Struct):
    bytes: int
    crc32: str


class SavedObject(msgspec.Struct):
    class_name: str = msgspec.field(default="", name="class")
    """It is never imported."""
    per_rank: bool = False
    """Whether the state is a list with an entry for each rank."""
    weights: bool = False
    """Whether trained or large tensors differ, so that one rank's state cannot stand for all."""
    holds: list[str] = msgspec.field(default_factory=list)
    """The paths of the objects inside it, such as the optimizers in a dict."""


class SaveManifest(Manifest):
    step: int
    objects: dict[str, SavedObject] = msgspec.field(name="things")
    files: dict[_FileName, Checksum]
    crc32: str = ""
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    """Names the folder under `SHARED` that takes those of this save's files which later ones use."""
    options: dict[str, bool | int | float] = msgspec.field(default_factory=dict)
    """The numbers that the job's objects were built with."""
    branch_ends: list[tuple[int, int]] = msgspec.field(default_factory=list)
    """The number and step of each earlier save from which no other goes on."""


def json_checksum(value: object) -> str:
    """Taken over the values, so that another layout or line ending is no change."""
    return f"{crc32(json.dumps(value, sort_keys=True, separators=(',', ':')).encode()):08x}"


def save_manifest(stored: Any, where: object) -> SaveManifest:
    manifest = SAVE_FORMAT.checked(stored, SaveManifest, where)
    if manifest.version != 1 and manifest.crc32 != json_checksum(stored | {"crc32": ""}):
        raise SAVE_FORMAT.damaged(where, "its checksum differs")
    if set(map(object_of, manifest.files)) != set(manifest.objects) or not all(
        f"{name}.state.json" in manifest.files for name in manifest.objects
    ):
        raise SAVE_FORMAT.damaged(where, "it does not describe this save")
    return manifest


def object_of(file: str) -> str:
    return file.rpartition("/")[2].partition(".")[0]


def check_size(where: object, size: int, expected: Checksum) -> None:
    if size != expected.bytes:
        raise _damaged(where, f"expected {expected.bytes} bytes, found {size}")


def check_content(blob: Blob, expected: Checksum) -> None:
    check_size(blob.name, blob.size, expected)
    checksum = 0
    size = 32 * MIB if blob.prefers_order else CHUNK_BYTES  # each read may be a request
    buffer = memoryview(bytearray(min(size, blob.size)))
    for start in range(0, blob.size, size):
        blob.read_into(start, chunk := buffer[: blob.size - start])
        checksum = crc32(chunk, checksum)
    if f"{checksum:08x}" != expected.crc32:
        raise _damaged(blob.name, f"expected the checksum {expected.crc32}, found {checksum:08x}")


def _damaged(where: object, detail: str) -> FormatError:
    return FormatError(f"{where}: the file is damaged ({detail}). Copy it again, or use another save.")


class StoredPiece(msgspec.Struct, array_like=True, frozen=True):
    """An entry of `NAME.pieces.json`."""

    file: str
    key: str
    offsets: tuple[Count, ...]
    hash: str = ""
    """Of its dtype, shape and bytes. It tells a later save that the piece is stored already."""


class StoredTensor(msgspec.Struct):
    shape: tuple[Count, ...]
    pieces: list[StoredPiece]


Index = dict[str, StoredTensor]


def index_file(name: str) -> str:
    return f"{name}.pieces.json"


def parse_index(stored: Any) -> Index:
    return msgspec.convert(stored, Index)


def saves_in(run: Location) -> tuple[list[tuple[int, int, str]], list[str]]:
    """The number, step and name of each finished save, oldest first, and the names of unfinished ones."""
    whole, unfinished = committed(run / SAVES, marker=MANIFEST)
    matches = filter(None, map(SAVE_NAME.fullmatch, whole))
    return sorted((int(match[1]), int(match[2]), match[0]) for match in matches), unfinished


class _Final(msgspec.Struct):
    save: str
    newest: str
    """The newest save at that time. A later one means that training went on."""


def final_save(run: Location, saves: list[tuple[int, int, str]]) -> tuple[int, int, str]:
    """The one of `saves` that stands for the run: that which its job ended on, or else the newest."""
    if not (file := run / FINAL).is_file():
        return saves[-1]
    final = FINAL_FORMAT.checked(parse_json(file.read(), file), _Final, file)
    named = (save for save in saves if save[2] == final.save and saves[-1][2] == final.newest)
    return next(named, saves[-1])


def shared_name(manifest: SaveManifest, file: str) -> str:
    """A file's path under `SHARED`, which it has or would get."""
    return file if "/" in file else f"{manifest.id}/{file}"


def places_of(save: Location, manifest: SaveManifest, file: str) -> list[Location]:
    """Where to look, in order. A save's own file of tensors moves once a later save uses it."""
    shared = save.parent.parent / SHARED / shared_name(manifest, file)
    if "/" in file:
        return [shared]
    return [save / file, shared] if manifest.id and file.endswith(".safetensors") else [save / file]


def open_file(save: Location, manifest: SaveManifest, file: str) -> Blob:
    for place in places_of(save, manifest, file):
        try:
            return open_source(place)
        except MissingFileError:
            continue
    raise missing(save, manifest, file)


def missing(save: Location, manifest: SaveManifest, file: str) -> MissingFileError:
    advice = f" A save may need files in its run's {SHARED}/ folder, so copy the whole run." * bool(
        manifest.id
    )
    return MissingFileError(
        f"{places_of(save, manifest, file)[0]}: this file of the save is missing.{advice}"
    )

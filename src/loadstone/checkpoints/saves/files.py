"""Where a run's saves are, and where the files of one lie."""

from loadstone.checkpoints.saves.manifest import MANIFEST, SAVE_NAME, SAVES, SHARED, SaveManifest
from loadstone.errors import MissingFileError
from loadstone.io.blob import Blob
from loadstone.io.commit import committed
from loadstone.io.locations import Location
from loadstone.io.sources import open_source


def saves_in(run: Location) -> tuple[list[tuple[int, int, str]], list[str]]:
    """The number, step and name of each finished save, oldest first, and the names of unfinished ones."""
    whole, unfinished = committed(run / SAVES, marker=MANIFEST)
    matches = filter(None, map(SAVE_NAME.fullmatch, whole))
    return sorted((int(match[1]), int(match[2]), match[0]) for match in matches), unfinished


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

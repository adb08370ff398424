"""Files that a checkpoint refers to by name. None may lie outside its folder, or on another host."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any

from loadstone.errors import FormatError, MissingFileError
from loadstone.io.locations import Location
from loadstone.io.text import parse_json


def path_inside(folder: Location, name: object, asked_by: object) -> Location:
    """The file or folder `name` under `folder`, which need not exist. This makes no request."""
    # Read as a Windows path, which knows both separators and drives.
    relative = PureWindowsPath(name) if isinstance(name, str) and name.isprintable() else None
    if (
        relative is None
        or relative.anchor
        or ".." in relative.parts
        or not relative.parts
        or "://" in str(name)
    ):
        raise _outside(name, asked_by)
    inside = folder / "/".join(relative.parts)
    if (root := folder.local_path) and _is_link_out_of(root, Path(inside.path)):
        raise _outside(name, asked_by)
    return inside


def file_inside(folder: Location, name: object, asked_by: object) -> Location:
    """The regular file `name` under `folder`. Where asking is slow, a missing one shows when it is opened."""
    inside = path_inside(folder, name, asked_by)
    if not (folder.has_latency or inside.is_file()):
        raise MissingFileError(
            f"{asked_by}: it needs the file {inside}, which is missing. Download that too."
        )
    return inside


def config_in(folder: Location, name: str = "config.json") -> dict[str, Any]:
    """Empty if there is no such file, or if it holds no JSON object."""
    config = parse_json(path.read(), path) if (path := folder / name).is_file() else None
    return config if isinstance(config, dict) else {}


def _outside(name: object, asked_by: object) -> FormatError:
    shown = name[:200] if isinstance(name, str) else type(name).__name__
    return FormatError(
        f"{asked_by}: it names {shown!r}, which is outside its folder or a link that leads there. "
        "Put the real files in the folder."
    )


def _is_link_out_of(folder: Path, path: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)) and not _is_hub_link(
        path
    )


def _is_hub_link(path: Path) -> bool:
    """A Hugging Face cache keeps content in `blobs`, beside the `snapshots` that link to it."""
    if not os.path.islink(path):
        return False
    parent = path.parent.resolve()
    blobs = (parent / os.readlink(path)).parent.resolve()
    return blobs.name == "blobs" and parent.is_relative_to(blobs.with_name("snapshots"))

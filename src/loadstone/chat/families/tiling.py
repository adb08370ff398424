"""Read the size of a tile, and choose the grid of tiles that a picture is stretched to."""

import math
from collections.abc import Iterable
from functools import cache

from loadstone.chat.families.layout import Bounds
from loadstone.chat.model.pretrained import Section
from loadstone.media.steps import Size

_MOST_TILES = 4096  # Far above any model's, and keeps the list of grids short.


def read_size(image: Section, key: str) -> int | Size | None:
    """The shorter side, or both sides."""
    value = image.get(key)
    if isinstance(value, list) and len(value) == 2:
        size = Section(f"{image.where}: {key}", {"height": value[0], "width": value[1]})
    elif isinstance(value, dict):
        size = image.section(key)
    else:
        return image.integer(key, None)
    width, height = size.integer("width", None), size.integer("height", None)
    found = (width, height) if width and height else size.integer("shortest_edge", None)
    if found is None:
        raise image.wrong(key, "an object with shortest_edge, or with height and width")
    return found


def read_sides(image: Section, default: int | Size) -> Size:
    """The setting size, for a processor that stretches every picture to it."""
    size = read_size(image, "size") or default
    if isinstance(size, int) and isinstance(image.get("size"), dict):
        raise image.wrong("size", "an object with height and width")
    return (size, size) if isinstance(size, int) else size


def read_tile_range(image: Section, keys: tuple[str, str], defaults: tuple[int, int]) -> tuple[int, int]:
    least, most = map(image.integer, keys, defaults)
    if not least <= most <= _MOST_TILES:
        raise image.wrong(keys[1], f"a number from {keys[0]}, which is {least}, to {_MOST_TILES}")
    return least, most


def tile_range(own: tuple[int, int], bounds: Bounds, tile: Size) -> tuple[int, int]:
    """The fewest and most tiles: the model's `own`, narrowed to the caller's bounds on their area."""
    area, ceiling = tile[0] * tile[1], bounds.ceiling()
    most = own[1] if ceiling is None else min(max(ceiling // area, 1), own[1])
    return min(max(own[0], math.ceil((bounds.min_pixels or 0) / area)), most), most


@cache
def grids_of(least: int, most: int) -> tuple[Size, ...]:
    """Every (columns, rows) with so many tiles, from few tiles to many."""
    counts = range(least, most + 1)
    return tuple((across, n // across) for n in counts for across in range(1, n + 1) if n % across == 0)


def closest_grid(size: Size, tile: Size, grids: Iterable[Size]) -> Size:
    """The grid nearest in aspect. A tie goes to the later one if the picture has over half of its area."""
    aspect, tiles = size[0] / size[1], size[0] * size[1] / (tile[0] * tile[1])
    best, least_error = (1, 1), math.inf
    for columns, rows in grids:
        error = abs(aspect - columns / rows)
        if error < least_error or (error == least_error and 2 * tiles > columns * rows):
            best, least_error = (columns, rows), error
    return best

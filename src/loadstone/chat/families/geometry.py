"""The arithmetic on sizes that several families share."""

import math

from loadstone.chat.errors import AspectRatioError
from loadstone.chat.families.layout import Bounds, MediumShape, VisionInput
from loadstone.errors import UsageError
from loadstone.media.steps import Resize, Size, Step

MAX_ASPECT_RATIO = 200


def fit_area(size: Size, unit: int, low: int, high: int, *, frames: int = 1) -> Size:
    """Qwen's rule: multiples of `unit` near `size`, whose area times `frames` is from `low` to `high`."""
    width, height = size
    if max(size) / min(size) > MAX_ASPECT_RATIO:
        raise AspectRatioError(
            f"at {width}x{height}, one side is over {MAX_ASPECT_RATIO} times the other, which the model "
            "refuses. Pass pad=True or crop=True, or leave it out."
        )
    fitted = round(width / unit) * unit, round(height / unit) * unit
    return into_range(size, fitted, unit, low, high, frames)


def into_range(size: Size, fitted: Size, unit: int, low: int, high: int, frames: int = 1) -> Size:
    """`fitted`, or where its area is out of range, `size` scaled to the nearer end of the range."""
    width, height = size
    if frames * fitted[0] * fitted[1] > high:
        return round_down(size, unit, high, frames)
    if frames * fitted[0] * fitted[1] < max(low, 1):
        scale = math.sqrt(max(low, 1) / (frames * height * width))
        return math.ceil(width * scale / unit) * unit, math.ceil(height * scale / unit) * unit
    return fitted


def fit_under(size: Size, unit: int, low: int, high: int, *, frames: int = 1) -> Size:
    """As `fit_area`, for a `high` that must hold: growing to `low` must not go past it."""
    width, height = fit_area(size, unit, low, high, frames=frames)
    return round_down(size, unit, high, frames) if frames * width * height > high else (width, height)


def round_down(size: Size, unit: int, high: int, frames: int = 1) -> Size:
    """The multiples of `unit` with the aspect of `size` whose area times `frames` is just under `high`."""
    width, height = size
    scale = math.sqrt(frames * height * width / high)
    return max(unit, math.floor(width / scale / unit) * unit), max(
        unit, math.floor(height / scale / unit) * unit
    )


def at_least_one_unit(size: Size, unit: int) -> Size:
    scale = unit / min(size)
    return (int(size[0] * scale), int(size[1] * scale)) if min(size) < unit else size


def grown_to(size: Size, area: int | None) -> Size:
    """`size`, scaled up where it has less than `area`."""
    scale = math.sqrt((area or 0) / (size[0] * size[1]))
    return (math.ceil(size[0] * scale), math.ceil(size[1] * scale)) if scale > 1 else size


def unresized(medium: MediumShape, vision: VisionInput) -> Size | None:
    """The medium's own size where do_resize is off and the caller's bounds allow it, or else None."""
    (width, height), bounds = medium.size, medium.bounds
    steps = time_steps(medium, vision)
    if vision.resizes or not (bounds.min_pixels or 0) <= width * height <= (
        bounds.ceiling(steps=steps) or math.inf
    ):
        return None
    if width % vision.unit or height % vision.unit:
        raise UsageError(
            f"the model's settings turn do_resize off, and {width}x{height} is no multiple of {vision.unit}. "
            "Resize it, or turn do_resize on."
        )
    return medium.size


def downscale(size: Size, bounds: Bounds, area: int) -> tuple[Step, ...]:
    """For a tower that takes a fixed `area`: the resize that holds a picture to a bound below that."""
    ceiling = bounds.ceiling(shrinking=False)
    if ceiling is None or ceiling >= min(area, size[0] * size[1]):
        return ()
    return (Resize(*round_down(size, 1, ceiling)),)


def tokens_across(side: int, patch: int, merge: int) -> int:
    if side < patch * merge or side // patch % merge:
        raise UsageError(
            f"A side of {side} pixels does not hold whole groups of {merge} patches of {patch}. "
            "Check patch_size and merge_size."
        )
    return side // patch // merge


def tokens_of(size: Size, vision: VisionInput) -> int:
    return size[0] * size[1] // vision.unit**2


def area_range(medium: MediumShape, vision: VisionInput, most: int) -> tuple[int, int]:
    """The areas that the caller allows a picture, for a model that only shrinks, to `most` at the latest."""
    low, high = medium.bounds.within(0, most)
    high = min(high, medium.bounds.ceiling(steps=time_steps(medium, vision)) or high)
    return min(low, high), high


def time_steps(medium: MediumShape, vision: VisionInput) -> int | None:
    return math.ceil(len(medium.times) / vision.arrangement.temporal) if medium.times else None

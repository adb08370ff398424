"""The order in which a model wants the values of its pictures, as a plain value."""

import math
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from loadstone.errors import UsageError
from loadstone.media.steps import Size

AXES = "ntchiywjx"
"""Pictures of (frames, 3, height, width) are split as einops writes it: (n t) c (h i y) (w j x)."""


@dataclass(frozen=True)
class Arrangement:
    """An array's axes, each made of some of `AXES`. Qwen's patches are "(n h w i j) (c t y x)".

    n counts groups of t pictures, and c is the channel. A patch is y by x pixels, a block is i by j patches,
    and a picture is h by w blocks. An axis of length 1 may be left out, and "1" adds one to the array.
    """

    pattern: str
    patch: int = 1
    merge: int = 1
    temporal: int = 1

    def __post_init__(self) -> None:
        named = "".join(self.groups)
        needed = "nchw" + "yx" * (self.patch > 1) + "ij" * (self.merge > 1) + "t" * (self.temporal > 1)
        if min(self.patch, self.merge, self.temporal) < 1:
            raise UsageError(f"{self} has an axis with nothing on it. Give lengths of 1 or more.")
        if len(set(named)) < len(named) or not set(needed) <= set(named) <= set(AXES):
            raise UsageError(f"{self} must name each of {needed} once, and nothing outside {AXES}.")

    @cached_property
    def groups(self) -> tuple[str, ...]:
        """For each axis of the array, the axes that it is made of, the slowest first."""
        return tuple(re.sub(r"[()\s1]", "", group) for group in re.findall(r"\(.*?\)|\S", self.pattern))

    @cached_property
    def picture_axis(self) -> int:
        """The axis of the array along which pictures follow each other."""
        return next(at for at, group in enumerate(self.groups) if "n" in group)

    def lengths(self, pictures: int, size: Size) -> dict[str, int]:
        """The length of each of `AXES`. The last group of pictures may be short of some."""
        block = self.patch * self.merge
        if size[0] % block or size[1] % block:
            raise UsageError(
                f"An image of {size[0]}x{size[1]} cannot be cut into pieces of {block}x{block}. "
                "Resize it to a multiple."
            )
        counts = {"n": -(-pictures // self.temporal), "h": size[1] // block, "w": size[0] // block}
        return counts | self.fixed_lengths

    @property
    def fixed_lengths(self) -> dict[str, int]:
        """Those that are the same for every picture."""
        patch, merge = self.patch, self.merge
        return {"t": self.temporal, "c": 3, "i": merge, "j": merge, "y": patch, "x": patch}

    def shape(self, pictures: int, size: Size) -> tuple[int, ...]:
        return _shape_of(self, pictures, size)


@lru_cache(maxsize=1024)
def _shape_of(arrangement: Arrangement, pictures: int, size: Size) -> tuple[int, ...]:
    lengths = arrangement.lengths(pictures, size)
    return tuple(math.prod([lengths[axis] for axis in group]) for group in arrangement.groups)


PLANES = Arrangement("n c h w")
RGB = Arrangement("n h w c")

"""A video as described before decoding, and the frames that were read from one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar

from loadstone.arguments import whole_number
from loadstone.errors import UsageError
from loadstone.tensors.frameworks import Array

T = TypeVar("T")
Deliver = Callable[[int, Array], None]
"""Takes a frame's index and its upright RGB pixels."""


@dataclass(frozen=True, kw_only=True)
class Video:
    """What is known of a video without its pixels."""

    name: str
    width: int
    height: int
    """The upright size of every frame that `decode` hands over."""
    times: tuple[float, ...] = field(repr=False)
    """When each frame appears, in seconds."""
    duration: float
    """When the last frame ends."""
    fps: float
    """The average rate."""
    keyframes: tuple[int, ...] = field(repr=False)
    given: bool = False
    """Whether the caller supplied the frames one by one."""
    timed: bool = True
    """False for given frames that came without a rate or times."""
    reader: Callable[[Sequence[int], Deliver, int], None] = field(repr=False, compare=False)
    """Delivers the frames of some distinct, ascending indices, on a number of threads."""

    @property
    def count(self) -> int:
        return len(self.times)

    def decode(
        self, indices: Iterable[int], convert: Callable[[int, Array], T], *, threads: int = 1
    ) -> list[T]:
        """`convert(index, frame)` for each of `indices`, called once per distinct frame as it is ready."""
        wanted = checked_indices(self, indices)
        results: dict[int, T] = {}

        def deliver(index: int, frame: Array) -> None:
            results[index] = convert(index, frame)

        self.reader(sorted(set(wanted)), deliver, whole_number(f"{self.name}: threads", threads))
        return [results[index] for index in wanted]


@dataclass(frozen=True, kw_only=True, eq=False)
class Clip:
    """The frames chosen from a video. Arrays are NumPy's, or torch's with `framework="torch"`."""

    frames: Any
    """uint8 RGB, shaped (frames, height, width, 3)."""
    times: Any
    """float64: when each frame appears, in seconds."""
    indices: Any
    """int64: each frame's place in the whole video."""
    source_frames: int
    """The number of frames in the whole video."""
    source_fps: float
    """The average rate of the whole video."""
    duration: float
    """When the whole video ends, in seconds."""

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        return (
            f"Clip({count} of {self.source_frames} frames, {width}x{height}, "
            f"at {float(self.times[0]):.2f} to {float(self.times[-1]):.2f} s of {self.duration:.2f} s)"
        )


def as_list(name: str, option: str, values: Any) -> list[Any]:
    """The items of a sequence, array or tensor, which must have some."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"{name}: {option} must be a list of numbers, not {values!r}.")
    items = list(values)
    if not items:
        raise UsageError(f"{name}: {option} is empty. Ask for at least one frame.")
    return items


def checked_indices(video: Video, indices: Iterable[int]) -> list[int]:
    """`indices` within the video. Negative ones count from the end."""
    items = as_list(video.name, "indices", indices)
    for index in items:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise UsageError(
                f"{video.name}: indices must be whole numbers, not {index!r}. For seconds use times."
            )
        if not -video.count <= int(index) < video.count:
            raise UsageError(
                f"{video.name}: there is no frame {index}. It shows {video.count:,} frames, "
                f"so choose from 0 to {video.count - 1}."
            )
    return [int(index) % video.count for index in items]

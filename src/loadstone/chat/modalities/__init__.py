"""The kinds of media in a conversation. Code that treats them alike loops over `MODALITIES`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["image", "video", "audio"]


@dataclass(frozen=True, eq=False)
class Modality:
    name: Kind
    """The type of its parts, their key for the source, its column, and its tag as `<name>`."""
    suffixes: str = field(repr=False)
    """A pattern for the endings of its files."""
    options: Mapping[str, str] = field(repr=False)
    """Each spelling of an option of its parts, and the option that it names."""
    has_frames: bool = field(default=False, repr=False)
    """Whether a list or a folder of pictures can stand for one medium."""

    @property
    def plural(self) -> str:
        """The column that lists several."""
        return self.name + "s"

    def __reduce__(self) -> tuple[Any, ...]:
        # Modalities are compared with `is`, also in worker processes.
        return modality_named, (self.name,)


def _own(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_SHAPE = _own("max_pixels", "min_pixels", "resized_width", "resized_height", "crop", "pad", "stretch")
_SPAN = _own("start", "end", "offset") | {"start_time": "start", "end_time": "end"}

IMAGE = Modality(
    "image",
    "jpe?g|jfif|png|webp|bmp|tiff?|gif|avif|hei[cf]|jp2|p[bgp]m",
    _SHAPE | _own("video_frame", "tiff_page"),
)
VIDEO = Modality(
    "video",
    "mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|flv|wmv|ogv|3gp|apng",
    {
        **_SHAPE,
        **_SPAN,
        **_own("num_frames", "fps", "indices", "times", "start_frame", "end_frame", "sampler", "seed"),
        **_own("keyframes", "min_frames", "max_frames", "total_pixels", "written_for", "audio"),
        # As other tools spell them.
        **dict.fromkeys(("nframes", "n_frames"), "num_frames"),
        **dict.fromkeys(("use_audio_in_video", "load_audio_from_video"), "audio"),
        "min_n_frames": "min_frames",
        "sample_fps": "fps",
        "frame_indices": "indices",
        "time_indices": "times",
        "video_start": "start",
        "video_end": "end",
    },
    has_frames=True,
)
AUDIO = Modality(
    "audio",
    "wave?|mp3|flac|og[ga]|m4a|aac|opus|aiff?|wma",
    _SPAN
    | _own("sampling_rate")
    | {"sample_rate": "sampling_rate", "audio_start": "start", "audio_end": "end"},
)
MODALITIES: Mapping[str, Modality] = {each.name: each for each in (IMAGE, VIDEO, AUDIO)}

_ENDINGS = "|".join(f"(?P<{name}>{each.suffixes})" for name, each in MODALITIES.items())
_NAMED = re.compile(rf"\.(?:{_ENDINGS})(?:[?#]\S*)?\s*\Z", re.IGNORECASE)


def modality_named(name: str) -> Modality:
    return MODALITIES[name]


def kind_named(name: str) -> str | None:
    """Whether a path or URL ends like an "image", a "video" or "audio"."""
    found = _NAMED.search(name)
    return found.lastgroup if found else None


@dataclass(frozen=True, eq=False)
class Medium:
    """A part of a message that is not text."""

    kind: Kind
    where: str
    source: Any
    options: Mapping[str, Any]

    @property
    def modality(self) -> Modality:
        return MODALITIES[self.kind]

"""The options of a medium's part, as each tool spells them."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from loadstone.arguments import flag, positive_number, seconds, whole_number
from loadstone.chat.messages.row_values import is_empty
from loadstone.chat.modalities import MODALITIES
from loadstone.errors import UsageError

OPTIONS: Mapping[str, Mapping[str, str]] = {
    **{name: modality.options for name, modality in MODALITIES.items()},
    "message": {name: name for name in ("weight", "tool_calls")},
}
"""For each place, the spellings of its options, and the option that each names."""
# Keys that records often carry, and that only look like misspelt options.
_HARMLESS = ("height", "speed", "time", "frame_index", "video_name")


def read_options(kind: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The checked options among a part's keys. Other keys are the caller's own, unless they misspell one."""
    known, options = OPTIONS[kind], {}
    for key, value in keys.items():
        if key in known:
            options[known[key]] = _checked(known[key], value)
        else:
            refuse_misspelling(key, kind)
    duration = keys.get("duration")
    if "offset" in options:  # As in NeMo's manifests.
        if "start" in options or ("end" in options and not is_empty(duration)):
            raise UsageError("offset and duration choose a span, and so do start and end. Keep one pair.")
        options["start"] = seconds("offset", options.pop("offset"))
    # Without a start, or beside an end, a duration only describes the file.
    if "start" in options and "end" not in options and not is_empty(duration):
        options = with_duration(options, duration)
    if ("resized_width" in options) != ("resized_height" in options):
        raise UsageError("resized_width and resized_height go together. Give both.")
    if not is_empty(keys.get("mask_boxes")):
        raise UsageError("mask_boxes is not supported. Mask the frames beforehand, and remove the key.")
    return options


def with_duration(options: Mapping[str, Any], duration: Any) -> dict[str, Any]:
    """The options, with the end that lies so many seconds after their start."""
    if other := next((name for name in ("end", "start_frame", "end_frame") if name in options), None):
        raise UsageError(f"duration chooses a span with a start in seconds, and not with {other}. Keep one.")
    return {**options, "end": seconds("start", options.get("start", 0)) + seconds("duration", duration)}


def _checked(name: str, value: Any) -> Any:
    if name in ("crop", "pad", "stretch", "keyframes", "audio"):
        return flag(name, value)
    if name in ("min_pixels", "start_frame", "end_frame", "seed", "video_frame", "page"):
        return whole_number(name, value, least=0)
    if name.endswith(("_pixels", "_frames", "_width", "_height", "_rate")):
        return whole_number(name, value)
    return positive_number(name, value) if name == "fps" else value


def refuse_misspelling(key: object, kind: str) -> None:
    if meant := _option_meant(str(key), kind):
        raise UsageError(f"there is no option {key!r}. Did you mean {meant!r}?")


@lru_cache(maxsize=1024)
def _option_meant(key: str, kind: str) -> str | None:
    """The option that `key` misspells. Keys that resemble none are the caller's own, and are accepted."""
    known = OPTIONS[kind]
    if key in known or key in _HARMLESS or key.endswith("_id"):
        return None
    lowered = key.lower()
    shuffled = [name for name in known if sorted(name) == sorted(lowered)]
    close = shuffled or get_close_matches(lowered, known, 1, cutoff=0.8)
    return known[close[0]] if close else None

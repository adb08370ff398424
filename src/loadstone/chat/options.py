"""The options of a processor that a single call may change, and the checks on option values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from loadstone.arguments import check_choice, flag, suggest, whole_number
from loadstone.errors import UsageError

Overflow = Literal["error", "truncate", "shrink", "drop_turns"]

USUAL_PIXEL_BUDGET = 128 * 384 * 384
"""What pixel_budget=True stands for."""

# What to do in place of the keywords of transformers' processors.
_ELSEWHERE = {
    **dict.fromkeys(
        ("return_tensors", "framework", "padding"),
        'A call gives one NumPy sample. For a batch, use proc.collate([sample], framework="torch").',
    ),
    **dict.fromkeys(
        ("add_generation_prompt", "continue_final_message"),
        "Leave it out: without train=True, the last message's role decides how the prompt ends.",
    ),
    **dict.fromkeys(("images", "videos"), "Put each in a part of a message."),
    **dict.fromkeys(("num_frames", "fps"), "Put it in the video's part."),
    "truncation": 'Pass max_length with overflow="truncate".',
}


class CallOptions(TypedDict, total=False):
    """What one call may set. None keeps the processor's value."""

    max_pixels: int | None
    min_pixels: int | None
    crop: bool | None
    pad: bool | None
    stretch: bool | None
    pixel_budget: int | bool | None
    double_frames: bool | None
    max_length: int | None
    overflow: Overflow | None
    last_turn_only: bool | None
    template_variables: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    max_pixels: int | None = None
    min_pixels: int | None = None
    crop: bool = False
    pad: bool = False
    stretch: bool = False
    pixel_budget: int = 0
    """The pixels that all frames of a sample share, or 0 for no bound."""
    double_frames: bool = False
    max_length: int | None = None
    overflow: Overflow = "error"
    last_turn_only: bool = False
    template_variables: Mapping[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        """As the fingerprint and a prepared folder store them. The keys are the public option names."""
        values = asdict(self)
        return {name: values[name] for name in CallOptions.__annotations__}

    def changed(self, changes: Mapping[str, Any]) -> "Options":
        """These options with the checked `changes`."""
        if not changes:
            return self
        known = [field.name for field in fields(self)]
        for name in changes:
            if name not in known:
                raise UsageError(
                    f"There is no option {name!r}. {_ELSEWHERE.get(name) or suggest(name, known)}"
                )
        given = {name: _checked(name, value) for name, value in changes.items() if value is not None}
        low, high = pixel_range(given, self.min_pixels, self.max_pixels)
        return replace(self, **{**given, "min_pixels": low, "max_pixels": high})


def pixel_range(given: Mapping[str, Any], low: int | None, high: int | None) -> tuple[int | None, int | None]:
    """The bounds that `given` sets, and for the others `low` and `high`, which yield where they clash."""
    new_low, new_high = given.get("min_pixels"), given.get("max_pixels")
    if new_low is not None and new_high is not None:
        if new_low > new_high:
            raise UsageError(f"min_pixels ({new_low:,}) is above max_pixels ({new_high:,}). Change one.")
        return new_low, new_high
    if new_low is not None:
        return new_low, high if high and high >= new_low else None
    if new_high is not None:
        return low and min(low, new_high), new_high
    return low, high


def _checked(name: str, value: Any) -> Any:
    if name == "overflow":
        check_choice(name, value, get_args(Overflow))
        return value
    if name == "template_variables":
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise UsageError(f"template_variables must be a dict with names as keys, not {value!r}.")
        return {key: item.item() if isinstance(item, np.generic) else item for key, item in value.items()}
    if name == "pixel_budget" and isinstance(value, bool):
        return USUAL_PIXEL_BUDGET * value
    if name in ("min_pixels", "pixel_budget"):
        return whole_number(name, value, least=0)
    return whole_number(name, value) if name.startswith("max_") else flag(name, value)

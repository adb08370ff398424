"""The fingerprints of the seven families of release 0.1.0, which prepared folders and loader states hold.

They hash the form that these families had then. A later family is hashed as it describes itself.
"""

from typing import Any

from loadstone.chat.families.layout import VisionInput
from loadstone.chat.families.protocol import Family
from loadstone.chat.modalities import IMAGE

_NAMES = ("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "smolvlm", "llava", "tarsier2", "tarsier")


def stored_description(family: Family) -> dict[str, Any]:
    if family.name not in _NAMES:
        return family.describe()
    tokens, image, settings = family.placeholders, family.input_of(IMAGE), family.settings()
    counts_frames = "num_images" in family.outputs
    traits = {
        "name": family.name,
        "tower": _tower(image),
        "video_tower": _tower(family.video or image),
        "image_token": tokens.image,
        "stock_image_token": tokens.stock_image,
        "video_token": tokens.video or tokens.image,
        "wrapper": tokens.image_wrapper,
        "other_tokens": [token for token in tokens.control if token not in tokens.image_wrapper],
        "videos": tokens.videos,
        "video_fps": family.assumed_fps,
        "pads_tiles": family.name == "smolvlm",
        "mrope": "image_grid_thw" in image.fields,
        "tokens_per_second": settings.pop("tokens_per_second", None),
        "splits_video": family.name == "qwen3-vl",
        "counts_frames": counts_frames,
        "tarsier_model": counts_frames and family.training_side == "left",
        "double_frames": family.default_options.get("double_frames", False),
        "pixel_budget": family.default_options.get("pixel_budget", 0),
    }
    if "fixed" in settings:
        settings["fixed"] |= {"tower": _tower(image)}
    return {"traits": traits, **settings}


def unhashed_settings(family: Family) -> dict[str, Any]:
    """What that release ignored, and so left out of these fingerprints. Prepared folders now record it."""
    if family.name not in _NAMES:
        return {}
    return {"do_resize": [found.resizes for found in family.inputs]}


def _tower(vision: VisionInput) -> dict[str, Any]:
    normalization, arrangement = vision.normalization, vision.arrangement
    return {
        "normalization": {
            "mean": normalization.mean,
            "std": normalization.std,
            "rescale": normalization.rescale,
        },
        "filter": vision.filter,
        "patch": arrangement.patch if "y" in arrangement.pattern else None,
        "merge": arrangement.merge,
        "temporal": arrangement.temporal,
    }


def corrected_frames(family: str) -> int:
    """The frames of a sample where that release chose them wrongly, or else 0."""
    return 16 if family.startswith("tarsier") else 0

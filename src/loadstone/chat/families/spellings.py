"""How data that was written for one model marks its media. Such rows are read for every model.

A family's file declares its own as `SPELLINGS`, and `families.all_spellings` joins them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO, Modality

Keys = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Spellings:
    tags: Mapping[Modality, tuple[str, ...]] = field(default_factory=dict)
    """Patterns for one medium's place in a text, with the tokens around it."""
    marks: tuple[str, ...] = ()
    """Patterns for tokens that go with a medium. Alone in a text, they show that one is lost."""
    inline_paths: tuple[str, ...] = ()
    """Patterns for a medium that is named within a text. The one group is its path."""
    source_keys: tuple[str, ...] = ()
    """Keys under which a part may have its source."""
    part_rules: tuple[Callable[[str, Keys], Keys], ...] = ()
    """Each takes a part's type and keys, and adds the options that those keys imply."""
    row_settings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Columns that hold an object of settings, and the processor's option for each setting."""

    def implied(self, kind: str, keys: Keys) -> Keys:
        for rule in self.part_rules:
            keys = rule(kind, keys)
        return keys


# Models that have no family here: Phi, MiniGPT-4, DeepSeek-VL, LLaVA's first sets, dots.ocr and others.
OTHER_MODELS = Spellings(
    tags={
        IMAGE: (
            r"<\|image(?:_\d{1,4})?\|>|<image_placeholder>|<Img><ImageHere></Img>|<ImageHere>",
            r"<im_start>(?:<image>|<im_patch>)+<im_end>|(?:<im_patch>)+",
            r"<\|img\|>(?:(?:<\|imgpad\|>)+<\|endofimg\|>)?",
        ),
        VIDEO: (r"<\|video(?:_\d{1,4})?\|>|<video_placeholder>|<VideoHere>",),
        AUDIO: (r"<\|audio(?:_\d{1,4})?\|>|<start_of_audio>|<audio_soft_token>|<sound>|<audio_placeholder>",),
    },
)

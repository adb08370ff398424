"""Chat models that read text alone, such as Qwen3 and SmolLM2."""

import re

from loadstone.chat.families.layout import Overrides
from loadstone.chat.families.packing import LANGUAGE_MODELS, packing_of_language_model
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained

_OTHER_MEDIA = re.compile("(?<!re)vision|visual|image|video|audio|text_config|thinker")


def load(model: Pretrained, overrides: Overrides) -> Family:
    # A model that also sees may be given text alone, but its positions are then not known to be plain.
    packing = packing_of_language_model(model.config.text("model_type"))
    return Family(name="text", placeholders=MediaTokens(), packing=packing)


def _reads_text_alone(model: Pretrained, has_family: bool) -> bool:
    has_media = has_family or model.image or model.video or model.processor
    keys = (key for key, value in model.config.values.items() if value is not None)
    return bool(model.config.text("model_type")) and not has_media and not any(map(_OTHER_MEDIA.search, keys))


FAMILIES = [
    Registration(
        "text",
        load,
        (),
        other_names=("text-only",),
        also_packs=tuple(LANGUAGE_MODELS),
        claims=_reads_text_alone,
        models="Chat models that read text alone, such as Qwen3 and SmolLM2",
        takes=(),
    )
]

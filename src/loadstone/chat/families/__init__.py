"""What differs between models. `protocol` says what a family is, and `native` has one file for each.

This module tells a model's family, and loads it. Nothing outside this package names one.
"""

import re
from dataclasses import replace
from functools import cache

from loadstone.chat.families import native
from loadstone.chat.families.layout import Overrides
from loadstone.chat.families.packing import packing_for
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.families.settings import check_unread, watched
from loadstone.chat.families.spellings import OTHER_MODELS, Spellings
from loadstone.chat.modalities import MODALITIES
from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import MissingFileError, UsageError

BRIDGE = "transformers"
"""The name under which a model's own processor stands in for a family."""
_CLASS_KEYS = "image_processor_type", "video_processor_type", "feature_extractor_type"
_CLASS_ENDING = re.compile("((Image|Video|Vision)?Processor|(Audio)?FeatureExtractor)(Fast|Pil)?$")


@cache
def registrations() -> dict[str, Registration]:
    return {found.name: found for module in native.modules() for found in getattr(module, "FAMILIES", ())}


@cache
def all_spellings() -> Spellings:
    each = [*(module.SPELLINGS for module in native.modules() if hasattr(module, "SPELLINGS")), OTHER_MODELS]
    return Spellings(
        tags={m: tuple(tag for own in each for tag in own.tags.get(m, ())) for m in MODALITIES.values()},
        marks=tuple(mark for own in each for mark in own.marks),
        inline_paths=tuple(pattern for own in each for pattern in own.inline_paths),
        source_keys=tuple(key for own in each for key in own.source_keys),
        part_rules=tuple(rule for own in each for rule in own.part_rules),
        row_settings={column: names for own in each for column, names in own.row_settings.items()},
    )


def known_families() -> str:
    return f"The known families are {', '.join(registrations())}."


def find_family(model: Pretrained, name: str | None) -> Registration | None:
    """The family of that name, or else the model's own. None stands for the bridge."""
    if name is None:
        return _detect(model)
    found = _called(str(name))
    if found is None and name != BRIDGE:
        raise UsageError(f"There is no family {name!r}. {known_families()}")
    return found


def load_family(model: Pretrained, found: Registration, overrides: Overrides, *, detected: bool) -> Family:
    """A `detected` family must find its settings. One that the caller named may use its defaults."""
    for option, value in overrides.describe().items():
        if value is not None and option not in (*found.overrides, "control_tokens"):
            owners = [name for name, other in registrations().items() if option in other.overrides]
            raise UsageError(
                f"{option} is an option of {', '.join(owners)}, not of {found.name}. Leave it out."
            )
    reading = watched(model)
    family = found.load(reading, overrides)
    if detected and family.image and not model.image:
        raise MissingFileError(
            f"{model.name}: there are no image settings. Copy preprocessor_config.json from the base model, "
            f"or pass family={found.name!r} to use that family's defaults."
        )
    check_unread(reading, found.name)
    packed_types = (*found.model_types, *found.also_packs)
    return replace(family, packing=packing_for(model, family.packing, packed_types))


def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _names(found: Registration) -> set[str]:
    return set(map(_bare, (found.name, *found.model_types, *found.other_names)))


def _called(name: str) -> Registration | None:
    """Match a family's name, a model type and the stem of a processor class alike."""
    return next((found for found in registrations().values() if _bare(name) in _names(found)), None)


def _detect(model: Pretrained) -> Registration | None:
    kind = model.config.text("model_type") or model.processor_class.removesuffix("Processor")
    found = _called(kind)
    claims = (own for own in registrations().values() if own.claims and own.claims(model, found is not None))
    if claimed := next(claims, None):
        found = claimed
    elif not kind:
        raise MissingFileError(
            f"{model.name}: there is no config.json that names a model type. Check the folder, or pass "
            f"family=. {known_families()}"
        )
    elif found and found.declines and found.declines(model):
        found = None
    stems = {*_names(found), *map(_bare, found.processors)} if found else {_bare(kind)}
    _refuse_own_code(model, found, tuple(stems) if not found or found.is_published_with_code else ())
    if found and (model.image or model.video) and not _processor_stems(model) <= stems:
        return None
    return found


def _processor_stems(model: Pretrained) -> set[str]:
    """Of the classes that the files name, such as "qwen2vl" for Qwen2VLImageProcessorFast."""
    sections = model.image, model.video, model.processor.section("feature_extractor")
    classes = model.processor_class, *(section.text(key) for section in sections for key in _CLASS_KEYS)
    return {_bare(_CLASS_ENDING.sub("", name)) for name in classes if name}


def _refuse_own_code(model: Pretrained, found: Registration | None, originals: tuple[str, ...]) -> None:
    """A class that is named after one of `originals` is the one that transformers and the family copy."""
    for section in (model.processor, model.image, model.video, model.config, model.tokenizer):
        named = section.get("auto_map")
        for role, target in named.items() if isinstance(named, dict) else ():
            if _CLASS_ENDING.search(role) and not _bare(str(target).rpartition(".")[2]).startswith(originals):
                raise UsageError(
                    f"{section.where}: auto_map names {target!r:.80} as the processor. That is code in the "
                    "repository, which is never run. If the stock processor gives the same inputs, pass "
                    f"family={found.name if found else BRIDGE!r}."
                )

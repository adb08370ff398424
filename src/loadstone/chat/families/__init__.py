"""What differs between models. `protocol` says what a family is, and `native` has one file for each.

This module tells a model's family, and loads it. Nothing outside this package names one.
"""

import re
from dataclasses import replace
from functools import cache

from loadstone.chat.families import native
from loadstone.chat.families.packing import packing_for
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.families.settings import check_unread, watched
from loadstone.chat.families.spellings import OTHER_MODELS, Spellings
from loadstone.chat.families.values import Overrides
from loadstone.chat.modalities import MODALITIES
from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import MissingFileError, UsageError

BRIDGE = "transformers"
"""The name under which a model's own processor stands in for a family."""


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


def _called(name: str) -> Registration | None:
    """Match a family's name, a model type and the stem of a processor class alike."""

    def bare(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    for found in registrations().values():
        if bare(name) in map(bare, (found.name, *found.model_types, *found.other_names)):
            return found
    return None


def _detect(model: Pretrained) -> Registration | None:
    kind = model.config.text("model_type") or model.processor_class.removesuffix("Processor")
    found = _called(kind)
    for other in registrations().values():
        if other.claims and other.claims(model, found is not None):
            return other
    if not kind:
        raise MissingFileError(
            f"{model.name}: there is no config.json that names a model type. Check the folder, or pass "
            f"family=. {known_families()}"
        )
    return None if found and found.declines and found.declines(model) else found

"""A processor's fingerprint, which prepared folders and loader states store.

It hashes a description whose keys and values are a stored format. They stay as they are when a class or a
field is renamed. A new setting enters the description only where it differs from the behaviour without it.
"""

import hashlib
import json
from typing import Any

from loadstone.chat.model.vocabulary import Vocabulary

_VERSION = 1
"""Raise this when a change gives other ids, labels or pixels, so that stored samples are refused."""


def fingerprint_of(
    family: dict[str, Any],
    options: dict[str, Any],
    fast_jpeg: bool,
    vocabulary: Vocabulary,
    templates: list[str],
) -> str:
    """`family` and `options` are the results of their `describe` methods."""
    description = [
        _VERSION,
        family,
        options,
        fast_jpeg,
        vocabulary.described_names,
        *templates,
        *vocabulary.allowed,
    ]
    text = json.dumps(description, sort_keys=True, default=_template_variable)
    return hashlib.sha256(f"{text}{vocabulary.digest}".encode()).hexdigest()


def _template_variable(value: object) -> object:
    """Only the caller's template variables may hold what JSON does not."""
    return getattr(value, "__dict__", str(value))

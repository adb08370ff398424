"""Put the parts of a processor together from a model's files, and check that they fit each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.arguments import flag, whole_number
from loadstone.chat.batching.collation import Batcher
from loadstone.chat.bridge.discovery import open_bridge
from loadstone.chat.families import BRIDGE, find_family, load_family
from loadstone.chat.families.layout import Overrides
from loadstone.chat.families.protocol import Family
from loadstone.chat.families.released import stored_description
from loadstone.chat.fingerprint import fingerprint_of
from loadstone.chat.model.pretrained import Pretrained
from loadstone.chat.model.saved_options import take_saved_options
from loadstone.chat.options import CallOptions, Options
from loadstone.chat.text.from_folder import open_prompter
from loadstone.chat.text.prompt import Prompter
from loadstone.chat.text.tokenizer import Tokenizer
from loadstone.errors import MismatchError, UsageError, warn


@dataclass(frozen=True)
class Components:
    model: Pretrained
    is_family_named: bool
    overrides: Overrides
    family: Family
    prompter: Prompter
    batcher: Batcher

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.renderer.tokenizer

    def fingerprint(self, options: Options, fast_jpeg: bool) -> str:
        vocabulary, templates = self.tokenizer.vocabulary, [each.source for each in self.prompter.templates]
        family = stored_description(self.family)
        return fingerprint_of(family, options.describe(), fast_jpeg, vocabulary, templates)


def with_saved(
    model: Pretrained, given: Mapping[str, Any]
) -> tuple[Pretrained, dict[str, Any], dict[str, Any]]:
    """The model, its saved options that a call can change, and `given` with saved values in place of None."""
    kept = (*CallOptions.__annotations__, *given)
    if given["family"] is not None:  # Another family reads the settings that were written for transformers.
        found = find_family(model, given["family"])
        own = ("control_tokens", *(found.overrides if found else ()))
        kept = tuple(name for name in kept if name in own or name not in vars(Overrides()))
    model, saved = take_saved_options(model, kept)
    others = {name: saved.pop(name) for name in given if name in saved}
    return model, saved, others | {name: value for name, value in given.items() if value is not None}


def assemble(
    model: Pretrained,
    family_name: str | None,
    chat_template: str | os.PathLike[str] | None,
    overrides: Overrides,
) -> Components:
    overrides = _checked(overrides)
    found = find_family(model, family_name)
    family: Family
    if found is None:
        family, prompter = open_bridge(model, overrides, chat_template)
    else:
        family = load_family(model, found, overrides, detected=family_name is None)
        prompter = open_prompter(model, family.placeholders, chat_template, overrides.control_tokens)
    if found is None and family_name is None:
        warn(
            f"{model.name} has no native family, so its media go through its transformers processor, "
            f"which is slower. Pass family={BRIDGE!r} to choose that without this warning."
        )
    tokenizer = prompter.renderer.tokenizer
    ids = {token: tokenizer.id_of(token) or 0 for token in family.placeholders.needed}
    if family.image and overrides.image_token is None:
        _check_token(model, "image", family.image.token, ids, "Pass the right one as image_token.")
    if family.audio:
        _check_token(model, "audio", family.audio.token, ids, "Use the tokenizer that belongs to it.")
    pad_id = int(0 in ids.values()) if tokenizer.pad_id is None else tokenizer.pad_id
    return Components(
        model, family_name is not None, overrides, family, prompter, Batcher(family, ids, pad_id)
    )


def _check_token(model: Pretrained, kind: str, token: str, ids: Mapping[str, int], advice: str) -> None:
    config = model.config
    older = config.integer(f"{kind}_token_index", None, least=0)
    expected = config.integer(f"{kind}_token_id", older, least=0)
    if expected not in (None, ids[token]):
        what = "images" if kind == "image" else kind
        raise MismatchError(
            f"{model.name}: the model takes {what} at token {expected}, but {token} has the id "
            f"{ids[token]}. {advice}"
        )


def _checked(given: Overrides) -> Overrides:
    if given.image_token is not None and not isinstance(given.image_token, str):
        raise UsageError(f"image_token must be the text of a token, not {given.image_token!r}.")
    patch, merge, temporal = (
        None if getattr(given, name) is None else whole_number(name, getattr(given, name))
        for name in ("patch_size", "merge_size", "temporal_patch_size")
    )
    split = None if given.split_images is None else flag("split_images", given.split_images)
    tokens = given.control_tokens
    if not isinstance(tokens, list | tuple | set) or not all(isinstance(token, str) for token in tokens):
        raise UsageError(f"control_tokens must be a list of the texts of tokens, not {tokens!r:.80}.")
    return Overrides(given.image_token, patch, merge, temporal, split, sorted(set(tokens)))

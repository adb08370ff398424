"""The options that `save_pretrained` stores, under the key "loadstone" of tokenizer_config.json.

That file goes wherever the model goes, and transformers keeps keys that it does not know. The record also
lists the settings that were edited so that transformers follows the options. Opening the folder undoes those
edits and applies the options again, which gives the same processor, with the same fingerprint.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import msgspec

from loadstone.chat.model.pretrained import Pretrained, Settings
from loadstone.errors import FormatError, warn

_KEY = "loadstone"
_VERSION = 1


class _Edit(msgspec.Struct, forbid_unknown_fields=True):
    options: list[str]
    """Those that the setting stands for."""
    section: Literal["processor", "image", "video", "tokenizer", "template"]
    key: str
    original: Any
    saved_hash: str


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    options: dict[str, Any]
    edits: list[_Edit]
    config: dict[str, Any]
    """For a folder without config.json. Writing that file would make an adapter's folder pass for a model."""


def with_saved_options(
    model: Pretrained, options: dict[str, Any], edits: Mapping[str, Settings]
) -> Pretrained:
    """`model` with its record, and with the `edits` that stand for each option. A later edit wins."""
    edited, owners = model, dict[tuple[Any, str], list[str]]()
    for option, settings in edits.items():
        edited = edited.edited(settings)
        for section, values in settings.items():
            for key in values:
                owners.setdefault((section, key), []).append(option)
    made = [
        _Edit(names, section, key, original, _hash(saved))
        for (section, key), names in owners.items()
        if (original := model.values_of(section).get(key)) != (saved := edited.values_of(section).get(key))
    ]
    config = {key: value for key, value in model.config.values.items() if not key.startswith("_")}
    return edited.edited({"tokenizer": {_KEY: msgspec.to_builtins(_Record(_VERSION, options, made, config))}})


def take_saved_options(model: Pretrained, only: tuple[str, ...]) -> tuple[Pretrained, dict[str, Any]]:
    """The model as it was before it was saved, and its options. Those outside `only` stay in the files."""
    stored = model.tokenizer.section(_KEY)
    if not stored:
        return model, {}
    if stored.get("version") != _VERSION:
        raise FormatError(
            f"{stored.where}: these options are of version {stored.get('version')!r:.20}. Upgrade loadstone."
        )
    record: _Record = model.tokenizer.read(_KEY, _Record, "the options that save_pretrained writes")
    overruled = set[str]()
    for edit in record.edits:
        value = model.values_of(edit.section).get(edit.key)
        if value is not None and _hash(value) != edit.saved_hash:
            overruled.update(edit.options)
            warn(
                f"{model.name}: the {edit.section} setting {edit.key!r} was changed after the processor was "
                f"saved, so the files are followed in place of the saved {', '.join(edit.options)}."
            )
    options = {
        name: value for name, value in record.options.items() if name not in overruled and name in only
    }
    undone: dict[str, dict[str, Any]] = {
        "tokenizer": {_KEY: None},
        "config": {} if model.config else record.config,
    }
    for edit in record.edits:
        if all(name in options for name in edit.options):
            undone.setdefault(edit.section, {})[edit.key] = edit.original
    return replace(model.edited(undone), is_saved=True), options


def _hash(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]

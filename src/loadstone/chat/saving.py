"""Write a processor's files so that loadstone and transformers both give the inputs that it gives."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from loadstone.chat.assembly import Components
from loadstone.chat.families import find_family
from loadstone.chat.families.layout import Bounds, MediumShape, Overrides
from loadstone.chat.families.protocol import Family
from loadstone.chat.modalities import VIDEO
from loadstone.chat.model.files import NAMED_TEMPLATES, PROCESSOR_FILES
from loadstone.chat.model.pretrained import (
    DEFAULT_TEMPLATE,
    TOKEN_GROUPS,
    TOOL_TEMPLATE,
    Pretrained,
    Settings,
)
from loadstone.chat.model.saved_options import with_saved_options
from loadstone.chat.options import Options
from loadstone.chat.text.template import NOW
from loadstone.errors import LoadstoneError, UsageError, file_error, warn
from loadstone.io.atomic import atomic_files
from loadstone.io.urls import scheme_of

_BOUNDS = ("max_pixels", "min_pixels")
_ONLY_IN_LOADSTONE = ("crop", "pad", "stretch", "pixel_budget", "double_frames", "fast_jpeg", "overflow")
_COPIED = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")
_SIDES = (600, 900, 2160, 3840, 1333, 449, 224, 131, 60, 33)
_FRAME_COUNTS = (2, 7, 16, 64)


def save_processor(parts: Components, options: Options, fast_jpeg: bool, given: object) -> None:
    if not isinstance(given, str | os.PathLike) or scheme_of(os.fspath(given)):
        raise UsageError("A processor is saved on a disk. Give the path of a folder, and copy that.")
    folder = Path(given).expanduser()
    defaults = (
        Options(**parts.family.default_options).describe() | Overrides().describe() | {"fast_jpeg": False}
    )
    values = options.describe() | parts.overrides.describe() | {"fast_jpeg": fast_jpeg}
    chosen = {name: value for name, value in values.items() if value != defaults[name]}
    for name, value in (options.template_variables or {}).items():
        if not _survives_json(value):
            warn(f"The template variable {name!r} is saved changed. Give it text keys and finite numbers.")
    chosen = json.loads(json.dumps(chosen, default=_as_json))
    model = _with_templates_in_use(parts)
    edits = _edits(model, parts.family, chosen)
    named = {"family": parts.family.name} if parts.is_family_named else {}
    _write(_files(with_saved_options(model, named | chosen, edits), parts), folder)
    if lost := list(_unexpressed(model, parts, chosen, edits)):
        warn(
            f"The saved files cannot tell transformers, vLLM or SGLang of your {'; '.join(lost)}. They will "
            "give the model other inputs than it is trained on. loadstone.Processor reopens the folder with "
            "every option, so use it to prepare the inputs, or train without these."
        )


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


def _survives_json(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _survives_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_survives_json, value))
    return not isinstance(value, float) or math.isfinite(value)


def _with_templates_in_use(parts: Components) -> Pretrained:
    in_use = dict(zip((DEFAULT_TEMPLATE, TOOL_TEMPLATE), parts.prompter.templates, strict=False))
    return parts.model.edited(
        {"template": {TOOL_TEMPLATE: None} | {n: own.source for n, own in in_use.items()}}
    )


def _edits(model: Pretrained, family: Family, chosen: Mapping[str, Any]) -> dict[str, Settings]:
    """For each option that the files can express, or come near to, the settings that do."""
    edits = {name: settings for name, settings in family.override_settings().items() if name in chosen}
    bounds = Bounds(chosen.get("min_pixels"), chosen.get("max_pixels"))
    edits |= {name: family.bounds_settings(bounds) for name in _BOUNDS if name in chosen}
    templates, tokens = model.templates, family.placeholders
    if "image_token" in edits:
        templates = {name: text.replace(tokens.stock_image, tokens.image) for name, text in templates.items()}
        groups = {key: own for key in TOKEN_GROUPS if isinstance(own := model.tokenizer.get(key), dict)}
        named = {"image_token": tokens.image}
        listed = {key: own | named for key, own in groups.items() if "image_token" in own}
        edits["image_token"] = {"tokenizer": {**named, **listed}, "template": templates}
    if variables := chosen.get("template_variables"):
        start = "".join(_default_of(name, value) for name, value in variables.items() if name.isidentifier())
        edits["template_variables"] = {"template": {name: start + text for name, text in templates.items()}}
    return edits


def _default_of(name: str, value: Any) -> str:
    """Python's literals are Jinja's too. The line break after a tag is no part of the output."""
    setting = f"{{% set {name} = {value!r} %}}"
    if name.endswith("_token"):  # transformers always passes its own.
        return f"{setting}\n"
    return f"{{% if {name} is undefined or {name} is none %}}{setting}{{% endif %}}\n"


def _unexpressed(
    model: Pretrained, parts: Components, chosen: Mapping[str, Any], edits: Mapping[str, Settings]
) -> Iterator[str]:
    """The options that transformers will not follow.

    A native family reads settings as transformers does. So the edited files are read again without the
    option, and media of many sizes are laid out both ways.
    """
    yield from (name for name in _ONLY_IN_LOADSTONE if name in chosen)
    if NOW in chosen.get("template_variables", ()) and parts.prompter.prints_date:
        yield f"template_variables[{NOW!r}]"
    bounds = Bounds(chosen.get("min_pixels"), chosen.get("max_pixels"))
    groups = [[name] for name in chosen if name in vars(parts.overrides) and name != "control_tokens"]
    for names in filter(None, [*groups, [name for name in _BOUNDS if name in chosen]]):
        name, found = names[0], find_family(model, parts.family.name)
        if found is None:
            yield " and ".join(names)
            continue
        overrides = parts.overrides if name in _BOUNDS else replace(parts.overrides, **{name: None})  # type: ignore[arg-type]
        try:
            served = found.load(model.edited(edits.get(name, {})), overrides)
        except LoadstoneError:
            yield " and ".join(names)
            continue
        for medium in _sample_media(parts.family):
            asked = replace(medium, bounds=bounds) if name in _BOUNDS else medium
            if _outcome(parts.family, asked) != _outcome(served, medium):
                kind, (width, height) = "videos" if medium.times else "images", medium.size
                yield f"{' and '.join(names)} (for {kind} such as one of {width}x{height})"
                break


def _sample_media(family: Family) -> Iterator[MediumShape]:
    if family.image:
        yield from map(MediumShape, product(_SIDES, _SIDES))
    if VIDEO in family.vision and family.placeholders.videos:
        for size, frames in product(product(_SIDES[::2], _SIDES[1::2]), _FRAME_COUNTS):
            yield MediumShape(size, times=range(frames), duration=frames, fps=1, seconds=frames)


def _outcome(family: Family, medium: MediumShape) -> object:
    try:
        return next(family.lay_out_all([medium])), family.input_of(medium.modality).arrangement
    except LoadstoneError as error:
        return type(error)


def _files(model: Pretrained, parts: Components) -> dict[str, bytes]:
    """config.json stays behind, because the model saves its own."""
    files = {}
    if all(model.files[name].exists() for name in _COPIED if name in model.files):
        try:
            files = {name: model.files[name].read_bytes() for name in _COPIED if name in model.files}
        except OSError as error:
            raise file_error(error.filename, error) from error
    else:  # The processor came from a checkpoint that the trainer has deleted since.
        files["tokenizer.json"] = parts.tokenizer.vocabulary.to_json()
    for name, text in model.templates.items():
        own = (
            "chat_template.jinja"
            if name == DEFAULT_TEMPLATE
            else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja"
        )
        files[own] = text.encode()
    for stem, document in model.documents.items():
        values = dict(document.values)
        if [values.get("chat_template")] != list(model.templates.values()):
            values.pop("chat_template", None)
        if values and stem != "config":
            files[f"{stem}.json"] = json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n"
    return files


def _write(files: Mapping[str, bytes], folder: Path) -> None:
    with atomic_files() as create:
        for name, content in files.items():
            with create(folder / name) as file:
                file.write(content)
    # What another processor has left would be read in place of these files, or beside them.
    left = {*(folder / name for name in PROCESSOR_FILES), *folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
    for path in left - {folder / name for name in files}:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise file_error(path, error, doing="delete") from error

"""Read a model's settings, wherever a version of transformers has put them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec

from loadstone.arguments import flag
from loadstone.chat.model.files import NAMED_TEMPLATES, HubOptions, locate_files
from loadstone.errors import FormatError, UsageError
from loadstone.io.text import parse_json, read_json, read_text

DEFAULT_TEMPLATE, TOOL_TEMPLATE = "default", "tool_use"
"""The names of chat templates. The second serves for conversations with tools."""
TOKEN_GROUPS = ("model_specific_special_tokens", "extra_special_tokens")
"""The tokenizer settings that name further tokens."""
_JSON_OBJECT = re.compile(r'\s*{\s*["}]')
_DOCUMENTS = {
    "config": "config",
    "processor": "processor_config",
    "image": "preprocessor_config",
    "video": "video_preprocessor_config",
    "tokenizer": "tokenizer_config",
}
"""The file of each section. transformers 5 nests the image and video settings in the processor's."""

Default = TypeVar("Default")
Settings = Mapping[str, Mapping[str, Any]]
"""Values by section and key, as in {"image": {"max_pixels": 65536}}. "template" is a section too."""


@dataclass(frozen=True)
class Section:
    """A JSON object whose values are checked as they are read. Null counts as absent."""

    where: str
    values: Mapping[str, Any]

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def read(self, key: str, kind: Any, expected: str, default: Any = None) -> Any:
        """The value as a `kind`, which is any type that msgspec checks. `expected` puts that into words."""
        try:
            return default if self.get(key) is None else msgspec.convert(self.get(key), kind)
        except msgspec.ValidationError as error:
            raise self.wrong(key, expected) from error

    def section(self, key: str) -> "Section":
        return Section(f"{self.where}: {key}", self.read(key, dict, "an object", {}))

    def text(self, key: str) -> str:
        return str(self.read(key, str, "a string", ""))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.read(key, bool, "true or false", default))

    def number(self, key: str, default: Default) -> float | Default:
        value = self.read(key, Annotated[float, msgspec.Meta(gt=0, lt=2**63)], "a number above 0")
        return default if value is None else float(value)

    def integer(self, key: str, default: Default, *, least: int = 1) -> int | Default:
        whole = Annotated[float, msgspec.Meta(ge=least, lt=2**63, multiple_of=1)]  # Files hold 50176.0 too.
        value = self.read(key, whole, f"a whole number of at least {least}")
        return default if value is None else int(self.get(key))

    def wrong(self, key: str, expected: str) -> FormatError:
        return FormatError(f"{self.where}: {key} is {self.get(key)!r:.80}, not {expected}. Fix the file.")


@dataclass(frozen=True)
class Pretrained:
    """The settings in a model's folder. A section is empty where its file is missing."""

    name: str
    folder: Path
    files: Mapping[str, Path]
    """By name. An adapter's may lie with its base model."""
    documents: Mapping[str, Section]
    """The JSON files of settings, by stem."""
    templates: Mapping[str, str]
    """The chat templates by name."""
    config: Section
    processor: Section
    image: Section
    video: Section
    """The image settings, where the folder has none for video."""
    tokenizer: Section
    is_saved: bool = False
    """Whether `save_pretrained` wrote the folder. Its templates then win over one that the family brings."""

    def values_of(self, section: str) -> Mapping[str, Any]:
        return self.templates if section == "template" else getattr(self, section).values

    def edited(self, changes: Settings) -> "Pretrained":
        """The model with other settings, each in the file where transformers looks. None removes one."""
        documents, templates = dict(self.documents), _changed(self.templates, changes.get("template", {}))
        for section, values in changes.items():
            if section == "template" or (section == "video" and self.video is self.image):
                continue
            stem, nested = _DOCUMENTS[section], f"{section}_processor"
            if inner := documents["processor_config"].section(nested):
                stem, values = "processor_config", {nested: _changed(inner.values, values)}
            documents[stem] = replace(documents[stem], values=_changed(documents[stem].values, values))
        return replace(self, documents=documents, templates=templates, **_sections(documents))

    @property
    def vision(self) -> Section:
        return self.config.section("vision_config")

    @property
    def processor_class(self) -> str:
        sections = (self.processor, self.image, self.tokenizer)
        return next(filter(None, (section.text("processor_class") for section in sections)), "")

    @property
    def named_tokens(self) -> dict[str, str]:
        """The text of each token that the tokenizer names, such as "eos_token" and "boi_token"."""
        groups = (self.tokenizer.get(key) for key in TOKEN_GROUPS)
        named = {name: value for group in groups if isinstance(group, dict) for name, value in group.items()}
        named |= {
            name: value for name, value in self.tokenizer.values.items() if name.endswith("_token") and value
        }
        texts = {
            name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()
        }
        return {name: text for name, text in texts.items() if text and isinstance(text, str)}

    def token(self, role: str) -> str:
        """The text of a named token, or "" if the tokenizer names none."""
        return self.named_tokens.get(role, "")

    def section(self, stem: str) -> Section:
        """One of the model's JSON files."""
        return _read_section(self.folder, self.files, stem)

    def chat_template(self) -> str:
        """The default one."""
        if template := self.templates.get(DEFAULT_TEMPLATE):
            return template
        raise FormatError(f"{self.name}: the model has no chat template. Pass one as chat_template=.")


def open_pretrained(
    name_or_folder: str | os.PathLike[str],
    revision: str | None = None,
    *,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str = "",
    local_files_only: bool = False,
) -> Pretrained:
    if not isinstance(name_or_folder, str | os.PathLike):
        raise UsageError(f"A model is named by a folder or a hub name, not by {name_or_folder!r:.80}.")
    if not isinstance(token, str | bool | None):
        raise UsageError(
            "token must be the text of an access token, True for the saved one, or False for none."
        )
    for option, path in (("cache_dir", cache_dir), ("subfolder", subfolder)):
        if not isinstance(path, str | os.PathLike | None):
            raise UsageError(f"{option} must be a path, not {path!r:.80}.")
    options = HubOptions(
        revision=revision,
        token=token,
        cache_dir=cache_dir,
        subfolder=os.fspath(subfolder or ""),
        local_files_only=flag("local_files_only", local_files_only),
    )
    folder, files = locate_files(name_or_folder, options)
    stems = (*_DOCUMENTS.values(), "special_tokens_map")
    documents = {stem: _read_section(folder, files, stem) for stem in stems}
    templates = _find_templates(folder, files, documents)
    return Pretrained(os.fspath(name_or_folder), folder, files, documents, templates, **_sections(documents))


def _sections(documents: Mapping[str, Section]) -> dict[str, Any]:
    found = {section: documents[stem] for section, stem in _DOCUMENTS.items()}
    image, video = (
        found["processor"].section(f"{kind}_processor") or found[kind] for kind in ("image", "video")
    )
    tokenizer = {**documents["special_tokens_map"].values, **found["tokenizer"].values}
    return found | {
        "image": image,
        "video": video or image,
        "tokenizer": replace(found["tokenizer"], values=tokenizer),
    }


def _changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in {**values, **changes}.items() if value is not None or key not in changes
    }


def _find_templates(
    folder: Path, files: Mapping[str, Path], documents: Mapping[str, Section]
) -> dict[str, str]:
    """By name, as transformers would choose them. The tokenizer's come last: they may lack images."""
    named = {
        PurePosixPath(name).stem: read_text(path)
        for name, path in files.items()
        if name.startswith(f"{NAMED_TEMPLATES}/")
    }
    own = _templates_in(documents["processor_config"]) or _templates_in(
        _read_section(folder, files, "chat_template")
    )
    if not own and "chat_template.jinja" in files:
        own = {DEFAULT_TEMPLATE: read_text(files["chat_template.jinja"])}
    return (own or _templates_in(documents["tokenizer_config"])) | named


def read_templates(path: Path) -> dict[str, str]:
    """The templates in a file of Jinja text, or in JSON such as chat_template.json."""
    text = read_text(path)
    if not _JSON_OBJECT.match(text):
        return {DEFAULT_TEMPLATE: text}
    if templates := _templates_in(_section_of(path, parse_json(text, path))):
        return templates
    raise FormatError(f"{path}: this JSON has no chat_template. Give a file that has, or one of Jinja text.")


def _read_section(folder: Path, files: Mapping[str, Path], stem: str) -> Section:
    path = files.get(f"{stem}.json")
    return _section_of(path, read_json(path)) if path else Section(str(folder / f"{stem}.json"), {})


def _section_of(path: Path, values: Any) -> Section:
    if not isinstance(values, dict):
        raise FormatError(f"{path}: it holds a {type(values).__name__}, not a JSON object. Restore the file.")
    return Section(str(path), values)


def _templates_in(section: Section) -> dict[str, str]:
    found = section.get("chat_template")
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    named = found if isinstance(found, dict) else {DEFAULT_TEMPLATE: found}
    if not all(isinstance(text, str | None) for text in named.values()):
        raise section.wrong("chat_template", "a string")
    return {str(name): text for name, text in named.items() if text}

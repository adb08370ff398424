"""Find a model's files: in a folder, on the hub, or with the base model of an adapter."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

from loadstone.errors import DownloadError, FormatError, MissingFileError, UsageError, file_error, warn
from loadstone.extras import require
from loadstone.io.text import read_json

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
MODEL_FILES = ("config.json", "generation_config.json")
"""Those that the model saves, and not its processor."""
_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATES = ("chat_template.json", "chat_template.jinja")
NAMED_TEMPLATES = "additional_chat_templates"
"""The folder of all templates but the default."""
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_SLOW_TOKENIZER = ("vocab.json", "merges.txt", "added_tokens.json")
_GROUPS = (MODEL_FILES, _SETTINGS, _TEMPLATES, (*_TOKENIZER, *_SLOW_TOKENIZER))
"""The files of a group belong together, so an adapter has either its own or its base model's."""
PROCESSOR_FILES = (*_SETTINGS, *_TEMPLATES, *_TOKENIZER, *_SLOW_TOKENIZER)
_ADAPTER = "adapter_config.json"


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    subfolder: str = ""
    local_files_only: bool = False


def locate_files(
    name: str | os.PathLike[str], options: HubOptions, adapters: tuple[Path, ...] = ()
) -> tuple[Path, dict[str, Path]]:
    """The model's folder, and each of its files by name. `adapters` are the folders that led here."""
    folder = _folder_of(name, options).absolute()
    try:
        present = set(os.listdir(folder))
    except OSError as error:
        raise file_error(folder, error) from error
    files = {name: folder / name for group in _GROUPS for name in group if name in present}
    if NAMED_TEMPLATES in present:
        files |= {
            f"{NAMED_TEMPLATES}/{p.name}": p for p in sorted((folder / NAMED_TEMPLATES).glob("*.jinja"))
        }
    if "config.json" in files or _ADAPTER not in present:
        return folder, files
    try:
        base = _files_of_base(folder, options, adapters)
    except (DownloadError, MissingFileError, FormatError) as error:
        if "tokenizer.json" not in files or files.keys().isdisjoint(_SETTINGS):
            raise type(error)(f"{folder} holds an adapter, and its base model is needed. {error}") from error
        warn(f"{folder} holds an adapter, and the model's type is guessed without its base model. {error}")
        return folder, files
    if files.keys().isdisjoint(_TEMPLATES):
        files = {name: path for name, path in base.items() if name.startswith(NAMED_TEMPLATES)} | files
    for group in _GROUPS:
        if group is MODEL_FILES or files.keys().isdisjoint(group):
            files |= {name: base[name] for name in group if name in base}
    return folder, files


def _files_of_base(folder: Path, options: HubOptions, adapters: tuple[Path, ...]) -> dict[str, Path]:
    """PEFT looks for the base model from the working directory, or on the hub."""
    path = folder / _ADAPTER
    adapter = read_json(path)
    base = adapter.get("base_model_name_or_path") if isinstance(adapter, dict) else None
    if not base or not isinstance(base, str) or folder.resolve() in adapters:
        raise FormatError(f"{path}: base_model_name_or_path names no model. Open the base model itself.")
    options = replace(options, revision=adapter.get("revision"), subfolder="")
    return locate_files(base, options, (*adapters, folder.resolve()))[1]


def _folder_of(given: str | os.PathLike[str], options: HubOptions) -> Path:
    name = os.fspath(given)
    folder = Path(name).expanduser()
    if os.path.isfile(folder):
        raise UsageError(f"{name}: this is a file. Give the folder that holds the model's config.json.")
    if not os.path.isdir(folder):
        if not isinstance(given, str) or not _HUB_NAME.fullmatch(name):
            raise MissingFileError(f"{name}: no such folder. Check the path.")
        folder = _download(name, options)
    if not os.path.isdir(folder / options.subfolder):
        raise MissingFileError(f"{name}: there are no model files in {options.subfolder!r}. Check subfolder.")
    return folder / options.subfolder


def _download(name: str, options: HubOptions) -> Path:
    hub = require("huggingface_hub", "Fetching a model's settings from the hub")

    class Quiet(import_module("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        """The files are small and mostly cached, and the hub would draw its bar into logs too."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})

    download = partial(
        hub.snapshot_download,
        name,
        revision=options.revision,
        token=options.token,
        cache_dir=options.cache_dir and os.path.expanduser(options.cache_dir),
        local_files_only=options.local_files_only,
        tqdm_class=Quiet,
    )

    def fetch(*names: str) -> Path:
        return Path(download(allow_patterns=[str(PurePosixPath(options.subfolder, name)) for name in names]))

    try:
        root = fetch(
            "config.json", _ADAPTER, *_SETTINGS, *_TEMPLATES, f"{NAMED_TEMPLATES}/*.jinja", *_TOKENIZER
        )
        if not (root / options.subfolder / "tokenizer.json").exists():
            fetch(*_SLOW_TOKENIZER)
    except Exception as error:  # The classes depend on the hub's version and on its HTTP library.
        if options.local_files_only:
            raise DownloadError(
                f"{name}: there is no such folder, and the hub's cache lacks that model. "
                "Check cache_dir and revision, or leave out local_files_only."
            ) from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DownloadError(
            f"{name}: there is no such folder, and the hub did not give that model ({cause}). "
            "Check the name and the network, and for a gated model pass token= or run `hf auth login`."
        ) from error
    return root

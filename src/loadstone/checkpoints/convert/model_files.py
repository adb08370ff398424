"""The files beside a model's weights that its loader needs: configs, tokenizer, templates, subfolders."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from loadstone.checkpoints.formats.base import CHECKPOINT_NAME
from loadstone.checkpoints.formats.folders import config_in, file_inside, path_inside
from loadstone.checkpoints.formats.sharded import USUAL_WEIGHTS
from loadstone.checkpoints.saves.manifest import (
    EARLIER_FILES,
    FILES,
    MANIFEST,
    SAVE_NAME,
    SAVES,
    final_save,
    saves_in,
)
from loadstone.errors import FormatError
from loadstone.io.locations import Location
from loadstone.io.stored_formats import StoredFormat
from loadstone.io.text import decode_text, parse_json
from loadstone.masking import MASK, mask, mask_text

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PIPELINE_INDEX = "model_index.json"
MODULES = "modules.json"  # sentence-transformers lists its subfolders here
_TEMPLATES = "additional_chat_templates"
_RUN_NOTES = "loadstone.json"

_TOKENIZER = (
    r"(?:tokenizer|vocab|special_tokens_map|added_tokens)[\w.-]*\.(?:json|txt|v\d+)|merges\.txt|bpe\.codes"
    r"|dict\.txt|(?:normalizer|tekken|\w+_vocab|vocab-\w+)\.json|[^/]*\.(?:model|spm|tiktoken)"
)
_TEMPLATE = rf"chat_template[\w.-]*\.(?:json|jinja)|{_TEMPLATES}/.*\.jinja"
_PROCESSOR = r"\w*(?:processor|extractor)_config\.json"
MODEL_FILE = re.compile(
    r"(?:(?:generation|adapter|scheduler|\w*quant\w*|\w*tokenizer|sentence_\w+)_)?config\.json"
    rf"|modules\.json|config_sentence_transformers\.json|{_TOKENIZER}|{_TEMPLATE}|{_PROCESSOR}"
)
"""What belongs to one model, and must not stay beside another's weights."""
QUANTIZATION_FILE = re.compile(r"\w*quant\w*_config\.json")

_LICENCE = re.compile(r"(?:LICEN[CS]E|NOTICE)(?:\.\w+)?")
_ANY_CONFIG = re.compile(r"[\w-]*config[\w-]*\.json")
_OF_TRAINING = re.compile(r"train|fsdp|deepspeed|^ds_|zero|accelerate|wandb|^run|sweep|optim")
_CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)
_USUAL_NAMES = (
    *(CONFIG, ADAPTER_CONFIG, MODULES, "generation_config.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "hf_quant_config.json"),
)
# What the Trainer calls the subfolder that DeepSpeed or FSDP writes. The config lies above it.
_TRAINERS_SUBFOLDER = re.compile(r"global_step\d+|pytorch_model_fsdp_\d+")
_ORIGINS = ("_name_or_path", "name_or_path")  # where a model was loaded from, which no loader reads
_MAX_DEPTH = 2
_NOTES_FORMAT = StoredFormat(
    "loadstone-model-files", 1, "this does not describe a run's model. Restore the file.", "Restore the file."
)


class RunNotes(msgspec.Struct):
    """What the job knew of the model, beside its config."""

    saved_as: str | None = None
    """The name that `Run.save` was given the model under. A trainer's files are for all that it saves."""
    prefix: str = ""
    """What stands before the model's keys in the saved module."""
    adapter: str | None = None
    trained: list[str] = []
    """The keys of the base model that were trained beside an adapter."""
    adapter_keys: dict[str, str] = {}
    """For other methods than LoRA: the saved key of each tensor of the adapter's file."""

    def describes(self, selected: str) -> bool:
        """Whether the weights at this path are the model's, and not a teacher's or those of one layer."""
        path = re.sub(r"^(\w+)\.rank\d+", r"\1", selected)
        return self.saved_as is None or f"{self.saved_as}.{self.prefix}".startswith(f"{path}.")


@dataclass(frozen=True)
class ModelFiles:
    contents: dict[str, bytes] = field(default_factory=dict)
    """By path under the new folder."""
    parts: dict[str, Location] = field(default_factory=dict)
    """The other weights that belong to the model, by the path that they get."""
    not_copied: tuple[str, ...] = ()
    folder: Location | None = None
    run: RunNotes = field(default_factory=RunNotes)
    is_of_a_run: bool = False

    @property
    def has_tokenizer(self) -> bool:
        """Whether a vocabulary is among the files, and not only its settings."""
        return any(re.fullmatch(_TOKENIZER, n) and not re.search("config|tokens", n) for n in self.contents)

    def parsed(self, name: str) -> dict[str, Any] | None:
        if name not in self.contents:
            return None
        where = self.folder / name if self.folder else name
        if not isinstance(value := parse_json(self.contents[name], where), dict):
            raise FormatError(f"{where}: it is not a JSON object. Fix the file or restore it.")
        return value

    def without(self, pattern: str | re.Pattern[str]) -> "ModelFiles":
        dropped = [name for name in self.contents if re.fullmatch(pattern, name)]
        kept = {name: content for name, content in self.contents.items() if name not in dropped}
        return replace(self, contents=kept, not_copied=(*self.not_copied, *dropped))

    def over(self, base: "ModelFiles") -> "ModelFiles":
        """These files, and the base's for the rest. Two tokenizers or templates are never mixed."""
        own = [*self.contents]
        if (self.parsed("tokenizer_config.json") or {}).get("chat_template"):
            own.append("chat_template.json")
        for kind in [_TEMPLATE, _PROCESSOR] + ([_TOKENIZER] if self.has_tokenizer else []):
            base = base.without(kind) if any(re.fullmatch(kind, name) for name in own) else base
        return replace(self, contents=base.contents | self.contents, folder=self.folder or base.folder)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def folder_with_config(source: Location) -> Location:
    """A run and verl keep the model's files in a subfolder, and the Trainer beside its sharded weights."""
    candidates = [source, source / "huggingface"]
    if _TRAINERS_SUBFOLDER.fullmatch(source.base_name):
        candidates.append(source.parent)
    elif (save := SAVE_NAME.fullmatch(source.base_name)) and source.parent.base_name == SAVES:
        candidates += [_files_of_save(source.parent.parent, int(save[1]), int(save[2])), source.parent.parent]
    elif (source / MANIFEST).is_file():
        files = source / FILES
        if any(name.startswith(EARLIER_FILES) for name in files.folders()) and (saves := saves_in(source)[0]):
            final = final_save(source, saves)
            files = _files_of_save(source, final[0], None if final == saves[-1] else final[1])
        candidates.insert(0, files)
    return next((each for each in candidates if any((each / c).is_file() for c in _CONFIGS)), source)


def _files_of_save(run: Location, number: int, step: int | None) -> Location:
    """A job that went on with another config has set aside the files of the saves before.

    Older runs name those folders by a step.
    """
    names = (run / FILES).folders()
    for prefix, own in ((f"{EARLIER_FILES}step-", step), (f"{EARLIER_FILES}save-", number)):
        ends = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        if later := [int(end) for end in ends if end.isdecimal() and own is not None and int(end) >= own]:
            return run / FILES / f"{prefix}{min(later)}"
    return run / FILES


def pipeline_components(folder: Location, index: Mapping[str, Any]) -> list[str]:
    """The subfolders that a diffusers pipeline names. A second ControlNet is in controlnet_1."""
    named = [name for name, entry in index.items() if isinstance(entry, list) and name.isidentifier()]
    numbered = [name for name in folder.names() if re.sub(r"_\d+$", "", name) in named]
    return [name for name in dict.fromkeys([*named, *numbered]) if not name.startswith("_")]


def weights_name(config: Mapping[str, Any] | None) -> str:
    is_diffusers = config is not None and "_diffusers_version" in config
    return "diffusion_pytorch_model.safetensors" if is_diffusers else "model.safetensors"


def run_notes(folder: Location) -> RunNotes | None:
    if not (where := folder / _RUN_NOTES).is_file():
        return None
    return _NOTES_FORMAT.checked(parse_json(where.read(), where), RunNotes, where)


def model_files(source: Location, used: Collection[Location]) -> ModelFiles:
    """Those of the checkpoint in the folder `source`, whose weights came from the files `used`."""
    folder = folder_with_config(source)
    files = files_in(folder, used)
    if _RUN_NOTES in files.not_copied and (run := run_notes(folder)):
        ours = (_RUN_NOTES, f"{run.adapter}/")
        not_copied = tuple(name for name in files.not_copied if name not in ours)
        files = replace(files, run=run, is_of_a_run=True, not_copied=not_copied)
        if run.saved_as and folder != source:  # a plain save keeps no tokenizer, so one may lie in the run
            root = source.parent.parent if source.parent.base_name == SAVES else source
            files = files.over(files_in(root, used).without(r"(adapter_)?config\.json"))
    # PEFT saves an adapter with a name of its own in a subfolder, and verl saves any there.
    inside = files.run.adapter if files.run.adapter != "default" else None
    if inside or ADAPTER_CONFIG not in files.contents:
        where = path_inside(folder, inside, folder) if inside else source / "lora_adapter"
        if (where / ADAPTER_CONFIG).is_file():
            files.contents[ADAPTER_CONFIG] = file_inside(where, ADAPTER_CONFIG, source).read()
    return files


def files_in(folder: Location, used: Collection[Location], depth: int = 0) -> ModelFiles:
    files, folders = folder.contents()
    # A web server may not list its folders.
    names = list(files) or [name for name in _USUAL_NAMES if (folder / name).is_file()]
    subfolders = [name for name in folders if not name.startswith(".")]
    if _TEMPLATES in subfolders:
        subfolders.remove(_TEMPLATES)
        names += [f"{_TEMPLATES}/{name}" for name in (folder / _TEMPLATES).files()]
    names = [name for name in names if not name.startswith(".") and folder / name not in used]
    contents = _contents(folder, names)
    parts: dict[str, Location] = {}
    not_copied = [name for name in names if name not in contents]
    adapter = usual_weights(names, adapter=True)
    if adapter and ADAPTER_CONFIG in contents:  # from_pretrained applies it to the model beside it
        parts[ADAPTER_WEIGHTS] = file_inside(folder, adapter, folder)
        not_copied.remove(adapter)
    own = ModelFiles(contents, folder=folder)
    modules = _modules(own)
    for name in dict.fromkeys([*modules, *subfolders]) if PIPELINE_INDEX not in contents else ():
        if not (depth < _MAX_DEPTH and (name in modules or _is_part(own, folder / name))):
            if not any(str(file).startswith(f"{folder / name}/") for file in used):
                not_copied.append(f"{name}/")
            continue
        inside = path_inside(folder, name, folder)
        weights = usual_weights(inside.names() or [n for n in USUAL_WEIGHTS if (inside / n).is_file()])
        inner = files_in(inside, [inside / weights] if weights else (), depth + 1)
        if weights:
            inner.parts[weights_name(inner.parsed(CONFIG))] = inside / weights
        contents |= {f"{name}/{path}": content for path, content in inner.contents.items()}
        parts |= {f"{name}/{path}": location for path, location in inner.parts.items()}
        not_copied += [f"{name}/{path}" for path in inner.not_copied]
    return ModelFiles(contents, parts, tuple(not_copied), folder)


def usual_weights(names: Collection[str], *, adapter: bool = False) -> str | None:
    return next((n for n in USUAL_WEIGHTS if n in names and n.startswith("adapter_") == adapter), None)


def _contents(folder: Location, names: list[str]) -> dict[str, bytes]:
    """The files that loaders know by name, further configs, and the files that those or the code name."""

    def read(wanted: Iterator[str]) -> dict[str, bytes]:
        return {name: _read(file_inside(folder, name, folder)) for name in wanted if name not in contents}

    contents: dict[str, bytes] = {}
    contents |= read(n for n in names if MODEL_FILE.fullmatch(n) or _LICENCE.fullmatch(n) or n in _CONFIGS)
    further = read(n for n in names if _ANY_CONFIG.fullmatch(n) and not _OF_TRAINING.search(n))
    contents |= {name: content for name, content in further.items() if _is_public(content)}
    if any(b'"auto_map"' in content for name, content in contents.items() if _ANY_CONFIG.fullmatch(name)):
        contents |= read(n for n in names if n.endswith(".py") and n != "zero_to_fp32.py")
    # A model's own config also records its training data, so it is not followed.
    naming = b"".join(
        content
        for name, content in contents.items()
        if re.fullmatch(rf"tokenizer_config\.json|{_PROCESSOR}|(tokeniz|model|process|configur)\w*\.py", name)
    )
    named = (n for n in names if any(f"{quote}{n}{quote}".encode() in naming for quote in "\"'"))
    return contents | read(n for n in named if not (CHECKPOINT_NAME.search(n) or n.endswith(".index.json")))


def _read(file: Location) -> bytes:
    """transformers reads JSON only as plain UTF-8, and an editor may have saved it otherwise."""
    content = file.read()
    is_plain = not file.base_name.endswith(".json") or json.detect_encoding(content) == "utf-8"
    return content if is_plain else decode_text(content, file).encode()


def _is_public(content: bytes) -> bool:
    """A config with a credential or a home folder in it is a job's, and not a model's."""
    try:
        value = parse_json(content, "")
    except FormatError:
        return False
    return bool(mask(value) == value)


def _modules(files: ModelFiles) -> list[str]:
    if MODULES not in files.contents:
        return []
    listed = parse_json(files.contents[MODULES], f"{files.folder}/{MODULES}")
    paths = [each.get("path") for each in listed if isinstance(each, dict)] if type(listed) is list else []
    return [path for path in paths if isinstance(path, str) and path.strip("./")]


def _is_part(model: ModelFiles, folder: Location) -> bool:
    """A further tokenizer, processor or model of another type. A checkpoint or a copy of this one is not."""
    names = [name for name in folder.names() if not name.startswith(".")]
    if not any(name in model.contents for name in ("router_config.json", CONFIG)) or ADAPTER_CONFIG in names:
        return False
    if CONFIG not in names:
        is_for_inputs = any(re.fullmatch(rf"tokenizer_config\.json|{_PROCESSOR}", name) for name in names)
        return is_for_inputs and all(map(MODEL_FILE.fullmatch, names))
    if not usual_weights(names) or any(_OF_TRAINING.search(name.replace("pretrain", "")) for name in names):
        return False
    own = model.parsed(CONFIG) or {}
    return config_in(folder).get("model_type") not in (None, own.get("model_type"))


def without_credentials(contents: Mapping[str, bytes]) -> dict[str, bytes]:
    """The configs that hold a credential, with null in its place. Old tokenizers saved their `token=`."""
    changed = {}
    for path, content in contents.items():
        config = parse_json(content, path) if _ANY_CONFIG.fullmatch(path.rpartition("/")[2]) else None
        words = {
            key: masked
            for key, value in (config.items() if isinstance(config, dict) else ())
            if isinstance(value, str) and (key in _ORIGINS or re.fullmatch(r"[\w.~+-]+|\w+://\S+", value))
            if (masked := mask_text(value)) != value
        }
        if words and config:
            changed[path] = json_bytes(config | {k: None if v == MASK else v for k, v in words.items()})
    return changed

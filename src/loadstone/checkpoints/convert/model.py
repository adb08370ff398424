"""A model on its way through a conversion: unread weights, the files beside them, and what to report."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from loadstone.checkpoints import checkpoint
from loadstone.checkpoints.checkpoint import CONVERTED_METADATA, Checkpoint
from loadstone.checkpoints.convert import model_files
from loadstone.checkpoints.convert.model_files import ADAPTER_CONFIG, CONFIG, PIPELINE_INDEX, ModelFiles
from loadstone.checkpoints.convert.shard_writer import stored_dtype
from loadstone.checkpoints.formats.folders import config_in, path_inside
from loadstone.checkpoints.formats.sharded import USUAL_WEIGHTS
from loadstone.checkpoints.reader import CheckpointReader
from loadstone.checkpoints.transforms import keys
from loadstone.checkpoints.transforms.architectures import Config
from loadstone.checkpoints.transforms.configs import without_quantization
from loadstone.checkpoints.transforms.lora.live import has_peft_keys, is_live
from loadstone.checkpoints.weights.dense_parts import dense_parts, layout_of, refuse_many_copies
from loadstone.checkpoints.weights.placeholders import refuse_valueless
from loadstone.errors import FormatError, UsageError
from loadstone.io.locations import Location
from loadstone.io.sources import Source
from loadstone.limits import MIB, Limits
from loadstone.masking import mask, masked_names
from loadstone.tensors.dtypes import DType
from loadstone.tensors.safetensors import METADATA_KEY
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor, identity

EMPTY_HEADER = {"format": "pt", "loadstone.version": "1"}  # transformers requires the format
_MAX_METADATA_BYTES = 40 * MIB  # escaped once more in the header, which may have 100 MB


@dataclass(frozen=True)
class Selection:
    """Which tensors of a source are taken, and what they are called. These are `convert`'s options."""

    select: str | None = None
    all_tensors: bool = False
    include: keys.Patterns = ()
    exclude: keys.Patterns = ()
    strip_prefix: str | None = None
    rename_keys: Mapping[str, str] | None = None
    world_size: int | None = None

    @property
    def changes_keys(self) -> bool:
        return bool(
            self.select not in (None, "model") or self.all_tensors or self.strip_prefix or self.rename_keys
        )

    @property
    def takes_whole(self) -> bool:
        return not (self.changes_keys or self.include or self.exclude)


@dataclass(frozen=True)
class Model:
    """Each step of a conversion takes one and gives another."""

    name: str
    weights: Weights
    config: Config | None = None
    """The content of config.json, as the steps so far have left it."""
    files: ModelFiles = field(default_factory=ModelFiles)
    header: Mapping[str, str] = field(default_factory=lambda: EMPTY_HEADER)
    file_name: str = "model.safetensors"
    parts: Mapping[str, "Model"] = field(default_factory=dict)
    """Further weights, by the paths of their files: a pipeline's components, or an embedding's last layer."""
    source: Location | None = None
    taken_from: Location | None = None
    """The folder whose model this is, where only its file of weights was named, and taken whole."""
    is_saved: bool = False
    """Whether the weights come from safetensors files, as `save_pretrained` writes them."""
    is_loadable: bool = False
    """Whether `from_pretrained` reads the source as it is. A trainer's config may be out of date."""
    has_master_weights: bool = False
    """Whether these are float32 copies of a model that ran in its config's dtype."""
    may_be_wrapped: bool = False
    """Whether neither the source nor the caller has said where the model's own keys start."""
    keeps_copies: bool = False
    """Whether a tied weight is written under each of its keys, as a single file has it."""
    rounding: Mapping[str, DType] = field(default_factory=dict)
    """The dtypes of the keys whose values were computed with more precision."""
    dequantized: frozenset[object] = frozenset()
    """The identities of the tensors that were quantized."""
    exact: frozenset[object] = frozenset()
    """The identities of the scales that no cast may touch."""
    selected: str | None = ""
    other_candidates: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    checked_against: str | None = None
    has_own_config: bool = False
    """Whether the config differs from the base's, and so may call for other tensors than the base has."""

    @property
    def is_adapter(self) -> bool:
        return self.file_name.startswith("adapter_")

    @property
    def dtypes(self) -> dict[str, DType]:
        """What each tensor is written in, without `dtype`. A dequantized one has none of its own."""
        return {
            key: self.rounding.get(key, tensor._element)
            for key, tensor in self.weights.items()
            if not self.dequantized or identity(tensor) not in self.dequantized
        }

    def noting(self, *notes: str) -> "Model":
        return replace(self, notes=(*self.notes, *notes))

    def without(self, dropped: Mapping[str, str]) -> "Model":
        """`dropped` gives the reason for each key."""
        kept = {key: tensor for key, tensor in self.weights.items() if key not in dropped}
        return replace(self, weights=kept, left_out={**self.left_out, **dropped})


@dataclass
class Sources:
    """Opens the models that one conversion reads, and holds them open until `stack` closes."""

    stack: ExitStack
    dequantizes: bool
    rename: Mapping[str, str] | None
    limits: Limits
    read: set[Location] = field(default_factory=set)
    """The files that the result may not replace."""
    _readers: list[CheckpointReader] = field(default_factory=list)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The checksums of whole files are compared at its end, which spares a second read of them."""
        with ExitStack() as stack:
            for reader in self._readers:
                stack.enter_context(reader.checksums_deferred())
            yield

    def open(
        self,
        source: Source,
        selection: Selection,
        *,
        with_files: bool,
        for_merge: bool = False,
        as_base: bool = False,
    ) -> Model:
        """Without `with_files`, only the config is read from beside the weights."""
        weights = source
        if for_merge and isinstance(source, Location) and source.is_folder():
            adapter = model_files.usual_weights(source.names(), adapter=True)
            weights = source / adapter if adapter else source  # and not a whole model beside it
        opened, used = self._opened(weights, selection.world_size)
        folder = (
            source if isinstance(source, Location) and source not in used and source.is_folder() else None
        )
        model = replace(
            self._selected(opened, selection, takes_adapter=with_files and not as_base), source=folder
        )
        if with_files and folder is None and isinstance(source, Location):
            # A lone file brings its neighbours only where it is of no use without them.
            is_adapter = has_peft_keys(model.weights) and (source.parent / ADAPTER_CONFIG).is_file()
            folder = source.parent if is_adapter or (as_base and source.base_name in USUAL_WEIGHTS) else None
        if folder is None:
            if isinstance(source, Location) and source.base_name in USUAL_WEIGHTS and selection.takes_whole:
                return replace(model, taken_from=source.parent)
            return model
        described = model_files.folder_with_config(folder)
        if (notes := model_files.run_notes(described)) and not notes.describes(model.selected or ""):
            return model
        if not with_files:
            return replace(model, config=config_in(described) or None)
        files = model_files.model_files(folder, used)
        self.read.update(files.folder / path for path in files.contents if files.folder)
        if selection.changes_keys:
            files = replace(files, run=msgspec.structs.replace(files.run, prefix=""))
        if files.is_of_a_run:
            model = replace(model, may_be_wrapped=False)
        config = files.parsed(CONFIG)
        config = without_quantization(config) if config and model.dequantized else config
        model = replace(model, files=files, config=config, file_name=model_files.weights_name(config))
        if opened.format == "diffusers" and not model.selected:
            return _as_pipeline(model, folder, used)
        parts = {
            path: replace(
                self._selected(self._opened(location)[0], Selection()),
                config=config_in(location.parent) or None,
            )
            for path, location in files.parts.items()
        }
        return replace(model, files=files.without(PIPELINE_INDEX), parts=parts)

    def _opened(self, source: Source, world_size: int | None = None) -> tuple[Checkpoint, set[Location]]:
        opened = self.stack.enter_context(
            checkpoint.open(source, world_size=world_size, rename=self.rename, limits=self.limits)
        )
        used = {blob.location for blob in opened._reader.container.blobs if blob.location}
        self.read |= used
        self._readers.append(opened._reader)
        return opened, used

    def _selected(self, opened: Checkpoint, selection: Selection, *, takes_adapter: bool = False) -> Model:
        reader, found, raw = opened._reader, opened._weights, selection.all_tensors
        chosen = opened.tensors if raw else found.select(selection.select)
        if takes_adapter and any("base_model.model." in key for key in chosen) and is_live(chosen):
            # The frozen base is not written, however it is quantized.
            real = found.quantized.dequantized(chosen, casts=self.dequantizes, keeps_unknown=True)
        else:
            real = found.dequantized(chosen, casts=self.dequantizes, raw=raw)
        wanted = keys.kept_keys(real.weights, selection.include, selection.exclude)
        named: Mapping[str, Any] = {key: real.weights[key] for key in wanted}
        excluded = [key for key in real.weights if key not in named]
        named = keys.renamed(keys.stripped(named, selection.strip_prefix), selection.rename_keys)
        unwanted = keys.matching(real.weights, selection.exclude, "--exclude")
        named = found.quantized.with_parts(named, {key: real.weights[key] for key in unwanted})
        refuse_valueless(reader.name, named)
        weights, exact = _dense(reader.name, named)
        refuse_many_copies(reader.name, list(weights.values()), reader.container.size, self.limits)
        self.stack.enter_context(reader.read_ahead(weights.values()))

        left_out = real.left_out | dict.fromkeys(excluded, "excluded")
        handled = {identity(part) for _, part, _ in dense_parts(real.weights)}
        handled.update(map(identity, real.absorbed))
        for path, tensor in opened.tensors.items():
            if identity(tensor) not in handled:
                left_out.setdefault(path, "not selected")
        choice = found.choose()
        selected = None if raw else choice.path if selection.select is None else selection.select
        others = [other for other in (choice.path, *choice.others) if other and other != selected and not raw]
        is_saved = opened.format in ("safetensors", "sharded") and all(
            blob.name.endswith((".safetensors", ".json")) for blob in reader.container.blobs
        )
        names = {location.base_name for location in reader.container.locations}
        is_loadable = is_saved or (
            not selected and any(n in USUAL_WEIGHTS and "fsdp" not in n for n in names)
        )
        model = Model(
            reader.name,
            weights,
            is_saved=is_saved,
            is_loadable=is_loadable,
            has_master_weights=opened.format == "deepspeed-zero",
            may_be_wrapped=not (is_loadable or selection.changes_keys),
            dequantized=frozenset(identity(real.weights[key]) for key in real.keys),
            exact=exact,
            selected=selected,
            other_candidates=tuple(others),
            left_out=left_out,
            notes=tuple(found.notes),
        )
        if real.keys:
            model = model.noting(f"Dequantized {len(real.keys):,} of the tensors.")
        return _with_header(model, opened, named)


def _dense(name: str, chosen: Mapping[str, Any]) -> tuple[dict[str, Tensor], frozenset[object]]:
    """The tensors as safetensors holds them, and the identities of those that may not be cast."""
    weights: dict[str, Tensor] = {}
    exact = set()
    for key, tensor, may_cast in dense_parts(chosen):
        advice = f"Leave it out with --exclude {key!r}"
        if tensor.is_meta:
            problem = "was saved from the meta device, and has no values"
        elif stored_dtype(tensor).safetensors is None:
            problem = f"is {tensor.dtype_name}, and safetensors has no dtype for that"
        elif key == METADATA_KEY or key in weights or not _is_unicode(key):
            problem, advice = "has a name that safetensors cannot hold", f"{advice}, or use --rename-key"
        else:
            weights[key] = tensor
            exact |= set() if may_cast else {identity(tensor)}
            continue
        raise FormatError(f"{name}: {key} {problem}. {advice}.")
    if not weights:
        raise FormatError(f"{name}: it holds no tensors to write. Look at it with `loadstone inspect`.")
    return weights, frozenset(exact)


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _with_header(model: Model, opened: Checkpoint, chosen: Mapping[str, Any]) -> Model:
    """The source's header and other values, less their secrets: people convert in order to publish."""
    for_result = opened._weights.quantized.header_for
    stored = for_result(opened._reader.container.header, chosen)
    own = {k: v for k, v in stored.items() if _is_unicode(k + v) and k != CONVERTED_METADATA}
    metadata = for_result(opened.metadata(), chosen)
    header = {"format": "pt", **mask(own), "loadstone.version": EMPTY_HEADER["loadstone.version"]}
    hidden = masked_names(own, mask(own))
    if len(json.dumps(metadata)) <= _MAX_METADATA_BYTES:
        header[CONVERTED_METADATA] = json.dumps(masked := mask(metadata))
        hidden += masked_names(metadata, masked)
    else:
        model = model.without({"(metadata)": "it is too large for a safetensors header"})
    if layouts := {key: layout for key, value in chosen.items() if (layout := layout_of(value))}:
        header["loadstone.layouts"] = json.dumps(layouts)
    if hidden:
        names = keys.listed(dict.fromkeys(hidden))
        model = model.noting(f"Secrets and home folders were left out of the header: {names}.")
    return replace(model, header=header)


def _as_pipeline(model: Model, folder: Location, used: set[Location]) -> Model:
    """Each key of a diffusers pipeline starts with its component, which gets a subfolder of its own."""
    contents, not_copied = dict(model.files.contents), list(model.files.not_copied)
    parts, left = {}, dict(model.weights)
    for name in model_files.pipeline_components(folder, model.files.parsed(PIPELINE_INDEX) or {}):
        files = model_files.files_in(path_inside(folder, name, folder), used)
        contents |= {f"{name}/{path}": content for path, content in files.contents.items()}
        not_copied += [f"{name}/{path}" for path in files.not_copied]
        start, config = f"{name}.", files.parsed(CONFIG)
        if own := {key.removeprefix(start): left.pop(key) for key in model.weights if key.startswith(start)}:
            parts[f"{name}/{model_files.weights_name(config)}"] = replace(model, weights=own, config=config)
        elif any(file.parent == folder / name for file in used):
            raise UsageError(
                f"{folder}: no weights are left for its {name}, and the pipeline would not load. "
                "Convert one component's folder, or convert to a .safetensors file."
            )
    if left:
        raise UsageError(
            f"{folder}: the key {next(iter(left))!r} does not start with a component of the pipeline. "
            "Leave those names as they are, or convert to one .safetensors file."
        )
    files = replace(model.files, contents=contents, not_copied=tuple(not_copied))
    return replace(model, weights={}, files=files, parts=parts)

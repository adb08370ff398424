"""Conversion to safetensors: which tensors go out, under which names, and what is left behind."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoints import checkpoint
from loadstone.checkpoints.checkpoint import CONVERTED_METADATA, Checkpoint
from loadstone.checkpoints.convert import keys
from loadstone.checkpoints.convert.destination import is_folder, real_place, write_result
from loadstone.checkpoints.convert.model_files import (
    PIPELINE_INDEX,
    ModelFiles,
    folder_with_config,
    model_files,
    pipeline_components,
)
from loadstone.checkpoints.convert.shard_writer import OutputTensor, WeightFiles
from loadstone.checkpoints.formats.folders import file_inside, path_inside
from loadstone.checkpoints.weights.dense_parts import dense_parts, layout_of, refuse_many_copies
from loadstone.checkpoints.weights.placeholders import refuse_valueless
from loadstone.errors import FormatError, UsageError
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.sources import Source, as_source
from loadstone.limits import MIB, Limits, parse_size
from loadstone.tensors.dtypes import BY_NAME, DType
from loadstone.tensors.safetensors import METADATA_KEY
from loadstone.tensors.tensor import Tensor, identity

HEADER_VERSION = "1"
_MAX_METADATA_BYTES = 40 * MIB  # escaped once more in the header, which may have 100 MB
_FLOAT_NAMES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float": "float32",
}
_TARGETS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Conversion:
    """What `loadstone.convert` did."""

    files: tuple[str, ...]
    """The weights, then the model's other files."""
    selected: str | None
    """The path that the weights came from: "" for the whole file, None with `all_tensors`."""
    other_candidates: tuple[str, ...]
    """Other paths that hold weights, which `select` would take."""
    tensors: int
    """How many were written."""
    nbytes: int
    """The size of their values."""
    tied: dict[str, str]
    """Each key that shared its memory with an earlier one. Both were written."""
    left_out: dict[str, str]
    """The reason, for each path that was not written."""
    not_copied: tuple[str, ...] = ()
    """Files beside the weights that a new folder did not get, such as an optimizer's."""
    notes: tuple[str, ...] = ()
    """What else to know before using the result."""


def convert(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    select: str | None = None,
    all_tensors: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    dtype: Any = None,
    strip_prefix: str | None = None,
    rename_keys: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    rename: Mapping[str, str] | None = None,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> Conversion:
    """Write the weights of a checkpoint as safetensors, streaming, and all or nothing.

    Args:
        source: Anything that `open` takes.
        destination: A file, a folder or an object store's URI. From a folder to a folder, the config and
            tokenizer files come too.
        select: The path of the weights within the checkpoint. By default they are found.
        all_tensors: Write every tensor, under its full path.
        include: Keep only the keys that match one of these patterns, such as "encoder.*".
        exclude: Drop the keys that match one of these.
        dtype: Cast floating-point tensors to this, and dequantize quantized ones.
        strip_prefix: Removed from the keys that have it, after `include` and `exclude`.
        rename_keys: Dotted parts of keys, and what replaces them. It applies last.
        max_shard_size: Split the result past this size, such as "5GB".
        force: Replace an earlier result.
        rename: As in `open`.
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        What was written, and what was left out.

    Raises:
        UsageError: The options do not fit the keys, or the destination exists.
        FileError: It cannot be written, or another process is writing it.
        LoadstoneError: Whatever `open` raises.
    """
    if all_tensors and select is not None:
        raise UsageError("Give either select (--select) or all_tensors (--all), not both.")
    target = _float_dtype(dtype)
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    source = as_source(source, storage_options)
    place = Location.of(destination, storage_options)
    with checkpoint.open(source, rename=rename, limits=limits) as opened:
        reader, choice = opened._reader, opened._weights.choose()
        chosen = opened.tensors if all_tensors else opened._weights.select(select)
        selected = None if all_tensors else choice.path if select is None else select
        real = opened._weights.dequantized(chosen, casts=target is not None, raw=all_tensors)
        left_out = dict(real.left_out)
        chosen = _filtered(real.weights, include, exclude, left_out)
        chosen = keys.renamed(keys.stripped(chosen, strip_prefix), rename_keys)
        refuse_valueless(reader.name, chosen)
        outputs = _outputs(reader.name, chosen, target, left_out)
        refuse_many_copies(reader.name, [o.tensor for o in outputs.values()], reader.container.size, limits)
        handled = {
            *(identity(part) for _, part, _ in dense_parts(real.weights)),
            *map(identity, real.absorbed),
        }
        unhandled = (path for path, tensor in opened.tensors.items() if identity(tensor) not in handled)
        left_out |= {path: left_out.get(path, "not selected") for path in unhandled}
        header = _header(opened, chosen, left_out)

        from_folder = source if isinstance(source, Location) and source.is_folder() else None
        used = {blob.location for blob in reader.container.blobs if blob.location}
        folder, model, groups = place.parent, ModelFiles(), {place.base_name: outputs}
        if is_folder(destination, place, from_folder is not None):
            folder, groups = place, {model.weights_name: outputs}
            if from_folder:
                edits = (target.name if target else None, bool(real.keys))
                is_pipeline = opened.format == "diffusers" and not selected
                model, groups = _model_folder(from_folder, used, edits, outputs, is_pipeline)
                if real_place(from_folder) == real_place(folder) and not is_pipeline:
                    model = ModelFiles(has_config=True)
        weights = [WeightFiles(path, group, header, shard_bytes) for path, group in groups.items()]
        with reader.read_ahead([output.tensor for output in outputs.values()]):
            written = write_result(folder, weights, model.contents, force=force, sources=used)
        notes = [*opened._weights.notes, *_notes(outputs, model, written.kept, len(real.keys))]
        if from_folder and folder is place and not model.has_config:
            notes.append(
                "The source has no config.json. Put the model's beside the weights for from_pretrained."
            )
    others = [other for other in (choice.path, *choice.others) if other and other != selected]
    first: dict[object, str] = {}
    tied = {key: first.setdefault(identity(output.tensor), key) for key, output in outputs.items()}
    return Conversion(
        files=tuple(str(folder / path) for path in written.files),
        selected=selected,
        other_candidates=() if all_tensors else tuple(others),
        tensors=len(outputs),
        nbytes=sum(output.nbytes for output in outputs.values()),
        tied={key: original for key, original in tied.items() if key != original},
        left_out=left_out,
        not_copied=tuple(model.not_copied),
        notes=tuple(notes),
    )


def _model_folder(
    source: Location,
    used: set[Location],
    edits: tuple[str | None, bool],
    outputs: dict[str, OutputTensor],
    is_pipeline: bool,
) -> tuple[ModelFiles, dict[str, dict[str, OutputTensor]]]:
    """The files to copy, and the tensors for each file of weights. A pipeline has one for each component."""
    model = model_files(folder_with_config(source), used, *edits)
    if model.weights_name.startswith("adapter_"):
        keys.refuse_live_adapter(source, outputs)
    if not is_pipeline:
        return model, {model.weights_name: outputs}
    model.has_config = True
    model.contents[PIPELINE_INDEX] = file_inside(source, PIPELINE_INDEX, source).read()
    left = dict(outputs)
    groups: dict[str, dict[str, OutputTensor]] = {}
    for name in pipeline_components(source, model.contents[PIPELINE_INDEX]):
        component = model_files(path_inside(source, name, source), used, *edits)
        model.contents |= {f"{name}/{path}": content for path, content in component.contents.items()}
        model.not_copied += [f"{name}/{path}" for path in component.not_copied]
        own = {key.removeprefix(f"{name}."): left.pop(key) for key in outputs if key.startswith(f"{name}.")}
        groups |= {f"{name}/{component.weights_name}": own} if own else {}
    if left:
        raise UsageError(
            f"{source}: the key {next(iter(left))!r} does not start with a component of the pipeline. "
            "Leave those names as they are, or convert to one .safetensors file."
        )
    return model, groups


def _filtered(
    weights: Mapping[str, Any], include: keys.Patterns, exclude: keys.Patterns, left_out: dict[str, str]
) -> Mapping[str, Any]:
    kept = {key: weights[key] for key in keys.kept_keys(weights, include, exclude)}
    for key in weights:
        if key not in kept:
            left_out[key] = "excluded"
            weight = kept.get(key.removesuffix("_inv").removesuffix("_scale"))
            if (
                key.endswith(("_scale", "_scale_inv"))
                and isinstance(weight, Tensor)
                and weight.dtype.itemsize == 1
            ):
                raise UsageError(
                    f"{key} is the scale of a quantized weight, which is wrong without it. Keep both, or "
                    "pass --dtype to write the real values."
                )
    return kept


def _notes(outputs: Mapping[str, Any], model: ModelFiles, kept: list[str], dequantized: int) -> list[str]:
    notes = [f"Dequantized {dequantized:,} of the tensors."] if dequantized else []
    for wrapper in keys.WRAPPERS:
        if any(f"{wrapper}." in key for key in outputs):
            notes.append(
                f"Keys hold {wrapper}, which a plain model lacks. --strip-prefix {wrapper} drops it."
            )
    if code := [path for path in model.contents if path.endswith(".py")]:
        notes.append(f"The config names custom code, which was copied and not checked: {', '.join(code)}.")
    if kept:
        notes.append(f"The destination kept its own {', '.join(kept)}. --force takes the source's instead.")
    return notes


def _float_dtype(dtype: Any) -> DType | None:
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    if (name := _FLOAT_NAMES.get(name, name)) not in _TARGETS:
        raise UsageError(f"Cannot convert to the dtype {dtype!r}. Choose from {', '.join(_TARGETS)}.")
    return BY_NAME[name]


def _outputs(
    name: str, chosen: Mapping[str, Any], target: DType | None, left_out: dict[str, str]
) -> dict[str, OutputTensor]:
    outputs: dict[str, OutputTensor] = {}
    for key, tensor, may_cast in dense_parts(chosen):
        element = BY_NAME[tensor.dtype.name] if tensor.quantization else tensor._element
        if tensor.is_meta:
            left_out[key] = "a meta tensor has no values"
        elif element.safetensors is None:
            left_out[key] = f"safetensors has no dtype for {tensor.dtype_name}"
        elif key == METADATA_KEY or key in outputs or not _is_unicode(key):
            left_out[key] = "safetensors cannot hold this name"
        else:
            is_float = "float" in element.name and element.name not in ("float4_e2m1fn_x2", "float8_e8m0fnu")
            outputs[key] = OutputTensor(tensor, target if target and is_float and may_cast else element)
    if not outputs:
        reasons = "; ".join(sorted(set(left_out.values()))) or "it holds no tensors"
        raise FormatError(
            f"{name}: there is nothing to write: {reasons}. Look at it with `loadstone inspect`."
        )
    return outputs


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _header(opened: Checkpoint, chosen: Mapping[str, Any], left_out: dict[str, str]) -> dict[str, str]:
    kept = {k: v for k, v in opened._reader.container.header.items() if _is_unicode(k) and _is_unicode(v)}
    header = {"format": "pt", **kept, "loadstone.version": HEADER_VERSION}  # transformers requires the format
    metadata = json.dumps(opened.metadata())
    if len(metadata) <= _MAX_METADATA_BYTES:
        header[CONVERTED_METADATA] = metadata
    else:
        left_out["(metadata)"] = "it is too large for a safetensors header"
    if layouts := {key: layout for key, value in chosen.items() if (layout := layout_of(value))}:
        header["loadstone.layouts"] = json.dumps(layouts)
    return header

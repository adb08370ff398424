"""`convert` and `average`: open the sources, pass them through lazy steps, and write safetensors."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from loadstone.checkpoints.convert import adapters, export, steps
from loadstone.checkpoints.convert.destination import Destination, write_result
from loadstone.checkpoints.convert.model import Model, Selection, Sources
from loadstone.checkpoints.convert.model_files import ADAPTER_WEIGHTS
from loadstone.checkpoints.convert.shard_writer import WeightFiles
from loadstone.checkpoints.transforms.keys import Patterns
from loadstone.checkpoints.transforms.precision import float_dtype
from loadstone.errors import UsageError
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.sources import Source, as_source
from loadstone.limits import Limits, parse_size
from loadstone.tensors.dtypes import DType
from loadstone.tensors.tensor import identity


@dataclass(frozen=True)
class Conversion:
    """What `loadstone.convert` or `loadstone.average` did."""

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
    """Files and folders beside the weights that a new folder did not get, such as an optimizer's."""
    notes: tuple[str, ...] = ()
    """What else to know before using the result."""
    checked_against: str | None = None
    """What the keys and shapes were compared with: the base, or the model that the config builds."""


def convert(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    select: str | None = None,
    all_tensors: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    dtype: Any = None,
    keep_dtype: str | Iterable[str] = (),
    strip_prefix: str | None = None,
    rename_keys: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    world_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> Conversion:
    """Write the weights of a checkpoint as safetensors, streaming, and all or nothing.

    A file gets the tensors as they are. A folder gets a model or an adapter that `from_pretrained` loads:
    in the published layout, with its config and tokenizer, and checked before anything is written.

    Args:
        source: Anything that `open` takes, such as a run, a trainer's shards or an adapter's folder.
        destination: A .safetensors file or a folder, on a disk or in an object store.
        base: The model that was fine-tuned, as a folder or URI. An adapter is merged into it. It also gives
            the config and tokenizer that the source lacks, and the keys to check the result against.
        select: The path of the weights within the checkpoint. By default they are found.
        all_tensors: Write every tensor, under its full path.
        include: Keep only the keys that match one of these patterns. A pattern has `*` and `?`, and matches
            a whole key or a dotted path above it: "encoder", "*.bias". Each must match some key.
        exclude: Drop the keys that match one of these.
        dtype: Cast floating-point tensors to this, and dequantize quantized ones. Tensors that the model
            holds in float32 stay so.
        keep_dtype: Patterns of further keys, as they are written, that `dtype` leaves alone.
        strip_prefix: Removed from the keys that have it, after `include` and `exclude`.
        rename_keys: Dotted parts of keys, and what replaces them, after `strip_prefix`. "^old" matches only
            at the start, and an empty replacement drops the parts. All apply at once, so names can swap.
        max_shard_size: Split the result past this size, such as "5GB". An adapter stays one file.
        force: Replace an earlier result.
        world_size: As in `open`.
        rename: As in `open`.
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        What was written, and what was left out.

    Raises:
        MismatchError: The weights are not those of their config, or an adapter does not fit its base.
        UsageError: The options do not fit the keys, a value overflows `dtype`, or the destination exists.
        FileError: It cannot be written, or another process is writing it.
        LoadstoneError: Whatever `open` raises.
    """
    if all_tensors and select is not None:
        raise UsageError("Give either select (--select) or all_tensors (--all), not both.")
    selection = Selection(
        select, all_tensors, _kept(include), _kept(exclude), strip_prefix, rename_keys, world_size
    )
    output = _Output(float_dtype(dtype), keep_dtype, _bytes_in(max_shard_size), force)
    source = as_source(source, storage_options)
    place = Destination.of(destination, storage_options, from_folder=lambda: bool(base) or _is_folder(source))
    with ExitStack() as stack:
        sources = Sources(stack, output.dtype is not None, rename, limits)
        start = None if base is None else _base(sources, Location.of(base, storage_options))
        is_export = place.is_model or start is not None
        model = sources.open(source, selection, with_files=is_export, for_merge=start is not None)
        if is_export:
            model = export.exported(model if start else steps.with_config_at(model, place), start)
        return _write(model, place, output, sources, start)


def average(
    sources: Iterable[Source],
    destination: str | os.PathLike[str],
    *,
    weights: Iterable[float] | None = None,
    base: str | os.PathLike[str] | None = None,
    select: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    dtype: Any = None,
    keep_dtype: str | Iterable[str] = (),
    strip_prefix: str | None = None,
    rename_keys: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    world_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> Conversion:
    """Write the mean of several checkpoints of one model, as `convert` writes one.

    Sums are made in float32 or better, and rounded once. Equal integers stay exact, and a counter of one
    element comes from the last source. The config and tokenizer are those of the first source that has them.

    Args:
        sources: Two or more of anything that `open` takes, in any mix of formats.
        destination: A .safetensors file or a folder.
        weights: A share for each source. They need not add up to 1. By default all are equal.
        base: As in `convert`. Adapters need it, since each is merged before the mean is taken.
        select: As in `convert`, for each source.
        include: As in `convert`, for each source.
        exclude: As in `convert`, for each source.
        dtype: As in `convert`. By default a tensor keeps its dtype, or gets float32 where the sources differ.
        keep_dtype: As in `convert`.
        strip_prefix: As in `convert`, for each source.
        rename_keys: As in `convert`, for each source.
        max_shard_size: As in `convert`.
        force: Replace an earlier result.
        world_size: As in `open`.
        rename: As in `open`.
        limits: Bounds on the work that each input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        What was written, and what was left out.

    Raises:
        MismatchError: The models differ in their keys or shapes, or in what their configs make of them.
        LoadstoneError: Whatever `convert` raises.
    """
    is_one = isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable)
    given = [] if is_one else [as_source(each, storage_options) for each in sources]
    if len(given) < 2:
        raise UsageError("An average needs two or more checkpoints. For a run's saves, pass RUN/saves/*.")
    shares = _shares(weights, len(given))
    selection = Selection(
        select, False, _kept(include), _kept(exclude), strip_prefix, rename_keys, world_size
    )
    output = _Output(float_dtype(dtype), keep_dtype, _bytes_in(max_shard_size), force)
    place = Destination.of(
        destination, storage_options, from_folder=lambda: bool(base) or any(map(_is_folder, given))
    )
    with ExitStack() as stack:
        opened = Sources(stack, output.dtype is not None, rename, limits)
        start = None if base is None else _base(opened, Location.of(base, storage_options))
        is_export = place.is_model or start is not None
        models = [opened.open(each, selection, with_files=is_export, for_merge=bool(start)) for each in given]
        if start is None:
            models = steps.with_one_config([steps.with_config_at(model, place) for model in models])
        if start is None and (adapter := next(filter(adapters.holds_adapter, models), None)):
            raise UsageError(
                f"{adapter.name}: it is an adapter, and the mean of LoRA matrices is not the mean of the "
                "models. Pass --base MODEL, so that each is merged first."
            )
        if is_export or any(model.weights.keys() != models[0].weights.keys() for model in models):
            models = [export.exported(replace(model, keeps_copies=False), start) for model in models]
        return _write(steps.averaged(models, shares), place, output, opened, start)


@dataclass(frozen=True)
class _Output:
    dtype: DType | None
    keep_dtype: Patterns
    shard_bytes: int | None
    force: bool


def _kept(patterns: Patterns) -> Patterns:
    """They are read more than once."""
    return tuple(patterns) if isinstance(patterns, Iterator) else patterns


def _bytes_in(size: int | str | None) -> int | None:
    return None if size is None else parse_size(size)


def _is_folder(source: Source) -> bool:
    return isinstance(source, Location) and source.is_folder()


def _shares(weights: Iterable[float] | None, count: int) -> Sequence[float]:
    shares = [1.0] * count if weights is None else list(weights) if isinstance(weights, Iterable) else []
    are_numbers = all(isinstance(share, Real) and 0 <= float(share) < math.inf for share in shares)
    if len(shares) != count or not are_numbers or not any(shares):
        raise UsageError(
            f"weights must be {count} numbers, one for each checkpoint, with none below 0 and one above. "
            f"Got {weights!r}."
        )
    return list(map(float, shares))


def _base(sources: Sources, location: Location) -> Model:
    return export.as_base(sources.open(location, Selection(), with_files=True, as_base=True))


def _write(
    model: Model, place: Destination, output: _Output, sources: Sources, base: Model | None
) -> Conversion:
    if place.is_model and base and base.files.folder and base.files.folder.is_same(place.folder):
        raise UsageError(
            f"{place.folder}: this is the base, and would be lost. Write the result somewhere else."
        )
    if place.is_model:
        model = export.checked(model)
    first: dict[object, str] = {}
    tied = {key: first.setdefault(identity(tensor), key) for key, tensor in model.weights.items()}
    model = steps.in_dtype(model, output.dtype, output.keep_dtype, base)
    model = steps.for_destination(model, place, output.dtype)
    groups = {**model.parts, **({model.file_name: model} if model.weights else {})}
    # PEFT reads no shards.
    sizes = {path: None if path == ADAPTER_WEIGHTS else output.shard_bytes for path in groups}
    files = [
        WeightFiles(path, each.weights, each.header, sizes[path], sources.reading)
        for path, each in groups.items()
    ]
    written = write_result(
        place.folder, files, model.files.contents, force=output.force, sources=sources.read
    )
    return Conversion(
        files=tuple(str(place.folder / path) for path in written),
        selected=model.selected,
        other_candidates=model.other_candidates,
        tensors=sum(len(each.weights) for each in groups.values()),
        nbytes=sum(each.nbytes for each in files),
        tied={key: original for key, original in tied.items() if key != original},
        left_out=dict(model.left_out),
        not_copied=tuple(name for name in model.files.not_copied if name not in model.files.contents),
        notes=tuple(dict.fromkeys(model.notes)),
        checked_against=model.checked_against,
    )

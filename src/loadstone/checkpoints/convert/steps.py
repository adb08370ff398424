"""The last steps of a conversion: the mean, the dtypes, and the files that go beside the weights."""

import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from loadstone.checkpoints.checkpoint import CONVERTED_METADATA
from loadstone.checkpoints.convert.destination import Destination
from loadstone.checkpoints.convert.model import EMPTY_HEADER, Model
from loadstone.checkpoints.convert.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    QUANTIZATION_FILE,
    ModelFiles,
    json_bytes,
    without_credentials,
)
from loadstone.checkpoints.formats.folders import config_in
from loadstone.checkpoints.transforms import keys, mean
from loadstone.checkpoints.transforms.architectures import architecture_of, named_class
from loadstone.checkpoints.transforms.configs import (
    DTYPE,
    changed_fields,
    conflicting_fields,
    with_dtype,
    without_quantization,
)
from loadstone.checkpoints.transforms.precision import FLOAT32, is_float, main_dtype, stays_float32
from loadstone.checkpoints.transforms.ties import tied_keys, untied
from loadstone.checkpoints.weights.quantized.groups import groups_in
from loadstone.errors import LoadstoneError, MismatchError, UsageError
from loadstone.tensors.casts import cast
from loadstone.tensors.dtypes import DType
from loadstone.tensors.tensor import identity


def with_config_at(model: Model, place: Destination) -> Model:
    """Weights that bring no config will be loaded by the one that is in the destination."""
    is_alone = model.weights and model.config is None and ADAPTER_CONFIG not in model.files.contents
    config = config_in(place.folder) if is_alone and place.is_model else None
    if config and model.taken_from:
        own = {}
        with suppress(LoadstoneError):  # it was not asked for, and a signed URL gives no right to it
            own = config_in(model.taken_from)
        if fields := changed_fields(own, config):
            raise UsageError(
                f"{place.folder / CONFIG} differs from {model.taken_from / CONFIG} in {keys.listed(fields)}, "
                "and would load these weights as another model. Convert the source's folder, or write a "
                ".safetensors file of another name."
            )
    return replace(model, config=config or model.config, keeps_copies=place.name is not None)


def with_one_config(models: Sequence[Model]) -> list[Model]:
    """A bare file among the sources of an average is taken for the model that the others describe."""
    first = next((model for model in models if model.config), models[0])
    lent = replace(first.files.without(ADAPTER_CONFIG), run=ModelFiles().run)
    return [
        m if m.config or m is first else replace(m, config=first.config, files=m.files.over(lent))
        for m in models
    ]


def averaged(models: Sequence[Model], shares: Sequence[float]) -> Model:
    models = [_with_ties_of_all(model, models) for model in models]
    first = models[0]
    for model in models:
        if model.parts.keys() != first.parts.keys() or ADAPTER_WEIGHTS in model.parts:
            raise MismatchError(
                f"{model.name} has {keys.listed(model.parts) or 'nothing'} beside its own weights, "
                f"which cannot be averaged with {first.name}. Pass the files of weights, not the folders."
            )
        if quantized := next((group for group in groups_in(model.weights) if group.parts), None):
            raise UsageError(
                f"{model.name}: {quantized.key} is quantized, and only real values have a mean. Pass --dtype."
            )
    weights, counters = mean.averaged([m.name for m in models], [m.weights for m in models], shares)
    for one, other in combinations(models, 2):
        if fields := conflicting_fields(one.config or {}, other.config or {}):
            raise MismatchError(
                f"The configs of {one.name} and {other.name} differ in {keys.listed(fields)}, so the same "
                "tensors mean something else in each. If they do not, make the configs agree, or pass the "
                "files of weights in place of the folders."
            )
    dtypes = [model.dtypes for model in models]
    rounding = {}
    for key, tensor in weights.items():
        stored = {each[key] for each in dtypes if key in each}
        rounding[key] = stored.pop() if len(stored) == 1 else tensor._element
    described = {"averaged": [share / sum(shares) for share in shares]}
    result = replace(
        first,
        weights=weights,
        rounding=rounding,
        dequantized=frozenset(identity(weights[key]) for key in weights if key not in dtypes[0]),
        header={**EMPTY_HEADER, CONVERTED_METADATA: json.dumps(described)},
        parts={path: averaged([model.parts[path] for model in models], shares) for path in first.parts},
        notes=tuple(note for model in models for note in model.notes if "header" not in note),
    )
    if first.config and len({_written_dtype(model) for model in models}) > 1:
        result = replace(result, config=with_dtype(first.config, main_dtype(weights)))
    for model in models[1:]:
        if fields := changed_fields(first.config or {}, model.config or {}):
            result = result.noting(f"The configs differ in {keys.listed(fields)}. The first one was taken.")
    if counters:
        result = result.noting(f"Counters come from the last checkpoint: {keys.listed(counters)}.")
    return result


def _with_ties_of_all(model: Model, models: Sequence[Model]) -> Model:
    """A tied weight gets a key of its own if another model stores one, and is untied if it is so there."""
    architecture = architecture_of(model.config, model.weights)
    if not (architecture and architecture.tied and model.config):
        return model
    for other in models:
        pairs = tied_keys(other.weights, architecture).items()
        copies = {
            copy: first for copy, first in pairs if copy not in model.weights and first in model.weights
        }
        weights = {**model.weights, **{copy: model.weights[first] for copy, first in copies.items()}}
        rounding = {copy: model.rounding[first] for copy, first in copies.items() if first in model.rounding}
        model = replace(model, weights=weights, rounding={**model.rounding, **rounding})
    theirs = (architecture_of(other.config, other.weights) for other in models)
    if any(each and each.name == architecture.name and each.tied != architecture.tied for each in theirs):
        model = replace(model, config=untied(architecture, model.config or {}), has_own_config=True)
        return model.noting("Only some of the models tie their output layer, so the result does not.")
    return model


def _written_dtype(model: Model) -> str | None:
    dtypes = model.dtypes
    largest = max(
        dtypes, key=lambda key: model.weights[key].size * is_float(model.weights[key]), default=None
    )
    return None if largest is None else dtypes[largest].name


def in_dtype(model: Model, target: DType | None, keep: keys.Patterns, base: Model | None) -> Model:
    """Each value is rounded once, here. A pattern in `keep` finds a part's keys behind its folder's name."""
    starts = {path: f"{posixpath.dirname(path)}.".lstrip(".") for path in model.parts}
    every = [
        *model.weights,
        *(starts[path] + key for path, part in model.parts.items() for key in part.weights),
    ]
    kept = keys.matching(every, keep, "--keep-dtype")
    parts = {path: _cast(part, target, kept, starts[path], None) for path, part in model.parts.items()}
    return replace(_cast(model, target, kept, "", base), parts=parts)


def _cast(model: Model, target: DType | None, kept: set[str], start: str, base: Model | None) -> Model:
    if target is None and not model.rounding:
        return model
    dtypes, spared = model.dtypes, set()
    if target:
        architecture = architecture_of(model.config, model.weights)
        shown_by = base if base and base.weights else model
        spared = stays_float32(model.weights, shown_by.dtypes, architecture, model.config, target)
    weights = dict(model.weights)
    for key, tensor in model.weights.items():
        if is_float(tensor) and not (model.exact and identity(tensor) in model.exact):
            is_kept = key in spared or start + key in kept
            wanted = dtypes.get(key, FLOAT32) if target is None or is_kept else target
            weights[key] = cast(tensor, wanted, name=f"{model.name}: {key}", in_cache=True)
    if in_float32 := [key for key in weights if key in spared and weights[key]._element is FLOAT32]:
        model = model.noting(f"The model keeps these in float32, so they stay so: {keys.listed(in_float32)}.")
    return replace(model, weights=weights)


def for_destination(model: Model, place: Destination, dtype: DType | None) -> Model:
    """The model with only the files that are to be written, and configs that tell what was done to it."""
    if place.is_model:
        _refuse_other_kind(model, place)
    in_place = model.files.folder is not None and model.files.folder.is_same(place.folder)
    if place.name or in_place or CONFIG not in model.files.contents:
        _refuse_other_config(model, place, dtype)
    if place.name:
        if model.parts and place.is_model:
            raise UsageError(f"{model.name}: it has weights in several files. Convert it to a folder.")
        if any(wrapper in key for key in model.weights for wrapper in keys.WRAPPERS):
            model = model.noting(
                "Keys hold a wrapper's name, which a plain model lacks. --strip-prefix "
                f"{next(w for w in keys.WRAPPERS if any(w in key for key in model.weights))} drops it."
            )
        return replace(model, files=ModelFiles(), parts={}, file_name=place.name)
    if in_place and model.weights:
        return replace(model, files=ModelFiles(), parts={})
    files = model.files.without(QUANTIZATION_FILE) if model.dequantized else model.files
    contents = dict(files.contents)
    for path, each in {**model.parts, model.file_name: model}.items():
        where = posixpath.join(posixpath.dirname(path), CONFIG)
        if each.config is not None and where in contents and path != ADAPTER_WEIGHTS:
            config = with_dtype(_real_config(each), dtype.name if dtype else None)
            contents |= {} if config == files.parsed(where) else {where: json_bytes(config)}
    if cleaned := without_credentials(contents):
        model = model.noting(f"Secrets and home folders were left out of {keys.listed(cleaned)}.")
    if code := [path for path in contents if path.endswith(".py")]:
        model = model.noting(
            f"The config names custom code, which was copied and not checked: {', '.join(code)}."
        )
    if model.weights and model.config is None and not model.is_adapter:
        model = model.noting("The source has no config.json. For from_pretrained, pass the model as --base.")
    return replace(model, files=replace(files, contents=contents | cleaned))


def _real_config(model: Model) -> dict[str, object]:
    return without_quantization(model.config or {}) if model.dequantized else dict(model.config or {})


def _refuse_other_config(model: Model, place: Destination, dtype: DType | None) -> None:
    """The config that is there already is not written again, so it must fit as it is."""
    if not place.is_model or model.config is None or not (there := config_in(place.folder)):
        return
    ours = _real_config(model)
    if named_class(there) in (None, named_class(ours)):
        there, ours = ({**each, "architectures": None} for each in (there, ours))
    named = {there.get(key) for key in DTYPE if isinstance(there.get(key), str)}
    is_rounded_again = dtype is not None and bool(named & {"float16", "bfloat16"} - {dtype.name})
    if is_rounded_again or with_dtype(there, "float32") != with_dtype(ours, "float32"):
        raise UsageError(
            f"{place.folder / CONFIG} does not describe the result, and would load it as another model. "
            "Convert to a new folder."
        )


def _refuse_other_kind(model: Model, place: Destination) -> None:
    """`from_pretrained` would apply an old adapter to a new model, or a new adapter to an old model."""
    other = CONFIG if model.is_adapter else None if ADAPTER_WEIGHTS in model.parts else ADAPTER_CONFIG
    if other and (place.folder / other).is_file():
        there, ours = ("a model", "an adapter") if model.is_adapter else ("an adapter", "a model")
        raise UsageError(
            f"{place.folder}: it has the {other} of {there}, and the result is {ours}. from_pretrained would "
            "load both. Convert to a new folder."
        )

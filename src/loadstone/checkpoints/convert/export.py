"""The steps from a trainer's weights to a model that its loader takes whole."""

from contextlib import suppress
from dataclasses import replace

from loadstone.checkpoints.convert import adapters, checks
from loadstone.checkpoints.convert.built_model import built_references
from loadstone.checkpoints.convert.checks import Reference
from loadstone.checkpoints.convert.model import Model
from loadstone.checkpoints.convert.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODULES,
    QUANTIZATION_FILE,
)
from loadstone.checkpoints.transforms import keys
from loadstone.checkpoints.transforms.architectures import (
    Architecture,
    Config,
    architecture_named,
    architecture_of,
    classes_of,
    first_parts,
    fit,
    is_custom,
    named_class,
)
from loadstone.checkpoints.transforms.configs import (
    DTYPE,
    changed_fields,
    is_quantized,
    vocabularies,
    with_dtype,
    with_vocabulary,
    without_quantization,
)
from loadstone.checkpoints.transforms.layout import InMemory, has_unknown_layout, published_layout
from loadstone.checkpoints.transforms.precision import FLOATS, main_dtype
from loadstone.checkpoints.transforms.ties import same_values, tied_keys, untied
from loadstone.checkpoints.transforms.wrappers import unwrapped
from loadstone.checkpoints.weights.quantized.groups import groups_in
from loadstone.errors import MismatchError, UsageError
from loadstone.tensors.sink import Weights

_AS_IT_IS = "For the tensors as they are, convert to a .safetensors file of another name."


def as_base(model: Model) -> Model:
    model = without_wrappers(model, None)
    return published(adapters.own_base(model) if adapters.holds_adapter(model) else model)


def exported(model: Model, base: Model | None) -> Model:
    """An adapter, a merged model, or the model in its published layout."""
    model = without_wrappers(model, base)
    if not adapters.holds_adapter(model):
        model = _with_current_config(model)
        return published(model) if base is None else _like(model, base)
    if base is not None:
        return adapters.merged_into(model, base)
    return adapters.as_adapter(model) if adapters.needs_config(model) else model


def _with_current_config(model: Model) -> Model:
    """A live config keeps the class and dtype that it was loaded with, until `save_pretrained` sets them."""
    config = model.config
    if model.is_loadable or not config or not model.weights:
        return model
    if is_quantized(config) and not _has_quantized_parts(model.weights):
        config = without_quantization(config)
        model = replace(model, files=model.files.without(QUANTIZATION_FILE))
        model = model.noting("No weight is quantized, so the config no longer says so.")
    dtype = main_dtype(model.weights)
    is_current = dtype in (config.get(key) for key in DTYPE)
    if not (is_current or model.has_master_weights or model.dequantized or is_quantized(config)):
        config = with_dtype(config, dtype)
    if name := _class_of(model, config):
        config = {**config, "architectures": [name]}
    return replace(model, config=config)


def _has_quantized_parts(weights: Weights) -> bool:
    return bool(groups_in(weights)) or any(
        "scale" in key.rpartition(".")[2] or (len(tensor.shape) > 1 and tensor.dtype_name not in FLOATS)
        for key, tensor in weights.items()
    )


def _class_of(model: Model, config: Config) -> str | None:
    """The class that the config names, unless the weights have the head of another."""
    named = named_class(config)
    types = classes_of(config.get("model_type"))
    if is_custom(config) or (named and named not in types):
        return None
    fitting = [name for name in types if fit(architecture_named(name, config), model.weights) == 1]
    if named is None:
        fitting = [name for name in fitting if name.endswith("ForCausalLM")] or fitting
        return fitting[0] if len(fitting) == 1 else None
    own = architecture_named(named, config)
    head = first_parts(model.weights) - own.modules - own.base_modules
    if named in fitting or not (head and fitting):
        return named
    if len(fitting) > 1:
        raise MismatchError(
            f"{model.name}: its config.json names {named}, which has no {keys.listed(sorted(head))}. Set "
            f'"architectures" there to the class that was trained: {" or ".join(fitting)}.'
        )
    return fitting[0]


def without_wrappers(model: Model, base: Model | None) -> Model:
    config = model.config or (base.config if base else None)
    if prefix := model.files.run.prefix:
        plain = replace(model, weights=keys.without_inner_wrappers(model.weights))
        if any(key.startswith(prefix) for key in plain.weights):
            model = plain.without({k: "not in the model" for k in plain.weights if not k.startswith(prefix)})
            return replace(model, weights=keys.stripped(model.weights, prefix))
    # A wrapper may count steps beside its model, as torch's AveragedModel does.
    counters = {k: "not in the model" for k, t in model.weights.items() if "." not in k and not t.shape}
    inner = model.without(counters) if counters else model
    weights = unwrapped(inner.weights, config, base.weights if base else ())
    if first_parts(weights) == first_parts(keys.without_inner_wrappers(inner.weights)) and counters:
        weights = keys.without_inner_wrappers(model.weights)
    else:
        model = inner
    for old, new in zip(model.weights, weights, strict=True):
        if old != new:
            return replace(model, weights=weights).noting(f"Wrappers' prefixes were removed, as from {old}.")
    return model


def published(model: Model) -> Model:
    """The keys and shapes that `save_pretrained` writes."""
    if ADAPTER_WEIGHTS not in model.parts:
        model = replace(model, files=model.files.without(ADAPTER_CONFIG))
    if not model.is_saved and model.config and has_unknown_layout(model.config, model.weights):
        raise UsageError(
            f"{model.name}: loadstone does not know the published layout of {model.config['model_type']}. "
            f"Pass a model of that type as --base. {_AS_IT_IS}"
        )
    try:
        # Code that came with a saved model reads it as it was saved.
        is_own = model.is_saved and is_custom(model.config or {})
        weights = model.weights if is_own else published_layout(model.weights, model.config)
    except UsageError:
        if not model.is_saved:
            raise
        weights = model.weights  # it is in the layout that its makers published
    if weights.keys() != model.weights.keys():
        model = model.noting("The keys were changed to those that save_pretrained writes.")
    return _with_ties(replace(model, weights=weights))


def _with_ties(model: Model) -> Model:
    """A tied copy is left out. If training has made it differ, the config must no longer tie it."""
    architecture = architecture_of(model.config, model.weights)
    if not (architecture and model.config):
        return model
    pairs = tied_keys(model.weights, architecture)
    if not all(same_values(model.weights[copy], model.weights[first]) for copy, first in pairs.items()):
        if model.is_saved and len(architecture.tied) > 1:
            return model
        model = replace(model, config=untied(architecture, model.config))
        return model.noting(
            f"{keys.listed(pairs)} differs from the embedding, so the config no longer ties it."
        )
    if model.is_saved or model.keeps_copies:
        return model
    return model.without({copy: f"the config ties it to {first}" for copy, first in pairs.items()})


def _like(model: Model, base: Model) -> Model:
    """A fine-tuned model, under the keys and with the files of the one that it started from."""
    if not (model.weights and base.weights):
        raise UsageError("A pipeline is a --base only for an adapter. Convert one component's folder.")
    own_class = named_class(model.config or {})
    base = _resized_like(base, model)
    config = model.config or (base.config and with_dtype(base.config, main_dtype(model.weights)))
    if config and not model.config:
        model = model.noting(f"The source has no config.json, so that of {base.name} was taken.")
    files = model.files.without(ADAPTER_CONFIG).over(base.files)
    model = replace(model, config=config, files=files, parts={**base.parts, **model.parts})
    if is_quantized(base.config) and not groups_in(model.weights):
        return published(
            replace(model, config=without_quantization(config or {}), files=files.without(QUANTIZATION_FILE))
        )
    if own_class not in (None, named_class(base.config or {}) or own_class):
        return published(model)  # it has another head, so the base's keys are no check
    with suppress(UsageError):  # the base may show a layout that the table cannot
        model = replace(model, weights=published_layout(model.weights, base.config))
    architecture = architecture_of(base.config, base.weights)
    found = checks.differences(model.weights, model.config, architecture, Reference(base.name, base.weights))
    found.lost += found.unused
    if found.problems:
        raise MismatchError(
            f"{model.name} does not fit {base.name}: {'; '.join(found.problems)}. Pass the model that was "
            "trained as --base, or correct the keys with --select, --exclude or --rename-key."
        )
    is_changed = bool(changed_fields(config or {}, base.config or {}))
    model = replace(
        _with_ties(model), file_name=base.file_name, checked_against=base.name, has_own_config=is_changed
    )
    if is_quantized(model.config):
        return published(model)
    ours, theirs = InMemory(model.weights, architecture), InMemory(base.weights, architecture)
    own_names = {name: own for name in theirs.names if (own := ours.find(name))}
    same = {name for name, own in own_names.items() if checks.is_stored_alike(ours, own, theirs, name)}
    moved = {own_names[name] for name in own_names if name not in same}
    dropped = {key for own in moved for key in ours.stored_keys(own)}
    weights = {key: tensor for key, tensor in model.weights.items() if key not in dropped}
    weights |= theirs.as_stored({name: ours[own] for name, own in own_names.items() if name not in same})
    return replace(model, weights=weights)


def _resized_like(base: Model, model: Model) -> Model:
    """The base with the vocabulary of a model that added tokens, if that model brings their tokenizer."""
    if not (base.config and model.files.has_tokenizer):
        return base
    architecture = architecture_of(base.config, base.weights)
    ours, theirs = InMemory(model.weights, architecture), InMemory(base.weights, architecture)
    sizes, resized, changes = vocabularies(base.config), {}, set()
    for name in theirs.names:
        key = theirs.stored_keys(name)[0]
        old = base.weights[key].shape
        if old and old[0] in sizes and (own := ours.find(name)):
            tensor = model.weights[ours.stored_keys(own)[0]]
            if tensor.shape and tensor.shape != old and tensor.shape[1:] == old[1:]:
                resized[key] = tensor
                changes.add((old[0], tensor.shape[0]))
    if len(changes) != 1:
        return base
    return replace(
        base, weights={**base.weights, **resized}, config=with_vocabulary(base.config, *changes.pop())
    )


def _loaded_as(model: Model, config: Config) -> Architecture | None:
    """The config of an encoder often names the head of its pretraining, which its loader never builds."""
    architecture = architecture_of(config, model.weights)
    if architecture and architecture.base and architecture.prefix not in first_parts(model.weights):
        is_pretraining = model.is_loadable and architecture.name.endswith(("ForMaskedLM", "ForPreTraining"))
        if is_pretraining or MODULES in model.files.contents:
            return architecture_named(architecture.base, config)
    return architecture


def checked(model: Model) -> Model:
    """Refuse a model that `from_pretrained` would fill with random weights."""
    config = model.config
    if not (config and model.weights):
        return model
    if not isinstance(config.get("model_type"), str) or is_custom(config):
        return _checked_without_class(model, config)
    architecture = _loaded_as(model, config)
    problems = list(checks.outline_problems(model.weights, config, architecture))
    name = architecture.name if architecture else named_class(config)
    against = f"the outermost modules of {name}" if architecture and architecture.modules else None
    is_checked = model.checked_against and not model.has_own_config
    references = [] if problems or is_checked or not name else built_references(name, config)
    if references:
        # Where the table lacks this model's rules, the keys must be those of one layout as they stand.
        is_known = architecture and architecture.has_all_rules
        results = (checks.differences(model.weights, config, architecture, each) for each in references)
        found = next(results) if is_known else min(results, key=lambda each: len(each.missing))
        if not model.is_loadable:
            found.count_as_lost(model.weights)
        problems, against = found.problems, references[0].name
        if found.unused:
            model = model.noting(f"{name} does not use {keys.listed(found.unused)}.")
    if problems:
        raise _not_the_model(model, name, problems)
    if not (model.checked_against or against):
        return _checked_without_class(model, config)
    return replace(model, checked_against=model.checked_against or against)


def _checked_without_class(model: Model, config: Config) -> Model:
    """A model with code of its own, or of a library that loadstone does not build."""
    if model.checked_against or model.is_loadable:
        return model
    name = named_class(config)
    if name in classes_of(config.get("model_type")) and name:
        # Code that came with a model may differ from transformers' class, but it does not just lack layers.
        for reference in built_references(name, config)[:1]:
            found = checks.differences(model.weights, config, architecture_named(name, config), reference)
            if found.missing and not (found.misshapen or found.lost or found.unused):
                raise _not_the_model(model, name, found.problems)
            if not found.problems:
                return replace(model, checked_against=reference.name)
    elif (
        model.may_be_wrapped and len(outermost := first_parts(model.weights)) == 1 and len(model.weights) > 1
    ):
        prefix = outermost.pop()
        raise UsageError(
            f"{model.name}: every key starts with {prefix}., and nothing shows whether that is the model's "
            f"own name or a wrapper's. Pass the original model as --base, or --strip-prefix {prefix}. "
            f"{_AS_IT_IS}"
        )
    return model.noting(
        "The keys were not checked, since loadstone cannot build this model. --base checks them."
    )


def _not_the_model(model: Model, name: str | None, problems: list[str]) -> MismatchError:
    return MismatchError(
        f"{model.name} is not the {name or 'model'} of its config.json: {'; '.join(problems)}. Check "
        "that the config belongs to these weights, or correct the keys with --select, --exclude, "
        f"--strip-prefix or --rename-key. {_AS_IT_IS}"
    )

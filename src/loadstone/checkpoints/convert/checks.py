"""Compares a model's weights with what its loader will ask for, before anything is written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from loadstone.checkpoints.transforms.architectures import (
    Architecture,
    Config,
    first_parts,
    has_any_module,
    matches,
    nested_configs,
)
from loadstone.checkpoints.transforms.configs import is_quantized
from loadstone.checkpoints.transforms.keys import listed
from loadstone.checkpoints.transforms.layout import InMemory
from loadstone.checkpoints.transforms.precision import is_float
from loadstone.errors import UsageError
from loadstone.tensors.sink import Weights

# Published models lack these, and their loaders do without them.
_OPTIONAL = [r"^(encoder\.)?pooler\.", r"(^|\.)(masked_spec_embed|num_batches_tracked)$"]
_COUNT = re.compile(r"(\w*_)?(layers?|depth)")
_MOST_SHARED_LAYERS = 1000


@dataclass
class Reference:
    """The tensors that a loader wants. Only their keys, shapes and dtypes are used."""

    name: str
    weights: Weights
    optional: list[str] = field(default_factory=list)
    """Patterns of the keys that it does without."""
    tied: dict[str, str] = field(default_factory=dict)


@dataclass
class Differences:
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Layers' weights that the loader would pass over, so that it builds another model."""
    unused: list[str] = field(default_factory=list)
    """Other keys that it passes over, such as those of another head."""

    def count_as_lost(self, weights: Weights) -> None:
        """In a live model's state, unused values inside a module that is used took part in its output."""
        used = first_parts(weights.keys() - {*self.unused})
        inside = [
            key
            for key in self.unused
            if key.partition(".")[0] in used and is_float(weights[key]) and ".pooler." not in key
            if weights[key].size > 1 and weights[key].shape[:2] != (1, 1)  # earlier releases stored masks
        ]
        self.lost += inside
        self.unused = [key for key in self.unused if key not in inside]

    @property
    def problems(self) -> list[str]:
        kinds = {
            "it lacks {}": self.missing,
            "{}": self.misshapen,
            "it has {}, which that model has no place for": self.lost,
        }
        return [text.format(listed(keys)) for text, keys in kinds.items() if keys]


def differences(
    weights: Weights, config: Config | None, architecture: Architecture | None, reference: Reference
) -> Differences:
    """Keys are compared as the loader maps them, so either side may be in either layout."""
    ours, theirs = InMemory(weights, architecture), InMemory(reference.weights, architecture)
    ignored = [*(architecture.ignored if architecture else ()), *_draft_layers(config or {})]
    tied = (architecture.tied if architecture else {}) | reference.tied
    packed = _modules_of(ours) if is_quantized(config) else set()
    found, used = Differences(), set()
    for name in theirs.names:
        own = ours.find(name)
        used.add(own)
        if own is None:
            first = tied.get(name, name)
            twins = [first, *(copy for copy in tied if tied[copy] == first)]
            is_optional = matches([*_OPTIONAL, *ignored, *reference.optional], name)
            if not (is_optional or name.rpartition(".")[0] in packed or any(map(ours.find, twins))):
                found.missing += theirs.stored_keys(name)
        elif not packed and (problem := _misfit(ours, own, theirs, name)):
            found.misshapen.append(problem)
    modules = first_parts([name for name in used if name])
    for name in ours.names:
        if name in used or name in tied or packed or matches(ignored, name):
            continue
        keys = ours.stored_keys(name)
        is_layers = re.search(r"\.\d+\..*(?<=\.)(weight|bias)$", name) and len(weights[keys[0]].shape) < 3
        is_lost = is_layers and name.partition(".")[0] in modules
        (found.lost if is_lost else found.unused).extend(keys)
    return found


def _draft_layers(config: Config) -> Iterator[str]:
    """Patterns of the layers for speculative decoding, which follow the last and which transformers skips."""
    for each in nested_configs(config):
        has_some = any(value and re.search("nextn|mtp", key) for key, value in each.items())
        if has_some and type(count := each.get("num_hidden_layers")) is int:
            yield rf"layers\.({'|'.join(map(str, range(count, count + 8)))})\.|mtp"


def _modules_of(model: InMemory) -> set[str]:
    """Each quantization has keys of its own, so only the layers can be compared."""
    return {name[: dot.start()] for name in model.names for dot in re.finditer(r"\.", name)}


def is_stored_alike(ours: InMemory, own: str, theirs: InMemory, name: str) -> bool:
    keys = ours.stored_keys(own)
    return set(keys) == set(theirs.stored_keys(name)) and all(
        (a := ours.stored[key]).shape == (b := theirs.stored[key]).shape and is_float(a) == is_float(b)
        for key in keys
    )


def _misfit(ours: InMemory, own: str, theirs: InMemory, name: str) -> str | None:
    if is_stored_alike(ours, own, theirs, name):
        return None
    keys = ours.stored_keys(own)
    try:
        given, wanted = ours[own], theirs[name]
    except UsageError:  # the file does not say where the layers of a joined tensor end
        return f"{keys[0]} has another shape"
    if is_float(wanted) and not is_float(given):
        return f"{keys[0]} is {given.dtype_name} and should be {wanted.dtype_name}"
    if given.shape == wanted.shape or (
        ours.loads_either_way(own) and sorted(given.shape) == sorted(wanted.shape)
    ):
        return None
    label = keys[0] if len(keys) == 1 else name
    return f"{label} has the shape {given.shape} and should have {wanted.shape}"


def outline_problems(weights: Weights, config: Config, architecture: Architecture | None) -> Iterator[str]:
    """What the config shows by itself, with no model to compare with."""
    # This bound also keeps transformers from building a million layers.
    for each in nested_configs(config):
        for key, count in each.items():
            if _COUNT.fullmatch(key) and type(count) is int and count > len(weights) + _MOST_SHARED_LAYERS:
                yield f"its config has {key}={count}, and it has only {len(weights):,} tensors"
    if architecture is None:
        return
    if not has_any_module(architecture, weights):
        starts = (listed(sorted(each)) for each in (first_parts(weights), architecture.modules))
        yield "its keys start with {}, and should start with {}".format(*starts)
    elif architecture.name.endswith("ForCausalLM") and architecture.modules == {"model", "lm_head"}:
        names = [*InMemory(weights, architecture).names, *architecture.tied]
        numbers = {found[1] for name in names if (found := re.search(r"layers\.(\d+)\.", name))}
        count = config.get("num_hidden_layers")
        present = first_parts([name.removeprefix("model.") for name in (*names, *weights)])
        for module in sorted({"lm_head", *architecture.base_modules & {"embed_tokens", "norm"}} - present):
            if module != "embed_tokens" or not architecture.tied:  # either side of a tie will do
                yield f"it lacks {module}.weight"
        if type(count) is int and 0 < len(numbers) < count and "num_layers" not in config:
            yield f"it has {len(numbers)} of {count} layers"

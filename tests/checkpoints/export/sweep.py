"""Holds the table of architectures against the installed transformers, class by class.

The tests take a sample. `python -m tests.checkpoints.export.sweep` takes every model type.
"""

import json
import sys
import warnings
from collections import Counter

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from loadstone.checkpoints.convert.built_model import built_references
from loadstone.checkpoints.convert.checks import Reference, differences, outline_problems
from loadstone.checkpoints.transforms.architectures import architecture_of
from loadstone.checkpoints.transforms.layout import InMemory, published_layout
from loadstone.checkpoints.transforms.layout_rules import to_disk
from loadstone.checkpoints.transforms.wrappers import unwrapped
from loadstone.errors import LoadstoneError
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.tensor import computed, from_array
from tests.checkpoints.export.architectures import built, classes_of

MOST_VALUES = 2_000_000


def lazy(tensor):
    if tensor.is_meta:
        return computed(tuple(tensor.shape), BY_NAME["float32"], None, tuple)
    return from_array(tensor.float().numpy())


def compare(model):
    """ "equal" or "refused". The tensors whose values move get real ones."""
    config = json.loads(model.config.to_json_string(use_diff=False)) | {
        "architectures": [type(model).__name__]
    }
    state = model.state_dict()
    architecture = architecture_of(config, state)
    state = {key: torch.empty(value.shape, device="meta") for key, value in state.items()}
    moving = [key for key in state if to_disk(architecture.rules, key).rule]
    if sum(state[key].numel() for key in moving) < 10 * MOST_VALUES:
        state |= {key: torch.rand(state[key].shape) for key in moving}
    weights = {key: lazy(value) for key, value in state.items()}
    try:
        ours = published_layout(weights, config)
    except LoadstoneError:
        return "refused"
    theirs = revert_weight_conversion(model, state)
    assert {k: t.shape for k, t in ours.items()} == {k: tuple(t.shape) for k, t in theirs.items()}, "layout"
    for key, value in theirs.items():
        assert value.is_meta or torch.equal(ours[key].torch(), value), key
    assert published_layout(ours, config).keys() == ours.keys(), "a published model was changed"
    for layout in (weights, ours):
        assert unwrapped(layout, config).keys() == layout.keys(), "its own prefix was removed"
        wrapped = {f"module.{key}": value for key, value in layout.items()}
        assert unwrapped(wrapped, config).keys() == layout.keys(), "module. stayed"
    # Where the keys cannot tell a wrapper's name from the model's own, the check refuses them.
    left = unwrapped({f"net.{key}": value for key, value in weights.items()}, config)
    assert (
        left.keys() == weights.keys() or differences(left, config, architecture, Reference("", ours)).problems
    ), "net."
    assert not list(outline_problems(ours, config, architecture)), "outline"
    for reference in built_references(type(model).__name__, config)[:1]:
        found = differences(ours, config, architecture, reference)
        assert not (found.missing or found.lost), (
            "the check would refuse it"
        )  # some configs undo the shrinking
    in_memory = InMemory(ours, architecture)
    assert all(in_memory.find(key) for key in state), "a live key is not found"
    return "equal"


def outcomes(model_types):
    for model_type in model_types:
        for cls in classes_of(model_type):
            model = built(cls)
            try:
                yield cls.__name__, "not built" if model is None else compare(model)
            except Exception as error:
                yield cls.__name__, f"DIFFERS: {error!r:.200}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for name, outcome in outcomes(sys.argv[1:] or list(transformers.CONFIG_MAPPING.keys())):
        counts[outcome.partition(":")[0]] += 1
        if outcome != "equal":
            print(name, outcome, flush=True)
    print(dict(counts))
    sys.exit("DIFFERS" in counts)

"""Writes the table of architectures from the installed transformers. Run it from the repository's root.

    python -m scripts.write_architectures

It builds every model class on the meta device, in about a minute. Install timm first, for its backbones.
"""

import json
import re
import warnings
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from tests.checkpoints.export.architectures import built, classes_of

TABLE = Path("src/loadstone/checkpoints/transforms/architectures.json")
RENAMINGS = {"WeightRenaming": "rename", "GroupWeightRename": "rename", "PrefixChange": "prefix"}
# Each gives a step from the published layout to the one in memory.
STEPS = {
    "MergeModulelist": lambda op: {"do": "stack", "axis": op.dim},
    "Concatenate": lambda op: {"do": "join", "axis": op.dim, "config": op.num_shards_attribute},
    "Chunk": lambda op: None if op.num_shards_attribute else {"do": "chunk", "axis": op.dim},
    "Split": lambda op: {"do": "split", "axis": op.dim},
    "Transpose": lambda op: {
        "do": "either_way" if op.check_dims else "transpose",
        "axis": op.dim0,
        "other": op.dim1,
    },
    "Interleave": lambda op: None if op.inverse else {"do": "interleave", "axis": op.dim},
    "PermuteForRope": lambda op: (
        None if op.inverse else {"do": "rope", "config": op.subconfig_key, "only": op.permute_layer_names}
    ),
}


def side(transform):
    """The patterns that find keys of one layout, and their names in the other."""
    branches = re.split(r"\|?\(\?P<g(\d+)>", transform.compiled_sources.pattern)[1:]
    patterns = {int(number): text[:-1] for number, text in zip(branches[::2], branches[1::2], strict=True)}
    return [[patterns[number] for number in sorted(patterns)], transform.target_patterns]


def rule(transform):
    operations = getattr(transform, "operations", ())
    steps = [STEPS.get(type(op).__name__, lambda op: None)(op) for op in operations]
    kind = RENAMINGS.get(type(transform).__name__)
    if type(transform).__name__ == "WeightConverter" and all(steps):
        kind = "convert"
    if kind is None:
        return ["unknown", side(transform), side(transform.reverse_transform())]
    steps = [{key: value for key, value in step.items() if value} for step in steps]
    return [kind, side(transform), side(transform.reverse_transform()), *([steps] if steps else [])]


def inner_models(module, path=""):
    for name, child in module.named_children():
        if isinstance(child, PreTrainedModel):
            yield path + name, child
        else:
            yield from inner_models(child, f"{path}{name}.")


def config_path(outer, inner):
    configs = [("", outer)]
    for path, config in configs:
        nested = ((k, v) for k, v in vars(config).items() if isinstance(v, PreTrainedConfig))
        configs += [(f"{path}.{name}".lstrip("."), value) for name, value in nested]
    same = [path for path, config in configs if config is inner]
    return next(iter(same or [path for path, config in configs if type(config) is type(inner)]), "")


def describe(model, classes):
    name, state, inner = type(model).__name__, model.state_dict(), dict(inner_models(model))
    for part in inner.values():
        if type(part).__name__ not in classes:
            describe(part, classes)

    def own(attribute):
        inherited = {each for part in inner.values() for each in getattr(part, attribute, None) or ()}
        declared = set(getattr(type(model), attribute) or ())
        return declared | set(getattr(model, attribute) or ()) - inherited

    made_in_float32 = {
        rf"(^|\.){re.escape('.'.join(key.split('.')[-2 if key.endswith(('.weight', '.bias')) else -1 :]))}$"
        for key, value in state.items()
        if value.dtype == torch.float32 and not key.startswith(tuple(f"{path}." for path in inner))
    }
    tied = type(model)._tied_weights_keys
    tied = tied if isinstance(tied, dict) and tied == model._tied_weights_keys else {}
    facts = {
        "type": model.config.model_type,
        "prefix": model.base_model_prefix,
        "modules": sorted({key.partition(".")[0] for key in state}),
        "parts": {
            path: [type(part).__name__, config_path(model.config, part.config)]
            for path, part in inner.items()
        },
        "tied": {copy: first for copy, first in tied.items() if copy in state and first in state},
        "ties": bool(tied and getattr(model.config, "tie_word_embeddings", False)),
        "float32": sorted(
            {each.replace("*", ".*") for each in own("_keep_in_fp32_modules_strict")} | made_in_float32
        ),
        "no_float16": sorted(each.replace("*", ".*") for each in own("_keep_in_fp32_modules")),
        "ignored": sorted(own("_keys_to_ignore_on_load_unexpected")),
        "conv1d": sorted({path.rpartition(".")[2] for path, m in model.named_modules() if type(m) is Conv1D}),
        "transposed": any(getattr(module, "is_transposed", False) is True for module in model.modules()),
    }
    classes[name] = {key: value for key, value in facts.items() if value}


def text_of(entries):
    lines = (
        f"{json.dumps(key)}:{json.dumps(entries[key], separators=(',', ':'))}" for key in sorted(entries)
    )
    return "{\n" + ",\n".join(lines) + "\n}"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    classes, unbuilt = {}, {}
    for model_type in list(CONFIG_MAPPING.keys()):
        for cls in classes_of(model_type):
            if (model := built(cls)) is not None:
                describe(model, classes)
            else:
                unbuilt[cls.__name__] = {"type": model_type, "unbuilt": True}
    classes = unbuilt | classes
    rules, first_with = {}, {}
    for name, transforms in conversion_mapping._build_checkpoint_conversion_mapping().items():
        found = [rule(transform) for transform in transforms]
        first = first_with.setdefault(json.dumps(found), name)
        rules[name] = found if first == name else first
    bases = {
        model_type: names if isinstance(names, str) else names[0]
        for model_type, names in modeling_auto.MODEL_MAPPING_NAMES.items()
    }
    source = json.dumps(f"transformers {transformers.__version__} (Apache-2.0)")
    sections = {
        "source": source,
        "rules": text_of(rules),
        "classes": text_of(classes),
        "bases": text_of(bases),
    }
    TABLE.write_text("{\n" + ",\n".join(f'"{name}":{text}' for name, text in sections.items()) + "\n}\n")


if __name__ == "__main__":
    main()

"""What transformers knows of a model and its config does not say, from a table that needs no transformers.

`scripts/write_architectures.py` writes the table.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from loadstone.checkpoints.transforms.layout_rules import Rule, StoredRule, memory_key

Config = Mapping[str, Any]
MAX_DEPTH = 8
_OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


class _Class(msgspec.Struct):
    type: str = ""
    prefix: str = ""
    """The attribute that holds the model without its head."""
    modules: list[str] = []
    """The first parts of its keys in memory."""
    parts: dict[str, tuple[str, str]] = {}
    """The models inside it by path, each with its usual class and the path of its config."""
    tied: dict[str, str] = {}
    ties: bool = False
    """The default of `tie_word_embeddings`."""
    float32: list[str] = []
    no_float16: list[str] = []
    ignored: list[str] = []
    conv1d: list[str] = []
    transposed: bool = False
    unbuilt: bool = False
    """Only its type is known."""


class _Table(msgspec.Struct):
    source: str
    rules: dict[str, list[StoredRule] | str]
    """By class or model type. A string names another entry."""
    classes: dict[str, _Class]
    bases: dict[str, str]


@cache
def table() -> _Table:
    return msgspec.json.decode((files(__package__) / "architectures.json").read_bytes(), type=_Table)


@dataclass
class Architecture:
    """A model class under one config, with the models inside it. Keys are those in memory."""

    name: str
    config: Config
    prefix: str
    base: str | None
    """The class of the model without its head, if it has a head."""
    modules: frozenset[str]
    base_modules: frozenset[str]
    """The same for the model without its head, whose keys load too."""
    rules: list[Rule] = field(default_factory=list)
    tied: dict[str, str] = field(default_factory=dict)
    """Each key that `save_pretrained` leaves out, and the key that it equals."""
    float32: list[str] = field(default_factory=list)
    """Patterns of the keys that stay float32 in any dtype."""
    no_float16: list[str] = field(default_factory=list)
    """Patterns of the keys that stay float32 in a float16 model only."""
    ignored: list[str] = field(default_factory=lambda: list(_OLD_BUFFERS))
    """Patterns of the keys that a file may hold and the model does not use."""
    conv1d: set[str] = field(default_factory=set)
    """The names of its linear layers whose weights are (in, out)."""
    transposed_experts: bool = False
    """Whether fused experts are (experts, in, out)."""
    text_model: str = ""
    """The path of the language model inside a multimodal one, which transformers also loads alone."""
    has_all_rules: bool = True
    """False where the table does not know which models are inside it, and one of them has rules."""


def is_custom(config: Config) -> bool:
    """Whether the folder brings the model's code."""
    mapped = config.get("auto_map")
    return isinstance(mapped, dict) and any(str(name).startswith("AutoModel") for name in mapped)


def named_class(config: Config) -> str | None:
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    return name.removeprefix("FSDP") if isinstance(name, str) else None


def classes_of(model_type: object) -> list[str]:
    return [name for name, facts in table().classes.items() if facts.type == model_type]


def class_for_task(config: Config, task: str | None, modules: set[str]) -> str | None:
    """The class of this model type that has the outermost `modules`, for one of PEFT's task types."""
    names = [
        name for name in classes_of(config.get("model_type")) if modules <= {*table().classes[name].modules}
    ]
    if (own := named_class(config)) in names:
        return own
    names = [name for name in names if name.endswith(_TASKS.get(task or "", ""))]
    return names[0] if len(names) == 1 else None


def architecture_of(config: Config | None, keys: Collection[str]) -> Architecture | None:
    """None for a model that the table lacks. Where the config names no class, the keys choose one."""
    if not config:
        return None
    if (name := named_class(config)) in table().classes and name:
        return architecture_named(name, config)
    names = sorted(classes_of(config.get("model_type")), key=lambda each: "ForCausalLM" not in each)
    options = (architecture_named(each, config) for each in names)
    best = max(options, key=lambda option: fit(option, keys), default=None)
    # A class of the user's own is taken for one of the table only if its modules are the same.
    return best if best and (name is None or fit(best, keys) == 1) else None


def first_parts(keys: Collection[str]) -> set[str]:
    return {key.partition(".")[0] for key in keys}


def fit(architecture: Architecture, keys: Collection[str]) -> float:
    """How much of the model's outermost modules the keys name, in either layout: from 0 to 1."""
    kinds = {re.sub(r"\.\d+\.", ".0.", key) for key in keys}
    scores = []
    for names in (kinds, {memory_key(architecture.rules, key) for key in kinds}):
        found = first_parts({*names, *(copy for copy, first in architecture.tied.items() if first in names)})
        scores.append(len(found & architecture.modules) / (len(found | architecture.modules) or 1))
    return max(scores)


def has_any_module(architecture: Architecture, keys: Collection[str]) -> bool:
    known = architecture.modules | architecture.base_modules | {architecture.prefix}
    names = (name for key in keys for name in (key, memory_key(architecture.rules, key)))
    return not architecture.modules or any(name.partition(".")[0] in known for name in names)


def matches(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def legacy_rules() -> list[Rule]:
    """Names of earlier releases, which every model loads and none writes."""
    return [replace(rule, kind="prefix") for rule in _rules_under("legacy") or ()]


def _rules_under(name: str) -> list[Rule] | None:
    stored = table().rules.get(name)
    if isinstance(stored, str):
        return _rules_under(stored)
    return None if stored is None else [Rule.of(each) for each in stored]


def architecture_named(name: str, config: Config) -> Architecture:
    root = table().classes[name]
    base_name = root.parts[root.prefix][0] if root.prefix in root.parts else None
    base = table().classes.get(base_name or name, root)
    found = Architecture(
        name, config, root.prefix, base_name, frozenset(root.modules), frozenset(base.modules)
    )
    claimed: dict[str, list[str]] = {}

    def is_claimed(label: str, path: str) -> bool:
        return any(not outer or path.startswith(f"{outer}.") for outer in claimed.get(label, ()))

    for path, each, own in _models_in(name, config):
        facts, start = table().classes[each], f"{path}." if path else ""
        if own is config.get("text_config") and not found.text_model:
            found.text_model = path
        found.float32 += facts.float32
        found.no_float16 += facts.no_float16
        found.ignored += facts.ignored
        found.conv1d.update(facts.conv1d)
        found.transposed_experts |= facts.transposed
        if own.get("tie_word_embeddings", facts.ties or _text_ties(own)):
            found.tied |= {start + copy: start + first for copy, first in facts.tied.items()}
        # As in transformers: a class's rules go before its type's, and neither apply again inside it.
        model_type = str(own.get("model_type"))
        label = next((known for known in (each, model_type) if known in table().rules), facts.type)
        rules = None if is_claimed(each, path) or is_claimed(label, path) else _rules_under(label)
        if rules is not None:
            scope = path.removeprefix(root.prefix).removeprefix(".")
            starts = (_dotted(root.prefix) + _dotted(scope), _dotted(scope)) if path else ("",)
            found.rules += [replace(rule, scope=starts) for rule in rules]
            for taken in {each, label}:
                claimed.setdefault(taken, []).append(path)
        if facts.unbuilt and not is_custom(config):
            found.has_all_rules &= not has_rules_inside(own)
    # A config keeps its auto_map when transformers' own class is trained. Only fused experts prove that.
    if is_custom(config) and not any(step.do == "stack" for rule in found.rules for step in rule.steps):
        found.rules = []
    return found


def _dotted(path: str) -> str:
    return f"{path}." if path else ""


def _text_ties(config: Config) -> bool:
    text = config.get("text_config")
    return isinstance(text, dict) and bool(text.get("tie_word_embeddings"))


def _models_in(
    name: str, config: Config, path: str = "", depth: int = 0
) -> Iterator[tuple[str, str, Config]]:
    """The path, class and config of a model, and of each one inside it."""
    yield path, name, config
    for attribute, (inner, config_path) in table().classes[name].parts.items() if depth < MAX_DEPTH else ():
        own: Any = config
        for key in filter(None, config_path.split(".")):
            own = own[key] if isinstance(own.get(key), dict) else {}
        model_type = own.get("model_type") if config_path else None
        if isinstance(model_type, str) and model_type != table().classes[inner].type:
            # The part is whichever model its own config names.
            heads = [each for each in classes_of(model_type) if _role(each) == _role(inner) != ""]
            inner = next(iter(heads), table().bases.get(model_type, inner))
        if inner in table().classes:
            yield from _models_in(inner, own, f"{path}.{attribute}".removeprefix("."), depth + 1)


def _role(name: str) -> str:
    found = re.search(r"(For[A-Z]\w+|Backbone)$", name)
    return found[0] if found else ""


def nested_configs(config: Config, depth: int = 0) -> Iterator[Config]:
    yield config
    for value in config.values() if depth < MAX_DEPTH else ():
        if isinstance(value, dict):
            yield from nested_configs(value, depth + 1)


def has_rules_inside(config: Config) -> bool:
    return any(_has_rules(each.get("model_type")) for each in nested_configs(config))


def _has_rules(model_type: object) -> bool:
    names = [model_type, *classes_of(model_type)] if isinstance(model_type, str) else []
    return any(rule.kind != "prefix" for name in names for rule in _rules_under(name) or ())

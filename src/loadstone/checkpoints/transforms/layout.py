"""The two layouts of a transformers model: the one in memory, and the published one that is on disk."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from loadstone.checkpoints.transforms.architectures import (
    Architecture,
    Config,
    architecture_of,
    classes_of,
    first_parts,
    has_rules_inside,
    is_custom,
    legacy_rules,
)
from loadstone.checkpoints.transforms.layout_rules import Rule, memory_key, to_disk, to_memory
from loadstone.checkpoints.transforms.layout_steps import Slots, loaded, saved, swapped
from loadstone.errors import MismatchError, UsageError
from loadstone.tensors.casts import cast
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor


def published_layout(weights: Weights, config: Config | None) -> Weights:
    """The names and shapes that `save_pretrained` writes. Weights that have them already stay as they are."""
    architecture = architecture_of(config, weights)
    if architecture is None or is_published(architecture, weights):
        return weights
    if not is_expressible(architecture, weights):
        raise UsageError(
            f"loadstone cannot write the published layout of {architecture.name}. Convert to a .safetensors "
            "file, load that into the model with load_state_dict, and call save_pretrained."
        )
    if not architecture.rules or (is_custom(architecture.config) and not _has_fused_experts(weights)):
        return weights
    routes = {key: to_disk(architecture.rules, key) for key in weights}
    members: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in sorted(routes, key=lambda key: routes[key].position):
        members[routes[key].keys].append(key)
    result: dict[str, Tensor] = {}
    for names in dict.fromkeys(route.keys for route in routes.values()):
        first = members[names][0]
        slots = [[weights[key]] for key in members[names]]
        rule = routes[first].rule
        if len(slots) != (len(rule.saving.patterns) if rule else 1):
            raise MismatchError(
                f"{names[0]} of {architecture.name} cannot be made from {', '.join(members[names])}. "
                "Check that the config belongs to these weights, and that none is left out."
            )
        if rule:
            _refuse_quantized(first, weights)
            slots = saved(first, rule, slots, architecture.config)
        for name, slot in zip(names, slots, strict=True):
            result |= {name.replace("*", str(number)): tensor for number, tensor in enumerate(slot)}
    return result


def has_unknown_layout(config: Config, weights: Weights) -> bool:
    """Whether the table lacks this model, though it has parts that transformers stores another way."""
    if "model_type" not in config or is_custom(config) or architecture_of(config, weights):
        return False
    is_new = not classes_of(config["model_type"])
    return (_has_fused_experts(weights) and (is_new or has_rules_inside(config))) or (
        is_new and any(key.startswith("model.language_model.") for key in weights)
    )


def _has_fused_experts(weights: Weights) -> bool:
    return any(".experts." in key and len(tensor.shape) == 3 for key, tensor in weights.items())


def is_expressible(architecture: Architecture, keys: Collection[str]) -> bool:
    unknown = [rule for rule in architecture.rules if rule.kind == "unknown"]
    return architecture.has_all_rules and not any(r.find(r.saving, key) for r in unknown for key in keys)


def is_published(architecture: Architecture, keys: Collection[str]) -> bool:
    """Whether more of the keys speak for the published layout than for the one in memory."""
    rules = [rule for rule in architecture.rules if rule.kind != "prefix"]
    kinds = {re.sub(r"\.\d+\.", ".0.", key) for key in keys} if rules else ()
    votes = sum(_vote(rules, architecture.modules, key) for key in kinds)
    return votes > 0 if votes or not rules else not first_parts(keys) <= architecture.modules


def _vote(rules: list[Rule], modules: Collection[str], key: str) -> int:
    """1 for a key that only loading changes, and -1 for one that only saving does."""
    in_memory, on_disk = memory_key(rules, key), to_disk(rules, key).keys[0].replace("*", "0")
    if key.partition(".")[0] in modules and in_memory.partition(".")[0] not in modules:
        # The rule is for the same model with a head, which puts its name in front.
        inner = in_memory.partition(".")[2]
        in_memory = inner if inner.partition(".")[0] in modules else key
    if key in (in_memory, on_disk):
        return (in_memory != key) - (on_disk != key)
    # A rule may match its own result, and then goes on changing it. The other direction is the real one.
    return (memory_key(rules, in_memory) == in_memory) - (to_disk(rules, on_disk).keys == (on_disk,))


def _refuse_quantized(key: str, weights: Weights) -> None:
    tensor = weights[key]
    if tensor._element.itemsize == 1 and len(tensor.shape) > 1:
        raise UsageError(
            f"{key} is quantized, and the published layout would cut it apart from its scales. "
            "Pass --dtype for its real values, or convert to a .safetensors file."
        )


@dataclass
class _Group:
    """Stored keys that are loaded together, and the keys that they become."""

    names: tuple[str, ...]
    rule: Rule | None
    slots: dict[int, list[str]] = field(default_factory=dict)

    @property
    def stored(self) -> list[list[str]]:
        return [sorted(self.slots[position], key=_by_number) for position in sorted(self.slots)]


def _by_number(key: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", key)]


class InMemory:
    """Stored weights of either layout, under the names and in the shapes that the loaded model has."""

    def __init__(self, stored: Weights, architecture: Architecture | None) -> None:
        self.stored = stored
        self.is_published = architecture is not None and is_published(architecture, stored)
        self._config = architecture.config if architecture else {}
        self._prefix = f"{architecture.prefix}." if architecture and architecture.prefix else ""
        self._text_model = architecture.text_model if architecture else ""
        self._rules = [*architecture.rules, *legacy_rules()] if architecture else []
        self._prefix_rules = [rule for rule in self._rules if rule.kind == "prefix"]
        self._groups: dict[str, _Group] = {}
        for key in stored:
            route = to_memory(self._rules if self.is_published else self._prefix_rules, key)
            group = self._groups.get(route.keys[0])
            if group is None or route.rule is None:
                group = _Group((key,) if group else route.keys, route.rule)
                self._groups |= dict.fromkeys(group.names, group)
            group.slots.setdefault(route.position, []).append(key)

    @property
    def names(self) -> Collection[str]:
        return self._groups.keys()

    def find(self, name: str) -> str | None:
        """This model's name for a key of a live model, which an earlier transformers may have built."""
        spellings = [name, memory_key(self._prefix_rules, name)]
        if (later := to_memory(self._rules, name)).rule is None:
            spellings.append(later.keys[0])
        options = list(self._with_and_without_prefix(spellings))
        if self._text_model:
            options += [f"{self._text_model}.{each}" for each in (name, name.removeprefix("model."))]
        return next((each for each in options if each in self._groups), None)

    def find_stored(self, name: str) -> str | None:
        """The stored key of a layer that is no longer one of its own in memory, such as one expert."""
        return next((key for key in self._with_and_without_prefix([name]) if key in self.stored), None)

    def _with_and_without_prefix(self, names: list[str]) -> Iterable[str]:
        return [*names, *(n.removeprefix(self._prefix) for n in names), *(self._prefix + n for n in names)]

    def stored_keys(self, name: str) -> list[str]:
        return [key for slot in self._groups[name].slots.values() for key in slot]

    def loads_either_way(self, name: str) -> bool:
        rule = to_memory(self._rules, name).rule
        return rule is not None and any(step.do == "either_way" for step in rule.steps)

    def in_shape(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """`self[name]`, with its axes swapped if it loads in either order and `shape` is the other one."""
        return self._turned(name, self[name], shape)

    def __getitem__(self, name: str) -> Tensor:
        group = self._groups[name]
        slots: Slots = [[self.stored[key] for key in slot] for slot in group.stored]
        if group.rule:
            if len(slots) != len(group.rule.loading.patterns):
                raise MismatchError(f"{name} lacks some of its parts. Check that the model is complete.")
            slots = loaded(name, group.rule, slots, self._config)
        return slots[group.names.index(name)][0]

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """New values for some of `names`, under this model's stored keys and in its layout."""
        result: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            group = self._groups[name]
            slots = [
                [tensors[each] if each in tensors else cast(self[each], tensor._element)]
                for each in group.names
            ]
            if group.rule:
                slots = saved(name, group.rule, slots, self._config)
            if list(map(len, slots)) != list(map(len, group.stored)):
                raise MismatchError(
                    f"{name} has the shape {tensor.shape}, which does not give the tensors that the base "
                    "has for it. Check that the base is the model that was trained."
                )
            for keys, slot in zip(group.stored, slots, strict=True):
                result |= {
                    key: self._turned(key, each, self.stored[key].shape)
                    for key, each in zip(keys, slot, strict=True)
                }
        return result

    def _turned(self, key: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Some experts load in either order of their axes. This gives the one that has `shape`."""
        rule = to_memory(self._rules, key).rule if tensor.shape != shape else None
        for step in rule.steps if rule and len(tensor.shape) == 3 else ():
            if step.do == "either_way":
                return swapped(tensor, step.axis, step.other)
        return tensor

"""One difference between a model's keys in memory and on disk, and how it changes a name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

Kind = Literal["rename", "prefix", "convert", "unknown"]
"""Loading follows a "prefix", and saving a new model does not. "convert" also moves values."""


class Step(msgspec.Struct, frozen=True):
    """What happens to the values on their way from disk to memory."""

    do: str
    axis: int = 0
    other: int = 0
    config: str | None = None
    only: tuple[str, ...] | None = None


class Side(msgspec.Struct, array_like=True, frozen=True):
    """Patterns that find the keys of one layout, and what the matches are called in the other."""

    patterns: tuple[str, ...]
    names: tuple[str, ...]


class StoredRule(msgspec.Struct, array_like=True):
    kind: Kind
    loading: Side
    saving: Side
    steps: tuple[Step, ...] = ()


class Found(NamedTuple):
    position: int
    """Which of the side's patterns matched."""
    keys: tuple[str, ...]
    """The key under each of the side's names. A `*` stands for the number of an expert."""


@dataclass(frozen=True)
class Rule:
    kind: Kind
    loading: Side
    saving: Side
    steps: tuple[Step, ...]
    scope: tuple[str, ...] = ("",)
    """The prefixes of the inner model that it belongs to."""

    @staticmethod
    def of(stored: StoredRule) -> "Rule":
        return Rule(stored.kind, stored.loading, stored.saving, stored.steps)

    def find(self, side: Side, key: str) -> Found | None:
        start = next((start for start in self.scope if key.startswith(start)), None)
        if start is None:
            return None
        rest = key[len(start) :]
        matches = [
            (found, n) for n, pattern in enumerate(side.patterns) if (found := re.search(pattern, rest))
        ]
        if not matches:
            return None
        found, position = min(matches, key=lambda match: (match[0].start(), -match[0].end()))
        names = (name.replace(r"\1", found[1] or "") if found.re.groups else name for name in side.names)
        return Found(position, tuple(start + rest.replace(found[0], name, 1) for name in names))

    def renamed(self, side: Side, key: str) -> str:
        found = self.find(side, key)
        return key if found is None else found.keys[found.position if len(found.keys) > 1 else 0]


class Route(NamedTuple):
    """Where one key goes in the other layout."""

    keys: tuple[str, ...]
    rule: Rule | None = None
    """The conversion that it takes part in."""
    position: int = 0
    """Which of the conversion's inputs it is."""


def _converted(rules: Iterable[Rule], key: str, loading: bool) -> Route:
    for rule in rules:
        if rule.kind == "convert" and (found := rule.find(rule.loading if loading else rule.saving, key)):
            return Route(found.keys, rule, found.position)
    return Route((key,))


def to_memory(rules: Sequence[Rule], key: str) -> Route:
    for rule in rules:
        if rule.kind in ("rename", "prefix"):
            key = rule.renamed(rule.loading, key)
    return _converted(rules, key, loading=True)


def to_disk(rules: Sequence[Rule], key: str) -> Route:
    route = _converted(reversed(rules), key, loading=False)
    keys = route.keys
    for rule in reversed(rules):
        if rule.kind == "rename":
            keys = tuple(rule.renamed(rule.saving, each) for each in keys)
    return route._replace(keys=keys)


def memory_key(rules: Sequence[Rule], key: str) -> str:
    return to_memory(rules, key).keys[0]

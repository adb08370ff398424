"""Finds a model's weights among everything else in a checkpoint."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loadstone.checkpoints.formats.base import Container
from loadstone.checkpoints.formats.trainers.one_shard import Shard, find_shard
from loadstone.checkpoints.weights.live_keys import LiveKeys, is_leaf, is_wrapper_tensor
from loadstone.checkpoints.weights.paths import TensorGraph
from loadstone.checkpoints.weights.placeholders import find_flat_buffer, find_valueless, refuse_valueless
from loadstone.checkpoints.weights.quantized.real_values import Dequantized, Quantized
from loadstone.checkpoints.weights.roles import (
    CONVENTIONS,
    Roles,
    is_optimizer,
    is_parameter,
    is_state_dict,
    is_whole_model,
    may_be_the_model,
)
from loadstone.errors import UsageError
from loadstone.pickles.context import Context
from loadstone.pickles.graph import Edge
from loadstone.pickles.stub import Stub

_WRAPPERS = CONVENTIONS[:5]
_MAX_SEARCH_DEPTH = 8
_FAR_LARGER = 10
ALLOW_PARTIAL = "allow_partial=True gives what it holds"


@dataclass(frozen=True)
class Choice:
    """`path` is None where nothing decides among the candidates, and "" for the whole file."""

    path: str | None
    others: list[str]


def _has_floats(tensors: dict[str, Any]) -> bool:
    return any(t.shape and "float" in getattr(t, "dtype_name", "float") for t in tensors.values())


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


class Weights:
    def __init__(
        self, graph: TensorGraph, starts: list[Edge], container: Container, context: Context
    ) -> None:
        """`context` is that of the describing pass."""
        self._name = context.name
        self._graph = graph
        self._starts = starts
        self._root = graph.roots[0]
        self._container = container
        self._edges = LiveKeys(graph, container.script_weights()).edges
        self._roles = Roles(self._edges)
        self._one_shard = find_shard(container, context, self._root)

    @cached_property
    def shard(self) -> Shard | None:
        """Why the weights that would be taken are not the whole model."""
        if (found := self._one_shard) and found.has_partial_tensors:
            return found
        return find_flat_buffer(self._chosen) or found

    @cached_property
    def _chosen(self) -> dict[str, Any]:
        path = self._choice.path
        if path is None:
            return {}
        weights = self._tensors_at(path, is_default=True)
        for buffers in self._collections.values():
            weights |= buffers
        return weights

    @cached_property
    def _collections(self) -> dict[str, dict[str, Any]]:
        """Flax keeps buffers, such as batch statistics, beside `params` in trees of the same layers."""
        outer, _, last = (self._choice.path or "").rpartition(".")
        if last != "params":
            return {}
        taken = set(self._tensors_at(_joined(outer, last), is_default=False))
        layers = {key.partition(".")[0] for key in taken if "." in key}
        found = {}
        for name, node in self._edges(self._find(outer)):
            if (
                isinstance(node, dict)
                and not is_state_dict(node)
                and not self._roles.is_training_state(name, node)
            ):
                tensors = self._graph.flatten([("", node)], self._edges, whole=True)
                has_layers = name == "batch_stats" or any(key.partition(".")[0] in layers for key in tensors)
                if has_layers and taken.isdisjoint(tensors):  # an average of the weights has their own keys
                    found[_joined(outer, name)] = tensors
                    taken.update(tensors)
        return found

    def other_sets(self) -> dict[str, dict[str, Any]]:
        """The weights outside those that are chosen, such as an average or a head, by their outermost key."""
        taken = {self._choice.path, *self._collections}
        found: dict[str, dict[str, Any]] = {}

        def edges(node: Any) -> list[Edge]:
            return [
                (name, child)
                for name, child in self._edges(node)
                if id(child) not in left_out and not self._roles.is_training_state(name, child)
            ]

        left_out = {id(self._find(path)) for path in taken if path is not None}
        for name, node in () if id(self._root) in left_out else edges(self._root):
            tensors = self._graph.flatten([(name, node)], edges, whole=True)
            if _has_floats(tensors):
                found[name] = tensors
        return found

    @property
    def notes(self) -> list[str]:
        """What a user should know before relying on these weights."""
        own = [self.shard.message[0].upper() + self.shard.message[1:]] if self.shard else []
        return own + self._container.notes

    @property
    def problems(self) -> list[str]:
        """Why the weights would be refused, for a report that refuses nothing."""
        found = (self._container.incomplete, find_valueless(self._chosen))
        return [problem[0].upper() + problem[1:] for problem in found if problem]

    def choose(self) -> Choice:
        taken = tuple(f"{path}." for path in self._collections)
        path, others = self._choice.path, [c for c in self._choice.others if not f"{c}.".startswith(taken)]
        if path is not None:  # a group of integers alone, such as a random state, is no other set of weights
            others = [
                c
                for c in others
                if _has_floats(self._graph.flatten([("", self._candidates[c])], self._edges))
            ]
        return Choice(path, others)

    @cached_property
    def _choice(self) -> Choice:
        candidates = self._candidates
        has_a_model = any(map(is_whole_model, candidates.values()))
        contenders = [
            c for c, node in candidates.items() if not (has_a_model and self._roles.is_settings(node))
        ]
        path = self._container.weights_path
        if path is None:
            by_convention = self._by_convention(has_a_model)
            if by_convention.path is None:
                return by_convention
            path = by_convention.path or None
        if path is not None:
            return Choice(path, [c for c in candidates if c and path and not f"{c}.".startswith(f"{path}.")])
        # Arrays in the root, or within one object of an unknown class, count as one set of weights.
        is_one_piece = "" in candidates or type(self._root) is Stub
        if not candidates or (is_one_piece and not has_a_model):
            return Choice("", [])
        if len(contenders) > 1:
            return Choice(None, [*candidates])
        return Choice(contenders[0], [c for c in candidates if c not in contenders])

    def _by_convention(self, has_a_model: bool) -> Choice:
        """Follows the usual keys, for as long as that does not leave the model behind."""
        roles = self._roles
        path, node = "", self._root
        for keys in (CONVENTIONS, _WRAPPERS, _WRAPPERS):
            inner = {} if is_whole_model(node) else dict(self._edges(node))
            present = [key for key in keys if key in inner and not is_leaf(inner[key])]
            present = [key for key in present if not (has_a_model and roles.is_settings(inner[key]))]
            if not present or (len(inner) > 1 and roles.is_layer_tree(node)):
                break
            key = next((key for key in present if not self._is_only_numbers(inner[key])), present[0])
            beside = [edge for edge in inner.items() if is_leaf(edge[1]) and edge[1].shape != ()]
            is_named = roles.has_parameters(inner[key])
            if any(map(is_parameter, beside)):
                if not is_whole_model(inner[key]):
                    break
                return Choice(None, [path, _joined(path, key)])
            if is_named:
                # An average of the weights is as large as they are. What is far larger is another model.
                contenders = [
                    _joined(path, other)
                    for other in present
                    if other != key and self._size(inner[other]) > _FAR_LARGER * self._size(inner[key])
                ]
            else:
                count = len(self._graph.flatten([("", inner[key])], self._edges))
                contenders = [path] if len(beside) > count else []
                contenders += [
                    _joined(path, other)
                    for other, child in inner.items()
                    if other != key
                    and may_be_the_model(other)
                    and not is_leaf(child)
                    and not is_optimizer(child)
                    if roles.has_parameters(child) or (other in _WRAPPERS and len(self._edges(child)) > count)
                ]
            if contenders:
                return Choice(None, [_joined(path, key), *contenders])
            path, node = _joined(path, key), inner[key]
        return Choice(path, [])

    def _size(self, node: Any) -> int:
        return sum(tensor.size for tensor in self._graph.flatten([("", node)], self._edges).values())

    def _is_only_numbers(self, node: Any) -> bool:
        edges = self._edges(node)
        return not is_whole_model(node) and all(is_leaf(child) and child.shape == () for _, child in edges)

    def refuse_partial(self, *, builds_shards: bool) -> None:
        """For a caller that takes the whole file. With `builds_shards`, it gets real DTensors."""
        shard = None if builds_shards else self._one_shard
        problem = self._container.incomplete
        if shard and shard.has_partial_tensors and not shard.is_marked:
            problem = shard.message
        if problem:
            raise UsageError(f"{self._name}: {problem} Otherwise, {ALLOW_PARTIAL}.")
        for path in self._candidates if self._choice.path is None else [self._choice.path]:
            weights = self._tensors_at(path, is_default=True)
            if (is_whole_model(node := self._find(path)) and not is_leaf(node)) or any(
                map(is_parameter, weights.items())
            ):
                refuse_valueless(self._name, weights, ALLOW_PARTIAL)

    def select(
        self, select: str | None, *, marked_shards: bool = False, allow_partial: bool = False
    ) -> dict[str, Any]:
        """The tensors under `select`, with the keys that the live object's state_dict() would give.

        One shard is not taken for the weights, unless its keys say what it is and `marked_shards` is set.
        """
        if self._container.incomplete and not allow_partial:
            raise UsageError(f"{self._name}: {self._container.incomplete}")
        if select is None:
            shard = None if allow_partial else self.shard
            if shard and shard.has_partial_tensors and not (marked_shards and shard.is_marked):
                raise UsageError(f"{self._name}: {shard.message}")
            if self._choice.path is None:
                raise self._undecided("it holds several sets of tensors, and no convention decides")
        elif not isinstance(select, str):
            raise UsageError(f"select must be a path such as 'model', not {select!r}.")
        if weights := dict(self._chosen) if select is None else self._tensors_at(select, is_default=False):
            return weights
        if (path := select or self._choice.path) and select != "" and self._find(path) is None:
            raise self._undecided(f"there are no tensors under {path!r}")
        raise UsageError(
            f"{self._name}: it holds no weights. Any other tensors are in `tensors` (--all), and "
            "metadata() and load() give its other values."
        )

    def _tensors_at(self, path: str, *, is_default: bool) -> dict[str, Any]:
        node = self._find(path)
        if node is None:
            return self._under_prefix(path) if path else {}
        starts = [(path if is_leaf(node) else "", node)]
        if is_default and isinstance(node, dict | list | tuple | Stub) and not is_whole_model(node):
            starts = self._without_training_state(node)
        return self._graph.flatten(starts, self._edges, whole=True)

    def _find(self, path: str) -> Any:
        return self._graph.find(self._starts, path) if path else self._root

    def _without_training_state(self, node: Any) -> list[Edge]:
        if self._roles.is_training_state("", node):
            return []
        # A set of weights that was found inside stays, whatever its key.
        holders = {path.partition(".")[0] for path in self._candidates if not self._has_weights(node)}
        return [
            edge
            for edge in self._edges(node)
            if edge[0] in holders or not self._roles.is_training_state(*edge)
        ]

    def module_versions(self, select: str | None) -> OrderedDict[str, Any]:
        """The `_metadata` of the state dicts that `select` takes in, by the prefixes of its keys."""
        path = self._choice.path or "" if select is None else select
        parts = path.split(".")[:100] if path else []
        versions: OrderedDict[str, Any] = OrderedDict()
        for count in range(len(parts), -1, -1):
            if is_state_dict(node := self._find(".".join(parts[:count]))):
                inside = "".join(f"{part}." for part in parts[count:])
                found = ((key, facts) for key, facts in _versions_in(node) if f"{key}.".startswith(inside))
                return OrderedDict((key[len(inside) :], facts) for key, facts in found)
        for candidate, node in self._candidates.items():
            if is_state_dict(node) and (not path or candidate.startswith(f"{path}.")):
                prefix = candidate[len(path) :].removeprefix(".")
                versions.update(
                    (f"{prefix}.{key}" if key else prefix, facts) for key, facts in _versions_in(node)
                )
        return versions

    @cached_property
    def quantized(self) -> Quantized:
        return Quantized(self._name, self._graph, self._graph.flatten(self._starts), self._container)

    def dequantized(self, chosen: Mapping[str, Any], *, casts: bool, raw: bool) -> Dequantized:
        """`chosen`, fit for a conversion that `casts` or does not. `raw` asks for the stored parts."""
        return (
            Dequantized(dict(chosen))
            if raw and not casts
            else self.quantized.dequantized(chosen, casts=casts)
        )

    def _under_prefix(self, select: str) -> dict[str, Any]:
        """A path may also end in the middle of the dotted keys of a flat state dict."""
        everything = self._graph.flatten(self._starts, self._edges, whole=True)
        if select in everything:
            return {select: everything[select]}
        prefix = f"{select}."
        return {path.removeprefix(prefix): v for path, v in everything.items() if path.startswith(prefix)}

    def _undecided(self, problem: str) -> UsageError:
        candidates = list(dict.fromkeys([*self._candidates, *self._choice.others])) or [""]
        listed = ", ".join(repr(path) for path in candidates[:30])
        more = f" and {len(candidates) - 30} more" if len(candidates) > 30 else ""
        return UsageError(
            f"{self._name}: {problem}. The candidates are {listed}{more}. Pass one as select= "
            "(--select), or '' for the whole file."
        )

    def _has_weights(self, node: Any) -> bool:
        """A lone number, such as the best loss, does not make its dict a set of weights."""
        return any(
            (child.shape != () if is_leaf(child) else is_wrapper_tensor(child)) and may_be_the_model(name)
            for name, child in self._edges(node)
        )

    @cached_property
    def _candidates(self) -> dict[str, Any]:
        found = {}
        seen = {id(self._root)}
        pending = deque([("", self._root, 0)])
        while pending:
            path, node, depth = pending.popleft()
            if is_whole_model(node) or self._roles.is_layer_tree(node):
                found[path] = node
                continue
            if is_optimizer(node) or self._roles.is_random_state(node):
                continue
            if self._has_weights(node):
                found[path] = node
                if path:
                    continue
            for name, child in self._edges(node):
                is_tensor = is_leaf(child) or is_wrapper_tensor(child)
                if (
                    not is_tensor
                    and id(child) not in seen
                    and depth < _MAX_SEARCH_DEPTH
                    and may_be_the_model(name)
                ):
                    seen.add(id(child))
                    pending.append((_joined(path, name)[:1000], child, depth + 1))
        return found


def _versions_in(state_dict: Any) -> list[tuple[str, Any]]:
    stored = state_dict._metadata if isinstance(state_dict._metadata, dict) else {}
    return [
        (key, dict(facts)) for key, facts in dict.items(stored) if type(key) is str and type(facts) is dict
    ]

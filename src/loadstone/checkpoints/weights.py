"""Finds a model's weights among everything else in a checkpoint."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoints.paths import TensorGraph
from loadstone.errors import UsageError
from loadstone.pickles.graph import Edge
from loadstone.pickles.stub import Stub, attributes, describe, is_module
from loadstone.tensors.composite import Composite
from loadstone.tensors.tensor import Tensor

CONVENTIONS = (
    *("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "weights"),
    *("params", "ema_state_dict", "state_dict_ema", "model_ema", "ema_model", "ema", "params_ema"),
)
"""The top-level keys that hold the weights, in order of preference."""

_WRAPPERS = CONVENTIONS[:5]
# What sits under these keys is never the model, whatever it looks like.
_NOT_THE_MODEL = re.compile(
    r"(.*_)?(optim|optimizers?|(lr_)?schedulers?|scaler|rng)(_.*|\d*)|opts?|hyper_?param(eter)?s|hparams"
    r"|(train_|training_)?args|cfg|config|callbacks|loops",
    re.IGNORECASE,
)
_MAX_SEARCH_DEPTH = 8


@dataclass(frozen=True)
class Choice:
    """`path` is None where nothing decides among the candidates, and "" for the whole file."""

    path: str | None
    others: list[str]


def _is_script_object(node: Any) -> bool:
    return type(node) is Stub and describe(node).name.startswith("__torch__.")


def _is_leaf(node: Any) -> bool:
    return type(node) in (Tensor, Composite)


class Weights:
    def __init__(
        self, name: str, graph: TensorGraph, starts: list[Edge], script: dict[str, list[str]]
    ) -> None:
        self._name = name
        self._graph = graph
        self._starts = starts
        self._root = graph.roots[0]
        self._script = script

    def choose(self) -> Choice:
        path, node = "", self._root
        for keys in (CONVENTIONS, _WRAPPERS, _WRAPPERS):
            inner = {} if self._is_complete(node) else dict(self._graph.edges(node))
            key = next((key for key in keys if key in inner and not _is_leaf(inner[key])), None)
            if key is None:
                break
            path, node = f"{path}.{key}" if path else key, inner[key]
        candidates = self._candidates()
        if path:
            return Choice(path, [c for c in candidates if c and not f"{c}.".startswith(f"{path}.")])
        # Arrays in the root, or within one object of an unknown class, are all of a piece.
        is_one_piece = "" in candidates or type(self._root) is Stub
        if not candidates or (is_one_piece and not any(map(self._is_complete, candidates.values()))):
            return Choice("", [])
        return Choice(None, [*candidates]) if len(candidates) > 1 else Choice(next(iter(candidates)), [])

    def select(self, select: str | None) -> dict[str, Any]:
        """The tensors under `select`, with the keys that the live object's state_dict() would give."""
        if select is None:
            choice = self.choose()
            if choice.path is None:
                raise self._undecided("it holds several sets of tensors, and no convention decides")
            select = choice.path
        if not isinstance(select, str):
            raise UsageError(f"select must be a path such as 'model', not {select!r}.")
        node = self._graph.find(self._starts, select) if select else self._root
        if node is None:
            return self._under_prefix(select)
        weights = self._graph.flatten([(select if _is_leaf(node) else "", node)], self._edges, whole=True)
        if not weights:
            raise UsageError(
                f"{self._name}: it holds no weights. metadata() and load() give its other values."
            )
        return weights

    def _under_prefix(self, select: str) -> dict[str, Any]:
        """A path may also end in the middle of the dotted keys of a flat state dict."""
        everything = self._graph.flatten(self._starts, self._edges, whole=True)
        if select in everything:
            return {select: everything[select]}
        prefix = f"{select}."
        found = {path.removeprefix(prefix): v for path, v in everything.items() if path.startswith(prefix)}
        if not found:
            raise self._undecided(f"there are no tensors under {select!r}")
        return found

    def _undecided(self, problem: str) -> UsageError:
        candidates = [*self._candidates()] or [""]
        listed = ", ".join(repr(path) for path in candidates[:30])
        more = f" and {len(candidates) - 30} more" if len(candidates) > 30 else ""
        return UsageError(
            f"{self._name}: {problem}. The candidates are {listed}{more}. Pass one as select= "
            "(--select), or '' for the whole file."
        )

    def _is_complete(self, node: Any) -> bool:
        """A module, or a dict that a module's state_dict() made. Neither is looked into."""
        is_state_dict = isinstance(node, dict) and "_metadata" in getattr(node, "__dict__", ())
        return is_state_dict or is_module(node) or _is_script_object(node) or _is_leaf(node)

    def _candidates(self) -> dict[str, Any]:
        found = {}
        seen = {id(self._root)}
        pending = deque([("", self._root, 0)])
        while pending:
            path, node, depth = pending.popleft()
            if self._is_complete(node):
                found[path] = node
                continue
            edges = [edge for edge in self._graph.edges(node) if not _NOT_THE_MODEL.fullmatch(edge[0][:100])]
            # A lone number, such as the best loss, does not make its dict a set of weights.
            has_weights = any(_is_leaf(child) and child.shape != () for _, child in edges)
            if has_weights:
                found[path] = node
                if path:
                    continue
            for name, child in edges:
                if not _is_leaf(child) and id(child) not in seen and depth < _MAX_SEARCH_DEPTH:
                    seen.add(id(child))
                    pending.append((f"{path}.{name}"[:1000] if path else name, child, depth + 1))
        return found

    def _edges(self, node: Any) -> list[Edge]:
        """As `TensorGraph.edges`, less what a live module would leave out of its state dict."""
        edges = self._graph.edges(node)
        if type(node) is Tensor:
            return []
        if is_module(node):
            stored = attributes(node)
            transient = stored.get("_non_persistent_buffers_set")
            transient = transient if isinstance(transient, set | frozenset) else ()
            kept = {*stored["_parameters"], *stored["_modules"]} | set(stored["_buffers"]).difference(
                transient
            )
            return [edge for edge in edges if edge[0] in kept]
        if _is_script_object(node) and isinstance(describe(node).state, dict):
            declared = self._script.get(describe(node).name)
            own = [e for e in edges if _is_leaf(e[1]) and (declared is None or e[0] in declared)]
            return own + [edge for edge in edges if _is_script_object(edge[1])]
        return edges

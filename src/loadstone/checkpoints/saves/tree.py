"""A state from its JSON tree, in which what JSON lacks is an object with one key that starts with "$"."""

import base64
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import import_torch, to_torch, torch_dtype
from loadstone.tensors.pieces import Piece
from loadstone.tensors.tensor import Tensor

COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **COLLECTIONS,
    "$counter": Counter,
    "$deque": lambda content: deque(*content),
    "$float": float,
    "$int": lambda digits: int(digits, 16),
    "$complex": complex,
    "$bytes": base64.b64decode,
    "$path": Path,
}


@dataclass(eq=False)
class Unread:
    """A tensor of a state, before its values are read."""

    tensor: Tensor
    as_torch: bool
    pieces: Sequence[Piece] = ()
    """The stored pieces, of which a rank's share is often exactly one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def read(self) -> Any:
        return to_torch(self.tensor.numpy()) if self.as_torch else self.tensor.numpy()


class OptimizerState(dict[str, Any]):
    """An optimizer's state dict, which numbers its parameters, with what the models call them."""

    names: Sequence[str | None] = ()
    """In the order of the groups."""


class Flattened(dict[str, Any]):
    """The inner tensors of a tensor subclass, such as a quantized weight's integers and scales."""

    facts: dict[str, Any]
    """Its class, shape, dtype, and the other values that the class needs."""
    live: Any = None


def unpack(
    tree: Any, tensor_at: Callable[[str], tuple[Tensor, Sequence[Piece]]], framework: str | None
) -> Any:
    """Rebuild a state, with every array for `framework`, or with None for the one that it came from.

    Tensors stay `Unread` wherever `replace_leaves` reaches them.
    """

    def build(node: Any, lazily: bool) -> Any:
        if isinstance(node, list):
            return [build(item, lazily) for item in node]
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        if not tag.startswith("$"):
            return {key: build(item, lazily) for key, item in node.items()}
        if tag == "$scalar":
            return replace_leaves(unpack(node[tag], tensor_at, "numpy"), Unread, Unread.read)[()]
        if tag == "$dict":
            return {build(key, False): build(item, lazily) for key, item in node[tag]}
        if tag in ("$optimizer", "$subclass"):
            content = build(node[tag][0], lazily)
            return content if framework else _with_notes(tag, content, build(node[tag][1], False))
        if tag not in ("$tensor", "$array"):
            content = build(node[tag], lazily and tag in ("$tuple", "$ordered"))
            return _unpack_tagged(tag, content, framework != "numpy")
        tensor, pieces = tensor_at(node[tag])
        unread = Unread(tensor, framework == "torch" or (framework is None and tag == "$tensor"), pieces)
        return unread if lazily else unread.read()

    return build(tree, True)


def _with_notes(tag: str, content: Any, notes: Any) -> Any:
    """For a restore. Other readers get plain dicts."""
    if tag == "$optimizer":
        (state := OptimizerState(content)).names = [None if name is None else str(name) for name in notes]
        return state
    (flattened := Flattened(content)).facts = dict(notes)
    return flattened


def leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from leaves(item)
    else:
        yield state


def replace_leaves(state: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """Replace each value of type `kind`. Dicts and lists change in place."""
    if isinstance(state, kind):
        return replace(state)
    if isinstance(state, dict | list):
        for key, item in list(state.items() if isinstance(state, dict) else enumerate(state)):
            state[key] = replace_leaves(item, kind, replace)
    return tuple(replace_leaves(list(state), kind, replace)) if type(state) is tuple else state


def joined(trees: Sequence[Any]) -> Any:
    """The ranks' dicts as one, if no key has two values, as with the stages of a pipeline. Else None."""
    if all(isinstance(tree, dict) and "$ordered" in tree for tree in trees):
        content, metadata = (joined([tree["$ordered"][index] for tree in trees]) for index in (0, 1))
        return None if content is None else {"$ordered": [content, metadata]}
    whole: dict[str, Any] = {}
    for tree in trees:
        if not isinstance(tree, dict) or any(
            whole.setdefault(key, node) != node for key, node in tree.items()
        ):
            return None
    return None if any(key.startswith("$") for key in whole) else whole


def _unpack_tagged(tag: str, content: Any, with_torch: bool) -> Any:
    match tag:
        case "$ordered":
            ordered: Any = OrderedDict(content[0])
            if content[1] is not None:
                ordered._metadata = content[1]
            return ordered
        case "$pairs" if isinstance(content, np.ndarray):
            return content.view(np.complex128)[..., 0]
        case "$pairs":
            return import_torch().view_as_complex(content)
        case "$size":
            return import_torch().Size(content) if with_torch else tuple(content)
        case "$dtype":
            return torch_dtype(BY_NAME[content]) if with_torch else f"torch.{content}"
        case "$device":
            return import_torch().device(content) if with_torch else content
        case "$sparse" if with_torch:
            return import_torch().sparse_coo_tensor(
                *content[:3], is_coalesced=content[3], check_invariants=True
            )
        case "$sparse":
            return {"indices": content[0], "values": content[1], "shape": tuple(content[2])}
    return _BUILDERS[tag](content)

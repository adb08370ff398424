"""From what each rank holds to who writes what. Values that are equal on several ranks are written once.

Every rank makes the same plan from the same offers. No rank sees another's tensors, only their hashes.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from loadstone.checkpoints.saves.manifest import RANDOM_STATE
from loadstone.errors import FormatError, UsageError
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.runs.objects.state_tree import Packed, unused_key
from loadstone.runs.saves.hashing import hash_of, probe_of
from loadstone.runs.settings.encoding import mapping_node
from loadstone.runs.sharding.shards import Part
from loadstone.tensors.boxes import Box, box_text, shape_of
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import to_numpy
from loadstone.tensors.pieces import Piece, assemble
from loadstone.tensors.tensor import Tensor, computed

_SMALL_BYTES = MIB
"""Up to this much of an object may differ between ranks, and one rank's state still stand for all."""

_THREADS = min(os.cpu_count() or 1, 4)

Probe = tuple[str, str, tuple[int, ...], int]


class _Offered(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    group: bytes
    """A hash of the ranks that make up the tensor, or empty. Their list would grow with the job."""
    parts: list[tuple[Box, str]]
    """Each part's box, and its hash if another rank or the last save may have the same."""


class Offer(NamedTuple):
    """One object on one rank."""

    tree: Any
    tensors: dict[str, _Offered]
    weights: set[str]
    frozen: set[str]


@dataclass(eq=False)
class PlannedPiece:
    box: Box
    dtype: str
    hash: str
    is_frozen: bool
    holders: dict[int, tuple[str, int]] = field(default_factory=dict)
    """Each rank that has it, with the tensor's key and the part's index there."""
    key: str = ""
    writer: int | None = None
    """None if an earlier save has stored it."""
    file: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(shape_of(self.box)) * BY_NAME[self.dtype].itemsize


class PlannedTensor(NamedTuple):
    shape: tuple[int, ...]
    pieces: tuple[PlannedPiece, ...]


@dataclass
class PlannedObject:
    tree: Any
    per_rank: bool
    weights: bool
    tensors: dict[str, PlannedTensor]
    pieces: list[PlannedPiece]


Plan = dict[str, PlannedObject]


def offer(
    name: str, packed: Packed, earlier: Set[Probe] | None, probes: set[Probe], *, compare: bool
) -> Offer:
    """A piece is hashed now only if another rank or the last save may have it. `probes` gets this save's.

    `earlier` has those of the last save, and is None if they are not known.
    """
    hashes: dict[tuple[str, int], str] = {}
    large = []
    for key, tensor in packed.tensors.items():
        tensor.parts = list(map(_without_torch, tensor.parts))
        for index, part in enumerate(tensor.parts):
            probes.add(probe := (name, key, part.offsets, probe_of(part.values, tensor.dtype)))
            if not ((compare and tensor.has_copies) or earlier is None or probe in earlier):
                hashes[key, index] = ""
            elif part.values.nbytes < _SMALL_BYTES:
                hashes[key, index] = hash_of(part.values, tensor.dtype)
            else:
                large.append(((key, index), part.values, tensor.dtype))
    hashes.update(each(lambda item: (item[0], hash_of(*item[1:])), large, at_once=_THREADS))
    tensors = {
        key: _Offered(
            tensor.shape,
            tensor.dtype.name,
            _group_hash(tensor.group),
            [(part.box, hashes[key, index]) for index, part in enumerate(tensor.parts)],
        )
        for key, tensor in packed.tensors.items()
    }
    return Offer(packed.tree, tensors, packed.weights, packed.frozen)


def _without_torch(part: Part) -> Part:
    """A small tensor is looked at three times, which costs far less through NumPy. The memory is the same."""
    is_small = getattr(part.values, "is_cpu", False) and part.values.nbytes < _SMALL_BYTES
    return Part(part.offsets, to_numpy(part.values)) if is_small else part


@lru_cache(maxsize=64)
def _group_hash(group: tuple[int, ...]) -> bytes:
    return xxhash.xxh3_128_digest(repr(group).encode()) if group else b""


def make_plan(offers: Sequence[Mapping[str, Offer]]) -> Plan:
    return {name: _plan_object(name, [of_rank[name] for of_rank in offers]) for name in offers[0]}


def share_out(pieces: Iterable[PlannedPiece], world_size: int) -> None:
    """Choose the writer of each piece, so that all ranks have about as much to write."""
    load = [0] * world_size
    for piece in sorted(pieces, key=lambda p: (len(p.holders), -p.nbytes)):  # those with a choice go last
        piece.writer = min(piece.holders, key=load.__getitem__)
        load[piece.writer] += piece.nbytes


def _plan_object(name: str, offers: Sequence[Offer]) -> PlannedObject:
    pieces: dict[object, PlannedPiece] = {}
    own: list[dict[str, dict[Box, PlannedPiece]]] = [{} for _ in offers]
    of_group: dict[object, dict[Box, PlannedPiece]] = {}
    for rank, offered in enumerate(offers):
        for key, (shape, dtype, group, parts) in offered.tensors.items():
            own[rank][key] = {}
            for index, (box, hashed) in enumerate(parts):
                piece = pieces.setdefault(
                    (key, dtype, box, hashed or rank), PlannedPiece(box, dtype, hashed, key in offered.frozen)
                )
                piece.holders[rank] = key, index
                own[rank][key][box] = piece
            together = of_group.setdefault((key, shape, group or rank), {})
            together.update({box: piece for box, piece in own[rank][key].items() if box not in together})

    tensors: dict[str, PlannedTensor] = {}
    key_of: dict[object, str] = {}
    keys: list[dict[str, str]] = []
    for rank, offered in enumerate(offers):
        renamed = {}
        for key, (shape, _, group, _) in offered.tensors.items():
            together = of_group[key, shape, group or rank]
            # A replica that has drifted from the group's is a tensor of its own.
            drifted = {box: piece for box, piece in own[rank][key].items() if together[box] is not piece}
            if (seen := (key, shape, group or rank, *drifted.values())) not in key_of:
                tensor = PlannedTensor(shape, tuple((together | drifted).values()))
                if tensor not in key_of:
                    _check_cover(f"{name}.{key}", tensor)
                    key_of[tensor] = unused_key(f"{key}@rank{rank}" if key in tensors else key, tensors)
                    tensors[key_of[tensor]] = tensor
                key_of[seen] = key_of[tensor]
            renamed[key] = key_of[seen]
        keys.append(renamed)
    trees = [_renamed(offered.tree, renamed) for offered, renamed in zip(offers, keys, strict=True)]
    _name_pieces(tensors)
    _join_spreads(trees)
    # Equal random states are listed for each rank too: the list tells which ranks there were.
    per_rank = len(trees) > 1 and (name == RANDOM_STATE or len(set(map(json.dumps, trees))) > 1)
    weights = per_rank and _weights_differ(offers, keys, tensors)
    return PlannedObject(trees if per_rank else trees[0], per_rank, weights, tensors, list(pieces.values()))


def _weights_differ(
    offers: Sequence[Offer], keys: Sequence[Mapping[str, str]], tensors: Mapping[str, PlannedTensor]
) -> bool:
    """Whether some rank has trained tensors, or many others, that not all ranks have."""
    common = set.intersection(*(set(renamed.values()) for renamed in keys))
    for offered, renamed in zip(offers, keys, strict=True):
        own = [key for key, stored in renamed.items() if stored not in common]
        size = sum(piece.nbytes for key in own for piece in tensors[renamed[key]].pieces)
        if size > _SMALL_BYTES or offered.weights.intersection(own):
            return True
    return False


def _check_cover(path: str, tensor: PlannedTensor) -> None:
    """What a reader would refuse is never written."""
    if len(tensor.pieces) == 1 and shape_of(tensor.pieces[0].box) == tensor.shape:
        return
    described = [Piece(tuple(axis.start for axis in p.box), _without_values(p)) for p in tensor.pieces]
    try:
        assemble(path, tensor.shape, described)
    except FormatError as error:
        raise UsageError(
            f"{path}: the ranks' parts do not make up this tensor of shape {tensor.shape}. "
            "Every rank that holds a part must save it, to a run with distributed=True."
        ) from error


def _without_values(piece: PlannedPiece) -> Tensor:
    return computed(shape_of(piece.box), BY_NAME[piece.dtype], lambda *_: None, lambda: None)


def _name_pieces(tensors: Mapping[str, PlannedTensor]) -> None:
    taken = set(tensors)
    for key, tensor in tensors.items():
        for piece in (piece for piece in tensor.pieces if not piece.key):
            piece.key = key if len(tensor.pieces) == 1 else unused_key(key + box_text(piece.box), taken)
            taken.add(piece.key)


def _renamed(node: Any, keys: Mapping[str, str]) -> Any:
    if isinstance(node, list):
        return [_renamed(item, keys) for item in node]
    if not isinstance(node, dict):
        return node
    return {tag: keys[v] if tag in ("$tensor", "$array") else _renamed(v, keys) for tag, v in node.items()}


def _join_spreads(trees: Sequence[Any]) -> None:
    """Give each rank's part of a spread dict the entries that the rest of its group has."""
    found: dict[tuple[object, tuple[int, ...]], list[dict[str, Any]]] = {}

    def search(node: Any, path: tuple[object, ...]) -> None:
        if isinstance(node, dict) and "$spread" in node:
            found.setdefault((path, node["$spread"][0]), []).append(node)
        elif isinstance(node, dict | list):
            for key, item in node.items() if isinstance(node, dict) else enumerate(node):
                search(item, (*path, key))

    for tree in trees:
        search(tree, ())
    for (_, group), nodes in found.items():
        if len(nodes) < len(group):
            raise UsageError(
                "The optimizer is spread over ranks that do not all save it. Save it on every rank."
            )
        entries = {key: item for node in reversed(nodes) for key, item in node["$spread"][1]}
        for node in nodes:
            whole = entries | dict(node.pop("$spread")[1])
            node.update(mapping_node([[key, whole[key]] for key in sorted(whole)]))

"""Which tensors of two checkpoints are compared, and under which keys."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loadstone.checkpoints.checkpoint import Checkpoint
from loadstone.checkpoints.transforms.architectures import Config, architecture_of
from loadstone.checkpoints.transforms.layout import InMemory, published_layout
from loadstone.checkpoints.transforms.ties import tied_keys
from loadstone.checkpoints.weights.dense_parts import dense_parts, layout_of, refuse_many_copies
from loadstone.checkpoints.weights.placeholders import refuse_valueless
from loadstone.errors import MismatchError, UsageError
from loadstone.tensors.composite import Composite
from loadstone.tensors.tensor import Tensor, identity

Pair = tuple[Checkpoint, Checkpoint]


@dataclass
class Side:
    """The dense tensors to compare, by key."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    """What is stored, for a tensor that holds the real values of a quantized one."""
    any_dtype: set[str] = field(default_factory=set)
    """Those of them that were stored beside scales. A copy of their values may have any dtype."""
    exact: set[str] = field(default_factory=set)
    """Codes and scales whose real values are not known. A tolerance means nothing for them."""
    layouts: dict[str, object] = field(default_factory=dict)

    def dtype(self, key: str) -> str:
        return self.dtypes.get(key, self.tensors[key].dtype_name)

    def add(self, prefix: str, other: "Side") -> None:
        self.tensors |= {prefix + key: value for key, value in other.tensors.items()}
        self.dtypes |= {prefix + key: value for key, value in other.dtypes.items()}
        self.layouts |= {prefix + key: value for key, value in other.layouts.items()}
        self.any_dtype |= {prefix + key for key in other.any_dtype}
        self.exact |= {prefix + key for key in other.exact}


def sides_of(
    pair: Pair, selects: tuple[str | None, ...] | None, config: Config | None, notes: list[str]
) -> list[Side]:
    """`selects` is None for every tensor. `config` is that of the model, if either side has one."""
    chosen = None if selects is None else _weights(pair, selects, notes)
    stored = chosen or [dict(opened.tensors) for opened in pair]
    sides = _real_values(pair, stored)
    if chosen and config and sides[0].tensors.keys() != sides[1].tensors.keys():
        _align_layouts(sides, config, notes)
    if chosen and config:
        _align_axes(sides, config)
    covered = [list(weights.values()) for weights in stored]
    if chosen and selects == (None, None):
        others = _sets_in_both(pair)
        taken = any(not side.tensors.keys().isdisjoint(each) for side in sides for each in others)
        for side, more, seen, weights in zip(sides, _real_values(pair, others), covered, others, strict=True):
            side.add("/" if taken else "", more)
            seen += weights.values()
    for label, opened, side, seen in zip("AB", pair, sides, covered, strict=True):
        reader = opened._reader
        if not side.tensors:
            raise UsageError(
                f"{reader.name}: it holds no tensors to compare. Look at it with `loadstone inspect`."
            )
        parts = [part for _, part, _ in dense_parts({str(number): each for number, each in enumerate(seen)})]
        refuse_many_copies(reader.name, parts, reader.container.size, reader.limits)
        notes += [f"{label}: {note}" for note in opened._weights.problems + opened._weights.notes]
        compared = set(map(identity, parts))
        if rest := [path for path, tensor in opened.tensors.items() if identity(tensor) not in compared]:
            notes.append(
                f"{label}: tensors outside the weights were not compared: {len(rest):,}, "
                f"such as {rest[0]}. --all compares every tensor."
            )
    if not chosen and (ours := pair[0].metadata()) and (theirs := pair[1].metadata()) and ours != theirs:
        notes.append("Their other values, such as steps and settings, differ. Only tensors are compared.")
    return sides


def _weights(pair: Pair, selects: tuple[str | None, ...], notes: list[str]) -> list[dict[str, Any]] | None:
    """None for two files without one set of weights, such as optimizers. All their tensors then count."""
    found, refusals = [], []
    for opened, select in zip(pair, selects, strict=True):
        try:
            found.append(opened._weights.select(select))
        except UsageError as error:
            refusals.append(error)
    is_incomplete = any(opened._reader.container.incomplete for opened in pair)
    if len(refusals) == 2 and selects == (None, None) and not is_incomplete:
        notes.append("Neither has one set of weights, so all tensors were compared, by their full paths.")
        return None
    if refusals:
        raise refusals[0]
    # Two files that both lack a weight say nothing of whether their models are equal.
    in_both = {key: a for key, a in found[0].items() if not getattr(found[1].get(key), "nbytes", 1)}
    refuse_valueless(pair[0]._reader.name, in_both, "--all compares what the files hold")
    return found


def _sets_in_both(pair: Pair) -> list[dict[str, Any]]:
    """Further weights, such as an average or a head. An export has only one set, and may still be equal."""
    sets = [opened._weights.other_sets() for opened in pair]
    names = [name for name in sets[0] if name in sets[1]]
    return [{path: tensor for name in names for path, tensor in own[name].items()} for own in sets]


def _real_values(pair: Pair, stored: list[dict[str, Any]]) -> list[Side]:
    quantized = [opened._weights.quantized for opened in pair]
    both = list(zip(quantized, stored, strict=True))
    real = [each.dequantized(weights, casts=True, keeps_unknown=True) for each, weights in both]
    # A copy of a quantized folder's weights has no config, which may be all that tells their real values.
    is_copy = stored[0].keys() == stored[1].keys() and set(real[0].keys) != set(real[1].keys)
    if is_copy and any(each.parts_in(found.weights) for each, found in zip(quantized, real, strict=True)):
        return [_dense(weights, each.parts_in(weights)) for each, weights in both]
    sides = []
    for (each, weights), found in zip(both, real, strict=True):
        activation_scales = {key: weights[key] for key in real[0].left_out if key in real[1].left_out}
        side = _dense(found.weights | activation_scales, each.parts_in(found.weights))
        side.dtypes = found.stored_as
        side.any_dtype = {key for key in found.keys if not isinstance(weights.get(key), Composite)}
        sides.append(side)
    return sides


def _dense(values: Mapping[str, Any], exact: list[str]) -> Side:
    side = Side(exact=set(exact))
    for key, tensor, may_cast in dense_parts(values):
        side.tensors[key] = tensor
        if tensor.quantization or not may_cast:
            side.exact.add(key)
    for key, value in values.items():
        if layout := layout_of(value):
            side.layouts[next(dense_parts({key: value}))[0]] = layout
    return side


def _align_layouts(sides: list[Side], config: Config, notes: list[str]) -> None:
    """A trainer's shards have a model as it is in memory, and `save_pretrained` writes it in another way."""
    before = sides[0].tensors.keys() ^ sides[1].tensors.keys()
    with suppress(UsageError, MismatchError):  # they then differ in their keys, which is reported
        a, b = (dict(published_layout(side.tensors, config)) for side in sides)
        for one, other in ((a, b), (b, a)):
            architecture = architecture_of(config, one)
            for copy, first in tied_keys(one, architecture).items() if architecture else ():
                if first in other:
                    other.setdefault(copy, other[first])
        if len(a.keys() ^ b.keys()) < len(before):
            for side, tensors in zip(sides, (a, b), strict=True):
                renamed = tensors.keys() - side.tensors.keys()
                side.any_dtype |= renamed if side.any_dtype else set()
                side.exact |= renamed if side.exact else set()
                side.tensors = tensors
            notes.append("They store the model in two layouts, and were compared in the published one.")


def _align_axes(sides: list[Side], config: Config) -> None:
    """Some fused experts are published with their last two axes swapped, and load either way."""
    a, b = (side.tensors for side in sides)
    if keys := [key for key in a if key in b and len(b[key].shape) == 3 and a[key].shape != b[key].shape]:
        model = InMemory(b, architecture_of(config, b))
        b |= {key: model.in_shape(key, a[key].shape) for key in keys if key in model.names}

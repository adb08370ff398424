"""The values of one conversion between layouts: stacked, joined, cut or permuted, and still unread."""

from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.checkpoints.transforms.layout_rules import Rule, Step
from loadstone.errors import FormatError, UsageError
from loadstone.tensors.tensor import Tensor
from loadstone.tensors.views import joined, narrowed, permuted, reshaped

Slots = list[list[Tensor]]
"""The tensors under each name of a rule: one, or one for each expert."""


def loaded(name: str, rule: Rule, slots: Slots, config: Mapping[str, Any]) -> Slots:
    """From disk to memory. Errors start with `name`."""
    for step in rule.steps:
        if step.do == "stack":
            slots = [[joined(name, [_with_axis(t, step.axis) for t in slot], step.axis)] for slot in slots]
        elif step.do == "join":
            slots = _joined(name, slots, step.axis)
        elif step.do == "chunk":
            slots = _chunks(name, slots[0][0], step.axis, len(rule.loading.names))
        elif step.do == "split":
            raise UsageError(
                f"{name} is one of several layers in one tensor, and the file does not say where each "
                "ends. Use transformers or PEFT for this model."
            )
        else:
            slots = _reordered(name, rule, step, slots, config, saving=False)
    return slots


def saved(name: str, rule: Rule, slots: Slots, config: Mapping[str, Any]) -> Slots:
    """From memory to disk."""
    for step in reversed(rule.steps):
        if step.do == "stack":
            slots = [_unstacked(name, slot[0], step.axis) for slot in slots]
        elif step.do == "join" and step.config:
            count = _number(name, config, "text_config" if "text_config" in config else None, step.config)
            slots = [[part for (part,) in _chunks(name, slots[0][0], step.axis, count)]]
        elif step.do == "join":
            slots = _chunks(name, slots[0][0], step.axis, len(rule.saving.names))
        elif step.do in ("chunk", "split"):
            slots = _joined(name, slots, step.axis)
        else:
            slots = _reordered(name, rule, step, slots, config, saving=True)
    return slots


def swapped(tensor: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(len(tensor.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return permuted(tensor, axes)


def _axis(name: str, tensor: Tensor, axis: int, parts: int = 1) -> int:
    """`axis`, counted from the front, if the tensor has it and it divides into `parts`."""
    if not -len(tensor.shape) <= axis < len(tensor.shape) or tensor.shape[axis] % parts:
        raise FormatError(
            f"{name} has the shape {tensor.shape}, which the model of its config cannot have. Check that "
            "the config belongs to these weights, and that the files of every rank are there."
        )
    return axis % len(tensor.shape)


def _with_axis(tensor: Tensor, axis: int) -> Tensor:
    return reshaped(tensor, (*tensor.shape[:axis], 1, *tensor.shape[axis:]))


def _joined(name: str, slots: Slots, axis: int) -> Slots:
    tensors = [tensor for slot in slots for tensor in slot]
    return [[joined(name, tensors, _axis(name, tensors[0], axis))]]


def _chunks(name: str, tensor: Tensor, axis: int, count: int) -> Slots:
    axis = _axis(name, tensor, axis, count)
    length = tensor.shape[axis] // count
    return [[narrowed(tensor, axis, number * length, length)] for number in range(count)]


def _unstacked(name: str, tensor: Tensor, axis: int) -> list[Tensor]:
    axis = _axis(name, tensor, axis)
    shape = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    return [reshaped(narrowed(tensor, axis, number, 1), shape) for number in range(tensor.shape[axis])]


def _reordered(
    name: str, rule: Rule, step: Step, slots: Slots, config: Mapping[str, Any], *, saving: bool
) -> Slots:
    def one(tensor: Tensor, label: str) -> Tensor:
        if step.do == "transpose":
            return swapped(tensor, _axis(name, tensor, step.axis), _axis(name, tensor, step.other))
        if step.do == "interleave":
            return _pairs_apart(name, tensor, step.axis, 1, saving)
        if step.do == "rope" and (step.only is None or any(part in label for part in step.only)):
            return _pairs_apart(
                name, tensor, 0, _number(name, config, step.config, "num_attention_heads"), saving
            )
        return tensor  # "either_way" is loaded in both orders, and saved as it is in memory

    labels: Sequence[str] = rule.loading.names * len(slots)
    return [[one(tensor, label) for tensor in slot] for slot, label in zip(slots, labels, strict=False)]


def _number(name: str, config: Mapping[str, Any], inner: str | None, setting: str) -> int:
    own = config.get(inner) if inner else config
    number = own.get(setting) if isinstance(own, Mapping) else None
    if type(number) is not int or number < 1:
        raise FormatError(
            f"{name}: its layout depends on {setting}, which {inner or 'the config'} lacks. "
            "Use the config that transformers saves for this model."
        )
    return number


def _pairs_apart(name: str, tensor: Tensor, axis: int, groups: int, undo: bool) -> Tensor:
    """Within each of `groups` along `axis`, the even rows and then the odd ones."""
    axis = _axis(name, tensor, axis, 2 * groups)
    half = tensor.shape[axis] // groups // 2
    cut = (*tensor.shape[:axis], groups, *((2, half) if undo else (half, 2)), *tensor.shape[axis + 1 :])
    return reshaped(swapped(reshaped(tensor, cut), axis + 1, axis + 2), tensor.shape)

"""Buffers that no checkpoint holds, such as rotary frequencies. A module on the meta device has lost them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from loadstone.errors import MismatchError
from loadstone.tensors.frameworks import import_torch

Initializer = Callable[[Any], object]


def computed_buffers(module: Any) -> list[tuple[Any, Any]]:
    """Each meta buffer that is not persistent, with its values on the CPU. The module does not change."""
    found: dict[int, tuple[Any, Any]] = {}
    for path, owner, initializers in _modules_in(module, "", []):
        lost = [
            name
            for name, buffer in owner._buffers.items()
            if name in owner._non_persistent_buffers_set and buffer is not None and buffer.is_meta
        ]
        if not lost:
            continue
        values = next(filter(None, (_initialized(owner, lost, each) for each in initializers)), None)
        if values is None:
            raise MismatchError(
                f"The buffer {path}{lost[0]} is on the meta device. It is not persistent, so no checkpoint "
                "holds it, and its module has no reset_parameters() that computes it. Give it its values "
                "first, or build the model with accelerate's init_empty_weights(), which keeps buffers real."
            )
        found |= {id(owner._buffers[name]): (owner._buffers[name], values[name]) for name in lost}
    return list(found.values())


def _modules_in(
    module: Any, path: str, outer: list[Initializer]
) -> Iterator[tuple[str, Any, list[Initializer]]]:
    """A transformers model initializes the modules inside it, and any other module itself."""
    outer = [module._init_weights, *outer] if hasattr(type(module), "_init_weights") else outer
    own = [type(module).reset_parameters] if hasattr(type(module), "reset_parameters") else []
    yield path, module, outer + own
    for name, child in module.named_children():
        yield from _modules_in(child, f"{path}{name}.", outer)


def _initialized(module: Any, names: list[str], initialize: Initializer) -> dict[str, Any] | None:
    """It runs twice, on buffers of zeros and of ones. Equal results show that it sets every value."""
    torch = import_torch()
    results = []
    for start in (0, 1):
        stand_in = _meta_copy(module)
        for name in names:
            stand_in._buffers[name] = torch.full_like(module._buffers[name], start, device="cpu")
        # Other code may fail in any way on a copy without values. The caller then reports the buffer.
        with suppress(Exception), torch.no_grad(), torch.device("cpu"):
            initialize(stand_in)
        results.append({name: stand_in._buffers[name] for name in names})
    first, second = results
    is_set = all(not first[name].is_meta and torch.equal(first[name], second[name]) for name in names)
    return first if is_set else None


def _meta_copy(module: Any) -> Any:
    """A module with the same settings, whose tensors can be initialized without touching the real ones."""
    torch = import_torch()

    def empty(tensor: Any) -> Any:
        return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    kind = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
    made: Any = object.__new__(kind)
    vars(made).update(
        vars(module),
        _parameters={name: empty(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: empty(tensor) for name, tensor in module._buffers.items()},
        _modules={
            name: None if child is None else _meta_copy(child) for name, child in module._modules.items()
        },
    )
    return made

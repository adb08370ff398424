"""Tied weights, which a published model stores once."""

from contextlib import suppress
from typing import Any

import numpy as np

from loadstone.checkpoints.transforms.architectures import Architecture, Config
from loadstone.checkpoints.transforms.layout import InMemory
from loadstone.checkpoints.transforms.precision import FLOATS
from loadstone.errors import UsageError
from loadstone.tensors.casts import cast
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor, identity, stream

_CHUNK = 1 << 18


def same_values(a: Tensor, b: Tensor) -> bool:
    if identity(a) == identity(b):
        return True
    if (a.shape, a.dtype_name) != (b.shape, b.dtype_name):
        return False
    chunks = zip(stream(a, _CHUNK), stream(b, _CHUNK), strict=True)
    return all(np.array_equal(x.view(np.uint8), y.view(np.uint8)) for x, y in chunks)


def same_when_rounded(a: Tensor, b: Tensor) -> bool:
    """Whether one is the other, or the other in fewer bits."""
    if a.dtype_name not in FLOATS or b.dtype_name not in FLOATS:
        return same_values(a, b)
    # Of float16 and bfloat16, either may be the rounded one.
    pairs = {x._element: (x, y) for x, y in ((a, b), (b, a)) if x._element.itemsize <= y._element.itemsize}
    with suppress(UsageError):  # an overflow
        return any(same_values(rounded, cast(exact, dtype)) for dtype, (rounded, exact) in pairs.items())
    return False


def tied_keys(weights: Weights, architecture: Architecture) -> dict[str, str]:
    """The stored key of each copy that `weights` holds beside the tensor that it is tied to."""
    model = InMemory(weights, architecture)
    pairs = [[model.find(name) for name in pair] for pair in architecture.tied.items()]
    return {
        model.stored_keys(copy)[0]: model.stored_keys(first)[0]
        for copy, first in pairs
        if copy and first and copy != first
    }


def untied(architecture: Architecture, config: Config) -> dict[str, Any]:
    """The config for a model whose output layer has come to differ from its embedding."""
    if len(architecture.tied) > 1:
        raise UsageError(
            f"The config ties {', '.join(architecture.tied)} to the embedding, and their values differ. "
            f"{architecture.name} cannot untie one of them alone. Train them as one, or leave them frozen."
        )
    return _without_tie(config)


def _without_tie(config: Config) -> dict[str, Any]:
    inner = {key: _without_tie(value) for key, value in config.items() if key == "text_config" and value}
    return {**config, **inner, "tie_word_embeddings": False}

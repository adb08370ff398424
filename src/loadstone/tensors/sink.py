"""Where lazy weights go. They pass through transforms, and nothing is read until a sink takes them."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from loadstone.tensors.tensor import Tensor

Weights = Mapping[str, Tensor]
Transform = Callable[[Weights], Weights]

Result_co = TypeVar("Result_co", covariant=True)


class Sink(Protocol[Result_co]):
    """Safetensors files, host memory, a device or a live module."""

    def write(self, weights: Weights) -> Result_co:
        """Take all of the weights at once, so that a refusal comes before anything has changed."""

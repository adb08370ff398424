"""safetensors files."""

from typing import Any

from loadstone.checkpoints.formats.base import Container
from loadstone.io.blob import Blob
from loadstone.pickles.context import Context
from loadstone.tensors.factory import TensorFactory
from loadstone.tensors.safetensors import read_header


class Safetensors(Container):
    format = "safetensors"
    is_flat = True

    def __init__(self, blob: Blob) -> None:
        super().__init__([blob])
        self.header, self._tensors, self.storages, end = read_header(blob)
        self.note_rest(blob, end)

    def read(self, context: Context) -> Any:
        context.spend(len(self._tensors))
        if type(context.factory) is TensorFactory:  # the first pass keeps the tensors lazy
            context.tensors += self._tensors.values()
            return dict(self._tensors)
        return {key: context.make_tensor(tensor) for key, tensor in self._tensors.items()}

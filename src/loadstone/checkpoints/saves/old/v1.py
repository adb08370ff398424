"""Version 1 has no index: an object's tensors lie whole in one file."""

from collections.abc import Callable, Mapping

from loadstone.checkpoints.saves.manifest import Index, StoredPiece, StoredTensor
from loadstone.tensors.tensor import Tensor


def read_index(name: str, tensors_in: Callable[[str], Mapping[str, Tensor]]) -> Index:
    file = f"{name}.safetensors"
    return {
        key: StoredTensor(tensor.shape, [StoredPiece(file, key, (0,) * len(tensor.shape))])
        for key, tensor in tensors_in(file).items()
    }

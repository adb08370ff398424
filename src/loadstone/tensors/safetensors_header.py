"""The header of a safetensors file, for writers that stream the data after it.

The safetensors library wants every tensor in memory at once, so it cannot write for us.
"""

import json
import math
from collections.abc import Mapping

from loadstone.errors import UsageError
from loadstone.tensors.dtypes import DType

MAX_HEADER_BYTES = 100_000_000  # the library refuses a longer one
METADATA_KEY = "__metadata__"


def build_header(
    tensors: Mapping[str, tuple[DType, tuple[int, ...]]], metadata: Mapping[str, str]
) -> tuple[bytes, list[str]]:
    """The bytes that start the file, and the order in which the tensors' data must follow.

    The data is little-endian and in C order. Wide dtypes go first, which keeps all of it aligned.
    """
    order = sorted(tensors, key=lambda key: -tensors[key][0].itemsize)
    spans = {}
    offset = 0
    for key in order:
        dtype, shape = tensors[key]
        end = offset + math.prod(shape) * dtype.itemsize
        spans[key] = (offset, end)
        offset = end
    entries: dict[str, object] = {METADATA_KEY: dict(metadata)} if metadata else {}
    for key, (dtype, shape) in tensors.items():
        if dtype.safetensors is None or key == METADATA_KEY:
            raise UsageError(f"safetensors cannot hold a {dtype.name} tensor named {key!r}.")
        if dtype.safetensors == "F4" and shape:  # torch counts bytes, safetensors counts half bytes
            shape = (*shape[:-1], 2 * shape[-1])
        entries[key] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": spans[key]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise UsageError("The names and metadata need more than the 100 MB that safetensors allows.")
    return len(header).to_bytes(8, "little") + header, order

"""A folder that holds its weights twice. Saving in another format leaves the earlier file where it is."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np

from loadstone.checkpoints.formats.base import Container
from loadstone.errors import FormatError, LimitError, MissingFileError, UsageError
from loadstone.tensors.tensor import Tensor

_SAMPLE_VALUES = 4096
_REMOTE_SAMPLES = 6
_ROUNDING = 2**-7  # that of bfloat16, since a second copy of a model may be rounded to it


def refuse_differing_copies(container: Container, describe: Callable[[Container], Any]) -> None:
    """Compares the start and the end of each tensor that both hold, since training changes nearly all."""
    for part in container.parts.values():
        refuse_differing_copies(part, describe)
    for name, open_copy in container.other_copies.items():
        # A Git LFS pointer, or an index without its shards, has no weights to compare.
        with suppress(FormatError, LimitError, MissingFileError), closing(open_copy()) as other:
            is_cheap = not any(blob.has_latency for blob in other.blobs)
            if key := _differing_key(describe(container), describe(other), is_cheap):
                taken = container.locations[0]
                raise UsageError(
                    f"{taken.parent}: it holds both {taken.base_name} and {name}, which differ in {key}. "
                    "Give the path of the file that you mean, or remove the other."
                )


def _differing_key(ours: Any, theirs: Any, is_cheap: bool) -> str | None:
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return None
    keys = [key for key in ours if type(key) is str and type(ours[key]) is type(theirs.get(key)) is Tensor]
    step = 1 if is_cheap else -(-len(keys) // _REMOTE_SAMPLES) or 1
    return next((key for key in keys[::-step] if not _look_equal(ours[key], theirs[key])), None)


def _look_equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if not (a.nbytes and b.nbytes) or a.quantization or b.quantization:
        return True
    rows = max(1, _SAMPLE_VALUES * a.shape[0] // a.size) if a.shape else 0
    for index in (np.s_[:rows], np.s_[-rows:]) if a.size > _SAMPLE_VALUES else (...,):
        left, right = a[index].numpy(), b[index].numpy()
        if left.dtype == right.dtype:
            is_equal = left.tobytes() == right.tobytes()
        else:
            is_equal = np.allclose(
                left.astype(complex), right.astype(complex), _ROUNDING, 1e-7, equal_nan=True
            )
        if not is_equal:
            return False
    return True

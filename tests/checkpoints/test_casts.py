"""Casts give torch's bits, with the native loops and without."""

from itertools import permutations

import numpy as np
import pytest
import torch

from loadstone.errors import UsageError
from loadstone.tensors import casts
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.frameworks import to_numpy
from loadstone.tensors.tensor import Tensor, from_array, stream

FLOATS = ("float64", "float32", "float16", "bfloat16")


@pytest.fixture(params=["native", "numpy"], autouse=True)
def loops(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(casts, "LOOPS", None)


def hard_values(name):
    """Every 16-bit pattern, and for wider dtypes the ties between them with their neighbours."""
    high = np.arange(1 << 16, dtype=np.uint32)
    if BY_NAME[name].itemsize == 2:
        return torch.from_numpy(high.astype(np.uint16)).view(getattr(torch, name))[:-3]
    low = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF])
    return torch.from_numpy((high[:, None] << 16 | low).view(np.float32).ravel()[:-3]).to(
        getattr(torch, name)
    )


@pytest.mark.parametrize(("source", "target"), list(permutations(FLOATS, 2)))
def test_a_cast_rounds_as_torch_and_notices_overflow(source, target):
    values = hard_values(source)
    expected = values.to(getattr(torch, target))
    overflows = values.isfinite() & expected.isinf()
    found = casts.cast(from_array(to_numpy(values[~overflows])), BY_NAME[target]).torch()
    torch.testing.assert_close(found, expected[~overflows], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found[found == 0].signbit(), expected[expected == 0].signbit())
    if overflows.any():
        for position in (0, 10):
            one = torch.zeros(11, dtype=values.dtype)
            one[position] = -values[overflows].abs().min()
            with pytest.raises(UsageError, match=f"w holds .* too large for {target}"):
                casts.cast(from_array(to_numpy(one)), BY_NAME[target], name="w").numpy()


def test_a_large_or_transposed_tensor_is_cast_in_blocks():
    values = np.random.default_rng(0).random((3, (2 << 20) + 5), np.float32)
    stored = from_array(values)
    transposed = Tensor(stored._storage, stored._element, stored.shape[::-1], stored._strides[::-1], 0)
    for tensor, expected in ((stored, values), (transposed, values.T), (stored[1, 7], values[1, 7])):
        half, expected = casts.cast(tensor, BY_NAME["float16"]), expected.astype(np.float16)
        assert np.array_equal(half.numpy(), expected)
        assert np.array_equal(np.concatenate([chunk.copy() for chunk in stream(half)]), expected.ravel())

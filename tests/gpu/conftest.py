"""These tests need a CUDA GPU, torch 2.11 or newer and the chat extra: `pytest tests/gpu`."""

import pytest


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")

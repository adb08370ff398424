import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Trainers collect garbage at each start, which takes longer than a tiny job once torch is imported."""
    gc.freeze()
    yield
    gc.unfreeze()

import gc

import pytest


@pytest.fixture(scope="session")
def proc(tmp_path_factory):
    from tests.interop.trainers.chats import write_processor

    return write_processor(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Trainers collect garbage at each start, which takes longer than a tiny job once torch is imported."""
    gc.freeze()
    yield
    gc.unfreeze()

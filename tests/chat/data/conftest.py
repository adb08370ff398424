import pytest

from loadstone import Processor
from tests.chat.data.support import write_dataset, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def processor(model):
    return Processor.from_pretrained(model)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """24 good rows. Tests must not change them."""
    return write_dataset(tmp_path_factory.mktemp("data"), 24)

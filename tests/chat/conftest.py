import pytest

from loadstone import Processor
from tests.chat import folders


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    return folders.write_qwen(tmp_path_factory.mktemp("small"), "qwen2_5_vl")


@pytest.fixture(scope="session")
def small(small_folder):
    """A Qwen2.5-VL processor with a generated tokenizer and template."""
    return Processor.from_pretrained(small_folder)


@pytest.fixture(scope="session")
def llava_folder(tmp_path_factory):
    return folders.write_llava(tmp_path_factory.mktemp("llava"))

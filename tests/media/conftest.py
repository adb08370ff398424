from tests.chat.conftest import small, small_folder  # noqa: F401

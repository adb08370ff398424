import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests run in parallel processes, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    """These take minutes in one process, so they start first, and no worker waits at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_installs.py", "test_pages.py"))


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keep every test out of the user's own cache folder."""
    monkeypatch.setenv("LOADSTONE_HOME", str(tmp_path_factory.mktemp("home")))

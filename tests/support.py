"""What tests of every part share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def need(present, what):
    """Skip without a real input, or fail where LOADSTONE_REQUIRE_DATA=1 says that it must be there."""
    if present:
        return
    if os.environ.get("LOADSTONE_REQUIRE_DATA") == "1":
        pytest.fail(f"{what} is missing, and LOADSTONE_REQUIRE_DATA=1")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def shared(relative):
    """A path among the real files, which live beside the checkout."""
    path = SHARED / relative
    need(path.exists(), f"the real input {path}")
    return path


def run_python(*arguments, **options):
    """Run Python in a new process, capturing text."""
    options = {"capture_output": True, "text": True, "timeout": 600, **options}
    return subprocess.run([sys.executable, *map(str, arguments)], check=False, **options)


def run_cli(*arguments, **options):
    """Run the real command in a new process."""
    return run_python("-m", "loadstone", *arguments, **options)

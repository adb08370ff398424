"""Run the quick tests on the lowest version of each dependency that pyproject.toml allows.

Run it with the Python of .venv-test, whose packages supply everything else. Arguments go to pytest.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from scripts.test import ROOT, quick_files

# These need newer releases than our lowest, so a test that compares with one of them is skipped.
REFERENCES = ("accelerate", "datasets", "peft", "transformers", "trl")
SKIP = "import pytest\npytest.skip(f'{__name__} needs newer dependencies', allow_module_level=True)\n"
# Beside the quick tests, for the clients of remote stores.
MORE_TESTS = ["tests/io/test_remote.py", "tests/io/test_services.py", "tests/io/test_writers.py"]
# The manual spells options as the newest typer does.
DESELECTED = "--deselect=tests/docs/test_reference.py::test_the_generated_tables_are_current"


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [wanted for extra in project["optional-dependencies"].values() for wanted in extra]
    # Ray, whose name has an extra, is left out: no quick test starts a cluster.
    bounds = (re.match(r"([\w.-]+)>=([\d.]+)", wanted) for wanted in project["dependencies"] + extras)
    return [f"{name}=={version}" for name, version in dict(b.groups() for b in bounds if b).items()]


def main():
    with tempfile.TemporaryDirectory() as folder:
        install = [
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-compile",
            "--target",
            folder,
            *lowest_versions(),
        ]
        subprocess.run([sys.executable, "-m", *install], check=True)
        for name in REFERENCES:
            Path(folder, f"{name}.py").write_text(SKIP)
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([folder, str(ROOT / "src")]),
            # The newer releases, which are still installed, may name plugins that the lowest lack.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        workers = ["-p", "xdist.plugin", "--numprocesses=2", "--dist=loadfile"]
        test = ["pytest", "-q", "-rfE", *workers, *quick_files(), *MORE_TESTS, DESELECTED, *sys.argv[1:]]
        return subprocess.run(
            [sys.executable, "-m", *test], cwd=ROOT, env=environment, check=False
        ).returncode


if __name__ == "__main__":
    sys.exit(main())

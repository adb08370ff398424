"""Set up an environment in .venv-test, then run every check and test. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-test"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# The core of each part, and all that is released. None starts a trainer, a cluster or a compiler.
QUICK_TESTS = {
    "released": "stored_chats stored_weights surface surface_commands",
    "checkpoints": "containers convert diff pickle_parity scan tensors trainer_layouts trust weights",
    "runs": "crashes history metrics settings",
    "datasets": "files idx",
    "loading": "loader state",
    "media": "images kernel video/choosing",
    "chat": "grounding plan text families/generated data/agreement data/keys data/rows data/views",
    "io": "files",
    "docs": "reference",
}


def quick_files():
    paths = (Path("tests", folder, name) for folder, names in QUICK_TESTS.items() for name in names.split())
    return [str(path.with_name(f"test_{path.name}.py")) for path in paths]


def run(program, *arguments):
    print("+", program, *arguments, flush=True)
    if code := subprocess.run([PROGRAMS / program, *arguments], cwd=ROOT, check=False).returncode:
        sys.exit(code)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="about a minute's worth, with no new install")
    options, for_pytest = parser.parse_known_args()
    if not ENVIRONMENT.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    if not (options.quick and any(PROGRAMS.glob("loadstone*"))):
        run("python", "-m", "pip", "install", "-q", "-e", ".[all]", "-r", "requirements-test.txt")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
    if not options.quick:
        run("mkdocs", "build", "--strict", "--quiet")
    workers = min(os.cpu_count() or 1, 4)  # each holds torch, and some a model
    chosen = quick_files() if options.quick else ["--durations=10"]
    run(
        "pytest",
        "-q",
        f"--numprocesses={workers}",
        "--dist=loadfile",
        "--no-loadscope-reorder",
        *chosen,
        *for_pytest,
    )


if __name__ == "__main__":
    main()

"""Each way to install runs the main job, outside the checkout, in a new environment."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT, need

BASE_ONLY = """
import importlib.util, sys
import numpy as np
import loadstone

assert sys.prefix in loadstone.__file__
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "av", "ray", "matplotlib"]))
weights = loadstone.load("model.safetensors")
assert weights["head.weight"].shape == (3, 8)
run = loadstone.Run.create("runs", settings={"lr": 0.1})
loader = loadstone.Loader(np.arange(10), batch_size=4, shuffle=True)
run.save(1, loader=loader)
assert run.restore(loader=loader) == 1
for needs_more in (lambda: loadstone.load("model.safetensors", framework="torch"),
                   lambda: loadstone.Processor.from_pretrained("some/model")):
    try:
        needs_more()
    except loadstone.errors.MissingDependencyError as error:
        assert "pip install" in str(error)
    else:
        raise AssertionError("a missing package went unnoticed")
"""

# Without transformers to hold them back, the extra's packages come in their newest versions.
VLM_ONLY = """
import numpy as np
import loadstone

proc = loadstone.Processor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
user = {"role": "user", "content": [{"type": "image", "image": np.zeros((8, 8, 3), np.uint8)}]}
print(proc.decode(proc([user, {"role": "assistant", "content": "Black."}], train=True)["labels"]))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, without build products, as a repository of its own."""
    need(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "sdist without a compiler"])
def test_an_install_does_the_main_job(kind, repository, dist, tmp_path):
    pattern = "*-abi3-*.whl" if kind == "wheel" else "*.tar.gz"
    source = f"git+{repository.as_uri()}" if kind == "git" else next(dist.glob(pattern))
    has_compiler = "without" not in kind
    if not has_compiler and os.name == "nt":
        pytest.skip("CC does not choose the compiler on Windows")
    venv.create(tmp_path / "env")
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment if has_compiler else environment | {"CC": "/no/compiler"}}
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    # pip would otherwise reuse the wheel that it built with a compiler.
    cache = [] if has_compiler else ["--no-cache-dir"]
    run(*pip, "install", "-q", "--no-compile", *cache, source, **options)

    command = programs / "loadstone"
    shutil.copy(ROOT / "examples" / "example.ckpt", tmp_path)
    assert "lost_project.Classifier" in run(command, "inspect", "example.ckpt", **options)
    assert "10 tensors" in run(command, "convert", "example.ckpt", "model.safetensors", **options)
    assert "fashion-mnist" in run(command, "datasets", "list", **options)
    assert ("numpy" in run(command, "--version", **options)) is not has_compiler
    run(programs / "python", "-c", BASE_ONLY, **options)
    if kind == "wheel":
        run(*pip, "install", "-q", "--no-compile", f"{source}[vlm]", **options)
        assert run(programs / "python", "-c", VLM_ONLY, **options) == " Black.<end_of_utterance>\n"

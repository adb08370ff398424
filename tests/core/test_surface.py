"""The public names and the command line's manners."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import typer

import loadstone
from loadstone.cli.main import build_app
from tests.support import ROOT, run_cli, run_python

posix_only = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and pipes")


def commands(command=None, words=()):
    command = command or typer.main.get_command(build_app())
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def test_the_public_names():
    assert " ".join(loadstone.__all__) == (
        "ChatDataset ChatStream "
        "Checkpoint Limits Loader LoadstoneError LoadstoneWarning PreparedDataset Processor Run "
        "Stub Tensor average convert datasets describe diff guard load load_into media open "
        "read_idx scan write_idx"
    )
    for name in loadstone.__all__:
        assert getattr(loadstone, name).__doc__


def test_importing_loads_nothing_heavy():
    code = """if True:
        import sys, loadstone.cli.main
        loadstone.cli.main.build_app(), loadstone.load, loadstone.Run, loadstone.Loader
        heavy = {"torch", "PIL", "av", "tokenizers", "ray", "transformers", "ml_dtypes"}
        print(*heavy & sys.modules.keys(), end=".")
    """
    assert run_python("-c", code).stdout == "."


def test_every_command_has_an_example():
    for words, command in commands():
        assert "Example" in command.help, words


def test_the_promises_cite_tests_that_exist():
    cited = set(re.findall(r"`(test_\w+)`", (ROOT / "tests" / "PROMISES.md").read_text(encoding="utf-8")))
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert len(cited) > 20
    assert cited <= set(re.findall(r"def (test_\w+)", sources))


def test_the_version_names_the_kernel():
    assert re.fullmatch(r"loadstone [\d.]+ \(pixel kernel: \w+\)\n", run_cli("--version").stdout)


@pytest.mark.parametrize(("words", "expected"), [("ins", "inspect"), ("convert --max", "--max-shard-size")])
def test_shell_completion(words, expected):
    asking = {"_LOADSTONE_COMPLETE": "complete_bash", "COMP_WORDS": f"loadstone {words}"}
    result = run_cli(env={**os.environ, **asking, "COMP_CWORD": str(len(words.split()))})
    assert result.stdout.split() == [expected]


def start(*arguments, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "loadstone", *map(str, arguments)]
    # A job in the background ignores Ctrl-C, and its children would too.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, preexec_fn=listen)


@posix_only
@pytest.mark.parametrize("items", [1, 100_000])
def test_a_closed_pipe_ends_quietly(items, tmp_path):
    (tmp_path / "list.pkl").write_bytes(b"(" + b"N" * items + b"l.")
    reader, writer = os.pipe()
    os.close(reader)
    with start("inspect", tmp_path / "list.pkl", "--json", stdout=writer) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix_only
def test_ctrl_c_ends_quietly(tmp_path):
    os.mkfifo(tmp_path / "slow.pt")
    with start("inspect", tmp_path / "slow.pt") as process, (tmp_path / "slow.pt").open("wb"):
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read().strip()) == (130, b"")


def test_the_rescue_example():
    result = run_python(ROOT / "examples" / "rescue_checkpoint.py")
    assert "gives the output" in result.stdout, result.stderr


def test_torch_refuses_the_example():
    import pickle

    import torch

    with pytest.raises(pickle.UnpicklingError):
        torch.load(ROOT / "examples" / "example.ckpt")
    with pytest.raises(ModuleNotFoundError):
        torch.load(ROOT / "examples" / "example.ckpt", weights_only=False)

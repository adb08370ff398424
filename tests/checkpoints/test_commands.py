import gzip
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import loadstone
from tests.checkpoints.helpers import call, literal, stream
from tests.checkpoints.test_containers import BAD
from tests.support import run_cli

DANGEROUS = stream(call("os.system", literal("echo hello")))


@pytest.fixture
def checkpoint(tmp_path):
    layers = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(12)], torch.nn.Linear(4, 1).half())
    value = {"model": torch.nn.ModuleDict({"layers": layers}), "ema": layers.state_dict(), "lr": 0.25}
    torch.save(value, tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def test_inspect(checkpoint):
    text = run_cli("inspect", checkpoint).stdout
    for expected in (
        "torch-zip",
        "Weights: model (26 tensors, 245 parameters)",
        "--select: ema",
        "0..11 (x12)",
    ):
        assert expected in text
    assert "0.25" in text
    assert "torch.nn.modules.linear.Linear" in text
    report = json.loads(run_cli("inspect", checkpoint, "--json", "--rename", "torch.nn=layers").stdout)
    assert report["totals"]["by_dtype"]["float16"] == {"tensors": 2, "parameters": 5, "bytes": 10}
    assert {"name": "layers.modules.linear.Linear", "danger": None} in report["foreign_names"]


def test_inspect_an_idx_file(tmp_path):
    loadstone.write_idx(tmp_path / "x", np.zeros((3, 2), np.uint8))
    (tmp_path / "x.gz").write_bytes(gzip.compress((tmp_path / "x").read_bytes()))
    assert "uint8, 3 x 2" in run_cli("inspect", tmp_path / "x.gz").stdout


@pytest.mark.parametrize("command", ["inspect", "scan", "convert"])
def test_control_characters_never_reach_the_terminal(command, tmp_path):
    evil = "\x1b[2J\x07\x9b\u202e\r[bold]"
    path = tmp_path / "\x1b[1m.pt"
    names = literal(evil) + literal(evil) + b"\x93" + literal((evil,)) + b"R"
    path.write_bytes(
        stream(b"(", literal(evil), literal({evil: np.ones(2), "text": evil}), b"Vx\n", names, b"d")
    )
    result = run_cli(command, path, *([tmp_path / "out"] if command == "convert" else []), text=False)
    printed = (result.stdout + result.stderr).decode()
    assert "\\x1b[2J" in printed
    assert printed.replace("\r\n", "").replace("\n", "").isprintable()


@pytest.mark.parametrize("cause", ["empty", "Git LFS", "error message", "truncated", "CRLF"])
def test_bad_input_exits_2_with_one_line(cause, tmp_path):
    (tmp_path / "bad.pt").write_bytes(BAD[cause])
    result = run_cli("inspect", tmp_path / "bad.pt")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def test_convert(checkpoint, tmp_path):
    out = tmp_path / "out.safetensors"
    result = run_cli("convert", checkpoint, out, "--strip-prefix", "layers.", "--dtype", "bf16")
    assert "from model" in result.stdout
    assert "--select: ema" in result.stdout
    assert load_file(out)["0.weight"].dtype == torch.bfloat16
    assert run_cli("convert", checkpoint, out).returncode == 2
    assert (
        json.loads(run_cli("convert", checkpoint, out, "--force", "--all", "--json").stdout)["tensors"] == 52
    )


def test_a_limit_can_be_changed(checkpoint):
    result = run_cli("inspect", checkpoint, "--limit", "max_objects=10")
    assert (result.returncode, "max_objects" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("contents", "options", "code"),
    [
        ([b"N."], [], 0),
        ([b"N.", b""], [], 2),
        ([b"cpkg\nNet\n.", b""], [], 1),
        ([b"cpkg\nNet\n."], ["--trust", "pkg.Net"], 0),
        ([b"cpkg\nNet\n."], ["--fail-on", "dangerous"], 0),
        ([b"cpkg\nNet\n.", b""], ["--fail-on", "dangerous"], 2),
        ([DANGEROUS], ["--fail-on", "dangerous"], 1),
    ],
)
def test_scan_exit_codes(contents, options, code, tmp_path):
    for number, content in enumerate(contents):
        (tmp_path / f"{number}.pkl").write_bytes(content)
    assert run_cli("scan", tmp_path, *options).returncode == code


def test_scan_a_hub_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    files = {"my model.bin": DANGEROUS, "config.json": b"{}", "ok.pkl": pickle.dumps(1)}
    for number, (name, content) in enumerate(files.items()):
        (tmp_path / "blobs" / str(number)).write_bytes(content)
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    report = json.loads(run_cli("scan", ".", "--json", cwd=tmp_path).stdout)
    assert [(file["path"][14:], file["verdict"]) for file in report["files"]] == [
        ("my model.bin", "dangerous"),
        ("ok.pkl", "data"),
    ]
    assert len(report["skipped"]) == 1
    (result,) = json.loads(run_cli("scan", ".", "--sarif", cwd=tmp_path).stdout)["runs"][0]["results"]
    assert (result["ruleId"], result["level"]) == ("dangerous", "error")
    assert (
        result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
        == "snapshots/abc/my%20model.bin"
    )

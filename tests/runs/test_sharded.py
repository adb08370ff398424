import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import loadstone
from loadstone import Run
from loadstone.errors import FormatError
from tests.io.s3_server import new_bucket
from tests.support import ROOT, run_python

SAMPLE = Path(__file__).parent / "sample-v2"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from loadstone.cli.main import main; main()"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, s3_endpoint):
    if not hasattr(os, "fork"):
        pytest.skip("the ranks are forked")
    folder = tmp_path_factory.mktemp("sharded")
    bucket = {"RUNS_BUCKET": f"s3://{new_bucket(s3_endpoint)}/run", "RUNS_ENDPOINT": s3_endpoint}
    environment = os.environ | bucket | {"AWS_EC2_METADATA_DISABLED": "true"}
    result = run_python("-m", "tests.runs.sharded_jobs", folder, cwd=ROOT, timeout=900, env=environment)
    assert result.returncode == 0, result.stdout[-500:] + result.stderr
    return folder, result.stdout.splitlines()


def test_every_case_passes_on_every_rank(jobs):
    *cases, kills = jobs[1]
    counts = {world: sum(f" of {world}: " in line for line in cases) for world in (1, 2, 3, 4)}
    assert counts == {1: 11, 2: 2 * 23, 3: 3 * 5, 4: 4 * 5}
    assert int(kills.split()[0]) >= 12


@pytest.mark.parametrize("name", ["fsdp-4", "fsdp2-tensor-4", "zero-2"])
def test_the_commands_give_whole_tensors_without_torch(jobs, name, tmp_path):
    run, expected = jobs[0] / name, torch.load(jobs[0] / f"{name}.pt")
    weights = {key: value for key, value in expected.items() if "/" not in key}
    torch.save(weights, tmp_path / "expected.pt")

    def command(*words):
        result = run_python("-c", WITHOUT_TORCH, *words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    command("convert", run, tmp_path / "model.safetensors")
    converted = load_file(tmp_path / "model.safetensors")
    assert len(converted) >= len(weights) - 1  # tied weights may be written once
    assert all(torch.equal(value, weights[key]) for key, value in converted.items())
    save = next(run.glob("saves/*-step-2"))
    assert json.loads(command("inspect", save, "--json"))["weights"]["path"] == "model"
    command("diff", run, save)
    with loadstone.open(save) as opened:
        assert np.array_equal(opened.tensors["optimizer.state.0.exp_avg"], expected["embed.weight/exp_avg"])


def test_a_save_of_version_2_reads_without_torch():
    code = """
import sys
sys.modules["torch"] = None
from loadstone import Run
run = Run.open(sys.argv[1])
print(run.state_dict()["weight"].tolist(), run.state_dict("optimizer")["state"][0]["exp_avg"].shape)
print([run.state_dict("own", rank=rank) for rank in (0, 1)], run.restore())
"""
    result = run_python("-c", code, SAMPLE)
    assert result.stdout.splitlines() == [
        "[[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]] (3, 2)",
        "[{'rank': 0}, {'rank': 1}] 1",
    ], result.stderr


def test_no_flipped_bit_in_a_save_of_version_2_goes_unnoticed(tmp_path):
    run = Run.open(shutil.copytree(SAMPLE, tmp_path / "run"))
    for file in run.path.glob("saves/*/*"):
        content = file.read_bytes()
        for at in range(1, len(content), 29 if file.name == "manifest.json" else len(content) // 3):
            file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            with pytest.raises(FormatError):
                run.restore()
            if not file.name.startswith("random-state"):
                with pytest.raises(FormatError):
                    loadstone.load(file.parent)
        file.write_bytes(content)
    assert loadstone.load(run.path)["own"] == {"rank0": {"rank": 0}, "rank1": {"rank": 1}}

"""Folders that the real tools wrote on four CPU ranks, against the live model's values."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import loadstone
from loadstone.errors import FormatError, LoadstoneError, MissingFileError, UsageError
from tests.checkpoints.helpers import bytes_of
from tests.io.file_server import FileServer
from tests.support import run_cli

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the job forks, and DeepSpeed needs Linux"),
]

DCP = [f"dcp-{case}" for case in ("fsdp2", "hsdp", "tp", "zstd", "files", "root", "uncoordinated")]
RANKS = [f"ranks-{case}" for case in ("fsdp1", "fsdp2", "hsdp", "tp", "cubes")]
ZERO = ["zero1", "zero2", "zero2-aligned", "zero2-elastic", "zero3"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if kept := os.environ.get("LOADSTONE_TEST_TRAINERS"):  # the output of an earlier run of the job
        return Path(kept)
    folder = tmp_path_factory.mktemp("trainers")
    command = [sys.executable, Path(__file__).with_name("write_with_trainers.py"), folder]
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr[-4000:]
    return folder


def live_values(root, case):
    return torch.load(root / f"{case}.expected.pt")


def live_weights(root, case):
    state = live_values(root, case)
    return state.get("model") or {key: value for key, value in state.items() if torch.is_tensor(value)}


def assert_equal(found, expected):
    if torch.is_tensor(expected):
        assert (found.dtype, found.shape, bytes_of(found)) == (
            expected.dtype,
            expected.shape,
            bytes_of(expected),
        )
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_equal(found[key], expected[key])
    else:
        assert found == expected


def copy_of(root, case, tmp_path):
    return Path(shutil.copytree(root / case, tmp_path / "copy", dirs_exist_ok=True))


@pytest.mark.parametrize("case", [*DCP, "safetensors", *RANKS, *ZERO])
def test_a_folder_gives_whole_tensors(root, case, tmp_path):
    expected = live_weights(root, case)
    assert_equal(loadstone.load(root / case, framework="torch"), live_values(root, case))
    with loadstone.open(root / case) as checkpoint:
        assert_equal(checkpoint.state_dict(framework="torch"), expected)
        for path, tensor in checkpoint.tensors.items():
            if (key := path.removeprefix("model.")) in expected and len(tensor.shape) > 1:
                assert_equal(tensor[1::2, 2:].torch(), expected[key][1::2, 2:])
    loadstone.convert(root / case, tmp_path / "out.safetensors")
    assert_equal(load_file(tmp_path / "out.safetensors"), expected)


def test_zero_keeps_ties_and_the_trainers_values(root):
    for case in ZERO:
        with loadstone.open(root / case / "global_step1") as checkpoint:
            weights = checkpoint.state_dict()
            assert weights["head.weight"] is weights["embed.weight"]
            assert (checkpoint.metadata()["epoch"], checkpoint.metadata()["global_steps"]) == (3, 1)


@pytest.mark.parametrize("case", ZERO)
def test_zeros_moments_explain_the_step_that_the_live_weights_took(root, case):
    before, after = live_values(root, case), live_values(root, f"{case}-later")
    with loadstone.open(root / f"{case}-later") as checkpoint:
        moments = checkpoint.state_dict("optimizer", framework="torch")
        assert checkpoint.tensors["optimizer.state.up.weight.exp_avg"].shape == (22, 10)
    trained = ("gate", "embed.weight", "up.weight", "up.bias", "down.weight", "down.bias")
    assert len(moments) == 2 * len(trained)
    for key in trained:
        mean, square = moments[f"state.{key}.exp_avg"], moments[f"state.{key}.exp_avg_sq"]
        update = mean / (1 - 0.9**2) / ((square / (1 - 0.999**2)).sqrt() + 1e-8)  # AdamW's second step
        torch.testing.assert_close(before[key] - 0.01 * (update + 0.01 * before[key]), after[key])


def test_merging_imports_no_torch(root, tmp_path):
    cases = [str(root / case) for case in ("dcp-zstd", "safetensors", "ranks-fsdp1", "ranks-tp", "zero3")]
    code = f"""
import sys, loadstone
for case in {cases!r}:
    loadstone.load(case), loadstone.scan(case)
    loadstone.convert(case, {str(tmp_path / "out.safetensors")!r}, force=True)
assert not {{"torch", "deepspeed"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("case", ["dcp-tp", "dcp-zstd", "safetensors", "ranks-tp", "zero3"])
def test_a_folder_on_a_server(root, case):
    with FileServer(root) as server, loadstone.open(f"{server.url}/{case}/") as checkpoint:
        assert_equal(checkpoint.state_dict(framework="torch"), live_weights(root, case))


@pytest.mark.parametrize(
    "case", ["dcp-tp", "dcp-uncoordinated", "ranks-fsdp1", "ranks-hsdp", "zero2", "zero3"]
)
def test_each_missing_file_is_named(root, case, tmp_path):
    folder = copy_of(root, case, tmp_path)
    needed = [path for path in folder.rglob("*") if path.suffix in (".pt", ".distcp") or "meta" in path.name]
    assert len(needed) >= 4
    for path in needed:
        path.rename(tmp_path / "away")
        with pytest.raises(LoadstoneError, match=path.name):
            loadstone.open(folder)
        (tmp_path / "away").rename(path)


def test_per_rank_safetensors_show_a_gap_and_say_how_many_ranks_they_found(root, tmp_path):
    folder = copy_of(root, "safetensors", tmp_path)
    assert "Joined the files of 4 ranks" in run_cli("inspect", folder).stdout
    (folder / "shard-00002-model-00001-of-00002.safetensors").unlink()
    with pytest.raises(LoadstoneError, match=r"no piece holds|shard-00002-model-00001"):
        loadstone.open(folder)
    (folder / "shard-00002-model-00002-of-00002.safetensors").unlink()
    with pytest.raises(MissingFileError, match="shard-00002"):
        loadstone.open(folder)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("dcp-fsdp2", "__3_0.distcp"),
        ("ranks-hsdp", "model_world_size_4_rank_3.pt"),
        ("ranks-tp", "model_world_size_4_rank_0.pt"),
        ("zero1", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("zero2", "mp_rank_00_model_states.pt"),
        ("zero3", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3", "zero_pp_rank_3_mp_rank_00_model_states.pt"),
    ],
)
def test_a_file_of_another_step_is_refused(root, case, name, tmp_path):
    folder = copy_of(root, case, tmp_path)
    shutil.copy(next((root / f"{case}-later").rglob(name)), next(folder.rglob(name)))
    with pytest.raises(FormatError, match=f"different steps.*{name}"):
        loadstone.open(folder)


def test_files_that_cannot_be_joined_are_refused(root, tmp_path):
    with pytest.raises(FormatError, match="w has the placement Partial"):
        loadstone.open(root / "partial")
    with pytest.raises(FormatError, match="w is a plain tensor that differs"):
        loadstone.open(root / "unlabelled")
    folder = copy_of(root, "ranks-fsdp2", tmp_path)
    shutil.copy(folder / "model_world_size_4_rank_0.pt", folder / "model_world_size_4_rank_1.pt")
    with pytest.raises(FormatError, match=r"gate has the shape \(2,\), and no piece holds \[1:2\]"):
        loadstone.open(folder)
    shutil.copy(folder / "model_world_size_4_rank_0.pt", folder / "model_world_size_2_rank_0.pt")
    with pytest.raises(FormatError, match="world sizes 2, 4"):
        loadstone.open(folder)


@pytest.mark.parametrize(
    "name",
    [
        "dcp-tp/.metadata",
        "safetensors/shard-00001-model-00001-of-00002.safetensors",
        "ranks-fsdp1/model_world_size_4_rank_0.pt",
        "ranks-tp/model_world_size_4_rank_2.pt",
        "zero2/global_step1/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "zero3/global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt",
    ],
)
def test_one_shard_is_not_taken_for_the_model(root, name, tmp_path):
    path = root / name
    message = f"one shard.*Pass its folder, {path.parent},"
    with pytest.raises(UsageError, match=message):
        loadstone.convert(path, tmp_path / "out.safetensors")
    with loadstone.open(path) as checkpoint, pytest.raises(UsageError, match=message):
        checkpoint.state_dict()
    with pytest.raises(UsageError, match=message):
        loadstone.load(path)
    summary = json.loads(run_cli("inspect", path, "--json").stdout)
    assert summary["is_shard"] and summary["weights"] is None and str(path.parent) in summary["notes"][0]


def test_a_distcp_file_names_its_folder(root):
    for path in (root / "dcp-zstd/__0_0.distcp", root / "dcp-files/__1_2.distcp"):
        with pytest.raises(FormatError, match=f"one shard.*Pass its folder, {path.parent},"):
            loadstone.open(path)


def test_the_model_file_of_stage_2_still_opens_and_points_to_the_masters(root):
    path = root / "zero2/global_step1/mp_rank_00_model_states.pt"
    assert loadstone.open(path).state_dict(framework="torch")["up.weight"].dtype == torch.bfloat16
    assert f"Pass its folder, {path.parent}, for ZeRO's float32" in run_cli("inspect", path).stdout

import json
import os
import subprocess
import sys

import pytest

from loadstone import Loader, LoadstoneWarning
from loadstone.errors import UsageError
from loadstone.loading import Sampler

JOB = """
import json, sys, warnings
import torch, torch.distributed as dist
from loadstone import Loader

def make(**options):
    return Loader(range(21), batch_size=5, shuffle=True, framework="torch", **options)

def gathered(loader):
    shards = [None, None]
    dist.all_gather_object(shards, torch.cat(list(loader)).tolist())
    return shards

exact = make()  # before the group exists
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    epochs = [gathered(exact), gathered(exact)]
    totals = []
    for batch in make(uneven="pad"):
        totals.append(torch.tensor(len(batch)))
        dist.all_reduce(totals[-1])
warned = [str(each.message) for each in caught]
print(json.dumps({"epochs": epochs, "totals": list(map(int, totals)), "warned": warned}))
dist.destroy_process_group()
"""


def test_a_real_job_of_two_processes_sees_each_sample_once_an_epoch(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", JOB, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        first, second = (json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first == second
    for left, right in first["epochs"]:
        assert sorted(left + right) == list(range(21)) and len(left) == 11
    assert first["epochs"][0] != first["epochs"][1]
    assert first["totals"] == [10, 10, 2]
    assert len([text for text in first["warned"] if "unequal numbers of steps (3 and 2)" in text]) == 1


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_the_launchers_variables(monkeypatch, names):
    monkeypatch.setenv(names[0], "1")
    monkeypatch.setenv(names[1], "3")
    assert list(Sampler(range(6))) == [1, 4]
    assert list(Sampler(range(6), rank=0)) == [0, 3]
    assert list(Sampler(range(3), world_size=1)) == [0, 1, 2]
    assert len(Loader(range(7), batch_size=4)) == 1  # unequal shards, equal steps
    with pytest.warns(LoadstoneWarning, match="hang distributed training"):
        Loader(range(7), batch_size=2)
    monkeypatch.setenv(names[0], "3")
    with pytest.raises(UsageError, match=names[0]):
        Loader(range(7), batch_size=2)


def test_a_lone_process_in_a_slurm_batch_script_gets_all_the_data(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert Loader(range(8), batch_size=2).world_size == 1


@pytest.mark.parametrize("more", [{}, {"PMI_RANK": "1", "PMI_SIZE": "4"}])
def test_the_tasks_of_srun_are_not_taken_for_one_job(monkeypatch, more):
    for name, value in ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"} | more).items():
        monkeypatch.setenv(name, value)
    loader = Loader(range(8), batch_size=2)  # a process group may still follow
    for use in (len, list):
        with pytest.raises(UsageError, match=r"world_size=4 .* world_size=1"):
            use(loader)
    assert list(Sampler(range(8), world_size=4)) == [1, 5]
    assert list(Sampler(range(8), world_size=1)) == list(range(8))
    monkeypatch.setenv("RANK", "1")  # torchrun inside srun
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(Sampler(range(4))) == [1, 3]

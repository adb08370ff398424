"""Fills models that FSDP2 and tensor parallelism have cut, on four real ranks."""

import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import loadstone
from loadstone.errors import MismatchError
from loadstone.io.blob import FileBlob
from tests.runs.ranks import on_ranks

FOLDER = Path(sys.argv[1])


def network(device):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(512, 1024), nn.Linear(1024, 511), nn.Linear(511, 2))
        model.register_buffer("count", torch.rand(3))
    return model


def sharded(device, how):
    model = network(device)
    if how == "fsdp":
        mesh = init_device_mesh("cpu", (4,))
    else:
        both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, both["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        mesh = both["data"]
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
    return model


def work(rank):
    read, read_into = [], FileBlob.read_into
    FileBlob.read_into = lambda blob, at, target: (read.append(len(target)), read_into(blob, at, target))[1]
    model = sharded("cpu", "fsdp")
    loadstone.load_into(model, FOLDER / "m.pt")
    dcp.save({"model": model.state_dict()}, checkpoint_id=FOLDER / "dcp")
    loadstone.Run.start(FOLDER / "run").save(1, model=model)
    dist.barrier()
    total, inputs = sum(tensor.nbytes for tensor in WEIGHTS.values()), torch.ones(2, 512)
    for how, device, name in product(
        ("fsdp", "both"), ("meta", "cpu"), ("m.safetensors", "m.pt", "dcp", "run")
    ):
        model = sharded(device, how)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        read.clear()
        loadstone.load_into(model, FOLDER / name)
        if how == "fsdp" and name != "m.pt":  # a checksum covers the whole storage there
            assert sum(read) < (0.55 if name == "run" else 0.3) * total, (device, name, sum(read) / total)
        for key, tensor in model.state_dict().items():
            assert torch.equal(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, WEIGHTS[key])
        outputs = model(inputs)
        torch.testing.assert_close(outputs, SOURCE(inputs))
        outputs.sum().backward()
        optimizer.step()
        assert not torch.allclose(model(inputs), outputs)
    with pytest.raises(MismatchError, match="it lacks"):
        loadstone.load_into(model := sharded("meta", "fsdp"), FOLDER / "m.pt", select="0")
    assert all(parameter.is_meta for parameter in model.parameters())


SOURCE = network("cpu")
WEIGHTS = SOURCE.state_dict()
torch.save(WEIGHTS, FOLDER / "m.pt")
save_file(WEIGHTS, FOLDER / "m.safetensors")
sys.exit(any(on_ranks(4, work)))

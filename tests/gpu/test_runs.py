import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from loadstone import Run
from loadstone.distributed import Ranks

DEVICE = "cuda"


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 256), nn.Dropout(), nn.Linear(256, 8)).to(DEVICE, dtype)


def train(model, optimizer):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        inputs = torch.randn(16, 64, device=DEVICE, dtype=next(model.parameters()).dtype)
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_resumes(path, build, **options):
    run, first = Run.start(path, **options), build(0)
    train(**first)
    run.save(3, **first)
    expected, second = train(**first), build(1)
    run.close()
    assert Run.start(path).resume(**second) == 3
    assert train(**second) == expected
    return second


def test_cuda_random_states_come_back(tmp_path):
    run, generator = Run.start(tmp_path), torch.Generator(DEVICE)

    def draw():
        return torch.rand(5, device=DEVICE).tolist(), torch.rand(
            5, device=DEVICE, generator=generator
        ).tolist()

    draw()
    run.save(1, generator=generator)
    expected = draw()
    with torch.device(DEVICE):
        run.restore(generator=generator)
    assert draw() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["fused", "foreach", "capturable"])
@pytest.mark.parametrize("background", [False, True])
def test_optimizers_resume_exactly(tmp_path, dtype, kind, background):
    def build(seed):
        model = network(seed, dtype)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01, **{kind: True})}

    resumed = assert_resumes(tmp_path, build, background=background)
    assert all(entry["exp_avg"].device.type == DEVICE for entry in resumed["optimizer"].state.values())


@pytest.mark.parametrize("background", [False, True])
def test_a_save_has_the_values_of_its_moment_on_any_stream(tmp_path, background):
    run = Run.start(tmp_path, background=background)
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {
            "large": torch.zeros(32 << 20, device=DEVICE),
            "turned": torch.zeros(300, 200, device=DEVICE).T,
        }
        for step in (1, 2, 3):
            for _ in range(100):  # the GPU is still at work when save is called
                torch._foreach_add_(list(state.values()), 1)
            run.save(step, state=state)
    run.wait()
    for step in (1, 2, 3):
        assert all((values == 100 * step).all() for values in run.state_dict("state", step=step).values())


def test_a_background_save_copies_to_pinned_memory_and_takes_none_of_the_gpus(tmp_path):
    run, model = Run.start(tmp_path, background=True), network(0)
    expected = copy.deepcopy(model.state_dict())
    torch.cuda.reset_peak_memory_stats()
    run.save(1, model=model)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.from_numpy(run._writer._snapshot._block).is_pinned()
    nn.init.zeros_(model[0].weight)
    run.restore(model=model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", (tmp_path / "meet").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("offloads", [False, True])
def test_fsdp2_on_nccl_resumes_exactly(tmp_path, nccl, offloads):
    def build(seed):
        model = fully_shard(network(seed), **{"offload_policy": CPUOffloadPolicy()} if offloads else {})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}

    resumed = assert_resumes(tmp_path / "run", build, background=True)
    devices = {entry["exp_avg"].to_local().device.type for entry in resumed["optimizer"].state.values()}
    assert devices == {"cpu" if offloads else DEVICE}


def test_ddp_on_nccl_resumes_exactly(tmp_path, nccl):
    def build(seed):
        model = nn.parallel.DistributedDataParallel(network(seed))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01, fused=True)}

    assert_resumes(tmp_path / "run", build)


def test_a_runs_messages_use_gloo_beside_nccl(nccl):
    group = Ranks()._connect(dist)  # one rank alone would send none
    assert Ranks(group=group)._gather({"step": 1}) == [{"step": 1}]

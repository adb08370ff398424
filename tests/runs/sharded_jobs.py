"""Every multi-rank case, in a few jobs. Prints a line for each case that passed on each rank.

python -m tests.runs.sharded_jobs FOLDER [WORD]
"""

import errno
import itertools
import json
import os
import random
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch._dynamo  # optimizers import it, which each rank would do again
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import loadstone
from loadstone import LoadstoneWarning, Run
from loadstone.distributed import Ranks
from loadstone.errors import FileError, LoadstoneError, MismatchError, UsageError
from loadstone.io.locations import Location
from loadstone.runs.metrics import ranks as rank_logs
from loadstone.runs.reports.comparison import compare
from tests.io.s3_server import s3_options
from tests.runs.ranks import on_ranks

ROOT = Path(sys.argv[1])
CPU = torch.device("cpu")


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 5))


class Net(nn.Module):
    """Odd sizes, tied weights, a buffer, a frozen block, and a bias too short to give every rank some."""

    def __init__(self):
        super().__init__()
        self.embed, self.first, self.frozen = nn.Embedding(7, 5), Block(), Block().requires_grad_(False)
        self.last, self.head, self.out = Block(), nn.Linear(5, 7, bias=False), nn.Linear(7, 1)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(5))

    def forward(self, tokens):
        hidden = self.last(self.frozen(self.first(self.embed(tokens) * self.scale)))
        return self.out(nn.functional.dropout(self.head(hidden)))


def mesh(*shape, names=None):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp(model, **options):
    return FSDP(model, device_id=CPU, auto_wrap_policy=ModuleWrapPolicy([Block]), **options)


def fsdp2(model, over=None):
    over = over or mesh()
    for block in (model.first, model.frozen, model.last, model):
        fully_shard(block, mesh=over)
    return model


def tensor_parallel(model, over=None):
    over = over or mesh()
    for block in (model.first, model.frozen, model.last):
        parallelize_module(block, over, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def both(model):
    grid = mesh(2, 2, names=("data", "tensor"))
    return fsdp2(tensor_parallel(model, grid["tensor"]), grid["data"])


WRAPPERS = {
    "plain": lambda model: model,
    "zero": lambda model: model,
    "fsdp": fsdp,
    "fsdp-orig": partial(fsdp, use_orig_params=True),
    "fsdp-grad-op": partial(fsdp, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp-no-shard": partial(fsdp, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp-mixed": partial(fsdp, mixed_precision=MixedPrecision(*[torch.bfloat16] * 3)),
    "fsdp2": fsdp2,
    "tensor": tensor_parallel,
    "hybrid": lambda model: fsdp2(model, mesh(2, 2, names=("replicate", "shard"))),
    "fsdp2-tensor": both,
}
SAVED_BY = {2: list(WRAPPERS)[1:-2], 4: ["fsdp", "hybrid", "fsdp2-tensor"]}


def build(kind, seed):
    torch.manual_seed(seed)
    model = WRAPPERS[kind](Net())
    make = (
        partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)
        if kind == "zero"
        else torch.optim.Adam
    )
    return {"model": model, "optimizer": make([p for p in model.parameters() if p.requires_grad], lr=0.1)}


def train(kind, model, optimizer):
    forward = nn.parallel.DistributedDataParallel(model) if kind == "zero" else model
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := forward(torch.randint(7, (6,))).square().mean()).backward()
        optimizer.step()
        losses.append((loss.item(), random.random(), np.random.rand()))
    return losses


def gathered(kind, model, optimizer):
    """The whole weights and moments by parameter name, as torch itself gathers them."""

    def whole(value):
        return (value.full_tensor() if isinstance(value, DTensor) else value).clone()

    weights = {key: whole(value) for key, value in model.state_dict().items()}
    if kind in ("fsdp-orig", "fsdp-grad-op"):  # on a CPU, torch's gather gives exp_avg_sq for exp_avg here
        own = {name: optimizer.state.get(parameter) for name, parameter in model.named_parameters()}
        dist.all_gather_object(ranks := [None] * dist.get_world_size(), own)
        state = {}
        for name in own:
            key = name.replace("_fsdp_wrapped_module.", "")
            if held := [each[name] for each in ranks if each[name]]:
                joined = {m: torch.cat([each[m] for each in held]) for m in ("exp_avg", "exp_avg_sq")}
                state[key] = {m: v.view(weights[key].shape) for m, v in joined.items()} | {
                    "step": held[0]["step"]
                }
    elif isinstance(model, FSDP):
        with patch("torch.cpu.memory_summary", create=True):
            state = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
    else:
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        plain = [None] if kind == "zero" else [optimizer.state_dict()]
        if kind == "zero":
            optimizer.consolidate_state_dict(0)
            dist.broadcast_object_list(plain := [None if dist.get_rank() else optimizer.state_dict()])
        state = {names[number]: entry for number, entry in plain[0]["state"].items()}
    return weights | {
        f"{name}/{key}": whole(value) for name, entry in state.items() for key, value in entry.items()
    }


def assert_equal(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for key, value in expected.items():
        assert torch.equal(found[key], value.to(found[key].dtype)), key


def manifest(run):
    return json.loads(max(run.path.glob("saves/*/manifest.json")).read_text())


def resumes_bit_for_bit(rank, kind):
    world = dist.get_world_size()
    run = Run.start(ROOT / f"{kind}-{world}", background=kind.startswith("fsdp-"))
    first = build(kind, 0)
    torch.manual_seed(rank if "tensor" not in kind else 0)
    train(kind, **first)
    with patch("torch.distributed.all_gather_into_tensor", None), patch("torch.distributed.all_gather", None):
        run.save(2, **first)
    if rank == 0:
        torch.save(gathered(kind, **first), ROOT / f"{kind}-{world}.pt")
    else:
        gathered(kind, **first)
    expected = train(kind, **first), gathered(kind, **first)
    second = build(kind, 1)
    with torch.no_grad():
        second["model"](torch.arange(3))  # may leave a unit gathered
    for objects in (second, first):
        assert run.restore(**objects) == 2
        assert train(kind, **objects) == expected[0]
        assert_equal(gathered(kind, **objects), expected[1])
    sizes = {name: entry["bytes"] for name, entry in manifest(run)["files"].items()}
    if kind not in ("zero", "fsdp-no-shard"):
        assert all(f"{name}.rank{each}.safetensors" in sizes for name in first for each in range(world)), (
            sizes
        )
    run.close()


def restores_elsewhere(rank, saved, kind):
    objects = build(kind, 1)
    with pytest.warns(LoadstoneWarning, match="saved by") if dist.is_initialized() else nullcontext():
        Run.open(ROOT / saved).restore(**objects)
    assert_equal(gathered(kind, **objects), torch.load(ROOT / f"{saved}.pt"))
    train(kind, **objects)


def each_rank_gets_its_own(rank):
    run, model = Run.start(ROOT / "own"), nn.Linear(4, 4)
    same = {"table": torch.ones(300_000)}
    nn.init.constant_(model.weight, rank)
    nn.init.zeros_(model.bias)
    run.save(1, model=model, same=same)
    run.save(2, model=model, same=same, big={"queue": torch.full((300_000,), float(rank))})
    assert sum(entry["bytes"] for entry in manifest(run)["files"].values()) < 3.1 * 1_200_000
    for step in (1, 2):
        fresh, big = nn.Linear(4, 4), {}
        run.restore(step, model=fresh, big=big if step == 2 else None)
        assert (fresh.weight == rank).all()
    assert (big["queue"] == rank).all() and (run.state_dict("big", rank=1 - rank)["queue"] == 1 - rank).all()
    with pytest.warns(LoadstoneWarning, match="model differed between the 2 ranks"):
        Run.open(run.path, distributed=False).restore(model=fresh)


def batch_statistics_differ_and_the_model_is_still_one(rank):
    run = Run.start(ROOT / "statistics")
    (model := nn.BatchNorm1d(2))(torch.full((3, 2), float(rank)))
    run.save(1, model=model)
    run.restore(model=(fresh := nn.BatchNorm1d(2)))
    assert torch.equal(fresh.running_mean, model.running_mean)
    Run.open(run.path, distributed=False).restore(model=fresh)
    with loadstone.open(run.path) as opened:
        assert opened.state_dict().keys() == model.state_dict().keys() and not fresh.running_mean.any()


def equal_random_states_come_back_on_every_rank(rank):
    run = Run.start(ROOT / "random")
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    run.save(1)
    drawn = torch.rand(1)
    run.restore()
    assert torch.rand(1) == drawn


def pipeline_stages_join_into_one_model(rank):
    run = Run.start(ROOT / "stages")
    run.save(1, model=nn.ModuleDict({f"stage{rank}": nn.Linear(2, 2)}))
    whole = nn.ModuleDict({f"stage{each}": nn.Linear(2, 2) for each in range(2)})
    Run.open(run.path, distributed=False).restore(model=whole)
    assert np.array_equal(whole[f"stage{rank}"].weight.detach(), run.state_dict()[f"stage{rank}.weight"])


def any_placement_in_a_dict_comes_back(rank):
    run, line, whole = Run.start(ROOT / "placements"), mesh(), torch.arange(24.0).reshape(8, 3)
    cuts = [[Shard(1)], [Replicate()], [_StridedShard(0, split_factor=2)]]
    torch.manual_seed(0)
    state = {
        "cut": [distribute_tensor(whole, line, cut) for cut in cuts],
        "drifted": DTensor.from_local(torch.full((2,), float(rank)), line, [Replicate()]),
        "old": get_model_state_dict(fsdp(Net()))["first.0.weight"],
    }
    run.save(1, state=state)
    assert all(np.array_equal(each, whole) for each in run.state_dict("state")["cut"])
    live = {
        "cut": [distribute_tensor(whole * 0, line, cut) for cut in reversed(cuts)],
        "drifted": state["drifted"] * 0,
        "old": get_model_state_dict(fsdp(Net()))["first.0.weight"],
    }
    run.restore(state=live)
    assert all(torch.equal(each.full_tensor(), whole) for each in live["cut"])
    assert live["cut"][2].placements == (Shard(1),) and (live["drifted"].to_local() == rank).all()
    assert torch.equal(live["old"].local_tensor(), state["old"].local_tensor())


def a_part_alone_is_refused(rank):
    alone = Run.start(ROOT / f"alone{rank}", distributed=False)
    for kind, name, message in [
        ("fsdp2", "model", "do not make up"),
        ("zero", "optimizer", "every rank"),
        ("fsdp", "optimizer", "Pass the model"),
    ]:
        with pytest.raises(UsageError, match=message):
            alone.save(1, **{name: build(kind, 0)[name]})
    assert alone.steps == []


def damage_in_one_ranks_file_sends_all_back(rank):
    run, objects = Run.start(ROOT / "damage"), build("fsdp2", 0)
    run.save(1, **objects)
    run.save(2, **objects)
    if rank == 0:
        file = next(run.path.glob("saves/*-2/model.rank1.safetensors"))
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    dist.barrier()
    with pytest.warns(LoadstoneWarning, match="step 2 is damaged"):
        assert run.restore(**objects) == 1
    other = fully_shard(nn.Linear(2, 2), mesh=mesh()) if rank else objects["model"]
    with pytest.raises(MismatchError, match="does not fit"):
        run.restore(1, model=other)


def threads_save_in_order_or_are_refused(rank):
    run = Run.start(ROOT / "threads", keep_last=1)

    def save(step):
        try:
            run.save(step, state={"step": step})
        except UsageError:
            return 0
        return step

    with ThreadPoolExecutor(4) as pool:
        returned = [*pool.map(save, range(1, 13))]
    state = {"step": 0}
    assert run.resume(state=state) == max(returned) == state["step"]


def a_failure_on_one_rank_is_raised_on_all(rank):
    run, model = Run.start(ROOT / "failure", background=True), build("fsdp2", 0)["model"]
    with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")) if rank else nullcontext():
        run.save(1, model=model)
        with pytest.raises(FileError, match="No space left") as caught:
            run.wait()
    assert caught.value.errno == errno.ENOSPC and run.steps == []
    run.save(2, model=model)
    run.wait()
    assert run.steps == [2]


def a_signal_to_one_rank_stops_all_at_one_step(rank):
    run = Run.start(ROOT / "stop", stop_on=[signal.SIGTERM], background=True)
    for step in range(1, 10):
        if (rank, step) == (1, 4):
            signal.raise_signal(signal.SIGTERM)
        run.save(step, own={"rank": rank})
        dist.all_reduce(torch.ones(1))
        if run.stop_requested:
            break
    assert step == 4
    run.save(5, own={"rank": rank})
    dist.destroy_process_group()  # as scripts end, with the save still in flight
    run.wait()
    assert run.steps == [1, 2, 3, 4, 5]


def ddp_ranks_share_the_writing_and_the_copy(rank):
    run = Run.start(ROOT / "ddp", background=True)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))
    model[:4].requires_grad_(False)
    layer = model[0].weight.nbytes
    for step in (1, 2):
        nn.init.constant_(model[7].weight, step)
        run.save(step, model=model)
        run.wait()
        assert run._writer._snapshot._block.nbytes < 4.5 * layer
    written = [
        sum(f.stat().st_size for f in run.path.rglob(f"model.rank{each}.*")) // layer for each in (0, 1)
    ]
    assert sum(written) <= 10 and min(written) >= 4, written
    run.restore(model=(fresh := nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))))
    assert_equal(fresh.state_dict(), model.state_dict())


def predictions_of_all_ranks_are_joined(rank):
    run, rank_logs.PATIENCE_SECONDS = Run.start(ROOT / "predictions", keep_best="accuracy"), 0
    for step, right in [(1, [2, 0]), (2, [1, 3]), (3, [2, 1])]:
        for batch in range(2 + rank):
            run.log_predictions("validation", step, [1, 1], [int(batch < right[rank])] * 2)
        run.log_predictions("gathered", step, [0, 1], [0, 0])
        run.log_predictions("one empty", step, [0] * rank, [0] * rank)
        if rank == 0:
            run.log_predictions("first only", step, [0, 1], [0, 1])
        run.save(step)
    assert run.history("validation")["accuracy"] == [0.4, 0.8, 0.6] and run.steps == [2, 3]
    counts = [
        len(run.predictions(split).true) for split in ("validation", "gathered", "one empty", "first only")
    ]
    assert counts == [10, 2, 1, 2] and compare(Location.of(run.path)).entries[0].score == 0.6


def a_rank_that_reads_at_once_waits_for_a_slower_one(rank):
    run, rank_logs.PATIENCE_SECONDS = Run.start(ROOT / "slower"), 300
    for step, slower in enumerate([0, 1]):
        time.sleep(0.3 * (rank == slower))
        run.log_predictions("validation", step, [1] * 5, [rank] * 5)
        assert run.predictions("validation", step=step).accuracy == 0.5
    run.save(1)


def a_lost_ranks_state_is_not_passed_over(rank):
    run = Run.start(ROOT / "lost", keep_last=1)
    nn.init.constant_((model := nn.Linear(2, 2)).weight, rank)
    run.save(1, model=model, seen={"count": rank})
    if rank == 0:
        alone = Run.open(run.path, distributed=False)
        with pytest.raises(
            MismatchError, match="differed between the 2 ranks that saved it, and this job has 1"
        ):
            alone.resume(model=model, seen={})
        with pytest.warns(LoadstoneWarning, match="differed"):
            alone.restore(model=model)
        alone.save(2, model=model)
        assert alone.steps == [1, 2]


def a_bucket_takes_saves_from_all_ranks(rank):
    uri, options = os.environ["RUNS_BUCKET"], s3_options(os.environ["RUNS_ENDPOINT"])
    run, objects = Run.start(uri, storage_options=options, keep_last=1, background=True), build("fsdp2", 0)
    for step in (1, 2):
        train("fsdp2", **objects)
        run.log_predictions("validation", step, [0], [rank])
        run.save(step, **objects)
    run.close()
    again, fresh = Run.start(uri, storage_options=options), build("fsdp2", 1)
    assert again.resume(**fresh) == 2 and again.steps == [2]
    assert again.history("validation")["accuracy"] == [0.5, 0.5]
    assert_equal(gathered("fsdp2", **fresh), gathered("fsdp2", **objects))
    again.close()


def cases(world):
    found = {f"{kind} resumes": partial(resumes_bit_for_bit, kind=kind) for kind in SAVED_BY.get(world, ())}
    moves = {
        1: [(f"{kind}-{count}", "plain") for count, kinds in SAVED_BY.items() for kind in kinds],
        3: [
            ("fsdp-2", "fsdp"),
            ("fsdp2-2", "fsdp-orig"),
            ("fsdp-orig-2", "fsdp2"),
            ("zero-2", "zero"),
            ("fsdp2-tensor-4", "tensor"),
        ],
        4: [("tensor-2", "fsdp2-tensor"), ("zero-2", "hybrid")],
    }
    for saved, kind in moves.get(world, ()):
        found[f"{saved} restores as {kind}"] = partial(restores_elsewhere, saved=saved, kind=kind)
    others = [
        each_rank_gets_its_own,
        batch_statistics_differ_and_the_model_is_still_one,
        equal_random_states_come_back_on_every_rank,
        pipeline_stages_join_into_one_model,
        any_placement_in_a_dict_comes_back,
        a_part_alone_is_refused,
        damage_in_one_ranks_file_sends_all_back,
        threads_save_in_order_or_are_refused,
        a_failure_on_one_rank_is_raised_on_all,
        ddp_ranks_share_the_writing_and_the_copy,
        predictions_of_all_ranks_are_joined,
        a_rank_that_reads_at_once_waits_for_a_slower_one,
        a_lost_ranks_state_is_not_passed_over,
        *[a_bucket_takes_saves_from_all_ranks] * ("RUNS_BUCKET" in os.environ),
        a_signal_to_one_rank_stops_all_at_one_step,
    ]
    return found | {case.__name__: case for case in others * (world == 2)}


def run_cases(world, rank):
    for name, case in cases(world).items():
        if any(word in name for word in sys.argv[2:] or [""]):
            case(rank)
            print(f"rank {rank} of {world}: {name}\n", end="", flush=True)


def kills():
    """A rank dies at every third of its syncs and messages in turn. The other raises, and no save is lost."""

    def job(path, victim, lives, rank):
        run = Run.start(path, keep_last=1, background=lives % 2 == 1)
        state = {"w": distribute_tensor(torch.zeros(8), mesh(), [Shard(0)])}
        step = run.resume(state=state)
        assert (state["w"].full_tensor() == step).all()
        run.save(step + 1, state={"w": state["w"] + 1})
        run.wait()
        (path.parent / "finished").write_text(str(step + 1))
        left = itertools.count(lives, -1)

        def mortal(call):
            return lambda *args: call(*args) if next(left) else os.kill(os.getpid(), signal.SIGKILL)

        if rank == victim:
            os.fsync, Ranks._gather = mortal(os.fsync), mortal(Ranks._gather)
        try:
            run.save(step + 2, state={"w": state["w"] + 2})
            run.wait()
        except LoadstoneError as error:
            assert "Another rank has died" in str(error)
            os._exit(3)

    path, count = ROOT / "kills/run", 0
    for victim in (0, 1):
        for lives in range(victim, 200, 3):
            codes = on_ranks(2, partial(job, path, victim, lives))
            run = Run.open(path)
            step = run.steps[-1]
            assert step >= int((path.parent / "finished").read_text())
            assert (run.state_dict("state")["w"] == step).all()
            if codes == [0, 0]:
                break
            assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 3), codes
            count += 1
    assert not any(path.glob("saves/*.partial"))
    print(f"{count} kills")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", LoadstoneWarning)
    for world in (2, 4, 3, 1):
        assert on_ranks(world, partial(run_cases, world)) == [0] * world
    if sys.argv[2:] in ([], ["kills"]):
        kills()

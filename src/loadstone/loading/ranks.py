"""Which process of a distributed job this is."""

import os
import sys

from loadstone.arguments import whole_number
from loadstone.errors import UsageError

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),  # torchrun, accelerate, DeepSpeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    # Not SLURM_NTASKS: a batch script has that too, and there a lone process would skip most of the data.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def job_place() -> tuple[int, int]:
    """The rank and world size of this process in its job, and (0, 1) outside of one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if not (rank and size) or (rank, size) == ("-1", "1"):
            continue
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise UsageError(
                f"{names[0]}={rank} and {names[1]}={size} name no process of a job. "
                "Correct these variables, or pass rank= and world_size=."
            )
        return int(rank), int(size)
    return 0, 1


def resolve_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in whichever of the two was not given."""
    size = job_place()[1] if world_size is None else whole_number("world_size", world_size)
    if rank is None and size > 1:
        rank, job_size = job_place()
        if job_size != size:
            raise UsageError(
                f"world_size is {size}, but this job has {job_size} process(es). Pass rank= too."
            )
    rank = whole_number("rank", rank or 0, least=0)
    if rank >= size:
        raise UsageError(f"rank {rank} is outside a world of size {size}. Pass a larger world_size=.")
    return rank, size

"""What every benchmark shares: a row of the table, and fair timing.

A benchmark is a module with `rows(scratch: Path) -> Iterator[Row]`. One that sets `WARM_HEAP = True`
runs twice: on a heap that never returns memory, where its targets apply, and on the default allocator.
"""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    unit: str = "s"
    """"s", "bytes", or any other unit, which is printed as it is."""
    peer_name: str = ""
    peer: float | None = None
    floor: float | None = None
    """The least that this work could take, measured in the same run."""
    speedup_target: float | None = None
    """The goal for peer / ours."""
    at_most: float | None = None
    at_least: float | None = None


def race(*contenders: Callable[[], object], rounds: int = 7) -> list[float]:
    """Each contender's median seconds. They take turns after a warm-up, so noise hits all alike."""
    seconds: list[list[float]] = [[] for _ in contenders]
    gc.collect()
    gc.freeze()  # or each collection would walk all of torch
    for _ in range(rounds + 1):
        for taken, contender in zip(seconds, contenders, strict=True):
            gc.collect()
            start = time.perf_counter()
            result = contender()
            taken.append(time.perf_counter() - start)
            del result
    return [statistics.median(taken[1:]) for taken in seconds]


def peak_memory(code: str) -> int:
    """The peak resident bytes of a new Python process that runs `code` (Linux only)."""
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    done = subprocess.run([sys.executable, "-c", code + report], capture_output=True, text=True, check=True)
    return int(done.stdout.split()[-1]) * 1024

"""What every benchmark shares: a row of the table, and fair timing.

A benchmark is a module with `rows(scratch: Path) -> Iterator[Row]`. One that sets `WARM_HEAP = True`
runs on a heap that never returns memory. One that sets `HEADER` yields lists of cells instead.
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


def figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "bytes":
        value, unit = value / 1e6, "MB"
    elif unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    number = f"{value:,.0f}" if value >= 100 else f"{value:.4g}" if unit == "%" else f"{value:.3g}"
    return number + unit if unit in ("x", "%") else f"{number} {unit}"


def race(
    *contenders: Callable[[], object],
    rounds: int = 7,
    steady: bool = False,
    before: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Each contender's median seconds. They take turns after a warm-up, so noise hits all alike.

    A virtual machine may hand free memory back within seconds, and then whoever follows a slow contender
    pays for fetching it again. With `steady`, each timed run follows an untimed one of the same contender.
    `before` precedes every run, and is not timed.
    """

    def timed(contender: Callable[[], object]) -> float:
        before()
        gc.collect()
        start = clock()
        _result = contender()  # freeing it is not part of the time
        return clock() - start

    seconds: list[list[float]] = [[] for _ in contenders]
    gc.collect()
    gc.freeze()  # or each collection would walk all of torch
    for contender in () if steady else contenders:
        timed(contender)
    for _ in range(rounds):
        for taken, contender in zip(seconds, contenders, strict=True):
            if steady:
                timed(contender)
            taken.append(timed(contender))
    return [statistics.median(taken) for taken in seconds]


def process(*arguments: object) -> Callable[[], object]:
    """A contender that is a whole Python process."""
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def peak_memory(code: str) -> int:
    """The peak resident bytes of a new Python process that runs `code` (Linux only)."""
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    done = subprocess.run([sys.executable, "-c", code + report], capture_output=True, text=True, check=True)
    return int(done.stdout.split()[-1]) * 1024

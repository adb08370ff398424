"""Run benchmarks, each in a process of its own, and print their tables."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, figure

HERE = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
# Workarounds for old OpenBLAS builds, which would slow the peers.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *WARM_HEAP)


def goals(row: Row) -> str:
    found = []
    if row.speedup_target is not None and row.peer is not None:
        found.append((f"{row.speedup_target:.3g}x", row.peer / row.ours >= row.speedup_target))
    if row.at_most is not None:
        found.append((f"≤ {figure(row.at_most, row.unit)}", row.ours <= row.at_most))
    if row.at_least is not None:
        found.append((f"≥ {figure(row.at_least, row.unit)}", row.ours >= row.at_least))
    return "; ".join(f"{goal}: {'met' if met else '**missed**'}" for goal, met in found)


def cells_of(row: Row, with_goals: bool) -> list[str]:
    return [
        row.work,
        figure(row.ours, row.unit),
        f"{row.peer_name}: {figure(row.peer, row.unit)}" if row.peer else "",
        f"{row.peer / row.ours:.2f}x" if row.peer else "",
        figure(row.floor, row.unit),
        *([goals(row)] if with_goals else []),
    ]


def print_table(name: str, with_goals: bool) -> None:
    module = importlib.import_module(f"benchmarks.bench_{name}")
    usual = ["work", "loadstone", "peer", "peer / ours", "floor", *["target"] * with_goals]
    header = getattr(module, "HEADER", usual)
    print(f"\n### {name}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    with tempfile.TemporaryDirectory(prefix="loadstone-bench-") as scratch:
        os.environ["LOADSTONE_HOME"] = str(Path(scratch, "home"))
        for row in module.rows(Path(scratch)):
            print(f"| {' | '.join(cells_of(row, with_goals) if isinstance(row, Row) else row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--targets", action="store_true", help="also show the goal of each row")
    parser.add_argument("--default-allocator", action="store_true", help="never use a warm heap")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print_table(options.names[0], options.targets)
        return
    plain = {key: value for key, value in os.environ.items() if key not in UNSET}
    for name in options.names or NAMES:
        warm = "\nWARM_HEAP = True" in (HERE / f"bench_{name}.py").read_text(encoding="utf-8")
        environment = plain | WARM_HEAP if warm and not options.default_allocator else plain
        command = [sys.executable, "-m", "benchmarks", name, "--child", *["--targets"] * options.targets]
        subprocess.run(command, env=environment, cwd=HERE.parent, check=True)


if __name__ == "__main__":
    main()

"""Run benchmarks, each in a process of its own, and print the table that the manual shows."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row

HERE = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
# Workarounds for old OpenBLAS builds, which would slow the peers.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *WARM_HEAP)


def figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "bytes":
        value, unit = value / 1e6, "MB"
    elif unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    number = f"{value:,.0f}" if value >= 100 else f"{value:.4g}" if unit == "%" else f"{value:.3g}"
    return number + unit if unit in ("x", "%") else f"{number} {unit}"


def goals(row: Row) -> str:
    found = []
    if row.speedup_target is not None and row.peer is not None:
        found.append((f"{row.speedup_target:.3g}x", row.peer / row.ours >= row.speedup_target))
    if row.at_most is not None:
        found.append((f"≤ {figure(row.at_most, row.unit)}", row.ours <= row.at_most))
    if row.at_least is not None:
        found.append((f"≥ {figure(row.at_least, row.unit)}", row.ours >= row.at_least))
    return "; ".join(f"{goal}: {'met' if met else '**missed**'}" for goal, met in found)


def print_rows(name: str, default_heap: bool) -> None:
    module = importlib.import_module(f"benchmarks.bench_{name}")
    with tempfile.TemporaryDirectory(prefix="loadstone-bench-") as scratch:
        os.environ["LOADSTONE_HOME"] = str(Path(scratch, "home"))
        for row in module.rows(Path(scratch)):
            cells = [
                row.work + (", default allocator" if default_heap else ""),
                figure(row.ours, row.unit),
                f"{row.peer_name}: {figure(row.peer, row.unit)}" if row.peer else "",
                f"{row.peer / row.ours:.2f}x" if row.peer else "",
                figure(row.floor, row.unit),
                "" if default_heap else goals(row),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--targets-only", action="store_true", help="skip the default-allocator rows")
    parser.add_argument("--child", choices=["main", "default-heap"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print_rows(options.names[0], options.child == "default-heap")
        return
    plain = {key: value for key, value in os.environ.items() if key not in UNSET}
    for name in options.names or NAMES:
        print(f"\n### {name}\n\n| work | loadstone | peer | peer / ours | floor | target |")
        print("|---|---|---|---|---|---|", flush=True)
        warm = "\nWARM_HEAP = True" in (HERE / f"bench_{name}.py").read_text(encoding="utf-8")
        passes = {"main": plain | WARM_HEAP if warm else plain}
        if warm and not options.targets_only:
            passes["default-heap"] = plain
        for child, environment in passes.items():
            command = [sys.executable, "-m", "benchmarks", name, "--child", child]
            subprocess.run(command, env=environment, cwd=HERE.parent, check=True)


if __name__ == "__main__":
    main()

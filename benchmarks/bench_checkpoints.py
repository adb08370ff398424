"""Loading and inspecting 1 GiB, with a warm file cache."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import ztensor.numpy
from safetensors.torch import load_file, save_file

import loadstone
from benchmarks.harness import Row, process, race

GIB = 1 << 30
BLOCK = 32 << 20


def weights(count, total_bytes):
    noise = torch.randn(total_bytes // 4 // count)
    return {f"layers.{index}.weight": noise + index for index in range(count)}


def bare_read(path):
    """Into new memory with no checksum, in the same block size and on as many threads as loadstone."""

    def read_block(start):
        block = np.empty(BLOCK, np.uint8)
        os.preadv(file.fileno(), [block], start)
        return block

    with path.open("rb") as file, ThreadPoolExecutor(min(os.cpu_count(), 4)) as pool:
        return list(pool.map(read_block, range(0, path.stat().st_size, BLOCK)))


def loading_rows(large, plain):
    """Every contender copies the bytes into memory. Only loadstone checks a zip file's CRCs."""
    ours, floor, peer, z_zip, ours_plain, pread, z_plain = race(
        lambda: loadstone.load(large, framework="torch"),
        lambda: bare_read(large),
        lambda: torch.load(large),
        lambda: ztensor.numpy.load_file(large, copy=True),
        lambda: loadstone.load(plain, framework="torch"),
        lambda: load_file(plain, backend="pread"),
        lambda: ztensor.numpy.load_file(plain, copy=True),
        steady=True,
    )
    work = "load 1 GiB in 500 tensors, CRC checked"
    yield Row(work, ours, "s", "torch.load", peer, floor, speedup_target=3)
    yield Row("the same", ours, "s", "ztensor", z_zip, floor)
    yield Row("the same, over a bare read", ours / floor, "x", at_most=1.15)
    yield Row("load 1 GiB of safetensors", ours_plain, "s", 'safetensors, backend="pread"', pread, floor)
    yield Row("the same", ours_plain, "s", "ztensor", z_plain, floor)
    yield Row("the same, over a bare read", ours_plain / floor, "x", at_most=1.15)
    ours, peer, floor = race(
        lambda: loadstone.load(large, framework="torch"),
        lambda: torch.load(large),
        lambda: bare_read(large),
        rounds=2,
        before=lambda: time.sleep(5),
    )
    yield Row(f"{work}, after 5 idle seconds", ours, "s", "torch.load", peer, floor)


def rows(scratch):
    large, plain = scratch / "large.pt", scratch / "large.safetensors"
    torch.save(value := weights(500, GIB), large)
    save_file(value, plain)
    del value
    os.sync()
    yield from loading_rows(large, plain)
    script = f"import torch\nfor k, t in torch.load({str(large)!r}, mmap=True).items(): print(k, t.shape)"
    ours, peer, floor = race(
        process("-m", "loadstone", "inspect", large),
        process("-c", script),
        process("-c", "import numpy"),
        rounds=3,
    )
    yield Row("inspect 1 GiB, whole process", ours, "s", "a torch script", peer, floor, speedup_target=5)

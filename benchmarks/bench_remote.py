"""A checkpoint of 1 GiB on a loopback server that waits 20 ms before each answer, over HTTP and as S3.

The server sends with sendfile, in a process of its own, and shares the cores with its client.
"""

import multiprocessing
import os

import fsspec
import torch
from safetensors.torch import save_file

import loadstone
from benchmarks.bench_checkpoints import GIB, weights
from benchmarks.harness import Row, peak_memory, process, race
from tests.io.file_server import FileServer

DELAY = 0.02


def serve(root, connection):
    with FileServer(root, DELAY) as server:
        connection.send(server.url)
        while connection.recv():
            connection.send((len(server.requests), sum(server.sent)))
            server.forget()


def torch_over_fsspec(uri, options):
    with fsspec.open(uri, "rb", skip_instance_cache=True, **options) as file:
        return torch.load(file)


def rows_of(label, folder, options, counted, scratch):
    flags = [f"--storage-option={key}={value}" for key, value in options.items()]
    for kind, name in (("torch", "large.pt"), ("safetensors", "large.safetensors")):
        counted()
        process("-m", "loadstone", "inspect", f"{folder}/{name}", *flags)()
        requests, sent = counted()
        yield Row(f"inspect a 1 GiB {kind} file over {label}, fetched", sent, "bytes", at_most=2e6)
        yield Row("the same", requests, "requests", at_most=9)
    uri = f"{folder}/large.pt"
    ours, peer = race(
        lambda: loadstone.load(uri, framework="torch", storage_options=options),
        lambda: torch_over_fsspec(uri, options),
        rounds=2,
        steady=True,
    )
    yield Row(
        f"load 1 GiB over {label}, CRC checked", ours, "s", "torch.load(fsspec.open)", peer, speedup_target=2
    )
    arguments = f"{uri!r}, {str(scratch / 'out.safetensors')!r}, force=True, storage_options={options!r}"
    peak = peak_memory(f"import loadstone; loadstone.convert({arguments})")
    yield Row(f"convert 1 GiB from {label}, peak memory", peak, "bytes", at_most=300e6)


def rows(scratch):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(scratch, theirs), daemon=True)
    server.start()
    url = ours.recv()
    (scratch / "bucket").mkdir()
    torch.save(value := weights(500, GIB), scratch / "bucket" / "large.pt")
    save_file(value, scratch / "bucket" / "large.safetensors")
    del value
    os.sync()

    def counted():
        ours.send(True)
        return ours.recv()

    try:
        yield from rows_of("HTTP", f"{url}/bucket", {}, counted, scratch)
        s3 = {"endpoint_url": url, "key": "testing", "secret": "testing"}
        yield from rows_of("S3", "s3://bucket", s3, counted, scratch)
    finally:
        ours.send(False)
        server.join()

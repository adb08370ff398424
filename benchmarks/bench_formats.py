"""Each checkpoint format and command, small and large, with a warm file cache."""

import gzip
import pickle
import zipfile
from functools import partial

import gguf
import joblib
import msgpack
import numpy as np
import safetensors.torch
import torch

import loadstone
from benchmarks.harness import Row, peak_memory, process, race
from tests.checkpoints.helpers import flax_file, write_gguf

SIZES = {"100 tensors of 4 kB": (100, 1 << 10), "32 tensors of 8 MB": (32, 2 << 20)}


def flax_restore(path):
    """What flax.serialization.msgpack_restore does."""

    def array(code, data):
        shape, dtype, content = msgpack.unpackb(data, raw=True)
        return np.frombuffer(content, dtype.decode()).reshape(shape)

    return msgpack.unpackb(path.read_bytes(), ext_hook=array)


def zipped_safetensors(path):
    with zipfile.ZipFile(path) as archive:
        return safetensors.torch.load(archive.read("model.safetensors"))


def unpickle(path, opener=open):
    with opener(path, "rb") as file:
        return pickle.load(file)


def write_zipped(tensors, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.safetensors", safetensors.torch.save(tensors))


def formats(tensors):
    """The name, writer, peer's name and peer's reader of each."""
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    legacy = partial(torch.save, tensors, _use_new_zipfile_serialization=False)
    pread = partial(safetensors.torch.load_file, backend="pread")
    yield "m.pt", partial(torch.save, tensors), "torch.load", torch.load
    yield "legacy.pt", legacy, "torch.load", torch.load
    yield "m.safetensors", partial(safetensors.torch.save_file, tensors), "safetensors", pread
    yield "m.safetensors.zip", partial(write_zipped, tensors), "zipfile and safetensors", zipped_safetensors
    yield "m.npz", lambda path: np.savez(path, **arrays), "numpy.load", lambda path: dict(np.load(path))
    yield (
        "m.pkl",
        lambda path: path.write_bytes(pickle.dumps(arrays, 5)),
        "pickle",
        unpickle,
    )
    yield (
        "m.pkl.gz",
        lambda path: path.write_bytes(gzip.compress(pickle.dumps(arrays, 5), 0)),
        "gzip and pickle",
        partial(unpickle, opener=gzip.open),
    )
    yield "m.joblib", partial(joblib.dump, arrays), "joblib", joblib.load
    yield (
        "m.msgpack",
        lambda path: path.write_bytes(flax_file(arrays)),
        "msgpack, as Flax uses it",
        flax_restore,
    )
    yield (
        "m.gguf",
        lambda path: write_gguf(path, arrays),
        "gguf",
        lambda path: [np.array(t.data) for t in gguf.GGUFReader(path).tensors],
    )


def format_rows(scratch, label, tensors):
    for name, write, peer_name, read in formats(tensors):
        write(path := scratch / name)
        ours, peer = race(
            partial(loadstone.load, path, framework="torch"), partial(read, path), rounds=3, steady=True
        )
        yield Row(f"load {name}, {label}", ours, "s", peer_name, peer, speedup_target=1)
        if name not in ("m.pt", "m.safetensors"):
            path.unlink()


def module_rows(scratch, label, tensors):
    def module(device):
        return torch.nn.ParameterDict({key: torch.empty_like(t, device=device) for key, t in tensors.items()})

    real = module("cpu")
    for name, read in (("m.pt", torch.load), ("m.safetensors", safetensors.torch.load_file)):
        path = scratch / name
        ours, peer = race(
            partial(loadstone.load_into, real, path),
            lambda read=read, path=path: real.load_state_dict(read(path)),
            rounds=3,
            steady=True,
        )
        yield Row(f"load_into from {name}, {label}", ours, "s", "load_state_dict", peer, speedup_target=1)
    path = scratch / "m.pt"
    ours, peer = race(
        lambda: loadstone.load_into(meta := module("meta"), path) and meta,
        lambda: (meta := module("meta")).load_state_dict(torch.load(path), assign=True) and meta,
        rounds=3,
        steady=True,
    )
    yield Row(
        f"load_into a meta module, {label}", ours, "s", "load_state_dict(assign=True)", peer, speedup_target=1
    )


def command_rows(scratch, label):
    path, other = scratch / "m.pt", scratch / "m.safetensors"
    commands = (["inspect", path], ["inspect", path, "--stats"], ["scan", path], ["diff", path, other])
    *ours, peer, floor = race(
        *(process("-m", "loadstone", *command) for command in commands),
        process("-c", f"import torch; torch.load({str(path)!r}, mmap=True)"),
        process("-c", "import numpy"),
        rounds=1,
    )
    for command, seconds in zip(commands, ours, strict=True):
        work = f"{' '.join(word for word in command if isinstance(word, str))}, whole process, {label}"
        yield Row(work, seconds, "s", "a torch script that only opens it", peer, floor, speedup_target=2)


def rows(scratch):
    for label, (count, values) in SIZES.items():
        tensors = {f"layer_{number}": torch.randn(values) for number in range(count)}
        yield from format_rows(scratch, label, tensors)
        yield from module_rows(scratch, label, tensors)
        yield from command_rows(scratch, label)
    layers = f"{{f'layer_{{n}}': torch.ones({values}) for n in range({count})}}"
    build = f"import torch, loadstone; m = torch.nn.ParameterDict({layers})"
    extra = peak_memory(f"{build}; loadstone.load_into(m, {str(scratch / 'm.pt')!r})") - peak_memory(build)
    yield Row("load_into, memory beyond the module's 268 MB", extra, "bytes", at_most=60e6)

"""Valid files of every kind, for the fuzzers to damage. `python -m fuzz.seeds FOLDER` writes them."""

import argparse
import collections
import datetime
import decimal
import fractions
import functools
import io
import pathlib
import pickle
import sys
import uuid
import warnings

import dill
import joblib
import numpy as np
import safetensors.numpy
import torch

from tests.checkpoints.helpers import CONTAINERS, members_of, saved, torch_tar, zipped


def _written(write, *args, **kwargs):
    buffer = io.BytesIO()
    write(buffer, *args, **kwargs)
    return buffer.getvalue()


def seeds():
    plain = [{1, 2}, collections.deque([b"x"]), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), 2**70]
    plain += [argparse.Namespace(a=pathlib.PurePath("a")), decimal.Decimal(1), fractions.Fraction(1, 2)]
    plain += [uuid.UUID(int=1), collections.defaultdict(list, a=[1j]), functools.partial(print, 1), range(3)]
    arrays = {"a": np.ones((2, 2), ">f4"), "r": np.zeros(1, [("x", "i2", (2,)), ("y", "M8[s]")])}
    arrays |= {"o": np.array([None, "a"], object), "s": np.array(["ab"])}
    one = torch.ones(2, 2)
    tensors = [
        one.T,
        one.to_sparse(),
        one.to_sparse_csr(),
        one.to(torch.uint16),
        one.to("meta"),
        (one * 1j).conj(),
    ]
    tensors += [torch.quantize_per_channel(one, one[0], torch.arange(2), 0, torch.qint8)]
    found = [pickle.dumps(plain, protocol) for protocol in (0, 2, 5)]
    found += [pickle.dumps([arrays, np.ma.ones(2), np.float32(1)], protocol) for protocol in (1, 5)]
    found += [wrap(pickle.dumps({"a": np.ones(2)}, 2)) for wrap in CONTAINERS.values()]
    for value in (tensors, {"model": torch.nn.BatchNorm1d(2)}):
        found += [saved(value, _use_new_zipfile_serialization=False), zipped(members_of(saved(value)))]
    packed = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(1, 1)))
    found += [saved(packed, _use_new_zipfile_serialization=False), dill.dumps([arrays, {1}], 2)]
    found += [pickle.dumps(one), torch_tar(b"V3\nQ."), safetensors.numpy.save({"a": np.ones(2)}, {"k": "v"})]
    found += [
        _written(np.savez, **arrays),
        _written(np.savez_compressed, **arrays),
        _written(np.save, arrays["r"]),
    ]
    return [*found, _written(lambda file: joblib.dump(arrays, file))]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = pathlib.Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed-{number:02d}").write_bytes(seed)

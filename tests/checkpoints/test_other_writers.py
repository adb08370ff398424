"""Files from dill, JAX and torch.distributed, and reduces that the standard types never use."""

import pickle

import dill
import numpy as np
import pytest
import torch
import torch.distributed as distributed
from torch import nn

import loadstone
from loadstone.errors import FormatError
from tests.checkpoints.helpers import assert_same, call, literal, saved, stream
from tests.support import run_python


class Tagged(np.ndarray):
    pass


def test_dill_arrays_and_sets_are_data():
    value = {"w": np.arange(3.0), "m": np.ones((1, 2)).view(np.recarray), "tags": {"a"}, "type": int}
    content = dill.dumps(value, 2)
    assert_same(loadstone.load(content, strict=True), value)
    assert loadstone.scan(content).verdict == "data"


def test_a_dill_array_subclass_keeps_its_values_and_attributes():
    array = np.ones(2).view(Tagged)
    array.unit = "m"
    content = dill.dumps(array)
    for loaded in (loadstone.load(content), loadstone.load(content, trust=[Tagged])):
        assert loaded.unit == "m"
    assert loadstone.open(content).tensors["args.0"].numpy().tolist() == [1, 1]


WRITE_WITH_JAX = """
import pickle, jax.numpy as jnp
params = {"dense": {"kernel": jnp.arange(6.0).reshape(2, 3).T, "bias": jnp.array([1, -2], jnp.bfloat16)}}
for protocol in range(6):
    with open(f"{protocol}.pkl", "wb") as file:
        pickle.dump({"params": params, "step": jnp.array(7)}, file, protocol)
"""


def test_jax_arrays_are_found_and_converted(tmp_path):
    written = run_python("-c", WRITE_WITH_JAX, cwd=tmp_path)
    assert written.returncode == 0, written.stderr
    for protocol in range(6):
        path = tmp_path / f"{protocol}.pkl"
        assert loadstone.load(path, strict=True)["step"] == 7
        assert loadstone.scan(path).verdict == "data"
        weights = loadstone.load(loadstone.convert(path, path.with_suffix(".safetensors")).files[0])
        assert {key: (value.dtype.name, value.tolist()) for key, value in weights.items()} == {
            "dense.kernel": ("float32", [[0, 3], [1, 4], [2, 5]]),
            "dense.bias": ("bfloat16", [1, -2]),
        }


def test_a_module_saved_with_dill():
    net = nn.Linear(1, 1)
    net.register_buffer("transient", torch.ones(1), persistent=False)
    content = saved(net, pickle_module=dill)
    assert list(loadstone.open(content).state_dict()) == ["weight", "bias"]
    loaded = loadstone.load(content, framework="torch", trust=["torch.nn"], strict=True)
    assert_same(loaded.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    "opcodes",
    [
        call("dill._dill._load_type", literal("CodeType")),
        call("dill.dill._create_function"),
        call("ray.cloudpickle.cloudpickle._make_function"),
        call("sklearn.externals.joblib.numpy_pickle.load"),
    ],
)
def test_other_spellings_of_dangerous_names(opcodes):
    assert loadstone.scan(stream(opcodes)).verdict == "dangerous"


def set_weights(target, weights):
    target.weights = weights


class WithSetter:
    def __reduce__(self):
        return WithSetter, (), {"w": np.ones(2)}, None, None, set_weights


def test_state_that_goes_through_a_setter_is_kept():
    assert list(loadstone.open(pickle.dumps({"a": WithSetter()})).tensors) == ["a.w"]


@pytest.mark.skipif(not distributed.is_available(), reason="this torch has no torch.distributed")
def test_a_dtensor_goes_by_its_own_key_only_when_it_is_whole():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        whole = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        part = DTensor.from_local(torch.ones(2), mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,))
        content = saved({"whole": whole, "part": part})
    finally:
        distributed.destroy_process_group()
    assert list(loadstone.open(content).state_dict()) == ["whole", "part._local_tensor"]


@pytest.mark.parametrize("second", [torch.zeros(2), torch.zeros(200)])
def test_archives_in_a_row_are_never_read_as_the_first(second):
    content = saved(torch.ones(2)) + saved(second)
    with pytest.raises(FormatError, match="several zip archives"):
        loadstone.load(content)
    assert loadstone.scan(content).verdict == "unreadable"


def test_what_follows_a_zip_directory_is_scanned():
    content = saved(torch.ones(2))
    assert loadstone.scan(content + b"\0\n").verdict == "data"
    assert loadstone.scan(content + b"more").verdict == "custom"
    assert loadstone.scan(content + stream(call("os.getcwd"))).verdict == "dangerous"

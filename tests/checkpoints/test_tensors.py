"""Tensors equal those of torch.load."""

import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import loadstone
from loadstone.errors import FormatError, UsageError
from loadstone.tensors.dtypes import BY_NAME
from tests.checkpoints.helpers import assert_same, bytes_of, members_of, saved, zipped

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(quantiz|beta state|prototype|experimental|TypedStorage|invariant).*:UserWarning"
)
COMMON = [torch.float32, torch.float64, torch.bfloat16, torch.int16, torch.bool, torch.complex64]
PLAIN = [name for name in BY_NAME if not name.startswith("q") and name.strip("uint") not in list("1234567")]


@st.composite
def views(draw):
    base = torch.arange(1, 121).to(draw(st.sampled_from(COMMON)))
    base = base * (1 + 2j) if base.is_complex() else base
    found = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.integers(0, 3), max_size=4))
        strides = [draw(st.integers(0, 12)) for _ in shape]
        view = base.as_strided(shape, strides, draw(st.integers(0, 20)))
        view = view.conj() if draw(st.booleans()) else view
        if view.is_floating_point() or view.is_complex():
            view = torch._neg_view(view) if draw(st.booleans()) else view
            view = torch.nn.Parameter(view, draw(st.booleans())) if draw(st.booleans()) else view
        found.append(view)
    return found


@settings(max_examples=120)
@given(views(), st.booleans(), st.integers(1, 5))
def test_views_equal_torch(tensors, as_zip, protocol):
    content = saved({"views": tensors}, _use_new_zipfile_serialization=as_zip, pickle_protocol=protocol)
    expected = torch.load(io.BytesIO(content), weights_only=False)
    assert_same(loadstone.load(content, framework="torch", strict=True), expected)
    lazy = loadstone.open(content).tensors
    for index, array in enumerate(loadstone.load(content)["views"]):
        wanted = bytes_of(expected["views"][index])
        assert array.shape == expected["views"][index].shape
        assert array.tobytes() == lazy[f"views.{index}"].numpy().tobytes() == wanted
        assert bytes_of(lazy[f"views.{index}"].torch()) == wanted


@pytest.mark.parametrize("protocol", range(6))
def test_tensors_in_plain_pickles(protocol):
    value = {"a": torch.arange(6.0).reshape(2, 3).T, "p": torch.nn.Parameter(torch.ones(2))}
    content = pickle.dumps(value, protocol)
    assert_same(loadstone.load(content, framework="torch", strict=True), value)
    assert loadstone.load(content)["a"].tolist() == value["a"].tolist()


@pytest.mark.parametrize("name", PLAIN)
def test_every_dtype(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    raw = torch.arange(32, dtype=torch.uint8) % (2 if name == "bool" else 60)
    content = saved(raw.view(getattr(torch, name)))
    found = loadstone.load(content, framework="torch")
    assert found.dtype == getattr(torch, name)
    assert found.view(torch.uint8).tolist() == raw.tolist()
    assert BY_NAME[name].itemsize == found.element_size()
    assert loadstone.load(content).tobytes() == raw.numpy().tobytes()
    assert loadstone.open(content).tensors["tensor"].dtype_name == name
    if name.startswith(("float8", "bfloat")):
        assert loadstone.load(content).astype("f4").tolist() == found.float().tolist()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("as_zip", [False, True])
def test_memory_is_shared_writable_and_private(framework, mmap, as_zip, tmp_path):
    base = torch.arange(6.0)
    path = tmp_path / "model.pt"
    torch.save({"all": base, "tail": base[3:]}, path, _use_new_zipfile_serialization=as_zip)
    before = path.read_bytes()
    found = loadstone.load(path, framework=framework, mmap=mmap)
    found["tail"][0] = 99
    assert found["all"].tolist() == [0, 1, 2, 99, 4, 5]
    assert path.read_bytes() == before


@pytest.mark.parametrize("as_zip", [False, True])
def test_only_mmap_keeps_reading_the_file(as_zip, tmp_path):
    path = tmp_path / "model.pt"
    torch.save(torch.full((5000,), 7, dtype=torch.uint8), path, _use_new_zipfile_serialization=as_zip)
    mapped, own = loadstone.load(path, mmap=True), loadstone.load(path)
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"\x07" * 5000))
        file.write(b"\x08")
    assert (mapped[0], own[0]) == (8, 7)


def test_many_slabs_keep_their_tensors_apart():
    value = [torch.full((5_000_000,), index, dtype=torch.float32) for index in range(4)]
    found = loadstone.load(saved(value), framework="torch")
    assert all(map(torch.equal, found, value))
    assert found[0].untyped_storage().nbytes() == 20_000_000


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse(layout):
    dense = torch.tensor([[0.0, 2], [3, 0]])
    options = {"blocksize": (1, 1)} if layout.startswith("b") else {}
    content = saved({"s": dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **options)})
    found = loadstone.load(content, framework="torch")["s"]
    assert str(found.layout) == f"torch.sparse_{layout}"
    assert torch.equal(found.to_dense(), dense)
    assert sorted(loadstone.load(content)["s"].values.ravel()) == [2, 3]
    checkpoint = loadstone.open(content)
    assert "s.values" in checkpoint.tensors
    assert torch.equal(checkpoint.state_dict(framework="torch")["s"].to_dense(), dense)


def test_sparse_indices_out_of_range_never_reach_torch():
    bad = torch.sparse_coo_tensor([[900]], [1.0], (2,), check_invariants=False)
    with pytest.raises(FormatError):
        loadstone.load(saved(bad), framework="torch")
    with pytest.raises(FormatError, match="not valid"):
        loadstone.open(saved({"s": bad})).state_dict(framework="torch")


def test_nested():
    content = saved(torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)]))
    assert [part.tolist() for part in loadstone.load(content, framework="torch").unbind()] == [
        [1, 1],
        [0, 0, 0],
    ]


@pytest.mark.parametrize("kind", ["qint8", "quint8", "qint32", "quint4x2", "channels"])
def test_quantized(kind):
    real = torch.linspace(0, 1, 12).reshape(3, 4)
    if kind == "channels":
        value = torch.quantize_per_channel(
            real, torch.tensor([0.1, 0.2, 0.3]), torch.arange(3), 0, torch.qint8
        )
    else:
        value = torch.quantize_per_tensor(real, 0.1, 2, getattr(torch, kind))
    content = saved({"q": value})
    lazy = loadstone.open(content).tensors
    for found in (loadstone.load(content, framework="torch")["q"], lazy["q"].torch()):
        assert found.dtype == value.dtype
        assert torch.equal(found.dequantize(), value.dequantize())
    assert lazy["q"].numpy().tolist() == value.int_repr().tolist()
    assert ("q.q_scale" in lazy) == (kind == "channels")
    if kind != "quint4x2":
        np.testing.assert_allclose(loadstone.load(content)["q"].dequantize(), value.dequantize(), rtol=1e-6)


def test_meta_tensors_have_a_shape_and_no_values():
    content = saved({"m": torch.empty(10**6, 10**6, device="meta")})
    assert loadstone.load(content, framework="torch")["m"].is_meta
    tensor = loadstone.open(content).tensors["m"]
    assert (tensor.shape, tensor.nbytes, tensor.torch().is_meta) == ((10**6, 10**6), 0, True)
    with pytest.raises(UsageError, match="no values"):
        tensor.numpy()


def test_attributes_and_small_values():
    tensor = torch.nn.Parameter(torch.ones(2))
    tensor.mask = torch.zeros(2)
    small = [torch.float16, torch.device("cuda", 1), torch.Size([2]), torch.strided]
    content = saved({"t": tensor, "small": small})
    found = loadstone.load(content, framework="torch", strict=True)
    assert (found["small"], found["t"].mask.tolist(), type(found["t"])) == (small, [0, 0], type(tensor))
    assert loadstone.load(content)["small"][:3] == ["torch.float16", "cuda:1", (2,)]
    assert loadstone.load(content)["t"].mask.tolist() == [0, 0]
    assert list(loadstone.open(content).tensors) == ["t", "t.mask"]


def on_gpu(value):
    """The file that torch writes for tensors on a GPU differs only in this label."""
    members = members_of(saved(value))
    assert b"X\x03\0\0\0cpu" in members["archive/data.pkl"]
    members["archive/data.pkl"] = members["archive/data.pkl"].replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7")
    return zipped(members)


def test_devices():
    content = on_gpu({"w": torch.ones(2)})
    assert loadstone.load(content, framework="torch")["w"].tolist() == [1, 1]
    assert loadstone.load(content, framework="torch", device="meta")["w"].is_meta
    with pytest.raises(UsageError, match='framework="torch"'):
        loadstone.load(content, device="cuda")
    with pytest.raises(UsageError, match="device='cuda:99'"):
        loadstone.load(content, framework="torch", device="cuda:99")


def test_a_copy_saved_from_an_xla_device():
    class FromXla:
        def __reduce__(self):
            args = (np.array([1.5, 2], np.float32), torch.bfloat16, "xla:0", False)
            return torch._utils._rebuild_device_tensor_from_numpy, args

    found = loadstone.load(saved(FromXla()), framework="torch")
    assert (found.dtype, found.tolist()) == (torch.bfloat16, [1.5, 2])


def test_numpy_arrays_in_a_checkpoint_stay_arrays():
    assert type(loadstone.load(saved([np.ones(2), torch.ones(2)]), framework="torch")[0]) is np.ndarray

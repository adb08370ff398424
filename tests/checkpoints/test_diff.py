import io
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import save

import loadstone
from loadstone.checkpoints.compare import distance
from loadstone.errors import FormatError, LimitError, UsageError
from tests.checkpoints.helpers import saved
from tests.support import run_python


def npz(**content):
    np.savez(file := io.BytesIO(), **content)
    return file.getvalue()


def test_the_same_weights_in_three_formats():
    weights = {"a": torch.randn(300, 700).T, "b": torch.tensor([math.nan, math.inf]), "c": torch.zeros(0, 2)}
    training = saved({"model": weights, "optimizer": {"m": torch.ones(2)}})
    for other in (save({k: v.contiguous() for k, v in weights.items()}), npz(**weights)):
        result = loadstone.diff(training, other)
        assert (result.equal, result.compared, result.max_difference) == (True, 3, 0)
        assert (
            len(result.notes) == 1
            and "A: tensors outside" in result.notes[0]
            and "optimizer.m" in result.notes[0]
        )
    assert loadstone.diff(training, other, select=("optimizer", None)).only_in_a == ("m",)


def test_each_kind_of_change(monkeypatch):
    monkeypatch.setattr(distance, "_CHUNK_BYTES", 28)
    base = torch.arange(100.0)
    moved = base.clone()
    moved[[3, 99]] += torch.tensor([0.5, -2])
    a = dict.fromkeys(("same", "moved", "shape", "dtype", "nan", "meta"), base) | {"a": torch.ones(3)}
    b = {"same": base, "moved": moved, "shape": base.view(10, 10), "dtype": base.half(), "b": torch.ones(4)}
    b |= {"nan": base.where(base != 50, math.nan), "meta": base.to("meta")}
    result = loadstone.diff(saved(a), saved(b))
    assert (result.equal, result.only_in_a, result.only_in_b, result.renamed) == (False, ("a",), ("b",), {})
    assert [(key, each.max_difference, each.differing) for key, each in result.changed.items()] == [
        ("shape", None, None),
        ("nan", math.inf, 1),
        ("meta", None, None),
        ("moved", 2, 2),
        ("dtype", 0, 0),
    ]
    assert result.changed["dtype"].dtypes == ("float32", "float16")
    loose = loadstone.diff(saved(a), saved(b), atol=2, ignore_dtype=True)
    assert list(loose.changed) == ["shape", "nan", "meta"]


DTYPES = st.sampled_from(["?", "i1", "u1", "i8", "u8", "f2", "f4", "f8", "c8"])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(arrays.arrays(DTYPES, 4), arrays.arrays(DTYPES, 4), st.booleans())
def test_values_agree_with_python_numbers(a, b, partly_equal):
    if partly_equal:
        b = np.concatenate([a[:3], a[:1]])
    pairs = [(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True) if x != y and (x == x or y == y)]
    result = loadstone.diff(npz(w=a), npz(w=b), ignore_dtype=True)
    assert (result.changed["w"].differing if result.changed else 0) == len(pairs)
    gaps = [math.hypot((x - y).real, (x - y).imag) for x, y in pairs]
    largest = max((math.inf if math.isnan(gap) else gap for gap in gaps), default=0)
    assert result.max_difference == pytest.approx(largest, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64])
def test_tolerances_are_those_of_isclose(dtype):
    a = torch.randn(300_000, generator=torch.Generator().manual_seed(0)) * 9
    b = (a * 1.02 + 0.01).to(dtype)
    far = ~torch.isclose(a, b.float(), atol=0.03, rtol=0.0125)
    change = loadstone.diff(save({"w": a}), saved({"w": b}), atol=0.03, rtol=0.0125).changed["w"]
    assert (change.differing, change.max_difference) == (far.sum(), (a - b.float()).abs().max())


@pytest.mark.filterwarnings("ignore:.*quantiz.*:UserWarning")
def test_what_is_stored_beside_the_values_counts():
    def quantized(scale):
        return torch._make_per_tensor_quantized_tensor(torch.ones(2, dtype=torch.int8), scale, 0)

    def sparse(size):
        return torch.sparse_coo_tensor([[0]], [1.0], (size,), check_invariants=True)

    def packed(byte):
        return torch.full((2,), byte, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    for make, first, second in ((quantized, 0.1, 0.2), (sparse, 2, 3), (packed, 1, 2)):
        assert loadstone.diff(saved({"w": make(first)}), saved({"w": make(first)})).equal
        assert not loadstone.diff(saved({"w": make(first)}), saved({"w": make(second)}), atol=0.01).equal


def test_likely_renames():
    a = {f"layers.{n}.{name}": torch.ones(4) for n in range(3) for name in ("norm1.weight", "norm2.weight")}
    b = {f"module.{key}": value for key, value in reversed(a.items())}
    a |= {"wte": (table := torch.randn(5, 2)), "enc.fc.weight": torch.randn(3), "gone": torch.randn(3)}
    b |= {"embed": table, "encoder.fc.weight": torch.randn(3), "new": torch.randn(3)}
    result = loadstone.diff(saved(a), saved(b))
    expected = {key: f"module.{key}" for key in list(a)[:6]} | {
        "wte": "embed",
        "enc.fc.weight": "encoder.fc.weight",
    }
    assert result.renamed == expected and list(result.renamed_and_changed) == ["enc.fc.weight"]
    assert not result.equal and result.only_in_a == tuple(a)


def test_files_without_weights():
    def optimizer(value, step):
        return saved({"state": {0: {"exp_avg": torch.full((2,), value)}}, "param_groups": [{"step": step}]})

    result = loadstone.diff(optimizer(1.0, 1), optimizer(2.0, 2))
    assert list(result.changed) == ["state.0.exp_avg"] and "other values" in result.notes[-1]
    with pytest.raises(UsageError, match="no tensors to compare"):
        loadstone.diff(saved({"step": 1}), saved({"step": 2}))
    with pytest.raises(UsageError, match="no weights"):
        loadstone.diff(saved({"w": torch.ones(2)}), optimizer(1.0, 1))


def test_bad_input_is_an_error_and_not_a_difference():
    good = saved({"w": torch.full((64,), 7, dtype=torch.uint8)})
    with pytest.raises(FormatError, match="CRC"):
        loadstone.diff(good, good.replace(b"\7" * 64, b"\6" * 64))
    wide = saved({"w": torch.ones(1).expand(2**40)})
    with pytest.raises(LimitError, match="max_tensor_bytes"):
        loadstone.diff(wide, wide)
    with pytest.raises(UsageError, match="atol"):
        loadstone.diff(good, good, atol=math.nan)


def test_the_command(tmp_path):
    (tmp_path / "a").write_bytes(saved({"w": torch.ones(2), "x\nEqual": torch.ones(3)}))
    (tmp_path / "b").write_bytes(save({"w": torch.tensor([1, math.nan])}))

    def run(*words):
        return run_python("-m", "loadstone", "diff", *words, cwd=tmp_path)

    shown = run("a", "b")
    assert shown.returncode == 1 and shown.stdout.splitlines() == [
        "Changed, the largest difference first:",
        "  w  largest difference NaN or infinity, 1 of 2 values differ",
        "Only in A:",
        "  x\\nEqual",
        "Different: 1 changed, 1 only in A.",
    ]
    assert json.loads(run("a", "b", "--json").stdout)["changed"]["w"]["max_difference"] == "Infinity"
    same = run("a", "a")
    assert (same.returncode, same.stdout, run("a", "gone").returncode) == (0, "Equal: 2 tensors.\n", 2)

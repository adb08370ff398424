"""`load_into` gives what `load_state_dict` gives, or refuses and changes nothing."""

import copy
import tracemalloc

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import loadstone
from loadstone.checkpoints.modules import sink
from loadstone.errors import FormatError, MismatchError, UsageError
from tests.checkpoints.helpers import saved
from tests.io.stores import no_cloud, s3, s3_endpoint, slow_s3  # noqa: F401
from tests.support import ROOT, run_python


def network(device="cpu", tied=False):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Conv2d(2, 3, 2))
    if tied:
        model[2].weight = model[0].weight
    return model


def assert_holds(model, weights):
    torch.testing.assert_close(dict(model.state_dict()), dict(weights), rtol=0, atol=0)


@pytest.fixture(params=["kept", "read twice"])
def staging(request, monkeypatch):
    monkeypatch.setattr(sink, "_TRANSFER_BYTES", 24)
    if request.param == "read twice":
        monkeypatch.setattr(sink, "_STAGED_IN_MEMORY", 1)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_equals_load_state_dict(device, dtype, staging):
    source = network(tied=True)
    source[:2](torch.rand(3, 4))
    expected = network(tied=True).to(dtype)
    expected.load_state_dict(source.state_dict())
    model = network(device, tied=True).to(dtype, memory_format=torch.channels_last)
    model[0].bias.requires_grad_(False).note = "kept"
    before = list(model.parameters())
    assert loadstone.load_into(model, saved({"model": source, "step": 3})) == ([], [])
    assert_holds(model, expected.state_dict())
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert type(model[2].weight) is nn.Parameter and model[2].weight is model[0].weight
    assert (model[0].weight.requires_grad, model[0].bias.requires_grad, model[0].bias.note) == (
        True,
        False,
        "kept",
    )
    assert model[3].weight.is_contiguous(memory_format=torch.channels_last)


def flipped(weights):
    content = saved(weights)
    at = content.index(weights["3.bias"].numpy().tobytes())
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def with_(key, value):
    return lambda weights: saved({k: v for k, v in (weights | {key: value}).items() if v is not None})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (with_("3.bias", None), MismatchError, "it lacks 3.bias"),
        (with_("4.bias", torch.ones(3)), MismatchError, "the module lacks 4.bias"),
        (with_("3.bias", torch.ones(1)), MismatchError, r"shape \(1,\)"),
        (with_("2.weight", torch.ones(4, 4)), MismatchError, "ties 2.weight to 0.weight"),
        (with_("3.bias", torch.ones(3, device="meta")), UsageError, "meta device"),
        (with_("3.bias", torch.full((3,), 7e4)), UsageError, "too large for float16"),
        (with_("1.num_batches_tracked", torch.tensor(0.5)), UsageError, "int64 would change"),
        (flipped, FormatError, "CRC"),
    ],
)
def test_a_refusal_changes_nothing(write, error, message, device, staging):
    model = network(device, tied=True).half()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        loadstone.load_into(model, write(dict(network(tied=True).state_dict())))
    assert_holds(model, before)


def test_without_strict_the_keys_that_both_have_are_loaded():
    model, bias = network(), torch.ones(4)
    expected = copy.deepcopy(model.state_dict()) | {"0.bias": bias}
    found = loadstone.load_into(model, saved({"0.bias": bias, "x.bias": bias}), strict=False)
    assert "0.weight" in found.missing_keys and found.unexpected_keys == ["x.bias"]
    assert_holds(model, expected)
    with pytest.raises(MismatchError, match="No key is in both"):
        loadstone.load_into(model, saved({"x.bias": bias}), strict=False)


def test_wrappers_ties_and_old_files():
    weights = dict(network(tied=True).state_dict())
    stored = {f"module.{key}": t for key, t in weights.items() if key != "2.weight" and "tracked" not in key}
    for device in ("cpu", "meta"):
        wrapper = nn.ModuleDict({"_orig_mod": network(device, tied=True)})
        loadstone.load_into(wrapper, saved(stored))
        assert_holds(wrapper["_orig_mod"], weights)


def test_quantized_weights_give_their_real_values_unless_the_module_has_their_scales():
    stored = {"0.weight": torch.randn(4, 4).to(torch.float8_e4m3fn), "0.weight_scale": torch.tensor(0.25)}
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    loadstone.load_into(model, saved(stored))
    assert_holds(model, {"0.weight": stored["0.weight"].float() / 4})
    model.to(torch.float8_e4m3fn)[0].register_buffer("weight_scale", torch.zeros(()))
    loadstone.load_into(model, saved(stored))
    assert_holds(model, stored)


def test_what_cannot_be_filled_is_refused():
    model = network("meta")
    model[0].register_buffer("table", torch.arange(3, device="meta"), persistent=False)
    with pytest.raises(MismatchError, match=r"buffer 0\.table is on the meta device"):
        loadstone.load_into(model, saved(network()))
    model = network()
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update({"0.bias": state["0.bias"] * 2}))
    with pytest.raises(UsageError, match=r"computes 0\.bias"):
        loadstone.load_into(model, saved(network()))


SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("mixtral", {"num_local_experts": 3}),
        ("gpt_neox", {}),
        ("gemma2", {}),
    ],
)
def test_a_published_model_into_one_on_the_meta_device(kind, options, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    source = transformers.AutoModelForCausalLM.from_config(config).eval()
    source.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    loadstone.load_into(model, tmp_path)
    ids = torch.arange(8)[None]
    assert torch.equal(model(ids).logits, source(ids).logits)


def test_a_run_in_a_bucket_is_fetched_once(slow_s3, tmp_path):  # noqa: F811
    source, model = nn.Linear(1024, 1024), nn.Linear(1024, 1024)
    loadstone.Run.start(tmp_path / "run").save(
        1, model=source, optimizer=torch.optim.SGD(source.parameters())
    )
    for path in filter(lambda path: path.is_file(), (tmp_path / "run").rglob("*")):
        slow_s3.put(path.relative_to(tmp_path).as_posix(), path.read_bytes())
    slow_s3.proxy.forget()
    loadstone.load_into(model, slow_s3.uri("run"), storage_options=slow_s3.options)
    assert_holds(model, source.state_dict())
    assert sum(slow_s3.proxy.sent) < 1.3 * source.weight.nbytes


def test_no_whole_copy_is_made_on_the_host(tmp_path):
    weights = {f"w{n}": torch.full((2 << 20,), float(n)) for n in range(12)}
    torch.save(weights, tmp_path / "m.pt")
    save_file(weights, tmp_path / "m.safetensors")
    model = nn.ParameterDict({key: torch.zeros_like(tensor) for key, tensor in weights.items()})

    def filled(path):
        loadstone.load_into(model, path)
        return model.state_dict()

    # NumPy's memory is traced, and torch's is not. torch takes "cpu:0" for a device of its own.
    options = {"framework": "torch", "device": "cpu:0"}
    for path in (tmp_path / "m.pt", tmp_path / "m.safetensors"):
        for read in (
            filled,
            lambda p: loadstone.load(p, **options),
            lambda p: loadstone.open(p).state_dict(**options),
        ):
            tracemalloc.start()
            found = read(path)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert all(torch.equal(found[key], weights[key]) for key in weights)
            assert peak < 40e6


def test_on_several_ranks(tmp_path):
    done = run_python("-m", "tests.checkpoints.load_on_ranks", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]

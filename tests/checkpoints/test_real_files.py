import hashlib
import json
import shutil
import textwrap

import pytest

import loadstone
from loadstone.errors import FormatError, MissingFileError
from tests.support import ROOT, run_python, shared

FOLDER = shared("data/checkpoints")
FILES = {
    FOLDER / group / entry["name"]: entry
    for group in ("public", "made")
    for entry in json.loads((FOLDER / f"{group}.json").read_text())
}
READABLE = [path for path, entry in FILES.items() if entry["container"] != "unreadable"]
each_readable = pytest.mark.parametrize("path", READABLE, ids=lambda path: path.name)


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


@each_readable
def test_digests(path):
    with loadstone.open(path) as checkpoint:
        # The expected lists leave out quantized tensors, which the tensor tests compare with torch.
        tensors = [t for t in checkpoint.tensors.values() if t.size > 1 and not (t.is_meta or t.quantization)]
        assert {digest(tensor.numpy()) for tensor in tensors} == set(FILES[path]["tensor_digests"])
        assert checkpoint.format == FILES[path]["container"]
        json.dumps(checkpoint.metadata(), allow_nan=False)


@each_readable
def test_no_ordinary_file_is_dangerous(path):
    report = loadstone.scan(path)
    assert report.verdict in ("data", "custom")
    if FILES[path]["torch_weights_only_opens"] and report.format != "torchscript":
        assert report.verdict == "data"


@each_readable
def test_the_safetensors_library_reads_each_conversion(path, tmp_path):
    from safetensors.torch import load_file

    from tests.checkpoints.helpers import bytes_of

    if not FILES[path]["tensor_digests"]:
        pytest.skip("no tensors to convert")
    with loadstone.open(path) as opened:
        tensors = opened.tensors.items()
        lacking = [key for key, t in tensors if t.is_meta or not (t.quantization or t._element.safetensors)]
    loadstone.convert(path, tmp_path / "out.safetensors", all_tensors=True, exclude=lacking)
    found = {
        hashlib.sha256(bytes_of(t)).hexdigest()[:16] for t in load_file(tmp_path / "out.safetensors").values()
    }
    assert found >= set(FILES[path]["tensor_digests"])


def test_everything_opens_where_torch_cannot_be_imported():
    script = """
        import hashlib, json, sys
        sys.modules.update(dict.fromkeys(["torch", "pandas", "scipy", "joblib", "PIL"]))
        import loadstone
        for path in sys.argv[1:]:
            loadstone.load(path), loadstone.load(path, mmap=True)
            tensors = [t for t in loadstone.open(path).tensors.values() if not t.is_meta]
            print(json.dumps([hashlib.sha256(t.numpy().tobytes()).hexdigest()[:16] for t in tensors]))
    """
    result = run_python("-c", textwrap.dedent(script), *READABLE, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    for path, line in zip(READABLE, result.stdout.splitlines(), strict=True):
        assert set(json.loads(line)) >= set(FILES[path]["tensor_digests"])


@pytest.mark.parametrize(("name", "cause"), [("html_page.ckpt", "web page"), ("truncated.pt", "truncated")])
def test_unreadable_files(name, cause):
    with pytest.raises(FormatError, match=cause):
        loadstone.load(FOLDER / "made" / name)
    assert loadstone.scan(FOLDER / "made" / name).verdict == "unreadable"


def test_script_weights_have_the_live_modules_keys():
    import torch

    path = FOLDER / "public" / "script_silero_vad.jit"
    expected = torch.jit.load(path).state_dict()
    found = loadstone.open(path).state_dict(framework="torch")
    assert list(found) == list(expected)
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def test_weights_are_found_beside_an_optimizer_keyed_by_tensors():
    path = FOLDER / "public" / "legacy_opennmt_vocab_optim.pt"
    assert "encoder.rnn.weight_hh_l0" in loadstone.open(path).state_dict()
    optimizer = loadstone.load(path)["optim"].optimizer
    first = optimizer.param_groups[0]["params"][0]
    assert optimizer.state[first]["exp_avg"].shape == first.shape


def test_hyperparameters_are_plain():
    metadata = loadstone.open(FOLDER / "public" / "zip_chemprop_v1_argparse.pt").metadata()
    assert metadata["args"]["hidden_size"] == 300
    assert "state_dict" not in metadata


TRAINERS = json.loads((FOLDER / "trainers.json").read_text())


@pytest.mark.parametrize("case", TRAINERS, ids=lambda case: case["name"])
def test_what_trainers_wrote_converts_to_the_expected_weights(case, tmp_path):
    import torch
    from safetensors.torch import load_file

    source, out = FOLDER / case["path"], tmp_path / "out.safetensors"
    attempts = [(case["expected"], "float32" if "options" in case else None)]
    for expected_file, dtype in attempts + [(case.get("dequantized"), "float32")] * ("dequantized" in case):
        loadstone.convert(source, out, dtype=dtype, force=True)
        found, expected = load_file(out), load_file(FOLDER / expected_file)
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert found[key].dtype == tensor.dtype or key in case.get("any_dtype", ()) or dtype
            assert torch.equal(found[key].double(), tensor.double()), key
    if "remove" in case:
        missing = case["remove"].rpartition("/")[2]
        shutil.copytree(source, tmp_path / "partial", ignore=shutil.ignore_patterns(missing))
        with pytest.raises(MissingFileError, match=missing):
            loadstone.open(tmp_path / "partial")

"""Damage that a checksum or the layout of a file can show is found, and other formats are named."""

import io
import pickle
import struct
import zipfile

import ml_dtypes
import msgpack
import numpy as np
import pytest
import safetensors.numpy
import torch

import loadstone
from loadstone.errors import FormatError, ReplacedError, UsageError
from tests.checkpoints.helpers import saved, tarred, write_gguf, zipped

VALUES = np.arange(1000, 41000, dtype=np.int32).reshape(200, 200)


def flipped(content):
    at = content.index(VALUES[150].tobytes())
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


SAFETENSORS = safetensors.numpy.save({"w": VALUES})
FILES = {
    "torch": saved({"w": torch.from_numpy(VALUES)}),
    "npz": npz(w=VALUES),
    "safetensors in a zip": zipped({"model.safetensors": SAFETENSORS}),
    "torch in a zip": zipped({"model.pt": saved({"w": torch.from_numpy(VALUES)})}),
    "legacy in a zip": zipped(
        {"m.pt": saved({"w": torch.tensor(VALUES)}, _use_new_zipfile_serialization=False)}
    ),
    "tar in a zip": zipped({"m.pt.tar": tarred({"model.safetensors": SAFETENSORS})}),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_flipped_bit_is_found_by_any_read(kind, tmp_path):
    (path := tmp_path / "file").write_bytes(FILES[kind])
    assert np.array_equal(loadstone.open(path).tensors["w"][3:5, ::2].numpy(), VALUES[3:5, ::2])
    path.write_bytes(flipped(FILES[kind]))
    reads = [
        lambda **options: loadstone.load(path, **options),
        lambda **options: loadstone.load(path, framework="torch", device="cpu:0", **options),
        lambda **options: loadstone.open(path, **options).state_dict(),
        lambda **options: loadstone.open(path, **options).tensors["w"].numpy(),
        lambda **options: loadstone.open(path, **options).tensors["w"][150:151].numpy(),
        lambda **options: loadstone.open(path, **options).tensors["w"][:, 0].numpy(),
    ]
    for read in reads:
        with pytest.raises(FormatError, match="CRC"):
            read()
        assert read(verify=False) is not None


def test_a_flipped_bit_in_a_stored_pickle_is_found():
    with pytest.raises(FormatError, match="CRC"):
        loadstone.load(flipped(zipped({"m.pkl": pickle.dumps({"w": VALUES})})))


def test_a_file_that_is_overwritten_in_place_gives_no_mix_of_models(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(safetensors.numpy.save({"a": VALUES, "b": VALUES}))
    with loadstone.open(path) as opened:
        opened.tensors["a"].numpy()
        path.write_bytes(safetensors.numpy.save({"a": VALUES + 1, "b": VALUES + 1}))
        with pytest.raises(ReplacedError):
            opened.tensors["b"].numpy()


@pytest.mark.parametrize("last", [0, 3])
def test_the_tensors_of_a_gguf_file_must_fill_it(last, tmp_path):
    tensors = {name: np.full(8, value, np.float32) for name, value in zip("abc", (1, 2, last), strict=True)}
    content = write_gguf(tmp_path / "m.gguf", tensors).read_bytes()
    with pytest.raises(FormatError, match="bytes unused"):
        loadstone.load(content[:8] + struct.pack("<Q", 2) + content[16:])
    entry = b"c" + struct.pack("<IQI", 1, 8, 0)
    moved = content.replace(entry + struct.pack("<Q", 64), entry + struct.pack("<Q", 96))
    with pytest.raises(FormatError, match="leave a gap"):
        loadstone.load(moved + bytes(32))


def test_an_early_pt2_gives_its_state_dict():
    members = {
        "version": "1",
        "serialized_exported_program.json": "{}",
        "serialized_state_dict.json": saved({"fc.weight": torch.ones(2)}),
        "serialized_constants.json": saved({"c": torch.zeros(2)}),
    }
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        assert list(loadstone.open(zipped(members, compression)).state_dict()) == ["fc.weight"]
        assert loadstone.scan(zipped(members, compression)).verdict == "custom"


def test_two_raw_bytes_are_taken_for_bfloat16_on_request(tmp_path):
    content = npz(w=np.array([1.5, -3], ml_dtypes.bfloat16).view("V2"))
    with pytest.raises(UsageError, match=r"likely bfloat16.*--dtype bfloat16"):
        loadstone.convert(content, tmp_path / "out.safetensors")
    loadstone.convert(content, tmp_path / "out.safetensors", dtype="bfloat16")
    assert loadstone.load(tmp_path / "out.safetensors")["w"].tolist() == [1.5, -3]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("model.onnx", b"\x08\x08\x12\x07pytorch" + bytes(40), "ONNX"),
        ("model.keras", zipped({"config.json": "{}", "model.weights.h5": b"\x89HDF"}), "Keras"),
        (
            "model.mpk",
            msgpack.packb({"metadata": {"float": "f32"}, "item": {"w": {"bytes": b"1234"}}}),
            "Burn",
        ),
    ],
    ids=["onnx", "keras", "burn"],
)
def test_a_format_that_is_not_read_is_named(name, content, kind, tmp_path):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "MLmodel").write_text("flavors:\n  pytorch: {}\n")
    with pytest.raises(FormatError, match=f"does not read {kind}"):
        loadstone.open(tmp_path / name)
    (finding,) = loadstone.scan(tmp_path).findings
    assert (finding.verdict, f"does not read {kind}" in finding.reason) == ("unreadable", True)


def test_a_partition_is_checked_when_only_a_little_of_it_is_read(tmp_path):
    whole = torch.from_numpy(VALUES).float()
    model = {"ds_version": "0.20", "module": {"a": whole[0], "b": whole[1:]}, "buffer_names": []}
    model |= {"param_shapes": [{"a": torch.Size([200]), "b": torch.Size([199, 200])}], "shared_params": {}}
    state = {"zero_stage": 2, "partition_count": [1], "single_partition_of_fp32_groups": [whole.reshape(-1)]}
    content = saved({"optimizer_state_dict": state, "ds_version": "0.20"})
    at = content.index(whole[150].numpy().tobytes())
    (tmp_path / "mp_rank_00_model_states.pt").write_bytes(saved(model))
    (path := tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt").write_bytes(content)
    assert loadstone.open(tmp_path).state_dict("a")["a"].tolist() == whole[0].tolist()
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    for read in (lambda opened: opened.state_dict("a"), lambda opened: opened.tensors["a"].numpy()):
        with pytest.raises(FormatError, match="CRC"):
            read(loadstone.open(tmp_path))

"""Files and folders that would pass for a model, and are only a part of one, or one of several."""

import json
import pickle
from functools import partial
from itertools import product

import pytest
import safetensors.torch
import torch

import loadstone
from loadstone.errors import MissingFileError, UsageError
from tests.checkpoints.helpers import flax_file, pipeline_files, saved, write_files
from tests.checkpoints.trainer_folders import WEIGHTS, dcp, write, zero

EMPTY, ROW = torch.empty(0), torch.ones(3)
SAFETENSORS = safetensors.torch.save(WEIGHTS)


def notes_on(source, tmp_path):
    return " ".join(loadstone.convert(source, tmp_path / "out.safetensors", force=True).notes)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a.weight": EMPTY, "b.weight": EMPTY, "norm.weight": ROW}, "2 of its 3 weights are empty"),
        ({"model": {"a.weight": EMPTY, "b.weight": EMPTY}, "step": 1}, "2 of its 2 weights are empty"),
        ({"layers.0._flat_param": ROW}, "FSDP's flat buffer"),
        ({"model": {"layers.0.flat_param_0": ROW}}, "FSDP's flat buffer"),
    ],
)
def test_a_model_that_was_saved_without_gathering_is_refused(weights, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        loadstone.convert(saved(weights), tmp_path / "out.safetensors")
    with pytest.raises(UsageError, match=message):
        loadstone.open(saved(weights)).state_dict()
    assert loadstone.open(saved(weights)).state_dict(allow_partial=True)


@pytest.mark.parametrize(
    ("valueless", "message"),
    [(EMPTY, "1 of its 3 weights are empty"), (ROW.to("meta"), "1 of its 3 tensors came from the meta")],
)
@pytest.mark.parametrize("key", ["a.weight", "attention.in_proj_weight", "vit.pos_embed"])
def test_one_weight_without_values_is_refused(valueless, message, key):
    content = saved({"model": {key: valueless, "b.weight": ROW, "c.weight": ROW}, "step": 1})
    opened = loadstone.open(content)
    for read in (partial(loadstone.load, content), opened.state_dict, partial(opened.state_dict, "model")):
        with pytest.raises(UsageError, match=f"{message}.*{key}"):
            read()
        assert read(allow_partial=True)


def test_what_is_empty_on_purpose_is_not_refused():
    for weights in (
        {"conv.weight": torch.empty(0, 3), "norm.weight": EMPTY},
        {"a.weight": ROW, "a.activation_post_process.min_val": EMPTY, "a._extra_state": EMPTY.byte()},
    ):
        assert loadstone.load(saved(weights)).keys() == loadstone.open(saved(weights)).state_dict().keys()


def test_load_refuses_one_file_of_zero_3(tmp_path):
    file = next(write(tmp_path, zero(3)).rglob("*rank_0*model_states.pt"))
    for options in ({}, {"trust": ["deepspeed"], "strict": True}):
        with pytest.raises(UsageError, match="one shard of a DeepSpeed"):
            loadstone.load(file, **options)
    assert "module" in loadstone.load(file, allow_partial=True)
    with loadstone.guard(trust=["deepspeed"]):
        assert "module" in torch.load(file)


def rank_safetensors(folder, weights, ranks, kept, parts=1):
    folder.mkdir()
    for rank in range(kept):
        rows = {key: -(-len(tensor) // ranks) for key, tensor in weights.items()}
        for part in range(parts):
            keys = list(weights)[part::parts]
            starts = {key: min(rank * rows[key], len(weights[key])) for key in keys}
            info = {k: {"saved_offsets": [starts[k], 0][: weights[k].ndim]} for k in keys}
            pieces = {k: weights[k][starts[k] : starts[k] + rows[k]].clone() for k in keys}
            name = f"shard-{rank + 1:05d}-model-{part + 1:05d}-of-{parts:05d}.safetensors"
            safetensors.torch.save_file(pieces, folder / name, {"DCP_SHARDING_INFO": json.dumps(info)})
    return folder


def test_per_rank_safetensors_never_give_short_tensors(tmp_path):
    opened = 0
    for ranks, rows in product((1, 2, 3, 4), range(1, 14)):
        weights = {"a.weight": torch.rand(rows, 2), "b.weight": torch.rand(24, 2)}
        for kept in range(1, ranks + 1):
            folder = rank_safetensors(tmp_path / f"{ranks}-{rows}-{kept}", weights, ranks, kept)
            for options in ({}, {"world_size": ranks}):
                try:
                    torch.testing.assert_close(loadstone.load(folder, framework="torch", **options), weights)
                    opened += not options
                except loadstone.LoadstoneError as error:
                    assert kept < ranks or (not options and "world_size=" in str(error))
    assert opened > 5


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
def test_the_config_shows_whether_a_rank_is_missing(kept, tmp_path):
    weights = {"model.embed_tokens.weight": torch.rand(8, 4), "up.weight": torch.rand(16, 4)}
    folder = rank_safetensors(tmp_path / "sharded", weights, 4, kept)
    (tmp_path / "config.json").write_text('{"vocab_size": 8, "hidden_size": 4}')
    if kept == 4:
        torch.testing.assert_close(loadstone.load(folder, framework="torch"), weights)
    else:
        with pytest.raises(MissingFileError, match=r"config\.json says 8"):
            loadstone.open(folder, world_size=kept)


def test_a_rank_that_lacks_one_numbered_file_is_missing(tmp_path):
    folder = rank_safetensors(tmp_path / "in", {"a": torch.rand(4, 2), "b": torch.rand(4, 2)}, 2, 2, parts=2)
    (folder / "shard-00002-model-00002-of-00002.safetensors").unlink()
    with pytest.raises(MissingFileError, match="shard-00002-model-00002"):
        loadstone.open(folder, world_size=2)


@pytest.mark.parametrize("stand_in", ["PLACEHOLDER://a", "//GDAPlaceholder:a"])
def test_one_part_of_an_orbax_checkpoint_is_refused(stand_in):
    content = flax_file({"a": stand_in, "c": {"w": ROW.numpy()}})
    for read in (partial(loadstone.load, content), loadstone.open(content).state_dict):
        with pytest.raises(UsageError, match="lacks the arrays a,"):
            read()


@pytest.mark.parametrize("write_file", [flax_file, pickle.dumps])
def test_flax_keeps_its_buffers(write_file):
    row = ROW.numpy()
    params = {"Dense_0": {"kernel": row}, "norm": {"scale": row * 2}}
    state = {"params": params, "batch_stats": {"norm": {"mean": row * 3}}, "fixed": {"norm": {"x": row * 4}}}
    state |= {"ema": {"Dense_0": {"kernel": row * 5}}, "opt_state": {"norm": {"count": row * 6}}}
    found = {key: value[0] for key, value in loadstone.open(write_file(state)).state_dict().items()}
    assert found == {"Dense_0.kernel": 1, "norm.scale": 2, "norm.mean": 3, "norm.x": 4}


@pytest.mark.parametrize(
    "names",
    [
        ("model.safetensors", "pytorch_model.bin"),
        ("unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.bin"),
    ],
)
def test_two_different_sets_of_the_same_weights_are_refused(names, tmp_path):
    weights = {"a.weight": torch.rand(300, 100), "b.weight": torch.rand(3)}
    files = pipeline_files(b"") if "unet" in names[0] else {}
    write_files(tmp_path, files | {names[0]: safetensors.torch.save(weights)})
    for same in (weights | {"tied": ROW}, {key: value.bfloat16() for key, value in weights.items()}):
        assert len(loadstone.load(write_files(tmp_path, {names[1]: saved(same)}))) == 2
    write_files(tmp_path, {names[1]: saved(weights | {"a.weight": weights["a.weight"] + 1e-6})})
    for read in (loadstone.load, loadstone.open):
        with pytest.raises(
            UsageError, match=r"both \w+\.safetensors and \w+\.bin, which differ in a\.weight"
        ):
            read(tmp_path)
    assert loadstone.load(tmp_path / names[1]).keys() == weights.keys()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("consolidated.00.pth", "consolidated.01.pth"),
        ("mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"),
        ("mp_rank_00_000/model_optim_rng.pt", "mp_rank_00_001/model_optim_rng.pt"),
    ],
)
def test_one_rank_of_a_parallel_model_is_not_the_model(first, second, tmp_path):
    write(tmp_path, {first: saved(WEIGHTS)})
    assert loadstone.open(tmp_path / first).state_dict().keys() == WEIGHTS.keys()
    write(tmp_path, {second: saved(WEIGHTS)})
    for name in (first, second):
        with pytest.raises(UsageError, match="one shard of a model that was cut"):
            loadstone.convert(tmp_path / name, tmp_path / "out.safetensors")
        with pytest.raises(UsageError, match="one shard of a model that was cut"):
            loadstone.load(tmp_path / name)


def test_numbered_shards_need_an_index_that_lists_them_all(tmp_path):
    folder = write(tmp_path / "in", {f"model-0000{n}-of-00002.safetensors": SAFETENSORS for n in (1, 2)})
    with pytest.raises(UsageError, match=r"index\.json is missing"):
        loadstone.open(folder)
    index = {"weight_map": dict.fromkeys(WEIGHTS, "model-00001-of-00002.safetensors")}
    write(folder, {"model.safetensors.index.json": json.dumps(index).encode()})
    for read in (loadstone.load, partial(notes_on, tmp_path=tmp_path)):
        with pytest.raises(UsageError, match="numbered up to 2, and the index lists only 1"):
            read(folder)


@pytest.mark.parametrize(
    ("files", "other"),
    [
        (lambda: {"model.safetensors": SAFETENSORS}, "model.safetensors.index.json"),
        (lambda: {"model.safetensors": SAFETENSORS}, "adapter_model.safetensors"),
        (lambda: {"model.safetensors": SAFETENSORS}, "model_1.safetensors"),
        (lambda: {"pytorch_model_fsdp.bin": saved(WEIGHTS)}, "pytorch_model_fsdp_1.bin"),
        (
            lambda: {f"pytorch_model_fsdp_0/{k}": v for k, v in dcp().items()},
            "pytorch_model_fsdp_1/.metadata",
        ),
        (lambda: zero(3), "global_step9/mp_rank_00_model_states.pt"),
    ],
)
def test_other_weights_in_a_folder_are_named(files, other, tmp_path):
    folder = write(tmp_path / "in", files() | {"pytorch_model.msgpack": b""})
    assert "also holds" not in notes_on(folder, tmp_path)
    assert f"also holds {other.partition('/')[0]}:" in notes_on(write(folder, {other: b""}), tmp_path)


def test_lightnings_values_beside_a_distributed_checkpoint_are_part_of_it(tmp_path):
    loaded = loadstone.load(write(tmp_path, dcp() | {"meta.pt": saved({"global_step": 7, "mean": ROW})}))
    assert (loaded["global_step"], loaded["extra"], loaded["mean"].tolist()) == (7, 3, [1, 1, 1])
    loaded = loadstone.load(write(tmp_path, {"meta.pt": saved({"extra": 4})}))
    assert (loaded["extra"], loaded["meta.pt"]) == (3, {"extra": 4})


def test_tensors_in_deepspeeds_client_state_are_listed(tmp_path):
    folder = write(tmp_path / "in", zero(3, extra={"mean": ROW}))
    assert loadstone.convert(folder, tmp_path / "out.safetensors").left_out == {"extra.mean": "not selected"}
    assert loadstone.open(folder).state_dict("extra")["mean"].tolist() == [1, 1, 1]


def test_zero_says_what_it_lacks(tmp_path):
    without_frozen = write(tmp_path / "a", zero(3, frozen_param_shapes=None))
    assert "exclude_frozen_parameters" in notes_on(without_frozen, tmp_path)
    state = {"exp_avg": torch.ones(10), "state1": torch.ones(10).byte(), "absmax1": torch.ones(1)}
    eight_bit = write(tmp_path / "b", zero(2, optimizer={"state": {0: state}}))
    assert "absmax1, state1 is not cut as the weights are" in notes_on(eight_bit, tmp_path)
    assert list(loadstone.open(eight_bit).state_dict("optimizer")) == [f"state.{k}.exp_avg" for k in WEIGHTS]

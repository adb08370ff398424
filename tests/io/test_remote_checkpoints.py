"""Checkpoints as sources and destinations behind URIs."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save

import loadstone
from loadstone.checkpoints.convert import shard_writer
from loadstone.errors import DownloadError, FileError, FormatError, UsageError
from loadstone.io.locations import Location
from tests.checkpoints.helpers import saved
from tests.io.stores import SECRET, remote_of
from tests.support import run_python

WEIGHTS = {f"layers.{key}.weight": torch.arange(50_000.0).view(500, 100) + key for key in range(60)}
SMALL = {key: value[:20].clone() for key, value in list(WEIGHTS.items())[:4]}
FILES = {
    "zip": lambda: saved(WEIGHTS),
    "legacy": lambda: saved(WEIGHTS, _use_new_zipfile_serialization=False),
    "safetensors": lambda: save(WEIGHTS),
}


@pytest.mark.parametrize("kind", ["http", "hf", "gs", "s3 reads"])
@pytest.mark.parametrize("form", FILES)
def test_only_the_bytes_that_are_needed_are_fetched(request, web, kind, form):
    remote = remote_of(kind, request)
    uri = remote.put("model", content := FILES[form]())
    options = {"storage_options": remote.options}
    assert loadstone.scan(uri, **options).verdict == "data"
    assert len(web.requests) < 10 and sum(web.sent) < 600_000
    web.forget()
    with loadstone.open(uri, **options) as checkpoint:
        assert len(checkpoint.tensors) == 60 and len(web.requests) < 10 and sum(web.sent) < 600_000
        web.forget()
        assert torch.equal(
            checkpoint.tensors["layers.30.weight"][100:200].torch(), WEIGHTS["layers.30.weight"][100:200]
        )
        assert 40_000 <= sum(web.sent) < 60_000
    web.forget()
    loaded = loadstone.load(uri, framework="torch", **options)
    assert all(torch.equal(loaded[key], value) for key, value in WEIGHTS.items())
    assert len(web.requests) < 15 and sum(web.sent) < len(content) + 600_000


def test_a_folder_is_a_source(remote, tmp_path):
    loadstone.convert(save(SMALL), f"{tmp_path}/local/", max_shard_size=8000)
    for name in os.listdir(tmp_path / "local"):
        remote.put(f"model/{name}", (tmp_path / "local" / name).read_bytes())
    remote.put("model/config.json", b"{}")
    uri, options = remote.uri("model"), {"storage_options": remote.options}
    assert loadstone.scan(uri, **options).verdict == "data"
    assert loadstone.diff(uri, save(SMALL), **options).equal
    result = loadstone.convert(uri, tmp_path / "export", **options)
    assert sorted(os.listdir(tmp_path / "export")) == ["config.json", "model.safetensors"]
    assert loadstone.diff(tmp_path / "export", save(SMALL)).equal and not result.notes


def test_a_web_folder_needs_no_index_page(request, web, tmp_path):
    remote = remote_of("http", request)
    web.lists = False
    remote.put("model.safetensors", save(SMALL))
    remote.put("config.json", b"{}")
    loadstone.convert(remote.uri(), tmp_path / "export")
    assert sorted(os.listdir(tmp_path / "export")) == ["config.json", "model.safetensors"]


def test_an_index_cannot_lead_elsewhere(request, web):
    remote = remote_of("http", request)
    remote.put("secret", save(SMALL))
    for name in ("../secret", f"{web.url}/owner/top/secret", "/owner/top/secret", "%2e%2e/secret"):
        uri = remote.put("a/index.json", json.dumps({"weight_map": dict.fromkeys(SMALL, name)}).encode())
        with pytest.raises((FormatError, FileNotFoundError)):
            loadstone.load(uri)
    assert not any("top/secret" in path for path, _ in web.requests)


def test_a_source_that_changes_gives_no_result(request, web, tmp_path):
    remote = remote_of("s3 reads", request)
    uri = remote.put("model", save(WEIGHTS))
    web.intercept = lambda handler: len(web.requests) == 3 and not remote.put("model", save(WEIGHTS)[::-1])
    with pytest.raises(DownloadError, match="replaced or removed"):
        loadstone.convert(uri, f"{tmp_path}/export/", storage_options=remote.options)
    assert not (tmp_path / "export").exists()


@pytest.mark.filterwarnings("ignore:.*waiting for")
def test_a_bucket_is_a_destination(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"storage_options": bucket.options}
    for name, value in (("old", 0), ("new", 1)):
        loadstone.convert(save({k: torch.full((256,), value) for k in "ab"}), f"{name}/")
        (tmp_path / name / "config.json").write_text(json.dumps({"value": value}))

    def convert(source, **more):
        return loadstone.convert(source, bucket.uri("export/"), max_shard_size=2048, **options, **more)

    def state():
        weights = loadstone.load(bucket.uri("export"), **options)
        return {int(each[0]) for each in weights.values()}, json.loads(
            bucket.at("export/config.json").read()
        )["value"]

    result = convert("old")
    assert result.files[0].endswith("/top/export/model-00001-of-00002.safetensors") and SECRET not in str(
        result
    )
    with pytest.raises(UsageError, match="already exists"):
        convert("new")
    real = shard_writer._write

    def failing(file, weights, **more):
        if "b" in weights:
            with pytest.raises(FileError, match="another process"):
                convert("new", force=True)
            raise KeyboardInterrupt
        real(file, weights, **more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard_writer, "_write", failing)
        convert("new", force=True)
    assert state() == ({0}, 0) and len(bucket.at("export").names()) == 4
    result = convert("new", force=True)
    assert state() == ({1}, 1)
    assert bucket.at("export").names() == sorted(file.rpartition("/")[2] for file in result.files)
    assert sorted(os.listdir()) == ["new", "old"]


def test_the_commands_take_uris_and_options(request, web, tmp_path):
    source, bucket = remote_of("http", request), remote_of("s3", request)
    large = {"w": np.random.default_rng(0).random(5_000_000, np.float32)}  # more than one part of an upload
    uri = source.put("model.pt", saved({"w": torch.from_numpy(large["w"])}))
    options = [f"--storage-option=s3.{key}={value}" for key, value in bucket.options.items()]
    target = bucket.uri("k.safetensors")
    for words in (("convert", uri, target), ("diff", uri, target), ("inspect", target), ("scan", target)):
        done = run_python("-m", "loadstone", *words, *options, cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "") and SECRET not in done.stdout
    hub = remote_of("hf", request)
    words = ("inspect", hub.uri("model.pt"), f"--storage-option=endpoint={web.url}")
    assert (
        "5,000,000" in run_python("-m", "loadstone", *words, env={**os.environ, "HF_HUB_OFFLINE": "0"}).stdout
    )
    assert Location.of(bucket.uri(), bucket.options).names() == ["k.safetensors"]
    with pytest.raises(UsageError, match="can only be read"):
        loadstone.convert(uri, source.uri("out.safetensors"))

import json
import os

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from loadstone import datasets
from loadstone.cli.main import build_app
from loadstone.errors import LimitError
from loadstone.io.cache import home
from tests.datasets.files import IMAGES, LABELS, debian, generate, put, snapshot
from tests.support import run_cli


def report(*arguments, exits=0):
    """Run a command in this process, whose catalogue holds the generated files."""
    words = ["datasets", *map(str, arguments), "--json"]
    result = CliRunner().invoke(build_app(["datasets"]), words, catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return json.loads(result.stdout)


def statuses(*arguments, exits):
    return [each["status"] for each in report("verify", *arguments, exits=exits)["files"]]


@pytest.fixture
def kmnist(monkeypatch):
    return generate(monkeypatch, "kmnist", raw_hashes=False)


def test_fetch_list_and_verify(tmp_path, server, kmnist):
    def on_disk():
        listed = report("list", "--root", tmp_path)["datasets"]
        return {each["name"]: each["on_disk"] for each in listed if each["on_disk"]}

    assert on_disk() == {} and statuses("kmnist", "--root", tmp_path, exits=1) == ["missing"] * 4
    fetch = ("fetch", "KMNIST", "--root", tmp_path, "--mirror", kmnist.serve(server))
    assert report(*fetch, "--split", "train")["files"][IMAGES] == str(tmp_path / "KMNIST" / "raw" / IMAGES)
    assert on_disk() == {"kmnist": ["train"]} and statuses("--root", tmp_path, exits=0) == ["ok"] * 2
    assert len(report(*fetch)["files"]) == 4 == len(server.requests)


def test_fetch_makes_unpacked_files_verifiable(tmp_path, server, kmnist):
    kmnist.write(tmp_path / "KMNIST" / "raw", packed=False, unpacked=True)
    assert statuses("--root", tmp_path, exits=1) == ["unverified"] * 4
    report("fetch", "kmnist", "--root", tmp_path, "--mirror", kmnist.serve(server))
    assert statuses("--root", tmp_path, exits=0) == ["ok"] * 8


def test_a_flat_folder_is_told_by_its_content(tmp_path, monkeypatch):
    generate(monkeypatch, "fashion-mnist").write(tmp_path)
    assert {each["dataset"] for each in report("verify", "--root", tmp_path)["files"]} == {"fashion-mnist"}
    assert statuses("mnist", "--root", tmp_path, exits=1) == ["bad"] * 4


def test_verify_judges_every_copy_and_changes_none(tmp_path, kmnist):
    raw = kmnist.write(tmp_path / "KMNIST" / "raw", unpacked=True)
    put(raw / IMAGES[:-3], kmnist.raw(IMAGES)[:-9] + bytes(9))
    (raw / LABELS).unlink()
    before = snapshot(tmp_path)
    assert statuses("kmnist", "--split", "train", "--root", tmp_path, exits=1) == ["ok", "bad", "unverified"]
    assert snapshot(tmp_path) == before


def test_verify_finds_rot_in_the_cache(tmp_path, kmnist):
    datasets.load("kmnist", root=kmnist.write(tmp_path / "KMNIST"))
    for path in home().rglob("*.idx"):
        time = path.stat().st_mtime_ns
        os.utime(put(path, path.read_bytes()[:-1] + b"\xff"), ns=(time, time))
    assert statuses("--root", tmp_path, exits=1).count("bad") == 2
    assert np.array_equal(datasets.load("kmnist", root=tmp_path / "KMNIST").labels, kmnist.arrays[LABELS])


def test_show_draws_each_class_upright_beside_its_name(tmp_path, monkeypatch):
    generate(monkeypatch, "emnist/digits").write(tmp_path)
    shown = report("show", "digits", "--root", tmp_path, "-o", tmp_path / "grid.png", "--per-class", 2)
    dataset = datasets.load("digits", root=tmp_path)
    assert [each["count"] for each in shown["classes"]] == np.bincount(dataset.labels).tolist()
    with Image.open(tmp_path / "grid.png") as picture:
        grid = np.asarray(picture)
    for label in range(10):
        row = grid[4 + 60 * label :][:56]
        assert np.array_equal(row[::2, -60:-4:2], dataset.images[dataset.labels == label][1])
        assert row[:, :-120].min() < 128


def test_show_takes_any_pair(tmp_path, kmnist):
    kmnist.write(tmp_path)
    shown = report("show", tmp_path / IMAGES, "--labels", tmp_path / LABELS, "-o", tmp_path / "grid.png")
    assert shown["shape"] == [64, 28, 28]
    with pytest.raises(LimitError):
        report(
            "show", tmp_path / IMAGES, "--labels", tmp_path / LABELS, "--limit", "max_decompressed_bytes=99"
        )


def test_the_real_command(tmp_path):
    shown = run_cli("datasets", "show", "FashionMNIST", "--split", "test", "--root", debian(), cwd=tmp_path)
    assert "    9  Ankle boot   1,000" in shown.stdout and (tmp_path / "fashion-mnist-test.png").exists()
    refused = run_cli("datasets", "verify", "emnist")
    assert (refused.returncode, refused.stdout) == (2, "") and "several sets" in refused.stderr

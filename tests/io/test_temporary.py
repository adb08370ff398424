"""Temporary folders, and the caches."""

import copy
import gc
import os
import pickle
import signal
import tempfile

import pytest

from loadstone.errors import FileError
from loadstone.io.cache import DiskCache, MemoryCache
from loadstone.io.temporary import Scratch
from tests.support import run_python

KILLED = "import os; from loadstone.io.temporary import Scratch; kept = Scratch(); os.kill(os.getpid(), 15)"


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda scratch: pickle.loads(pickle.dumps(scratch))])
def test_a_folder_lasts_as_long_as_its_last_user(tmp_path, copied):
    ((first := Scratch()).path / "rows").write_text("x")
    second = copied(first)
    del first
    gc.collect()
    assert (second.path / "rows").read_text() == "x"
    del second
    assert not os.listdir(tmp_path)


def test_the_next_job_clears_a_killed_jobs_folder_and_no_other(tmp_path):
    living = Scratch()
    for _ in range(2):
        assert run_python("-c", KILLED).returncode == -signal.SIGTERM
        assert len(os.listdir(tmp_path)) == 2
    Scratch()
    assert list(tmp_path.iterdir()) == [living.path]


def test_a_temporary_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(FileError, match="TMPDIR"):
        Scratch()


def test_the_caches_keep_their_bounds_and_give_nothing_damaged(tmp_path):
    memory, disk = MemoryCache(1000), DiskCache(tmp_path, 1000)
    for number in range(30):
        memory.put(number, "x", 100)
        disk.put(str(number), bytes(92))
    assert [number for number in range(30) if memory.get(number)] == list(range(20, 30))
    assert disk.get("29") == bytes(92) and sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1000
    disk.path("29").write_bytes(disk.path("29").read_bytes()[:-1] + b"!")
    assert disk.get("29") is None
    with pytest.raises(OSError, match="over 1,000 bytes"):
        disk.keep("endless", iter(lambda: b"x", None), 0)

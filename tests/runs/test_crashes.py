import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

from loadstone import LoadstoneWarning, Run
from loadstone.errors import FileError
from tests.runs.crash_jobs import advance, check
from tests.support import ROOT, run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


@posix_only
def test_kills_at_random_moments_lose_no_acknowledged_save(tmp_path):
    result = run_python("-m", "tests.runs.crash_jobs", "kills", tmp_path, 30, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["kills"] == 30


def test_a_full_disk_loses_nothing(tmp_path):
    def on_small_disk(*command):
        script = 'mount -t tmpfs -o size=4m small "$0" && exec "$@"'
        words = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path, *command]
        return subprocess.run(words, capture_output=True, text=True, cwd=ROOT, check=False)

    if not shutil.which("unshare") or on_small_disk("true").returncode:
        pytest.skip("cannot mount a small file system here")
    result = on_small_disk(sys.executable, "-m", "tests.runs.crash_jobs", "full", tmp_path)
    assert result.returncode == 0, result.stderr
    assert set(json.loads(result.stdout)) == {"log", "save"}


@posix_only
def test_a_write_that_fails_in_mid_file_keeps_the_save_before(tmp_path):
    path = Run.create(tmp_path, keep_best="validation/score", mode="max").path
    advance(Run.open(path), 0)
    code = """
import resource, sys
from loadstone import Run
from tests.runs.crash_jobs import advance
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
advance(Run.open(sys.argv[1]), 1)
"""
    assert "FileError" in run_python("-B", "-c", code, path, cwd=ROOT).stderr.splitlines()[-1]
    assert check(path, 0) == 0


def test_a_failure_at_each_sync_leaves_a_whole_save(tmp_path, monkeypatch):
    run, real_fsync, allowed = Run.create(tmp_path, keep_last=1), os.fsync, [0]
    run.save(0, model={"w": np.zeros(1)})

    def fsync(descriptor):
        assert run.steps, "the old save went before the new one was there"
        allowed[0] -= 1
        if allowed[0] < 0:
            raise OSError(errno.EIO, "Input/output error")
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    warnings.simplefilter("ignore", LoadstoneWarning)  # a sync may also fail as the old save is removed
    for count in itertools.count():
        allowed[0] = count
        try:
            run.save(1, model={"w": np.ones(1)})
            break
        except FileError as error:
            assert "Input/output error" in str(error)
        model = {}
        assert Run.open(run.path).restore(model=model) == model["w"][0]
    assert count >= 8 and run.steps[-1] == 1

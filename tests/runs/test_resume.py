import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loadstone import Run
from tests.support import run_python

JOB = Path(__file__).with_name("training_job.py")


def check_folders(tmp_path):
    whole, resumed = Run.open(tmp_path / "runs/whole"), Run.open(tmp_path / "runs/resumed")
    assert resumed.history("train") == whole.history("train")
    assert resumed.history("train").steps() == list(range(1, 21))
    assert resumed.steps == [20]
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_a_job_stopped_in_mid_epoch_ends_with_identical_weights(tmp_path):
    uninterrupted = run_python(JOB, tmp_path / "runs/resumed", 13)
    assert Run.open(tmp_path / "runs/resumed").steps == [10], uninterrupted.stderr  # an epoch has 8 steps
    resumed = run_python(JOB, tmp_path / "runs/resumed", 0)
    assert resumed.stdout == uninterrupted.stdout != "", resumed.stderr
    check_folders(tmp_path)


def test_two_ranks_share_one_folder_and_each_gets_its_own_states_back(tmp_path):
    def launch(die_at):
        def one(rank):
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            environment = os.environ | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": loopback}
            return run_python(
                JOB, tmp_path / "runs/resumed", die_at, tmp_path / f"meet{die_at}", env=environment
            )

        with ThreadPoolExecutor(2) as pool:
            ranks = list(pool.map(one, range(2)))
        assert all("extra.bad: " in rank.stderr for rank in ranks), [rank.stderr for rank in ranks]
        return [rank.stdout.split() for rank in ranks]

    first, second = uninterrupted = launch(13)
    assert first[0] == second[0] and first[1] != second[1] and first[2] != second[2]
    assert launch(0) == uninterrupted
    check_folders(tmp_path)

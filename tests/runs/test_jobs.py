"""One process against threads, signals, background saves and other jobs."""

import copy
import errno
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from loadstone import LoadstoneWarning, Run
from loadstone.errors import FileError, FormatError, MismatchError, MissingFileError, UsageError
from tests.support import run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


def test_start_creates_then_goes_on_and_reports_what_changed(tmp_path):
    settings = {"lr": 0.1, "data": {"size": (1, 2)}, "old": 1}
    Run.start(tmp_path / "a/b", settings=settings, keep_last=1).save(1)
    run = Run.start(tmp_path / "a/b", settings=settings)
    run.save(run.resume() + 1)
    assert run.steps == [2] and os.listdir(tmp_path / "a") == ["b"]
    with pytest.warns(
        LoadstoneWarning, match=r"(?s)lr: 0.1 -> 0.2.*old: 1 -> \(not set\).*new: .*\"1\""
    ) as caught:
        run = Run.start(run.path, settings={"lr": 0.2, "data": {"size": [1, 2]}, "new": "1"})
    assert "size" not in str(caught[0].message) and run.settings["lr"] == 0.1


def test_start_takes_an_empty_folder_and_leaves_any_other(tmp_path, monkeypatch):
    for name in ("empty", "here", "full"):
        (tmp_path / name).mkdir()
    (tmp_path / "full/notes.txt").write_text("mine")
    monkeypatch.chdir(tmp_path / "here")
    assert Run.start(tmp_path / "empty").resume() == Run.start(".").resume() == 0
    assert "manifest.json" in os.listdir()
    with pytest.raises(FormatError, match="not a run folder"):
        Run.start(tmp_path / "full")
    assert os.listdir(tmp_path / "full") == ["notes.txt"]


def test_a_second_job_is_refused_until_the_first_lets_go(tmp_path):
    def second(call):
        return run_python("-c", f"import sys; from loadstone import Run; Run.{call}", tmp_path / "run")

    run = Run.start(tmp_path / "run", keep_last=1)
    run.save(10)
    for call in ("start(sys.argv[1])", "open(sys.argv[1]).save(500)", "open(sys.argv[1]).log('a', 1, b=1)"):
        assert "another job is writing to this run" in second(call).stderr
    assert second("open(sys.argv[1]).restore()").returncode == 0
    run.close()
    assert second("start(sys.argv[1]).save(500)").returncode == 0
    with pytest.raises(FileError, match="another job has saved step 500"):
        run.save(20)
    assert run.steps == [10, 500]
    run.save(run.resume() + 1)
    del run
    assert second("start(sys.argv[1]).save(502)").returncode == 0


def test_two_runs_in_one_process_do_not_prune_each_other_in_silence(tmp_path):
    first = Run.create(tmp_path, keep_last=1)
    first.save(10)
    Run.open(first.path).save(15)
    with pytest.warns(LoadstoneWarning, match="another job has saved step 15"):
        first.save(20)


@posix_only
def test_a_worker_that_outlives_a_killed_job_does_not_keep_its_claim(tmp_path):
    code = """
import os, sys
from loadstone import Run
run = Run.start(sys.argv[1])
if os.fork():
    os.kill(os.getpid(), 9)
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as job:
        job.stdout.readline()
        job.wait()
        Run.start(tmp_path).save(1)


@posix_only
def test_a_file_system_without_locks_warns_once_and_saves(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    gc.collect()  # earlier runs give their real locks back
    run = Run.create(tmp_path)
    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(LoadstoneWarning, match="no locks"):
        run.save(1)
    run.save(2)
    run.close()
    assert run.steps == [1, 2] and not list(run.path.glob("saves/*.lease"))


def test_a_sweep_keeps_few_files_open(tmp_path):
    runs = [Run.start(tmp_path / str(index)) for index in range(80)]
    assert sum(run._writer._claim.is_held for run in runs) == 64
    runs[0].log("train", 1, loss=1)
    assert runs[0]._writer._claim.is_held


@pytest.mark.parametrize("has_written", [False, True])
def test_a_folder_that_was_moved_is_not_made_again(tmp_path, has_written):
    run = Run.create(tmp_path, name="a")
    if has_written:
        run.save(1)
    os.rename(tmp_path / "a", tmp_path / "b")
    with pytest.raises(MissingFileError, match="folder is gone"):
        run.save(2)
    assert os.listdir(tmp_path) == ["b"]
    other = Run.create(tmp_path, name="a")
    with pytest.raises(FileError, match="another run has its name"):
        run.save(2)
    assert other.steps == []


@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_another_thread_overtook_is_not_the_newest(tmp_path, background):
    run, state = Run.create(tmp_path, keep_last=2, background=background), {}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: run.save(step, state={"step": step}), range(1, 41)))
    assert run.restore(state=state) == 40 == state["step"] and run.steps == [39, 40]
    run.save(50)
    (late := threading.Thread(target=run.save, args=(45,))).start()
    late.join()
    assert run.restore() == 50 and run.steps == [45, 50]


@posix_only
@pytest.mark.parametrize("background", [False, True])
def test_a_handler_that_saves_during_a_save_loses_neither(tmp_path, monkeypatch, background):
    run, real_fsync = Run.create(tmp_path, background=background), os.fsync

    def handler(*_):
        run.save(3)
        run.wait()
        sys.exit(0)

    def fsync(descriptor):
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGUSR1)
        real_fsync(descriptor)

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(SystemExit):
            run.save(2)
            time.sleep(60)
        assert run.steps == [2, 3] and signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, earlier)


@posix_only
def test_a_signal_asks_to_stop_and_does_a_save_no_harm(tmp_path, monkeypatch):
    earlier = signal.getsignal(signal.SIGINT)
    run, real_fsync = Run.start(tmp_path, stop_on=[signal.SIGTERM, signal.SIGINT]), os.fsync
    assert not run.stop_requested and not Run.open(tmp_path).stop_requested
    monkeypatch.setattr(os, "fsync", lambda file: (signal.raise_signal(signal.SIGINT), real_fsync(file)))
    run.save(1)
    assert run.stop_requested and run.steps == [1]
    run.close()
    assert signal.getsignal(signal.SIGINT) is earlier
    for wrong in ([signal.SIGKILL], "SIGTERM", [1000]):
        with pytest.raises(UsageError, match="signals that can be caught"):
            Run.start(tmp_path / "other", stop_on=wrong)


@posix_only
def test_a_signal_ends_a_process_whose_run_is_gone(tmp_path):
    code = "import sys, signal; from loadstone import Run\n"
    code += "Run.start(sys.argv[1], stop_on=[15]); signal.raise_signal(15)"
    assert run_python("-c", code, tmp_path).returncode == -15


def test_later_steps_cannot_change_a_background_save(tmp_path, monkeypatch):
    run, go, real_fsync = Run.create(tmp_path, background=True), threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (go.wait(), real_fsync(file)))
    model = nn.Linear(3, 2).to(torch.bfloat16)
    state = {
        "numpy": np.arange(6).reshape(2, 3).T,
        "list": [1],
        "turned": torch.eye(2, 3).T,
        "on": torch.tensor(True),
    }
    expected = copy.deepcopy((model.state_dict(), state))
    run.log("train", 1, loss=1)
    with torch.inference_mode():
        run.save(1, model=model, state=state)
    run.log("train", 2, loss=2)
    nn.init.zeros_(model.weight)
    state["numpy"] += 1
    state["list"].append(2)
    state["turned"] += 1
    assert run.steps == []
    threading.Timer(0.1, go.set).start()
    run.save(2, model=model, state=state)
    assert 1 in run.steps  # one at a time
    run.restore(1, model=model, state=state)
    assert repr((model.state_dict(), state)) == repr(expected)
    assert run.history("train")["loss"] == [1] and not run.state_dict(step=2)["weight"].any()


@pytest.mark.parametrize("call", [Run.wait, Run.close, Run.resume, lambda run: run.save(2)])
def test_a_background_failure_is_raised_once(tmp_path, monkeypatch, caplog, call):
    run = Run.create(tmp_path, background=True)
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(errno.EIO, "Broken")))
    run.save(1)
    with pytest.raises(FileError, match="Broken"):
        call(run)
    monkeypatch.undo()
    run.save(3)
    run.wait()
    assert run.steps == [3] and "save of step 1" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_the_last_background_save_is_finished_or_fails_the_process(tmp_path, fails):
    code = f"""
import os, sys, time
from loadstone import Run
run = Run.start(sys.argv[1], background=True)
os.fsync = lambda _: time.sleep(0.05) or {fails} and os.close(-1)
run.save(1)
del run
notes = open(sys.argv[1] + ".txt", "w")
notes.write("kept")
"""
    result = run_python("-c", code, tmp_path / "run")
    assert (result.returncode != 0, "FileError" in result.stderr) == (fails, fails), result.stderr
    assert Run.open(tmp_path / "run").steps == [1] * (not fails)
    assert (tmp_path / "run.txt").read_text() == "kept"


def test_a_run_can_be_sent_to_another_process(tmp_path):
    run = Run.start(tmp_path, keep_last=1, background=True)
    run.save(1)
    sent = pickle.loads(pickle.dumps(run))
    sent.save(2)
    sent.wait()
    assert run.steps == [2]


def test_modules_that_resize_their_buffers_restore(tmp_path):
    from torch.ao import quantization

    def build(width=3):
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, width), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    with warnings.catch_warnings(action="ignore"):
        run, trained, fresh, wider = Run.create(tmp_path), build(), build(), build(5)
    trained(torch.randn(8, 4))
    run.save(1, model=trained)
    run.restore(model=fresh)
    assert all(map(torch.equal, fresh.state_dict().values(), trained.state_dict().values()))
    with pytest.raises(MismatchError, match=r"model\.1\.weight: expected float32 of shape \(5, 4\)"):
        run.restore(model=wider)


def test_a_compiled_part_and_a_plain_one_take_each_others_saves(tmp_path):
    def build(inner, outer):
        return outer(nn.ModuleDict({"enc": inner(nn.BatchNorm1d(2))}))

    run, plain = Run.create(tmp_path), lambda module: module
    models = [build(torch.compile, plain), build(plain, plain), build(plain, torch.compile)]
    for step, (saved, other) in enumerate(zip(models, models[1:] + models[:1], strict=True)):
        nn.init.constant_(next(saved.parameters()), step)
        run.save(step, model=saved, parts={"model": saved})
        run.restore(model=other, parts={"model": other})
        assert (next(other.parameters()) == step).all()

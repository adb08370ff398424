"""Runs in a bucket of a real S3 server on loopback."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from loadstone import LoadstoneWarning, Run, load_into
from loadstone.errors import FileError, FormatError, MissingFileError, OutageError
from loadstone.io import locks
from loadstone.runs.metrics import log_file
from tests.io.s3_server import SECRET
from tests.runs.test_saves import assert_same
from tests.runs.test_sharing import BASE_BYTES, adapted
from tests.support import ROOT, run_python


def start(bucket, name="run", **options):
    return Run.start(bucket.uri(name), storage_options=bucket.options, **options)


def upload(bucket, folder, name):
    for path in filter(Path.is_file, folder.rglob("*")):
        bucket.put(f"{name}/{path.relative_to(folder).as_posix()}", path.read_bytes())


def test_a_job_saves_prunes_and_resumes_and_every_command_reads_it(s3, tmp_path, cli):
    model = adapted()
    for losses in ([3, 1], [2, 4]):
        run = start(s3, "runs/a", settings={"lr": 1}, keep_best="loss", background=True)
        for step, loss in enumerate(losses, run.resume(model=model) + 1):
            torch.nn.init.constant_(model[1].weight, step)
            run.log("validation", step, loss=loss)
            run.save(step, model=model)
        run.close()
    assert (run.steps, run.best_step, run.path) == ([2, 4], 2, s3.uri("runs/a"))
    assert sum(stat.size for stat in s3.at("runs").files(recursive=True).values()) < 1.1 * BASE_BYTES
    assert Run.create(s3.uri("runs"), storage_options=s3.options).path == s3.uri("runs/run-0001")
    assert pickle.loads(pickle.dumps(run)).history("validation")["loss"] == [3, 1, 2, 4]

    def command(*words):
        result = cli(*words, *(f"--storage-option={key}={value}" for key, value in s3.options.items()))
        assert result.returncode == 0 and SECRET not in result.stdout, result.stderr
        return result.stdout

    listed = json.loads(command("runs", "list", s3.uri("runs"), "--json"))["runs"]
    assert [(each["name"], each["score"]) for each in listed] == [("a", 4), ("run-0001", None)]
    assert command("runs", "show", run.path, "--verify") == command("inspect", run.path)
    command("runs", "report", s3.uri("runs"), "-o", s3.uri("report.html"))
    command("runs", "export", s3.uri("runs"), "--tensorboard", s3.uri("boards"))
    assert b"<svg" in s3.at("report.html").read() and s3.at("boards/a").files()
    command("convert", run.path, tmp_path / "model.safetensors")
    converted = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(converted[key], value) for key, value in model.state_dict().items())
    load_into(empty := adapted().to("meta"), run.path, storage_options=s3.options)
    assert_same(empty.state_dict(), model.state_dict())
    s3.put("old/model.pkl", pickle.dumps({"w": np.ones(2)}))
    s3.put("old/settings.pkl", pickle.dumps({"lr": 2}))
    cli(
        "runs",
        "import",
        s3.uri("old"),
        *(f"--storage-option={key}={value}" for key, value in s3.options.items()),
    )
    imported = Run.open(s3.uri("old-imported"), storage_options=s3.options)
    assert imported.settings == {"lr": 2} and imported.state_dict()["w"].tolist() == [1, 1]


def test_a_missing_or_foreign_folder_is_named(s3):
    with pytest.raises(MissingFileError, match="nowhere: no such"):
        Run.open(s3.uri("nowhere"), storage_options=s3.options)
    with pytest.raises(MissingFileError, match="no such bucket"):
        Run.start("s3://no-such-bucket/run", storage_options=s3.options)
    s3.put("run/settings.json", b"mine")
    with pytest.raises(FormatError, match="not a run folder"):
        start(s3)
    assert s3.at("run/settings.json").read() == b"mine"


def test_metrics_go_in_segments_that_also_open_on_a_disk(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "SEGMENT_BYTES", 100)
    run = start(s3)
    for step in range(12):
        run.log("train", step, loss=step)
        if step % 3 == 2:
            run.save(step)
    run.close()
    names = s3.at("run").files(recursive=True)
    assert "metrics.2.jsonl" in names
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(s3.at(f"run/{name}").read())
    copy = Run.start(tmp_path)
    copy.log("train", copy.resume() + 1, loss=12)
    copy.close()
    del copy
    assert Run.open(tmp_path).history("train")["loss"] == list(range(13))


def test_an_uploaded_run_of_an_earlier_version_goes_on(s3, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "sample-v1", tmp_path / "run")
    with open(folder / "metrics.jsonl", "ab") as file:
        file.write(b'{"split":"train","st')
    upload(s3, folder, "run")
    run, model = start(s3), {}
    run.log("train", run.restore(model=model) + 1, loss=0)
    run.save(3, model=model)
    run.close()
    assert run.history("train")["loss"] == [1, 0.5, 0] and b'"st\n' not in s3.at("run/metrics.jsonl").read()


def test_rows_are_sent_when_a_script_ends_and_a_second_job_is_refused(s3):
    def script(call):
        code = "import json, sys; from loadstone import Run\n"
        code += f"Run.start(sys.argv[1], storage_options=json.loads(sys.argv[2])).{call}"
        return run_python("-c", code, s3.uri("run"), json.dumps(s3.options))

    assert script("log('train', 1, loss=7)").returncode == 0
    run = start(s3)  # at once, since the script gave its lease back
    assert run.history("train")["loss"] == [7]
    assert "another job is writing to this run" in script("save(5)").stderr
    run.close()


def test_a_job_that_stalled_and_was_taken_over_writes_nothing(s3):
    run = start(s3, keep_last=1)
    run.save(1)
    s3.put("run/saves/.lock", b"process 1 on another machine\n")
    with pytest.raises(FileError, match="stalled"):
        run.save(2)
    assert run.steps == [1]


def test_an_outage_fails_the_call_and_is_no_damage(slow_s3, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 30)
    slow_s3.proxy.delay, model = 0, adapted()
    run = start(slow_s3, keep_last=2)
    run.save(1, model=model)
    for broken in (".safetensors", "step-2/manifest.json", "metrics.jsonl"):
        slow_s3.proxy.intercept = lambda r, broken=broken: (
            503 if r.method == "PUT" and broken in r.path else None
        )
        with pytest.raises(OutageError):
            run.save(2, model=model)
        assert run.steps == [1]
    slow_s3.proxy.intercept = lambda request: None
    run.save(2, model=model)
    slow_s3.proxy.intercept = lambda request: 503 if "step-2/model" in request.path else None
    with pytest.raises(OutageError):
        run.restore(model=model)
    slow_s3.proxy.intercept = lambda request: None
    assert len(slow_s3.at("run/saves").folders()) == 2 and len(slow_s3.at("run/shared").folders()) == 1
    slow_s3.put(f"run/saves/{slow_s3.at('run/saves').folders()[-1]}/model.state.json", b"{}")
    with pytest.warns(LoadstoneWarning, match="step 2 is damaged"):
        assert run.restore(model=model) == 1
    run.close()


def test_small_tensors_are_fetched_together_and_each_byte_once(slow_s3):
    slow_s3.proxy.delay, state = 0, {}
    saved = {
        f"{index}": torch.full((4096,), index, dtype=[torch.int16, torch.int32][index % 2])
        for index in range(400)
    }
    (run := start(slow_s3)).save(1, state=saved)
    run.close()
    slow_s3.proxy.forget()
    run.restore(state=state)
    assert_same(state, saved)
    assert len(slow_s3.proxy.requests) < 30 and sum(slow_s3.proxy.sent) < 1.1 * 400 * 4096 * 3


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_kills_at_random_moments_lose_no_finished_save(s3_endpoint):
    result = run_python("-m", "tests.runs.crash_jobs", "s3", s3_endpoint, 6, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["kills"] == 6

"""What reads `checkpoint-N` finds one under `attach`, and a run may lie in a bucket."""

import shutil
import signal
from concurrent.futures import Future
from pathlib import Path

import transformers
from transformers import AutoModelForCausalLM, TrainerCallback

from loadstone import Run, convert
from tests.interop.trainers.jobs import (
    ONLY_OUR_WARNINGS,
    assert_same_weights,
    hf_trainer,
    lightning_job,
    train,
)
from tests.io.stores import no_cloud, s3, s3_endpoint  # noqa: F401

pytestmark = ONLY_OUR_WARNINGS


class Upload(TrainerCallback):
    def __init__(self, target):
        self.target = target

    def on_save(self, args, state, control, **_):
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(Path(args.output_dir, name), self.target / name)


def assert_loads_as(folder, model):
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same_weights(loaded, model)


def test_what_a_callback_uploads_loads_and_resumes(tmp_path):
    uploading = hf_trainer(tmp_path / "out", given={"callbacks": [Upload(tmp_path / "cloud")]})
    train(uploading, Run.start(tmp_path / "run", background=True, keep_last=1))
    assert_loads_as(tmp_path / "cloud/checkpoint-10", uploading.model)
    assert not list(tmp_path.glob("out/*"))
    shutil.rmtree(tmp_path / "run")
    resumed = hf_trainer(tmp_path / "out")
    train(resumed, run := Run.start(tmp_path / "next"), str(tmp_path / "cloud/checkpoint-6"))
    assert run.steps == [8, 10]
    assert_same_weights(resumed.model, uploading.model)


def test_a_run_begins_at_a_checkpoint_of_the_plain_trainer(tmp_path):
    plain = train(hf_trainer(tmp_path / "plain"))
    resumed = train(
        hf_trainer(tmp_path / "out"), Run.start(tmp_path / "run"), str(tmp_path / "plain/checkpoint-6")
    )
    assert_same_weights(resumed.model, plain.model)


def test_true_finds_the_newest_checkpoint_of_the_plain_trainer(tmp_path):
    train(hf_trainer(tmp_path / "out", 7))
    train(hf_trainer(tmp_path / "out"), run := Run.start(tmp_path / "run"), True)
    assert run.steps == [8, 10]


def test_mlflow_logs_each_checkpoint(tmp_path, monkeypatch):
    settings = {"HF_MLFLOW_LOG_ARTIFACTS": "1", "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    settings |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    # It would start another interpreter to find out what the model imports.
    monkeypatch.setattr("mlflow.models.infer_pip_requirements", lambda *_, **__: [])
    trainer = train(
        hf_trainer(tmp_path / "out", max_steps=2, report_to=["mlflow"]), Run.start(tmp_path / "run")
    )
    (logged,) = tmp_path.glob("mlruns/**/checkpoint-2/config.json")
    assert_loads_as(logged.parent, trainer.model)


def test_wandb_logs_each_checkpoint(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "LOG_MODEL": "checkpoint", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    settings |= dict.fromkeys(("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    logged = []
    # The machine's statistics and metadata are of no use here.
    wandb.init(
        settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    )
    try:
        log = wandb.log_artifact
        monkeypatch.setattr(
            wandb,
            "log_artifact",
            lambda each, **more: logged.append(set(each.manifest.entries)) or log(each, **more),
        )
        train(hf_trainer(tmp_path / "out", max_steps=4, report_to=["wandb"]), Run.start(tmp_path / "run"))
    finally:
        wandb.finish()
        wandb.teardown()
    assert len(logged) == 2 and all(names > {"config.json", "model.safetensors"} for names in logged)


def test_each_save_is_pushed_to_the_hub(tmp_path, monkeypatch):
    def upload_folder(self, *, folder_path, path_in_repo="", **_):
        if path_in_repo:
            shutil.copytree(folder_path, tmp_path / "hub" / path_in_repo)
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload_folder)
    monkeypatch.setattr(
        transformers.Trainer, "init_hf_repo", lambda self: vars(self).update(push_in_progress=None)
    )
    trainer = hf_trainer(tmp_path / "out", max_steps=4, push_to_hub=True, hub_strategy="all_checkpoints")
    train(trainer, Run.start(tmp_path / "run"))
    assert sorted(path.name for path in tmp_path.glob("hub/*")) == ["checkpoint-2", "checkpoint-4"]
    assert_loads_as(tmp_path / "hub/checkpoint-4", trainer.model)


def test_a_run_in_a_bucket(tmp_path, s3):  # noqa: F811
    def start(name):
        return Run.start(s3.uri(name), storage_options=s3.options, keep_last=1, stop_on=[signal.SIGTERM])

    options = {"max_steps": 6, "load_best_model_at_end": True, "greater_is_better": True}
    for at in (3, None):
        given = {"callbacks": [Upload(tmp_path / "cloud")]}
        trainer = train(hf_trainer(tmp_path / "out", at, "signal", given=given, **options), start("hf"))
        module = lightning_job(start("lightning"), at, "signal", max_epochs=1)
    assert_same_weights(trainer.model, train(hf_trainer(tmp_path / "plain", **options)).model)
    assert_same_weights(module, lightning_job(max_epochs=1))
    convert(s3.uri("hf"), tmp_path / "export", storage_options=s3.options)
    assert_loads_as(tmp_path / "export", trainer.model)

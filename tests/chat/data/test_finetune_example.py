"""The fine-tuning examples, in a small form, on the real model and the real Fashion-MNIST."""

import importlib
from pathlib import Path

import loadstone
from tests.support import ROOT, need

FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_the_loss_falls_across_a_resume_and_in_the_trainer(tmp_path, monkeypatch, capsys):
    need(FASHION.exists(), "Debian's dataset-fashion-mnist")
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("finetune_smolvlm")

    def options(*more):
        small = ["--samples", 6, "--test-samples", 1, "--batch-size", 1, "--steps", 3]
        return example.parse_arguments(
            map(str, ["--folder", tmp_path, "--data-root", FASHION, *small, *more])
        )

    example.main(options("--stop-at", 1))
    capsys.readouterr()
    example.main(options())
    assert capsys.readouterr().out.startswith("step 2: loss")
    run = loadstone.Run.open(tmp_path / "run")
    assert len(run.history("train")["loss"]) == 3
    before, after = run.history("validation")["loss"]
    assert after < 0.8 * before
    assert importlib.import_module("finetune_smolvlm_trainer").main(options()) < 0.8 * before

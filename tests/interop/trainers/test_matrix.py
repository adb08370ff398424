"""Train, stop, resume, export and serve, for every trainer and setup. `matrix.py` has the jobs."""

import sys

import peft
import pytest
import torch

from loadstone import Run, convert
from loadstone.errors import UsageError
from tests.interop.trainers import matrix
from tests.interop.trainers.jobs import ONLY_OUR_WARNINGS, hf_trainer, train
from tests.support import ROOT, run_python

pytestmark = ONLY_OUR_WARNINGS


def cells(setups):
    return pytest.mark.parametrize(
        ("name", "setup"), [(name, setup) for setup in setups for name in matrix.trainers_for(setup)]
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return matrix.write_base(tmp_path_factory.mktemp("matrix") / "base")


@cells(matrix.ALONE)
def test_one_process(tmp_path, base, name, setup):
    with torch.compiler.set_stance("force_eager"):  # torchao's optimizer would call a C++ compiler
        matrix.check_cell(name, setup, base, tmp_path)
    matrix.check_export(name, setup, base, tmp_path)


@pytest.mark.parametrize("name", ["Trainer", "Lightning"])
def test_a_frozen_base_is_stored_once(tmp_path, name):
    base = matrix.write_base(tmp_path / "base", vocab_size=8000)
    run = Run.start(tmp_path / "run")
    matrix.TRAINERS[name](base, "lora", run, None, every_n_steps=2)
    stored = sum(path.stat().st_size for path in tmp_path.glob("run/**/*") if path.is_file())
    assert len(run.steps) >= 3 and stored < 1.2 * (base / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], modules_to_save=["lm_head"]),
        peft.VeraConfig(r=2, target_modules=["q_proj"]),
        peft.LoHaConfig(r=2, target_modules=["q_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_adapters_of_other_methods_export(tmp_path, base, config):
    model = peft.get_peft_model(matrix.load_base(base, "plain"), config)
    train(hf_trainer(tmp_path / "out", given={"model": model}, max_steps=2), Run.start(tmp_path / "run"))
    convert(tmp_path / "run", tmp_path / "export")
    served = peft.PeftModel.from_pretrained(matrix.load_base(base, "plain"), tmp_path / "export")
    torch.testing.assert_close(matrix.logits_of(served), matrix.logits_of(model))
    with pytest.raises(UsageError, match="not LoRA"):
        convert(tmp_path / "run", tmp_path / "merged", base=base)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and DeepSpeed needs Linux")
def test_two_ranks(tmp_path):
    """One test, so that one process pays for the imports however the tests are spread."""
    result = run_python("-m", matrix.__name__, tmp_path, cwd=ROOT)
    assert result.returncode == 0, f"{result.stdout[-1000:]}\n{result.stderr[-6000:]}"
    for setup in matrix.ON_RANKS:
        for name in matrix.trainers_for(setup):
            matrix.check_export(name, setup, tmp_path / "base", tmp_path / f"{name}-{setup}")
    for path in (each for each in tmp_path.glob("*-zero*/run/**/*") if each.is_file()):
        assert (
            not path.read_bytes().startswith((b"PK\3\4", b"\x80\2", b"\x80\4"))
            or path.suffix == ".safetensors"
        )

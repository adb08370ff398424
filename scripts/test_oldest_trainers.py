"""Run a small part of the tests on the oldest transformers and TRL that work, over the installed torch."""

import os
import subprocess
import sys
import tempfile

from scripts.test import ROOT

OLDEST = ("transformers==5.20.2", "trl==1.12.0")
TESTS = {
    "chat/families/test_packing.py::test_each_listed_language_model_keeps_packed_samples_apart": (
        "llama",
        "qwen3_moe",
        "gemma2",
    ),
    "chat/families/test_models.py::test_packed_logits_equal_unpacked_ones": (
        "qwen3-vl",
        "glm4v_moe",
        "smolvlm",
    ),
    "interop/test_trl.py::test_the_first_supervised_loss_is_trls": ("qwen3-vl",),
    "interop/test_trl.py::test_the_first_preference_loss_is_trls": ("qwen3-vl",),
    "interop/test_trl.py::test_the_first_grpo_step_is_trls_and_rewards_see_the_reference": ("qwen3-vl",),
    "interop/test_trl.py::test_a_stream_trains_and_evaluates_as_its_dataset_does": ("True",),
    "interop/trainers/test_transformers.py::test_it_resumes_exactly": ("usual",),
    "interop/trainers/test_matrix.py::test_one_process": ("TRL-lora",),
}


def main():
    chosen = [f"tests/{test}[{case}]" for test, cases in TESTS.items() for case in cases]
    with tempfile.TemporaryDirectory(prefix="loadstone-oldest-") as folder:
        install = ["pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder, *OLDEST]
        subprocess.run([sys.executable, "-m", *install], check=True)
        paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "LOADSTONE_OLDEST_TRAINERS": "1"}
        command = [sys.executable, "-m", "pytest", "-q", *chosen, *sys.argv[1:]]
        sys.exit(subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode)


if __name__ == "__main__":
    main()

from pathlib import Path

from loadstone import Run
from tests.support import ROOT, need, run_python

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def test_the_example_trains_stops_resumes_and_reports(tmp_path):
    need(DEBIAN.is_dir(), "Debian's dataset-fashion-mnist")
    example = [ROOT / "examples/train_fashion_mnist.py", "--data", DEBIAN, "--samples", 1280, "--epochs", 3]
    stopped = run_python(*example, "--stop-at", 14, cwd=tmp_path)
    assert "Stopped at step 14" in stopped.stderr, stopped.stderr
    resumed = run_python(*example, cwd=tmp_path)
    assert resumed.returncode == 0 and "starting at step 10 of 30" in resumed.stdout, resumed.stderr
    run = Run.open(tmp_path / "runs/fashion")
    assert run.history("train").steps("loss") == list(range(1, 31))
    assert run.predictions("validation").accuracy > 0.6
    assert "Ankle boot" in (tmp_path / "runs/report.html").read_text(encoding="utf-8")

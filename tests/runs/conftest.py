import gc
import sys
import warnings
from types import SimpleNamespace

import pytest

from loadstone.cli.main import main
from tests.io.stores import no_cloud, s3, s3_endpoint, slow_s3  # noqa: F401


@pytest.fixture
def cli(capsys, monkeypatch):
    """The command line in this process, which is far quicker than in a new one."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["loadstone", *map(str, words)])
        monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
        monkeypatch.setattr(gc, "freeze", lambda: None)
        capsys.readouterr()
        try:
            with warnings.catch_warnings(action="default"):
                code = main()
        except SystemExit as ending:
            code = ending.code
        out, err = capsys.readouterr()
        return SimpleNamespace(returncode=code or 0, stdout=out, stderr=err)

    return call

"""What a scan finds in the files beside the weights."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

import loadstone
from tests.checkpoints.helpers import write_files
from tests.support import run_cli, shared

WEIGHTS = safetensors.numpy.save({"w": np.ones(2)})
ESCAPE = "{{ cycler.__init__.__globals__ }}"


def scan(folder, files, **options):
    return loadstone.scan(write_files(folder, {"model.safetensors": WEIGHTS} | files), **options)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": ESCAPE},
        {"chat_template.jinja": ESCAPE.encode("utf-16")},
        {"additional_chat_templates/tools.jinja": f"Hello\r\n{ESCAPE}"},
        {"tokenizer_config.json": json.dumps({"chat_template": ESCAPE, "padding": "x" * 2**20})},
        {"chat_template.json": json.dumps({"chat_template": ESCAPE})},
        {"tokenizer_config.json": json.dumps({"chat_template": [{"name": "default", "template": ESCAPE}]})},
        {"processor_config.json": json.dumps({"tokenizer": {"chat_template": {"rag": ESCAPE}}})},
        {"train.yaml": f"chat_template_jinja: |\n  {ESCAPE}\n"},
        {"model.safetensors": safetensors.numpy.save({"w": np.ones(2)}, {"chat_template": ESCAPE})},
        {"args.pkl": pickle.dumps({"tokenizer": {"chat_template": ESCAPE}})},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_template_is_judged_wherever_it_is_kept(files, tmp_path):
    assert scan(tmp_path, files).verdict == "dangerous"


@pytest.mark.parametrize(
    ("template", "verdict"),
    [
        ("{{ messages['__class__'] }}", "dangerous"),
        (r"{{ messages['\x5f\137class\u005f_'] }}", "dangerous"),
        ("{{ messages['__cla' ~ 'ss__'] }}", "dangerous"),
        ("{% set x = messages | attr(name) %}", "dangerous"),
        ("{{ messages | map(attribute='0.__class__') }}", "dangerous"),
        ("{{ 'a {0.__class__}'.format(messages) }}", "dangerous"),
        ("{{ lipsum[name] }}", "dangerous"),
        ("{{ {'a': {'b': '}}'}} and messages . __class__ }}", "dangerous"),
        ("{# {{ ' #}{% raw %}{{ ' {% endraw %}{{ messages.__class__ }}", "dangerous"),
        ("Write self.__init__ first. {{ 'Use if __name__ == x' ~ message[key] ~ '__END__' }}", "data"),
        ("{% for m in messages %}{{ m.system ~ m._id ~ m | attr('role') }}{% endfor %}", "data"),
    ],
)
def test_what_a_template_reaches(template, verdict, tmp_path):
    assert scan(tmp_path, {"chat_template.jinja": template}).verdict == verdict
    assert loadstone.scan(tmp_path / "chat_template.jinja").verdict == verdict


def test_real_templates_pass():
    assert not [
        found for found in loadstone.scan(shared("data/models")).findings if "template" in found.reason
    ]


def test_python_files_are_custom_until_they_are_trusted(tmp_path):
    config = json.dumps({"auto_map": {"AutoModel": "modeling_x.Model"}})
    files = {"config.json": config, "modeling_x.py": "x = 1", "custom_generate/generate.py": "[x] = [1]"}
    report = scan(tmp_path, files | {"__init__.py": ""}, trust=["modeling_x.Model"])
    assert (report.verdict, [finding.name for finding in report.findings]) == ("custom", ["generate.py"])
    for name in ("generate.py", "custom_generate.generate"):
        assert loadstone.scan(tmp_path, trust=["modeling_x.Model", name]).verdict == "data"


def test_what_is_excluded_is_listed(tmp_path):
    files = {"onnx/model.onnx": b"\x08\x08", "onnx/more/b.onnx": b"\x08\x08", "tf_model.h5": b"\x89HDF"}
    assert scan(tmp_path, files, exclude="*.onnx").verdict == "unreadable"
    for pattern in ("onnx", "onnx/", "onnx/*", "*.onnx"):
        report = loadstone.scan(tmp_path, exclude=[pattern, "tf_model.h5"])
        assert (report.verdict, str(tmp_path / "tf_model.h5") in report.excluded) == ("data", True)
    assert loadstone.scan(tmp_path, exclude="*").verdict == "unreadable"
    done = run_cli("scan", ".", "--exclude", "onnx/", "--exclude", "*.h5", cwd=tmp_path)
    assert done.returncode == 0
    assert "not read    onnx\nnot read    tf_model.h5\n1 file scanned: 1 data; 2 excluded" in done.stdout

import functools
import pickle
import struct

import pytest
import torch

import loadstone
from tests.checkpoints.helpers import call, literal, members_of, saved, stream, tarred, torch_tar, zipped

WEIGHTS = saved({"w": torch.ones(2)})
COMMAND = stream(call("os.system", literal("echo hello")))


def test_a_finding_says_how_with_what_and_where():
    content = zipped({"a/data.pkl": stream(b"}Vhook\n", COMMAND[2:-1], b"sVcls\ncpkg\nNet\ns")})
    report = loadstone.scan(content)
    called, mentioned = report.findings
    assert (report.verdict, report.format) == ("dangerous", "torch-zip")
    assert (called.name, called.use, called.arguments) == ("os.system", "called", "'echo hello'")
    assert (called.path, called.where) == ("hook", "data.pkl, byte 37")
    assert (mentioned.name, mentioned.use, mentioned.verdict) == ("pkg.Net", "mentioned", "custom")


def getattr_of(owner, name):
    return call("builtins.getattr", owner, literal(name))


@pytest.mark.parametrize(
    "opcodes",
    [
        *(call(name, literal("x")) for name in ("posix.system", "nt.system", "__builtin__.eval", "io.open")),
        *(call(name) for name in ("subprocess.Popen", "runpy._run_code", "socket.create_connection")),
        *(call(name) for name in ("torch.hub.load", "pandas.read_csv", "pickle.loads", "numpy.memmap")),
        call("functools.partial", b"cos\nsystem\n"),
        call("collections.defaultdict", b"cbuiltins\nbreakpoint\n"),
        call("operator.attrgetter", literal("forward.__globals__")),
        call("operator.methodcaller", literal("write_text")),
        getattr_of(b"cpkg\nNet\n", "__subclasses__"),
        getattr_of(call("pathlib.PosixPath", literal("x")), "touch") + b")R",
        getattr_of(getattr_of(b"cpkg\nNet\n", "a"), "b") + b")R",
        literal("torch") + literal("serialization.os.getcwd") + b"\x93",
        call("pkg.name") + literal("x") + b"\x93",
        b"ccollections\nOrderedDict\n" + literal((None, {"x": 1})) + b"b",
    ],
)
def test_dangerous(opcodes):
    assert loadstone.scan(stream(opcodes)).verdict == "dangerous"


def test_neither_trust_nor_a_rename_hides_danger():
    assert loadstone.scan(COMMAND, trust=["os.system"]).verdict == "dangerous"
    assert loadstone.scan(COMMAND, rename={"os.system": "pkg.fine"}).verdict == "dangerous"


def test_ordinary_models_are_not_dangerous():
    layer = torch.nn.Linear(1, 1)
    layer.hooks = [layer.forward, layer.eval, functools.partial(torch.nn.LayerNorm, eps=0.1)]
    assert loadstone.scan(saved(layer)).verdict == "custom"
    trust = ["torch.nn", "builtins.getattr", functools.partial]
    assert loadstone.scan(saved(layer), trust=trust).verdict == "data"
    for name in ("code.models.Net", "test.Net", "pkg.os.Net", "os.stat_result"):
        assert loadstone.scan(stream(call(name))).verdict == "custom"


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_anything_unread_is_never_data():
    members = members_of(WEIGHTS)
    assert loadstone.scan(zipped(members | {"archive/.new_record": b"2"})).verdict == "data"
    for content in (
        pickle.dumps({"inner": WEIGHTS}),
        pickle.dumps([pickle.dumps(list(range(20)))], 2),
        pickle.dumps(1) + b"more",
        pickle.dumps(1) + WEIGHTS,
        zipped(members | {"archive/notes.txt": b"hello"}),
        zipped(members | {"archive/.new_record": b"cpkg\nf\n."}),
        zipped(members | {"archive/data.pkl": members["archive/data.pkl"] + b"N."}),
        zipped(members | {"archive/constants.pkl": b").", "archive/code/a.py": b"x"}),
        zipped([*members.items(), ("archive/version", b"3")]),
        zipped([*members.items(), ("archive/DATA.pkl", b"N.")]),
        zipped([*members.items(), ("archive/data/0", bytes(8))]),
    ):
        assert loadstone.scan(content).verdict in ("custom", "unreadable")
    for order in (1, -1):
        twice = [("a/data.pkl", b"N."), ("a/data.pkl", COMMAND)][::order]
        assert loadstone.scan(zipped(twice)).verdict == "dangerous"


def test_a_file_that_is_both_a_tar_checkpoint_and_a_pickle():
    name = "cos\nsystem\n(Vecho hello\ntR."
    content = tarred({name: b""})[:512] + torch_tar(b"N.")
    assert loadstone.load(content) is None
    assert loadstone.scan(content).verdict == "dangerous"


def test_a_value_that_crosses_its_frame_is_refused():
    content = b"\x80\x04\x95" + struct.pack("<Q", 3) + b"\x8c\x05hello."
    assert "frame" in loadstone.scan(content).findings[0].reason


def test_a_folder_is_judged_by_content_and_goes_on_past_bad_files(tmp_path):
    (tmp_path / "a.pt").write_bytes(WEIGHTS[:100])
    (tmp_path / "b.pt").write_bytes(WEIGHTS)
    (tmp_path / "README.md").write_text("config\nis here\n")
    assert loadstone.scan(tmp_path).verdict == "unreadable"
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "x.index.json").write_bytes(b"cos\nsystem\n(Vecho hello\ntR.")
    report = loadstone.scan(tmp_path)
    assert report.verdict == "dangerous"
    assert [finding.file for finding in report.findings] == [
        str(tmp_path / n) for n in ("a.pt", "x.index.json")
    ]


def test_the_bookkeeping_of_a_download_is_not_a_checkpoint(tmp_path):
    (tmp_path / "model.pt").write_bytes(WEIGHTS)
    (tmp_path / "model.pt.lock").touch()
    (tmp_path / "model.pt.metadata").write_text("0123abcd\n4567\n")
    (tmp_path / ".no_exist" / "0123abcd").mkdir(parents=True)
    (tmp_path / ".no_exist" / "0123abcd" / "model.safetensors").touch()
    assert loadstone.scan(tmp_path).verdict == "data"
    (tmp_path / "other.PTH.tar").touch()
    assert loadstone.scan(tmp_path).verdict == "unreadable"

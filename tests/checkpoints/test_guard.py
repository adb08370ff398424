import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import loadstone
from loadstone.errors import FormatError, UntrustedError
from tests.checkpoints.helpers import assert_same, saved
from tests.checkpoints.test_tensors import on_gpu

ORIGINAL = torch.load
WEIGHTS = {"w": torch.arange(3.0)}


class Custom:
    pass


def load_custom():
    return torch.load(io.BytesIO(saved(Custom())), weights_only=False)


@pytest.fixture(autouse=True)
def restored():
    yield
    assert torch.load is torch.serialization.load is ORIGINAL


def test_it_is_strict_whatever_the_caller_passes():
    with pytest.raises(UntrustedError, match="Custom"), loadstone.guard():
        load_custom()
    with pytest.raises(UntrustedError), loadstone.guard():
        torch.serialization.load(io.BytesIO(saved(Custom())), None, pickle, weights_only=False)
    with pytest.raises(FormatError), loadstone.guard():
        torch.load(io.BytesIO(b""))
    with loadstone.guard(strict=False):
        assert type(load_custom()) is loadstone.Stub
        assert (
            type(loadstone.guard.unsafe_torch_load(io.BytesIO(saved(Custom())), weights_only=False)) is Custom
        )


def test_paths_files_and_mmap(tmp_path):
    state = torch.nn.BatchNorm1d(2).state_dict()
    torch.save(state, tmp_path / "m.pt")
    with loadstone.guard(), (tmp_path / "m.pt").open("rb") as file:
        for found in (torch.load(file), torch.load(f=str(tmp_path / "m.pt"), mmap=True, encoding="latin1")):
            assert_same(found, state)
            assert found._metadata == state._metadata


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        (None, "cpu"),
        ("cpu", "cpu"),
        (torch.device("meta"), "meta"),
        ({"cuda:7": "meta"}, "meta"),
        ({"cuda:0": "meta"}, "cpu"),
        (lambda storage, location: storage, "cpu"),
        (lambda storage, location: None, "cpu"),
        (lambda storage, location: torch.UntypedStorage(storage.nbytes(), device="meta"), "meta"),
    ],
)
def test_map_location(map_location, device):
    with loadstone.guard():
        found = torch.load(io.BytesIO(on_gpu(WEIGHTS)), map_location=map_location)["w"]
    assert (found.device.type, found.shape) == (device, (3,))


def test_plain_pickle_of_tensors_still_works_inside():
    with loadstone.guard():
        assert_same(pickle.loads(pickle.dumps(WEIGHTS)), WEIGHTS)


def test_guards_nest():
    with loadstone.guard(trust=[Custom]):
        with loadstone.guard(), pytest.raises(UntrustedError):
            load_custom()
        assert type(load_custom()) is Custom


def test_each_thread_has_its_own_trust():
    inside = threading.Barrier(2)

    def work(trust):
        with loadstone.guard(trust=trust, strict=False):
            inside.wait(30)
            found = load_custom()
            inside.wait(30)
        return type(found)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [[Custom], []])) == [Custom, loadstone.Stub]


def test_a_librarys_own_threads_are_guarded():
    with loadstone.guard(), ThreadPoolExecutor(1) as pool, pytest.raises(UntrustedError):
        pool.submit(load_custom).result()


def test_install_and_uninstall():
    guard = loadstone.guard().install().install()
    try:
        with loadstone.guard(trust=[Custom]), ThreadPoolExecutor(1) as pool:
            assert type(load_custom()) is Custom
            assert isinstance(pool.submit(load_custom).exception(), UntrustedError)
        with pytest.raises(UntrustedError):
            load_custom()
    finally:
        guard.uninstall()
    assert type(load_custom()) is Custom

"""Files that look like bombs and are not, and what they may cost to read."""

import contextlib
import gzip
import importlib
import io
import pkgutil
import textwrap
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from isal import igzip
from safetensors.numpy import save

import loadstone
from loadstone import Limits, checkpoints, limits
from loadstone.errors import FormatError, LimitError, ReplacedError, UsageError, lines
from tests.checkpoints.helpers import members_of, saved, zipped
from tests.support import run_python


def npz(write=np.savez, **arrays):
    write(file := io.BytesIO(), **arrays)
    return file.getvalue()


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_compressed_mask_opens():
    content = npz(np.savez_compressed, mask=np.zeros((512,) * 3, "i4"))
    assert len(content) < 600_000
    with loadstone.open(content) as checkpoint:
        assert not checkpoint.tensors["mask"][-1].numpy().any()


def test_only_arrays_get_the_generous_limit(monkeypatch):
    # A module that was first imported under the patch would keep its value for later tests.
    for module in pkgutil.walk_packages(checkpoints.__path__, "loadstone.checkpoints."):
        importlib.import_module(module.name)
    monkeypatch.setattr(limits, "MIB", 1024)  # which scales the defaults down: 256 KiB, and 2 MiB more
    zeros = np.zeros(2_000_000, "u1")
    np.save(array := io.BytesIO(), zeros)
    for content in (array.getvalue(), saved(torch.from_numpy(zeros)), save({"a": zeros})):
        assert loadstone.scan(gzip.compress(content)).verdict == "data"
    padded = members_of(saved(torch.ones(1)))
    padded["archive/data.pkl"] += zeros.tobytes()
    bombs = [
        gzip.compress(zeros),
        zipped(padded, zipfile.ZIP_DEFLATED),
        npz(np.savez_compressed, text=zeros.view("S1")),
        npz(np.savez_compressed, mask=np.zeros(8_000_000, "u1")),
    ]
    for content in bombs:
        with pytest.raises(LimitError, match="max_decompressed_bytes"):
            loadstone.open(content)


def test_an_expanded_tensor_loads_as_a_view_and_is_never_expanded():
    wide = torch.ones(1, 1, 1, 4096).expand(8, 16, 4096, 4096)
    content = saved({"mask": wide})
    assert loadstone.load(content, framework="torch")["mask"].stride() == wide.stride()
    with loadstone.open(content) as checkpoint:
        assert checkpoint.state_dict()["mask"].shape == wide.shape
        mask = checkpoint.tensors["mask"]
        assert mask[7, 15, 4095].numpy().sum() == 4096
        for expand in (mask.numpy, mask.torch):
            with pytest.raises(LimitError, match="max_tensor_bytes"):
                expand()
    indices = torch.zeros(1, 1, dtype=torch.int64).expand(1, 2**40)
    sparse = torch.sparse_coo_tensor(indices, torch.ones(1).expand(2**40), (3,), check_invariants=False)
    for value in (torch.ones(1, dtype=torch.complex64).expand(2**40).conj(), sparse):
        with pytest.raises(LimitError, match="max_tensor_bytes"):
            loadstone.load(saved(value))


def test_a_phones_largest_photo_is_within_the_limit():
    assert Limits().max_image_pixels >= 16320 * 12240


def test_a_deflated_array_is_unpacked_into_its_place():
    values = np.random.default_rng(0).random(4_000_000, np.float32)
    content = npz(np.savez_compressed, a=values)
    assert peak_of(lambda: loadstone.load(content)) < values.nbytes + 8_000_000
    assert np.array_equal(loadstone.load(content)["a"], values)


def test_deflated_storages_read_right_in_any_order():
    values = {str(key): torch.arange(400_000) + key for key in range(10)}
    members = members_of(saved(values))
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    random = np.random.default_rng(0)
    with loadstone.open(file.getvalue()) as checkpoint:
        for key, start in zip(random.integers(10, size=60), random.integers(399_000, size=60), strict=True):
            part = slice(start, start + 150_000)
            assert torch.equal(checkpoint.tensors[str(key)][part].torch(), values[str(key)][part])


def test_no_flipped_bit_in_a_directory_drops_or_renames_an_array():
    a = np.arange(4)
    content = npz(a=a, b=a)
    for bit in range(8 * content.index(b"PK\x01\x02"), 8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(loadstone.LoadstoneError):
            found = {key: array.tolist() for key, array in loadstone.load(damaged).items()}
            assert found == {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}
    with pytest.raises(FormatError, match=r"header of b\.npx does not match"):
        loadstone.load(b"b.npx".join(content.rsplit(b"b.npy", 1)))


def test_a_name_cannot_break_an_errors_line():
    damaged = zipped({"k\nAll good.npy": b"no array"})
    with pytest.raises(FormatError, match=r"k\\nAll good") as caught:
        loadstone.load(damaged)
    assert "\n" not in str(caught.value)
    assert str(FormatError(lines("a\nb", caught.value))) == f"a\\nb\n{caught.value}"


class Counting(io.RawIOBase):
    def __init__(self, content):
        self.inner, self.count = io.BytesIO(content), 0

    def seekable(self):
        return True

    def seek(self, *where):
        return self.inner.seek(*where)

    def readinto(self, target):
        self.count += (count := self.inner.readinto(target))
        return count


def test_a_seekable_wrapper_is_read_only_where_it_is_needed():
    values = {str(key): torch.randn(100_000) for key in range(40)}
    content = saved(values)
    with loadstone.open(wrapper := Counting(content)) as checkpoint:
        assert wrapper.count < 200_000
        assert torch.equal(checkpoint.tensors["7"].torch(), values["7"]) and wrapper.count < 700_000
    with zipfile.ZipFile(io.BytesIO(zipped({"model.pt": content}))).open("model.pt") as member:
        checkpoint = loadstone.open(member)
    with pytest.raises(UsageError, match="Keep the file open"):
        checkpoint.tensors["7"].numpy()
    # Each step back makes a decompressor start again.
    under = Counting(igzip.compress(content, 0))
    with gzip.GzipFile(fileobj=under) as unpacked, loadstone.open(unpacked) as checkpoint:
        assert all(torch.equal(checkpoint.tensors[key].torch(), values[key]) for key in reversed(values))
    assert under.count < 16 * len(under.inner.getvalue())


@pytest.fixture
def shards(tmp_path):
    weights = {f"w{key}": np.full(4, key, np.float32) for key in range(300)}
    loadstone.convert(save(weights), tmp_path, max_shard_size=16)
    return tmp_path


def test_hundreds_of_shards_take_few_descriptors(shards):
    script = """
        import resource, sys
        import loadstone
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for mmap in (False, True):
            weights = loadstone.load(sys.argv[1], mmap=mmap)
            assert [weights[f"w{key}"][0] for key in range(300)] == list(range(300))
    """
    result = run_python("-c", textwrap.dedent(script), shards)
    assert result.returncode == 0, result.stderr[-2000:]


def test_a_shard_that_is_replaced_while_it_is_not_held_is_noticed(shards):
    with loadstone.open(shards) as checkpoint:
        (shards / "other").write_bytes((shards / "model-00002-of-00300.safetensors").read_bytes())
        (shards / "other").replace(shards / "model-00001-of-00300.safetensors")
        with pytest.raises(ReplacedError, match="while it was read"):
            checkpoint.state_dict()

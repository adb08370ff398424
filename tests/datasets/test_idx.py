import gzip
import io
import lzma
import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from loadstone import Limits, LoadstoneError, read_idx, write_idx
from loadstone.datasets.idx import IdxInfo, describe_idx
from loadstone.errors import FormatError, LimitError, MissingFileError, UsageError
from tests.datasets.files import TYPE_CODES, idx_bytes, put

PACKERS = {None: bytes, "gzip": gzip.compress, "xz": lambda raw: lzma.compress(raw, preset=0)}
GOOD = idx_bytes(np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8))
any_array = arrays.arrays(
    st.sampled_from(list(TYPE_CODES)), arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4)
)
bound = st.none() | st.integers(-6, 6)


@given(any_array, st.sampled_from(list(PACKERS)), bound, bound)
def test_any_array_and_any_rows_are_read(array, compression, start, stop):
    content = PACKERS[compression](idx_bytes(array))
    assert describe_idx(content) == IdxInfo(array.shape, array.dtype.name, compression)
    cases = [(read_idx(content), array)]
    if array.ndim:
        cases.append((read_idx(io.BytesIO(content), start=start, stop=stop), array[start:stop]))
    for read, expected in cases:
        assert (read.shape, read.dtype, read.tobytes()) == (
            expected.shape,
            expected.dtype,
            expected.tobytes(),
        )
        assert read.flags.writeable and read.dtype.isnative


@pytest.mark.parametrize("dtype", TYPE_CODES)
@pytest.mark.parametrize(
    ("suffix", "unpack"), [("", bytes), (".GZ", gzip.decompress), (".xz", lzma.decompress)]
)
def test_what_is_written_is_the_format(tmp_path, dtype, suffix, unpack):
    path = tmp_path / f"a{suffix}"
    cube = np.arange(24).astype(dtype).reshape(2, 3, 4)
    for array in (cube, cube.T, cube.astype(cube.dtype.newbyteorder(">")), cube[:0], cube[1, 1, 1, ...]):
        write_idx(path, array)
        assert unpack(path.read_bytes()) == idx_bytes(array)


def test_a_known_file_and_tensors(tmp_path):
    write_idx(tmp_path / "a.gz", torch.tensor([258, -2], dtype=torch.int16), compression=None)
    assert (tmp_path / "a.gz").read_bytes() == bytes.fromhex("00000b01 00000002 0102 fffe")
    assert read_idx(tmp_path / "a.gz", framework="torch").tolist() == [258, -2]


@pytest.mark.parametrize("compression", ["gzip", None])
def test_rows_across_the_pieces_of_a_large_file(tmp_path, compression):
    array = np.arange(900_000, dtype=np.int32).reshape(-1, 9)
    write_idx(tmp_path / "a", array, compression=compression)
    assert np.array_equal(read_idx(tmp_path / "a"), array)
    assert np.array_equal(read_idx(tmp_path / "a", start=29_000, stop=90_001), array[29_000:90_001])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (GOOD[:2], "inside its header"),
        (GOOD[:9], "inside its header"),
        (GOOD[:-1], "cut off.*15,696 bytes in all, and it holds 15,695"),
        (GOOD + b"\0", "too long"),
        (gzip.compress(GOOD[:-1]), "cut off"),
        (gzip.compress(GOOD + b"\0"), "too long"),
        (gzip.compress(GOOD)[:-20], "gzip data is cut off"),
        (gzip.compress(gzip.compress(GOOD)), "compressed twice"),
        (b"\0\0\x0a" + GOOD[3:], "0x0A"),
        (b"\0\0\x08\x03" + struct.pack(">3I", 2**31, 2**10, 2**10), "cut off"),
        (b"\0\0\x08\x04" + struct.pack(">4I", 0, 2**31, 2**31, 2**31), "no array can have"),
        (b"\0\0\x08\x64" + struct.pack(">I", 1) * 100 + b"x", "no array can have"),
        (b"<!DOCTYPE html><title>Moved</title>", "web page"),
        (b"404: Not Found", "server's error"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS"),
        (gzip.compress(GOOD).decode("latin-1").encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"label,pixel0\n", "not an IDX file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(tmp_path, content, cause):
    path = put(tmp_path / "bad-file", content)
    for read in (read_idx, describe_idx, lambda path: read_idx(path, stop=1)):
        with pytest.raises(FormatError, match=f"bad-file.*{cause}"):
            read(path)


@given(st.sampled_from(list(PACKERS)), st.integers(0, 40), st.integers(0, 255))
def test_damage_gives_a_whole_array_or_our_error(compression, at, value):
    content = bytearray(PACKERS[compression](GOOD))
    content[at] = value
    with suppress(LoadstoneError):
        assert read_idx(content).nbytes == len(GOOD) - 16


def test_a_header_past_the_limit_is_refused():
    with pytest.raises(LimitError, match="max_decompressed_bytes"):
        read_idx(gzip.compress(b"\0\0\x08\x02" + struct.pack(">2I", 2**30, 2**10) + bytes(2 << 20)))
    with pytest.raises(LimitError):
        read_idx(gzip.compress(GOOD), limits=Limits(max_decompressed_bytes=1000))


def test_unusable_arguments(tmp_path):
    with pytest.raises(MissingFileError):
        read_idx(tmp_path / "absent")
    with pytest.raises(UsageError, match="whole numbers"):
        read_idx(GOOD, start=0.5)
    with pytest.raises(UsageError, match=r"int64.*astype"):
        write_idx(tmp_path / "a", np.arange(3, dtype=np.int64))
    assert not list(tmp_path.iterdir())

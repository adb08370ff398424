import bz2
import errno
import gzip
import io
import lzma
import os
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.errors import FileError, FormatError, LimitError, UsageError
from loadstone.io.atomic import atomic_file, atomic_folder, synced_file
from loadstone.io.compression import decompress
from loadstone.io.locks import locked
from loadstone.io.sniff import explain_impostor, sniff
from loadstone.io.sources import refuse_overwrite
from loadstone.io.text import read_json

COMPRESSORS = {"gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zlib": zlib.compress}


def unpacked(content, kind, max_bytes=1 << 30):
    return decompress(io.BytesIO(content), kind, name="file", max_bytes=max_bytes)


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_decompression(kind):
    content = os.urandom(1000) * 1500
    packed = COMPRESSORS[kind](content)
    assert sniff(packed) == kind
    assert unpacked(packed + packed + bytes(9), kind) == content * 2
    with pytest.raises(LimitError):
        unpacked(packed, kind, len(content) - 1)
    with pytest.raises(FormatError, match="cut off"):
        unpacked(packed[:-1], kind)
    with pytest.raises(FormatError):
        unpacked(packed[:500] + bytes([packed[500] ^ 1]) + packed[501:], kind)


@given(st.binary(max_size=300))
def test_real_data_is_no_impostor(content):
    assert explain_impostor(gzip.compress(content)) is None


def test_a_failed_write_changes_nothing(tmp_path):
    path = tmp_path / "kept"
    path.write_bytes(b"old")
    with pytest.raises(FileError, match="kept: cannot write") as caught, atomic_file(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.errno == errno.ENOSPC
    with (
        pytest.raises(KeyboardInterrupt),
        atomic_folder(tmp_path / "folder") as folder,
        synced_file(folder / "a"),
    ):
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(mode)
    with atomic_file(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_an_output_never_overwrites_an_input(tmp_path):
    (data := tmp_path / "d.jsonl").write_text("{}")
    (tmp_path / "soft").symlink_to(data)
    (tmp_path / "hard").hardlink_to(data)
    (tmp_path / "other").write_text("{}")
    with data.open("rb") as file:
        for output in (data, tmp_path / "soft", tmp_path / "hard", data.as_uri()):
            for source in (str(data), tmp_path / "soft", file):
                with pytest.raises(UsageError, match="this is the source"):
                    refuse_overwrite(output, [[{}], b"", source])
    for output in ("other", "new"):
        refuse_overwrite(tmp_path / output, [data, tmp_path / "gone"])


def test_a_lock_excludes(tmp_path):
    with locked(tmp_path / "lock"), pytest.raises(FileError), locked(tmp_path / "lock", wait=False):
        pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_as_people_save_it(encoding, tmp_path):
    (tmp_path / "a").write_bytes('\r\n{"é":\r\n1}\r\n'.encode(encoding))
    assert read_json(tmp_path / "a") == {"é": 1}

"""Files inside zips and tars."""

import io
import pickle
import tarfile
import zipfile
from operator import attrgetter

import pytest

from loadstone.errors import FormatError, LimitError, MissingFileError, ReplacedError
from loadstone.io.archives import Member, tar_members
from loadstone.io.locations import Location

FILES = {"a.bmp": b"a" * 900, "v/1.bmp": b"1", "v/2.bmp": b"", "v/deep/3.bmp": b"3", "v2/é.bmp": b"4"}


def packed(kind, files):
    if kind == "zip":
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return buffer.getvalue()
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(f"./{name}")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_members_of_the_version_that_was_first_seen(folder, kind):
    def member(name, top=folder):
        return Member.at(top / f"m.{kind}/{name}")

    (folder / f"m.{kind}").write(packed(kind, FILES))
    assert {name: member(name).read(1000) for name in FILES} == FILES
    assert member("v").is_folder() and member("v").names() == ["1.bmp", "2.bmp"]
    with pytest.raises(MissingFileError, match=r"such as a\.bmp"):
        member("b.bmp").read(1000)
    with pytest.raises(LimitError):
        member("a.bmp").read(899)
    (folder / f"m.{kind}").write(packed(kind, {"b.bmp": bytes(20_000), **FILES}))
    for top in (folder, pickle.loads(pickle.dumps(folder))):
        with pytest.raises(ReplacedError):
            member("a.bmp", top).read(1000)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_member_takes_one_request_however_many_archives_there_are(web, kind):
    for number in range(140):
        (web.root / f"{number}.{kind}").write_bytes(packed(kind, {"a": b"%d" % number}))
    top = Location.of(f"{web.url}/")
    for _ in range(2):
        web.forget()
        assert all(Member.at(top / f"{n}.{kind}/a").read(9) == b"%d" % n for n in range(140))
    assert len(web.requests) == 140


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_headers_are_read_as_tarfile_reads_them(form):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for size, name in enumerate(["a", "é/b", "c" * 100, "d" * 90 + "/" + "e" * 90, "f\udcff"]):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = 300 * size, 1.5 if form == tarfile.PAX_FORMAT else 1
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    content, fields = file.getvalue(), attrgetter("name", "size", "type", "offset", "offset_data")
    with tarfile.open(fileobj=io.BytesIO(content)) as expected:
        assert [*map(fields, tar_members(io.BytesIO(content), "t"))] == [*map(fields, expected)]
        at = expected.getmembers()[2].offset_data - 500
    with pytest.raises(FormatError):
        list(tar_members(io.BytesIO(content[:at] + b"x" + content[at + 1 :]), "t"))


def test_damage_is_an_error(tmp_path):
    (tmp_path / "cut.tar").write_bytes(packed("tar", FILES)[:1536])
    (tmp_path / "bad.zip").write_bytes(packed("zip", {"a.bmp": b"abcdef"}).replace(b"KLJ", b"KLK"))
    for name in ("cut.tar", "bad.zip"):
        with pytest.raises(FormatError, match=name):
            Member.at(Location.of(tmp_path / name / "a.bmp")).read(1000)

"""Shuffled reads of small images from zips and tars, on a disk and on a server that waits 20 ms."""

import io
import random
import tarfile
import zipfile
from functools import partial

import fsspec

from benchmarks.harness import Row, race
from loadstone.io.archives import Member
from loadstone.io.locations import Location
from tests.io.file_server import FileServer

IMAGE = random.Random(0).randbytes(3000)


def write(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for number in range(members):
                archive.writestr(f"{number}.jpg", IMAGE)
        return
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for number in range(members):
            (member := tarfile.TarInfo(f"{number}.jpg")).size = len(IMAGE)
            archive.addfile(member, io.BytesIO(IMAGE))


def read(top, names):
    for name in names:
        Member.at(top / name).read(len(IMAGE))


def shuffled(kind, archives, members, count):
    choose = random.Random(0).randrange
    return [f"{choose(archives)}.{kind}/{choose(members)}.jpg" for _ in range(count)]


def rows(scratch):
    for kind in ("zip", "tar"):
        seconds = []
        for archives, members in ((1, 200), (1, 20_000), (200, 200)):
            (folder := scratch / f"{kind}-{archives}-{members}").mkdir()
            for number in range(archives):
                write(folder / f"{number}.{kind}", members)
            names = shuffled(kind, archives, members, 2000)
            seconds += race(partial(read, Location.of(folder), names), rounds=3)
        yield Row(f"An image in a {kind}", seconds[0] / 2000)
        yield Row("With 100 times the members", seconds[1] / seconds[0], "x", at_most=1.5)
        yield Row("With 200 archives", seconds[2] / seconds[0], "x", at_most=1.5)
        with FileServer(scratch / f"{kind}-1-20000", 0.02) as server:
            names, url = shuffled(kind, 1, 20_000, 20), f"{server.url}/0.{kind}"

            def by_fsspec(kind=kind, url=url, names=names):
                fsspec.filesystem(kind, fo=url).cat([name.partition("/")[2] for name in names])

            def afresh(kind=kind, server=server, names=names):
                (server.root / f"0.{kind}").touch()  # a new version is listed again
                read(Location.of(f"{server.url}/"), names)

            ours, peer = race(afresh, by_fsspec, rounds=1)
            yield Row(
                f"List a {kind} of 20,000 over HTTP, and read 20", ours, "s", "fsspec", peer, floor=20 * 0.02
            )

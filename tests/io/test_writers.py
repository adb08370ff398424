"""Writers take turns and commit in the same way in every store."""

import copy
import pickle
import threading

import pytest

from loadstone.errors import MissingFileError, ReplacedError
from loadstone.io import locks
from loadstone.io.commit import commit, discard, staging, withdraw, writing
from loadstone.io.locks import LockHeld
from loadstone.io.store import ABSENT, ConflictError
from loadstone.io.threads import each

pytestmark = pytest.mark.filterwarnings("ignore:.*waiting for")


def content_of(folder):
    return {name: (folder / name).read() for name in folder.files(recursive=True)}


def test_a_write_can_expect_a_version(folder):
    file = folder / "sub/a"
    first = file.write(b"1", expect=ABSENT)
    assert first == file.stat().version
    file.write(b"22", expect=first)
    for stale in (ABSENT, first):
        with pytest.raises(ConflictError):
            file.write(b"333", expect=stale)
    assert file.read() == b"22" and folder.contents() == ({}, ["sub"])
    file.move(folder / "b")
    assert content_of(folder) == {"b": b"22"}
    folder.remove_tree()
    assert not folder.names()


def test_a_large_file_appears_whole_or_not_at_all(folder):
    content = bytes(range(251)) * 70_000
    with (folder / "a").create() as file:
        file.write(content)
    with pytest.raises(KeyboardInterrupt), (folder / "a").create() as file:
        file.write(content[::-1])
        raise KeyboardInterrupt
    del file
    assert content_of(folder) == {"a": content}


def test_every_copy_reads_the_version_that_was_opened(folder):
    (folder / "a").write(b"old")
    opened = [(folder / "a").pinned(), (folder / "a").pinned(folder.files()["a"])]
    opened += [copy.deepcopy(opened[0]), pickle.loads(pickle.dumps(opened[1]))]
    assert [file.read_range(1, 9) for file in opened] == [b"ld"] * 4
    for change in (lambda: (folder / "a").write(b"newer"), (folder / "a").remove):
        change()
        for file in opened:
            with pytest.raises(ReplacedError):
                file.read_range(1, 9)
    with pytest.raises(MissingFileError):
        (folder / "a").pinned()


def test_of_writers_that_start_together_one_gets_the_turn(folder):
    start, end = threading.Barrier(4), threading.Barrier(4)

    def gets_turn(_):
        start.wait()
        try:
            with writing(folder, "result"):
                end.wait(60)
                return True
        except LockHeld:
            end.wait(60)
            return False

    assert sum(each(gets_turn, range(4))) == 1
    assert not folder.names()


def test_a_stalled_writer_commits_nothing(s3, monkeypatch):
    folder = s3.at()
    with pytest.raises(LockHeld, match="stalled"), writing(folder, "index") as turn:
        (folder / ".index.lock").write(b"another process")
        commit(folder, {"index": b"late"}, marker="index", turn=turn)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    with writing(folder, "index"):  # the other process has died
        pass
    assert not folder.names()


def test_the_old_result_stays_until_the_new_one_is_whole(folder):
    def failing(file):
        file.write(b"half")
        raise KeyboardInterrupt

    old, new = {"a": b"1", "sub/b": b"1", "index": b"1"}, {"a": b"2", "index": b"2"}
    commit(folder, old, marker="index")
    (folder / "notes").write(b"mine")
    for name in new:
        with pytest.raises(KeyboardInterrupt):
            commit(folder, {**new, name: failing}, marker="index", stale=["sub/b"])
        assert content_of(folder) == {**old, "notes": b"mine"}
    commit(folder, new, marker="index", stale=["sub/b"])
    assert content_of(folder) == {**new, "notes": b"mine"}


def test_several_writers_fill_one_folder(folder):
    staged = staging(save := folder / "save")
    each(lambda rank: (staged / rank).write(b"x"), "01")
    assert not (save / "done").is_file()
    commit(save, {"done": b"!"}, marker="done", staged=staged)
    discard(staged, marker="done")
    assert content_of(folder) == {"save/0": b"x", "save/1": b"x", "save/done": b"!"}
    withdraw(save, marker="done")
    assert not folder.names()

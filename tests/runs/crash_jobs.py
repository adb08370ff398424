"""Writers that get killed or run out of space, and the checks on what they leave.

python -m tests.runs.crash_jobs kills FOLDER 200
python -m tests.runs.crash_jobs s3 FOLDER 200     (starts MinIO on loopback, with its data in FOLDER)
python -m tests.runs.crash_jobs full FOLDER       (FOLDER is a small, empty file system)
"""

import errno
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from loadstone import LoadstoneWarning, Run
from loadstone.checkpoints.saves.manifest import saves_in
from loadstone.errors import FileError
from loadstone.io import locks
from loadstone.io.locations import Location
from tests.io.s3_server import S3Server, new_bucket, s3_options

SIZE = 100_000


def score(step):
    return step * 7919 % 101


def state(step):
    return {
        "model": {"w": np.full(SIZE, step, np.int32)},
        "optimizer": {0: (np.full(SIZE, -step, np.int32),)},
        "base": {"never changes": np.arange(SIZE // 10)},
        "teacher": {"seldom changes": np.full(SIZE // 10, step // 3)},
    }


def advance(run, step):
    for _ in range(20):
        run.log("train", step, loss=step)
    run.log_predictions("validation", step, [0] * 5000, [0] * 5000)
    run.log("validation", step, score=score(step))
    run.save(step, **state(step))


def check(path, acknowledged, options=None):
    """The run opens at a whole save, no older than the last acknowledged one, with an exact history."""
    run, found = Run.open(path, storage_options=options), {name: {} for name in state(0)}
    step = run.restore(**found)
    assert acknowledged <= step <= acknowledged + 1, (acknowledged, step)
    assert run.history("train")["loss"] == [done for done in range(step + 1) for _ in range(20)]
    assert run.history("validation")["score"] == [score(done) for done in range(step + 1)]
    assert run.best_step == max(range(step + 1), key=score)
    for kept in run.steps:
        assert run.restore(kept, **found) == kept
        np.testing.assert_equal(found, state(kept))
    return step


def write_until_killed(path, options, pipe, background):
    try:
        run = Run.start(path, storage_options=options, background=background)
        step = run.resume(**{name: {} for name in state(0)})
        while True:
            os.write(pipe, b"%d\n" % step)
            step += 1
            advance(run, step)
            run.wait()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kills(root, count, options=None):
    run = Run.create(root, keep_last=1, keep_best="validation/score", mode="max", storage_options=options)
    advance(run, 0)
    start = time.perf_counter()
    advance(run, 1)
    cycle = time.perf_counter() - start
    run.close()
    chance, seen, folder = random.Random(0), Counter(), Location.of(run.path, options)
    step = check(run.path, 1, options)
    for number in range(count):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            write_until_killed(run.path, options, writing, background=number % 2 == 1)
        os.close(writing)
        with open(reading) as pipe:
            lines = [pipe.readline()]
            time.sleep(chance.uniform(0, 2.5 * cycle))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            acknowledged = int([*lines, *pipe][-1])
        step = check(run.path, acknowledged, options)
        seen["kills"] += 1
        seen["in mid-save"] += bool(saves_in(folder)[1])
        seen["saved but not acknowledged"] += step > acknowledged
    run.restore()
    advance(run, step + 1)
    run.close()
    assert not saves_in(folder)[1] and len((folder / "shared").files(recursive=True)) <= 3
    print(json.dumps({**seen, "last step": check(run.path, step + 1, options)}))


def kills_in_a_bucket(endpoint, count):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    locks.LEASE_SECONDS = 0.3
    warnings.filterwarnings("ignore", ".*waiting for process")
    kills(f"s3://{new_bucket(endpoint)}/runs", count, s3_options(endpoint))


def fill(path, leave):
    with open(path, "wb", buffering=0) as file:
        try:
            for _ in range(4096):  # bounded, in case this is not the small disk that it should be
                file.write(bytes(4096))
        except OSError:
            file.truncate(max(0, file.tell() - leave))
        else:
            sys.exit("The file system is larger than 16 MiB.")


def full(root):
    path = Run.create(root, keep_last=1, keep_best="validation/score", mode="max").path
    advance(Run.open(path), 0)
    step, failures = 0, Counter()
    for leave in (0, 4096, 8192, 20_000, 30_000, 100_000, 450_000, 700_000, 830_000):
        run = Run.open(path)
        run.restore()
        fill(root / "ballast", leave)
        try:
            advance(run, step + 1)
        except FileError as error:
            assert error.errno == errno.ENOSPC and "free space" in str(error)
            failures["log" if "metrics.jsonl" in str(error) else "save"] += 1
        else:
            step += 1
        assert check(path, step) == step
        (root / "ballast").unlink()
        run.restore()
        step += 1
        advance(run, step)
        assert check(path, step) == step and not any((path / "saves").glob("*.partial"))
    print(json.dumps(failures))


if __name__ == "__main__":
    warnings.simplefilter("error", LoadstoneWarning)
    match sys.argv[1:]:
        case ["kills", folder, count]:
            kills(folder, int(count))
        case ["s3", endpoint, count] if endpoint.startswith("http://127.0.0.1:"):
            kills_in_a_bucket(endpoint, int(count))
        case ["s3", folder, count]:
            with S3Server(folder) as server:
                kills_in_a_bucket(server.url, int(count))
        case ["full", folder]:
            full(Path(folder))
        case _:
            sys.exit(__doc__)

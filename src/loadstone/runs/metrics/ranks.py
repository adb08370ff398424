"""The predictions of all ranks and jobs, as one set for each step.

Ranks may have different numbers of batches, and a script may log on rank 0 alone, so logging waits for no
rank. Each later rank has a file of its own, and rank 0's rows name the job whose files they are.
"""

import re
import time
from collections.abc import Iterator

from loadstone.distributed import Ranks
from loadstone.io.locations import Location
from loadstone.io.threads import each
from loadstone.runs.layout import RANK_PREDICTIONS
from loadstone.runs.metrics.history import Column, Series
from loadstone.runs.metrics.journal import Record, parse_line, quoted
from loadstone.runs.metrics.log_file import LogFile, log_file
from loadstone.runs.metrics.scanning import lines_with

_FILE = re.compile(r"(\w+)-rank([0-9]+)\.jsonl")
_STEPS_TO_SEARCH_FOR = 4
PATIENCE_SECONDS = 10.0
"""How long a reader waits for the next call of another rank."""


class RankProgress:
    """Lets a rank that reads what it has just logged wait for the ranks that are still logging it."""

    def __init__(self) -> None:
        self._unread: dict[str, tuple[str, int]] = {}
        """For each split, the counter of its last step, and this rank's calls at that step."""
        self._logged_alone: set[str] = set()

    def count(self, ranks: Ranks, job: str, split: str, step: int) -> None:
        counter = f"{job}/{split}/{step}"
        last, calls = self._unread.get(split, ("", 0))
        self._unread[split] = counter, calls * (last == counter) + 1
        ranks.add_to(counter, 1)

    def wait(self, ranks: Ranks, split: str) -> None:
        if split not in self._unread or ranks.world_size == 1:
            return
        counter, own = self._unread.pop(split)
        seen, since = own, time.monotonic()
        while (total := ranks.add_to(counter, 0)) < own * ranks.world_size:
            if total > seen:
                seen, since = total, time.monotonic()
            may_be_all = total > max(own, (own - 1) * ranks.world_size)  # a shard may have one batch less
            if total <= own and split in self._logged_alone:
                return
            if time.monotonic() - since > (PATIENCE_SECONDS / 10 if may_be_all else PATIENCE_SECONDS):
                self._logged_alone |= {split} if total <= own else set()
                return
            time.sleep(0.01)


class RankLogs:
    def __init__(self, run: Location, run_id: str) -> None:
        self._folder, self._run_id = run / RANK_PREDICTIONS, run_id
        self._files: dict[str, LogFile] = {}

    def _open(self, name: str) -> LogFile:
        self._files[name] = log_file(self._folder / name, self._run_id)
        return self._files[name]

    def append(self, job: str, rank: int, lines: bytes) -> None:
        if not (file := self._files.get(name := f"{job}-rank{rank}.jsonl")):
            if not (self._folder / name).is_file():
                (self._folder / name).write(b"")
            file = self._open(name)
        file.append(lines)
        file.send()  # rank 0 may read them after its next message from this rank

    def sync(self, job: str, rank: int) -> None:
        if file := self._files.get(f"{job}-rank{rank}.jsonl"):
            file.sync()

    def joined(self, series: Series, split: str, *, labels: bool) -> Series:
        if None not in series:
            return series
        by_step = _by_step(series.pop(None).values)
        jobs: dict[str, set[int]] = {}
        for step, rows in by_step.items():
            for job in {str(row["job"]) for row in rows if "job" in row}:
                jobs.setdefault(job, set()).add(step)
        for job, steps in jobs.items():
            shares = list(self._read(job, split, steps, labels))
            for step in steps:
                first = [row.get("hash") for row in by_step[step] if row.get("job") == job]
                # Ranks that all have the same labels have gathered them, or evaluated the whole set.
                if any([row.get("hash") for row in share.get(step, ())] != first for share in shares):
                    by_step[step] += [row for share in shares for row in share.get(step, ())]
        if rows := [row for of_step in by_step.values() for row in of_step if row["count"]]:
            series[None] = Column([row["step"] for row in rows], rows)
        return series

    def _read(self, job: str, split: str, steps: set[int], labels: bool) -> Iterator[dict[int, list[Record]]]:
        found = filter(None, map(_FILE.fullmatch, self._folder.names()))
        names = [match[0] for match in sorted(found, key=lambda match: int(match[2])) if match[1] == job]
        start = b'{"split":%s,"step":' % quoted(split)
        words = [start] if len(steps) > _STEPS_TO_SEARCH_FOR else [start + b"%d," % step for step in steps]
        for file in each(self._open, names):
            records = (parse_line(line, labels=labels) for _, line in lines_with(file.path, *words))
            yield _by_step([record for record in records if record and "count" in record])


def _by_step(rows: list[Record]) -> dict[int, list[Record]]:
    """The step that was logged last comes last. A job's first row for a step replaces those before it."""
    by_step: dict[int, list[Record]] = {}
    for row in rows:
        if row.get("first"):
            by_step.pop(row["step"], None)
        by_step.setdefault(row["step"], []).append(row)
    return by_step

"""Seeded mutations of valid files: `python -m fuzz.mutate COUNT [SEED]`."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.exercise import exercise, set_caps

_TELLING = [
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"\0\0\0\0",
    b"N",
    b"2",
    b"R",
    b"b",
    b"(",
    b"t",
    b"]",
    b"}",
    b"h\x01",
]


def mutated(rng, seeds):
    content = bytearray(rng.choice(seeds))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(content) + 1)
        donor = rng.choice(seeds)
        start = rng.randrange(len(donor))
        piece = rng.choice([rng.randbytes(1), rng.choice(_TELLING), donor[start : start + rng.randrange(30)]])
        content[at : at + rng.choice([len(piece), len(piece), 0, 1, len(content) * (rng.random() < 0.2)])] = (
            piece
        )
    return bytes(content)


def main(count, seed=0):
    # In a process of its own, because torch would not fit under the memory cap.
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "fuzz.seeds", folder], check=True)
        seeds = [path.read_bytes() for path in sorted(Path(folder).iterdir())]
    set_caps()
    rng = random.Random(seed)
    loaded = 0
    for _ in range(count):
        content = mutated(rng, seeds)
        try:
            loaded += exercise(content)
        except BaseException:
            print(f"The input was {content!r}", file=sys.stderr)
            raise
    print(f"{count} inputs, of which {loaded} loaded")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

from loadstone.tensors.frameworks import Array

def paths() -> tuple[str, ...]: ...
def weigh(inputs: int, radius: int, starts: Array, weights: Array, /) -> int: ...
def unfilter(rows: bytes, out: Array, row_bytes: int, step: int, /) -> None: ...
def run(
    path: str,
    image: Array,
    passes: tuple[tuple[object, ...], ...],
    sinks: tuple[tuple[object, ...], ...],
    constants: Array,
    part: int,
    parts: int,
    /,
) -> None: ...

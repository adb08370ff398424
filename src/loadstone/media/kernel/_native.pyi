from loadstone.tensors.frameworks import Array

def paths() -> tuple[str, ...]: ...
def weigh(inputs: int, radius: int, starts: Array, weights: Array, /) -> int: ...
def unfilter(rows: bytes, out: Array, row_bytes: int, step: int, /) -> None: ...
def mel(
    samples: Array,
    window: Array,
    hop: int,
    fft: int,
    starts: Array,
    weights: Array,
    takes_magnitude: bool,
    out: Array,
    /,
) -> None: ...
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

from loadstone.media.kernel.program import Pass
from loadstone.tensors.frameworks import Array

def paths() -> tuple[str, ...]: ...
def run(
    path: str,
    image: Array,
    passes: tuple[Pass, ...],
    sinks: tuple[tuple[object, ...], ...],
    constants: Array,
    part: int,
    parts: int,
    /,
) -> None: ...

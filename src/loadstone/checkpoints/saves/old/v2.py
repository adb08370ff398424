"""Version 2 names the rank that wrote a piece, and not its file."""

from typing import Any

from loadstone.checkpoints.saves.manifest import Index, parse_index


def read_index(name: str, stored: Any) -> Index:
    for tensor in stored.values():
        for piece in tensor["pieces"]:
            piece[0] = f"{name}.rank{piece[0]}.safetensors"
    return parse_index(stored)

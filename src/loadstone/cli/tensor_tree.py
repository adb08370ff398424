"""Tensor paths as an indented tree, with runs of equal layers folded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

_MAX_LEVELS = 24
_NUMBERED = re.compile(r"(.*?)(\d{1,9})", re.DOTALL)


@dataclass
class _Node:
    leaf: tuple[str, str] | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)


def tree_rows(tensors: dict[str, dict[str, Any]], *, fold: bool) -> Iterator[tuple[str, str, str]]:
    """Each line's name, dtype and shape."""
    root = _Node()
    for path, facts in tensors.items():
        node = root
        for part in path.split(".", _MAX_LEVELS):
            node = node.children.get(part) or node.children.setdefault(part, _Node())
        shape = " x ".join(map(str, facts["shape"])) or "scalar"
        node.leaf = (facts["dtype"], shape + (" (meta)" if facts["meta"] else ""))
    return _rows(root, "", fold)


def _runs(children: dict[str, _Node]) -> Iterator[tuple[str, _Node]]:
    """Join neighbours that are numbered in sequence and equal inside."""

    def run_of(item: tuple[int, tuple[str, _Node]]) -> object:
        position, (name, node) = item
        numbered = _NUMBERED.fullmatch(name) if len(name) < 200 else None
        return (numbered[1], int(numbered[2]) - position, node) if numbered else position

    for _, run in groupby(enumerate(children.items()), run_of):
        (first, node), *rest = (child for _, child in run)
        yield f"{first}..{rest[-1][0]} (x{len(rest) + 1})" if rest else first, node


def _rows(parent: _Node, indent: str, fold: bool) -> Iterator[tuple[str, str, str]]:
    for name, node in _runs(parent.children) if fold else parent.children.items():
        while node.leaf is None and len(node.children) == 1 and not name.endswith(")"):
            ((part, node),) = node.children.items()
            name = f"{name}.{part}"
        yield (indent + (name if len(name) <= 100 else f"{name[:97]}..."), *(node.leaf or ("", "")))
        yield from _rows(node, indent + "  ", fold)

"""The Jinja dialect of transformers' templates, in a sandbox that also bounds how long a template runs."""

import json
import time
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

from loadstone.chat.text import compiler
from loadstone.chat.text.compiler import Namespace
from loadstone.chat.text.marks import Mark

_LONGEST_VALUE = 2**28
_UNTIMED_SECONDS = 0.05
_ANSWER_TURN, _OTHER_TURN = Mark.TURN(1), Mark.TURN(0)
_JSON = json.JSONEncoder(ensure_ascii=False)


class RunawayError(Exception):
    """A template went past a bound. The text says which."""


class Deadline:
    """Only this thread's own time counts, so that a busy or suspended machine refuses nothing."""

    __slots__ = ("_cpu_start", "next_check", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds, self.next_check = seconds, time.monotonic() + _UNTIMED_SECONDS
        self._cpu_start: float | None = None  # That clock is slow to read, and most renders are short.

    def check(self) -> None:
        if self._cpu_start is None:
            self._cpu_start = time.thread_time()
        left = self.seconds - (time.thread_time() - self._cpu_start)
        if left <= 0:
            raise RunawayError(f"was stopped after {self.seconds:.0f} seconds on one conversation")
        self.next_check = time.monotonic() + left


def bound(tree: Any, nodes: Any) -> None:
    """Make each pass of a loop and each macro check the deadline, and each assignment its value's size."""
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        if not _is_short_loop(node, nodes):
            check = compiler.filtered(nodes.ContextReference(), compiler.IN_TIME, nodes)
            node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))
    for node in list(tree.find_all(nodes.Assign)):
        if isinstance(node.node, nodes.Add | nodes.Concat):
            node.node = compiler.filtered(node.node, "_not_huge", nodes).set_lineno(node.lineno)


def _is_short_loop(node: Any, nodes: Any) -> bool:
    """A loop that only compares, over a range, whose length the sandbox bounds."""
    costly = (nodes.For, nodes.Filter, nodes.Call, nodes.Mul, nodes.Add, nodes.Concat, nodes.Output)
    called = getattr(getattr(node, "iter", None), "node", None)
    over_range = isinstance(called, nodes.Name) and called.name == "range"
    return over_range and not any(child.find(costly) or isinstance(child, costly) for child in node.body)


def writes(text: str, nodes: Any, line: int) -> Any:
    return nodes.Output([nodes.TemplateData(text)]).set_lineno(line)


@cache
def environment() -> Any:
    """It has no loader, so a template cannot read files."""
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> list[Any]:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return [writes(Mark.ANSWER(), nodes, line), *body, writes(Mark.ANSWER_END(), nodes, line)]

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(("*", "**"))
        code_generator_class = compiler.code_generator()

        def getattr(self, obj: Any, attribute: str) -> Any:
            return self.getitem(obj, attribute) if type(obj) is Namespace else super().getattr(obj, attribute)

        def getitem(self, obj: Any, argument: Any) -> Any:
            if type(obj) is list and type(argument) is int and 0 <= argument < len(obj):
                return obj[argument]
            if type(obj) is Namespace and argument in obj._values:
                return obj._values[argument]
            return super().getitem(obj, argument)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if _size_of_result(operator, left, right) > _LONGEST_VALUE:
                raise RunawayError(f"computes a huge value with {operator}")
            return super().call_binop(context, operator, left, right)

    made = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols])
    made.filters.update(compiler.FILTERS, tojson=to_json, _turn=_turn_mark, _not_huge=_not_huge)
    made.tests.update(mapping=lambda value: type(value) is dict or isinstance(value, Mapping))
    made.globals.update(raise_exception=_refuse, namespace=Namespace)
    return made


def _size_of_result(operator: str, left: Any, right: Any) -> int:
    """In items. A bit of a number counts for many, because multiplying is slower than copying."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        return bits * 2**12
    times, repeated = (left, right) if isinstance(left, int) else (right, left)
    return len(repeated) * times if isinstance(repeated, str | list | tuple) and isinstance(times, int) else 0


def _not_huge(value: Any) -> Any:
    if isinstance(value, (str, list, tuple)) and len(value) > _LONGEST_VALUE // (
        1 if type(value) is str else 16
    ):
        raise RunawayError(f"builds a value of {len(value):,} items")
    return value


def _turn_mark(item: object) -> str:
    """A message is known by its role, which a copy of it has too."""
    if type(item) is not dict or "role" not in item:
        return ""
    return _ANSWER_TURN if item["role"] == "assistant" else _OTHER_TURN


def to_json(value: object, ensure_ascii: bool = False, *others: Any, **options: Any) -> str:
    if not (ensure_ascii or others or options):
        return _JSON.encode(value)
    in_order = dict(zip(("indent", "separators", "sort_keys"), others, strict=False))
    return json.dumps(value, ensure_ascii=ensure_ascii, **in_order, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)

"""Compile a template to faster Python than Jinja's sandbox does, with the same output.

The sandbox calls a function for each lookup, and most of a render is spent there. Lookups that always pass
its checks, such as a key of a plain dict, are written inline. Every other value still goes through it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from keyword import iskeyword
from typing import Any

DEADLINE = "<deadline>"
"""The key of a render's deadline among its variables. No template can spell this name."""
IN_TIME = "_in_time"
"""The filter that checks it."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_INLINE_TESTS = {
    "string": "isinstance({}, str)",
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
    "none": "({} is None)",
}
_PLAIN_METHODS = {
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
    **dict.fromkeys(
        ("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "lower", "upper"), "str"
    ),
}


class Namespace:
    """Jinja's `namespace`, without its `__getattribute__`."""

    __slots__ = ("_values",)

    def __init__(self, /, *values: Any, **named: Any) -> None:
        self._values = dict(*values, **named) if values else named

    def __repr__(self) -> str:
        return f"<Namespace {self._values!r}>"


def _numbered(values: Any) -> Iterator[tuple[int, list[Any], Any]]:
    items = list(values)
    return zip(count(), repeat(items), items)


FILTERS = {"_numbered": _numbered, IN_TIME: lambda context: None}


def filtered(value: Any, name: str, nodes: Any) -> Any:
    return nodes.Filter(value, name, [], [], None, None)


def end_idle_loops(tree: Any, nodes: Any) -> None:
    """Break out of a loop once a flag has switched its whole body off, since nothing can switch it on again.

    Templates search in this way, as plain Jinja has no `break`. With a search for each message, their time
    would grow with the square of a conversation's length.
    """
    for loop in tree.find_all(nodes.For):
        guard = loop.body[0] if len(loop.body) == 1 and not (loop.else_ or loop.test) else None
        if not isinstance(guard, nodes.If):
            continue
        guard_test: Any = guard.test
        flag = guard_test.node if isinstance(guard_test, nodes.Not) else guard_test
        own = {
            "loop",
            *(name.name for name in nodes.Scope([loop]).find_all(nodes.Name) if name.ctx != "load"),
        }
        if (
            isinstance(flag, nodes.Getattr)
            and isinstance(flag.node, nodes.Name)
            and flag.node.name not in own
        ):
            if not guard.body:
                guard.body = [nodes.Break()]
            elif not (guard.elif_ or guard.else_):
                guard.else_ = [nodes.Break()]


def run(template: Any, variables: dict[str, Any], missing: Any) -> str:
    """Each pass of a loop looks up every name that it may set, so that lookup is made a dict's own."""
    environment = template.environment
    context = environment.context_class(environment, variables, None, template.blocks)
    context.vars = defaultdict(repeat(missing).__next__, variables)
    context.resolve_or_missing = context.vars.__getitem__
    return "".join(template.root_render_func(context))


def compiled(tree: Any, environment: Any, nodes: Any) -> Any:
    """The Jinja template of `tree`, which is changed."""
    for number, loop in enumerate(reversed(list(tree.find_all(nodes.For)))):
        _inline_loop_variable(loop, number, nodes)
    keys = {_key_of(node, nodes) for node in tree.find_all((nodes.Getattr, nodes.Getitem))}
    template = environment.from_string(tree.set_environment(environment))
    template.root_render_func.__globals__.update(
        {f"absent_{key}": environment.undefined(obj={}, name=key) for key in keys if key},
        Namespace=Namespace,
        partial=partial,
        safe_range=environment.globals["range"],
        monotonic=time.monotonic,
        method=lambda context, value, name: partial(
            environment.call, context, environment.getattr(value, name)
        ),
    )
    return template


def _key_of(node: Any, nodes: Any) -> str:
    """The key in `x.key` or `x["key"]`, if a dict can answer only with an item."""
    key = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
    is_plain = isinstance(key, str) and key.isascii() and key.isidentifier() and key not in _DICT_ATTRIBUTES
    return str(key) if is_plain else ""


def code_generator() -> Any:
    from jinja2 import compiler, nodes

    class Generator(compiler.CodeGenerator):
        def _look_up(self, node: Any, frame: Any, checked: Any, function: str) -> None:
            key = _key_of(node, nodes)
            if not key or isinstance(node.node, nodes.Const):
                checked(node, frame)
                return
            value, get = self.temporary_identifier(), f"get({key!r}, absent_{key})"
            self.write(f"({value}.{get} if type({value} := ")
            self.visit(node.node, frame)
            self.write(f") is dict else {value}._values.{get} if type({value}) is Namespace")
            self.write(f" else environment.{function}({value}, {key!r}))")

        def visit_Getattr(self, node: Any, frame: Any) -> None:
            self._look_up(node, frame, super().visit_Getattr, "getattr")

        def visit_Getitem(self, node: Any, frame: Any) -> None:
            self._look_up(node, frame, super().visit_Getitem, "getitem")

        def visit_NSRef(self, node: Any, frame: Any) -> None:
            self.writeline(f"{frame.symbols.ref(node.name)}._values[{node.attr!r}]")

        def visit_Call(self, node: Any, frame: Any, forward_caller: bool = False) -> None:
            name, value = getattr(node.node, "attr", None), self.temporary_identifier()
            keywords = [argument.key for argument in node.kwargs]
            is_odd = forward_caller or node.dyn_args or node.dyn_kwargs or any(map(iskeyword, keywords))
            if not is_odd and name in _PLAIN_METHODS and not keywords:
                self.write(f"({value}.{name} if type({value} := ")
                self.visit(node.node.node, frame)
                self.write(f") is {_PLAIN_METHODS[name]} else method(context, {value}, {name!r}))(")
            elif not is_odd and isinstance(node.node, nodes.Name):
                self.write(f"({value} if ({value} := ")
                self.visit(node.node, frame)
                self.write(f") is Namespace or type({value}) is Macro or {value} is safe_range")
                self.write(f" else partial(environment.call, context, {value}))(")
            else:
                super().visit_Call(node, frame, forward_caller=forward_caller)
                return
            for argument in (*node.args, *node.kwargs):
                self.visit(argument, frame)
                self.write(", ")
            self.write(")")

        def visit_Test(self, node: Any, frame: Any) -> None:
            if node.name not in _INLINE_TESTS or _has_arguments(node):
                super().visit_Test(node, frame)
                return
            before, after = _INLINE_TESTS[node.name].split("{}")
            self.write(f"{before}(")
            self.visit(node.node, frame)
            self.write(f"){after}")

        def visit_Filter(self, node: Any, frame: Any) -> None:
            if node.name == IN_TIME:
                deadline = f"context.parent[{DEADLINE!r}]"
                self.write(f"(monotonic() > {deadline}.next_check and {deadline}.check())")
            elif node.name == "trim" and node.node is not None and not _has_arguments(node):
                value = self.temporary_identifier()
                self.write(f"({value}.strip() if type({value} := ")
                self.visit(node.node, frame)
                self.write(f") is str else {self.filters['trim']}({value}))")
            else:
                super().visit_Filter(node, frame)

    return Generator


def _has_arguments(node: Any) -> bool:
    return bool(node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)


def _inline_loop_variable(loop: Any, number: int, nodes: Any) -> None:
    """Replace `loop.first` and its like by arithmetic on an index, where `loop` has no other use."""
    index, items = (partial(nodes.Name, f"_loop{number}_{name}") for name in ("index", "items"))

    def plus(step: int) -> Any:
        return nodes.Add(index("load"), nodes.Const(step))

    def length() -> Any:
        return filtered(items("load"), "length", nodes)

    def compared(left: Any, operator: str, right: Any) -> Any:
        return nodes.Compare(left, [nodes.Operand(operator, right)])

    def neighbour(step: int, exists: Any) -> Any:
        return nodes.CondExpr(exists, nodes.Getitem(items("load"), plus(step), "load"), None)

    meanings: dict[str, Callable[[], Any]] = {
        "index0": lambda: index("load"),
        "index": lambda: plus(1),
        "length": length,
        "first": lambda: compared(index("load"), "eq", nodes.Const(0)),
        "last": lambda: compared(plus(1), "eq", length()),
        "previtem": lambda: neighbour(-1, index("load")),
        "nextitem": lambda: neighbour(1, compared(plus(1), "lt", length())),
    }

    def is_loop(node: Any) -> bool:
        return isinstance(node, nodes.Name) and node.name == "loop"

    def is_known(node: Any) -> bool:
        return isinstance(node, nodes.Getattr) and is_loop(node.node) and node.attr in meanings

    def rewritten(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewritten, node))
        if is_known(node):
            return meanings[node.attr]().set_lineno(node.lineno)
        if isinstance(node, nodes.Node):
            for field, value in node.iter_fields():
                setattr(node, field, rewritten(value))
        return node

    # Inner loops come first. One that has kept its own `loop` makes this one keep it too.
    body = nodes.Scope(loop.body)
    uses = sum(map(is_loop, body.find_all(nodes.Name)))
    inner = [other for other in body.find_all(nodes.For) if any(map(is_loop, _names_in(other.body, nodes)))]
    if (
        uses
        and uses == sum(map(is_known, body.find_all(nodes.Getattr)))
        and not (inner or loop.test or loop.recursive)
    ):
        loop.body = rewritten(loop.body)
        loop.target = nodes.Tuple([index("store"), items("store"), loop.target], "store")
        loop.iter = filtered(loop.iter, "_numbered", nodes).set_lineno(loop.lineno)


def _names_in(body: list[Any], nodes: Any) -> Any:
    return nodes.Scope(body).find_all(nodes.Name)

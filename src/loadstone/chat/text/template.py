"""A chat template, which also reports where each message and answer lies."""

import re
from datetime import datetime
from functools import cached_property
from typing import Any

from loadstone.chat.text import compiler, sandbox
from loadstone.chat.text.marks import Mark
from loadstone.errors import FormatError, LimitError, UsageError
from loadstone.extras import require

NOW = "now"
"""The template variable that sets the date which `strftime_now` prints."""
_FIXED_NOW = datetime(2026, 7, 1)
"""The clock would give a row other ids tomorrow. Prepared data holds this date, so it never changes."""
_SECONDS = 3.0
_SECONDS_PER_PAIR = 2e-5
"""Some templates look at all later messages for each message."""

_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")


class Template:
    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source.replace("\r\n", "\n"), name
        self.words = frozenset(re.findall(r"\w+", source))
        """Every variable and key that the template can read is among these."""
        self.marks_answers = bool(_GENERATION_TAG.search(source))
        self.repeats_image_token = "num_vision_tokens" in source
        self.leaves_turn_open = "strip_final_eos" in source
        self.prints_date = "strftime_now" in self.words
        jinja2 = require("jinja2", "Processing chats")
        environment = sandbox.environment()
        try:
            tree = environment.parse(self.source)
            self.searched_texts = _searched_texts(tree, jinja2.nodes)
            """What the template looks for in values, such as "/no_think"."""
            compiler.end_idle_loops(tree, jinja2.nodes)
            _mark_turns(tree, jinja2.nodes)
            sandbox.bound(tree, jinja2.nodes)
            self._compiled = compiler.compiled(tree, environment, jinja2.nodes)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
            raise FormatError(f"{name}: the chat template is not valid ({line}{error}). Fix it.") from error
        self._globals, self._missing = dict(environment.globals), jinja2.utils.missing

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.source, self.name)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template takes from outside."""
        from jinja2 import meta

        names = meta.find_undeclared_variables(sandbox.environment().parse(self.source))
        return frozenset(names - {"strftime_now"} | ({NOW} if self.prints_date else set()))

    def reads(self, variable: str) -> bool:
        return variable in self.words

    def render(self, variables: dict[str, Any]) -> str:
        variables = self._globals | variables
        seconds = _SECONDS + _SECONDS_PER_PAIR * len(variables["messages"]) ** 2
        variables[compiler.DEADLINE] = sandbox.Deadline(seconds)
        if self.prints_date:
            variables["strftime_now"] = date_of(variables.get(NOW)).strftime
        try:
            return compiler.run(self._compiled, variables, self._missing)
        except sandbox.RunawayError as error:
            raise LimitError(
                f"The chat template of {self.name} {error}. Fix it, or pass another chat_template."
            ) from None
        except Exception as error:  # A template can raise whatever its expressions can.
            raise UsageError(
                f"The chat template of {self.name} refuses this conversation ({error}). "
                "Change the messages, or pass another chat_template."
            ) from error


def date_of(given: Any) -> datetime:
    """The date that the variable `NOW` stands for."""
    try:
        return _FIXED_NOW if given is None else datetime.fromisoformat(given)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f'The template variable {NOW!r} is {given!r:.80}. Give a date such as "2026-07-01".'
        ) from error


def _searched_texts(tree: Any, nodes: Any) -> list[str]:
    """Names are left out: a template compares those with roles and keys."""
    calls = (call for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Getattr))
    tests = [*tree.find_all(nodes.Compare), *calls]
    tested = {name.name for test in tests for name in test.find_all(nodes.Name)}
    tests += [
        node
        for node in tree.find_all(nodes.Assign)
        if isinstance(node.node, nodes.Const) and getattr(node.target, "name", None) in tested
    ]
    values = {constant.value for test in tests for constant in test.find_all(nodes.Const)}
    return sorted(
        text for text in values if isinstance(text, str) and text.strip() and not text.isidentifier()
    )


def _mark_turns(node: Any, nodes: Any) -> None:
    """Make each outermost loop that writes anything mark where it turns to a message, and where it ends.

    Macros and blocks whose output the template may filter are left alone, lest the marks change it.
    """
    for name in ("body", "elif_", "else_"):
        marked = []
        for child in getattr(node, name, ()):
            marked.append(child)
            if isinstance(child, nodes.If | nodes.With | nodes.Scope):
                _mark_turns(child, nodes)
            elif isinstance(child, nodes.For) and child.find(nodes.Output):
                # A loop over indices starts by taking its message.
                first = child.body[0] if child.body else None
                takes = isinstance(first, nodes.Assign) and isinstance(first.node, nodes.Getitem)
                counts = getattr(getattr(child.iter, "node", None), "name", None) == "range"
                at, item = (1, child.body[0].target) if takes and counts else (0, child.target)
                if isinstance(item, nodes.Name):
                    turn = compiler.filtered(nodes.Name(item.name, "load"), "_turn", nodes)
                    child.body.insert(at, nodes.Output([turn]).set_lineno(child.lineno))
                    marked.append(sandbox.writes(Mark.TURN(0), nodes, child.lineno))
        if marked:
            setattr(node, name, marked)

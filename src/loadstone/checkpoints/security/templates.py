"""Chat templates that reach for Python's internals. Some programs render them outside a sandbox.

Jinja is an extra, and a scan must give one verdict everywhere, so the code in a template is split here.
"""

import re
import warnings
from collections.abc import Iterator
from itertools import groupby
from types import FunctionType, MethodType
from typing import Any

from loadstone.checkpoints.formats.base import Code

_OPENING = re.compile(r"\{%[-+]?\s*raw\s*[-+]?%\}|\{[{%#]")
_END_OF_RAW = re.compile(r"\{%[-+]?\s*endraw\s*[-+]?%\}")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\w+|%\}|\S""", re.DOTALL)
_SPECIAL = frozenset(
    {name for kind in (type, FunctionType, MethodType) for name in dir(kind) if name.startswith("__")}
    | {"__builtins__", "__import__", "__loader__", "__spec__", "__mro__", "__bases__", "__base__"}
)
_FRAME = re.compile(r"(gi|cr|ag|tb)_frame|f_(globals|builtins|locals|back)")
_FORMAT_FIELD = re.compile(r"\{\w*[.\[][^{}]*\}")
# The Python objects that Jinja gives every template. A chat template has no reason to index them.
_GLOBALS = ("cycler", "joiner", "lipsum", "namespace", "range", "dict", "self")


def is_named_as_template(name: str) -> bool:
    return "template" in name.lower() or name.lower().endswith((".jinja", ".jinja2", ".j2"))


def code_in_template(template: str, name: str, where: str = "") -> Iterator[Code]:
    if reached := next(filter(None, map(_reached_by, _blocks(template))), None):
        yield Code(name, f"is a template that reaches into the interpreter, by {reached[:60]}", where, True)


def code_in_templates(settings: Any) -> Iterator[Code]:
    """In each text under a key that names a template, in nested dicts and lists too."""
    pending, seen = [("", "", settings)], set()
    for path, key, value in pending:
        if isinstance(value, str) and key:
            yield from code_in_template(value, key[:200], "" if path == key else path[:200])
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            for name, item in (
                dict.items(value) if isinstance(value, dict) else (("", each) for each in value)
            ):
                name = name if type(name) is str else ""
                own = key or name * is_named_as_template(name[:200])
                if isinstance(item, dict | list | tuple) or (own and isinstance(item, str)):
                    pending.append((".".join(filter(None, (path[-200:], name))), own, item))


def _blocks(template: str) -> Iterator[list[str]]:
    """The tokens of each expression and statement."""
    position = 0
    while opening := _OPENING.search(template, position):
        if opening[0] == "{#":
            position = template.find("#}", opening.end()) + 2
        elif "raw" in opening[0]:
            position = end.end() if (end := _END_OF_RAW.search(template, opening.end())) else 0
        else:
            tokens, position = _tokens(template, opening.end())
            yield tokens
        if position < opening.end():
            return


def _tokens(template: str, start: int) -> tuple[list[str], int]:
    tokens: list[str] = []
    depth = 0
    for found in _TOKEN.finditer(template, start):
        if (found[0] in ("}", "%}") and not depth) or found[0] in (
            "'",
            '"',
        ):  # an unclosed quote
            return tokens, len(template) if found[0] in ("'", '"') else found.end()
        depth += (found[0] == "{") - (found[0] == "}")
        tokens.append(found[0])
    return tokens, len(template)


def _is_internal(name: str) -> bool:
    return name in _SPECIAL or _FRAME.fullmatch(name) is not None


def _reached_by(tokens: list[str]) -> str | None:
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        is_attribute = before == "." and (token.startswith("__") or _is_internal(token))
        is_indexed = token in _GLOBALS and after == "[" and before != "."
        if is_attribute or is_indexed:
            return token
    for at, token in enumerate(tokens):
        is_fixed = [each[0] for each in tokens[at + 1 : at + 4]] in (["(", "'", ")"], ["(", '"', ")"])
        if token == "attr" and tokens[at - 1] == "|" and not is_fixed:
            return "an attribute whose name it computes"
    for text in _texts(tokens):
        for path in (text, *_FORMAT_FIELD.findall(text)):
            if " " not in path and (name := next(filter(_is_internal, re.findall(r"\w+", path)), None)):
                return str(name)
    return None


def _texts(tokens: list[str]) -> Iterator[str]:
    """Each string, and each run of strings that are joined."""
    for is_text, run in groupby((t for t in tokens if t not in "+~"), lambda token: token[0] in "'\""):
        if is_text:
            parts = [_unescaped(token[1:-1]) for token in run]
            yield from (*parts, "".join(parts))


def _unescaped(text: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes, which stay as they are
        return text.encode("ascii", "backslashreplace").decode("unicode-escape", "replace")

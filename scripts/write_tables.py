"""Write the manual's tables of commands, limits and model families: `python -m scripts.write_tables`.

A page marks each with `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from pathlib import Path

import griffe
import typer

from loadstone import Limits
from loadstone.chat.families import registrations
from loadstone.cli.main import build_app

ROOT = Path(__file__).resolve().parents[1]
_MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, rows):
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in [header, *rows])
    first, *rest = (f"| {line} |\n" for line in lines)
    return "".join([first, "|---" * len(header), "|\n", *rest])


def families():
    rows = [
        (f"`{name}`", found.models, ", ".join(each.name for each in found.takes) or "nothing")
        for name, found in sorted(registrations().items())
    ]
    return table(["family", "models", "beside text"], rows)


def limits():
    members = griffe.load("loadstone.limits", search_paths=[ROOT / "src"])["Limits"].attributes
    rows = [
        (f"`{name}`", f"{value:,.0f}" if value else "Scales", " ".join(members[name].docstring.value.split()))
        for name, value in vars(Limits()).items()
    ]
    return table(["field", "default", "what it bounds"], rows)


def _commands(command, words=()):
    if not hasattr(command, "commands"):
        yield " ".join(words), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, (*words, name))


def _argument(argument):
    name = (argument.metavar or argument.name.upper()).removesuffix("...") + "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def commands():
    """Each option stands once, beside the commands that take it."""
    rows, takers, groups = [], defaultdict(list), defaultdict(list)
    for name, command in _commands(typer.main.get_command(build_app())):
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        summary = " ".join(command.help.split("\n\n")[0].split())
        rows.append((f"`{' '.join([name, *map(_argument, arguments)])}`", summary))
        for option in command.params:
            if option not in arguments:
                flags, _ = option.get_help_record(typer.Context(command))
                takers[f"`{flags}`", option.help].append(f"`{name}`")
    for option, names in takers.items():
        groups["All" if len(names) == len(rows) else ", ".join(names)].append(option)
    options = [
        ("" if number else names, *option)
        for names, group in groups.items()
        for number, option in enumerate(group)
    ]
    return f"{table(['command', 'what it does'], rows)}\n## Options\n\n" + table(
        ["commands", "option", "meaning"], options
    )


TABLES = {"commands": commands, "families": families, "limits": limits}


def pages():
    """Each page that has a generated table, and the text that it should have."""
    for page in sorted((ROOT / "docs").glob("*.md")):
        text = page.read_text(encoding="utf-8")
        if _MARKED.search(text):
            yield page, _MARKED.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text, encoding="utf-8")

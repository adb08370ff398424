"""Every public name is in the reference, and its docstring covers its arguments, result and errors.

The `:::` lines of docs/reference are the list of public names. griffe reads the source as mkdocstrings does.
"""

import ast
import re
import textwrap

import griffe
import pytest
import yaml

from scripts import write_tables
from tests.support import ROOT

PACKAGE = griffe.load("loadstone", search_paths=[ROOT / "src"])
DIRECTIVE = re.compile(r"^::: loadstone\.(\S+)\n(?:    options: (.*))?", re.MULTILINE)
ENTRIES = {
    name: yaml.safe_load(options or "{}").get("members", [])
    for page in sorted((ROOT / "docs" / "reference").glob("*.md"))
    for name, options in DIRECTIVE.findall(page.read_text(encoding="utf-8"))
}
ERRORS = {name.rpartition(".")[2] for name in ENTRIES if name.endswith("Error")} | {"RuntimeError"}
# Only loadstone makes these, so their constructors are not public.
MADE_BY_US = {"Checkpoint", "History", "Run", "Stub", "Tensor", "TooLongError", "View"}
# These raise nothing but the UsageError of a wrong argument, which docs/api.md states once for all.
NO_ERRORS_OF_THEIR_OWN = re.compile(
    r"""(Checkpoint\.(metadata|close) | Tensor\.__getitem__ | describe | guard\.\w+ | Run\.history
    | runs\.History\.steps | runs\.is_run_folder | loading\.permutation
    | (Loader|loading\.Sampler)(\.set_epoch|\.state_dict)? | datasets\.(register|Dataset\.\w+)
    | Processor\.(finish|collator|finish_pixels|decode|batch_decode) | chat\.plan\.MediumPlan\.\w+_resized
    | ChatDataset\.(row|reference|select) | chat\.data\.(View\.origin|CheckReport\.summary)
    | chat\.data\.(PackedDataset\.\w+|GroupedDataset.*))""",
    re.VERBOSE,
)


def find(name):
    found = PACKAGE[name]
    return found.final_target if found.is_alias else found


def docstring_of(name):
    """An override without one has that of its base, as in `help()`."""
    found = find(name)
    bases = found.parent.mro() if found.parent.is_class else []
    for each in (found, *(base.members[found.name] for base in bases if found.name in base.members)):
        if each.docstring:
            return each.docstring.value
    return ""


def function_of(found):
    if found.is_class and found.name not in MADE_BY_US and "dataclass" not in found.labels:
        return found.members.get("__init__")
    return found if found.is_function else None


def raised_in(function):
    nodes = ast.walk(ast.parse(textwrap.dedent(function.source)))
    calls = (node.exc for node in nodes if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call))
    return {call.func.id for call in calls if getattr(call.func, "id", "").endswith("Error")}


def gaps(text, function, *, has_errors):
    """What a function's docstring leaves out."""
    for parameter in function.parameters:
        named = re.search(rf"`{parameter.name}[`=]|^ +\**{parameter.name}:", text, re.MULTILINE)
        if not named and (parameter.name != function.parameters[0].name or not function.parent.is_class):
            yield parameter.name
    if str(function.returns) != "None" and not re.search(r"\b[Rr]eturns?\b", text):
        yield "its result"
    if has_errors and not re.search(r"\b[Rr]aises\b", text):
        yield "its errors"
    yield from (error for error in sorted(raised_in(function) & ERRORS - {"UsageError"}) if error not in text)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_docstring_covers_arguments_result_and_errors(entry):
    missing = {}
    for name in (entry, *(f"{entry}.{member}" for member in ENTRIES[entry])):
        text, function = docstring_of(name), function_of(find(name))
        found = [] if text else ["a docstring"]
        if function:
            found += gaps(text, function, has_errors=not NO_ERRORS_OF_THEIR_OWN.fullmatch(name))
        found += [f"a public {error}" for error in set(re.findall(r"\b\w+Error\b", text)) - ERRORS]
        if found:
            missing[name] = found
    assert not missing


def test_a_gap_is_noticed():
    source = "def read(path, *, strict=False) -> int:\n    raise FormatError(path)"
    with griffe.temporary_visited_module(source) as module:
        found = list(gaps("Read `path`.", module["read"], has_errors=True))
    assert found == ["strict", "its result", "its errors", "FormatError"]


def test_the_table_of_names_and_the_reference_agree():
    rows = re.findall(r"^\| `(loadstone[\w.]*)` \| (.*?) \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    listed = {f"{module}.{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    results = {name for name in ENTRIES if name.startswith(("checkpoints.", "pickles."))}
    assert listed == {f"loadstone.{name}" for name in ENTRIES.keys() - results}

    documented = {find(name).path for name in ENTRIES}
    for module in {module for module, _ in rows}:
        source = PACKAGE if module == "loadstone" else find(module.removeprefix("loadstone."))
        exported = [source[str(name)] for name in source.exports or ()]
        paths = {
            (each.final_target if each.is_alias else each).path for each in exported if not each.is_module
        }
        assert paths <= documented, module


def test_the_generated_tables_are_current():
    pages = dict(write_tables.pages())
    assert {page.stem for page in pages} == {"commands", "limits", "models"}
    stale = [page.name for page, text in pages.items() if page.read_text(encoding="utf-8") != text]
    assert not stale, "Run python -m scripts.write_tables"

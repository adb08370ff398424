"""The driver knows no family."""

import ast
import re
from pathlib import Path

import loadstone
from loadstone.chat.families import registrations

SOURCE = Path(loadstone.__file__).parent
DRIVER = ("planning", "batching", "text", "data/packing", "data/prepared")
# These list kinds of tokenizer, which are named after the model that brought them and serve any family.
TOKENIZERS = SOURCE / "chat" / "model" / "vocabulary.py", SOURCE / "chat" / "text" / "encoders.py"


def outside_the_families(pattern):
    """The modules whose text has `pattern`. Parsing all of them is slow."""
    paths = [path for path in SOURCE.rglob("*.py") if SOURCE / "chat" / "families" not in path.parents]
    assert len(paths) > 100
    texts = {path: path.read_text(encoding="utf-8") for path in paths if path not in TOKENIZERS}
    return [(path, ast.parse(text)) for path, text in texts.items() if re.search(pattern, text.lower())]


def test_no_module_imports_a_family():
    for path, tree in outside_the_families("native"):
        imports = [
            ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert not [line for line in imports if re.search(r"families(\.| import .*)native", line)], path


def test_no_module_compares_with_the_name_of_a_family_or_of_its_models():
    names = {name for found in registrations().values() for name in (found.name, *found.model_types)} - {
        "text"
    }
    for path, tree in outside_the_families("|".join(map(re.escape, names))):
        tests = [node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.MatchValue)]
        assert (
            not {n.value for test in tests for n in ast.walk(test) if isinstance(n, ast.Constant)} & names
        ), path


def test_the_code_of_the_driver_holds_no_such_name():
    """Readers of rows are left out: a format of rows may be named after the model that brought it."""
    stems = {re.match("[a-z]+", name)[0] for name in registrations()} - {"text"}
    chat = SOURCE / "chat"
    for path, tree in outside_the_families("|".join(stems)):
        if path.parent in (chat, *(chat / folder for folder in DRIVER)):
            for node in ast.walk(tree):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value.value = ""  # A docstring may give an example.
            assert not [
                stem for stem in stems if re.search(f"(?<![a-z]){stem}", ast.unparse(tree).lower())
            ], path

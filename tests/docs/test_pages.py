"""Run the code in the manual.

A page's `python` blocks form one script, and each `$ loadstone ...` line of its `console` blocks runs at
its place in that script and must exit 0, or as `# exits N` says. `setups/<page>.py` has a
`prepare(folder)` that makes the files the page speaks of. `<!-- not run: why -->` exempts one block.
"""

import importlib
import importlib.util
import re
import shlex

import pytest

from tests.support import ROOT, run_python

BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUN_COMMAND = """
def _command(words, expected):
    import subprocess, sys
    code = subprocess.run([sys.executable, "-m", *words]).returncode
    assert code == expected, f"{words} exited {code}"
"""


def steps_of(page):
    for exempt, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if exempt:
            continue
        if language == "python":
            yield code
            continue
        for line in re.findall(r"^\$ (loadstone .*)", code.replace("\\\n", " "), re.MULTILINE):
            expected = re.search(r"# exits (\d)", line)
            yield f"_command({shlex.split(line, comments=True)!r}, {expected[1] if expected else 0})"


PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if any(steps_of(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_on_a_page_runs(page, tmp_path):
    setup = f"tests.docs.setups.{page.stem.lower().replace('-', '_')}"
    if importlib.util.find_spec(setup):
        importlib.import_module(setup).prepare(tmp_path)
    (tmp_path / "page.py").write_text("\n".join([RUN_COMMAND, *steps_of(page)]), encoding="utf-8")
    result = run_python("page.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]

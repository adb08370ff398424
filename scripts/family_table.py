"""Write the table of docs/models.md from the families' registrations: `python -m scripts.family_table`."""

import re
from pathlib import Path

from loadstone.chat.families import registrations

PAGE = Path(__file__).resolve().parents[1] / "docs/models.md"


def with_table(page: str) -> str:
    rows = [
        f"| `{name}` | {found.models} | {', '.join(each.name for each in found.takes) or 'nothing'} |\n"
        for name, found in sorted(registrations().items())
    ]
    table = "".join(["| family | models | beside text |\n|---|---|---|\n", *rows])
    return re.sub(r"(?m)^\| family \|.*\n(\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")

"""Hold every chat template under some folders to the rules of labels, and count the outcomes.

    python -m scripts.sweep_templates FOLDER...

It reads .jinja files, and the templates in chat_template.json and tokenizer_config.json. Each different one
gets a plain chat, a system turn, reasoning and tools. The exit status is 1 if any result is wrong.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from loadstone.chat.model.pretrained import read_templates
from loadstone.errors import FormatError
from tests.chat import folders, template_rules

PATTERNS = ("*.jinja", "chat_template.json", "tokenizer_config.json")


def templates_under(roots: list[str]) -> Iterator[tuple[str, str]]:
    for path in sorted(path for root in roots for pattern in PATTERNS for path in Path(root).rglob(pattern)):
        with suppress(FormatError):  # A tokenizer without a template.
            yield from ((source, f"{path} ({name})") for name, source in read_templates(path).items())


def main(roots: list[str]) -> int:
    templates, counts = dict(templates_under(roots)), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer_file = folders.write_qwen(Path(scratch, "model")) / "tokenizer.json"
        for source, name in templates.items():
            try:
                both = template_rules.open_both(source, tokenizer_file, Path(scratch, "text"))
            except FormatError as error:
                print(f"{name}: {error}")
                counts["all", "not valid Jinja"] += 1
                continue
            for kind, chat in template_rules.CHATS.items():
                try:
                    counts[kind, template_rules.check(*both, *chat)] += 1
                except AssertionError as error:
                    print(f"{name}, {kind}: {error!s:.700}")
                    counts[kind, "wrong"] += 1
    print(f"{len(templates)} templates")
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind:14} {outcome:16} {count}")
    return any(outcome == "wrong" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The HTML pages that loadstone writes: Jinja templates on one base, with no script and nothing to fetch."""

from pathlib import Path

from loadstone.errors import printable
from loadstone.extras import require
from loadstone.masking import mask_text


def render(template: Path, **values: object) -> str:
    """Fill `template`, which extends "base.html". Text is escaped, and its credentials and homes are masked.

    The base takes `title`, and has the blocks `style` and `body`. `1234 | thousands` gives 1,234.
    """
    jinja = require("jinja2", "Writing a page")
    environment = jinja.Environment(
        loader=jinja.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters["thousands"] = "{:,}".format
    return str(environment.get_template(template.name).render(values))


def _shown(value: object) -> object:
    if hasattr(value, "__html__"):  # a macro's output, or a value that the template marks as safe
        return value
    return "" if value is None else printable(mask_text(str(value)), keep="\n\t")

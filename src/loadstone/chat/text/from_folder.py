"""Open a model's tokenizer and chat template, and check that they fit its family."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import DEFAULT_TEMPLATE, TOOL_TEMPLATE, Pretrained, read_templates
from loadstone.chat.model.vocabulary import read_vocabulary
from loadstone.chat.text.prompt import Prompter
from loadstone.chat.text.renderer import Renderer
from loadstone.chat.text.template import Template
from loadstone.chat.text.tokenizer import Tokenizer
from loadstone.errors import FormatError, MismatchError, UsageError

_MARKUP = re.compile(r"(?<![a-z])(b?box|ref|quad|point|polygon|det|loc|seg|doctag)(?![a-z])", re.IGNORECASE)
"""In the name of a special token that a model writes in its answers, to point at things in a picture."""


def open_prompter(
    model: Pretrained,
    tokens: MediaTokens,
    chat_template: str | os.PathLike[str] | None,
    control_tokens: Sequence[str],
) -> Prompter:
    """`control_tokens` are the special tokens that messages may hold."""
    reserved = [*tokens.needed, *tokens.wrappers, tokens.stock_image]
    vocabulary = read_vocabulary(model, list(filter(None, reserved)), tokens.tokenizer)
    special = [token.content for token in vocabulary.added if token.special]
    for token in control_tokens:
        if token in reserved or token not in special:
            raise UsageError(
                f"control_tokens: {token!r} is no special token of this model, or belongs to images and "
                "video. Leave it out."
            )
    for token in tokens.needed:
        if token not in special:
            raise MismatchError(
                f"{model.name}: the tokenizer has no token {token}, which this family needs. "
                "Check family and image_token."
            )
    if chat_template is None and tokens.template and not model.is_saved:
        chat_template = tokens.template
    templates = [Template(source, model.name) for source in _template_sources(model, chat_template)]
    taken = {*reserved, *control_tokens, *vocabulary.named.values()}
    vocabulary = replace(
        vocabulary,
        allowed=tuple(control_tokens),
        other_named={
            n: text for n, text in vocabulary.other_named.items() if any(t.reads(n) for t in templates)
        },
        markup=frozenset(token for token in special if token not in taken and _MARKUP.search(token)),
    )
    tokenizer = Tokenizer(vocabulary)
    default, *for_tools = (Renderer(template, tokenizer, tokens) for template in templates)
    return Prompter(default, Prompter(for_tools[0]) if for_tools else None)


def _template_sources(model: Pretrained, given: str | os.PathLike[str] | None) -> list[str]:
    """The default template, then any for conversations with tools."""
    if not isinstance(given, str | os.PathLike | None):
        raise UsageError(f"chat_template must be Jinja text or the path of a file of it, not {given!r:.80}.")
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return [given]
    is_name = isinstance(given, str) and not os.path.isfile(given)
    named = model.templates if given is None or is_name else {}
    if given in named:
        return [named[str(given)]]
    if given is not None:
        named = read_templates(Path(given))
    if not named:
        raise FormatError(f"{model.name}: the model has no chat template. Pass one as chat_template=.")
    if DEFAULT_TEMPLATE not in named:
        raise UsageError(
            f"{given or model.name}: none of the chat templates {', '.join(named)} is the default. "
            "Pass the name or the text of one as chat_template=."
        )
    return list(dict.fromkeys(named[name] for name in (DEFAULT_TEMPLATE, TOOL_TEMPLATE) if name in named))

"""Open a model's tokenizer and chat template, and check that they fit its family."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, read_template
from loadstone.chat.model.vocabulary import read_vocabulary
from loadstone.chat.text.prompt import Prompter
from loadstone.chat.text.renderer import Renderer
from loadstone.chat.text.template import Template
from loadstone.chat.text.tokenizer import Tokenizer
from loadstone.errors import MismatchError, UsageError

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
    vocabulary, backend = read_vocabulary(model, list(filter(None, reserved)), tokens.tokenizer)
    special = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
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
    chat_template = tokens.template or None if chat_template is None else chat_template
    template = Template(_template_source(model, chat_template), model.name)
    taken = {*reserved, *control_tokens, *vocabulary.named.values()}
    vocabulary = replace(
        vocabulary,
        allowed=tuple(control_tokens),
        other_named={name: text for name, text in vocabulary.other_named.items() if template.reads(name)},
        markup=frozenset(token for token in special if token not in taken and _MARKUP.search(token)),
    )
    return Prompter(Renderer(template, Tokenizer(vocabulary, backend), tokens))


def _template_source(model: Pretrained, given: str | os.PathLike[str] | None) -> str:
    if given is None:
        return model.chat_template()
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"chat_template must be Jinja text or the path of a file of it, not {given!r:.80}.")
    is_text = isinstance(given, str) and ("{{" in given or "{%" in given)
    return str(given) if is_text else read_template(Path(given))

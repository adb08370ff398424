"""Turn text into ids: with gigatoken where it is tested to agree with `tokenizers`, else with that."""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from loadstone.chat.model.vocabulary import AddedToken, Vocabulary
from loadstone.chat.text import marks
from loadstone.chat.text.marks import Mark
from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.tensors.frameworks import Array

_TOKENS_PER_CACHE = 2**23
"""gigatoken keeps every word that it has met, so it is replaced after so many tokens."""
_ASCII = bytes(range(128))
_COMMON_LETTERS = re.compile(r"[\x00-\u02ff\u2010-\u2027\u3000-\u3029\u4e00-\u9fa5\uff01-\uff5e]*+")
"""Latin, Chinese and their punctuation. Every Unicode version has them, and NFC never changes them."""
_SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

_SHORT_FORMS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
TESTED_SPLITS = {
    "GPT-2": [],
    "Llama 3": [rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"],
    "Qwen2": [rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"],
    "Qwen3.5": [
        rf"{_SHORT_FORMS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ],
    "gpt-oss": [
        "|".join(f"{word}{_SHORT_FORMS}?" for word in _CASED) + rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
    ],
    "Tekken": ["|".join(_CASED) + rf"|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
    "DeepSeek V3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
"""The rules for splitting words that a property test covers. gigatoken takes more, and errs on GPT-4's."""


class Encoder:
    def __init__(self, vocabulary: Vocabulary, control: re.Pattern[str]) -> None:
        self._vocabulary, self._control = vocabulary, control
        self._normalizes = {"type": "NFC"} in vocabulary.steps("normalizer")
        self._encoded = 0

    @cached_property
    def _fast(self) -> Any:
        """Built on first use, since it takes half a second, and a reader of prepared data never needs it."""
        return _open_fast(self._vocabulary) if _is_tested(self._vocabulary) else None

    def encoder_for(self, text: str) -> Callable[[str], Array]:
        """The function that gives uint32 ids for `text` and for pieces of it."""
        if self._fast is not None and self._is_ordinary(text):
            return self._fast.encode  # type: ignore[no-any-return]
        return self._encode_any

    def count(self, tokens: int) -> None:
        self._encoded += tokens
        if self._encoded > _TOKENS_PER_CACHE and self._fast is not None:
            self._encoded = 0
            vars(self).pop("_fast", None)

    def bytes_of(self, ids: Array) -> bytes:
        """The text of tokens, for comparing lengths."""
        return bytes(self._fast.decode(ids)) if self._fast else self.decode(ids.tolist(), False).encode()

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return str(self._decoder.decode(ids, skip_special_tokens=skip_special_tokens))

    def _is_ordinary(self, text: str) -> bool:
        """The libraries know different Unicode versions, so normalising and new letters are not fast."""
        if "~" in text and marks.ESCAPE in text:
            return False
        if text.isascii() or _COMMON_LETTERS.fullmatch(text):
            return True
        try:
            others = text.encode().translate(None, _ASCII).decode()
        except UnicodeEncodeError:
            return False
        if not others.isprintable() and "Cn" in map(unicodedata.category, set(others)):
            return False
        return not self._normalizes or unicodedata.is_normalized("NFC", text)

    def _encode_any(self, text: str) -> Array:
        plain, controls = marks.unescaped(text), self._control.findall
        # Most escapes guard an end such as "<", which the next text does not complete.
        if self._fast is not None and self._is_ordinary(plain) and controls(plain) == controls(text):
            return self._fast.encode(plain)  # type: ignore[no-any-return]
        backend, names, renamed, never_text = self._reference
        text = marks.unescaped(self._control.sub(lambda token: names[token[0]], text))
        try:
            ids = backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # A lone surrogate, or a word outside a vocabulary with no unknown token.
            raise UsageError(
                f"The tokenizer cannot read the text of this conversation ({error}). "
                "Look for half of a surrogate pair, such as \\ud83d."
            ) from error
        if not never_text.isdisjoint(ids):
            token = backend.id_to_token(min(never_text.intersection(ids)))
            raise UsageError(f"This tokenizer cannot write {token} as text. Take it out of the message.")
        return np.fromiter(map(renamed.get, ids, ids), np.uint32, len(ids))

    @cached_property
    def _reference(self) -> tuple[Any, dict[str, str], dict[int, int], frozenset[int]]:
        """A tokenizer that knows control tokens only by names that no message can hold.

        So a spelled-out token is text, and every merge and word boundary is as in transformers. With it come
        each token's name, the ids that the names stand for, and the ids that text must not give.
        """
        tokenizers, vocabulary = require("tokenizers", "Processing chats"), self._vocabulary
        backend, control = vocabulary.open(), [token for token in vocabulary.added if token.special]
        backend.add_tokens(
            [
                tokenizers.AddedToken(Mark.CONTROL(t.id), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in control
            ]
        )
        backend.encode_special_tokens = True
        names = {token.content: Mark.CONTROL(token.id) for token in control}
        renamed = {backend.token_to_id(Mark.CONTROL(token.id)): token.id for token in control}
        unknown = vocabulary.named.get("unk_token")
        return backend, names, renamed, frozenset(t.id for t in control if t.content != unknown)

    @cached_property
    def _decoder(self) -> Any:
        return self._vocabulary.open(merges=False)


def _open_fast(vocabulary: Vocabulary) -> Any:
    """None where gigatoken does not know the splitting rule, or would pass over a merge."""
    gigatoken = require("gigatoken", "Processing chats")
    added = [msgspec.structs.replace(t, normalized=t.normalized and not t.special) for t in vocabulary.added]
    unnormalized: dict[str, Any] = (
        {"normalizer": None} if vocabulary.steps("normalizer") == [{"type": "NFC"}] else {}
    )
    try:
        backend = gigatoken.Tokenizer.from_json(
            vocabulary.to_json(added_tokens=added, **unnormalized)
        ).backend
    except (RuntimeError, ValueError):
        return None
    # A process's first call imports NumPy's interface. Threads that come in meanwhile would fail.
    backend.encode("")
    return backend if re.search(rf"merges_count: {vocabulary.merge_count}\b", repr(backend)) else None


def _is_tested(vocabulary: Vocabulary) -> bool:
    """gigatoken ignores settings that it does not know, so only the makes that the tests cover may pass."""
    model = vocabulary.settings
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") != "BPE" or model.get("dropout") or affixed:
        return False
    normalizers, splits = vocabulary.steps("normalizer"), vocabulary.steps("pre_tokenizer")
    if not model.get("byte_fallback"):
        return (
            normalizers in ([], [{"type": "NFC"}])
            and _is_byte_level(splits)
            and _are_matched_at_once(vocabulary.added)
        )
    # After the normalizer there is no space to split at.
    unsplit = all(step.get("pattern") == {"String": " "} and not step["invert"] for step in splits)
    plain = not any(t.lstrip or t.rstrip or t.single_word or t.normalized for t in vocabulary.added)
    return normalizers == [_SPACE_TO_BAR] and unsplit and plain and not model.get("ignore_merges")


def _is_byte_level(steps: list[dict[str, Any]]) -> bool:
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return False
    *splits, last = steps
    isolated = all((step.get("behavior"), step.get("invert")) == ("Isolated", False) for step in splits)
    patterns = [step.get("pattern", {}).get("Regex") for step in splits]
    return last["use_regex"] != bool(splits) and isolated and patterns in TESTED_SPLITS.values()


def _are_matched_at_once(added: tuple[AddedToken, ...]) -> bool:
    """`tokenizers` finds normalized tokens in a second pass, which matters where two overlap."""
    if any(token.lstrip or token.rstrip or token.single_word for token in added):
        return False
    firsts = {token.content[0] for token in added if token.special or not token.normalized}
    return all(firsts.isdisjoint(t.content[1:]) for t in added if t.normalized and not t.special)

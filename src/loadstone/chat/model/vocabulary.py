"""Read a model's tokenizer files into the tokenizer that transformers would build from them.

The words and merges, which are nearly all of a file, stay JSON here. Building them takes a second.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import FormatError, MissingFileError
from loadstone.extras import require
from loadstone.io.text import read_text

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
# From transformers' own table: the types whose tokenizer.json holds, whichever class their settings name.
TYPES_THAT_KEEP_THE_FILE = (
    *("smolvlm", "llava", "llava_next", "vipllava", "phi3", "phimoe", "stablelm", "gpt_bigcode"),
    *("granite", "granitemoe", "granitemoehybrid", "granitemoeshared"),
    *("olmo2", "olmo3", "olmo_hybrid", "flex_olmo", "minimax_m2", "nemotron"),
)
_NAMED = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_TABLES: tuple[str, ...] = ("vocab", "merges")
_NO_WORDS = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}


class AddedToken(msgspec.Struct, frozen=True):
    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _File(msgspec.Struct):
    model: dict[str, msgspec.Raw]
    added_tokens: list[AddedToken] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    where: str
    settings: dict[str, Any]
    """Those of the tokenizer's model, such as its "type"."""
    tables: dict[str, bytes] = field(repr=False)
    """Its "vocab" and "merges", as JSON."""
    merge_count: int
    pipeline: dict[str, Any]
    """The normalizer and the other steps, with their defaults filled in."""
    around: tuple[list[int], list[int]]
    """The ids that the post-processor puts before and after a text."""
    added: tuple[AddedToken, ...]
    named: dict[str, str]
    """The texts of "bos_token" and the like."""
    allowed: tuple[str, ...] = ()
    """The control tokens that messages may hold."""
    other_named: dict[str, str] = field(default_factory=dict)
    """The texts of the tokens that only some models name, such as "boi_token"."""
    markup: frozenset[str] = frozenset()
    """The control tokens that a message would mean as tokens, such as those of boxes. They are refused."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_words"}

    def steps(self, name: str) -> list[dict[str, Any]]:
        """The steps of the "normalizer" or the "pre_tokenizer", in order."""
        step = self.pipeline[name]
        return list(step.get("normalizers", step.get("pretokenizers", [step]))) if step else []

    def id_of(self, token: str) -> int | None:
        found = self._added_ids.get(token)
        return self._words.get(token) if found is None else found

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: token.id for token in self.added}

    @cached_property
    def _words(self) -> dict[str, int]:
        return _words_in(self.tables["vocab"])

    def to_json(self, *, merges: bool = True, **changes: Any) -> bytes:
        """As a tokenizer.json. Decoding needs no `merges`."""
        tables = {name: msgspec.Raw(table) for name, table in self.tables.items()}
        model: dict[str, Any] = self.settings | tables
        if not merges and "merges" in model:
            model["merges"] = []
        return msgspec.json.encode({"added_tokens": self.added, **self.pipeline, **changes, "model": model})

    def open(self, *, merges: bool = True) -> Any:
        """A new tokenizer of the `tokenizers` library."""
        return _parse(self.to_json(merges=merges), self.where)

    @property
    def described_names(self) -> dict[str, str]:
        """The named tokens as the fingerprint has them. The family describes its image and video tokens."""
        others = self.other_named.items()
        return self.named | {
            name: text for name, text in others if name not in ("image_token", "video_token")
        }

    @cached_property
    def digest(self) -> str:
        """A hash that leaves out the defaults which one version of tokenizers writes and another does not."""
        words, merges = (msgspec.json.decode(self.tables.get(name, b"[]")) for name in ("vocab", "merges"))
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        merges = list(dict.fromkeys(reversed(merges)))[
            ::-1
        ]  # Of two equal merges, tokenizers keeps the last.
        parts = [words, merges, msgspec.to_builtins(self.added), [self.pipeline[name] for name in _STEPS[:3]]]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class _AddedTokens:
    """Gives ids as the `tokenizers` library does, which ignores those in the file."""

    def __init__(self, words: dict[str, int]) -> None:
        self.words, self.by_text, self._next = words, dict[str, AddedToken](), len(words)

    def id_of(self, text: str) -> int | None:
        return self.by_text[text].id if text in self.by_text else self.words.get(text)

    def add(self, token: AddedToken) -> None:
        if token.content:
            number = self.id_of(token.content)
            number = self._next if number is None else number
            self.by_text[token.content] = msgspec.structs.replace(token, id=number)
            self._next = max(self._next, number + 1)


def read_vocabulary(model: Pretrained, control: list[str], given: str = "") -> Vocabulary:
    """The tokens in `control` are made special.

    `given` is a finished tokenizer as JSON, to take in place of the model's files.
    """
    tokenizers = require("tokenizers", "Processing chats")
    path = model.files.get("tokenizer.json")
    where = str(path or model.name)
    text = given or (read_text(path) if path else _from_merges(model, tokenizers).to_str())
    try:
        file = msgspec.json.decode(text, type=_File)
        tables = {name: bytes(file.model.pop(name)) for name in _TABLES if name in file.model}
        settings = {name: msgspec.json.decode(value) for name, value in file.model.items()}
        added = _AddedTokens(_words_in(tables.get("vocab", b"null")))
        merge_count = len(msgspec.json.decode(tables.get("merges", b"[]"), type=list[msgspec.Raw]))
    except msgspec.DecodeError as error:
        raise _unreadable(where, error) from error
    steps = _parse(msgspec.json.encode({**{n: getattr(file, n) for n in _STEPS}, "model": _NO_WORDS}), where)
    for token in file.added_tokens:
        added.add(token)
    if not given:
        _follow_class(steps, bool(settings.get("byte_fallback")), model, tokenizers)
        _add_listed_tokens(added, model)
    others = model.named_tokens
    named = {role: others.pop(role) for role in _NAMED if role in others}
    unlisted = [text for text in others.values() if text not in added.by_text]
    for text in [*named.values(), *_extra_special_tokens(model), *control, *unlisted]:
        if added.id_of(text) is not None and not (text in added.by_text and added.by_text[text].special):
            added.add(AddedToken(0, text, special=True))
    pipeline = json.loads(steps.to_str())
    return Vocabulary(
        where=where,
        settings=settings,
        tables=tables,
        merge_count=merge_count,
        pipeline={name: pipeline[name] for name in _STEPS},
        around=_added_around(steps),
        added=tuple(sorted(added.by_text.values(), key=lambda token: token.id)),
        named=named,
        other_named=others,
    )


def _words_in(table: bytes) -> dict[str, int]:
    """A Unigram model lists its words with their scores."""
    words = msgspec.json.decode(table, type=dict[str, int] | list[tuple[str, float]])
    return words if isinstance(words, dict) else {word: at for at, (word, _) in enumerate(words)}


def _parse(text: bytes, where: str) -> Any:
    tokenizers = require("tokenizers", "Processing chats")
    try:
        return tokenizers.Tokenizer.from_buffer(text)
    except Exception as error:  # tokenizers has no error class of its own.
        raise _unreadable(where, error) from error


def _unreadable(where: str, error: Exception) -> FormatError:
    return FormatError(
        f"{where}: not a tokenizer that can be read ({error}). Restore the file, or upgrade tokenizers."
    )


def _added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    encoding = tokenizer.encode("a")
    own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])


def _follow_class(tokenizer: Any, falls_back_to_bytes: bool, model: Pretrained, tokenizers: Any) -> None:
    """transformers 5 builds some classes anew, and takes only the vocabulary from tokenizer.json."""
    kind, model_type = _class_of(model), model.config.text("model_type")
    if kind == "GPT2Tokenizer" and model_type not in TYPES_THAT_KEEP_THE_FILE:
        tokenizer.pre_tokenizer = _gpt2_words(model, tokenizers)  # The file may set digits apart.
    elif kind == "LlamaTokenizer" and model_type == "llama" and falls_back_to_bytes:
        # The file may put a space after every special token.
        scheme = "always" if model.tokenizer.flag("legacy", False) else "first"
        scheme = scheme if model.tokenizer.flag("add_prefix_space", True) else "never"
        tokenizer.normalizer = tokenizers.normalizers.Sequence([])
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _class_of(model: Pretrained) -> str:
    return model.tokenizer.text("tokenizer_class").removesuffix("Fast")


def _from_merges(model: Pretrained, tokenizers: Any) -> Any:
    """Build the tokenizer of a folder that was saved with a slow one."""
    merges, kind = model.files.get("merges.txt"), _class_of(model)
    if kind not in ("Qwen2Tokenizer", "GPT2Tokenizer") or merges is None:
        raise MissingFileError(
            f"{model.name}: there is no tokenizer.json. Copy it from the base model, or write it with "
            "transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    lines = read_text(merges).replace("\r\n", "\n").split("\n")
    pairs = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    words = model.section("vocab").values
    try:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, pairs))
    except Exception as error:
        raise FormatError(f"{merges}: it does not fit vocab.json ({error}). Restore both files.") from error
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.pre_tokenizer = _gpt2_words(model, tokenizers)
    if kind == "Qwen2Tokenizer":
        steps = tokenizers.pre_tokenizers
        split = steps.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.pre_tokenizer = steps.Sequence(
            [split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
    return tokenizer


def _gpt2_words(model: Pretrained, tokenizers: Any) -> Any:
    prefix_space = model.tokenizer.flag("add_prefix_space", False)
    return tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)


def _add_listed_tokens(added: _AddedTokens, model: Pretrained) -> None:
    """Add the tokens that only tokenizer_config.json or added_tokens.json lists."""
    listed = model.tokenizer.section("added_tokens_decoder")
    entries = {int(key): listed.section(key).values for key in listed.values if key.isdecimal()}
    if not entries:
        by_text = model.section("added_tokens")
        entries = {by_text.integer(text, 0, least=0): {"content": text} for text in by_text.values}
    present = {token.id for token in added.by_text.values()}
    for number, entry in sorted(entries.items()):
        if number in present:
            continue
        text = str(entry.get("content"))
        flags = {name: bool(entry[name]) for name in _FLAGS if name in entry}
        added.add(AddedToken(number, text, **{"normalized": not flags.get("special"), **flags}))
        if added.id_of(text) != number:
            raise FormatError(
                f"{listed.where}: {json.dumps(text)} has the id {number}, which does not follow from the "
                "vocabulary. Take all tokenizer files from one model."
            )


def _extra_special_tokens(model: Pretrained) -> list[str]:
    found: list[Any] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        tokens = model.tokenizer.get(key)
        found += tokens.values() if isinstance(tokens, dict) else tokens if isinstance(tokens, list) else []
    return [str(token.get("content") if isinstance(token, dict) else token) for token in found]

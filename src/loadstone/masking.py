"""The one rule that keeps credentials and home folders out of what loadstone writes or prints.

A name says that a value may be a credential, and the value is then hidden unless its shape shows that it
is something else. Some values are credentials by their shape alone. Masking twice changes nothing more.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import Any

MASK = "***"


class _Risk(IntEnum):
    """What a name says about its value."""

    NONE = 0
    KEY = 1  # `wandb_key`, and also `text_key`, which names a column
    TOKEN = 2  # `hub_token`, and also `think_token`, which is in a vocabulary
    SECRET = 3


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credential|cookie|webhook)s?\b|\b(creds|authorization|bearer)\b"
    r"|(api|access|private|auth|account|licen[cs]e|signing|encryption|subscription) ?(key|token)s?\b"
    r"|\b(pass|pwd|pw|auth)$"
)
_TOKEN_NAME = re.compile(r"token$|\b(pat|jwt|sas)$")
_KEY_NAME = re.compile(r"(key|token)s?\b|\b(sig|signature|session|auth|oauth)\b")
_TOKENIZER_ROLE = re.compile(r"\b(bos|eos|pad|unk|sep|cls|mask|stop|image|video|audio|special) tokens?$")

_PATH = re.compile(r"(~|\.{1,2}|[A-Za-z]:)?[/\\][\w./\\-]*|[\w./\\-]+\.[a-z]{2,5}")
_VOCABULARY = re.compile(r"[<\[].*[>\]]|^\W*$|^.{0,3}$|[^\x20-\x7e]", re.DOTALL)
_PROSE = re.compile(r"[\s,(\\]")
_NAME_PART = re.compile(r"([A-Z]{0,4}[a-z]{0,14}([A-Z][a-z]{1,14}){0,3}|[a-z][A-Z]{1,3})\d{0,2}")
_NOT_A_VALUE = re.compile(r"true|false|none|null|value|name|\.\.\.|\$\{?\w+\}?", re.IGNORECASE)


@lru_cache(maxsize=4096)
def _risk_of(name: str) -> _Risk:
    words = " ".join(_WORD.findall(name[-200:])).lower()
    if _SECRET_NAME.search(words):
        return _Risk.SECRET
    if _TOKENIZER_ROLE.search(words):
        return _Risk.NONE
    if _TOKEN_NAME.search(words):
        return _Risk.TOKEN
    return _Risk.KEY if _KEY_NAME.search(words) else _Risk.NONE


def _looks_random(text: str) -> bool:
    """Generated text changes between cases and digits far more often than words in CamelCase do."""
    kinds = [2 * c.isupper() + c.islower() for c in text if c.isalnum()]
    return {1, 2} <= set(kinds) and sum(a != b for a, b in pairwise(kinds)) > 0.38 * len(kinds)


def _is_plain_name(text: str) -> bool:
    """Such as `input_ids`, `val/top1`, `CelebA` or `gamma=weight`."""
    return len(text) < 64 and all(_NAME_PART.fullmatch(part) for part in re.split(r"[_./:=^]", text))


def _hides(risk: _Risk, text: str) -> bool:
    if risk is _Risk.NONE or not text or _NOT_A_VALUE.fullmatch(text):
        return False
    if len(text) < 300 and _PATH.fullmatch(text) and not _looks_random(text):
        return False
    if risk is _Risk.SECRET:
        return True
    if len(text) < 100 and _VOCABULARY.search(text):
        return False
    return risk is _Risk.TOKEN or not (_is_plain_name(text) or _PROSE.search(text))


_URL = re.compile(r"(?<=[A-Za-z0-9])://[^\s\"'<>]+")
# A password may hold a slash, as AWS secrets do. It is not a port, which is all digits.
_USER = re.compile(r"://(?:[^/:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@)")
_PARAMETER = re.compile(r"(?<=[?&#;])(?:([^?&#;=]*)=)?([^&#]*)")
_PATH_SEGMENT = re.compile(r"(?<=[/:])[\w-]{20,}(?=/|$)")
_ISSUED = re.compile(
    r"(?<![\w/\\.-])(?:"
    r"(?:hf_|gh[a-z]_)[A-Za-z0-9]{20,}|(?:sk|xox[a-z]|glpat)-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?P<other>(?:[a-z0-9]{2,10}[_-]){1,2}[A-Za-z0-9]{24,}[\w-]*)"
    r")(?![\w/\\-]|\.\w)"
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,40}-----|\Z)", re.S
)
_BEARER = re.compile(r"(\bBearer |\bAuthorization: \w+ )(?![a-z]{1,12}\b(?![\w.~+/=-]))[\w.~+/=-]{4,}")
_VALUE = re.compile(r"(?P<quote>\\?[\"'])(?P<quoted>[^\n]{0,4096}?)(?P=quote)|(?P<bare>[^\s\"'&,;(){}\[\]]+)")
# Each finds a name. Its value is matched only if the name is a risk, so that it can hold further names.
_ASSIGNMENTS = (
    re.compile(r"(?<![\w.-])([\w.-]+)(?:\\?[\"'])?(?:=| = |: ?(?=\\?[\"']))"),
    re.compile(r"(?<![\w-])--([\w.-]+) +(?!-)"),
    re.compile(r"^[ \t]*([\w.-]+): +(?=\S+\r?$)", re.MULTILINE),
)


def _mask_parameter(found: re.Match[str]) -> str:
    name, value = found[1], found[2]
    if not value or (_risk_of(name or "") is _Risk.NONE and (value.isdigit() or _is_plain_name(value))):
        return found[0]
    return MASK if name is None else f"{name}={MASK}"


def _mask_url(found: re.Match[str]) -> str:
    url = found[0].rstrip(".,:;)]}\\")
    ending = found[0][len(url) :]
    if user := _USER.match(url):
        url = f"://{MASK}@{url[user.end() :]}"
    path = re.split(r"[?#]", url, maxsplit=1)[0]
    query = _PARAMETER.sub(_mask_parameter, url[len(path) :])
    return _PATH_SEGMENT.sub(lambda part: MASK if _looks_random(part[0]) else part[0], path) + query + ending


def _mask_assignments(text: str, names: re.Pattern[str]) -> str:
    parts, done = [], 0
    for name in names.finditer(text):
        if name.start() < done or not (risk := _risk_of(name[1])):
            continue
        if value := _VALUE.match(text, name.end()):
            group = "bare" if value["bare"] else "quoted"
            is_count = risk < _Risk.SECRET and value[group].isdigit()
            if not is_count and _hides(risk, value[group]):
                parts += [text[done : value.start(group)], MASK]
                done = value.end(group)
    return "".join(parts) + text[done:]


def mask_credentials(text: str) -> str:
    """Hide credentials in URLs, issued tokens, and values after names such as `--api-key`. Paths stay."""
    if len(text) < 20 and not re.search("[:= ]", text):
        return text
    text = _URL.sub(_mask_url, _PRIVATE_KEY.sub(MASK, text))
    text = _ISSUED.sub(lambda m: m[0] if m["other"] and not _looks_random(m[0]) else MASK, text)
    text = _BEARER.sub(rf"\1{MASK}", text)
    for names in _ASSIGNMENTS:
        text = _mask_assignments(text, names)
    return text


_PATH_START = r"(?:(?<![\w.~/\\*\]-])|(?<=file://))"
_ANY_HOME = re.compile(
    _PATH_START + r"(?:/(?:home\d*|Users)/[\w.@-]*\w|/root(?![\w.-])"
    r"|(?:/[\w.-]+){0,3}?/(?:home[s\d]*|[Uu]sers)/[\w.@-]+(?=/)"
    r"|[A-Za-z]:[\\/]{1,2}Users[\\/]{1,2}(?:[\w. -]{1,64}(?=[\\/])|[\w.-]*\w))"
)


def _mask_own_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/\\")
    if len(home) < 3 or home not in text:
        return text
    return re.sub(_PATH_START + re.escape(home) + r"(?![\w-]|\.\w)", "~", text)


def mask_message(text: str) -> str:
    """For errors and warnings, whose paths must still lead to the file: only our own home becomes `~`."""
    return _mask_own_home(mask_credentials(text))


def mask_text(text: str) -> str:
    """For text that is stored or passed on: hide credentials, and write anyone's home folder as `~`."""
    text = mask_message(text)
    return _ANY_HOME.sub("~", text) if "/" in text or "\\" in text else text


def _entries(value: Any, risk: _Risk) -> Iterator[tuple[Any, Any, _Risk]]:
    """The key, the item and the item's risk, for each entry of a mapping or a list."""
    if isinstance(value, Mapping):
        inherited = risk if risk is _Risk.SECRET else _Risk.NONE
        for key, item in value.items():
            yield key, item, max(inherited, _risk_of(key)) if isinstance(key, str) else inherited
        return
    before = None
    for position, item in enumerate(value):
        # The item before names this one in a command line, and in a pair.
        is_named = isinstance(before, str) and (before.startswith("--") and "=" not in before)
        is_named |= isinstance(before, str) and len(value) == 2 and _risk_of(before) is _Risk.SECRET
        is_option = isinstance(item, str) and item.startswith("--")
        yield position, item, max(risk, _risk_of(str(before))) if is_named and not is_option else risk
        before = item


def _masked(value: Any, risk: _Risk, masked_text: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return MASK if _hides(risk, value) else masked_text(value)
    if isinstance(value, PurePath):
        return value if (text := mask_text(str(value))) == str(value) else text
    if isinstance(value, Mapping):
        masked: dict[Any, Any] = {}
        for key, item, item_risk in _entries(value, risk):
            shown = masked_text(key) if isinstance(key, str) else key
            masked[f"{shown}#{len(masked)}" if shown in masked else shown] = _masked(
                item, item_risk, masked_text
            )
        return masked
    if isinstance(value, list | tuple):
        items = [_masked(item, item_risk, masked_text) for _, item, item_risk in _entries(value, risk)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, bytes):
        return MASK if _hides(risk, value.decode("latin-1")) else value
    is_pin = risk is _Risk.SECRET and type(value) is int and value >= 1000
    return MASK if is_pin else value


def mask(value: Any, *, name: str = "") -> Any:
    """A copy of plain data with its secrets replaced by `MASK`, and `mask_text` applied to other text.

    Args:
        value: Dicts, lists, tuples and scalars. Other objects are not looked into, so convert them first.
        name: The name that `value` itself is kept under.
    """
    return _masked(value, _risk_of(name), cache(mask_text))  # a file can repeat one long text many times


def masked_names(value: Any, masked: Any, name: str = "") -> list[str]:
    """The dotted names of the values that differ between `value` and `masked = mask(value)`, for a note."""
    if isinstance(masked, dict):
        inner = zip(masked, value.values(), masked.values(), strict=True)
    elif isinstance(masked, list | tuple):
        inner = zip(range(len(masked)), value, masked, strict=True)
    else:
        return [name] if isinstance(masked, str) and masked != value else []
    return [found for key, a, b in inner for found in masked_names(a, b, f"{name}.{key}".lstrip("."))]

"""The errors for columns that are not read. A mapping is tried on the rows before it is advised."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from loadstone.chat.messages.accounting import CHOICES, MARK, SPANS, TEXT, Verdict
from loadstone.chat.messages.parser import is_turn
from loadstone.chat.messages.row_formats.column_names import meaning_of
from loadstone.chat.messages.row_formats.columns import (
    MEDIA_COLUMNS,
    OPTION_COLUMNS,
    QUESTION_COLUMNS,
    STANDARD_NAME,
    Columns,
    column_of,
)
from loadstone.chat.messages.row_formats.table import CLEAR_ANSWERS, has_turns
from loadstone.chat.messages.row_values import describe_value, is_empty, without_nulls, words_of

Fix = dict[str, str | None]

_MOST_SHOWN = 20
_AS_INPUT = 'A column that is mapped to "input" is added to the question.'
_SPEAKERS = {"q": "prompt", "user": "prompt", "human": "prompt", "a": "response", "assistant": "response"}


class Rows(NamedTuple):
    examples: Sequence[Mapping[str, Any]]
    """Those that show the fault. A fix must make them good."""
    others: Sequence[Mapping[str, Any]] = ()
    """Rows with other columns, which the same fix should cover."""


class _Schema(Protocol):
    @property
    def columns(self) -> Columns: ...
    def findings_with(self, mapping: Mapping[str, str | None], rows: Rows) -> list[Verdict] | None: ...


def _quoted(name: str | None) -> str:
    """As Python and JSON both read it, and with nothing that a terminal would act on."""
    if name is None:
        return "None"
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    return (
        '"' + "".join(c if c.isprintable() or ord(c) > 0xFFFF else f"\\u{ord(c):04x}" for c in escaped) + '"'
    )


def as_options(columns: Columns, fix: Mapping[str, str | None]) -> str:
    """The whole `columns` for Python, and the flags to add on the command line."""
    pairs = ", ".join(f"{_quoted(old)}: {_quoted(new)}" for old, new in {**columns.given, **fix}.items())
    flags = " ".join("--column " + shlex.quote(f"{old}={new or ''}") for old, new in fix.items())
    return f"columns={{{pairs}}}" + (f" ({flags})" if flags.isprintable() else "")


def _source(found: Verdict) -> str:
    """The key to map. That of a medium's bytes or path is the record around them."""
    name = found.column + found.path.removeprefix(found.column).partition("[]")[0]
    parent, _, last = name.rpartition(".")
    return parent if name != found.column and last in ("path", "url", "bytes", "array") else name


def _wanted(findings: Sequence[Verdict], fix: Fix) -> dict[str, str]:
    # Beside choices, a number is more likely the index of the answer than the answer.
    has_choices = "input" in fix.values() or any(each.kind == CHOICES for each in findings)
    return {
        _source(each): each.target
        for each in findings
        if each.target and "[]" not in each.column
        if not (has_choices and each.target == "response" and not isinstance(each.value, str))
    }


def _with_known_media(schema: _Schema, wanted: dict[str, str], rows: Rows) -> dict[str, str]:
    """A mapped column of media wins over the known one, unless that is mapped too."""
    targets = set(MEDIA_COLUMNS).intersection(wanted.values())
    keys = (key for row in (*rows.examples, *rows.others) for key in without_nulls(row))
    own = (key for key in keys if STANDARD_NAME.get(key) in targets and key not in schema.columns.given)
    return {key: STANDARD_NAME[key] for key in own} | wanted


def _completed(schema: _Schema, fix: Fix, rows: Rows) -> Fix | None:
    """`fix`, with a mapping for whatever else can be read, and None for the rest. None if nothing works."""
    for _ in range(3):  # Once a video is read, the columns beside it may turn out to be its options.
        if not (left := schema.findings_with(fix, rows)):
            return None if left is None else fix
        wanted = {old: new for old, new in _wanted(left, fix).items() if old not in fix}
        for trial in (wanted, *({old: new} for old, new in wanted.items())):
            trial = _with_known_media(schema, trial, rows)
            after = schema.findings_with({**fix, **trial}, rows)
            # A mapping that only pushes out the column of that name reads nothing more.
            if (
                trial
                and after is not None
                and not any(
                    each.column in trial or STANDARD_NAME.get(each.column) in trial.values() for each in after
                )
            ):
                fix = {**fix, **trial}
                break
        else:
            break
    left = schema.findings_with(fix, rows) or []
    if any(each.kind in SPANS for each in left) and any(new in OPTION_COLUMNS for new in fix.values()):
        return None  # It would read one end of a span, and drop the other.
    fix = fix | dict.fromkeys(each.column for each in left)
    return fix if schema.findings_with(fix, rows) == [] else None


def listing(findings: Sequence[Verdict], places: Sequence[str] = ()) -> str:
    """Each column, with an example. `places` says where each finding was made."""
    firsts: dict[str, str] = {}
    for each, place in zip(findings, places or [""] * len(findings), strict=True):
        shown = describe_value(each.value) if isinstance(each.value, str | int | float | list | dict) else ""
        example = f", such as {shown}" * bool(shown) + f" in {place}" * bool(place)
        firsts.setdefault(each.column, f"{_quoted(each.path[:200])} holds {each.kind}{example}")
    lines = list(firsts.values())[:_MOST_SHOWN] + ["and more"] * (len(firsts) > _MOST_SHOWN)
    count = "a column" if len(firsts) == 1 else f"{len(firsts)} columns"
    return f"{count} would not reach the model: {'; '.join(lines)}."


def for_unread(schema: _Schema, findings: Sequence[Verdict], rows: Rows, places: Sequence[str] = ()) -> str:
    names = list(dict.fromkeys(each.column for each in findings))
    is_many, it = len(names) > _MOST_SHOWN, "it" if len(names) == 1 else "them"
    steps = []
    reading = _completed(schema, {}, rows) if _wanted(findings, {}) else None
    if reading and any(reading.values()):
        steps.append(f"To read {it}, pass {as_options(schema.columns, reading)}.")
    texts = (each for each in findings if each.kind == TEXT and not each.target and "[]" not in each.column)
    passages = [_source(each) for each in texts if meaning_of(each.path).column != "response"]
    added: Fix = dict.fromkeys(passages, "input")
    if passages and not is_many and (adding := _completed(schema, added, rows)):
        shown = ", ".join(map(_quoted, added))
        steps.append(f"To add {shown} to the question, pass {as_options(schema.columns, adding)}.")
        passages = []
    if medium := next((SPANS[each.kind] for each in findings if each.kind in SPANS), None):
        steps.append(
            f'To use only a span, convert it to seconds, in columns that you map to "{medium}.start" and to '
            f'"{medium}.end" or "{medium}.duration".'
        )
    ignoring: Fix = dict.fromkeys("*" if is_many else names)
    if schema.findings_with(ignoring, rows) is not None:
        steps.append(f"To ignore {it}, pass {as_options(schema.columns, ignoring)}.")
        if not (is_many or any("[]" in name for name in names)):
            steps.append(f"To have {it} beside each sample, add keep=[{', '.join(map(_quoted, names))}].")
    elif not steps:
        steps.append(
            'The rows also lack an answer or a medium. In `columns`, map the answer\'s column to "response", '
            'pictures to "images", and what the model is not to see to None.'
        )
    if passages:
        steps.append(_AS_INPUT)
    if any(each.kind == CHOICES and not each.target for each in findings):
        steps.append('To train on choices, give each answer as its letter, and map the choices to "input".')
    if any(each.kind == MARK for each in findings):
        steps.append('An answer is learned whole or not at all: "weight": 0 on its turn leaves it out.')
    elif any("[]" in name for name in names):
        steps.append("A turn's text and media belong in its content.")
    return " ".join([listing(findings, places), *steps])


def for_mixed_splits(schema: _Schema, path: str, names: Sequence[str]) -> str:
    return (
        f"{_quoted(path)} mixes the splits {' and '.join(map(describe_value, names))}, so held-out rows "
        f"would be trained on. Give each split a file of its own, or to use all rows pass "
        f"{as_options(schema.columns, {path: None})}."
    )


def _by_names(row: Mapping[str, Any]) -> Fix:
    """The columns whose names or types say what they hold. Two that claim one role say nothing."""
    claims: dict[str, list[str]] = {}
    for key, value in without_nulls(row).items():
        words = words_of(key := str(key))
        words = words[:-1] if words[1:] and words[-1] == "text" else words  # as in "input_text"
        role = meaning_of(key).column or meaning_of("_".join(words)).column or _SPEAKERS.get("".join(words))
        role = role or ("system" if words[-1:] == ("system",) else None)
        if has_turns(value) and role not in ("response", "chosen", "rejected", "prompt"):
            role = "messages"
        if role and not is_empty(value) and role not in MEDIA_COLUMNS:
            claims.setdefault(role, []).append(key)
    if "prompt" not in claims and "input" in claims:
        claims["prompt"] = claims.pop("input")
    exact = {
        role: [key for key in keys if key.lower() in STANDARD_NAME] or keys for role, keys in claims.items()
    }
    return {keys[0]: role for role, keys in exact.items() if len(keys) == 1 and keys[0] not in STANDARD_NAME}


def for_unknown_format(schema: _Schema, rows: Rows) -> str:
    """The rest of a sentence that starts with "the row"."""
    row = without_nulls(rows.examples[0])
    keys = ", ".join(_quoted(str(key)[:40])[1:-1] for key in list(row)[:_MOST_SHOWN]) or "none"
    if is_turn(row):
        return 'is a single turn. Give each conversation as a list of turns, or under "messages".'
    for key, value in row.items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and any(
            STANDARD_NAME.get(name) in ("messages", "prompt") for name in first
        ):
            return f"has the rows wrapped in an object, under {_quoted(str(key)[:40])}. Save that list alone."
    if len(row) > 1 and all(isinstance(each, dict) and column_of(each, "prompt") for each in row.values()):
        return "is an object with a row under each key. Save its values as a list."
    if column_of(row, "chosen"):
        return 'has its answer under "chosen". For preference data, pass task="preference".'
    if missing := [
        name for name in schema.columns.names if name.partition(".")[0] not in row and name not in row
    ]:
        return f"has no column {_quoted(missing[0])} (its keys: {keys}). Check the mapped names."
    start = f"is in no known format (its keys: {keys})."
    fix = {old: new for old, new in _by_names(row).items() if old not in schema.columns.given}
    if fix and (whole := _completed(schema, fix, rows)):
        left = ", ".join(_quoted(name) for name, new in whole.items() if new is None)
        leaves = f" That leaves out {left}. {_AS_INPUT}" * bool(left)
        return f"{start} To read it as its names say, pass {as_options(schema.columns, whole)}.{leaves}"
    if any(key in CLEAR_ANSWERS for key in row) and not rows.examples[0].keys().isdisjoint(QUESTION_COLUMNS):
        return f"has an answer, but its question is missing or empty (its keys: {keys}). Fill that in."
    plain = " For text that takes no template, pass plain_text=True (--plain-text)." if "text" in row else ""
    return (
        f'{start} With `columns`, map the question\'s column to "prompt", the answer\'s to "response" and '
        f'any media to "images", "videos" or "audios" (--column NAME=prompt).{plain}'
    )

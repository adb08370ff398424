"""Which keys a conversion keeps, and what it calls them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import translate
from itertools import islice
from typing import Any

from loadstone.errors import UsageError

WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What torch.compile, activation checkpointing and FSDP put into keys, at any depth."""

Patterns = str | Iterable[str]


def matching(keys: Collection[str], patterns: Patterns | None, option: str) -> set[str]:
    """A pattern matches a whole key, or a dotted path that it lies under. Each must match some key."""
    matched: set[str] = set()
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    for pattern in () if not patterns else patterns if is_many else [patterns]:
        if not isinstance(pattern, str):
            raise UsageError(f"{option} takes patterns such as 'encoder.*', not {pattern!r}.")
        whole = re.compile(f"{translate(pattern)}|{translate(pattern.removesuffix('.') + '.*')}")
        if not (found := {key for key in keys if key == pattern or whole.match(key)}):
            raise UsageError(f"No key matches {option} {pattern!r}. {_example(keys)}")
        matched |= found
    return matched


def listed(keys: Collection[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(keys) - 3:,} more" if len(keys) > 3 else ""
    return ", ".join(islice(keys, 3)) + more


def _example(keys: Collection[str]) -> str:
    return f"The first key is {next(iter(keys), '')!r}."


def kept_keys(keys: Collection[str], include: Patterns, exclude: Patterns) -> list[str]:
    included, excluded = matching(keys, include, "--include"), matching(keys, exclude, "--exclude")
    if not (wanted := (included or set(keys)) - excluded) and keys:
        raise UsageError("--exclude leaves no tensor to write. Check its patterns.")
    return [key for key in keys if key in wanted]


def with_keys(values: Mapping[str, Any], new_key: Callable[[str], str], advice: str) -> dict[str, Any]:
    old_keys: dict[str, str] = {}
    for key in values:
        if (first := old_keys.setdefault(new := new_key(key), key)) != key:
            raise UsageError(f"From {first!r} and {key!r}, two tensors would be named {new!r}. {advice}")
    return {new: values[key] for new, key in old_keys.items()}


def without_inner_wrappers(values: Mapping[str, Any]) -> Mapping[str, Any]:
    def plain(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in WRAPPERS)

    has_any = any(wrapper in key for key in values for wrapper in WRAPPERS)
    return with_keys(values, plain, "Keep one of them with --exclude.") if has_any else values


def stripped(values: Mapping[str, Any], prefix: str | None) -> Mapping[str, Any]:
    if not prefix:
        return values
    if prefix.strip(".") in WRAPPERS:
        return renamed(values, {prefix: ""})
    # "module" means "module.", and must not eat the start of "modules.0".
    start = f"{prefix}." if any(key.startswith(f"{prefix}.") for key in values) else prefix
    if not any(key.startswith(start) for key in values):
        raise UsageError(f"No key starts with {start!r}. {_example(values)}")
    return with_keys(values, lambda key: key.removeprefix(start) or key, "Keep the prefix.")


def renamed(values: Mapping[str, Any], rules: Mapping[str, str] | None) -> Mapping[str, Any]:
    """Replace whole dotted parts, anywhere in a key or after "^" at its start. No result is renamed again."""
    if not rules:
        return values
    if not isinstance(rules, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str) and old.strip(".") for old, new in rules.items()
    ):
        raise UsageError("rename_keys must map old parts of keys to new ones, such as {'gamma': 'weight'}.")
    # With a dot after every part, the last part is like any other.
    olds = sorted(rules, key=lambda old: (-len(old.strip("^.")), not old.startswith("^")))
    pattern = re.compile(
        "|".join(
            f"({'^' if old.startswith('^') else '(?<![^.])'}{re.escape(_dotted(old.removeprefix('^')))})"
            for old in olds
        )
    )
    unused = dict.fromkeys(rules)

    def replacement(found: re.Match[str]) -> str:
        old = olds[(found.lastindex or 1) - 1]
        unused.pop(old, None)
        return _dotted(rules[old])

    result = with_keys(values, lambda key: pattern.sub(replacement, f"{key}.")[:-1], "Change the renaming.")
    if "" in result:
        raise UsageError("The renaming leaves nothing of one key. To drop a tensor, use --exclude.")
    if unused:
        raise UsageError(f"No key has {next(iter(unused))!r} as whole dotted parts. {_example(values)}")
    return result


def _dotted(parts: str) -> str:
    return f"{parts.strip('.')}." if parts.strip(".") else ""

"""Settings and scores as people compare and read them."""

import json
from collections.abc import Mapping
from typing import Any

ABSENT = object()


def show_number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def show_value(value: object, absent: str = "") -> str:
    """A setting on one line. Objects from pickles read like the calls that would make them."""
    if value is ABSENT:
        return absent
    return value if isinstance(value, str) else _nested(value)


def _nested(value: object) -> str:
    if isinstance(value, dict) and isinstance(name := value.get("__class__"), str):
        fields = ", ".join(f"{key}={_nested(item)}" for key, item in value.items() if key != "__class__")
        return f"{name.rpartition('.')[2]}({fields})"
    if isinstance(value, dict):
        pairs = sorted(f"{_nested(key)}: {_nested(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_nested, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def identity(value: object) -> str:
    """1 and 1.0 are one value, and so is a class before and after its package was renamed."""
    if type(value) in (int, str, bool):
        return repr(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is ABSENT else _nested(value)


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "__class__":
            inner = {prefix[:-1]: str(value).rpartition(".")[2]} if prefix else {}
        elif isinstance(value, dict) and value:
            inner = flatten(value, f"{prefix}{key}.")
        else:
            inner = {f"{prefix}{key}": value}
        for path, item in inner.items():
            while path in flat:
                path += "~"
            flat[path] = item
    return flat


def inside(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The dict that was flattened under `name`."""
    return {key.removeprefix(f"{name}."): value for key, value in flat.items() if key.startswith(f"{name}.")}


def changed(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that differs, by its dotted name."""
    before, after = flatten(old), flatten(new)
    pairs = {key: (before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if identity(pair[0]) != identity(pair[1])}


def differences(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[str]:
    return [show_change(key, pair) for key, pair in changed(old, new).items()]


def show_change(key: str, pair: tuple[Any, Any]) -> str:
    return f"{key}: {' -> '.join('(not set)' if value is ABSENT else _nested(value) for value in pair)}"

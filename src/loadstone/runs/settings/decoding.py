"""Reading settings.json, which needs neither NumPy nor torch."""

from typing import Any

from loadstone.errors import FormatError


def settings_from_json(encoded: object, path: object) -> dict[Any, Any]:
    try:
        settings = _decode(encoded)
    except (TypeError, ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise FormatError(f"{path}: it does not hold an object of settings. Fix the file or restore it.")
    return settings


def _decode(node: Any) -> Any:
    match node:
        case {"$float": text}:
            return float(text)
        case {"$dict": pairs}:
            return {key: _decode(item) for key, item in pairs}
        case dict():
            return {key: _decode(item) for key, item in node.items()}
        case list():
            return [_decode(item) for item in node]
    return node

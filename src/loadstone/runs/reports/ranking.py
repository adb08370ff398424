"""The settings in the report's ranking, which must fit the page however many of them differ."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from loadstone.runs.reports.comparison import Comparison
from loadstone.runs.settings.differences import ABSENT, flatten, identity, show_value

MAX_VALUE_CHARACTERS = 60
_TABLE_CHARACTERS = 110


def folded(comparison: Comparison) -> dict[str, list[Any]]:
    """The settings that differ. A dict that only some runs have is one, less the keys that vary in it."""
    groups = [set(_groups(flatten(each.settings))) for each in comparison.entries if each.has_known_settings]
    in_all = set.intersection(*groups) if groups else set()
    homes = {}
    for key, values in comparison.varied.items():
        if len({identity(value) for value in values if value is not ABSENT}) == 1:
            homes[key] = next((name for name in _groups([key]) if name not in in_all), key)
    sizes = Counter(homes.values())
    settings: dict[str, list[Any]] = {}
    for key, values in comparison.varied.items():
        home = homes.get(key, key)
        if home == key or (sizes[home] == 1 and home not in comparison.varied):
            settings[key] = values
        elif home not in comparison.varied:  # or else it shows the dict already
            dicts = settings.setdefault(home, [ABSENT] * len(values))
            for index, value in enumerate(values):
                if value is not ABSENT:
                    dicts[index] = {} if dicts[index] is ABSENT else dicts[index]
                    dicts[index][key.removeprefix(f"{home}.")] = value
    return settings


def _groups(keys: Iterable[str]) -> list[str]:
    """The dotted names above `keys`, outermost first."""
    return [key[:end] for key in keys for end, character in enumerate(key) if character == "."]


def fits_in_columns(settings: dict[str, list[Any]]) -> bool:
    widths = (
        max(len(name), *(min(len(show_value(value)), MAX_VALUE_CHARACTERS) for value in values)) + 2
        for name, values in settings.items()
    )
    return sum(widths) <= _TABLE_CHARACTERS


def usual_values(settings: dict[str, list[Any]]) -> dict[str, Any]:
    """The value of each setting that more than half of the runs have, where there is one."""
    return {
        name: next(value for value in values if identity(value) == usual)
        for name, values in settings.items()
        for usual, count in Counter(map(identity, values)).most_common(1)
        if 2 * count > len(values)
    }


def unusual(settings: dict[str, list[Any]], usual: dict[str, Any]) -> list[dict[str, Any]]:
    """For each run, its settings with another value than the usual one."""
    return [
        {
            name: value
            for name, value in zip(settings, values, strict=True)
            if identity(value) != identity(usual.get(name, ABSENT))
        }
        for values in zip(*settings.values(), strict=True)
    ]

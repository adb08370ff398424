"""Python 2 spellings of standard names. Python 3 writes them too, at protocols 0 to 2."""

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING


def modern_name(module: str, name: str) -> tuple[str, str]:
    return NAME_MAPPING.get((module, name)) or (IMPORT_MAPPING.get(module, module), name)

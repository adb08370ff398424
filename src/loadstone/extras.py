"""Imports of optional packages, with the install command when one is missing."""

from importlib import import_module
from typing import Any

from loadstone.errors import MissingDependencyError

_EXTRA_OF = {
    "av": "video",
    "fsspec": "chat",
    "gigatoken": "chat",
    "huggingface_hub": "chat",
    "jinja2": "chat",
    "loky": "chat",
    "pyarrow": "chat",
    "tokenizers": "chat",
    "gcsfs": "remote",
    "botocore": "remote",
    "gguf": "gguf",
    "pillow_heif": "heic",
    "matplotlib": "plot",
    "tensorboardX": "plot",
    "ray": "ray",
    "lz4": "lz4",
    "backports": "zstd",
}


def require(module: str, purpose: str) -> Any:
    """Import `module`, which `purpose` (such as "Reading video") needs."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        extra = _EXTRA_OF.get(package)
        command = f'pip install ".[{extra}]" in the loadstone folder' if extra else f"pip install {package}"
        raise MissingDependencyError(
            f"{purpose} needs the package {package} ({error}). Run {command}."
        ) from error

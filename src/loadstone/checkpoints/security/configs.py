"""Code in the files beside a model's weights: what its configs name, and what its templates hold."""

from collections.abc import Iterator
from typing import Any

from loadstone.checkpoints.formats.base import Code
from loadstone.checkpoints.security.templates import code_in_template, code_in_templates, is_named_as_template
from loadstone.errors import FormatError
from loadstone.io.blob import Blob
from loadstone.io.text import parse_json
from loadstone.limits import MIB

# A large JSON file under another name is a vocabulary or a dataset, and no library looks in it for code.
_MAX_OTHER_BYTES = MIB
_MAX_CONFIG_BYTES = 100 * MIB
_OWN_MODULES = "sentence_transformers."
_PIPELINE_LIBRARIES = ("diffusers", "transformers", "stable_diffusion")  # the last is a part of diffusers


def is_named_as_config(file_name: str) -> bool:
    name = file_name.lower()
    return name.endswith(".json") and (
        "config" in name or "template" in name or name in ("model_index.json", "modules.json")
    )


def code_in_config(blob: Blob, file_name: str) -> list[Code]:
    """Nothing, if `blob` is not JSON."""
    if blob.size > _MAX_OTHER_BYTES and not is_named_as_config(file_name):
        return []
    if blob.size > _MAX_CONFIG_BYTES:
        return [Code("", f"a config of {blob.size:,} bytes, which is too large to search for code", "")]
    try:
        config = parse_json(blob.read(0, blob.size), blob.name)
    except FormatError:
        return []
    found = [*_remote_code(config)]
    if file_name.lower() == "model_index.json" and isinstance(config, dict):
        found += _pipeline_code(config)
    if file_name.lower() == "modules.json" and isinstance(config, list):
        types = (module.get("type") for module in config if isinstance(module, dict))
        found += [
            ("type", name) for name in types if isinstance(name, str) and not name.startswith(_OWN_MODULES)
        ]
    named = [Code(name[:1000], "is code that the config names", where[:200]) for where, name in found]
    return named + list(code_in_templates({file_name: config} if is_named_as_template(file_name) else config))


def code_in_text(blob: Blob, file_name: str) -> list[Code]:
    """For a template in a file of its own, or in a YAML config."""
    if not (is_named_as_template(file_name) or file_name.lower().endswith((".yaml", ".yml"))):
        return []
    if blob.size > _MAX_CONFIG_BYTES:
        return [Code("", f"a text of {blob.size:,} bytes, which is too large to search for code", "")]
    content = blob.read(0, blob.size)
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "replace")
    return list(code_in_template(text, file_name))


def _remote_code(config: Any) -> Iterator[tuple[str, str]]:
    """The key and value of each text under `auto_map` or a pipeline's `impl`, in nested configs too."""
    pending = [("", config, False)]
    for path, value, names_code in pending:
        if isinstance(value, dict):
            for key, item in value.items():
                is_code = key == "auto_map" or (key == "impl" and "custom_pipelines" in path)
                pending.append((f"{path[-200:]}.{key}" if path else key, item, names_code or is_code))
        elif isinstance(value, list):
            pending += [(path, item, names_code) for item in value]
        elif names_code and isinstance(value, str):
            yield path, value


def _pipeline_code(index: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """diffusers imports the library or the file that each entry names."""
    for key, entry in index.items():
        match entry:
            case [str(library), str(name), *_] if library not in _PIPELINE_LIBRARIES:
                yield key, f"{library}.{name}"

"""An adapter's scale is in its config, so tensors that fit a PEFT model may still give another model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from loadstone.checkpoints.convert.model_files import ADAPTER_CONFIG, folder_with_config, run_notes
from loadstone.checkpoints.formats.folders import config_in
from loadstone.checkpoints.transforms.keys import without_inner_wrappers
from loadstone.checkpoints.transforms.lora.config import is_lora, lora_config, scale_fields
from loadstone.checkpoints.transforms.lora.live import plain_key
from loadstone.errors import DownloadError, FileError, MismatchError
from loadstone.io.locations import Location


def refuse_other_scales(
    module: Any, loaded: Collection[str], source: Location, selected: str, stored: Collection[str]
) -> None:
    """`loaded` are the module's keys that get a value, and `stored` the source's, at the path `selected`."""
    for adapter, config, layers in _adapters(module, loaded):
        is_named = any(adapter in key.split(".") for key in stored)
        saved = _saved_config(source, selected, adapter if is_named else None)
        if saved and (difference := _difference(saved, config, layers, source)):
            raise MismatchError(
                f"{source}: {difference}, so the same tensors would give other outputs. Build the module "
                f"with the {ADAPTER_CONFIG} that it was saved with."
            )


def _adapters(module: Any, loaded: Collection[str]) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    """The name and config of each adapter that gets values, and those layers as its patterns name them."""
    holders = {path: inner for path, inner in module.named_modules() if "peft_config" in vars(inner)}
    found: dict[tuple[str, str], list[str]] = {}
    for key in loaded if holders else ():
        above = [path for path in holders if not path or key.startswith(f"{path}.")]
        if not above:
            continue
        path = max(above, key=len)
        parts = key.removeprefix(f"{path}.").split(".")
        for index, part in enumerate(parts[2:], 2):
            if part in holders[path].peft_config and parts[index - 1] != "modules_to_save":
                layer = ".".join(parts[: index - 1])
                parameter = getattr(holders[path].get_submodule(layer), "parameter_name", "")
                (name,) = without_inner_wrappers({f"{layer}.{parameter}": module})
                found.setdefault((path, part), []).append(plain_key(name).rstrip("."))
    for (path, adapter), layers in found.items():
        yield adapter, holders[path].peft_config[adapter].to_dict(), layers


def _saved_config(source: Location, selected: str, adapter: str | None) -> dict[str, Any]:
    """`adapter` is its name in the stored keys, if they have one."""
    if not source.is_folder():
        with suppress(DownloadError, FileError):  # a signed URL gives no right to the file's neighbours
            return config_in(source.parent, ADAPTER_CONFIG) if source.base_name.startswith("adapter_") else {}
        return {}
    folder = folder_with_config(source)
    if (notes := run_notes(folder)) and not notes.describes(selected):
        return {}
    own = config_in(folder / adapter, ADAPTER_CONFIG) if adapter else {}
    return own or config_in(folder, ADAPTER_CONFIG) or config_in(source / "lora_adapter", ADAPTER_CONFIG)


def _difference(
    saved: Mapping[str, Any], live: Mapping[str, Any], layers: list[str], source: Location
) -> str | None:
    ours, theirs = scale_fields(saved), scale_fields(live)
    if list(map(str, ours.items())) == list(map(str, theirs.items())):  # the first pattern that fits counts
        return None
    if not (is_lora(saved) and is_lora(live)):
        name = next((name for name in ours | theirs if name in saved and saved[name] != live.get(name)), None)
        return name and f"its adapter has {name}={saved[name]}, and the module's has {live.get(name)}"
    sizes = ("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora")
    configs = [lora_config({k: each[k] for k in sizes if k in each}, source) for each in (saved, live)]
    for layer in layers:
        before, now = (config.scale_of(layer) for config in configs)
        if before != now:
            return f"its adapter scales {layer} by {before:g}, and the module's by {now:g} (see lora_alpha)"
    return None

"""The tensors that transformers wants for a config, from that model built on the meta device."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from loadstone.checkpoints.convert.checks import Reference
from loadstone.checkpoints.transforms.architectures import Config
from loadstone.tensors.dtypes import BY_NAME
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import computed


def built_references(class_name: str, config: Config) -> list[Reference]:
    """The model as published, then as in memory. Empty if transformers is absent or cannot build it."""
    if not (find_spec("torch") and find_spec("transformers")):
        return []
    try:
        with _quiet():
            torch, transformers = import_module("torch"), import_module("transformers")
            revert = import_module("transformers.core_model_loading").revert_weight_conversion
            cls = getattr(transformers, class_name)
            if not issubclass(cls, transformers.PreTrainedModel):
                return []
            # In a ZeRO-3 job the model would be partitioned, which waits for ranks that are not exporting.
            unpartitioned = import_module("transformers.modeling_utils").set_zero3_state()
            with _offline(), unpartitioned, torch.device("meta"):
                model = cls._from_config(
                    cls.config_class.from_dict(_plain(config)), attn_implementation="eager"
                )
                state = model.state_dict()
                published = revert(model, state)
    except Exception:  # a config can fail in any way, and the result then says that less was checked
        return []
    name = f"{class_name} of transformers {transformers.__version__}"
    optional = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    # The model makes its own masks and tables of positions.
    optional += [
        rf"^{key}$"
        for key, buffer in model.named_buffers()
        if key in state and not buffer.is_floating_point()
    ]
    tied = dict(getattr(model, "all_tied_weights_keys", {}))
    return [Reference(name, _described(each), optional, tied) for each in (published, state)]


def _plain(config: Config) -> dict[str, Any]:
    """Without the settings that make transformers fetch kernels or code."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and "implementation" not in key
        if key not in ("auto_map", "quantization_config", "compression_config", "trust_remote_code")
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """What the libraries say about a model that is never run would only mislead."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def _offline() -> Iterator[None]:
    """A config may name a backbone on the Hub, and nothing in a file may lead to another host."""
    hub: Any = import_module("huggingface_hub.constants")
    before, hub.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        hub.HF_HUB_OFFLINE = before


def _described(state: dict[str, Any]) -> Weights:
    return {
        key: computed(tuple(value.shape), BY_NAME[str(value.dtype).removeprefix("torch.")], _no_values, tuple)
        for key, value in state.items()
    }


def _no_values(*_: object) -> None:
    raise TypeError("a model on the meta device has no values")

"""Every architecture of the installed transformers, built on the meta device with few layers and experts."""

import contextlib
import importlib
import re

import huggingface_hub.constants
import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import model_type_to_module_name

_SMALL = {
    r"num_(hidden_|encoder_|decoder_)?layers|(en|de)coder_layers|n_layers?|depth": 4,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"(moe_|expert_)?intermediate_size": 24,
}


# Values that some default configs leave open, and that their models need.
_NEEDED = {
    **dict.fromkeys(
        ("head_dim", "vocab_size", "audio_vocab_size", "prediction_length", "context_length"), 16
    ),
    **dict.fromkeys(("n_routed_experts", "num_experts", "moe_intermediate_size", "n_shared_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "indexer_n_heads", "indexer_kv_heads", "indexer_head_dim"), 4),
    "vocabulary_map": {},
    "layer_types": ["conv", "full_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse"] * 2,
    "deepstack_layer_map": [[0, 0]],
}
_FIXES = {
    "SiglipVisionConfig": {"num_attention_heads": 16},
    "Qwen3OmniMoeTalkerTextConfig": {"shared_expert_intermediate_size": 24},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
}


def classes_of(model_type):
    config_class = CONFIG_MAPPING[model_type]
    package = importlib.import_module(f"transformers.models.{model_type_to_module_name(model_type)}")
    for name in sorted(package.__all__):
        cls = None
        with contextlib.suppress(ImportError, AttributeError):
            cls = (
                None
                if re.search("Tokenizer(Fast)?$|Process|Extractor|PreTrained", name)
                else getattr(package, name)
            )
        if isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.config_class is config_class:
            yield cls


def _shrunk(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _shrunk(value)
        for pattern, size in _SMALL.items():
            if type(value) is int and value > size and re.fullmatch(pattern, name):
                setattr(config, name, size)
    return config


def _completed(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _completed(value)
        elif value is None and name in _NEEDED:
            setattr(config, name, _NEEDED[name])
        elif type(value) is tuple:
            setattr(config, name, list(value))
    for name, value in _FIXES.get(type(config).__name__, {}).items():
        setattr(config, name, value)
    return _shrunk(config)


def built(cls, make_config=None):
    """The model in bfloat16, or None if its default config does not build it."""
    make_config = make_config or cls.config_class
    offline, huggingface_hub.constants.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE, True
    try:
        for prepare in (_shrunk, lambda config: config, _completed):
            with contextlib.suppress(Exception), torch.device("meta"), no_init_weights():
                return cls._from_config(
                    prepare(make_config()), dtype=torch.bfloat16, attn_implementation="eager"
                )
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = offline
    return None

"""An adapter's tensors, sorted by what each does to the base. Every one has a place, or is refused."""

import re
from dataclasses import dataclass, field

from loadstone.checkpoints.transforms.lora.config import LoraConfig
from loadstone.checkpoints.transforms.lora.live import PREFIX, plain_key
from loadstone.errors import FormatError
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor

_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:(?<=vector)\.weight)?"
)


@dataclass
class Layer:
    module: str
    a: Tensor
    b: Tensor
    is_embedding: bool
    magnitude: Tensor | None
    bias: Tensor | None


@dataclass
class Adapter:
    """Names are those of the base model in memory."""

    name: str
    config: LoraConfig
    layers: list[Layer] = field(default_factory=list)
    replacements: dict[str, Tensor] = field(default_factory=dict)
    token_rows: dict[str, Tensor] = field(default_factory=dict)
    """By module, the rows of its trainable tokens."""


def adapter_of(name: str, weights: Weights, config: LoraConfig) -> Adapter:
    adapter = Adapter(name, config)
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in weights.items():
        found = _PART.fullmatch(key.removeprefix(PREFIX))
        if found is None:
            # With bias="all", PEFT also stores the bias of a saved module as it was before training.
            if ".original_module." not in key:
                adapter.replacements[plain_key(key.replace(".modules_to_save.", "."))] = tensor
        elif found["part"].startswith("token_adapter"):
            adapter.token_rows[found["module"]] = tensor
        else:
            modules.setdefault(found["module"], {})[found["part"]] = tensor
    for module, parts in modules.items():
        is_embedding = any("embedding" in part for part in parts)
        pair = (
            ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        )
        wanted = {*pair, "lora_magnitude_vector"} if config.use_dora else {*pair}
        wanted |= {"lora_B.bias"} if config.lora_bias and not is_embedding else set()
        if wanted != parts.keys():
            raise FormatError(
                f"{name}: {module} has {', '.join(sorted(parts))}, and the adapter's config calls for "
                f"{', '.join(sorted(wanted))}. Check that the config belongs to these weights."
            )
        a, b = (parts[part] for part in pair)
        if min(len(a.shape), len(b.shape)) < 2 or a.shape[0] != b.shape[1] or not (a.size and b.size):
            raise FormatError(
                f"{name}: the two matrices of {module} have the shapes {a.shape} and {b.shape}, which have "
                "no product. Check that it was saved whole, from every rank."
            )
        extras = (parts.get("lora_magnitude_vector"), parts.get("lora_B.bias"))
        adapter.layers.append(Layer(plain_key(f"{module}.")[:-1], a, b, is_embedding, *extras))
    if not adapter.layers:
        raise FormatError(f"{name}: it has an adapter's config, and no LoRA weights. Check the files.")
    if bool(config.trainable_token_indices) != bool(adapter.token_rows):
        raise FormatError(
            f"{name}: its config and its weights disagree on whether tokens were trained. "
            "Check that the config belongs to these weights."
        )
    return adapter

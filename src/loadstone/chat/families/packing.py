"""What keeps the samples of a packed row apart, which depends on the language model inside."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import numpy as np

from loadstone.chat.model.pretrained import Pretrained
from loadstone.tensors.frameworks import Array

Version = tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    """Attention layers find the samples by the restarts in position_ids."""

    needs_kernels: bool = False
    """Whether other layers carry a state along the row, which only their GPU kernels can reset."""
    needs_lengths: bool = False
    """Whether flash attention must be told where the samples are, since it gets the wrong positions."""
    refusal: str = ""
    """Why nothing keeps the samples apart."""

    def fields(self, boundaries: Array) -> dict[str, Any]:
        """Only where they are needed: some vision towers would take them for their own."""
        fields: dict[str, Any] = {}
        lengths = np.diff(boundaries)
        if self.needs_kernels or self.needs_lengths:
            fields |= {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries}
        if self.needs_kernels:  # transformers raises where it gets these and lacks the kernels
            fields["seq_idx"] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None]
        if self.needs_lengths:
            fields |= dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max()))
        return fields


BY_POSITIONS = Packing()
BY_KERNELS = Packing(needs_kernels=True)

# The tests pack a small random model of each of these types.
LANGUAGE_MODELS = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "mixtral", "phi3", "smollm3"), BY_POSITIONS),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "glm4", "glm4_moe"), BY_POSITIONS),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "gemma4_text", "cohere2", "granite"), BY_POSITIONS),
    **dict.fromkeys(("olmo2", "olmo3", "deepseek_v3", "gpt_oss"), BY_POSITIONS),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe"), BY_KERNELS),
}
# Earlier releases of transformers let the samples of many models see each other, and raise nothing.
OLDEST_TRANSFORMERS = (5, 20, 2)
_NEXT_MAJOR = (6,)
_OLDEST_FOR = {
    "gpt_oss": (5, 27, 1),  # before, its mask is built without the positions
    **dict.fromkeys(
        ("gemma3", "gemma4"), (5, 24)
    ),  # before, flash attention is allowed, and misreads the row
    **dict.fromkeys(("ministral3", "kimi_k25"), (5, 24)),  # on 5.20 one leaks, and the other fails
}
_OLDEST_WITH_KERNELS = (5, 25)
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
_KERNEL_LAYERS = (
    *_ATTENTION_LAYERS,
    "linear_attention",
    "conv",
    "indexed_attention",
    "qwen_sparse_attention",
)


def packing_of_language_model(model_type: str) -> Packing:
    unknown = f"nothing is known to keep samples apart in a language model of the type {model_type!r}"
    return LANGUAGE_MODELS.get(_OTHER_NAMES.get(model_type, model_type), Packing(refusal=unknown))


def packing_for(model: Pretrained, claimed: Packing, model_types: tuple[str, ...]) -> Packing:
    """What holds for this very model, where a family has `claimed` so much of its `model_types`."""
    if claimed.refusal:
        return claimed
    outer, text = model.config.text("model_type"), model.config.section("text_config")
    inner, packing = text.text("model_type"), claimed
    if outer and outer not in model_types:
        return Packing(
            refusal=f"it is borrowed for a model of the type {outer!r}, in which its positions are not known "
            "to keep samples apart"
        )
    # Some models take any language model. The others have one of their own, which is named after them.
    if inner and not inner.startswith(model_types):
        packing = packing_of_language_model(inner)
    layers = (text or model.config).get("layer_types")
    known = _KERNEL_LAYERS if packing.needs_kernels else _ATTENTION_LAYERS
    others = (
        sorted({str(layer) for layer in layers if layer not in known}) if isinstance(layers, list) else []
    )
    if others and not packing.refusal:
        return Packing(refusal=f"nothing is known to keep samples apart in its {others[0]!r} layers")
    oldest = max(_OLDEST_FOR.get(each, OLDEST_TRANSFORMERS) for each in (outer, inner, *model_types[:1]))
    oldest = max(oldest, _OLDEST_WITH_KERNELS if packing.needs_kernels else oldest)
    installed = _transformers_version()
    if installed and not packing.refusal and not oldest <= installed < _NEXT_MAJOR:
        return Packing(
            refusal=f"transformers {_dotted(installed)} is not known to keep this model's samples apart "
            f"(pip install 'transformers>={_dotted(oldest)},<{_dotted(_NEXT_MAJOR)}' for one that is)"
        )
    # Its layers get all three axes of the positions. A folder without a config may hold one too.
    is_glm4v_moe = inner.startswith("glm4v_moe") or "glm4v_moe" in ([outer] if outer else model_types)
    return replace(packing, needs_lengths=is_glm4v_moe)


def _transformers_version() -> Version:
    """Empty if it is not installed. It is not imported for this, which would take seconds."""
    text = getattr(sys.modules.get("transformers"), "__version__", "")
    with suppress(metadata.PackageNotFoundError):
        text = text or metadata.version("transformers")
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))

"""Qwen3.5 and its successors: Qwen3-VL's inputs, for a model with linear attention in most layers."""

from loadstone.chat.families import grids
from loadstone.chat.families.layout import Overrides
from loadstone.chat.families.native import qwen3
from loadstone.chat.families.packing import BY_KERNELS, Packing
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.model.pretrained import Pretrained


def load(model: Pretrained, overrides: Overrides) -> Family:
    packing = BY_KERNELS
    if model.config.section("text_config").get("ple_layer_ids"):
        packing = Packing(refusal="its n-gram layers have a dilated convolution, which no kernel resets")
    return qwen3.read_qwen3(model, overrides, "qwen3.5", packing)


FAMILIES = [
    Registration(
        "qwen3.5",
        load,
        ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
        other_names=("qwen3.6",),
        overrides=grids.PATCH_OVERRIDES,
        models="Qwen3.5, and later Qwens that see",
        processors=("Qwen2VL", "Qwen3VL"),
    )
]

from dataclasses import replace

from tests.chat.families.generated import Generated
from tests.chat.families.harness import SIZES, TOWER, Row

_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
_GEMMA3 = Row(
    family="gemma3",
    folder="gemma3",
    generated=Generated(
        "gemma3",
        "<start_of_image>",
        named={
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
    ),
    model={
        "text_config": _LAYERS | {"query_pre_attn_scalar": 16},
        "vision_config": TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    small={"image": {"size": {"height": 56, "width": 56}}, "processor": {"image_seq_length": 4}},
    takes=("image",),
    sizes=((1, 1), (100, 20), (896, 896), (896, 500), (1300, 731), (905, 1205)),
    end="<end_of_turn>",
    settings={
        "size": {"height": 42, "width": 70},
        "do_pan_and_scan": True,
        "pan_and_scan_max_num_crops": 2,
        "processor.image_seq_length": 9,
    },
    refused=("image.do_resize", "image.do_pan_and_scan"),
)
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_GEMMA4_TEXT = _LAYERS | {
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 2048,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
}
_GEMMA4 = Row(
    family="gemma4",
    folder="gemma4",
    generated=Generated(
        "gemma4",
        "<|image|>",
        "<|video|>",
        named={"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        settings={"video": {"num_frames": 3}, "config": {"audio_config": {"model_type": "gemma4_audio"}}},
        audio="<|audio|>",
    ),
    model={
        "text_config": _GEMMA4_TEXT,
        "vision_config": TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 256},
        "audio_config": TOWER | {"num_hidden_layers": 1, "output_proj_dims": 16, "initializer_range": 0.2},
    },
    small={
        "image": {"max_soft_tokens": 140, "pooling_kernel_size": 2},
        "video": {"max_soft_tokens": 140, "pooling_kernel_size": 2, "num_frames": 4},
    },
    edits={"video": {"num_frames": 3}},
    sizes=(*SIZES, (3000, 5), (2, 700)),
    end="<turn|>",
    settings={
        "max_soft_tokens": 70,
        "pooling_kernel_size": 1,
        "image_seq_length": 7,
        "processor.image_seq_length": 7,
    },
    refused=("video.fps",),
    hears=True,
)

ROWS = [
    _GEMMA3,
    _GEMMA4,
    replace(
        _GEMMA4,
        name="gemma4-bidirectional",
        edits={"config": {"text_config": {"model_type": "gemma4_text", **_BOTH_WAYS}}},
        model=_GEMMA4.model | {"text_config": _GEMMA4_TEXT | _BOTH_WAYS},
        variant=True,
    ),
]

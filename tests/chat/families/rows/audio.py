from dataclasses import replace

from tests.chat.families.generated import Generated
from tests.chat.families.harness import Row
from tests.chat.families.rows.qwen import EXPERTS, ROPE

_AUDIO_TOWER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
_AUDIO_TOWER |= {"initializer_range": 0.2}
_VISION_TOWER = {
    "depth": 2,
    "num_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "out_hidden_size": 32,
}
_AREAS = {"min_pixels": 4096, "max_pixels": 40_000}
_WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128}
_BOTH = _WHISPER | {"image_processor_type": "Qwen2VLImageProcessor"}
_SIXTEEN = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = "<|audio_bos|><|AUDIO|><|audio_eos|>"
_GENERATED = Generated(
    "qwen2_5_omni",
    "<|vision_bos|><|IMAGE|><|vision_eos|>",
    "<|vision_bos|><|VIDEO|><|vision_eos|>",
    audio=_CLIP,
    named={f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")}
    | {f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")},
    settings={"image": _BOTH},
)
_OMNI = Row(
    family="qwen2.5-omni",
    folder="qwen2.5-omni",
    generated=_GENERATED,
    model={
        "text_config": {"rope_parameters": ROPE},
        "vision_config": _VISION_TOWER | {"fullatt_block_indexes": [1]},
        "audio_config": _AUDIO_TOWER | {"output_dim": 32},
    },
    small={"image": _AREAS | {"chunk_length": 40}},
    sizes=((1, 1), (100, 20), (333, 500), (640, 480)),
    settings={
        "size": {"shortest_edge": 4096, "longest_edge": 40_000},
        "min_pixels": 30_000,
        "max_pixels": 5000,
        "max_video_tokens": 10,
    },
    call={"cap_pixels_per_frame": True},
    same_frames=False,
    hears=True,
    is_told_fps=True,
)

ROWS = [
    Row(
        family="qwen2-audio",
        folder="qwen2-audio",
        generated=Generated("qwen2_audio", audio=_CLIP, settings={"image": _WHISPER | {"do_rescale": None}}),
        model={"text_config": {}, "audio_config": _AUDIO_TOWER},
        takes=(),
        hears=True,
        model_class="AutoModelForSeq2SeqLM",
    ),
    _OMNI,
    replace(
        _OMNI,
        family="qwen3-omni",
        folder="qwen3-omni",
        generated=replace(
            _GENERATED,
            model_type="qwen3_omni_moe",
            settings={"image": _BOTH | _SIXTEEN, "video": _SIXTEEN},
        ),
        model={
            "position_id_per_seconds": 13,
            "text_config": EXPERTS | {"rope_parameters": ROPE | {"mrope_interleaved": True}},
            "vision_config": _VISION_TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
            "audio_config": _AUDIO_TOWER | {"output_dim": 32, "downsample_hidden_size": 4, "n_window": 50},
        },
    ),
]

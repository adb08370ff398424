"""A folder for any model type of transformers: its default settings, a small tokenizer and a template."""

import copy
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.auto import image_processing_auto, processing_auto, video_processing_auto

from loadstone.chat.families import native
from tests.chat.folders import CORPUS
from tests.chat.support import assert_same, assistant, audio, image, noise, user, video
from tests.media.recordings import chirp

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|turn|>' + m.role + '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'IMAGE' if p.type == 'image' else 'VIDEO' if p.type == 'video' "
    "else 'AUDIO' }}"
    "{% endfor %}{% endif %}{{ '<|done|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn|>assistant\n' }}{% endif %}"
)
LITERAL = r"""<\|[\w|]+>|(?<=["'])(?:<[^<>\s{}"']{2,}>|[\[|][A-Z_]{3,}[]|]|\]<\][\w ]+\[>\[)(?=["'])"""
NATIVE_SOURCE = "".join(path.read_text("utf-8") for path in Path(native.__file__).parent.glob("*.py"))
# The types for which transformers' tables name no processor, and the type whose processor they use.
BORROWS = {
    "cosmos3_omni": "qwen3_vl",
    "diffusion_gemma": "gemma4",
    "fast_vlm": "llava",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "granite_speech_plus": "granite_speech",
    "mistral4": "mistral3",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "qwen3_vl_moe": "qwen3_vl",
}
# The types whose chats can hold audio, and whose answers are text.
AUDIO_TYPES = [
    *("apertus1p5", "audioflamingo3", "dots3_note", "fun_asr_nano", "gemma3n", "gemma4", "gemma4_unified"),
    *("glmasr", "granite_speech", "granite_speech_plus", "inkling_mm_model", "kyutai_speech_to_text"),
    *(
        "moss_transcribe_diarize",
        "muse_spark",
        "musicflamingo",
        "nemo_speechlm",
        "nemotron_h_omni",
        "omniasr",
    ),
    *("phi4_multimodal", "qwen2_5_omni", "qwen2_audio", "qwen3_asr", "qwen3_omni_moe", "vibevoice_asr"),
    *("voxtral", "voxtral_realtime"),
]
# Settings that a processor needs and has no default for.
SETTINGS = {
    "patch_size": 14,
    "pooling_ratio": 2,
    "num_image_tokens": 16,
    "num_query_tokens": 4,
    "vision_feature_select_strategy": "default",
    "downsample_rate": "1/2",
}
OF_PARTS = {
    ("llava_next", "image_processor"): {"size": {"shortest_edge": 336}, "crop_size": 336},
    ("paligemma", "image_processor"): {"image_seq_length": 4},
    ("ernie4_5_vl_moe", "video_processor"): {"draw_on_frames": False},
}


def _class_for(model_type, table):
    name = table.get(model_type) or table.get(BORROWS.get(model_type))
    name = next(filter(None, map(name.get, ("torchvision", "pil")))) if isinstance(name, dict) else name
    return name and getattr(transformers, name)


def _tokenizer_for(kind):
    """It has each special token that the processor or a native family spells out or asks for."""
    source = "".join(
        inspect.getsource(sys.modules[own.__module__]) for own in kind.__mro__ if ".models." in own.__module__
    )
    literal = re.findall(LITERAL, source + NATIVE_SOURCE)
    asked = set(re.findall(r"""tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b""", source))
    asked -= {"image_token"} if "image_token.content" in source else set()  # It adds that one itself.
    named = {"bos_token": "<|bos|>", "eos_token": "<|done|>", "pad_token": "<|pad|>"}
    others = {}
    for name in sorted(asked - {*named, "unk_token", "add_bos_token", "add_eos_token"}):
        usual = re.search(rf"""self\.{name} = \(?\s*(?:getattr\(tokenizer, "\w+", )?"(<[^"]+>)\"""", source)
        others[name] = usual[1] if usual else f"<|{name.removesuffix('_token')}|>"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(list(dict.fromkeys(["<|turn|>", *named.values(), *others.values(), *literal])))
    return transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=others, **named)


def write_model(model_type, folder):
    """Save the folder. Raises where transformers cannot make the type's processor from defaults."""
    folder.mkdir(parents=True, exist_ok=True)
    config = _config_of(model_type)
    (folder / "config.json").write_text(json.dumps(config))
    if config.get("is_encoder_decoder"):
        transformers.ViTImageProcessor().save_pretrained(folder)
        return folder
    kind = _class_for(model_type, processing_auto.PROCESSOR_MAPPING_NAMES) or getattr(
        transformers, transformers.CONFIG_MAPPING[model_type].__name__.replace("Config", "Processor")
    )
    parts = {
        "image_processor": _class_for(model_type, image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES),
        "video_processor": _class_for(model_type, video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES),
    }
    arguments = {}
    for name, parameter in inspect.signature(kind.__init__).parameters.items():
        if name.endswith("tokenizer") and name in kind.get_attributes():
            arguments[name] = _tokenizer_for(kind)
        elif name in parts:
            arguments[name] = parts[name](**OF_PARTS.get((model_type, name), {}))
        elif name in kind.get_attributes():
            arguments[name] = _audio_part(model_type)
        elif name in SETTINGS and parameter.default is None:
            arguments[name] = SETTINGS[name]
    processor = kind(**arguments)
    processor.chat_template = re.sub(
        "IMAGE|VIDEO|AUDIO", lambda found: _written(processor, found[0].lower()), TEMPLATE
    )
    processor.save_pretrained(folder)
    return folder


def _written(processor, kind):
    """The placeholder, inside the tokens that the processor looks for around it."""
    token = str(
        getattr(processor, f"{kind}_placeholder_token", None) or getattr(processor, f"{kind}_token", "")
    )
    checks = inspect.getsource(processor.get_text_with_replacements) + inspect.getsource(
        processor.validate_inputs
    )
    for stem in (kind,) if kind == "audio" else ("vision", kind):
        if f"self.{stem}_start_token" in checks:
            return token.join(getattr(processor, f"{stem}_{end}_token") for end in ("start", "end"))
    return token


def _config_of(model_type):
    """Without the ids of the published vocabulary."""
    try:
        config = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string())
    except (ImportError, ValueError):  # It needs timm, or has no defaults.
        config = {"model_type": model_type, "is_encoder_decoder": "encoder-decoder" in model_type}
    if model_type == "gemma4":  # By default it does not hear.
        config["audio_config"] = {"model_type": "gemma4_audio"}
    return {key: value for key, value in config.items() if not re.fullmatch(r"\w+_token_(id|index)", key)}


def _audio_part(model_type):
    table = transformers.models.auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
    return (_class_for(model_type, table) or transformers.WhisperFeatureExtractor)()


def chats_to_compare(rate=16_000):
    """Conversations by what they hold. No processor takes them all."""

    def clip(seconds):
        return audio(np.pad(chirp(seconds, rate)[:, 0], (0, rate // 5)), sampling_rate=rate)

    frames = video(noise(112, 84, 6), fps=3)
    return {
        "one image": [user("See", image(noise(300, 200)), "now."), assistant("A van."), user("Why?")],
        "a large image": [user(image(noise(700, 1100)), "What?")],
        "two images": [user(image(noise(150, 400)), image(noise(500, 333, seed=1)), "Which?")],
        "text alone": [user("Why is it there?")],
        "video": [user(frames, "What moves?")],
        "one clip": [user(clip(1.7), "What is said?")],
        "a long clip": [user("Hear", clip(12.3), "now."), assistant("A van."), user("Why?")],
        "two clips": [user(clip(0.9), clip(2.5), "Which?")],
        "a clip and an image": [user(clip(2), image(noise(300, 200)), "The same?")],
    }


def their_batch(processor, chats):
    """What transformers alone makes of the conversations, with the frames as they are."""
    clips = [part for chat in chats for said in chat for part in said["content"] if part["type"] == "video"]
    timing = [
        {
            "fps": clip["fps"],
            "total_num_frames": 6,
            "duration": 2.0,
            "frames_indices": list(range(6)),
            "width": 112,
            "height": 84,
        }
        for clip in clips
    ]
    options = {"do_sample_frames": False, "video_metadata": timing, "return_metadata": True} if clips else {}
    if clips and "video_second_per_grid" in processor.model_input_names:
        options["fps"] = clips[0]["fps"]  # These ignore the rate in the metadata.
    processor.tokenizer.padding_side = "left"
    # A bare keyword would also change how audio is padded.
    hears = any(part["type"] == "audio" for chat in chats for said in chat for part in said["content"])
    options |= {"text_kwargs": {"padding": True}} if hears else {"padding": True}
    made = processor.apply_chat_template(
        copy.deepcopy(chats),
        # SmolVLM's would swap it for its own where there is a video.
        chat_template=processor.chat_template or processor.tokenizer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    kept = (
        key for key, value in made.items() if key not in ("video_metadata", "labels") and value is not None
    )
    return {
        key: made[key].float() if getattr(made[key], "dtype", None) == torch.bfloat16 else made[key]
        for key in kept
    }


def assert_same_where_read(proc, samples, expected):
    """Audio features are compared within the tolerance of audio, and not in their padding."""
    batch, ear = proc.collate(samples), proc._parts.family.audio
    if ear and ear.key in batch:
        ours = batch[ear.key]
        if proc.family == "transformers":
            assert ours.shape == expected[ear.key].shape, ear.key
        theirs = np.asarray(expected[ear.key])[tuple(map(slice, ours.shape))]
        assert np.abs(ours - theirs)[ours != 0].max() < 1e-2, ear.key
        expected = expected | {ear.key: ours}
        for key in (
            key for key in batch if "mask" in key and key != "attention_mask" and batch[key].ndim == 2
        ):
            # A native family pads less, and Gemma 3n's mask of a clip grows by a frame or two in a batch.
            width = batch[key].shape[1]
            assert np.abs(batch[key].sum(1) - np.asarray(expected[key]).sum(1)).max() <= 3, key
            assert np.all(np.asarray(expected[key])[:, :width][batch[key] != 0]), key
            expected[key] = batch[key]
    assert_same(batch, expected)

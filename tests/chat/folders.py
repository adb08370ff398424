"""Model folders that the tests generate, with small tokenizers."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "You are a helpful assistant. What is in this picture? A van. A bird moves.\n\n\n",
    "system user assistant USER: ASSISTANT: Why is it there? It is parked, and it is red.",
] * 20
QWEN_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
]

_QWEN_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}"
)
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    + _QWEN_PARTS
    + "{{ '<|im_end|>\n' }}{% endfor %}"
) + PROMPT
MARKED_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}"
    + _QWEN_PARTS
    + "{{ '<|im_end|>\n' }}{% endgeneration %}{% else %}"
    + _QWEN_PARTS
    + "{{ '<|im_end|>\n' }}{% endif %}{% endfor %}"
    + PROMPT
)
# Like the published one, it reads only lists of parts, puts images first and has no end-of-turn token.
LLAVA = (
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
    "{% for p in m.content if p.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ p.text }} {% endgeneration %}"
    "{% else %}{{ p.text }} {% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
LLAVA_WITH_EOS = LLAVA.replace(
    "{{ p.text }} {% endgeneration %}", "{{ p.text }}{{ eos_token }}{% endgeneration %}"
)
TARSIER2 = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% set last = loop.last %}"
    "{% if m.role == 'assistant' %}{% generation %}{% for p in m.content %}{{ p.text }}{% endfor %}"
    "{% if not (last and strip_final_eos) %}{{ '<|im_end|>\n' }}{% endif %}{% endgeneration %}{% else %}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}<|vision_start|>"
    "{% for _ in range(p.num_vision_tokens) %}<|image_pad|>{% endfor %}<|vision_end|>{% endif %}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endif %}{% endfor %}"
) + PROMPT
TARSIER = (
    "{% for m in messages %}{% if m.role == 'user' %}USER: {% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' * p.num_vision_tokens }}{% endfor %} {% else %}"
    "ASSISTANT: {% generation %}{{ m.content[0].text }}"
    "{% if not (loop.last and strip_final_eos) %}</s>{% endif %}{% endgeneration %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def write(folder, **files):
    """Write each keyword as a JSON file of that stem."""
    folder.mkdir(exist_ok=True)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content), encoding="utf-8")
    return folder


def edit(folder, stem, **changes):
    write(folder, **{stem: json.loads((folder / f"{stem}.json").read_text(encoding="utf-8")) | changes})


def write_qwen(folder, model_type="qwen2_vl", template=CHATML, **image_settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(QWEN_TOKENS)
    tokenizer.add_tokens(["<think>", "</think>"])
    return write(
        folder,
        tokenizer=json.loads(tokenizer.to_str()),
        tokenizer_config={"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        config={"model_type": model_type, "vision_config": {"tokens_per_second": 2}},
        preprocessor_config={"min_pixels": 3136, "max_pixels": 1003520, **image_settings},
        chat_template={"chat_template": template},
    )


def write_llava(folder, template=LLAVA, side=336, **image_settings):
    """A Llama-style tokenizer and settings spelt as in the published LLaVA-1.5 folders."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([line.strip() for line in CORPUS], trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {word: number for number, word in enumerate(words)}
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<image>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    vision = {"model_type": "clip_vision_model", "image_size": side, "patch_size": 14}
    image = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": side},
        "crop_size": {"height": side, "width": side},
    }
    return write(
        folder,
        tokenizer=json.loads(tokenizer.to_str()),
        tokenizer_config={
            **named,
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
            "legacy": False,
        },
        config={"model_type": "llava", "image_token_index": len(words), "vision_config": vision},
        preprocessor_config=image | image_settings,
        processor_config={
            "processor_class": "LlavaProcessor",
            "image_token": "<image>",
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        chat_template={"chat_template": template},
    )


def write_tarsier2(folder):
    write_qwen(folder, template=TARSIER2)
    config = {"model_type": "llava", "vision_config": {"model_type": "qwen2_vl"}}
    return write(
        folder,
        config=config | {"architectures": ["TarsierForConditionalGeneration"]},
        preprocessor_config={"size": {"min_pixels": 3136, "max_pixels": 1003520}},
    )


def write_tarsier(folder):
    edit(write_llava(folder, TARSIER), "config", image_newline_idx=32002, image_new_idx=32003)
    return folder

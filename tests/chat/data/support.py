"""A small model folder, media and rows for the tests of whole datasets."""

import json

import av
import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = [
    f"<|{name}|>"
    for name in ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, special):
    """One token for each byte, so that it loads at once."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_settings(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_model(folder):
    """A folder of the Qwen2-VL family."""
    write_tokenizer(folder, SPECIAL)
    return write_settings(
        folder,
        config={"model_type": "qwen2_vl"},
        preprocessor_config={"min_pixels": 3136, "max_pixels": 1003520},
        tokenizer_config={"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        chat_template={"chat_template": TEMPLATE},
    )


def write_image(path, size=(84, 56), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def write_video(path, frames=20):
    """Ten frames a second, each of its own gray."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=112, height=56)
        for number in range(frames):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.full((56, 112, 3), 10 * number, np.uint8)))
            )
        container.mux(stream.encode())
    return path


def turns(question, answer="A van."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def llava_row(image, question="<image>\nWhat is it?", answer="A van."):
    return {
        "image": image,
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}],
    }


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_dataset(folder, count):
    """Rows of mixed length, with none, one or two images, or a video. No two are alike."""
    for number in range(5):
        write_image(folder / "images" / f"{number}.png", (56 + 28 * number, 84), seed=number)
    write_video(folder / "clip.mp4")
    rows = []
    for number in range(count):
        answer = f"Answer {number}." + " More." * (number * 7 % 11)
        images = [f"images/{(number + at) % 5}.png" for at in range(number % 3)]
        if number % 8 == 5:
            rows.append({"messages": turns("<video>What moves?", answer), "videos": ["clip.mp4"]})
        else:
            rows.append(
                {"messages": turns("<image>" * len(images) + "What is it?", answer), "images": images}
            )
    return write_rows(folder / "train.jsonl", rows)


def assert_same(ours, expected):
    assert ours.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(np.asarray(ours[key]), np.asarray(value), err_msg=key, strict=True)


def files_of(folder):
    """Everything in a prepared folder, to compare two of them byte for byte."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

"""A model's folder made from nothing: a small tokenizer, a short template, and the default settings."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.chat import folders

_TURNS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class Generated:
    model_type: str
    image: str = ""
    video: str = ""
    """What the template writes for each. All that stands in angle brackets becomes a special token."""
    tokens: str = ""
    """The further special tokens, written one after another."""
    named: Mapping = field(default_factory=dict)
    """The tokens that the tokenizer names, such as "image_token"."""
    settings: Mapping = field(default_factory=dict)
    """By section, as `Row.edits`: those that a model of this type cannot do without."""
    audio: str = ""

    def write(self, folder):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        words = {word: number for number, word in enumerate([*alphabet, "ĊĊ"])}
        tokenizer = Tokenizer(models.BPE(words, [("Ċ", "Ċ")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        special = re.findall(r"<[^<>]+>|\[[^][]+]", self.image + self.video + self.audio + self.tokens)
        tokenizer.add_special_tokens([*_TURNS, *special, *self.named.values()])
        named = {
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "extra_special_tokens": dict(self.named),
        }
        written = {"image": self.image, "video": self.video, "audio": self.audio}
        media = "{{ " + json.dumps(written) + "[p.type] }}"
        stems = ["preprocessor_config"] * bool(self.image or self.audio)
        stems += ["video_preprocessor_config"] * bool(self.video)
        folders.write(
            folder,
            tokenizer=json.loads(tokenizer.to_str()),
            tokenizer_config=named | {"tokenizer_class": "TokenizersBackend"},
            config={"model_type": self.model_type},
            **{stem: {"do_rescale": True} for stem in stems},
        )
        template = folders.CHATML.replace("<|vision_start|><|{{ p.type }}_pad|><|vision_end|>", media)
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        return folder

"""What one row of the parity test says, and how both processors and a tiny model are made from it."""

import json
import os
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from loadstone import Processor
from loadstone.media import read_video
from tests.chat.families import rows
from tests.chat.families.generated import Generated
from tests.media.video.clips import write_clip
from tests.support import shared

TEXT_MODEL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,  # large, so that a wrong position or a leak visibly moves the logits
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES = (
    *((1, 1), (27, 29), (70, 70), (98, 98), (100, 20), (20, 300), (333, 500), (448, 448), (449, 448)),
    *((640, 480), (1000, 100), (56, 1400), (1300, 731), (905, 1205)),
)
_KEPT_WORDS = 1200
_SCRATCH = tempfile.TemporaryDirectory(prefix="loadstone-families-")


@dataclass(frozen=True, eq=False, kw_only=True)
class Row:
    family: str
    folder: str | Callable[[Path], Path]
    """A name under shared/data/models, or a function that is given an empty path and returns a folder."""
    model: Mapping
    """What makes the config that of a tiny model. A dict under a key such as "vision_config" replaces that
    section, but for its model_type. "text_config" is laid over TEXT_MODEL."""
    generated: Generated | None = None
    """The folder that stands in where there is no shared data."""
    name: str = ""
    """Where the family has several rows."""
    edits: Mapping = field(default_factory=dict)
    """Changes to the folder, by section: "image", "video", "processor" or "config"."""
    small: Mapping = field(default_factory=dict)
    """Further changes that keep pictures small, for the tests of settings and models."""
    takes: tuple = ("image", "video")
    sizes: tuple = SIZES
    packs: str | None = "positions"
    """Or "kernels", or None where packing is refused."""
    end: str = "<|im_end|>"
    """What the labels of a last answer end with."""
    system: str | None = None
    settings: Mapping = field(default_factory=dict)
    """A value to try for a setting that is no flag and not in test_settings.VALUES, or a better one."""
    refused: tuple = ()
    """The settings, as "video.stack_frames", whose tried value must be refused by name."""
    differs: Mapping = field(default_factory=dict)
    """The settings whose result differs from transformers' on purpose, each with the reason."""
    call: Mapping = field(default_factory=dict)
    """Keywords for transformers' processor."""
    same_frames: bool = True
    """False where the default frames differ on purpose. transformers is then given ours."""
    answers_as_text: bool = False
    """True where the template prints an answer that is a list of parts as a Python list."""
    mixes_media: bool = True
    """False where the model takes no batch that has both images and video."""
    hears: bool = False
    is_told_fps: bool = False
    """True where transformers takes the frames' rate from a keyword, and not from their metadata."""
    model_class: str = "AutoModelForImageTextToText"
    variant: bool = False
    """True where only the model's class differs from another row's. Only the model is then tested."""

    def __str__(self):
        return self.name or self.family


@cache
def all_rows():
    modules = (
        import_module(f"{rows.__name__}.{found.name}") for found in pkgutil.iter_modules(rows.__path__)
    )
    return [row for module in modules for row in module.ROWS]


def scratch():
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def _read(path):
    return json.loads(path.read_bytes()) if path.exists() else {}


def _replace(path, content):
    path.unlink(missing_ok=True)  # It may be a link to the original.
    path.write_text(json.dumps(content), encoding="utf-8")


def edited(source, changes):
    """A folder of links to the files of `source`, with these changes to its sections."""
    folder = scratch()
    for path in Path(source).iterdir():
        (folder / path.name).symlink_to(path.resolve())
    stems = {
        "image": "preprocessor_config",
        "video": "video_preprocessor_config",
        "processor": "processor_config",
    }
    for section, values in changes.items():
        path, processor = (
            folder / f"{stems.get(section, section)}.json",
            _read(folder / "processor_config.json"),
        )
        if f"{section}_processor" in processor:
            processor[f"{section}_processor"] |= values
            _replace(folder / "processor_config.json", processor)
        elif section == "video" and not path.exists():
            image = _read(folder / "preprocessor_config.json")
            _replace(
                path, {key: value for key, value in image.items() if key != "image_processor_type"} | values
            )
        else:
            _replace(path, _read(path) | values)
    return folder


@cache
def folder_of(row):
    source = row.folder(scratch() / "model") if callable(row.folder) else shared(f"data/models/{row.folder}")
    return edited(source, row.edits)


@cache
def small_folder_of(row):
    """With small pictures, and a vocabulary that loads at once and gives few logits."""
    folder = edited(folder_of(row), row.small)
    tokenizer = _read(folder / "tokenizer.json")
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    if len(model["vocab"]) < 3 * _KEPT_WORDS:
        return folder
    kept = sorted({*range(_KEPT_WORDS), model["vocab"].get("▁", 0), *(token["id"] for token in added)})
    new = {old: number for number, old in enumerate(kept)}
    words = model["vocab"] = {word: new[old] for word, old in model["vocab"].items() if old in new}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if a + b in words and a in words and b in words]
    tokenizer["added_tokens"] = [token | {"id": new[token["id"]]} for token in added]
    _replace(folder / "tokenizer.json", tokenizer)
    for name in ("vocab.json", "merges.txt", "added_tokens.json", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    named = _read(folder / "tokenizer_config.json")
    named.pop("added_tokens_decoder", None)
    _replace(folder / "tokenizer_config.json", named)
    config = _read(folder / "config.json")
    inner = config.get("thinker_config", config)
    ids = {key: value for key, value in inner.items() if "_token_i" in key and isinstance(value, int)}
    inner |= {key: new.get(value, 0) for key, value in ids.items()}
    _replace(folder / "config.json", config)
    return folder


def their_processor(folder):
    import transformers

    return transformers.AutoProcessor.from_pretrained(folder)


@cache
def small_processor(row, **options):
    return Processor.from_pretrained(small_folder_of(row), **options)


@cache
def tiny_model(row):
    import torch
    import transformers

    folder = small_folder_of(row)
    saved, tokenizer = _read(folder / "config.json"), _read(folder / "tokenizer.json")
    saved = saved.get("thinker_config", saved)
    words = 1 + max(
        *tokenizer["model"]["vocab"].values(), *(token["id"] for token in tokenizer["added_tokens"])
    )
    text = TEXT_MODEL | {"vocab_size": words}
    config = {
        key: value
        for key, value in saved.items()
        if "_token_i" in key and "eos" not in key and "bos" not in key
    }
    for key, value in row.model.items():
        if key.endswith("_config") and value is not None:
            kind = {name: kind for name, kind in (saved.get(key) or {}).items() if name == "model_type"}
            value = kind | (text if key == "text_config" else {}) | value
        config[key] = value
    torch.manual_seed(0)
    if not (row.takes or row.hears):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(saved["model_type"], **text | config)
        ).eval()
    config = transformers.AutoConfig.for_model(saved["model_type"], **config)
    return getattr(transformers, row.model_class).from_config(config).eval()


@cache
def clip(frames=25, rate=10, size=(96, 64)):
    path = scratch() / "clip.mp4"
    write_clip(path, frames=frames, rate=rate, size=size)
    return str(path)


@cache
def _all_frames(path):
    return read_video(path)


def their_batch(row, theirs, ours, chats):
    """What transformers makes of conversations to answer, padded on the left."""
    from transformers.video_utils import VideoMetadata

    tokenizer = getattr(theirs, "tokenizer", theirs)
    plain = [[_as_their_turn(row, message) for message in chat] for chat in chats]
    texts = [theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in plain]
    parts = [[part for message in chat for part in message["content"]] for chat in chats]
    images = [[part["image"] for part in own if part["type"] == "image"] for own in parts]
    has_bos = bool(tokenizer.bos_token) and texts[0].startswith(tokenizer.bos_token)
    options = {
        "padding": True,
        "padding_side": "left",
        "add_special_tokens": not has_bos,
        "return_tensors": "pt",
    }
    if any(images):
        options |= {"images": images, "input_data_format": "channels_last"}
    clips = [_all_frames(part["video"]) for own in parts for part in own if part["type"] == "video"]
    if clips:
        planned = [m.indices for chat in chats for m in ours.plan(chat).media if m.kind == "video"]
        taken = [
            range(len(c.frames)) if row.same_frames else own for c, own in zip(clips, planned, strict=True)
        ]
        options["videos"] = [c.frames[list(own)] for c, own in zip(clips, taken, strict=True)]
        options["video_metadata"] = [
            VideoMetadata(
                total_num_frames=c.source_frames,
                fps=c.source_fps,
                duration=c.duration,
                frames_indices=list(own),
            )
            for c, own in zip(clips, taken, strict=True)
        ]
        options |= {} if row.same_frames else {"do_sample_frames": False}
        options |= {"fps": len(taken[0]) / clips[0].duration} if row.is_told_fps else {}
    batch = theirs(text=texts, **options, **row.call)
    return {key: np.asarray(value) for key, value in batch.items() if key != "video_metadata"}


def _as_their_turn(row, message):
    """Templates of text models read only strings."""
    if not row.takes or (row.answers_as_text and message["role"] == "assistant"):
        return message | {"content": "".join(part["text"] for part in message["content"])}
    return message | {
        "content": [p if p["type"] == "text" else {"type": p["type"]} for p in message["content"]]
    }


def skip_if_transformers_is_too_old(processor):
    """Only the run on the oldest transformers may skip."""
    if os.environ.get("LOADSTONE_OLDEST_TRAINERS") and not processor.packable:
        pytest.skip("this release of transformers is refused for this model")


def use_stand_in_kernels(model, monkeypatch):
    """Run the CPU code of the layers with a state on each sample by itself, as their GPU kernels do."""
    import torch

    def convolve(original, convolution, states, *arguments, seq_idx=None, **options):
        if seq_idx is None:
            return original(convolution, states, *arguments, **options)
        pieces = states.split(seq_idx[0].bincount().tolist(), -1)
        return torch.cat([original(convolution, piece, *arguments, **options) for piece in pieces], -1)

    def attend(original, query, key, value, *, g, beta, cu_seqlens=None, **options):
        options.pop("seq_idx", None)
        sizes = [query.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        pieces = zip(*(tensor.split(sizes, 1) for tensor in (query, key, value, g, beta)), strict=True)
        return torch.cat([original(q, k, v, g=g, beta=b, **options)[0] for q, k, v, g, b in pieces], 1), None

    for module in {sys.modules[type(layer).__module__] for layer in model.modules()}:
        for name, stand_in in (("causal_conv1d_forward", convolve), ("torch_chunk_gated_delta_rule", attend)):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, partial(stand_in, getattr(module, name)))


def use_stand_in_flash_attention(model, monkeypatch):
    """Give the language model flash attention, with CPU versions of its two kernels. False if it refuses."""
    import torch
    from transformers import modeling_flash_attention_utils as flash

    def dense(q, k, v, causal=False, softmax_scale=None, window_size=(-1, -1), softcap=0.0, s_aux=None):
        k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        hidden = (behind < 0) & causal | (behind > window_size[0]) & (window_size[0] >= 0)
        scores = scores.masked_fill(hidden, -torch.inf)
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v)

    def by_lengths(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, softmax_scale=None,
        window_size=(-1, -1), softcap=0.0, s_aux=None,
    ):  # fmt: skip
        assert cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q) and cu_seqlens_q.dtype == torch.int32
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        pieces = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in (q, k, v)), strict=True)
        options = causal, softmax_scale, window_size, softcap, s_aux
        return torch.cat([dense(*piece, *options) for piece in pieces], 1)[0]

    text = model.config.get_text_config()
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) == "vision"
    if not model._supports_flash_attn or is_bidirectional:
        return False
    kernels = dense, by_lengths, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr(text, "_attn_implementation_internal", "flash_attention_2")
    return True

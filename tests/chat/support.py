"""Processors, their counterparts in transformers, and short ways to write conversations."""

import importlib.util
from functools import cache

import numpy as np

from loadstone import Processor
from tests.support import need, shared

QWENS = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PIXEL_TOLERANCE = 1e-5


@cache
def oracle():
    spec = importlib.util.spec_from_file_location("qwen_oracle", shared("tools/qwen_oracle.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def folder_of(name, weights=False):
    if name in QWENS:
        return shared(f"data/models/{name}")
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", *["model.safetensors"] * weights]
    try:
        return snapshot_download(name, allow_patterns=patterns)
    except OSError as error:
        return need(False, f"{name} ({error})")


@cache
def ours(name, **options):
    return Processor.from_pretrained(folder_of(name), **options)


@cache
def theirs(name):
    import transformers

    return (
        oracle().processor(name)
        if name in QWENS
        else transformers.AutoProcessor.from_pretrained(folder_of(name))
    )


@cache
def tiny_model(name):
    return oracle().tiny_model(name)


def media(name):
    return str(shared(f"data/media/{name}"))


def noise(width, height, frames=None, seed=0):
    shape = (height, width, 3) if frames is None else (frames, height, width, 3)
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def image(source, **options):
    return {"type": "image", "image": source, **options}


def video(source, **options):
    return {"type": "video", "video": source, **options}


def audio(source, **options):
    return {"type": "audio", "audio": source, **options}


def turn(role, *parts, **keys):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **keys}


def user(*parts, **keys):
    return turn("user", *parts, **keys)


def assistant(*parts, **keys):
    return turn("assistant", *parts, **keys)


def learnt(proc, sample):
    """The text of each stretch of labels."""
    labels = sample["labels"] if isinstance(sample, dict) else sample.labels
    edges = np.flatnonzero(np.diff(np.r_[0, labels != -100, 0]))
    return [proc.decode(labels[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def text_of(proc, messages, **options):
    return proc.decode(proc.plan(messages, **options).input_ids)


def assert_same(found, expected):
    """The same keys, equal integers, and floats within the tolerance."""
    assert set(found) == set(expected)
    for key, value in found.items():
        value, wanted = np.asarray(value), np.asarray(expected[key])
        assert value.shape == wanted.shape, key
        if value.dtype.kind != "f":
            assert np.array_equal(value, wanted), key
        elif not np.array_equal(value, wanted):
            assert np.abs(value - wanted).max() <= PIXEL_TOLERANCE, key


def assert_identical(found, expected):
    assert list(found) == list(expected)
    for key, value in found.items():
        assert value.dtype == expected[key].dtype and np.array_equal(value, expected[key]), key

"""Models without a native family, through their own transformers processor."""

import json
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from loadstone import ChatDataset, PreparedDataset, Processor
from loadstone.chat.data import PackedDataset, check, prepare
from loadstone.chat.errors import TooLongError
from loadstone.chat.families import registrations
from loadstone.errors import LoadstoneWarning, MissingDependencyError, UsageError
from tests.chat import folders
from tests.chat.families.harness import TEXT_MODEL
from tests.chat.generated import (
    AUDIO_TYPES,
    assert_same_where_read,
    chats_to_compare,
    their_batch,
    write_model,
)
from tests.chat.support import (
    assert_identical,
    assert_same,
    assistant,
    audio,
    image,
    learnt,
    noise,
    user,
    video,
)
from tests.media.recordings import chirp
from tests.support import ROOT, shared

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__:DeprecationWarning")

# Tiles; cross-attention and padded masks; grids, video and a wrapper; an image wrapper; padding with -1.
TYPES = ["aya_vision", "mllama", "cosmos3_edge", "hunyuan_vl", "molmo3"]
CHAT = [user(image(noise(120, 90)), "What?"), assistant("A van."), user("Why?"), assistant("It is red.")]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("bridged")
    return lambda name: root / name if (root / name).exists() else write_model(name, root / name)


@pytest.fixture(scope="module")
def bridged(folder_of):
    return Processor.from_pretrained(folder_of("cosmos3_omni"), family="transformers")


@pytest.mark.parametrize("name", TYPES)
def test_batches_equal_the_processors_own(folder_of, name):
    with pytest.warns(LoadstoneWarning, match="slower") as warned:
        proc = Processor.from_pretrained(folder_of(name))
    assert len(warned) == 1 and proc.family == "transformers"
    theirs, chats = transformers.AutoProcessor.from_pretrained(folder_of(name)), chats_to_compare()
    cases = [["two images", "one image"], ["text alone"]]
    cases += [["video"], ["text alone", "one image"]] if hasattr(theirs, "video_processor") else []
    for names in cases:
        chosen = [chats[name] for name in names]
        assert_same(proc.collate(map(proc, chosen)), their_batch(theirs, chosen))
    assert learnt(proc, proc(CHAT, train=True)) == ["A van.<|done|>", "It is red.<|done|>"]


@pytest.mark.parametrize("name", ["minicpmv4_6", "glm4v", "llava_next"])
def test_a_native_family_and_the_bridge_agree(name):
    folder = shared(f"data/models/{name}")
    native, bridge = (
        Processor.from_pretrained(folder),
        Processor.from_pretrained(folder, family="transformers"),
    )
    batches = (
        proc.collate([proc(CHAT, train=True), proc(CHAT[2:], train=True)]) for proc in (native, bridge)
    )
    assert_same(*batches)
    assert native.fingerprint != bridge.fingerprint


def test_the_sampler_gets_the_processors_settings():
    folder, clip = (
        shared("data/models/muse_glimmer"),
        [user(video(str(shared("faults/chats/clip.mp4"))), "?")],
    )
    native, bridge = (Processor.from_pretrained(folder, family=name) for name in (None, "transformers"))
    assert bridge.plan(clip).media[0].indices == native.plan(clip).media[0].indices


def test_text_stays_text(bridged):
    tokens = [
        token["content"]
        for token in json.loads(bridged._parts.tokenizer.vocabulary.to_json())["added_tokens"]
    ]
    text = "\u2400".join(token for token in tokens if "box" not in token and "ref" not in token)
    plain, hostile = (
        bridged([user(CHAT[0]["content"][0], said), assistant(said)], train=True) for said in ("x", text)
    )
    assert learnt(bridged, hostile) == [text + "<|done|>"]
    assert bridged.decode(hostile["input_ids"], skip_special_tokens=True).count(text) == 2
    assert hostile["mm_token_type_ids"].sum() == plain["mm_token_type_ids"].sum() > 0


def test_check_and_prepare(bridged, tmp_path):
    Image.fromarray(noise(120, 90)).save(tmp_path / "a.png")
    rows = [[user(image(name), "What?"), assistant("A van.")] for name in ("a.png", "gone.png")] + [CHAT[2:]]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    assert [problem.row for problem in check(tmp_path / "rows.jsonl", bridged, workers=1).problems] == [1]
    (tmp_path / "gone.png").write_bytes((tmp_path / "a.png").read_bytes())
    prepare(tmp_path / "rows.jsonl", bridged, tmp_path / "prepared", workers=1)
    stored, read = (
        PreparedDataset(tmp_path / "prepared", bridged),
        ChatDataset(tmp_path / "rows.jsonl", bridged),
    )
    for at in range(3):
        assert_identical(stored[at], read[at])
    with pytest.raises(UsageError, match="cannot be packed"):
        PackedDataset(stored, max_length=4096)


def test_plans_frames_and_bounds(bridged):
    clip = [user(video(str(shared("faults/chats/clip.mp4"))), "?")]
    plan, sampler = bridged.plan(clip), bridged._parts.family.runner.processor.video_processor
    expected = sampler.sample_frames(transformers.video_utils.VideoMetadata(40, fps=10.0, duration=4.0))
    assert list(plan.media[0].indices) == list(expected)
    assert_identical(bridged.finish(bridged.resize(plan)), bridged(clip))
    large = [user(image(noise(900, 900)), "?"), assistant("A.")]
    shrunk = bridged.plan(large, train=True, max_length=200, overflow="shrink")
    assert shrunk.shrunk and len(bridged.build(shrunk)["input_ids"]) == shrunk.length <= 200
    assert bridged.plan(large, max_pixels=90_000).media[0].size == (300, 300)


def test_threads_processes_and_dtypes(bridged, folder_of):
    expected = bridged(CHAT)
    with ThreadPoolExecutor(4) as pool:
        for sample in pool.map(pickle.loads(pickle.dumps(bridged)), [CHAT] * 8):
            assert_identical(sample, expected)
    half = Processor.from_pretrained(folder_of("cosmos3_omni"), family="transformers", pixel_dtype="float16")
    assert np.array_equal(half(CHAT)["pixel_values"], expected["pixel_values"].astype(np.float16))
    with pytest.raises(UsageError, match="uint8"):
        Processor.from_pretrained(folder_of("cosmos3_omni"), family="transformers", pixel_dtype="uint8")(CHAT)


def test_what_is_not_known_is_refused(bridged):
    sample = bridged(CHAT)
    with pytest.raises(UsageError, match="Leave out positions=True"):
        bridged.collate([sample], positions=True)
    with pytest.raises(UsageError, match="but no pixel_values"):
        bridged.collate([{"input_ids": sample["input_ids"]}])
    with pytest.raises(UsageError, match=r"messages\[0\].content\[0\]: .* processor refuses"):
        bridged.plan([user(image(noise(3000, 10)))])


@pytest.mark.parametrize("name", ["gemma3n", "qwen3_asr", "audioflamingo3"])
def test_audio_batches_equal_the_processors_own(folder_of, name):
    proc = Processor.from_pretrained(folder_of(name), family="transformers")
    theirs, chats = transformers.AutoProcessor.from_pretrained(folder_of(name)), chats_to_compare()
    for names in (["one clip", "a long clip"], *[["a clip and an image"]] * (name == "gemma3n")):
        chosen = [chats[name] for name in names]
        plans = list(map(proc.plan, chosen))
        assert_same_where_read(proc, list(map(proc.resize, plans)), their_batch(theirs, chosen))
        assert all(plan.audio_tokens for plan in plans)
    assert learnt(proc, proc([*chats["one clip"], assistant("Hello.")], train=True)) == ["Hello.<|done|>"]


@pytest.mark.parametrize("name", ["gemma3n", "glmasr"])
def test_a_bridged_batch_without_audio_gets_a_dummy_silence(folder_of, name):
    proc = Processor.from_pretrained(folder_of(name), family="transformers")
    assert len(proc.collate([proc([user("Well?")])], dummy_image=True)["input_features"]) == 1


def test_a_clip_that_the_processor_would_cut_is_refused(folder_of):
    proc = Processor.from_pretrained(folder_of("gemma3n"), family="transformers")
    for seconds in (62, 30.2):
        with pytest.raises(TooLongError, match="this model hears 30 at most"):
            proc.plan([user(audio(chirp(seconds), sampling_rate=16_000))])
    assert proc.plan([user(audio(chirp(30), sampling_rate=16_000))]).audio_tokens == 188


def test_a_bridged_model_that_hears_gives_in_a_batch_the_logits_of_each_sample_alone(folder_of):
    folder = folder_of("qwen3_asr")
    proc = Processor.from_pretrained(folder, family="transformers")
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    ear = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = transformers.AutoConfig.for_model(
        "qwen3_asr",
        audio_config=ear | {"output_dim": 32, "downsample_hidden_size": 4, "initializer_range": 0.2},
        text_config=TEXT_MODEL | {"vocab_size": len(theirs.tokenizer)},
        audio_token_id=theirs.audio_token_id,
    )
    model = transformers.AutoModelForMultimodalLM.from_config(config).eval()
    chats = [chats_to_compare()[name] for name in ("one clip", "a long clip")]
    for chat, logits in zip(chats, model(**proc.collator(train=False)(chats)).logits, strict=True):
        alone = model(**their_batch(theirs, [chat])).logits[0]
        assert (logits[-len(alone) :] - alone).abs().max() < 1e-3
    model(**proc.collator()([[*chat, assistant("Hello.")] for chat in chats])).loss.backward()
    assert any(p.grad.any() for name, p in model.named_parameters() if "audio_tower" in name)


def test_a_folder_that_names_another_processor_gets_that_one(tmp_path):
    folder = write_model("llava_next", tmp_path)
    assert Processor.from_pretrained(folder).family == "llava-next"
    saved = json.loads((folder / "processor_config.json").read_bytes())["image_processor"]
    other = saved | {
        "image_processor_type": "LlavaOnevisionImageProcessor",
        "size": {"height": 336, "width": 336},
    }
    folders.edit(folder, "processor_config", image_processor=other)
    with pytest.warns(LoadstoneWarning, match="slower"):
        proc = Processor.from_pretrained(folder)
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    assert_same(proc.collate([proc(CHAT[:1])]), their_batch(theirs, [CHAT[:1]]))


def test_a_bridged_model_trains_and_generates(folder_of):
    folder = folder_of("vipllava")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    folders.edit(folder, "processor_config", num_additional_image_tokens=1)
    proc = Processor.from_pretrained(folder, family="transformers")
    config = transformers.VipLlavaConfig(
        vision_config={
            "model_type": "clip_vision_model",
            "image_size": 224,
            "patch_size": 14,
            "num_hidden_layers": 2,
            **small,
        },
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "num_hidden_layers": 1, **small},
        vision_feature_layers=[-1],
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.VipLlavaForConditionalGeneration(config)
    model(**proc.collator()([CHAT, CHAT[2:]])).loss.backward()
    assert model.model.multi_modal_projector.linear_1.weight.grad.abs().sum() > 0
    batch = proc.collator(train=False, dummy_image=True)([CHAT[:1], CHAT[2:3]])
    assert (
        model.generate(**batch, max_new_tokens=2, min_new_tokens=2).shape[1]
        == batch["input_ids"].shape[1] + 2
    )
    text_only = [proc.collator(dummy_image=dummy)([CHAT[2:]]) for dummy in (False, True)]
    assert "pixel_values" in text_only[1] and torch.allclose(
        *(model(**own).loss for own in text_only), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("florence2", "encoder-decoder"),
        ("git", "no token that stands for an image"),
        ("chameleon", "changes the text around the media"),
    ],
)
def test_a_refusal_names_its_cause(folder_of, name, cause):
    with pytest.raises(UsageError, match=cause):
        Processor.from_pretrained(folder_of(name))


def test_code_in_the_repository_is_not_run(tmp_path):
    folder = write_model("aya_vision", tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoProcessor", "AutoImageProcessor"), "custom.Own")
    for stem in ("config", "processor_config", "tokenizer_config"):
        folders.edit(folder, stem, auto_map=classes)
    assert "pixel_values" in Processor.from_pretrained(folder, family="transformers")(CHAT)
    folders.edit(folder, "config", model_type="own")
    for stem in ("processor_config", "tokenizer_config"):
        folders.edit(folder, stem, processor_class="Own")
    with pytest.raises(UsageError, match="code in the repository"):
        Processor.from_pretrained(folder)
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_error_says_what_to_install(folder_of, monkeypatch):
    folder = folder_of("aya_vision")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(
        MissingDependencyError, match=r"no native family.*pip install transformers torch torchvision"
    ):
        Processor.from_pretrained(folder)


def test_the_manual_counts_every_type():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    known = {name for found in registrations().values() for name in found.model_types}
    seeing = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    for verb, types in (("see", set(seeing)), ("hear", set(AUDIO_TYPES))):
        total, native, *others = map(int, re.findall(r"\d+", re.search(rf"\d+ that {verb} \|.*", page)[0]))
        assert (total, native, native + sum(others)) == (len(types), len(types & known), total)

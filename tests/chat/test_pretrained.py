"""Model folders in every spelling, overrides, and folders that cannot be used."""

import json
import shutil

import numpy as np
import pytest
import transformers

from loadstone import Processor
from loadstone.errors import DownloadError, FormatError, MismatchError, MissingFileError, UsageError
from tests.chat import folders
from tests.chat.support import (
    QWENS,
    SMOLVLM,
    SMOLVLM2,
    assert_identical,
    assert_same,
    assistant,
    folder_of,
    image,
    noise,
    ours,
    text_of,
    theirs,
    user,
    video,
)

CHAT = [user(image(noise(300, 200)), "What  12 é?"), assistant("A van.")]
VIDEO_CHAT = [user(video(noise(300, 200, 3), fps=2), "?"), assistant("A bird.")]


@pytest.fixture
def folder(tmp_path):
    return folders.write_qwen(tmp_path / "model")


def size_from(folder, part=None, **options):
    part = part or image(np.broadcast_to(np.uint8(0), (999, 999, 3)))
    return Processor.from_pretrained(folder, **options).plan([user(part)]).media[0].size


@pytest.mark.parametrize("name", [*QWENS, SMOLVLM, SMOLVLM2])
def test_a_folder_as_transformers_5_saves_it(name, tmp_path):
    theirs(name).save_pretrained(tmp_path)
    assert (tmp_path / "chat_template.jinja").exists() and not (
        tmp_path / "preprocessor_config.json"
    ).exists()
    if name in ("qwen2-vl", SMOLVLM):  # The others have no config.json, like the folder of an adapter.
        shutil.copy(f"{folder_of(name)}/config.json", tmp_path)
    saved = Processor.from_pretrained(tmp_path)
    assert saved.family == ours(name).family
    for chat in [CHAT] if name == SMOLVLM else [CHAT, VIDEO_CHAT]:
        assert saved.plan(chat, train=True) == ours(name).plan(chat, train=True)
    assert_identical(saved(CHAT, max_pixels=10**5), ours(name)(CHAT, max_pixels=10**5))


def test_llava_saved_by_transformers_5_or_without_processor_settings(llava_folder, tmp_path):
    expected = Processor.from_pretrained(llava_folder)(CHAT)
    transformers.AutoProcessor.from_pretrained(llava_folder).save_pretrained(tmp_path / "new")
    (shutil.copytree(llava_folder, tmp_path / "old") / "processor_config.json").unlink()
    for name in ("new", "old"):
        assert_identical(Processor.from_pretrained(tmp_path / name)(CHAT), expected)


@pytest.mark.parametrize("name", ["qwen3-vl", SMOLVLM])
def test_a_folder_saved_with_a_slow_tokenizer(name, tmp_path):
    folder = shutil.copytree(
        folder_of(name),
        tmp_path / "model",
        ignore=shutil.ignore_patterns("*.safetensors"),
        copy_function=shutil.copyfile,
    )
    folder.chmod(0o755)
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    (folder / "tokenizer.json").unlink()
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    (folder / "merges.txt").write_bytes("\r\n".join(["#version: 0.2", *merges, ""]).encode())
    folders.write(folder, vocab=model["vocab"])
    assert Processor.from_pretrained(folder).plan(CHAT, train=True) == ours(name).plan(CHAT, train=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_pixels": 3136, "max_pixels": 50176},
        {"size": {"min_pixels": 3136, "max_pixels": 50176}},
        {"size": {"shortest_edge": 3136, "longest_edge": 50176.0}, "max_pixels": None},
        {"size": {"shortest_edge": 9, "longest_edge": 9999}, "min_pixels": 3136, "max_pixels": 50176},
    ],
)
def test_the_spellings_of_the_pixel_range(folder, settings):
    folders.write(folder, preprocessor_config=settings)
    assert size_from(folder) == (224, 224) and size_from(folder, image(noise(9, 9))) == (56, 56)


def test_video_has_settings_of_its_own(folder):
    folders.write(folder, video_preprocessor_config={"size": {"shortest_edge": 784, "longest_edge": 112**2}})
    assert size_from(folder, video(noise(448, 448, 2))) == (112, 112) and size_from(folder) == (980, 980)


def test_where_the_template_comes_from(folder, tmp_path):
    def source(**options):
        return text_of(Processor.from_pretrained(folder, **options), [user("?")]).partition("<")[0]

    folders.edit(
        folder,
        "tokenizer_config",
        chat_template=[{"name": "default", "template": "tokenizer" + folders.CHATML}],
    )
    folders.write(folder, chat_template={"chat_template": "json" + folders.CHATML})
    (folder / "chat_template.jinja").write_text(
        "jinja" + folders.CHATML + "\n", encoding="utf-8-sig", newline="\r\n"
    )
    assert source() == "json"
    assert source(chat_template="given" + folders.CHATML) == "given"
    assert source(chat_template=folder / "chat_template.jinja") == "jinja"
    (folder / "chat_template.json").unlink()
    assert source() == "jinja"
    (folder / "chat_template.jinja").unlink()
    assert source() == "tokenizer"
    folders.edit(folder, "tokenizer_config", chat_template=None)
    with pytest.raises(FormatError, match="no chat template"):
        source()


def test_files_as_editors_save_them_give_the_same_fingerprint(folder):
    expected = Processor.from_pretrained(folder).fingerprint
    for path, encoding in zip(sorted(folder.iterdir()), ["utf-8-sig", "utf-16"] * 3, strict=False):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2) + "\n\n", encoding, newline="\r\n")
    assert Processor.from_pretrained(folder).fingerprint == expected


def test_the_fingerprint_follows_what_changes_a_sample(folder):
    def fingerprint(**options):
        return Processor.from_pretrained(folder, **options).fingerprint

    assert fingerprint(threads=3, pixel_dtype="uint8", allow_urls=True) == fingerprint()
    changes = {
        "max_pixels": 9999,
        "min_pixels": 9,
        "crop": True,
        "pad": True,
        "stretch": True,
        "pixel_budget": True,
        "double_frames": True,
        "max_length": 99,
        "overflow": "shrink",
        "last_turn_only": True,
        "fast_jpeg": True,
        "family": "qwen3-vl",
        "chat_template": folders.MARKED_CHATML,
        "image_token": "<|vision_pad|>",
        "patch_size": 16,
        "merge_size": 1,
        "temporal_patch_size": 1,
        "template_variables": {"a": 1},
    }
    found = [fingerprint(), *(fingerprint(**{name: value}) for name, value in changes.items())]
    folders.edit(folder, "preprocessor_config", image_mean=[0.1, 0.2, 0.3])
    found.append(fingerprint())
    folders.edit(folder, "tokenizer", normalizer=None)
    assert len({*found, fingerprint()}) == len(changes) + 3


def test_the_options_make_an_equal_processor(folder):
    proc = Processor.from_pretrained(folder, max_pixels=9999, merge_size=1, pixel_budget=True)
    again = Processor.from_pretrained(folder, **json.loads(json.dumps(proc.options)))
    assert again.fingerprint == proc.fingerprint


def test_size_overrides_equal_transformers(folder):
    sizes = {"patch_size": 10, "merge_size": 3, "temporal_patch_size": 3}
    expected = transformers.Qwen2VLImageProcessor(**sizes)(
        [CHAT[0]["content"][0]["image"]], return_tensors="np"
    )
    sample = Processor.from_pretrained(folder, **sizes)(CHAT)
    assert_same({key: sample[key] for key in expected}, expected)
    assert sample["mm_token_type_ids"].sum() == 10 * 7


def test_another_image_token_replaces_the_templates(folder):
    proc = Processor.from_pretrained(folder, image_token="<|vision_pad|>")
    sample = proc([user(image(noise(56, 56)), "<|vision_pad|><|image_pad|>")])
    assert proc.decode(sample["input_ids"][sample["mm_token_type_ids"] == 1]) == "<|vision_pad|>" * 4
    assert "<|vision_pad|><|image_pad|>" in proc.decode(sample["input_ids"], skip_special_tokens=True)


def test_code_in_the_folder_is_not_run(folder):
    (folder / "custom.py").write_text("raise SystemExit")
    for stem in ("config", "tokenizer_config", "preprocessor_config"):
        folders.edit(
            folder, stem, auto_map={"AutoProcessor": "custom.Processor", "AutoTokenizer": ["custom.T", None]}
        )
    with pytest.raises(UsageError, match=r"auto_map names 'custom.Processor'.*pass family='qwen2-vl'"):
        Processor.from_pretrained(folder)
    assert Processor.from_pretrained(folder, family="qwen2-vl").family == "qwen2-vl"


@pytest.mark.parametrize(
    ("model_type", "family"),
    [("qwen2_vl", "qwen2-vl"), ("qwen2_5_vl", "qwen2.5-vl"), ("qwen3_vl_moe", "qwen3-vl")],
)
def test_families_are_told_from_the_config_or_named(folder, model_type, family):
    assert Processor.from_pretrained(folder, family=model_type.upper()).family == family
    folders.edit(folder, "config", model_type=model_type)
    assert Processor.from_pretrained(folder).family == family


@pytest.mark.parametrize(
    ("stem", "changes", "error", "message"),
    [
        (
            "config",
            {"model_type": "paligemma"},
            UsageError,
            "cannot go through transformers: .* qwen2-vl, qwen2.5-vl",
        ),
        (
            "config",
            {"model_type": "llava", "vision_config": {"model_type": "dinov2"}},
            UsageError,
            "no native family",
        ),
        pytest.param(
            "config",
            {"model_type": "llava"},
            MismatchError,
            "no token <image>",
            marks=pytest.mark.filterwarnings("ignore:.*family has no setting"),
        ),
        ("config", {"model_type": None}, MissingFileError, "names a model type"),
        ("config", {"image_token_id": 5}, MismatchError, "takes images at token 5"),
        ("config", {"vision_config": []}, FormatError, "vision_config is"),
        (
            "preprocessor_config",
            {"patch_size": "14"},
            FormatError,
            "preprocessor_config.json: patch_size is '14'",
        ),
        ("preprocessor_config", {"merge_size": 0}, FormatError, "merge_size is 0"),
        ("preprocessor_config", {"image_std": [1, 0, 1]}, FormatError, "image_std"),
        ("preprocessor_config", {"image_mean": [1, 2]}, FormatError, "three numbers"),
        ("preprocessor_config", {"resample": 0}, FormatError, "supported filters"),
        ("tokenizer", {"model": 5}, FormatError, "not a tokenizer"),
        (
            "tokenizer_config",
            {"added_tokens_decoder": {"9999": {"content": "<x>"}}},
            FormatError,
            "from one model",
        ),
    ],
)
def test_unusable_settings(folder, stem, changes, error, message):
    folders.edit(folder, stem, **changes)
    with pytest.raises(error, match=message):
        Processor.from_pretrained(folder)


@pytest.mark.parametrize("name", ["tokenizer.json", "preprocessor_config.json", "config.json"])
def test_missing_and_damaged_files_are_named(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(FormatError, match=name):
        Processor.from_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises(MissingFileError, match=name):
        Processor.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "gemma"}, "known families are"),
        ({"split_images": False}, "option of .*smolvlm, not of qwen2-vl"),
        ({"patch_size": 0}, "patch_size must be"),
        ({"pixel_dtype": "int8"}, "int8"),
        ({"threads": 0}, "threads must be"),
        ({"min_pixels": 9, "max_pixels": 8}, "above max_pixels"),
    ],
)
def test_unusable_options(folder, options, message):
    with pytest.raises(UsageError, match=message):
        Processor.from_pretrained(folder, **options)


def test_what_is_neither_a_folder_nor_a_model(folder, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(MissingFileError, match="no such folder"):
        Processor.from_pretrained("./gone")
    with pytest.raises(UsageError, match="this is a file"):
        Processor.from_pretrained(folder / "config.json")
    with pytest.raises(DownloadError, match=r"no such folder, and the hub .*no route"):
        Processor.from_pretrained("some/model")

"""A saved processor gives loadstone, and transformers, the inputs that the model was trained on."""

import json
import shutil
import warnings
from datetime import date

import numpy as np
import pytest
import transformers

from loadstone import Processor
from loadstone.chat.families import registrations
from loadstone.errors import FormatError, LoadstoneWarning, UsageError
from tests.chat import folders, support
from tests.chat.families import harness
from tests.chat.families.conversations import chat, each_row, film, picture
from tests.chat.support import assert_identical, assert_same, image, noise, text_of, user

# Bounds that the model's files can express exactly, for images.
EXACT = {
    **dict.fromkeys(
        ("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5"), ({"max_pixels": 20_480, "min_pixels": 8192},)
    ),
    "gemma4": ({"max_pixels": 140 * 48 * 48},),
    "muse-glimmer": ({"max_pixels": 20 * 28 * 28},),
    "minicpm-v": ({"max_pixels": 100 * 100},),
}
HEADER = "{% if tone is defined %}Be {{ tone.word }}{{ '!' if loud }}{{ eos_token }}{% endif %}\n"
QUESTION = [user(image(noise(300, 200)), "What?")]


def saved(proc, folder):
    """What the warning says, or ""."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        proc.save_pretrained(folder)
    return "".join(str(warning.message) for warning in caught)


def option_sets(row, stock):
    """Each with whether transformers must follow it for images."""
    overrides = registrations()[row.family].overrides
    variables = {"tone": {"word": "brief, 'é' %}\n"}, "loud": np.True_, "eos_token": "Bye."}
    always = {
        "chat_template": HEADER + stock.chat_template,
        "template_variables": variables,
        "max_length": 10**6,
    }
    always |= {"split_images": False} if "split_images" in overrides else {}
    if row.family.startswith("qwen") and "merge_size" in overrides:
        always |= {
            "patch_size": 8,
            "merge_size": 4,
            "temporal_patch_size": 1,
            "image_token": "<|vision_pad|>",
        }
    yield always, True
    if "image" in row.takes:
        exact = EXACT.get(row.family, ())
        yield from ((options, True) for options in exact)
        yield from (
            (options, False) for options in ({"max_pixels": 30_000}, {"min_pixels": 20_000})[len(exact) :]
        )


@each_row()
def test_both_libraries_follow_the_saved_options(row, tmp_path):
    source = harness.small_folder_of(row)
    for number, (options, is_exact) in enumerate(option_sets(row, harness.small_processor(row))):
        proc, folder = Processor.from_pretrained(source, **options), tmp_path / str(number)
        warning = saved(proc, folder)
        assert Processor.from_pretrained(folder).fingerprint == proc.fingerprint
        shutil.copy(source / "config.json", folder)
        assert Processor.from_pretrained(folder).fingerprint == proc.fingerprint
        assert not is_exact or not warning or "(for videos" in warning
        assert not warning or "_pixels" in warning
        chats = [] if "(for images" in warning else [picture(row, *size) for size in ((700, 500), (45, 70))]
        chats += [] if warning or not film(row) else [film(row, size=(256, 160))]
        for media in chats:
            messages = chat(row, user(*media, "What?"))
            expected = harness.their_batch(row, harness.their_processor(folder), proc, [messages])
            assert_same(proc.collate([proc(messages)]), expected)


def test_a_warning_names_what_only_loadstone_follows(small_folder, tmp_path):
    options = {"pad": True, "crop": True, "fast_jpeg": True, "max_length": 99, "overflow": "shrink"}
    options |= {"last_turn_only": True, "control_tokens": ["<|vision_pad|>"], "max_pixels": 9999}
    proc = Processor.from_pretrained(small_folder, template_variables={"now": date(2030, 1, 2)}, **options)
    assert "of your crop; pad; fast_jpeg; overflow. " in saved(proc, tmp_path)
    again = Processor.from_pretrained(tmp_path)
    assert again.fingerprint == proc.fingerprint and not (tmp_path / "config.json").exists()
    assert Processor.from_pretrained(tmp_path, pad=False).options == again.options | {"pad": False}


def test_saving_again_and_in_place_changes_nothing(small_folder, tmp_path):
    first = shutil.copytree(small_folder, tmp_path / "first")
    options = {"max_pixels": 9999, "template_variables": {"loud": 1}, "merge_size": 1}
    proc = Processor.from_pretrained(first, **options)
    proc.save_pretrained(first)
    reopened = Processor.from_pretrained(first)
    reopened.save_pretrained(tmp_path / "second")
    for path in (tmp_path / "second").iterdir():
        assert path.read_bytes() == (first / path.name).read_bytes()
    shutil.rmtree(first)  # As a trainer deletes the checkpoint that the job started from.
    reopened.save_pretrained(tmp_path / "third")
    assert Processor.from_pretrained(tmp_path / "third").fingerprint == proc.fingerprint


def test_the_files_of_another_processor_are_replaced(llava_folder, small, tmp_path):
    folder = shutil.copytree(llava_folder, tmp_path / "out")
    (folder / "config.json").unlink()
    folders.write(folder, chat_template={"chat_template": "{{ 'stale' }}"})
    small.save_pretrained(folder)
    assert Processor.from_pretrained(folder).fingerprint == small.fingerprint


def test_a_setting_that_is_edited_later_wins(small_folder, tmp_path):
    Processor.from_pretrained(small_folder, max_pixels=9999).save_pretrained(tmp_path)
    folders.edit(tmp_path, "preprocessor_config", max_pixels=20_000)
    with pytest.warns(LoadstoneWarning, match="'max_pixels' was changed .* in place of the saved max_pixels"):
        proc = Processor.from_pretrained(tmp_path)
    assert_identical(proc(QUESTION), Processor.from_pretrained(small_folder, max_pixels=20_000)(QUESTION))


def test_a_warning_names_a_variable_that_json_changes(small_folder, tmp_path):
    proc = Processor.from_pretrained(small_folder, template_variables={"labels": [{1: "cat"}]})
    assert "'labels' is saved changed" in saved(proc, tmp_path)


def test_a_uri_does_not_become_a_local_folder(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="on a disk"):
        small.save_pretrained("memory://models/out")
    assert not list(tmp_path.iterdir())


def test_options_of_a_later_release_are_refused(small, tmp_path):
    small.save_pretrained(tmp_path)
    record = json.loads((tmp_path / "tokenizer_config.json").read_text())["loadstone"]
    folders.edit(tmp_path, "tokenizer_config", loadstone=record | {"version": 2})
    with pytest.raises(FormatError, match="Upgrade loadstone"):
        Processor.from_pretrained(tmp_path)


def test_the_first_version_of_the_options_opens(small_folder, tmp_path):
    folder = shutil.copytree(small_folder, tmp_path / "model")
    edit = {"options": ["merge_size"], "section": "image", "key": "merge_size", "original": 2}
    edits = [edit | {"saved_hash": "6b86b273ff34fce1"}]
    record = {"version": 1, "options": {"pad": True, "merge_size": 1}, "edits": edits, "config": {}}
    folders.edit(folder, "tokenizer_config", loadstone=record)
    folders.edit(folder, "preprocessor_config", merge_size=1)
    expected = Processor.from_pretrained(small_folder, pad=True, merge_size=1)
    assert Processor.from_pretrained(folder).fingerprint == expected.fingerprint


def test_published_folders_survive_a_second_save_by_transformers(tmp_path):
    proc = support.ours(support.SMOLVLM, split_images=False)
    proc.save_pretrained(tmp_path / "ours")
    shutil.copy(f"{support.folder_of(support.SMOLVLM)}/config.json", tmp_path / "ours")
    theirs = transformers.AutoProcessor.from_pretrained(tmp_path / "ours")
    found = theirs.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=True, return_dict=True)
    assert np.array_equal(found["input_ids"][0], proc(QUESTION)["input_ids"])
    theirs.save_pretrained(tmp_path / "theirs")
    assert_identical(Processor.from_pretrained(tmp_path / "theirs")(QUESTION), proc(QUESTION))


def test_variables_given_later_join_the_saved_ones(small_folder, tmp_path):
    options = {"chat_template": HEADER + folders.CHATML, "template_variables": {"tone": {"word": "kind"}}}
    Processor.from_pretrained(small_folder, **options).save_pretrained(tmp_path)
    proc = Processor.from_pretrained(tmp_path, template_variables={"loud": True})
    assert text_of(proc, [user("?")]).startswith("Be kind!")

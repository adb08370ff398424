"""Each setting that a model's processor has in transformers is followed, or refused by name."""

import pytest

from loadstone import Processor
from loadstone.errors import LoadstoneError, LoadstoneWarning
from tests.chat import folders
from tests.chat.families import harness
from tests.chat.families.conversations import chat, each_row, film, picture
from tests.chat.support import assert_same, user, video

# Flags are flipped. A dict is tried together with the setting.
VALUES = {
    "resample": 2,
    "rescale_factor": 0.003,
    "image_mean": [0.3, 0.4, 0.6],
    "image_std": [0.2, 0.3, 0.4],
    "patch_size": 8,
    "merge_size": 1,
    "temporal_patch_size": 1,
    "fps": 3,
    "num_frames": 6,
    "min_frames": 8,
    "max_frames": 2,
}
_NO_SETTINGS = ("_processor_type", "return_metadata", "data_format", "default_to_square", "processor_class")
# Older folders keep these in one file with the image settings. test_audio.py tries them.
_NO_SETTINGS += ("feature_extractor_type", "feature_size", "sampling_rate", "hop_length", "n_fft", "dither")
_NO_SETTINGS += ("chunk_length", "n_samples", "nb_max_frames", "padding_side", "padding_value")
_NO_SETTINGS += ("return_attention_mask",)
_UNIT = 224 * 3  # a multiple of every patch, for do_resize


def _changes(row, theirs):
    for section in row.takes:
        processor = getattr(theirs, f"{section}_processor")
        saved = processor.to_dict()
        wanted = [key for key in (*VALUES, *row.settings) if key in processor.valid_kwargs.__annotations__]
        for key in dict.fromkeys([*saved, *wanted]):
            if key.endswith(_NO_SETTINGS) or (saved.get(key) is None and key not in wanted):
                continue
            tried = {**VALUES, **row.settings}
            value = tried.get(f"{section}.{key}", tried.get(key, not saved.get(key)))
            assert key in tried or f"{section}.{key}" in tried or isinstance(saved[key], bool), (
                f"give the row a value for {section}.{key}"
            )
            yield (
                section,
                key,
                {key: value} | ({"fps": None} if key == "num_frames" and not saved.get(key) else {}),
            )
    for name, value in row.settings.items():
        if name.startswith("processor."):
            yield "processor", name.partition(".")[2], {name.partition(".")[2]: value}


@each_row(lambda row: row.takes)
def test_every_setting_is_followed_or_refused(row):
    base = harness.small_folder_of(row)
    plain, refused, failures, compared = harness.small_processor(row), set(), [], 0
    for section, key, values in _changes(row, harness.their_processor(base)):
        name, folder = f"{section}.{key}", harness.edited(base, {section: values})
        size = (_UNIT // 3, _UNIT // 3 * 2) if key == "do_resize" else (150, 420)
        medium = (
            film(row, size=size if key == "do_resize" else (96, 64))
            if section == "video"
            else picture(row, *size)
        )
        messages = chat(row, user(*medium, "What is it?"))
        try:
            ours = Processor.from_pretrained(folder)
            batch = ours.collate([ours(messages)])
        except LoadstoneError as error:
            assert key in str(error), name
            refused.add(name)
            continue
        if name in row.differs:
            continue
        try:
            expected = harness.their_batch(row, harness.their_processor(folder), ours, [messages])
        except (ValueError, RuntimeError, TypeError, IndexError, UnboundLocalError, ZeroDivisionError):
            continue  # transformers itself fails with it, so there is no right result.
        compared += 1
        try:
            assert_same(batch, expected)
            if (ours.fingerprint, ours.unhashed_settings) == (plain.fingerprint, plain.unhashed_settings):
                assert_same(batch, plain.collate([plain(messages)]))
        except AssertionError as error:
            failures.append(f"{name}: {error}".partition("\n")[0])
    assert (failures, refused) == ([], set(row.refused))
    assert compared >= 7 * len(row.takes)


def test_an_unknown_setting_is_reported_by_name(tmp_path):
    with pytest.warns(
        LoadstoneWarning, match="preprocessor_config.json: the qwen2-vl family has no setting 'sharpen'"
    ):
        Processor.from_pretrained(folders.write_qwen(tmp_path, sharpen=2, do_center_crop=False))


def test_a_setting_that_always_matters_is_refused_where_it_is_not_read(tmp_path):
    with pytest.raises(LoadstoneError, match="num_frames is 8, which this family does not follow"):
        Processor.from_pretrained(folders.write_llava(tmp_path, num_frames=8))


def test_qwen2_takes_the_same_frames_once_transformers_has_saved_it(tmp_path):
    row = next(row for row in harness.all_rows() if row.family == "qwen2.5-vl")
    plain, messages = harness.small_processor(row), [user(video(harness.clip()))]
    harness.their_processor(harness.small_folder_of(row)).save_pretrained(tmp_path)
    assert '"do_sample_frames": false' in (tmp_path / "processor_config.json").read_text()
    assert Processor.from_pretrained(tmp_path).plan(messages) == plain.plan(messages)


def test_smolvlm_refuses_other_tokens_around_its_tiles():
    row = next(row for row in harness.all_rows() if row.family == "smolvlm")
    changes = {"tokenizer_config": {"global_image_token": "<whole>"}}
    with pytest.raises(LoadstoneError, match="global_image_token is '<whole>'"):
        Processor.from_pretrained(harness.edited(row.generated.write(harness.scratch()), changes))


def test_a_rate_and_a_count_exclude_each_other(tmp_path):
    folder = folders.write(
        folders.write_qwen(tmp_path, "qwen3_vl"), video_preprocessor_config={"fps": 2, "num_frames": 8}
    )
    with pytest.raises(LoadstoneError, match="both fps and num_frames"):
        Processor.from_pretrained(folder).plan([user(video(harness.clip()))])

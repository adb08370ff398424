"""Every family against its processor in transformers, on the model's own files."""

import numpy as np

from loadstone import Processor
from loadstone.chat.families import registrations
from loadstone.chat.families.layout import Sampling
from tests.chat.families import harness, test_audio
from tests.chat.families.conversations import chat, each_row, film, picture, questions
from tests.chat.support import assert_same, user

# Tarsier has no processor in transformers. test_tarsier.py compares it with results of its own.
_WITHOUT_ROW = {"tarsier", "tarsier2"}


def test_every_family_has_a_row():
    assert set(registrations()) - {row.family for row in harness.all_rows()} == _WITHOUT_ROW


def test_each_registration_says_what_its_family_takes():
    for name in set(registrations()) - _WITHOUT_ROW:
        rows = [row for row in harness.all_rows() if row.family == name]
        taken = {kind for row in rows for kind in (*row.takes, *["audio"] * row.hears)}
        if name == "smolvlm":  # Its row is the first SmolVLM. test_video.py has SmolVLM2's video.
            taken.add("video")
        assert {each.name for each in registrations()[name].takes} == taken, name


@each_row()
def test_batches_equal_those_of_transformers(row):
    folder = harness.folder_of(row)
    ours, theirs = Processor.from_pretrained(folder), harness.their_processor(folder)
    assert ours.family == row.family
    batches = [[chat(row, user(*picture(row, *size), "What is it?"))] for size in row.sizes if row.takes]
    clips = [{"frames": 3}, {"frames": 17, "rate": 6, "size": (500, 430)}, {"frames": 12, "size": (20, 66)}]
    batches += [[chat(row, user(*film(row, **options), "Why?"))] for options in clips if film(row)]
    batches += [questions(row)[:3], [questions(row)[3]] * 2]
    for chats in batches:
        plans = [ours.plan(messages) for messages in chats]
        expected = harness.their_batch(row, theirs, ours, chats)
        assert [plan.length for plan in plans] == expected["attention_mask"].sum(axis=1).tolist()
        batch = ours.collate(map(ours.build, plans))
        assert_same(batch, expected)
        assert set(batch) <= set(ours.model_input_names)
        assert all(batch[key].dtype in (np.bool_, expected[key].dtype) for key in batch)
    if row.hears:
        test_audio.assert_speech_equals_theirs(row, ours, theirs)


@each_row(lambda row: "video" in row.takes and row.same_frames)
def test_the_same_frames_are_chosen(row):
    from transformers.video_utils import VideoMetadata

    family = harness.small_processor(row)._parts.family
    theirs = harness.their_processor(harness.small_folder_of(row)).video_processor
    settings = {key: getattr(theirs, key, None) for key in theirs.valid_kwargs.__annotations__}
    random = np.random.default_rng(0)
    for total in [*range(40, 140), *random.integers(140, 12_000, 60).tolist(), 90_001]:
        fps = float(random.choice([10, 24, 25, 30, 30_000 / 1001]))
        expected = range(total)
        if theirs.do_sample_frames:
            metadata = VideoMetadata(total_num_frames=total, fps=fps, duration=total / fps)
            expected = theirs.sample_frames(metadata=metadata, **settings)
        assert list(family.choose_frames(Sampling(range(total), fps))) == list(map(int, expected)), (
            total,
            fps,
        )

"""The families that hear, against their processors in transformers and tiny models of their real classes."""

import pickle
from functools import cache

import numpy as np
import pytest
import torch

from loadstone import Processor
from loadstone.chat.errors import TooLongError
from loadstone.errors import FormatError, UsageError
from loadstone.media import read_audio, read_video
from tests.chat.families import harness
from tests.chat.families.conversations import each_row, film, picture
from tests.chat.families.harness import small_processor, tiny_model
from tests.chat.families.test_models import assert_packing_is_invisible, logits_of
from tests.chat.support import assert_identical, assistant, audio, learnt, media, user, video
from tests.media.recordings import chirp, with_sound, write_recording, write_wav

each_audio_family = each_row(lambda row: row.hears)
each_omni = each_row(lambda row: "omni" in row.family)
MASKS = "feature_attention_mask", "input_features_mask"
LONGEST = {"qwen2-audio": 30, "gemma4": 30, "qwen2.5-omni": 40}


def tone(samples, seed=0, *, silence=0):
    """Qwen3-Omni's processor ends a clip by the others of its batch, which silence at the end hides."""
    array = np.pad(chirp(samples / 16_000, seed=seed)[:, 0], (0, silence))
    return audio({"array": array, "sampling_rate": 16_000})


@cache
def talkie(frames=45, seconds=4.5):
    return str(with_sound(harness.clip(frames), harness.scratch() / "talkie.mp4", seconds))


@cache
def their_small_processor(row):
    return harness.their_processor(harness.small_folder_of(row))


def their_batch(theirs, ours, chats, template=None):
    """Of conversations to answer. A video is given as the frames that the plan names, and its sound."""
    inputs, options = {"audio": [], "images": [], "videos": []}, {"padding": True, "padding_side": "left"}
    for chat in chats:
        parts = [part for message in chat for part in message["content"] if part["type"] != "text"]
        inputs["images"].append([part["image"] for part in parts if "image" in part])
        for part, medium in zip(parts, ours.plan(chat).media, strict=True):
            if medium.kind == "video":
                clip = read_video(part["video"], indices=medium.indices)
                inputs["videos"].append(clip.frames)
                options |= {"fps": medium.frames / clip.duration, "do_sample_frames": False}
                options |= {"load_audio_from_video": part["audio"], "cap_pixels_per_frame": True}
            inputs["audio"] += [read_audio(part[part["type"]])] if medium.audio_seconds else []
    if inputs["videos"]:
        heard = [medium.kind for medium in ours.plan(chats[0]).media if medium.audio_seconds]
        options["audio_from_video_indices"] = [0 if kind == "video" else None for kind in heard]
    bare = [
        [turn | {"content": list(map(without_source, turn["content"]))} for turn in chat] for chat in chats
    ]
    template = template or getattr(theirs, "default_chat_template", None)
    texts = theirs.apply_chat_template(bare, template, tokenize=False, add_generation_prompt=True)
    options |= {key: own for key, own in inputs.items() if any(map(len, own))}
    return dict(theirs(text=texts, add_special_tokens=False, return_tensors="pt", **options))


def without_source(part):
    return part if "text" in part else {"type": part["type"], part["type"]: ""}


def assert_equals_theirs(row, batch, expected):
    """Features are compared wherever the model reads them."""
    assert set(batch) - {"use_audio_in_video"} == set(expected)
    [mask_key] = set(MASKS) & set(batch)
    mask, is_gemma = batch[mask_key], row.family == "gemma4"
    width, wanted = mask.shape[1], expected[mask_key]
    assert mask.dtype == wanted.dtype and torch.equal(mask, wanted[:, :width]) and not wanted[:, width:].any()
    ours, theirs = (
        own["input_features"] if is_gemma else own["input_features"].mT for own in (batch, expected)
    )
    read = slice(None) if row.family == "qwen2-audio" else mask.bool()
    assert (ours - theirs[:, :width])[read].abs().max() < (1e-2 if is_gemma else 5e-4)
    for key in set(expected) - {"input_features", mask_key}:
        torch.testing.assert_close(batch[key], torch.as_tensor(expected[key]), rtol=0, atol=1e-5, msg=key)


def assert_speech_equals_theirs(row, ours, theirs):
    """For test_parity.py, which has the model's own files open."""
    for name in ("16k_mono_3s.wav", "22k_mono_14s.ogg", "44k_stereo_11s.flac", "48k_mono_15s.mp3"):
        chats = [[user(audio(media(f"speech_{name}")), "What is said?")]]
        batch = ours.collate(map(ours, chats), framework="torch")
        assert_equals_theirs(row, batch, their_batch(theirs, ours, chats))
        assert set(batch) <= set(ours.model_input_names)


@each_audio_family
def test_every_length_gives_the_batch_of_transformers(row):
    ours, theirs = small_processor(row), their_small_processor(row)
    edges = 641, 799, 800, 801, 16_000, 16_001, 16_161, 479_700, 479_999, 480_000
    for samples in (*edges, *np.random.default_rng(0).integers(1000, 200_000, 4).tolist()):
        chats = [[user("Listen:", tone(samples))]]
        batch, plan = ours.collate(map(ours, chats), framework="torch"), ours.plan(chats[0])
        assert_equals_theirs(row, batch, their_batch(theirs, ours, chats))
        assert plan.length == batch["input_ids"].shape[1] == plan.text_tokens + plan.audio_tokens
        assert (plan.vision_tokens, plan.media[0].audio_seconds) == (0, samples / 16_000)


@each_audio_family
def test_a_generated_folder_gives_the_batch_of_transformers(row):
    folder, chats = (
        harness.edited(row.generated.write(harness.scratch()), row.generated.settings),
        [[user(tone(9000))]],
    )
    ours, theirs = Processor.from_pretrained(folder), harness.their_processor(folder)
    expected = their_batch(theirs, ours, chats, theirs.chat_template)
    assert_equals_theirs(row, ours.collate(map(ours, chats), framework="torch"), expected)


def mixed_questions(row):
    short = tone(14_400, silence=1600)
    return [
        [user(short, *picture(row, 90, 60), "And?"), assistant("Yes."), user(tone(40_000, 1), "Which?")],
        [user("No sound, but a longer question. Why?")],
        [user(*picture(row, 40, 150, 1), "Hear:", short)],
    ]


@each_audio_family
def test_less_padding_gives_the_logits_of_transformers_batch(row):
    ours, chats = small_processor(row), mixed_questions(row)
    batch = ours.collate(map(ours, chats), framework="torch")
    expected = their_batch(their_small_processor(row), ours, chats)
    assert_equals_theirs(row, batch, expected)
    real, logits = batch["attention_mask"].bool(), logits_of(row, batch)
    assert (logits - logits_of(row, expected))[real].abs().max() < 2e-3
    assert (logits - logits_of(row, batch | {"input_features": -batch["input_features"]})).abs().max() > 2e-2


def mixed_samples(row, **options):
    chats = [*mixed_questions(row), [user(*film(row), tone(9_000, 2), "What moves?")]]
    if "omni" in row.family:
        chats.append([user(video(talkie(), audio=True, max_pixels=4096), tone(5_000), "Who?")])
    answer = [assistant("A van.")] * bool(options)
    return [small_processor(row)([*chat, *answer], **options) for chat in chats]


@each_audio_family
def test_a_mixed_batch_trains_and_generates_as_its_samples_do_alone(row):
    proc, model, samples = small_processor(row), tiny_model(row), mixed_samples(row, train=True)
    assert learnt(proc, samples[0]) == [f"Yes.{row.end}", f"A van.{row.end}"]
    model.zero_grad()
    result = model(**proc.collate(samples, framework="torch"))
    result.loss.backward()
    grads = [p.grad for name, p in model.named_parameters() if "audio_tower" in name and p.grad is not None]
    assert all(grad.isfinite().all() for grad in grads) and sum(grad.abs().sum() for grad in grads) > 0
    for sample, logits in zip(samples, result.logits, strict=True):
        alone = logits_of(row, proc.collate([sample], framework="torch"))[0]
        assert (logits[: len(alone)] - alone).abs().max() < 1e-3
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": proc.pad_token_id}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompts = mixed_samples(row)
    together = model.generate(**proc.collate(prompts, framework="torch"), **options).logits[-1]
    for at in (0, -2, -1):
        alone = model.generate(**proc.collate([prompts[at]], framework="torch"), **options).logits[-1]
        assert (together[at] - alone[0]).abs().max() < 1e-3


@each_audio_family
def test_packed_logits_equal_unpacked_ones(row, monkeypatch):
    assert_packing_is_invisible(row, mixed_samples(row, train=True), monkeypatch)


@each_audio_family
@pytest.mark.parametrize("join", ["collate", "pack"])
def test_a_dummy_silence_runs_the_audio_tower_and_changes_no_loss(row, join):
    proc, model = small_processor(row), tiny_model(row)
    text, pictured = (proc([user(*own, "Well?"), assistant("So.")], train=True) for own in ([], film(row)))
    for samples in ([text], [text, pictured]):
        batch = getattr(proc, join)(samples, framework="torch", dummy_image=True)
        model.zero_grad()
        (loss := model(**batch).loss).backward()
        grads = [
            p.grad for name, p in model.named_parameters() if "audio_tower" in name and p.grad is not None
        ]
        assert len(batch["input_features"]) == 1 and grads and not any(grad.any() for grad in grads)
        plain = model(**getattr(proc, join)(samples, framework="torch")).loss
        assert loss.item() == pytest.approx(plain.item(), abs=1e-4)


@each_omni
@pytest.mark.parametrize(
    ("seconds", "frames"), [(4.5, {}), (2.1, {"num_frames": 12}), (7.0, {"num_frames": 4}), (4.5, {"fps": 1})]
)
def test_a_video_takes_turns_with_its_sound(row, seconds, frames):
    ours, path = small_processor(row), talkie(95 if "num_frames" in frames else 45, seconds)
    parts = tone(6_400, silence=1600), video(path, audio=True, **frames), *picture(row, 60, 60)
    chats = [[user(*parts, "Who speaks?")]]
    batch = ours.collate(map(ours, chats), framework="torch", positions=True)
    expected, positions = their_batch(their_small_processor(row), ours, chats), batch.pop("position_ids")
    assert batch["use_audio_in_video"] is True
    assert_equals_theirs(row, batch, expected)
    their_positions, _ = tiny_model(row).get_rope_index(
        *(batch[key] for key in ("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask")),
        use_audio_in_video=True,
        audio_seqlens=batch["feature_attention_mask"].sum(1),
        second_per_grids=batch["video_second_per_grid"],
    )
    torch.testing.assert_close(positions, their_positions, rtol=0, atol=1e-4)


@each_omni
def test_the_sound_is_that_of_the_chosen_stretch(row):
    proc, span = small_processor(row), {"start": 1, "end": 3}
    within, alone = (
        proc([user(part)]) for part in (video(talkie(), audio=True, **span), audio(talkie(), **span))
    )
    assert np.array_equal(within["input_features"], alone["input_features"])
    assert "input_features" not in proc([user(video(talkie()))])
    with pytest.raises(FormatError, match=r"content\[0\]: .*clip\.mp4: this file has no sound track"):
        proc.plan([user(video(harness.clip(), audio=True))])


@each_row(lambda row: row.family in ("gemma4", "qwen3-vl"))
def test_a_sound_track_is_never_dropped(row):
    for key in ("audio", "use_audio_in_video", "load_audio_from_video"):
        with pytest.raises(UsageError, match="takes no audio within a video"):
            small_processor(row).plan([user(video(talkie(), **{key: True}))])
    if not row.hears:
        with pytest.raises(UsageError, match="takes no audio"):
            small_processor(row).plan([user(tone(8_000))])


@each_audio_family
def test_a_clip_is_never_cut(row):
    proc, longest = small_processor(row), LONGEST.get(row.family)

    def exchange(samples):
        silence = np.broadcast_to(np.int16(0), samples)
        return [user(audio({"array": silence, "sampling_rate": 16_000})), assistant("Nothing is said.")]

    for overflow in ("error", "truncate", "shrink", "drop_turns"):
        with pytest.raises(TooLongError, match="for audio"):
            proc.plan(exchange(160_000), train=True, max_length=100, overflow=overflow)
        if longest:
            with pytest.raises(TooLongError, match=f"this model hears {longest} at most"):
                proc.plan(exchange(longest * 16_000 + 1), train=True, overflow=overflow)
    assert proc.plan(exchange((longest or 400) * 16_000)).media[0].audio_seconds == (longest or 400)
    with pytest.raises(UsageError, match="too short"):
        proc.plan(exchange(100))


@each_audio_family
def test_every_way_to_a_batch_gives_the_same(row, tmp_path):
    proc, clips = small_processor(row), [write_wav(tmp_path / "a.wav", chirp(1.37))]
    clips += [
        write_recording(tmp_path / f"b.{end}", codec, 1.37) for end, codec in (("m4a", "aac"), ("mp3", "mp3"))
    ]
    chats = [[user(audio(clip), *picture(row, 64, 64)), assistant("So.")] for clip in clips]
    plans = [proc.plan(chat, train=True) for chat in chats]
    samples, resized = list(map(proc.build, plans)), list(map(proc.resize, plans))
    expected = proc.collate(samples)
    assert [plan.media[0].audio_seconds for plan in plans] == [len(read_audio(c)) / 16_000 for c in clips]
    as_lists = [{key: array.tolist() for key, array in sample.items()} for sample in samples]
    for items in (resized, as_lists, [samples[0], *resized[1:]]):
        batch = pickle.loads(pickle.dumps(proc)).collate(items)
        assert_identical(dict(sorted(batch.items())), dict(sorted(expected.items())))
    with pytest.raises(UsageError, match="audio tokens, but no input_features"):
        proc.collate([{key: array for key, array in samples[0].items() if key != "input_features"}])


@each_audio_family
def test_audio_settings_are_followed_or_refused(row):
    base, chats = harness.small_folder_of(row), [[user(tone(20_000))]]
    nested = harness._read(base / "processor_config.json").get("feature_extractor")
    tried = {"hop_length": 200, "n_fft": 512, "dither": 0.1, "padding_value": 1.0}
    if nested:
        tried = {"mel_floor": 0.1, "preemphasis": 0.9, "frame_length_ms": 25, "hop_length": 80}
    for key, value in (tried | {"feature_size": 80}).items():
        edits = (
            {"processor": {"feature_extractor": nested | {key: value}}} if nested else {"image": {key: value}}
        )
        folder = harness.edited(base, edits)
        try:
            ours = Processor.from_pretrained(folder)
            batch = ours.collate(map(ours, chats), framework="torch")
        except (FormatError, UsageError) as error:
            assert key in str(error)
            continue
        assert_equals_theirs(row, batch, their_batch(harness.their_processor(folder), ours, chats))

"""Real model classes, and real models, run on our batches."""

import math

import pytest
import torch
import transformers

from loadstone import Processor
from tests.chat import folders
from tests.chat.support import (
    QWENS,
    SMOLVLM,
    SMOLVLM2,
    assert_identical,
    assistant,
    folder_of,
    image,
    media,
    noise,
    oracle,
    ours,
    theirs,
    tiny_model,
    user,
    video,
)

CHATS = [
    [user(image(noise(90, 60)), "What?"), assistant("A van.")],
    [user("No picture, but a longer question."), assistant("None.")],
    [user(video(noise(64, 64, 3), fps=0.5), image(noise(60, 60))), assistant("A bird.")],
]
SMALL = {"min_pixels": 3136, "max_pixels": 10_000}


def tiny_llava(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14, **sizes},
        text_config={"model_type": "llama", "vocab_size": 512, "initializer_range": 0.2, **sizes},
        image_token_index=transformers.AutoConfig.from_pretrained(folder).image_token_index,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def tiny_smolvlm():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config={"image_size": 512, "patch_size": 64, **sizes},
        text_config={"model_type": "llama", "vocab_size": 49280, "initializer_range": 0.2, **sizes},
        image_token_id=49190,
        scale_factor=1,
    )
    return transformers.Idefics3ForConditionalGeneration(config).eval()


@pytest.fixture(scope="module", params=[*QWENS, "llava", SMOLVLM])
def pair(request, tmp_path_factory):
    if request.param == "llava":
        folder = folders.write_llava(tmp_path_factory.mktemp("llava"), folders.LLAVA_WITH_EOS, side=56)
        return Processor.from_pretrained(folder), tiny_llava(folder)
    return ours(request.param), tiny_smolvlm() if request.param == SMOLVLM else tiny_model(request.param)


@torch.no_grad()
def test_a_row_of_a_batch_generates_what_it_would_alone(pair):
    proc, model = pair
    chats = CHATS if proc.family in QWENS else CHATS[:2]
    samples = [proc(chat[:1], **SMALL) for chat in chats]
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": proc.pad_token_id}
    together = model.generate(**proc.collate(samples, framework="torch"), **options)
    for sample, row in zip(samples, together, strict=True):
        alone = model.generate(**proc.collate([sample], framework="torch"), **options)
        assert alone[0, -2:].tolist() == row[-2:].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_dummy_image_runs_the_tower_and_changes_no_loss(pair, side):
    proc, model = pair
    samples = [
        proc([user(question), assistant("None.")], train=True) for question in ("Why?", "Why is it there?")
    ]
    options = {"framework": "torch", "padding_side": side, "positions": True}
    plain, dummy = (proc.collate(samples, dummy_image=flag, **options) for flag in (False, True))
    assert "pixel_values" in dummy and "pixel_values" not in plain
    model.zero_grad()
    loss = model(**dummy).loss
    loss.backward()
    assert loss.item() == pytest.approx(model(**plain).loss.item(), abs=1e-4)
    assert any(weight.grad is not None for name, weight in model.named_parameters() if "patch_embed" in name)
    with_image = [proc(CHATS[0], train=True, **SMALL), *samples]
    assert_identical(proc.collate(with_image, dummy_image=True), proc.collate(with_image))


@pytest.mark.parametrize("name", QWENS)
def test_the_trainer_learns_from_our_collator(name, tmp_path):
    proc, model = ours(name), oracle().tiny_model(name)
    samples = [proc(chat, train=True, **SMALL) for chat in CHATS]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=3,
        learning_rate=0.02,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, data_collator=proc.collator())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert math.isfinite(losses[0]) and losses[-1] < losses[0] - 0.5


def real_model(name):
    folder = folder_of(name, weights=True)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def answer(model, proc, batch, tokens):
    ids = model.generate(**batch, max_new_tokens=tokens, do_sample=False, use_cache=True)
    return proc.decode(ids[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def test_smolvlm_gives_the_same_answer_as_from_its_own_processor():
    model, proc = real_model(SMOLVLM), Processor.from_pretrained(SMOLVLM, split_images=False)
    chat = [user(image(media("photo_2mp_1800x1200.jpg")), "What is this a photo of?")]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    expected = theirs(SMOLVLM).apply_chat_template(
        chat, processor_kwargs={"do_image_splitting": False}, **options
    )
    found = answer(model, proc, proc.collate([proc(chat)], framework="torch"), 10)
    assert found == answer(model, proc, expected, 10)
    assert "white" in found


def test_smolvlm2_describes_a_real_clip():
    proc = ours(SMOLVLM2)
    chat = [user(video(media("video_720p_h264_14s.mp4"), num_frames=2), "Describe this video.")]
    found = answer(real_model(SMOLVLM2), proc, proc.collate([proc(chat)], framework="torch"), 16)
    assert any(word in found.lower() for word in ("bird", "cockatoo", "parrot", "macaw"))

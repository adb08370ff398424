"""Write the samples in e63167a/. They stand for users' stored data, so only that release may write them.

    git worktree add ../release e63167a
    PYTHONPATH=../release/src python -m tests.released.write_e63167a

A later format gets a folder of its own beside this one.
"""

import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

import loadstone
from loadstone.chat.data import prepare
from tests.chat import folders
from tests.released import cases, training
from tests.released.cases import FAMILIES, SAMPLES

SMOLVLM_TEMPLATE = folders.CHATML.replace("<|vision_start|><|{{ p.type }}_pad|><|vision_end|>", "<image>")


def record(name, value):
    (SAMPLES / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def add_tokens(folder, tokens):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def write_models(root):
    """The folders are kept too, because another version of tokenizers may train another vocabulary."""
    root.mkdir()
    small = {"min_pixels": 784, "max_pixels": 4096}
    folders.write_qwen(root / "qwen2-vl", "qwen2_vl", **small)
    folders.write_qwen(root / "qwen2.5-vl", "qwen2_5_vl", **small)
    folders.write(
        folders.write_qwen(root / "qwen3-vl", "qwen3_vl", **small),
        video_preprocessor_config={"size": {"shortest_edge": 1024, "longest_edge": 8192}},
    )
    smolvlm = folders.write(
        folders.write_qwen(root / "smolvlm", template=SMOLVLM_TEMPLATE),
        config={"model_type": "smolvlm", "scale_factor": 2, "vision_config": {"patch_size": 7}},
        preprocessor_config={"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}},
    )
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    add_tokens(smolvlm, ["<image>", "<fake_token_around_image>", "<global-img>", *tiles])
    folders.write_llava(root / "llava", folders.LLAVA_WITH_EOS, side=28)
    folders.write(folders.write_tarsier2(root / "tarsier2"), preprocessor_config={"size": small})
    tarsier = folders.write_llava(root / "tarsier", folders.TARSIER, side=28)
    folders.edit(tarsier, "config", image_newline_idx=32002, image_new_idx=32003)
    for family in FAMILIES:
        add_tokens(root / family, ["<picture>", "<box>", "<quad>"])


def write_chats(root):
    root.mkdir()
    for number, (width, height) in enumerate([(60, 30), (30, 28), (30, 28), (30, 28)]):
        levels = np.arange(height * width * 3).reshape(height, width, 3) * (number + 2) % 251
        Image.fromarray(levels.astype(np.uint8)).save(root / f"{number}.png")

    def row(answer, *media):
        question = [*media, {"type": "text", "text": "What is in this picture?"}]
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    texts = [row(f"A van. {'It is red. ' * (number // 2)}{number}") for number in range(7)]
    images = [row("A van.", {"type": "image", "image": "0.png"}), *texts]
    video = row("A bird moves.", {"type": "video", "video": ["1.png", "2.png", "3.png"], "fps": 0.7})
    turns = [{"who": "élève", "value": "<image>Why?"}, {"who": "gpt", "value": "It is parked."}]
    renamed = [{"dialogue": turns, "images": names} for names in (["1.png"], ["1.png"] * 2, ["2.png"])]
    for name, rows in {"images": images, "videos": [*images, video], "renamed": renamed}.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    names = {"columns": {"messages": "dialogue"}, "tags": {"role_tag": "who", "user_tag": "élève"}}
    folders.write(root, dataset_info={"renamed": {"file_name": "renamed.jsonl", **names}})


def stop_after_two(work, batches):
    for number, batch in enumerate(batches):
        if number == 2:
            raise KeyboardInterrupt
        yield work(batch)


def write_prepared(scratch):
    # Relative paths keep this machine's folders out of the receipts.
    with contextlib.chdir(cases.copy_chats(scratch / "chats")):
        for family in FAMILIES:
            prepare(
                cases.rows_of(family), cases.processor_of(family), SAMPLES / "prepared" / family, workers=1
            )
        arguments = "renamed.jsonl", cases.processor_of("llava")
        prepare(*arguments, SAMPLES / "prepared" / "with-rejects", skip_bad=True, workers=1)
        with contextlib.suppress(KeyboardInterrupt):
            output = SAMPLES / "prepared" / "interrupted"
            prepare(*arguments, output, skip_bad=True, shard_rows=1, engine=stop_after_two)
    samples = {}
    for family in FAMILIES:
        dataset = loadstone.PreparedDataset(SAMPLES / "prepared" / family, cases.processor_of(family))
        samples[family] = [cases.summary(sample) for sample in dataset]
    record("samples", samples)


def write_loader_states():
    saved = {family: {} for family in FAMILIES}
    for family in FAMILIES:
        for kind, loader in cases.loaders_of(family).items():
            list(loader)
            batches = iter(loader)
            next(batches)
            saved[family][kind] = {
                "state": loader.state_dict(),
                "rest of the epoch": [cases.digest(batch) for batch in batches],
                "next epoch": [cases.digest(batch) for batch in loader],
            }
    record("loader-states", saved)


def write_fingerprints(scratch):
    found = {family: {} for family in FAMILIES}
    for family in FAMILIES:
        for setting in cases.SETTINGS:
            with contextlib.suppress(loadstone.LoadstoneError):  # Some settings are for other families.
                found[family][setting] = cases.processor_with(family, setting, scratch).fingerprint
    record("fingerprints", found)


def write_run():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    run = loadstone.Run.create(SAMPLES, name="run", settings=training.Settings(), keep_best="train/loss")
    job, saves = training.new_job(), {}
    batches = iter(job["loader"])
    batch = next(batches)
    for step, loss in ((1, 0.25), (2, 0.5)):
        job["optimizer"].zero_grad()
        job["model"](batch["x"]).pow(3).mean().backward()
        job["optimizer"].step()
        job["scheduler"].step()
        job["extra"].update({step: (b"\xff", None, "é"), "worst": float("inf")})
        run.log("train", step, loss=loss)
        run.log_predictions("validation", step, [0, 1, 1, 0], [0, 1, step - 1, 1], classes=["odd", "even"])
        run.save(step, **job)
        saves[step] = {"states": training.states_of(job), "draws": training.random_draws()}
        batch = next(batches)
        saves[step]["next batch"] = batch["x"].tolist()
    record("run-saves", saves)


def write_converted(scratch):
    torch.save({"model": training.weights(), "epoch": 3, "notes": {"name": "é"}}, scratch / "source.pt")
    loadstone.convert(scratch / "source.pt", SAMPLES / "converted" / "single" / "model.safetensors")
    sharded = SAMPLES / "converted" / "sharded" / "model.safetensors"
    loadstone.convert(scratch / "source.pt", sharded, max_shard_size=150)
    with loadstone.open(scratch / "source.pt") as checkpoint:
        record("converted-metadata", checkpoint.metadata())


if __name__ == "__main__":
    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    write_models(SAMPLES / "models")
    write_chats(SAMPLES / "chats")
    with tempfile.TemporaryDirectory() as temporary:
        write_prepared(Path(temporary))
        write_fingerprints(Path(temporary))
        write_converted(Path(temporary))
    write_loader_states()
    write_run()

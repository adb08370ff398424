"""Teach SmolVLM-256M to name Fashion-MNIST's garments, in a few CPU steps.

python examples/finetune_smolvlm.py --stop-at 6    # or press Ctrl-C, or kill it
python examples/finetune_smolvlm.py                # goes on from the last save
"""

import argparse
import json
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

import loadstone
from loadstone.chat.data import check, prepare

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_chats(folder, split, count, data_root):
    """The kind of dataset that people bring: LLaVA rows, beside a folder of pictures."""
    path = folder / f"{split}.jsonl"
    if not path.exists():
        data = loadstone.datasets.load("fashion-mnist", split=split, root=data_root)
        (folder / "pictures").mkdir(parents=True, exist_ok=True)
        lines = []
        for index in range(count):
            picture = f"pictures/{split}-{index}.png"
            Image.fromarray(data.images[index]).save(folder / picture)
            question = {"from": "human", "value": "<image>\nWhich garment is this?"}
            answer = {"from": "gpt", "value": f"Garment: {data.classes[data.labels[index]]}."}
            lines.append(json.dumps({"image": picture, "conversations": [question, answer]}) + "\n")
        path.write_text("".join(lines), encoding="utf-8")
    return path


def load_data(options):
    """The train and test sets. A second call finds them prepared."""
    # Without splitting, a picture is one tile of 64 tokens, and not 17.
    processor = loadstone.Processor.from_pretrained(MODEL, split_images=False, max_length=128)
    datasets = []
    for split, count in (("train", options.samples), ("test", options.test_samples)):
        chats = write_chats(options.folder, split, count, options.data_root)
        if problems := check(chats, processor).problems:
            raise SystemExit("\n".join(map(str, problems)))
        prepare(chats, processor, options.folder / "prepared" / split)
        datasets.append(loadstone.PreparedDataset(options.folder / "prepared" / split, processor))
    return datasets


def load_model():
    """The model, and the part of it that learns: the last two layers."""
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    return model, model.model.text_model.layers[-2:].requires_grad_(True)


@torch.no_grad()
def validate(run, step, model, dataset):
    losses = [model(**batch).loss for batch in loadstone.Loader(dataset, batch_size=1, framework="torch")]
    run.log("validation", step, loss=sum(losses) / len(losses))
    print(f"step {step}: validation loss {sum(losses) / len(losses):.3f}")


def main(options):
    train_set, test_set = load_data(options)
    model, layers = load_model()
    optimizer = torch.optim.AdamW(layers.parameters(), lr=options.learning_rate)
    loader = loadstone.Loader(train_set, batch_size=options.batch_size, shuffle=True, framework="torch")
    things = {"layers": layers, "optimizer": optimizer, "loader": loader}

    path = options.folder / "run"
    if not path.exists():
        loadstone.Run.create(path.parent, name=path.name, keep_last=1)
    run = loadstone.Run.open(path)
    step = run.resume(**things)
    if step == 0:
        validate(run, step, model, test_set)
    while step < options.steps:
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            run.log("train", step, loss=loss)
            run.save(step, **things)
            print(f"step {step}: loss {loss.item():.3f}")
            if step == options.stop_at:
                return
            if step == options.steps:
                break
    validate(run, step, model, test_set)


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("smolvlm-fashion"), help="for the data and the run"
    )
    parser.add_argument("--data-root", help="a folder that holds Fashion-MNIST; by default it is downloaded")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--test-samples", type=int, default=8)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--stop-at", type=int, help="stop after this step, as if interrupted")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main(parse_arguments())

"""A tiny chat model and rows for it."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from loadstone import Processor
from tests.chat import folders
from tests.chat.families.generated import Generated
from tests.chat.families.harness import TEXT_MODEL

CONFIG = AutoConfig.for_model("llama", **TEXT_MODEL | {"vocab_size": 300, "num_hidden_layers": 1})


def write_processor(folder):
    folder.mkdir(parents=True, exist_ok=True)
    folder = folders.write(Generated("llama").write(folder), config=json.loads(CONFIG.to_json_string()))
    return Processor.from_pretrained(folder, max_length=99)


def write_shards(folder, count):
    folder.mkdir(exist_ok=True)
    rows = [json.dumps({"question": f"Why {at}?", "answer": "So." * (1 + at % 3)}) for at in range(count)]
    for number in range(3):
        (folder / f"{number}.jsonl").write_text("\n".join(rows[number::3]))
    return folder


def llama():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(copy.deepcopy(CONFIG))


def varied(chat, rng):
    chat["messages"][0]["content"] = f"Why {rng.integers(10**6)}?"
    return chat

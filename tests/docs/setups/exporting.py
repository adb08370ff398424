import shutil

import peft
import torch
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend, Trainer, TrainingArguments

import loadstone
from loadstone.interop.trainers import attach
from tests.checkpoints.export.models import shard, tiny
from tests.support import ROOT


def prepare(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
    for part in (model := tiny("llama"), tokenizer):
        part.save_pretrained(folder / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    arguments = TrainingArguments(folder / "out", max_steps=4, save_steps=2, report_to=[], use_cpu=True)
    rows = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 8
    collate = torch.utils.data.default_collate
    trainer = Trainer(model, arguments, collate, rows, processing_class=tokenizer)
    attach(trainer, loadstone.Run.start(folder / "runs" / "sft"))
    trainer.train()
    shutil.rmtree(folder / "out", ignore_errors=True)
    mixtral = tiny("mixtral")
    weights = {f"module.{key}": value for key, value in mixtral.state_dict().items()}
    shard(weights, folder / "checkpoint-500", mixtral.config)

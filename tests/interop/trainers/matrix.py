"""Every trainer with every setup: a job that is stopped and resumed equals one that is not, and exports.

python -m tests.interop.trainers.matrix FOLDER [SETUP ...]

That runs the setups for two ranks, each on one pair of forked ranks. It prints each cell that passes.
"""

import gc
import os
import signal
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import datasets
import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, Trainer

from loadstone import Loader, LoadstoneWarning, Run, convert
from loadstone.interop.trainers import attach
from tests.interop.trainers import chats_on_ranks
from tests.interop.trainers.jobs import QUIET, ROWS, TOKENS, Interrupt, arguments, curves, interrupt
from tests.runs.ranks import on_ranks

STEPS, STOP = 6, 3
ALONE = ("plain", "lora", "qlora", "bfloat16", "torchao", "8-bit", "bnb-8-bit")
ON_RANKS = ("ddp", "fsdp2", "zero2", "zero3", "zero3-lora")


def write_base(folder, vocab_size=21):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocab_size, attention_dropout=0.1, pad_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(21)}, "w0"))
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def load_base(base, setup):
    options = {"dtype": torch.bfloat16 if setup == "bfloat16" or "zero" in setup else torch.float32}
    if setup == "qlora":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True)
    if setup == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        options["quantization_config"] = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    return AutoModelForCausalLM.from_pretrained(base, **options)


def has_adapter(setup):
    return "lora" in setup or setup == "torchao"


def new_model(base, setup):
    model = load_base(base, setup)
    torch.manual_seed(0)
    if has_adapter(setup):
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "down_proj"]))
    return model.train()


def new_optimizer(model, setup):
    kind = torch.optim.AdamW
    if setup == "8-bit":
        from torchao.optim import AdamW8bit as kind
    if setup == "bnb-8-bit":
        from bitsandbytes.optim import AdamW8bit as kind
    return kind([parameter for parameter in model.parameters() if parameter.requires_grad], 0.01)


def zero_config(setup):
    zero = {"stage": int(setup[4]), "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero |= {"stage3_param_persistence_threshold": 100} if zero["stage"] == 3 else {}
    return {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": True}, "zero_optimization": zero}


def plain_loop(base, setup, run, at):
    model = wrapped = new_model(base, setup)
    if setup == "fsdp2":
        fully_shard(model)
    if setup == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = new_optimizer(model, setup)
    objects = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": (scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)),
        "loader": (loader := Loader(TOKENS, batch_size=6, shuffle=True, framework="torch")),
    }
    step = run.resume(**objects)
    while step < STEPS:
        for batch in loader:
            if (step := step + 1) == at:
                interrupt("signal")
            (loss := wrapped(input_ids=batch, labels=batch).loss).backward()
            for call in (optimizer.step, optimizer.zero_grad, scheduler.step):
                call()
            run.log("train", step, loss=loss)
            if run.stop_requested or step == STEPS:
                run.save(step, **objects)
                return model
    return model


def transformers_job(kind, base, setup, run, at, **given):
    options = {"max_steps": STEPS, "learning_rate": 0.01, "logging_steps": 2}
    options["optim"] = {"8-bit": "adamw_torch_8bit", "bnb-8-bit": "adamw_bnb_8bit"}.get(setup, "adamw_torch")
    if "zero" in setup:
        options |= {
            "deepspeed": zero_config(setup) | {"gradient_accumulation_steps": 2},
            "use_cpu": False,
            "bf16": True,
        }
    if setup == "zero2":  # as most configs have it: DeepSpeed makes the optimizer and the schedule
        options["deepspeed"]["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
        warmup = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
        options["deepspeed"]["scheduler"] = {"type": "WarmupDecayLR", "params": warmup}
        options["warmup_steps"] = 2
    if dist.is_initialized():
        options["ddp_backend"] = "gloo"
    is_trl = kind is trl.SFTTrainer
    args = arguments(
        base.parent / "out", trl.SFTConfig if is_trl else transformers.TrainingArguments, **options
    )
    trainer = kind(
        model=new_model(base, setup),
        args=args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}) if is_trl else ROWS,
        processing_class=AutoTokenizer.from_pretrained(base),
        callbacks=[Interrupt(at, "signal")],
    )
    if setup == "fsdp2":  # accelerate turns it on only for GPUs, though it runs here
        state = trainer.accelerator.state
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    attach(trainer, run, **given)
    trainer.train()
    return trainer.model


class CpuDeepSpeed(DeepSpeedStrategy):
    """Lightning allows DeepSpeed only on GPUs, though DeepSpeed itself runs here."""

    def setup_environment(self):
        import deepspeed

        self.set_world_ranks()
        deepspeed.init_distributed("gloo")

    @property
    def root_device(self):
        return torch.device("cpu", 0)


def lightning_job(base, setup, run, at, **given):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.tokenizer = new_model(base, setup), AutoTokenizer.from_pretrained(base)

        def configure_model(self):
            if setup == "fsdp2":
                fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            if self.global_step + 1 == at:
                interrupt("signal")
            self.log("train_loss", loss := self.model(input_ids=batch, labels=batch).loss)
            return loss

        def configure_optimizers(self):
            return new_optimizer(self, setup)

    options = {"max_steps": STEPS, "log_every_n_steps": 1, "enable_model_summary": False, **QUIET}
    if setup in ON_RANKS:
        options |= {"devices": 2, "strategy": ModelParallelStrategy(2, 1) if setup == "fsdp2" else "ddp"}
    if "zero" in setup:
        options |= {"strategy": CpuDeepSpeed(config=zero_config(setup)), "precision": "bf16-true"}
    trainer, module = pl.Trainer(accelerator="cpu", **options), Module()
    attach(trainer, run, **given)
    with suppress(SystemExit):
        trainer.fit(module, DataLoader(TOKENS, 3, shuffle=True))
    return module.model


TRAINERS = {
    "loop": plain_loop,
    "Trainer": partial(transformers_job, Trainer),
    "TRL": partial(transformers_job, trl.SFTTrainer),
    "Lightning": lightning_job,
}


def trainers_for(setup):
    return [name for name in TRAINERS if name != "loop" or "zero" not in setup]


def local_weights(model):
    def local(tensor):
        tensor = getattr(tensor, "ds_tensor", tensor)
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    return {
        key: local(value).detach().clone() for key, value in model.named_parameters() if value.requires_grad
    }


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS[:2]).logits.float()


def check_cell(name, setup, base, folder):
    def start(run, at=None):
        run = Run.start(folder / run, stop_on=[signal.SIGTERM])
        # A signal to one rank stops all.
        model = TRAINERS[name](base, setup, run, at if not dist.is_initialized() or dist.get_rank() else None)
        run.close()
        return run, model

    whole, expected = start("whole")
    first = next(expected.parameters())
    assert (hasattr(first, "to_local"), hasattr(first, "ds_tensor")) == (setup == "fsdp2", "zero3" in setup)
    expected = local_weights(expected)
    stopped, model = start("run", STOP)
    assert stopped.steps[-1] == STOP
    assert not all(map(torch.equal, local_weights(model).values(), expected.values()))
    resumed, model = start("run")
    torch.testing.assert_close(local_weights(model), expected, rtol=0, atol=0)
    assert resumed.steps[-1] == STEPS and curves(resumed) == curves(whole) != {}
    logits = logits_of(model)
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(logits, folder / "logits.pt")


def check_export(name, setup, base, folder):
    """In a process with no ranks, as one that serves the model is."""
    trained = torch.load(folder / "logits.pt")
    tolerance = {"rtol": 0, "atol": 0.02 if "zero" in setup or setup == "bfloat16" else 1e-5}
    assert not torch.allclose(logits_of(load_base(base, setup)), trained, **tolerance)
    if name == "loop" and has_adapter(setup):
        return  # only attach stores an adapter's config
    convert(folder / "run", export := folder / "export", **({"base": base} if name == "loop" else {}))
    assert AutoTokenizer.from_pretrained(export).pad_token == "w0"
    if has_adapter(setup):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            served = PeftModel.from_pretrained(load_base(base, setup), export)
        torch.testing.assert_close(logits_of(served), trained, **tolerance)
        if setup in ("qlora", "torchao"):
            return  # merged into the unquantized base, it is another model
        convert(folder / "run", export := folder / "merged", base=base)
    served, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits_of(served), trained, **tolerance)


def check_best_model_and_uploads(base, folder):
    """Under ZeRO-3, where one rank exports while the other goes on."""

    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.is_world_process_zero:
                found.append(Path(args.output_dir, f"checkpoint-{state.global_step}/config.json").is_file())

    found, run = [], Run.start(folder, background=True)
    options = {"deepspeed": zero_config("zero3") | {"gradient_accumulation_steps": 2}, "ddp_backend": "gloo"}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 4}
    args = arguments(base.parent / "out", use_cpu=False, bf16=True, greater_is_better=True, **options)
    trainer = Trainer(new_model(base, "zero3"), args, None, ROWS, ROWS[:6], callbacks=[Upload])
    attach(trainer, run)
    trainer.train()
    assert trainer.state.best_global_step == 2 and found == [True, True] * (dist.get_rank() == 0)
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    run.close()


def on_a_rank(root, setup, rank):
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    # The group is formed already, so nothing listens at this address.
    launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "OMP_NUM_THREADS": 1}
    os.environ.update({key: str(value) for key, value in launcher.items()})
    warnings.simplefilter("error", LoadstoneWarning)
    # Lightning goes first, since transformers keeps DeepSpeed's config for the whole process.
    for name in reversed(trainers_for(setup)):
        check_cell(name, setup, root / "base", root / f"{name}-{setup}")
        if rank == 0:
            print(f"passed: {name}-{setup}", flush=True)
    for name in chats_on_ranks.JOBS if setup == "ddp" else ():
        chats_on_ranks.check(name, root / f"chats-{name}")
    if setup == "zero3":
        check_best_model_and_uploads(root / "base", root / "best")


if __name__ == "__main__":
    import deepspeed  # noqa: F401  (imported once, before the forks)

    # DeepSpeed would compile an operator for shared memory, which gloo does not need.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True  # it works on a CPU too
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)  # also under DeepSpeed
    gc.freeze()  # trainers collect garbage at each start
    root = Path(sys.argv[1])
    write_base(root / "base")
    codes = [on_ranks(2, partial(on_a_rank, root, setup)) for setup in sys.argv[2:] or ON_RANKS]
    sys.exit(any(map(any, codes)))

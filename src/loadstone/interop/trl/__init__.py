"""TRL's trainers, fed by loadstone. Only the data path differs: losses, settings and PEFT are TRL's."""

from loadstone.extras import require

require("trl", "loadstone.interop.trl")  # first, since the modules below import what it brings along

from loadstone.interop.trl.trainers import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]

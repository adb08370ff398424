"""LoRA adapters as PEFT saves and trains them, and their merge into a base model."""

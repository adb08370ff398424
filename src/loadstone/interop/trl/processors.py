"""TRL insists on a processor of transformers. This makes one with a `Processor`'s options."""

import shutil
import tempfile
import warnings
from typing import Any

from transformers import AutoProcessor

from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneWarning


def as_transformers(processor: Processor, **options: Any) -> Any:
    """`options` go to `AutoProcessor`, which gives a tokenizer for a model of text."""
    with tempfile.TemporaryDirectory(prefix="loadstone-") as folder:
        # The trainer's own saves warn of the options that transformers cannot follow.
        with warnings.catch_warnings(action="ignore", category=LoadstoneWarning):
            processor.save_pretrained(folder)
        if config := processor._parts.model.files.get("config.json"):
            shutil.copyfile(config, f"{folder}/config.json")
        return AutoProcessor.from_pretrained(folder, **options)

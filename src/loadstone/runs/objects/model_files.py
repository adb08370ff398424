"""What a transformers or PEFT model needs beside its weights, so that a run can be exported."""

import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadstone.runs.objects.modules import plain_key
from loadstone.runs.sharding.shards import is_instance

_PROCESSORS = ("processor", "processing_class", "tokenizer")


def _is_peft(module: Any) -> bool:
    return is_instance(module, "peft", "PeftModel")


def _outermost_models(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if _is_peft(module) or is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        yield plain_key(prefix), module
    else:
        for name, child in module.named_children():
            yield from _outermost_models(child, f"{prefix}{name}.")


class TrainedModel:
    """The transformers or PEFT model that holds all of a module's trained parameters, if there is one.

    A module with a trained head of its own has none, since an export would leave that head out.
    """

    def __init__(self, module: Any, saved_as: str | None = None) -> None:
        """A module that the caller has `saved_as` a name is wanted whole, with its frozen parts."""

        def holds_all(model: Any) -> bool:
            wanted = (each for each in module.parameters() if saved_as or each.requires_grad)
            return model is module or set(map(id, wanted)) <= set(map(id, model.parameters()))

        self._saved_as = saved_as
        models = (each for each in _outermost_models(module, "") if holds_all(each[1]))
        found: tuple[str, Any] = next(models, ("", None))
        self._prefix, self._model = found

    def adapter_settings(self) -> dict[str, Any]:
        configs = getattr(self._model, "peft_config", {})
        described = {name: config.to_dict() for name, config in configs.items()}
        for each in described.values():
            each.pop("peft_version", None)
        if not described:
            return {}
        return {"adapter": described["default"] if list(described) == ["default"] else described}

    def fingerprint(self) -> object:
        """It changes when the configs among `files` do, and takes far less time. None without a model."""
        if (model := self._model) is None:
            return None
        base = model.get_base_model() if _is_peft(model) else model
        adapters = getattr(model, "peft_config", {})
        configs = [base.config, getattr(base, "generation_config", None), *adapters.values()]
        trained = [each.requires_grad for each in model.parameters()] if adapters else None
        names = self._saved_as, self._prefix, type(base), list(adapters), _active_adapter(model)
        return names, base.dtype, trained, repr([vars(each) for each in configs if each is not None])

    def files(self, *owners: Any) -> dict[str, bytes]:
        """With the processor or tokenizer that one of `owners` has."""
        if self._model is None:
            return {}
        with tempfile.TemporaryDirectory(prefix="loadstone-") as folder:
            if (processor := processor_of(*owners)) is not None:
                processor.save_pretrained(folder)
            self._save_configs(Path(folder))
            return read_folder(Path(folder))

    def _save_configs(self, folder: Path) -> None:
        from transformers.dynamic_module_utils import custom_object_save

        model = self._model
        base = model.get_base_model() if _is_peft(model) else model
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__.removeprefix("FSDP")]  # as fully_shard renames it
        config.dtype = str(base.dtype).removeprefix("torch.")
        if getattr(base, "_auto_class", None):
            custom_object_save(base, folder, config=config)
        config.save_pretrained(folder)
        if base.can_generate() and getattr(base, "generation_config", None):
            # Not save_pretrained, which would end the job over sampling options that it finds odd.
            base.generation_config.to_json_file(folder / "generation_config.json")
        notes = {"format": "loadstone-model-files", "version": 1, "prefix": self._prefix}
        notes |= {"saved_as": self._saved_as} if self._saved_as else {}
        for name, adapter in getattr(model, "peft_config", {}).items():
            stored = copy.deepcopy(adapter)
            stored.inference_mode = True
            vars(stored).update({k: sorted(v) for k, v in vars(stored).items() if isinstance(v, set)})
            stored.save_pretrained(str(folder if name == "default" else folder / name))
        if _is_peft(model):
            notes |= {"adapter": _active_adapter(model), "trained": _changed_base_keys(model)}
            if model.active_peft_config.peft_type != "LORA":
                notes["adapter_keys"] = _adapter_keys(model)
        (folder / "loadstone.json").write_text(json.dumps(notes, indent=2), encoding="utf-8")


def _active_adapter(model: Any) -> str | None:
    return model.active_adapters[0] if _is_peft(model) else None


def processor_of(*owners: Any) -> Any:
    """loadstone's own comes first, since it made the inputs and holds the options."""
    found = (
        getattr(getattr(owner, "__self__", owner), name, None) for owner in owners for name in _PROCESSORS
    )
    savable = [each for each in found if hasattr(each, "save_pretrained")]
    ours = [each for each in savable if is_instance(each, "loadstone.chat.processor", "Processor")]
    return next(iter(ours or savable), None)


def _changed_base_keys(model: Any) -> list[str]:
    """The base model's tensors that its published folder does not have as they are here."""
    base = model.get_base_model()
    embeddings = []
    if _was_resized(base):
        layers = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
        embeddings = [id(parameter) for layer in layers for parameter in layer.parameters()]
    return [
        plain_key(key)
        for key, parameter in model.named_parameters(remove_duplicate=False)
        if (parameter.requires_grad or id(parameter) in embeddings)
        and model.peft_config.keys().isdisjoint(key.split("."))
    ]


def _adapter_keys(model: Any) -> dict[str, str]:
    """The live key of each tensor in the adapter's file. Empty if PEFT computes some of them."""
    from peft import get_peft_model_state_dict

    name = model.active_adapters[0]
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    live = {plain_key(key): tensor for key, tensor in tensors}
    if model.active_peft_config.is_prompt_learning:  # PEFT would run the encoder, on this rank alone
        stored = {"prompt_embeddings": live.get(f"prompt_encoder.{name}.embedding.weight")}
    else:
        stored = get_peft_model_state_dict(model, dict(live), name, save_embedding_layers=False)
    keys, found = {id(tensor): key for key, tensor in reversed(live.items())}, set(map(id, stored.values()))
    is_whole = all(id(tensor) in found for tensor in live.values() if tensor.requires_grad)
    if not (is_whole and found <= keys.keys()) or _was_resized(model.get_base_model()):
        return {}
    return {key: keys[id(tensor)] for key, tensor in stored.items()}


def _was_resized(base: Any) -> bool:
    """`resize_token_embeddings` changes the config too, so only the model's own folder can tell."""
    try:
        published = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = {getattr(each.get_text_config(), "vocab_size", None) for each in (published, base.config)}
    return len(sizes) > 1


def read_folder(folder: Path) -> dict[str, bytes]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

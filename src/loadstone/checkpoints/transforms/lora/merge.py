"""Finds the tensor of the base that each part of an adapter belongs to, and merges it there."""

import math
import re
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoints.transforms.architectures import Architecture, Config, is_custom, matches
from loadstone.checkpoints.transforms.configs import vocabularies, with_vocabulary
from loadstone.checkpoints.transforms.keys import listed
from loadstone.checkpoints.transforms.layout import InMemory
from loadstone.checkpoints.transforms.layout_rules import to_disk
from loadstone.checkpoints.transforms.lora import arithmetic
from loadstone.checkpoints.transforms.lora.adapter import Adapter, Layer
from loadstone.checkpoints.transforms.lora.config import is_named
from loadstone.checkpoints.transforms.precision import FLOATS, wide_dtype
from loadstone.checkpoints.transforms.ties import same_values, untied
from loadstone.errors import MismatchError, UsageError
from loadstone.tensors.casts import cast
from loadstone.tensors.sink import Weights
from loadstone.tensors.tensor import Tensor


@dataclass
class Merged:
    weights: dict[str, Tensor]
    """Under the base's keys. Those that changed are not yet rounded to its dtype."""
    config: dict[str, Any] | None
    added: list[str]
    """Keys of a new head, which the base lacks."""


def merged(
    adapter: Adapter, base: Weights, config: Config | None, architecture: Architecture | None
) -> Merged:
    return _Merge(adapter, base, config, architecture).result()


def _lies_in(key: str, module: str) -> bool:
    """PEFT takes every module whose name ends so."""
    return f"{module}." in key


class _Merge:
    def __init__(
        self, adapter: Adapter, base: Weights, config: Config | None, architecture: Architecture | None
    ) -> None:
        self._adapter, self._architecture = adapter, architecture
        self._base_config = config or {}
        self._config = None if config is None else dict(config)
        self._arithmetic = arithmetic.Arithmetic()
        self._stored = dict(base)
        # The layers of a tie are merged apart, as they were trained, and tied again if they end up equal.
        self._ties: dict[str, str] = {}
        self._absent: dict[str, str] = {}
        model = InMemory(base, architecture)
        for copy, first in architecture.tied.items() if architecture else ():
            if architecture and (found := model.find(first)) and not model.find(copy):
                key = to_disk(architecture.rules if model.is_published else [], copy).keys[0]
                self._stored[key] = model[found]
                self._absent[copy] = key
        self._model = InMemory(dict(self._stored), architecture) if self._absent else model
        for pair in architecture.tied.items() if architecture else ():
            tied, origin = map(self._model.find, pair)
            if tied and origin and same_values(self._model[tied], self._model[origin]):
                self._ties[tied] = origin
        self._changed: dict[str, Tensor] = {}
        self._adapted: set[str] = set()
        self._added: list[str] = []

    def result(self) -> Merged:
        self._replace()
        for module, rows in self._adapter.token_rows.items():
            self._set_rows(module, rows)
        for layer in self._adapter.layers:
            self._add(layer)
        self._refuse_missing_layers()
        self._refuse_missing_modules()
        apart = [c for c, first in self._ties.items() if not self._are_equal(self._get(c), self._get(first))]
        if apart and self._architecture:
            self._config = untied(self._architecture, self._config or {})
        weights = self._stored | self._model.as_stored(self._changed)
        for copy, key in self._absent.items():
            if self._model.find(copy) not in apart:
                del weights[key]
        return Merged(weights, self._config, self._added)

    @staticmethod
    def _are_equal(a: Tensor, b: Tensor) -> bool:
        return a is b or same_values(cast(a, wide_dtype(a, b)), cast(b, wide_dtype(a, b)))

    def _get(self, name: str) -> Tensor:
        return self._changed[name] if name in self._changed else self._model[name]

    def _misfit(self, problem: str) -> MismatchError:
        return MismatchError(
            f"{self._adapter.name}: the adapter does not fit its base: {problem}. "
            "Pass the model that it was trained on as --base."
        )

    def _is_saved_module(self, key: str) -> bool:
        return any(_lies_in(key, saved) for saved in self._adapter.config.modules_to_save or ())

    def _refuse_missing_modules(self) -> None:
        for saved in self._adapter.config.modules_to_save or ():
            names = [name for name in self._model.names if _lies_in(name, saved)]
            if names and not any(
                _lies_in(key, saved) for key in (*self._changed, *self._adapter.replacements)
            ):
                raise MismatchError(
                    f"{self._adapter.name}: its config says that {saved} was trained, and it has no weights "
                    "for that. Check that the config belongs to these weights, and that none is missing."
                )

    def _replace(self) -> None:
        """Saved modules, trained biases and saved embeddings take the place of the base's."""
        for key, tensor in self._adapter.replacements.items():
            name = self._model.find(key)
            if name is None and self._is_saved_module(key):
                self._stored[key] = tensor
                self._added.append(key)
                continue
            if name is None:
                raise self._misfit(f"the base has no {key}")
            if tensor.shape != (shape := self._model[name].shape):
                self._resize(name, key, shape, tensor.shape)
            self._changed[name] = tensor
        for copy, first in self._ties.items():
            saved = {
                self._model.find(key) for key in self._adapter.replacements if self._is_saved_module(key)
            }
            for source, target in ((first, copy), (copy, first)):
                if source in self._changed and target not in self._changed and source not in saved:
                    self._changed[target] = self._changed[source]
        self._refuse_two_vocabularies()
        self._refuse_unknown_tie(self._adapter.replacements)

    def _resize(self, name: str, key: str, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        """Only the vocabulary and the labels of a saved head can change in number."""
        if old[1:] != new[1:] or not (old and new):
            raise self._misfit(f"{key} has the shape {new}, and the base's has {old}")
        if self._config and old[0] in vocabularies(self._base_config):
            self._config = with_vocabulary(self._config, old[0], new[0])
        elif self._is_saved_module(key):
            self._added.append(self._model.stored_keys(name)[0])
        elif self._config:
            raise self._misfit(f"{key} has the shape {new}, and the base's has {old}")

    def _refuse_two_vocabularies(self) -> None:
        old = vocabularies(self._base_config) - vocabularies(self._config or {})
        ends = {name for name in self._model.names if re.search(r"(lm_head|embed_tokens)\.weight$", name)}
        for name in sorted(ends | self._ties.keys() | set(self._ties.values())) if old else ():
            if self._get(name).shape[0] in old:
                raise self._misfit(f"its vocabulary has another size, and it holds no {name} of that size")

    def _refuse_unknown_tie(self, keys: Weights) -> None:
        if self._architecture or not (self._config and self._config.get("tie_word_embeddings")):
            return
        for key, tensor in keys.items():
            if len(tensor.shape) == 2 and tensor.shape[0] in vocabularies(self._config):
                raise UsageError(
                    f"{self._adapter.name}: the adapter changes {key}, and the base ties its embeddings in a "
                    "way that loadstone does not know. Merge it with PEFT's merge_and_unload."
                )

    def _set_rows(self, module: str, rows: Tensor) -> None:
        indices = self._adapter.config.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((each for name, each in indices.items() if module.endswith(name)), None)
        name = self._model.find(f"{module}.weight")
        if name is None or not indices:
            raise self._misfit(f"the base or the config has no {module}")
        for each in (name, *(copy for copy, first in self._ties.items() if first == name)):
            weight = self._real(each, self._get(each))
            if rows.shape != (len(indices), *weight.shape[1:]) or not all(
                0 <= i < weight.shape[0] for i in indices
            ):
                raise self._misfit(f"its trained tokens do not lie in {each}, of shape {weight.shape}")
            self._changed[each] = arithmetic.with_rows(weight, indices, rows)

    def _real(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype_name not in FLOATS:
            raise UsageError(
                f"{self._adapter.name}: the base's {name} is quantized. Pass --dtype bfloat16 to merge into "
                "its real values, or give the model that it was quantized from as --base."
            )
        return tensor

    def _add(self, layer: Layer) -> None:
        key = f"{layer.module}.weight"
        attention = f"{layer.module}.in_proj_weight"  # of torch's MultiheadAttention
        if name := self._model.find(key) or self._model.find(attention) or self._parameter_for(layer):
            if name in self._adapted:
                raise self._misfit(f"it has two layers for {name}")
            self._adapted.add(name)
            self._changed[name] = self._with_layer(layer, name, self._get(name))
            self._refuse_unknown_tie({name: self._changed[name]})
        elif stored := self._model.find_stored(key):
            self._stored[stored] = self._with_layer(layer, stored, self._stored[stored])
        else:
            for packed in (each for each in self._stored if each.startswith(f"{layer.module}.")):
                self._real(packed, self._stored[packed])
            raise self._misfit(f"the base has no {key} for matrices of {layer.a.shape} and {layer.b.shape}")
        if layer.bias is not None:
            bias = self._model.find(f"{layer.module}.bias")
            if bias is None or self._get(bias).shape != layer.bias.shape:
                raise self._misfit(f"the base has no {layer.module}.bias of shape {layer.bias.shape}")
            scale = self._adapter.config.scale_of(layer.module)
            self._changed[bias] = arithmetic.plus_scaled(self._get(bias), layer.bias, scale)

    def _parameter_for(self, layer: Layer) -> str | None:
        """The keys of a targeted parameter name only its module, so the shapes tell which one it is."""
        endings = {target.rpartition(".")[2] for target in self._adapter.config.target_parameters or ()}
        names = [name for ending in sorted(endings) if (name := self._model.find(f"{layer.module}.{ending}"))]
        sides = (layer.b.shape[0], layer.a.shape[1])
        for wanted in (sides[::-1], sides) if self._experts_are_turned else (sides, sides[::-1]):
            fitting = [name for name in names if self._real(name, self._get(name)).shape[-2:] == wanted]
            if len(fitting) > 1:
                raise UsageError(
                    f"{self._adapter.name}: {listed(fitting)} have one shape, and the adapter's keys do "
                    "not say which is which. Merge it with PEFT's merge_and_unload."
                )
            if fitting:
                return fitting[0]
        return None

    @property
    def _experts_are_turned(self) -> bool:
        return self._architecture is not None and self._architecture.transposed_experts

    def _with_layer(self, layer: Layer, name: str, weight: Tensor) -> Tensor:
        config, a, b = self._adapter.config, layer.a, layer.b
        parameter = f"{layer.module}.{name.rpartition('.')[2]}"
        is_parameter = is_named(parameter, config.target_parameters)
        label = parameter if is_parameter else layer.module
        shape = self._real(name, weight).shape
        experts = shape[0] if len(shape) == 3 and len(a.shape) == 2 else 1
        product = (b.shape[0], *a.shape[1:])
        matrix = shape[1:] if len(shape) > len(product) else shape
        if len(product) > 2 or layer.is_embedding:
            turned = layer.is_embedding
        elif matrix != matrix[::-1] and (len(shape) == 3 or self._architecture is None):
            turned = matrix != product
        else:
            turned = self._is_turned(layer, shape)
        if matrix != (product[::-1] if turned else product) or math.prod(b.shape[2:]) != 1:
            raise self._misfit(f"{name} has the shape {shape}, and the adapter's matrices give {product}")
        if a.shape[0] != experts * config.rank_of(label):
            raise MismatchError(
                f"{self._adapter.name}: {label} has the rank {a.shape[0] / experts:g}, and the adapter's "
                f"config says {config.rank_of(label)}. Check that the config belongs to these weights."
            )
        weight = self._arithmetic.plus_product(weight, a, b, config.scale_of(label), experts, turned)
        if layer.magnitude is None:
            return weight
        if layer.magnitude.size != b.shape[0]:
            raise self._misfit(f"the magnitudes of {layer.module} are not one for each output")
        return arithmetic.with_lengths(weight, layer.magnitude, int(turned))

    def _is_turned(self, layer: Layer, shape: tuple[int, ...]) -> bool:
        """Whether the weight is (in, out). PEFT goes by the layer's class, whatever the config says."""
        if self._architecture and len(shape) == 2:
            return layer.module.rpartition(".")[2] in self._architecture.conv1d
        if len(shape) == 2:
            return bool(self._adapter.config.fan_in_fan_out)
        if (
            self._architecture is None
            and self._config
            and "model_type" in self._config
            and not is_custom(self._config)
        ):
            raise UsageError(
                f"{self._adapter.name}: the experts of {layer.module} are square, and loadstone does not "
                "know which way this model stores them. Merge it with PEFT's merge_and_unload."
            )
        return self._experts_are_turned

    def _refuse_missing_layers(self) -> None:
        """An adapter of a model with fewer layers has the right shapes, and leaves the other layers out."""
        config = self._adapter.config
        own = (self._config or {}).get("text_config") or self._config or {}
        count = own.get("num_hidden_layers")
        if config.layers_to_transform is not None or config.exclude_modules or type(count) is not int:
            return
        kinds = {re.sub(r"\.\d+\.", ".", name) for name in self._adapted}
        ignored = self._architecture.ignored if self._architecture else []
        missing = [
            name
            for name in self._model.names
            if name not in self._changed
            and re.sub(r"\.\d+\.", ".", name) in kinds
            and config.targets(name.removesuffix(".weight"))
            and all(int(number) < count for number in re.findall(r"\.(\d+)\.", name)[:1])
            and not matches(ignored, name)
        ]
        if missing:
            raise self._misfit(f"its config targets {listed(missing)}, and it has no weights for them")

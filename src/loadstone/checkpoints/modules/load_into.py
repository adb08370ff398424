"""Fills a live module from any checkpoint, without a whole copy of it on the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loadstone.checkpoints import checkpoint
from loadstone.checkpoints.formats.trainers.merged import listed
from loadstone.checkpoints.modules.adapter_scales import refuse_other_scales
from loadstone.checkpoints.modules.buffers import computed_buffers
from loadstone.checkpoints.modules.matching import EXTRA_STATE, Match, live_tensors, match
from loadstone.checkpoints.modules.sink import ModuleSink
from loadstone.checkpoints.weights.placeholders import refuse_valueless
from loadstone.errors import MismatchError, UsageError
from loadstone.io.locations import Location, StorageOptions
from loadstone.io.sources import Source, as_source
from loadstone.limits import Limits
from loadstone.tensors.frameworks import import_torch, torch_device


class UnmatchedKeys(NamedTuple):
    """What `loadstone.load_into` gives, under the names that `load_state_dict` uses."""

    missing_keys: list[str]
    """The module's keys that the checkpoint lacks. They keep their values, or stay on the meta device."""
    unexpected_keys: list[str]
    """The checkpoint's keys that the module lacks."""


def load_into(
    module: Any,
    source: Source,
    *,
    strict: bool = True,
    device: Any = None,
    select: str | None = None,
    verify: bool = True,
    world_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> UnmatchedKeys:
    """Fill a module's parameters and buffers from a checkpoint. A refusal leaves the module as it was.

    Values take the dtypes that the module has. Under FSDP2 or tensor parallelism, call it on every rank: each
    reads only its own slices.

    Args:
        module: A `torch.nn.Module`. It may be on the meta device, sharded, compiled or wrapped in DDP.
        source: Anything that `open` takes, such as a model's folder, a trainer's shards or a run's URI.
        strict: Refuse keys that only one side has. Other shapes are always refused.
        device: Where the module's tensors end up. By default each stays where it is, and meta tensors go to
            their device mesh or else to torch's default device.
        select: The path of the weights within the checkpoint. By default they are found.
        verify: As in `open`.
        world_size: As in `open`.
        rename: As in `open`.
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        The keys that only one side has. With `strict` there are none.

    Raises:
        MismatchError: The keys, shapes, tied weights or an adapter's scale do not fit the module.
        UsageError: A value does not fit its new dtype, or the checkpoint holds only a part of a model.
        LoadstoneError: Whatever `open` raises.
    """
    if not isinstance(module, import_torch().nn.Module):
        raise UsageError(
            f"load_into takes a torch.nn.Module and then a source, not a {type(module).__name__}."
        )
    target = None if device is None else torch_device(device, "torch") or import_torch().device("cpu")
    if target is not None and target.type == "meta":
        raise UsageError("The meta device holds no values. Leave out device=, or give a real one.")
    live, source = live_tensors(module), as_source(source, storage_options)
    with checkpoint.open(
        source,
        verify=verify,
        world_size=world_size,
        rename=rename,
        limits=limits,
        storage_options=storage_options,
    ) as opened:
        name, weights = opened._reader.name, opened._weights
        stored = weights.select(select)
        # A module that has the scales too is itself quantized, and takes them as they are.
        if not (parts := weights.quantized.parts_in(stored)) or not live.keys() >= set(parts):
            stored = weights.quantized.dequantized(stored, casts=True).weights
        found = match(name, module, live, stored)
        refuse_valueless(name, found.tensors, "pass another checkpoint")
        _refuse_unmatched(name, found, strict)
        if isinstance(source, Location):
            selected = weights.choose().path if select is None else select
            refuse_other_scales(module, found.tensors, source, selected or "", stored)
        extra = {
            key: found.tensors.pop(key).torch() for key in list(found.tensors) if key.endswith(EXTRA_STATE)
        }
        ModuleSink(module, live, computed_buffers(module), target, opened._reader).write(found.tensors)
    for key, state in extra.items():
        module.get_submodule(key.rpartition(".")[0]).set_extra_state(state)
    return UnmatchedKeys(found.missing, found.unexpected)


def _refuse_unmatched(name: str, found: Match, strict: bool) -> None:
    if not (found.missing or found.unexpected) or (found.tensors and not strict):
        return
    problems = [
        f"{problem} {listed(keys, len(keys))}"
        for problem, keys in (("it lacks", found.missing), ("the module lacks", found.unexpected))
        if keys
    ]
    advice = "strict=False loads the keys that both have" if found.tensors else "No key is in both"
    raise MismatchError(
        f"{name}: it does not fit the module: {'; '.join(problems)}. {advice}. "
        "If the weights lie under a prefix, pass that as select=."
    )

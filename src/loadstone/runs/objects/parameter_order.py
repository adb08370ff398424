"""An optimizer's state follows its parameter by name, though torch matches the two by position."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from loadstone.checkpoints.saves.tree import OptimizerState
from loadstone.runs.objects.given import Objects, Pair
from loadstone.runs.objects.modules import plain_key


def take_live_order(objects: Objects, pair: Pair, moved: Mapping[str, int]) -> Iterator[str]:
    """Renumber a saved state, whose groups have the right sizes, for this optimizer. Yields what prevents it.

    `moved` has the place of each of the models' keys in the save.
    """
    view, groups = objects.view(pair.live), pair.saved["param_groups"]
    live_names = [[objects.names_of(slot) for slot in slots] for slots in view.groups]
    every = iter(pair.saved.names if isinstance(pair.saved, OptimizerState) else ())
    saved_names = [list(islice(every, len(slots))) or [None] * len(slots) for slots in view.groups]
    # Names count only where the model that gave them takes part in both calls.
    owners = {_owner(n) for names in saved_names for n in names if n}
    owners &= {_owner(n) for group in live_names for names in group for n in names}
    renumbered: dict[Any, Any] = {}
    for index, (group, live_group) in enumerate(zip(groups, pair.current["param_groups"], strict=True)):
        saved = [name if name and _owner(name) in owners else None for name in saved_names[index]]
        live = live_names[index]
        if not any(saved) and _has_names(group) and _has_names(live_group):
            saved = list(map(plain_key, group["param_names"]))
            live = [[plain_key(name)] for name in live_group["param_names"]]
        elif not any(saved) and pair.saved["state"] and _was_reordered(objects, live, moved):
            yield (
                f"{pair.path}: the save does not name its parameters, and the model now has them in another "
                "order. Define the layers in the old order, resume, and save again"
            )
        place_of = {name: place for place, names in enumerate(live) for name in names}
        source = {place_of[name]: at for at, name in enumerate(saved) if name in place_of}
        if lost := [
            name for at, name in enumerate(saved) if name and source.get(place_of.get(name, -1)) != at
        ]:
            yield from (
                f"{pair.path}.param_groups.{index}: the save has {n} here, and this has not" for n in lost
            )
            continue
        unnamed = (at for at, name in enumerate(saved) if not name)
        order = [source[place] if place in source else next(unnamed) for place in range(len(saved))]
        if order == sorted(order):
            continue
        if list(pair.saved["state"]) == [groups[0]["params"][0]]:  # as LBFGS keeps it
            yield f"{pair.path}: it has one state for all parameters, which must come in the saved order"
        renumbered |= {group["params"][at]: group["params"][place] for place, at in enumerate(order)}
        if "param_names" in group:
            group["param_names"] = [group["param_names"][at] for at in order]
    pair.saved["state"] = {renumbered.get(key, key): entry for key, entry in pair.saved["state"].items()}


def _owner(name: str) -> str:
    return name.partition(".")[0]


def _has_names(group: Mapping[str, Any]) -> bool:
    return "param_names" in group and len(set(group["param_names"])) == len(group["params"])


def _was_reordered(objects: Objects, live: Sequence[Sequence[str]], moved: Mapping[str, int]) -> bool:
    own = {name for names in live if len(names) == 1 for name in names}
    for path, model in objects.models.items():
        names = (plain_key(f"{path}.{key}") for key, _ in model.named_parameters())
        places = [moved[name] for name in names if name in own and name in moved]
        if places != sorted(places):
            return True
    return False

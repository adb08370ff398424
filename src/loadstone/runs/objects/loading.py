"""Loading states that fit into their objects: into all of them, or into none."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from loadstone.checkpoints.saves.tree import Flattened, OptimizerState, leaves
from loadstone.distributed import ALONE, Ranks
from loadstone.errors import MismatchError, lines
from loadstone.runs.objects.given import Objects, Pair, is_module, is_optimizer
from loadstone.runs.objects.matching import check_ties, mismatch
from loadstone.runs.objects.memory import arrays_in, is_dense, same_values
from loadstone.runs.objects.modules import loads_plainly
from loadstone.runs.objects.nested import live_objects_in, value_at, views_in, with_defaults_of, with_value
from loadstone.runs.objects.options import OptionCheck
from loadstone.runs.objects.subclasses import rebuilt
from loadstone.runs.sharding.shards import dtensor_like, is_dtensor
from loadstone.tensors.frameworks import import_torch, is_torch_tensor


def load_states(
    objects: Objects,
    states: Mapping[str, Any],
    where: object,
    *,
    options: OptionCheck | None = None,
    ranks: Ranks = ALONE,
) -> None:
    """Whatever may refuse its state goes first, and is put back if any of the `ranks` fails."""
    certain: list[Pair] = []

    def load_uncertain() -> None:
        views = _views(objects, states)  # first, since taking a model's state makes more of them
        pairs = [p for name, obj in objects.by_name.items() for p in objects.pairs(name, obj, states[name])]
        pairs += views
        check_ties(pairs, where)
        for pair in sorted(pairs, key=lambda pair: is_module(pair.live)):  # they cost most to put back
            if is_torch_tensor(pair.live) or (is_module(pair.live) and loads_plainly(pair.live)):
                certain.append(pair)
            else:
                undo.callback(_undoer(objects, pair))
                _load(objects, pair, where)
        if options and (undone := options.undone()):
            advice = (
                "Start a new run for the new values. To change them in this run, build the objects with "
                "the old ones, and set the new ones after resume()."
            )
            raise mismatch(where, "the save would undo these changes", undone, advice)

    with ExitStack() as undo:
        ranks.together(load_uncertain)
        for pair in certain:
            _load(objects, pair, where)
        undo.pop_all()


def _views(objects: Objects, states: Mapping[str, Any]) -> list[Pair]:
    """A dict such as an adapter's weights is only a view of its model, which a new tensor would not reach.

    Those of a model that the run knows are replaced: `{"best": model.state_dict()}` is not the model's state.
    """
    dicts = {name: obj for name, obj in objects.by_name.items() if isinstance(obj, dict)}
    found = [(name, keys, view) for name, obj in dicts.items() for keys, view in views_in(obj)]
    known = [[*m.parameters(), *m.buffers()] for m in objects.models.values()] if found else []
    taken = {array.untyped_storage()._cdata for array in arrays_in(known) if is_dense(array)}
    pairs = []
    for name, keys, view in found:
        saved = value_at(states[name], keys)
        fits = type(saved) is type(view) and (saved.shape, saved.dtype) == (view.shape, view.dtype)
        if fits and is_dense(saved) and next(arrays_in(view)).untyped_storage()._cdata not in taken:
            pairs.append(Pair(".".join(map(str, (name, *keys))), view, view, saved))
            with_value(states[name], keys, view)
    return pairs


def _load(objects: Objects, pair: Pair, where: object) -> None:
    path, live, current, state = pair
    try:
        if is_torch_tensor(live):
            state = _plain(state)
            live.detach().copy_(state if is_torch_tensor(state) else import_torch().from_numpy(state))
            return
        if is_optimizer(live):
            for number, slot in objects.view(live).numbered(state):
                if number in state["state"]:
                    state["state"][number] = _plain(state["state"][number], slot.parameter)
        elif not is_module(live):
            for keys, inner in list(live_objects_in(current, path)):
                state = with_value(state, keys, inner)
            state = with_defaults_of(current, _plain(state))
        was_filled = isinstance(state, dict) and bool(state)
        objects.set_state(live, path, state)
        if was_filled and isinstance(current, dict) and not current and not objects.state_of(live, path):
            raise ValueError("it keeps no state, as when it is disabled. Build it as it was when saved.")
    except Exception as error:  # whatever the caller's object raises
        cause = f"it expected the key {error}" if isinstance(error, KeyError) else error
        raise MismatchError(
            lines(*f"{where}: {path} refused the saved state: {cause}".expandtabs(2).split("\n"))
        ) from error


def _plain(state: Any, parameter: Any = None) -> Any:
    """With tensor subclasses built, and without the notes that only a restore reads."""
    if isinstance(state, Flattened):
        if "rank" not in state.facts:
            return rebuilt(state)
        dist = import_torch().distributed
        if not is_dtensor(parameter) or state.facts["rank"] != (dist.get_rank(), dist.get_world_size()):
            raise ValueError(f"a sharded {state.facts['class']} needs the ranks and shards that saved it.")
        return dtensor_like(parameter, rebuilt(state), tuple(parameter.shape), parameter.placements)
    if isinstance(state, dict | list):
        for key, item in list(state.items() if isinstance(state, dict) else enumerate(state)):
            state[key] = _plain(item, parameter)
    if type(state) is tuple:
        return tuple(_plain(item, parameter) for item in state)
    return dict(state) if isinstance(state, OptimizerState) else state


def _undoer(objects: Objects, pair: Pair) -> Callable[[], None]:
    path, live, current, saved = pair
    overwritten: Iterable[Any] = ()  # optimizers and dicts take new tensors, and leave their old ones alone
    if is_module(live) and isinstance(current, Mapping):  # a frozen base is the same, and needs no copy
        overwritten = [value for key, value in current.items() if not same_values(value, saved.get(key))]
    elif not (is_optimizer(live) or isinstance(live, dict)):
        overwritten = [current]
    copies = [
        (array, array.to("cpu", copy=True) if is_torch_tensor(array) else array.copy())
        for array in arrays_in(overwritten)
        if is_dense(array) or not is_torch_tensor(array)
    ]
    if isinstance(live, dict):
        before: Any = dict(live)
    else:  # new containers around the same values
        items = current.values() if isinstance(current, Mapping) else ()
        kept = [*leaves(current), *(item for item in items if isinstance(item, Flattened))]
        before = copy.deepcopy(current, {id(value): value for value in kept})

    def undo() -> None:
        with suppress(Exception):  # the first error is the one to report
            for array, values in copies:
                array[...] = values
            objects.set_state(live, path, before)

    return undo

"""A restore, from the choice of the save to the job's new place in the run."""

from collections.abc import Collection

from loadstone.checkpoints.saves.manifest import RANDOM_STATE
from loadstone.distributed import Ranks
from loadstone.runs.job.writer import Writer, undisturbed
from loadstone.runs.objects.given import Objects
from loadstone.runs.objects.loading import load_states
from loadstone.runs.objects.options import OptionCheck
from loadstone.runs.saves.random_state import RandomState
from loadstone.runs.saves.save import Save
from loadstone.runs.saves.states import States, check_nothing_left, ranks_left_out, read_for, team_for


def restore(
    writer: Writer,
    objects: Objects,
    step: int | None,
    ranks: Ranks,
    *,
    is_resuming: bool,
    taken: Collection[str],
) -> int:
    """The caller has `taken` what it needs of some objects in an earlier call."""

    def read(save: Save) -> tuple[Save, Ranks, bool, States]:
        team = team_for(objects, save, ranks)
        if is_resuming:
            check_nothing_left(objects, save, ranks, taken)
        left_out = () if is_resuming else ranks_left_out(objects, save, ranks)
        is_whole = not any(save.manifest.objects[name].weights for name in left_out)
        return save, team, is_whole, read_for(objects, save, ranks, team)

    with undisturbed():
        writer.wait()
        save, team, is_whole, states = writer.folder.read_save(step, read)
        changed = list(writer.settings.changed.values())
        options = OptionCheck(objects, save.manifest.options, changed, is_resuming)
        load_states(objects, states, save.location, options=options, ranks=team)
        writer.go_back_to(save, is_whole=is_whole)
        writer.options = save.manifest.options
        if RANDOM_STATE in states:  # last, since loading an object or asking a server may draw random numbers
            RandomState().load_state_dict(states[RANDOM_STATE])
    return save.step


def load_only(writer: Writer, objects: Objects, step: int, ranks: Ranks) -> Save:
    """Fill `objects` from a save, and return it. The random states and the history stay as they are."""

    def read(save: Save) -> tuple[Save, Ranks, States]:
        return save, (team := team_for(objects, save, ranks)), read_for(objects, save, ranks, team)

    with undisturbed():
        save, team, states = writer.folder.read_save(step, read)
        load_states(objects, states, save.location, ranks=team)
    return save

"""loadstone diff"""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from loadstone.cli.options import (
    LimitOption,
    RenameOption,
    StorageOption,
    WorldSizeOption,
    limits_from,
    renames_from,
    storage_options_from,
)
from loadstone.cli.output import EXIT_FINDING, JsonFlag, plural, say, say_json, say_list

if TYPE_CHECKING:
    from loadstone.checkpoints.compare.diff import Change, Difference

_MAX_ROWS = 20
_SelectOne = Annotated[str | None, typer.Option(metavar="PATH", help="As --select, for that side alone.")]


def register(app: typer.Typer) -> None:
    app.command()(diff)


def diff(
    a: Annotated[str, typer.Argument(help="Any checkpoint, as a file, folder or URI.")],
    b: Annotated[str, typer.Argument(help="The one to compare it with, in any format.")],
    atol: Annotated[float, typer.Option(help="Allow this absolute difference.")] = 0.0,
    rtol: Annotated[float, typer.Option(help="Also allow this fraction of B's value.")] = 0.0,
    ignore_dtype: Annotated[bool, typer.Option("--ignore-dtype", help="Judge by the values alone.")] = False,
    select: Annotated[str | None, typer.Option(metavar="PATH", help="Take the weights from here.")] = None,
    select_a: _SelectOne = None,
    select_b: _SelectOne = None,
    all_tensors: Annotated[
        bool, typer.Option("--all", help="Compare every tensor, by its full path.")
    ] = False,
    world_size: WorldSizeOption = None,
    rename: RenameOption = None,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare the weights of two checkpoints: keys, shapes, dtypes and values. Exits 1 if they differ.

    Example: loadstone diff checkpoint-500/ export/ --atol 1e-2 --ignore-dtype
    """
    import loadstone

    result = loadstone.diff(
        a,
        b,
        atol=atol,
        rtol=rtol,
        ignore_dtype=ignore_dtype,
        select=(select if select_a is None else select_a, select if select_b is None else select_b),
        all_tensors=all_tensors,
        world_size=world_size,
        rename=renames_from(rename),
        limits=limits_from(limit),
        storage_options=storage_options_from(storage_option),
    )
    if as_json:
        say_json({"equal": result.equal, **asdict(result)})
    else:
        _show(result)
    if not result.equal:
        raise typer.Exit(EXIT_FINDING)


def _show(result: "Difference") -> None:
    if result.changed:
        rows = [(key, _described(change)) for key, change in result.changed.items()]
        say_list("Changed, the largest difference first:", rows, _MAX_ROWS)
    if result.renamed:
        changes = {key: _described(change) for key, change in result.renamed_and_changed.items()}
        moves = [(old, "->", new, changes.get(old, "equal values")) for old, new in result.renamed.items()]
        say_list("Likely renamed:", moves, _MAX_ROWS)
    new_names = set(result.renamed.values())
    only_a = [(key,) for key in result.only_in_a if key not in result.renamed]
    only_b = [(key,) for key in result.only_in_b if key not in new_names]
    for side, keys in (("A", only_a), ("B", only_b)):
        if keys:
            say_list(f"Only in {side}:", keys, _MAX_ROWS)
    if result.changed_settings:
        say_list("Settings that differ:", [(name,) for name in result.changed_settings], _MAX_ROWS)
    for note in result.notes:
        say(f"Note: {note}")
    if result.equal:
        within = f", within the tolerance (largest difference {result.max_difference:.3g})"
        say(f"Equal: {plural(result.compared, 'tensor')}{within if result.max_difference else ''}.")
        return
    counts = {
        "changed": len(result.changed),
        "likely renamed": len(result.renamed),
        "only in A": len(only_a),
        "only in B": len(only_b),
        "of their settings": len(result.changed_settings),
        "equal": result.compared - len(result.changed),
    }
    say(f"Different: {', '.join(f'{count:,} {what}' for what, count in counts.items() if count)}.")


def _described(change: "Change") -> str:
    (shape_a, shape_b), (dtype_a, dtype_b) = change.shapes, change.dtypes
    parts = [f"{dtype_a} -> {dtype_b}"] if dtype_a != dtype_b else []
    if shape_a != shape_b:
        parts.append(f"shape {list(shape_a)} -> {list(shape_b)}")
    elif change.differing is None:
        parts.append("another layout, or no values on one side")
    elif not (change.differing or change.max_difference):
        parts.append("equal values")
    else:
        if change.max_difference:
            size = "NaN or infinity" if math.isinf(change.max_difference) else f"{change.max_difference:.3g}"
            parts.append(f"largest difference {size}")
        parts.append(f"{change.differing:,} of {plural(math.prod(shape_a), 'value')} differ")
    return ", ".join(parts)

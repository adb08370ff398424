"""loadstone average"""

from typing import Annotated

import typer

from loadstone.cli import convert
from loadstone.cli.options import (
    LimitOption,
    RenameOption,
    StorageOption,
    WorldSizeOption,
    key_renames_from,
    limits_from,
    renames_from,
    storage_options_from,
)
from loadstone.cli.output import JsonFlag
from loadstone.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command()(average)


def average(
    sources: Annotated[
        list[str], typer.Argument(help="Two or more checkpoints of one model, in any formats.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", help=convert.DESTINATION_HELP)],
    weights: Annotated[
        list[str] | None,
        typer.Option(
            metavar="W,W,...", help="A share for each checkpoint, as 1,1,2. By default all are equal."
        ),
    ] = None,
    base: convert.BaseOption = None,
    select: convert.SelectOption = None,
    include: convert.IncludeOption = None,
    exclude: convert.ExcludeOption = None,
    dtype: convert.DtypeOption = None,
    keep_dtype: convert.KeepDtypeOption = None,
    strip_prefix: convert.StripPrefixOption = None,
    rename_key: convert.RenameKeyOption = None,
    max_shard_size: convert.ShardSizeOption = None,
    force: convert.ForceFlag = False,
    world_size: WorldSizeOption = None,
    rename: RenameOption = None,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the mean of several checkpoints, as convert writes one.

    Example: loadstone average runs/sft/saves/* -o averaged/
    """
    import loadstone

    result = loadstone.average(
        sources,
        output,
        weights=_numbers(",".join(weights)) if weights else None,
        base=base,
        select=select,
        include=include or (),
        exclude=exclude or (),
        dtype=dtype,
        keep_dtype=keep_dtype or (),
        rename_keys=key_renames_from(rename_key),
        strip_prefix=strip_prefix,
        max_shard_size=max_shard_size,
        force=force,
        world_size=world_size,
        rename=renames_from(rename),
        limits=limits_from(limit),
        storage_options=storage_options_from(storage_option),
    )
    convert.show(result, as_json)


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise UsageError(
            f"--weights takes numbers with commas between, as 1,1,2, and not {text!r}."
        ) from None

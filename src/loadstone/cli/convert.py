"""loadstone convert"""

from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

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
from loadstone.cli.output import MAX_ROWS, JsonFlag, format_bytes, plural, say, say_json, say_list

if TYPE_CHECKING:
    from loadstone.checkpoints.convert.conversion import Conversion


DESTINATION_HELP = "A .safetensors file or a folder/, also on s3:// or gs://."
BaseOption = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="The model that was fine-tuned. An adapter is merged into it, and keys are checked against it.",
    ),
]
SelectOption = Annotated[str | None, typer.Option(metavar="PATH", help="Take the weights from here.")]
IncludeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Keep only these keys, as 'encoder.*'. Can be repeated."),
]
ExcludeOption = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Drop these keys. Can be repeated.")
]
DtypeOption = Annotated[
    str | None, typer.Option(help="Cast floats and dequantize: float16, bfloat16, float32, float64.")
]
KeepDtypeOption = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Keys that --dtype leaves alone. Can be repeated.")
]
StripPrefixOption = Annotated[str | None, typer.Option(help="Remove this from the start of keys.")]
RenameKeyOption = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Replace dotted parts of keys; OLD= drops them. Can be repeated."),
]
ShardSizeOption = Annotated[str | None, typer.Option(metavar="SIZE", help="Split past this, as 5GB.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the destination if it exists.")]


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    source: Annotated[str, typer.Argument(help="Any checkpoint, run or adapter, as a file, folder or URI.")],
    destination: Annotated[str, typer.Argument(help=DESTINATION_HELP)],
    base: BaseOption = None,
    select: SelectOption = None,
    all_tensors: Annotated[bool, typer.Option("--all", help="Write every tensor, by its full path.")] = False,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    dtype: DtypeOption = None,
    keep_dtype: KeepDtypeOption = None,
    strip_prefix: StripPrefixOption = None,
    rename_key: RenameKeyOption = None,
    max_shard_size: ShardSizeOption = None,
    force: ForceFlag = False,
    world_size: WorldSizeOption = None,
    rename: RenameOption = None,
    limit: LimitOption = None,
    storage_option: StorageOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a checkpoint's weights as safetensors, without running anything in it.

    A file gets the tensors as they are. A folder gets a model or an adapter that from_pretrained loads,
    with its config and tokenizer.

    Example: loadstone convert runs/sft export/ --base base-model/ --dtype bfloat16
    """
    import loadstone

    result = loadstone.convert(
        source,
        destination,
        base=base,
        select=select,
        all_tensors=all_tensors,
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
    show(result, as_json)


def show(result: "Conversion", as_json: bool) -> None:
    if as_json:
        return say_json(asdict(result))
    origin = result.selected or "the whole file"
    say(f"Wrote {plural(result.tensors, 'tensor')} ({format_bytes(result.nbytes)}) from {origin} to:")
    for file in result.files:
        say(f"  {file}")
    if result.checked_against:
        say(f"Checked against {result.checked_against}.")
    if result.other_candidates:
        say(f"Also here, for --select: {', '.join(result.other_candidates[:20])}")
    if result.tied:
        say_list("Tied, and written as copies:", [(key, f"= {first}") for key, first in result.tied.items()])
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, reason in result.left_out.items():
        groups[path.partition(".")[0], reason].append(path)
    if groups:
        rows = [
            (paths[0] if len(paths) == 1 else f"{top} ({len(paths):,} tensors)", reason)
            for (top, reason), paths in groups.items()
        ]
        say_list("Left out:", rows)
    if result.not_copied:
        more = f" and {len(result.not_copied) - MAX_ROWS:,} more" if result.not_copied[MAX_ROWS:] else ""
        say(f"Not copied: {', '.join(result.not_copied[:MAX_ROWS])}{more}")
    for note in result.notes:
        say(f"Note: {note}")

"""The options that `check` and `prepare` share."""

import inspect
import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loadstone.cli.options import limits_from
from loadstone.errors import UsageError

if TYPE_CHECKING:
    from loadstone.chat.data.engine import Engine
    from loadstone.chat.processor import Processor


class EngineName(StrEnum):
    LOCAL = "local"
    RAY = "ray"


class TaskName(StrEnum):
    SFT = "sft"
    PREFERENCE = "preference"
    PROMPT = "prompt"


class OverflowName(StrEnum):
    ERROR = "error"
    TRUNCATE = "truncate"
    SHRINK = "shrink"
    DROP_TURNS = "drop_turns"


Data = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA",
        help="JSON, CSV, Parquet, Arrow or WebDataset files, folders or patterns: paths or URIs.",
    ),
]
Model = Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="A hub name or a folder.")]
MaxLength = Annotated[int | None, typer.Option(min=1, metavar="N", help="The most tokens in a sample.")]
Overflow = Annotated[OverflowName, typer.Option(help="What to do with a longer one.")]
MaxPixels = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most pixels in a resized image.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Any other option of Processor.from_pretrained, such as split_images=false. May be repeated.",
    ),
]
Task = Annotated[
    TaskName,
    typer.Option(help="preference reads chosen and rejected answers. prompt holds the last one back."),
]
Train = Annotated[bool, typer.Option(help="With --no-train, rows are prompts, and get no labels.")]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="KEY=NAME",
        help="Read the data's KEY as prompt, response, messages, images and so on. KEY= ignores it. "
        "May be repeated.",
    ),
]
Keep = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="A column that is yours, and not for the model. May be repeated."),
]
PlainText = Annotated[
    bool, typer.Option("--plain-text", help="Rows of text, or of prompt and completion, take no template.")
]
MediaRoot = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The folder, zip or tar where media paths start. By default the data file's folder.",
    ),
]
ConfineMedia = Annotated[bool, typer.Option("--confine-media", help="Refuse media outside that folder.")]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Processes. By default one for each core.")
]
EngineOption = Annotated[EngineName, typer.Option("--engine", help="Run on this machine or on Ray Data.")]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help='The Ray cluster, or "auto".')]


def _value(text: str) -> Any:
    spelled = {"true": True, "false": False, "none": None}
    try:
        return spelled[text.lower()] if text.lower() in spelled else json.loads(text)
    except ValueError:
        return text


def load_processor(
    model: str,
    max_length: int | None,
    overflow: OverflowName,
    max_pixels: int | None,
    settings: list[str] | None,
    limits: list[str] | None,
) -> "Processor":
    from loadstone.chat.processor import Processor

    options: dict[str, Any] = {"max_length": max_length, "max_pixels": max_pixels}
    if max_length is not None or overflow is not OverflowName.ERROR:  # Else a saved processor keeps its own.
        options["overflow"] = overflow.value
    parameters = inspect.signature(Processor.from_pretrained).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY and each.name != "limits"]
    for setting in settings or ():
        name, equals, text = setting.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or name not in known:
            raise UsageError(f"--set {setting}: expected NAME=VALUE, with a name from: {', '.join(known)}.")
        options[name] = _value(text)
    return Processor.from_pretrained(model, **options, limits=limits_from(limits))


def columns_from(entries: list[str] | None) -> dict[str, str | None] | None:
    columns: dict[str, str | None] = {}
    for entry in entries or ():
        key, equals, name = (text.strip() for text in entry.rpartition("="))
        if not (equals and key) or key in columns:
            raise UsageError(
                f"--column {entry}: write it as KEY=NAME, such as ask=prompt, once for each key."
            )
        columns[key] = name or None
    return columns or None


def load_engine(name: EngineName, address: str | None) -> "Engine | None":
    if name is EngineName.RAY:
        from loadstone.interop.ray import RayEngine

        return RayEngine(address)
    if address is not None:
        raise UsageError("--address names a Ray cluster. Add --engine ray.")
    return None

"""loadstone datasets: list, fetch, verify and show the MNIST family."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from loadstone.cli.options import LimitOption, limits_from
from loadstone.cli.output import EXIT_FINDING, JsonFlag, plural, say, say_json, say_table
from loadstone.errors import MissingFileError, UsageError

Name = Annotated[
    str, typer.Argument(metavar="NAME", help="A dataset, such as fashion-mnist or emnist/letters.")
]
Root = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="The folder that holds the files. By default LOADSTONE_HOME, or the cache folder."
    ),
]
OneSplit = Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")]
Mirrors = Annotated[
    list[str] | None,
    typer.Option(
        "--mirror", metavar="URL", help="Download from here, not the public hosts. Can be repeated."
    ),
]


def list_datasets(root: Root = None, as_json: JsonFlag = False) -> None:
    """List the known datasets, and which splits are on disk.

    Example: loadstone datasets list --root data
    """
    from loadstone.datasets.audit import present_splits
    from loadstone.datasets.catalogue import entries
    from loadstone.datasets.copies import resolve_root

    folder = resolve_root(root)
    report, rows = [], [("name", "classes", "on disk", "splits")]
    for entry in entries().values():
        sizes = {name: split.length for name, split in entry.splits.items()}
        classes, present = list(entry.classes or ()), present_splits(folder, entry)
        report.append(
            {
                "name": entry.name,
                "classes": classes,
                "splits": sizes,
                "on_disk": present,
                "credit": entry.credit,
            }
        )
        splits = ", ".join(f"{name} {size:,}" if size else name for name, size in sizes.items())
        rows.append((entry.name, str(len(classes)), ", ".join(present) or "-", splits))
    if as_json:
        say_json({"root": str(folder), "datasets": report})
    else:
        say_table(rows, right=[1])


def fetch(
    name: Name, split: OneSplit = None, root: Root = None, mirrors: Mirrors = None, as_json: JsonFlag = False
) -> None:
    """Download and verify what is missing or damaged, for every split unless one is named.

    Example: loadstone datasets fetch fashion-mnist --root data
    """
    from loadstone.datasets.catalogue import find_entry
    from loadstone.datasets.copies import resolve_root
    from loadstone.datasets.downloads import with_mirrors
    from loadstone.datasets.search import find_or_download

    entry = with_mirrors(find_entry(name), mirrors or None)
    files = entry.files(split)
    found = find_or_download(resolve_root(root), entry, files, download=True, verify=True)
    paths = {file.name: str(each.copy) for file, each in zip(files, found, strict=True)}
    if as_json:
        say_json({"dataset": entry.name, "files": paths})
        return
    say(f"{entry.name} is ready:")
    for path in paths.values():
        say(f"  {path}")


def verify(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A dataset. By default all that are on disk.")
    ] = None,
    split: OneSplit = None,
    root: Root = None,
    as_json: JsonFlag = False,
) -> None:
    """Hash the files anew. Exit 1 if one is bad, missing or cannot be verified.

    Without --split, a split of which there is no file at all is left out.

    Example: loadstone datasets verify fashion-mnist --root data
    """
    from loadstone.datasets.audit import audit_root
    from loadstone.datasets.copies import resolve_root

    folder = resolve_root(root)
    findings = audit_root(folder, name, split)
    if not findings:
        raise MissingFileError(f"{folder}: no known dataset is here. Check --root.")
    ok = all(finding.status == "ok" for finding in findings)
    if as_json:
        say_json({"root": str(folder), "ok": ok, "files": [asdict(finding) for finding in findings]})
    else:
        say_table(
            (each.status, each.dataset, f"{each.path or each.file}{f': {each.cause}' if each.cause else ''}")
            for each in findings
        )
    raise typer.Exit(0 if ok else EXIT_FINDING)


def show(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A dataset, or with --labels an IDX file of images.")
    ],
    split: Annotated[str, typer.Option(metavar="NAME", help="The split to show.")] = "train",
    root: Root = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Where to write the grid. By default NAME-SPLIT.png."
        ),
    ] = None,
    per_class: Annotated[
        int, typer.Option(min=1, max=100, metavar="N", help="Samples in each row of the grid.")
    ] = 8,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An IDX file of labels, for files of your own.")
    ] = None,
    download: Annotated[bool, typer.Option(help="Download what is missing.")] = True,
    verify: Annotated[bool, typer.Option(help="Check the files' hashes.")] = True,
    mirrors: Mirrors = None,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the class counts, and write a labelled grid of samples as a PNG.

    Example: loadstone datasets show emnist/letters --split test -o letters.png
    """
    from loadstone.datasets import load, open_idx
    from loadstone.datasets.preview import write_grid

    if output is not None and output.suffix.lower() != ".png":
        raise UsageError(f"{output}: the grid is a PNG. Give it a name that ends in .png.")
    if labels is None:
        dataset = load(
            name, split=split, root=root, download=download, verify=verify, mirrors=mirrors or None
        )
        title, stem = f"{dataset.name}, {dataset.split}", f"{dataset.name}-{dataset.split}".replace("/", "-")
    else:
        dataset = open_idx(name, labels, limits=limits_from(limit))
        title, stem = name, f"{Path(name).stem}-grid"
    output = output or Path(f"{stem}.png")
    write_grid(dataset, output, per_class=per_class)
    counts = list(enumerate(zip(dataset.classes, dataset.class_counts(), strict=True)))
    if as_json:
        classes = [{"label": label, "name": text, "count": count} for label, (text, count) in counts]
        summary = {"dataset": dataset.name, "split": dataset.split, "shape": dataset.images.shape}
        say_json({**summary, "classes": classes, "grid": str(output)})
        return
    say(f"{title}: {plural(len(dataset), 'image')} of {' x '.join(map(str, dataset.images.shape[1:]))}")
    rows = [(label, text, f"{count:,}") for label, (text, count) in counts]
    say_table([("label", "class", "count"), *rows], right=[0, 2])
    say(f"Wrote {output}")


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        help="List, fetch, verify and show the MNIST family.\n\nExample: loadstone datasets list",
    )
    group.command("list")(list_datasets)
    for command in (fetch, verify, show):
        group.command()(command)
    app.add_typer(group, name="datasets")

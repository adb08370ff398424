"""The entry point: picks the command, and turns errors into exit codes."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from loadstone import __version__
from loadstone.cli.output import EXIT_UNUSABLE, note
from loadstone.errors import LoadstoneError, file_error

# Each is a module here with a `register(app)` function.
COMMANDS = ("inspect", "scan", "convert", "average", "diff", "runs", "datasets", "check", "prepare")

# A command is mostly imports and parsing, which make many objects and little garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_EXIT_INTERRUPTED = 130
_EXIT_PIPE_CLOSED = 141


def _show_version(wanted: bool) -> None:
    if wanted:
        from loadstone.media.kernel import kernel_path

        print(f"loadstone {__version__} (pixel kernel: {kernel_path()})")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and the pixel kernel."
        ),
    ] = False,
) -> None:
    """Turn checkpoints, runs, datasets and chats into tensors, without running code from the files.

    Example: loadstone inspect model.ckpt
    """


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    for command in commands:
        import_module(f"loadstone.cli.{command}").register(app)
    return app


def _run() -> None:
    # Importing only the command that was asked for keeps start-up short.
    asked = [word for word in sys.argv[1:2] if word in COMMANDS]
    try:
        build_app(asked or COMMANDS)(prog_name="loadstone")
    except SystemExit as ending:
        # typer answers a closed pipe with exit code 1, which here means a finding.
        if isinstance(ending.__context__, BrokenPipeError):
            raise ending.__context__ from None
        raise
    finally:
        sys.stdout.flush()


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    try:
        _run()
    except LoadstoneError as error:
        note(f"error: {error}")
        sys.exit(EXIT_UNUSABLE)
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(_EXIT_PIPE_CLOSED)
    except OSError as error:
        note(f"error: {file_error(error.filename or 'the output', error, doing='use')}")
        sys.exit(EXIT_UNUSABLE)
    finally:
        gc.freeze()  # spares Python a walk over every object as it exits

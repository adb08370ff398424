"""What is done with each input. The outcome must be a value or a LoadstoneError, within the caps."""

import json
import os
import signal
import sys
import warnings
from contextlib import suppress

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its buffers would count against the memory cap

import loadstone
from loadstone.checkpoints.summary import summarize
from loadstone.cli.inspect import tree_rows
from loadstone.tensors.composite import Composite

MAX_BYTES = 1 << 30
MAX_SECONDS = 5


class PastTheCaps(BaseException):
    """Not an Exception, so that no handler in the library can take it for bad input."""


def _too_slow(*_):
    raise PastTheCaps(f"more than {MAX_SECONDS} s of processor time")


def set_caps():
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
        signal.signal(signal.SIGPROF, _too_slow)


def _explore(content):
    with loadstone.open(content) as checkpoint:
        summary = summarize(checkpoint)
        json.dumps(summary, allow_nan=False)
        list(tree_rows(summary["tensors"], fold=True))
        for tensor in list(checkpoint.tensors.values())[:4]:
            with suppress(loadstone.LoadstoneError):
                tensor.numpy()
        for value in checkpoint.tree.values() if checkpoint.format == "gguf" else ():
            if isinstance(value, Composite):
                value.dequantize().numpy()
        checkpoint.state_dict()


def exercise(content):
    """Returns whether the input loaded."""
    is_capped = sys.platform == "linux" and signal.getsignal(signal.SIGPROF) is _too_slow
    loaded = True
    for use in (loadstone.scan, _explore, loadstone.load):
        if is_capped:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            with warnings.catch_warnings(action="ignore"):
                use(content)
        except loadstone.LoadstoneError as error:
            if isinstance(error.__cause__, MemoryError):
                raise PastTheCaps("more than 1 GiB") from error
            loaded = use is not loadstone.load
        finally:
            if is_capped:
                signal.setitimer(signal.ITIMER_PROF, 0)
    return loaded

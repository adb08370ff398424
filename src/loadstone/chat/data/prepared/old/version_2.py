"""The keys of rows in folders before version 3, which say nothing of a row's prompt."""

import numpy as np

from loadstone.chat.data.identity import RowKeys, key_of
from loadstone.chat.examples import Example
from loadstone.chat.text.prompt import IGNORED


def keys_from(example: Example) -> RowKeys:
    """From the tokens and the resized pixels, since the source is gone."""
    sides = example.sides.values()
    media = tuple(key_of(pixels.tobytes()) for side in sides for pixels in side.pixels)
    tokens = [
        key_of(each.tobytes()) for side in sides for each in (side.input_ids, side.labels) if each is not None
    ]
    first = next(iter(sides))
    is_learned = np.zeros(0, bool) if first.labels is None else first.labels != IGNORED
    starts = np.flatnonzero(np.diff(is_learned.astype(np.int8), prepend=0) > 0)
    # Plain text is learned from its start, and has no prompt.
    prompt = first.input_ids[: starts[-1]] if len(starts) and starts[-1] > 1 else first.input_ids
    row = key_of((list(example.sides), tokens, media, example.reference))
    return RowKeys(row, key_of(prompt.tobytes()), media)

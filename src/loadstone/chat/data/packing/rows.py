"""What packed datasets and packed streams share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loadstone.arguments import whole_number
from loadstone.chat.examples import Example, kept_lists
from loadstone.chat.processor import Processor
from loadstone.errors import LimitError, UsageError


def packed_length(processor: Processor, task: str, max_length: int | None) -> int:
    """The tokens in a row. Raises unless these samples can be packed."""
    processor.check_packable()
    if task == "preference":
        raise UsageError("Each answer of a preference row needs a loss of its own. Use GroupedDataset.")
    if max_length is None and processor.max_length is None:
        raise UsageError("The processor has no max_length. Pass max_length=, the tokens in a packed row.")
    return whole_number("max_length", processor.max_length if max_length is None else max_length, least=1)


def past_max_length(row: str, length: int, max_length: int, count: int = 1) -> LimitError:
    others = f" ({count:,} such in all)" if count > 1 else ""
    return LimitError(
        f"{row} has {length:,} tokens, past max_length={max_length:,}{others}. "
        "Raise it, or give the processor a max_length and an overflow."
    )


def packed_collator(processor: Processor, **options: Any) -> Callable[[Sequence[Any]], dict[str, Any]]:
    collator: Any = partial(_join_rows, processor, **options)
    collator.tokenizer = processor  # what a Trainer without a processing_class saves
    return collator  # type: ignore[no-any-return]


def _join_rows(processor: Processor, rows: Sequence[list[Any]], **options: Any) -> dict[str, Any]:
    if not rows or not all(isinstance(row, list) for row in rows):
        raise UsageError("Expected a list of packed rows. Collate other samples with the processor.")
    return processor.pack((sample for row in rows for sample in row), **options)


def packed_batch(examples: Sequence[Example], processor: Processor, dummy_image: bool) -> dict[str, Any]:
    samples = [side for example in examples for side in example.sides.values()]
    return kept_lists([example.kept for example in examples]) | processor.pack(
        samples, dummy_image=dummy_image
    )

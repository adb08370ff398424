"""Open every type of transformers that answers in text about images or audio, and print what becomes of it.

Run `python -m scripts.sweep_models [--audio] [TYPE ...]`. Each type gets a folder of its default settings,
with a small tokenizer and a plain template. Whatever loadstone makes of it must equal what the type's own
processor makes, or the script exits with 1.
"""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from loadstone import Processor
from loadstone.errors import LoadstoneError
from tests.chat.generated import (
    AUDIO_TYPES,
    assert_same_where_read,
    chats_to_compare,
    their_batch,
    write_model,
)

BATCHES = (
    *(("one image", "a large image"), ("two images", "one image"), ("text alone", "one image")),
    *(("one clip", "a long clip"), ("two clips", "one clip"), ("text alone", "one clip")),
)


def compare(proc: Processor, folder: Path, hears: bool) -> tuple[list[str], list[str]]:
    """The cases that transformers takes and loadstone refuses, and those in which the two differ."""
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    extractor = getattr(theirs, "feature_extractor", None) or getattr(theirs, "audio_processor", None)
    chats, refused, different = chats_to_compare(getattr(extractor, "sampling_rate", 16_000)), [], []
    for names in (*((name,) for name in chats), *BATCHES):
        case = " with ".join(names)
        kinds = (kind for kind in ("image", "video") if kind in case)
        if ("clip" in case) != hears or not all(hasattr(theirs, f"{kind}_processor") for kind in kinds):
            continue
        try:
            expected = their_batch(theirs, [chats[name] for name in names])
        except Exception as error:  # The model does not take this.
            print(f"{folder.name}, {case}: not compared ({error!r:.150})", file=sys.stderr)
            continue
        try:
            samples = [proc(chats[name]) for name in names]
            assert_same_where_read(proc, samples, expected)
        except LoadstoneError as error:
            refused.append(case)
            print(f"{folder.name}, {case}: {error}", file=sys.stderr)
        except AssertionError as error:
            different.append(f"{folder.name}, {case}: {error}")
    return refused, different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audio", action="store_true", help="try clips, on the types that hear")
    parser.add_argument("types", nargs="*")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    usual = AUDIO_TYPES if options.audio else modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    groups, wrong = {title: defaultdict(list) for title in ("Native", "Bridged", "Refused", "Not tried")}, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.types or usual:
            try:
                folder = write_model(name, Path(scratch, name))
            except Exception as error:
                groups["Not tried"][f"transformers makes no processor from defaults: {error!r:.90}"].append(
                    name
                )
                continue
            try:
                proc = Processor.from_pretrained(folder)
            except LoadstoneError as error:
                groups["Refused"][getattr(error, "cause", str(error))].append(name)
                continue
            gaps, different = compare(proc, folder, options.audio)
            wrong += different
            if proc.family == "transformers":
                groups["Bridged"][f"refuses {', '.join(gaps) or 'nothing'}"].append(name)
            else:
                groups["Native"][proc.family].append(name)
    for title, group in groups.items():
        print(f"\n{title}: {sum(map(len, group.values()))}")
        for key, names in group.items():
            print(f"  {key}: {', '.join(names)}")
    sys.exit("\n".join(["These differ from transformers:", *wrong]) if wrong else 0)


if __name__ == "__main__":
    main()

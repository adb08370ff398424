"""Open a model through its transformers processor, after trying that the two give the same tokens."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from loadstone.chat.bridge.family import Bridge
from loadstone.chat.bridge.join_rules import Example, learn_outputs
from loadstone.chat.bridge.runner import (
    Decoded,
    Runner,
    UnbridgeableError,
    open_processor,
    unbridgeable,
)
from loadstone.chat.bridge.trials import NotTakenError, Trial, hiss, noise, try_question, trying
from loadstone.chat.families import BRIDGE
from loadstone.chat.families.layout import AudioInput, Overrides, VisionInput
from loadstone.chat.families.outputs import Output, PerToken
from loadstone.chat.families.packing import Packing
from loadstone.chat.families.settings import HALVES
from loadstone.chat.modalities import Kind
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained
from loadstone.chat.text.from_folder import open_prompter
from loadstone.chat.text.prompt import Prompter
from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.media.arrangement import RGB

_NO_PACKING = Packing(refusal="nothing is known to keep samples apart in a model without a native family")
_PARTS: dict[Kind, tuple[str, ...]] = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("audio_processor", "feature_extractor"),
}
_WORDS: dict[Kind, str] = {"image": "an image", "video": "a video", "audio": "audio"}
Attempt = Callable[..., Trial]
Pairs = list[tuple[Trial, Trial]]


def open_bridge(
    model: Pretrained, overrides: Overrides, chat_template: str | os.PathLike[str] | None
) -> tuple[Bridge, Prompter]:
    for option, value in overrides.describe().items():
        if value is not None and option != "control_tokens":
            raise UsageError(f"{option} is an option of native families. Edit the model's settings instead.")
    if model.config.flag("is_encoder_decoder", False):
        raise unbridgeable(
            model.name, "it is an encoder-decoder model, whose answers are no part of its prompt"
        )
    processor = open_processor(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unbridgeable(model.name, "its processor has no tokenizer of the tokenizers library")
    sections = {"processor": model.processor, "image": model.image, "video": model.video}
    settings = {"class": type(processor).__name__, **{key: dict(own.values) for key, own in sections.items()}}
    tokens = MediaTokens(tokenizer=tokenizer.backend_tokenizer.to_str())
    runner = Runner(processor, _placeholders_of(processor))
    bridge = Bridge(
        name=BRIDGE, placeholders=tokens, packing=_NO_PACKING, runner=runner, model_settings=settings
    )
    if tokenizer is processor:
        if model.vision or model.image:
            raise unbridgeable(model.name, "transformers has no processor for its images")
        return bridge, open_prompter(model, tokens, chat_template, overrides.control_tokens)
    if not runner.placeholders.keys() & {"image", "audio"}:
        what = "an image" if hasattr(processor, "image_processor") else "audio"
        raise unbridgeable(model.name, f"its processor has no token that stands for {what} in a chat")
    bridge = _with_placeholders(bridge, model.name)
    prompter = open_prompter(model, bridge.placeholders, chat_template, overrides.control_tokens)
    return _with_outputs(bridge, prompter, model.name), prompter


def _placeholders_of(processor: Any) -> dict[Kind, str]:
    """For each kind that the processor has a token and a part for."""
    tokens = {
        kind: getattr(processor, f"{kind}_placeholder_token", None)
        or getattr(processor, f"{kind}_token", None)
        for kind, parts in _PARTS.items()
        if any(getattr(processor, part, None) is not None for part in parts)
    }
    return {kind: str(token) for kind, token in tokens.items() if token}


def _example_of(kind: Kind, runner: Runner) -> Decoded:
    if kind == "audio":
        return hiss(2, runner.sampling_rate)
    return noise(640, 480) if kind == "image" else noise(224, 224, 4)


def _without(bridge: Bridge, kind: Kind, error: UnbridgeableError) -> Bridge:
    """The model is refused for the first kind that it takes. For another, only such media are."""
    if kind == next(iter(bridge.runner.placeholders)):
        raise error
    if kind == "video":
        return replace(bridge, video_refusal=error.cause)
    return replace(bridge, audio_refusal=f"It cannot go through the model's processor: {error.cause}.")


def _with_placeholders(bridge: Bridge, name: str) -> Bridge:
    """Read the tokens of each kind of medium off what the processor writes for one."""
    backend = require("tokenizers", "Processing chats").Tokenizer.from_str(bridge.placeholders.tokenizer)
    backend.no_truncation()
    added = {number: token.content for number, token in backend.get_added_tokens_decoder().items()}
    runner, fields, written = bridge.runner, dict[str, Any](), list[list[str]]()
    for kind, placeholder in bridge.runner.placeholders.items():
        try:
            with trying(name, _WORDS[kind]):
                medium = _example_of(kind, runner)
                wrapper = _wrapper_of(runner, medium)
                [text] = runner.writing(kind, wrapper).expansions([medium])
            ids = backend.encode(text, add_special_tokens=False).ids
            found = Counter(added[number] for number in ids if added.get(number, "").strip("▁ \n\t"))
            if not found:
                cause = f"its processor puts no special token where {_WORDS[kind]} stands in the text"
                raise unbridgeable(name, cause)
        except UnbridgeableError as error:
            bridge = _without(bridge, kind, error)
            continue
        runner = runner.writing(kind, wrapper)
        fields |= {kind: placeholder, f"{kind}_wrapper": wrapper}
        written.append([token for token, _ in found.most_common()])
    # A placeholder is always replaced, so it may get an id that the model does not have.
    texts = (fields[kind] for kind in _PARTS if kind in fields)
    backend.add_special_tokens([text for text in texts if backend.token_to_id(text) is None])
    tokens = MediaTokens(
        **fields,
        slots=tuple(dict.fromkeys(own[0] for own in written)),
        videos="video" if "video" in runner.placeholders else None,
        control=tuple(token for own in written for token in own),
        tokenizer=backend.to_str(),
    )
    return replace(bridge, runner=replace(runner, slots=tokens.slots), placeholders=tokens)


def _wrapper_of(runner: Runner, medium: Decoded) -> tuple[str, str]:
    """The tokens that a template puts around a placeholder, where the processor needs or replaces them."""

    def written(opening: str, closing: str) -> str | None:
        with suppress(Exception):
            return runner.writing(medium.kind, (opening, closing)).expansions([medium])[0]
        return None

    for stem in (medium.kind, *["vision"] * (medium.kind != "audio")):
        opening, closing = (
            str(getattr(runner.processor, f"{stem}_{end}_token", None) or "") for end in ("start", "end")
        )
        wrapped = opening and closing and written(opening, closing)
        if wrapped and wrapped != f"{opening}{written('', '')}{closing}":
            return opening, closing
    return "", ""


def _try_kind(attempt: Attempt, kind: Kind, runner: Runner) -> Pairs:
    """One small medium beside a larger one, and beside two. A processor may take only one."""
    if kind == "audio":
        small, large, other = (hiss(seconds, runner.sampling_rate) for seconds in (1.3, 3.7, 2.1))
    elif kind == "video":
        small, large, other = noise(224, 224, 4), noise(448, 224, 6), noise(224, 224, 4)
    else:
        small, large, other = noise(96, 64), noise(900, 500), noise(240, 600)
    first = attempt(_WORDS[kind], small, "What is it?")
    pairs = [(first, attempt(_WORDS[kind], "See", large, "there."))]
    with suppress(NotTakenError):
        pairs.append((first, attempt(f"{_WORDS[kind]} twice", large, other, "Which?")))
    return pairs


def _with_outputs(bridge: Bridge, prompter: Prompter, name: str) -> Bridge:
    """Try some conversations, and learn from them which arrays there are and how they join."""
    attempt, pairs, first = partial(try_question, bridge, prompter, name), Pairs(), dict[Kind, Trial]()
    for kind in (kind for kind in _PARTS if kind in bridge.placeholders.by_kind):
        try:
            pairs += _try_kind(attempt, kind, bridge.runner)
            first[kind] = pairs[-1][0]
        except UnbridgeableError as error:
            bridge = _without(bridge, kind, error)
    text_only = None
    with suppress(NotTakenError):  # A processor may insist on a medium.
        pairs.append((text_only := attempt("text alone", "Why?"), pairs[0][0]))
    outputs = learn_outputs([own.arrays for pair in pairs for own in pair], _batches(bridge.runner, pairs))
    if "image" in first and not any(output.dtype is None for output in outputs.values()):
        raise unbridgeable(name, "its processor returns no pixels")
    slots = {token: prompter.renderer.tokenizer.id_of(token) for token in bridge.placeholders.slots}
    inputs: dict[str, Any] = {
        kind: _input_for(kind, own, bridge.runner, outputs, slots) for kind, own in first.items()
    }
    position = outputs["position_ids"].join if "position_ids" in outputs else None
    return replace(
        bridge,
        **inputs,
        outputs=outputs,
        converts_text=text_only is not None and len(text_only.arrays) > 1,
        position_rule=position if isinstance(position, PerToken) else PerToken(),
    )


def _batches(runner: Runner, pairs: Sequence[Sequence[Trial]]) -> list[Example]:
    examples, padding = [], dict[str, Any](padding=True, padding_side="left")
    for pair in pairs:
        texts, media = [own.text for own in pair], [own.media for own in pair]
        # A bare keyword would also replace the padding that the feature extractor has by default.
        has_audio = any(medium.kind == "audio" for own in media for medium in own)
        with suppress(Exception):  # What the processor cannot join itself proves no rule.
            batch = runner.batch(texts, media, **{"text_kwargs": padding} if has_audio else padding)
            examples.append(Example([own.arrays for own in pair], batch, has_audio))
    return examples


def _input_for(
    kind: Kind, trial: Trial, runner: Runner, outputs: Mapping[str, Output], slots: Mapping[str, int | None]
) -> VisionInput | AudioInput:
    """The token and the key let a sample be checked for a lost array. The processor does the rest."""
    token = next(token for token, number in slots.items() if number in trial.arrays["input_ids"])
    key = max(
        outputs.keys() & trial.arrays.keys(),
        key=lambda key: (kind != "audio" and outputs[key].dtype is None, trial.arrays[key].size, key),
    )
    if kind == "audio":
        return AudioInput(token=token, key=key, fields={}, sampling_rate=runner.sampling_rate)
    join: Any = outputs[key].join
    return VisionInput(
        token=token, key=key, arrangement=RGB, normalization=HALVES, filter="bicubic", join=join
    )

"""Open a model through its transformers processor, after trying that the two give the same tokens."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from loadstone.chat.bridge.family import Bridge
from loadstone.chat.bridge.joining import Example, learn_outputs
from loadstone.chat.bridge.running import (
    Frames,
    Runner,
    UnbridgeableError,
    open_processor,
    unbridgeable,
)
from loadstone.chat.bridge.trials import NotTakenError, Trial, noise, try_question, trying
from loadstone.chat.families import BRIDGE
from loadstone.chat.families.outputs import Output, PerToken
from loadstone.chat.families.packing import Packing
from loadstone.chat.families.settings import HALVES
from loadstone.chat.families.values import Overrides, VisionInput
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained
from loadstone.chat.text.opening import open_prompter
from loadstone.chat.text.prompt import Prompter
from loadstone.errors import UsageError
from loadstone.extras import require
from loadstone.media.arrangement import RGB

_NO_PACKING = Packing(refusal="nothing is known to keep samples apart in a model without a native family")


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
    runner = Runner(processor, _placeholder(processor, "image"), _placeholder(processor, "video"))
    bridge = Bridge(
        name=BRIDGE, placeholders=tokens, packing=_NO_PACKING, runner=runner, model_settings=settings
    )
    if tokenizer is processor:
        if model.vision or model.image:
            raise unbridgeable(model.name, "transformers has no processor for its images")
        return bridge, open_prompter(model, tokens, chat_template, overrides.control_tokens)
    if not runner.image:
        raise unbridgeable(model.name, "its processor has no token that stands for an image in a chat")
    bridge = _with_placeholders(bridge, model.name)
    prompter = open_prompter(model, bridge.placeholders, chat_template, overrides.control_tokens)
    return _with_outputs(bridge, prompter, model.name), prompter


def _placeholder(processor: Any, kind: str) -> str:
    return str(
        getattr(processor, f"{kind}_placeholder_token", None)
        or getattr(processor, f"{kind}_token", None)
        or ""
    )


def _with_placeholders(bridge: Bridge, name: str) -> Bridge:
    """Read the tokens of images and video off what the processor writes for them."""
    backend = require("tokenizers", "Processing chats").Tokenizer.from_str(bridge.placeholders.tokenizer)
    backend.no_truncation()
    added = {number: token.content for number, token in backend.get_added_tokens_decoder().items()}
    bare = bridge.runner

    def read(kind: str, medium: Frames, what: str) -> tuple[tuple[str, str], list[str]]:
        """The wrapper, and the tokens with the most frequent first."""
        wrapper = _wrapper_of(bare, kind, medium)
        with trying(name, what):
            [text] = replace(bare, **{kind: getattr(bare, kind).join(wrapper)}).expansions([medium])
        ids = backend.encode(text, add_special_tokens=False).ids
        found = Counter(added[number] for number in ids if added.get(number, "").strip("▁ \n\t"))
        if not found:
            raise unbridgeable(name, f"its processor puts no special token where {what} stands in the text")
        return wrapper, [token for token, _ in found.most_common()]

    around_image, of_image = read("image", noise(640, 480), "an image")
    around_video, of_video, refusal = ("", ""), list[str](), ""
    if bare.video and hasattr(bare.processor, "video_processor"):
        try:
            around_video, of_video = read("video", noise(224, 224, 4), "a video")
        except UnbridgeableError as error:
            refusal = error.cause
    image, video = bare.image, bare.video if of_video else ""
    # A placeholder is always replaced, so it may get an id that the model does not have.
    backend.add_special_tokens(
        [text for text in (image, video) if text and backend.token_to_id(text) is None]
    )
    tokens = MediaTokens(
        image=image,
        video=video,
        slots=tuple(dict.fromkeys([of_image[0], *of_video[:1]])),
        image_wrapper=around_image,
        video_wrapper=around_video,
        videos="video" if video or refusal else None,
        control=(*of_image, *of_video),
        tokenizer=backend.to_str(),
    )
    runner = replace(bare, image=image.join(around_image), video=video.join(around_video), slots=tokens.slots)
    return replace(bridge, runner=runner, placeholders=tokens, video_refusal=refusal)


def _wrapper_of(runner: Runner, kind: str, medium: Frames) -> tuple[str, str]:
    """The tokens that a template puts around a placeholder, where the processor needs or replaces them."""

    def written(opening: str, closing: str) -> str | None:
        with suppress(Exception):
            return replace(runner, **{kind: opening + getattr(runner, kind) + closing}).expansions([medium])[
                0
            ]
        return None

    for stem in (kind, "vision"):
        opening, closing = (
            str(getattr(runner.processor, f"{stem}_{end}_token", None) or "") for end in ("start", "end")
        )
        wrapped = opening and closing and written(opening, closing)
        if wrapped and wrapped != f"{opening}{written('', '')}{closing}":
            return opening, closing
    return "", ""


def _with_outputs(bridge: Bridge, prompter: Prompter, name: str) -> Bridge:
    """Try some conversations, and learn from them which arrays there are and how they join."""
    attempt = partial(try_question, bridge, prompter, name)
    small, wide, tall = noise(96, 64), noise(900, 500), noise(240, 600)
    first = attempt("an image", small, "What is it?")
    pairs, text_only = [(first, attempt("an image", "See", wide, "there."))], None
    # A processor may take one image only, or insist on one.
    with suppress(NotTakenError):
        pairs.append((first, attempt("two images", wide, tall, "Which?")))
    with suppress(NotTakenError):
        pairs.append((text_only := attempt("text alone", "Why?"), first))
    video = None
    if bridge.placeholders.video:
        short, long = noise(224, 224, 4), noise(448, 224, 6)
        try:
            video = attempt("a video", short, "How?")
            try:
                pairs.append((video, attempt("two videos", long, "and", short, "Where?")))
            except NotTakenError:
                pairs.append((video, attempt("a video", long, "Where?")))
        except UnbridgeableError as error:
            bridge, video = replace(bridge, video_refusal=error.cause), None
    examples = []
    for pair in pairs:
        with suppress(Exception):  # What the processor cannot join itself proves no rule.
            batch = bridge.runner.batch(
                [own.text for own in pair], [own.media for own in pair], padding=True, padding_side="left"
            )
            examples.append(Example([own.arrays for own in pair], batch))
    outputs = learn_outputs([own.arrays for pair in pairs for own in pair], examples)
    slots = {token: prompter.renderer.tokenizer.id_of(token) for token in bridge.placeholders.slots}
    if not any(output.dtype is None for output in outputs.values()):
        raise unbridgeable(name, "its processor returns no pixels")
    position = outputs["position_ids"].join if "position_ids" in outputs else None
    return replace(
        bridge,
        outputs=outputs,
        image=_input_for(first, outputs, slots),
        video=_input_for(video, outputs, slots) if video else None,
        converts_text=text_only is not None and len(text_only.arrays) > 1,
        position_rule=position if isinstance(position, PerToken) else PerToken(),
    )


def _input_for(trial: Trial, outputs: Mapping[str, Output], slots: Mapping[str, int | None]) -> VisionInput:
    """The token and the key let a sample be checked for lost pixels. The rest is the processor's affair."""
    token = next(token for token, number in slots.items() if number in trial.arrays["input_ids"])
    key = max(
        outputs.keys() & trial.arrays.keys(),
        key=lambda key: (outputs[key].dtype is None, trial.arrays[key].size, key),
    )
    join: Any = outputs[key].join
    return VisionInput(
        token=token, key=key, arrangement=RGB, normalization=HALVES, filter="bicubic", join=join
    )

"""Make a conversation fit in max_length, in the way that the caller chose."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from loadstone.chat.errors import TooLongError
from loadstone.chat.messages.conversation import Message, media_of
from loadstone.chat.messages.objects import without_cut_tag
from loadstone.chat.modalities import AUDIO, VIDEO
from loadstone.chat.plan import Plan
from loadstone.chat.planning.planner import Draft, Planner
from loadstone.chat.text.prompt import IGNORED, Prompt, learnt_messages
from loadstone.chat.text.renderer import Chat

_LEGIBLE_SIDE = 224
"""Frames are dropped before a picture is shrunk below a square of this side."""


def fit(planner: Planner, chat: Chat) -> Plan:
    whole, limit = planner.draft(chat), planner.options.max_length
    if limit is None or whole.length <= limit:
        return whole.to_plan()
    overflow, plan = planner.options.overflow, None
    if overflow == "shrink":
        plan = _shrink(planner, chat, whole, limit)
    elif overflow == "drop_turns":
        plan = _drop_turns(planner, chat, limit)
    elif overflow == "truncate":
        plan = _cut_end(planner, whole, limit) if planner.train else _cut_texts(planner, chat, whole, limit)
    if plan is None:
        raise _too_long(planner, whole, limit)
    return plan


def _too_long(planner: Planner, whole: Draft, limit: int) -> TooLongError:
    kept = "any of an answer" if planner.train else "the media and the generation prompt"
    shrink = ', or pass overflow="shrink"' if _has_pictures(whole) else ""
    advice = {
        "error": 'Raise max_length, or pass overflow="shrink", "truncate" or "drop_turns".',
        "truncate": f"No cut keeps {kept}. Raise max_length{shrink}.",
        "shrink": 'Smaller media do not help enough. Raise max_length, or pass overflow="truncate".',
        "drop_turns": f"The last exchange alone is too long. Raise max_length{shrink}.",
    }[planner.options.overflow]
    plan = whole.to_plan()
    size = (
        f"The conversation has {whole.length:,} tokens, {plan.vision_tokens:,} of them for images and video"
    )
    size += f" and {plan.audio_tokens:,} for audio" if plan.audio_tokens else ""
    return TooLongError(f"{size}, but max_length is {limit:,}. {advice}", whole.length, limit)


def _has_pictures(draft: Draft) -> bool:
    return any(medium.modality is not AUDIO for medium in draft.media)


def _largest(low: int, high: int, limit: int, draft_at: Callable[[int], Draft]) -> tuple[int, Draft] | None:
    """The largest setting from `low` to `high` whose draft fits, and that draft."""
    best = None
    while low <= high:
        middle = (low + high) // 2
        draft = draft_at(middle)
        if draft.length <= limit:
            best, low = (middle, draft), middle + 1
        else:
            high = middle - 1
    return best


def _shrink(planner: Planner, chat: Chat, whole: Draft, limit: int) -> Plan | None:
    """One ceiling on area serves all media, so the largest give way first."""
    if not _has_pictures(whole):
        return None

    def draft(side: int, frames: int | None) -> Draft:
        return planner.draft(chat, most_pixels=side * side, most_frames=frames)

    frames = max(medium.frames for medium in whole.media.values())
    if frames > 1 and draft(_LEGIBLE_SIDE, None).length > limit:
        fewer = _largest(1, frames, limit, lambda count: draft(_LEGIBLE_SIDE, count))
        frames = fewer[0] if fewer else planner.frames_a_step(VIDEO)
        if not fewer and draft(1, frames).length > limit:
            frames = 1
    # A bound applies to a picture before it is rounded down, so the search starts above the result.
    largest = 2 * math.isqrt(max(math.prod(medium.size) for medium in whole.media.values()))
    found = _largest(1, largest, limit, lambda side: draft(side, frames))
    return found[1].to_plan(shrunk=True) if found else None


def _drop_turns(planner: Planner, chat: Chat, limit: int) -> Plan | None:
    """Drop the oldest exchanges. Those with media go last, since later turns speak of what they show."""
    messages = chat.messages
    starts = [
        at
        for at, message in enumerate(messages)
        if message.role == "user" and (at == 0 or messages[at - 1].role != "user")
    ]
    exchanges = [range(start, end) for start, end in pairwise([*starts, len(messages)])]
    needed = (
        learnt_messages(messages, planner.options.last_turn_only)[-1] if planner.train else len(messages) - 1
    )
    later = [exchange for exchange in reversed(exchanges) if exchange.start > needed]
    earlier = [exchange for exchange in exchanges if exchange.stop <= needed]
    order = later + sorted(
        earlier, key=lambda exchange: bool(media_of(messages[exchange.start : exchange.stop]))
    )

    images = planner.images
    pointing = {
        at: [images[region.image] for region in message.objects.regions]
        for at, message in enumerate(messages)
        if message.objects
    }

    def shows_a_box(exchange: range, dropped: set[int]) -> bool:
        own, kept = media_of(messages[exchange.start : exchange.stop]), set(pointing) - dropped
        return any(image in own for at in kept for image in pointing[at])

    def keeping(count: int) -> list[Message]:
        dropped = {at for exchange in order[: len(order) - count] for at in exchange}
        # An image stays as long as a box in it does.
        while needed_back := [own for own in order if own.start in dropped and shows_a_box(own, dropped)]:
            dropped.difference_update(*needed_back)
        return [
            message for at, message in enumerate(messages) if at not in dropped or message.role == "system"
        ]

    found = _largest(
        0, len(order) - 1, limit, lambda count: planner.draft(replace(chat, messages=keeping(count)))
    )
    return found[1].to_plan(dropped_messages=len(messages) - len(keeping(found[0]))) if found else None


def _cut_texts(planner: Planner, chat: Chat, whole: Draft, limit: int) -> Plan | None:
    """For generation: shorten the longest texts, which keeps every turn, medium and the prompt to answer."""
    continued = chat.messages[-1:] if chat.messages[-1].role == "assistant" else []
    messages = chat.messages[: len(chat.messages) - len(continued)]

    def draft(characters: int) -> Draft:
        cut = [
            replace(
                message,
                parts=tuple(
                    without_cut_tag(p, characters) if isinstance(p, str) else p for p in message.parts
                ),
            )
            for message in messages
        ]
        return planner.draft(replace(chat, messages=[*cut, *continued]))

    lengths = [len(part) for message in messages for part in message.parts if isinstance(part, str)]
    found = _largest(1, max(lengths, default=0), limit, draft)
    return found[1].to_plan(cut_tokens=whole.length - found[1].length) if found else None


def _cut_end(planner: Planner, whole: Draft, limit: int) -> Plan | None:
    """For training: keep the start, up to the last answer of which something fits."""
    prompt, labels = whole.prompt, whole.prompt.labels
    if labels is None:
        return None
    for start, end in reversed(prompt.answers):
        ending = range(end, end) if end <= limit else _ending(planner, prompt, start, end)
        cut = min(end, limit - len(ending))
        cut = next((first for first, last in prompt.media.values() if first < cut < last), cut)
        if cut < end:
            cut = _between_characters(planner, prompt, start, cut)
        if cut > start and np.any(labels[start:cut] != IGNORED):
            kept = [*range(cut), *ending]
            media = {medium: span for medium, span in prompt.media.items() if span[1] <= cut}
            shorter = Prompt(prompt.ids[kept], labels[kept], media, [])
            return Draft(shorter, whole.media).to_plan(cut_tokens=whole.length - len(kept))
    return None


def _between_characters(planner: Planner, prompt: Prompt, start: int, cut: int) -> int:
    """A character can take four tokens, and an answer must not end with some of them."""
    decode = planner.prompter.renderer.tokenizer.decode
    for at in range(cut, max(cut - 4, start - 1), -1):
        if not decode(prompt.ids[max(start, at - 4) : at], False).endswith("\ufffd"):
            return at
    return cut


def _ending(planner: Planner, prompt: Prompt, start: int, end: int) -> range:
    """An answer's end-of-turn token, with the line break that some templates mark after it."""
    control = planner.prompter.renderer.tokenizer.control_ids
    in_media = max((last for _, last in prompt.media.values() if last <= end), default=0)
    places = [at for at in range(max(start, end - 2, in_media), end) if prompt.ids[at] in control]
    return range(places[-1] if places else end, end)

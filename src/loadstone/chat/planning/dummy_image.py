"""The small black image and the short silence that make a model's towers run on a batch without them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loadstone.chat.families.protocol import Family
from loadstone.chat.messages.conversation import media_of
from loadstone.chat.messages.parser import parse_messages
from loadstone.chat.options import Options
from loadstone.chat.plan import Plan
from loadstone.chat.planning.headers import probe_media
from loadstone.chat.planning.planner import Planner
from loadstone.chat.text.prompt import Prompter
from loadstone.chat.text.renderer import Chat
from loadstone.limits import Limits


def plan_dummies(
    family: Family, prompter: Prompter, variables: Mapping[str, Any] | None, *, image: bool, audio: bool
) -> tuple[Plan, tuple[int, int]]:
    """The plan of a conversation that holds only those, and where their tokens start and end."""
    parts, side = list[dict[str, Any]](), family.dummy_side() if image else 0
    if image:
        parts.append({"type": "image", "image": np.zeros((side, side, 3), np.uint8)})
    if audio:
        parts.append({"type": "audio", "audio": np.zeros(4_000, np.float32), "sampling_rate": 16_000})
    chat = Chat(parse_messages([{"role": "user", "content": parts}]), (), variables)
    probed = probe_media(media_of(chat.messages), family, False, Limits())
    draft = Planner(family, prompter, Options(), Limits(), probed, False).draft(chat, most_pixels=side**2)
    starts, ends = zip(*draft.prompt.media.values(), strict=True)
    return draft.to_plan(), (min(starts), max(ends))

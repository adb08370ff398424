"""The small black image that makes the vision tower run on a batch without media."""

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


def plan_dummy_image(
    family: Family, prompter: Prompter, variables: Mapping[str, Any] | None
) -> tuple[Plan, tuple[int, int]]:
    """The plan of a conversation that holds only that image, and where the image's tokens start and end."""
    side = family.dummy_side()
    image = {"type": "image", "image": np.zeros((side, side, 3), np.uint8)}
    chat = Chat(parse_messages([{"role": "user", "content": [image]}]), (), variables)
    probed = probe_media(media_of(chat.messages), family, False, Limits())
    draft = Planner(family, prompter, Options(), Limits(), probed, False).draft(chat, most_pixels=side**2)
    [span] = draft.prompt.media.values()
    return draft.to_plan(), span

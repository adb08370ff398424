"""The columns of a table that enter a dataset's fingerprint, which saved loader states hold."""

import marshal
from functools import partial
from typing import Any

from loadstone.chat.messages.schema import Schema
from loadstone.rows.row_file import Decoder
from loadstone.rows.tables import MARSHAL_VERSION

# A row's digest is stored, and so covers the columns that it covered in the first release.
_FIRST_CHATS = [
    *({name} for name in ("messages", "conversations", "conversation", "texts")),
    *({"prompt", "completion"}, {"query", "response"}, {"instruction", "output"}),
]
_DIGESTED = {
    *(name for names in _FIRST_CHATS for name in names),
    *(f"{kind}_{end}" for kind in ("image", "img", "video") for end in ("path", "paths", "file", "url")),
    *("img", "input", "history", "system", "system_prompt", "tools", "objects", "chosen", "label"),
    *("image", "images", "video", "videos", "audio", "audios"),
    # The first release gave other samples for rows with these.
    *(
        "functions",
        "chat_template_kwargs",
        "image_processing_config",
        "reasoning",
        "reasoning_content",
        "thinking",
    ),
}


def _identify(columns: frozenset[str], row: dict[str, Any]) -> bytes:
    return marshal.dumps({key: value for key, value in row.items() if key in columns}, MARSHAL_VERSION)


def table_decoder(columns: list[str], reader: Schema) -> Decoder:
    renames = reader.columns.names
    named = {column: renames.get(column, column) for column in columns}
    is_first_format = reader.task == "sft" and any(names <= set(named.values()) for names in _FIRST_CHATS)
    has_media = not {"image", "images", "video", "videos"}.isdisjoint(named.values())
    if is_first_format and (has_media or not any("file_name" in column for column in columns)):
        columns = [column for column, name in named.items() if name in _DIGESTED or column in renames]
    return Decoder(dict, partial(_identify, frozenset(columns)))
